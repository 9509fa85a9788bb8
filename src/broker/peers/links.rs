//! Control links. A broker sends only on the connection that it dialled, so there is never a pair to choose from.
//!
//! Messages on a link arrive in order. Whenever some may have been lost, the sender is told with `LinkEvent::Reset`.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_channel::{Receiver, Sender};
use bytes::Bytes;
use futures_lite::future;
use millrace_wire::frame::{self, Limits};
use millrace_wire::peer::PeerHello;
use millrace_wire::{BrokerId, Endpoint, Incarnation, Message};

use super::handshake::{self, Connection, HandshakeError, Local};
use super::lobby::Lobby;
use crate::quorum::LinkEvent;
use crate::runtime::framed::FrameReader;
use crate::runtime::net::Listener;
use crate::runtime::{Budget, Notify, Task, process, spawn, timeout, yield_now};

/// A snapshot of the quorum must fit in one frame.
const LIMITS: Limits = Limits { body_bytes: 256 << 20, payload_bytes: 0 };
/// A peer that lets more than this pile up loses its connection. The frame that crosses the line may be of any size.
pub(super) const MAX_QUEUED_BYTES: usize = 64 << 20;
const MAX_EVENTS: usize = 64;
const MAX_INBOUND_LINKS: usize = 1024;
const MAX_HANDSHAKES: u64 = 512;
const FIRST_REDIAL: Duration = Duration::from_millis(20);
const LAST_REDIAL: Duration = Duration::from_millis(200);
/// TCP's own retries back off to minutes, and would keep a link down long after the network is back.
const UNACKNOWLEDGED_LIMIT: Duration = Duration::from_secs(3);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub enum PeerEvent<M> {
    Message(BrokerId, M),
    Link(BrokerId, LinkEvent),
}

/// The peer port and every control link of one broker. No method waits.
pub struct Links<M> {
    shared: Rc<Shared<M>>,
    outbound: BTreeMap<BrokerId, (Rc<Outbound>, Task<()>)>,
    _accepting: Task<()>,
}

struct Shared<M> {
    local: Arc<Local>,
    events: Sender<PeerEvent<M>>,
    shards: Vec<Sender<Connection>>,
    /// Each is told when it is displaced.
    handshakes: RefCell<Lobby<Rc<Notify>>>,
    link_places: Budget,
    inbound: RefCell<BTreeMap<(BrokerId, Incarnation), Rc<Notify>>>,
    probing: RefCell<BTreeSet<BrokerId>>,
    discovering: RefCell<BTreeSet<Endpoint>>,
    warned_at: Cell<Option<Instant>>,
}

struct Outbound {
    endpoint: Endpoint,
    queue: RefCell<Vec<Bytes>>,
    queued_bytes: Cell<usize>,
    queued: Notify,
    /// The peer has been heard from, so a dial is worth trying now.
    peer_is_up: Notify,
    connected_to: Cell<Option<Incarnation>>,
}

