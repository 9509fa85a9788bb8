//! The ISR, the high watermark, truncation and idempotence.

use std::fs;

use millrace_wire::batch::Origin;
use millrace_wire::client::*;
use millrace_wire::{BrokerId, ErrorCode, Offset};

use crate::harness::*;

/// The first partition of a cluster's first topic is led by this broker.
const LEADER: BrokerId = BrokerId(0);

#[test]
fn a_replica_that_diverged_drops_what_only_it_had() {
    const ORPHAN: &[u8] = b"stored by the first leader alone";
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    topic.append(&cluster, 10, 100);

    let followers = cluster.all_but(LEADER);
    followers.iter().for_each(|&id| cluster.freeze(id));
    let mut leader = cluster.connect(LEADER);
    let result = leader.produce(topic.partition(0), Acks::Leader, &batch(&[ORPHAN; 3], Origin::NONE)).unwrap();
    assert_eq!((result.code, result.base_offset), (ErrorCode::NONE, Offset(10)));
    assert_eq!(values(leader.fetch(topic.partition(0), 0).unwrap().1), topic.acknowledged[0]);
    cluster.ids().into_iter().for_each(|id| cluster.kill(id));
    let has_orphan = |file| fs::read(file).unwrap().windows(ORPHAN.len()).any(|bytes| bytes == ORPHAN);
    assert!(files_under(&cluster.broker(LEADER).data_dir()).into_iter().any(has_orphan));

    followers.iter().for_each(|&id| cluster.launch(id, &[]));
    cluster.wait_until_ready();
    topic.append(&cluster, 2, 100);
    topic.append(&cluster, 10, 100);
    cluster.start_all();
    topic.wait_until_in_sync(&cluster);
    // Its journal must not bring them back either.
    cluster.kill(LEADER);
    cluster.start_all();
    topic.audit(&mut cluster);
}

#[test]
fn a_lagging_follower_leaves_the_isr_and_rejoins() {
    let mut cluster = Cluster::start(3, &["replica.lag.time.max.ms=500", "shard.cache.bytes=1000000"]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    let epoch = topic.state(&cluster, 0).leader_epoch;
    let laggard = cluster.all_but(LEADER).into_iter().find(|&id| id != cluster.controller()).unwrap();
    cluster.freeze(laggard);
    (0..40).for_each(|_| topic.append(&cluster, 50, 10_000));
    topic.wait_for_state(&cluster, 0, |state| !state.isr.contains(&laggard));
    assert_eq!(cluster.metadata(LEADER).unwrap().brokers.len(), 3, "it left for its lag, not for its session");

    cluster.thaw(laggard);
    topic.wait_until_in_sync(&cluster);
    assert_eq!(topic.state(&cluster, 0).leader_epoch, epoch);
    topic.audit(&mut cluster);
}

#[test]
fn below_min_insync_replicas_nothing_is_committed() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 1, 3, &["min.insync.replicas=3"]);
    topic.append(&cluster, 10, 100);
    cluster.kill(BrokerId(2));
    topic.wait_for_state(&cluster, 0, |state| state.isr.len() == 2);

    let (mut leader, partition) = (cluster.connect(LEADER), topic.partition(0));
    let refused = leader.produce(partition, Acks::All, &batch(&["refused"], Origin::NONE)).unwrap();
    assert_eq!((refused.code, refused.base_offset), (ErrorCode::NOT_ENOUGH_REPLICAS, Offset::NONE));
    assert!(!refused.maybe_written && refused.message.contains("min.insync.replicas"), "{refused:?}");
    let stored = leader.produce(partition, Acks::Leader, &batch(&["held back"], Origin::NONE)).unwrap();
    assert_eq!((stored.code, stored.base_offset), (ErrorCode::NONE, Offset(10)));
    let (result, batches) = leader.fetch(partition, 10).unwrap();
    assert_eq!((result.code, result.high_watermark, batches.len()), (ErrorCode::NONE, Offset(10), 0));

    cluster.start_all();
    topic.acknowledged[0].push("held back".into());
    topic.append(&cluster, 1, 100);
    topic.audit(&mut cluster);
}

