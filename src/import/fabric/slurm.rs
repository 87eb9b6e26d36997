//! Slurm's `topology.conf`, with the tree or the block plugin.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::network::{Host, Network, Port};
use crate::error::Result;
use crate::import::paste::Paste;
use crate::topology::hostlist;

const MOST_NAMES: usize = 1 << 20;

/// A switch or a block, with its host lists as written.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub line: usize,
    pub name: String,
    pub is_block: bool,
    pub nodes: String,
    pub children: String,
}

/// The fabric that the text describes, if it has `SwitchName=` or `BlockName=` lines.
pub fn read(paste: &Paste<'_>) -> Result<Option<Network>> {
    let (mut entries, mut block_sizes) = (Vec::new(), Vec::new());
    for (line, text) in statements(paste) {
        let mut entry = Entry { line, ..Entry::default() };
        for (key, value) in text.split_whitespace().filter_map(|word| word.split_once('=')) {
            let value = value.trim_matches('"').to_owned();
            match key.to_ascii_lowercase().as_str() {
                "switchname" => entry.name = value,
                "blockname" => (entry.name, entry.is_block) = (value, true),
                "nodes" => entry.nodes = value,
                "switches" => entry.children = value,
                "blocksizes" => block_sizes = value.split(',').filter_map(|size| size.parse().ok()).collect(),
                _ => {}
            }
        }
        // `scontrol show topology` lists the nodes of upper switches too.
        if !entry.children.is_empty() {
            entry.nodes.clear();
        }
        entries.extend((!entry.name.is_empty()).then_some(entry));
    }
    (!entries.is_empty()).then(|| network(paste, &entries, &block_sizes)).transpose()
}

/// The lines that set something, without comments, and with those that end in `\` joined.
fn statements(paste: &Paste<'_>) -> Vec<(usize, String)> {
    let (mut statements, mut continues) = (Vec::<(usize, String)>::new(), false);
    for line in &paste.lines {
        let text = line.text.split('#').next().unwrap_or_default().trim();
        let starts = |key: &str| text.get(..key.len()).is_some_and(|start| start.eq_ignore_ascii_case(key));
        let own = || text.trim_end_matches('\\').replace(" =", "=").replace("= ", "=").replace(", ", ",");
        match statements.last_mut() {
            Some((_, open)) if continues => open.push_str(&own()),
            _ if ["switchname", "blockname", "blocksizes"].into_iter().any(starts) => {
                statements.push((line.number, own()))
            }
            _ => continue,
        }
        continues = text.ends_with('\\');
    }
    statements
}

/// Expands the host lists of `entries`, of which there is at least one.
pub fn network(paste: &Paste<'_>, entries: &[Entry], block_sizes: &[u32]) -> Result<Network> {
    let mut network = Network::new(paste.quote(entries[0].line, &entries[0].name));
    network.is_blocks = entries.iter().any(|entry| entry.is_block);
    network.switches = entries.iter().map(|entry| entry.name.clone()).collect();
    let by_name = index(paste, entries)?;
    let (mut placed, mut twice, mut names) = (BTreeSet::new(), Vec::new(), 0);
    for (switch, entry) in entries.iter().enumerate() {
        let (nodes, children) = (expand(paste, entry, &entry.nodes)?, expand(paste, entry, &entry.children)?);
        names += nodes.len() + children.len();
        if names > MOST_NAMES {
            let cause = format!("the lists so far expand to more than the limit of {MOST_NAMES} names");
            return Err(paste.error(entry.line, cause, "check the ranges"));
        }
        for name in nodes {
            if placed.insert(name.clone()) {
                network.hosts.push(Host { name, ports: vec![Port { switch, rate: None }] });
            } else {
                twice.push(name);
            }
        }
        for name in children {
            let Some(&child) = by_name.get(name.as_str()).filter(|&&child| child != switch) else {
                let cause = format!(
                    "switch `{name}` is not described by another line, so the file is cut off or wrong"
                );
                return Err(paste.error(entry.line, cause, "give the whole file"));
            };
            network.trunks.insert((child, switch), vec![None]);
        }
    }
    if network.hosts.is_empty() {
        return Err(paste.error(
            entries[0].line,
            "no switch or block lists any node",
            "add `Nodes=` to the leaves",
        ));
    }
    summarise(entries, &twice, block_sizes, &mut network);
    Ok(network)
}

/// Fills in the network's facts and warnings. `twice` has the hosts that were listed again.
fn summarise(entries: &[Entry], twice: &[String], block_sizes: &[u32], network: &mut Network) {
    if let Some(empty) = entries.iter().find(|entry| entry.nodes.is_empty() && entry.children.is_empty()) {
        network
            .warnings
            .push(format!("`{}` on line {} lists no nodes and no switches", empty.name, empty.line));
    }
    if let Some(name) = twice.first() {
        let count = twice.len();
        network.warnings.push(format!(
            "{name} is listed twice ({count} such in all); a host stays under its first switch"
        ));
    }
    let below: BTreeSet<usize> = network.trunks.keys().map(|&(child, _)| child).collect();
    network.facts = if network.is_blocks {
        json!({ "hosts": network.hosts.len(), "blocks": entries.len(), "block_sizes": block_sizes })
    } else {
        json!({
            "hosts": network.hosts.len(),
            "hosts_listed_twice": twice.len(),
            "switches": entries.len(),
            "leaves": entries.iter().filter(|entry| !entry.nodes.is_empty()).count(),
            "roots": entries.len() - below.len(),
        })
    };
}

fn index<'a>(paste: &Paste<'_>, entries: &'a [Entry]) -> Result<BTreeMap<&'a str, usize>> {
    let mut by_name = BTreeMap::new();
    for (position, entry) in entries.iter().enumerate() {
        if by_name.insert(entry.name.as_str(), position).is_some() {
            return Err(paste.error(
                entry.line,
                format!("`{}` is described twice", entry.name),
                "keep one line",
            ));
        }
    }
    Ok(by_name)
}

fn expand(paste: &Paste<'_>, entry: &Entry, list: &str) -> Result<Vec<String>> {
    if list.is_empty() || list == "(null)" {
        return Ok(Vec::new());
    }
    hostlist::expand(list).map_err(|error| paste.source.at_line(entry.line, error))
}
