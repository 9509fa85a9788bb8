//! Bad frames and batches get an error or a closed connection, and other clients carry on.

use std::fs;

use millrace::config::Config;
use millrace_wire::batch::{self, Origin};
use millrace_wire::client::*;
use millrace_wire::frame::{self, Greeting, Port};
use millrace_wire::{BrokerId, ErrorCode, Offset, Refusal};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);

fn metadata_frame(payload_bytes: usize) -> Vec<u8> {
    frame::encode(1, &Request::from(MetadataRequest::default()), payload_bytes).into()
}

/// Gives a frame a checksum that holds, whatever was done to it.
fn reseal(frame: &mut [u8], body_bytes: usize) {
    let (header, rest) = frame.split_at_mut(frame::HEADER_BYTES);
    let sum = crc32fast::hash(&[&header[..20], &rest[..body_bytes]].concat());
    header[20..].copy_from_slice(&sum.to_le_bytes());
}

fn resident_bytes(cluster: &mut Cluster) -> usize {
    let pages = fs::read_to_string(format!("/proc/{}/statm", cluster.broker(BROKER).pid().unwrap())).unwrap();
    pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * rustix::param::page_size()
}

#[test]
fn bad_greetings_and_frames_close_only_their_own_connection() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    let traffic = Traffic::start(&cluster, &topic);
    let config = Config::load(Some(&cluster.broker(BROKER).config_file()), &[]).unwrap();

    let mut damaged = metadata_frame(0);
    *damaged.last_mut().unwrap() ^= 1;
    for (endpoint, port, other) in [
        (config.listeners[0].address.clone(), Port::Client, Port::Peer),
        (config.peer_listener, Port::Peer, Port::Client),
    ] {
        let greeting = Greeting::encode(port, None);
        let inputs = [
            b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n".to_vec(),
            Greeting::encode(other, None).to_vec(),
            [&greeting[..4], &[99; 8]].concat(),
            [&greeting[..], &[0xff; 24]].concat(),
            [&greeting[..], &metadata_frame(u32::MAX as usize)].concat(),
            [&greeting[..], &damaged].concat(),
        ];
        for input in inputs {
            let mut connection = Connection::dial(&endpoint).unwrap();
            connection.send_bytes(&input).unwrap();
            connection.expect_hang_up();
        }
    }
    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

#[test]
fn frames_that_claim_much_and_send_little_take_no_memory_and_block_nobody() {
    let mut cluster = Cluster::start(1, &["shards=1"]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    topic.append(&cluster, 10, 100);
    let before = resident_bytes(&mut cluster);
    let stall = |claim| {
        let mut connection = cluster.connect(BROKER);
        connection.send_bytes(&[&metadata_frame(claim)[..], b"x"].concat()).unwrap();
        connection
    };
    let _stalled: Vec<_> = [100 << 20, 8 << 20].repeat(40).into_iter().map(stall).collect();
    topic.append(&cluster, 10, 100);
    assert!(resident_bytes(&mut cluster) < before + (200 << 20), "they claimed over 4 GiB");
    topic.audit(&mut cluster);
}

#[test]
fn a_request_that_makes_no_sense_gets_an_error_and_its_connection_lives_on() {
    let cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 1, 1, &[]);
    let (mut broker, record) = (cluster.connect(BROKER), batch(&["x"], Origin::NONE));
    let part = (topic.partition(0), &record[..]);
    let mut refusal = |request: Request, payload: &[u8]| {
        broker.exchange::<ProduceResponse>(request, payload).unwrap_err().downcast::<Refusal>().unwrap().code
    };
    let request = produce_request(Acks::All, &[part]);
    assert_eq!(refusal(request.clone().into(), &record[1..]), ErrorCode::INVALID_REQUEST);
    assert_eq!(refusal(ProduceRequest { acks: 2, ..request }.into(), &record), ErrorCode::INVALID_REQUIRED_ACKS);
    assert_eq!(
        refusal(produce_request(Acks::All, &[part, part]).into(), &record.repeat(2)),
        ErrorCode::INVALID_REQUEST
    );
    assert_eq!(refusal(MetadataRequest::default().into(), b"payload"), ErrorCode::INVALID_REQUEST);
    topic.verify(&cluster);
}

