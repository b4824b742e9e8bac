//! What a run leaves behind: JSON, Markdown and plots.

mod plot;
pub mod table;
pub mod text;

use std::fs;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::measure::fabric::library_version;
use crate::options::Options;
use table::Table;

#[derive(PartialEq, Serialize, Deserialize)]
struct Setting {
    processor: String,
    cores: [usize; 2],
    kernel: String,
    libfabric: String,
    providers: [String; 2],
}

#[derive(Serialize, Deserialize)]
struct Results {
    setting: Setting,
    tables: Vec<Table>,
}

impl Setting {
    fn now(options: &Options) -> Result<Self> {
        let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
        let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
        Ok(Self {
            processor: model.map_or(std::env::consts::ARCH, |(_, name)| name).to_owned(),
            cores: options.cores(),
            kernel: fs::read_to_string("/proc/sys/kernel/osrelease")?.trim().to_owned(),
            libfabric: library_version(),
            providers: options.labels(),
        })
    }
}

/// Writes the files. A full run of some sections keeps the other sections' tables from earlier runs in that setting.
pub fn save(tables: Vec<Table>, options: &Options) -> Result<()> {
    let directory = if options.is_partial() { options.out.join("partial") } else { options.out.clone() };
    fs::create_dir_all(&directory).with_context(|| format!("creating {}", directory.display()))?;
    let (json, setting) = (directory.join("results.json"), Setting::now(options)?);
    let earlier = fs::read(&json).ok().and_then(|bytes| serde_json::from_slice::<Results>(&bytes).ok());
    let mut results = earlier
        .filter(|earlier| earlier.setting == setting && !options.is_partial())
        .unwrap_or(Results { setting, tables: Vec::new() });
    let measured = tables.len();
    for table in tables {
        match results.tables.iter_mut().find(|old| old.name == table.name) {
            Some(old) => *old = table,
            None => results.tables.push(table),
        }
    }
    fs::write(&json, serde_json::to_string_pretty(&results)?)?;
    fs::write(directory.join("results.md"), markdown(&results))?;
    plot::draw(&results.tables, &directory)?;
    match results.tables.len().saturating_sub(measured) {
        0 => println!("Results are in {}", directory.display()),
        kept => println!("Results are in {}, with {kept} tables from earlier runs", directory.display()),
    }
    Ok(())
}

fn markdown(results: &Results) -> String {
    let Setting { processor, cores: [first, second], kernel, libfabric, .. } = &results.setting;
    let tables = &results.tables;
    let is_sweep = |table: &&Table| table.name.starts_with("sweep");
    let is_long = |table: &&Table| is_sweep(table) || table.name == "hardware";
    let short = tables.iter().filter(|table| !is_long(table)).map(text::markdown);
    let short: Vec<_> = short.chain(tables.iter().filter(is_sweep).map(text::by_size)).collect();
    let long: Vec<_> = tables.iter().filter(is_long).map(text::markdown).collect();
    format!(
        "{}\n\nMeasured by `scripts/bench` on cores {first} and {second} of {processor}, with Linux {kernel} and \
         libfabric {libfabric}.\n\n## Results\n\n{}{}\n{}{}",
        text::summary(tables),
        text::worst(tables),
        short.join("\n"),
        if long.is_empty() { "" } else { "## Times at every size\n\n" },
        long.join("\n")
    )
}
