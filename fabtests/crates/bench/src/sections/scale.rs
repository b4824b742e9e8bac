//! Many peers, memory, start-up time, and more processes than cores.

use std::time::Instant;

use anyhow::{Context, Result};

use super::targets;
use crate::measure::buffer::Buffers;
use crate::measure::crowd::AllToAll;
use crate::measure::fabric::{Domain, Endpoint, Info, Needs};
use crate::measure::link::Link;
use crate::measure::port::Port;
use crate::measure::team::{Member, Team};
use crate::measure::turns::{self, Contender, Samples};
use crate::measure::work::{KIB, MIB, Pattern, size_name};
use crate::options::Options;
use crate::report::table::{Plan, Table, Target};

/// The idle peers are endpoints spread over this many sleeping processes.
const IDLE_PROCESSES: usize = 10;
const GREETING_TAG: u64 = 1 << 59;
const GREETING_SIZE: usize = 8;

pub fn idle(options: &Options) -> Table {
    let method = format!(
        "8-byte latency on {}, paired. Each idle peer has exchanged a message with both sides.",
        options.provider
    );
    let mut table = Table::new("idle-peers", &method, ["with idle peers", "with one peer"]).without_peers();
    let (work, count) = (Pattern::Latency.of(8), usize::from(options.idle_peers));
    let plan = Plan::timing(work, Some(targets::AMONG_IDLE_PEERS)).named(format!("idle/{count}"));
    table.add(options, plan, || {
        Team::crowd(2 + IDLE_PROCESSES, options.cores()).run(|member| {
            let buffers = Buffers::new(work.size)?;
            let Some(pair) = member.pair() else {
                let share = (member.rank - 2..count).step_by(IDLE_PROCESSES).count();
                return sit_idle(member, &options.provider, share, &buffers).map(|()| Samples::default());
            };
            let open = |peers| {
                Link::open(pair, Endpoint::alone(&options.provider, Needs::default(), peers)?, work, &buffers, false)
            };
            let mut links = [open(count + 1)?, open(1)?];
            greet_idle_peers(member, &mut links[0].port, &buffers)?;
            let samples = turns::within(pair, &mut links, options.budget(1000))?;
            member.meet()?;
            Ok(samples)
        })
    });
    table
}

/// Answers each idle peer's greeting, which it sends once the one before it in its process has been answered.
fn greet_idle_peers(member: Member, endpoint: &mut Endpoint, buffers: &Buffers) -> Result<()> {
    let names = member.gather(&vec![endpoint.name()?])?;
    endpoint.yields = true;
    for (rank, names) in names.iter().enumerate().skip(2) {
        for name in names {
            let peer = endpoint.insert(name)?;
            endpoint.receive(&buffers.sink, GREETING_SIZE, GREETING_TAG + rank as u64)?;
            endpoint.finish_receives()?;
            endpoint.send(&buffers.source, GREETING_SIZE, peer, GREETING_TAG)?;
        }
    }
    member.meet_while(|| endpoint.progress())?;
    endpoint.yields = false;
    Ok(())
}

/// Opens `count` endpoints, has each greet both members of the pair, and sleeps until they are done.
fn sit_idle(member: Member, provider: &str, count: usize, buffers: &Buffers) -> Result<()> {
    let domain = Domain::open(Info::get(provider, Needs::default())?)?;
    let mut endpoints = (0..count).map(|_| Endpoint::open(&domain, 2)).collect::<Result<Vec<_>>>()?;
    let names = member.gather(&endpoints.iter().map(Endpoint::name).collect::<Result<Vec<_>>>()?)?;
    for endpoint in &mut endpoints {
        endpoint.yields = true;
        for name in names[..2].iter().flatten() {
            let peer = endpoint.insert(name)?;
            endpoint.receive(&buffers.sink, GREETING_SIZE, GREETING_TAG)?;
            endpoint.send(&buffers.source, GREETING_SIZE, peer, GREETING_TAG + member.rank as u64)?;
        }
        endpoint.finish_receives()?;
    }
    member.meet()?;
    member.meet()
}

pub fn costs(options: &Options) -> Table {
    let method = "Memory is the mean growth of Pss from before fi_fabric, after 32 messages of 512 B and one each of 4 \
        and 32 KiB to every peer. Opening runs from fi_av_open to fi_enable. The eight processes exchange all-to-all \
        on two cores, and yield when idle.";
    let mut table = Table::new("scale", method, options.labels());
    let providers = options.providers();
    for (size, most) in [(usize::from(options.processes), 8.0), (2, 3.0)] {
        table.add(options, Plan::new(format!("memory/{size}"), "MiB", Some(Target::AtMost(most))), || {
            let team = Team::crowd(size, options.cores());
            let mean = |&provider: &&str| Ok(vec![team.run(|member| memory(member, provider))?]);
            Ok(providers.iter().map(mean).collect::<Result<Vec<_>>>()?.into())
        });
    }
    table.add(options, Plan::new("open", "µs", Some(Target::AtMost(1000.0))), || {
        let team = Team { size: 1, ..Team::pair(options.cores()) };
        let time = |index: usize| team.run(|_| opening_time(providers[index]));
        Ok(turns::between(2, options.budget(1000), time)?.into())
    });
    for size in [8, 4 * KIB, 64 * KIB, MIB] {
        let plan = Plan::new(format!("eight/{}", size_name(size)), "µs", Some(Target::Ratio(targets::NO_SLOWER)));
        table.add(options, plan, || {
            Team::crowd(8, options.cores()).run(|member| {
                let (buffers, sizes) = (Buffers::new(size)?, [size]);
                let connect = |provider| {
                    let endpoint = Endpoint::alone(provider, Needs::default(), member.size)?;
                    AllToAll::connect(member, endpoint, &buffers, &sizes)
                };
                let mut contenders = [connect(providers[0])?, connect(providers[1])?];
                turns::within(member, &mut contenders, options.budget(1200))
            })
        });
    }
    table
}

/// The mean MiB that the provider takes in a process, once all have talked to each other.
fn memory(member: Member, provider: &str) -> Result<f64> {
    let sizes = [&[512; 32][..], &[4 * KIB, 32 * KIB]].concat();
    let (buffers, info) = (Buffers::new(32 * KIB)?, Info::get(provider, Needs::default())?);
    member.meet()?;
    let before = proportional_set_size()?;
    member.meet()?;
    let endpoint = Endpoint::open(&Domain::open(info)?, member.size)?;
    let mut traffic = AllToAll::connect(member, endpoint, &buffers, &sizes)?;
    traffic.verify(member, 1)?;
    let growth = proportional_set_size()? - before;
    Ok(member.gather(&growth)?.iter().sum::<f64>() / member.size as f64)
}

/// In MiB.
fn proportional_set_size() -> Result<f64> {
    let rollup = std::fs::read_to_string("/proc/self/smaps_rollup")?;
    let field = rollup.lines().find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next());
    Ok(field.context("no Pss in smaps_rollup")?.parse::<f64>()? / 1024.0)
}

/// The microseconds that the first endpoint of a process takes to open, with its queues and address vector.
fn opening_time(provider: &str) -> Result<f64> {
    let domain = Domain::open(Info::get(provider, Needs::default())?)?;
    let start = Instant::now();
    let _endpoint = Endpoint::open(&domain, 1)?;
    Ok(start.elapsed().as_secs_f64() * 1e6)
}
