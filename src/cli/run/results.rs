//! A study evaluated at every point, and arranged so that the alternatives stand side by side.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use rayon::prelude::*;
use serde_json::{Map, Value, json};

use super::Context;
use super::flags::Flags;
use crate::error::{Error, Result};
use crate::report::{Cell, Document, Table};
use crate::scenario::{Point, Study};

/// Keys whose values are the conditions of a contest, not the contestants.
const SCALES: [&str; 3] = ["size", "gpus", "nodes"];
/// More alternatives than this make rows, unless the study asks to compare them.
const MOST_COMPARED: usize = 8;
const MOST_ROWS_SHOWN: usize = 64;
/// Alternatives within this factor of each other are called equal.
pub const TIE: f64 = 1.01;

pub struct Results<'a, T> {
    pub study: &'a Study,
    /// The sweep whose choices are the alternatives.
    compared: Option<usize>,
    entries: Vec<Entry<T>>,
}

struct Entry<T> {
    point: Point,
    words: Vec<String>,
    outcome: Result<T>,
}

/// The alternatives under one set of conditions.
pub struct Row<'a, T> {
    /// Each other swept key, and its value here.
    pub conditions: Vec<(&'a str, &'a str)>,
    /// One for each alternative; `None` if it cannot run here.
    pub outcomes: Vec<Option<&'a T>>,
}

impl<'a, T: Send> Results<'a, T> {
    /// Runs `command` at every point. A point may fail, as SHARP does on one node; but a value
    /// that fails wherever it is used is a mistake in the file.
    pub fn evaluate<A: clap::Args>(
        study: &'a Study,
        context: &Context<'_>,
        command: impl Fn(&A) -> Result<T> + Sync,
    ) -> Result<Self> {
        let flags = Flags::of::<A>(study, context.folder);
        let evaluate = |point: Point| {
            let settings = study.grid.settings(&point);
            let words = flags.words(&settings)?;
            let outcome =
                command(&flags.parse(&settings, &words)?).map_err(|error| flags.relocate(error, &settings));
            Ok(Entry { point, words, outcome })
        };
        let entries: Vec<Result<_>> =
            study.grid.points().collect::<Vec<_>>().into_par_iter().map(evaluate).collect();
        context.engines.check_count()?;
        let sweeps = study.grid.sweeps();
        let usual = sweeps.iter().rposition(|sweep| {
            !SCALES.contains(&sweep.name.as_str()) && sweep.choices.len() <= MOST_COMPARED
        });
        let results = Self {
            study,
            compared: study.compare.as_ref().and_then(|name| study.grid.swept(name)).or(usual),
            entries: entries.into_iter().collect::<Result<_>>()?,
        };
        results.hopeless().map_or(Ok(results), Err)
    }

    /// The failure of the first point that has a value which never works.
    fn hopeless(&self) -> Option<Error> {
        let working = self.entries.iter().filter(|entry| entry.outcome.is_ok());
        let proven: BTreeSet<(usize, usize)> =
            working.flat_map(|entry| entry.point.iter().copied().enumerate()).collect();
        let doomed = |entry: &&Entry<T>| {
            entry.point.is_empty()
                || entry.point.iter().copied().enumerate().any(|choice| !proven.contains(&choice))
        };
        self.entries.iter().filter(doomed).find_map(|entry| entry.outcome.as_ref().err().cloned())
    }
}

