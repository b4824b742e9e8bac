//! Tables as text, for a terminal or as Markdown.

use std::collections::BTreeSet;

use super::table::{Row, Spread, Table, Target};
use crate::measure::work::{Pattern, size_name};

const LEGEND: &str = "Figures are medians, and times are for one transfer. A ratio is the median, over all rounds, of \
    the fastest other column's cost divided by the first column's, so above 1 the first column wins; its quartiles \
    follow in brackets. A terminal also shows each best figure, and the time that a cache line took to cross.";

/// How many rows the table of the worst has.
const WORST_ROWS: usize = 10;

/// Three significant digits.
fn figure(value: f64) -> String {
    let decimals = if value > 0.0 { (2.0 - value.log10().floor()).clamp(0.0, 4.0) as usize } else { 0 };
    format!("{value:.decimals$}")
}

fn verdict(row: &Row) -> &'static str {
    match (&row.error, row.met) {
        (Some(_), _) => "FAILED",
        (None, Some(true)) => "met",
        (None, Some(false)) => "MISSED",
        (None, None) if row.not_run.is_some() => "NOT RUN",
        (None, None) => "",
    }
}

fn target(row: &Row) -> Option<String> {
    row.plan.target.map(|target| match target {
        Target::Ratio(least) => format!("{least:.2}x"),
        Target::AtMost(most) => format!("≤ {most} {}", row.plan.unit),
    })
}

fn ratio(ratio: &Spread) -> String {
    match ratio.samples {
        1 => format!("{:.2}x", ratio.median),
        _ => format!("{:.2}x ({:.2}-{:.2})", ratio.median, ratio.lower_quartile, ratio.upper_quartile),
    }
}

/// The cells, column by column with the heading first. Columns with nothing in them are left out.
fn columns(table: &Table, detailed: bool) -> Vec<Vec<String>> {
    let column = |heading: &str, cell: &dyn Fn(&Row) -> Option<String>| -> Vec<String> {
        [heading.to_owned()].into_iter().chain(table.rows.iter().map(|row| cell(row).unwrap_or_default())).collect()
    };
    let value = |value: &Spread, unit: &str| match value.samples {
        2.. if detailed => format!("{} {unit} ({})", figure(value.median), figure(value.best)),
        _ => format!("{} {unit}", figure(value.median)),
    };
    let mut columns = vec![column("row", &|row| Some(row.plan.name.clone()))];
    for (index, heading) in table.columns.iter().enumerate() {
        columns.push(column(heading, &|row| row.values.get(index).map(|own| value(own, &row.plan.unit))));
    }
    columns.push(column("ratio", &|row| row.closest_rival().map(|(_, own)| ratio(own))));
    columns.push(column("target", &target));
    columns.push(column("result", &|row| Some(verdict(row).to_owned())));
    if detailed {
        columns.push(column("rounds", &|row| row.values.first().map(|value| value.samples.to_string())));
        columns.push(column("crossing", &|row| row.crossing_ns.map(|time| format!("{:.0} ns", time.median))));
    }
    columns.retain(|column| column[1..].iter().any(|cell| !cell.is_empty()));
    columns
}

/// The heading and the rows, as cells padded to their column's width.
fn lines(table: &Table, detailed: bool) -> Vec<Vec<String>> {
    let mut lines = vec![Vec::new(); table.rows.len() + 1];
    for (index, column) in columns(table, detailed).into_iter().enumerate() {
        let width = column.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(column) {
            line.push(if index == 0 { format!("{cell:<width$}") } else { format!("{cell:>width$}") });
        }
    }
    lines
}

fn failures(table: &Table) -> String {
    let failure = |row: &Row| {
        let failed = row.error.as_ref().map(|error| format!("\n{} failed: {error}\n", row.plan.name));
        failed.or_else(|| row.not_run.as_ref().map(|reason| format!("\n{} was not run: {reason}\n", row.plan.name)))
    };
    table.rows.iter().filter_map(failure).collect()
}

pub fn plain(table: &Table) -> String {
    let body: String = lines(table, true).iter().map(|cells| cells.join("  ").trim_end().to_owned() + "\n").collect();
    format!("== {}: {}\n{body}{}", table.name, table.method, failures(table))
}

