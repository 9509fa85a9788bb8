//! Runs on a cluster that the generator did not start.

use std::os::unix::fs::PermissionsExt;

use millrace_loadgen::report::Outcome;
use millrace_wire::BrokerId;

use super::*;

fn spawn<'a>(bench: &'a Bench, cluster: &Cluster, options: &str, commands: &[&str]) -> Running<'a> {
    bench.spawn(&format!("loadgen -b {} --json run.json {LIGHT} {options}", cluster.bootstrap()), commands)
}

fn topics(cluster: &Cluster) -> Vec<String> {
    cluster.metadata(BrokerId(0)).unwrap().topics.into_iter().map(|topic| topic.name).collect()
}

/// A command that signals the victim, and notes its environment.
fn signal_command(cluster: &mut Cluster, signal: &str) -> String {
    let home = cluster.broker(BrokerId(0)).data_dir().join("../..");
    let note = "echo $MILLRACE_FAULT $MILLRACE_VICTIM_ID $MILLRACE_VICTIM_HOST:$MILLRACE_VICTIM_PORT $MILLRACE_TOPICS";
    format!("kill -{signal} $(cat '{}'/broker-$MILLRACE_VICTIM_ID/pid) && {note} > {signal}", home.display())
}

#[test]
fn the_users_commands_get_the_victim_from_the_environment_and_the_topic_is_removed() {
    let (bench, mut cluster) = (Bench::new(), Cluster::start(3, &[SHORT_SESSIONS]));
    let [freeze, thaw] = ["STOP", "CONT"].map(|signal| signal_command(&mut cluster, signal));
    let commands = ["--fault-cmd", &freeze, "--heal-cmd", &thaw];
    spawn(&bench, &cluster, "--duration 3s --fault cut-leader@500ms", &commands).finish().expect(0);

    let report = bench.report();
    let victim = report.faults[0].victim.as_ref().unwrap();
    let expected = format!("cut-leader {} {} {}\n", victim.broker, victim.address, report.cluster.topics[0]);
    assert_eq!([bench.read("STOP"), bench.read("CONT")], [expected.as_str(); 2]);
    assert!(report.faults[0].anatomy.full_isr_ms.is_some() && report.records.acked == 1500);
    assert!(report.left_behind.is_empty() && report.brokers.cpu_s.is_none() && !report.cluster.local);
    wait_for("the topic to go", || Ok(topics(&cluster)), Vec::is_empty);
}

#[test]
fn the_named_processes_are_accounted_as_the_brokers() {
    let (bench, mut cluster) = (Bench::new(), Cluster::start(1, &[]));
    let pid = cluster.broker(BrokerId(0)).pid().unwrap();
    spawn(&bench, &cluster, &format!("--duration 200ms --broker-pid {pid}"), &[]).finish().expect(0);
    let brokers = bench.report().brokers;
    assert!(brokers.cpu_s_per_gb.is_some() && brokers.peak_memory_bytes > Some(1 << 20));
    spawn(&bench, &cluster, "--broker-pid 0", &[]).finish().expect_error(1, "no process 0");
}

#[test]
fn an_interrupted_run_heals_its_victim_and_removes_its_topic() {
    let (bench, mut cluster) = (Bench::new(), Cluster::start(1, &[]));
    let [freeze, thaw] = ["STOP", "CONT"].map(|signal| signal_command(&mut cluster, signal));
    let commands = ["--fault-cmd", &freeze, "--heal-cmd", &thaw];
    let run = spawn(&bench, &cluster, "--duration 10m --fault freeze-leader@0+10m", &commands);
    run.wait_for_output("STOP", "freeze-leader").signal(Signal::TERM);
    run.finish().expect(130);
    assert_eq!(bench.read("CONT"), bench.read("STOP"));
    wait_for("the topic to go", || Ok(topics(&cluster)), Vec::is_empty);
}

