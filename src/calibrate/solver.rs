//! Finds the likeliest constants, given measurements and a log-normal prior on each.
//!
//! The unknowns are the constants' logarithms, in standard deviations from their priors. Thousands
//! of sparse equations are summed into normal equations, and Levenberg-Marquardt is handed the
//! square root of those: a problem with the same cost, gradient and curvature, and one row for
//! each unknown.

use std::collections::{BTreeMap, BTreeSet};

use levenberg_marquardt::{LeastSquaresProblem, LevenbergMarquardt};
use nalgebra::{Cholesky, DMatrix, DVector, Dyn, Owned};
use rayon::prelude::*;

use super::series::{Equation, Series};
use crate::catalog::{ConstantId, Constants};

const MOST_STEPS: usize = 40;
/// The search ends when a step changes the cost by less than this share.
const TOLERANCE: f64 = 2e-4;
/// The width, in log value, over which a constant eases into its ceiling.
const CEILING_EASE: f64 = 0.005;
/// No constant moves further than this from its prior, in log value.
const FURTHEST: f64 = 12.0;

/// What is believed of a constant before the fit, in the unit of its definition.
#[derive(Clone, Copy, Debug)]
pub struct Prior {
    pub median: f64,
    /// The standard deviation of the logarithm. Zero holds the constant fixed.
    pub spread: f64,
}

/// The outcome of a fit.
#[derive(Clone, Debug)]
pub struct Fit {
    /// The likeliest values, with the posterior covariance of those in `fitted`.
    pub constants: Constants,
    /// The constants that the measurements depend on.
    pub fitted: Vec<ConstantId>,
}

