//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Section {
    /// Both providers and UCX in one pair of processes, taking turns every few milliseconds; also called `ucx`
    #[value(alias = "ucx")]
    Paired,
    /// The same with thread-safe endpoints, and two threads that contend for them
    Threads,
    /// The same on memory that peers map
    Mapped,
    /// The same for sizes from 1 B to 64 MiB, with CMA and without
    Sweep,
    /// Upstream's unmodified benchmarks
    Fabtests,
    /// The same between two network namespaces, over TCP, beside libfabric's tcp
    Tcp,
    /// Two cores with no library in the way
    Hardware,
    /// Many peers, memory, start-up time and more processes than cores
    Scale,
    /// Ping-pong and message rate under MPICH
    Mpi,
    /// The same under Open MPI
    Openmpi,
}

/// Measures Weft beside libfabric's shm, UCX and the bare hardware.
///
/// A missed target is reported and is no error. A row that fails or delivers wrong bytes is one.
#[derive(Parser)]
#[command(name = "scripts/bench", bin_name = "scripts/bench")]
pub struct Options {
    /// What to run [default: everything]
    sections: Vec<Section>,
    /// Only rows whose name has all the parts of one filter, as in `latency/8,stream/1M` or `no-cma`
    #[arg(short, long, value_delimiter = ',')]
    rows: Vec<String>,
    /// Spend a quarter of the time on each row
    #[arg(short, long)]
    quick: bool,
    /// Show the names of the rows and measure nothing
    #[arg(short, long)]
    pub list: bool,
    /// The provider under test
    #[arg(short, long, default_value = "weft_shm")]
    pub provider: String,
    /// The provider to compare it with
    #[arg(short, long, default_value = "shm")]
    pub baseline: String,
    /// The two cores to use [default: the first two allowed]
    #[arg(long, value_delimiter = ',')]
    cores: Vec<usize>,
    /// Idle peers in the scale section
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub idle_peers: u16,
    /// Processes that all talk to each other in the scale section
    #[arg(long, default_value_t = 256, value_parser = clap::value_parser!(u16).range(2..=1024))]
    pub processes: u16,
    /// Print the tables as Markdown
    #[arg(long)]
    pub markdown: bool,
    /// Where results.json, results.md and the plots go; a quick or filtered run uses its subdirectory `partial`
    #[arg(short, long, env = "WEFT_BENCH_OUT", default_value = "target/bench")]
    pub out: PathBuf,
    /// The directory of upstream's fabtests
    #[arg(long, env = "FABTESTS_BIN", default_value = "/usr/bin")]
    pub fabtests_bin: PathBuf,
    /// This host's address and the other's, under fabtests/hosts/two-hosts
    #[arg(long, env = "HOST_ADDR", hide = true)]
    pub host_address: Option<String>,
    #[arg(long, env = "PEER_ADDR", hide = true)]
    pub peer_address: Option<String>,
    /// ucx_port.c, built as a shared library
    #[arg(long, env = "WEFT_BENCH_UCX_PORT", default_value = "libucx_port.so")]
    pub ucx_port: PathBuf,
    /// Accepted and ignored, since UCX runs inside the benchmark's own processes
    #[arg(long = "ucx-perftest", value_name = "PATH")]
    _ucx_perftest: Option<PathBuf>,
    /// MPICH's launcher
    #[arg(long, env = "WEFT_BENCH_MPIEXEC", default_value = "mpiexec")]
    pub mpiexec: PathBuf,
    /// mpi_bench.c, built against that MPICH
    #[arg(long, env = "WEFT_BENCH_MPI_PROGRAM", default_value = "mpi_bench")]
    pub mpi_program: PathBuf,
    /// Open MPI's launcher
    #[arg(long, env = "WEFT_BENCH_OPENMPI_MPIEXEC", default_value = "mpiexec")]
    pub openmpi_mpiexec: PathBuf,
    /// mpi_bench.c, built against that Open MPI
    #[arg(long, env = "WEFT_BENCH_OPENMPI_PROGRAM", default_value = "openmpi_bench")]
    pub openmpi_program: PathBuf,
}

impl Options {
    /// Picks the cores, or checks those that were asked for.
    pub fn with_cores(mut self) -> Result<Self> {
        let mask = sched_getaffinity(Pid::from_raw(0))?;
        let allowed: Vec<usize> = (0..CpuSet::count()).filter(|&core| mask.is_set(core) == Ok(true)).collect();
        if self.cores.is_empty() {
            self.cores = allowed.iter().copied().take(2).collect();
        }
        ensure!(
            matches!(self.cores[..], [a, b] if a != b && allowed.contains(&a) && allowed.contains(&b)),
            "two different cores out of {allowed:?} are needed, not {:?}",
            self.cores
        );
        Ok(self)
    }

    pub fn cores(&self) -> [usize; 2] {
        [self.cores[0], self.cores[1]]
    }

    pub fn sections(&self) -> Vec<Section> {
        let asked = if self.sections.is_empty() { Section::value_variants() } else { &self.sections };
        (0..asked.len()).filter(|&index| !asked[..index].contains(&asked[index])).map(|index| asked[index]).collect()
    }

    pub fn selects(&self, row: &str) -> bool {
        let matches = |filter: &String| filter.split('/').all(|part| row.split('/').any(|own| own == part));
        self.rows.is_empty() || self.rows.iter().any(matches)
    }

    /// Whether the figures are too few or too rough to replace those of a full run.
    pub fn is_partial(&self) -> bool {
        self.quick || !self.rows.is_empty()
    }

    /// The time for a row that gets `millis` in a full run.
    pub fn budget(&self, millis: u64) -> Duration {
        Duration::from_millis(if self.quick { millis / 4 } else { millis })
    }

    /// The provider under test, then the baseline.
    pub fn providers(&self) -> [&str; 2] {
        [&self.provider, &self.baseline]
    }

    /// Their column headings.
    pub fn labels(&self) -> [String; 2] {
        let baseline = if self.baseline == "shm" { "upstream shm" } else { &self.baseline };
        [self.provider.clone(), baseline.to_owned()]
    }
}
