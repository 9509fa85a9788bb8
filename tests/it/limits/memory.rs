//! Crowds of clients that would each take far more than `memory`, if they could. Another is served meanwhile.

use std::fs;
use std::io::{ErrorKind, Write};
use std::net::TcpStream;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use millrace_wire::Revision;
use millrace_wire::batch::Origin;
use millrace_wire::client::*;
use millrace_wire::frame::{self, Greeting, Port};
use millrace_wire::kafka::{self, Call, Exchange};
use rustix::net::sockopt;
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};

use super::BROKER;
use crate::harness::*;

const MIB: usize = 1 << 20;
const MEMORY_BYTES: usize = 256 * MIB;

/// A crowd takes many of this process's descriptors, and of the kernel's buffers, so there is one at a time.
fn room_for_a_crowd() -> MutexGuard<'static, ()> {
    static ONE_CROWD: Mutex<()> = Mutex::new(());
    let descriptors = getrlimit(Resource::Nofile).maximum;
    assert!(descriptors.is_none_or(|limit| limit >= 12_000), "these tests need a hard limit of 12,000 descriptors");
    setrlimit(Resource::Nofile, Rlimit { current: descriptors, maximum: descriptors }).unwrap();
    ONE_CROWD.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}

/// Runs `abuse`, and checks the most that the broker has ever had resident. The topic is a well-behaved client's.
fn within_memory(abuse: impl FnOnce(&mut Cluster, &mut Topic)) {
    let _alone = room_for_a_crowd();
    let mut cluster = Cluster::start(1, &[&format!("memory={MEMORY_BYTES}")]);
    let mut topic = cluster.create("served", 2, 1, &[]);
    abuse(&mut cluster, &mut topic);
    let peak_bytes = status_bytes(&mut cluster, "VmHWM:");
    println!("the broker's peak was {} MiB", peak_bytes / MIB);
    assert!(peak_bytes <= MEMORY_BYTES);
    topic.audit(&mut cluster);
}

fn status_bytes(cluster: &mut Cluster, field: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{}/status", cluster.broker(BROKER).pid().unwrap())).unwrap();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix(field)?.trim().strip_suffix(" kB")).unwrap();
    kibibytes.parse::<usize>().unwrap() << 10
}

/// Anywhere in the log, since a crowd fills its tail at once.
fn has_logged(cluster: &mut Cluster, words: &str) -> bool {
    fs::read_to_string(cluster.broker(BROKER).log_file()).unwrap().contains(words)
}

fn wait_until_logged(cluster: &mut Cluster, words: &str) {
    wait_for(words, || Ok(has_logged(cluster, words)), |&logged| logged);
}

/// Small and large batches, written and read back.
fn serve(cluster: &Cluster, topic: &mut Topic) {
    let began = Instant::now();
    topic.append(cluster, 10, 100);
    topic.append(cluster, 9, 100_000);
    topic.verify(cluster);
    println!("a client was served in {:.1?}", began.elapsed());
}

fn descriptors(cluster: &mut Cluster) -> usize {
    fs::read_dir(format!("/proc/{}/fd", cluster.broker(BROKER).pid().unwrap())).unwrap().count()
}

/// Clients that never read, each with the count of bytes that it has sent.
struct Crowd(Vec<(TcpStream, usize)>);

impl Crowd {
    /// Every other one speaks Kafka's protocol, in pairs so that both kinds reach both shards.
    fn is_kafka(client: usize) -> bool {
        client / 2 % 2 == 1
    }

    fn gather(cluster: &Cluster, clients: usize) -> Self {
        let join = |client| {
            let mut socket = TcpStream::connect(cluster.endpoints[0].to_string()).unwrap();
            sockopt::set_socket_send_buffer_size(&socket, 128 << 10).unwrap();
            if !Self::is_kafka(client) {
                socket.write_all(&Greeting::encode(Port::Client, None)).unwrap();
            }
            socket.set_nonblocking(true).unwrap();
            (socket, 0)
        };
        Self((0..clients).map(join).collect())
    }

