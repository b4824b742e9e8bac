//! The sections: which rows there are, and how each is measured.

mod fabtests;
mod hardware;
mod mpi;
mod paired;
mod scale;
mod targets;
mod tcp;

use crate::options::{Options, Section};
use crate::report::table::Table;

pub fn run(section: Section, options: &Options) -> Vec<Table> {
    match section {
        Section::Paired => vec![paired::headline(options), paired::providers_only(options), paired::matching(options)],
        Section::Threads => vec![paired::thread_safe(options), paired::contending(options)],
        Section::Mapped => vec![paired::mapped(options)],
        Section::Sweep => vec![paired::sweep(options), paired::sweep_without_cma(options)],
        Section::Fabtests => vec![fabtests::run(options)],
        Section::Tcp => vec![tcp::run(options)],
        Section::Hardware => vec![hardware::run(options)],
        Section::Scale => vec![scale::idle(options), scale::costs(options)],
        Section::Mpi => vec![mpi::mpich(options)],
        Section::Openmpi => vec![mpi::open_mpi(options)],
    }
}
