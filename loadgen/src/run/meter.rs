//! Where producers and consumers put their measurements. Times are microseconds from the start of the load.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;

use crate::report::{Latencies, Percentiles, Transactions};

pub(super) type Micros = u64;

pub(super) struct Meter {
    origin: Instant,
    /// Taken once for each wake-up of a client, not for each record.
    tally: Mutex<Tally>,
}

impl Meter {
    pub fn new(warmup: Duration) -> Self {
        Self { origin: Instant::now(), tally: Tally { warmup: micros(warmup), ..Tally::default() }.into() }
    }

    pub fn now(&self) -> Micros {
        micros(self.origin.elapsed())
    }

    pub fn instant(&self, time: Micros) -> Instant {
        self.origin + Duration::from_micros(time)
    }

    pub async fn sleep_until(&self, time: Micros) {
        tokio::time::sleep_until(self.instant(time).into()).await;
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn micros(duration: Duration) -> Micros {
    duration.as_micros() as Micros
}

#[derive(Default)]
pub(super) struct Tally {
    /// Since the recorder last took them.
    pub latencies: Histograms,
    /// The same, for the records that were due before `warmup`.
    pub warmup_latencies: Histograms,
    warmup: Micros,
    pub send_delay: Latency,
    pub counts: Counts,
    /// In the order of injection.
    pub outages: Vec<Outage>,
    pub first_failure: Option<String>,
    /// Only the producers' own counts, and without the commits.
    pub transactions: Transactions,
}

impl Tally {
    /// `count` records were acknowledged or given up.
    pub fn answered(&mut self, due: Micros, now: Micros, count: u64) {
        self.latencies_of(due).ack.record(now.saturating_sub(due), count);
    }

    pub fn read(&mut self, due: Micros, now: Micros) {
        self.latencies_of(due).end_to_end.record(now.saturating_sub(due), 1);
    }

    fn latencies_of(&mut self, due: Micros) -> &mut Histograms {
        if due < self.warmup { &mut self.warmup_latencies } else { &mut self.latencies }
    }

    /// Returns its place in `outages`.
    pub fn begin_outage(&mut self, from: Micros) -> usize {
        self.outages.push(Outage { from, ..Outage::default() });
        self.outages.len() - 1
    }
}

/// Since the start of the load.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Counts {
    pub sent: u64,
    pub acked: u64,
    pub failed: u64,
    pub unsent: u64,
    /// Of transactions that were aborted. They are sent again, and count as `sent` only then.
    pub withdrawn: u64,
    pub commits: u64,
    pub consumed: u64,
    /// Like `consumed`, but with the records that were skipped, so that a loss does not look like lag.
    pub passed: u64,
}

impl Counts {
    pub fn lag(&self, subscriptions: usize) -> u64 {
        self.passed
            .checked_div(subscriptions as u64)
            .map_or(0, |passed| (self.acked + self.withdrawn).saturating_sub(passed))
    }
}

/// What producers saw around one fault.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outage {
    pub from: Micros,
    /// None until the cluster has recovered.
    pub until: Option<Micros>,
    pub longest_stall: Micros,
    pub stall_start: Micros,
    /// No acknowledgement ended the longest stall.
    is_stall_open: bool,
    /// When the slowest partition first acknowledged a record that was due after `from`.
    resumed: Option<Micros>,
}

impl Outage {
    /// When writes were taken again. `resumed` alone is too early if the harm took a while to land, and a stall that
    /// began after the cluster had `detected` the fault has another cause, such as the victim's return.
    pub fn first_ack(&self, detected: Option<Micros>) -> Option<Micros> {
        if !self.is_stall_open && detected.is_some_and(|detected| detected < self.stall_start) {
            return self.resumed;
        }
        let stall_end = (self.longest_stall > 0).then_some(self.stall_start + self.longest_stall);
        self.resumed.max(stall_end).filter(|_| !self.is_stall_open)
    }
}

/// One partition, as one producer sees it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Pulse {
    last_ack: Micros,
    /// When the latest acknowledged record was due.
    last_due: Micros,
    /// When the oldest record that has been answered since `last_ack` was due. A failure does not end a stall.
    waiting_since: Option<Micros>,
}

impl Pulse {
    pub fn answered(&mut self, due: Micros) {
        self.waiting_since.get_or_insert(due);
    }

    /// Records up to the one due at `last_due` were acknowledged.
    pub fn acknowledged(&mut self, last_due: Micros, now: Micros, outages: &mut [Outage]) {
        self.count_stall(now, false, outages);
        for outage in outages.iter_mut().filter(|outage| self.last_due < outage.from && outage.from <= last_due) {
            outage.resumed = outage.resumed.max(Some(now));
        }
        (self.last_ack, self.last_due) = (now, last_due);
    }