#[test]
fn a_waiting_produce_times_out_as_maybe_written_and_a_waiting_fetch_sees_it_once_committed() {
    let mut cluster = Cluster::start(3, &["replica.lag.time.max.ms=120000"]);
    let topic = cluster.create("events", 1, 3, &[]);
    let (partition, record) = (topic.partition(0), batch(&["slow"], Origin::NONE));
    let (mut producer, mut consumer) = (cluster.connect(LEADER), cluster.connect(LEADER));
    consumer.send(FetchRequest { max_wait_ms: 120_000, ..fetch_request(&[partition], 0) }, &[]).unwrap();
    cluster.freeze(BrokerId(2));

    let request = ProduceRequest { timeout_ms: 100, ..produce_request(Acks::All, &[(partition, &record)]) };
    let result = producer.exchange::<ProduceResponse>(request, &record).unwrap().0.partitions.remove(0);
    assert_eq!((result.code, result.base_offset), (ErrorCode::REQUEST_TIMED_OUT, Offset::NONE));
    assert!(result.maybe_written);
    // The fetch has not been answered, or this would get its response.
    assert_eq!(consumer.list_offset(partition, LATEST).unwrap().offset, Offset(0));

    cluster.thaw(BrokerId(2));
    assert_eq!(values(consumer.receive::<FetchResponse>().unwrap().2), ["slow"]);
}

#[test]
fn acks_0_and_1_keep_their_order_and_reach_every_replica() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    let (mut leader, partition) = (cluster.connect(LEADER), topic.partition(0));
    for offset in 0..100 {
        let value = offset.to_string();
        let record = batch(&[&value], Origin::NONE);
        if offset % 10 == 9 {
            assert_eq!(leader.produce(partition, Acks::Leader, &record).unwrap().base_offset, Offset(offset));
        } else {
            leader.send(produce_request(Acks::None, &[(partition, &record)]), &record).unwrap();
        }
        topic.acknowledged[0].push(value.into());
    }
    topic.append(&cluster, 1, 100);

    let (mut follower, record) = (cluster.connect(BrokerId(1)), batch(&["misdirected"], Origin::NONE));
    assert_eq!(follower.produce(partition, Acks::Leader, &record).unwrap().code, ErrorCode::NOT_LEADER_OR_FOLLOWER);
    assert_eq!(follower.fetch(partition, 0).unwrap().0.code, ErrorCode::NOT_LEADER_OR_FOLLOWER);
    follower.send(produce_request(Acks::None, &[(partition, &record)]), &record).unwrap();
    follower.expect_hang_up();
    topic.audit(&mut cluster);
}

#[test]
fn the_last_five_batches_are_recognised_after_failover_and_restarts() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    let producer = cluster.new_producer();
    let numbered = |base_sequence: i32| batch(&[base_sequence.to_string()], Origin { base_sequence, ..producer });
    topic.acknowledged[0] = (0..5).map(|sequence: i32| sequence.to_string().into()).collect();

    let faults: [fn(&mut Cluster); 4] = [|_| {}, |cluster| cluster.kill(LEADER), Cluster::kill_all, Cluster::stop_all];
    for fault in faults {
        fault(&mut cluster);
        if cluster.broker(BrokerId(1)).pid().is_none() {
            cluster.start_all();
        }
        for sequence in 0..5 {
            assert_eq!(topic.send(&cluster, 0, &numbered(sequence)), Offset(sequence.into()));
        }
        let skipping = || topic.leader(&cluster, 0)?.produce(topic.partition(0), Acks::All, &numbered(6));
        let result = wait_for("a verdict", skipping, |result| !result.code.is_retriable());
        assert_eq!(result.code, ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
        assert_ne!(cluster.new_producer().producer_id, producer.producer_id);
    }
    topic.audit(&mut cluster);
}
