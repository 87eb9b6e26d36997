//! Works out a run's collective and layout from whatever its output shows.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::row::Row;
use super::scan::Block;
use crate::collective::Op;

/// The collective of a program such as `all_reduce_perf`, if ringcast models it.
pub fn named_op(program: &str) -> Option<Op> {
    let letters = program.to_lowercase().trim_end_matches("_perf").replace(['_', ' '], "");
    Op::ALL.iter().copied().find(|op| op.name().replace('-', "") == letters)
}

/// What a block's rows and device list say.
pub struct Clues<'a> {
    block: &'a Block,
    /// The largest size, whose figures have the most digits.
    row: &'a Row,
}

impl<'a> Clues<'a> {
    pub fn of(block: &'a Block) -> Option<Self> {
        Some(Self { block, row: block.rows.iter().max_by_key(|row| row.head.bytes)? })
    }

    /// The collectives that could have printed these rows.
    pub fn ops(&self) -> Vec<Op> {
        let possible: Vec<Op> = Op::ALL.iter().copied().filter(|op| self.allows(*op)).collect();
        let usual: Vec<Op> = possible.iter().copied().filter(|op| self.looks_like(*op)).collect();
        if usual.is_empty() { possible } else { usual }
    }

    /// Whether the arithmetic of the rows allows `op`.
    pub fn allows(&self, op: Op) -> bool {
        !self.possible_ranks(op).is_empty()
    }

    /// Whether the columns are filled as `op`'s program fills them.
    fn looks_like(&self, op: Op) -> bool {
        let Row { head, checked, .. } = self.row;
        let reduces = head.reduces == Some(true);
        let blank_redop = head.reduces.is_none() && self.block.redop_column == Some(true);
        let no_redop = head.reduces.is_none() && self.block.redop_column == Some(false);
        // Only the point-to-point programs leave their in-place results unchecked.
        let (half_checked, checked) = (*checked == Some((true, false)), *checked == Some((true, true)));
        match op {
            Op::AllReduce | Op::ReduceScatter => {
                reduces && !head.rooted && !half_checked && self.fits_devices(op)
            }
            Op::AllGather => !reduces && !head.rooted && !half_checked && !blank_redop,
            Op::AllToAll => !head.rooted && !checked && !no_redop && (!reduces || half_checked),
            Op::Broadcast => !reduces && head.rooted,
            Op::Reduce => reduces && head.rooted,
            Op::SendRecv => !head.rooted && !checked,
        }
    }

    fn fits_devices(&self, op: Op) -> bool {
        *self.possible_ranks(op).end() >= self.listed_ranks()
    }

    /// The rank counts for which `op` gives this `count` and this ratio of busbw to algbw.
    fn possible_ranks(&self, op: Op) -> RangeInclusive<u32> {
        let (least, most) = self.row.bus_factor;
        let shares = u32::try_from(self.row.head.shares).unwrap_or(0);
        let only_if = |holds: bool, first: u32, last: u32| first.max(1)..=if holds { last } else { 0 };
        match op {
            Op::AllGather | Op::ReduceScatter | Op::AllToAll => {
                only_if((least..=most).contains(&(1.0 - 1.0 / f64::from(shares))), shares, shares)
            }
            Op::AllReduce => {
                let ranks_at = |factor: f64| 2.0 / (2.0 - factor).max(0.0);
                only_if(shares == 1 && least < 2.0, ranks_at(least).ceil() as u32, ranks_at(most) as u32)
            }
            Op::Broadcast | Op::Reduce | Op::SendRecv => {
                only_if(shares == 1 && (least..=most).contains(&1.0), 1, u32::MAX)
            }
        }
    }

    /// One more than the highest rank listed, or zero.
    fn listed_ranks(&self) -> u32 {
        self.block.devices.iter().map(|device| device.rank + 1).max().unwrap_or(0)
    }

    fn lists_every_rank(&self, ranks: u32) -> bool {
        let listed: BTreeSet<u32> = self.block.devices.iter().map(|device| device.rank).collect();
        listed.len() == ranks as usize && self.listed_ranks() == ranks
    }

    /// The number of ranks, if the run was one of `ops` and they agree.
    pub fn ranks(&self, ops: &[Op]) -> Option<u32> {
        let ranks_for = |op: &Op| {
            let (possible, listed) = (self.possible_ranks(*op), self.listed_ranks());
            // A list is often cut short, so it counts only if it is whole or the rows bear it out.
            let is_borne_out = *possible.end() < listed.saturating_mul(2);
            if possible.start() == possible.end() {
                Some(*possible.start())
            } else {
                (possible.contains(&listed) && (is_borne_out || self.lists_every_rank(listed)))
                    .then_some(listed)
            }
        };
        let answers: BTreeSet<Option<u32>> = ops.iter().map(ranks_for).collect();
        answers.first().copied().filter(|_| answers.len() == 1).flatten()
    }

    /// The ranks on each host, if the list shows that.
    pub fn gpus_per_node(&self, ranks: u32) -> Option<u32> {
        let mut hosts: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
        for device in &self.block.devices {
            hosts.entry(&device.host).or_default().insert(device.rank);
        }
        let sizes: BTreeSet<usize> = hosts.values().map(BTreeSet::len).collect();
        let size = *sizes.first().filter(|_| sizes.len() == 1 && self.lists_every_rank(ranks))? as u32;
        ranks.is_multiple_of(size).then_some(size)
    }
}
