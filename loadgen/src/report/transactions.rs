//! What a run's transactions amount to.

use super::summary::counted;
use super::{Document, Outcome, Report, TransactionFindings, Transactions, figure};
use crate::audit::MAX_EXAMPLES;
use crate::workload::FaultKind;

impl TransactionFindings {
    pub fn is_clean(&self) -> bool {
        self.counts() == [0; 7]
    }

    fn counts(&self) -> [u64; 7] {
        [self.torn, self.lost, self.aborted_read, self.stray_offsets, self.missing_offsets, self.stuck, self.gone_back]
    }

    pub(crate) fn note(&mut self, describe: impl FnOnce() -> String) {
        if self.examples.len() < MAX_EXAMPLES {
            self.examples.extend(Some(describe()).filter(|new| !self.examples.contains(new)));
        }
    }

    pub(crate) fn combine(&mut self, other: Self, by: fn(u64, u64) -> u64) {
        let Self { torn, lost, aborted_read, stray_offsets, missing_offsets, stuck, gone_back, .. } = self;
        let own = [torn, lost, aborted_read, stray_offsets, missing_offsets, stuck, gone_back];
        own.into_iter().zip(other.counts()).for_each(|(own, other)| *own = by(*own, other));
        self.longest_hold_ms = self.longest_hold_ms.max(other.longest_hold_ms);
        other.examples.into_iter().for_each(|example| self.note(|| example));
    }
}

impl Report {
    /// Tells whether their audit is clean.
    pub(super) fn judge_transactions(&mut self) -> bool {
        let Some(counts) = self.transactions.clone() else { return true };
        counts.failures.into_iter().for_each(|failure| self.fail(Outcome::Broken, failure));
        if counts.committed == 0 {
            self.fail(Outcome::Broken, "no transaction was committed".to_owned());
        }
        if counts.kills_mid_commit == 0 && self.workload.faults.iter().any(|it| it.kind == FaultKind::KillMidCommit) {
            self.fail(Outcome::Broken, "no kill landed between a decision and its markers".to_owned());
        }
        if let Some(error) = counts.first_error {
            let Transactions { aborted_by_errors, fenced, .. } = counts;
            self.warnings.push(format!(
                "Errors aborted {aborted_by_errors} transactions and ended {fenced} producers. The first was: {error}."
            ));
        }
        let is_clean = self.audit.transactions.as_ref().is_some_and(TransactionFindings::is_clean);
        if !is_clean {
            self.fail(Outcome::AuditFailed, "what transactions left is not what their producers were told".to_owned());
        }
        is_clean
    }

    pub(super) fn describe_transactions(&self, page: &mut Document) {
        let Some(Transactions { committed, aborted, abandoned, commits_per_s, .. }) = &self.transactions else {
            return;
        };
        let counts = format!("{committed} committed, {aborted} aborted, {abandoned} left to a new producer");
        page.fact("Transactions", format!("{} commits/s; {counts}", figure(*commits_per_s)));
    }

    pub(super) fn describe_transaction_audit(&self, page: &mut Document) {
        let (Some(counts), Some(found)) = (&self.transactions, &self.audit.transactions) else { return };
        let TransactionFindings { torn, lost, aborted_read, stray_offsets, missing_offsets, stuck, gone_back, .. } =
            found;
        let offsets = format!("{stray_offsets} stray and {missing_offsets} missing offsets");
        page.fact("Transactions", format!("{torn} torn, {lost} lost, {aborted_read} aborted and read, {offsets}"));
        let held = figure(found.longest_hold_ms);
        page.fact("Stable end", format!("{stuck} stuck, {gone_back} gone back, held for at most {held} ms"));
        if !self.workload.faults.is_empty() {
            let Transactions { kills_mid_commit, resumed, .. } = counts;
            let (kills, resumed) =
                (counted(*kills_mid_commit as usize, "kill"), counted(*resumed as usize, "transaction"));
            let text = format!("{kills} between a decision and its markers, {resumed} finished by a new coordinator");
            page.fact("Mid-commit", text);
        }
        found.examples.iter().for_each(|example| page.fact("Found", example));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Findings;
    use crate::report::tests::report;

    fn judged(found: TransactionFindings, kills_mid_commit: u64) -> (bool, Outcome) {
        let mut run = report(10.0);
        (run.records.acked, run.audit.live, run.audit.log) = (9, Some(Findings::default()), Some(Findings::default()));
        run.workload.faults = vec!["kill-mid-commit@1s".parse().unwrap()];
        run.transactions = Some(Transactions { committed: 1, kills_mid_commit, ..Default::default() });
        run.audit.transactions.get_or_insert_default().combine(found, u64::max);
        run.judge(None);
        (run.audit.passed, run.outcome)
    }

    #[test]
    fn each_finding_fails_the_audit() {
        assert_eq!(judged(TransactionFindings::default(), 1), (true, Outcome::Passed));
        for name in ["torn", "lost", "aborted_read", "stray_offsets", "missing_offsets", "stuck", "gone_back"] {
            let found = serde_json::from_value(serde_json::json!({ name: 1 })).unwrap();
            assert_eq!(judged(found, 1), (false, Outcome::AuditFailed), "{name}");
        }
    }

    #[test]
    fn a_run_that_was_meant_to_have_a_kill_in_mid_commit_and_had_none_is_broken() {
        assert_eq!(judged(TransactionFindings::default(), 0), (true, Outcome::Broken));
    }
}
