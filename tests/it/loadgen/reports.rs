//! What a run writes, and the commands that read it.

use super::*;

#[test]
fn one_run_gives_every_format_and_can_be_shown_and_compared_later() {
    let bench = Bench::new();
    let limits = "--max-p99 1h --max-p999 1h --min-rate 1";
    let report =
        bench.local(1, &format!("{LIGHT} --duration 2s --name <b> --markdown run.md --hdr-log run.hlog {limits}"), 0);
    let summary = bench.read("stdout");
    assert!(
        summary.contains("1000 acknowledged") && summary.contains("by splice") && summary.contains("PASSED"),
        "{summary}"
    );
    assert!(bench.read("run.md").starts_with("### Load test: \\<b\\>\n"));
    assert!(report.timeline_step_ms == 100 && !report.timeline.is_empty() && !report.host.kernel.is_empty());

    let mut json: serde_json::Value = serde_json::from_str(&bench.read("run.json")).unwrap();
    let promised = "schema_version records/acked records/lost records/duplicated records/reordered \
        throughput/records_per_s throughput/mb_per_s latency_ms/ack/p50 latency_ms/ack/p99 latency_ms/end_to_end/p999 \
        latency_ms/end_to_end/max";
    for field in promised.split_whitespace() {
        assert!(json.pointer(&format!("/{field}")).is_some_and(|value| value.is_number()), "{field}");
    }

    let log = bench.read("run.hlog");
    for tag in ["ack", "end_to_end"] {
        assert_eq!(recorded_in(&log, tag), 1000);
    }

    assert_eq!(bench.run("loadgen report run.json").expect(0).stdout, summary);
    assert_eq!(bench.run("loadgen report run.json --markdown -").expect(0).stdout, bench.read("run.md"));

    json["latency_ms"]["ack"]["p99"] = (report.latency_ms.ack.p99 * 1.5).into();
    fs::write(bench.path("slow.json"), json.to_string()).unwrap();
    let compare = |options: &str| bench.run(&format!("loadgen compare --base run.json run.json --new {options}"));
    compare("run.json").expect(0);
    compare("slow.json --tolerance 60%").expect(0);
    compare("slow.json slow.json --markdown verdict.md").expect(4);
    assert!(bench.read("verdict.md").contains("| +50.0% | WORSE |"));
    json["workload"]["partitions"] = 7.into();
    fs::write(bench.path("other.json"), json.to_string()).unwrap();
    compare("other.json").expect_error(1, "the workloads differ: partitions");
    compare("run.md").expect_error(1, "not a result");
}

fn recorded_in(log: &str, tag: &str) -> u64 {
    use base64::Engine;
    use hdrhistogram::serialization::Deserializer;
    use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};

    let count = |entry| match entry {
        LogEntry::Interval(interval) if interval.tag().is_some_and(|it| it.as_str() == tag) => {
            let bytes = base64::engine::general_purpose::STANDARD.decode(interval.encoded_histogram()).unwrap();
            Deserializer::new().deserialize::<u64, _>(&mut &bytes[..]).unwrap().len()
        }
        _ => 0,
    };
    IntervalLogIterator::new(log.as_bytes()).map(Result::unwrap).map(count).sum()
}

#[test]
fn a_missed_threshold_has_its_own_exit_status_and_json_can_take_standard_output() {
    let (_turn, bench) = (Turn::wait(), Bench::new());
    let load = format!("{LIGHT} --duration 2s --fault freeze-leader@0+100ms");
    let limits = "--max-p99 1us --max-p999 1us --max-unavailable 1us --min-rate 1000000";
    let run = bench.run(&format!("loadgen --local 1 --dir . -X shards=1 {load} {limits} --json - -q"));
    let run = run.expect(4);
    let report: Report = serde_json::from_str(&run.stdout).unwrap();
    assert!(report.audit.passed && report.problems.len() == 4, "{:?}", report.problems);
    for (problem, option) in report.problems.iter().zip(limits.split(' ').step_by(2)) {
        assert!(problem.contains(option), "{problem}");
    }
    assert!(run.stderr.starts_with("Load test"), "{}", run.stderr);
}

#[test]
fn a_quiet_run_prints_its_summary_and_no_progress() {
    let (bench, _turn) = (Bench::new(), Turn::wait());
    let [loud, quiet] =
        ["", "-q"].map(|flag| bench.spawn_local(1, &format!("{LIGHT} --duration 3s {flag}")).finish().expect(0));
    assert!(loud.stderr.contains("worst p99") && !quiet.stderr.contains("worst p99"), "{}", quiet.stderr);
    assert!(quiet.stdout.contains("Audit passed"), "{}", quiet.stdout);
}
