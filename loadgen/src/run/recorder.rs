//! Turns the meter's measurements into the timeline, the totals and the windows around faults.

use std::collections::BTreeMap;

use super::meter::{Counts, Histograms, Micros, Tally};
use crate::report::{CurvePoint, Latencies, Percentiles, Point};
use crate::workload::Workload;

pub(super) const FIRST_STEP: Micros = 100_000;
const MAX_POINTS: usize = 12_000;

/// A span of time whose latencies are wanted by themselves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WindowId(u64);

pub(super) struct Recorder {
    workload: Workload,
    windows: BTreeMap<WindowId, Histograms>,
    next_window: u64,
    /// The step that is being filled: its latencies, its start, and the counts at that time.
    open_step: (Histograms, Micros, Counts),
    pub step: Micros,
    pub points: Vec<Point>,
}

/// What the meter held at one moment.
pub(super) struct Sample {
    pub at: Micros,
    pub counts: Counts,
    latencies: Histograms,
    warmup_latencies: Histograms,
}

impl Sample {
    pub fn take(tally: &mut Tally, at: Micros) -> Self {
        let [latencies, warmup_latencies] = [&mut tally.latencies, &mut tally.warmup_latencies].map(std::mem::take);
        Self { at, counts: tally.counts, latencies, warmup_latencies }
    }
}

impl Recorder {
    pub fn new(workload: &Workload) -> Self {
        let (windows, open_step, points) = Default::default();
        Self { workload: workload.clone(), windows, next_window: 0, open_step, step: FIRST_STEP, points }
    }

    /// The warm-up shows only in the timeline.
    pub fn add(&mut self, sample: &Sample) {
        self.open_step.0.add(&sample.warmup_latencies);
        self.windows.values_mut().chain([&mut self.open_step.0]).for_each(|sum| sum.add(&sample.latencies));
    }

    pub fn open_window(&mut self) -> WindowId {
        self.next_window += 1;
        self.windows.insert(WindowId(self.next_window), Histograms::default());
        WindowId(self.next_window)
    }

    pub fn close_window(&mut self, id: WindowId) -> Histograms {
        self.windows.remove(&id).unwrap_or_default()
    }

    pub fn drain_window(&mut self, id: WindowId) -> Histograms {
        self.windows.get_mut(&id).map(std::mem::take).unwrap_or_default()
    }

    /// When the open step should end.
    pub fn next_point(&self) -> Micros {
        (self.open_step.1 / self.step + 1) * self.step
    }

    /// Ends the open step at a sample that has been added.
    pub fn end_step(&mut self, &Sample { at, counts, .. }: &Sample) {
        let (latencies, start, earlier) = std::mem::replace(&mut self.open_step, (Histograms::default(), at, counts));
        let per_second = |count: u64| (count as f64 * 1e6 / (at - start).max(1) as f64).round();
        let records_per_s = per_second(counts.acked - earlier.acked);
        self.points.push(Point {
            at_s: (at / 1000) as f64 / 1e3 - self.workload.warmup.as_secs_f64(),
            records_per_s,
            mb_per_s: records_per_s * self.workload.size as f64 / 1e6,
            consumed_per_s: per_second(counts.consumed - earlier.consumed),
            lag_records: counts.lag(self.workload.subscriptions),
            latency_ms: latencies.summary(),
        });
        if self.points.len() == MAX_POINTS {
            self.points = self.points.chunks(2).map(|pair| merge(&pair[0], &pair[1])).collect();
            self.step *= 2;
        }
    }
}

/// Percentiles cannot be merged, so this keeps the worse of each, which hides no spike.
fn merge(first: &Point, second: &Point) -> Point {
    let worse = |a: Percentiles, b: Percentiles| Percentiles {
        count: a.count + b.count,
        p50: a.p50.max(b.p50),
        p90: a.p90.max(b.p90),
        p99: a.p99.max(b.p99),
        p999: a.p999.max(b.p999),
        max: a.max.max(b.max),
    };
    let (a, b) = (&first.latency_ms, &second.latency_ms);
    Point {
        at_s: second.at_s,
        records_per_s: first.records_per_s.midpoint(second.records_per_s),
        mb_per_s: first.mb_per_s.midpoint(second.mb_per_s),
        consumed_per_s: first.consumed_per_s.midpoint(second.consumed_per_s),
        lag_records: first.lag_records.max(second.lag_records),
        latency_ms: Latencies { ack: worse(a.ack, b.ack), end_to_end: worse(a.end_to_end, b.end_to_end) },
    }
}

/// Ten points for each further nine, for as many nines as there are records to tell them apart.
pub(super) fn percentile_curve(Histograms { ack, end_to_end }: &Histograms) -> Vec<CurvePoint> {
    let steps = ((ack.0.len().max(1) as f64).log10() * 10.0) as i32;
    let quantiles = (0..=steps).map(|step| 1.0 - 0.1_f64.powf(f64::from(step) / 10.0)).chain([1.0]);
    let point = |quantile: f64| CurvePoint {
        percentile: quantile * 100.0,
        ack_ms: ack.millis_at(quantile),
        end_to_end_ms: end_to_end.millis_at(quantile),
    };
    quantiles.map(point).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(recorder: &mut Recorder, tally: &mut Tally, latency: Option<Micros>) {
        let at = recorder.next_point();
        tally.counts.acked = at / 1000;
        latency.inspect(|&latency| tally.latencies.ack.record(latency, 1));
        let sample = Sample::take(tally, at);
        recorder.add(&sample);
        recorder.end_step(&sample);
    }

    #[test]
    fn a_window_holds_only_what_finished_while_it_was_open() {
        let (mut recorder, mut tally) = (Recorder::new(&Workload::default()), Tally::default());
        step(&mut recorder, &mut tally, Some(2000));
        let window = recorder.open_window();
        step(&mut recorder, &mut tally, Some(500));
        step(&mut recorder, &mut tally, Some(1000));
        let histograms = recorder.close_window(window);
        assert_eq!((histograms.summary().ack.count, histograms.summary().ack.max), (2, 1.0));
        let curve = percentile_curve(&histograms);
        assert_eq!((curve[0].ack_ms, curve.last().unwrap().ack_ms), (0.5, 1.0));
        assert_eq!(recorder.points.iter().map(|point| point.at_s).collect::<Vec<_>>(), [0.1, 0.2, 0.3]);
    }

    #[test]
    fn a_long_timeline_gets_coarser_and_keeps_its_spikes() {
        let (mut recorder, mut tally) = (Recorder::new(&Workload::default()), Tally::default());
        (0..20_000).for_each(|index| step(&mut recorder, &mut tally, (index == 7).then_some(2000)));
        assert!(recorder.points.len() < MAX_POINTS && recorder.step == 4 * FIRST_STEP);
        assert_eq!(recorder.points[1].latency_ms.ack.max, 2.0);
        assert!(recorder.points.iter().all(|point| point.records_per_s == 1000.0));
    }
}
