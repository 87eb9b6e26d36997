//! `ringcast topology`: the presets, and what a topology amounts to.

use clap::Subcommand;
use serde_json::{Map, Value, json};

use super::cluster::TopologyArgs;
use super::{ExportArgs, Output};
use crate::catalog::Gpu;
use crate::error::Result;
use crate::explain::wiring;
use crate::report::{Document, Table, cells};
use crate::topology::{FabricKind, NAMED_FABRICS, Spec, Topology, presets};
use crate::units::significant;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the presets, the named fabrics and the GPUs
    List,
    /// Summarise a topology, with its first node's matrix as `nvidia-smi topo -m` prints it
    #[command(
        after_help = "Examples:\n  ringcast topology show dgx-1\n  ringcast topology show dgx-h100 --fabric ndr --set nodes=64 --oversubscription 2:1"
    )]
    Show(Box<ShowArgs>),
}

#[derive(clap::Args)]
struct ShowArgs {
    #[command(flatten)]
    topology: TopologyArgs,

    #[command(flatten)]
    export: ExportArgs,
}

pub fn run(args: &Args) -> Result<Output> {
    match &args.action {
        Action::List => list(),
        Action::Show(args) => Ok(show(&args.topology.load(None)?, &args.export)),
    }
}

fn list() -> Result<Output> {
    let (mut table, mut topologies) = (Table::new(["Preset", "GPUs", "What"]), Vec::new());
    for name in presets::names() {
        let source = presets::source(name)?;
        let spec: Spec = source.toml()?;
        let gpus = Topology::parse(&source)?.gpus();
        topologies.push(json!({ "name": name, "gpus": gpus, "description": spec.description }));
        table.row(cells![name, gpus, spec.description]);
    }
    let mut document = Document::new("Topologies");
    document.table(table).section("Fabrics, for --fabric");
    NAMED_FABRICS.iter().for_each(|fabric| _ = document.fact(fabric.name, fabric.description));
    let gpus: Vec<&str> = Gpu::all().iter().map(|gpu| gpu.name.as_str()).collect();
    document.section("GPUs, for node.gpu").paragraph(gpus.join(", "));
    let fabrics: Vec<Value> = NAMED_FABRICS
        .iter()
        .map(|fabric| json!({ "name": fabric.name, "description": fabric.description }))
        .collect();
    Ok(Output::new(json!({ "topologies": topologies, "fabrics": fabrics, "gpus": gpus }), document))
}

fn show(topology: &Topology, export: &ExportArgs) -> Output {
    let (node, (names, labels)) = (topology.node(), topology.matrix());
    let (bisection, hops, switches) =
        (topology.bisection_bandwidth(), topology.switch_hops(), topology.switch_counts());
    let mut document = Document::new(topology.name());
    if let Some(description) = &topology.spec().description {
        document.answer(description);
    }
    let in_nodes = if topology.nodes() > 1 {
        format!(" in {} nodes of {}", topology.nodes(), node.gpus)
    } else {
        String::new()
    };
    document.fact("GPUs", format!("{} x {} ({}){in_nodes}", topology.gpus(), node.gpu.name, node.gpu.memory));
    let nvlink = node.nvlink_bandwidth(0);
    document.fact(
        "Board",
        if nvlink.0 > 0.0 {
            format!("{}, {nvlink} each way from a GPU", node.board)
        } else {
            node.board.to_string()
        },
    );
    if topology.domain_nodes() > 1 {
        document.fact("NVLink domain", format!("{} GPUs", topology.domain_nodes() * node.gpus));
    }
    if let Some(rate) = node.nic_bandwidth.filter(|_| node.nics > 0) {
        document.fact("NICs", format!("{} x {} a node", node.nics, rate.in_bits()));
    }
    if topology.fabric().is_some() {
        let counts: Vec<String> = switches.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        document.fact("Fabric", fabric_in_words(topology)).fact("Switches", counts.join(", "));
        document.fact(
            "Hops",
            format!("at most {hops} switch{} between two NICs", if hops == 1 { "" } else { "es" }),
        );
    }
    let halves = if topology.nodes() > 1 { "nodes, over the fabric" } else { "GPUs" };
    document.fact("Bisection", format!("{bisection} each way between the two halves of the {halves}"));
    if export.wants_charts() {
        document.pictures(wiring(topology, 0, None));
    }
    document.section("One node").preformatted(matrix_text(&names, &labels)).paragraph(LEGEND);

    let mut table = Table::new(["From", "To", "Path"]);
    let mut paths = Map::new();
    for (from, row) in names.iter().zip(&labels) {
        for (to, label) in names.iter().zip(row).filter(|(to, _)| *to != from) {
            paths.insert(format!("{from}-{to}"), label.as_str().into());
            table.row(cells![from, to, label]);
        }
    }
    let json = json!({
        "name": topology.name(), "gpu": node.gpu.name, "gpus": topology.gpus(), "nodes": topology.nodes(),
        "gpus_per_node": node.gpus, "nics": node.nics * topology.nodes(), "nics_per_node": node.nics,
        "switches": switches.values().sum::<u32>(), "hops": hops, "bisection_gb_s": bisection.gb_s(), "paths": paths,
    });
    Output::new(json, document).csv(table).export(export)
}

const LEGEND: &str = "NV#: that many NVLinks. PIX: one PCIe switch. PXB: several. PHB: a host bridge. NODE: a CPU. SYS: two CPUs.";

fn fabric_in_words(topology: &Topology) -> String {
    let Some(fabric) = topology.fabric() else { return String::new() };
    let mut words = vec![format!("{} {}", fabric.technology, fabric.kind)];
    match fabric.kind {
        FabricKind::FatTree => words.push(format!(
            "{} tier{} of {}-port switches",
            fabric.tiers,
            if fabric.tiers == 1 { "" } else { "s" },
            fabric.radix
        )),
        FabricKind::Dragonfly | FabricKind::DragonflyPlus => {
            words.push(format!("groups: {}", fabric.group_uplinks.len()))
        }
        FabricKind::Custom => {}
    }
    words.extend((fabric.rails > 1).then(|| format!("{} rails", fabric.rails)));
    words.extend(
        (fabric.oversubscription > 1.0)
            .then(|| format!("oversubscribed {}:1", significant(fabric.oversubscription))),
    );
    words.extend(fabric.sharp_trees.map(|_| "SHARP".to_owned()));
    words.push(format!("{} routing", fabric.routing));
    words.join(", ")
}

fn matrix_text(names: &[String], labels: &[Vec<String>]) -> String {
    let names: Vec<String> = names.iter().map(|name| name.to_uppercase()).collect();
    let line = |first: &str, cells: &[String]| {
        let cells = cells.iter().map(|cell| format!("{:<6}", if cell == "X" { " X" } else { cell }));
        format!("{first:<6}{}", cells.collect::<String>()).trim_end().to_owned()
    };
    let rows = names.iter().zip(labels).map(|(name, row)| line(name, row));
    std::iter::once(line("", &names)).chain(rows).collect::<Vec<_>>().join("\n")
}
