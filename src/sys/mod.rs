//! Generated bindings, and the differences between libfabric versions.

pub mod compat;
pub mod verbs;

#[allow(unused, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
mod fabric {
    include!(concat!(env!("OUT_DIR"), "/fabric.rs"));
}

pub use fabric::*;
