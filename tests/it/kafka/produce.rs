use millrace_wire::ErrorCode;
use millrace_wire::batch::{BatchBuilder, Compression};
use millrace_wire::client::{Acks, LATEST};

use super::*;

#[test]
fn what_any_version_writes_is_read_by_every_version_and_by_the_native_protocol() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    for version in 3..=*ProduceRequest::API.versions.end() {
        let (value, offset) = (format!("version {version}"), topic.acknowledged[0].len() as i64);
        let answer = kafka.produce(version, "events", 0, &one(&value));
        assert_eq!((answer.code, answer.base_offset), (ErrorCode::NONE, Offset(offset)));
        topic.acknowledged[0].push(value.into());
        topic.append(&cluster, 2, 20_000);
    }
    for version in FetchRequest::API.versions.clone() {
        let answer = kafka.fetch(version, &fetch(&topic, &[(0, 0)])).remove(0);
        assert!(read(&answer) == topic.acknowledged[0], "version {version}");
        assert_eq!((answer.high_watermark, answer.last_stable_offset), (Offset(30), Offset(30)));
    }
    topic.audit(&mut cluster);
}

#[test]
fn pipelined_requests_are_answered_in_order_and_see_those_before_them() {
    let cluster = Cluster::start(1, &[]);
    cluster.create("events", 2, 1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    // Partition 2 does not exist, so its answers are ready long before their turn.
    let sent: Vec<_> = (0..90).map(|turn| kafka.send(11, &produce("events", turn % 3, &one("x")))).collect();
    kafka.send(11, &ProduceRequest { acks: Acks::None as i16, ..produce("events", 1, &one("unanswered")) });
    let last = kafka.send(7, &list_offsets("events", 1, LATEST));
    for (turn, exchange) in (0..).zip(sent) {
        let answer = kafka.receive::<ProduceResponse>(exchange).topics.remove(0).partitions.remove(0);
        let expected = match turn % 3 {
            2 => (ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, Offset::NONE),
            _ => (ErrorCode::NONE, Offset(turn / 3)),
        };
        assert_eq!((answer.code, answer.base_offset), expected);
    }
    assert_eq!(kafka.receive::<ListOffsetsResponse>(last).topics[0].partitions[0].offset, Offset(31));
}

#[test]
fn a_batch_that_waits_for_a_follower_does_not_hold_back_the_next() {
    let mut cluster = Cluster::start(3, &["replica.lag.time.max.ms=600000"]);
    let topic = cluster.create("events", 1, 3, &[]);
    let state = topic.state(&cluster, 0);
    let mut kafka = Kafka::to(&cluster, state.leader);
    cluster.freeze(state.replicas[2]);
    let sent = ["a", "b", "c"].map(|value| kafka.send(11, &produce("events", 0, &one(value))));
    let end = || Ok(cluster.status(state.leader)?.replicas.remove(0));
    let replica = crate::harness::wait_for("all three to be appended", end, |replica| replica.end_offset == Offset(3));
    assert_eq!(replica.high_watermark, Offset(0));
    cluster.thaw(state.replicas[2]);
    for (offset, exchange) in (0..).zip(sent) {
        assert_eq!(kafka.receive::<ProduceResponse>(exchange).topics[0].partitions[0].base_offset, Offset(offset));
    }
}

#[test]
fn a_refused_batch_gets_the_code_that_kafka_gives() {
    let cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 1, 1, &["max.message.bytes=1000"]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let changed = |position: usize, byte| {
        let mut batch = one("x");
        batch[position] = byte;
        batch
    };
    let mut builder = BatchBuilder::new();
    builder.push(1, None, Some(&[0; 500]), &[]);
    for (version, name, batch, code) in [
        (11, "absent", one("x"), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        (11, "events", one(&"x".repeat(1000)), ErrorCode::MESSAGE_TOO_LARGE),
        (11, "events", changed(62, 9), ErrorCode::CORRUPT_MESSAGE),
        (11, "events", changed(16, 1), ErrorCode::INVALID_RECORD),
        (11, "events", Vec::new(), ErrorCode::INVALID_RECORD),
        (11, "events", one("x").repeat(2), ErrorCode::INVALID_RECORD),
        (6, "events", builder.finish(Compression::Zstd, Origin::NONE).into(), ErrorCode::UNSUPPORTED_COMPRESSION_TYPE),
        (0, "events", one("x"), ErrorCode::UNSUPPORTED_VERSION),
        (2, "events", one("x"), ErrorCode::UNSUPPORTED_VERSION),
    ] {
        assert_eq!(kafka.produce(version, name, 0, &batch).code, code);
    }
    let response = kafka.call(11, &ProduceRequest { acks: 2, ..produce("events", 0, &one("x")) });
    assert_eq!(response.topics[0].partitions[0].code, ErrorCode::INVALID_REQUIRED_ACKS);
    kafka.send(11, &ProduceRequest { acks: 0, ..produce("absent", 0, &one("x")) });
    assert!(kafka.is_closed());
    topic.verify(&cluster);
}

#[test]
fn records_get_the_brokers_time_where_the_topic_asks_for_it() {
    let cluster = Cluster::start(1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    for (name, kind) in [("created", "CreateTime"), ("appended", "LogAppendTime")] {
        let topic = cluster.create(name, 1, 1, &[&format!("message.timestamp.type={kind}")]);
        let mut builder = BatchBuilder::new();
        (5..8).for_each(|time| builder.push(time, None, Some(b"x"), &[]));
        let before = millrace::log::now_ms();
        let answer = kafka.produce(11, name, 0, &builder.finish(Compression::Gzip, Origin::NONE));
        let Records::Here(stored) = kafka.fetch(17, &fetch(&topic, &[(0, 0)])).remove(0).records else { panic!() };
        let header = millrace_wire::batch::verify(&stored).unwrap();
        let found = kafka.call(7, &list_offsets(name, 0, 6)).topics.remove(0).partitions.remove(0);
        let seen = (answer.log_append_time_ms, found.offset, found.timestamp);
        if kind == "CreateTime" {
            assert_eq!((seen, header.max_timestamp), ((-1, Offset(1), 6), 7));
        } else {
            assert!((before..=millrace::log::now_ms()).contains(&header.max_timestamp));
            assert_eq!(seen, (header.max_timestamp, Offset(0), header.max_timestamp));
        }
    }
}

#[test]
fn a_topic_refuses_records_without_the_key_or_the_time_that_it_needs() {
    let cluster = Cluster::start(1, &[]);
    cluster.create("events", 1, 1, &["cleanup.policy=compact", "message.timestamp.before.max.ms=60000"]);
    let (mut kafka, now) = (Kafka::to(&cluster, BROKER), millrace::log::now_ms());
    for (time, key, code) in [
        (now, None, ErrorCode::INVALID_RECORD),
        (now - 61_000, Some(&b"k"[..]), ErrorCode::INVALID_TIMESTAMP),
        (now + 7_200_000, Some(b"k"), ErrorCode::INVALID_TIMESTAMP),
        (now, Some(b"k"), ErrorCode::NONE),
    ] {
        let mut builder = BatchBuilder::new();
        builder.push(time, key, Some(b"x"), &[]);
        assert_eq!(kafka.produce(11, "events", 0, &builder.finish(Compression::None, Origin::NONE)).code, code);
    }
}

#[test]
fn a_batch_cannot_overtake_one_that_was_sent_before_its_topic_existed() {
    let cluster = Cluster::start(1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let InitProducerIdResponse { producer_id, producer_epoch, .. } = kafka.call(4, &InitProducerIdRequest::default());
    let mut send = |base_sequence| {
        let answer =
            kafka.produce(11, "events", 0, &batch(&["x"], Origin { producer_id, producer_epoch, base_sequence }));
        (answer.code, answer.base_offset.0)
    };
    assert_eq!(send(0).0, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    cluster.create("events", 1, 1, &[]).append(&cluster, 1, 10);
    assert_eq!(send(1).0, ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
    assert_eq!([0, 1, 1].map(&mut send), [1, 2, 2].map(|offset| (ErrorCode::NONE, offset)));
}
