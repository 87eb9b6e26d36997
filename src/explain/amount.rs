//! Sizes in a lesson, all decimal or all binary, as the user's own size is.

use std::fmt;

use crate::report::Cell;
use crate::units::Bytes;

#[derive(Clone, Copy, Debug)]
pub struct Amount {
    pub bytes: Bytes,
    decimal: bool,
}

impl Amount {
    /// `factor` times `size`.
    pub fn of(size: Bytes, factor: f64) -> Self {
        Self::like(size, size.times(factor))
    }

    pub fn like(size: Bytes, bytes: Bytes) -> Self {
        Self { bytes, decimal: size.is_decimal() }
    }
}

impl fmt::Display for Amount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.bytes.written(self.decimal))
    }
}

impl From<Amount> for Cell {
    fn from(amount: Amount) -> Self {
        Self::from(amount.bytes).shown_as(amount.to_string())
    }
}
