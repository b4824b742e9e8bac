//! Upstream's own benchmarks, unmodified, on each provider in turn.

use std::ffi::OsString;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};

use super::targets;
use crate::measure::program::Running;
use crate::measure::turns;
use crate::measure::work::{Pattern, Work};
use crate::options::Options;
use crate::report::table::{Plan, Table};

/// A client retries until its server is there. This only spares it most of that.
const HEAD_START: Duration = Duration::from_millis(20);

pub fn run(options: &Options) -> Table {
    let method =
        "Upstream's fi_rdm_tagged_pingpong, fi_rdm_tagged_bw and fi_rma_bw, pinned, in alternating short runs.";
    let mut table = Table::new("fabtests", method, options.labels());
    for (work, ratio) in targets::TAGGED.into_iter().chain(targets::TWO_WAY_RMA) {
        table.add(options, Plan::timing(work, Some(ratio)), || {
            let providers = options.providers();
            // Checking is too slow to time, so it gets a run of its own.
            for provider in providers {
                once(options, provider, work, &["-v", "-I", "8", "-w", "0", "-W", "4"])?;
            }
            let iterations = work.iterations();
            let [timed, warm_up] = [iterations, (iterations / 8).next_multiple_of(64)].map(|count| count.to_string());
            let time = |index: usize| once(options, providers[index], work, &["-I", &timed, "-w", &warm_up]);
            Ok(turns::between(2, options.budget(1200), time)?.into())
        });
    }
    table
}

/// The microseconds for each transfer that the client reports.
fn once(options: &Options, provider: &str, work: Work, arguments: &[&str]) -> Result<f64> {
    let [client_core, server_core] = options.cores();
    let side = |core| {
        let line = command_line(options, work, (provider, "127.0.0.1", core), arguments)?;
        let mut side = Command::new(&line[0]);
        side.args(&line[1..]);
        anyhow::Ok(side)
    };
    let server = Running::start(&mut side(server_core)?)?;
    std::thread::sleep(HEAD_START);
    reported_time(&Running::start(side(client_core)?.arg("127.0.0.1"))?.output_against(server)?)
}

pub fn reported_time(output: &str) -> Result<f64> {
    let figure = output.split_once("usec/xfer: ").and_then(|(_, rest)| rest.split(',').next()?.parse().ok());
    figure.with_context(|| format!("the client printed no time: {output}"))
}

/// The program and the arguments of a server. A client's end in the server's address.
pub fn command_line(
    options: &Options,
    work: Work,
    (provider, address, core): (&str, &str, usize),
    arguments: &[&str],
) -> Result<Vec<OsString>> {
    let (program, operation): (_, &[&str]) = match work.pattern {
        Pattern::Latency => ("fi_rdm_tagged_pingpong", &[]),
        Pattern::Stream => ("fi_rdm_tagged_bw", &[]),
        Pattern::WriteBoth => ("fi_rma_bw", &["-e", "rdm", "-o", "write"]),
        Pattern::ReadBoth => ("fi_rma_bw", &["-e", "rdm", "-o", "read"]),
        _ => anyhow::bail!("fabtests has no program for {work}"),
    };
    let [size, core] = [work.size, core].map(|number| number.to_string());
    let common = ["-p", provider, "-m", "-s", address, "-S", &size, "--pin-core", &core];
    let words = common.iter().chain(operation).chain(arguments).map(OsString::from);
    Ok([options.fabtests_bin.join(program).into()].into_iter().chain(words).collect())
}
