//! Whether one set of runs is worse than another.

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use serde_json::Value;

use super::summary::figure;
use super::{Document, Outcome, Report};

/// Its name, whether more is better, and where a run has it.
type Metric = (&'static str, bool, fn(&Report) -> Option<f64>);

const METRICS: [Metric; 8] = [
    ("records/s", true, |run| Some(run.throughput.records_per_s)),
    ("commits/s", true, |run| Some(run.transactions.as_ref()?.commits_per_s)),
    ("ack p50 ms", false, |run| Some(run.latency_ms.ack.p50)),
    ("ack p99 ms", false, |run| Some(run.latency_ms.ack.p99)),
    ("ack p99.9 ms", false, |run| Some(run.latency_ms.ack.p999)),
    ("end-to-end p99 ms", false, |run| Some(run.latency_ms.end_to_end).filter(|it| it.count > 0).map(|it| it.p99)),
    ("unavailable ms", false, Report::longest_unavailable_ms),
    ("broker CPU-s/GB", false, |run| run.brokers.cpu_s_per_gb),
];

/// A metric has regressed if its median is worse by more than `tolerance`, and every new run is worse than every old
/// one. The second condition is what lets repeated runs tell a change from noise.
pub fn compare(base: &[(PathBuf, Report)], new: &[(PathBuf, Report)], tolerance: f64) -> Result<(Document, Outcome)> {
    let (Some((first_path, first)), false) = (base.first(), new.is_empty()) else {
        bail!("there must be at least one run on each side");
    };
    let expected = conditions(first)?;
    for (path, run) in base.iter().chain(new) {
        ensure!(run.outcome != Outcome::Broken, "{} is a broken run, whose figures mean little", path.display());
        if let Some(reason) = &run.stopped_early {
            bail!("{} stopped early, so its figures are of another workload: {reason}", path.display());
        }
        if let Some((name, value)) =
            conditions(run)?.into_iter().find(|(name, value)| expected.get(name) != Some(value))
        {
            let (first_path, path, other) = (first_path.display(), path.display(), &expected[&name]);
            bail!("the workloads differ: {name} is {other} in {first_path} and {value} in {path}");
        }
    }

    let mut page = Document::default();
    let mut outcome = Outcome::Passed;
    page.heading(format!("{} base and {} new runs, tolerance {}%", base.len(), new.len(), figure(tolerance * 100.0)));
    // Sweeps end at different rates, and every figure but the first follows from the rate.
    let metrics = if first.sweep.is_empty() { &METRICS[..] } else { &METRICS[..1] };
    let rows = metrics.iter().filter_map(|(name, more_is_better, read)| {
        let (before, after) = (Spread::of(base, *read)?, Spread::of(new, *read)?);
        let change = if after.median == before.median { 0.0 } else { after.median / before.median - 1.0 };
        let overlaps = after.least <= before.most && before.least <= after.most;
        let verdict = match (change.abs() > tolerance, overlaps, (change > 0.0) == *more_is_better) {
            (false, ..) => "same",
            (true, true, _) => "noise",
            (true, false, true) => "better",
            (true, false, false) => {
                outcome = Outcome::ThresholdMissed;
                "WORSE"
            }
        };
        Some(vec![name.to_string(), before.show(), after.show(), format!("{:+.1}%", change * 100.0), verdict.into()])
    });
    page.table(&["median (range)", "base", "new", "change", "verdict"], rows);

    for (path, _) in new.iter().filter(|(_, run)| run.outcome == Outcome::AuditFailed) {
        page.fact("Problem", format!("{} failed its audit", path.display()));
        outcome = Outcome::AuditFailed;
    }
    if base.iter().chain(new).any(|(_, run)| (&run.host.cpu, run.host.cores) != (&first.host.cpu, first.host.cores)) {
        page.fact("Warning", "The runs were made on different hardware.");
    }
    Ok((page, outcome))
}

/// What must be equal. Settings of brokers and topics may differ: they are what a comparison is for.
fn conditions(run: &Report) -> Result<serde_json::Map<String, Value>> {
    let mut fields: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(&run.workload)?)?;
    fields.retain(|name, _| !matches!(name.as_str(), "name" | "topic_settings"));
    fields.insert("brokers".to_owned(), run.cluster.brokers.len().into());
    fields.insert("sweep_p99_ms".to_owned(), run.sweep_p99_ms.into());
    if !run.sweep.is_empty() {
        fields.insert("rate".to_owned(), "a sweep".into());
    }
    Ok(fields)
}

