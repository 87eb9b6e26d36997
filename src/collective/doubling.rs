//! Algorithms of log N steps, in which the distance between partners doubles.
//!
//! Where N is not a power of two, the first ranks pair up beforehand and one of each pair sits
//! out (Thakur, Rabenseifner and Gropp, 2005).

use std::ops::Range;

use super::direct::own_shares;
use super::schedule::along;
use super::{Flow, Op, Pacing, Part, Pattern, Phase, Rank, Schedule, Transfer};

/// The power of two of ranks that take part.
struct Players {
    count: u32,
    /// Players that also stand for the rank after theirs.
    paired: u32,
}

impl Players {
    fn of(ranks: u32) -> Self {
        let count = 1 << ranks.ilog2();
        Self { count, paired: ranks - count }
    }

    fn rank(&self, player: u32) -> Rank {
        player + player.min(self.paired)
    }

    /// A step between each paired player and the rank it stands for.
    fn pairs(&self, flow: Flow, adds: bool, chunks: impl Fn(u32) -> Range<u32>) -> Phase {
        let transfer = |player| Transfer { adds, ..along(2 * player, 2 * player + 1, chunks(player), flow) };
        Phase::of(
            if flow == Flow::Reduce { "pair up" } else { "return to the pairs" },
            Pattern::Moves((0..self.paired).map(transfer).collect()),
        )
    }

    /// A step in which each player sends `chunks(player)` to the one that differs in bit `level`.
    fn swap(&self, name: &'static str, level: u32, flow: Flow, chunks: impl Fn(u32) -> Range<u32>) -> Phase {
        let transfer =
            |player| Transfer::new(self.rank(player), self.rank(player ^ (1 << level)), chunks(player), flow);
        Phase::of(name, Pattern::Moves((0..self.count).map(transfer).collect()))
    }
}

/// Sends S/2, S/4, ... then the same in reverse: a ring's bytes in 2 log N steps. The largest
/// messages go to the nearest ranks, so chunks are laid out in bit-reversed order of players.
pub(super) fn halving_doubling(op: Op, ranks: u32) -> Schedule {
    let players = Players::of(ranks);
    let levels = players.count.ilog2();
    let slot = |player: u32| player.reverse_bits().checked_shr(32 - levels).unwrap_or(0);
    let size = |player: u32| 1 + u32::from(op.is_sharded() && player < players.paired);
    let ends = (0..players.count).scan(0, |end, at| Some(*end + size(slot(at))).inspect(|next| *end = *next));
    let starts: Vec<u32> = [0].into_iter().chain(ends).collect();
    let kept_after = |player: u32, level: u32| {
        let width = players.count >> (level + 1);
        let first = slot(player) / width * width;
        starts[first as usize]..starts[(first + width) as usize]
    };
    let own = |player: u32, second: u32| {
        starts[slot(player) as usize] + second..starts[slot(player) as usize] + second + 1
    };
    let chunks = starts[players.count as usize];

    let mut phases =
        vec![players.pairs(Flow::Reduce, op.reduces(), |player| {
            if op.reduces() { 0..chunks } else { own(player, 1) }
        })];
    if op.reduces() {
        phases.extend((0..levels).map(|level| {
            players.swap("halve", level, Flow::Reduce, |player| kept_after(player ^ (1 << level), level))
        }));
    }
    if op != Op::ReduceScatter {
        phases.extend(
            (0..levels)
                .rev()
                .map(|level| players.swap("double", level, Flow::Spread, |player| kept_after(player, level))),
        );
    }
    phases.push(players.pairs(Flow::Spread, false, |player| {
        if op == Op::ReduceScatter { own(player, 1) } else { 0..chunks }
    }));
    let homes = (0..players.count).flat_map(|player| (0..size(player)).map(move |second| (player, second)));
    let homes = homes
        .map(|(player, second)| Part { rank: players.rank(player) + second, chunks: own(player, second) });
    Schedule { homes: vec![homes.collect()], ..Schedule::simple(op, ranks, chunks, Pacing::LockStep, phases) }
}

/// Sends the whole buffer log N times: the fewest steps an all-reduce can take between pairs.
pub(super) fn recursive_doubling(ranks: u32) -> Schedule {
    let players = Players::of(ranks);
    let mut phases = vec![players.pairs(Flow::Reduce, true, |_| 0..1)];
    phases.extend(
        (0..players.count.ilog2()).map(|level| players.swap("swap and add", level, Flow::Reduce, |_| 0..1)),
    );
    phases.push(players.pairs(Flow::Spread, false, |_| 0..1));
    Schedule::simple(Op::AllReduce, ranks, 1, Pacing::LockStep, phases)
}

/// 1, 2, 4, ... while below `ranks`.
fn distances(ranks: u32) -> impl DoubleEndedIterator<Item = u32> {
    (0..ranks.next_power_of_two().ilog2()).map(|level| 1 << level)
}

pub(super) fn binomial(op: Op, ranks: u32) -> Schedule {
    let step = |flow: Flow, distance: u32| {
        let parents = (0..ranks - distance).step_by(2 * distance as usize);
        let moves = parents.map(|parent| along(parent, parent + distance, 0..1, flow));
        Phase::of(if flow == Flow::Reduce { "reduce" } else { "broadcast" }, Pattern::Moves(moves.collect()))
    };
    let phases = op.flows().iter().flat_map(|&flow| match flow {
        Flow::Reduce => distances(ranks).map(|distance| step(flow, distance)).collect::<Vec<_>>(),
        Flow::Spread => distances(ranks).rev().map(|distance| step(flow, distance)).collect(),
    });
    Schedule::simple(op, ranks, 1, Pacing::LockStep, phases.collect())
}

/// Bruck's all-gather: a rank that has the `d` shares from its own on sends them to the rank `d`
/// before it. Reduce-scatter is the same, backwards.
pub(super) fn pat(op: Op, ranks: u32) -> Schedule {
    let flow = op.flows()[0];
    let step = |distance: u32| {
        let moves = (0..ranks).flat_map(|rank| {
            let end = rank + distance.min(ranks - distance);
            let wrapped = [rank..end.min(ranks), 0..end.saturating_sub(ranks)]
                .into_iter()
                .filter(|chunks| !chunks.is_empty());
            wrapped.map(move |chunks| along(rank, (rank + ranks - distance) % ranks, chunks, flow))
        });
        Phase::of(op.name(), Pattern::Moves(moves.collect()))
    };
    let mut phases: Vec<Phase> = distances(ranks).map(step).collect();
    if flow == Flow::Reduce {
        phases.reverse();
    }
    Schedule {
        homes: vec![own_shares(ranks)],
        ..Schedule::simple(op, ranks, ranks, Pacing::Pipelined, phases)
    }
}
