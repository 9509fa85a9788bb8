//! The native client against real brokers.

mod groups;
mod transactions;

use std::collections::BTreeMap;
use std::time::Duration;

use futures_lite::future::poll_once;
use millrace_client::*;
use millrace_wire::Revision;
use millrace_wire::batch::BatchHeader;

use crate::harness::{Cluster, PATIENCE, SHORT_SESSIONS, Topic, eventually};

/// The client's tasks run on another thread, so that they go on while the test blocks in the harness.
pub fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(2 * PATIENCE, test).await }).expect("the test hangs");
}

fn brokers(cluster: &Cluster) -> ClientConfig {
    cluster.client_config()
}

async fn new_producer(cluster: &Cluster, config: ProducerConfig) -> Producer {
    Producer::connect(&brokers(cluster), config).await.unwrap()
}

async fn new_consumer(cluster: &Cluster, topic: &str, config: ConsumerConfig) -> Consumer {
    let mut consumer = Consumer::connect(&brokers(cluster), config).await.unwrap();
    consumer.assign_topic(topic, Position::Start).await.unwrap();
    consumer
}

async fn deliver(producer: &Producer, record: Record<'_>) -> Result<Delivered, SendError> {
    producer.send(record).await?.await
}

async fn take(consumer: &mut Consumer, count: usize) -> Vec<ConsumerRecord> {
    let mut records = Vec::new();
    while records.len() < count {
        records.push(consumer.recv().await.unwrap().unwrap());
    }
    records
}

fn wait_for_full_isrs(cluster: &Cluster, topic: &Topic) {
    for index in 0..topic.acknowledged.len() {
        topic.wait_for_state(cluster, index, |state| state.isr.len() == state.replicas.len());
    }
}

/// Records that carry their number, and where each was acknowledged.
#[derive(Default)]
struct Numbered(Vec<Delivery>);

impl Numbered {
    async fn send(&mut self, producer: &Producer, topic: &str, count: usize) {
        for _ in 0..count {
            let value = format!("{:0200}", self.0.len());
            self.0.push(producer.send(Record::to(topic).value(&value)).await.unwrap());
        }
    }

    /// The consumer must see each once, where it was acknowledged, with no gaps and in the order sent.
    async fn check(self, consumer: &mut Consumer) {
        let mut last = BTreeMap::new();
        let records = take(consumer, self.0.len()).await;
        let mut places = Vec::new();
        for delivery in self.0 {
            places.push(delivery.await.unwrap());
        }
        for ConsumerRecord { partition, offset, value, .. } in records {
            let number: usize = str::from_utf8(&value.unwrap()).unwrap().parse().unwrap();
            assert!(places[number] == Delivered { partition, offset } || places[number].offset == Offset::NONE);
            let before = last.insert(partition, (offset, number));
            assert_eq!(offset, before.map_or(Offset(0), |(offset, _)| offset.next()));
            assert!(before.is_none_or(|(_, earlier)| earlier < number), "record {number} is out of order");
        }
    }
}

#[test]
fn keys_headers_timestamps_and_nulls_come_back_under_each_codec() {
    let cluster = Cluster::start(1, &[]);
    run(async {
        for compression in Compression::ALL {
            let topic = cluster.create(&compression.to_string(), 1, 1, &[]);
            let config = ProducerConfig { compression, linger: PATIENCE, ..Default::default() };
            let producer = new_producer(&cluster, config).await;
            let blank = Record::to(&topic.name);
            let records = [
                blank.key("k").value(&[7; 5000]).headers(&[("é", Some(b"1")), ("é", None)]).timestamp(5),
                blank.key("tombstone").timestamp(3),
                blank.key("").value("").timestamp(9),
                blank,
            ];
            for record in records {
                producer.send(record).await.unwrap();
            }
            producer.close().await.unwrap();
            assert_eq!(producer.send(blank).await.unwrap_err(), SendError::NotWritten(Error::Closed));

            let mut consumer = new_consumer(&cluster, &topic.name, Default::default()).await;
            for (sent, seen) in records.iter().zip(take(&mut consumer, 4).await) {
                assert_eq!((seen.key.as_deref(), seen.value.as_deref()), (sent.key, sent.value));
                assert_eq!(seen.headers.iter().collect::<Vec<_>>(), sent.headers);
                assert!(sent.timestamp.map_or(seen.timestamp > 1_600_000_000_000, |time| time == seen.timestamp));
            }
            let (_, stored) = topic.leader(&cluster, 0).unwrap().fetch(topic.partition(0), 0).unwrap();
            let header = BatchHeader::parse(&stored).unwrap();
            assert_eq!((header.record_count, header.compression()), (4, Ok(compression)));
        }
    });
}

