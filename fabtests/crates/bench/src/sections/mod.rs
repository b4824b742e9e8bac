//! The sections: which rows there are, and how each is measured.

mod fabtests;
mod hardware;
mod mpi;
mod paired;
mod scale;
mod targets;
mod ucx;

use crate::options::{Options, Section};
use crate::report::table::Table;

pub fn run(section: Section, options: &Options) -> Vec<Table> {
    match section {
        Section::Paired => vec![paired::headline(options), paired::matching(options)],
        Section::Sweep => vec![paired::sweep(options, true), paired::sweep(options, false)],
        Section::Fabtests => vec![fabtests::run(options)],
        Section::Ucx => vec![ucx::compare(options), ucx::sweep(options)],
        Section::Hardware => vec![hardware::run(options)],
        Section::Scale => vec![scale::idle(options), scale::costs(options)],
        Section::Mpi => vec![mpi::run(options)],
    }
}
