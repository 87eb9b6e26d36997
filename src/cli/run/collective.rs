//! A study of `collective`: times side by side, and which alternative wins where.

use super::results::{Results, Row, TIE};
use super::{Context, Findings};
use crate::cli::collective::{Args, Call, estimate_json};
use crate::cost::Estimate;
use crate::error::{Error, Result};
use crate::explain::pictures;
use crate::report::{Axis, Cell, Chart, Document, Lines, Map, Plot, Scale, Series, cells};
use crate::scenario::Study;
use crate::units::{Bytes, Time};

const JOB_KEYS: [&str; 2] = ["gpus", "nodes"];
const JOB_AND_SIZE: [&str; 3] = ["gpus", "nodes", "size"];
/// With more curves than this, their intervals would hide each other.
const MOST_BANDS: usize = 3;
/// The answer names this many alternatives.
const MOST_NAMED: usize = 3;

struct Outcome {
    call: Call,
    estimate: Estimate,
}

impl Outcome {
    fn time(&self) -> Time {
        self.estimate.time
    }
}

pub fn study(study: &Study, context: &Context<'_>) -> Result<Findings> {
    let results = Results::evaluate(study, context, |args: &Args| {
        let [size] = args.sizes()?[..] else {
            return Err(Error::new("the study needs its sizes")
                .fix("add a line such as `size = [\"1MiB\", \"1GiB\"]`"));
        };
        let call = args.call(&context.engines)?;
        Ok(Outcome { estimate: call.routed.estimate(size, &call.constants), call })
    })?;
    let (rows, names) = (results.rows(), results.alternatives("predicted"));
    let last = rows.last().expect("a study has a point that runs");
    let (_, leader) = last.best(Outcome::time);
    let mut document =
        Document::new(format!("{} on {}", leader.call.routed.op(), leader.call.engine.topology().name()));
    let sizes: Vec<&Row<'_, Outcome>> =
        rows.iter().filter(|row| row.differs_only_in(last, &["size"])).collect();
    document.pictures(charts(&results, &rows, &names));
    tabulate(&results, &mut document);
    document.list(results.gaps());
    last.running()
        .flat_map(|(_, outcome)| outcome.call.routed.checked())
        .fold(&mut document, Document::assumption);
    Ok(Findings {
        answer: Some(answer(&sizes, &names)),
        document,
        records: results.records(|outcome| estimate_json(&outcome.estimate)),
        notes: results.outcomes().flat_map(|outcome| outcome.call.routed.notes()).collect(),
        warnings: results.outcomes().flat_map(|outcome| outcome.call.doubts.clone()).collect(),
    })
}

/// The first and last size, under the last conditions.
fn answer(sizes: &[&Row<'_, Outcome>], names: &[String]) -> String {
    let verdict = |row: &Row<'_, Outcome>| {
        let podium = row.podium(MOST_NAMED, Outcome::time);
        let Estimate { bytes, time, busbw, .. } = podium[0].1.estimate;
        let others =
            podium[1..].iter().map(|(position, other)| format!("{} with {}", other.time(), names[*position]));
        match podium[..] {
            [_] => format!("{bytes} takes {time} (busbw {busbw})"),
            [.., (_, worst)] if worst.time() <= time * TIE => {
                format!("{bytes} takes {time} with any of them")
            }
            _ => format!(
                "{bytes} is fastest with {} ({time}, against {})",
                names[podium[0].0],
                others.collect::<Vec<_>>().join(" and ")
            ),
        }
    };
    let (first, last) = (sizes[0], sizes[sizes.len() - 1]);
    let verdicts =
        if sizes.len() > 1 { format!("{}; {}", verdict(first), verdict(last)) } else { verdict(last) };
    let ranks = last.best(Outcome::time).1.estimate.ranks;
    let alike = last.running().all(|(_, outcome)| outcome.estimate.ranks == ranks);
    let place = if alike {
        format!("on {ranks} GPUs{}, ", last.described_without(&JOB_AND_SIZE))
    } else {
        String::new()
    };
    format!("{place}{verdicts}.")
}

