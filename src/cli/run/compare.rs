//! A study of `compare`: its alternatives are the quotes, each described by the flags of `plan`.

use serde_json::Value;

use super::results::{Results, Row};
use super::{Context, Findings, plain};
use crate::cli::compare::Comparison;
use crate::cli::plan::{ClusterQuestion, Offer};
use crate::error::{Error, Result};
use crate::scenario::Study;

pub fn study(study: &Study, context: &Context<'_>) -> Result<Findings> {
    plain::check_size(study)?;
    let results = Results::evaluate(study, context, |args: &ClusterQuestion| args.offer())?;
    let (rows, names) = (results.rows(), results.alternatives(""));
    if results.compared().is_none() {
        let fix = "write a `[[study.case]]` for each quote, with its `name`, `topology` and `price`";
        return Err(Error::new("this study has nothing to compare").fix(fix).key(&study.place));
    }
    let compare = |row: &Row<'_, Offer>| {
        let named =
            row.running().map(|(position, offer)| Offer { name: names[position].clone(), ..offer.clone() });
        Comparison::new(named.collect())
            .map(|comparison| comparison.output())
            .map_err(|e| e.moved_to(&study.place))
    };
    let (mut findings, mut verdicts) = (Findings::default(), Vec::new());
    for row in &rows {
        let (mut output, conditions) = (compare(row)?, row.described_without(&[]));
        let swept: Value = row.conditions.iter().copied().collect();
        output.json["swept"] = swept;
        findings.records.push(output.json);
        findings.notes.extend(output.notes);
        findings.warnings.extend(output.warnings);
        if rows.len() == 1 {
            verdicts.extend(output.document.take_answer());
            findings.document = output.document;
        } else {
            let (conditions, answer) =
                (conditions.trim_start_matches(", "), output.document.clone().take_answer());
            verdicts.extend(answer.map(|answer| format!("With {conditions}, {answer}")));
            findings.document.append(format!("{} ({conditions})", output.document.title()), output.document);
        }
    }
    findings.answer = verdicts.pop();
    findings.document.list(results.gaps());
    Ok(findings)
}
