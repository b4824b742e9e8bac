//! Rows on which the contenders take turns in one pair of processes.

use super::targets;
use crate::measure::entrant::{Entrant, Library, compare};
use crate::measure::fabric::{Domain, Info, Needs};
use crate::measure::link::Backlog;
use crate::measure::team::{Member, Team};
use crate::measure::threads::Contending;
use crate::measure::turns;
use crate::measure::work::{Pattern, Work};
use crate::options::Options;
use crate::report::table::{Plan, Table, Target};

const SMALL: [Work; 2] = [Pattern::Latency.of(8), Pattern::Stream.of(8)];

fn providers(options: &Options, backlog: Backlog) -> [Entrant<'_>; 2] {
    options.providers().map(|provider| Entrant::new(Library::Provider(provider, backlog)))
}

/// The provider under test, the baseline and UCX.
fn all_three(options: &Options) -> [Entrant<'_>; 3] {
    let [subject, baseline] = providers(options, Backlog::None);
    [subject, baseline, Entrant::new(Library::Ucx(&options.ucx_port))]
}

fn labels(options: &Options) -> Vec<String> {
    [&options.labels()[..], &["UCX".to_owned()]].concat()
}

/// A pair in which UCX has only its shared-memory transports.
fn pair(options: &Options, with_cma: bool) -> Team {
    let mut team = Team::pair(options.cores());
    team.environment.push(("UCX_TLS".into(), if with_cma { "posix,cma,self" } else { "posix,self" }.into()));
    if !with_cma {
        let disable = |provider: &str| (weft_process::parameter(provider, "disable_cma"), "1".to_owned());
        team.environment.extend(options.providers().map(disable));
    }
    team
}

pub fn headline(options: &Options) -> Table {
    let method = "All three in one pair of pinned processes, taking turns of about 2 ms.";
    let mut table = Table::new("paired", method, labels(options));
    let (team, budget) = (pair(options, true), options.budget(700));
    for (work, ratio) in targets::AGAINST_BOTH {
        table.add(options, Plan::timing(work, Some(ratio)), || compare(&team, work, &all_three(options), budget));
    }
    table
}

pub fn providers_only(options: &Options) -> Table {
    let method = "The two providers alone, paired: RMA in both directions, windows of reads, and 900 other tags.";
    let mut table = Table::new("providers", method, options.labels());
    let (team, budget) = (pair(options, true), options.budget(500));
    for (work, ratio) in targets::TWO_WAY_RMA.into_iter().chain(targets::WINDOWS_OF_READS) {
        let plan = Plan::timing(work, Some(ratio));
        table.add(options, plan, || compare(&team, work, &providers(options, Backlog::None), budget));
    }
    for work in SMALL {
        let plan = Plan::timing(work, Some(targets::AMONG_900_TAGS));
        let plan = plan.named(format!("posted/900/{}", work.pattern.name()));
        table.add(options, plan, || compare(&team, work, &providers(options, Backlog::Posted(900)), budget));
    }
    table
}

pub fn thread_safe(options: &Options) -> Table {
    let method = "`FI_THREAD_SAFE` and UCX's `UCS_THREAD_MODE_MULTI`, used by one thread, paired.";
    let mut table = Table::new("thread-safe", method, labels(options));
    let (team, budget) = (pair(options, true), options.budget(700));
    let entrants = all_three(options).map(|entrant| Entrant { thread_safe: true, ..entrant });
    for (work, ratio) in targets::THREAD_SAFE {
        let plan = Plan::timing(work, Some(ratio)).named(format!("{work}/thread-safe"));
        table.add(options, plan, || compare(&team, work, &entrants, budget));
    }
    table
}

pub fn contending(options: &Options) -> Table {
    let method = "Two threads of one process, one on each core, each pass 8-byte messages one at a time between the \
        same two `FI_THREAD_SAFE` endpoints. The providers take turns.";
    let mut table = Table::new("two-threads", method, options.labels());
    table.add(options, Plan::new("two-threads/8", "µs", Some(Target::Ratio(targets::NO_SLOWER))), || {
        Team { size: 1, ..pair(options, true) }.run(|member| {
            let [subject, baseline] = options.providers().map(|provider| Contending::open(provider, options.cores()));
            turns::within(member, &mut [subject?, baseline?], options.budget(1000))
        })
    });
    table
}

pub fn mapped(options: &Options) -> Table {
    let method =
        "The provider's window is from `weft_memory_ops_v1`, and the last column's is allocated by UCX. Paired.";
    let mut table = Table::new("mapped", method, labels(options).into_iter().chain(["UCX, allocated".to_owned()]));
    let (team, budget) = (pair(options, true), options.budget(700));
    let [subject, baseline, ucx] = all_three(options);
    let entrants = [Entrant { mapped: true, ..subject }, baseline, ucx, Entrant { mapped: true, ..ucx }];
    let offers = |_: Member| {
        Ok(Domain::open(Info::get(&options.provider, Needs { rma: true, ..Needs::default() })?)?.maps_memory())
    };
    // Any other failure shows in the rows.
    let refused = !options.list && matches!(Team { size: 1, ..pair(options, true) }.run(offers), Ok(false));
    for (work, ratio) in targets::MAPPED {
        let plan = Plan::timing(work, Some(ratio)).named(format!("{work}/mapped"));
        if refused {
            table.add_not_run(options, plan, "fi_open_ops refuses weft_memory_ops_v1");
        } else {
            table.add(options, plan, || compare(&team, work, &entrants, budget));
        }
    }
    table
}

pub fn matching(options: &Options) -> Table {
    let method = format!("8-byte messages on {}, with and without a backlog of other tags.", options.provider);
    let mut table = Table::new("matching", &method, ["with the backlog", "without"]).without_peers();
    let (team, budget) = (pair(options, true), options.budget(300));
    for count in [1000, 10_000, 100_000] {
        for (kind, backlog) in [("posted", Backlog::Posted(count)), ("unexpected", Backlog::Unexpected(count))] {
            let entrants = [backlog, Backlog::None].map(|backlog| providers(options, backlog)[0]);
            for work in SMALL {
                let name = format!("flat/{kind}/{count}/{}", work.pattern.name());
                let plan = Plan::timing(work, Some(targets::FLAT)).named(name);
                table.add(options, plan, || compare(&team, work, &entrants, budget));
            }
        }
    }
    table
}

pub fn sweep(options: &Options) -> Table {
    let method = "Every power of two and sizes between them, paired, with default settings.";
    let patterns = [Pattern::Latency, Pattern::Stream, Pattern::Touched, Pattern::Write, Pattern::ReadOne];
    let works = patterns.into_iter().flat_map(Work::all_sizes);
    add_sweep(options, Table::new("sweep", method, labels(options)), works, true)
}

pub fn sweep_without_cma(options: &Options) -> Table {
    let method = "Every power of two, paired, with CMA disabled in all three.";
    add_sweep(options, Table::new("sweep-no-cma", method, labels(options)), Work::sweep(), false)
}

fn add_sweep(options: &Options, mut table: Table, works: impl Iterator<Item = Work>, with_cma: bool) -> Table {
    let (suffix, millis) = if with_cma { ("cma", 140) } else { ("no-cma", 70) };
    let team = pair(options, with_cma);
    for work in works {
        let plan = Plan::timing(work, Some(targets::NO_SLOWER)).named(format!("{work}/{suffix}"));
        table.add(options, plan, || compare(&team, work, &all_three(options), options.budget(millis)));
    }
    table
}
