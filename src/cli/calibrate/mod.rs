//! `ringcast calibrate`: fits the constants to one cluster's measurements.

mod document;
mod steps;

use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use super::cluster::TopologyArgs;
use super::{ExportArgs, Output, files, values};
use crate::calibrate::{
    self, Advice, Anchor, Calibration, Finding, Residual, RoutedSweep, StepResidual, median_error,
};
use crate::catalog::{ConstantId, Constants, Gpu};
use crate::collective::Op;
use crate::cost::{Engine, Env, Library, Settings};
use crate::error::{Error, Result};
use crate::import::{self, Measurements, RunHints};
use crate::source::Source;
use crate::topology::Topology;

pub use document::advice_text;
pub use steps::anchor;

const EXAMPLES: &str = "\
Examples:
  ringcast calibrate dgx-h100 all_reduce.txt all_gather.txt --out mine.toml
  ringcast calibrate node.toml measurements.csv --out mine.toml --plot fit.svg
  ringcast calibrate dgx-h100 --model llama3-8b --gpus 8 --strategy fsdp --step-time 560ms --out mine.toml
  ringcast collective superpod-h100 --op all-reduce --size 1GiB --calibration mine.toml";

#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,

    /// Output of nccl-tests, rccl-tests or `ringcast measure`, CSV of op,nodes,gpus_per_node,bytes,time_us,
    /// or CSV of training steps with step_ms and train's options as columns
    #[arg(required_unless_present_any = ["step_time", "tokens_per_s"])]
    measurements: Vec<PathBuf>,

    /// Where to write the calibration
    #[arg(long, value_name = "FILE.toml")]
    out: Option<PathBuf>,

    /// The software that was measured
    #[arg(long, default_value = "nccl", value_parser = values::named::<Library>())]
    library: Library,

    #[command(flatten)]
    hints: HintArgs,

    #[command(flatten)]
    anchor: steps::AnchorArgs,

    #[command(flatten)]
    export: ExportArgs,
}

/// What nccl-tests output may leave unsaid.
#[derive(clap::Args, Debug)]
#[command(next_help_heading = "For nccl-tests output that does not say")]
pub struct HintArgs {
    /// The collective that was run
    #[arg(long, value_parser = values::named::<Op>())]
    op: Option<Op>,

    /// The nodes it ran on
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    nodes: Option<u32>,

    /// The GPUs it used on each node
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    gpus_per_node: Option<u32>,

    /// An NCCL variable that was set for it; may be repeated
    #[arg(long, value_name = "NAME=VALUE")]
    env: Vec<String>,
}

impl HintArgs {
    /// Reads measurements made on nodes of `node_gpus` GPUs.
    pub fn read(&self, sources: &[Source], node_gpus: u32) -> Result<Measurements> {
        let hints = RunHints { op: self.op, nodes: self.nodes, gpus_per_node: self.gpus_per_node };
        let mut measurements = Measurements::default();
        sources.iter().try_for_each(|source| measurements.read(source, hints, node_gpus))?;
        Env::parse(&self.env).map_err(Error::into_flag)?;
        for sweep in &mut measurements.sweeps {
            sweep.env = [&self.env[..], &sweep.env].concat();
        }
        Ok(measurements)
    }
}

/// A finished calibration, with all there is to say about it.
pub struct Calibrated {
    pub calibration: Calibration,
    pub summary: Summary,
    pub warnings: Vec<String>,
    pub notes: Vec<String>,
    constants: Constants,
    sweeps: Vec<RoutedSweep>,
}

/// Errors are shares of the measured time.
#[derive(Serialize)]
pub struct Summary {
    pub points: usize,
    /// The most nodes in one measurement.
    pub nodes: u32,
    pub median_error: f64,
    pub uncalibrated_median_error: f64,
    pub constants: Vec<Finding>,
    pub next_measurement: Option<Advice>,
    residuals: Vec<Residual>,
    steps: Vec<StepResidual>,
}

