//! Byte rates, against clients that ignore their throttle times and clients that do not.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use millrace_client::{ClientConfig, Consumer, ConsumerConfig, Position, Producer, ProducerConfig, Record};
use millrace_wire::access::*;
use millrace_wire::batch::Origin;
use millrace_wire::client::{Acks, FetchResponse, ProduceResponse};
use millrace_wire::kafka::Records;

use super::change;
use crate::harness::{Cluster, Connection, Topic, batch, eventually, fetch_request, produce_request};
use crate::kafka::{self as requests, Kafka};

const RATE: u64 = 200_000;
const RECORD_BYTES: usize = 4000;
/// The Kafka harness calls itself so.
const NOISY: &str = "test";

fn limit(cluster: &Cluster, client_id: &str) {
    let entity = QuotaEntity { user: None, client_id: Some(client_id.into()) };
    let quota = |direction| AccessEntry::Quota(Quota { entity: entity.clone(), direction, bytes_per_second: RATE });
    change(cluster, AccessChange::setting([Direction::PRODUCE, Direction::FETCH].map(quota)));
}

/// One request. It gives the bytes of batches that moved, and the throttle time.
type Step<'a> = Box<dyn FnMut() -> (usize, u32) + Send + 'a>;

fn native<'a>(cluster: &Cluster, topic: &'a Topic, client_id: &str, shard: u16, direction: Direction) -> Step<'a> {
    let mut connection = Connection::open(&cluster.endpoints[0], Some(shard)).unwrap();
    connection.call::<IdentifyResponse>(IdentifyRequest { client_id: client_id.into() }).unwrap();
    let (partition, batch) = (topic.partition(shard.into()), batch(&[[0; RECORD_BYTES]], Origin::NONE));
    Box::new(move || {
        if direction == Direction::FETCH {
            let (response, batches) =
                connection.exchange::<FetchResponse>(fetch_request(&[partition], 0), &[]).unwrap();
            return (batches.len(), response.throttle_ms);
        }
        let (response, _) =
            connection.exchange::<ProduceResponse>(produce_request(Acks::All, &[(partition, &batch)]), &batch).unwrap();
        assert!(response.partitions[0].code.is_ok(), "{response:?}");
        (batch.len(), response.throttle_ms)
    })
}

/// With a new connection for each request, which must not clear its debt.
fn kafka<'a>(cluster: &Cluster, topic: &'a Topic, direction: Direction) -> Step<'a> {
    let (endpoint, batch) = (cluster.endpoints[0].clone(), batch(&[[0; RECORD_BYTES]], Origin::NONE));
    Box::new(move || {
        let mut kafka = Kafka::dial(&endpoint);
        if direction == Direction::FETCH {
            let response = kafka.call(12, &requests::fetch(topic, &[(0, 0)]));
            let fetched = response.topics.iter().flat_map(|topic| &topic.partitions);
            let bytes = fetched.map(|it| if let Records::Here(batches) = &it.records { batches.len() } else { 0 });
            return (bytes.sum(), response.throttle_time_ms as u32);
        }
        let response = kafka.call(9, &requests::produce(&topic.name, 0, &batch));
        assert!(response.topics[0].partitions[0].code.is_ok(), "{response:?}");
        (batch.len(), response.throttle_time_ms as u32)
    })
}

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

/// A busy machine can only hold a tenant back. So the ceiling is checked at every moment, and the floor is waited for.
fn assert_rate_holds(direction: Direction) {
    let cluster = Cluster::start(1, &["durability=written"]);
    let mut topic = cluster.create("t", 2, 1, &[]);
    (0..4).for_each(|_| topic.append(&cluster, 1, RECORD_BYTES));
    limit(&cluster, NOISY);
    let noisy = [
        native(&cluster, &topic, NOISY, 0, direction),
        native(&cluster, &topic, NOISY, 1, direction),
        kafka(&cluster, &topic, direction),
    ];
    let mut quiet = native(&cluster, &topic, "quiet", 0, direction);

    let (moved, throttled, stop) = (AtomicU64::new(0), [const { AtomicBool::new(false) }; 3], AtomicBool::new(false));
    let began = Instant::now();
    let look = || {
        let (bytes, now) = (moved.load(SeqCst), Instant::now());
        // Half a second that it has saved, and as much on credit.
        let ceiling = RATE as f64 * ((now - began).as_secs_f64() + 1.1);
        assert!(bytes as f64 <= ceiling, "{bytes} bytes in {:?}", now - began);
        (bytes, now)
    };
    std::thread::scope(|scope| {
        let _stopping = StopOnDrop(&stop);
        for (mut step, throttled) in noisy.into_iter().zip(&throttled) {
            let (moved, stop) = (&moved, &stop);
            scope.spawn(move || {
                while !stop.load(SeqCst) {
                    let (bytes, throttle_ms) = step();
                    moved.fetch_add(bytes as u64, SeqCst);
                    throttled.fetch_or(throttle_ms > 0, SeqCst);
                }
            });
        }
        eventually("throttle times", || throttled.iter().all(|it| it.load(SeqCst)).then_some(()).ok_or(look()));
        let (mut served, mut looks) = (0, vec![look()]);
        while served < 2 * RATE as usize {
            let (bytes, throttle_ms) = quiet();
            assert!(bytes > 0 && throttle_ms == 0, "another tenant was held back");
            served += bytes;
        }
        eventually("the rate to be within 10% for three seconds", || {
            let (bytes, now) = look();
            looks.push((bytes, now));
            let (before, then) = looks.iter().rfind(|(_, then)| now - *then >= Duration::from_secs(3)).ok_or(0.0)?;
            let share = (bytes - before) as f64 / (now - *then).as_secs_f64() / RATE as f64;
            (0.9..=1.1).contains(&share).then_some(()).ok_or(share)
        });
    });
}

#[test]
fn a_produce_quota_holds_within_a_tenth_across_shards_and_protocols_while_another_tenant_is_served() {
    assert_rate_holds(Direction::PRODUCE);
}

#[test]
fn a_fetch_quota_holds_within_a_tenth_across_shards_and_protocols_while_another_tenant_is_served() {
    assert_rate_holds(Direction::FETCH);
}

#[test]
fn the_native_client_is_slowed_by_its_quota_and_loses_nothing() {
    const RECORDS: usize = 75;
    let cluster = Cluster::start(1, &[]);
    cluster.create("t", 1, 1, &[]);
    limit(&cluster, "app");
    let client = ClientConfig { client_id: "app".into(), ..cluster.client_config() };
    let least = Duration::from_secs_f64((RECORDS * RECORD_BYTES) as f64 / RATE as f64 - 0.7);
    crate::client::run(async {
        let config = ProducerConfig { batch_bytes: 10_000, ..Default::default() };
        let (producer, began) = (Producer::connect(&client, config).await.unwrap(), Instant::now());
        for number in 0..RECORDS {
            producer.send(Record::to("t").value(&[number as u8; RECORD_BYTES])).await.unwrap();
        }
        producer.flush().await.unwrap();
        assert!(began.elapsed() > least);

        let (mut consumer, began) =
            (Consumer::connect(&client, ConsumerConfig::default()).await.unwrap(), Instant::now());
        consumer.assign_topic("t", Position::Start).await.unwrap();
        for number in 0..RECORDS {
            assert_eq!(consumer.recv().await.unwrap().unwrap().value.unwrap()[0], number as u8);
        }
        assert!(began.elapsed() > least);
    });
}
