//! One machine's clocks, as functions of true time.

use std::time::{Duration, Instant};

use millrace::group::Now;

/// The rate of a clock that keeps true time.
pub const TRUE_RATE: u32 = 1000;
const START_UNIX_MS: i64 = 1_800_000_000_000;

#[derive(Clone, Copy)]
pub struct Clock {
    /// The true time of the last change, and what the clocks read then.
    since: Instant,
    reading: Now,
    rate: u32,
}

impl Clock {
    pub fn new(now: Instant) -> Self {
        Self { since: now, reading: Now { instant: now, unix_ms: START_UNIX_MS }, rate: TRUE_RATE }
    }

    pub fn read(&self, now: Instant) -> Instant {
        self.reading.instant + (now - self.since) * self.rate / TRUE_RATE
    }

    pub fn read_both(&self, now: Instant) -> Now {
        let instant = self.read(now);
        Now { instant, unix_ms: self.reading.unix_ms + (instant - self.reading.instant).as_millis() as i64 }
    }

    /// The first true time at which it reads `reading` or more.
    pub fn when(&self, reading: Instant) -> Instant {
        let scaled = (reading - self.reading.instant) * TRUE_RATE;
        self.since + (scaled + Duration::from_nanos(u64::from(self.rate) - 1)) / self.rate
    }

    /// Both clocks run at `rate` from now on, and the wall clock jumps to `error_ms` from the start of the run.
    pub fn skew(&mut self, rate: u32, error_ms: i64, now: Instant) {
        *self = Self { since: now, reading: Now { instant: self.read(now), unix_ms: START_UNIX_MS + error_ms }, rate };
    }
}
