//! Transactions with the native client.

#[allow(dead_code, reason = "its main is for users")]
#[path = "../../../client/examples/transform.rs"]
mod example;

use millrace_client::TransactionError::{Abortable, Fatal, Misuse, Unknown};

use super::*;
use crate::harness::QUICK_GROUPS;

fn start(brokers: usize) -> Cluster {
    Cluster::start(brokers, &[QUICK_GROUPS, &["transaction.state.log.num.partitions=3"]].concat())
}

fn with_id(id: &str) -> ProducerConfig {
    ProducerConfig { transactional_id: Some(id.into()), ..Default::default() }
}

fn committed_only() -> ConsumerConfig {
    ConsumerConfig { isolation: Isolation::ReadCommitted, ..Default::default() }
}

async fn new_admin(cluster: &Cluster) -> Admin {
    Admin::connect(&brokers(cluster)).await.unwrap().with_isolation(Isolation::ReadCommitted)
}

/// Begins a transaction, and has the value stored in each of these partitions of the topic `t`.
async fn write(producer: &Producer, value: &str, partitions: &[i32]) {
    producer.begin_transaction().unwrap();
    for &partition in partitions {
        producer.send(Record::to("t").partition(partition).value(value)).await.unwrap();
    }
    producer.flush().await.unwrap();
}

async fn values(consumer: &mut Consumer, count: usize) -> Vec<String> {
    let records = take(consumer, count).await.into_iter();
    records.map(|record| String::from_utf8(record.value.unwrap().into()).unwrap()).collect()
}

fn offset_of(offset: i64) -> Offsets {
    [(TopicPartition::new("t", 0), Offset(offset).into())].into()
}

#[test]
fn a_reader_of_committed_records_waits_for_an_open_transaction_and_passes_over_an_aborted_one() {
    let cluster = start(1);
    cluster.create("t", 1, 1, &[]);
    run(async {
        let (producer, admin) = (new_producer(&cluster, with_id("a")).await, new_admin(&cluster).await);
        let group = GroupMetadata::outside("g");
        write(&producer, "first", &[0]).await;
        producer.send_offsets(&group, &offset_of(1)).await.unwrap();
        producer.commit_transaction().await.unwrap();
        write(&producer, "aborted", &[0]).await;
        producer.send_offsets(&group, &offset_of(2)).await.unwrap();
        deliver(&new_producer(&cluster, Default::default()).await, Record::to("t").value("plain")).await.unwrap();

        let mut everything = new_consumer(&cluster, "t", Default::default()).await;
        assert_eq!(values(&mut everything, 3).await, ["first", "aborted", "plain"]);
        let mut consumer = new_consumer(&cluster, "t", committed_only()).await;
        assert_eq!(values(&mut consumer, 1).await, ["first"]);
        assert!(poll_once(consumer.recv()).await.is_none());
        assert_eq!((consumer.lag("t", 0), consumer.high_watermark("t", 0)), (Some(0), Some(Offset(4))));
        assert_eq!(consumer.seek("t", 0, Position::End).await, Ok(Offset(2)));
        assert_eq!(admin.list_offsets("t", Position::End).await.unwrap(), [Offset(2)]);

        producer.abort_transaction().await.unwrap();
        assert_eq!(values(&mut consumer, 1).await, ["plain"]);
        assert_eq!(admin.committed_offsets("g").await.unwrap(), offset_of(1));
    });
}

