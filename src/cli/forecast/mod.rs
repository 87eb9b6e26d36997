//! `ringcast forecast`: measures, calibrates and predicts at scale, with no file written by hand.

mod document;
mod machine;

use std::path::PathBuf;
use std::sync::Arc;

use rayon::prelude::*;
use serde::Serialize;

use super::calibrate::{Calibrated, HintArgs, Summary};
use super::cluster::topology_source;
use super::measure::{self, Described, RunArgs};
use super::{ExportArgs, Output, files};
use crate::catalog::Constants;
use crate::collective::Op;
use crate::cost::{Engine, Env, Library, Settings};
use crate::error::{Error, Result};
use crate::measure::Session;
use crate::names;
use crate::source::Source;
use crate::topology::{NAMED_FABRICS, Spec, Topology};
use crate::units::Bytes;

const EXAMPLES: &str = "\
Examples:
  ringcast forecast                          measure the GPUs here, then forecast
  ringcast forecast all_reduce.txt           from nccl-tests output, on any computer
  ringcast forecast node.csv --gpus 1024 --fabric hdr,roce-200 --html forecast.html";

const OPS: [Op; 3] = [Op::AllReduce, Op::AllGather, Op::AllToAll];
const MOST_SIZES: usize = 16;
const MEASUREMENTS: &str = "measurements.csv";
const TOPOLOGY: &str = "topology.toml";
const CALIBRATION: &str = "calibration.toml";
/// The name of the fabric that the measurements crossed.
const OWN_FABRIC: &str = "measured";

#[derive(clap::Args, Debug)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Measurements already made, as `calibrate` takes them. Default: measure now
    measurements: Vec<PathBuf>,

    /// The measured machine, as a file or a preset. Default: worked out from the measurements
    #[arg(long)]
    topology: Option<String>,

    /// The GPUs to predict for
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = clap::value_parser!(u32).range(2..=1 << 17))]
    gpus: u32,

    /// The fabrics to put the nodes on
    #[arg(
        long,
        value_name = "NAME",
        value_delimiter = ',',
        default_value = "ndr,ndr-sharp,hdr,efa,roce-100"
    )]
    fabric: Vec<String>,

    /// The message sizes
    #[arg(long, value_delimiter = ',', default_value = "1MiB,1GiB")]
    size: Vec<Bytes>,

    /// Where to keep the measurements, the topology and the calibration
    #[arg(long, value_name = "DIR", default_value = "output/forecast")]
    out: PathBuf,

    #[command(flatten)]
    hints: HintArgs,

    #[command(flatten)]
    run: RunArgs,

    #[command(flatten)]
    export: ExportArgs,
}

#[derive(Serialize)]
struct Forecast {
    gpu: String,
    gpus_per_node: u32,
    /// What no file said of the machine.
    assumed: Vec<String>,
    calibration: Summary,
    results: Vec<Prediction>,
}

#[derive(Serialize)]
struct Prediction {
    fabric: String,
    op: Op,
    bytes: u64,
    ranks: u32,
    algorithm: String,
    time_us: f64,
    time_low_us: f64,
    time_high_us: f64,
    busbw_gb_s: f64,
}

/// The measurements, and what is known of the machine that they were made on.
#[derive(Default)]
struct Inputs {
    sources: Vec<Source>,
    wiring: Vec<Source>,
    warnings: Vec<String>,
    notes: Vec<String>,
}

pub fn run(args: &Args) -> Result<Output> {
    let mut fabrics = args.fabrics()?;
    let given = args.topology.as_deref().map(|name| Topology::parse(&topology_source(name)?)).transpose()?;
    let Some(Inputs { sources, wiring, warnings, notes }) = args.inputs()? else {
        return Ok(Output::silent());
    };
    let measurements =
        args.hints.read(&sources, given.as_ref().map_or(machine::USUAL_GPUS, Topology::gpus_per_node))?;
    let (topology, inferred) = match given {
        Some(topology) => (Arc::new(topology), None),
        None => machine::infer(&measurements, &wiring)
            .and_then(|it| Ok((Arc::new(it.spec.build()?), Some(it))))?,
    };
    let calibrated = Calibrated::fit(&topology, Library::Nccl, measurements, &[], &sources)?;
    if calibrated.summary.nodes > 1 {
        fabrics.insert(0, OWN_FABRIC);
    }
    let constants = calibrated.calibration.constants();
    let results: Vec<_> =
        fabrics.par_iter().map(|fabric| args.predict(topology.spec(), fabric, &constants)).collect();
    let results = results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    let written = args.save(inferred.as_ref(), &calibrated)?;

    let (gpu, gpus_per_node) = (topology.gpu().name.clone(), topology.gpus_per_node());
    let assumed = inferred.map(|described| described.assumed).unwrap_or_default();
    let forecast = Forecast { gpu, gpus_per_node, assumed, calibration: calibrated.summary, results };
    let topology_path = args.topology.as_ref().map_or(args.out.join(TOPOLOGY), PathBuf::from);
    let document = document::document(&forecast, &topology_path, &args.out.join(CALIBRATION));
    let table = document::table(&forecast.results);
    let output = Output::new(forecast, document).csv(table).warnings(warnings).warnings(calibrated.warnings);
    Ok(output.notes(calibrated.notes).notes(notes).notes(written).export(&args.export))
}

