//! Byte rates, against clients that ignore their throttle times and clients that do not.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use millrace_client::{
    ClientConfig, Consumer, ConsumerConfig, Login, Position, Producer, ProducerConfig, Record, Security,
};
use millrace_wire::access::*;
use millrace_wire::batch::Origin;
use millrace_wire::client::{Acks, FetchResponse, ProduceResponse};
use millrace_wire::kafka::{self, Call, Exchange, Records};
use millrace_wire::sasl::SecurityProtocol;
use millrace_wire::scram::{Credential, Mechanism};
use millrace_wire::{client, frame};

use super::{BROKER, change};
use crate::harness::{Cluster, Connection, Topic, batch, eventually, fetch_request, produce_request, wait_for};
use crate::kafka::{self as requests, Kafka};

const RATE: u64 = 200_000;
const RECORD_BYTES: usize = 4000;
/// The Kafka harness calls itself so.
const NOISY: &str = "test";

fn limit(cluster: &Cluster, user: Option<&str>, client_id: Option<&str>, bytes_per_second: u64) {
    let entity = QuotaEntity { user: user.map(Into::into), client_id: client_id.map(Into::into) };
    let quota = |direction| AccessEntry::Quota(Quota { entity: entity.clone(), direction, bytes_per_second });
    change(cluster, AccessChange::setting([Direction::PRODUCE, Direction::FETCH].map(quota)));
}

fn new_user(cluster: &Cluster, name: &str) -> Security {
    let credential = UserCredential::new(name, &Credential::new(Mechanism::Sha256, "password", 4096));
    change(cluster, AccessChange::setting([AccessEntry::Credential(credential)]));
    cluster.security_of(Some(Login::new(name, "password")))
}

fn native_as(cluster: &Cluster, (security, client_id): (&Security, &str), shard: u16) -> Connection {
    let mut connection = eventually("a login", || Connection::open_as(&cluster.endpoints[0], Some(shard), security));
    connection.call::<IdentifyResponse>(IdentifyRequest { client_id: client_id.into() }).unwrap();
    connection
}

/// One request. It gives the bytes of batches that moved, and the throttle time.
type Step<'a> = Box<dyn FnMut() -> (usize, u32) + Send + 'a>;

