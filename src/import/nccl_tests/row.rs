//! One row of the results table: its size and type, then its timings.
//!
//! The program prints the two halves apart, so a log line can fall between them.

use std::sync::LazyLock;

use regex_lite::Regex;

use crate::units::{Bytes, Time};

static HEAD: LazyLock<Regex> = LazyLock::new(|| {
    let types = r"half|float|double|char|int|bfloat16|u?int(?:8|32|64)|fp?8_?e\dm\d";
    let reductions = "sum|prod|max|min|avg|mulsum|none";
    Regex::new(&format!(r"(?:^|\s)(\d+)\s+(\d+)\s+({types})\b(?:\s+({reductions}))?"))
        .expect("a valid pattern")
});

/// The columns printed before the collective runs.
#[derive(Clone, Debug, PartialEq)]
pub struct Head {
    pub bytes: Bytes,
    /// The size over that of `count` elements: the ranks, where each has a share of the buffer.
    pub shares: u64,
    /// Whether `redop` names a reduction. `None` where the cell is blank or absent.
    pub reduces: Option<bool>,
    /// Whether `root` names a rank.
    pub rooted: bool,
}

/// A whole row. Its figures are the out-of-place ones.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub head: Head,
    pub time: Time,
    /// The least and the most that busbw / algbw can be, given their rounding.
    pub bus_factor: (f64, f64),
    /// Whether the results were checked out of place and in place, if the row shows both.
    pub checked: Option<(bool, bool)>,
    pub wrong: bool,
}

/// A printed number, and how far rounding may have moved it.
#[derive(Clone, Copy)]
struct Printed {
    value: f64,
    slack: f64,
}

impl Printed {
    fn read(cell: &str) -> Option<Self> {
        let value: f64 = cell.parse().ok().filter(|value: &f64| value.is_finite() && *value >= 0.0)?;
        let (mantissa, exponent) = cell.split_once('e').unwrap_or((cell, "0"));
        let decimals = mantissa.split_once('.').map_or(0, |(_, digits)| digits.len().min(20));
        Some(Self {
            value,
            slack: 0.6 * 10f64.powi(exponent.parse::<i32>().ok()?.saturating_sub(decimals as i32)),
        })
    }

    fn least(self) -> f64 {
        (self.value - self.slack).max(0.0)
    }

    fn most(self) -> f64 {
        self.value + self.slack
    }
}

impl Head {
    /// The head of the row on this line, and the text after it.
    pub fn find(line: &str) -> Option<(Self, &str)> {
        let found = HEAD.captures(line)?;
        let (bytes, count): (u64, u64) = (found[1].parse().ok()?, found[2].parse().ok()?);
        let rest = &line[found.get(0)?.end()..];
        let head = Self {
            bytes: Bytes(bytes),
            shares: bytes.checked_div(count.saturating_mul(element_bytes(&found[3]))).unwrap_or(0),
            reduces: found.get(4).map(|name| name.as_str() != "none"),
            // All that a row torn after its root can show; a whole row settles it in `complete`.
            rooted: rest.trim_start().starts_with(|c: char| c.is_ascii_digit()),
        };
        Some((head, rest))
    }

    /// The row, if the rest of the head's own line holds its timings, after a root or not.
    pub fn complete(&self, rest: &str) -> Option<Row> {
        let cells: Vec<&str> = rest.split_whitespace().collect();
        let root = cells.first().and_then(|cell| cell.parse::<i32>().ok());
        let after_root = root.and_then(|root| Self { rooted: root >= 0, ..*self }.timed(&cells[1..]));
        after_root.or_else(|| Self { rooted: false, ..*self }.timed(&cells))
    }

    /// The row, if a later line carries it on.
    pub fn resume(&self, line: &str) -> Option<Row> {
        let cells: Vec<&str> = line.split_whitespace().collect();
        let first_number = cells.iter().take(4).position(|cell| Printed::read(cell).is_some())?;
        self.timed(&cells[first_number..])
    }

    /// Reads time, algbw and busbw, and accepts them only if algbw is the size over the time.
    fn timed(&self, cells: &[&str]) -> Option<Row> {
        let number = |index: usize| Printed::read(cells.get(index)?);
        let (time, algbw, busbw) = (number(0)?, number(1)?, number(2)?);
        let gb_s = |us: f64| self.bytes.as_f64() / us / 1e3;
        let (least, most) = (gb_s(time.most()).max(algbw.least()), gb_s(time.least()).min(algbw.most()));
        if time.value == 0.0 || time.value > 1e12 || least > most || self.bytes > Bytes::MAX {
            return None;
        }
        let checks = [3, 7].map(|index| cells.get(index).copied());
        let is_wrong =
            |cell: &str| cell.ends_with('*') || cell.parse::<f64>().is_ok_and(|wrong| wrong >= 1.0);
        Some(Row {
            head: self.clone(),
            time: Time::from_us(time.value),
            bus_factor: (busbw.least() / most, busbw.most() / least),
            checked: checks[0]
                .zip(checks[1])
                .map(|(out, within)| (!out.starts_with("N/A"), !within.starts_with("N/A"))),
            wrong: checks[0].is_some_and(is_wrong),
        })
    }
}

fn element_bytes(name: &str) -> u64 {
    match name {
        "double" | "int64" | "uint64" => 8,
        "float" | "int" | "int32" | "uint32" => 4,
        "half" | "bfloat16" => 2,
        _ => 1,
    }
}
