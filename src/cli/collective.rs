//! `ringcast collective`: one collective over a sweep of sizes.

use std::fmt::Write;
use std::sync::Arc;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde_json::{Map, Value, json};

use super::calibration::CalibrationArgs;
use super::cluster::{EngineArgs, Engines, TopologyArgs};
use super::{ExportArgs, Output, values};
use crate::catalog::Constants;
use crate::collective::{Algorithm, Op};
use crate::cost::{Engine, Estimate, Job, Library, Routed};
use crate::error::{Error, Result};
use crate::explain::{pictures, working};
use crate::names::Named;
use crate::report::{Cell, Document, Table, cells};
use crate::topology::hostlist;
use crate::units::{Bytes, significant};

const MOST_SIZES: usize = 10_000;
/// A faster algorithm is pointed out when NCCL's choice takes this much longer.
const WORTH_SWITCHING: f64 = 1.2;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  ringcast collective dgx-h100 --op all-reduce --size 1MiB,1GiB
  ringcast collective superpod-h100 --op all-to-all --size 1GiB --oversubscription 4:1 --hotspots
  ringcast collective dgx-a100 --fabric hdr --nodes 16 -b 8 -e 8G -f 2 --nccl-tests")]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,

    /// The collective
    #[arg(long, default_value = "all-reduce", value_parser = values::named::<Op>())]
    op: Op,

    /// Message sizes, as nccl-tests counts them: 8,1MiB,1GiB. Default: a sweep
    #[arg(long, value_delimiter = ',', conflicts_with_all = ["minbytes", "maxbytes", "stepfactor"], allow_negative_numbers = true)]
    size: Vec<Bytes>,

    /// The first size of a sweep
    #[arg(short = 'b', long, value_name = "SIZE")]
    minbytes: Option<Bytes>,

    /// The last size of a sweep
    #[arg(short = 'e', long, value_name = "SIZE")]
    maxbytes: Option<Bytes>,

    /// What each size of a sweep is multiplied by
    #[arg(short = 'f', long, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    stepfactor: Option<u32>,

    /// GPUs in the job. Default: all
    #[arg(long, value_name = "N")]
    gpus: Option<u32>,

    /// Nodes in the job
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,

    /// GPUs used on each node. Default: all
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<u32>,

    /// One algorithm, in place of the library's choice
    #[arg(long, default_value = "auto", ignore_case = true, value_parser = algorithm_or_auto())]
    algorithm: std::option::Option<Algorithm>,

    /// Also list the busiest link of each tier, at the largest size
    #[arg(long)]
    hotspots: bool,

    /// Show the working at the largest size: the route, the terms, and why other algorithms lost
    #[arg(long)]
    explain: bool,

    /// Print the table as nccl-tests does
    #[arg(long)]
    nccl_tests: bool,

    #[command(flatten)]
    engine: EngineArgs,

    #[command(flatten)]
    calibration: CalibrationArgs,

    #[command(flatten)]
    export: ExportArgs,
}

fn algorithm_or_auto() -> impl TypedValueParser<Value = Option<Algorithm>> {
    let aliases = ["collnet-direct", "collnetdirect", "collnetchain", "nvlstree"]
        .map(|alias| clap::builder::PossibleValue::new(alias).hide(true));
    let names = ["auto"].iter().chain(Algorithm::NAMES).map(clap::builder::PossibleValue::new);
    PossibleValuesParser::new(names.chain(aliases)).map(|name| name.parse().ok())
}

pub fn checked_sizes(sizes: Vec<Bytes>) -> Result<Vec<Bytes>> {
    if sizes.contains(&Bytes(0)) {
        return Err(Error::new("a message of no bytes takes no time").fix("give at least 1 byte"));
    }
    if sizes.len() > MOST_SIZES {
        return Err(Error::new(format!("a sweep may have {MOST_SIZES} sizes")).fix("give fewer"));
    }
    Ok(sizes)
}

/// The sizes that nccl-tests' `-b`, `-e` and `-f` ask for.
pub fn size_sweep(first: Bytes, last: Bytes, factor: u64) -> Result<Vec<Bytes>> {
    if first > last {
        let error = Error::new(format!("the sweep starts at {first}, past its end at {last}"));
        return Err(error.fix("swap -b and -e").origin("-b"));
    }
    let sizes = std::iter::successors(Some(first), |size| size.0.checked_mul(factor).map(Bytes));
    Ok(sizes.take_while(|size| *size <= last).take(64).collect())
}

/// The collective that the flags describe, ready to be priced at any size.
pub struct Call {
    pub engine: Arc<Engine>,
    job: Job,
    pub routed: Arc<Routed>,
    pub constants: Constants,
    /// Reasons to doubt the calibration here.
    pub doubts: Vec<String>,
}

