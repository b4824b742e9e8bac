//! Checks a provider's promises through the real libfabric, in separate processes.
//!
//! `fabric` wraps libfabric, `harness` runs processes and keeps account of operations, and `scenarios` holds
//! one topic in each file. `fabtests/README.md` says how to run them and how to add one.

mod fabric;
mod harness;
mod scenarios;

fn main() -> std::process::ExitCode {
    harness::main(&scenarios::all())
}
