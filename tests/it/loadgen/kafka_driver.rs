//! Runs through librdkafka. They need `--features kafka-driver`, but for the one that shows its absence.

use super::*;

#[cfg(not(feature = "kafka-driver"))]
#[test]
fn a_program_without_the_driver_says_how_to_get_it() {
    Bench::new().spawn_local(1, "--driver kafka").finish().expect_error(1, "--features kafka-driver");
}

#[test]
fn what_needs_the_other_driver_is_refused() {
    let bench = Bench::new();
    bench.run("loadgen --local 1 -K linger.ms=5").expect_error(1, "-K needs --driver kafka");
    bench.run("loadgen --local 3 --driver kafka --fault kill-controller@1s").expect_error(1, "needs the native driver");
}

#[cfg(feature = "kafka-driver")]
mod built {
    use super::*;

    #[test]
    fn every_record_of_several_topics_and_clients_is_acknowledged_and_audited() {
        let shape = "--topics 2 --producers 3 --subscriptions 2 --consumers 2 --keys random --compression zstd";
        let report = Bench::new().local(1, &format!("--driver kafka {LIGHT} --duration 1s {shape}"), 0);
        assert_eq!((report.records.acked, report.records.consumed), (500, 1000));
        assert!(report.audit.passed && report.audit.log.unwrap().read == 500);
    }

    /// Each producer has room for 64 of these records.
    #[test]
    fn a_full_queue_holds_the_producer_back_and_fails_nothing() {
        let load = "--size 500KB --producers 2 --partitions 2 --backlog 100MB --prefill --rate 10 --duration 100ms";
        let report = Bench::new().local(1, &format!("--driver kafka {load}"), 0);
        assert!(report.records.acked >= 200 && report.records.failed == 0 && report.audit.passed);
    }

    #[test]
    fn a_killed_leader_is_a_stall_and_no_loss() {
        let report =
            Bench::new().local(3, &format!("--driver kafka {LIGHT} --duration 4s --fault kill-leader@1s+1s"), 0);
        let fault = &report.faults[0];
        assert!(fault.victim.as_ref().unwrap().partitions_led > 0 && fault.anatomy.full_isr_ms.is_some());
        assert!(fault.unavailable_ms > 0.0 && report.records.acked == 2000 && report.audit.passed);
    }

    #[test]
    fn refused_records_are_failures_and_a_strangers_record_fails_the_audit() {
        let (bench, cluster) = (Bench::new(), Cluster::start(1, &[]));
        let run = format!("loadgen -b {} --driver kafka --json run.json {LIGHT}", cluster.bootstrap());
        bench.run(&format!("{run} --duration 100ms -c max.message.bytes=100")).expect(1);
        let Report { records, warnings, .. } = bench.report();
        assert!((records.acked, records.failed) == (0, 50) && warnings[0].contains("not written"), "{warnings:?}");

        let intrude = format!("echo stranger | '{BINARY}' produce $MILLRACE_TOPICS -b {}", cluster.bootstrap());
        bench.spawn(&format!("{run} --duration 1s --backlog 1KB"), &["--backlog-cmd", &intrude]).finish().expect(3);
        let Report { audit, left_behind, .. } = bench.report();
        assert_eq!([audit.live.unwrap().corrupt, audit.log.unwrap().corrupt], [1, 1]);
        assert!(left_behind.is_empty());

        bench.run(&format!("{run} -K no.such=1")).expect_error(1, "no.such");
        bench.run(&format!("{run} --replicas 3")).expect_error(1, "cannot create the topic");
    }
}
