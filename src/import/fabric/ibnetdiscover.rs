//! `ibnetdiscover`, in its default, grouped, `--full` and `-p` forms: every cable of a subnet.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::network::{Host, Network, Port};
use crate::catalog::identify;
use crate::error::Result;
use crate::import::paste::{Paste, Quote, pattern};
use crate::topology::hostlist;

/// Host names that many machines keep from their installation.
const DEFAULT_NAMES: [&str; 5] = ["localhost", "ubuntu", "debian", "linux", "(none)"];

/// A switch or a channel adapter.
#[derive(Default)]
struct Device {
    is_switch: bool,
    description: String,
    /// Whether it has a record of its own, or is only named by a neighbour.
    is_listed: bool,
}

/// A device's GUID, and one of its ports.
type End = (u64, u32);

#[derive(Default)]
struct Subnet {
    origin: Option<Quote>,
    devices: BTreeMap<u64, Device>,
    /// Each cable once, with its width and speed: `4xNDR`.
    cables: BTreeMap<(End, End), String>,
    down_ports: usize,
}

/// The fabric that the text describes, if it is ibnetdiscover's.
pub fn read(paste: &Paste<'_>) -> Result<Option<Network>> {
    let (mut subnet, mut current) = (Subnet::default(), None);
    for line in &paste.lines {
        let text = line.text.trim();
        match text.split_whitespace().next().unwrap_or_default() {
            "Switch" | "Ca" | "Rt" => current = subnet.take_record(text),
            "SW" | "CA" => drop(subnet.take_port_row(text)),
            word if word.starts_with('[') => drop(current.and_then(|guid| subnet.take_cable(guid, text))),
            _ => continue,
        }
        if subnet.origin.is_none() && !subnet.devices.is_empty() {
            subnet.origin = Some(paste.quote(line.number, text));
        }
    }
    let Some(origin) = subnet.origin.clone() else { return Ok(None) };
    let network = subnet.network(origin);
    if network.hosts.is_empty() {
        let cause =
            "no host is cabled to a switch here, so the listing is cut off or of another kind of subnet";
        return Err(paste.error(
            network.origin.line,
            cause,
            "save the whole output: sudo ibnetdiscover > fabric.txt",
        ));
    }
    Ok(Some(network))
}

