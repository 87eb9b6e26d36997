//! A folder of published training steps, as the sites of a refit: one for each suite.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use super::{Args, Label, Labels, report};
use crate::calibrate::{Anchor, Site, step_site};
use crate::catalog::Gpu;
use crate::cli::calibrate::anchor;
use crate::cli::train::load_model;
use crate::cli::{Output, files};
use crate::cost::{Engine, Settings};
use crate::error::{Error, Result};
use crate::import::{self, CsvRow, CsvTable, MeasuredStep, TracedStep};
use crate::report::cells;
use crate::source::Source;
use crate::topology::Topology;
use crate::workload::{Model, Step};

pub const TABLE: &str = "steps.csv";
const TRACES: &str = "one-rank.jsonl";

pub fn run(args: &Args) -> Result<Output> {
    let mut suites = published(&args.folder)?;
    let traces = args.folder.join(TRACES);
    if traces.exists() {
        suites.insert("traces".into(), traced(&files::read(&traces)?)?);
    }
    let sites: Vec<Site<'_>> = suites.values().map(|anchors| step_site(anchors)).collect();
    let labels: Vec<Labels> =
        suites.iter().map(|(suite, anchors)| (suite.clone(), anchors.iter().map(label).collect())).collect();
    report(args, "compute", &sites, &labels, &["case", "gpus", "layout"])
}

fn published(folder: &Path) -> Result<BTreeMap<String, Vec<Anchor>>> {
    let source = files::read(&folder.join(TABLE))?;
    let (mut suites, mut engines) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
    for row in CsvTable::read(&source, &["suite", "cluster", "model", "step_ms"])?.rows() {
        let text = |column| row.need(column, |row, column| Ok(CsvRow::text(row, column)));
        let cluster = text("cluster")?;
        if !engines.contains_key(cluster) {
            engines
                .insert(cluster, engine(&files::read(&folder.join(format!("topologies/{cluster}.toml")))?)?);
        }
        let MeasuredStep { mut options, pace, .. } = import::read_step(row)?;
        options.model = Some(format!("../models/{}.json", text("model")?));
        let case = row.text("case").unwrap_or(cluster).to_owned();
        let anchor = anchor(&load_model(&options, folder)?, &options, pace, &engines[cluster], case);
        suites.entry(text("suite")?.to_owned()).or_default().push(anchor.map_err(|error| row.blame(error))?);
    }
    Ok(suites)
}

fn traced(source: &Source) -> Result<Vec<Anchor>> {
    let anchor = |trace: TracedStep| {
        let unknown =
            || Error::new(format!("`{}` is not a known GPU", trace.gpu)).fix("give the driver's name for it");
        let (gpu, options) = (&Gpu::reported_as(&trace.gpu).ok_or_else(unknown)?.name, trace.options());
        // Communication is free, so any fabric that holds the job will do.
        let nodes = options.gpus.unwrap_or(1).div_ceil(8);
        let cluster = format!(
            "node = {{ gpu = '{gpu}', gpus = 8, nics = 1, nic_bandwidth = '400Gb/s' }}\n\
             fabric = {{ kind = 'fat-tree', technology = 'infiniband', nodes = {nodes} }}"
        );
        let model = Model::from_config(&Source::new(&source.name, &trace.config.to_string()))?;
        let step = Step::new(&Arc::new(model), &options, &engine(&Source::new(&source.name, &cluster))?)?;
        Ok(Anchor { step, measured: trace.compute_time(), compute_only: true, origin: trace.model })
    };
    let anchors = TracedStep::read_all(source)?.into_iter().map(anchor);
    anchors.collect::<Result<_>>().map_err(|error| error.origin(&source.name))
}

fn engine(topology: &Source) -> Result<Engine> {
    Ok(Engine::new(Arc::new(Topology::parse(topology)?), Settings::default()))
}

fn label(anchor: &Anchor) -> Label {
    let layout = anchor.step.workload().layout();
    let slices = match layout.dp == layout.gpus && layout.ep == 1 {
        _ if anchor.compute_only => vec!["traced compute"],
        true => vec!["data-parallel", "whole steps"],
        false => vec!["model-parallel", "whole steps"],
    };
    Label { cells: cells![&anchor.origin, layout.gpus, layout.to_string()], slices }
}
