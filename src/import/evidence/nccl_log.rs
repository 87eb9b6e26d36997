//! `NCCL_DEBUG=INFO` logs: the transports NCCL chose, the variables it saw and its warnings.
//!
//! Ranks write at once, so a line may hold several records or half of one. A record that does not
//! end as it should is dropped: half a channel line would read as GPUDirect RDMA being off.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::import::paste::{Paste, Quote, after, count_after, is_number, leading_number, pattern};
use crate::units::Rate;

/// How many different warnings, transports or variables are kept.
const MOST_KEPT: usize = 200;

/// What one log says.
#[derive(Clone, Debug, Default)]
pub struct NcclLog {
    pub version: Option<String>,
    pub hosts: BTreeSet<String>,
    /// The size of each communicator.
    pub ranks: BTreeSet<u32>,
    /// The highest rank at either end of a channel, which sizes a job that an excerpt does not.
    pub highest_rank: Option<u32>,
    /// The ranks that have a line of their own.
    pub ranks_seen: BTreeSet<u32>,
    /// The nodes of the largest communicator, where NCCL says.
    pub nodes: Option<u32>,
    pub network: Option<(String, Quote)>,
    pub env: BTreeMap<String, (String, Quote)>,
    pub transports: Vec<Transport>,
    /// The RDMA ports that NCCL found.
    pub ports: Option<(Vec<String>, Quote)>,
    /// The fastest of them.
    pub port_rate: Option<(Rate, Quote)>,
    pub nvls_channels: Option<u32>,
    pub has_tuning_table: bool,
    /// The first line of each kind that a diagnosis can use.
    pub signs: BTreeMap<Sign, Quote>,
    pub warnings: Vec<Quote>,
    /// The lines of the first topology that NCCL printed, indented as it printed them. Empty if cut off.
    pub tree: Vec<(usize, String)>,
}

/// One way that channels are connected.
#[derive(Clone, Debug)]
pub struct Transport {
    /// Without device numbers: `NET/IB/GDRDMA`.
    pub name: String,
    /// Whether any channel receives this way. Older GPUs send without GPUDirect RDMA by design.
    pub receives: bool,
    /// The network devices used.
    pub devices: BTreeSet<u32>,
    pub quote: Quote,
}

/// A kind of line that points at a cause, or that worries people for nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sign {
    NoRdmaDevice,
    GdrUnsupported,
    GdrTooFar,
    PeerAccessRefused,
    NoPathFound,
    FewCores,
    EnoughCores,
    WrongCores,
    SharedMemoryFull,
    NoPlugin,
    NoNvls,
    NoCollNet,
    AmdCpu,
    VirtualSwitch,
    Slingshot,
    Efa,
    /// The OFI plugin, on a provider that has no RDMA.
    OfiOverTcp,
}

/// The words that show each sign. All of an entry's words must be in the record.
const SIGNS: [(Sign, &[&str]); 22] = [
    (Sign::NoRdmaDevice, &["NET/IB", "No device found"]),
    (Sign::NoRdmaDevice, &["Failed to open libibverbs"]),
    (Sign::NoRdmaDevice, &["NET/OFI", "initialization failed"]),
    (Sign::GdrUnsupported, &["NET/IB", "GPU Direct RDMA Disabled for HCA"]),
    (Sign::GdrUnsupported, &["Libfabric", "GPU Direct RDMA Disabled for HCA"]),
    (Sign::GdrTooFar, &["GPU Direct RDMA Disabled for GPU", "distance"]),
    (Sign::PeerAccessRefused, &["P2P not supported between"]),
    (Sign::PeerAccessRefused, &["P2P is disabled between"]),
    (Sign::PeerAccessRefused, &["Could not enable P2P between"]),
    (Sign::NoPathFound, &["Could not find a path for pattern"]),
    (Sign::WrongCores, &["Affinity for GPU", "is empty"]),
    (Sign::SharedMemoryFull, &["posix_fallocate failed"]),
    (Sign::SharedMemoryFull, &["Error while creating shared memory segment"]),
    (Sign::SharedMemoryFull, &["failed to extend /dev/shm"]),
    (Sign::NoPlugin, &["NET/Plugin", "libnccl-net.so"]),
    (Sign::NoNvls, &[" 0 nvls channels"]),
    (Sign::NoCollNet, &["Cannot initialize CollNet"]),
    (Sign::VirtualSwitch, &["+ PCI[0.", "- PCI/"]),
    // Newer plugins write `provider`.
    (Sign::Slingshot, &["Selected ", "rovider is cxi"]),
    (Sign::Efa, &["Selected ", "rovider is efa"]),
    (Sign::OfiOverTcp, &["Selected ", "rovider is tcp"]),
    (Sign::OfiOverTcp, &["Selected ", "rovider is sockets"]),
];

