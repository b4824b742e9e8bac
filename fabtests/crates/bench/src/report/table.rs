//! Results: tables of rows, with the statistics and the verdicts. Every figure is a cost, so lower is better.

use std::io::{IsTerminal, Write, stderr};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::measure::turns::Samples;
use crate::measure::work::Work;
use crate::options::Options;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Spread {
    pub best: f64,
    pub lower_quartile: f64,
    pub median: f64,
    pub upper_quartile: f64,
    pub samples: usize,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut sorted: Vec<f64> = values.into_iter().collect();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let quantile = |fraction: f64| {
            let position = fraction * last as f64;
            let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
            below + (above - below) * position.fract()
        };
        let [best, lower_quartile, median, upper_quartile] = [0.0, 0.25, 0.5, 0.75].map(quantile);
        Some(Self { best, lower_quartile, median, upper_quartile, samples: sorted.len() })
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// The fastest other column costs at least this many times as much as the first.
    Ratio(f64),
    /// The first column costs at most this much.
    AtMost(f64),
}

/// What a row is to measure.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    pub name: String,
    pub unit: String,
    pub work: Option<Work>,
    pub target: Option<Target>,
}

impl Plan {
    pub fn new(name: impl Into<String>, unit: &str, target: Option<Target>) -> Self {
        Self { name: name.into(), unit: unit.into(), work: None, target }
    }

    /// Microseconds for each transfer of `work`.
    pub fn timing(work: Work, ratio: Option<f64>) -> Self {
        Self { work: Some(work), ..Self::new(work.to_string(), "µs", ratio.map(Target::Ratio)) }
    }

    pub fn named(self, name: String) -> Self {
        Self { name, ..self }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub plan: Plan,
    /// One for each column.
    pub values: Vec<Spread>,
    /// For each column but the first, its cost over the first's in the same round.
    pub ratios: Vec<Spread>,
    pub crossing_ns: Option<Spread>,
    pub met: Option<bool>,
    pub error: Option<String>,
    /// Why the row was left out.
    pub not_run: Option<String>,
}

impl Row {
    fn new(plan: Plan, outcome: Result<Samples>) -> Self {
        let error = outcome.as_ref().err().map(|error| format!("{error:#}"));
        let Samples { values: columns, crossings } = outcome.unwrap_or_default();
        let values: Vec<_> = columns.iter().filter_map(|column| Spread::of(column.iter().copied())).collect();
        let over_first = |column: &Vec<f64>| Spread::of(column.iter().zip(&columns[0]).map(|(own, first)| own / first));
        let ratios: Vec<_> = columns.iter().skip(1).filter_map(over_first).collect();
        let met = plan.target.and_then(|target| match target {
            Target::Ratio(least) => (!ratios.is_empty()).then(|| ratios.iter().all(|ratio| ratio.median >= least)),
            Target::AtMost(most) => values.first().map(|value| value.median <= most),
        });
        Self { plan, values, ratios, crossing_ns: Spread::of(crossings), met, error, not_run: None }
    }

    /// The fastest column but the first, and the ratio to it.
    pub fn closest_rival(&self) -> Option<(usize, &Spread)> {
        (1..).zip(&self.ratios).min_by(|a, b| a.1.median.total_cmp(&b.1.median))
    }
}

#[derive(Serialize, Deserialize)]
pub struct Table {
    pub name: String,
    pub method: String,
    pub columns: Vec<String>,
    /// Whether the first column is the provider under test and the others are its peers.
    pub has_peers: bool,
    pub rows: Vec<Row>,
}

impl Table {
    pub fn new(name: &str, method: &str, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let columns = columns.into_iter().map(Into::into).collect();
        Self { name: name.into(), method: method.into(), columns, has_peers: true, rows: Vec::new() }
    }

    pub fn without_peers(self) -> Self {
        Self { has_peers: false, ..self }
    }

    /// Adds a row with no figures and no verdict, if the options select it.
    pub fn add_not_run(&mut self, options: &Options, plan: Plan, reason: &str) {
        if options.selects(&plan.name) {
            self.rows.push(Row { not_run: Some(reason.into()), ..Row::new(plan, Ok(Samples::default())) });
        }
    }

    /// Measures and adds a row, if the options select it. A failure is kept in the row, so that the others still run.
    pub fn add(&mut self, options: &Options, plan: Plan, measure: impl FnOnce() -> Result<Samples>) {
        if !options.selects(&plan.name) {
            return;
        }
        let outcome = if options.list { Ok(Samples::default()) } else { self.shown(&plan.name, measure) };
        self.rows.push(Row::new(plan, outcome));
    }

    /// Adds the selected rows from one measurement, which returns their samples in order.
    pub fn add_all(
        &mut self,
        options: &Options,
        plans: impl IntoIterator<Item = Plan>,
        measure: impl FnOnce(&[Work]) -> Result<Vec<Samples>>,
    ) {
        let plans: Vec<_> = plans.into_iter().filter(|plan| options.selects(&plan.name)).collect();
        let works: Vec<_> = plans.iter().filter_map(|plan| plan.work).collect();
        let outcome = if options.list || plans.is_empty() {
            Ok(Vec::new())
        } else {
            self.shown(&format!("{} rows", plans.len()), || measure(&works))
        };
        let mut outcome = outcome.map(Vec::into_iter);
        for plan in plans {
            let samples = match &mut outcome {
                Ok(samples) => Ok(samples.next().unwrap_or_default()),
                Err(error) => Err(anyhow::anyhow!("{error:#}")),
            };
            self.rows.push(Row::new(plan, samples));
        }
    }

    /// Says what is being measured, on a line that a terminal then erases.
    fn shown<T>(&self, what: &str, measure: impl FnOnce() -> T) -> T {
        let (end, erase) = if stderr().is_terminal() { ("", "\r\x1b[K") } else { ("\n", "") };
        let _ = write!(stderr(), "measuring {}: {what}{end}", self.name);
        let result = measure();
        let _ = write!(stderr(), "{erase}");
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(target: Target, columns: [[f64; 3]; 2]) -> Row {
        Row::new(Plan::new("row", "µs", Some(target)), Ok(columns.map(Vec::from).to_vec().into()))
    }

    #[test]
    fn the_verdict_rests_on_ratios_within_rounds() {
        // The ratio of the medians would be 4.
        let columns = [[1.0, 1.0, 4.0], [2.0, 4.0, 8.0]];
        assert_eq!(row(Target::Ratio(2.0), columns).met, Some(true));
        assert_eq!(row(Target::Ratio(2.1), columns).met, Some(false));
        assert_eq!(row(Target::AtMost(1.0), columns).met, Some(true));
        assert_eq!(row(Target::AtMost(0.9), columns).met, Some(false));
    }

    #[test]
    fn the_verdict_rests_on_the_faster_peer() {
        let plan = Plan::new("row", "µs", Some(Target::Ratio(1.0)));
        let row = Row::new(plan, Ok(vec![vec![2.0], vec![6.0], vec![1.0]].into()));
        assert_eq!(row.met, Some(false));
        assert_eq!(row.closest_rival().map(|(column, ratio)| (column, ratio.median)), Some((2, 0.5)));
    }

    #[test]
    fn a_failed_row_meets_no_target() {
        let failed = Row::new(Plan::new("row", "µs", Some(Target::AtMost(1.0))), Err(anyhow::anyhow!("lost")));
        assert_eq!((failed.met, failed.error.as_deref()), (None, Some("lost")));
    }
}
