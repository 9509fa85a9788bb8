mod trust;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use async_channel::Receiver;
use millrace_wire::frame::{Greeting, Port};
use millrace_wire::quorum::{QuorumMessage, TreeOp, TreeWrite, WatchLog};
use millrace_wire::{BrokerId, ClusterId, Endpoint, Incarnation, Revision};

use super::links::{MAX_QUEUED_BYTES, handshake_places};
use super::*;
use crate::quorum::LinkEvent;
use crate::runtime::net::{Listener, connect};
use crate::runtime::{Task, block_on, sleep, timeout};

struct Peer {
    local: Arc<Local>,
    links: Links<QuorumMessage>,
    events: Receiver<PeerEvent<QuorumMessage>>,
    shard: Receiver<Connection>,
}

fn listen() -> (Listener, Endpoint) {
    let any_port = Endpoint { host: "127.0.0.1".to_owned(), port: 0 };
    let listener = Listener::bind(&any_port).unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, Endpoint { port, ..any_port })
}

impl Peer {
    fn start(id: i32, cluster: Option<u128>) -> Self {
        Self::trusting(Trust::default(), id, cluster)
    }

    fn trusting(trust: Trust, id: i32, cluster: Option<u128>) -> Self {
        let (listener, endpoint) = listen();
        let cluster_id = cluster.map_or_else(OnceLock::new, |cluster| ClusterId(cluster).into());
        let local =
            Arc::new(Local { broker: BrokerId(id), incarnation: Incarnation(id as u64), endpoint, cluster_id, trust });
        let (to_shard, shard) = async_channel::bounded(1);
        let (links, events) = Links::start(local.clone(), listener, vec![to_shard]);
        Self { local, links, events, shard }
    }

    fn send(&mut self, to: &Local, number: u64) {
        self.links.send(to.broker, &to.endpoint, &numbered(number));
    }

    async fn expect(&self, event: PeerEvent<QuorumMessage>) {
        assert_eq!(self.events.recv().await.unwrap(), event);
    }

    fn up(&self) -> PeerEvent<QuorumMessage> {
        let Local { broker, incarnation, .. } = *self.local;
        PeerEvent::Link(broker, LinkEvent::Up { incarnation, endpoint: self.local.endpoint.clone() })
    }
}

fn numbered(number: u64) -> QuorumMessage {
    WatchLog { incarnation: Incarnation(0), after: Revision(number) }.into()
}

fn run(test: impl Future<Output = ()>) {
    block_on(async { timeout(Duration::from_secs(60), test).await }).unwrap().expect("the test hung");
}

#[test]
fn messages_arrive_in_order_and_a_probe_does_not_disturb_them() {
    run(async {
        let (mut a, b) = (Peer::start(0, Some(7)), Peer::start(1, None));
        (0..200).for_each(|number| a.send(&b.local, number));
        a.expect(b.up()).await;
        a.links.probe(b.local.broker, &b.local.endpoint);
        a.expect(b.up()).await;
        a.send(&b.local, 200);

        b.expect(a.up()).await;
        for number in 0..=200 {
            b.expect(PeerEvent::Message(BrokerId(0), numbered(number))).await;
        }
        drop(a);
        b.expect(PeerEvent::Link(BrokerId(0), LinkEvent::Reset)).await;
    });
}

#[test]
fn a_probe_is_refused_by_a_closed_port_another_broker_or_another_cluster() {
    run(async {
        let (a, other_broker, other_cluster) =
            (Peer::start(0, Some(7)), Peer::start(2, Some(7)), Peer::start(1, Some(8)));
        // The local end of a connection: no other test can be given this port, and nothing listens on it.
        let (listener, endpoint) = listen();
        let _holder = connect(&endpoint).await.unwrap();
        let closed = Endpoint { port: listener.accept().await.peer_addr().port(), ..endpoint };
        for endpoint in [&closed, &other_broker.local.endpoint, &other_cluster.local.endpoint] {
            a.links.probe(BrokerId(1), endpoint);
            a.expect(PeerEvent::Link(BrokerId(1), LinkEvent::Refused)).await;
        }
    });
}