fn native<'a>(
    cluster: &Cluster,
    topic: &'a Topic,
    tenant: (&Security, &str),
    shard: u16,
    direction: Direction,
) -> Step<'a> {
    let mut connection = native_as(cluster, tenant, shard);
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
    let login = cluster.security.login.clone();
    Box::new(move || {
        let mut kafka = Kafka::dial(&endpoint);
        login.iter().for_each(|login| _ = kafka.log_in(2, login).unwrap());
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
/// With logins the quota is a user's, whatever its client ids.
fn assert_rate_holds(direction: Direction, protocol: SecurityProtocol) {
    let cluster = Cluster::secured(protocol, 1, &["durability=written"]);
    let mut topic = cluster.create("t", 2, 1, &[]);
    (0..4).for_each(|_| topic.append(&cluster, 1, RECORD_BYTES));
    let (second_id, other) = if protocol.sasl {
        limit(&cluster, Some("admin"), None, RATE);
        ("second", (&new_user(&cluster, "ann"), NOISY))
    } else {
        limit(&cluster, None, Some(NOISY), RATE);
        (NOISY, (&cluster.security, "quiet"))
    };
    let noisy = [
        native(&cluster, &topic, (&cluster.security, NOISY), 0, direction),
        native(&cluster, &topic, (&cluster.security, second_id), 1, direction),
        kafka(&cluster, &topic, direction),
    ];
    let mut quiet = native(&cluster, &topic, other, 0, direction);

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
    assert!(cluster.scrape(&[BROKER]).unwrap().sum("millrace_throttled_seconds_total") > 0.0);
}

#[test]
fn a_produce_quota_holds_within_a_tenth_across_shards_and_protocols_while_another_tenant_is_served() {
    assert_rate_holds(Direction::PRODUCE, SecurityProtocol::PLAINTEXT);
}

#[test]
fn a_fetch_quota_holds_within_a_tenth_across_shards_and_protocols_while_another_tenant_is_served() {
    assert_rate_holds(Direction::FETCH, SecurityProtocol::PLAINTEXT);
}

#[test]
fn a_users_quota_holds_within_a_tenth_across_client_ids_while_another_user_is_served() {
    assert_rate_holds(Direction::PRODUCE, SecurityProtocol::SASL_PLAINTEXT);
}

#[test]
fn the_first_produce_request_after_a_login_is_charged_once_and_does_not_wait_for_its_own_debt() {
    let cluster = Cluster::secured(SecurityProtocol::SASL_PLAINTEXT, 1, &[]);
    cluster.create("t", 1, 1, &[]).append(&cluster, 1, 1);
    limit(&cluster, Some("admin"), None, 1000);
    let mut kafka = Kafka::to(&cluster, BROKER);
    kafka.log_in(2, cluster.security.login.as_ref().unwrap()).unwrap();
    let response = kafka.call(9, &requests::produce("t", 0, &batch(&[[0; 50_000]], Origin::NONE)));
    assert!((1..51_000).contains(&response.throttle_time_ms), "{response:?}");
    assert_eq!(cluster.counter(BROKER, "throttled_ms"), 0);
}

/// An empty request is told of the debt, and adds nothing to it.
fn debt_ms(connection: &mut Connection) -> anyhow::Result<u32> {
    Ok(connection.call::<ProduceResponse>(produce_request(Acks::All, &[]))?.throttle_ms)
}

#[test]
fn a_client_that_hangs_up_inside_a_request_loses_its_place_and_pays_only_for_what_it_sent() {
    let cluster = Cluster::start(1, &[]);
    limit(&cluster, None, Some(NOISY), 1000);
    let connect = || native_as(&cluster, (&cluster.security, NOISY), 0);
    let (mut watcher, batch) = (connect(), vec![0; 1_000_000]);
    let begin_native = || {
        let mut connection = connect();
        let request = client::Request::from(produce_request(Acks::All, &[]));
        connection.send_bytes(&frame::encode(9, &request, batch.len())).unwrap();
        connection
    };
    let begin_kafka = || {
        let mut connection = Kafka::to(&cluster, BROKER);
        let exchange = Exchange { api: kafka::ProduceRequest::API, version: 9, correlation_id: 1 };
        connection.send_bytes(&exchange.encode_request(NOISY, &requests::produce("t", 0, &batch)).bytes[..100]);
        connection
    };
    let beginnings: [&dyn Fn() -> Box<dyn Send>; 2] = [&|| Box::new(begin_native()), &|| Box::new(begin_kafka())];
    for begin in beginnings {
        let charged = begin();
        wait_for("a debt", || debt_ms(&mut watcher), |&ms| ms > 500_000);
        let (before, waiting) = (cluster.counter(BROKER, "throttled_ms"), begin());
        wait_for("a wait", || Ok(cluster.counter(BROKER, "throttled_ms")), |&ms| ms > before);
        drop(waiting);
        cluster.wait_for_sums(&[BROKER], &[("millrace_connections", 2)]);
        drop(charged);
        wait_for("the refund", || debt_ms(&mut watcher), |&ms| ms == 0);
    }
}

#[test]
fn a_throttled_request_that_was_sent_whole_is_stored_though_its_client_has_gone() {
    let cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("t", 1, 1, &[]);
    topic.append(&cluster, 1, 1);
    limit(&cluster, None, Some(NOISY), RECORD_BYTES as u64);
    let (partition, batch) = (topic.partition(0), batch(&[[0; RECORD_BYTES]], Origin::NONE));
    let mut producer = native_as(&cluster, (&cluster.security, NOISY), 0);
    for _ in 0..2 {
        producer.send(produce_request(Acks::None, &[(partition, &batch)]), &batch).unwrap();
    }
    drop(producer);
    wait_for("both batches", || cluster.connect(BROKER).list_offset(partition, -1), |end| end.offset.0 == 3);
}

#[test]
fn the_native_client_is_slowed_by_its_quota_and_loses_nothing() {
    const RECORDS: usize = 75;
    let cluster = Cluster::start(1, &[]);
    cluster.create("t", 1, 1, &[]);
    limit(&cluster, None, Some("app"), RATE);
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
