//! `ringcast explain`: lessons that need no topology.

use std::str::FromStr;

use super::{ExportArgs, Output, values};
use crate::collective::{Algorithm, Op};
use crate::error::{Error, Result};
use crate::explain::{self, Classroom, Explanation, Lesson, Network, Tier, Worksheet};
use crate::names::{self, Named};
use crate::units::{Bytes, Rate, Time};
use crate::workload::Strategy;

const EXAMPLES: &str = "\
Examples:
  ringcast explain ring
  ringcast explain ring --ranks 8 --size 400MB --bandwidth 100GB/s --latency 0 --html ring.html
  ringcast explain hierarchical --nodes 4 --gpus-per-node 8 --bandwidth 300GB/s --network-bandwidth 25GB/s
  ringcast explain fsdp --ranks 64 --size 16GB
  ringcast explain amdahl
  ringcast explain worksheet --seed 7 --student ana,bo --key";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, allow_negative_numbers = true)]
pub struct Args {
    /// An algorithm such as ring, tree, hierarchical or sharp; a collective; ddp, fsdp, amdahl or worksheet
    #[arg(default_value = "ring", long_help = topics())]
    topic: Topic,

    /// The collective [default: all-reduce, or the first that the algorithm can do]
    #[arg(long, value_parser = values::named::<Op>())]
    op: Option<Op>,

    /// The number of ranks [default: 4; for amdahl, 2]
    #[arg(long, visible_alias = "gpus", value_name = "N")]
    ranks: Option<u32>,

    /// The buffer, or the model's weights [default: 400MB; for amdahl, 1.4GB]
    #[arg(long)]
    size: Option<Bytes>,

    /// Of each rank's link, one way [default: 100GB/s; for amdahl, 12GB/s]
    #[arg(long, value_name = "RATE")]
    bandwidth: Option<Rate>,

    /// Of one step, from rank to rank
    #[arg(long, value_name = "TIME", default_value = "5us")]
    latency: Time,

    /// A measured algbw, to turn into busbw
    #[arg(long, value_name = "RATE")]
    algbw: Option<Rate>,

    /// For amdahl: one GPU's forward and backward time
    #[arg(long, value_name = "TIME", default_value = "220ms")]
    compute_time: Time,

    #[command(flatten)]
    tiers: TierArgs,

    #[command(flatten)]
    homework: WorksheetArgs,

    #[command(flatten)]
    export: ExportArgs,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Two tiers (--bandwidth and --latency are then those inside a node)")]
struct TierArgs {
    /// The number of nodes [default: 4, or as --ranks needs]
    #[arg(long, value_name = "N")]
    nodes: Option<u32>,

    /// Ranks in a node [default: 8]
    #[arg(long, value_name = "N")]
    gpus_per_node: Option<u32>,

    /// NICs in a node [default: 1]
    #[arg(long, value_name = "N")]
    nics: Option<u32>,

    /// Of each NIC, one way [default: 25GB/s]
    #[arg(long, value_name = "RATE")]
    network_bandwidth: Option<Rate>,

    /// Of one step between nodes [default: as --latency]
    #[arg(long, value_name = "TIME")]
    network_latency: Option<Time>,
}

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Worksheet")]
struct WorksheetArgs {
    /// The students' names; each gets different numbers
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    student: Vec<String>,

    /// Another seed gives everyone other numbers [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,