/// Fits every constant that `series` depend on and `prior` leaves free. The search begins at
/// `start`, which also supplies all other constants.
pub fn fit(series: &[&Series<'_>], start: &Constants, prior: impl Fn(ConstantId) -> Prior) -> Fit {
    let mut constants = start.clone();
    let mut free = BTreeSet::new();
    let mut equations = equations_at(series, start);
    // When the bottleneck moves, constants that had no effect begin to have one.
    loop {
        let before = free.len();
        free.extend(free_in(&equations, &prior));
        let unknowns = Unknowns::new(free.iter().map(|&id| (id, prior(id))));
        if free.len() == before {
            return unknowns.posterior(&equations, constants);
        }
        let best = Search::run(series, &unknowns, &constants);
        (constants, equations) = (best.constants, best.equations);
    }
}

/// The covariance that `series` would leave, if `constants` were their best fit.
pub fn assess(series: &[&Series<'_>], constants: &Constants, prior: impl Fn(ConstantId) -> Prior) -> Fit {
    let equations = equations_at(series, constants);
    let unknowns = Unknowns::new(free_in(&equations, &prior).into_iter().map(|id| (id, prior(id))));
    unknowns.posterior(&equations, constants.clone())
}

fn free_in(equations: &[Equation], prior: &impl Fn(ConstantId) -> Prior) -> BTreeSet<ConstantId> {
    let mut used = BTreeSet::new();
    used.extend(equations.iter().flat_map(|(_, slopes)| slopes).map(|(id, _)| *id));
    used.retain(|id| prior(*id).spread > 0.0);
    used
}

fn equations_at(series: &[&Series<'_>], constants: &Constants) -> Vec<Equation> {
    series.par_iter().flat_map_iter(|series| series.equations(constants)).collect()
}

struct Unknowns {
    priors: Vec<(ConstantId, Prior)>,
    index: BTreeMap<ConstantId, usize>,
}

impl Unknowns {
    fn new(priors: impl Iterator<Item = (ConstantId, Prior)>) -> Self {
        let priors: Vec<_> = priors.collect();
        Self { index: priors.iter().enumerate().map(|(index, (id, _))| (*id, index)).collect(), priors }
    }

    fn position_of(&self, constants: &Constants) -> DVector<f64> {
        let deviations =
            |(id, prior): &(_, Prior)| (constants.in_own_unit(*id) / prior.median).ln() / prior.spread;
        DVector::from_vec(self.priors.iter().map(deviations).collect())
    }

    /// Sets the constants, and returns d ln(constant) / d(unknown) for each.
    fn apply(&self, position: &DVector<f64>, constants: &mut Constants) -> Vec<f64> {
        let set = |(&(id, prior), deviations): (&(ConstantId, Prior), &f64)| {
            let wanted = prior.median.ln() + (deviations * prior.spread).clamp(-FURTHEST, FURTHEST);
            let (log_value, gain) = under_ceiling(wanted, id.definition().max);
            constants.set(id, log_value.exp());
            gain * prior.spread
        };
        self.priors.iter().zip(position).map(set).collect()
    }

    /// The factored curvature and the gradient of half the cost, the gradient without the prior's part.
    fn normal_equations(&self, equations: &[Equation], gains: &[f64]) -> (Cholesky<f64, Dyn>, DVector<f64>) {
        let size = self.priors.len();
        let (mut curvature, mut gradient) = (vec![0.0; size * size], vec![0.0; size]);
        for (residual, slopes) in equations {
            let scaled =
                |(id, slope): &(_, f64)| self.index.get(id).map(|&index| (index, slope * gains[index]));
            let row: Vec<(usize, f64)> = slopes.iter().filter_map(scaled).collect();
            for &(a, x) in &row {
                gradient[a] += x * residual;
                row.iter().for_each(|&(b, y)| curvature[a * size + b] += x * y);
            }
        }
        curvature.iter_mut().step_by(size + 1).for_each(|diagonal| *diagonal += 1.0);
        let factored = DMatrix::from_vec(size, size, curvature).cholesky();
        (factored.expect("the prior makes the curvature positive definite"), DVector::from_vec(gradient))
    }

    /// Laplace's approximation: the covariance is the inverse of the curvature at the best point.
    fn posterior(&self, equations: &[Equation], mut constants: Constants) -> Fit {
        let spreads: Vec<f64> = self.priors.iter().map(|(_, prior)| prior.spread).collect();
        let inverse = self.normal_equations(equations, &spreads).0.inverse();
        for (a, (first, _)) in self.priors.iter().enumerate() {
            for (b, (second, _)) in self.priors.iter().enumerate().skip(a) {
                constants.set_covariance(*first, *second, inverse[(a, b)] * spreads[a] * spreads[b]);
            }
        }
        Fit { constants, fitted: self.index.keys().copied().collect() }
    }
}

/// A smooth minimum of a logarithm and that of its ceiling, with its derivative.
fn under_ceiling(log_value: f64, ceiling: Option<f64>) -> (f64, f64) {
    let Some(top) = ceiling.map(f64::ln) else { return (log_value, 1.0) };
    let excess = (log_value - top) / CEILING_EASE;
    (log_value.min(top) - CEILING_EASE * (-excess.abs()).exp().ln_1p(), 1.0 / (1.0 + excess.exp()))
}

/// The problem, linearised at one position.
#[derive(Clone)]
struct Trial {
    position: DVector<f64>,
    constants: Constants,
    equations: Vec<Equation>,
    cost: f64,
    residuals: DVector<f64>,
    jacobian: DMatrix<f64>,
}

impl Trial {
    fn at(position: DVector<f64>, series: &[&Series<'_>], unknowns: &Unknowns, base: &Constants) -> Self {
        let mut constants = base.clone();
        let gains = unknowns.apply(&position, &mut constants);
        let equations = equations_at(series, &constants);
        let cost =
            position.norm_squared() + equations.iter().map(|(residual, _)| residual.powi(2)).sum::<f64>();
        let (curvature, gradient) = unknowns.normal_equations(&equations, &gains);
        let lower = curvature.unpack();
        let reducible = lower.solve_lower_triangular_unchecked(&(gradient + &position));
        // A last row carries the part of the cost that no step can remove.
        let residuals = reducible.push((cost - reducible.norm_squared()).max(0.0).sqrt());
        let jacobian = lower.transpose().insert_row(position.len(), 0.0);
        Self { position, constants, equations, cost, residuals, jacobian }
    }
}

struct Search<'a> {
    series: &'a [&'a Series<'a>],
    unknowns: &'a Unknowns,
    /// The solver sees offsets from here, so that its first step has a known length.
    origin: DVector<f64>,
    latest: Trial,
    best: Trial,
    steps: usize,
}

impl<'a> Search<'a> {
    fn run(series: &'a [&'a Series<'a>], unknowns: &'a Unknowns, start: &Constants) -> Trial {
        let origin = unknowns.position_of(start);
        let latest = Trial::at(origin.clone(), series, unknowns, start);
        let search = Self { series, unknowns, origin, best: latest.clone(), latest, steps: 0 };
        let solver =
            LevenbergMarquardt::new().with_ftol(TOLERANCE).with_scale_diag(false).with_stepbound(2.0);
        solver.minimize(search).0.best
    }
}

impl LeastSquaresProblem<f64, Dyn, Dyn> for Search<'_> {
    type ResidualStorage = Owned<f64, Dyn>;
    type JacobianStorage = Owned<f64, Dyn, Dyn>;
    type ParameterStorage = Owned<f64, Dyn>;

    fn set_params(&mut self, offset: &DVector<f64>) {
        let position = &self.origin + offset;
        self.steps += 1;
        // The solver goes back to its best point after a step that it rejects.
        self.latest = if position == self.best.position {
            self.best.clone()
        } else {
            Trial::at(position, self.series, self.unknowns, &self.best.constants)
        };
        if self.latest.cost < self.best.cost {
            self.best = self.latest.clone();
        }
    }

    fn params(&self) -> DVector<f64> {
        &self.latest.position - &self.origin
    }

    fn residuals(&self) -> Option<DVector<f64>> {
        (self.steps < MOST_STEPS).then(|| self.latest.residuals.clone())
    }

    fn jacobian(&self) -> Option<DMatrix<f64>> {
        Some(self.latest.jacobian.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::super::series::{Observation, Scatter};
    use super::*;
    use crate::units::Time;

    const GAUSSIAN: Scatter = Scatter { deviation: 0.1, knee: 1e3 };

    fn without_ceiling() -> ConstantId {
        ConstantId::all().find(|id| id.definition().max.is_none()).unwrap()
    }

    /// Direct readings of one constant, as logarithms.
    fn readings(id: ConstantId, logs: &[f64], scatter: Scatter) -> Series<'static> {
        let unit = Constants::catalog().get(id) / Constants::catalog().in_own_unit(id);
        let reading = |log: &f64| Observation::new(Time(log.exp()), move |at| Time(at.get(id) / unit));
        Series::new(logs.iter().map(reading).collect(), scatter, 1.0)
    }

    /// The posterior mean and variance of the logarithm, from a prior of 0 and 0.04.
    fn posterior(id: ConstantId, series: &Series<'_>) -> (f64, f64) {
        let fit = fit(&[series], Constants::catalog(), |_| Prior { median: 1.0, spread: 0.2 });
        assert_eq!(fit.fitted, [id]);
        (fit.constants.in_own_unit(id).ln(), fit.constants.covariance(id, id))
    }

    #[test]
    fn independent_readings_give_the_textbook_posterior() {
        let id = without_ceiling();
        let (mean, variance) = posterior(id, &readings(id, &[0.4, 0.5, 0.6], GAUSSIAN));
        // The precision is 25 + 3 x 100.
        assert!(
            (mean - 150.0 / 325.0).abs() < 1e-3 && (variance - 1.0 / 325.0).abs() < 1e-6,
            "{mean} {variance}"
        );
    }

    #[test]
    fn readings_that_miss_alike_count_as_fewer() {
        let id = without_ceiling();
        let (mean, variance) =
            posterior(id, &readings(id, &[0.4, 0.5, 0.6], GAUSSIAN).correlated(|_, _| 0.5));
        // Three readings with correlation 0.5 are worth 3 / (1 + 2 x 0.5).
        assert!(
            (mean - 75.0 / 175.0).abs() < 1e-3 && (variance - 1.0 / 175.0).abs() < 1e-6,
            "{mean} {variance}"
        );
    }

    #[test]
    fn an_outlier_barely_pulls() {
        let id = without_ceiling();
        let logs = [0.0, 0.0, 0.0, 0.0, 3.0];
        assert!(posterior(id, &readings(id, &logs, GAUSSIAN)).0 > 0.5);
        assert!(posterior(id, &readings(id, &logs, Scatter { knee: 0.1, ..GAUSSIAN })).0 < 0.05);
    }

    #[test]
    fn a_ceiling_holds_against_the_data() {
        let (log_value, gain) = under_ceiling(2.0, Some(1.0));
        assert!(log_value <= 0.0 && log_value > -1e-9 && gain < 1e-9);
        assert_eq!(under_ceiling(-0.5, Some(1.0)), (-0.5, 1.0));
    }
}
