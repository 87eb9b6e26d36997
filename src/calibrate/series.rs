//! Measurements to fit, and how far the model may miss them.

use nalgebra::DMatrix;
use serde::Deserialize;

use crate::catalog::{ConstantId, Constants, Sensitivities};
use crate::units::Time;

/// A measured time, and the model's prediction of it.
pub struct Observation<'a> {
    pub measured: Time,
    /// The constant that holds the model's own error for such a time, if there is one.
    pub scatter: Option<ConstantId>,
    predict: Box<dyn Fn(&Constants) -> Time + Send + Sync + 'a>,
}

impl<'a> Observation<'a> {
    pub fn new(measured: Time, predict: impl Fn(&Constants) -> Time + Send + Sync + 'a) -> Self {
        Self { measured, scatter: None, predict: Box::new(predict) }
    }

    /// Names the constant that holds the model's own error here, so that a fit can raise it.
    pub fn scattered(self, scatter: Option<ConstantId>) -> Self {
        Self { scatter, ..self }
    }

    pub fn predicted(&self, constants: &Constants) -> Time {
        (self.predict)(constants)
    }

    /// ln(predicted / measured) and its slopes. A prediction of zero says nothing about any constant.
    fn linearised(&self, constants: &Constants) -> (f64, Sensitivities) {
        let (predicted, slopes) = constants.sensitivities(|trial| self.predicted(trial).0);
        let miss = (predicted / self.measured.0).ln();
        if miss.is_finite() { (miss, slopes) } else { (0.0, Vec::new()) }
    }
}

/// How far even the right constants miss a measurement, in log time.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct Scatter {
    /// The standard deviation of ordinary misses.
    pub deviation: f64,
    /// Misses beyond this count logarithmically, so that outliers barely pull.
    pub knee: f64,
}

impl Scatter {
    /// A miss in standard deviations with its tails drawn in, and the derivative of that.
    fn standardise(self, miss: f64) -> (f64, f64) {
        let x = miss / self.knee;
        (x.asinh() * self.knee / self.deviation, 1.0 / (self.deviation * x.hypot(1.0)))
    }
}

/// Observations whose errors are independent of every other series'.
pub struct Series<'a> {
    pub observations: Vec<Observation<'a>>,
    /// For each observation.
    scatters: Vec<Scatter>,
    weight: f64,
    /// The Cholesky factor of the errors' correlation, by rows. Empty if they are independent.
    factor: Vec<Vec<f64>>,
}

/// A residual of unit variance, and its derivative by the logarithm of each constant.
pub(super) type Equation = (f64, Sensitivities);

impl<'a> Series<'a> {
    /// Observations with independent errors, each counting `weight` times.
    pub fn new(observations: Vec<Observation<'a>>, scatter: Scatter, weight: f64) -> Self {
        Self::uneven(observations, |_| scatter, weight)
    }

    /// The same, with a scatter for the observation at each index.
    pub fn uneven(
        observations: Vec<Observation<'a>>,
        scatter: impl Fn(usize) -> Scatter,
        weight: f64,
    ) -> Self {
        Self {
            scatters: (0..observations.len()).map(scatter).collect(),
            observations,
            weight,
            factor: Vec::new(),
        }
    }

    /// Correlates the errors, so that many points which miss alike count as few.
    ///
    /// # Panics
    /// If `correlation`, a function of two observations' indices, is not positive definite.
    pub fn correlated(self, correlation: impl Fn(usize, usize) -> f64) -> Self {
        let size = self.observations.len();
        let matrix = DMatrix::from_fn(size, size, |a, b| if a == b { 1.0 } else { correlation(a, b) });
        let lower = matrix.cholesky().expect("a correlation matrix is positive definite").unpack();
        Self {
            factor: (0..size).map(|row| (0..=row).map(|column| lower[(row, column)]).collect()).collect(),
            ..self
        }
    }

    /// One independent equation for each observation.
    pub(super) fn equations(&self, constants: &Constants) -> Vec<Equation> {
        let standardised = self.observations.iter().zip(&self.scatters).map(|(observation, scatter)| {
            let (miss, mut slopes) = observation.linearised(constants);
            let (residual, gain) = scatter.standardise(miss);
            slopes.iter_mut().for_each(|(_, slope)| *slope *= gain * self.weight.sqrt());
            (residual * self.weight.sqrt(), slopes)
        });
        let equations = standardised.collect();
        if self.factor.is_empty() { equations } else { self.decorrelate(equations) }
    }

    fn decorrelate(&self, equations: Vec<Equation>) -> Vec<Equation> {
        let mut ids: Vec<_> = equations.iter().flat_map(|(_, slopes)| slopes).map(|(id, _)| *id).collect();
        ids.sort_unstable();
        ids.dedup();
        let residuals = self.solve(equations.iter().map(|(residual, _)| *residual));
        let mut independent: Vec<Equation> =
            residuals.into_iter().map(|residual| (residual, Vec::new())).collect();
        for id in ids {
            let slope =
                |(_, slopes): &Equation| slopes.iter().find(|(own, _)| *own == id).map_or(0.0, |it| it.1);
            for ((_, slopes), slope) in independent.iter_mut().zip(self.solve(equations.iter().map(slope))) {
                slopes.push((id, slope));
            }
        }
        independent
    }

    /// Forward substitution through the Cholesky factor.
    fn solve(&self, column: impl Iterator<Item = f64>) -> Vec<f64> {
        let mut solved: Vec<f64> = Vec::with_capacity(self.factor.len());
        for (row, value) in self.factor.iter().zip(column) {
            let explained: f64 = row.iter().zip(&solved).map(|(a, b)| a * b).sum();
            solved.push((value - explained) / row[solved.len()]);
        }
        solved
    }
}
