//! The commands, run as a user runs them.

mod environment;
mod files;
mod groups;
mod transactions;

use std::io::Write;
use std::net::TcpListener;
use std::process::Command;

use millrace_loadgen::cluster::Ports;
use millrace_wire::BrokerId;
use serde_json::{Value, json};

use crate::harness::{BINARY, Cluster, Running, Shell, eventually, scratch_dir, wait_for};

fn start(brokers: usize, settings: &[&str]) -> (Cluster, Shell) {
    let cluster = Cluster::start(brokers, settings);
    let shell = Shell(cluster.bootstrap());
    (cluster, shell)
}

#[test]
fn files_come_back_byte_for_byte() {
    let (_cluster, shell) = start(1, &[]);
    let mut random = fastrand::Rng::with_seed(1);
    let files: [(&str, Vec<u8>); 9] = [
        ("empty", Vec::new()),
        ("blank-lines", b"\n\n\na\n\n".into()),
        ("crlf", b"\xef\xbb\xbfone\r\n\r\ntwo\r\n".into()),
        ("no-final-newline", b"one\ntwo".into()),
        ("scripts", "naïve\nΩμέγα\n日本語\nעברית\n🦀\n".into()),
        ("not-utf8", b"\xff\xfe\0\n\x80\0\0\n".into()),
        ("licence", include_bytes!("../../LICENSE").into()),
        ("long-lines", [&[b'x'; 1_000_000][..], b"\nshort\n", &[b'y'; 700_000]].concat()),
        ("noise", std::iter::repeat_with(|| random.u8(..)).take(3 << 20).collect()),
    ];
    for (name, mut file) in files {
        let codecs = ["none", "zstd"];
        for codec in codecs {
            assert_eq!(shell.pipe(&format!("produce {name}-{codec} --compression {codec}"), &file), Ok(Vec::new()));
        }
        file.extend(file.last().is_some_and(|last| *last != b'\n').then_some(b'\n'));
        for codec in codecs {
            assert!(
                shell.pipe(&format!("consume {name}-{codec} --exit-at-end"), b"").unwrap() == file,
                "{name}-{codec}"
            );
        }
    }
}

#[test]
fn topics_are_created_listed_described_and_deleted() {
    let (cluster, shell) = start(3, &["delete.topic.enable=true"]);
    assert_eq!(shell.text("topic list"), "");
    assert_eq!(shell.text("topic create b -p 3 -r 2 -c durability=written"), "");
    shell.text("topic create a");
    eventually("every broker to know both topics", || cluster.views_of("a"));
    assert_eq!(
        (shell.text("topic list"), shell.json("topic list --format json")),
        ("a\nb\n".into(), json!(["a", "b"]))
    );

    let described = shell.json("topic describe b --format json");
    assert_eq!((&described["name"], &described["settings"]), (&json!("b"), &json!({ "durability": "written" })));
    assert_eq!(
        (&described["partitions"][2]["leader"], &described["partitions"][2]["replicas"]),
        (&json!(2), &json!([2, 0]))
    );
    let table = shell.text("topic describe b");
    assert_eq!(
        table.lines().last().unwrap().split_whitespace().collect::<Vec<_>>(),
        ["2", "2", "0", "2,0", "2,0", "-", "0", "0", "0", "0", "B"]
    );

    shell.assert_fails("topic create b", b"", "exists");
    shell.assert_fails("topic create ../c", b"", "may hold only");
    shell.assert_fails("topic create c -r 4", b"", "INVALID_REPLICATION_FACTOR");
    shell.assert_fails("topic create c -p 0", b"", "--partitions");
    shell.assert_fails("topic create c -c durability", b"", "KEY=VALUE");
    shell.assert_fails("topic create c -c durability=maybe", b"", "durability");
    shell.text("topic delete b");
    for id in cluster.ids() {
        wait_for("the topic to go", || cluster.metadata(id), |view| view.topics.len() == 1);
    }
    assert_eq!(shell.text("topic list"), "a\n");
    for command in ["topic describe b", "topic delete c", "consume b"] {
        shell.assert_fails(command, b"", "UNKNOWN_TOPIC_OR_PARTITION");
    }
}

#[test]
fn consume_begins_and_ends_where_it_is_told() {
    let (_cluster, shell) = start(1, &["num.partitions=2"]);
    shell.pipe("produce t -p 1 -k :: -H via=test --acks 1", b"ann::a::1\nb\nc\n").unwrap();
    assert_eq!(shell.text("consume t --exit-at-end"), "a::1\nb\nc\n");
    assert_eq!(shell.text("consume t -n 2 -k ="), "ann=a::1\nb\n");
    assert_eq!(shell.text("consume t -p 1 --from 2 --exit-at-end"), "c\n");
    assert_eq!(shell.text("consume t --from @0 -n 1"), "a::1\n");
    for nothing in ["--from end --exit-at-end", "-p 0 --exit-at-end", "-p 1 --from 3 --exit-at-end", "-n 0"] {
        assert_eq!(shell.text(&format!("consume t {nothing}")), "");
    }
    let mut record = shell.json("consume t -n 1 --format json");
    assert!(record.as_object_mut().unwrap().remove("timestamp").unwrap().is_i64());
    let headers = json!([{ "key": "via", "value": "test" }]);
    assert_eq!(record, json!({ "partition": 1, "offset": 0, "key": "ann", "value": "a::1", "headers": headers }));

    shell.assert_fails("consume t -p 1 --from 4", b"", "offset 4 is outside t-1");
    shell.assert_fails("consume t -p 1 --from 4 --exit-at-end", b"", "offset 4 is outside t-1");
    shell.assert_fails("consume t -p 2", b"", "no partition 2");
    shell.assert_fails("consume t --from yesterday", b"", "start, end");
    assert_eq!(shell.text("consume t -p 1 -n 1 -H -k :"), "via=test\tann:a::1\n");
    let all = shell.text("consume t -p 1 --exit-at-end");
    for (from, skipped) in [("-2", 1), ("-0", 3), ("-9", 0), ("-1h", 0), ("-0s", 3), ("START", 0)] {
        let text = shell.text(&format!("consume t -p 1 --exit-at-end --from {from}"));
        assert!(text.lines().eq(all.lines().skip(skipped)), "{from}: {text}");
    }
}

