//! Data directories that earlier versions wrote. Each must open, whole, in every later one, so none is ever rewritten.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use millrace_client::Login;
use millrace_wire::BrokerId;
use millrace_wire::admin::*;

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);
const PASSWORD: &str = "of no account";
/// Nothing may expire, however old a directory is.
const SETTINGS: [&str; 9] = [
    "authorizer.class.name=standard",
    "super.users=User:ANONYMOUS",
    "offsets.retention.minutes=2000000000",
    "log.retention.ms=-1",
    "offsets.topic.num.partitions=1",
    "transaction.state.log.num.partitions=1",
    "group.initial.rebalance.delay.ms=0",
    "log.cleaner.backoff.ms=50",
    "log.segment.bytes=1048576",
];

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

fn tar(flags: &str, archive: &Path, dir: &Path, members: &[&str]) {
    let status = Command::new("tar").arg(flags).arg(archive).arg("-C").arg(dir).args(members).status().unwrap();
    assert!(status.success(), "tar failed on {}", archive.display());
}

/// 10 KB each, so that a few hundred fill segments.
fn lines(numbers: impl Iterator<Item = u32>, key: impl Fn(u32) -> u32) -> String {
    numbers.map(|number| format!("{}:{number:010000}\n", key(number))).collect()
}

fn write_records(shell: &Shell) {
    shell.text("topic create plain -p 2 -c max.message.bytes=900000");
    shell.pipe("produce plain -p 0 -k :", lines(0..250, |number| number).as_bytes()).unwrap();
    shell.text("partition trim plain 0 --before 120");
    shell.pipe("produce plain -p 1 --compression zstd", b"packed\n").unwrap();
    shell.text("topic create table -c cleanup.policy=compact -c min.cleanable.dirty.ratio=0.01");
    shell.pipe("produce table -k :", lines(0..250, |number| number % 5).as_bytes()).unwrap();
    let count = || Ok(shell.text("consume table --exit-at-end").lines().count());
    wait_for("compaction", count, |&count| count < 200);
    shell.text("group seek readers plain -p 0 --to 130");
    shell.text("consume table --group members --exit-at-end");
}

/// The quorum gets a snapshot with all of this, and entries after it.
fn write_metadata(cluster: &mut Cluster, shell: &Shell) {
    shell.pipe("user set reader", PASSWORD.as_bytes()).unwrap();
    shell.text("acl add --user reader --consumer --topic plain --group readers");
    let log = cluster.broker(BROKER).data_dir().join("quorum/raft.log");
    let mut longest = 0;
    let mut connection = cluster.connect(BROKER);
    for value in 1_000_000.. {
        let edit = SettingEdit { name: "segment.ms".into(), operation: EditOperation::SET, value: value.to_string() };
        let change =
            SettingsChange { topic: Some("table".into()), broker: BrokerId::NONE, replace: false, edits: vec![edit] };
        let request = AdminRequest { alter_settings: vec![change], timeout_ms: 20_000, ..Default::default() };
        connection.call::<AdminResponse>(request).unwrap().results[0].outcome().unwrap();
        let length = fs::metadata(&log).unwrap().len();
        if length < std::mem::replace(&mut longest, length) {
            break;
        }
    }
    shell.text("quota set --user reader --fetch 7654321");
}

fn leave_open(shell: &Shell, id: &str, timeout_ms: u32) -> Running {
    let mut producer =
        shell.start(&format!("produce ledger --transactional-id {id} --transaction-timeout-ms {timeout_ms}"));
    writeln!(producer.0.stdin.as_ref().unwrap(), "{id}").unwrap();
    wait_for("its record", || Ok(shell.text("consume ledger --exit-at-end")), |all| all.ends_with(&format!("{id}\n")));
    producer.0.kill().unwrap();
    producer
}

/// Appends go straight to their segments until the journal has a file.
fn warm_journal(cluster: &mut Cluster, shell: &Shell) {
    let segment = cluster.broker(BROKER).data_dir().join("spare-0/00000000000000000000.log");
    let is_journalled = || {
        let before = fs::read(&segment).ok();
        shell.pipe("produce spare", b"warm\n").unwrap();
        Ok(before.is_some() && before == fs::read(&segment).ok())
    };
    wait_for("the journal", is_journalled, |&is_journalled| is_journalled);
}

