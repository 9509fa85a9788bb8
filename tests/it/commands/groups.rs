//! `consume --group` and `group`.

use super::*;
use crate::harness::QUICK_GROUPS;

fn column(group: &Value, name: &str) -> Value {
    group["partitions"].as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

#[test]
fn a_group_goes_on_where_it_stopped_and_can_be_moved_and_deleted() {
    let (_cluster, shell) = start(1, QUICK_GROUPS);
    assert_eq!(shell.text("group list"), "");
    shell.text("topic create t -p 2");
    shell.pipe("produce t -p 1", b"a\nb\nc\nd\n").unwrap();
    assert_eq!(shell.text("consume t --group g -n 1"), "a\n");
    let group = shell.json("group describe g --format json");
    assert_eq!(
        (&group["state"], &group["lag"], &group["partitions"][0]["end"].is_i64()),
        (&json!("Empty"), &json!(3), &true)
    );
    assert_eq!(shell.text("consume t --group g --exit-at-end --from end"), "b\nc\nd\n");
    assert_eq!(shell.text("consume t --group g --exit-at-end"), "");
    assert_eq!(shell.text("consume t --group h --exit-at-end --from -1"), "d\n");
    assert_eq!(shell.text("group list"), "g\nh\n");

    assert_eq!(shell.text("group seek g t --to start -p 1 --dry-run"), "PARTITION  FROM  TO\n1          4     0\n");
    assert_eq!(column(&shell.json("group describe g --format json"), "offset"), json!([0, 4]));
    shell.text("group seek g t --to -2");
    assert_eq!(column(&shell.json("group describe g --format json"), "lag"), json!([0, 2]));
    assert_eq!(shell.text("consume t --group g --exit-at-end"), "c\nd\n");

    shell.assert_fails("group seek g t --to 3", b"", "offset 3 is outside t-0");
    shell.assert_fails("group seek g t --to end -p 2", b"", "no partition 2");
    shell.assert_fails("group seek g nothing --to end", b"", "nothing");
    shell.assert_fails("consume nothing --group g", b"", "nothing");
    shell.assert_fails("consume t --group g -p 0", b"", "cannot be used with");
    shell.assert_fails("consume t --group g --heartbeat-ms 50000", b"", "shorter than the session timeout");
    shell.assert_fails("consume t --group g --assignor fair", b"", "none of range");
    shell.assert_fails("group delete g --topic other", b"", "no offsets for");
    shell.text("group delete h --topic t");
    assert_eq!(shell.text("consume t --group h -n 1"), "a\n");
    shell.text("group delete g");
    for verb in ["describe", "delete"] {
        shell.assert_fails(&format!("group {verb} g"), b"", "group \"g\" does not exist");
    }
}

#[test]
fn members_share_a_topic_and_commit_when_they_are_stopped() {
    let (_cluster, shell) = start(1, QUICK_GROUPS);
    shell.text("topic create t -p 2");
    let mut members = [(); 2].map(|()| shell.start("consume t --group g --heartbeat-ms 50 --show-rebalances"));
    let describe =
        || Ok(serde_json::from_slice(&shell.pipe("group describe g --format json", b"").map_err(anyhow::Error::msg)?)?);
    let is_shared = |group: &Value| group["members"][0]["partitions"] == 1 && group["members"][1]["partitions"] == 1;
    let group = wait_for("the members to share the topic", describe, is_shared);
    assert!(shell.text("group describe g").contains(group["members"][1]["member_id"].as_str().unwrap()));
    shell.assert_fails("group seek g t --to start", b"", "has members");
    shell.assert_fails("group delete g", b"", "has members");

    shell.pipe("produce t -p 0", b"zero\n").unwrap();
    shell.pipe("produce t -p 1", b"one\n").unwrap();
    let mut outputs = members.each_mut().map(Running::lines);
    let mut lines = outputs.each_mut().map(|lines| lines.next().unwrap());
    lines.sort();
    assert_eq!(lines, ["one", "zero"]);
    for member in &mut members {
        assert!(member.stop().success() && member.errors().contains("assigned "));
    }
    assert_eq!(outputs.into_iter().flatten().count(), 0);
    let group = shell.json("group describe g --format json");
    assert_eq!((&group["members"], column(&group, "offset")), (&json!([]), json!([1, 1])));
}
