//! The `--calibration` flag, which every command that predicts has.

use std::path::{Path, PathBuf};

use super::files;
use crate::calibrate::Calibration;
use crate::catalog::Constants;
use crate::error::Result;
use crate::topology::Topology;

#[derive(clap::Args, Clone, Debug, Default)]
pub struct CalibrationArgs {
    /// Use constants that `ringcast calibrate` fitted, in place of a typical cluster's
    #[arg(long, value_name = "FILE", help_heading = "Software and placement")]
    calibration: Option<PathBuf>,
}

impl CalibrationArgs {
    /// The constants to predict with on `topology`, and reasons to doubt them there.
    pub fn load(&self, topology: &Topology) -> Result<(Constants, Vec<String>)> {
        load(self.calibration.as_deref(), topology)
    }
}

/// The constants of a calibration file, or the catalog's, and reasons to doubt them on `topology`.
pub fn load(path: Option<&Path>, topology: &Topology) -> Result<(Constants, Vec<String>)> {
    let Some(path) = path else { return Ok((Constants::catalog().clone(), Vec::new())) };
    let calibration = Calibration::parse(&files::read(path)?)?;
    Ok((calibration.constants(), calibration.warnings(topology)))
}
