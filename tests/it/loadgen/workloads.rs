//! The shapes of load.

use millrace_loadgen::workload::Rate;

use super::*;

#[test]
fn a_workload_file_with_many_of_everything_is_sent_read_and_audited_in_full() {
    let bench = Bench::new();
    let file = "name: many\ntopics: 2\npartitionsPerTopic: 3\nproducersPerTopic: 3\nsubscriptionsPerTopic: 2\n\
        consumerPerSubscription: 4\nkeyDistributor: RANDOM_NANO\nmessageSize: 4096\nrandomBytesRatio: 0.1\n\
        producerRate: 99\ntestDurationMinutes: 5\ncompression: zstd\nlinger: 5ms\nwarmup: 500ms\n";
    fs::write(bench.path("many.yaml"), file).unwrap();
    let report = bench.local(3, "-w many.yaml --rate 400 --duration 1s -c durability=written", 0);
    assert_eq!((report.workload.name.as_str(), report.workload.replicas), ("many", Some(3)));
    assert_eq!((report.records.acked, report.records.consumed, report.audit.log.unwrap().read), (600, 1200, 600));
    assert!(report.timeline[0].at_s < 0.0);
    assert_eq!([report.latency_ms.ack.count, report.latency_ms.end_to_end.count], [400, 800], "without the warm-up");
    assert!(report.brokers.counters["appended_bytes"] < 600 * 4096, "three compressed replicas are less than one");
    assert!(report.brokers.cpu_s_per_gb.unwrap() > 0.0 && report.brokers.peak_memory_bytes.unwrap() > 1 << 20);
}

#[test]
fn values_compress_only_if_a_batch_repeats_them() {
    let (bench, cluster) = (Bench::new(), Cluster::start(1, &[]));
    let stored_share = |options: &str| {
        let load = "--rate 1000 --partitions 1 --duration 500ms --compression zstd --linger 200ms --json run.json";
        bench.run(&format!("loadgen -b {} {load} {options}", cluster.bootstrap())).expect(0);
        let throughput = bench.report().throughput;
        throughput.stored_mb_per_s / throughput.mb_per_s
    };
    let shares = ["", "--payload-pool 1", "--payload-pool 1 --batch-size 1KiB"].map(stored_share);
    assert!(shares[0] > 0.97 && shares[1] < 0.5 && shares[2] > 0.97, "{shares:?}");
}

#[test]
fn the_report_says_what_acks_0_and_1_promise() {
    for acks in ["0", "1"] {
        let bench = Bench::new();
        let report =
            bench.local(3, &format!("{LIGHT} --duration 500ms --acks {acks} -X broker.session.timeout.ms=120000"), 0);
        assert_eq!(report.audit.log.unwrap().read, 250);
        assert!(bench.read("stdout").contains(&format!("that is the cost of acks={acks}")));
    }
}

#[test]
fn the_maximum_rate_stops_at_the_disk_limit_and_says_so() {
    let bench = Bench::new();
    let report = bench.local(1, "--rate max --size 16KiB --partitions 2 --duration 10m --max-disk 100MB", 0);
    assert!(report.stopped_early.unwrap().contains("--max-disk") && bench.read("stdout").contains("Stopped early"));
    assert!(report.workload.rate == Rate::Max && report.records.consumed == report.records.acked);
    assert!(report.brokers.counters["appended_bytes"] < 100_000_000, "{:?}", report.brokers);
}

#[test]
fn a_backlog_is_written_before_it_is_read_and_the_run_waits_for_it() {
    let report = Bench::new().local(1, "--rate 1000 --size 1000 --partitions 2 --duration 200ms --backlog 1MB", 0);
    assert!(report.records.acked >= 1000 && report.records.consumed == report.records.acked);
    assert!(report.consumer_lag.backlog_drain_s.is_some() && report.latency_ms.end_to_end.max > 900.0);
}

