//! `--chaos`, and the faults that only a local cluster can be given.

use millrace_loadgen::report::Outcome;

use super::faults::{LONG_SESSIONS, assert_all_delivered, has_role, survive};
use super::*;

#[test]
fn a_drawn_schedule_is_played_and_reported_and_leaves_every_record_on_every_replica() {
    let (_turn, bench) = (Turn::wait(), Bench::new());
    let summary = bench.spawn_local(3, &format!("{LIGHT} --duration 15s --chaos 1 --keep")).finish().expect(0).stdout;
    let report = bench.report();
    assert!(report.audit.passed && report.workload.chaos_seed == Some(1));
    assert!(report.transactions.as_ref().is_some_and(|it| it.committed > 0 && it.kills_mid_commit > 0));
    let (drawn, played) = (&report.workload.faults, &report.faults);
    // A busy machine may leave no time for the last ones.
    assert!(!played.is_empty() && (played.len() == drawn.len() || !report.warnings.is_empty()), "{played:?}");
    for fault in played {
        assert!(drawn.iter().any(|it| it.kind == fault.kind && it.at.as_secs_f64() <= fault.at_s), "{fault:?}");
        assert!(fault.victim.is_some() && fault.anatomy.full_isr_ms.is_some(), "{fault:?}");
    }
    assert!(summary.contains("seed 1") && drawn.iter().all(|it| summary.contains(&it.to_string())), "{summary}");

    // The audit reads only from leaders.
    let home = fs::read_dir(bench.path("data")).unwrap().next().unwrap().unwrap().path();
    let [first, second, third] = [0, 1, 2].map(|broker| {
        let dir = |index| home.join(format!("broker-{broker}/data/{}-{index}", report.cluster.topics[0]));
        let dirs: Vec<_> = (0..report.workload.partitions).map(dir).collect();
        let dirs: Vec<_> = dirs.iter().map(|dir| dir.to_str().unwrap()).collect();
        bench.spawn("log dump --records", &dirs).finish().expect(0).stdout
    });
    // Markers and aborted records come on top.
    assert!(first.lines().count() as u64 > report.records.acked);
    assert!(first == second && first == third, "the replicas differ");
}

#[test]
fn chaos_and_its_faults_are_refused_where_they_cannot_work() {
    let (bench, cluster) = (Bench::new(), Cluster::prepare(1, &[]));
    let remote = format!("-b {}", cluster.bootstrap());
    for (options, expected) in [
        (format!("{remote} --chaos 1"), "--chaos needs --local"),
        (format!("{remote} --fault stall-leader@1s --fault-cmd true"), "stall-leader needs --local"),
        ("--local 3 --chaos 1 --acks 1".to_owned(), "needs --acks all"),
        ("--local 2 --fault wipe-leader@1s".to_owned(), "needs --local 3 or more"),
    ] {
        bench.run(&format!("loadgen {options}")).expect_error(1, expected);
    }
}

#[test]
fn killing_every_broker_at_once_stops_all_writes_and_loses_none() {
    let (_, fault) = survive("kill-all@500ms+2s", LONG_SESSIONS);
    assert!(fault.victim.as_ref().unwrap().others.len() == 2 && fault.unavailable_ms > 1900.0, "{fault:?}");
}

#[test]
fn a_leader_that_is_cut_off_is_replaced_though_clients_still_reach_it() {
    let (report, fault) = survive("cut-leader@500ms+5s", "");
    assert!(has_role(&fault, "partition leader") && fault.dropped_bytes > Some(0), "{fault:?}");
    // Any sooner, and the cut was not silent.
    assert!(fault.anatomy.detection_ms > Some(1000.0) && report.brokers.sessions_expired > 0, "{fault:?}");
}

/// The victim is the fourth broker, which does not vote, unless that has become the controller.
#[test]
fn a_follower_that_is_cut_off_leaves_the_isr() {
    let options = "--rate 500 --partitions 1 --replicas 4 --duration 3s --fault cut-follower@500ms+5s";
    let report = Bench::new().local(4, options, 0);
    let fault = &report.faults[0];
    assert_all_delivered(&report);
    assert!(!has_role(fault, "partition leader"), "{fault:?}");
    assert!(fault.anatomy.election_ms > Some(1000.0) && fault.dropped_bytes > Some(0), "{fault:?}");
}

#[test]
fn one_cut_link_holds_up_the_writes_that_cross_it() {
    let (_, fault) = survive("cut-link@500ms+2s", LONG_SESSIONS);
    assert!(fault.victim.as_ref().unwrap().others.len() == 1 && fault.dropped_bytes > Some(0), "{fault:?}");
    assert!(fault.unavailable_ms > 1900.0, "{fault:?}");
}

#[test]
fn a_kill_behind_the_proxy_is_noticed_without_a_timeout() {
    let faults = "--fault cut-link@0+0 --fault kill-leader@2s+3s";
    let report = Bench::new().local(3, &format!("{LIGHT} {LONG_SESSIONS} --duration 5s {faults}"), 0);
    let steps = report.faults[1].anatomy;
    assert!(steps.detection_ms.is_some() && steps.detection_ms < steps.healed_ms, "{steps:?}");
}

#[test]
fn a_wiped_broker_fetches_its_records_again_before_the_next_is_wiped() {
    let faults = "--fault wipe-leader@2s+0 --fault wipe-follower@2s+0";
    let report = Bench::new().local(3, &format!("{LIGHT} {LONG_SESSIONS} --duration 3s {faults}"), 0);
    let [first, second] = &report.faults[..] else { panic!("{:?}", report.faults) };
    assert!(first.at_s + first.anatomy.full_isr_ms.unwrap() / 1e3 <= second.at_s, "{first:?} {second:?}");
    let read_back = report.brokers.read_back_counters.iter().filter(|(name, _)| name.starts_with("fetch_bytes"));
    let copies = report.brokers.counters["appended_bytes"] as f64 / read_back.map(|(_, &n)| n as f64).sum::<f64>();
    assert!(copies > 3.2, "three replicas, and what the two victims held once more, should be written: {copies}");
    assert_all_delivered(&report);
}

#[test]
fn wiping_the_only_replica_fails_the_audit() {
    let options = format!("{LIGHT} --replicas 1 --duration 3s --delivery-timeout 3s --fault wipe-leader@2s+0");
    let report = Bench::new().local(3, &options, 3);
    assert!(report.outcome == Outcome::AuditFailed && report.records.lost > 0, "{:?}", report.records);
}

#[test]
fn a_broker_whose_disk_stalls_holds_up_writes_until_it_gives_up_its_places() {
    for kind in ["stall-leader", "stall-follower"] {
        let (_, fault) = survive(&format!("{kind}@500ms+9s"), LONG_SESSIONS);
        let steps = fault.anatomy;
        assert!(fault.unavailable_ms > 3000.0 && steps.election_ms.is_some(), "{fault:?}");
        assert!(steps.election_ms < steps.healed_ms, "{fault:?}");
    }
}
