//! Past each limit of `docs/limits.md` comes a refusal, and the broker goes on.

mod memory;

use std::fmt::Debug;

use bytes::BytesMut;
use millrace_wire::admin::{AdminRequest, AdminResponse, NewPartitions};
use millrace_wire::batch::{BatchBuilder, Compression, MAX_INFLATED_BYTES, Origin};
use millrace_wire::client::*;
use millrace_wire::common::ReplicaSet;
use millrace_wire::group::*;
use millrace_wire::kafka::{self, Call, Exchange};
use millrace_wire::{BrokerId, ErrorCode, NewTopic, ProducerEpoch, ProducerId, Refusal, Revision, frame};

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);

#[track_caller]
fn assert_refused<T: Debug>(result: anyhow::Result<T>, code: ErrorCode, words: &str) {
    let refusal = result.unwrap_err().downcast::<Refusal>().unwrap();
    assert!(refusal.code == code && refusal.message.contains(words), "{refusal}");
}

#[test]
fn a_request_over_the_limit_is_refused_from_its_header() {
    for (setting, limit) in [("socket.request.max.bytes=5000", 5000), ("memory=128MiB", 6 << 20)] {
        let mut cluster = Cluster::start(1, &[setting]);
        let mut client = cluster.connect(BROKER);
        let at_the_limit = client.exchange::<MetadataResponse>(MetadataRequest::default(), &vec![0; limit]);
        assert_refused(at_the_limit, ErrorCode::INVALID_REQUEST, "only a produce request");
        client.send_bytes(&frame::encode(1, &Request::from(ProduceRequest::default()), limit + 1)).unwrap();
        client.expect_hang_up();
        cluster.wait_for_log_line(BROKER, &format!("exceeds the limit of {limit}"));
    }
}

#[test]
fn a_request_with_too_large_a_body_or_too_many_entries_closes_its_connection() {
    let mut cluster = Cluster::start(1, &[]);
    let mut client = cluster.connect(BROKER);
    let large = MetadataRequest { topics: vec!["x".repeat(4 << 20)], ..Default::default() };
    client.send_bytes(&frame::encode(1, &Request::from(large), 0)[..frame::HEADER_BYTES]).unwrap();
    client.expect_hang_up();
    cluster.wait_for_log_line(BROKER, "exceeds the limit of 4194304");

    let mut client = Connection::dial(&cluster.endpoints[0]).unwrap();
    let many = kafka::DeleteGroupsRequest { groups: vec![String::new(); 200_001] };
    let exchange = Exchange { api: kafka::DeleteGroupsRequest::API, version: 1, correlation_id: 1 };
    client.send_bytes(&exchange.encode_request("test", &many).bytes).unwrap();
    client.expect_hang_up();
    cluster.wait_for_log_line(BROKER, &kafka::Malformed::TooMany.to_string());
}

#[test]
fn a_connection_with_too_many_unanswered_requests_is_not_read() {
    let cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 1, 1, &[]);
    let poll = FetchRequest { max_wait_ms: 300_000, max_bytes: 100, ..fetch_request(&[topic.partition(0)], 0) };
    let mut client = cluster.connect(BROKER);
    (0..1023).for_each(|_| _ = client.send(poll.clone(), &[]).unwrap());
    client.call::<MetadataResponse>(MetadataRequest::default()).unwrap();
    client.send(poll, &[]).unwrap();
    client.send(MetadataRequest::default(), &[]).unwrap();
    topic.send(&cluster, 0, &batch(&["x"], Origin::NONE));
    client.receive::<FetchResponse>().expect("the last request waits for one of the others");
}

#[test]
fn a_fetch_is_cut_at_its_share_of_memory_but_gets_its_first_batch() {
    let cluster = Cluster::start(1, &["memory=128MiB"]);
    let topic = cluster.create("events", 1, 1, &["max.message.bytes=3000000"]);
    for bytes in [2_000_000, 300_000, 300_000, 300_000, 300_000] {
        topic.send(&cluster, 0, &batch(&[vec![0; bytes]], Origin::NONE));
    }
    let fetch = |from| values(cluster.connect(BROKER).fetch(topic.partition(0), from).unwrap().1).len();
    assert_eq!([fetch(0), fetch(1)], [1, 3]);
}

