//! A schedule run on symbols: for each chunk, whose data every rank holds.

use std::collections::BTreeMap;

use super::{Endpoint, Op, Rank, Schedule, Step};

/// The ranks whose data has been added into each chunk, sorted, with any counted twice repeated.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Holdings(BTreeMap<(Endpoint, u32), Vec<Rank>>);

impl Holdings {
    pub fn at_start(schedule: &Schedule) -> Self {
        let Schedule { op, ranks, chunks, .. } = *schedule;
        let own: Vec<(Rank, u32)> = match op {
            Op::AllReduce | Op::ReduceScatter | Op::Reduce => everywhere(schedule).collect(),
            Op::AllGather => homes(schedule).collect(),
            Op::Broadcast => (0..chunks).map(|chunk| (0, chunk)).collect(),
            Op::AllToAll | Op::SendRecv => (0..ranks * chunks).map(|chunk| (chunk / chunks, chunk)).collect(),
        };
        Self(own.into_iter().map(|(rank, chunk)| ((Endpoint::Rank(rank), chunk), vec![rank])).collect())
    }

    /// Whose data `holder` has in a chunk; empty if it does not have the chunk.
    pub fn get(&self, holder: Endpoint, chunk: u32) -> &[Rank] {
        self.0.get(&(holder, chunk)).map_or(&[], Vec::as_slice)
    }

    /// Carries out a step: every transfer sends what its sender held before the step.
    pub fn apply(&mut self, step: &Step) {
        let sent = step
            .transfers
            .iter()
            .flat_map(|transfer| transfer.chunks.clone().map(move |chunk| (transfer, chunk)));
        let sent: Vec<_> = sent
            .map(|(transfer, chunk)| (transfer, chunk, self.get(transfer.from, chunk).to_vec()))
            .collect();
        for (transfer, chunk, data) in sent {
            let held = self.0.entry((transfer.to, chunk)).or_default();
            if !transfer.adds {
                held.clear();
            }
            held.extend(data);
            held.sort_unstable();
        }
    }

    /// What the collective promises: each rank, chunk and the data that must end up there.
    pub fn promised(schedule: &Schedule) -> Vec<(Rank, u32, Vec<Rank>)> {
        let Schedule { op, ranks, chunks, .. } = *schedule;
        let summed = |(rank, chunk)| (rank, chunk, (0..ranks).collect());
        match op {
            Op::AllReduce => everywhere(schedule).map(summed).collect(),
            Op::ReduceScatter => homes(schedule).map(summed).collect(),
            Op::Reduce => (0..chunks).map(|chunk| summed((0, chunk))).collect(),
            Op::AllGather => homes(schedule)
                .flat_map(|(home, chunk)| (0..ranks).map(move |rank| (rank, chunk, vec![home])))
                .collect(),
            Op::Broadcast => everywhere(schedule).map(|(rank, chunk)| (rank, chunk, vec![0])).collect(),
            Op::AllToAll => {
                (0..ranks * ranks).map(|chunk| (chunk % ranks, chunk, vec![chunk / ranks])).collect()
            }
            Op::SendRecv => (0..ranks).map(|rank| ((rank + 1) % ranks, rank, vec![rank])).collect(),
        }
    }
}

fn everywhere(schedule: &Schedule) -> impl Iterator<Item = (Rank, u32)> {
    (0..schedule.ranks).flat_map(|rank| (0..schedule.chunks).map(move |chunk| (rank, chunk)))
}

fn homes(schedule: &Schedule) -> impl Iterator<Item = (Rank, u32)> {
    let parts = schedule.homes.iter().flat_map(|parts| parts.iter());
    parts.flat_map(|part| part.chunks.clone().map(|chunk| (part.rank, chunk)))
}
