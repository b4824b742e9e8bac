//! Runs upstream's unmodified fabtests against one provider, and judges each case by what the provider
//! is expected to pass.

mod cases;
mod launch;
mod options;
mod ready;

use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::launch::{Launch, Outcome};
use crate::options::Options;

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: Vec<String>,
    /// Cases that did not pass and were not expected to.
    others: usize,
}

fn run(options: &Options) -> Result<Tally> {
    let mut cases = cases::load(options)?;
    cases.retain(|case| (case.expected || options.all) && options.selects(&case.command));
    ensure!(
        !cases.is_empty(),
        "no case is selected for {}; --all also runs those that are not expected",
        options.provider
    );
    if options.address.is_loopback()
        && let Err(error) = weft_process::enter_private_network()
    {
        eprintln!("no private network ({error}); another run of fabtests on this host may disturb this one");
    }

    let mut tally = Tally::default();
    let runs = options.variant.iter().flat_map(|&variant| cases.iter().map(move |case| (variant, case)));
    for (serial, (variant, case)) in runs.enumerate() {
        let started = Instant::now();
        let (outcome, output) = Launch::new(options, variant, serial).run(case)?;
        let name = format!("{} [{}]", case.command, variant.name());
        let failed = outcome.fails(case.expected);
        let verdict = if failed { format!("FAILED ({outcome})") } else { outcome.to_string() };
        println!("{verdict:<12} {:>5.1}s  {name}", started.elapsed().as_secs_f32());
        if failed || options.verbose {
            println!("{output}");
        }
        match outcome {
            Outcome::Pass => tally.passed += 1,
            _ if failed => tally.failed.push(name),
            _ => tally.others += 1,
        }
    }
    Ok(tally)
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let tally = run(&options)?;
    for name in &tally.failed {
        println!("failed: {name}");
    }
    if tally.others > 0 {
        println!("{} cases that are not expected to pass did not", tally.others);
    }
    println!("fabtests on {}: {} passed, {} failed", options.provider, tally.passed, tally.failed.len());
    Ok(if tally.failed.is_empty() && tally.passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