impl Args {
    pub fn call(&self, engines: &Engines) -> Result<Call> {
        let nodes = self.nodes()?;
        let needed = |installed| {
            nodes.or(self.gpus.map(|gpus| gpus.div_ceil(self.gpus_per_node.unwrap_or(installed).max(1))))
        };
        let engine = engines.get(&self.topology, &self.engine, needed)?;
        let job = engine.topology().job_of(self.gpus, nodes, self.gpus_per_node).map_err(Error::into_flag)?;
        let routed = engine.route(self.op, job, self.algorithm).map_err(Error::into_flag)?;
        let (constants, doubts) = self.calibration.load(engine.topology())?;
        Ok(Call { engine, job, routed, constants, doubts })
    }

    pub fn sizes(&self) -> Result<Vec<Bytes>> {
        let is_swept = self.minbytes.is_some() || self.maxbytes.is_some();
        let (first, last) = (self.minbytes.unwrap_or(Bytes(8)), self.maxbytes.unwrap_or(Bytes(8 << 30)));
        let factor = u64::from(self.stepfactor.unwrap_or(if is_swept { 2 } else { 8 }));
        let (flag, sizes) = match &self.size[..] {
            [] => ("-b", size_sweep(first, last, factor)?),
            listed => ("--size", listed.to_vec()),
        };
        checked_sizes(sizes).map_err(|error| error.origin(flag))
    }

    /// With a host list and no size, the job is the list.
    fn nodes(&self) -> Result<Option<u32>> {
        let listed =
            self.engine.hosts.as_deref().filter(|_| self.gpus.is_none()).map(hostlist::expand).transpose();
        Ok(self.nodes.or(listed.map_err(|error| error.origin("--hosts"))?.map(|hosts| hosts.len() as u32)))
    }
}

pub fn run(args: &Args) -> Result<Output> {
    let sizes = args.sizes()?;
    let Call { engine, job, routed, ref constants, doubts } = args.call(&Engines::default())?;
    let estimates: Vec<Estimate> = sizes.iter().map(|&size| routed.estimate(size, constants)).collect();
    let largest = sizes.iter().copied().max().unwrap_or_default();

    let mut document = Document::new(title(&engine, args.op, job));
    if args.export.wants_charts() {
        let (subject, call) = (title(&engine, args.op, job), (String::new(), &*routed, constants));
        document.answer(answer(&routed.estimate(largest, constants)));
        document.pictures(pictures::size_curves(
            &subject,
            &[call],
            &pictures::span_of(sizes.iter().copied()),
            true,
        ));
        document.pictures(pictures::loads(&routed, engine.topology(), largest, constants));
    }
    document.table(table(&estimates));
    let advice = if engine.settings().library == Library::Nccl && args.algorithm.is_none() {
        advice(&routed, &estimates, constants)
    } else {
        Vec::new()
    };
    document.list(advice.clone());
    let mut json = json!({
        "topology": engine.topology().name(), "op": args.op, "library": engine.settings().library,
        "nodes": job.nodes, "gpus_per_node": job.gpus_per_node,
        "results": estimates.iter().map(estimate_json).collect::<Vec<_>>(),
        "advice": advice, "checked": routed.checked().join(" "), "notes": routed.notes(),
    });
    if args.hotspots {
        json["hotspots"] = hotspots(&routed, largest, constants, &mut document);
    }
    if args.explain {
        json["working"] = working(&routed, engine.topology(), largest, constants, &mut document);
    }
    routed.checked().into_iter().fold(&mut document, Document::assumption);
    let output = Output::new(json, document).warnings(doubts).notes(routed.notes()).export(&args.export);
    Ok(if args.nccl_tests {
        output.raw(nccl_tests_layout(&title(&engine, args.op, job), args.op, &estimates))
    } else {
        output
    })
}

fn title(engine: &Engine, op: Op, job: Job) -> String {
    let (topology, library) = (engine.topology(), engine.settings().library);
    let nodes = if job.nodes > 1 { format!(" in {} nodes", job.nodes) } else { String::new() };
    format!("{op} on {} x {}{nodes} ({}, {library})", job.ranks, topology.gpu().name, topology.name())
}

fn answer(Estimate { bytes, time, algorithm, busbw, bottleneck, .. }: &Estimate) -> String {
    format!("{bytes} takes {time} by {algorithm}, a busbw of {busbw}. The bottleneck is {bottleneck}.")
}

/// One entry of `results`.
pub fn estimate_json(estimate: &Estimate) -> Value {
    let terms: Map<String, Value> =
        estimate.terms.named().into_iter().map(|(name, time)| (name.to_owned(), time.us().into())).collect();
    json!({
        "bytes": estimate.bytes.0, "ranks": estimate.ranks, "algorithm": estimate.algorithm,
        "protocol": estimate.protocol, "channels": estimate.channels,
        "time_us": estimate.time.us(), "time_low_us": estimate.interval.low.us(), "time_high_us": estimate.interval.high.us(),
        "time_p99_us": estimate.p99.unwrap_or(estimate.time).us(),
        "algbw_gb_s": estimate.algbw.gb_s(), "busbw_gb_s": estimate.busbw.gb_s(),
        "terms_us": terms, "bottleneck": estimate.bottleneck,
    })
}