#[test]
fn lines_flow_as_they_are_typed_and_a_closed_pipe_ends_consume_quietly() {
    let (_cluster, shell) = start(1, &[]);
    shell.text("topic create t");
    let (mut produce, mut consume) = (shell.start("produce t"), shell.start("consume t"));
    let (mut keyboard, mut screen) = (produce.0.stdin.take().unwrap(), consume.lines());
    for line in ["one", "two"] {
        writeln!(keyboard, "{line}").unwrap();
        assert_eq!(screen.next().unwrap(), line);
    }
    drop((keyboard, screen));
    assert!(produce.wait().success() && consume.wait().success());

    shell.pipe("produce t", &b"many\n".repeat(100_000)).unwrap();
    let mut blocked = shell.start("consume t --exit-at-end");
    assert_eq!(blocked.lines().next().unwrap(), "one");
    assert!(blocked.wait().success());
    assert_eq!(consume.errors() + &blocked.errors(), "");
}

#[test]
fn produce_fails_with_the_line_and_the_reason() {
    let (mut cluster, shell) = start(1, &["auto.create.topics.enable=false"]);
    shell.assert_fails("produce t", b"a\n", "UNKNOWN_TOPIC_OR_PARTITION");
    shell.text("topic create t");
    shell.assert_fails("produce t -p 1", b"a\n", "no partition 1");
    let long = |bytes| [b"a\nb\n".to_vec(), vec![b'x'; bytes]].concat();
    shell.assert_fails("produce t", &long(2 << 20), "line 3 was not written: a batch of");
    shell.assert_fails("produce t", &long(17 << 20), "line 3 is longer than");
    assert_eq!(shell.text("consume t --exit-at-end"), "a\nb\na\nb\n");

    let mut produce = shell.start("produce t --timeout-ms 5000");
    let mut keyboard = produce.0.stdin.take().unwrap();
    writeln!(keyboard, "stored").unwrap();
    assert_eq!(shell.text("consume t --from 4 -n 1"), "stored\n");
    cluster.stop(BrokerId(0));
    writeln!(keyboard, "too late").unwrap();
    assert_eq!(produce.wait().code(), Some(1), "it ends although its input is still open");
    assert!(produce.errors().contains("timed out"));
}

#[test]
fn an_address_with_no_broker_behind_it_is_named() {
    let ports = Ports::claim().unwrap();
    let closed = format!("127.0.0.1:{}", ports.client(0));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = listener.local_addr().unwrap().to_string();
    for command in ["topic list", "produce t", "consume t", "quorum status"] {
        Shell(closed.clone()).assert_fails(&format!("{command} --timeout-ms 500"), b"", &closed);
    }
    Shell(closed.clone()).assert_fails(&format!("topic list -b {silent} --timeout-ms 200"), b"", &silent);
    Shell(closed).assert_fails("topic list -b nowhere", b"", "HOST:PORT");
}

#[test]
fn the_quorum_is_listed_read_and_watched() {
    let (mut cluster, shell) = start(3, &[]);
    assert_eq!(shell.text("quorum ls /brokers/ids/"), "0\n1\n2\n");
    assert_eq!(shell.json("quorum ls /brokers/ids --format json"), json!(["0", "1", "2"]));
    assert_eq!(shell.json("quorum get /controller")["brokerid"], json!(cluster.controller()));
    shell.assert_fails("quorum get /nothing", b"", "/nothing");
    shell.assert_fails("quorum get /brokers", b"", "quorum ls /brokers");
    shell.assert_fails("quorum ls brokers", b"", "starts with /");

    // It begins on the broker that will die.
    let mut watch = shell.start("quorum watch /brokers/ids/0 --format json");
    let mut changes = watch.lines().map(|line| serde_json::from_str::<Value>(&line).unwrap());
    assert!(changes.next().unwrap()["value"].is_object());
    cluster.kill(BrokerId(0));
    assert_eq!(changes.next().unwrap()["deleted"], true);

    cluster.kill(BrokerId(1));
    let status = shell.json("quorum status --format json");
    assert_eq!((&status["broker"], status["members"].as_array().unwrap().len()), (&json!(2), 3));
    assert_eq!(shell.text("quorum status").matches("voter").count(), 3);
    shell.assert_fails("quorum get /controller --timeout-ms 3000", b"", "timed out");
}

#[test]
fn serve_keeps_its_records_in_the_working_directory_and_exits_0_on_sigterm() {
    let (ports, dir) = (Ports::claim().unwrap(), scratch_dir());
    let shell = Shell(format!("127.0.0.1:{}", ports.client(0)));
    for expected in ["line\n", "line\nline\n"] {
        let mut command = shell.command(&format!("serve -X listeners=PLAINTEXT://{} -X shards=1", shell.0));
        let mut serve = Running(command.current_dir(&dir).spawn().unwrap());
        eventually("the broker", || shell.pipe("topic list", b""));
        shell.pipe("produce t", b"line\n").unwrap();
        assert_eq!(shell.text("consume t --exit-at-end"), expected);
        assert_eq!(serve.stop().code(), Some(0));
        assert_eq!(serve.lines().count(), 0);
    }
    assert!(dir.path().join("data/t-0").is_dir());
}