    /// Give the answers in place of the questions
    #[arg(long)]
    key: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Topic {
    Algorithm(Algorithm),
    Op(Op),
    Sharding(Strategy),
    Amdahl,
    Worksheet,
}

const OTHER_TOPICS: [(&str, Topic); 4] = [
    ("ddp", Topic::Sharding(Strategy::Ddp)),
    ("fsdp", Topic::Sharding(Strategy::Fsdp)),
    ("amdahl", Topic::Amdahl),
    ("worksheet", Topic::Worksheet),
];

fn topics() -> String {
    format!(
        "An algorithm ({}), a collective ({}), or {}",
        Algorithm::NAMES.join(", "),
        Op::NAMES.join(", "),
        OTHER_TOPICS.map(|topic| topic.0).join(", ")
    )
}

impl FromStr for Topic {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let other = OTHER_TOPICS.into_iter().find(|topic| names::same(topic.0, text)).map(|topic| topic.1);
        let found = other.or(text.parse().ok().map(Self::Algorithm)).or(text.parse().ok().map(Self::Op));
        let known = [Algorithm::NAMES, Op::NAMES, &OTHER_TOPICS.map(|topic| topic.0)].concat();
        found.ok_or_else(|| names::unknown("topic", text, &known))
    }
}

pub fn run(args: &Args) -> Result<Output> {
    let Explanation { document, json, csv } = args.explain().map_err(Error::into_flag)?;
    Ok(Output::new(json, document).csv(csv).export(&args.export))
}

impl Args {
    fn explain(&self) -> Result<Explanation> {
        let (ranks, size, gb_s) =
            if self.topic == Topic::Amdahl { (2, 1_400_000_000, 12.0) } else { (4, 400_000_000, 100.0) };
        let (classroom, size) =
            (self.classroom(ranks, Rate::from_gb_s(gb_s))?, self.size.unwrap_or(Bytes(size)));
        if size == Bytes(0) {
            return Err(Error::new("there is nothing to send").fix("give at least 1 byte").key("size"));
        }
        if self.topic != Topic::Worksheet && self.homework != WorksheetArgs::default() {
            let error = Error::new("--student, --seed and --key belong to the worksheet");
            return Err(error.fix("run `ringcast explain worksheet`"));
        }
        let lesson = |op, algorithm| Lesson { op, algorithm, size, classroom, algbw: self.algbw }.explain();
        match self.topic {
            Topic::Algorithm(algorithm) => {
                let usual = Op::ALL.iter().copied().find(|&op| algorithm.serves(op));
                lesson(self.op.or(usual).unwrap_or(Op::AllReduce), algorithm)
            }
            Topic::Op(op) if self.op.is_some_and(|other| other != op) => {
                Err(Error::new(format!("the topic is already {op}"))
                    .fix("name an algorithm as the topic")
                    .key("op"))
            }
            Topic::Op(op) => {
                let usual = [Algorithm::Ring, Algorithm::Pairwise].into_iter().find(|usual| usual.serves(op));
                lesson(op, usual.unwrap_or(Algorithm::Direct))
            }
            Topic::Sharding(strategy) => explain::sharding(strategy, classroom, size),
            Topic::Amdahl => explain::amdahl(classroom, size, self.compute_time),
            Topic::Worksheet => {
                let WorksheetArgs { student, seed, key } = &self.homework;
                let students = if student.is_empty() { &["student".to_owned()] } else { student.as_slice() };
                Worksheet { seed: seed.unwrap_or(0), students, key: *key }.explain()
            }
        }
    }

    fn classroom(&self, usual_ranks: u32, usual_bandwidth: Rate) -> Result<Classroom> {
        const USUAL_NODES: u32 = 4;
        const USUAL_NODE: u32 = 8;
        let link = Tier { bandwidth: self.bandwidth.unwrap_or(usual_bandwidth), latency: self.latency };
        if self.tiers == TierArgs::default() {
            return Classroom { ranks: self.ranks.unwrap_or(usual_ranks), link, network: None }.checked();
        }
        let TierArgs { nodes, gpus_per_node, nics, network_bandwidth, network_latency } = self.tiers;
        let implied = self.ranks.zip(nodes).map(|(ranks, nodes)| ranks.div_ceil(nodes.max(1)));
        let gpus_per_node = gpus_per_node.or(implied).unwrap_or(USUAL_NODE);
        let ranks = self.ranks.unwrap_or(nodes.unwrap_or(USUAL_NODES).saturating_mul(gpus_per_node));
        let bandwidth = network_bandwidth.unwrap_or(Rate::from_gb_s(25.0));
        let tier = Tier { bandwidth, latency: network_latency.unwrap_or(self.latency) };
        let network = Some(Network { gpus_per_node, nics: nics.unwrap_or(1), tier });
        let classroom = Classroom { ranks, link, network }.checked()?;
        match nodes {
            Some(nodes) if nodes != ranks.div_ceil(gpus_per_node) => {
                let error = Error::new(format!("{ranks} ranks do not make {nodes} nodes of {gpus_per_node}"));
                Err(error.fix("leave out --ranks").key("nodes"))
            }
            _ => Ok(classroom),
        }
    }
}
