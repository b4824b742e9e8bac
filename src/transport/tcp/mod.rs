//! The TCP transport of an RDM endpoint: one of the kernel's sockets for each peer, made at first use.
//!
//! | Job | Files |
//! |---|---|
//! | where it listens | `binding` |
//! | making a link | `handshake` (the messages and their proofs), `dial`, `accept` |
//! | a link's stream | `frame`, `output`, `input`, `moves`; `pacing` says when the kernel may join short writes |
//! | polling and sleeping | `progress` |
//! | a link's end | `liveness` (a cut), `closing` (what is still owed) |

mod accept;
mod binding;
mod closing;
mod dial;
mod endpoint;
mod frame;
mod handshake;
#[cfg(test)]
pub mod hostile;
mod input;
mod interface;
mod link;
mod liveness;
mod moves;
mod output;
mod pacing;
mod progress;

pub use binding::interface;
pub use endpoint::Tcp;
