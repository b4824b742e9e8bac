//! Upstream's own benchmarks between two network namespaces on a veth pair: `weft` beside libfabric's `tcp`.

use std::process::Command;

use anyhow::{Context, Result};

use super::fabtests::{command_line, reported_time};
use super::targets;
use crate::measure::program::Running;
use crate::measure::turns;
use crate::measure::work::{Pattern, Work};
use crate::options::Options;
use crate::report::table::{Plan, Table};

const PROVIDERS: [&str; 2] = ["weft", "tcp"];
/// Where fabtests' servers listen.
const PORT: u16 = 9228;

pub fn run(options: &Options) -> Table {
    let method = "Upstream's fi_rdm_tagged_pingpong and fi_rdm_tagged_bw between two network namespaces on a veth pair with \
                  packets of 1,500 bytes, pinned, in alternating short runs. The loopback rows have packets of 64 KiB. \
                  Where the host's congestion control is BBR, Weft replaces it and upstream does not; the keep-bbr rows \
                  have the host's on both.";
    let mut table = Table::new("tcp", method, ["weft".to_owned(), "upstream tcp".to_owned()]);
    let short_streams = targets::over_tcp().filter(|(work, _)| work.pattern == Pattern::Stream && work.size <= 4096);
    let long = targets::over_tcp().filter(|(work, _)| [64 << 10, 1 << 20].contains(&work.size));
    let rows = targets::over_tcp()
        .map(|row| (row, Wire::Veth))
        .chain(long.map(|row| (row, Wire::VethKeepingBbr)))
        .chain(short_streams.map(|row| (row, Wire::Loopback)));
    for ((work, ratio), wire) in rows {
        let suffix = match wire {
            Wire::Veth => "tcp",
            Wire::VethKeepingBbr => "tcp/keep-bbr",
            Wire::Loopback => "loopback",
        };
        let name = format!("{work}/{suffix}");
        table.add(options, Plan::timing(work, Some(ratio)).named(name), || {
            once(options, (PROVIDERS[0], wire), work, &["-v", "-I", "4", "-w", "0", "-W", "4"])?;
            // Some tens of milliseconds.
            let each = if work.pattern == Pattern::Stream { 2 } else { 10 } + work.size / 4000;
            let iterations = (60_000 / each).next_multiple_of(64);
            let [timed, warm_up] = [iterations, (iterations / 8).next_multiple_of(64)].map(|count| count.to_string());
            let time = |index: usize| once(options, (PROVIDERS[index], wire), work, &["-I", &timed, "-w", &warm_up]);
            Ok(turns::between(2, options.budget(3000), time)?.into())
        });
    }
    table
}

#[derive(Clone, Copy, PartialEq)]
enum Wire {
    Veth,
    VethKeepingBbr,
    Loopback,
}

fn once(options: &Options, (provider, wire): (&str, Wire), work: Work, arguments: &[&str]) -> Result<f64> {
    let addresses = options.host_address.as_deref().zip(options.peer_address.as_deref());
    let (here, there) = addresses.context("this section needs the two hosts that scripts/bench makes")?;
    let (outer, here, there) =
        if wire != Wire::Loopback { ("on-peer", here, there) } else { ("env", "127.0.0.1", "127.0.0.1") };
    let [client_core, server_core] = options.cores();
    let side = |outer: &str, address, core| {
        let mut side = Command::new(outer);
        side.args(command_line(options, work, (provider, address, core), arguments)?);
        side.env("FI_WEFT_AUTH_KEY", "a-key-for-the-benchmark");
        side.envs((wire == Wire::Loopback).then_some(("FI_WEFT_TRANSPORTS", "tcp")));
        side.envs((wire == Wire::VethKeepingBbr).then_some(("FI_WEFT_KEEP_BBR", "1")));
        anyhow::Ok(side)
    };
    let mut server = Running::start(&mut side(outer, there, server_core)?)?;
    server.await_listening(PORT);
    reported_time(&Running::start(side("env", here, client_core)?.arg(there))?.output_against(server)?)
}
