//! Latency and bandwidth against size, as SVG.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

use super::table::{Row, Table};
use crate::measure::work::{Pattern, size_name};

const WEFT: RGBColor = RGBColor(0, 114, 178);
const UPSTREAM: RGBColor = RGBColor(213, 94, 0);
const UCX: RGBColor = RGBColor(0, 158, 115);
const HARDWARE: RGBColor = RGBColor(110, 110, 110);

struct Curve {
    label: String,
    colour: RGBColor,
    /// The power of two of the size, and the figure.
    points: Vec<(u32, f64)>,
}

/// Draws `latency.svg` and `bandwidth.svg` from whichever sweeps there are. A plot with no data is removed.
pub fn draw(tables: &[Table], directory: &Path) -> Result<()> {
    let plots = [
        (Pattern::Latency, "latency.svg", "Tagged latency (lower is better)", "µs, one way"),
        (Pattern::Stream, "bandwidth.svg", "Tagged stream (higher is better)", "GB/s"),
    ];
    for (pattern, file, title, unit) in plots {
        let (curves, path) = (curves(tables, pattern), directory.join(file));
        if !curves.is_empty() {
            plot(&path, title, unit, &curves)?;
        } else if path.exists() {
            std::fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn curves(tables: &[Table], pattern: Pattern) -> Vec<Curve> {
    // With no column given, the curve follows the best of them.
    let sources =
        [("sweep", Some(0), WEFT), ("sweep", Some(1), UPSTREAM), ("sweep", Some(2), UCX), ("hardware", None, HARDWARE)];
    let curve = |(name, column, colour): (&str, Option<usize>, RGBColor)| {
        let table = tables.iter().find(|table| table.name == name)?;
        let point = |row: &Row| {
            let size = row.plan.work.filter(|work| work.pattern == pattern && work.size.is_power_of_two())?.size;
            let mut medians = row.values.iter().map(|value| value.median);
            let micros = if let Some(column) = column { medians.nth(column) } else { medians.reduce(f64::min) }?;
            Some((size.ilog2(), if pattern == Pattern::Latency { micros } else { size as f64 / micros / 1e3 }))
        };
        let points: Vec<_> = table.rows.iter().filter_map(point).collect();
        let label = column.map_or("bare hardware", |column| &table.columns[column]).to_owned();
        (points.len() > 1).then_some(Curve { label, colour, points })
    };
    sources.into_iter().filter_map(curve).collect()
}

fn plot(path: &Path, title: &str, unit: &str, curves: &[Curve]) -> Result<()> {
    let figures = || curves.iter().flat_map(|curve| &curve.points).map(|point| point.1);
    let range = figures().fold(f64::MAX, f64::min) / 1.3..figures().fold(0.0, f64::max) * 1.3;
    let area = SVGBackend::new(path, (860, 520)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(title, ("sans-serif", 24))
        .margin(20)
        .x_label_area_size(45)
        .y_label_area_size(70)
        .build_cartesian_2d(0..26u32, range.log_scale())?;
    chart
        .configure_mesh()
        .x_labels(14)
        .x_label_formatter(&|power| size_name(1 << power))
        .y_label_formatter(&|figure| ((figure * 1e6).round() / 1e6).to_string())
        .x_desc("message size, bytes")
        .y_desc(unit)
        .label_style(("sans-serif", 16))
        .light_line_style(BLACK.mix(0.04))
        .bold_line_style(BLACK.mix(0.15))
        .draw()?;
    for curve in curves {
        let style = curve.colour.filled().stroke_width(2);
        chart
            .draw_series(LineSeries::new(curve.points.iter().copied(), style).point_size(3))?
            .label(&curve.label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 17))
        .background_style(WHITE)
        .border_style(BLACK.mix(0.3))
        .draw()?;
    Ok(area.present()?)
}
