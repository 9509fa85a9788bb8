//! What the threads of one run share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use tokio::sync::Notify;

use super::meter::{Counts, Meter, Micros, micros};
use super::schedule::Schedule;
use crate::audit::Handful;
use crate::payload::Payloads;
use crate::workload::Workload;

/// Records that fall due within this of each other are sent together.
const SHORTEST_BEAT: Duration = Duration::from_micros(250);
/// How long after the end of the schedule overdue records may still be sent.
const GRACE: Duration = Duration::from_secs(5);

pub(super) struct Load {
    pub workload: Workload,
    pub topics: Vec<String>,
    pub payloads: Arc<Payloads>,
    pub meter: Meter,
    pub started: SystemTime,
    /// Rung when records fall due.
    pub beat: Notify,
    end: AtomicU64,
    is_halted: AtomicBool,
    /// Consumers wait while a backlog is written.
    is_held: AtomicBool,
}

impl Load {
    /// Starts the clock.
    pub fn begin(workload: Workload, topics: Vec<String>, payloads: Arc<Payloads>) -> Arc<Self> {
        let is_open_ended = workload.backlog_bytes > 0 || workload.waits_for_faults();
        let end = if is_open_ended { Micros::MAX } else { micros(workload.warmup + workload.duration) };
        let (meter, started, beat) = (Meter::new(workload.warmup), SystemTime::now(), Notify::new());
        let (end, is_halted, is_held) = (end.into(), false.into(), (workload.backlog_bytes > 0).into());
        Arc::new(Self { workload, topics, payloads, meter, started, beat, end, is_halted, is_held })
    }

    /// No record is due from this time on. With a backlog, or faults to wait for, it is not known at first.
    pub fn end(&self) -> Micros {
        self.end.load(Ordering::Acquire)
    }

    pub fn end_by(&self, time: Micros) {
        self.end.fetch_min(time, Ordering::AcqRel);
    }

    /// Ends the load now, without even the records that are overdue.
    pub fn halt(&self) {
        self.end_by(self.meter.now());
        self.is_halted.store(true, Ordering::Release);
    }

    pub fn may_send_overdue(&self) -> bool {
        !self.is_halted.load(Ordering::Acquire) && self.meter.now() < self.end().saturating_add(micros(GRACE))
    }

    pub fn has_ended(&self) -> bool {
        self.meter.now() >= self.end()
    }

    pub fn counts(&self) -> Counts {
        self.meter.tally().counts
    }

    pub fn note_read(&self, handful: &Handful) {
        let (now, mut tally) = (self.meter.now(), self.meter.tally());
        handful.due_us.iter().for_each(|&due| tally.read(due, now));
        tally.counts.consumed += handful.due_us.len() as u64;
        tally.counts.passed += handful.passed;
    }

    pub fn are_consumers_held(&self) -> bool {
        self.is_held.load(Ordering::Acquire)
    }

    pub fn release_consumers(&self) {
        self.is_held.store(false, Ordering::Release);
    }

    /// Rings `beat` from a thread of its own. tokio's timers would add a millisecond or two to every latency.
    pub fn keep_time(self: &Arc<Self>, rate: u64) {
        let (load, everyone) = (Arc::downgrade(self), Schedule { rate, producer: 0, producers: 1 });
        std::thread::spawn(move || {
            while let Some(load) = load.upgrade() {
                let now = load.meter.now();
                let has_ended = now >= load.end();
                load.beat.notify_waiters();
                if has_ended {
                    return;
                }
                let next = load.meter.instant(everyone.due(everyone.due_before(now + 1)));
                std::thread::sleep(next.saturating_duration_since(Instant::now()).max(SHORTEST_BEAT));
            }
        });
    }
}
