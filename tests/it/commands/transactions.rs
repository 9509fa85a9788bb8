//! `txn`, `produce --transactional-id` and `consume --isolation`.

use super::*;
use crate::harness::QUICK_GROUPS;

const COMMITTED: &str = "consume t --exit-at-end --isolation read_committed";

/// Starts a transaction, and returns once this line is stored in it.
fn hold_open(shell: &Shell, id: &str, line: &str) -> Running {
    let mut running = shell.start(&format!("produce t --transactional-id {id}"));
    writeln!(running.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    wait_for("the line", || Ok(shell.text("consume t --exit-at-end")), |text| text.contains(line));
    running
}

#[test]
fn an_open_transaction_can_be_found_and_aborted_and_only_committed_lines_are_read() {
    let (_cluster, shell) = start(1, &[QUICK_GROUPS, &["transaction.state.log.num.partitions=3"]].concat());
    assert_eq!(shell.json("txn list --format json"), json!([]));
    shell.text("topic create t -p 1");
    shell.pipe("produce t --transactional-id done", b"a\nb\n").unwrap();
    wait_for("the marker", || Ok(shell.text(COMMITTED)), |text| text == "a\nb\n");
    let mut open = hold_open(&shell, "open", "held");
    shell.pipe("produce t", b"c\n").unwrap();
    assert_eq!(shell.text(COMMITTED), "a\nb\n");

    assert_eq!(shell.text("txn list").lines().count(), 3);
    let listed = shell.json("txn list --state ongoing --format json");
    assert_eq!((&listed[0]["transactional_id"], &listed[1]), (&json!("open"), &Value::Null));
    assert_eq!(shell.json("txn list --older-than 1h --format json"), json!([]));
    let described = shell.json("txn describe open --format json");
    assert_eq!(described["partitions"], json!([{ "topic": "t", "partition": 0, "first_offset": 3 }]));
    assert!(shell.text("txn describe open").starts_with("open: Ongoing, begun "));

    shell.text("txn abort open");
    drop(open.0.stdin.take());
    assert!(!open.wait().success() && open.errors().contains("PRODUCER_FENCED"));
    let mut interrupted = hold_open(&shell, "interrupted", "unfinished");
    assert!(!interrupted.stop().success() && interrupted.errors().contains("no line was committed"));
    shell.assert_fails(
        "produce t --transactional-id bad --format json",
        b"{\"value\":\"d\"}\n{\n",
        "no line was committed",
    );
    shell.pipe("produce t --transactional-id done", b"e\n").unwrap();
    wait_for("the markers", || Ok(shell.text(COMMITTED)), |text| text == "a\nb\nc\ne\n");
    assert_eq!(shell.text(&format!("{COMMITTED} --group g")), "a\nb\nc\ne\n");
    assert_eq!(shell.json("group describe g --format json")["lag"], 0);

    shell.assert_fails("txn abort done", b"", "INVALID_TXN_STATE");
    shell.assert_fails("txn abort nobody", b"", "TRANSACTIONAL_ID_NOT_FOUND");
    shell.assert_fails("txn describe nobody", b"", "\"nobody\" does not exist");
    shell.assert_fails("txn list --state hung", b"", "use one of Empty");
    shell.assert_fails("consume t --isolation serializable", b"", "neither read_committed");
    shell.assert_fails("produce t --transactional-id x --acks 1", b"", "need acks=all");
}

#[test]
fn a_transaction_can_be_aborted_on_one_partition_by_its_first_offset() {
    let (_cluster, shell) = start(1, &["transaction.state.log.num.partitions=1"]);
    shell.text("topic create t -p 1");
    let _open = hold_open(&shell, "open", "held");
    shell.pipe("produce t", b"behind\n").unwrap();
    shell.assert_fails("txn abort", b"", "required");
    shell.assert_fails("txn abort --topic t -p 0", b"", "--first-offset");
    shell.assert_fails("txn abort open --topic t -p 0 --first-offset 0", b"", "cannot be used with");
    shell.assert_fails("txn abort --topic t -p 0 --first-offset 1", b"", "the oldest begins at 0");
    assert_eq!(shell.text(COMMITTED), "");
    shell.text("txn abort --topic t -p 0 --first-offset 0");
    assert_eq!(shell.text(COMMITTED), "behind\n");
    shell.assert_fails("txn abort --topic t -p 0 --first-offset 0", b"", "none is open");
}