/// At the given rate, the backlog would take a minute and a half to write.
#[test]
fn a_prefilled_backlog_is_read_only_after_the_users_command() {
    let (bench, _turn) = (Bench::new(), Turn::wait());
    let load = "--rate 100 --size 1000 --partitions 2 --duration 200ms --backlog 9MB --prefill --json run.json";
    let run =
        |command| bench.spawn(&format!("loadgen --local 1 --dir data {load}"), &["--backlog-cmd", command]).finish();
    run("sleep 1").expect(0);
    let Report { records, consumer_lag, latency_ms, .. } = bench.report();
    assert!(records.acked >= 9000 && records.consumed == records.acked && records.unsent == 0);
    assert!(consumer_lag.backlog_ack_ms.unwrap().count < 9000 && latency_ms.end_to_end.p50 > 1000.0);
    assert!(run("exit 7").expect(1).stdout.contains("--backlog-cmd failed"));
}

#[test]
fn without_a_reading_of_the_log_the_live_consumers_are_the_audit() {
    let report = Bench::new().local(1, &format!("{LIGHT} --duration 200ms --no-read-back"), 0);
    assert!(report.audit.passed && report.audit.log.is_none() && report.audit.live.unwrap().read == 100);
    Bench::new().run("loadgen --local 1 --no-read-back --subscriptions 0").expect_error(1, "nothing is audited");
}

#[test]
fn a_sweep_reports_its_steps_and_fails_if_no_rate_will_do() {
    let report = Bench::new().local(1, "--sweep-p99 1us --rate 40 --partitions 1 --duration 200ms", 4);
    assert_eq!(report.sweep.iter().map(|step| step.rate).collect::<Vec<_>>(), [40, 20, 10, 5, 2, 1]);
    assert!(report.problems[0].contains("no rate"));
}

/// The disk limit stands in for a cluster's capacity, which no test can rely on.
#[test]
fn a_sweep_reports_the_fastest_run_that_passed() {
    let report = Bench::new().local(1, "--sweep-p99 1h --rate 400 --partitions 1 --duration 500ms --max-disk 1MB", 0);
    let best = report.sweep.iter().filter(|step| step.within_limit).map(|step| step.rate).max().unwrap();
    assert!(report.sweep.iter().any(|step| !step.within_limit && step.rate > best), "{:?}", report.sweep);
    assert_eq!((report.workload.rate, report.records.acked), (Rate::new(best), best.div_ceil(2)));
    assert!(report.warnings.iter().any(|warning| warning.contains("--max-disk")), "{:?}", report.warnings);
}

#[test]
fn keep_leaves_a_cluster_that_can_be_reopened() {
    let (_turn, bench) = (Turn::wait(), Bench::new());
    bench.spawn_local(1, &format!("{LIGHT} --duration 200ms --keep")).finish().expect(0);
    let report = bench.report();
    let dir = report.host.filesystem.unwrap().path;
    assert!(report.left_behind[0].ends_with(Path::new(&dir).file_name().unwrap().to_str().unwrap()));
    wait_until_ended(&bench.pids());

    let ports = millrace_loadgen::cluster::Ports::claim().unwrap();
    let words = format!("cluster --brokers 1 -X shards=1 --port {} --dir", ports.client(0));
    let cluster = bench.spawn(&words, &[&dir]);
    cluster.wait_for_output("stdout", "ready");
    let listed = Bench::new().run(&format!("topic list -b 127.0.0.1:{}", ports.client(0))).expect(0).stdout;
    assert!(listed.contains(&report.cluster.topics[0]));
}

#[test]
fn a_run_that_cannot_begin_says_why_and_leaves_nothing() {
    let bench = Bench::new();
    bench.run("loadgen").expect_error(2, "--local");
    bench.run("loadgen --local 1 --json no/such/run.json").expect_error(1, "cannot write no/such/run.json");
    bench.run("loadgen --local 1 --hdr-log -").expect_error(1, "--hdr-log needs a file");
    for faults in ["", "--groups --fault kill-consumer@1s"] {
        bench.run(&format!("loadgen --local 1 --max-unavailable 1s {faults}")).expect_error(1, "a broker's fault");
    }
    bench.spawn_local(1, "-X num.partition=1").finish().expect_error(1, "num.partition");
    bench.spawn_local(1, "-c durability=maybe").finish().expect_error(1, "durability");
    assert_eq!(fs::read_dir(bench.path("data")).unwrap().count(), 0);
}