    /// Each client sends what its socket takes of `times` copies of its protocol's bytes. Gives how much that was.
    fn push(&mut self, bytes: &[Vec<u8>; 2], times: usize) -> usize {
        let mut pushed = 0;
        for (client, (socket, sent)) in self.0.iter_mut().enumerate() {
            let bytes = &bytes[usize::from(Self::is_kafka(client))];
            while *sent / bytes.len() < times {
                match socket.write(&bytes[*sent % bytes.len()..]) {
                    Ok(count) => (*sent, pushed) = (*sent + count, pushed + count),
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    // The broker has closed it.
                    Err(_) => *sent = usize::MAX,
                }
            }
        }
        pushed
    }

    /// Keeps pushing while `meanwhile` runs, and until `least_bytes` are out.
    fn press(&mut self, bytes: &[Vec<u8>; 2], times: usize, least_bytes: usize, meanwhile: impl FnOnce() + Send) {
        std::thread::scope(|scope| {
            let (meanwhile, mut pushed, mut moved_at) = (scope.spawn(meanwhile), 0, Instant::now());
            while pushed < least_bytes || !meanwhile.is_finished() {
                match self.push(bytes, times) {
                    0 => assert!(pushed >= least_bytes || moved_at.elapsed() < PATIENCE, "stuck after {pushed} bytes"),
                    more => (pushed, moved_at) = (pushed + more, Instant::now()),
                }
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        });
    }
}

fn kafka_frame<C: Call>(version: i16, request: &C) -> Vec<u8> {
    Exchange { api: C::API, version, correlation_id: 1 }.encode_request("crowd", request).bytes.into()
}

fn native_frame(request: impl Into<Request>, payload: &[u8]) -> Vec<u8> {
    [&frame::encode(1, &request.into(), payload.len())[..], payload].concat()
}

fn produce_frames(topic: &Topic, acks: Acks, batch: &[u8]) -> [Vec<u8>; 2] {
    let partitions = vec![kafka::ProducePartition { index: 1, records: kafka::Records::Here(batch.into()) }];
    let topics = vec![kafka::ProduceTopic { name: topic.name.clone(), partitions }];
    let request = kafka::ProduceRequest { acks: acks as i16, timeout_ms: 1, topics, ..Default::default() };
    [native_frame(produce_request(acks, &[(topic.partition(0), batch)]), batch), kafka_frame(9, &request)]
}

fn fetch_frames(topic: &Topic, from: i64, max_wait_ms: u32) -> [Vec<u8>; 2] {
    let offset = millrace_wire::Offset(from);
    let partitions = vec![kafka::FetchPartition { offset, max_bytes: 4 << 20, ..Default::default() }];
    let topics = vec![kafka::FetchTopic { name: topic.name.clone(), partitions, ..Default::default() }];
    let request = kafka::FetchRequest { topics, min_bytes: 1, max_wait_ms: max_wait_ms as i32, ..Default::default() };
    let native = FetchRequest { max_wait_ms, ..fetch_request(&[topic.partition(0)], from) };
    [native_frame(native, &[]), kafka_frame(12, &request)]
}

fn halves(frames: [Vec<u8>; 2]) -> [Vec<u8>; 2] {
    frames.map(|frame| frame[..frame.len() / 2].to_vec())
}

#[test]
fn five_thousand_connections_fit_even_with_a_frame_begun_on_each() {
    within_memory(|cluster, topic| {
        let mut crowd = Crowd::gather(cluster, 5000);
        wait_for("all to be accepted", || Ok(descriptors(cluster)), |&open| open > 5000);
        let begun = halves(produce_frames(topic, Acks::All, &[0; 120_000]));
        crowd.press(&begun, 1, 5000 * 60_000, || serve(cluster, topic));
        serve(cluster, topic);
        assert!(!has_logged(cluster, "cannot accept"));
    });
}

#[test]
fn five_thousand_consumers_wait_for_a_batch_and_all_get_it() {
    within_memory(|cluster, topic| {
        let quiet = cluster.create("quiet", 1, 1, &[]);
        let poll = FetchRequest { max_wait_ms: 300_000, ..fetch_request(&[quiet.partition(0)], 0) };
        let mut consumers: Vec<_> = (0..5000).map(|_| cluster.connect(BROKER)).collect();
        consumers.iter_mut().for_each(|consumer| _ = consumer.send(poll.clone(), &[]).unwrap());
        serve(cluster, topic);
        quiet.send(cluster, 0, &batch(&[[7; 5000]], Origin::NONE));
        for consumer in &mut consumers {
            assert_eq!(values(consumer.receive::<FetchResponse>().unwrap().2), [&[7; 5000][..]]);
        }
    });
}

#[test]
fn a_connection_with_a_waiting_fetch_takes_no_more_than_it_is_counted_as() {
    const CLIENTS: usize = 2000;
    let _alone = room_for_a_crowd();
    let mut cluster = Cluster::start(1, &["memory=256MiB"]);
    let quiet = cluster.create("quiet", 1, 1, &[]);
    let polls = fetch_frames(&quiet, 0, 300_000);
    let mut add_crowd = || {
        let mut crowd = Crowd::gather(&cluster, CLIENTS);
        crowd.push(&polls, 1);
        // Each shard has read the crowd by the time that it has taken in and answered a later connection.
        for shard in [0, 1, 0, 1] {
            let mut client = Connection::open(&cluster.endpoints[0], Some(shard)).unwrap();
            client.call::<BrokerStatusResponse>(BrokerStatusRequest::default()).unwrap();
        }
        (crowd, status_bytes(&mut cluster, "RssAnon:"))
    };
    let ((_first, before), (_second, after)) = (add_crowd(), add_crowd());
    let each = after.saturating_sub(before) / CLIENTS;
    println!("each took {each} bytes");
    assert!(each <= 12 << 10);
}

#[test]
fn connections_beyond_their_share_of_memory_are_closed() {
    let _alone = room_for_a_crowd();
    let mut cluster = Cluster::start(1, &["memory=82MiB", "shards=1"]);
    let _admitted: Vec<_> = (0..1109).map(|_| cluster.connect(BROKER)).collect();
    Connection::dial(&cluster.endpoints[0]).unwrap().expect_hang_up();
    cluster.wait_for_log_line(BROKER, "the setting memory allows 1109 connections");
}

#[test]
fn clients_that_stall_in_large_frames_hold_up_nobody_and_are_closed() {
    within_memory(|cluster, topic| {
        let mut crowds = [(100, 8 * MIB), (600, MIB)].map(|(clients, bytes)| {
            (Crowd::gather(cluster, clients), halves(produce_frames(topic, Acks::All, &vec![0; bytes])))
        });
        let [(large, large_halves), (usual, usual_halves)] = &mut crowds;
        large.press(large_halves, 1, 0, || {
            usual.press(usual_halves, 1, 0, || {
                wait_until_logged(cluster, "stalled while memory was short");
                (0..3).for_each(|_| serve(cluster, topic));
            });
        });
    });
}

#[test]
fn a_client_that_stalls_is_left_alone_while_memory_is_not_short() {
    let cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 2, 1, &[]);
    let [frame, _] = produce_frames(&topic, Acks::All, &batch(&[vec![0; 500_000]], Origin::NONE));
    let mut client = cluster.connect(BROKER);
    client.send_bytes(&frame[..1000]).unwrap();
    let idle = MetadataRequest { known_revision: Revision(u64::MAX), max_wait_ms: 2500, ..Default::default() };
    cluster.call::<MetadataResponse>(idle).unwrap();
    client.send_bytes(&frame[1000..]).unwrap();
    assert!(client.receive::<ProduceResponse>().unwrap().1.partitions[0].code.is_ok());
}

