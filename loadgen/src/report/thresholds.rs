//! Limits that a run must keep to.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::summary::figure;
use super::{Outcome, Report};
use crate::units::{duration, millis};
use crate::workload::Workload;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Thresholds (exit 4 if one is missed)")]
pub struct Thresholds {
    /// The most for the p99 latency of acknowledgements
    #[arg(long, value_parser = duration, value_name = "TIME")]
    max_p99: Option<Duration>,

    /// The most for their p99.9
    #[arg(long, value_parser = duration, value_name = "TIME")]
    max_p999: Option<Duration>,

    /// The longest that any fault may make writes unavailable
    #[arg(long, value_parser = duration, value_name = "TIME")]
    max_unavailable: Option<Duration>,

    /// The fewest records a second that must be acknowledged
    #[arg(long, value_name = "N")]
    min_rate: Option<u64>,
}

impl Thresholds {
    pub(crate) fn check(&self, workload: &Workload) -> Result<()> {
        ensure!(
            self.max_unavailable.is_none() || workload.faults.iter().any(|fault| fault.kind.target().is_some()),
            "--max-unavailable needs a broker's fault to measure, such as --fault kill-leader@8s"
        );
        Ok(())
    }

    pub(crate) fn apply(&self, report: &mut Report) {
        if self.max_p99.or(self.max_p999).is_some() && !report.is_whole() {
            let problem =
                "a latency threshold is met only by a run that lasts to its end with every record acknowledged";
            report.fail(Outcome::ThresholdMissed, problem.to_owned());
        }
        let limits = [
            ("--max-p99", self.max_p99, report.latency_ms.ack.p99),
            ("--max-p999", self.max_p999, report.latency_ms.ack.p999),
            ("--max-unavailable", self.max_unavailable, report.longest_unavailable_ms().unwrap_or(0.0)),
        ];
        for (option, limit, measured) in limits {
            if let Some(limit) = limit.filter(|&limit| measured > millis(limit)) {
                report.fail(Outcome::ThresholdMissed, format!("{} ms is over {option} {limit:?}", figure(measured)));
            }
        }
        let measured = report.throughput.records_per_s;
        if let Some(limit) = self.min_rate.filter(|&limit| measured < limit as f64) {
            report.fail(Outcome::ThresholdMissed, format!("{measured:.0} records/s is under --min-rate {limit}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::report;

    #[test]
    fn each_threshold_fails_only_beyond_its_limit_and_never_hides_a_failed_audit() {
        let at = |p99, p999, unavailable, min_rate| {
            let [max_p99, max_p999, max_unavailable] = [p99, p999, unavailable].map(Duration::from_millis).map(Some);
            Thresholds { max_p99, max_p999, max_unavailable, min_rate: Some(min_rate) }
        };
        let mut met = report(10.0);
        at(10, 20, 100, 1000).apply(&mut met);
        assert_eq!((met.outcome.exit_code(), met.problems.len()), (0, 0));

        let mut missed = report(10.0);
        at(9, 19, 99, 1001).apply(&mut missed);
        assert_eq!((missed.outcome.exit_code(), missed.problems.len()), (4, 4));

        let mut damaged = Report { outcome: Outcome::AuditFailed, ..report(10.0) };
        at(9, 19, 99, 1001).apply(&mut damaged);
        assert_eq!(damaged.outcome.exit_code(), 3);
    }

    #[test]
    fn a_run_that_dropped_records_or_stopped_early_meets_no_latency_threshold() {
        let mut dropped = report(1.0);
        dropped.records.scheduled += 1;
        for mut run in [dropped, Report { stopped_early: Some("a full disk".into()), ..report(1.0) }] {
            Thresholds::default().apply(&mut run);
            assert_eq!(run.outcome, Outcome::Passed);
            Thresholds { max_p999: Some(Duration::from_secs(1)), ..Thresholds::default() }.apply(&mut run);
            assert_eq!(run.outcome, Outcome::ThresholdMissed);
        }
    }
}
