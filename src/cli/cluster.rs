//! The flags that say which cluster a command is about, and what runs on it.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use clap::Args;

use super::{files, values};
use crate::cost::{Engine, Env, Library, Settings};
use crate::error::{Error, Result};
use crate::names;
use crate::source::Source;
use crate::topology::{Allocation, FaultSpec, Placement, RankOrder, Routing, Spec, Topology, presets};

/// A lone node put on a fabric gets this many GPUs, unless the command asks for a number.
const USUAL_GPUS: u32 = 4096;

/// A topology file, or else a preset.
pub fn topology_source(name: &str) -> Result<Source> {
    let path = Path::new(name);
    let is_preset = presets::names().any(|preset| names::same(preset, name));
    let looks_like_a_file = name == "-" || name.contains(['/', '\\', '.']);
    if path.is_file() || (!is_preset && (looks_like_a_file || path.exists())) {
        return files::read(path);
    }
    presets::source(name)
}

#[derive(Args, Clone, Debug, Default)]
pub struct TopologyArgs {
    /// A topology file, or a preset (`ringcast topology list`)
    pub topology: String,

    #[command(flatten)]
    pub changes: WhatIfArgs,
}

#[derive(Args, Clone, Debug, Default)]
pub struct WhatIfArgs {
    /// Change a field, as in nodes=128 or node.nic_bandwidth=200Gb/s
    #[arg(long, value_name = "FIELD=VALUE", help_heading = "What if")]
    set: Vec<String>,

    /// Put the nodes on a named fabric, such as ndr or roce-400, sized to fit the job
    #[arg(long, value_name = "NAME", help_heading = "What if")]
    fabric: Option<String>,

    /// Thin the leaves' uplinks, as in 2:1
    #[arg(long, value_name = "RATIO", help_heading = "What if")]
    oversubscription: Option<String>,

    /// Ports of a switch
    #[arg(long, value_name = "PORTS", help_heading = "What if")]
    radix: Option<String>,

    /// Tiers of the fat-tree
    #[arg(long, value_name = "N", help_heading = "What if")]
    tiers: Option<String>,

    /// Rails of the fabric; 1 is not rail-optimised
    #[arg(long, value_name = "N", help_heading = "What if")]
    rails: Option<String>,

    /// How switches choose among routes
    #[arg(long, value_parser = values::named::<Routing>(), help_heading = "What if")]
    routing: Option<Routing>,

    /// The share of the links between switches that other jobs use, as in 0.3
    #[arg(long, value_name = "SHARE", help_heading = "What if")]
    background: Option<String>,

    /// The mean delay that other jobs add to a message, as in 2us
    #[arg(long, value_name = "TIME", help_heading = "What if")]
    jitter: Option<String>,

    /// Give the job a service level of its own, free of background and jitter
    #[arg(long, help_heading = "What if")]
    isolated: bool,

    /// Kill or slow a part: node3.nic1, spine0, leaf0,spine2=50% or node0.gpu1=0.7
    #[arg(long, value_name = "PART[=SPEED]", help_heading = "What if")]
    fault: Vec<FaultSpec>,
}

impl TopologyArgs {
    /// The topology with its changes. `gpus` is how many the command needs, if it knows.
    pub fn load(&self, gpus: Option<u32>) -> Result<Topology> {
        self.changes
            .apply(&topology_source(&self.topology)?, |per_node| gpus.map(|gpus| gpus.div_ceil(per_node)))
    }
}

impl WhatIfArgs {
    /// These changes, and some that take precedence over them.
    pub fn and(&self, fabric: Option<&str>, set: &[String]) -> Self {
        let fabric = fabric.map(str::to_owned).or_else(|| self.fabric.clone());
        Self { fabric, set: [&self.set[..], set].concat(), ..self.clone() }
    }

    /// Each change as its flag, field and value.
    fn fields(&self) -> Result<Vec<(String, &str, String)>> {
        let shortcuts = [
            ("oversubscription", self.oversubscription.clone()),
            ("radix", self.radix.clone()),
            ("tiers", self.tiers.clone()),
            ("rails", self.rails.clone()),
            ("routing", self.routing.map(|routing| routing.to_string())),
            ("background", self.background.clone()),
            ("jitter", self.jitter.clone()),
            ("isolated", self.isolated.then(|| "true".to_owned())),
        ];
        let mut fields: Vec<_> = shortcuts
            .into_iter()
            .filter_map(|(field, value)| Some((format!("--{field}"), field, value?)))
            .collect();
        for change in &self.set {
            let (field, value) = change.split_once('=').ok_or_else(|| {
                Error::new(format!("`{change}` has no value"))
                    .fix("write it as in `nodes=128`")
                    .origin("--set")
            })?;
            fields.push((format!("--set {}", field.trim()), field.trim(), value.to_owned()));
        }
        Ok(fields)
    }