/// The log in the text, if there is one.
pub fn read(paste: &Paste<'_>) -> Option<NcclLog> {
    let (mut log, mut processes) = (NcclLog::default(), BTreeMap::new());
    let mut tree = TreeCapture::default();
    for line in paste.lines.iter().filter(|line| line.text.contains("CCL ")) {
        if log.version.is_none() {
            log.version = version(&line.text);
        }
        // Ray folds like lines into one, and says so at its end.
        let mut pieces = line.text.split(" [repeated ").next().unwrap_or_default().split(" NCCL ");
        let mut before = pieces.next().unwrap_or_default();
        for piece in pieces {
            let process = process(std::mem::replace(&mut before, piece));
            let Some((level, record)) =
                piece.split_once(' ').filter(|(level, _)| ["INFO", "WARN"].contains(level))
            else {
                continue;
            };
            let quote = || paste.quote(line.number, record);
            if level == "WARN" && log.warnings.len() < MOST_KEPT {
                let text = after(&line.text, " NCCL WARN ").unwrap_or(record);
                log.warnings.push(paste.quote(line.number, text));
            }
            log.take(record.trim(), &quote);
            tree.take(process, line.number, record);
            if let Some((host, ids)) = process {
                *processes.entry((ids.split(':').next().unwrap_or(ids), host)).or_insert(0) += 1;
            }
        }
    }
    log.hosts = hosts(&processes);
    // NCCL counts an NVLink rack as one node.
    if log.transports.iter().any(|transport| transport.name.contains("MNNVL")) {
        log.nodes = log.nodes.max(Some(log.hosts.len() as u32)).filter(|&nodes| nodes > 0);
    }
    log.tree = if tree.is_done { tree.lines } else { Vec::new() };
    (!log.hosts.is_empty() || !log.transports.is_empty() || !log.signs.is_empty() || !log.env.is_empty())
        .then_some(log)
}

/// The hosts among each pid and name's count of records. A torn record garbles the name of the next,
/// which then shares its pid with a name that it ends in, or with a far commoner one.
fn hosts(records: &BTreeMap<(&str, &str), usize>) -> BTreeSet<String> {
    let mut most: BTreeMap<&str, usize> = BTreeMap::new();
    for (&(pid, _), &count) in records {
        most.entry(pid).and_modify(|most| *most = count.max(*most)).or_insert(count);
    }
    let is_torn = |pid: &str, host: &str, count: usize| {
        10 * count < most[pid] || (1..host.len()).any(|at| records.contains_key(&(pid, &host[at..])))
    };
    let whole = records.iter().filter(|&(&(pid, host), &count)| !is_torn(pid, host, count));
    whole.map(|((_, host), _)| (*host).to_owned()).collect()
}

fn version(line: &str) -> Option<String> {
    let text = after(line, "CCL version ")?.trim_start_matches([':', ' ']);
    let version = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    version.contains('.').then(|| version.to_owned())
}

/// The host and `pid:tid` at the end of the text before a record.
fn process(before: &str) -> Option<(&str, &str)> {
    let prefix = before.rsplit(' ').take(3).find(|word| word.matches(':').count() >= 2)?;
    let (rest, thread) = prefix.rsplit_once(':')?;
    let (host, pid) = rest.rsplit_once(':')?;
    let name = host.rsplit(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c)).next()?;
    let is_whole = is_number(pid) && is_number(thread) && (1..=255).contains(&name.len());
    is_whole.then(|| (name, &prefix[host.len() + 1..]))
}

/// Follows one thread from `=== System` to the rule that ends its topology.
#[derive(Default)]
struct TreeCapture<'a> {
    thread: Option<Option<(&'a str, &'a str)>>,
    is_done: bool,
    lines: Vec<(usize, String)>,
}

impl<'a> TreeCapture<'a> {
    fn take(&mut self, thread: Option<(&'a str, &'a str)>, number: usize, record: &str) {
        if self.is_done {
        } else if self.thread.is_none() {
            self.thread = record.starts_with("=== System").then_some(thread);
        } else if self.thread == Some(thread) {
            self.is_done = record.starts_with("===") || self.lines.len() > 10 * MOST_KEPT;
            if record.starts_with("CPU/") || record.trim_start().starts_with("+ ") {
                self.lines.push((number, record.trim_end().to_owned()));
            }
        }
    }
}

