//! A progress bar that appears only on a terminal, and only once a search has proved slow.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use crate::plan::Progress;

const PATIENCE: Duration = Duration::from_millis(700);

pub struct Bar {
    bar: ProgressBar,
    shown: std::sync::Once,
    started: Instant,
}

impl Bar {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{bar:30} {percent:>3}% {wide_msg}").expect("a valid template");
        Self {
            bar: ProgressBar::hidden().with_style(style),
            shown: std::sync::Once::new(),
            started: Instant::now(),
        }
    }
}

impl Progress for Bar {
    fn begin(&self, gpus: u32, parts: usize) {
        self.bar.set_length(parts as u64);
        self.bar.set_position(0);
        self.bar.set_message(format!("searching layouts of {gpus} GPUs"));
    }

    fn advance(&self) {
        if self.started.elapsed() > PATIENCE {
            self.shown.call_once(|| self.bar.set_draw_target(ProgressDrawTarget::stderr()));
        }
        self.bar.inc(1);
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
