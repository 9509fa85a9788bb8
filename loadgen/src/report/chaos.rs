//! What became of a drawn schedule, which has too many faults to show one by one.

use std::collections::BTreeMap;

use super::{Document, FaultReport, Outcome, Report, figure};

impl Report {
    pub(super) fn judge_chaos(&mut self) {
        if self.workload.chaos_seed.is_none() {
            return;
        }
        // Or a cluster that stopped taking writes would pass, having lost none.
        if self.records.failed > 0 {
            self.fail(Outcome::Broken, "records failed, although no fault lasted as long as their timeout".to_owned());
        }
        let (drawn, played) = (self.workload.faults.len(), self.faults.len());
        if played >= drawn {
            return;
        }
        let shortfall = format!("{} of the {drawn} faults that were drawn had no turn", drawn - played);
        match self.stopped_early {
            Some(_) => self.fail(Outcome::Broken, format!("{shortfall}, because the run stopped early")),
            None => self.warnings.push(format!("{shortfall}: recoveries took longer than the pauses between them.")),
        }
    }

    pub(super) fn describe_chaos(&self, seed: u64, page: &mut Document) {
        page.heading(format!("Chaos from seed {seed}: {} of {} faults", self.faults.len(), self.workload.faults.len()));
        let schedule: Vec<_> = self.workload.faults.iter().map(ToString::to_string).collect();
        page.fact("Schedule", schedule.chunks(4).map(|line| line.join(" ")).collect::<Vec<_>>().join("\n"));

        let mut by_kind = BTreeMap::<_, Vec<_>>::new();
        self.faults.iter().for_each(|fault| by_kind.entry(fault.kind.to_string()).or_default().push(fault));
        let rows = by_kind.into_iter().map(|(kind, faults)| {
            let worst = |of: fn(&FaultReport) -> Option<f64>| {
                faults.iter().copied().filter_map(of).reduce(f64::max).map_or("-".to_owned(), figure)
            };
            let unavailable = worst(|fault| Some(fault.unavailable_ms));
            let recovery = worst(|fault| Some(fault.anatomy.full_isr_ms? - fault.anatomy.healed_ms?));
            vec![kind, faults.len().to_string(), unavailable, recovery]
        });
        page.table(&["the worst of", "faults", "unavailable, ms", "heal to full ISR, ms"], rows);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::report;

    #[test]
    fn a_record_that_fails_breaks_a_run_only_under_chaos() {
        for (seed, outcome) in [(None, Outcome::Passed), (Some(7), Outcome::Broken)] {
            let mut run = report(1.0);
            (run.workload.chaos_seed, run.records.failed) = (seed, 1);
            run.judge_chaos();
            assert_eq!(run.outcome, outcome);
        }
    }

    #[test]
    fn faults_that_had_no_turn_are_a_warning_unless_the_run_stopped_early() {
        for (stopped_early, outcome) in [(None, Outcome::Passed), (Some("no room".to_owned()), Outcome::Broken)] {
            let mut run = Report { stopped_early, ..report(1.0) };
            (run.workload.chaos_seed, run.workload.faults) = (Some(7), vec!["kill-leader@8s".parse().unwrap(); 3]);
            run.judge_chaos();
            let text = run.summary().text();
            assert_eq!(run.outcome, outcome);
            for expected in ["seed 7: 1 of 3", "kill-leader@8s+3s", "2 of the 3 faults"] {
                assert!(text.contains(expected), "{expected}: {text}");
            }
        }
    }
}
