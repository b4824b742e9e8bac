//! Measures a libfabric provider beside upstream's shm, UCX and the bare hardware. `scripts/bench` sets it up.
//!
//! This process never initialises libfabric and has one thread, so it can fork fresh workers for every row.

mod measure;
mod options;
mod report;
mod sections;

use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;

use options::Options;

fn main() -> ExitCode {
    let outcome = Options::parse().with_cores().and_then(|options| run(&options));
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// In a network of its own, no server can be reached from outside or finds its port taken. With a `/dev/shm` of its own,
/// nothing that upstream's shm or UCX leaves there outlasts the run.
fn isolate(options: &Options) -> Result<()> {
    if options.peer_address.is_none() {
        weft_process::enter_private_network()?;
    }
    weft_process::enter_namespaces(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    Ok(mount(Some("tmpfs"), "/dev/shm", Some("tmpfs"), MsFlags::empty(), None::<&str>)?)
}

fn run(options: &Options) -> Result<()> {
    if !options.list {
        isolate(options).context("making private namespaces (allow user namespaces, or run as root)")?;
    }
    let mut tables = Vec::new();
    for section in options.sections() {
        for table in sections::run(section, options).into_iter().filter(|table| !table.rows.is_empty()) {
            println!("{}", if options.markdown { report::text::markdown(&table) } else { report::text::plain(&table) });
            tables.push(table);
        }
    }
    ensure!(!tables.is_empty(), "no row of these sections matches --rows; --list shows the names");
    if options.list {
        return Ok(());
    }
    println!("{}", report::text::summary(&tables));
    let failed = tables.iter().flat_map(|table| &table.rows).filter(|row| row.error.is_some()).count();
    report::save(tables, options)?;
    ensure!(failed == 0, "{failed} rows could not be measured");
    Ok(())
}
