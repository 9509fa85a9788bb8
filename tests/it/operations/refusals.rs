//! Requests that cannot be met.

use super::*;

#[test]
fn an_impossible_request_is_refused_with_the_reason_and_changes_nothing() {
    let mut cluster = Cluster::start(3, &[STEADY[0], STEADY[1], "delete.topic.enable=false"]);
    let topic = place(&cluster, "events", &[&[0, 1, 2], &[1, 2, 0]], &[]);
    // Every write to the quorum raises it.
    let revision = || {
        let request = QuorumReadRequest { path: "/".into(), timeout_ms: 60_000 };
        cluster.call::<QuorumReadResponse>(request).unwrap().revision
    };
    let before = revision();
    for (arguments, words) in [
        ("partition reassign events 0 --to 0,1,9 --throttle 1MB", "broker 9, which has never been in this cluster"),
        ("partition reassign events 0 --to 0,1,1", "broker 1 twice"),
        ("partition reassign events 0 --to 0,x", "not a broker's id"),
        ("partition reassign events 0 --to 0 --throttle 0", "nothing would ever be copied"),
        ("partition reassign events 2 --to 0", "no partition 2"),
        ("partition reassign absent 0 --to 0", "absent"),
        ("partition reassign events 0 --cancel", "no such move"),
        ("partition elect events 7", "no partition 7"),
        ("partition elect absent --unclean", "absent"),
        ("partition trim events 0 --before soon", "neither an offset nor end"),
        ("topic create wide -r 4", "needs 4 live brokers"),
        ("topic replicate events -r 4", "4 replicas"),
        ("cluster rebalance -r 4", "4 replicas"),
        ("broker decommission 2", "3 replicas"),
        ("broker decommission 9", "no broker with the id 9"),
        ("topic add-partitions events -p 1", "already has 2 partitions"),
        ("topic add-partitions events -p 2", "already has 2 partitions"),
        ("topic add-partitions events -p 2000000000", "from 1 to 10000"),
        ("topic add-partitions absent -p 3", "absent"),
        ("topic alter events -c segment.ms=1000 -c retention.ms=soon", "retention.ms"),
        ("topic alter events -c retension.ms=1", "retension.ms"),
        ("topic alter absent -c retention.ms=1", "absent"),
        ("cluster alter -c shards=1", "restart"),
        ("broker alter 9 -c num.partitions=2", "broker 9 has never been"),
        ("topic delete events", "delete.topic.enable"),
    ] {
        let refused = cluster.attempt(arguments);
        assert!(refused.status != 0 && refused.output.is_empty(), "{arguments}: {refused:#?}");
        assert!(refused.errors.contains(words), "{arguments} should mention {words:?}: {refused:#?}");
        assert_eq!(revision(), before, "{arguments} changed something");
    }

    cluster.command("cluster alter -c delete.topic.enable=true");
    assert!(revision() > before);
    cluster.create("brief", 1, 1, &[]);
    cluster.command("topic delete brief");
    topic.audit(&mut cluster);
}
