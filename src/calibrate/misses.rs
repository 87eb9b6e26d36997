//! Summaries of how far predictions miss.

use std::collections::BTreeMap;

use statrs::distribution::{ContinuousCDF, Normal};
use statrs::statistics::{Data, Median, OrderStatistics};

use super::series::Observation;
use crate::catalog::{ConstantId, Constants};

/// The model's own error for each kind of point that `constants` miss by more than is usual: halfway,
/// in variance, to the normal distribution with the same 90% interval as the misses.
pub fn raised_scatters<'a>(
    points: impl Iterator<Item = &'a Observation<'a>>,
    constants: &Constants,
) -> Vec<(ConstantId, f64)> {
    let mut misses: BTreeMap<ConstantId, Vec<f64>> = BTreeMap::new();
    for (id, point) in points.filter_map(|point| Some((point.scatter?, point))) {
        misses.entry(id).or_default().push((point.predicted(constants) / point.measured).ln().abs());
    }
    let raised = |(id, misses): (ConstantId, Vec<f64>)| {
        let seen = Data::new(misses).percentile(90) / Normal::standard().inverse_cdf(0.95);
        let usual = constants.in_own_unit(id);
        (seen.is_finite() && seen > usual).then(|| (id, seen.hypot(usual) / std::f64::consts::SQRT_2))
    };
    misses.into_iter().filter_map(raised).collect()
}

/// The median of the errors' sizes.
pub fn median_error(errors: impl IntoIterator<Item = f64>) -> f64 {
    Data::new(errors.into_iter().map(f64::abs).collect::<Vec<_>>()).median()
}

/// The median and 90th percentile of the errors' sizes, with every group weighing the same.
pub fn error_quantiles<K: Ord>(errors: impl IntoIterator<Item = (K, f64)>) -> [f64; 2] {
    let mut groups: BTreeMap<K, Vec<f64>> = BTreeMap::new();
    errors.into_iter().for_each(|(group, error)| groups.entry(group).or_default().push(error.abs()));
    let mut weighted: Vec<(f64, f64)> = Vec::new();
    for own in groups.values() {
        weighted.extend(own.iter().map(|error| (*error, 1.0 / (own.len() * groups.len()) as f64)));
    }
    weighted.sort_by(|a, b| a.0.total_cmp(&b.0));
    [0.5, 0.9].map(|mut share: f64| {
        let reached = |(_, weight): &&(f64, f64)| {
            share -= weight;
            share <= 1e-9
        };
        weighted.iter().find(reached).map_or(0.0, |(error, _)| *error)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_with_many_points_weighs_no_more_than_one_with_few() {
        let many = (0..98).map(|_| ("many", 0.01));
        assert_eq!(error_quantiles(many.chain([("one", -0.2), ("other", 0.3)])), [0.2, 0.3]);
    }
}
