//! `rocm-smi --showtopo` and `amd-smi topology`: which GPUs share an Infinity Fabric link.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::grid::is_gpu;
use crate::error::Result;
use crate::import::paste::{Paste, Quote, count_after, leading_number, pattern};

const MOST_GPUS: usize = 128;

/// The tables of one node.
#[derive(Clone, Debug)]
pub struct AmdTables {
    pub header: Quote,
    /// Which of the two tools printed them.
    pub tool: &'static str,
    pub gpus: usize,
    /// Each GPU's NUMA node, where given.
    pub numa: BTreeMap<usize, u32>,
    cells: BTreeMap<(Section, usize, usize), String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Section {
    Weight,
    Hops,
    LinkType,
    Bandwidth,
    Other,
}

impl Section {
    fn titled(line: &str) -> Option<Self> {
        let line = line.to_ascii_lowercase();
        let titles = [
            ("weight", Self::Weight),
            ("hops", Self::Hops),
            ("link type", Self::LinkType),
            ("bw", Self::Bandwidth),
            ("bandwidth", Self::Bandwidth),
        ];
        let is_title = line.contains("between two gpus") || line.contains(" table:") || line.contains("== ");
        is_title
            .then(|| titles.iter().find(|(word, _)| line.contains(word)).map_or(Self::Other, |title| title.1))
    }
}

fn is_device(word: &str) -> bool {
    is_gpu(word)
        || (word.len() == 12 && pattern!(r"^[0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-7]$").is_match(word))
}

/// The node that the text describes, if it has AMD's tables.
pub fn read(paste: &Paste<'_>) -> Result<Option<AmdTables>> {
    let is_start = |text: &str| {
        let text = text.to_ascii_lowercase();
        text.contains(" between two gpus")
            || ["access", "weight", "link type"].iter().any(|t| text.contains(&format!("{t} table:")))
    };
    let Some(start) =
        paste.lines.iter().position(|line| line.text.contains(['=', ':']) && is_start(&line.text))
    else {
        return Ok(None);
    };
    let first = &paste.lines[start];
    let mut tables = AmdTables {
        header: paste.quote(first.number, first.text.trim_matches([' ', '='])),
        tool: if first.text.contains('=') { "rocm-smi" } else { "amd-smi" },
        gpus: 0,
        numa: BTreeMap::new(),
        cells: BTreeMap::new(),
    };
    let (mut section, mut columns) = (Section::Other, Vec::new());
    for line in &paste.lines[start..] {
        if let Some(title) = Section::titled(&line.text) {
            (section, columns) = (title, Vec::new());
        } else if let Some((gpu, node)) =
            count_after(&line.text, "GPU[").zip(count_after(&line.text, "Numa Node:"))
        {
            tables.numa.insert(gpu as usize, node);
        } else if section != Section::Other {
            tables.take_line(section, &mut columns, &line.text.to_ascii_uppercase());
        }
    }
    tables.check(paste).map(Some)
}

impl AmdTables {
    fn take_line(&mut self, section: Section, columns: &mut Vec<String>, line: &str) {
        let words = line.split(|c: char| c.is_whitespace() || c == '|').filter(|word| !word.is_empty());
        let words: Vec<&str> = words.skip_while(|word| !is_device(word)).take(MOST_GPUS + 1).collect();
        if columns.is_empty() {
            *columns = words.iter().filter(|word| is_device(word)).map(|word| word.to_string()).collect();
            self.gpus = self.gpus.max(columns.len());
        } else if let Some(a) = words.first().and_then(|label| columns.iter().position(|c| c == label)) {
            for (b, cell) in words[1..].iter().enumerate().take(columns.len()).filter(|&(b, _)| b != a) {
                self.cells.entry((section, a.min(b), a.max(b))).or_insert_with(|| cell.to_string());
            }
        }
    }

    fn check(self, paste: &Paste<'_>) -> Result<Self> {
        let cause = if self.gpus > MOST_GPUS {
            format!("these tables have more than the limit of {MOST_GPUS} GPUs")
        } else if self.gpus == 0 || self.pairs().any(|(a, b)| self.is_xgmi(a, b).is_none()) {
            "these tables are cut off: they do not give the link type of every pair".to_owned()
        } else {
            return Ok(self);
        };
        Err(paste.error(
            self.header.line,
            cause,
            "save one node's whole output: rocm-smi --showtopo > topo.txt",
        ))
    }

    pub fn pairs(&self) -> impl Iterator<Item = (usize, usize)> + '_ {
        (0..self.gpus).flat_map(|a| (a + 1..self.gpus).map(move |b| (a, b)))
    }

    fn cell(&self, section: Section, a: usize, b: usize) -> Option<&str> {
        self.cells.get(&(section, a, b)).map(String::as_str)
    }

    fn is_xgmi(&self, a: usize, b: usize) -> Option<bool> {
        match self.cell(Section::LinkType, a, b) {
            Some("XGMI") => Some(true),
            Some("PCIE") => Some(false),
            _ => None,
        }
    }

    /// How many links join two GPUs directly. The driver also calls a relayed pair XGMI, and gives
    /// it a greater weight or more hops.
    pub fn links(&self, a: usize, b: usize) -> u32 {
        const WEIGHT_OF_ONE_HOP: f64 = 15.0;
        let over =
            |section, most| self.cell(section, a, b).and_then(leading_number).is_some_and(|n| n > most);
        if self.is_xgmi(a, b) != Some(true)
            || over(Section::Weight, WEIGHT_OF_ONE_HOP)
            || over(Section::Hops, 1.0)
        {
            return 0;
        }
        // A bandwidth is `min-max`: that of one link, and that of all of them.
        let range = self.cell(Section::Bandwidth, a, b).and_then(|cell| cell.split_once('-'));
        let range = range.and_then(|(one, all)| one.parse::<u32>().ok().zip(all.parse::<u32>().ok()));
        range.and_then(|(one, all)| all.checked_div(one)).unwrap_or(1).clamp(1, 16)
    }

    pub fn facts(&self) -> Value {
        let path = |(a, b)| (format!("gpu{a}-gpu{b}"), self.cell(Section::LinkType, a, b).into());
        let numa: Vec<_> = (0..self.gpus).map(|gpu| self.numa.get(&gpu).map(u32::to_string)).collect();
        json!({ "gpus": self.gpus, "numa_affinity": numa, "paths": self.pairs().map(path).collect::<Map<_, _>>() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::source::Source;

    fn tables(text: &str) -> Result<Option<AmdTables>> {
        read(&Paste::new(&Source::new("topo.txt", text)).unwrap())
    }

    #[test]
    fn a_heavier_pair_is_relayed_and_a_bandwidth_range_counts_links() {
        let head = "GPU0 GPU1 GPU2";
        let text = format!(
            "=== Weight between two GPUs ===\n{head}\nGPU0 0 15 30\nGPU1 15 0 15\n\
             === Link Type between two GPUs ===\n{head}\nGPU0 0 XGMI XGMI\nGPU1 XGMI 0 XGMI\n\
             === Bandwidth ===\n{head}\nGPU0 N/A 50000-200000 0-0\nGPU1 50000-200000 N/A 50000-50000"
        );
        let node = tables(&text).unwrap().unwrap();
        assert_eq!(node.pairs().map(|(a, b)| node.links(a, b)).collect::<Vec<_>>(), [4, 0, 1]);
    }

    #[test]
    fn tables_without_link_types_are_called_cut_off() {
        let error = tables("=== Weight between two GPUs ===\nGPU0 GPU1\nGPU0 0 15").unwrap_err();
        assert!(error.to_string().contains("cut off"), "{error}");
    }
}