impl NcclLog {
    fn take(&mut self, record: &str, quote: &dyn Fn() -> Quote) {
        if record.contains("opCount") {
            self.ranks.extend(
                after(record, "[nranks=").and_then(|rest| rest.split_once(']')?.0.parse::<u32>().ok()),
            );
            return;
        }
        if let Some(via) = after(record, " via ") {
            self.take_transport(via, !record.contains("[send]"), quote);
            self.highest_rank =
                self.highest_rank.max(count_after(record, " : ")).max(count_after(record, "-> "));
        }
        self.take_setting(record, quote);
        self.take_size(record);
        self.take_network(record, quote);
        self.has_tuning_table |= record.starts_with("Algorithm ") && record.contains('|');
        let listed = SIGNS.iter().filter(|(_, words)| words.iter().all(|word| record.contains(word)));
        let cores =
            cores_allowed(record).map(|cores| if cores <= 2 { Sign::FewCores } else { Sign::EnoughCores });
        let amd = (record.starts_with("CPU/") && record.contains(" (1/2/")).then_some(Sign::AmdCpu);
        for sign in listed.map(|(sign, _)| *sign).chain(cores).chain(amd) {
            self.signs.entry(sign).or_insert_with(quote);
        }
    }

    fn take_transport(&mut self, via: &str, receives: bool, quote: &dyn Fn() -> Quote) {
        let Some((name, device)) = transport(via.split(" comm 0x").next().unwrap_or(via)) else { return };
        let known = self.transports.iter().position(|transport| transport.name == name);
        if known.is_none() && self.transports.len() < MOST_KEPT {
            let devices = device.into_iter().collect();
            self.transports.push(Transport { name, receives, devices, quote: quote() });
        } else if let Some(transport) = known.map(|index| &mut self.transports[index]) {
            transport.receives |= receives;
            transport.devices.extend(device);
        }
    }

    fn take_setting(&mut self, record: &str, quote: &dyn Fn() -> Quote) {
        let setting = record
            .split_once(" set by environment to ")
            .or_else(|| record.split_once(" set to ").filter(|(name, _)| *name == "NCCL_IB_HCA"));
        if let Some((name, value)) = setting
            && pattern!(r"^[NR]CCL_[A-Z0-9_]+$").is_match(name)
            && self.env.len() < MOST_KEPT
        {
            let value = value.split_whitespace().next().unwrap_or_default().trim_end_matches('.');
            self.env.entry(name.to_owned()).or_insert_with(|| (value.to_owned(), quote()));
        }
    }

    fn take_size(&mut self, record: &str) {
        let whole =
            |key| after(record, key)?.split_once(' ')?.0.parse::<u32>().ok().filter(|&count| count > 0);
        if let Some(ranks) = whole(" nranks ").or_else(|| whole(" nRanks ")) {
            self.ranks.insert(ranks);
            self.ranks_seen.extend(count_after(record, " rank "));
            self.nodes = self.nodes.max(whole(" nNodes "));
        }
        if let Some((before, _)) = record.split_once(" nvls channels") {
            self.nvls_channels =
                self.nvls_channels.max(before.rsplit(' ').next().and_then(|n| n.parse().ok()));
        }
    }

    fn take_network(&mut self, record: &str, quote: &dyn Fn() -> Quote) {
        if let Some(name) = record.strip_prefix("Using network ").filter(|name| !name.contains(':')) {
            self.network.get_or_insert_with(|| (name.to_owned(), quote()));
        } else if let Some(list) =
            record.strip_prefix("NET/IB : Using ").and_then(|list| list.split_once(';'))
        {
            let ports = pattern!(r"\[\d+\](\S+)").captures_iter(list.0).map(|port| port[1].to_owned());
            self.ports.get_or_insert_with(|| (ports.collect(), quote()));
        }
        let of_port = record.starts_with("NET/IB") && !record.contains('+');
        let megabits =
            count_after(record, " speed=").filter(|_| of_port).map(|speed| f64::from(speed) * 1e6 / 8.0);
        let printed = after(record, "+ NET[").and_then(leading_number).map(|gigabytes| gigabytes * 1e9);
        if let Some(rate) = megabits.or(printed).filter(|rate| (1e8..=1e12).contains(rate)).map(Rate)
            && self.port_rate.as_ref().is_none_or(|(fastest, _)| rate > *fastest)
        {
            self.port_rate = Some((rate, quote()));
        }
    }

    pub fn facts(&self) -> Value {
        let transports: BTreeSet<&str> = self.transports.iter().map(|t| t.name.as_str()).collect();
        json!({
            "version": self.version,
            "hosts": self.hosts.len(),
            "ranks": self.ranks,
            "network": self.network.as_ref().map(|(name, _)| name),
            "transports": transports,
            "nvls_channels": self.nvls_channels,
            "env": self.env.iter().map(|(name, (value, _))| (name, value)).collect::<BTreeMap<_, _>>(),
            "tuning_table": self.has_tuning_table,
        })
    }
}