pub fn markdown(table: &Table) -> String {
    let mut lines = lines(table, false);
    let rule = (0..lines[0].len()).map(|index| if index == 0 { "---" } else { "---:" }.to_owned()).collect();
    lines.insert(1, rule);
    let body: String = lines.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("### {}\n\n{}\n\n{body}{}", table.name, table.method, failures(table))
}

/// The rows that have a ratio to meet against a peer, the lowest ratio first, each with that peer's column.
fn worst_first(tables: &[Table]) -> Vec<(&Table, &Row, usize, &Spread)> {
    let mut rows = Vec::new();
    for table in tables.iter().filter(|table| table.has_peers) {
        for row in table.rows.iter().filter(|row| matches!(row.plan.target, Some(Target::Ratio(_)))) {
            rows.extend(row.closest_rival().map(|(column, ratio)| (table, row, column, ratio)));
        }
    }
    rows.sort_by(|a, b| a.3.median.total_cmp(&b.3.median));
    rows
}

/// The worst row, the count of each verdict, and how to read the tables.
pub fn summary(tables: &[Table]) -> String {
    let rows = worst_first(tables);
    let worst = rows.first().map_or(String::new(), |(table, row, column, own)| {
        let (name, peer) = (&row.plan.name, &table.columns[*column]);
        let behind = rows.iter().filter(|row| row.3.median < 1.0).count();
        format!(
            "The worst row is `{name}` in `{}`: {} against {peer}. {behind} of {} rows are behind a peer.\n\n",
            table.name,
            ratio(own),
            rows.len()
        )
    });
    let count = |wanted| tables.iter().flat_map(|table| &table.rows).filter(|row| verdict(row) == wanted).count();
    let [met, missed, failed, not_run] = ["met", "MISSED", "FAILED", "NOT RUN"].map(count);
    format!("{worst}Targets: {met} met, {missed} missed. Failed rows: {failed}. Not run: {not_run}.\n\n{LEGEND}")
}

/// The lowest ratios of all tables, as Markdown.
pub fn worst(tables: &[Table]) -> String {
    let line = |&(table, row, column, own): &(&Table, &Row, usize, &Spread)| {
        let [mine, theirs] = [0, column].map(|index| format!("{} {}", figure(row.values[index].median), row.plan.unit));
        let (name, peer) = (&row.plan.name, &table.columns[column]);
        format!("| {name} | {} | {mine} | {peer} | {theirs} | {} |\n", table.name, ratio(own))
    };
    let body: String = worst_first(tables).iter().take(WORST_ROWS).map(line).collect();
    let heading = "| row | table | time | faster peer | its time | ratio |\n| --- | --- | ---: | --- | ---: | ---: |";
    if body.is_empty() { body } else { format!("### worst rows\n\n{heading}\n{body}\n") }
}

/// A sweep's ratios as Markdown, with a line for each size and a column for each pattern. Those that miss are bold.
pub fn by_size(table: &Table) -> String {
    let works = || table.rows.iter().filter_map(|row| row.plan.work);
    let mut patterns: Vec<_> = works().map(|work| work.pattern).collect();
    patterns.dedup();
    let line = |size: usize| {
        let cell = |pattern: &Pattern| {
            let row = table.rows.iter().find(|row| row.plan.work == Some(pattern.of(size)));
            match row.map(|row| (row, row.closest_rival())) {
                Some((row, Some((_, own)))) if row.met == Some(false) => format!(" **{:.2}x** |", own.median),
                Some((_, Some((_, own)))) => format!(" {:.2}x |", own.median),
                other => format!(" {} |", other.map_or("", |(row, _)| verdict(row))),
            }
        };
        format!("| {} |{}\n", size_name(size), patterns.iter().map(cell).collect::<String>())
    };
    let body: String = works().map(|work| work.size).collect::<BTreeSet<_>>().into_iter().map(line).collect();
    let heading: String = patterns.iter().map(|pattern| format!(" {} |", pattern.name())).collect();
    let rule = " ---: |".repeat(patterns.len());
    format!("### {}, ratios by size\n\n{}\n\n| bytes |{heading}\n| --- |{rule}\n{body}", table.name, table.method)
}
