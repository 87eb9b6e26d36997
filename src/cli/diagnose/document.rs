//! A diagnosis as a person reads it: the verdict, the causes, then what to do next.

use crate::diagnose::{Ambiguity, Cause, Comparison, Diagnosis, Standing, Verdict};
use crate::report::{Axis, Cell, Chart, Document, Lines, Plot, Scale, Series, Table, cells};
use crate::units::{Bytes, Rate};

/// How many causes that the files do not show are written out in full.
const LIKELIEST: usize = 3;

pub fn document(diagnosis: &Diagnosis, after: Option<&Comparison>) -> Document {
    let mut document = Document::new(title(diagnosis));
    verdict(diagnosis, &mut document);
    if let Some(after) = after {
        comparison(after, &mut document);
    }
    runs(diagnosis, &mut document);
    causes(&diagnosis.causes, &mut document);
    if let Some(ambiguity) = &diagnosis.ambiguity {
        rivals(ambiguity, &diagnosis.causes, &mut document);
    }
    advice(diagnosis, &mut document);
    sweep(diagnosis, after, &mut document);
    diagnosis.assumed.iter().for_each(|text| _ = document.assumption(text));
    document
}

fn title(diagnosis: &Diagnosis) -> String {
    let Diagnosis { op, bytes, gpu: Some(gpu), ranks: Some(ranks), nodes: Some(nodes), .. } = diagnosis
    else {
        return "Diagnosis".to_owned();
    };
    let place = if *nodes == 1 { "one node".to_owned() } else { format!("{nodes} nodes") };
    format!("Diagnosis: {op} of {} on {ranks} x {gpu}, {place}", Bytes(*bytes))
}

/// What the simulation of a cause says, if there was one.
fn simulated(cause: &Cause) -> Option<String> {
    const NOTICEABLE: f64 = 1.05;
    let (with, after, gain) = (cause.busbw_with_fault_gb_s?, cause.busbw_after_fix_gb_s?, cause.gain?);
    Some(if gain < NOTICEABLE {
        "no gain on the machine as described; the real one may differ, so try it".to_owned()
    } else {
        format!("{} with it, {} without: a gain of {gain:.1}x", rate(with), rate(after))
    })
}

fn rate(gb_s: f64) -> Rate {
    Rate::from_gb_s(gb_s)
}

fn verdict(diagnosis: &Diagnosis, document: &mut Document) {
    let figures = match (diagnosis.measured_busbw_gb_s, diagnosis.expected_busbw_gb_s) {
        (Some(measured), Some(expected)) => {
            let share = 100.0 * measured / expected;
            format!(
                "Bus bandwidth is {}, {share:.0}% of the {} that this hardware should give.",
                rate(measured),
                rate(expected)
            )
        }
        (None, Some(expected)) => format!(
            "This hardware should give {} of bus bandwidth. No measurement was given.",
            rate(expected)
        ),
        (Some(measured), None) => format!(
            "Bus bandwidth is {}, but nothing says on what hardware: pass --gpu or --topology.",
            rate(measured)
        ),
        (None, None) => "Neither a measurement nor the hardware was given.".to_owned(),
    };
    let reason = diagnosis.reason.as_ref().map_or(String::new(), |reason| format!(" {reason}"));
    document.answer(format!("{}. {figures}{reason}", diagnosis.verdict.name().to_uppercase()));
    if let Some(first) = diagnosis.causes.first().filter(|_| diagnosis.verdict != Verdict::Healthy) {
        let lead =
            if first.standing == Standing::Shown { "The files show why" } else { "The likeliest cause" };
        let left = first.busbw_with_fault_gb_s.zip(diagnosis.measured_busbw_gb_s);
        let is_partial = left.is_some_and(|(simulated, measured)| measured < 0.5 * simulated);
        let rest = if is_partial { " In simulation it explains only part of the shortfall." } else { "" };
        document.answer(format!("{lead}: {}.{rest}", first.id));
    }
    if let Some((low, high)) = diagnosis.expected_low_gb_s.zip(diagnosis.expected_high_gb_s) {
        document.fact("Expected, 90% interval", format!("{} to {}", rate(low), rate(high)));
    }
    if let Some((line, of)) = diagnosis.line_rate_gb_s.zip(diagnosis.line_rate_of) {
        document.fact("Line rate, one way", format!("{} ({of})", rate(line)));
    }
    if let Some(share) = diagnosis.share_of_line_rate {
        let rule = "for large messages, 70 to 80% is usually healthy and 30% or less faulty";
        document.fact("Share of line rate", format!("{:.0}% ({rule})", 100.0 * share));
    }
    diagnosis.run.iter().for_each(|run| _ = document.fact("Run", run));
}

