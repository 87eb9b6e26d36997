//! A step's timeline written out span by span, and as a Chrome trace.

use serde_json::{Value, json};

use super::Step;
use super::clock::{Activity, Cost, Direction, Lane, MOST_SPANS};
use super::model::Part;
use super::prices::{Network, Prices};
use crate::catalog::Constants;
use crate::error::{Error, Result};
use crate::units::{Bytes, Time};

const LANES: [(Lane, &str); 4] = [
    (Lane::Compute, "compute"),
    (Lane::Model, "model parallel"),
    (Lane::Shards, "data parallel"),
    (Lane::Replicas, "across replicas"),
];

/// A stretch of one of rank 0's streams.
#[derive(Clone, Debug, PartialEq)]
pub struct TraceSpan {
    pub lane: &'static str,
    /// `forward`, `backward`, `optimizer`, `waiting`, or a collective's name.
    pub kind: &'static str,
    pub name: String,
    pub start: Time,
    pub end: Time,
    /// A collective's size and ranks.
    pub call: Option<(Bytes, u32)>,
}

impl Step {
    /// Rank 0's whole step.
    pub fn trace(&self, constants: &Constants) -> Result<Vec<TraceSpan>> {
        let clock = Prices::new(self, constants, Network::Real).run(true);
        if !clock.is_recording() {
            let error = Error::new(format!("the timeline has more than {MOST_SPANS} spans"));
            return Err(error.fix("trace a step with fewer micro-batches").key("trace"));
        }
        let spans = clock.spans.iter().map(|span| {
            let (kind, name, call) = self.describe(span.activity);
            let lane = LANES.iter().find(|lane| lane.0 == span.lane).map_or("", |lane| lane.1);
            TraceSpan { lane, kind, name, start: Time(span.start), end: Time(span.end), call }
        });
        Ok(spans.collect())
    }

    fn describe(&self, activity: Activity) -> (&'static str, String, Option<(Bytes, u32)>) {
        match activity {
            Activity::Pass(part, direction) => {
                let kind = if direction == Direction::Forward { "forward" } else { "backward" };
                let part = match part {
                    Part::Embedding => "embedding",
                    Part::Dense => "layer",
                    Part::Sparse => "expert layer",
                    Part::Head => "head and loss",
                };
                (kind, format!("{part} {kind}"), None)
            }
            Activity::Call(id) => {
                let call = &self.traffic.calls[id.0];
                (call.op.name(), format!("{} {}", call.op, call.bytes), Some((call.bytes, call.ranks)))
            }
            Activity::Other(Cost::Optimizer) => ("optimizer", "optimizer".into(), None),
            Activity::Other(cost) => ("waiting", cost.label().into(), None),
        }
    }
}

/// The Trace Event JSON that Perfetto and `chrome://tracing` open.
pub fn chrome_trace(spans: &[TraceSpan]) -> String {
    let thread = |lane: &str| 1 + LANES.iter().take_while(|known| known.1 != lane).count();
    let named = |what: &str, tid: usize, name: &str| json!({"ph": "M", "name": what, "pid": 1, "tid": tid, "args": {"name": name}});
    let used = LANES.iter().map(|lane| lane.1).filter(|&lane| spans.iter().any(|span| span.lane == lane));
    let names = used.map(|lane| named("thread_name", thread(lane), lane));
    let events = spans.iter().filter_map(|span| {
        // Viewers drop a span that overlaps its neighbour, so both ends are whole microseconds.
        let (start, end) = (span.start.us().round() as u64, span.end.us().round() as u64);
        let args = span.call.map_or(json!({}), |(bytes, ranks)| json!({"bytes": bytes.0, "ranks": ranks}));
        (end > start).then(|| {
            json!({"ph": "X", "name": span.name, "cat": span.kind, "pid": 1, "tid": thread(span.lane),
                   "ts": start, "dur": end - start, "args": args})
        })
    });
    let all = std::iter::once(named("process_name", 0, "rank 0")).chain(names).chain(events);
    let lines: Vec<String> = all.map(|event: Value| event.to_string()).collect();
    format!("{{\"displayTimeUnit\": \"ms\", \"traceEvents\": [\n{}\n]}}\n", lines.join(",\n"))
}
