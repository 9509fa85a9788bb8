//! What committed readers see of open and aborted transactions, as brokers fail and logs are cleaned.

use std::process::Command;

use millrace::log::offline;
use millrace_wire::client::*;
use millrace_wire::{BrokerId, ErrorCode, Offset};

use crate::harness::*;

const EAGER: [&str; 3] = [ONE_COORDINATOR, "log.retention.check.interval.ms=50", "log.cleaner.backoff.ms=50"];

/// The lines of `millrace log dump` for a broker that is stopped.
fn dump(cluster: &mut Cluster, topic: &Topic, broker: BrokerId, options: &[&str]) -> Vec<serde_json::Value> {
    let mut command = Command::new(BINARY);
    let output = command.args(["log", "dump", "--format", "json"]).args(options).arg(topic.dir(cluster, broker, 0));
    let output = output.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    str::from_utf8(&output.stdout).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn wait_for_replicas(cluster: &Cluster, topic: &Topic, end: i64) {
    for broker in topic.wait_for_state(cluster, 0, |state| state.isr == state.replicas).replicas {
        let is_level = |it: &ReplicaStatus| it.partition == topic.partition(0) && it.high_watermark.0 == end;
        wait_for("a replica's watermark", || cluster.status(broker), |status| status.replicas.iter().any(is_level));
    }
}

#[test]
fn open_and_aborted_transactions_stay_hidden_through_a_truncation_failovers_and_kills() {
    let mut cluster = Cluster::start(3, &[ONE_COORDINATOR]);
    let topic = cluster.create("events", 1, 3, &[]);
    let [mut quick, mut slow, mut idle] = ["quick", "slow", "idle"].map(|id| Transacting::init(&cluster, id));
    quick.run(&cluster, &topic, "aborted", false);
    quick.write(&cluster, &topic, "first");
    slow.write(&cluster, &topic, "slow");
    quick.end(&cluster, true);
    assert_eq!(topic.committed(&cluster, 3), ["first"]);

    // The leader alone gets a batch, which it must give up when it returns.
    let old = topic.state(&cluster, 0).leader;
    let (followers, orphan) = (cluster.all_but(old), slow.batch(&topic, "orphan"));
    followers.iter().for_each(|&id| cluster.freeze(id));
    let request = ProduceRequest { timeout_ms: 1, ..slow.request(&topic, &orphan) };
    let (response, _) = cluster.connect(old).exchange::<ProduceResponse>(request, &orphan).unwrap();
    assert!(response.partitions[0].maybe_written, "{response:?}");
    cluster.ids().into_iter().for_each(|id| cluster.kill(id));
    followers.iter().for_each(|&id| cluster.launch(id, &[]));
    cluster.wait_until_ready();
    assert_eq!(topic.committed(&cluster, 3), ["first"]);
    quick.run(&cluster, &topic, "second", true);
    slow.end(&cluster, false);
    assert_eq!(topic.committed(&cluster, 8), ["first", "second"]);
    idle.write(&cluster, &topic, "open");

    for _ in 0..2 {
        cluster.start_all();
        wait_for_replicas(&cluster, &topic, 9);
        cluster.kill(topic.state(&cluster, 0).leader);
        assert_eq!(topic.committed(&cluster, 8), ["first", "second"]);
    }
    cluster.start_all();
    cluster.stop_all();
    for broker in cluster.ids() {
        let mut column = |options, name| -> Vec<_> {
            let lines = dump(&mut cluster, &topic, broker, options);
            lines.iter().filter_map(|line| Some(line[name].as_str()?.to_owned())).collect()
        };
        assert_eq!(column(&[], "marker"), ["abort", "commit", "commit", "abort"]);
        assert_eq!(column(&["--records"], "value"), ["aborted", "first", "slow", "second", "open"]);
        assert_eq!(column(&["--records", "--committed"], "value"), ["first", "second"]);
    }
}

#[test]
fn a_waiting_fetch_wakes_when_the_marker_comes_and_offsets_and_producers_show_what_is_open() {
    let cluster = Cluster::start(1, &[ONE_COORDINATOR]);
    let (topic, mut producer) = (cluster.create("events", 1, 1, &[]), Transacting::init(&cluster, "id"));
    let (partition, mut reader) = (topic.partition(0), cluster.connect(BrokerId(0)));
    let waiting = FetchRequest { max_wait_ms: 300_000, read_committed: true, ..fetch_request(&[partition], 0) };
    reader.send(waiting, &[]).unwrap();
    ["a", "b"].into_iter().for_each(|value| producer.write(&cluster, &topic, value));

    for (timestamp, offsets) in [(LATEST, [2, 0]), (0, [0, -1])] {
        let found = [false, true].map(|read_committed| {
            let partitions = vec![OffsetQuery { partition, timestamp, ..Default::default() }];
            reader.call::<ListOffsetsResponse>(ListOffsetsRequest { partitions, read_committed }).unwrap().partitions[0]
        });
        assert_eq!(found.map(|result| (result.code, result.offset.0)), offsets.map(|it| (ErrorCode::NONE, it)));
    }
    let described: DescribeProducersResponse =
        reader.call(DescribeProducersRequest { partitions: vec![partition] }).unwrap();
    let [state] = described.partitions[0].producers[..] else { panic!("{described:?}") };
    assert_eq!(
        (state.producer_id, state.last_sequence, state.transaction_start),
        (producer.producer.producer_id, 1, Offset(0))
    );

    producer.end(&cluster, true);
    let (_, mut response, batches) = reader.receive::<FetchResponse>().unwrap();
    assert_eq!(shown(batches, response.partitions.remove(0).aborted), ["a", "b"]);
}

#[test]
fn retention_waits_for_an_open_transaction() {
    let cluster = Cluster::start(1, &EAGER);
    let topic = cluster.create("events", 1, 1, &["segment.bytes=1024", "retention.bytes=1"]);
    let [mut quick, mut slow] = ["quick", "slow"].map(|id| Transacting::init(&cluster, id));
    let (start, large) =
        (|| Ok(topic.leader(&cluster, 0)?.list_offset(topic.partition(0), EARLIEST)?.offset.0), "x".repeat(990));
    quick.write(&cluster, &topic, &large);
    slow.write(&cluster, &topic, &large);
    (0..2).for_each(|_| quick.write(&cluster, &topic, &large));
    quick.end(&cluster, true);
    assert_eq!(wait_for("retention", start, |&start| start > 0), 1);
    slow.end(&cluster, true);
    wait_for("retention", start, |&start| start == 4);
}

#[test]
fn a_replica_that_is_away_beyond_the_delete_retention_misses_no_marker() {
    let mut cluster = Cluster::start(3, &EAGER);
    let settings = ["cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0", "delete.retention.ms=0"];
    let (topic, mut producer) = (cluster.create("table", 1, 3, &settings), Transacting::init(&cluster, "id"));
    producer.run(&cluster, &topic, "a kept", true);
    producer.write(&cluster, &topic, "a aborted");
    wait_for_replicas(&cluster, &topic, 3);
    let [leader, away, _] = topic.state(&cluster, 0).replicas[..] else { unreachable!() };
    cluster.kill(away);
    producer.end(&cluster, false);
    ["b old", "b kept"].into_iter().for_each(|value| producer.run(&cluster, &topic, value, true));

    // The offsets that still have a record or a marker.
    let stored = |cluster: &mut Cluster, broker| {
        let mut found = Vec::new();
        for mut run in offline::find(&topic.dir(cluster, broker, 0))? {
            for file in run.files.clone() {
                run.check(&file, |batch| {
                    found.extend(batch.records().map(|record| record.offset.0));
                    Ok(())
                })?;
            }
        }
        Ok(found)
    };
    // Whether the first marker is left depends on how far the replica had compacted when it was killed.
    let has_later_markers = |found: &Vec<i64>| found.iter().filter(|&&offset| offset != 1).eq(&[0, 3, 5, 6, 7]);
    wait_for("compaction", || stored(&mut cluster, leader), has_later_markers);
    cluster.start_all();
    wait_for_replicas(&cluster, &topic, 8);
    wait_for("the markers to go", || stored(&mut cluster, leader), |found| *found == [0, 6, 7]);
    cluster.kill(leader);
    topic.wait_for_state(&cluster, 0, |state| state.leader == away);
    assert_eq!(topic.committed(&cluster, 8), ["a kept", "b kept"]);
}