#[test]
fn a_failed_send_or_a_timeout_leaves_only_an_abort_and_the_producer_goes_on() {
    let cluster = start(1);
    cluster.create("t", 2, 1, &["max.message.bytes=1000"]);
    run(async {
        let producer = new_producer(&cluster, with_id("a")).await;
        assert!(producer.send(Record::to("t")).await.is_err());
        assert!(matches!(producer.commit_transaction().await, Err(Misuse(_))));
        // One is refused by the broker, and one by the producer itself.
        for bad in [Record::to("t").partition(1).value(&[0; 2000]), Record::to("t").partition(9)] {
            write(&producer, "doomed", &[0]).await;
            drop(producer.send(bad).await);
            assert!(matches!(producer.commit_transaction().await, Err(Abortable(_))));
            producer.abort_transaction().await.unwrap();
        }
        write(&producer, "dropped offsets", &[0]).await;
        // The group's coordinator has yet to be found, so one poll cannot finish the call.
        assert!(poll_once(producer.send_offsets(&GroupMetadata::outside("g"), &offset_of(1))).await.is_none());
        assert!(matches!(producer.commit_transaction().await, Err(Abortable(_))));
        producer.abort_transaction().await.unwrap();

        let config = ProducerConfig { transaction_timeout: Duration::from_secs(3), ..with_id("b") };
        let (slow, admin) = (new_producer(&cluster, config).await, new_admin(&cluster).await);
        write(&slow, "late", &[0]).await;
        write(&producer, "kept", &[0, 1]).await;
        producer.commit_transaction().await.unwrap();
        // The record behind the slow one's comes only after its timeout.
        assert_eq!(values(&mut new_consumer(&cluster, "t", committed_only()).await, 2).await, ["kept", "kept"]);
        assert!(matches!(slow.commit_transaction().await, Err(Abortable(_))));
        slow.abort_transaction().await.unwrap();
        write(&slow, "closed", &[0]).await;
        assert!(matches!(slow.close().await, Err(SendError::NotWritten(_))));
        assert!(admin.describe_transaction("b").await.unwrap().state.ends_with("Abort"));
    });
}

#[test]
fn a_second_producer_with_the_same_id_fences_the_first_for_good() {
    let cluster = start(1);
    cluster.create("t", 1, 1, &[]);
    run(async {
        let old = new_producer(&cluster, with_id("a")).await;
        write(&old, "old", &[0]).await;
        let new = new_producer(&cluster, with_id("a")).await;
        let error = old.commit_transaction().await.unwrap_err();
        assert!(matches!(error, Fatal(_)) && error.cause().code() == Some(ErrorCode::PRODUCER_FENCED), "{error}");
        assert_eq!((old.abort_transaction().await, old.begin_transaction()), (Err(error.clone()), Err(error)));
        write(&new, "new", &[0]).await;
        new.commit_transaction().await.unwrap();
        assert_eq!(values(&mut new_consumer(&cluster, "t", committed_only()).await, 1).await, ["new"]);

        let endless = ProducerConfig { transaction_timeout: Duration::MAX, ..with_id("b") };
        let refusal = Producer::connect(&brokers(&cluster), endless).await.err().and_then(|error| error.code());
        assert_eq!(refusal, Some(ErrorCode::INVALID_TRANSACTION_TIMEOUT));
    });
}

#[test]
fn a_commit_that_was_dropped_or_went_unanswered_can_only_be_repeated() {
    let mut cluster = start(1);
    cluster.create("t", 1, 1, &[]);
    run(async {
        // The first makes the topic of transactions, which may take longer than the second will wait.
        drop(new_producer(&cluster, with_id("a")).await);
        let impatient = ClientConfig { call_timeout: Duration::from_secs(3), ..brokers(&cluster) };
        let producer = Producer::connect(&impatient, with_id("a")).await.unwrap();
        write(&producer, "once", &[0]).await;
        cluster.freeze(BrokerId(0));
        assert!(poll_once(producer.commit_transaction()).await.is_none());
        assert!(matches!(producer.abort_transaction().await, Err(Misuse(_))));
        assert!(matches!(producer.commit_transaction().await, Err(Unknown(_))));
        assert!(producer.send(Record::to("t")).await.is_err());
        cluster.thaw(BrokerId(0));
        producer.commit_transaction().await.unwrap();
        write(&producer, "next", &[0]).await;
        producer.commit_transaction().await.unwrap();
        assert_eq!(values(&mut new_consumer(&cluster, "t", committed_only()).await, 2).await, ["once", "next"]);
    });
}

