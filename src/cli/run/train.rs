//! A study of `train`: steps side by side, ranked by throughput among those that fit.

use super::results::{Results, Row, TIE};
use super::{Context, Findings};
use crate::cli::train::{Args, summary_json};
use crate::error::Result;
use crate::explain::pictures;
use crate::report::{Axis, Bars, Cell, Chart, Document, Lines, Plot, Scale, Series, Table, cells};
use crate::scenario::Study;
use crate::units::Count;
use crate::workload::StepEstimate;

/// The answer names this many alternatives.
const MOST_NAMED: usize = 4;

struct Outcome {
    step: StepEstimate,
    doubts: Vec<String>,
}

impl Outcome {
    /// Less is better.
    fn rank(&self) -> (bool, f64) {
        (!self.step.fits(), -self.step.tokens_per_s())
    }
}

impl<'a> Row<'a, Outcome> {
    fn leader(&self) -> &'a StepEstimate {
        &self.best(Outcome::rank).1.step
    }

    fn model(&self) -> &str {
        let model = &self.leader().model;
        if self.running().all(|(_, outcome)| outcome.step.model == *model) { model } else { "each model" }
    }
}

pub fn study(study: &Study, context: &Context<'_>) -> Result<Findings> {
    let results = Results::evaluate(study, context, |args: &Args| {
        let priced = args.price(&context.engines)?;
        Ok(Outcome { step: priced.step.estimate(&priced.constants), doubts: priced.doubts })
    })?;
    let (rows, names) = (results.rows(), results.alternatives("predicted"));
    let last = rows.last().expect("a study has a point that runs");
    let leader = last.leader();
    let is_one_model = results.outcomes().all(|outcome| outcome.step.model == leader.model);
    let subject = if is_one_model { &leader.model } else { "each model" };
    let mut document = Document::new(format!("Training {subject}"));
    let jobs: Vec<&Row<'_, Outcome>> =
        rows.iter().filter(|row| row.differs_only_in(last, &["gpus"])).collect();
    document.pictures(curves(&jobs, &names)).pictures(bars(last, &names));
    tabulate(&results, &rows, &mut document);
    document.list(results.gaps()).assumption(
        "Scaling is a step's throughput as a share of what the same GPUs would reach with free communication.",
    );
    // The tables say what does not fit, so only the others' remarks are passed on.
    let fitting = || results.outcomes().map(|outcome| &outcome.step).filter(|step| step.fits());
    let notes = fitting().take(1).flat_map(|step| &step.notes);
    let everywhere = notes.filter(|note| fitting().all(|step| step.notes.contains(note)));
    everywhere.map(|note| format!("With {subject}, {note}.")).fold(&mut document, Document::assumption);
    let doubts = results.outcomes().flat_map(|outcome| &outcome.doubts);
    Ok(Findings {
        answer: Some(answer(last, &names) + &change_of_leader(&jobs, &names).unwrap_or_default()),
        records: results.records(|outcome| summary_json(&outcome.step)),
        warnings: fitting().flat_map(|step| &step.warnings).chain(doubts).cloned().collect(),
        notes: Vec::new(),
        document,
    })
}

/// The alternatives side by side in every row, then in detail in the last.
fn tabulate(results: &Results<'_, Outcome>, rows: &[Row<'_, Outcome>], document: &mut Document) {
    let Some((key, labels)) = results.compared() else {
        return results.tabulate(document, DETAILS.map(str::to_owned).into(), |row| details(row.leader()));
    };
    let last = &rows[rows.len() - 1];
    if rows.len() > 1 {
        side_by_side(results, &key, &labels, document);
        document.paragraph(format!("In detail{}:", last.described_without(&[])));
    }
    let mut table = Table::new([key.as_str()].into_iter().chain(DETAILS));
    for (position, outcome) in last.running() {
        table.row([Cell::from(&labels[position])].into_iter().chain(details(&outcome.step)));
    }
    document.table(table);
}

const DETAILS: [&str; 8] =
    ["Step", "90% interval", "Exposed", "Tokens/s", "MFU", "Scaling", "Memory", "Fits"];

fn details(step: &StepEstimate) -> Vec<Cell> {
    let (interval, scaling) =
        (format!("{} to {}", step.interval.low, step.interval.high), step.scaling_efficiency());
    let (exposed, mfu) = (step.exposed_communication(), step.mfu.map(Cell::percent));
    cells![
        step.time,
        interval,
        exposed,
        throughput(step),
        mfu,
        Cell::percent(scaling),
        step.memory.peak(),
        step.fits()
    ]
}

fn throughput(step: &StepEstimate) -> Cell {
    let rate = step.tokens_per_s();
    if rate < 1000.0 { rate.into() } else { Cell::number(rate, Count(rate as u64).to_string()) }
}

fn side_by_side(results: &Results<'_, Outcome>, key: &str, labels: &[String], document: &mut Document) {
    // Step times compare only where the steps do the same work.
    let same_work = results.rows().iter().all(|row| {
        let tokens = row.leader().layout.tokens();
        row.running().all(|(_, outcome)| outcome.step.layout.tokens() == tokens)
    });
    let (what, other) =
        if same_work { ("the time of a step", "Tokens/s") } else { ("tokens a second", "Step") };
    document.paragraph(format!(
        "{key} against {what}. * marks the fastest that fits, which the last columns describe."
    ));
    let headings =
        labels.iter().cloned().chain([other, "MFU", "Scaling", "Exposed", "Memory"].map(str::to_owned));
    results.tabulate(document, headings.collect(), |row| {
        let best = row.leader();
        let figure =
            |step: &StepEstimate, as_time: bool| if as_time { step.time.into() } else { throughput(step) };
        let entry = |outcome: &Option<&Outcome>| match outcome.map(|outcome| &outcome.step) {
            Some(step) if step.fits() => {
                figure(step, same_work).strong(step.tokens_per_s() >= best.tokens_per_s())
            }
            Some(_) => Cell::number(0.0, "too big"),
            None => None::<Cell>.into(),
        };
        let (mfu, scaling) = (best.mfu.map(Cell::percent), Cell::percent(best.scaling_efficiency()));
        let figures =
            cells![figure(best, !same_work), mfu, scaling, best.exposed_communication(), best.memory.peak()];
        row.outcomes.iter().map(entry).chain(figures).collect()
    });
}

