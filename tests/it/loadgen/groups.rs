//! Runs whose consumers form groups.

use super::*;

#[test]
fn with_members_and_the_coordinator_killed_every_record_is_read_and_no_commit_goes_back() {
    let settings = "-X broker.session.timeout.ms=120000 -X ".to_owned() + &QUICK_GROUPS.join(" -X ");
    let faults = "--fault kill-consumer@1s+1s --fault kill-coordinator@3s+1s --fault kill-consumer@5s+0";
    let options = format!("{LIGHT} --duration 8s --groups --consumers 3 --subscriptions 2 --session-timeout 3s");
    let bench = Bench::new();
    let report = bench.local(3, &format!("{options} {faults} {settings} --html run.html"), 0);
    assert_eq!((report.records.acked, report.records.consumed), (4000, 8000));
    let groups = report.audit.groups.unwrap();
    assert!(groups.commits > 0 && groups.rewound == 0 && report.audit.passed, "{groups:?}");
    let [first, coordinator, second] = report.faults.try_into().unwrap();
    assert!(coordinator.victim.is_some() && second.consumer.is_some());
    // Nobody may take its partitions until its session has ended.
    assert!(first.consumer.unwrap().partitions > 0 && first.unavailable_ms > 1000.0);
    assert!(["stdout", "run.html"].iter().all(|file| bench.read(file).contains("unread for")));
}

#[test]
fn a_fault_of_groups_needs_them() {
    for fault in ["kill-consumer", "kill-coordinator"] {
        Bench::new().spawn_local(1, &format!("--fault {fault}@1s")).finish().expect_error(1, "needs --groups");
    }
}
