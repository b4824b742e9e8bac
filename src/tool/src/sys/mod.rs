//! Safe forms of the calls into libfabric and the kernel.

pub mod endpoint;
pub mod library;
pub mod process;

#[allow(unused, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]
mod c {
    include!(concat!(env!("OUT_DIR"), "/fabric.rs"));
}

/// The error is a sentence for the user.
pub type Result<T = ()> = std::result::Result<T, String>;