#[test]
fn a_command_that_fails_or_does_nothing_breaks_the_run() {
    let (bench, cluster) = (Bench::new(), Cluster::start(1, &[]));
    for (command, problem) in [("exit 7", "--fault-cmd failed for broker 0"), ("true", "hit nothing")] {
        let run = spawn(&bench, &cluster, "--duration 1s --fault kill-leader@0+0", &["--fault-cmd", command]);
        assert!(run.finish().expect(1).stdout.contains(problem), "{}", bench.read("stdout"));
    }
    let run = spawn(&bench, &cluster, "--duration 1s --fault kill-leader@0+0", &["--fault-cmd", "sleep 1"]);
    assert!(run.finish().expect(1).stdout.contains("the load had ended"), "{}", bench.read("stdout"));

    let commands = ["--fault-cmd", "exit 7", "--heal-cmd", "exit 8"];
    spawn(&bench, &cluster, "--duration 1s --fault freeze-leader@0+0", &commands).finish().expect(1);
    let Report { problems, left_behind, .. } = bench.report();
    assert!(problems[0].contains("--fault-cmd failed") && problems[0].contains("--heal-cmd failed"), "{problems:?}");
    assert!(left_behind[0].contains("broker 0, perhaps still harmed"), "{left_behind:?}");

    spawn(&bench, &cluster, "--fault cut-leader@1s", &commands[..2]).finish().expect_error(1, "needs a --heal-cmd");
    spawn(&bench, &cluster, "--fault kill-leader@1s", &[]).finish().expect_error(1, "needs --fault-cmd");
    spawn(&bench, &cluster, "", &["--fault-cmd", "true"]).finish().expect_error(1, "needs a time");
    spawn(&bench, &cluster, "--replicas 3", &[]).finish().expect_error(1, "cannot create the topic");
}

#[test]
fn a_strangers_record_fails_the_audit_with_its_own_exit_status() {
    let (bench, cluster) = (Bench::new(), Cluster::start(1, &[]));
    let intrude = format!("echo stranger | '{BINARY}' produce $MILLRACE_TOPICS -b {}", cluster.bootstrap());
    spawn(&bench, &cluster, "--duration 1s --fault kill-leader@0+0", &["--fault-cmd", &intrude]).finish().expect(3);
    let report = bench.report();
    assert_eq!((report.outcome, report.audit.passed), (Outcome::AuditFailed, false));
    assert_eq!([report.audit.live.unwrap().corrupt, report.audit.log.unwrap().corrupt], [1, 1]);
    bench.run("loadgen compare --base run.json --new run.json --html no/such.html").expect_error(3, "cannot write");
}

#[test]
fn a_topic_that_stays_has_a_short_retention_and_is_named_with_the_reason() {
    let (bench, cluster) = (Bench::new(), Cluster::start(1, &["delete.topic.enable=false"]));
    for (option, reason, retention) in
        [("", "TOPIC_DELETION_DISABLED", "3600200"), ("--keep -c retention.ms=900000", "--keep was given", "900000")]
    {
        let stdout = spawn(&bench, &cluster, &format!("--duration 200ms {option}"), &[]).finish().expect(0).stdout;
        let topic = &bench.report().cluster.topics[0];
        let line = stdout.lines().find(|line| line.contains("Left behind")).unwrap();
        assert!(line.contains(topic) && line.contains(reason) && topics(&cluster).contains(topic), "{line}");
        let settings = &cluster.views_of(topic).unwrap()[0].settings;
        assert!(settings.iter().any(|it| it.name == "retention.ms" && it.value == retention), "{settings:?}");
        assert!(line.contains(&format!("retention.ms={retention}")), "{line}");
    }
}

/// With an `ssh` that only prints what it was asked.
#[test]
fn the_ssh_example_has_a_cure_for_each_harm_and_passes_the_host_as_one_word() {
    let bench = Bench::new();
    std::os::unix::fs::symlink("/bin/echo", bench.path("ssh")).unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("bench/faults/ssh-fault");
    assert_ne!(fs::metadata(&script).unwrap().permissions().mode() & 0o100, 0);
    for (fault, harm, heal) in [
        ("kill-leader", "--signal=KILL", "systemctl start"),
        ("freeze-follower", "--signal=STOP", "--signal=CONT"),
        ("cut-leader", "nft -f", "nft delete"),
    ] {
        for (step, expected) in [("harm", harm), ("heal", heal)] {
            let mut command = Command::new(&script);
            command.arg(step).env("PATH", bench.dir.path()).env("MILLRACE_FAULT", fault);
            let asked =
                String::from_utf8(command.env("MILLRACE_VICTIM_HOST", "a  *").output().unwrap().stdout).unwrap();
            assert!(asked.contains("-- a  * ") && asked.contains(expected), "{asked}");
            if expected == "nft -f" {
                let remote = format!("sudo() {{ cat; }}; {}", asked.split_once("-- a  * ").unwrap().1);
                let mut shell = Command::new("sh");
                let rules = shell.args(["-c", &remote]).env("SSH_CONNECTION", "::1 50000 ::1 2222").output().unwrap();
                let rules = String::from_utf8(rules.stdout).unwrap();
                assert!(rules.contains("dport 2222 accept") && rules.contains("sport 2222 accept"), "{rules}");
            }
        }
    }
}