impl<M: Message + 'static> Links<M> {
    /// Connections whose greeting names a shard go to that one of `shards`.
    pub fn start(
        local: Arc<Local>,
        listener: Listener,
        shards: Vec<Sender<Connection>>,
    ) -> (Self, Receiver<PeerEvent<M>>) {
        let (events, receiver) = async_channel::bounded(MAX_EVENTS);
        let (inbound, probing, discovering, warned_at) = Default::default();
        let (handshakes, link_places) = (Lobby::new(handshake_places()).into(), Budget::new(MAX_INBOUND_LINKS));
        let shared = Rc::new(Shared {
            local,
            events,
            shards,
            handshakes,
            link_places,
            inbound,
            probing,
            discovering,
            warned_at,
        });
        let accepting = Task::spawn(shared.clone().accept_all(listener));
        (Self { shared, outbound: BTreeMap::new(), _accepting: accepting }, receiver)
    }

    pub fn send(&mut self, to: BrokerId, endpoint: &Endpoint, message: &M) {
        let link = match self.outbound.get(&to) {
            Some((link, _)) if link.endpoint == *endpoint && link.queued_bytes.get() < MAX_QUEUED_BYTES => link.clone(),
            _ => self.reopen(to, endpoint.clone()),
        };
        let frame = frame::encode(0, message, 0);
        link.queued_bytes.update(|bytes| bytes + frame.len());
        link.queue.borrow_mut().push(frame);
        link.queued.notify();
    }

    /// Sends one message on a connection of its own, and leaves the broker's link alone.
    pub fn send_once(&self, to: BrokerId, endpoint: Endpoint, message: &M) {
        let (local, frame) = (self.shared.local.clone(), frame::encode(0, message, 0));
        spawn(async move {
            if let Ok(Connection { mut writer, .. }) = handshake::dial(&local, to, &endpoint, None).await {
                writer.queue_head(frame);
                _ = timeout(handshake::DEADLINE, writer.flush()).await;
            }
        });
    }

    /// Dials once and reports the outcome, unless a probe of that broker is still under way.
    pub fn probe(&self, broker: BrokerId, endpoint: &Endpoint) {
        if !self.shared.probing.borrow_mut().insert(broker) {
            return;
        }
        let (shared, endpoint) = (self.shared.clone(), endpoint.clone());
        spawn(async move {
            let event = match handshake::dial(&shared.local, broker, &endpoint, None).await {
                Ok(connection) => up(&connection.hello),
                Err(error) if error.proves_absence() => LinkEvent::Refused,
                Err(_) => LinkEvent::Reset,
            };
            shared.report(broker, event).await;
            shared.probing.borrow_mut().remove(&broker);
        });
    }

    /// Dials once and reports the broker that answers, if any does.
    pub fn discover(&self, endpoint: Endpoint) {
        if !self.shared.discovering.borrow_mut().insert(endpoint.clone()) {
            return;
        }
        let shared = self.shared.clone();
        spawn(async move {
            match handshake::dial_anyone(&shared.local, BrokerId::NONE, &endpoint, None)
                .await
                .map(|connection| connection.hello)
            {
                Ok(hello) if hello.broker != shared.local.broker => shared.report(hello.broker, up(&hello)).await,
                Ok(hello) if hello.incarnation == shared.local.incarnation => {}
                Ok(hello) => shared
                    .warn(format_args!("cannot link to {endpoint}: {}", HandshakeError::WrongBroker(hello.broker))),
                Err(error) if error.is_mistake() => shared.warn(format_args!("cannot link to {endpoint}: {error}")),
                Err(error) => tracing::debug!("cannot reach {endpoint}: {error}"),
            }
            shared.discovering.borrow_mut().remove(&endpoint);
        });
    }

    /// To be called for each `LinkEvent::Up`. A connection to an earlier process may look healthy for a long time, if
    /// that one's machine lost power.
    pub fn note_up(&mut self, peer: BrokerId, incarnation: Incarnation) {
        let Some((link, _)) = self.outbound.get(&peer) else { return };
        match link.connected_to.get() {
            None => link.peer_is_up.notify(),
            Some(same) if same == incarnation => {}
            Some(_) => _ = self.reopen(peer, link.endpoint.clone()),
        }
    }

    fn reopen(&mut self, peer: BrokerId, endpoint: Endpoint) -> Rc<Outbound> {
        let (queue, queued_bytes, queued, peer_is_up, connected_to) = Default::default();
        let link = Rc::new(Outbound { endpoint, queue, queued_bytes, queued, peer_is_up, connected_to });
        let replaces = self.outbound.contains_key(&peer);
        let task = Task::spawn(self.shared.clone().send_all(peer, link.clone(), replaces));
        self.outbound.insert(peer, (link.clone(), task));
        link
    }
}

