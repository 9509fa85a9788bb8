use millrace_client::{Admin, Position};
use millrace_wire::ErrorCode;
use millrace_wire::client::EARLIEST;

use super::*;
use crate::harness::wait_for;

pub fn request(topic: &str, index: i32, offset: i64) -> DeleteRecordsRequest {
    let partitions = vec![DeleteRecordsPartition { index, offset: Offset(offset) }];
    let topics = vec![DeleteRecordsTopic { name: topic.to_owned(), partitions }];
    DeleteRecordsRequest { topics, timeout_ms: 100 }
}

/// What the leader of a topic's first partition answers a fetch with: a code, and batches.
pub fn fetch_once(cluster: &Cluster, topic: &Topic, offset: i64) -> (ErrorCode, Bytes) {
    let mut kafka = Kafka::to(cluster, topic.state(cluster, 0).leader);
    let answer = kafka.fetch(17, &fetch(topic, &[(0, offset)])).remove(0);
    let Records::Here(batches) = answer.records else { return (answer.code, Bytes::new()) };
    (answer.code, batches.freeze())
}

fn delete_records(kafka: &mut Kafka, version: i16, topic: &str, index: i32, offset: i64) -> (ErrorCode, i64) {
    let request = DeleteRecordsRequest { timeout_ms: 20_000, ..request(topic, index, offset) };
    let answer = &kafka.call(version, &request).topics[0].partitions[0];
    (answer.code, answer.low_watermark.0)
}

#[test]
fn deleted_records_stay_deleted_on_every_replica_after_a_kill() {
    let mut cluster = Cluster::start(3, &[]);
    let topic = cluster.create("events", 1, 3, &["segment.bytes=4096"]);
    let values: Vec<_> = (0..100).map(|number| format!("{number:0200}")).collect();
    let away = topic.state(&cluster, 0).replicas[2];
    cluster.kill(away);
    for ten in values.chunks(10) {
        topic.send(&cluster, 0, &batch(&ten.iter().map(String::as_str).collect::<Vec<_>>(), Origin::NONE));
    }
    let mut kafka = Kafka::to(&cluster, topic.state(&cluster, 0).leader);
    for (version, offset, start) in [(0, 10, 10), (1, 55, 55), (2, 20, 55)] {
        assert_eq!(delete_records(&mut kafka, version, "events", 0, offset), (ErrorCode::NONE, start));
    }
    cluster.kill_all();
    cluster.start_all();
    topic.wait_for_state(&cluster, 0, |state| state.isr.len() == 3);
    for broker in cluster.ids() {
        let replica = cluster.status(broker).unwrap().replicas.remove(0);
        assert_eq!((replica.start_offset, replica.end_offset), (Offset(55), Offset(100)), "broker {broker}");
    }

    let mut kafka = Kafka::to(&cluster, topic.state(&cluster, 0).leader);
    assert_eq!(kafka.call(7, &list_offsets("events", 0, EARLIEST)).topics[0].partitions[0].offset, Offset(55));
    assert_eq!(kafka.call(7, &list_offsets("events", 0, 0)).topics[0].partitions[0].offset, Offset(55));
    assert_eq!(kafka.fetch(17, &fetch(&topic, &[(0, 54)]))[0].code, ErrorCode::OFFSET_OUT_OF_RANGE);
    assert_eq!(read(&kafka.fetch(17, &fetch(&topic, &[(0, 55)]))[0])[5], values[55]);
    assert_eq!(kafka.produce(11, "events", 0, &one("x")).log_start_offset, Offset(55));

    let config = cluster.client_config();
    let natively = async { Admin::connect(&config).await?.delete_records("events", 0, Position::End).await };
    assert_eq!(tokio::runtime::Runtime::new().unwrap().block_on(natively).unwrap(), Offset(101));
    for broker in cluster.ids() {
        let first = topic.dir(&mut cluster, broker, 0).join("00000000000000000050.log");
        wait_for("the segments to go", || Ok(first.exists()), |exists| !exists);
    }
}

#[test]
fn a_refused_deletion_gets_the_code_that_kafka_gives() {
    let cluster = Cluster::start(1, &[]);
    cluster.create("compacted", 1, 1, &["cleanup.policy=compact"]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    topic.append(&cluster, 3, 10);
    let mut kafka = Kafka::to(&cluster, BROKER);
    for (name, index, offset, code) in [
        ("absent", 0, 0, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        ("events", 1, 0, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        ("events", 0, 4, ErrorCode::OFFSET_OUT_OF_RANGE),
        ("events", 0, -2, ErrorCode::OFFSET_OUT_OF_RANGE),
        ("compacted", 0, 0, ErrorCode::POLICY_VIOLATION),
    ] {
        assert_eq!(delete_records(&mut kafka, 2, name, index, offset), (code, -1));
    }
    topic.verify(&cluster);
    assert_eq!(delete_records(&mut kafka, 2, "events", 0, -1), (ErrorCode::NONE, 3));
}