/// Each consumer asks for batches that the cache is about to drop, so only its unread responses keep them.
#[test]
fn consumers_that_never_read_cannot_keep_the_log_in_memory() {
    within_memory(|cluster, topic| {
        let (busy, record) = (cluster.create("busy", 1, 1, &[]), batch(&[vec![0; 1_000_000]], Origin::NONE));
        let mut crowds = Vec::new();
        for round in 0..80 {
            (0..4).for_each(|_| _ = busy.send(cluster, 0, &record));
            let mut crowd = Crowd::gather(cluster, if round % 8 == 0 { 4 } else { 1 });
            crowd.push(&fetch_frames(&busy, round * 4, 0), 8);
            crowds.push(crowd);
        }
        wait_until_logged(cluster, "unread while memory was short");
        serve(cluster, topic);
    });
}

#[test]
fn a_crowd_of_consumers_that_never_read_holds_up_no_other() {
    within_memory(|cluster, topic| {
        let (busy, record) = (cluster.create("busy", 1, 1, &[]), batch(&[vec![0; 1_000_000]], Origin::NONE));
        (0..8).for_each(|_| _ = busy.send(cluster, 0, &record));
        Crowd::gather(cluster, 300).press(&fetch_frames(&busy, 0, 0), 8, 0, || {
            wait_until_logged(cluster, "unread while memory was short");
            (0..3).for_each(|_| serve(cluster, topic));
        });
    });
}