fn tabulate(results: &Results<'_, Outcome>, document: &mut Document) {
    let Some((key, labels)) = results.compared() else {
        let headings = ["Algorithm", "Time", "Low", "High", "Busbw", "Bottleneck"].map(str::to_owned);
        return results.tabulate(document, headings.into(), |row| {
            let Estimate { algorithm, time, interval, busbw, bottleneck, .. } =
                &row.best(Outcome::time).1.estimate;
            cells![algorithm.name(), *time, interval.low, interval.high, *busbw, bottleneck]
        });
    };
    document.paragraph(format!(
        "{key} against the time of one call. * marks the fastest, which the last columns describe."
    ));
    let headings = labels.into_iter().chain(["Busbw", "Bottleneck"].map(str::to_owned));
    results.tabulate(document, headings.collect(), |row| {
        let best = &row.best(Outcome::time).1.estimate;
        let time = |outcome: &Option<&Outcome>| {
            let time = outcome.map(Outcome::time);
            Cell::from(time).strong(time.is_some_and(|time| time <= best.time * (1.0 + 1e-9)))
        };
        row.outcomes.iter().map(time).chain(cells![best.busbw, &best.bottleneck]).collect()
    });
}

/// Pictures around the last row: along sizes, along GPU counts, and over both.
fn charts(results: &Results<'_, Outcome>, rows: &[Row<'_, Outcome>], names: &[String]) -> Vec<Chart> {
    let last = &rows[rows.len() - 1];
    let Outcome { call, estimate } = last.best(Outcome::time).1;
    let subject = format!("{}{}", call.routed.op(), last.described_without(&JOB_AND_SIZE));
    let sizes = pictures::span_of(results.outcomes().map(|outcome| outcome.estimate.bytes));
    let calls: Vec<_> =
        last.running().map(|(at, one)| (names[at].clone(), &*one.call.routed, &one.call.constants)).collect();
    let alike = calls.iter().all(|call| call.1.ranks() == estimate.ranks);
    let title = if alike { format!("{subject} on {} GPUs", estimate.ranks) } else { subject.clone() };
    let mut charts = Vec::from(pictures::size_curves(&title, &calls, &sizes, calls.len() <= MOST_BANDS));
    let jobs: Vec<&Row<'_, Outcome>> =
        rows.iter().filter(|row| row.differs_only_in(last, &JOB_KEYS)).collect();
    if jobs.len() > 1 {
        charts.push(scaling(&format!("Scaling: {subject} of {}", estimate.bytes), &jobs, names));
        charts.push(winners(&subject, &jobs, names, &sizes));
    }
    charts
}

fn scaling(title: &str, jobs: &[&Row<'_, Outcome>], names: &[String]) -> Chart {
    let curve = |(position, name): (usize, &String)| {
        let outcomes = jobs.iter().filter_map(|row| row.outcomes[position]);
        Series::line(name, outcomes.map(|outcome| (f64::from(outcome.estimate.ranks), outcome.time().0)))
            .sorted()
    };
    let (x, y) = (Axis::new("GPUs", Scale::Count), Axis::new("Time", Scale::Time));
    Chart::new(title, Plot::Lines(Lines { x, y, series: names.iter().enumerate().map(curve).collect() }))
}

/// The fastest alternative; with only one, the algorithm that the library picks.
fn winners(subject: &str, jobs: &[&Row<'_, Outcome>], names: &[String], sizes: &[Bytes]) -> Chart {
    let row = |row: &&Row<'_, Outcome>| {
        let winner = |&size: &Bytes| {
            let (position, best) = row.best(|Outcome { call, .. }| call.routed.time(size, &call.constants));
            let picked = || best.call.routed.estimate(size, &best.call.constants).algorithm.to_string();
            Some(if names.len() > 1 { names[position].clone() } else { picked() })
        };
        (row.best(Outcome::time).1.estimate.ranks.to_string(), sizes.iter().map(winner).collect())
    };
    let map = Map {
        x_label: "Size".to_owned(),
        y_label: "GPUs".to_owned(),
        columns: sizes.iter().map(Bytes::to_string).collect(),
        rows: jobs.iter().map(row).collect(),
        categories: if names.len() > 1 { names.to_vec() } else { Vec::new() },
    };
    Chart::new(
        format!("{}: {subject}", if names.len() > 1 { "Fastest" } else { "Chosen algorithm" }),
        Plot::Map(map),
    )
}