/// One of each: committed, aborted, open, and decided but without its marker.
fn write_transactions(cluster: &mut Cluster, shell: &Shell) {
    shell.text("topic create ledger");
    shell.pipe("produce ledger --transactional-id committed", b"committed\n").unwrap();
    leave_open(shell, "aborted", 60_000);
    shell.text("txn abort aborted");
    let counter = |cluster: &Cluster, name| Ok(cluster.counter(BROKER, name));
    wait_for("the abort", || counter(cluster, "transactions_aborted"), |&count| count == 1);
    // A clean stop leaves summaries, and the kill that ends it all a journal.
    cluster.stop(BROKER);
    fs::write(cluster.broker(BROKER).transaction_fault_file(), "hold").unwrap();
    let drill = format!("transaction.fault.file={}", cluster.broker(BROKER).transaction_fault_file().display());
    cluster.launch(BROKER, &[&drill]);
    cluster.wait_until_ready();
    warm_journal(cluster, shell);
    leave_open(shell, "open", 5000);
    shell.pipe("produce ledger --transactional-id decided", b"decided\n").unwrap();
    assert_eq!(cluster.counter(BROKER, "transactions_completing"), 1);
    assert_eq!(cluster.counter(BROKER, "transactions_open"), 1);
}

#[test]
#[ignore = "writes a new fixture, for a release that changes a stored format"]
fn write_this_versions_data_directory() {
    let archive = fixtures().join(format!("data-{}.tar.gz", env!("CARGO_PKG_VERSION")));
    assert!(!archive.exists(), "{} may have been released: raise the version first", archive.display());
    let mut cluster = Cluster::start(1, &[&SETTINGS[..], &["shards=1"]].concat());
    let shell = Shell(cluster.bootstrap());
    write_records(&shell);
    write_metadata(&mut cluster, &shell);
    write_transactions(&mut cluster, &shell);
    shell.pipe("produce plain -p 1", b"journalled\n").unwrap();
    cluster.kill(BROKER);
    let data = cluster.broker(BROKER).data_dir();
    assert!(!shell.text(&format!("log dump --records {}/plain-1", data.display())).contains("journalled"));
    tar("-czSf", &archive, &data, &["--owner=0", "--group=0", "--numeric-owner", "."]);
}

fn check(cluster: &Cluster) {
    let shell = Shell(cluster.bootstrap());
    assert!(shell.text("consume plain -p 0 -k : --exit-at-end") == lines(120..250, |number| number));
    assert_eq!(shell.text("consume plain -p 1 --exit-at-end"), "packed\njournalled\n");
    assert!(shell.text("consume table -k : --exit-at-end").ends_with(&lines(245..250, |number| number % 5)));
    assert!(shell.text("topic describe plain").contains("900000"));

    assert_eq!(shell.text("consume ledger --exit-at-end"), "committed\naborted\nopen\ndecided\n");
    let committed = || Ok(shell.text("consume ledger --isolation read_committed --exit-at-end"));
    wait_for("the open transaction to time out", committed, |all| all == "committed\ndecided\n");
    for (id, state) in [("committed", "Commit"), ("aborted", "Abort"), ("open", "Abort"), ("decided", "Commit")] {
        let describe = || Ok(shell.text(&format!("txn describe {id}")));
        wait_for(id, describe, |text| text.contains(&format!("Complete{state}")));
    }

    for (group, offset) in [("readers", 130), ("members", 250)] {
        let described = shell.json(&format!("group describe {group} --format json"));
        assert_eq!(described["partitions"][0]["offset"], offset, "{described}");
    }
    assert!(shell.text("acl list").contains("readers"));
    assert!(shell.text("quota list --format json").contains("7654321"));
}

#[test]
fn the_data_directory_of_every_release_opens_whole() {
    let archives = files_under(&fixtures());
    assert!(!archives.is_empty());
    for archive in archives {
        // With two shards, where it was written with one.
        let mut cluster = Cluster::prepare(1, &SETTINGS);
        let data = cluster.broker(BROKER).data_dir();
        fs::create_dir_all(&data).unwrap();
        tar("-xzf", &archive, &data, &[]);
        cluster.start_all();
        check(&cluster);
        let shell = Shell(cluster.bootstrap());
        shell.pipe("produce plain -p 1 --transactional-id committed", b"new\n").unwrap();
        assert!(shell.text("consume plain -p 1 --exit-at-end").ends_with("journalled\nnew\n"));
        cluster.stop(BROKER);
        shell.text(&format!("log verify {}", data.display()));

        cluster.launch(BROKER, &[&format!("listeners=SASL_PLAINTEXT://{}", cluster.bootstrap())]);
        let login = Login::new("reader", PASSWORD);
        eventually("the stored user to log in", || Connection::open(&cluster.endpoints[0], None)?.log_in(&login));
    }
}
