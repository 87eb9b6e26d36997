//! Reads what nccl-tests and rccl-tests print, however a launcher or a log has mangled it.

mod infer;
mod row;
mod scan;

use crate::collective::Op;
use crate::source::Source;
use crate::units::{Bytes, Time};
use infer::Clues;
pub use infer::named_op;
use scan::Block;

/// One sweep over sizes, with as much of its setting as the output shows.
#[derive(Clone, Debug, PartialEq)]
pub struct PerfRun {
    /// The collectives it could be. There is one, unless the output is old or cut short.
    pub ops: Vec<Op>,
    pub ranks: Option<u32>,
    pub gpus_per_node: Option<u32>,
    /// The GPU's name as its driver reports it.
    pub gpu: Option<String>,
    /// `NAME=value` for each variable that the log or the command line shows was set.
    pub env: Vec<String>,
    /// Out-of-place times in the order printed. Never empty, and no size or time is zero.
    pub points: Vec<(Bytes, Time)>,
    pub failure: Option<Failure>,
}

/// How a run went wrong, whatever its speed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Failure {
    WrongValues,
    /// It stopped with the error on this line.
    Aborted(usize),
}

/// The runs in a file, and what was wrong with it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PerfOutput {
    /// Each with the line of its first row.
    pub runs: Vec<(usize, PerfRun)>,
    pub warnings: Vec<String>,
}

impl PerfOutput {
    /// Finds the runs in any text. Other kinds of file have none.
    pub fn read(source: &Source) -> Self {
        let mut output = Self::default();
        for block in scan::blocks(&source.text) {
            let mut warn =
                |text: String| output.warnings.push(format!("{}:{}: {text}", source.name, block.line));
            let run = interpret(&block, &mut warn);
            output.runs.extend(run.map(|run| (block.line, run)));
        }
        output
    }
}

fn interpret(block: &Block, warn: &mut impl FnMut(String)) -> Option<PerfRun> {
    if block.devices.iter().any(|device| device.group > 0) {
        warn("left out a run that NCCL_TESTS_SPLIT divided into groups".into());
        return None;
    }
    let Some(clues) = Clues::of(block) else {
        warn(
            "left out a run with no row whose time gives its algbw; it was cut off, or made with `-C 1`"
                .into(),
        );
        return None;
    };
    let ops = possible_ops(block, &clues, warn)?;
    if block.unfinished > 0 {
        warn(format!(
            "left out {} of this run's rows: their timings are missing or garbled",
            block.unfinished
        ));
    }
    let is_wrong = block.has_wrong_values || block.rows.iter().any(|row| row.wrong);
    if is_wrong {
        warn("this run computed wrong values, so the machine or its NCCL is faulty".into());
    }
    let ranks = clues.ranks(&ops);
    Some(PerfRun {
        ops,
        ranks,
        gpus_per_node: ranks.and_then(|ranks| clues.gpus_per_node(ranks)),
        gpu: block.devices.iter().map(|device| device.model.clone()).find(|model| !model.is_empty()),
        env: block.env.iter().cloned().collect(),
        points: block.rows.iter().map(|row| (row.head.bytes, row.time)).collect(),
        failure: is_wrong.then_some(Failure::WrongValues).or(block.aborted.map(Failure::Aborted)),
    })
}

/// The program's own name settles the collective, unless the figures contradict it.
fn possible_ops(block: &Block, clues: &Clues<'_>, warn: &mut impl FnMut(String)) -> Option<Vec<Op>> {
    let ops = clues.ops();
    match block.program.as_deref().map(|program| (program, named_op(program))) {
        Some((_, Some(op))) if clues.allows(op) => return Some(vec![op]),
        Some((program, None)) if UNMODELLED.contains(&program) => {
            warn(format!("left out a run of {program}_perf, a collective that ringcast does not model"));
            return None;
        }
        _ if ops.is_empty() => warn("left out a run whose count and busbw fit no collective".into()),
        Some((_, Some(op))) => {
            warn(format!("this run is labelled {op}, but its count and busbw are not those of {op}"))
        }
        _ => {}
    }
    (!ops.is_empty()).then_some(ops)
}

const UNMODELLED: [&str; 4] = ["alltoallv", "gather", "hypercube", "scatter"];

#[cfg(test)]
mod tests;
