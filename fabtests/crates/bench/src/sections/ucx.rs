//! UCX's own benchmark over its shared-memory transports.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::targets;
use crate::measure::link::{self, Backlog};
use crate::measure::program::Running;
use crate::measure::team::Team;
use crate::measure::turns;
use crate::measure::work::{Pattern, Work};
use crate::options::Options;
use crate::report::table::{Plan, Table};

const PORT: u16 = 13337;

pub fn compare(options: &Options) -> Table {
    let method = "This harness on the provider and ucx_perftest (UCX_TLS=posix,cma,self), pinned, in alternating short \
        runs. UCX's streams wait for no acknowledgement after a window.";
    let mut table = Table::new("ucx", method, [options.provider.as_str(), "UCX"]);
    for (work, _) in targets::TAGGED.into_iter().chain(targets::ONE_WAY_RMA) {
        table.add(options, Plan::timing(work, Some(targets::NO_SLOWER)), || {
            let time = |index| if index == 0 { provider(options, work) } else { Ok(perftest(options, &[work])?[0]) };
            Ok(turns::between(2, options.budget(2400), time)?.into())
        });
    }
    table
}

pub fn sweep(options: &Options) -> Table {
    let mut table = Table::new("ucx-sweep", "ucx_perftest alone, for the plots.", ["UCX"]);
    let plans = Work::sweep(2).map(|work| Plan::timing(work, None).named(format!("curve-{work}")));
    table.add_all(options, plans, |works| {
        let runs = turns::between(1, Duration::ZERO, |_| perftest(options, works))?;
        Ok(turns::by_row(&runs))
    });
    table
}

/// The mean over one short run, which is what `ucx_perftest` reports too.
fn provider(options: &Options, work: Work) -> Result<f64> {
    let contender = [(options.provider.as_str(), Backlog::None)];
    let samples = link::compare(&Team::pair(options.cores()), work, &contender, Duration::from_millis(30))?;
    Ok(samples.values[0].iter().sum::<f64>() / samples.values[0].len() as f64)
}

fn batch_line(work: Work) -> Result<String> {
    let test = match work.pattern {
        Pattern::Latency => "tag_lat",
        Pattern::Stream => "tag_bw",
        Pattern::Write => "ucp_put_bw",
        Pattern::Read => "ucp_get",
        _ => bail!("ucx_perftest has no test for {work}"),
    };
    let window = if work.pattern.is_ping_pong() { String::new() } else { format!(" -O {}", work.window()) };
    let (size, iterations) = (work.size, work.iterations());
    Ok(format!("row -t {test} -s {size} -n {iterations} -w {}{window}\n", iterations.div_ceil(8)))
}

/// Microseconds for each transfer of each of `works`, from one pair of processes.
fn perftest(options: &Options, works: &[Work]) -> Result<Vec<f64>> {
    let batch = tempfile::NamedTempFile::new()?;
    fs::write(&batch, works.iter().copied().map(batch_line).collect::<Result<String>>()?)?;
    let side = |core: usize| {
        let mut side = Command::new(&options.ucx_perftest);
        side.env("UCX_TLS", "posix,cma,self").env_remove("LD_LIBRARY_PATH");
        side.args(["-f", "-v", "-p", &PORT.to_string(), "-c", &core.to_string(), "-b"]).arg(batch.path());
        side
    };
    let [client_core, server_core] = options.cores();
    let mut server = Running::start(&mut side(server_core))?;
    while !is_listening()? {
        if server.is_over_within(Duration::from_millis(2)) {
            bail!("the server ended before it listened: {}", server.output()?);
        }
    }
    let output = Running::start(side(client_core).arg("127.0.0.1"))?.output_against(server)?;
    // The last field is messages a second, which has more digits than the time.
    let time = |line: &str| Some(1e6 / line.rsplit(',').next()?.trim().parse::<f64>().ok()?);
    let times: Option<Vec<_>> = output.lines().filter(|line| line.starts_with("row,")).map(time).collect();
    let times = times.with_context(|| format!("ucx_perftest printed no rate: {output}"))?;
    ensure!(times.len() == works.len(), "ucx_perftest printed {} of {} rows: {output}", times.len(), works.len());
    Ok(times)
}

/// The server takes the first connection for its client, so it cannot be probed.
fn is_listening() -> Result<bool> {
    Ok(fs::read_to_string("/proc/net/tcp")?.contains(&format!(":{PORT:04X} 00000000:0000 0A")))
}