#[test]
fn a_frozen_broker_is_not_taken_for_dead() {
    run(async {
        let (a, (_never_accepts, endpoint)) = (Peer::start(0, None), listen());
        a.links.probe(BrokerId(1), &endpoint);
        a.expect(PeerEvent::Link(BrokerId(1), LinkEvent::Reset)).await;
    });
}

#[test]
fn a_peer_that_takes_nothing_costs_bounded_memory_and_the_loss_is_reported() {
    run(async {
        let (mut a, b) = (Peer::start(0, None), Peer::start(1, None));
        let op = TreeOp { value: "x".repeat(MAX_QUEUED_BYTES), ..TreeOp::default() };
        a.links.send(b.local.broker, &b.local.endpoint, &TreeWrite { ops: vec![op], ..TreeWrite::default() }.into());
        a.send(&b.local, 1);
        a.expect(PeerEvent::Link(BrokerId(1), LinkEvent::Reset)).await;
        b.expect(a.up()).await;
        b.expect(PeerEvent::Message(BrokerId(0), numbered(1))).await;
    });
}

#[test]
fn a_connection_for_a_shard_reaches_it_with_its_first_frame() {
    run(async {
        let (a, b) = (Peer::start(0, Some(7)), Peer::start(1, Some(7)));
        let mut dialled = dial(&a.local, b.local.broker, &b.local.endpoint, Some(3)).await.unwrap();
        assert_eq!(dialled.shard, Some(0));
        dialled.writer.queue(42, &numbered(1), Vec::new());
        dialled.writer.flush().await.unwrap();

        let mut accepted = b.shard.recv().await.unwrap();
        assert_eq!(accepted.hello.broker, BrokerId(0));
        assert_eq!(accepted.reader.frame().await.unwrap().unwrap().header.request_id, 42);
    });
}

#[test]
fn a_stranger_on_the_peer_port_is_dropped_and_links_carry_on() {
    run(async {
        let (mut a, b) = (Peer::start(0, None), Peer::start(1, None));
        let oversized = [&Greeting::encode(Port::Peer, None)[..], &[0xff; 24]].concat();
        for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &Greeting::encode(Port::Client, None), &oversized] {
            let stranger = connect(&b.local.endpoint).await.unwrap();
            stranger.write_all(bytes).await.unwrap();
            while stranger.read_array::<1>().await.is_ok() {}
        }
        a.send(&b.local, 1);
        b.expect(a.up()).await;
        b.expect(PeerEvent::Message(BrokerId(0), numbered(1))).await;
    });
}

async fn dial_until_linked(from: &Local, to: &Local) {
    while dial(from, to.broker, &to.endpoint, Some(0)).await.is_err() {
        sleep(Duration::from_millis(20)).await;
    }
}

#[test]
fn silent_connections_keep_few_descriptors_and_no_broker_out() {
    run(async {
        let (a, b, mut silent) = (Peer::start(0, None), Peer::start(1, None), Vec::new());
        for _ in 0..2 * handshake_places() {
            silent.push(connect(&b.local.endpoint).await.unwrap());
        }
        dial_until_linked(&a.local, &b.local).await;
        assert!(silent.iter().filter(|stream| !stream.ends_within(1).unwrap()).count() <= handshake_places());
    });
}

#[test]
fn a_broker_that_dials_more_at_once_than_there_are_places_links_them_all() {
    run(async {
        let (a, b) = (Peer::start(0, None), Peer::start(1, None));
        let start = |_| {
            let (from, to) = (a.local.clone(), b.local.clone());
            Task::spawn(async move { dial_until_linked(&from, &to).await })
        };
        for dialling in (0..2 * handshake_places()).map(start).collect::<Vec<_>>() {
            dialling.await;
        }
    });
}
