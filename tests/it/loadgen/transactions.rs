//! Runs whose producers write in transactions.

use super::faults::LONG_SESSIONS;
use super::*;

const FEW_COORDINATORS: &str = "-X transaction.state.log.num.partitions=3 -X offsets.topic.num.partitions=3";

#[test]
fn a_kill_between_the_decision_and_its_markers_tears_nothing() {
    let load = "--producers 3 --transactional 2 --abort-ratio 0.3 --duration 3s --fault kill-mid-commit@1s+500ms";
    let bench = Bench::new();
    let report = bench.local(3, &format!("{LIGHT} {LONG_SESSIONS} {FEW_COORDINATORS} {load} --html run.html"), 0);
    let counts = report.transactions.unwrap();
    assert!(counts.committed > 0 && counts.aborted > 0 && counts.kills_mid_commit == 1, "{counts:?}");
    assert!(report.audit.passed && report.faults[0].resumed_transactions > Some(0));
    assert_eq!(report.audit.log.unwrap().read, report.records.acked);
    assert!(["stdout", "run.html"].iter().all(|file| bench.read(file).contains("1 kill between a decision")));
}

#[test]
fn what_transactions_cannot_do_is_refused() {
    for (options, expected) in [
        ("--fault kill-mid-commit@1s", "needs --transactional"),
        ("--transactional 2 --producers 1", "more than --producers"),
        ("--transactional 1 --acks 1", "needs --acks all"),
        ("--transactional 1 --abort-ratio 1", "must be below 1"),
        ("--transactional 1 --transaction-size 0", "must be 1 to"),
    ] {
        Bench::new().spawn_local(1, options).finish().expect_error(1, expected);
    }
}

#[cfg(feature = "kafka-driver")]
#[test]
fn librdkafka_passes_the_audit_unless_it_is_made_to_read_aborted_records() {
    let load = format!("--driver kafka {LIGHT} {FEW_COORDINATORS} --duration 1s --transactional 2 --abort-ratio 0.5");
    let report = Bench::new().local(1, &load, 0);
    assert!(report.audit.passed && report.transactions.unwrap().aborted > 0);
    let report = Bench::new().local(1, &format!("{load} -K isolation.level=read_uncommitted"), 3);
    assert!(report.audit.transactions.unwrap().aborted_read > 0 && report.audit.log.unwrap().phantom > 0);
}
