//! `ringcast halo`: how a stencil scales, with and without overlap, staged and GPU-aware.

use std::sync::Arc;

use clap::value_parser;
use serde_json::{Value, json};

use super::calibration::CalibrationArgs;
use super::cluster::{EngineArgs, TopologyArgs};
use super::collective::hotspots;
use super::{ExportArgs, Output, values};
use crate::catalog::Constants;
use crate::cost::{Engine, Library};
use crate::error::{Error, Result};
use crate::report::{Axis, Cell, Chart, Document, Lines, Plot, Scale, Series, Table, cells};
use crate::units::{Time, significant};
use crate::workload::{Extent, Float, Halo, HaloTimes, Scaling, Stencil};

const MOST_COUNTS: usize = 64;
/// Without --gpus, the counts grow by this factor up to this many.
const USUAL_SWEEP: (u32, u32) = (4, 4096);

const EXAMPLES: &str = "\
Examples:
  ringcast halo leonardo --grid 2048x2048x2048 --gpus 4,32,256,2048
  ringcast halo lumi --grid 8192x8192 --scaling weak --radius 2 --periodic
  ringcast halo dgx-h100 --grid 512x512x512 --split 8x1x1 --library nccl";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("library", |library| library.default_value("mpi")))]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,
    /// Cells along one to three axes, as in 1024x1024x512; under weak scaling, those of one GPU
    #[arg(long, value_name = "SIDES")]
    grid: Extent,
    /// GPU counts, as in 8,64,512 [default: a sweep]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u32).range(1..))]
    gpus: Vec<u32>,
    /// In place of --gpus: the GPUs along each axis, as in 4x4x2 [default: the most cubic blocks]
    #[arg(long, value_name = "PARTS", conflicts_with = "gpus")]
    split: Option<Extent>,
    /// Whether the whole grid (strong) or each GPU's block (weak) keeps its size
    #[arg(long, default_value = "strong", value_parser = values::named::<Scaling>())]
    scaling: Scaling,
    /// How far the stencil reaches along each axis, and so the halo's depth
    #[arg(long, value_name = "CELLS", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    radius: u32,
    /// Numbers in a cell
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=65536))]
    fields: u32,
    /// The numbers' format
    #[arg(long, default_value = "fp64", value_parser = values::named::<Float>())]
    precision: Float,
    /// The grid wraps round
    #[arg(long)]
    periodic: bool,
    /// Arithmetic for one cell [default: two for each point of each field]
    #[arg(long, value_name = "N")]
    flops_per_cell: Option<u32>,
    /// Memory traffic for one cell [default: each field read once and written once]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    bytes_per_cell: Option<u32>,
    /// Also list the busiest link of each tier, on the most GPUs
    #[arg(long)]
    hotspots: bool,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    calibration: CalibrationArgs,
    #[command(flatten)]
    export: ExportArgs,
}

/// The stencil on one number of GPUs.
pub struct Point {
    halo: Halo,
    times: HaloTimes,
    /// The same with the faces staged in host memory.
    staged: HaloTimes,
    /// Without and with overlap.
    efficiency: [f64; 2],
    bottleneck: Option<String>,
    json: Value,
}

