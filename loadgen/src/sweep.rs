//! The search for the highest rate whose p99 stays within a limit.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::Interrupt;
use crate::report::{Outcome, Report, SweepStep};
use crate::run::{Plan, run};
use crate::units::millis;
use crate::workload::{Rate, Workload};

const MAX_STEPS: usize = 16;
/// The search ends when the lowest rate that failed is this close above the highest that passed.
const PRECISION: f64 = 1.1;

/// Returns the best run, or the first that was broken or failed its audit.
pub(crate) async fn sweep(plan: Plan<'_>, limit: Duration, interrupt: &mut Interrupt) -> Result<Report> {
    let Rate::PerSecond(first) = plan.workload.rate else {
        bail!("--sweep-p99 needs a number for --rate to start from")
    };
    let (mut rate, mut steps, mut best, mut left_behind) = (first.get(), Vec::new(), None, Vec::new());
    let mut stops = Vec::new();
    loop {
        plan.progress.event(format_args!("trying {rate} records/s"));
        let workload = Workload { rate: Rate::new(rate), ..plan.workload.clone() };
        let mut report = run(Plan { workload: &workload, ..plan }, interrupt).await?;
        left_behind.append(&mut report.left_behind);
        stops.extend(
            report.stopped_early.iter().map(|reason| format!("At {rate} records/s the run stopped early: {reason}")),
        );
        report.warnings.extend(lag_warning(rate, &report));
        let step = judge(rate, &report, limit);
        if step.within_limit {
            best = Some(report.clone());
        }
        steps.push(step);
        match (report.outcome, next_rate(&steps), &mut best) {
            (Outcome::Passed, Some(next), _) => {
                rate = next;
                continue;
            }
            (Outcome::Passed, None, Some(best)) => report = std::mem::take(best),
            (Outcome::Passed, None, None) => {
                report.fail(Outcome::ThresholdMissed, format!("no rate kept its p99 within {limit:?}"))
            }
            _ => {}
        }
        report.warnings.append(&mut stops);
        return Ok(Report { sweep: steps, sweep_p99_ms: Some(millis(limit)), left_behind, ..report });
    }
}

fn judge(rate: u64, report: &Report, limit: Duration) -> SweepStep {
    let (records_per_s, p99_ms) = (report.throughput.records_per_s, report.latency_ms.ack.p99);
    SweepStep { rate, records_per_s, p99_ms, within_limit: report.is_whole() && p99_ms <= millis(limit) }
}

/// The limit is on acknowledgements, so a rate can pass that consumers cannot follow.
fn lag_warning(rate: u64, report: &Report) -> Option<String> {
    let lag = report.consumer_lag.final_records;
    // A quarter of a second's records may simply be on their way.
    (report.workload.backlog_bytes == 0 && lag > (rate / 4).max(100))
        .then(|| format!("The consumers did not keep up with {rate} records/s: they ended {lag} records behind."))
}

/// Doubles or halves until the answer is bracketed, then bisects. None when the search is over.
fn next_rate(steps: &[SweepStep]) -> Option<u64> {
    let rates = |within_limit| steps.iter().filter(move |step| step.within_limit == within_limit).map(|step| step.rate);
    let next = match (rates(true).max(), rates(false).min()) {
        (Some(passed), Some(failed)) if failed as f64 > passed as f64 * PRECISION => passed.midpoint(failed),
        (Some(passed), None) => passed * 2,
        (None, Some(failed)) => failed / 2,
        _ => return None,
    };
    (next > 0 && steps.len() < MAX_STEPS && steps.iter().all(|step| step.rate != next)).then_some(next)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn best(start: u64, capacity: u64) -> Option<u64> {
        let (mut steps, mut next) = (Vec::new(), Some(start));
        while let Some(rate) = next {
            steps.push(SweepStep { rate, within_limit: rate <= capacity, ..SweepStep::default() });
            next = next_rate(&steps);
        }
        steps.iter().filter(|step| step.within_limit).map(|step| step.rate).max()
    }

    #[test]
    fn the_search_ends_within_a_tenth_of_the_capacity_from_either_side() {
        for capacity in [777, 20_000, 345_678] {
            let found = best(20_000, capacity).unwrap();
            assert!(found <= capacity && found as f64 * 1.1 >= capacity as f64);
        }
        assert_eq!(best(20_000, 0), None);
    }

    #[test]
    fn a_rate_fails_by_its_p99_or_by_a_record_that_was_not_acknowledged() {
        let passes = |p99, acked| {
            let mut report = Report::default();
            (report.latency_ms.ack.p99, report.records.acked, report.records.scheduled) = (p99, acked, 10);
            judge(1000, &report, Duration::from_millis(5)).within_limit
        };
        assert_eq!([passes(5.0, 10), passes(5.1, 10), passes(5.0, 9)], [true, false, false]);
    }

    #[test]
    fn consumers_that_end_far_behind_are_warned_of() {
        let mut report = Report::default();
        report.consumer_lag.final_records = 5000;
        assert!(lag_warning(10_000, &report).unwrap().contains("5000 records behind"));
        assert_eq!(lag_warning(100_000, &report), None);
    }
}
