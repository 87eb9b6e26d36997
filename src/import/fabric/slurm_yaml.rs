//! Slurm's `topology.yaml`: a list of named topologies, one of which is the cluster's default.

use saphyr_parser::{Event, Parser, ScanError};

use super::network::Network;
use super::slurm::{self, Entry};
use crate::error::Result;
use crate::import::paste::Paste;

const DEEPEST: usize = 32;

/// One item of the list.
#[derive(Default)]
struct Topology {
    name: String,
    is_default: bool,
    entries: Vec<Entry>,
    block_sizes: Vec<u32>,
}

/// The default topology of the text, or failing that its first tree or blocks.
pub fn read(paste: &Paste<'_>) -> Result<Option<Network>> {
    let Some((start, text)) = extract(paste) else { return Ok(None) };
    let all = parse(&text, start).map_err(|error| {
        let cause = format!("this YAML is malformed or cut off: {}", error.info());
        paste.error(
            start + error.marker().line().saturating_sub(1),
            cause,
            "give the whole file, with its indentation",
        )
    })?;
    let usable = || all.iter().filter(|topology| !topology.entries.is_empty());
    let Some(chosen) = usable().find(|topology| topology.is_default).or_else(|| usable().next()) else {
        let cause = "no topology here is a tree or blocks; flat, ring and torus3d describe no switches";
        return Err(paste.error(start, cause, "pass --nodes instead, for a non-blocking fat-tree"));
    };
    let mut network = slurm::network(paste, &chosen.entries, &chosen.block_sizes)?;
    network.facts["topologies"] = all.len().into();
    network.facts["topology"] = chosen.name.as_str().into();
    if all.len() > 1 {
        let why = if chosen.is_default { "the cluster's default" } else { "the first tree or blocks" };
        network.warnings.push(format!(
            "of its {} topologies, `{}` is read: it is {why}",
            all.len(),
            chosen.name
        ));
    }
    Ok(Some(network))
}

/// The list and the number of its first line, out of whatever text is around it.
fn extract(paste: &Paste<'_>) -> Option<(usize, String)> {
    let names_one = |text: &str| text.trim_start_matches(['-', ' ', '{']).starts_with("topology:");
    let named = paste.lines.iter().position(|line| names_one(&line.text))?;
    let first = paste.lines[..=named].iter().rposition(|line| line.text.trim_start().starts_with("- "))?;
    let indent = |text: &str| text.len() - text.trim_start_matches(' ').len();
    let (start, margin) = (paste.lines[first].number, indent(&paste.lines[first].text));
    let (mut text, mut at) = (String::new(), start);
    for line in paste.lines[first..].iter().filter(|line| !line.text.trim_start().starts_with('#')) {
        if indent(&line.text) < margin
            || !line.text[margin..].starts_with(['-', ' ', '\t'])
            || line.text[margin..].starts_with("--")
        {
            break;
        }
        text.push_str(&"\n".repeat(line.number - std::mem::replace(&mut at, line.number)));
        text.push_str(&line.text[margin..]);
    }
    ["tree:", "block:", "flat:", "ring:", "torus3d:"]
        .iter()
        .any(|plugin| text.contains(plugin))
        .then_some((start, text))
}

/// What a value is inside of.
enum Level {
    List,
    /// A mapping, and the key whose value comes next.
    Map(Option<String>),
}

fn parse(text: &str, start: usize) -> Result<Vec<Topology>, ScanError> {
    let (mut all, mut levels) = (Vec::<Topology>::new(), Vec::new());
    for event in Parser::new_from_str(text) {
        let (event, span) = event?;
        let keys =
            levels.iter().filter_map(|level| if let Level::Map(key) = level { key.as_deref() } else { None });
        let keys: Vec<&str> = keys.collect();
        match event {
            Event::MappingStart(..) | Event::SequenceStart(..) if levels.len() > DEEPEST => {
                return Err(ScanError::new_str(span.start, "it is nested too deeply"));
            }
            Event::MappingStart(..) => {
                let line = start + span.start.line().saturating_sub(1);
                match (&keys[..], all.last_mut()) {
                    ([], _) => all.push(Topology::default()),
                    (["tree", "switches"] | ["block", "blocks"], Some(topology)) => {
                        topology.entries.push(Entry {
                            line,
                            is_block: keys[0] == "block",
                            ..Entry::default()
                        });
                    }
                    _ => {}
                }
                levels.push(Level::Map(None));
                continue;
            }
            Event::SequenceStart(..) => {
                levels.push(Level::List);
                continue;
            }
            Event::Scalar(key, ..) if matches!(levels.last(), Some(Level::Map(None))) => {
                levels.pop();
                levels.push(Level::Map(Some(key.to_lowercase())));
                continue;
            }
            Event::Scalar(value, ..) => {
                all.last_mut().into_iter().for_each(|topology| topology.take(&keys, &value))
            }
            Event::MappingEnd | Event::SequenceEnd => drop(levels.pop()),
            _ => {}
        }
        if let Some(Level::Map(key)) = levels.last_mut() {
            *key = None;
        }
    }
    Ok(all)
}

impl Topology {
    fn take(&mut self, keys: &[&str], value: &str) {
        let append = |list: &mut String| list.extend([if list.is_empty() { "" } else { "," }, value]);
        match (keys, self.entries.last_mut()) {
            (["topology"], _) => self.name = value.to_owned(),
            (["cluster_default"], _) => self.is_default = value.eq_ignore_ascii_case("true"),
            (["block", "block_sizes"], _) => self.block_sizes.extend(value.parse::<u32>()),
            (["tree" | "block", _, "switch" | "block"], Some(entry)) => entry.name = value.to_owned(),
            (["tree" | "block", _, "nodes"], Some(entry)) => append(&mut entry.nodes),
            (["tree", _, "children"], Some(entry)) => append(&mut entry.children),
            _ => {}
        }
    }
}