    /// Builds `source` with the changes. Given a node's GPUs, `nodes` says how many nodes the
    /// command needs. An error names the flag at fault, or else the line.
    pub fn apply(&self, source: &Source, nodes: impl Fn(u32) -> Option<u32>) -> Result<Topology> {
        let mut spec: Spec = source.toml()?;
        let (fields, own_faults) = (self.fields()?, spec.faults.len());
        let is_lone = spec.fabric.is_none();
        let own_nodes = spec.fabric.as_ref().and_then(|fabric| fabric.nodes);
        if let Some(name) = &self.fabric {
            spec.put_on_fabric(name, 1).map_err(|error| error.origin("--fabric"))?;
            spec.fabric.iter_mut().for_each(|fabric| fabric.nodes = None);
        }
        fields.iter().try_for_each(|(flag, field, value)| {
            spec.set(field, value).map_err(|error| error.origin(flag))
        })?;
        if let Some(fabric) = spec
            .fabric
            .as_mut()
            .filter(|fabric| fabric.nodes.is_none() && fabric.hosts.is_none() && self.fabric.is_some())
        {
            let per_node = spec.node.gpus.max(1);
            fabric.nodes = nodes(per_node)
                .max(own_nodes)
                .or(Some(USUAL_GPUS.div_ceil(per_node)))
                .map(|nodes| nodes.max(1));
        }
        let is_sizeless =
            spec.fabric.as_ref().is_some_and(|fabric| fabric.nodes.is_none() && fabric.hosts.is_none());
        if is_lone && is_sizeless {
            let error = Error::new("this topology is a lone node, with no fabric to change");
            return Err(error.fix("put it on one with --fabric ndr").origin(&source.name));
        }
        spec.faults.extend(self.fault.iter().cloned());
        spec.build().map_err(|error| {
            let key = error.unplaced_key().unwrap_or_default();
            let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
            let is_flagged_fault =
                key.starts_with("faults.") && last(key).parse().is_ok_and(|index: usize| index >= own_faults);
            match fields.iter().rfind(|(_, field, _)| names::same(&last(field), &last(key))) {
                Some((flag, ..)) => error.origin(flag),
                None if is_flagged_fault => error.origin("--fault"),
                None if self.fabric.is_some() && key.starts_with("fabric") => error.origin("--fabric"),
                None => source.locate(error),
            }
        })
    }
}

#[derive(Args, Clone, Debug, Default)]
pub struct EngineArgs {
    /// The software that moves the data
    #[arg(long, default_value = "nccl", value_parser = values::named::<Library>(), help_heading = "Software and placement")]
    pub library: Library,

    /// An NCCL variable, as in NCCL_ALGO=Ring
    #[arg(long, value_name = "NAME=VALUE", help_heading = "Software and placement")]
    pub env: Vec<String>,

    /// Which nodes the job gets
    #[arg(long, default_value = "packed", value_parser = values::named::<Placement>(), help_heading = "Software and placement")]
    placement: Placement,

    /// The job's nodes as a Slurm host list, as in node[0-7,32-39]
    #[arg(long, value_name = "LIST", conflicts_with = "placement", help_heading = "Software and placement")]
    pub hosts: Option<String>,

    /// How ranks are numbered over those nodes
    #[arg(long, default_value = "given", value_parser = values::named::<RankOrder>(), help_heading = "Software and placement")]
    rank_order: RankOrder,

    /// For random placements and hashed routes
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Software and placement")]
    seed: u64,
}

impl EngineArgs {
    pub fn settings(&self) -> Result<Settings> {
        let allocation = Allocation {
            placement: self.placement,
            hosts: self.hosts.clone(),
            rank_order: self.rank_order,
            seed: self.seed,
        };
        Ok(Settings {
            library: self.library,
            env: Env::parse(&self.env).map_err(Error::into_flag)?,
            allocation,
        })
    }

    pub fn engine(&self, topology: Topology) -> Result<Engine> {
        Ok(Engine::new(Arc::new(topology), self.settings()?))
    }
}

type Slot = Arc<OnceLock<Result<Arc<Engine>>>>;

/// Engines by the flags that made them, so that a scenario's points share their routing.
#[derive(Default)]
pub struct Engines(Mutex<HashMap<String, Slot>>);

impl Engines {
    const MOST: usize = 256;

    /// `nodes` is as for [`WhatIfArgs::apply`].
    pub fn get(
        &self,
        topology: &TopologyArgs,
        engine: &EngineArgs,
        nodes: impl Fn(u32) -> Option<u32>,
    ) -> Result<Arc<Engine>> {
        // Only a named fabric is sized to fit the job.
        let size = topology.changes.fabric.as_ref().map(|_| (nodes(1), nodes(u32::MAX)));
        let slot = Arc::clone(self.slots().entry(format!("{topology:?} {engine:?} {size:?}")).or_default());
        self.check_count()?;
        let make = || {
            engine.engine(topology.changes.apply(&topology_source(&topology.topology)?, nodes)?).map(Arc::new)
        };
        slot.get_or_init(make).clone()
    }

    /// Each engine keeps its graph, so their number is limited.
    pub fn check_count(&self) -> Result<()> {
        if self.slots().len() > Self::MOST {
            let cause = format!(
                "this is past the limit of {} different clusters, libraries and placements",
                Self::MOST
            );
            return Err(Error::new(cause).fix("sweep fewer values, or split the scenario into several files"));
        }
        Ok(())
    }

    fn slots(&self) -> MutexGuard<'_, HashMap<String, Slot>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
