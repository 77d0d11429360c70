//! A bar on a terminal, and a line now and then anywhere else.

use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

const LINE_EVERY: Duration = Duration::from_secs(5);

pub struct Progress {
    pub bar: ProgressBar,
    last_line: Instant,
}

impl Progress {
    pub fn new(template: &str, steps: usize) -> Self {
        let style = ProgressStyle::with_template(template).expect("the template is valid");
        let bar = ProgressBar::new(steps as u64).with_style(style);
        Self { bar: bar.with_finish(ProgressFinish::AndClear), last_line: Instant::now() }
    }

    pub fn show(&mut self, state: String) {
        if self.bar.is_hidden() && self.last_line.elapsed() >= LINE_EVERY {
            self.last_line = Instant::now();
            self.note(&state);
        }
        self.bar.set_message(state);
    }

    pub fn note(&self, line: &str) {
        // No one may be reading, which is no reason to stop.
        let _ = self.bar.suspend(|| writeln!(std::io::stderr(), "{line}"));
    }
}
