//! `mpi_bench.c` under MPICH: over each provider, and over MPICH's own shared memory.

use std::process::Command;

use anyhow::{Result, ensure};

use super::targets;
use crate::measure::program::Running;
use crate::measure::turns;
use crate::measure::work::{KIB, MIB, Pattern, Work};
use crate::options::Options;
use crate::report::table::{Plan, Table};

const SIZES: [usize; 9] = [8, 64, 512, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB];

pub fn run(options: &Options) -> Table {
    let method = "Ping-pong and windows of 64 messages under MPICH, pinned, in alternating short jobs.";
    let [subject, baseline] = options.labels();
    let mut table = Table::new("mpi", method, [subject, baseline, "MPICH's own".to_owned()]);
    let works = [Pattern::Latency, Pattern::Stream].into_iter().flat_map(|pattern| SIZES.map(|size| pattern.of(size)));
    table.add_all(options, works.map(|work| Plan::timing(work, Some(targets::NO_SLOWER))), |works| {
        let providers = options.providers();
        let budget = options.budget(2000 * works.len() as u64);
        Ok(turns::by_row(&turns::between(3, budget, |index| job(options, providers.get(index).copied(), works))?))
    });
    table
}

/// Microseconds for each transfer of each of `works`, over `provider` or else over MPICH's own shared memory.
fn job(options: &Options, provider: Option<&str>, works: &[Work]) -> Result<Vec<f64>> {
    let mut job = Command::new(&options.mpiexec);
    job.args(["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", "2"]);
    job.arg(&options.mpi_program).args(options.cores().map(|core| core.to_string()));
    job.args(works.iter().flat_map(|work| [work.pattern.name().to_owned(), work.size.to_string()]));
    // Without NOLOCAL, ranks on one host never use the provider, though MPICH still opens one.
    job.env("MPIR_CVAR_NOLOCAL", if provider.is_some() { "1" } else { "0" });
    let provider = provider.unwrap_or("shm");
    job.env("MPIR_CVAR_CH4_NETMOD", "ofi").env("FI_PROVIDER", provider).env("MPIR_CVAR_DEBUG_SUMMARY", "1");
    let output = Running::start(&mut job)?.output()?;
    let names_it = |line: &str| line.starts_with("libfabric provider:") && line.split(' ').any(|word| word == provider);
    ensure!(output.lines().any(names_it), "MPICH did not say that it chose {provider}: {output}");
    let times: Vec<f64> = output.lines().filter_map(|line| line.strip_prefix("microseconds ")?.parse().ok()).collect();
    ensure!(times.len() == works.len(), "the job printed {} of {} rows: {output}", times.len(), works.len());
    Ok(times)
}