pub fn run(args: &Args) -> Result<Output> {
    args.export.check()?;
    let topology = Arc::new(args.topology.load(args.anchor.gpus())?);
    let sources: Vec<Source> =
        args.measurements.iter().map(|path| files::read(path)).collect::<Result<_>>()?;
    let (tables, others): (Vec<Source>, _) = sources.iter().cloned().partition(import::has_steps);
    let measurements = args.hints.read(&others, topology.gpus_per_node())?;
    let settings =
        Settings { library: args.library, env: Env::parse(&args.hints.env)?, ..Settings::default() };
    let anchors = args.anchor.anchors(&tables, &Engine::new(Arc::clone(&topology), settings))?;
    let mut calibrated = Calibrated::fit(&topology, args.library, measurements, &anchors, &sources)?;
    calibrated.notes.push(match &args.out {
        Some(out) => {
            files::write(out, calibrated.calibration.to_toml().as_bytes(), args.export.force)?;
            format!("wrote {}; pass it to any command with --calibration", out.display())
        }
        None => "nothing was saved; pass --out FILE.toml to keep the calibration".to_owned(),
    });
    let document = document::document(&calibrated, &topology);
    let Calibrated { summary, warnings, notes, .. } = calibrated;
    let residuals = if summary.residuals.is_empty() && !summary.steps.is_empty() {
        steps::table(&summary.steps)
    } else {
        document::residuals(&summary.residuals)
    };
    Ok(Output::new(summary, document).csv(residuals).warnings(warnings).notes(notes).export(&args.export))
}

impl Calibrated {
    pub fn fit(
        topology: &Arc<Topology>,
        library: Library,
        measurements: Measurements,
        anchors: &[Anchor],
        sources: &[Source],
    ) -> Result<Self> {
        let Measurements { sweeps, probes, gpus, mut warnings, notes } = measurements;
        let sweeps = calibrate::route(topology, library, calibrate::informative(sweeps))?;
        let mut evidence = calibrate::sweep_series(&sweeps);
        evidence.extend(calibrate::probe_series(&probes, topology.gpu()));
        evidence.extend(calibrate::step_series(anchors));
        let series: Vec<_> = evidence.iter().collect();
        let fit = calibrate::calibrate(&series);
        if fit.fitted.is_empty() {
            let reasons: String = warnings.iter().map(|warning| format!("\n  {warning}")).collect();
            return Err(Error::new(format!("none of the measurements can be fitted{reasons}"))
                .fix("measure a collective on two or more real GPUs"));
        }
        // Whoever gives only training steps is not asking about collectives.
        let outlook = if sweeps.is_empty() && !anchors.is_empty() {
            calibrate::Outlook::default()
        } else {
            calibrate::outlook(topology, library, &sweeps, &series, &fit.constants)?
        };
        warnings.extend(gpus.iter().filter_map(|name| other_gpu(name, topology.gpu())));
        warnings.extend(sweeps.iter().filter_map(RoutedSweep::suspicion));
        warnings.extend(anchors.iter().filter_map(Anchor::suspicion));
        let step_nodes = anchors.iter().map(|anchor| anchor.gpus().div_ceil(topology.gpus_per_node()));
        let residuals: Vec<Residual> =
            sweeps.iter().flat_map(|sweep| sweep.residuals(&fit.constants)).collect();
        let is_relevant = |id: &ConstantId| fit.fitted.contains(id) || outlook.constants.contains(id);
        let points = || evidence.iter().flat_map(|series| &series.observations);
        let error =
            |constants| median_error(points().map(|point| point.predicted(constants) / point.measured - 1.0));
        let summary = Summary {
            points: points().count(),
            nodes: sweeps.iter().map(|routed| routed.sweep.nodes).chain(step_nodes).max().unwrap_or(1),
            median_error: error(&fit.constants),
            uncalibrated_median_error: error(Constants::catalog()),
            constants: ConstantId::all()
                .filter(is_relevant)
                .map(|id| Finding::of(id, &fit.constants))
                .collect(),
            next_measurement: outlook.next,
            residuals,
            steps: anchors.iter().map(|anchor| anchor.residual(&fit.constants)).collect(),
        };
        let calibration = Calibration::new(
            &fit,
            topology,
            summary.nodes,
            sources.iter().map(|source| source.name.clone()).collect(),
        );
        drop(evidence);
        Ok(Self { calibration, summary, warnings, notes, constants: fit.constants, sweeps })
    }
}

/// A warning if the driver's name for the measured GPU is not that of the topology's.
fn other_gpu(reported: &str, described: &Gpu) -> Option<String> {
    let measured =
        Gpu::reported_as(reported).filter(|gpu| gpu.name != described.name && described.like.is_none())?;
    Some(format!(
        "the measurements were made on {reported}, but the topology has {}; if they are right, pass --set gpu={}",
        described.name, measured.name
    ))
}