#[test]
fn an_open_transaction_outlives_its_coordinator_and_a_leader() {
    let mut cluster = start(3);
    cluster.create("t", 3, 3, &[]);
    run(async {
        let (producer, admin) = (new_producer(&cluster, with_id("a")).await, new_admin(&cluster).await);
        write(&producer, "before", &[0, 1, 2]).await;
        producer.send_offsets(&GroupMetadata::outside("g"), &offset_of(1)).await.unwrap();
        cluster.kill(admin.find_transaction_coordinator("a").await.unwrap());
        for partition in 0..3 {
            producer.send(Record::to("t").partition(partition).value("after")).await.unwrap();
        }
        producer.commit_transaction().await.unwrap();
        let mut read = values(&mut new_consumer(&cluster, "t", committed_only()).await, 6).await;
        read.sort();
        assert_eq!(read, ["after", "after", "after", "before", "before", "before"]);
        assert_eq!(admin.committed_offsets("g").await.unwrap(), offset_of(1));
    });
}

#[test]
fn the_offsets_of_a_member_that_the_group_has_gone_on_without_are_refused() {
    let cluster = start(1);
    cluster.create("t", 1, 1, &[]);
    run(async {
        let producer = new_producer(&cluster, with_id("a")).await;
        write(&producer, "input", &[0]).await;
        producer.commit_transaction().await.unwrap();
        let join = async || {
            let group = GroupConfig { auto_commit: None, offset_reset: OffsetReset::Earliest, ..GroupConfig::new("g") };
            let config = ConsumerConfig { group: Some(group), ..committed_only() };
            let mut consumer = Consumer::connect(&brokers(&cluster), config).await.unwrap();
            consumer.subscribe(["t"]).unwrap();
            assert!(consumer.group_metadata().is_err());
            assert_eq!(values(&mut consumer, 1).await, ["input"]);
            consumer
        };
        let first = join().await;
        let (stale, positions) = (first.group_metadata().unwrap(), first.positions());
        first.close().await.unwrap();
        let mut second = join().await;
        producer.begin_transaction().unwrap();
        assert!(matches!(producer.send_offsets(&stale, &positions).await, Err(Abortable(_))));
        producer.abort_transaction().await.unwrap();

        second.seek_to_committed().await.unwrap();
        assert_eq!(values(&mut second, 1).await, ["input"]);
        producer.begin_transaction().unwrap();
        producer.send_offsets(&second.group_metadata().unwrap(), &second.positions()).await.unwrap();
        producer.commit_transaction().await.unwrap();
        assert_eq!(second.committed(&second.assignment()).await.unwrap(), second.positions());
    });
}

#[test]
fn the_example_transforms_each_record_once_however_often_it_is_killed() {
    const RECORDS: usize = 2000;
    let cluster = start(1);
    let _topics = ["greetings", "shouts"].map(|name| cluster.create(name, 2, 1, &[]));
    run(async {
        let (source, admin) = (new_producer(&cluster, Default::default()).await, new_admin(&cluster).await);
        let mut dirty = new_consumer(&cluster, "shouts", Default::default()).await;
        let launch = || {
            let brokers = brokers(&cluster);
            tokio::spawn(async move { example::transform(&brokers, "shouter").await.unwrap() })
        };
        for life in 0..5 {
            for number in life * RECORDS / 5..(life + 1) * RECORDS / 5 {
                source.send(Record::to("greetings").value(&format!("hello {number:04}"))).await.unwrap();
            }
            source.flush().await.unwrap();
            dirty.assign_topic("shouts", Position::End).await.unwrap();
            let running = launch();
            // A record has been stored, so its transaction is open or has only just ended.
            take(&mut dirty, 1).await;
            running.abort();
            assert!(running.await.unwrap_err().is_cancelled());
        }
        let _last = launch();
        let done =
            async || admin.committed_offsets("shouters").await.unwrap().values().map(|it| it.offset.0).sum::<i64>();
        while done().await < RECORDS as i64 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        // Whatever was repeated would come before these.
        for partition in 0..2 {
            source.send(Record::to("shouts").partition(partition).value("THE END")).await.unwrap();
        }
        let mut shouts = values(&mut new_consumer(&cluster, "shouts", committed_only()).await, RECORDS + 2).await;
        shouts.sort();
        let expected = (0..RECORDS).map(|number| format!("HELLO {number:04}")).chain(["THE END"; 2].map(String::from));
        assert_eq!(shouts, Vec::from_iter(expected));
    });
}
