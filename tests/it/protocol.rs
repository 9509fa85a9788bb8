//! Pipelining, routing between shards, and long polls.

use millrace_wire::batch::Origin;
use millrace_wire::client::*;
use millrace_wire::{BrokerId, ErrorCode, LeaderEpoch, Offset, PartitionId};

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);
/// Beyond the tests' patience, so that only an event can end such a wait.
const FOR_EVER_MS: u32 = 120_000;

#[test]
fn any_shard_takes_pipelined_requests_for_every_partition_and_keeps_their_order() {
    let mut cluster = Cluster::start(1, &["shards=3"]);
    let mut topic = cluster.create("events", 6, 1, &[]);
    let partitions: Vec<_> = (0..6).map(|index| topic.partition(index)).collect();
    for replica in cluster.status(BROKER).unwrap().replicas {
        assert_eq!(replica.shard, topic.state(&cluster, replica.partition.index as usize).placement.shard(3));
    }
    for shard in [Some(0), Some(1), Some(2), Some(999), None] {
        let mut connection = Connection::open(&cluster.endpoints[0], shard).unwrap();
        let start = topic.acknowledged[0].len() as i64;
        for offset in start..start + 50 {
            let record = batch(&[offset.to_string()], Origin::NONE);
            let batches: Vec<_> = partitions.iter().map(|&partition| (partition, &record[..])).collect();
            connection.send(produce_request(Acks::All, &batches), &record.repeat(6)).unwrap();
            topic.acknowledged.iter_mut().for_each(|values| values.push(offset.to_string().into()));
        }
        for _ in 0..50 {
            let (id, response, _) = connection.receive::<ProduceResponse>().unwrap();
            let offsets: Vec<_> = response.partitions.iter().map(|result| result.base_offset).collect();
            assert_eq!(offsets, [Offset(start + id as i64 - 1); 6]);
        }
        let (_, batches) = connection.exchange::<FetchResponse>(fetch_request(&partitions, 0), &[]).unwrap();
        assert_eq!(values(batches), topic.acknowledged.concat());
    }
    topic.audit(&mut cluster);
}

#[test]
fn a_long_poll_is_woken_from_any_shard_and_holds_up_no_other_request() {
    let cluster = Cluster::start(1, &[]);
    for index in 0..2 {
        let topic = cluster.create(&format!("events-{index}"), 2, 1, &[]);
        let partitions = [topic.partition(0), topic.partition(1)];
        let mut consumer = Connection::open(&cluster.endpoints[0], Some(0)).unwrap();
        let fetch = consumer.send(FetchRequest { max_wait_ms: FOR_EVER_MS, ..fetch_request(&partitions, 0) }, &[]);
        assert_eq!(consumer.list_offset(partitions[index], LATEST).unwrap().offset, Offset(0));
        topic.send(&cluster, index, &batch(&["news"], Origin::NONE));
        let (id, _, batches) = consumer.receive::<FetchResponse>().unwrap();
        assert_eq!((id, values(batches)), (fetch.unwrap(), vec!["news".into()]));
    }
}

#[test]
fn a_fetch_heeds_its_limits_its_deadline_and_the_leader_epoch() {
    let cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    (0..3).for_each(|_| topic.append(&cluster, 10, 1000));
    let (mut broker, partition) = (cluster.connect(BROKER), topic.partition(0));
    let mut fetch = |change: &dyn Fn(&mut FetchRequest)| {
        let mut request = fetch_request(&[partition], 0);
        change(&mut request);
        let (response, batches) = broker.exchange::<FetchResponse>(request, &[]).unwrap();
        (response.partitions[0].code, values(batches).len())
    };
    assert_eq!(fetch(&|request| request.max_bytes = 1), (ErrorCode::NONE, 10));
    assert_eq!(fetch(&|request| request.partitions[0].max_bytes = 25_000), (ErrorCode::NONE, 20));
    assert_eq!(fetch(&|request| (request.min_bytes, request.max_wait_ms) = (1 << 20, 50)), (ErrorCode::NONE, 30));
    for offset in [i64::MIN, -1, 31, i64::MAX] {
        assert_eq!(
            fetch(&|request| request.partitions[0].offset = Offset(offset)),
            (ErrorCode::OFFSET_OUT_OF_RANGE, 0)
        );
    }
    let future_epoch = |request: &mut FetchRequest| request.partitions[0].leader_epoch = LeaderEpoch(99);
    assert_eq!(fetch(&future_epoch), (ErrorCode::UNKNOWN_LEADER_EPOCH, 0));
    for index in [-1, 1, i32::MAX] {
        let missing = |request: &mut FetchRequest| request.partitions[0].partition = PartitionId { index, ..partition };
        assert_eq!(fetch(&missing), (ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, 0));
    }
}

#[test]
fn metadata_polls_and_quorum_watches_are_woken_by_a_change() {
    let cluster = Cluster::start(1, &[]);
    let (mut poller, mut watcher) = (cluster.connect(BROKER), cluster.connect(BROKER));
    let watch = |after_revision| QuorumWatchRequest {
        path: "/brokers/topics".into(),
        after_revision,
        max_wait_ms: FOR_EVER_MS,
    };
    let read = QuorumReadRequest { path: "/controller".into(), timeout_ms: 20_000 };
    watcher.send(watch(cluster.call::<QuorumReadResponse>(read).unwrap().revision), &[]).unwrap();
    let known_revision = cluster.metadata(BROKER).unwrap().revision;
    poller.send(MetadataRequest { known_revision, max_wait_ms: FOR_EVER_MS, ..Default::default() }, &[]).unwrap();

    cluster.create("events", 1, 1, &[]);
    assert!(poller.receive::<MetadataResponse>().unwrap().1.revision > known_revision);
    let seen = watcher.receive::<QuorumWatchResponse>().unwrap().1;
    assert!(!seen.snapshot && seen.changes.iter().any(|change| change.path == "/brokers/topics/events"), "{seen:?}");
}

#[test]
fn a_consumer_that_never_reads_and_a_tight_memory_budget_stall_nobody() {
    let mut cluster = Cluster::start(1, &["shards=1", "shard.request.memory.bytes=1048576", "shard.cache.bytes=0"]);
    let mut topic = cluster.create("events", 1, 1, &["max.message.bytes=4000000"]);
    (0..4).for_each(|_| topic.append(&cluster, 3, 1_000_000));
    let mut deaf = cluster.connect(BROKER);
    for _ in 0..100 {
        deaf.send(fetch_request(&[topic.partition(0)], 0), &[]).unwrap();
    }
    (0..4).for_each(|_| topic.append(&cluster, 3, 1_000_000));
    topic.audit(&mut cluster);
}
