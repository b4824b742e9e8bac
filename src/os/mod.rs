//! The system calls that Weft makes, as safe functions. Every descriptor is close-on-exec.

pub mod cancel;
pub mod cma;
pub mod fork;
pub mod host;
pub mod interfaces;
pub mod memfd;
#[cfg(test)]
pub mod pages;
pub mod poll;
pub mod poller;
pub mod process;
pub mod sleep;
pub mod socket;
pub mod tcp;
pub mod userfault;
