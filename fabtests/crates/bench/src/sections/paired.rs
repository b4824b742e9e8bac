//! Rows on which two contenders take turns in one pair of processes.

use super::targets;
use crate::measure::link::{Backlog, compare};
use crate::measure::team::Team;
use crate::measure::work::{Pattern, Work};
use crate::options::Options;
use crate::report::table::{Plan, Table};

const SMALL: [Work; 2] = [Pattern::Latency.of(8), Pattern::Stream.of(8)];

fn both(options: &Options, backlog: Backlog) -> [(&str, Backlog); 2] {
    options.providers().map(|provider| (provider, backlog))
}

pub fn headline(options: &Options) -> Table {
    let method = "Both providers in one pair of pinned processes, taking turns of about 2 ms.";
    let mut table = Table::new("paired", method, options.labels());
    let (team, budget) = (Team::pair(options.cores()), options.budget(1200));
    let rows = [&targets::TAGGED[..], &targets::TWO_WAY_RMA, &targets::ONE_WAY_RMA, &targets::TOUCHED].concat();
    for (work, ratio) in rows {
        let plan = Plan::timing(work, Some(ratio));
        table.add(options, plan, || compare(&team, work, &both(options, Backlog::None), budget));
    }
    for work in SMALL {
        let plan = Plan::timing(work, Some(targets::AMONG_900_TAGS));
        let plan = plan.named(format!("posted/900/{}", work.pattern.name()));
        table.add(options, plan, || compare(&team, work, &both(options, Backlog::Posted(900)), budget));
    }
    table
}

pub fn matching(options: &Options) -> Table {
    let method = format!("8-byte messages on {}, with and without a backlog of other tags.", options.provider);
    let mut table = Table::new("matching", &method, ["with the backlog", "without"]);
    let (team, budget) = (Team::pair(options.cores()), options.budget(600));
    for count in [1000, 10_000, 100_000] {
        for (kind, backlog) in [("posted", Backlog::Posted(count)), ("unexpected", Backlog::Unexpected(count))] {
            let contenders = [backlog, Backlog::None].map(|backlog| (options.provider.as_str(), backlog));
            for work in SMALL {
                let name = format!("flat/{kind}/{count}/{}", work.pattern.name());
                let plan = Plan::timing(work, Some(targets::FLAT)).named(name);
                table.add(options, plan, || compare(&team, work, &contenders, budget));
            }
        }
    }
    table
}

pub fn sweep(options: &Options, with_cma: bool) -> Table {
    let mut team = Team::pair(options.cores());
    let (name, suffix, method) = if with_cma {
        ("sweep", "cma", "Every power of two, paired, with default settings.")
    } else {
        let disable = |provider: &str| (weft_process::parameter(provider, "disable_cma"), "1".to_owned());
        team.environment = options.providers().map(disable).into();
        ("sweep-no-cma", "no-cma", "Every power of two, paired, with CMA disabled in both providers.")
    };
    let mut table = Table::new(name, method, options.labels());
    for work in Work::sweep(1) {
        let plan = Plan::timing(work, Some(targets::NO_SLOWER)).named(format!("{work}/{suffix}"));
        table.add(options, plan, || compare(&team, work, &both(options, Backlog::None), options.budget(240)));
    }
    table
}
