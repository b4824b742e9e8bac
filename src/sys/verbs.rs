//! Generated bindings for libibverbs and librdmacm. `Rdma` holds their functions, looked up at run time.
#![allow(unused, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::undocumented_unsafe_blocks)]

include!(concat!(env!("OUT_DIR"), "/verbs.rs"));