/// The stencil on every number of GPUs that the flags ask for.
pub struct Priced {
    engine: Engine,
    constants: Constants,
    pub title: String,
    pub points: Vec<Point>,
    pub notes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Args {
    fn stencil(&self) -> Stencil {
        let Self { scaling, radius, fields, precision, periodic, flops_per_cell, bytes_per_cell, .. } = *self;
        let grid = self.grid.clone();
        Stencil { grid, scaling, radius, fields, precision, periodic, flops_per_cell, bytes_per_cell }
    }

    fn splits(&self, stencil: &Stencil, engine: &Engine) -> Result<Vec<Extent>> {
        let topology = engine.topology();
        if let Some(split) = &self.split {
            topology.job(split.volume() as u32).map_err(|error| error.key("split"))?;
            return Ok(vec![split.clone()]);
        }
        if self.gpus.len() > MOST_COUNTS {
            return Err(Error::new(format!("a sweep may have {MOST_COUNTS} counts"))
                .fix("give fewer")
                .key("gpus"));
        }
        if !self.gpus.is_empty() {
            return self.gpus.iter().map(|&gpus| stencil.best_split(topology.job(gpus)?.ranks)).collect();
        }
        let (factor, most) = (USUAL_SWEEP.0, topology.gpus().min(USUAL_SWEEP.1));
        let counts = std::iter::successors(Some(1), |&gpus| (gpus < most).then(|| most.min(gpus * factor)));
        Ok(counts.filter_map(|gpus| stencil.best_split(gpus).ok()).collect())
    }

    pub fn price(&self) -> Result<Priced> {
        let most = self.split.as_ref().map(|split| split.volume() as u32).or(self.gpus.iter().copied().max());
        let engine = Engine::new(Arc::new(self.topology.load(most)?), self.engine.settings()?);
        let (constants, mut warnings) = self.calibration.load(engine.topology())?;
        let (stencil, staging) = (self.stencil(), engine.with_library(Library::MpiStaged));
        let point = |split: &Extent| {
            let staged = Halo::new(&stencil, split, &staging)?.times(&constants);
            Ok(Point::new(Halo::new(&stencil, split, &engine)?, staged, &constants))
        };
        let points = self.splits(&stencil, &engine).and_then(|splits| splits.iter().map(point).collect());
        let points: Vec<Point> = points.map_err(Error::into_flag)?;
        let too_big = points.iter().map(|point| &point.halo).filter(|halo| !halo.fits());
        warnings.extend(too_big.max_by_key(|halo| halo.gpus()).map(|halo| {
            let (gpus, memory, has) = (halo.gpus(), halo.memory(), engine.topology().gpu().memory);
            let few = if gpus == 1 { "one GPU".to_owned() } else { format!("{gpus} GPUs or fewer") };
            format!("a block does not fit on {few}: its two copies take {memory}, of {has}")
        }));
        let title = format!(
            "{}-point stencil on {}{} ({}, {})",
            stencil.points(),
            stencil.grid,
            if stencil.scaling == Scaling::Weak { " a GPU" } else { "" },
            engine.topology().name(),
            engine.settings().library
        );
        let priced = Priced { engine, constants, title, points, notes: Vec::new(), warnings };
        Ok(Priced { notes: priced.largest().halo.exchange.notes(), ..priced })
    }
}

impl Priced {
    pub const HEADINGS: [&str; 9] =
        ["GPUs", "Split", "Compute", "Exchange", "Step", "Efficiency", "Overlapped", "Staged", "Both"];

    /// A line of the table and a JSON object, for each number of GPUs.
    pub fn lines(&self) -> Vec<(Vec<Cell>, Value)> {
        self.points.iter().map(|point| (point.cells(), point.json.clone())).collect()
    }

    pub fn largest(&self) -> &Point {
        self.points.iter().max_by_key(|point| point.halo.gpus()).expect("one GPU can hold any grid whole")
    }
}

impl Point {
    fn new(halo: Halo, staged: HaloTimes, constants: &Constants) -> Self {
        let (times, interval) = (halo.times(constants), halo.interval(constants));
        let efficiency = [times.step(), times.overlapped].map(|step| halo.efficiency(step, constants));
        let bottleneck =
            (halo.gpus() > 1).then(|| halo.exchange.estimate(halo.largest_face, constants).bottleneck);
        let json = json!({
            "gpus": halo.gpus(), "split": halo.split.0, "block": halo.block.0,
            "bytes_sent_per_rank": halo.sent.0, "memory_bytes": halo.memory().0, "fits": halo.fits(),
            "compute_us": times.compute.us(), "exchange_us": times.exchange.us(), "step_us": times.step().us(),
            "step_low_us": interval.low.us(), "step_high_us": interval.high.us(),
            "step_p99_us": halo.p99(constants).unwrap_or(times).step().us(),
            "overlapped_step_us": times.overlapped.us(),
            "staged_step_us": staged.step().us(), "staged_overlapped_step_us": staged.overlapped.us(),
            "scaling_efficiency": efficiency[0], "overlapped_scaling_efficiency": efficiency[1],
            "bottleneck": bottleneck,
        });
        Self { halo, times, staged, efficiency, bottleneck, json }
    }