#[test]
fn producers_that_are_faster_than_the_disk_are_slowed_to_its_pace() {
    within_memory(|cluster, topic| {
        // Each batch begins a segment, and so costs several syncs.
        let slow = cluster.create("slow", 2, 1, &["segment.bytes=1024"]);
        let frames = produce_frames(&slow, Acks::None, &batch(&[vec![0; 500_000]], Origin::NONE));
        Crowd::gather(cluster, 32).press(&frames, usize::MAX, 2 * MEMORY_BYTES, || serve(cluster, topic));
        for index in 0..2 {
            let end = || cluster.connect(BROKER).list_offset(slow.partition(index), LATEST);
            wait_for("the crowd's batches to be stored", end, |end| end.offset.0 > 100);
        }
    });
}

#[test]
fn clients_that_pile_up_long_polls_are_closed_and_one_with_a_few_is_not() {
    within_memory(|cluster, topic| {
        let mut consumer = cluster.connect(BROKER);
        let fetch = FetchRequest { max_wait_ms: 300_000, ..fetch_request(&[topic.partition(0)], 0) };
        (0..3).for_each(|_| _ = consumer.send(fetch.clone(), &[]).unwrap());
        let topics = vec!["x".repeat(200); 50];
        let known_revision = Revision(u64::MAX);
        let poll = MetadataRequest { topics, known_revision, max_wait_ms: 300_000, ..Default::default() };
        Crowd::gather(cluster, 100).press(&[native_frame(poll, &[]), vec![0]], 1000, 0, || {
            wait_until_logged(cluster, "kept requests waiting while memory was short");
            serve(cluster, topic);
        });
        (0..3).for_each(|_| assert!(!consumer.receive::<FetchResponse>().unwrap().2.is_empty()));
    });
}

#[test]
fn stalled_splices_and_idle_connections_leave_the_log_its_descriptors() {
    within_memory(|cluster, topic| {
        // More than a socket takes, so that even the shortest response stalls with its pipe.
        let cold = cluster.create("cold", 1, 1, &["max.message.bytes=8000000"]);
        (0..4).for_each(|_| _ = cold.send(cluster, 0, &batch(&[vec![0; 7_000_000]], Origin::NONE)));
        let record = batch(&[vec![0; 1_000_000]], Origin::NONE);
        let (fresh, mut producer) = (cluster.create("fresh", 20, 1, &[]), cluster.connect(BROKER));
        let (pid, limit) = (cluster.broker(BROKER).pid().unwrap(), Some(400));
        prlimit(Pid::from_raw(pid as i32), Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
        let mut crowd = Crowd::gather(cluster, 190);
        crowd.push(&fetch_frames(&cold, 0, 0), 8);
        wait_until_logged(cluster, "unread while memory was short");
        let idle: Vec<_> = (0..300).map(|_| Connection::dial(&cluster.endpoints[0]).unwrap()).collect();
        wait_until_logged(cluster, "ulimit -n) allows 200 connections");
        for index in 0..20 {
            let stored = producer.produce(fresh.partition(index), Acks::All, &record).unwrap();
            assert!(stored.code.is_ok(), "{stored:?}");
        }
        assert!(!has_logged(cluster, "Too many open files"));
        drop((crowd, idle));
        serve(cluster, topic);
    });
}
