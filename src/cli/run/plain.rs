//! A study of any command: its own report at each point, one after another.

use super::results::Results;
use super::{Context, Findings};
use crate::cli::Output;
use crate::error::{Error, Result};
use crate::report::Document;
use crate::scenario::Study;

const MOST_POINTS: usize = 32;

/// Each point has a report of its own, so there cannot be many.
pub fn check_size(study: &Study) -> Result<()> {
    if study.grid.size() > MOST_POINTS {
        let error = Error::new(format!("a study of `{}` may have {MOST_POINTS} points", study.command));
        return Err(error.fix("sweep fewer values").key(&study.place));
    }
    Ok(())
}

pub fn study<A: clap::Args>(
    study: &Study,
    context: &Context<'_>,
    command: fn(&A) -> Result<Output>,
) -> Result<Findings> {
    check_size(study)?;
    let results = Results::evaluate(study, context, command)?;
    let (rows, names) = (results.rows(), results.alternatives(""));
    let mut findings =
        Findings { records: results.records(|output| output.json.clone()), ..Findings::default() };
    for output in results.outcomes() {
        findings.notes.extend_from_slice(&output.notes);
        findings.warnings.extend_from_slice(&output.warnings);
    }
    if study.grid.size() == 1 {
        findings.document =
            results.outcomes().next().map(|output| output.document.clone()).unwrap_or_default();
        findings.answer = findings.document.take_answer();
        return Ok(findings);
    }
    findings.document = Document::new(&study.command);
    findings
        .document
        .paragraph(format!("`ringcast {}` at each of {} points.", study.command, study.grid.size()))
        .list(results.gaps());
    for row in &rows {
        for (position, output) in row.running() {
            let point = format!("{}{}", names[position], row.described_without(&[]));
            let heading = format!("{} ({})", output.document.title(), point.trim_start_matches(", "));
            findings.document.append(heading, output.document.clone());
        }
    }
    Ok(findings)
}