fn answer(row: &Row<'_, Outcome>, names: &[String]) -> String {
    let (podium, best) = (row.podium(MOST_NAMED, Outcome::rank), row.leader());
    let alike = row.running().all(|(_, outcome)| outcome.step.layout.gpus == best.layout.gpus);
    let place = if alike {
        format!("on {} GPUs{}, ", best.layout.gpus, row.described_without(&["gpus"]))
    } else {
        String::new()
    };
    if !best.fits() {
        let (least, usable) =
            (row.best(|outcome| outcome.step.memory.peak()).1.step.memory.peak(), best.usable_memory);
        return format!("{place}nothing fits: a GPU needs at least {least}, and has {usable}.");
    }
    let ties = |other: &Outcome| other.step.fits() && other.step.tokens_per_s() * TIE >= best.tokens_per_s();
    if podium.iter().all(|(_, other)| ties(other)) {
        let any = if podium.len() > 1 { " with any of them" } else { "" };
        return format!("{place}a step takes {}{any} ({}).", best.time, scaling(best));
    }
    let verdict = |&(position, Outcome { step, .. }): &(usize, &Outcome)| match step.fits() {
        true => format!("; {} takes {} ({})", names[position], step.time, scaling(step)),
        false => format!("; {} does not fit ({} a GPU)", names[position], step.memory.peak()),
    };
    let others: String = podium[1..].iter().map(verdict).collect();
    format!("{place}{} is fastest, at {} a step ({}){others}.", names[podium[0].0], best.time, scaling(best))
}

/// The last GPU count before the last row at which another alternative clearly leads.
fn change_of_leader(jobs: &[&Row<'_, Outcome>], names: &[String]) -> Option<String> {
    let (champion, _) = jobs.last()?.best(Outcome::rank);
    let is_beaten = |row: &&&Row<'_, Outcome>| {
        let own = row.outcomes[champion].map(|outcome| &outcome.step).filter(|step| step.fits());
        row.leader().fits() && own.is_none_or(|own| own.tokens_per_s() * TIE < row.leader().tokens_per_s())
    };
    let (position, Outcome { step, .. }) = jobs.iter().rfind(is_beaten)?.best(Outcome::rank);
    Some(format!(" On {} GPUs, {} leads.", step.layout.gpus, names[position]))
}

/// On a few GPUs people think in speed-ups, and on many in efficiency.
fn scaling(step: &StepEstimate) -> String {
    match (step.layout.gpus, step.scaling_efficiency()) {
        (gpus @ 2..=4, efficiency) => format!("{:.2}x one GPU", f64::from(gpus) * efficiency),
        (_, efficiency) => format!("{:.0}% scaling", 100.0 * efficiency),
    }
}

fn unfit(name: &str) -> String {
    format!("{name} (does not fit)")
}

/// Efficiency and throughput along GPU counts, for the steps that fit.
fn curves(jobs: &[&Row<'_, Outcome>], names: &[String]) -> Vec<Chart> {
    let [_, .., last] = jobs else { return Vec::new() };
    let chart = |what: &str, y: Axis, value: fn(&StepEstimate) -> f64| {
        let curve = |(position, name): (usize, &String)| {
            let steps = jobs.iter().filter_map(|row| row.outcomes[position]).map(|outcome| &outcome.step);
            let points =
                steps.filter(|step| step.fits()).map(|step| (f64::from(step.layout.gpus), value(step)));
            let curve = Series::line(name, points).sorted();
            if curve.line.is_empty() { Series::line(unfit(name), []) } else { curve }
        };
        let lines = Lines {
            x: Axis::new("GPUs", Scale::Count),
            y,
            series: names.iter().enumerate().map(curve).collect(),
        };
        Chart::new(
            format!("{what}: {}{}", last.model(), last.described_without(&["gpus"])),
            Plot::Lines(lines),
        )
    };
    let efficiency = Axis::new("Share of the throughput with free communication", Scale::Percent);
    vec![
        chart("Scaling efficiency", efficiency, StepEstimate::scaling_efficiency),
        chart("Throughput", Axis::new("Tokens a second", Scale::Log), StepEstimate::tokens_per_s),
    ]
}

/// The time and the memory of one row's steps.
fn bars(row: &Row<'_, Outcome>, names: &[String]) -> [Chart; 2] {
    let subject = format!("{}{}", row.model(), row.described_without(&[]));
    let steps: Vec<_> =
        row.running().map(|(position, outcome)| (names[position].clone(), &outcome.step)).collect();
    let bar = |(name, step): &(String, &StepEstimate)| {
        let name = if step.fits() { name.clone() } else { unfit(name) };
        (name, vec![step.compute.ms(), step.exposed_communication().ms()])
    };
    let times = Bars {
        axis: "Time of a step (ms)".to_owned(),
        parts: ["compute", "exposed communication"].map(str::to_owned).into(),
        bars: steps.iter().map(bar).collect(),
        limit: None,
    };
    [
        Chart::new(format!("Step time: {subject}"), Plot::Bars(times)),
        pictures::memory(&format!("Memory: {subject}"), &steps),
    ]
}
