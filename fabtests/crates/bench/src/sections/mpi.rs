//! `mpi_bench.c` under MPICH and Open MPI: over providers, and over each library's own shared memory.

use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::targets;
use crate::measure::program::Running;
use crate::measure::turns;
use crate::measure::work::{KIB, MIB, Pattern, Work};
use crate::options::Options;
use crate::report::table::{Plan, Table};

const SIZES: [usize; 10] = [8, 64, 512, 4 * KIB, 16 * KIB, 32 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB];

pub fn mpich(options: &Options) -> Table {
    let method = "Ping-pong and windows of 64 messages under MPICH, pinned, in alternating short jobs.";
    let [subject, baseline] = options.labels();
    let table = Table::new("mpi", method, [subject, baseline, "MPICH's own".to_owned()]);
    measure(options, table, 700, |index, works| mpich_job(options, options.providers().get(index).copied(), works))
}

pub fn open_mpi(options: &Options) -> Table {
    let method = "Ping-pong and windows of 64 messages under Open MPI, pinned, in alternating short jobs. The provider \
        is under `pml/cm` and `mtl/ofi`, and `btl/sm` under `pml/ob1`.";
    let table = Table::new("openmpi", method, [options.provider.as_str(), "Open MPI's btl/sm"]);
    measure(options, table, 1000, |index, works| open_mpi_job(options, index == 0, works))
}

/// Spends `millis` for each row on jobs. `job` runs one for a column, and returns microseconds for each transfer.
fn measure(
    options: &Options,
    mut table: Table,
    millis: u64,
    job: impl Fn(usize, &[Work]) -> Result<Vec<f64>>,
) -> Table {
    let columns = table.columns.len();
    let works = [Pattern::Latency, Pattern::Stream].into_iter().flat_map(|pattern| SIZES.map(|size| pattern.of(size)));
    table.add_all(options, works.map(|work| Plan::timing(work, Some(targets::NO_SLOWER))), |works| {
        let budget = options.budget(millis * works.len() as u64);
        Ok(turns::by_row(&turns::between(columns, budget, |index| job(index, works))?))
    });
    table
}

/// Over `provider`, or else over MPICH's own shared memory.
fn mpich_job(options: &Options, provider: Option<&str>, works: &[Work]) -> Result<Vec<f64>> {
    let mut job = Command::new(&options.mpiexec);
    job.args(["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]);
    // Without NOLOCAL, ranks on one host never use the provider, though MPICH still opens one.
    job.env("MPIR_CVAR_NOLOCAL", if provider.is_some() { "1" } else { "0" });
    let provider = provider.unwrap_or("shm");
    job.env("MPIR_CVAR_CH4_NETMOD", "ofi").env("FI_PROVIDER", provider).env("MPIR_CVAR_DEBUG_SUMMARY", "1");
    let output = launch(options, job, &options.mpi_program, works)?;
    let names_it = |line: &str| line.starts_with("libfabric provider:") && line.split(' ').any(|word| word == provider);
    ensure!(output.lines().any(names_it), "MPICH did not say that it chose {provider}: {output}");
    times(&output, works)
}

/// Each job has one way to reach the other rank, and fails without it.
fn open_mpi_job(options: &Options, over_provider: bool, works: &[Work]) -> Result<Vec<f64>> {
    let mut job = Command::new(&options.openmpi_mpiexec);
    job.args(["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "0"]);
    job.args(["--mca", "coll", "^ucc", "--mca", "osc", "^ucx"]).env_remove("LD_LIBRARY_PATH");
    if over_provider {
        let provider = options.provider.as_str();
        job.args(["--mca", "pml", "cm", "--mca", "mtl", "ofi", "--mca", "btl", "self"]);
        job.env("FI_PROVIDER", provider).env(weft_process::parameter(provider, "claim_remote_comm"), "1");
    } else {
        job.args(["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]);
    }
    times(&launch(options, job, &options.openmpi_program, works)?, works)
}

fn launch(options: &Options, mut job: Command, program: &Path, works: &[Work]) -> Result<String> {
    job.args(["-n", "2"]).arg(program).args(options.cores().map(|core| core.to_string()));
    job.args(works.iter().flat_map(|work| [work.pattern.name().to_owned(), work.size.to_string()]));
    Running::start(&mut job)?.output()
}

fn times(output: &str, works: &[Work]) -> Result<Vec<f64>> {
    let times: Vec<f64> = output.lines().filter_map(|line| line.strip_prefix("microseconds ")?.parse().ok()).collect();
    ensure!(times.len() == works.len(), "the job printed {} of {} rows: {output}", times.len(), works.len());
    Ok(times)
}