impl Args {
    /// The fabrics' own names. Flags are checked here, before minutes are spent measuring.
    fn fabrics(&self) -> Result<Vec<&'static str>> {
        if self.size.len() > MOST_SIZES || self.size.contains(&Bytes(0)) {
            return Err(Error::new("these sizes cannot be forecast")
                .fix(format!("give up to {MOST_SIZES}, each above zero"))
                .origin("--size"));
        }
        let mut fabrics = Vec::new();
        for name in &self.fabric {
            let index = names::find("fabric", name, NAMED_FABRICS.iter().map(|fabric| fabric.name))
                .map_err(|error| error.origin("--fabric"))?;
            fabrics.extend(Some(NAMED_FABRICS[index].name).filter(|name| !fabrics.contains(name)));
        }
        Ok(fabrics)
    }

    /// Reads the files, or measures. All but the first process of a job have nothing more to do.
    fn inputs(&self) -> Result<Option<Inputs>> {
        if !self.measurements.is_empty() {
            self.export.check()?;
            let sources = self.measurements.iter().map(|path| files::read(path)).collect::<Result<_>>()?;
            return Ok(Some(Inputs { sources, ..Inputs::default() }));
        }
        let (plan, path) = (self.run.plan(&[])?, self.out.join(MEASUREMENTS));
        if Session::would_lead(&plan)? {
            self.export.check()?;
            [TOPOLOGY, CALIBRATION]
                .iter()
                .try_for_each(|name| files::check_free(&self.out.join(name), self.export.force))?;
        }
        let Some(record) = measure::measure_to(&path, plan, self.export.force)? else { return Ok(None) };
        let (warnings, notes) = (measure::warnings(&record), vec![format!("wrote {}", path.display())]);
        Ok(Some(Inputs { sources: vec![files::read(&path)?], wiring: record.wiring, warnings, notes }))
    }

    /// Writes the files that let other commands carry on from here, and says so.
    fn save(&self, inferred: Option<&Described>, calibrated: &Calibrated) -> Result<Vec<String>> {
        let topology = inferred.map(|described| (TOPOLOGY, described.text.clone()));
        let write = |(name, text): (&str, String)| {
            let path = self.out.join(name);
            files::write(&path, text.as_bytes(), self.export.force)
                .map(|()| format!("wrote {}", path.display()))
        };
        [(CALIBRATION, calibrated.calibration.to_toml())].into_iter().chain(topology).map(write).collect()
    }

    /// Every collective and size on one fabric, from two nodes up to `--gpus`.
    fn predict(&self, node: &Spec, fabric: &str, constants: &Constants) -> Result<Vec<Prediction>> {
        let (mut spec, nodes) = (node.clone(), self.gpus.div_ceil(node.node.gpus));
        spec.faults.clear();
        if fabric == OWN_FABRIC {
            spec.set("fabric.nodes", &nodes.to_string())
        } else {
            spec.put_on_fabric(fabric, nodes)
        }?;
        let topology = Arc::new(spec.build()?);
        // NCCL leaves SHARP unused unless it is told otherwise.
        let has_sharp =
            fabric != OWN_FABRIC && topology.fabric().is_some_and(|fabric| fabric.sharp_trees.is_some());
        let env = Env::parse(has_sharp.then_some("NCCL_COLLNET_ENABLE=1"))?;
        let engine = Engine::new(Arc::clone(&topology), Settings { env, ..Settings::default() });
        let steps = (1..).map(|power| node.node.gpus << power).take_while(|gpus| *gpus < self.gpus);
        let scaling = steps.map(|gpus| (Op::AllReduce, gpus));
        let mut predictions = Vec::new();
        for (op, ranks) in scaling.chain(OPS.map(|op| (op, self.gpus))) {
            let routed = engine.route(op, topology.job(ranks)?, None)?;
            predictions.extend(self.size.iter().map(|&bytes| {
                let estimate = routed.estimate(bytes, constants);
                Prediction {
                    fabric: fabric.to_owned(),
                    op,
                    bytes: bytes.0,
                    ranks,
                    algorithm: estimate.algorithm.to_string(),
                    time_us: estimate.time.us(),
                    time_low_us: estimate.interval.low.us(),
                    time_high_us: estimate.interval.high.us(),
                    busbw_gb_s: (bytes / estimate.time).gb_s() * op.bus_factor(ranks),
                }
            }));
        }
        Ok(predictions)
    }
}