/// A transport's name and network device, unless the record is torn.
fn transport(via: &str) -> Option<(String, Option<u32>)> {
    let local = pattern!(
        r"^(P2P/(IPC|CUMEM|MNNVL|direct pointer|indirect/\d+\[\w+\])(/read|/CE)*|SHM(/direct|/CE){0,2})$"
    );
    if via == "direct shared memory" {
        return Some(("SHM".to_owned(), None));
    }
    if local.is_match(via) {
        return Some((
            via.split("/indirect").next().filter(|name| *name != "P2P").unwrap_or("P2P/indirect").to_owned(),
            None,
        ));
    }
    let network = pattern!(
        r"^((?:COLL)?NET/[\w -]+)/(\d+)(?:\(\d+\))?(/GDRDMA)?(?:\(\w+\))?(/Shared)?(?:/flush=\w+)?$"
    );
    let parts = network.captures(via)?;
    let name = [1, 3, 4].iter().filter_map(|&group| Some(parts.get(group)?.as_str())).collect();
    Some((name, parts[2].parse().ok()))
}

/// How many cores NCCL may use for a GPU, from a hexadecimal mask or a list.
fn cores_allowed(record: &str) -> Option<u32> {
    let set = match record.strip_prefix("Setting affinity for GPU ") {
        Some(rest) => after(rest, " to ")?,
        None => after(after(record, "Affinity for GPU ")?, " is ")?.split_once(". ")?.0,
    };
    // A mask is whole bytes, in groups of 32 bits. A list's numbers are short, and have no leading zero.
    let is_bits = |group: &str| {
        group.len() >= 4 || group.contains(char::is_alphabetic) || (group.len() > 1 && group.starts_with('0'))
    };
    let is_mask = !set.contains('-') && set.split(',').any(is_bits);
    if is_mask && record.starts_with("Setting") {
        return set.chars().filter(|&c| c != ',').map(|c| c.to_digit(16).map(u32::count_ones)).sum();
    }
    let span = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(u32::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    set.split(',').try_fold(0, |cores: u32, range| cores.checked_add(span(range)?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Source;

    fn log(text: &str) -> NcclLog {
        read(&Paste::new(&Source::new("nccl.log", text)).unwrap()).unwrap()
    }

    #[test]
    fn transports_of_every_version_lose_their_device_numbers() {
        for (via, name) in [
            ("NET/AWS Libfabric/3(2)/GDRDMA/Shared", "NET/AWS Libfabric/GDRDMA/Shared"),
            ("NET/IB/0/GDRDMA(PCI)", "NET/IB/GDRDMA"),
            ("P2P/direct pointer/read", "P2P/direct pointer/read"),
            ("P2P/IPC comm 0x1 nRanks 08", "P2P/IPC"),
            ("direct shared memory", "SHM"),
        ] {
            let found = log(&format!("a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via {via}"));
            assert_eq!(found.facts()["transports"], json!([name]));
        }
    }

    #[test]
    fn a_torn_record_gives_no_transport_and_no_new_host() {
        let found = log(
            "node1:7:8 [0] NCCL INFO Channel 00 : 0 -> 1 [send] via NET/IB/0/GDnode1:7:9 [1] NCCL INFO Using network IB",
        );
        assert_eq!((found.transports.len(), found.hosts.len()), (0, 1));
        assert_eq!(found.facts()["network"], "IB");
    }

    #[test]
    fn cores_are_counted_from_masks_and_lists() {
        for (record, cores) in [
            ("Setting affinity for GPU 0 to 01,00000000,00000001", 2),
            ("Setting affinity for GPU 0 to 5555,55555555", 24),
            ("Setting affinity for GPU 0 to 0,2,4", 3),
            ("ncclTopoGetCpuAffinity: Affinity for GPU 1 is 0-31,64-95. (GPU affinity = 0-31)", 64),
        ] {
            assert_eq!(cores_allowed(record), Some(cores), "{record}");
        }
    }

    #[test]
    fn what_ray_adds_to_a_line_is_not_part_of_the_record() {
        let line =
            |record| format!("(Worker pid=7) a:7:8 [0] NCCL INFO {record} [repeated 3x across cluster]\n");
        let found = log(&(line("Using network Socket") + &line("Channel 00 : 0 -> 1 via NET/Socket/0")));
        assert_eq!(found.facts()["network"], "Socket");
        assert_eq!(found.facts()["transports"], json!(["NET/Socket"]));
    }

    #[test]
    fn the_trays_of_a_rack_are_nodes() {
        let found = log("a:1:2 [0] NCCL INFO comm 0x1 rank 0 nRanks 8 nNodes 1 localRanks 8\n\
                         b:3:4 [0] NCCL INFO Channel 00/0 : 4[0] -> 3[3] via P2P/MNNVL");
        assert_eq!(found.nodes, Some(2));
    }
}