    fn cells(&self) -> Vec<Cell> {
        let Self { halo, times, staged, efficiency, .. } = self;
        cells![
            halo.gpus(),
            halo.split.to_string(),
            times.compute,
            times.exchange,
            times.step(),
            Cell::percent(efficiency[0]),
            times.overlapped,
            staged.step(),
            staged.overlapped
        ]
    }

    pub fn verdict(&self) -> String {
        let Self { halo, times, staged, efficiency, .. } = self;
        let Some(bottleneck) = &self.bottleneck else {
            return format!("on one GPU a step takes {}.", times.step());
        };
        format!(
            "on {} GPUs a step takes {} ({:.0}% efficiency), or {} with overlap ({:.0}%); staged through the host it takes {}x as long. The exchange's bottleneck is {bottleneck}.",
            halo.gpus(),
            times.step(),
            100.0 * efficiency[0],
            times.overlapped,
            100.0 * efficiency[1],
            significant(staged.step() / times.step()),
        )
    }
}

pub const LEGEND: &str = "Overlapped: the block's interior is updated during the exchange. Staged: the faces pass through host memory. Both: staged and overlapped.";

pub fn chart(title: &str, points: &[&Point]) -> Chart {
    let curve = |name: &str, time: fn(&Point) -> Time| {
        let mut line: Vec<_> =
            points.iter().map(|point| (f64::from(point.halo.gpus()), time(point).0)).collect();
        line.sort_by(|a, b| a.0.total_cmp(&b.0));
        Series::line(name, line)
    };
    let series = vec![
        curve("step", |point| point.times.step()),
        curve("overlapped", |point| point.times.overlapped),
        curve("staged", |point| point.staged.step()),
        curve("staged and overlapped", |point| point.staged.overlapped),
        Series { reference: true, ..curve("compute alone", |point| point.times.compute) },
    ];
    let (x, y) = (Axis::new("GPUs", Scale::Count), Axis::new("Time of a step", Scale::Time));
    Chart::new(format!("Scaling: {title}"), Plot::Lines(Lines { x, y, series }))
}

pub fn run(args: &Args) -> Result<Output> {
    args.export.check()?;
    let priced = args.price()?;
    let (Priced { engine, constants, title, points, notes, warnings }, last) = (&priced, priced.largest());
    let (mut document, mut table) = (Document::new(title), Table::new(Priced::HEADINGS));
    points.iter().for_each(|point| _ = table.row(point.cells()));
    document.answer(format!("With {}, {}", engine.settings().library, last.verdict()));
    document.chart(chart(title, &points.iter().collect::<Vec<_>>()));
    if let Some(unlucky) = last.halo.p99(constants) {
        document.answer(format!("One step in a hundred takes over {}.", unlucky.step()));
    }
    document.table(table).paragraph(LEGEND);
    let mut json = json!({
        "topology": engine.topology().name(), "library": engine.settings().library,
        "grid": args.grid.0, "scaling": args.scaling,
        "results": points.iter().map(|point| &point.json).collect::<Vec<_>>(),
    });
    if args.hotspots {
        json["hotspots"] = hotspots(&last.halo.exchange, last.halo.largest_face, constants, &mut document);
    }
    let stencil = args.stencil();
    document.assumption(format!(
        "A cell takes {} FLOPs and {} bytes of memory traffic, at the roofline. No stencil has been checked against measurements.",
        stencil.flops(),
        stencil.traffic()
    ));
    Ok(Output::new(json, document).warnings(warnings).notes(notes).export(&args.export))
}
