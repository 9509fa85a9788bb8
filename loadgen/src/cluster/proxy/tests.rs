use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Instant;

use millrace_wire::frame::{self, Greeting, Port};
use millrace_wire::peer::{Handshake, PeerHello};

use super::*;
use crate::cluster::Ports;
use crate::cluster::ports::listen;

const PATIENCE: Duration = Duration::from_secs(60);

/// A proxy before broker 0, whose part the test plays.
struct Rig {
    proxy: Proxy,
    route: Route,
    broker: Option<TcpListener>,
    _ports: Ports,
}

fn opening(from: i32) -> Vec<u8> {
    let hello = Handshake::Hello(PeerHello { broker: BrokerId(from), ..PeerHello::default() });
    [&Greeting::encode(Port::Peer, None)[..], &frame::encode(0, &hello, 0)[..]].concat()
}

fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(RETRY_PAUSE);
    }
}

impl Rig {
    fn new() -> Self {
        let ports = Ports::claim().unwrap();
        let route = Route { broker: BrokerId(0), dialled: ports.peer(0), bound: ports.behind_proxy(0) };
        Self { broker: Some(listen(route.bound).unwrap()), proxy: Proxy::start([route]).unwrap(), route, _ports: ports }
    }

    fn dial(&self, from: i32) -> io::Result<TcpStream> {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.route.dialled))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(&opening(from))?;
        Ok(stream)
    }

    /// The dialler's end and the broker's.
    fn connect(&self, from: i32) -> (TcpStream, TcpStream) {
        let (dialler, mut seen) = (eventually(|| self.dial(from).ok()), opening(from));
        // The proxy's own looks at the broker say nothing.
        let mut accepted = self.broker.as_ref().unwrap().incoming().map(Result::unwrap);
        let acceptor = accepted.find(|mut stream: &TcpStream| stream.read_exact(&mut seen).is_ok()).unwrap();
        acceptor.set_read_timeout(Some(PATIENCE)).unwrap();
        assert_eq!(seen, opening(from));
        (dialler, acceptor)
    }

    fn wait_until_dropped(&self, bytes: usize) {
        eventually(|| (self.proxy.cuts.borrow()[0].dropped_bytes() == bytes as u64).then_some(()));
    }
}

fn carries((dialler, acceptor): &(TcpStream, TcpStream)) -> bool {
    let passes = |mut from: &TcpStream, mut to: &TcpStream| {
        let mut seen = [0; 4];
        from.write_all(b"ping").and_then(|()| to.read_exact(&mut seen)).is_ok() && seen == *b"ping"
    };
    passes(dialler, acceptor) && passes(acceptor, dialler)
}

fn is_open_and_silent(mut stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    let outcome = stream.read(&mut [0]);
    stream.set_nonblocking(false).unwrap();
    outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

fn ends_without_a_byte(mut stream: &TcpStream) -> bool {
    stream.read(&mut [0]).map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, |bytes| bytes == 0)
}

#[test]
fn a_cut_is_silent_and_its_heal_ends_only_the_connections_that_lost_bytes() {
    let rig = Rig::new();
    let (mut busy, idle, unrelated) = (rig.connect(1), rig.connect(1), rig.connect(2));
    rig.proxy.cut(BrokerId(1), None);
    busy.0.write_all(b"lost").unwrap();
    busy.1.write_all(b"too").unwrap();
    rig.wait_until_dropped(7);
    assert!(carries(&unrelated) && is_open_and_silent(&busy.0) && is_open_and_silent(&busy.1));

    assert_eq!(rig.proxy.heal(BrokerId(1)), 7);
    let _ = busy.0.write_all(b"after the gap");
    assert!(ends_without_a_byte(&busy.1) && ends_without_a_byte(&busy.0));
    assert!(carries(&idle) && carries(&rig.connect(1)));
}

#[test]
fn a_dial_across_a_cut_is_neither_answered_nor_refused() {
    let rig = Rig::new();
    let unrelated = rig.connect(2);
    rig.proxy.cut(BrokerId(0), Some(BrokerId(1)));
    let dialler = rig.dial(1).unwrap();
    rig.wait_until_dropped(opening(1).len());
    assert!(carries(&unrelated) && is_open_and_silent(&dialler));
    rig.proxy.heal(BrokerId(0));
    assert!(ends_without_a_byte(&dialler));
}

#[test]
fn a_link_that_two_cuts_share_stays_cut_until_both_heal() {
    let rig = Rig::new();
    let (mut dialler, acceptor) = rig.connect(1);
    rig.proxy.cut(BrokerId(0), None);
    rig.proxy.cut(BrokerId(1), None);
    rig.proxy.heal(BrokerId(0));
    dialler.write_all(b"lost").unwrap();
    rig.wait_until_dropped(4);
    assert!(is_open_and_silent(&acceptor));
}

#[test]
fn dials_are_refused_while_the_broker_is_down() {
    let mut rig = Rig::new();
    let (dialler, acceptor) = rig.connect(1);
    drop((rig.broker.take(), acceptor));
    assert!(ends_without_a_byte(&dialler));
    eventually(|| rig.dial(1).err().filter(|error| error.kind() == ErrorKind::ConnectionRefused));
    rig.broker = Some(listen(rig.route.bound).unwrap());
    assert!(carries(&rig.connect(1)));
}