fn zeros(bytes: usize) -> BytesMut {
    let mut builder = BatchBuilder::new();
    builder.push(1, None, Some(&vec![0; bytes]), &[]);
    builder.finish(Compression::Zstd, Origin::NONE)
}

#[test]
fn a_request_that_takes_too_long_to_inflate_loses_its_remaining_compressed_batches() {
    let cluster = Cluster::start(1, &["shards=1"]);
    let topic = cluster.create("events", 300, 1, &[]);
    let (slow, plain) = (zeros(MAX_INFLATED_BYTES - 100), batch(&["x"], Origin::NONE));
    let batches: Vec<_> = (0..300).map(|at| (topic.partition(at), if at < 299 { &slow[..] } else { &plain })).collect();
    let payload = batches.iter().map(|(_, batch)| *batch).collect::<Vec<_>>().concat();
    let answer = cluster.connect(BROKER).exchange::<ProduceResponse>(produce_request(Acks::All, &batches), &payload);
    let results = answer.unwrap().0.partitions;
    let code = |index| results.iter().find(|result| result.partition == topic.partition(index)).unwrap().code;
    assert_eq!([code(298), code(299)], [ErrorCode::REQUEST_TIMED_OUT, ErrorCode::NONE]);
}

#[test]
fn a_batch_that_inflates_past_the_limit_is_refused() {
    let cluster = Cluster::start(1, &[]);
    let (topic, bomb) = (cluster.create("events", 1, 1, &[]), zeros(MAX_INFLATED_BYTES));
    let result = cluster.connect(BROKER).produce(topic.partition(0), Acks::All, &bomb).unwrap();
    assert!(result.code == ErrorCode::INVALID_RECORD && result.message.contains("67108864 bytes"), "{result:?}");
    topic.verify(&cluster);
}

#[test]
fn a_connection_too_many_is_closed_at_once_until_another_leaves() {
    let mut cluster = Cluster::start(1, &["max.connections=5"]);
    let mut admitted: Vec<_> = (0..5).map(|_| cluster.connect(BROKER)).collect();
    Connection::dial(&cluster.endpoints[0]).unwrap().expect_hang_up();
    cluster.wait_for_log_line(BROKER, "max.connections allows 5 connections");
    admitted.pop();
    admitted.push(cluster.connect(BROKER));
    admitted.iter_mut().for_each(|client| drop(client.call::<MetadataResponse>(MetadataRequest::default()).unwrap()));
}

#[test]
fn too_many_partitions_are_refused() {
    let cluster = Cluster::start(1, &[]);
    assert_refused(cluster.try_create("wide", 10_001, 1, &[]), ErrorCode::INVALID_PARTITIONS, "from 1 to 10000");
    let assignments = vec![ReplicaSet::default(); 100_001];
    let topic = NewTopic { name: "wider".into(), assignments, ..Default::default() };
    let created = cluster.call::<CreateTopicResponse>(CreateTopicRequest { topic, timeout_ms: 20_000 });
    assert_refused(created, ErrorCode::INVALID_REPLICA_ASSIGNMENT, "the limit is 100000");

    let grow = |topic: Topic| NewPartitions { topic: topic.name, count: 10_000, ..Default::default() };
    let add_partitions = (0..11).map(|number| grow(cluster.create(&format!("t{number}"), 1, 1, &[]))).collect();
    let request = AdminRequest { add_partitions, validate_only: true, timeout_ms: 60_000, ..Default::default() };
    let mut results = cluster.call::<AdminResponse>(request).unwrap().results;
    results.retain(|result| !result.code.is_ok());
    assert!(results.len() == 2 && results[0].code == ErrorCode::INVALID_PARTITIONS, "{results:?}");
    assert!(results[0].message.contains("its limit of 100000"), "{results:?}");
}

