use super::*;
use crate::report::tests::report;
use crate::report::{Anatomy, CurvePoint, Filesystem, Findings, Outcome, Point};

/// Ten seconds, with a fault at 8 s after which nothing finishes for a step.
fn failover(name: &str) -> Report {
    let mut run = report(4.0);
    run.workload.name = name.to_owned();
    run.faults[0].unavailable_from_ms = 300.0;
    run.faults[0].anatomy =
        Anatomy { detection_ms: Some(10.0), first_ack_ms: Some(40.0), full_isr_ms: Some(1000.0), ..Anatomy::default() };
    let point = |step| {
        let latency_ms = if step == 81 { Default::default() } else { run.latency_ms.clone() };
        Point { at_s: f64::from(step) / 10.0, records_per_s: 1000.0, latency_ms, ..Point::default() }
    };
    run.timeline = (1..=100).map(point).collect();
    run.percentile_curve =
        [0.0, 100.0].map(|percentile| CurvePoint { percentile, ack_ms: 1.0, end_to_end_ms: 2.0 }).into();
    run
}

fn both_forms(report: &Report) -> [String; 2] {
    [page(&[Run::new(report)], None), failover_chart(&Run::new(report))]
}

#[test]
fn a_fault_is_marked_where_it_struck_and_for_as_long_as_it_lasted() {
    for markup in both_forms(&failover("a")) {
        assert!(markup.contains(r#""outage"><rect x="83.00%" width="0.40%""#));
        assert!(markup.contains(r#""degraded"><rect x="80.00%" width="10.00%""#));
    }
}

#[test]
fn a_step_in_which_nothing_finished_is_a_gap_and_not_a_latency_of_zero() {
    let image = failover_chart(&Run::new(&failover("a")));
    assert!(image.contains("L80.00 100.0M82.00 100.0L"), "{image}");
}

#[test]
fn each_step_of_an_outage_starts_where_the_last_one_ended() {
    let [page, _] = both_forms(&failover("a"));
    assert!(page.contains("left:0.0%;width:25.0%") && page.contains("left:25.0%;width:75.0%"));
    assert!(page.contains("40.0 ms<small>+30.0 ms") && !page.contains("New controller"));
}

#[test]
fn overlaid_runs_get_a_colour_each_and_namesakes_go_by_their_files() {
    let results = [("x.json", "same"), ("y.json", "same"), ("z.json", "other")];
    let results = results.map(|(path, name)| (PathBuf::from(path), failover(name)));
    let page = page(&Run::all(&results), None);
    for key in [r#"s0">x.json<"#, r#"s1">y.json<"#, r#"s2">other<"#] {
        assert!(page.contains(key), "{key}");
    }
    let charts = page.matches("<figure>").count();
    assert_eq!(page.matches(r#"class="line s2""#).count(), charts);
    assert_eq!(page.matches("Writes unavailable for").count(), 3);
}

#[test]
fn words_from_the_user_stay_text() {
    let hostile = "</title></style><script>alert(1)</script>\"' onload=&amp;\u{0}\u{202e}";
    let text = || hostile.to_owned();
    let mut run = failover(hostile);
    run.fail(Outcome::AuditFailed, text());
    (run.warnings, run.left_behind, run.cluster.settings) = (vec![text()], vec![text()], vec![text()]);
    (run.millrace_version, run.host.cpu, run.host.kernel, run.audit.meaning) = (text(), text(), text(), text());
    run.host.filesystem =
        Some(Filesystem { path: text(), kind: text(), device: text(), options: text(), free_bytes: 0 });
    run.audit.log = Some(Findings { examples: vec![text()], ..Findings::default() });
    run.workload.topic_settings.insert(text(), text());
    let victim = run.faults[0].victim.as_mut().unwrap();
    (victim.address, victim.roles) = (text(), vec![text()]);

    let overlaid = page(&[Run::new(&run), Run::new(&run)], Some(&run.summary()));
    for markup in both_forms(&run).into_iter().chain([overlaid]) {
        assert!(markup.contains("&#60;script&#62;alert(1)&#60;/script&#62;&#34;&#39; onload=&#38;amp;"));
        assert!(!markup.contains("<script") && !markup.contains("' onload") && !markup.contains(['\0', '\u{202e}']));
    }
}

#[test]
fn nothing_is_fetched() {
    for markup in both_forms(&failover("a")) {
        for reference in ["src=", "href=", "url(", "@import", "<script", "<link"] {
            assert!(!markup.contains(reference), "{reference}");
        }
    }
}

#[test]
fn empty_and_absurd_results_draw_within_bounds() {
    let mut absurd = failover("a");
    for (point, value) in absurd.timeline.iter_mut().zip([f64::MAX, f64::MIN, 0.0, 1e-300]) {
        (point.at_s, point.records_per_s, point.latency_ms.ack.p99) = (value, value, value);
    }
    (absurd.faults[0].at_s, absurd.percentile_curve[0].percentile) = (f64::MIN, f64::MAX);
    absurd.latency_ms.ack.count = u64::MAX;
    for markup in [absurd, Report::default()].iter().flat_map(both_forms) {
        assert!(!markup.contains("NaN") && !markup.contains("inf%") && markup.len() < 100_000);
    }
}

#[test]
fn an_audit_that_could_not_read_the_log_does_not_claim_that_nothing_was_lost() {
    assert!(page(&[Run::new(&Report::default())], None).contains("Records lost</small><b>unknown"));
}
