//! A plan as JSON.

use serde_json::{Value, json};

use super::words::{bill_range, train_flags};
use super::{Deadline, Findings, answer};
use crate::cli::train::summary_json;
use crate::plan::{Bill, Budget, Curve, Effect, Growth, Point, Priced, Rival};
use crate::workload::StepEstimate;

pub fn json(findings: &Findings) -> Value {
    let (planner, budget) = (&findings.planner, &findings.budget);
    let candidates =
        findings.candidates.iter().map(|listed| candidate_json(&listed.estimate, &listed.bill, budget));
    let curve = |growth| {
        findings.curves.iter().find(|curve| curve.growth == growth).map(|curve| curve_json(curve, budget))
    };
    json!({
        "model": planner.model().name(),
        "gpus": planner.gpus(),
        "seq_len": planner.seq_len(),
        "global_batch": planner.global_batch(),
        "evaluated": findings.ranking.all().len(),
        "fitting": findings.ranking.fitting().len(),
        "candidates": candidates.collect::<Value>(),
        "simpler": findings.ranking.simpler().map(priced_json),
        "rivals": findings.rivals.iter().map(|rival| rival_json(rival, findings)).collect::<Value>(),
        "rounder_batch": findings.rounder_batch.as_ref().map(priced_json),
        "would_fit": findings.would_fit.as_ref().map(priced_json),
        "deadline": findings.deadline.as_ref().map(|deadline| deadline_json(deadline, budget)),
        "strong_scaling": curve(Growth::Strong),
        "weak_scaling": curve(Growth::Weak),
        "sensitivity": findings.effects.iter().map(|effect| effect_json(effect, findings)).collect::<Value>(),
    })
}

/// The fields of several objects as one. Of two with one name, the later stands.
fn merged<const N: usize>(objects: [Value; N]) -> Value {
    let fields = objects
        .into_iter()
        .filter_map(|object| if let Value::Object(fields) = object { Some(fields) } else { None });
    Value::Object(fields.flatten().collect())
}

/// The layout's options, what `train` reports of it, and the whole run if a budget was given.
pub fn candidate_json(estimate: &StepEstimate, bill: &Bill, budget: &Budget) -> Value {
    let [low, high] = bill_range(bill, estimate);
    let range = json!({"days_low": low.days(), "days_high": high.days(), "cost_low": low.cost, "cost_high": high.cost});
    let flags = json!({"train_flags": train_flags(&estimate.layout)});
    let range = if budget.is_stated() { range } else { Value::Null };
    merged([json!(estimate.layout), summary_json(estimate), flags, bill_json(bill, budget), range])
}

fn bill_json(bill: &Bill, budget: &Budget) -> Value {
    if !budget.is_stated() {
        return Value::Null;
    }
    let failures = bill.upkeep.map(|upkeep| {
        json!({"job_mtbf_s": upkeep.mtbf.0, "checkpoint_interval_s": upkeep.interval.0, "goodput": upkeep.goodput})
    });
    json!({"tokens": budget.billed_tokens().0, "days": bill.days(), "gpu_hours": bill.gpu_hours, "cost": bill.cost,
           "failures": failures})
}

fn priced_json(priced: &Priced) -> Value {
    let figures = json!({
        "global_batch": priced.layout.global_batch(),
        "step_ms": priced.time.ms(),
        "tokens_per_s": priced.tokens_per_s(),
        "peak_memory_bytes": priced.memory.0,
        "fits": priced.fits(),
    });
    merged([json!(priced.layout), figures])
}

fn point_json(point: &Point, budget: &Budget) -> Value {
    merged([priced_json(&point.best), bill_json(&point.bill, budget)])
}

fn rival_json(rival: &Rival, findings: &Findings) -> Value {
    json!({"kind": rival.kind, "reason": answer::reason(rival, findings), "best": rival.best().map(priced_json)})
}

fn deadline_json(deadline: &Deadline, budget: &Budget) -> Value {
    let point = |point: Option<&Point>| point.map(|point| point_json(point, budget));
    json!({
        "days": deadline.time.0 / 86_400.0,
        "fewest": point(deadline.fewest.as_ref().ok()),
        "safe": point(deadline.safe.as_ref()),
        "quickest": point(deadline.fewest.as_ref().err().and_then(Option::as_deref)),
    })
}

fn curve_json(curve: &Curve, budget: &Budget) -> Value {
    let point = |point| merged([point_json(point, budget), json!({"efficiency": curve.efficiency(point)})]);
    json!({
        "stops_paying_at_gpus": curve.knee().map(|(point, _)| point.gpus()),
        "points": curve.points.iter().map(point).collect::<Value>(),
    })
}

fn effect_json(effect: &Effect, findings: &Findings) -> Value {
    json!({
        "change": effect.change,
        "speedup": effect.speedup,
        "break_even_price": findings.budget.price.map(|price| price.0 * effect.speedup),
        "best": priced_json(&effect.best),
    })
}