#[test]
fn groups_beyond_their_share_of_memory_are_refused_and_the_others_go_on() {
    let cluster = Cluster::start(1, &[&["memory=82MiB", "shards=1"], QUICK_GROUPS].concat());
    cluster.create("events", 1, 1, &[]);
    let mut client = cluster.connect(BROKER);
    eventually("a coordinator", || {
        client.call::<FindCoordinatorResponse>(FindCoordinatorRequest { key: "g".into(), transactional: false })
    });
    let mut commit = |number: usize| {
        let member = Membership { group: format!("{number:30000}"), generation: NO_GENERATION, ..Default::default() };
        let partitions = vec![PartitionOffset::default()];
        let topics = vec![TopicOffsets { topic: "events".into(), partitions, ..Default::default() }];
        let request = OffsetCommitRequest { member, topics };
        let is_loading = |error: &anyhow::Error| {
            let loading = [ErrorCode::COORDINATOR_LOAD_IN_PROGRESS, ErrorCode::NOT_COORDINATOR];
            error.downcast_ref().is_some_and(|refusal: &Refusal| loading.contains(&refusal.code))
        };
        eventually("the coordinator to load", || match client.call::<OffsetCommitResponse>(request.clone()) {
            Err(error) if is_loading(&error) => Err(error),
            answer => Ok(answer),
        })
    };
    let groups = (0..1000).take_while(|&number| commit(number).is_ok()).count();
    assert!((50..150).contains(&groups), "4 MiB held {groups} groups of over 30 kB");
    assert_refused(commit(groups), ErrorCode::COORDINATOR_NOT_AVAILABLE, "no memory");
    commit(0).unwrap();
}

#[test]
fn a_producer_too_many_is_refused_and_the_others_are_remembered() {
    let cluster = Cluster::start(1, &[]);
    let partition = cluster.create("events", 1, 1, &[]).partition(0);
    let first_of =
        |id| batch(&["x"], Origin { producer_id: ProducerId(id), producer_epoch: ProducerEpoch(0), base_sequence: 0 });
    let mut client = cluster.connect(BROKER);
    for ids in (0..10_000).collect::<Vec<_>>().chunks(500) {
        for record in ids.iter().copied().map(first_of) {
            client.send(produce_request(Acks::All, &[(partition, &record)]), &record).unwrap();
        }
        ids.iter().for_each(|_| assert!(client.receive::<ProduceResponse>().unwrap().1.partitions[0].code.is_ok()));
    }
    let mut send = |id| client.produce(partition, Acks::All, &first_of(id)).unwrap();
    let refused = send(10_000);
    assert_eq!((refused.code, refused.maybe_written), (ErrorCode::THROTTLING_QUOTA_EXCEEDED, false));
    assert_eq!([0, 9999].map(|id| send(id).base_offset.0), [0, 9999]);
}

#[test]
fn a_watch_too_many_is_refused_and_other_requests_to_the_quorum_are_not() {
    let cluster = Cluster::start(1, &[]);
    let mut client = cluster.connect(BROKER);
    let watch = QuorumWatchRequest { path: "/".into(), after_revision: Revision(u64::MAX), max_wait_ms: 300_000 };
    (0..=1000).for_each(|_| _ = client.send(watch.clone(), &[]).unwrap());
    assert_refused(client.receive::<QuorumWatchResponse>(), ErrorCode::THROTTLING_QUOTA_EXCEEDED, "1000 requests");
    cluster.create("events", 1, 1, &[]);
}

#[test]
fn too_many_requests_to_a_quorum_that_is_down_are_refused() {
    let mut cluster = Cluster::start(3, &[]);
    cluster.all_but(BROKER).into_iter().for_each(|other| cluster.kill(other));
    let read = |timeout_ms| QuorumReadRequest { path: "/".into(), timeout_ms };
    let mut clients: Vec<_> = (0..5).map(|_| cluster.connect(BROKER)).collect();
    clients.iter_mut().for_each(|client| (0..900).for_each(|_| _ = client.send(read(300_000), &[]).unwrap()));
    let refusal = || cluster.call::<QuorumReadResponse>(read(50)).unwrap_err().downcast::<Refusal>();
    let refusal = wait_for("a refusal", refusal, |refusal| refusal.code == ErrorCode::THROTTLING_QUOTA_EXCEEDED);
    assert!(refusal.message.contains("4000 requests"), "{refusal}");
}