fn guid(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

impl Device {
    /// A switch's own adapter, for SHARP.
    fn is_aggregation_node(&self) -> bool {
        self.description.contains("Aggregation Node")
    }

    /// The host in `host mlx5_0`. A card that nobody named gives its model instead.
    fn host(&self) -> Option<&str> {
        let words: Vec<&str> = self.description.split_whitespace().take(3).collect();
        let is_model = words.len() > 2 || self.description.contains("Mellanox");
        let name = words.first().copied().filter(|name| !is_model && hostlist::is_plain(name))?;
        (!DEFAULT_NAMES.contains(&name.split('.').next()?)).then_some(name)
    }
}

impl Subnet {
    fn meet(&mut self, guid: u64, is_switch: bool, description: &str, is_listed: bool) {
        let device = self.devices.entry(guid).or_insert_with(|| Device {
            is_switch,
            description: description.to_owned(),
            is_listed,
        });
        device.is_listed |= is_listed;
    }

    /// Where a cable's two ends report different rates, it has the lower.
    fn connect(&mut self, a: End, b: End, rate: &str) {
        let known = self.cables.entry((a.min(b), a.max(b))).or_insert_with(|| rate.to_owned());
        if identify::infiniband_rate(rate)
            .is_some_and(|rate| identify::infiniband_rate(known).is_none_or(|known| rate < known))
        {
            *known = rate.to_owned();
        }
    }

    /// `Switch 36 "S-0002c9..." # "description" ...`
    fn take_record(&mut self, text: &str) -> Option<u64> {
        let parts = pattern!(r#"^\w+\s+\d+\s+"([SH])-([0-9a-fA-F]+)"[^"]*(?:"([^"]*)")?"#).captures(text)?;
        let guid = guid(&parts[2])?;
        self.meet(guid, &parts[1] == "S", parts.get(3).map_or("", |text| text.as_str()), true);
        Some(guid)
    }

    /// `[1] "H-0002c9..."[1](...) # "description" lid 4 4xEDR`
    fn take_cable(&mut self, from: u64, text: &str) -> Option<()> {
        let port = |text: &str| text.strip_prefix('[')?.split_once(']')?.0.parse::<u32>().ok();
        let fields: Vec<&str> = text.split('"').collect();
        let (kind, digits) = fields.get(1)?.split_once('-').filter(|(kind, _)| ["S", "H"].contains(kind))?;
        let (near, far) = ((from, port(text)?), (guid(digits)?, port(fields.get(2)?)?));
        let is_rate = |word: &&str| {
            word.split_once('x').is_some_and(|(lanes, _)| lanes.parse::<u8>().is_ok_and(|n| n > 0))
        };
        self.meet(far.0, kind == "S", fields.get(3).unwrap_or(&""), false);
        self.connect(near, far, fields.last()?.split_whitespace().find(is_rate).unwrap_or_default());
        Some(())
    }

    /// `CA 134 1 0x0002c9... 4x EDR - SW 1719 10 0x0002c9... ( 'host' - 'switch' )`
    fn take_port_row(&mut self, text: &str) -> Option<()> {
        let (words, names): (Vec<&str>, Vec<&str>) =
            (text.split_whitespace().collect(), text.split('\'').collect());
        let end = |at: usize| {
            Some((guid(words.get(at + 3)?.strip_prefix("0x")?)?, words[at + 2].parse::<u32>().ok()?))
        };
        let near = end(0)?;
        self.meet(near.0, words[0] == "SW", names.get(1)?, true);
        match end(7) {
            Some(far) => {
                self.meet(far.0, words[7] == "SW", names.get(3).unwrap_or(&""), false);
                self.connect(near, far, &format!("{}{}", words[4], words[5]));
            }
            None => self.down_ports += 1,
        }
        Some(())
    }

    fn network(&self, origin: Quote) -> Network {
        let mut network = Network { is_cabled: true, ..Network::new(origin) };
        let switches: BTreeMap<u64, usize> =
            self.devices.iter().filter(|(_, d)| d.is_switch).map(|(guid, _)| *guid).zip(0..).collect();
        network.switches = switches.keys().map(|guid| self.devices[guid].description.clone()).collect();
        let mut cards = Vec::new();
        for (&(a, b), rate) in &self.cables {
            let rate = identify::infiniband_rate(rate);
            match (switches.get(&a.0), switches.get(&b.0)) {
                (Some(&a), Some(&b)) if a != b => network.trunks.entry((a, b)).or_default().push(rate),
                (Some(&switch), None) => cards.push((b, Port { switch, rate })),
                (None, Some(&switch)) => cards.push((a, Port { switch, rate })),
                _ => {}
            }
        }
        cards.retain(|((guid, _), _)| !self.devices[guid].is_aggregation_node());
        self.gather_hosts(cards, &mut network);
        self.report(&mut network);
        network
    }

    /// Groups cards by the host that they name. Unnamed cards count only if no card is named.
    fn gather_hosts(&self, mut cards: Vec<(End, Port)>, network: &mut Network) {
        let card = |end: &End| &self.devices[&end.0];
        cards.sort_by_key(|(end, _)| (card(end).description.len(), &card(end).description, *end));
        let unnamed = cards.iter().filter(|(end, _)| card(end).host().is_none()).count();
        let mut hosts: BTreeMap<String, Vec<Port>> = BTreeMap::new();
        for (end, port) in &cards {
            let name = card(end).host().map(str::to_lowercase);
            let name = name.or_else(|| (unnamed == cards.len()).then(|| format!("host-{:x}", end.0)));
            name.into_iter().for_each(|name| hosts.entry(name).or_default().push(*port));
        }
        network.hosts = hosts.into_iter().map(|(name, ports)| Host { name, ports }).collect();
        if unnamed == cards.len() {
            network.warnings.push("no card names its host, so each card is taken as one host".to_owned());
        } else if unnamed > 0 {
            network.warnings.push(format!(
                "{unnamed} ports belong to cards that do not name their host, and are left out"
            ));
        }
    }

    fn report(&self, network: &mut Network) {
        let listed = || self.devices.values().filter(|device| device.is_listed);
        let adapters = || listed().filter(|device| !device.is_switch);
        let rates: BTreeSet<&String> = self.cables.values().filter(|rate| !rate.is_empty()).collect();
        let unlisted = self.devices.values().filter(|d| !d.is_listed && !d.is_aggregation_node()).count();
        if unlisted > 0 {
            network.warnings.push(format!(
                "the listing is cut off: {unlisted} devices are named by a neighbour and have no record"
            ));
        }
        network.facts = json!({
            "switches": listed().filter(|device| device.is_switch).count(),
            "adapters": adapters().count(),
            "named_hosts": adapters().filter_map(Device::host).collect::<BTreeSet<_>>().len(),
            "aggregation_nodes": adapters().filter(|device| device.is_aggregation_node()).count(),
            "down_ports": self.down_ports,
            "rates": rates,
        });
    }
}
