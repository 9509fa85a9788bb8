//! Probes, and clients that misbehave.

use std::fs;

use millrace_wire::batch::Origin;
use millrace_wire::client::Acks;

use super::*;

#[test]
fn a_broker_is_alive_from_its_start_and_ready_only_while_it_has_a_majority() {
    let mut cluster = Cluster::prepare(3, &["shards=1", SHORT_SESSIONS]);
    cluster.launch(BROKER, &[]);
    cluster.wait_for_answer(BROKER, "/healthz", 200, "ok");
    cluster.wait_for_answer(BROKER, "/readyz", 503, "majority");

    cluster.launch(BrokerId(1), &[]);
    cluster.launch(BrokerId(2), &[]);
    cluster.wait_for_answer(BROKER, "/readyz", 200, "ready");
    cluster.wait_until_ready();
    let controller = cluster.controller();
    cluster.all_but(controller).into_iter().for_each(|id| cluster.kill(id));
    cluster.wait_for_answer(controller, "/readyz", 503, "majority");
    let lost = [("millrace_ready", 0), ("millrace_controller_active", 0), ("millrace_quorum_has_leader", 0)];
    cluster.wait_for_sums(&[controller], &[&lost[..], &[("millrace_quorum_voters", 3)]].concat());
    assert_eq!(cluster.get(controller, "/healthz").unwrap().0, 200);
}

#[test]
fn a_disk_that_hangs_shows_in_the_metrics_and_makes_its_broker_unready() {
    let dir = scratch_dir();
    let drill = dir.path().join("drill");
    let mut cluster = Cluster::start(1, &[&format!("disk.fault.file={}", drill.display())]);
    let topic = cluster.create("events", 1, 1, &[]);
    fs::write(&drill, "stall").unwrap();
    cluster.wait_for_log_line(BROKER, "Stall");
    let (mut producer, batch) = (cluster.connect(BROKER), batch(&["x"], Origin::NONE));
    producer.send(produce_request(Acks::All, &[(topic.partition(0), &batch)]), &batch).unwrap();

    cluster.wait_for_answer(BROKER, "/readyz", 503, "stalled");
    assert!(cluster.scrape(&[BROKER]).unwrap().sum("millrace_shard_oldest_write_seconds") > 1.0);
    fs::write(&drill, "").unwrap();
    cluster.wait_for_answer(BROKER, "/readyz", 200, "ready");
}

#[test]
fn bad_requests_are_told_why_and_idle_connections_keep_nobody_out() {
    let cluster = Cluster::start(1, &[]);
    let idle: Vec<_> = (0..100).map(|_| cluster.dial_http(BROKER).unwrap()).collect();
    let endless = format!("GET /{}", "a".repeat(20_000));
    let cases: [(&[u8], _, _); 7] = [
        (b"GET /healthz?verbose HTTP/1.0\n\n", 200, "ok"),
        (b"GET / HTTP/1.1\r\n\r\n", 404, "/metrics"),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 405, "GET"),
        (b"\x16\x03\x01\x02\x00", 400, "plain HTTP"),
        (b"GET /metrics HTTP/2.0\r\n\r\n", 400, "version"),
        (endless.as_bytes(), 431, "16384 bytes"),
        (b"HEAD /metrics HTTP/1.1\r\n\r\n", 200, ""),
    ];
    for (request, expected, words) in cases {
        let mut socket = cluster.dial_http(BROKER).unwrap();
        let (first, rest) = request.split_at(3);
        // The refusal may come before the rest has gone.
        _ = socket.write_all(first).and_then(|()| socket.write_all(rest));
        let (status, body) = response(socket).unwrap();
        assert!(status == expected && body.contains(words) && body.is_empty() == words.is_empty(), "{status} {body}");
    }
    let is_open = |socket: &&TcpStream| socket.set_nonblocking(true).and_then(|()| socket.peek(&mut [0])).is_err();
    assert!(idle.iter().filter(is_open).count() <= 32);
}
