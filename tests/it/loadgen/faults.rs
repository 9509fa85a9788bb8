//! Faults on a local cluster.

use millrace_loadgen::report::{CurvePoint, FaultReport, Outcome};

use super::*;

/// Runs one fault, checks what every fault must show, and returns the report.
#[track_caller]
pub(super) fn survive(fault: &str, options: &str) -> (Report, FaultReport) {
    let report = Bench::new().local(3, &format!("{LIGHT} --duration 4s --fault {fault} {options}"), 0);
    let [fault] = report.faults.clone().try_into().unwrap();
    assert_all_delivered(&report);
    assert!(fault.victim.is_some(), "{fault:?}");
    let anatomy = fault.anatomy;
    assert!(anatomy.healed_ms.is_some() && anatomy.healed_ms <= anatomy.full_isr_ms, "{anatomy:?}");
    (report, fault)
}

/// More were due than planned only if the load had to wait for a fault.
#[track_caller]
pub(super) fn assert_all_delivered(report: &Report) {
    let (records, seconds) = (&report.records, report.workload.duration.as_secs());
    let has_waited = report.faults.iter().any(|fault| fault.at_s > seconds as f64 - 0.1);
    assert!(records.scheduled == 500 * seconds || has_waited && records.scheduled > 500 * seconds, "{records:?}");
    assert_eq!([records.acked, records.consumed, report.audit.log.as_ref().unwrap().read], [records.scheduled; 3]);
}

pub(super) fn has_role(fault: &FaultReport, role: &str) -> bool {
    fault.victim.as_ref().unwrap().roles.iter().any(|held| held == role)
}

/// So that only the kill, and never a busy machine, ends a session.
pub(super) const LONG_SESSIONS: &str = "-X broker.session.timeout.ms=120000";

#[test]
fn a_killed_leader_loses_nothing_and_its_outage_is_taken_apart() {
    let (_, fault) = survive("kill-leader@500ms+3s", LONG_SESSIONS);
    assert!(
        has_role(&fault, "partition leader") && (has_role(&fault, "controller") || has_role(&fault, "Raft leader"))
    );
    let steps = [fault.anatomy.detection_ms, fault.anatomy.election_ms, fault.anatomy.leader_and_isr_ms];
    assert!(steps[0].is_some() && steps.is_sorted() && fault.anatomy.first_ack_ms.is_some(), "{:?}", fault.anatomy);
}

#[test]
fn a_killed_follower_that_restarts_at_once_loses_nothing() {
    let (report, fault) = survive("kill-follower@3s+0", LONG_SESSIONS);
    let copies = report.brokers.counters["appended_bytes"] as f64
        / report.brokers.read_back_counters["fetch_bytes_cache"] as f64;
    assert!(copies > 2.4, "what the victim counted before its restart is missing: {copies}");
    assert!(has_role(&fault, "follower") && !has_role(&fault, "controller") && !has_role(&fault, "Raft leader"));
}

#[test]
fn a_killed_controller_is_replaced() {
    let (_, fault) = survive("kill-controller@500ms+3s", LONG_SESSIONS);
    assert!(has_role(&fault, "controller") && fault.anatomy.controller_ms.is_some(), "{fault:?}");
    assert!(fault.unavailable_ms > 0.0 && fault.latency_ms.during.ack.count > 0, "{fault:?}");
}

#[test]
fn a_series_of_restarts_takes_each_broker_in_turn_and_the_load_waits_for_the_last() {
    let faults = "--fault restart@0+1s --fault restart@0 --fault restart@0";
    let report = Bench::new().local(3, &format!("{LIGHT} {LONG_SESSIONS} --duration 1s {faults}"), 0);
    let victims: Vec<_> = report.faults.iter().map(|fault| fault.victim.as_ref().unwrap().broker).collect();
    assert_eq!(victims, [0, 1, 2]);
    assert!(report.records.scheduled as f64 > 500.0 * report.faults[2].at_s, "{:?}", report.records);
    assert_all_delivered(&report);
    for pair in report.faults.windows(2) {
        assert!(pair[0].at_s + pair[0].anatomy.full_isr_ms.unwrap() / 1e3 <= pair[1].at_s, "{pair:?}");
    }
}

#[test]
fn a_frozen_leader_loses_its_session_and_no_record() {
    let (report, fault) = survive("freeze-leader@500ms+5s", "");
    assert!(has_role(&fault, "partition leader") && report.brokers.sessions_expired > 0, "{:?}", report.brokers);
}

