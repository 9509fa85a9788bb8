//! Brokers, a network and disks. It checks at every step that mirrors agree and that a term has one leader.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use millrace_wire::quorum::{QuorumMessage, pack, unpack};
use millrace_wire::{BrokerId, ClusterId, DirectoryId, Endpoint, Incarnation, Revision};

use super::{SESSION_TIMEOUT, ms};
use crate::quorum::*;

enum Event {
    Message(usize, QuorumMessage),
    Link(usize, LinkEvent),
    Stored(Store),
    /// This broker's probe of another arrives there.
    Probe(usize),
}

pub struct Broker {
    pub quorum: Option<Quorum>,
    pub settings: Settings,
    pub stored: Stored,
    pub sync_time: Duration,
    pub stores: usize,
    pub expiries: usize,
    pub reloads: usize,
    pub written: BTreeMap<RequestId, Result<Revision, WriteError>>,
    /// The mirror's revision when each read was answered.
    pub synced: BTreeMap<RequestId, Revision>,
    pub frozen: bool,
    events: BTreeMap<(Instant, u64), Event>,
    disk_busy_until: Instant,
}

pub struct Cluster {
    pub brokers: Vec<Broker>,
    pub now: Instant,
    pub random: fastrand::Rng,
    /// The share of messages that are lost, and of those that also arrive a second time, late.
    pub loss: f64,
    /// These brokers reach only each other.
    pub isolated: BTreeSet<usize>,
    /// Every message sent, with its sender and receiver, while this is set.
    pub recorded: Option<Vec<(usize, usize, QuorumMessage)>>,
    pub checks_agreement: bool,
    /// Whether a broker that starts is at once connected to every other. If not, it has to know where to send.
    pub connects_all: bool,
    links: BTreeSet<(Incarnation, Incarnation)>,
    link_busy_until: BTreeMap<(usize, usize), Instant>,
    last_event: u64,
    history: BTreeMap<Revision, Vec<Change>>,
    leaders: BTreeMap<u64, BrokerId>,
}

pub fn id(index: usize) -> BrokerId {
    BrokerId(index as i32)
}

impl Cluster {
    /// No broker runs yet. The first `voters` of them vote.
    pub fn new(voters: usize, brokers: usize, seed: u64) -> Self {
        let (now, mut random) = (Instant::now(), fastrand::Rng::with_seed(seed));
        let endpoint = |index: usize| Endpoint { host: format!("host{index}"), port: 1 };
        let broker = |index| Broker {
            quorum: None,
            settings: Settings {
                broker: id(index),
                incarnation: Incarnation(0),
                directory: DirectoryId(random.u128(..)),
                cluster_id: ClusterId::NONE,
                endpoint: endpoint(index),
                voters: (0..voters).map(|voter| (id(voter), endpoint(voter))).collect(),
                bootstrap: Vec::new(),
                session_timeout: SESSION_TIMEOUT,
                snapshot_entries: 20,
            },
            stored: Stored::new(random.u64(..)),
            sync_time: ms(2),
            stores: 0,
            expiries: 0,
            reloads: 0,
            written: BTreeMap::new(),
            synced: BTreeMap::new(),
            frozen: false,
            events: BTreeMap::new(),
            disk_busy_until: now,
        };
        let brokers = (0..brokers).map(broker).collect();
        let (isolated, link_busy_until, history, leaders) = Default::default();
        Self {
            brokers,
            now,
            random,
            loss: 0.0,
            isolated,
            recorded: None,
            checks_agreement: true,
            connects_all: true,
            links: BTreeSet::new(),
            link_busy_until,
            last_event: 0,
            history,
            leaders,
        }
    }

    /// Every broker has a session.
    pub fn ready(voters: usize, brokers: usize, seed: u64) -> Self {
        let mut cluster = Self::new(voters, brokers, seed);
        cluster.start_all();
        cluster
    }

    pub fn start_all(&mut self) {
        for index in 0..self.brokers.len() {
            if self.brokers[index].quorum.is_none() {
                self.start(index);
                let pause = ms(self.random.u64(..25));
                self.run_for(pause);
            }
        }
        self.wait_for_sessions();
    }

    pub fn start(&mut self, index: usize) {
        let broker = &mut self.brokers[index];
        broker.settings.incarnation = Incarnation(self.random.u64(..));
        broker.quorum =
            Some(Quorum::new(broker.settings.clone(), broker.stored.clone(), self.random.u64(..), self.now));
        (broker.written, broker.synced, broker.disk_busy_until) = (BTreeMap::new(), BTreeMap::new(), self.now);
        let peers = if self.connects_all { self.running() } else { Vec::new() };
        peers.into_iter().filter(|peer| *peer != index).for_each(|peer| self.connect(index, peer));
        self.drain(index);
    }