fn comparison(after: &Comparison, document: &mut Document) {
    let measured = after.measured_busbw_gb_s.map_or(String::new(), |gb_s| format!(", at {}", rate(gb_s)));
    let gain = after.gain.map_or(String::new(), |gain| format!(" and {gain:.2} times as fast"));
    document.answer(format!("After the change it is {}{measured}{gain}.", after.verdict));
    let mut table = Table::new(["Size", "Before", "After", "Gain"]);
    for size in &after.sizes[after.sizes.len().saturating_sub(12)..] {
        let (before, after) = (size.before_busbw_gb_s, size.after_busbw_gb_s);
        table.row(cells![Bytes(size.bytes), rate(before), rate(after), Cell::ratio(after / before)]);
    }
    document.section("Before and after");
    if !after.sizes.is_empty() {
        document.table(table);
    }
    let causes = [("Resolved", &after.resolved), ("Still shown", &after.remaining)];
    let causes = causes
        .into_iter()
        .filter(|(_, ids)| !ids.is_empty())
        .map(|(state, ids)| format!("{state}: {}", ids.join(", ")));
    document.list(after.changes.iter().cloned().chain(causes));
}

fn runs(diagnosis: &Diagnosis, document: &mut Document) {
    if diagnosis.runs.len() < 2 {
        return;
    }
    let mut table = Table::new(["Run", "Operation", "Ranks", "Size", "Measured", "Expected", "Verdict"]);
    for run in &diagnosis.runs {
        let (measured, expected) =
            (run.point.measured_busbw_gb_s, diagnosis.gpu.as_ref().map(|_| run.point.expected_busbw_gb_s));
        table.row(cells![
            run.run.as_str(),
            run.op.name(),
            run.ranks,
            Bytes(run.point.bytes),
            measured.map(rate),
            expected.map(rate),
            run.verdict.name()
        ]);
    }
    document.section("Every run, of which the worst is judged here").table(table);
}

fn causes(causes: &[Cause], document: &mut Document) {
    let shown = causes.iter().filter(|cause| cause.standing == Standing::Shown).count();
    let (likeliest, others) = causes.split_at(if shown > 0 { shown } else { LIKELIEST.min(causes.len()) });
    for (cause, number) in likeliest.iter().zip(1..) {
        document.section(format!("{number}. {} ({}, {})", cause.title, cause.id, cause.standing));
        document.fact("Evidence", &cause.evidence);
        if cause.standing != Standing::Shown {
            document.fact("Check", cause.check);
        }
        document.fact("Fix", cause.fix);
        simulated(cause).into_iter().for_each(|text| _ = document.fact("Simulated", text));
    }
    if !others.is_empty() {
        let mut table = Table::new(["Cause", "Evidence", "Would give", "Check"]);
        for cause in others {
            table.row(cells![
                cause.id,
                cause.standing.name(),
                cause.busbw_with_fault_gb_s.map(rate),
                cause.check
            ]);
        }
        document.section("Not ruled out").table(table);
    }
}

fn rivals(ambiguity: &Ambiguity, causes: &[Cause], document: &mut Document) {
    let list = ambiguity.causes.join(", ");
    document.section("Telling them apart");
    let Some(variable) = &ambiguity.rerun_with else {
        document.paragraph(format!("The evidence cannot separate {list}. The check given for each can."));
        return;
    };
    document.paragraph(format!(
        "The evidence cannot separate {list}. Run each one's check, or run the test again with {variable}:"
    ));
    let mut table = Table::new(["If the cause is", "The new run gives", "Check"]);
    for (id, predicted) in ambiguity.causes.iter().zip(&ambiguity.predicted_busbw_gb_s) {
        table.row(cells![
            *id,
            predicted.map(rate),
            causes.iter().find(|cause| cause.id == *id).map(|cause| cause.check)
        ]);
    }
    document.table(table);
}

fn advice(diagnosis: &Diagnosis, document: &mut Document) {
    if !diagnosis.false_alarms.is_empty() {
        document.section("False alarms").list(diagnosis.false_alarms.iter().map(|alarm| &alarm.text));
    }
    if !diagnosis.tuning.is_empty() {
        let tips = diagnosis.tuning.iter().map(|tip| format!("{} {}.", tip.setting, tip.effect));
        document.section("Worth trying on this hardware (De Sensi et al., SC24)").list(tips);
    }
    if !diagnosis.collect.is_empty() {
        document
            .section("To be surer, collect these and pass them in")
            .preformatted(format!("  {}", diagnosis.collect.join("\n  ")));
    }
}

fn sweep(diagnosis: &Diagnosis, after: Option<&Comparison>, document: &mut Document) {
    if diagnosis.sizes.len() < 2 {
        return;
    }
    let sizes = || diagnosis.sizes.iter().map(|point| (point.bytes as f64, point));
    let expected = Series {
        band: sizes().map(|(x, point)| (x, point.expected_low_gb_s, point.expected_high_gb_s)).collect(),
        ..Series::line("Expected", sizes().map(|(x, point)| (x, point.expected_busbw_gb_s)))
    };
    let points = |name: &str, measured| Series { measured, ..Series::line(name, []) };
    let measured =
        points("Measured", sizes().filter_map(|(x, point)| Some((x, point.measured_busbw_gb_s?))).collect());
    let later = after.map(|after| {
        points("After", after.sizes.iter().map(|size| (size.bytes as f64, size.after_busbw_gb_s)).collect())
    });
    let lines = Lines {
        x: Axis::new("Message size", Scale::Bytes),
        y: Axis::new("Bus bandwidth (GB/s)", Scale::Linear),
        series: [expected, measured].into_iter().chain(later).collect(),
    };
    document.chart(Chart::new("Measured against expected", Plot::Lines(lines)));
}