#[test]
fn a_frozen_follower_leaves_the_isr_and_returns() {
    let (_, fault) = survive("freeze-follower@500ms+5s", "");
    assert!(has_role(&fault, "follower") && fault.anatomy.election_ms.is_some(), "{fault:?}");
}

/// Every bound is a lower one, which a slow machine only helps to meet.
#[test]
fn a_freeze_of_two_seconds_is_spread_over_the_records_that_were_due_meanwhile() {
    let report =
        Bench::new().local(1, "--rate 1000 --size 100 --partitions 2 --duration 6s --fault freeze-leader@1s+2s", 0);
    assert_eq!(report.latency_ms.ack.count, 6000);
    assert!(report.faults[0].unavailable_ms > 1900.0 && report.latency_ms.ack.max > 1900.0, "{:?}", report.faults);
    // A record was due in each millisecond of the freeze, and each waited for what was left of it.
    let due_meanwhile = (6000.0 - report.faults[0].at_s * 1000.0).min(2000.0);
    let slower = |point: &CurvePoint| (100.0 - point.percentile) / 100.0 * 6000.0;
    let tail: Vec<_> = report.percentile_curve.iter().filter(|point| slower(point) < due_meanwhile - 200.0).collect();
    for point in &tail {
        assert!(point.ack_ms > 2000.0 - slower(point) - 100.0, "{point:?}");
    }
    assert!(report.latency_ms.ack.max - tail[0].ack_ms > slower(tail[0]) / 3.0, "{:?}", tail[0]);
    assert!(report.timeline.iter().filter(|point| point.records_per_s == 0.0).count() >= 10);
}

#[test]
fn records_that_fail_or_are_never_sent_stay_in_the_figures() {
    let bench = Bench::new();
    let options =
        "--rate 200 --size 100 --partitions 1 --duration 3s --delivery-timeout 1s --fault freeze-leader@1s+4s";
    let report = bench.local(1, options, 0);
    let records = &report.records;
    assert!(records.failed > 0 && records.acked + records.failed == 600, "{records:?}");
    assert_eq!(report.latency_ms.ack.count, 600);
    assert!(report.warnings.iter().any(|warning| warning.contains("records failed")));

    let report =
        bench.local(1, "--rate 1000000000 --size 16 --partitions 1 --subscriptions 0 --duration 1s --max-disk 2MB", 0);
    assert!(
        report.records.unsent > 0 && report.records.scheduled == report.latency_ms.ack.count,
        "{:?}",
        report.records
    );
}

#[test]
fn a_fault_that_hits_nothing_fails_the_run() {
    let bench = Bench::new();
    let report = bench.local(1, &format!("{LIGHT} --duration 1s --fault kill-follower@100ms"), 1);
    assert_eq!((report.outcome, report.audit.passed, &report.faults[0].victim), (Outcome::Broken, true, &None));
    assert!(bench.read("stdout").contains("hit nothing"));
    bench.run("loadgen --local 1 --duration 1s --fault kill-leader@2s").expect_error(1, "would hit nothing");
    bench.run("loadgen --local 1 --fault cut-leader@2s").expect_error(1, "needs --local 2 or more");
}

#[test]
fn ctrl_c_with_a_broker_frozen_leaves_no_process_and_no_file() {
    let (_turn, bench) = (Turn::wait(), Bench::new());
    let run = bench.spawn_local(3, &format!("{LIGHT} --duration 10m --fault freeze-leader@0+10m"));
    run.wait_for_output("stderr", "freeze-leader hits broker");
    let pids = bench.pids();
    assert_eq!(pids.len(), 3);
    run.signal(Signal::INT);
    run.finish().expect_error(130, "interrupted");
    assert!(pids.iter().all(|pid| !Path::new(&format!("/proc/{pid}")).exists()));
    assert_eq!(fs::read_dir(bench.path("data")).unwrap().count(), 0);
}

#[test]
fn a_broker_that_ends_by_itself_breaks_the_run() {
    let (_turn, bench) = (Turn::wait(), Bench::new());
    let run = bench.spawn_local(3, &format!("{LIGHT} --duration 10m"));
    run.wait_for_output("stderr", "MB/s");
    kill_process(Pid::from_raw(bench.pids()[1]).unwrap(), Signal::KILL).unwrap();
    assert!(run.finish().expect(1).stdout.contains("broker 1 ended"));
    assert!(bench.report().audit.passed);
}