#[test]
fn every_acks_level_keeps_order_within_tight_memory_on_one_thread() {
    let cluster = Cluster::start(3, &[]);
    let test = async {
        for (acks, idempotent) in [(Acks::All, true), (Acks::All, false), (Acks::Leader, true), (Acks::None, true)] {
            let topic = cluster.create(&format!("{acks:?}-{idempotent}"), 6, 3, &[]);
            topic.wait_until_in_sync(&cluster);
            let (batch_bytes, memory_bytes) = (8 << 10, 200 << 10);
            let config = ProducerConfig { acks, idempotent, batch_bytes, memory_bytes, ..Default::default() };
            let (producer, mut sent) = (new_producer(&cluster, config).await, Numbered::default());
            sent.send(&producer, &topic.name, 5000).await;
            drop(producer);
            assert!((0..6).all(|index| sent.0.iter().any(|delivery| delivery.partition() == index)));
            let config = ConsumerConfig { prefetch_bytes: 1, partition_bytes: 1, ..Default::default() };
            sent.check(&mut new_consumer(&cluster, &topic.name, config).await).await;
        }
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(2 * PATIENCE, test).await }).unwrap();
}

#[test]
fn records_land_in_the_partition_given_hashed_or_chosen() {
    let cluster = Cluster::start(1, &["num.partitions=5"]);
    run(async {
        let producer = new_producer(&cluster, Default::default()).await;
        let partitioner = Partitioner::custom(|record, count| (record.value.unwrap().len() % count) as i32);
        let custom = new_producer(&cluster, ProducerConfig { partitioner, ..Default::default() }).await;
        let record = Record::to("made-on-demand").value("1234567");
        assert_eq!(deliver(&producer, record.partition(4)).await.unwrap().partition, 4);
        assert_eq!(deliver(&producer, record.key("abc")).await.unwrap().partition, 479470107 % 5);
        assert_eq!(deliver(&custom, record).await.unwrap(), Delivered { partition: 2, offset: Offset(1) });
        for partition in [5, -1] {
            let error = deliver(&producer, record.partition(partition)).await.unwrap_err();
            assert!(matches!(error, SendError::NotWritten(Error::Invalid(_))), "{error}");
        }

        let strict = new_producer(&cluster, ProducerConfig { create_topics: false, ..Default::default() }).await;
        let error = deliver(&strict, Record::to("missing")).await.unwrap_err();
        assert_eq!(error.cause().code(), Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    });
}

#[test]
fn a_refused_record_fails_alone_and_those_pipelined_behind_it_keep_their_order() {
    let cluster = Cluster::start(1, &[]);
    cluster.create("t", 1, 1, &["max.message.bytes=4000"]);
    run(async {
        let (producer, mut sent) = (new_producer(&cluster, Default::default()).await, Numbered::default());
        for _ in 0..3 {
            sent.send(&producer, "t", 100).await;
            let large = producer.send(Record::to("t").value(&[0; 5000])).await.unwrap();
            sent.send(&producer, "t", 100).await;
            let error = producer.flush().await.unwrap_err();
            assert!(
                matches!(&error, SendError::NotWritten(cause) if cause.code() == Some(ErrorCode::MESSAGE_TOO_LARGE))
            );
            assert_eq!(large.outcome(), Some(Err(error)));
        }
        producer.close().await.unwrap();
        sent.check(&mut new_consumer(&cluster, "t", Default::default()).await).await;
    });
}

#[test]
fn a_timeout_tells_not_written_from_unknown_and_the_producer_recovers() {
    let mut cluster = Cluster::start(1, &[]);
    cluster.create("t", 1, 1, &[]);
    run(async {
        let config = ProducerConfig { delivery_timeout: Duration::from_secs(1), ..Default::default() };
        let producer = new_producer(&cluster, config).await;
        let record = Record::to("t");
        while deliver(&producer, record.value("before")).await.is_err() {}

        cluster.freeze(BrokerId(0));
        let error = deliver(&producer, record.value("in doubt")).await.unwrap_err();
        assert!(matches!(error, SendError::Unknown(Error::TimedOut(_))), "{error}");
        cluster.kill(BrokerId(0));
        // The first may still be written to the old connection.
        let _ = deliver(&producer, record.value("in doubt")).await;
        let error = deliver(&producer, record.value("never")).await.unwrap_err();
        assert!(matches!(&error, SendError::NotWritten(cause) if cause.to_string().contains("refused")), "{error}");

        cluster.start_all();
        let last = loop {
            if let Ok(delivered) = deliver(&producer, record.value("after")).await {
                break delivered.offset;
            }
        };
        let records = take(&mut new_consumer(&cluster, "t", Default::default()).await, last.0 as usize + 1).await;
        assert!(records.iter().all(|record| record.value.as_ref().unwrap() != "never"));
    });
}

#[test]
fn producer_and_consumer_ride_out_a_kill_of_each_broker() {
    let mut cluster = Cluster::start(3, &[]);
    let topic = cluster.create("t", 6, 3, &[]);
    run(async {
        let config = ProducerConfig { batch_bytes: 4096, partitioner: Partitioner::ByRecord, ..Default::default() };
        let (producer, mut sent) = (new_producer(&cluster, config).await, Numbered::default());
        let mut consumer = new_consumer(&cluster, "t", Default::default()).await;
        let live = tokio::spawn(async move { take(&mut consumer, 3 * 3100).await });
        for victim in cluster.ids() {
            sent.send(&producer, "t", 100).await;
            producer.flush().await.unwrap();
            sent.send(&producer, "t", 2000).await;
            cluster.kill(victim);
            sent.send(&producer, "t", 1000).await;
            producer.flush().await.unwrap();
            cluster.start_all();
            wait_for_full_isrs(&cluster, &topic);
        }
        let mut live = live.await.unwrap();
        let mut stored = take(&mut new_consumer(&cluster, "t", Default::default()).await, live.len()).await;
        live.sort_by_key(|record| record.partition);
        stored.sort_by_key(|record| record.partition);
        assert!(live == stored);
        sent.check(&mut new_consumer(&cluster, "t", Default::default()).await).await;
    });
}

#[test]
fn a_frozen_leader_is_left_behind_without_waiting_for_a_timeout() {
    let mut cluster = Cluster::start(3, &[SHORT_SESSIONS]);
    let topic = cluster.create("t", 3, 3, &[]);
    run(async {
        let never = Duration::MAX;
        let config = ProducerConfig {
            partitioner: Partitioner::ByRecord,
            request_timeout: never,
            delivery_timeout: never,
            ..Default::default()
        };
        let (producer, mut sent) = (new_producer(&cluster, config).await, Numbered::default());
        let mut consumer = new_consumer(&cluster, "t", ConsumerConfig { max_wait: never, ..Default::default() }).await;
        sent.send(&producer, "t", 300).await;
        producer.flush().await.unwrap();

        wait_for_full_isrs(&cluster, &topic);
        cluster.freeze(topic.state(&cluster, 0).leader);
        sent.send(&producer, "t", 3000).await;
        sent.check(&mut consumer).await;
    });
}

#[test]
fn a_frozen_broker_that_keeps_its_partitions_holds_up_no_other_traffic() {
    // The fourth broker does not vote, and its session outlasts the test.
    let mut cluster = Cluster::start(4, &[]);
    let frozen = BrokerId(3);
    let topic = cluster.create("t", 4, 1, &[]);
    assert_eq!(topic.state(&cluster, 3).leader, frozen);
    run(async {
        let mut config = brokers(&cluster);
        config.brokers.reverse();
        let early = Admin::connect(&config).await.unwrap();
        let producer = Producer::connect(&config, Default::default()).await.unwrap();
        let mut consumer = new_consumer(&cluster, "t", Default::default()).await;
        deliver(&producer, Record::to("t").partition(3)).await.unwrap();
        take(&mut consumer, 1).await;

        cluster.freeze(frozen);
        let stuck = producer.send(Record::to("t").partition(3)).await.unwrap();
        for partition in 0..3 {
            deliver(&producer, Record::to("t").partition(partition)).await.unwrap();
            assert_eq!(take(&mut consumer, 1).await[0].partition, partition);
        }
        for admin in [&early, &Admin::connect(&config).await.unwrap()] {
            assert_eq!(admin.quorum_read("/brokers/topics").await.unwrap().children, ["t"]);
        }
        let error = early.broker_status(&config.brokers[0], false).await.unwrap_err();
        assert!(error.to_string().contains("does not answer"), "{error}");

        assert_eq!(stuck.outcome(), None);
        cluster.thaw(frozen);
        assert_eq!(stuck.await.unwrap().offset, Offset(1));
    });
}

#[test]
fn a_consumer_seeks_by_offset_and_time_and_reports_an_offset_out_of_range() {
    let cluster = Cluster::start(1, &[]);
    cluster.create("t", 1, 1, &[]);
    run(async {
        let producer = new_producer(&cluster, ProducerConfig { batch_bytes: 150, ..Default::default() }).await;
        for number in 0..50 {
            producer.send(Record::to("t").timestamp(1000 + 10 * number)).await.unwrap();
        }
        producer.flush().await.unwrap();
        let mut consumer = new_consumer(&cluster, "t", Default::default()).await;
        for (to, offset) in [(Position::Offset(Offset(37)), 37), (Position::Time(1101), 11), (Position::Start, 0)] {
            assert_eq!(consumer.seek("t", 0, to).await, Ok(Offset(offset)));
            assert_eq!(take(&mut consumer, 1).await[0].offset, Offset(offset));
            assert_eq!(consumer.position("t", 0), Some(Offset(offset + 1)));
        }
        assert_eq!(consumer.high_watermark("t", 0), Some(Offset(50)));
        for (to, end) in [(Position::Time(i64::MAX), 50), (Position::End, 51)] {
            assert_eq!(consumer.seek("t", 0, to).await, Ok(Offset(end)));
            assert!(poll_once(consumer.recv()).await.is_none());
            deliver(&producer, Record::to("t")).await.unwrap();
            assert_eq!(take(&mut consumer, 1).await[0].offset, Offset(end));
        }

        consumer.seek("t", 0, Position::Offset(Offset(99))).await.unwrap();
        let (topic, offset, start, end) = ("t".into(), Offset(99), Offset(0), Offset(52));
        assert_eq!(consumer.recv().await, Some(Err(Error::OutOfRange { topic, partition: 0, offset, start, end })));
        assert_eq!(consumer.recv().await, None);
        assert!(matches!(consumer.seek("t", 0, Position::Start).await, Err(Error::Invalid(_))));
        assert!(matches!(consumer.assign("t", 1, Position::Start).await, Err(Error::Invalid(_))));
    });
}

#[test]
fn a_consumer_is_fair_to_a_quiet_partition_and_loses_nothing_to_cancellation() {
    let cluster = Cluster::start(1, &["shards=1"]);
    cluster.create("t", 2, 1, &[]);
    run(async {
        let producer = new_producer(&cluster, ProducerConfig { batch_bytes: 2000, ..Default::default() }).await;
        for partition in [0; 1000].into_iter().chain([1]) {
            producer.send(Record::to("t").partition(partition).value(&[0; 200])).await.unwrap();
        }
        producer.flush().await.unwrap();
        let mut consumer =
            new_consumer(&cluster, "t", ConsumerConfig { prefetch_bytes: 8000, ..Default::default() }).await;
        let mut places = Vec::new();
        while places.len() < 1001 {
            match poll_once(consumer.recv()).await {
                Some(record) => places.push(record.unwrap().map(|record| (record.partition, record.offset.0)).unwrap()),
                None => tokio::time::sleep(Duration::from_millis(1)).await,
            }
        }
        let quiet = places.iter().position(|place| *place == (1, 0)).unwrap();
        assert!(quiet < 100, "it waited for {quiet} records of the busy partition");
        places.remove(quiet);
        assert!(places.into_iter().eq((0..1000).map(|offset| (0, offset))));
    });
}

#[test]
fn an_admin_manages_a_topic_through_its_deletion_and_clients_follow() {
    let cluster = Cluster::start(3, &["delete.topic.enable=true"]);
    run(async {
        let admin = Admin::connect(&ClientConfig { brokers: cluster.endpoints[2..].to_vec(), ..brokers(&cluster) })
            .await
            .unwrap();
        let before = admin.quorum_watch("/brokers", Revision(0)).await.unwrap();
        let settings = vec![Setting { name: "durability".into(), value: "written".into() }];
        let new = NewTopic { name: "t".into(), partitions: 2, replication_factor: -1, settings, ..Default::default() };
        admin.create_topic(new.clone()).await.unwrap();
        assert_eq!(admin.create_topic(new.clone()).await.unwrap_err().code(), Some(ErrorCode::TOPIC_ALREADY_EXISTS));
        let changes = admin.quorum_watch("/brokers/topics", before.revision).await.unwrap().changes;
        assert!(before.snapshot && changes.iter().any(|change| change.path == "/brokers/topics/t"));

        eventually("every broker to know the topic", || cluster.views_of("t"));
        let described = admin.describe_topic("t").await.unwrap();
        assert_eq!((&described.settings, described.partitions[1].replicas.len()), (&new.settings, 3));
        assert_eq!(admin.list_topics().await.unwrap()[0].id, described.id);
        assert_eq!(
            (admin.metadata().await.unwrap().brokers.len(), admin.quorum_status().await.unwrap().members.len()),
            (3, 3)
        );
        assert_eq!(admin.broker_status(&cluster.endpoints[1], true).await.unwrap().broker, BrokerId(1));

        let producer = new_producer(&cluster, ProducerConfig { create_topics: false, ..Default::default() }).await;
        let record = Record::to("t").partition(1);
        deliver(&producer, record).await.unwrap();
        assert_eq!(admin.list_offsets("t", Position::End).await.unwrap(), [Offset(0), Offset(1)]);
        let mut consumer = new_consumer(&cluster, "t", Default::default()).await;
        take(&mut consumer, 1).await;

        admin.delete_topic("t").await.unwrap();
        let unknown = Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        assert_eq!(consumer.recv().await.unwrap().unwrap_err().code(), unknown);
        let failure = loop {
            if let Err(error) = deliver(&producer, record).await {
                break error;
            }
        };
        assert_eq!((failure.cause().code(), admin.delete_topic("u").await.unwrap_err().code()), (unknown, unknown));

        admin.create_topic(new).await.unwrap();
        eventually("every broker to know the topic", || cluster.views_of("t"));
        assert_eq!(deliver(&producer, record).await.unwrap().offset, Offset(0));
    });
}
