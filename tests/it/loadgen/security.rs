use millrace_wire::sasl::SecurityProtocol;

use super::*;

#[test]
fn a_local_run_over_sasl_ssl_passes_its_audit_and_its_report_has_no_secret() {
    let (bench, secret) = (Bench::new(), "-X cluster.secret.file= -X cluster.secret=hunter2hunter2hunter2");
    let report =
        bench.local(3, &format!("{LIGHT} --warmup 0s --duration 1s --html run.html --security sasl_ssl {secret}"), 0);
    assert!(report.records.acked > 0 && report.cluster.security == "SASL_SSL");
    assert!(report.cluster.settings.contains(&"cluster.secret=[hidden]".to_owned()));
    for file in ["run.json", "run.html", "stdout", "stderr"] {
        assert!(!bench.read(file).contains("hunter2"), "{file}");
    }
}

#[test]
fn a_run_logs_in_to_a_cluster_that_is_running() {
    let (bench, cluster) = (Bench::new(), Cluster::secured(SecurityProtocol::SASL_PLAINTEXT, 1, &[]));
    let run = format!("loadgen -b {} {LIGHT} --warmup 0s --duration 500ms", cluster.bootstrap());
    assert!(bench.run(&run).stderr.contains("needs a SASL user and password"));
    bench.run(&format!("{run} --command-config {}", cluster.path("client.properties").display())).expect(0);
}