    fn connect(&mut self, one: usize, other: usize) {
        let (a, b) = (self.brokers[one].settings.incarnation, self.brokers[other].settings.incarnation);
        if self.is_reachable(one, other) && self.links.insert((a.min(b), a.max(b))) {
            self.transmit(one, other, self.up(one));
            self.transmit(other, one, self.up(other));
        }
    }

    /// Loses what was not synced. The others see its connections break.
    pub fn kill(&mut self, index: usize) {
        let broker = &mut self.brokers[index];
        (broker.quorum, broker.frozen) = (None, false);
        broker.events.clear();
        for peer in self.running() {
            self.transmit(index, peer, Event::Link(index, LinkEvent::Reset));
        }
    }

    pub fn wipe(&mut self, index: usize) {
        self.kill(index);
        let broker = &mut self.brokers[index];
        broker.stored = Stored::new(self.random.u64(..));
        (broker.settings.directory, broker.settings.cluster_id) = (DirectoryId(self.random.u128(..)), ClusterId::NONE);
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.brokers.len()).filter(|index| self.brokers[*index].quorum.is_some()).collect()
    }

    pub fn quorum(&self, index: usize) -> &Quorum {
        self.brokers[index].quorum.as_ref().unwrap()
    }

    pub fn call<T>(&mut self, index: usize, call: impl FnOnce(&mut Quorum) -> T) -> T {
        let result = call(self.brokers[index].quorum.as_mut().unwrap());
        self.drain(index);
        result
    }

    /// The running broker that leads in the highest term.
    pub fn leader(&self) -> Option<usize> {
        let leading = self.running().into_iter().filter(|index| self.quorum(*index).status().leader == id(*index));
        leading.max_by_key(|index| self.quorum(*index).status().term)
    }

    pub fn write(&mut self, index: usize, ops: Vec<Op>) -> Result<Revision, WriteError> {
        let request = self.call(index, |quorum| quorum.write(ops));
        self.wait_until(|cluster| cluster.brokers[index].written.contains_key(&request));
        self.brokers[index].written[&request].clone()
    }

    /// Whether every running broker sees exactly these vote, and no change under way.
    pub fn has_voters(&self, voters: &[usize]) -> bool {
        let expected: Vec<_> = voters.iter().map(|voter| (id(*voter), false)).collect();
        self.running().into_iter().all(|index| {
            let quorum = self.quorum(index);
            let mut members: Vec<_> = quorum.status().members.iter().map(|it| (it.broker, it.learner)).collect();
            members.sort();
            members == expected && quorum.context.mirror.voters.keys().eq(expected.iter().map(|(id, _)| id))
        })
    }

    /// Repeats the request until the asking broker's mirror shows it.
    pub fn change_voter(&mut self, asking: usize, broker: usize, add: bool) {
        self.read(asking, "/");
        for _ in 0..100 {
            if self.quorum(asking).context.mirror.voters.contains_key(&id(broker)) == add {
                return;
            }
            self.call(asking, |quorum| quorum.change_voters(id(broker), add)).unwrap();
            self.run_for(ms(20));
        }
        panic!("the change never committed");
    }

    /// A linearizable read.
    pub fn read(&mut self, index: usize, path: &str) -> Option<Node> {
        let request = self.call(index, Quorum::read_barrier);
        self.wait_until(|cluster| cluster.brokers[index].synced.contains_key(&request));
        self.quorum(index).tree().get(path).cloned()
    }

    pub fn wait_for_sessions(&mut self) {
        let has_lease =
            |cluster: &Self, index| cluster.quorum(index).lease_until().is_some_and(|end| end > cluster.now);
        self.wait_until(|cluster| cluster.running().into_iter().all(|index| has_lease(cluster, index)));
    }

    /// Returns how much simulated time that took.
    #[track_caller]
    pub fn wait_until(&mut self, done: impl Fn(&Self) -> bool) -> Duration {
        let began = self.now;
        while !done(self) {
            assert!(self.step(began + Duration::from_secs(60)), "still waiting after a simulated minute");
        }
        self.now - began
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.step(end) {}
    }

    fn step(&mut self, limit: Instant) -> bool {
        let due = self.brokers.iter().enumerate().filter(|(_, broker)| !broker.frozen).filter_map(|(index, broker)| {
            let tick = broker.quorum.as_ref()?.next_deadline();
            let event = broker.events.keys().next().map(|(at, _)| *at).filter(|at| *at < tick);
            Some((event.unwrap_or(tick), index, event.is_some()))
        });
        let Some((at, index, is_event)) = due.min().filter(|(at, ..)| *at <= limit) else {
            self.now = limit;
            return false;
        };
        self.now = self.now.max(at);
        let (now, broker) = (self.now, &mut self.brokers[index]);
        let quorum = broker.quorum.as_mut().unwrap();
        match is_event.then(|| broker.events.pop_first().unwrap().1) {
            None => {
                quorum.handle_tick(now);
                assert!(quorum.next_deadline() > now, "the driver would spin");
            }
            Some(Event::Message(from, message)) => quorum.handle_message(id(from), message, now),
            Some(Event::Link(peer, event)) => quorum.handle_link(id(peer), event, now),
            Some(Event::Stored(store)) => {
                broker.stored.apply(store.record).unwrap();
                quorum.handle_stored(store.id, now);
            }
            Some(Event::Probe(peer)) if self.brokers.get(peer).is_none_or(|peer| peer.frozen) => {}
            Some(Event::Probe(peer)) if self.brokers[peer].quorum.is_some() => {
                self.transmit(peer, index, self.up(peer))
            }
            Some(Event::Probe(peer)) => self.transmit(peer, index, Event::Link(peer, LinkEvent::Refused)),
        }
        self.drain(index);
        true
    }

    fn drain(&mut self, index: usize) {
        let status = self.quorum(index).status();
        if status.leader == id(index) && self.checks_agreement {
            assert_eq!(*self.leaders.entry(status.term).or_insert(id(index)), id(index), "two leaders in one term");
        }
        if let Some(cluster_id) = self.quorum(index).cluster_id().filter(|_| self.checks_agreement) {
            let known = std::mem::replace(&mut self.brokers[index].settings.cluster_id, cluster_id);
            assert!([ClusterId::NONE, cluster_id].contains(&known), "the cluster id changed");
        }
        while let Some(output) = self.brokers[index].quorum.as_mut().unwrap().poll_output() {
            let broker = &mut self.brokers[index];
            match output {
                Output::Send { to, message } => self.send(index, to.0 as usize, message),
                Output::Probe(peer) => self.schedule(index, self.now + ms(1), Event::Probe(peer.0 as usize)),
                Output::Discover(endpoint) => {
                    let found = self.brokers.iter().position(|broker| broker.settings.endpoint == endpoint);
                    if let Some(peer) = found.filter(|peer| self.brokers[*peer].quorum.is_some()) {
                        self.schedule(index, self.now + ms(1), Event::Probe(peer));
                    }
                }
                Output::Store(store) => {
                    // Stores that wait together share a sync.
                    if broker.disk_busy_until < self.now + broker.sync_time {
                        broker.disk_busy_until = broker.disk_busy_until.max(self.now) + broker.sync_time;
                    }
                    broker.stores += 1;
                    let at = broker.disk_busy_until;
                    self.schedule(index, at, Event::Stored(store));
                }
                Output::SessionOpened(_) => {}
                Output::SessionExpired => broker.expiries += 1,
                Output::Reloaded => broker.reloads += 1,
                Output::Changed(changes) => {
                    let first_seen = self.history.entry(changes[0].revision).or_insert(changes.clone());
                    assert!(
                        *first_seen == changes || !self.checks_agreement,
                        "mirrors differ: {first_seen:?} and {changes:?}"
                    );
                }
                Output::Written { request, result } => assert!(broker.written.insert(request, result).is_none()),
                Output::Synced { request } => assert!(broker.synced.insert(request, status.revision).is_none()),
            }
        }
    }

    fn send(&mut self, from: usize, to: usize, message: QuorumMessage) {
        let address = self.brokers.get(to).map(|broker| &broker.settings.endpoint);
        if address.is_none() || self.quorum(from).endpoint(id(to)) != address {
            return self.schedule(from, self.now + ms(1), Event::Link(to, LinkEvent::Reset));
        }
        self.connect(from, to);
        let message: QuorumMessage = unpack(&pack(&message)).unwrap();
        if let Some(recorded) = &mut self.recorded {
            recorded.push((from, to, message.clone()));
        }
        if self.random.f64() < self.loss && self.is_reachable(from, to) {
            let late = self.now + ms(self.random.u64(..500));
            self.schedule(to, late, Event::Message(from, message.clone()));
        }
        if self.random.f64() >= self.loss {
            self.transmit(from, to, Event::Message(from, message));
        }
    }

    fn is_reachable(&self, from: usize, to: usize) -> bool {
        let is_running = self.brokers.get(to).is_some_and(|broker| broker.quorum.is_some());
        is_running && self.isolated.contains(&from) == self.isolated.contains(&to)
    }

    fn transmit(&mut self, from: usize, to: usize, event: Event) {
        if self.is_reachable(from, to) {
            let arrival = self.now + Duration::from_micros(self.random.u64(100..2000));
            let at = *self.link_busy_until.entry((from, to)).and_modify(|at| *at = arrival.max(*at)).or_insert(arrival);
            self.schedule(to, at, event);
        }
    }

    fn schedule(&mut self, index: usize, at: Instant, event: Event) {
        self.last_event += 1;
        self.brokers[index].events.insert((at, self.last_event), event);
    }

    fn up(&self, index: usize) -> Event {
        let Settings { incarnation, endpoint, .. } = self.brokers[index].settings.clone();
        Event::Link(index, LinkEvent::Up { incarnation, endpoint })
    }
}