#[test]
fn scrambled_bodies_with_good_checksums_never_bring_the_broker_down() {
    let mut cluster = Cluster::start(1, &["auto.create.topics.enable=false"]);
    let mut topic = cluster.create("events", 2, 1, &[]);
    topic.append(&cluster, 10, 100);
    let (partition, path) = (topic.partition(0), "/brokers/ids/0".to_owned());
    let requests: [Request; 6] = [
        fetch_request(&[partition, topic.partition(1)], 0).into(),
        produce_request(Acks::All, &[(partition, &[])]).into(),
        ListOffsetsRequest {
            partitions: vec![OffsetQuery { partition, timestamp: 5, ..Default::default() }],
            read_committed: true,
        }
        .into(),
        MetadataRequest { topics: vec!["events".into()], ..Default::default() }.into(),
        QuorumReadRequest { path: path.clone(), timeout_ms: 100 }.into(),
        QuorumWatchRequest { path, after_revision: millrace_wire::Revision(1), max_wait_ms: 1 }.into(),
    ];
    let mut random = fastrand::Rng::with_seed(3);
    for request in requests.iter().cycle().take(60) {
        let mut connection = cluster.connect(BROKER);
        for _ in 0..30 {
            let mut frame = frame::encode(0, request, 0).to_vec();
            let body_bytes = frame.len() - frame::HEADER_BYTES;
            for _ in 0..random.usize(1..4) {
                frame[frame::HEADER_BYTES + random.usize(..body_bytes)] = random.u8(..);
            }
            reseal(&mut frame, body_bytes);
            connection.send_bytes(&frame).unwrap();
        }
        connection.send(BrokerStatusRequest::default(), &[]).unwrap();
        // The other responses are of other kinds.
        let answered = (0..=30).any(|_| connection.receive::<BrokerStatusResponse>().is_ok());
        assert!(answered, "the connection did not survive {request:?}");
    }
    topic.audit(&mut cluster);
}

#[test]
fn a_bad_batch_is_refused_whole_and_its_neighbour_is_stored() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 2, 1, &["max.message.bytes=1000"]);
    let good = batch(&["one", "two"], Origin::NONE);
    let changed = |position: usize, byte, is_resealed| {
        let mut bytes = good.clone();
        bytes[position] = byte;
        if is_resealed {
            batch::seal(&mut bytes, Origin::NONE);
        }
        bytes
    };
    let (magic, codec, record_count, last) = (16, 22, 57, good.len() - 1);
    let cases = [
        (changed(last - 1, b'!', false), ErrorCode::CORRUPT_MESSAGE),
        (good[..last].to_vec(), ErrorCode::CORRUPT_MESSAGE),
        (Vec::new(), ErrorCode::CORRUPT_MESSAGE),
        (changed(magic, 1, false), ErrorCode::UNSUPPORTED_FOR_MESSAGE_FORMAT),
        (changed(codec, 7, true), ErrorCode::UNSUPPORTED_COMPRESSION_TYPE),
        (changed(codec, 4, true), ErrorCode::INVALID_RECORD),
        (changed(record_count, 0x7f, true), ErrorCode::INVALID_RECORD),
        (changed(last, 0x7e, true), ErrorCode::INVALID_RECORD),
        (good.repeat(2), ErrorCode::INVALID_RECORD),
        (batch(&[[0; 1000]], Origin::NONE), ErrorCode::MESSAGE_TOO_LARGE),
    ];
    let mut broker = cluster.connect(BROKER);
    for (bad, code) in cases {
        let request = produce_request(Acks::All, &[(topic.partition(0), &bad), (topic.partition(1), &good)]);
        let (mut response, _) = broker.exchange::<ProduceResponse>(request, &[&bad[..], &good].concat()).unwrap();
        response.partitions.sort_by_key(|result| result.partition);
        let [refused, stored] = &response.partitions[..] else { panic!("{response:?}") };
        assert_eq!(
            (refused.code, refused.base_offset, refused.maybe_written),
            (code, Offset::NONE, false),
            "{refused:?}"
        );
        assert!(!refused.message.is_empty() && stored.code.is_ok(), "{response:?}");
        topic.acknowledged[1].extend(["one".into(), "two".into()]);
    }
    topic.audit(&mut cluster);
}

#[test]
fn a_broker_that_ran_out_of_descriptors_accepts_again() {
    let mut cluster = Cluster::start(1, &[]);
    let pid = cluster.broker(BROKER).pid().unwrap();
    let limit = Some(fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() as u64 + 30);
    prlimit(Pid::from_raw(pid as i32), Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
    let crowd: Vec<_> = (0..60).map(|_| Connection::dial(&cluster.endpoints[0]).unwrap()).collect();
    cluster.wait_for_log_line(BROKER, "cannot accept");
    drop(crowd);
    // It turns clients away until it has seen the crowd leave.
    assert_eq!(eventually("a connection", || cluster.metadata(BROKER)).controller, BROKER);
}

#[test]
fn idle_connections_cannot_take_the_descriptors_that_the_log_needs() {
    let mut cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 1, 1, &[]);
    let mut producer = cluster.connect(BROKER);
    let (pid, limit) = (cluster.broker(BROKER).pid().unwrap(), Some(400));
    prlimit(Pid::from_raw(pid as i32), Resource::Nofile, Rlimit { current: limit, maximum: limit }).unwrap();
    let _crowd: Vec<_> = (0..450).map(|_| Connection::dial(&cluster.endpoints[0]).unwrap()).collect();
    cluster.wait_for_log_line(BROKER, "cannot accept more clients");
    let stored = producer.produce(topic.partition(0), Acks::All, &batch(&["first"], Origin::NONE)).unwrap();
    assert_eq!(stored.code, ErrorCode::NONE);
}
