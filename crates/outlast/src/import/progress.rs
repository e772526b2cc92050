//! What an import shows while it works.

use std::cell::Cell;
use std::io::Write;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// How often a line is printed, where there is no terminal for a bar.
const LINE_EVERY: Duration = Duration::from_secs(10);

/// Prints one line, which may quote users' text. A reader that has gone is no reason to fail.
pub fn say(line: &str) {
    _ = writeln!(std::io::stdout(), "{}", outlast_ui::visible(line));
}

pub struct Progress {
    bar: ProgressBar,
    shown_at: Cell<Instant>,
}

impl Progress {
    pub fn new(doing: String) -> Self {
        let style =
            ProgressStyle::with_template("{msg} {wide_bar} {human_pos} of {human_len} runs, {eta} left");
        let bar = ProgressBar::new(0).with_style(style.expect("it is valid")).with_message(doing);
        Self { bar: bar.with_finish(ProgressFinish::AndClear), shown_at: Instant::now().into() }
    }

    pub fn show(&self, done: u64, all: u64) {
        self.bar.set_length(all);
        self.bar.set_position(done);
        if self.bar.is_hidden() && self.shown_at.get().elapsed() > LINE_EVERY {
            self.shown_at.set(Instant::now());
            _ = writeln!(std::io::stderr(), "{}: {done} of {all} runs", self.bar.message());
        }
    }
}