impl<T> Results<'_, T> {
    pub fn outcomes(&self) -> impl Iterator<Item = &T> {
        self.entries.iter().filter_map(|entry| entry.outcome.as_ref().ok())
    }

    /// The compared key as a heading, and its values as written.
    pub fn compared(&self) -> Option<(String, Vec<String>)> {
        let sweep = &self.study.grid.sweeps()[self.compared?];
        Some((heading(&sweep.name), sweep.choices.iter().map(|choice| choice.label.clone()).collect()))
    }

    /// The alternatives' names. With nothing to compare there is one, called `only`.
    pub fn alternatives(&self, only: &str) -> Vec<String> {
        let Some(sweep) = self.compared.map(|sweep| &self.study.grid.sweeps()[sweep]) else {
            return vec![only.to_owned()];
        };
        let speaks =
            |label: &str| label.starts_with(char::is_alphabetic) && !["true", "false"].contains(&label);
        let named = sweep.name == "case" || sweep.choices.iter().all(|choice| speaks(&choice.label));
        sweep
            .choices
            .iter()
            .map(|choice| if named { choice.label.clone() } else { condition(&sweep.name, &choice.label) })
            .collect()
    }

    /// In the file's order, leaving out rows where nothing can run. There is at least one.
    pub fn rows(&self) -> Vec<Row<'_, T>> {
        let grid = &self.study.grid;
        let others: Vec<usize> =
            (0..grid.sweeps().len()).filter(|&sweep| Some(sweep) != self.compared).collect();
        let mut rows: BTreeMap<Point, Row<'_, T>> = BTreeMap::new();
        for Entry { point, outcome, .. } in &self.entries {
            let condition = |&sweep: &usize| {
                (grid.sweeps()[sweep].name.as_str(), grid.choice(point, sweep).label.as_str())
            };
            let empty = || Row { conditions: others.iter().map(condition).collect(), outcomes: Vec::new() };
            let row = rows.entry(others.iter().map(|&sweep| point[sweep]).collect()).or_insert_with(empty);
            row.outcomes.push(outcome.as_ref().ok());
        }
        rows.into_values().filter(|row| row.outcomes.iter().any(Option::is_some)).collect()
    }

    /// For each point: its swept values, the fields of `json`, and the command that gives it alone.
    pub fn records(&self, json: impl Fn(&T) -> Value) -> Vec<Value> {
        let grid = &self.study.grid;
        let record = |entry: &Entry<T>| {
            let swept = grid
                .sweeps()
                .iter()
                .enumerate()
                .map(|(at, sweep)| (sweep.name.clone(), json!(grid.choice(&entry.point, at).label)));
            let words = ["ringcast", &self.study.command.to_lowercase()]
                .map(str::to_owned)
                .into_iter()
                .chain(entry.words.iter().cloned());
            let mut record = json!({"swept": swept.collect::<Map<_, _>>()});
            match entry.outcome.as_ref().map(&json) {
                Ok(Value::Object(fields)) => {
                    fields.into_iter().for_each(|(name, value)| record[name] = value)
                }
                Ok(other) => record["result"] = other,
                Err(error) => record["error"] = error.brief().into(),
            }
            record["command"] = crate::cli::export::quoted(&words.collect::<Vec<_>>()).into();
            record
        };
        self.entries.iter().map(record).collect()
    }

    /// Adds a table with a line for each row: its conditions, then `cells` under `headings`.
    pub fn tabulate(
        &self,
        document: &mut Document,
        headings: Vec<String>,
        cells: impl Fn(&Row<'_, T>) -> Vec<Cell>,
    ) {
        let rows = self.rows();
        let conditions = rows.iter().take(1).flat_map(|row| &row.conditions);
        let mut table = Table::new(conditions.map(|(name, _)| heading(name)).chain(headings));
        for row in rows.iter().take(MOST_ROWS_SHOWN) {
            let label = |&(_, label): &(&str, &str)| {
                label.parse().map_or(label.into(), |number| Cell::number(number, label))
            };
            table.row(row.conditions.iter().map(label).chain(cells(row)));
        }
        document.table(table);
        if rows.len() > MOST_ROWS_SHOWN {
            document.paragraph(format!(
                "These are the first {MOST_ROWS_SHOWN} of {} rows; the CSV file has them all.",
                rows.len()
            ));
        }
    }

    /// Why points are missing: a sentence for each of the first few reasons.
    pub fn gaps(&self) -> Vec<String> {
        const MOST_REASONS: usize = 4;
        let reasons: BTreeSet<&str> =
            self.entries.iter().filter_map(|entry| entry.outcome.as_ref().err()).map(Error::cause).collect();
        reasons.into_iter().take(MOST_REASONS).map(|cause| format!("Left out: {cause}.")).collect()
    }
}

impl<'a, T> Row<'a, T> {
    /// Each alternative that runs, with its position.
    pub fn running(&self) -> impl Iterator<Item = (usize, &'a T)> {
        self.outcomes.iter().enumerate().filter_map(|(position, outcome)| Some((position, (*outcome)?)))
    }

    /// The running alternative of least `cost`; of those that tie, the first.
    pub fn best<C: PartialOrd>(&self, cost: impl Fn(&T) -> C) -> (usize, &'a T) {
        self.podium(usize::MAX, cost)[0]
    }

    /// At most `most` of the running alternatives, best first. The worst says the most, so it is
    /// those just before it that are left out.
    pub fn podium<C: PartialOrd>(&self, most: usize, cost: impl Fn(&T) -> C) -> Vec<(usize, &'a T)> {
        let mut all: Vec<_> = self.running().collect();
        all.sort_by(|a, b| cost(a.1).partial_cmp(&cost(b.1)).unwrap_or(Ordering::Equal));
        if all.len() > most {
            all.drain(most - 1..all.len() - 1);
        }
        all
    }

    /// Whether the two differ only in these keys.
    pub fn differs_only_in(&self, other: &Self, keys: &[&str]) -> bool {
        self.conditions.iter().zip(&other.conditions).all(|(a, b)| a == b || keys.contains(&a.0))
    }

    /// The conditions other than `keys`, each after a comma.
    pub fn described_without(&self, keys: &[&str]) -> String {
        let kept = self.conditions.iter().filter(|(name, _)| !keys.contains(name));
        kept.map(|(name, label)| format!(", {}", condition(name, label))).collect()
    }
}

fn condition(name: &str, label: &str) -> String {
    match name {
        "case" | "size" => label.to_owned(),
        "gpus" => format!("{label} GPUs"),
        "nodes" => format!("{label} nodes"),
        "op" | "algorithm" | "strategy" | "model" | "topology" => label.to_owned(),
        _ => format!("{} = {label}", name.rsplit('.').next().unwrap_or(name)),
    }
}

pub fn heading(name: &str) -> String {
    let name = name.rsplit('.').next().unwrap_or(name);
    match name.split_at_checked(1) {
        _ if name == "gpus" => "GPUs".to_owned(),
        _ if name == "nics" => "NICs".to_owned(),
        Some((first, rest)) if !name.starts_with("NCCL") => first.to_uppercase() + &rest.replace('_', " "),
        _ => name.to_owned(),
    }
}
