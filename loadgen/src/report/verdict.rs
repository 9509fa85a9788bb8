//! What a run's figures amount to.

use super::{Findings, Outcome, Records, Report};

/// A thread that is busier than this cannot be keeping up with everything.
const SATURATED: f64 = 0.85;
const NOTABLE_DELAY_MS: f64 = 5.0;

impl Report {
    /// Sets the audit's result and the outcome, and adds warnings.
    pub(crate) fn judge(&mut self, first_failure: Option<String>) {
        let views = || [&self.audit.live, &self.audit.log].into_iter().flatten();
        let worst = |count: fn(&Findings) -> u64| views().map(count).max().unwrap_or(0);
        let (lost, duplicated, reordered) = (worst(|it| it.lost), worst(|it| it.duplicated), worst(|it| it.reordered));
        let is_clean = views().all(Findings::is_clean);
        self.records = Records { lost, duplicated, reordered, ..self.records };
        let has_rewound = self.audit.groups.as_ref().is_some_and(|groups| groups.rewound > 0);
        if has_rewound {
            self.fail(Outcome::AuditFailed, "a group's offset went back before an acknowledged commit".to_owned());
        }
        let are_transactions_clean = self.judge_transactions();
        self.audit.passed = is_clean
            && are_transactions_clean
            && !has_rewound
            && self.records.acked > 0
            && self.audit.log.is_some() == self.workload.read_back
            && self.audit.live.is_some() == (self.workload.subscriptions > 0);
        if !is_clean {
            self.fail(Outcome::AuditFailed, "what was read is not what was acknowledged".to_owned());
        }

        self.judge_chaos();
        let Records { acked, failed, unsent, .. } = self.records;
        if acked == 0 {
            self.fail(Outcome::Broken, "no record was acknowledged".to_owned());
        }
        if let Some(failure) = first_failure {
            self.warnings.push(format!("{failed} records failed. The first was {failure}."));
        }
        if unsent > 0 {
            self.warnings.push(format!("{unsent} records were due and never sent: the rate was too high to keep."));
        }
        if let Some(disk) = self.host.filesystem.as_ref().filter(|disk| disk.is_memory()) {
            self.warnings.push(format!("The data was on {}, so the figures say nothing of a disk.", disk.kind));
        }

        let (busiest, delay) = (self.generator.busiest_thread, self.generator.send_delay_ms.p99);
        if busiest > SATURATED {
            self.warnings.push(format!(
                "The generator is the bottleneck: one of its threads was {:.0}% busy. Add --producers or --consumers.",
                busiest * 100.0
            ));
        } else if delay > NOTABLE_DELAY_MS && delay > self.latency_ms.ack.p99 / 2.0 {
            self.warnings.push(format!(
                "The generator is the bottleneck: it woke {delay:.1} ms late at p99, which is part of every latency \
                 here. Give it a core of its own."
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::report;

    fn judged(change: impl FnOnce(&mut Report)) -> Report {
        let mut run = report(10.0);
        (run.records.acked, run.audit.live, run.audit.log) = (9, Some(Findings::default()), Some(Findings::default()));
        change(&mut run);
        run.judge(None);
        run
    }

    #[test]
    fn damage_in_either_view_fails_the_audit() {
        let clean = judged(|_| ());
        assert!(clean.audit.passed && clean.outcome == Outcome::Passed && clean.warnings.is_empty());
        let live = judged(|run| run.audit.live = Some(Findings { duplicated: 2, ..Findings::default() }));
        assert_eq!((live.audit.passed, live.outcome, live.records.duplicated), (false, Outcome::AuditFailed, 2));
        let log = judged(|run| run.audit.log = Some(Findings { lost: 3, ..Findings::default() }));
        assert_eq!((log.outcome, log.records.lost), (Outcome::AuditFailed, 3));
    }

    #[test]
    fn a_commit_that_goes_back_fails_the_audit_and_reading_again_does_not() {
        for (rewound, outcome) in [(0, Outcome::Passed), (1, Outcome::AuditFailed)] {
            let groups = crate::report::GroupFindings { redelivered: 5, rewound, ..Default::default() };
            let run = judged(|run| run.audit.groups = Some(groups));
            assert_eq!((run.audit.passed, run.outcome), (rewound == 0, outcome));
        }
    }

    #[test]
    fn an_audit_of_nothing_is_no_pass() {
        assert!(!judged(|run| run.audit.log = None).audit.passed);
        let empty = judged(|run| run.records.acked = 0);
        assert_eq!((empty.audit.passed, empty.outcome), (false, Outcome::Broken));
    }

    #[test]
    fn a_saturated_or_starved_generator_says_so() {
        assert!(judged(|run| run.generator.busiest_thread = 0.97).warnings[0].contains("97% busy"));
        assert!(judged(|run| run.generator.send_delay_ms.p99 = 8.0).warnings[0].contains("8.0 ms late"));
    }
}
