//! `ringcast refit`: fits the catalog's constants to measurements from many clusters.

mod steps;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;

use super::{ExportArgs, Output, files};
use crate::calibrate::{self, Refit, Refitted, RoutedSweep, Site, error_quantiles};
use crate::cost::Library;
use crate::error::Result;
use crate::import::{self, Surveyed, Sweep};
use crate::report::{Axis, Cell, Chart, Document, Lines, Plot, Scale, Series, Table, cells};
use crate::topology::Topology;
use crate::units::Time;

const EXAMPLES: &str = "\
Examples:
  ringcast refit sweeps/ --out src/catalog/data/fitted/comm.toml --force
  ringcast refit training/ --out src/catalog/data/fitted/compute.toml --force
  ringcast refit sweeps/ --leave-one-out --plot fit.svg";

#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Holds topologies/CLUSTER.toml, and sweeps.csv with points.csv or else steps.csv
    folder: PathBuf,

    /// Where to write the fitted constants; they take effect when ringcast is built with them
    #[arg(long, value_name = "FILE.toml")]
    out: Option<PathBuf>,

    /// Also predict each cluster from a fit to all the others
    #[arg(long)]
    leave_one_out: bool,

    #[command(flatten)]
    export: ExportArgs,
}

/// What a point is, in the order of its site's points.
struct Label {
    /// Its values for the columns of the residuals' table.
    cells: Vec<Cell>,
    /// The groups whose errors are reported, the first of which also colours the plot. A point in
    /// none is fitted but not reported.
    slices: Vec<&'static str>,
}

/// A cluster's name, and a label for each of its points.
type Labels = (String, Vec<Label>);

struct Point<'a> {
    cluster: &'a str,
    label: &'a Label,
    measured: Time,
    fitted: Time,
    held_out: Option<Time>,
}

/// Errors in percent.
#[derive(Serialize)]
struct Errors {
    name: String,
    points: usize,
    median: f64,
    p90: f64,
    held_out_median: Option<f64>,
    held_out_p90: Option<f64>,
}

#[derive(Serialize)]
struct Summary {
    constants: usize,
    errors: Vec<Errors>,
    clusters: Vec<Errors>,
}

pub fn run(args: &Args) -> Result<Output> {
    args.export.check()?;
    args.out.iter().try_for_each(|out| files::check_free(out, args.export.force))?;
    if args.folder.join(steps::TABLE).exists() {
        return steps::run(args);
    }
    let survey = import::read_survey(
        &files::read(&args.folder.join("sweeps.csv"))?,
        &files::read(&args.folder.join("points.csv"))?,
    )?;
    let labels: Vec<Labels> =
        survey.iter().map(|(name, sweeps)| (name.clone(), sweep_labels(sweeps))).collect();
    let routed = survey.into_par_iter().map(|(cluster, sweeps)| route(&args.folder, &cluster, sweeps));
    let routed: Vec<Vec<RoutedSweep>> = routed.collect::<Vec<_>>().into_iter().collect::<Result<_>>()?;
    let sites: Vec<Site<'_>> = routed.iter().map(|sweeps| calibrate::sweep_site(sweeps)).collect();
    report(args, "comm", &sites, &labels, &["case", "op", "nodes", "gpus_per_node", "bytes"])
}

fn route(folder: &Path, cluster: &str, sweeps: Vec<Surveyed>) -> Result<Vec<RoutedSweep>> {
    let topology = Topology::parse(&files::read(&folder.join(format!("topologies/{cluster}.toml")))?)?;
    let sweeps = sweeps.into_iter().map(|surveyed| surveyed.sweep).collect();
    calibrate::route(&Arc::new(topology), Library::Nccl, sweeps)
}

fn sweep_labels(sweeps: &[Surveyed]) -> Vec<Label> {
    let mut labels = Vec::new();
    for Surveyed { sweep, is_graded } in sweeps {
        let Sweep { op, nodes, gpus_per_node, points, origin, .. } = sweep;
        let scale = match nodes * gpus_per_node {
            _ if *nodes == 1 => "one node",
            ..=64 => "up to 64 GPUs",
            65..=512 => "up to 512 GPUs",
            _ => "over 512 GPUs",
        };
        for (bytes, _) in points {
            let band = match bytes.0 {
                ..0x10_0000 => "under 1 MiB",
                0x10_0000..=0x800_0000 => "1 to 128 MiB",
                _ => "over 128 MiB",
            };
            let cells = cells![origin, op.name(), *nodes, *gpus_per_node, *bytes];
            let slices = if *is_graded { vec![scale, band, op.name()] } else { Vec::new() };
            labels.push(Label { cells, slices });
        }
    }
    labels
}

