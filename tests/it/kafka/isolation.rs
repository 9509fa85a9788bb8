//! Transactions as a partition's leader shows them to Kafka's clients.

use millrace_wire::client::{self, LATEST};
use millrace_wire::{ErrorCode, ProducerId};

use super::*;
use crate::harness::{ONE_COORDINATOR, Transacting, shown, wait_for};

fn committed(fetched: FetchedPartition) -> Vec<String> {
    let Records::Here(batches) = fetched.records else { unreachable!("it was decoded") };
    let native =
        |AbortedTransaction { producer_id, first_offset }| client::AbortedTransaction { producer_id, first_offset };
    shown(batches.freeze(), fetched.aborted_transactions.into_iter().flatten().map(native).collect())
}

#[test]
fn a_committed_fetch_of_any_version_stops_at_the_last_stable_offset_and_is_spliced() {
    let mut cluster = Cluster::start(1, &[ONE_COORDINATOR]);
    let (topic, mut producer) = (cluster.create("events", 1, 1, &[]), Transacting::init(&cluster, "id"));
    let [dropped, kept] = ["x", "y"].map(|letter| letter.repeat(200_000));
    producer.run(&cluster, &topic, &dropped, false);
    producer.run(&cluster, &topic, &kept, true);
    producer.write(&cluster, &topic, "open");
    cluster.stop_all();
    cluster.start_all();
    assert!(topic.committed(&cluster, 4) == [&kept[..]]);

    let mut kafka = Kafka::to(&cluster, BROKER);
    let request = FetchRequest { isolation_level: READ_COMMITTED, ..fetch(&topic, &[(0, 0)]) };
    for version in FetchRequest::API.versions.clone() {
        let answer = kafka.fetch(version, &request).remove(0);
        assert_eq!((answer.last_stable_offset, answer.high_watermark), (Offset(4), Offset(5)));
        assert!(committed(answer) == [&kept[..]]);
    }
    let spliced = || Ok(cluster.counter(BROKER, "fetch_bytes_splice"));
    wait_for("the counter", spliced, |&bytes| bytes > 350_000 * (FetchRequest::API.versions.len() as u64 + 1));
    assert_eq!(committed(kafka.fetch(17, &fetch(&topic, &[(0, 0)])).remove(0)).len(), 3);
    for (isolation_level, end) in [(0, 5), (READ_COMMITTED, 4)] {
        let request = ListOffsetsRequest { isolation_level, ..list_offsets("events", 0, LATEST) };
        assert_eq!(kafka.call(7, &request).topics[0].partitions[0].offset, Offset(end));
    }
}

#[test]
fn only_produce_12_adds_its_partition_and_a_session_hears_of_the_commit() {
    let cluster = Cluster::start(1, &[ONE_COORDINATOR]);
    let (topic, mut producer) = (cluster.create("events", 1, 1, &[]), Transacting::init(&cluster, "id"));
    let mut kafka = Kafka::to(&cluster, BROKER);
    let request =
        ProduceRequest { transactional_id: Some("id".into()), ..produce("events", 0, &producer.batch(&topic, "x")) };
    let nameless = ProduceRequest { transactional_id: Some(String::new()), ..request.clone() };
    assert_eq!(kafka.call(12, &nameless).topics[0].partitions[0].code, ErrorCode::INVALID_REQUEST);
    let codes = [10, 11, 12].map(|version| kafka.call(version, &request).topics[0].partitions[0].code);
    assert_eq!(codes, [ErrorCode::INVALID_TXN_STATE, ErrorCode::TRANSACTION_ABORTABLE, ErrorCode::NONE]);

    let topics = [("events", vec![0, 1]), ("absent", vec![0])];
    let topics = topics.map(|(name, partitions)| ProducersTopic { name: name.into(), partitions }).into();
    let described = kafka.call(0, &DescribeProducersRequest { topics }).topics.into_iter().flat_map(|it| it.partitions);
    let open = |it: &ActiveProducer| (it.producer_id, it.transaction_start.0);
    let described: Vec<(_, Vec<(ProducerId, i64)>)> =
        described.map(|it| (it.code, it.producers.iter().map(open).collect())).collect();
    let unknown = || (ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, Vec::new());
    assert_eq!(described, [(ErrorCode::NONE, vec![(producer.producer.producer_id, 0)]), unknown(), unknown()]);

    let from = |positions| FetchRequest { isolation_level: READ_COMMITTED, ..fetch(&topic, positions) };
    let session_id = kafka.call(17, &FetchRequest { session_epoch: 0, ..from(&[(0, 0)]) }).session_id;
    let waiting = kafka.send(17, &FetchRequest { session_id, session_epoch: 1, max_wait_ms: 300_000, ..from(&[]) });
    producer.end(&cluster, true);
    let answer = partitions(kafka.receive(waiting)).remove(0);
    assert_eq!((answer.last_stable_offset, committed(answer)), (Offset(2), vec!["x".to_owned()]));
}
