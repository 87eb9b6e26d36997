//! Splits a file into blocks: a header, and the rows under it.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::Regex;

use super::row::{Head, Row};

struct Patterns {
    /// Colour codes, and the tags that mpirun puts anywhere in a line.
    noise: Regex,
    program: Regex,
    device: Regex,
    setting: Regex,
    assignment: Regex,
}

static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    let pattern = |text| Regex::new(text).expect("a valid pattern");
    Patterns {
        noise: pattern(r"\x1b\[[0-9;]*m|\[[^\]\s]+\]\s?<std(?:out|err)>:|\|"),
        program: pattern(r"\b([a-z_]+)_perf"),
        device: pattern(
            r"Rank\s+(\d+)(?:\s+Group\s+(\d+))?\s+Pid\s+\d+\s+on\s+(\S+)\s+device\s+\d+\s*(?:\[\S+\])?(.*)",
        ),
        setting: pattern(r"\b([NR]CCL_[A-Z0-9_]+) set by environment to (\S+)"),
        assignment: pattern(r#"\b([NR]CCL_[A-Z0-9_]+)=["']?([^\s"'$]+)"#),
    }
});

/// A line under `Using devices`.
#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub rank: u32,
    pub group: u32,
    pub host: String,
    pub model: String,
}

/// What one invocation of the program printed.
#[derive(Clone, Debug, Default)]
pub struct Block {
    /// The line of the first row, whole or not.
    pub line: usize,
    /// The program's name without `_perf`.
    pub program: Option<String>,
    pub devices: Vec<Device>,
    pub env: BTreeSet<String>,
    /// Whether the column titles include `redop`, if they were seen.
    pub redop_column: Option<bool>,
    pub rows: Vec<Row>,
    /// Rows whose timings never came.
    pub unfinished: usize,
    /// Whether the closing summary counts wrong values.
    pub has_wrong_values: bool,
    /// The line of an error that stopped the sweep.
    pub aborted: Option<usize>,
    /// Whether the closing summary was seen.
    ended: bool,
}

#[derive(Default)]
struct Scanner {
    blocks: Vec<Block>,
    current: Block,
    torn: Option<Head>,
}

/// The blocks that have rows, or column titles over rows that cannot be read.
pub fn blocks(text: &str) -> Vec<Block> {
    let mut scanner = Scanner::default();
    for (line, number) in text.lines().zip(1..) {
        // Logs run to many megabytes, and few of their lines matter.
        let logged = line.find("NCCL INFO").unwrap_or(line.len());
        if logged < line.len() {
            scanner.log(&line[logged..]);
        }
        if logged == line.len() || line[..logged].split_whitespace().count() > 3 {
            let line = &line[..line.floor_char_boundary(logged.min(1000))];
            let is_noisy = line.contains(['\x1b', '<', '|']);
            scanner.line(&if is_noisy { PATTERNS.noise.replace_all(line, " ") } else { line.into() }, number);
        }
    }
    scanner.close();
    scanner.blocks
}

impl Scanner {
    fn log(&mut self, line: &str) {
        if let Some(found) = line.contains("environment").then(|| PATTERNS.setting.captures(line)).flatten() {
            let setting = format!("{}={}", &found[1], found[2].trim_end_matches('.'));
            self.after_summary().env.insert(setting);
        }
    }

    fn line(&mut self, line: &str, number: usize) {
        let assignments =
            || PATTERNS.assignment.captures_iter(line).map(|it| format!("{}={}", &it[1], &it[2]));
        if line.contains("Avg bus bandwidth") || line.contains("Out of bounds") || line.contains("concluded")
        {
            self.current.ended = !self.current.rows.is_empty();
            self.current.has_wrong_values |= line.contains("Out of bounds") && line.contains("FAILED");
        } else if ["Test NCCL failure", "Test CUDA failure", "Test HIP failure", "Test timeout"]
            .iter()
            .any(|words| line.contains(words))
        {
            if !self.current.rows.is_empty() && !self.current.ended {
                self.current.aborted.get_or_insert(number);
            }
        } else if let Some(found) = line.contains("_perf").then(|| PATTERNS.program.captures(line)).flatten()
        {
            // An error message that names the program does not start another run.
            if self.current.rows.is_empty() || self.current.ended || line.contains("starting") {
                let block = self.header();
                block.program = Some(found[1].to_owned());
                block.env.extend(assignments());
            }
        } else if line.contains("CCL_") && line.trim_end().ends_with('\\') {
            // The command goes on, and names its program on a later line.
            self.header().env.extend(assignments());
        } else if line.contains("nThread") {
            self.header();
        } else if line.contains("busbw") && line.contains("count") {
            self.header().redop_column = Some(line.contains("redop"));
        } else if let Some(device) = line.contains("Pid").then(|| device(line)).flatten() {
            self.header().devices.push(device);
        } else {
            self.row(line, number);
        }
    }

    fn row(&mut self, line: &str, number: usize) {
        let row = match Head::find(line) {
            Some((head, _)) if head.bytes.0 == 0 => return,
            Some((head, rest)) => {
                if self.current.line == 0 {
                    self.current.line = number;
                }
                self.current.unfinished += usize::from(self.torn.take().is_some());
                self.torn.insert(head).complete(rest)
            }
            None => self.torn.as_ref().and_then(|head| head.resume(line)),
        };
        let Some(row) = row else { return };
        self.torn = None;
        let block = self.after_summary();
        if block.line == 0 {
            block.line = number;
        }
        block.rows.push(row);
    }

    /// The block that a header line belongs to: a new one, if the last has rows.
    fn header(&mut self) -> &mut Block {
        if !self.current.rows.is_empty() {
            self.close();
        }
        &mut self.current
    }

    /// The current block, or a new one if that has printed its summary.
    fn after_summary(&mut self) -> &mut Block {
        if self.current.ended { self.header() } else { &mut self.current }
    }

    fn close(&mut self) {
        let mut block = std::mem::take(&mut self.current);
        block.unfinished += usize::from(self.torn.take().is_some());
        match self.blocks.last_mut() {
            _ if block.rows.is_empty() && (block.unfinished == 0 || block.redop_column.is_none()) => {}
            Some(last) if block.continues(last) => {
                last.rows.append(&mut block.rows);
                last.has_wrong_values |= block.has_wrong_values;
                last.aborted = last.aborted.or(block.aborted);
            }
            _ => self.blocks.push(block),
        }
    }
}

impl Block {
    /// Whether this is the next size of a sweep made with one invocation for each size.
    fn continues(&self, last: &Self) -> bool {
        let ([row], Some(previous)) = (self.rows.as_slice(), last.rows.last()) else { return false };
        let same_devices = self.devices.is_empty() || self.devices == last.devices;
        let same_kind = Head { bytes: row.head.bytes, ..previous.head } == row.head;
        let same_factor =
            row.bus_factor.0 <= previous.bus_factor.1 && previous.bus_factor.0 <= row.bus_factor.1;
        let same_launch = self.program == last.program && self.env == last.env;
        row.head.bytes > previous.head.bytes && same_devices && same_kind && same_factor && same_launch
    }
}

fn device(line: &str) -> Option<Device> {
    let found = PATTERNS.device.captures(line)?;
    Some(Device {
        rank: found[1].parse().ok().filter(|rank| *rank < u32::MAX)?,
        group: found.get(2).map_or(Some(0), |group| group.as_str().parse().ok())?,
        host: found[3].to_owned(),
        model: found[4].trim().to_owned(),
    })
}