/// Refits one area of the catalog. `columns` heads the labels' cells.
fn report(
    args: &Args,
    area: &str,
    sites: &[Site<'_>],
    labels: &[Labels],
    columns: &[&str],
) -> Result<Output> {
    let refit = Refit::new(area, sites);
    let held_out = args.leave_one_out.then(|| refit.without_each_site());
    let mut points = Vec::new();
    for (index, (site, (cluster, labels))) in sites.iter().zip(labels).enumerate() {
        let reported = site.points().iter().zip(labels).filter(|(_, label)| !label.slices.is_empty());
        points.extend(reported.map(|(point, label)| Point {
            cluster,
            label,
            measured: point.measured,
            fitted: point.predicted(refit.constants()),
            held_out: held_out.as_ref().map(|without| point.predicted(&without[index])),
        }));
    }
    let entries = refit.entries();
    if let Some(out) = &args.out {
        files::write(out, calibrate::fitted_toml(&entries).as_bytes(), args.export.force)?;
    }
    let summary = summarise(&points, labels, entries.len());
    let document = document(&summary, &entries, &points);
    let written = args.out.iter().map(|out| format!("wrote {}", out.display()));
    Ok(Output::new(summary, document).csv(residuals(&points, columns)).notes(written).export(&args.export))
}

fn summarise(points: &[Point<'_>], labels: &[Labels], constants: usize) -> Summary {
    let of = |name: &str, belongs: &dyn Fn(&Point<'_>) -> bool| {
        let own: Vec<&Point<'_>> = points.iter().filter(|point| belongs(point)).collect();
        let quantiles = |predicted: fn(&Point<'_>) -> Option<Time>| {
            let errors =
                own.iter().map(|point| Some((point.cluster, predicted(point)? / point.measured - 1.0)));
            Some(error_quantiles(errors.collect::<Option<Vec<_>>>()?).map(|error| error * 100.0))
        };
        let [median, p90] = quantiles(|point| Some(point.fitted)).unwrap_or_default();
        let [held_out_median, held_out_p90] =
            quantiles(|point| point.held_out).map_or([None; 2], |both| both.map(Some));
        Errors { name: name.to_owned(), points: own.len(), median, p90, held_out_median, held_out_p90 }
    };
    let slices = slices(points, usize::MAX)
        .into_iter()
        .map(|slice| of(slice, &|point| point.label.slices.contains(&slice)));
    let mut clusters: Vec<Errors> =
        labels.iter().map(|(name, _)| of(name, &|point| point.cluster == name)).collect();
    clusters.retain(|cluster| cluster.points > 0);
    clusters.sort_by(|a, b| b.median.total_cmp(&a.median));
    Summary { constants, errors: std::iter::once(of("all", &|_| true)).chain(slices).collect(), clusters }
}

/// The names in the first `kinds` places of the labels' slices.
fn slices(points: &[Point<'_>], kinds: usize) -> Vec<&'static str> {
    let placed = points.iter().flat_map(|point| point.label.slices.iter().copied().enumerate().take(kinds));
    placed.collect::<std::collections::BTreeSet<_>>().into_iter().map(|(_, name)| name).collect()
}

fn document(summary: &Summary, entries: &[Refitted], points: &[Point<'_>]) -> Document {
    let mut document = Document::new("Refit of the catalog");
    let Errors { points: count, median, p90, held_out_median, held_out_p90, .. } = summary.errors[0];
    document.answer(format!(
        "{} constants fit {count} points from {} clusters with a median error of {median:.1}% (90th percentile {p90:.1}%).",
        summary.constants, summary.clusters.len()
    ));
    if let Some((median, p90)) = held_out_median.zip(held_out_p90) {
        document.answer(format!("With each cluster left out of its own fit: {median:.1}% ({p90:.1}%)."));
    }
    document.table(errors_table("Points", &summary.errors)).chart(chart(points));
    document.section("Clusters, worst first").table(errors_table("Cluster", &summary.clusters));
    let mut table =
        Table::new(["Constant", "Prior", "Fitted", "Unit", "Written spread", "Fitted spread", "Clusters"]);
    for Refitted { id, value, spread, clusters } in entries {
        let definition = id.definition();
        table.row(cells![
            &definition.name,
            definition.prior,
            *value,
            &definition.unit,
            definition.written_spread,
            *spread,
            *clusters
        ]);
    }
    document.section("Constants").table(table);
    document
}

fn errors_table(heading: &str, rows: &[Errors]) -> Table {
    let headings = [heading, "Count", "Median", "p90", "Median, left out", "p90, left out"];
    let shown = if rows.iter().any(|row| row.held_out_median.is_some()) { 6 } else { 4 };
    let mut table = Table::new(headings.into_iter().take(shown));
    for row in rows {
        let errors = [Some(row.median), Some(row.p90), row.held_out_median, row.held_out_p90];
        let errors = errors.into_iter().flatten().map(|percent| Cell::percent(percent / 100.0));
        table.row(cells![&row.name, row.points].into_iter().chain(errors));
    }
    table
}

fn residuals(points: &[Point<'_>], columns: &[&str]) -> Table {
    let mut table =
        Table::new([&["cluster"], columns, &["measured", "fitted", "error", "held_out"]].concat());
    for Point { cluster, label, measured, fitted, held_out } in points {
        let figures = cells![*measured, *fitted, *fitted / *measured - 1.0, *held_out];
        table.row(cells![*cluster].into_iter().chain(label.cells.clone()).chain(figures));
    }
    table
}

fn chart(points: &[Point<'_>]) -> Chart {
    let dots = |slice: &str| {
        let own = points.iter().filter(|point| point.label.slices[0] == slice);
        let measured =
            own.map(|point| (point.measured.0, point.held_out.unwrap_or(point.fitted).0)).collect();
        Series { name: slice.to_owned(), measured, ..Series::default() }
    };
    let times = || points.iter().map(|point| point.measured.0);
    let ends = [times().fold(f64::MAX, f64::min), times().fold(0.0, f64::max)];
    let exact = Series { reference: true, ..Series::line("exact", ends.map(|time| (time, time))) };
    let series = slices(points, 1).into_iter().map(dots).chain([exact]).collect();
    let lines =
        Lines { x: Axis::new("Measured", Scale::Time), y: Axis::new("Predicted", Scale::Time), series };
    let is_held_out = points.iter().any(|point| point.held_out.is_some());
    let title =
        if is_held_out { "Each cluster predicted from the others" } else { "Predicted against measured" };
    Chart::new(title, Plot::Lines(lines))
}
