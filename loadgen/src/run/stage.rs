//! What the main thread's tasks share while the load runs, and the one that watches over it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use millrace_client::BrokerId;

use super::accounts::{Accounts, Totals};
use super::disk::Guard;
use super::groups::Groups;
use super::load::Load;
use super::meter::{Counts, Histograms, Micros, micros};
use super::progress::Progress;
use super::recorder::{Recorder, Sample, WindowId};
use super::testbed::Testbed;
use super::topics::Topics;
use crate::host;
use crate::report::{Outcome, Report};
use crate::workload::{Rate, Workload};

pub(super) const LOOK: Micros = 100_000;
/// At `--rate max`, how long the load runs before its rate is taken for a forecast.
const FORECAST_AT: Micros = 2_000_000;
/// How long the load goes on after a fault that it had to wait for.
const OVERTIME: Micros = 1_000_000;
/// A record's lengths, deltas and key.
const RECORD_OVERHEAD_BYTES: u64 = 16;

pub(super) struct Stage {
    pub load: Arc<Load>,
    pub groups: Option<Arc<Groups>>,
    pub testbed: Rc<Testbed>,
    pub topics: Rc<Topics>,
    pub accounts: Accounts,
    pub progress: Progress,
    pub recorder: RefCell<Recorder>,
    pub report: RefCell<Report>,
    /// Held while a fault chooses its victim, so that two at the same time do not choose the same.
    pub aiming: tokio::sync::Mutex<()>,
    /// Those that this round of restarts has taken. Held for the whole of a restart, so that they go one at a time.
    pub restarted: tokio::sync::Mutex<Vec<BrokerId>>,
    /// The places in the schedule of the faults that are yet to come.
    pub pending: RefCell<BTreeSet<usize>>,
    /// Those, and the faults from which the cluster is yet to recover.
    pub unfinished: tokio::sync::watch::Sender<BTreeSet<usize>>,
    pub has_broker_died: Cell<bool>,
}

impl Stage {
    pub fn fail(&self, outcome: Outcome, problem: String) {
        self.report.borrow_mut().fail(outcome, problem);
    }

    /// Lets the load end, if this was the last fault that it waited for.
    pub fn begin_fault(&self, place: usize) {
        let (mut pending, workload) = (self.pending.borrow_mut(), &self.load.workload);
        if pending.remove(&place) && pending.is_empty() && workload.waits_for_faults() {
            let (now, planned_end) = (self.load.meter.now(), micros(workload.warmup + workload.duration));
            self.load.end_by(if now < planned_end { planned_end } else { now + OVERTIME });
        }
    }

    /// Lets the faults go ahead that wait for this one, even if it never began.
    pub fn finish_fault(&self, place: usize) {
        self.begin_fault(place);
        self.unfinished.send_if_modified(|places| places.remove(&place));
    }

    pub async fn totals(&self) -> Totals {
        self.accounts.refresh(&self.topics.admin, &self.testbed).await
    }

    pub fn open_window(&self) -> WindowId {
        self.sample();
        self.recorder.borrow_mut().open_window()
    }

    pub fn close_window(&self, id: WindowId) -> Histograms {
        self.sample();
        self.recorder.borrow_mut().close_window(id)
    }

    /// Empties a window, and leaves it open.
    pub fn drain_window(&self, id: WindowId) -> Histograms {
        self.sample();
        self.recorder.borrow_mut().drain_window(id)
    }

    fn sample(&self) -> Sample {
        let sample = Sample::take(&mut self.load.meter.tally(), self.load.meter.now());
        self.recorder.borrow_mut().add(&sample);
        sample
    }

    /// Ends sooner if the load does.
    pub async fn sleep_within_load(&self, until: Micros) {
        let meter = &self.load.meter;
        while meter.now() < until.min(self.load.end()) {
            meter.sleep_until(until.min(self.load.end()).min(meter.now() + LOOK)).await;
        }
    }

    /// Ends when a local broker has ended without being killed, which breaks the run.
    pub async fn broker_death(&self) {
        while !self.has_broker_died.get() {
            match self.testbed.check() {
                Ok(()) => tokio::time::sleep(Duration::from_micros(LOOK)).await,
                Err(error) => {
                    self.has_broker_died.set(true);
                    self.fail(Outcome::Broken, format!("{error:#}"));
                    self.stop("a broker ended".to_owned());
                }
            }
        }
    }

    pub fn stop(&self, reason: String) {
        if !self.load.has_ended() {
            self.progress.event(format_args!("stopping early: {reason}"));
            self.report.borrow_mut().stopped_early = Some(reason);
        }
        self.load.halt();
    }

    /// Draws the timeline until it is cancelled.
    pub async fn keep_timeline(&self) {
        loop {
            let next = self.recorder.borrow().next_point();
            self.load.meter.sleep_until(next).await;
            let sample = self.sample();
            let mut recorder = self.recorder.borrow_mut();
            recorder.end_step(&sample);
            let (points, per_line) = (&recorder.points, self.progress.points_per_line());
            if points.len().is_multiple_of(per_line) {
                self.progress.show(&points[points.len() - per_line..], sample.counts);
            }
        }
    }

    /// Stops the load before it takes too much of the disk. `dir` is known only for a local cluster.
    pub async fn guard_disk(&self, guard: Guard, dir: Option<String>) {
        let Workload { size, replicas, rate, warmup, duration, .. } = self.load.workload;
        let stored = |records: u64| records * (size as u64 + RECORD_OVERHEAD_BYTES) * u64::from(replicas.unwrap_or(1));
        let mut is_forecast_due = true;
        while self.load.may_send_overdue() {
            let (now, Counts { sent, acked, failed, .. }) = (self.load.meter.now(), self.load.counts());
            let measured = stored(acked) as f64 * 1e6 / now.max(LOOK) as f64;
            let expected = match rate {
                Rate::PerSecond(rate) => Some(stored(1) as f64 * rate.get() as f64),
                Rate::Max => (now >= FORECAST_AT).then_some(measured),
            };
            if let Some(expected) = expected.filter(|_| std::mem::take(&mut is_forecast_due))
                && let Some(warning) = guard.forecast(expected, warmup + duration)
            {
                self.progress.event(format_args!("{warning}"));
            }
            let free = dir.as_ref().and_then(|dir| host::free_bytes(Path::new(dir)).ok()).unwrap_or(u64::MAX);
            let in_flight = stored(sent.saturating_sub(acked + failed));
            if let Some(reason) = guard.verdict(free, stored(sent), in_flight, measured) {
                self.stop(reason);
            }
            // Often at first, when empty queues take records much faster than the measured rate.
            self.load.meter.sleep_until(now + (now / 4).clamp(1000, LOOK)).await;
        }
    }
}
