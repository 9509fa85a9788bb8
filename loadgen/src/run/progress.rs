//! The live line on standard error.

use std::fmt::Arguments;
use std::io::{IsTerminal, Write, stderr};

use super::meter::Counts;
use crate::report::Point;

const CLEAR_LINE: &str = "\r\x1b[K";

#[derive(Clone, Copy)]
pub(crate) struct Progress {
    quiet: bool,
    is_terminal: bool,
}

impl Progress {
    pub fn new(quiet: bool) -> Self {
        Self { quiet, is_terminal: stderr().is_terminal() }
    }

    pub fn event(self, text: Arguments<'_>) {
        self.write(text, "\n");
    }

    /// How many points of the timeline one line sums up.
    pub(super) fn points_per_line(self) -> usize {
        if self.is_terminal { 5 } else { 20 }
    }

    pub(super) fn show(self, recent: &[Point], counts: Counts) {
        let Some(last) = recent.last() else { return };
        let mean = |read: fn(&Point) -> f64| recent.iter().map(read).sum::<f64>() / recent.len() as f64;
        let p99 = recent.iter().map(|point| point.latency_ms.ack.p99).fold(0.0, f64::max);
        let (rate, megabytes) = (mean(|point| point.records_per_s), mean(|point| point.mb_per_s));
        let (at, lag, failed) = (last.at_s, last.lag_records, counts.failed);
        self.write(
            format_args!(
                "{at:6.1} s {rate:8.0}/s {megabytes:7.1} MB/s  worst p99 {p99:7.1} ms  lag {lag}  failed {failed}"
            ),
            if self.is_terminal { "" } else { "\n" },
        );
    }

    fn write(self, text: Arguments<'_>, end: &str) {
        if !self.quiet {
            let line = format!("{}{text}{end}", if self.is_terminal { CLEAR_LINE } else { "" });
            let _ = stderr().write_all(line.as_bytes());
        }
    }
}