    /// The producer has finished, and no acknowledgement will come.
    pub fn end_stall(&mut self, now: Micros, outages: &mut [Outage]) {
        self.count_stall(now, true, outages);
    }

    /// Time in which nothing was due is no stall, or a low rate would look like an outage.
    fn count_stall(&mut self, now: Micros, is_open: bool, outages: &mut [Outage]) {
        let Some(start) = self.waiting_since.take().map(|since| since.max(self.last_ack)) else { return };
        for outage in outages.iter_mut().filter(|it| it.from <= now && it.until.is_none_or(|until| start <= until)) {
            if now.saturating_sub(start) > outage.longest_stall {
                (outage.longest_stall, outage.stall_start, outage.is_stall_open) = (now - start, start, is_open);
            }
        }
    }
}

/// Microseconds, to three significant digits.
#[derive(Clone)]
pub(super) struct Latency(pub Histogram<u64>);

impl Default for Latency {
    fn default() -> Self {
        Self(Histogram::new(3).expect("three digits are within the library's limit"))
    }
}

impl Latency {
    pub fn record(&mut self, latency: Micros, count: u64) {
        self.0.record_n(latency, count).expect("the histogram grows to fit");
    }

    pub fn millis_at(&self, quantile: f64) -> f64 {
        if self.0.is_empty() { 0.0 } else { self.0.value_at_quantile(quantile) as f64 / 1e3 }
    }

    pub fn percentiles(&self) -> Percentiles {
        let [p50, p90, p99, p999] = [0.5, 0.9, 0.99, 0.999].map(|quantile| self.millis_at(quantile));
        Percentiles { count: self.0.len(), p50, p90, p99, p999, max: self.0.max() as f64 / 1e3 }
    }
}

#[derive(Clone, Default)]
pub(super) struct Histograms {
    pub ack: Latency,
    pub end_to_end: Latency,
}

impl Histograms {
    pub fn add(&mut self, other: &Self) {
        for (sum, part) in [(&mut self.ack, &other.ack), (&mut self.end_to_end, &other.end_to_end)] {
            sum.0.add(&part.0).expect("the histogram grows to fit");
        }
    }

    pub fn summary(&self) -> Latencies {
        Latencies { ack: self.ack.percentiles(), end_to_end: self.end_to_end.percentiles() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each event is a record's due time, its time of answer, and whether it was acknowledged.
    fn outage_seen(events: &[(Micros, Micros, bool)]) -> (Micros, Option<Micros>) {
        let (mut pulse, mut outages) =
            (Pulse::default(), [Outage { from: 1000, until: Some(2000), ..Outage::default() }]);
        for &(due, now, is_acked) in events {
            pulse.answered(due);
            if is_acked {
                pulse.acknowledged(due, now, &mut outages);
            }
        }
        pulse.end_stall(9000, &mut outages);
        (outages[0].longest_stall, outages[0].first_ack(Some(1600)))
    }

    #[test]
    fn a_stall_runs_from_the_last_acknowledgement_to_the_next() {
        assert_eq!(outage_seen(&[(980, 995, true), (990, 1400, true), (1010, 1401, true)]), (405, Some(1401)));
    }

    #[test]
    fn idle_time_and_stalls_away_from_the_fault_do_not_count() {
        assert_eq!(outage_seen(&[(0, 900, true), (1500, 1510, true), (2100, 5000, true)]), (10, Some(1510)));
    }

    #[test]
    fn failures_do_not_end_a_stall_and_one_that_never_ends_is_counted() {
        assert_eq!(outage_seen(&[(1100, 1300, false), (1200, 3100, true)]), (2000, Some(3100)));
        assert_eq!(outage_seen(&[(1100, 1300, false)]), (7900, None));
    }

    #[test]
    fn a_longer_stall_after_the_failover_is_unavailability_but_not_its_first_acknowledgement() {
        assert_eq!(outage_seen(&[(1000, 1650, true), (1900, 2900, true)]), (1000, Some(1650)));
    }

    #[test]
    fn acknowledgements_before_a_slow_fault_lands_are_not_the_first_after_it() {
        assert_eq!(outage_seen(&[(1001, 1005, true), (1300, 1900, true)]), (600, Some(1900)));
        assert_eq!(outage_seen(&[(1001, 1005, true), (1300, 1900, false)]), (7700, None));
    }
}
