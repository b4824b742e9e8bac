//! Weft, a libfabric provider for shared memory, RDMA verbs and TCP. `docs/architecture.md` is the map.
//!
//! Each module imports only from those listed after it.

#[cfg(test)]
pub mod fuzz;
#[cfg(test)]
mod layout;
#[allow(unsafe_code)]
mod abi;
mod info;
mod endpoint;
mod engine;
mod domain;
mod transport;
#[allow(unsafe_code)]
mod mem;
#[allow(unsafe_code)]
mod os;
mod base;
#[allow(unsafe_code)]
mod sys;
