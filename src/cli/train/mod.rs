//! `ringcast train`: the time and memory of one training step.

mod args;
mod view;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;

use super::calibration::CalibrationArgs;
use super::cluster::{EngineArgs, Engines, TopologyArgs};
use super::collective::hotspots;
use super::{ExportArgs, Output, files};
use crate::catalog::Constants;
use crate::cost::Engine;
use crate::error::{Error, Result};
use crate::explain::{pictures, step_working};
use crate::workload::{Cost, Step, chrome_trace};
pub use args::{StepArgs, load_model};
pub use view::summary_json;

const EXAMPLES: &str = "\
Examples:
  ringcast train dgx-h100 --model llama3.2-1b --micro-batch 4
  ringcast train superpod-h100 --model llama3-8b --gpus 512 --strategy hsdp --seq-len 8192
  ringcast train superpod-h100 --model llama3-70b --gpus 1024 --framework megatron --strategy zero1 \\
      --tp 4 --pp 4 --sequence-parallel --global-batch 2048 --trace step.json
  ringcast train rtx-4090-pair --parameters 350M --compute-time 120ms";

#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,
    #[command(flatten)]
    step: StepArgs,
    #[command(flatten)]
    engine: EngineArgs,
    #[command(flatten)]
    calibration: CalibrationArgs,
    /// Show the working: the arithmetic of compute, and the route and terms of the largest collectives
    #[arg(long, help_heading = "Output")]
    explain: bool,
    /// Also list the busiest link of each tier, in the largest collectives
    #[arg(long, help_heading = "Output")]
    hotspots: bool,
    /// Also write rank 0's timeline as a Chrome trace, which ui.perfetto.dev opens
    #[arg(long, value_name = "FILE.json", help_heading = "Files")]
    trace: Option<PathBuf>,
    #[command(flatten)]
    export: ExportArgs,
}

/// The step that the flags describe, with its collectives routed.
pub struct Priced {
    engine: Arc<Engine>,
    pub step: Step,
    pub constants: Constants,
    /// Reasons to doubt the calibration here.
    pub doubts: Vec<String>,
}

impl Args {
    pub fn price(&self, engines: &Engines) -> Result<Priced> {
        let options = self.step.options();
        let engine = engines
            .get(&self.topology, &self.engine, |per_node| options.gpus.map(|gpus| gpus.div_ceil(per_node)))?;
        let (constants, doubts) = self.calibration.load(engine.topology())?;
        let model = load_model(&options, Path::new("")).map_err(Error::into_flag)?;
        let step = Step::new(&model, &options, &engine).map_err(Error::into_flag)?;
        Ok(Priced { engine, step, constants, doubts })
    }
}

pub fn run(args: &Args) -> Result<Output> {
    args.export.check()?;
    let Priced { engine, step, constants, doubts } = args.price(&Engines::default())?;
    let estimate = step.estimate(&constants);
    if let Some(path) = &args.trace {
        let spans = step.trace(&constants).map_err(Error::into_flag)?;
        files::write(path, chrome_trace(&spans).as_bytes(), args.export.force)?;
    }
    let (mut document, mut json) =
        (view::document(&estimate, &engine.topology().gpu().name), view::full_json(&estimate));
    if args.export.wants_charts() {
        document.section("Timeline and memory");
        document.pictures(step.trace(&constants).ok().map(|spans| pictures::timeline(&spans)));
        document.chart(pictures::memory("Memory", &[(estimate.layout.strategy.to_string(), &estimate)]));
    }
    if args.hotspots {
        let of_call = |(axis, bytes, routed): (Cost, _, _)| {
            let links = hotspots(routed, bytes, &constants, &mut document);
            json!({"axis": axis.name(), "op": routed.op(), "bytes": bytes.0, "links": links})
        };
        json["hotspots"] = step.largest_calls().into_iter().map(of_call).collect();
    }
    if args.explain {
        json["working"] = step_working(&step, &estimate, engine.topology(), &constants, &mut document);
    }
    Ok(Output::new(json, document)
        .csv(view::summary_table(&estimate))
        .warnings(doubts)
        .warnings(&estimate.warnings)
        .notes(&estimate.notes)
        .notes(args.step.options().idle_in(&estimate.layout))
        .notes(args.trace.iter().map(|path| format!("wrote {}", path.display())))
        .export(&args.export))
}
