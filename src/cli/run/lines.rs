//! Studies of `p2p` and `halo`: the lines of every point's table, gathered into one.

use serde_json::{Value, json};

use super::results::{Results, heading};
use super::{Context, Findings};
use crate::cli::{halo, p2p};
use crate::error::Result;
use crate::report::{Cell, Document, Table};
use crate::scenario::Study;

/// A line of a table, and the same as JSON.
type Line = (Vec<Cell>, Value);

pub fn p2p(study: &Study, context: &Context<'_>) -> Result<Findings> {
    let results = Results::evaluate(study, context, p2p::Args::price)?;
    let last = results.outcomes().last().expect("a study has a point that runs");
    let mut document = Document::new(last.title());
    let records = gather(&results, &p2p::Priced::HEADINGS, p2p::Priced::lines, &mut document);
    Ok(Findings {
        answer: Some(format!("from {}, {}", last.title(), last.verdicts().join(" "))),
        document,
        records,
        notes: results.outcomes().flat_map(p2p::Priced::notes).collect(),
        warnings: results.outcomes().flat_map(|priced| priced.warnings.clone()).collect(),
    })
}

pub fn halo(study: &Study, context: &Context<'_>) -> Result<Findings> {
    let results = Results::evaluate(study, context, halo::Args::price)?;
    let (rows, names) = (results.rows(), results.alternatives(""));
    let last = rows.last().expect("a study has a point that runs");
    let (_, leader) = last.running().last().expect("rows where nothing runs are left out");
    let mut document = Document::new(&leader.title);
    for (position, priced) in last.running() {
        let jobs = rows.iter().filter(|row| row.differs_only_in(last, &["gpus", "split"]));
        let points = jobs.filter_map(|row| row.outcomes[position]).flat_map(|priced| &priced.points);
        let title =
            if names.len() > 1 { &format!("{}, {}", priced.title, names[position]) } else { &priced.title };
        document.chart(halo::chart(title, &points.collect::<Vec<_>>()));
    }
    let records = gather(&results, &halo::Priced::HEADINGS, halo::Priced::lines, &mut document);
    document.paragraph(halo::LEGEND);
    Ok(Findings {
        answer: Some(leader.largest().verdict()),
        document,
        records,
        notes: results.outcomes().flat_map(|priced| priced.notes.clone()).collect(),
        warnings: results.outcomes().flat_map(|priced| priced.warnings.clone()).collect(),
    })
}

/// Adds the table to `document`, with a column for each swept key that `headings` lacks, and
/// returns a record for each of its lines.
fn gather<T>(
    results: &Results<'_, T>,
    headings: &[&str],
    lines: fn(&T) -> Vec<Line>,
    document: &mut Document,
) -> Vec<Value> {
    let is_new = |key: &String| !headings.contains(&key.as_str());
    let rows = results.rows();
    let (compared, names) = results.compared().unzip();
    let keys: Vec<String> =
        rows[0].conditions.iter().map(|condition| heading(condition.0)).chain(compared).collect();
    let new = keys.iter().filter(|key| is_new(key)).map(String::as_str);
    let mut table = Table::new(new.chain(headings.iter().copied()));
    for (row, (position, outcome)) in rows.iter().flat_map(|row| row.running().map(move |one| (row, one))) {
        let name = names.iter().map(|names| names[position].as_str());
        let labels = row.conditions.iter().map(|condition| condition.1).chain(name);
        let labels =
            keys.iter().zip(labels).filter(|(key, _)| is_new(key)).map(|(_, label)| Cell::from(label));
        lines(outcome).into_iter().for_each(|(cells, _)| _ = table.row(labels.clone().chain(cells)));
    }
    document.table(table).list(results.gaps());
    let all_lines =
        |outcome: &T| json!({"lines": lines(outcome).into_iter().map(|line| line.1).collect::<Vec<_>>()});
    results.records(all_lines).into_iter().flat_map(one_for_each_line).collect()
}

fn one_for_each_line(mut record: Value) -> Vec<Value> {
    let Some(Value::Array(lines)) = record.as_object_mut().and_then(|fields| fields.shift_remove("lines"))
    else {
        return vec![record];
    };
    let merged = |line: &Value| {
        let fields = [&record, line].into_iter().filter_map(Value::as_object).flatten();
        Value::Object(fields.map(|(name, value)| (name.clone(), value.clone())).collect())
    };
    lines.iter().map(merged).collect()
}
