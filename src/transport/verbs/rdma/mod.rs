//! RDMA reads and writes of an RDM endpoint: one-sided RMA, and the data of a rendezvous.
//!
//! They have a queue pair of their own beside each link's, and one more on a second rail. A wrong key breaks a queue
//! pair, and a device can be kept from a buffer only by breaking it. So either side may drop these at any time: their
//! moves are refused, the engine sends the data in records, and no message is lost. The two sides then make new ones,
//! of the next *generation*, by notes that the link carries.

mod endpoint;
mod keys;
mod link;
mod moves;
mod note;
mod pair;
mod rail;
mod regions;
mod transfers;

pub use endpoint::Rdma;
pub use note::NoteWords;
#[cfg(test)]
pub use note::fuzz;
pub use regions::{DeviceRegion, DeviceRegions, RegionTerms};
