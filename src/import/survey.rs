//! A collection of sweeps from many clusters: one table that lists them, and one of their points.

use std::collections::BTreeMap;

use super::csv_table::{CsvRow, CsvTable};
use super::measurements::{Sweep, read_point, read_setting};
use crate::error::{Error, Result};
use crate::source::Source;

/// A sweep to fit. Its `origin` is its `case`.
pub struct Surveyed {
    pub sweep: Sweep,
    /// Whether it counts in the errors that are reported.
    pub is_graded: bool,
}

/// The sweeps of each cluster, by its name. Where the list has a `use` column, those marked
/// `graded` are taken, and beside them the lone nodes marked `same-node`, whose health is unknown.
pub fn read_survey(sweeps: &Source, points: &Source) -> Result<BTreeMap<String, Vec<Surveyed>>> {
    let name =
        |row: CsvRow<'_>, column| row.need(column, |row, column| Ok(row.text(column).map(str::to_owned)));
    let mut cases: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for row in CsvTable::read(points, &["case", "bytes", "time_us"])?.rows() {
        cases.entry(name(row, "case")?).or_default().push(read_point(row)?);
    }
    let mut clusters: BTreeMap<String, Vec<Surveyed>> = BTreeMap::new();
    let list = CsvTable::read(sweeps, &["case", "cluster", "op", "nodes", "gpus_per_node"])?;
    for row in list.rows() {
        let is_marked = |mark: &str| row.text("use").is_none_or(|used| used.eq_ignore_ascii_case(mark));
        let is_graded = is_marked("graded");
        if !(is_graded || is_marked("same-node") && row.count("nodes")? == Some(1)) {
            continue;
        }
        let case = name(row, "case")?;
        let absent =
            || Error::new(format!("{} has no points for this case, or it is listed twice", points.name));
        let points =
            cases.remove(&case).ok_or_else(|| row.blame(absent().fix("add them, or remove the row")))?;
        let sweep = Sweep { points, origin: case, ..read_setting(row, &sweeps.name)? };
        clusters.entry(name(row, "cluster")?).or_default().push(Surveyed { sweep, is_graded });
    }
    if !clusters.values().flatten().any(|surveyed| surveyed.is_graded) {
        return Err(Error::new("no sweep is marked `graded`")
            .fix("mark some in column `use`")
            .origin(&sweeps.name));
    }
    Ok(clusters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_ungraded_sweep_is_taken_if_it_is_on_one_node_however_that_is_written() {
        let sweeps = "case,cluster,op,nodes,gpus_per_node,use\n\
            a,c,reduce,2,8,graded\nb,c,reduce,1.0,8,same-node\nc,c,reduce,2,8,same-node\nd,c,reduce,1,8,no\n";
        let points = "case,bytes,time_us\na,8,30\nb,8,30\nc,8,30\nd,8,30\n";
        let read =
            read_survey(&Source::new("sweeps.csv", sweeps), &Source::new("points.csv", points)).unwrap();
        let taken: Vec<_> = read["c"].iter().map(|it| (it.sweep.origin.as_str(), it.is_graded)).collect();
        assert_eq!(taken, [("a", true), ("b", false)]);
    }
}
