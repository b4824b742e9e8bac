//! Tables as text, for a terminal or as Markdown.

use super::table::{Row, Spread, Table, Target};

pub const LEGEND: &str = "Figures are medians, with the best in brackets; times are for one transfer. A ratio is the median, over \
    all rounds, of the other's cost divided by the first column's, so above 1 the first column wins; its quartiles \
    follow in brackets. Crossing is the time that a cache line took between the two cores meanwhile.";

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
        (None, None) => "",
    }
}

fn target(row: &Row) -> Option<String> {
    row.plan.target.map(|target| match target {
        Target::Ratio(least) => format!("{least:.2}x"),
        Target::AtMost(most) => format!("≤ {most} {}", row.plan.unit),
    })
}

/// The cells, column by column with the heading first. Columns with nothing in them are left out.
fn columns(table: &Table) -> Vec<Vec<String>> {
    let column = |heading: &str, cell: &dyn Fn(&Row) -> Option<String>| -> Vec<String> {
        [heading.to_owned()].into_iter().chain(table.rows.iter().map(|row| cell(row).unwrap_or_default())).collect()
    };
    let value = |value: &Spread, unit: &str| match value.samples {
        1 => format!("{} {unit}", figure(value.median)),
        _ => format!("{} {unit} ({})", figure(value.median), figure(value.best)),
    };
    let ratio = |ratio: &Spread| match ratio.samples {
        1 => format!("{:.2}x", ratio.median),
        _ => format!("{:.2}x ({:.2}-{:.2})", ratio.median, ratio.lower_quartile, ratio.upper_quartile),
    };
    let mut columns = vec![column("row", &|row| Some(row.plan.name.clone()))];
    for (index, heading) in table.columns.iter().enumerate() {
        columns.push(column(heading, &|row| row.values.get(index).map(|own| value(own, &row.plan.unit))));
        if index > 0 {
            columns.push(column("ratio", &|row| row.ratios.get(index - 1).map(ratio)));
        }
        if index == 1 {
            columns.push(column("target", &target));
        }
    }
    columns.push(column("result", &|row| Some(verdict(row).to_owned())));
    columns.push(column("rounds", &|row| row.values.first().map(|value| value.samples.to_string())));
    columns.push(column("crossing", &|row| row.crossing_ns.map(|time| format!("{:.0} ns", time.median))));
    columns.retain(|column| column[1..].iter().any(|cell| !cell.is_empty()));
    columns
}

/// The heading and the rows, as cells padded to their column's width.
fn lines(table: &Table) -> Vec<Vec<String>> {
    let mut lines = vec![Vec::new(); table.rows.len() + 1];
    for (index, column) in columns(table).into_iter().enumerate() {
        let width = column.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        for (line, cell) in lines.iter_mut().zip(column) {
            line.push(if index == 0 { format!("{cell:<width$}") } else { format!("{cell:>width$}") });
        }
    }
    lines
}

fn failures(table: &Table) -> String {
    let failure = |row: &Row| row.error.as_ref().map(|error| format!("\n{} failed: {error}\n", row.plan.name));
    table.rows.iter().filter_map(failure).collect()
}

pub fn plain(table: &Table) -> String {
    let body: String = lines(table).iter().map(|cells| cells.join("  ").trim_end().to_owned() + "\n").collect();
    format!("== {}: {}\n{body}{}", table.name, table.method, failures(table))
}

pub fn markdown(table: &Table) -> String {
    let mut lines = lines(table);
    let rule = (0..lines[0].len()).map(|index| if index == 0 { "---" } else { "---:" }.to_owned()).collect();
    lines.insert(1, rule);
    let body: String = lines.iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    format!("### {}\n\n{}\n\n{body}{}", table.name, table.method, failures(table))
}

pub fn summary(tables: &[Table]) -> String {
    let count = |wanted| tables.iter().flat_map(|table| &table.rows).filter(|row| verdict(row) == wanted).count();
    format!("{LEGEND}\n\nTargets: {} met, {} missed. Failed rows: {}.", count("met"), count("MISSED"), count("FAILED"))
}