fn table(estimates: &[Estimate]) -> Table {
    let (has_interval, has_p99) = (
        estimates.iter().any(|e| e.interval.low < e.interval.high),
        estimates.iter().any(|e| e.p99.is_some()),
    );
    let shown = [true, true, true, has_interval, has_interval, has_p99, true, true, true, true];
    let headings =
        ["Size", "Algorithm", "Time", "Low", "High", "p99", "Algbw", "Busbw", "Transfer", "Bottleneck"];
    let mut table =
        Table::new(headings.into_iter().zip(shown).filter_map(|(heading, shown)| shown.then_some(heading)));
    for estimate in estimates {
        let Estimate { bytes, algorithm, time, interval, p99, algbw, busbw, terms, .. } = *estimate;
        let name =
            estimate.protocol.map_or(algorithm.to_string(), |protocol| format!("{algorithm} {protocol}"));
        let transfer = (time.0 > 0.0).then(|| Cell::percent(terms.transfer / time));
        let row = cells![
            bytes,
            name,
            time,
            interval.low,
            interval.high,
            p99,
            algbw,
            busbw,
            transfer,
            &estimate.bottleneck
        ];
        table.row(row.into_iter().zip(shown).filter_map(|(cell, shown)| shown.then_some(cell)));
    }
    table
}

/// For each other algorithm that would be clearly faster than NCCL's choice, its best size; then any
/// reason to doubt that.
fn advice(routed: &Routed, estimates: &[Estimate], constants: &Constants) -> Vec<String> {
    let mut best: Vec<(Algorithm, f64, String)> = Vec::new();
    for estimate in estimates {
        let alternatives = routed.alternatives(estimate.bytes, constants);
        let Some((fastest, variables)) =
            alternatives.first().and_then(|fastest| Some((fastest, fastest.selected_by.as_ref()?)))
        else {
            continue;
        };
        let gain = estimate.time / fastest.terms.total();
        if gain > WORTH_SWITCHING && !best.iter().any(|known| known.0 == fastest.algorithm && known.1 >= gain)
        {
            best.retain(|known| known.0 != fastest.algorithm);
            let text = format!(
                "At {}, {variables} should be {}x as fast: {} against {}.",
                estimate.bytes,
                significant((gain * 10.0).round() / 10.0),
                fastest.terms.total(),
                estimate.time
            );
            best.push((fastest.algorithm, gain, text));
        }
    }
    let caveat = best.iter().find_map(|known| routed.caveat(known.0)).map(str::to_owned);
    best.into_iter().map(|(.., text)| text).chain(caveat).collect()
}

/// Adds the busiest links to `document`, and returns them as JSON.
pub fn hotspots(routed: &Routed, bytes: Bytes, constants: &Constants, document: &mut Document) -> Value {
    let mut table = Table::new(["Tier", "Busiest link", "Its load", "Mean load", "Links used"]);
    let mut json = Vec::new();
    for spot in routed.hotspots(bytes, constants) {
        table.row(cells![
            spot.tier,
            &spot.link,
            Cell::percent(spot.utilisation),
            Cell::percent(spot.mean_utilisation),
            spot.links_used
        ]);
        json.push(json!({
            "tier": spot.tier, "link": spot.link, "utilisation": spot.utilisation,
            "mean_utilisation": spot.mean_utilisation, "links_used": spot.links_used,
        }));
    }
    document
        .section(format!(
            "Busiest links in {} of {bytes} on {} GPUs, as a share of capacity",
            routed.op(),
            routed.ranks()
        ))
        .table(table);
    json.into()
}

fn nccl_tests_layout(title: &str, op: Op, estimates: &[Estimate]) -> String {
    const FLOAT: u64 = 4;
    let mut text = format!("# Predicted by ringcast, not measured: {title}\n#\n");
    text += "#       size         count      type   redop    root     time   algbw   busbw\n";
    text += "#        (B)    (elements)                               (us)  (GB/s)  (GB/s)\n";
    let (redop, root) = (
        if op.reduces() { "sum" } else { "none" },
        if matches!(op, Op::Broadcast | Op::Reduce) { 0 } else { -1 },
    );
    for Estimate { bytes, ranks, time, algbw, busbw, .. } in estimates {
        let shares = if matches!(op, Op::AllGather | Op::ReduceScatter | Op::AllToAll) {
            u64::from(*ranks)
        } else {
            1
        };
        let (us, count) = (time.us(), bytes.0 / FLOAT / shares);
        let decimals = usize::from(us < 1e4) + usize::from(us < 100.0);
        let _ = writeln!(
            text,
            "{:>12}  {count:>12}     float  {redop:>6}  {root:>6}  {us:>7.decimals$}  {:>6.2}  {:>6.2}",
            bytes.0,
            algbw.gb_s(),
            busbw.gb_s()
        );
    }
    let mean = estimates.iter().map(|estimate| estimate.busbw.gb_s()).sum::<f64>() / estimates.len() as f64;
    text + &format!("# Avg bus bandwidth    : {mean:.2}\n")
}