impl<M: Message + 'static> Shared<M> {
    async fn report(&self, peer: BrokerId, event: LinkEvent) {
        // The channel closes only when the broker stops.
        _ = self.events.send(PeerEvent::Link(peer, event)).await;
    }

    /// A misconfigured broker tries again many times a second.
    fn warn(&self, message: std::fmt::Arguments<'_>) {
        if self.warned_at.get().is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
            self.warned_at.set(Some(Instant::now()));
            tracing::warn!("{message}");
        }
    }

    async fn send_all(self: Rc<Self>, peer: BrokerId, link: Rc<Outbound>, replaces: bool) {
        if replaces {
            self.report(peer, LinkEvent::Reset).await;
        }
        let mut pause = FIRST_REDIAL;
        loop {
            link.wait_for_frames().await;
            match handshake::dial(&self.local, peer, &link.endpoint, None).await {
                Ok(connection) => {
                    pause = FIRST_REDIAL;
                    link.connected_to.set(Some(connection.hello.incarnation));
                    self.report(peer, up(&connection.hello)).await;
                    if let Err(error) = link.pump(connection).await {
                        tracing::debug!("the link to broker {peer} broke: {error}");
                    }
                    link.connected_to.set(None);
                }
                Err(error) if error.is_mistake() => {
                    self.warn(format_args!("cannot link to broker {peer} at {}: {error}", link.endpoint));
                }
                Err(error) => tracing::debug!("cannot reach broker {peer} at {}: {error}", link.endpoint),
            }
            link.take_frames();
            self.report(peer, LinkEvent::Reset).await;
            _ = timeout(pause, link.peer_is_up.notified()).await;
            pause = LAST_REDIAL.min(pause * 2);
        }
    }

    async fn accept_all(self: Rc<Self>, listener: Listener) {
        loop {
            let (shared, stream, dismissal) = (self.clone(), listener.accept().await, Rc::new(Notify::new()));
            let address = stream.peer_addr();
            let (ticket, displaced) =
                self.handshakes.borrow_mut().enter(address.ip(), dismissal.clone(), Instant::now());
            spawn(async move {
                let dismissed = async {
                    dismissal.notified().await;
                    Err(HandshakeError::Displaced)
                };
                let handshake = handshake::accept(&shared.local, stream, shared.shards.len() as u16);
                let accepted = future::or(dismissed, handshake).await;
                shared.handshakes.borrow_mut().leave(ticket);
                match async { shared.serve(accepted?).await }.await {
                    Err(error) if error.is_mistake() => shared.warn(format_args!("turning away {address}: {error}")),
                    Err(error) => tracing::debug!("the peer connection from {address} ended: {error}"),
                    Ok(()) => {}
                }
            });
            if let Some(displaced) = displaced {
                displaced.notify();
                // So that its descriptor is closed before another is opened.
                yield_now().await;
            }
        }
    }

    async fn serve(&self, connection: Connection) -> Result<(), HandshakeError> {
        if let Some(shard) = connection.shard {
            // A shard that is not taking connections is stuck, and the peer will dial again.
            _ = self.shards[usize::from(shard)].try_send(connection);
            return Ok(());
        }
        let _place = self.link_places.try_acquire(1).ok_or_else(|| io::Error::other("there are too many links"))?;
        let Connection { hello, mut reader, .. } = connection;
        reader.set_limits(LIMITS);
        // A probe hangs up here, and must not disturb its broker's link.
        if timeout(handshake::DEADLINE, reader.header()).await.map_err(|_| HandshakeError::TimedOut)??.is_none() {
            return Ok(());
        }

        // What is left on an older connection must not overtake what comes on this one.
        let (key, replaced) = ((hello.broker, hello.incarnation), Rc::new(Notify::default()));
        if let Some(older) = self.inbound.borrow_mut().insert(key, replaced.clone()) {
            older.notify();
        }
        self.report(hello.broker, up(&hello)).await;
        let superseded = async {
            replaced.notified().await;
            Ok(())
        };
        let result = future::or(superseded, self.receive_all(hello.broker, reader)).await;
        if self.inbound.borrow().get(&key).is_some_and(|current| Rc::ptr_eq(current, &replaced)) {
            self.inbound.borrow_mut().remove(&key);
            self.report(hello.broker, LinkEvent::Reset).await;
        }
        Ok(result?)
    }

    async fn receive_all(&self, from: BrokerId, mut reader: FrameReader) -> io::Result<()> {
        while let Some(frame) = reader.frame().await? {
            match M::decode(frame.header.kind, &frame.body) {
                Ok(message) => _ = self.events.send(PeerEvent::Message(from, message)).await,
                Err(error) => {
                    self.warn(format_args!("closing the link from broker {from}: {error}"));
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Outbound {
    async fn wait_for_frames(&self) {
        while self.queue.borrow().is_empty() {
            self.queued.notified().await;
        }
    }

    fn take_frames(&self) -> Vec<Bytes> {
        self.queued_bytes.set(0);
        self.queue.take()
    }

    /// Sends until the connection ends. The peer never writes, so reading only notices that at once.
    async fn pump(&self, Connection { mut reader, mut writer, .. }: Connection) -> io::Result<()> {
        reader.stream().limit_unacknowledged(UNACKNOWLEDGED_LIMIT)?;
        let sending = async {
            loop {
                self.wait_for_frames().await;
                self.take_frames().into_iter().for_each(|frame| writer.queue_head(frame));
                writer.flush().await?;
            }
        };
        future::or(sending, async { reader.header().await.map(drop) }).await
    }
}

/// Half of the descriptors that clients, segments and fetches leave.
pub(super) fn handshake_places() -> usize {
    MAX_HANDSHAKES.min(process::descriptor_limit() / 16) as usize
}

fn up(hello: &PeerHello) -> LinkEvent {
    LinkEvent::Up { incarnation: hello.incarnation, endpoint: hello.endpoint.clone() }
}