struct Spread {
    least: f64,
    median: f64,
    most: f64,
}

impl Spread {
    fn of(runs: &[(PathBuf, Report)], read: fn(&Report) -> Option<f64>) -> Option<Self> {
        let mut values = runs.iter().map(|(_, run)| read(run)).collect::<Option<Vec<_>>>()?;
        values.sort_by(f64::total_cmp);
        let (least, most) = (*values.first()?, *values.last()?);
        Some(Self { least, median: values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]), most })
    }

    fn show(&self) -> String {
        let [least, median, most] = [self.least, self.median, self.most].map(figure);
        if least == most { median } else { format!("{median} ({least}-{most})") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::tests::report;

    fn runs(p99s: &[f64]) -> Vec<(PathBuf, Report)> {
        p99s.iter().map(|&p99| (format!("{p99}.json").into(), report(p99))).collect()
    }

    fn verdict(base: &[f64], new: &[f64]) -> (String, Outcome) {
        let (page, outcome) = compare(&runs(base), &runs(new), 0.1).unwrap();
        let text = page.text();
        let row = text.lines().find(|line| line.contains("ack p99 ms")).unwrap();
        (row.split_whitespace().last().unwrap().to_owned(), outcome)
    }

    #[test]
    fn only_a_change_beyond_both_the_tolerance_and_the_noise_is_a_regression() {
        assert_eq!(verdict(&[10.0], &[10.9]), ("same".into(), Outcome::Passed));
        assert_eq!(verdict(&[10.0], &[11.1]), ("WORSE".into(), Outcome::ThresholdMissed));
        assert_eq!(verdict(&[10.0], &[8.0]), ("better".into(), Outcome::Passed));
        assert_eq!(verdict(&[9.0, 10.0, 14.0], &[12.0, 13.0, 15.0]), ("noise".into(), Outcome::Passed));
        assert_eq!(verdict(&[9.0, 10.0, 11.0], &[10.0, 10.5, 90.0]), ("same".into(), Outcome::Passed));
    }

    #[test]
    fn runs_of_different_workloads_and_broken_runs_are_refused() {
        let mut new = runs(&[2.0]);
        new[0].1.workload.name = "another name".into();
        new[0].1.outcome = Outcome::AuditFailed;
        assert_eq!(compare(&runs(&[1.0]), &new, 0.1).unwrap().1, Outcome::AuditFailed);
        new[0].1.workload.size = 100;
        let refusal = |new| compare(&runs(&[1.0]), new, 0.1).err().unwrap().to_string();
        assert_eq!(refusal(&new), "the workloads differ: size is 1024 in 1.json and 100 in 2.json");
        let broken = [("b.json".into(), Report { outcome: Outcome::Broken, ..report(1.0) })];
        assert!(refusal(&broken).contains("b.json is a broken run"));
    }

    #[test]
    fn runs_that_stopped_early_or_had_other_brokers_are_refused() {
        let refusal = |run| compare(&runs(&[1.0]), &[("b.json".into(), run)], 0.1).err().unwrap().to_string();
        assert!(refusal(Report { stopped_early: Some("a full disk".into()), ..report(1.0) }).contains("stopped early"));
        let mut larger = report(1.0);
        larger.cluster.brokers.push(Default::default());
        assert!(refusal(larger).contains("brokers is 0 in 1.json and 1 in b.json"));
    }

    #[test]
    fn sweeps_to_the_same_limit_are_compared_by_their_rate_alone() {
        let sweep = |p99, limit| {
            [("s.json".into(), Report { sweep: vec![Default::default()], sweep_p99_ms: Some(limit), ..report(p99) })]
        };
        let (page, outcome) = compare(&sweep(1.0, 20.0), &sweep(19.0, 20.0), 0.1).unwrap();
        assert!(outcome == Outcome::Passed && page.text().contains("records/s") && !page.text().contains("p99"));
        assert!(compare(&sweep(1.0, 20.0), &sweep(1.0, 30.0), 0.1).err().unwrap().to_string().contains("sweep_p99_ms"));
    }
}
