//! The cluster as a whole: its main loop, and what drives each control plane.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace::broker::control::{ControlPlane, Output};
use millrace::broker::coordinators::Term;
use millrace::broker::link::{ControlReply, ControlRequest, ControlResult, ToShards};
use millrace::broker::metadata::Metadata;
use millrace::config::{Config, GroupSettings, Listener};
use millrace::group::Answer;
use millrace::quorum::LinkEvent;
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::{BrokerId, Endpoint, NewTopic, Setting, TopicId};

use super::chaos::Moment;
use super::checks::History;
use super::consumer::Consumer;
use super::events::{Event, Input, Lane, Life, Schedule, ShardInput, ms};
use super::machine::{Disk, Machine, Process};
use super::member::Member;
use super::network::Network;
use super::producer::Producer;
use super::{trace, transactor};

/// Virtual time within which anything that can happen has happened.
pub const PATIENCE: Duration = Duration::from_secs(30);

pub struct World {
    pub schedule: Schedule,
    pub machines: Vec<Machine>,
    pub network: Network,
    pub producers: Vec<Producer>,
    /// The longest that a producer pauses between its batches.
    pub producer_pause_ms: u64,
    pub consumers: Vec<Consumer>,
    pub members: Vec<Member>,
    pub transactors: Vec<transactor::Client>,
    pub offsets_topic: Option<TopicId>,
    /// The topics that are moved at random.
    pub roaming: Vec<TopicId>,
    pub history: History,
    /// The last broker that was at each.
    pub moments: BTreeMap<Moment, usize>,
    pub replies: BTreeMap<u64, ControlResult>,
    /// From coordinators, for which no member waits.
    pub answers: BTreeMap<u64, Answer>,
    /// The coordinators that wait for a producer id.
    pub id_requests: BTreeMap<u64, (Life, usize, Term)>,
    tokens: u64,
}

pub fn new_topic(name: &str, partitions: i32, replication_factor: i16, settings: &[(&str, &str)]) -> NewTopic {
    let settings = settings.iter().map(|&(name, value)| Setting { name: name.into(), value: value.into() }).collect();
    NewTopic { name: name.into(), partitions, replication_factor, settings, ..Default::default() }
}

impl World {
    /// A cluster in which every broker is live. The first `voters` brokers vote.
    pub fn start(seed: u64, brokers: usize, voters: usize) -> Self {
        Self::start_with(seed, brokers, voters, |_, config| config)
    }

    pub fn start_with(seed: u64, brokers: usize, voters: usize, adjust: impl Fn(usize, Config) -> Config) -> Self {
        let mut schedule = Schedule::new(seed);
        let endpoint = |broker, port| Endpoint { host: format!("broker-{broker}"), port };
        let defaults = Config::default();
        let groups = GroupSettings {
            min_session_timeout: ms(100),
            initial_rebalance_delay: ms(100),
            commit_timeout: ms(700),
            offsets_retention_check_interval: ms(1000),
            ..defaults.groups
        };
        let config = |broker| Config {
            broker_id: BrokerId(broker as i32),
            listeners: vec![Listener {
                address: endpoint(broker, 9092),
                advertised: endpoint(broker, 9092),
                ..defaults.listeners[0].clone()
            }],
            peer_listener: endpoint(broker, 9093),
            voters: (0..voters).map(|voter| (BrokerId(voter as i32), endpoint(voter, 9093))).collect(),
            replica_lag_max: ms(800),
            delete_topic_enable: true,
            groups,
            ..defaults.clone()
        };
        let machine =
            |broker| Machine::new(adjust(broker, config(broker)), Disk::empty(&mut schedule.random), schedule.now);
        let mut world = Self {
            machines: (0..brokers).map(machine).collect(),
            schedule,
            network: Network::default(),
            producers: Vec::new(),
            producer_pause_ms: 120,
            consumers: Vec::new(),
            members: Vec::new(),
            transactors: Vec::new(),
            offsets_topic: None,
            roaming: Vec::new(),
            history: History::default(),
            moments: BTreeMap::new(),
            replies: BTreeMap::new(),
            answers: BTreeMap::new(),
            id_requests: BTreeMap::new(),
            tokens: 0,
        };
        world.heal();
        world
    }

    pub fn next_token(&mut self) -> u64 {
        self.tokens += 1;
        self.tokens
    }

    pub fn process(&mut self, broker: usize) -> &mut Process {
        self.machines[broker].process.as_mut().expect("the broker is running")
    }

    pub fn life(&self, broker: usize) -> Option<Life> {
        self.machines[broker].process.as_ref().map(|process| process.life)
    }

    /// What that machine's monotonic clock reads now.
    pub fn clock_of(&self, broker: usize) -> Instant {
        self.machines[broker].clock.read(self.schedule.now)
    }

    /// The newest metadata that a running broker has.
    pub fn metadata(&self) -> &Metadata {
        let known = self.machines.iter().filter_map(Machine::running).map(|process| &process.metadata);
        known.max_by_key(|metadata| metadata.revision).expect("a broker is running")
    }

    pub fn run_for(&mut self, duration: Duration) {
        let end = self.schedule.now + duration;
        loop {
            let deadlines = self.machines.iter().filter_map(Machine::running);
            let tick = deadlines.map(|process| (process.tick_at, process.life)).min();
            let tick = tick.map(|(at, life)| (at.max(self.schedule.now), life)).filter(|(at, _)| *at <= end);
            if let Some(event) = self.schedule.pop(tick.map_or(end, |(at, _)| at)) {
                self.dispatch(event);
            } else if let Some((at, Life { broker, .. })) = tick {
                self.schedule.now = at;
                trace::enter(at - self.schedule.start, broker);
                self.with_plane(broker, ControlPlane::handle_tick);
                assert!(self.process(broker).tick_at > at, "broker {broker} would spin: its deadline stays due");
            } else {
                return self.schedule.now = end;
            }
        }
    }

    pub fn run_until(&mut self, what: &str, done: impl Fn(&Self) -> bool) {
        let deadline = self.schedule.now + PATIENCE;
        while !done(self) {
            assert!(self.schedule.now < deadline, "it never came about that {what}\n{}", self.describe());
            self.run_for(ms(2));
        }
    }

    pub fn submit(&mut self, broker: usize, request: ControlRequest, timeout: Duration) -> u64 {
        let token = self.next_token();
        self.submit_as(token, broker, request, timeout);
        token
    }

    pub fn submit_as(&mut self, token: u64, broker: usize, request: ControlRequest, timeout: Duration) {
        self.with_plane(broker, |plane, now| plane.handle_request(token, request, now + timeout, now));
    }

    pub fn reply(&mut self, token: u64) -> ControlResult {
        self.run_until("a request is answered", |world| world.replies.contains_key(&token));
        self.replies[&token].clone()
    }

    pub fn ask(&mut self, broker: usize, request: ControlRequest) -> ControlResult {
        let token = self.submit(broker, request, PATIENCE / 3);
        self.reply(token)
    }

    /// Returns once every running broker knows the topic.
    pub fn create(&mut self, topic: NewTopic) -> TopicId {
        let broker = self.machines.iter().position(|machine| machine.running().is_some()).expect("a broker is running");
        let is_for_offsets = topic.name == OFFSETS_TOPIC;
        let Ok(ControlReply::Topic(id, _)) = self.ask(broker, ControlRequest::CreateTopic(topic)) else {
            panic!("the topic was not created: {:?}", self.replies.last_key_value())
        };
        self.run_until("all know the topic", |world| {
            world.machines.iter().filter_map(Machine::running).all(|process| process.metadata.topics.contains_key(&id))
        });
        self.offsets_topic = self.offsets_topic.or(is_for_offsets.then_some(id));
        id
    }

    fn dispatch(&mut self, event: Event) {
        match event {
            // It waited behind slow messages, and no handshake can complete with a process that has been replaced.
            Event::Broker(_, Input::Link(peer, LinkEvent::Up { incarnation, .. }))
                if self.life(peer).is_some_and(|life| life.number != incarnation.0) => {}
            Event::Broker(life, input) => self.deliver(life, input),
            Event::Produced { token, result } if let Some(index) = self.transactor_awaiting(token) => {
                self.answer_transactor(index, result.map(|_| None).map_err(|error| error.refusal));
            }
            Event::Answered { token, answer } if let Some(index) = self.transactor_awaiting(token) => {
                self.answer_transactor(index, answer.map(Some));
            }
            Event::Produced { token, result } => self.answer_producer(token, result),
            Event::Fetched { consumer, batches, aborted } => self.answer_consumer(consumer, batches, aborted),
            Event::Answered { token, answer } => self.answer_member(token, answer),
            Event::ProducerTurn(index) => self.run_producer(index),
            Event::ConsumerTurn(index) => self.run_consumer(index),
            Event::MemberTurn(index) => self.run_member(index),
            Event::TransactorTurn(index) => self.run_transactor(index),
            Event::ScribeTurn => self.run_scribe(),
        }
    }

    pub fn deliver(&mut self, life: Life, input: Input) {
        let now = self.clock_of(life.broker);
        let Machine { process, disk, .. } = &mut self.machines[life.broker];
        let Some(Process { plane, storing, frozen, .. }) = process.as_mut().filter(|process| process.life == life)
        else {
            return self.bounce(life.broker, input);
        };
        if let Some(backlog) = frozen {
            return backlog.push(input);
        }
        trace::enter(self.schedule.now - self.schedule.start, life.broker);
        match input {
            Input::Message(from, message) => plane.handle_message(BrokerId(from as i32), message, now),
            Input::Link(peer, event) => plane.handle_link(BrokerId(peer as i32), event, now),
            Input::Stored => {
                let store = storing.pop_front().expect("a write is under way");
                disk.quorum.apply(store.record).expect("each record continues the stored ones");
                plane.handle_stored(store.id, now);
            }
            Input::FromShard(message) => plane.handle_shard(message, now),
            Input::ClearLossyMarks => {
                disk.is_new = false;
                return disk.lossy.clear();
            }
            Input::Exit => return self.kill(life.broker),
            Input::Shard(shard, input) => return self.run_shard(life, shard, input),
        }
        self.drain_plane(life.broker);
    }

    /// Hands a control plane an event and its machine's time, then does what it asks.
    pub fn with_plane(&mut self, broker: usize, event: impl FnOnce(&mut ControlPlane, Instant)) {
        let now = self.clock_of(broker);
        event(&mut self.process(broker).plane, now);
        self.drain_plane(broker);
    }

    pub fn drain_plane(&mut self, broker: usize) {
        let life = self.process(broker).life;
        self.history.quorum.observe_mirror(life, &self.machines, self.schedule.now);
        while let Some(output) = self.process(broker).plane.poll_output() {
            match output {
                Output::Send { to, message } => {
                    self.history.quorum.observe_sent(life, &message);
                    self.send(broker, to.0 as usize, message);
                }
                Output::SendOnce { endpoint, message, .. } => self.network.strays.push((endpoint, message)),
                Output::Probe(peer) => self.probe(life, peer.0 as usize),
                Output::Discover(endpoint) => panic!("broker {broker} tries {endpoint}, though no voter has moved"),
                Output::Store(store) => {
                    self.process(broker).storing.push_back(store);
                    let usual = self.machines[broker].quorum_write_time;
                    self.schedule.in_lane(Lane::QuorumDisk(life), usual, Event::Broker(life, Input::Stored));
                }
                Output::ToShards(message) => self.tell_shards(life, &message),
                Output::Reply(token, result) => {
                    self.history.quorum.observe_reply(&result);
                    self.answer_scribe(token, &result);
                    self.pass_producer_id(token, &result);
                    assert!(self.replies.insert(token, result).is_none(), "request {token} was answered twice");
                }
                Output::Joined(cluster_id) => self.machines[broker].disk.cluster_id = cluster_id,
                Output::LossesNoted => self.schedule.after(ms(5), Event::Broker(life, Input::ClearLossyMarks)),
                Output::Fatal(cause) => panic!("broker {broker} gave up: {cause}"),
            }
        }
        let deadline = self.process(broker).plane.next_deadline();
        self.process(broker).tick_at = self.machines[broker].clock.when(deadline);
        if self.process(broker).plane.has_stopped() {
            self.schedule.after(ms(1), Event::Broker(life, Input::Exit));
        }
    }

    fn tell_shards(&mut self, life: Life, message: &ToShards) {
        if let ToShards::Metadata(metadata) = message {
            let previous = std::mem::replace(&mut self.process(life.broker).metadata, metadata.clone());
            self.history.logs.observe_metadata(&previous, metadata, &self.machines);
        }
        for shard in 0..self.process(life.broker).shards.len() {
            let input = Input::Shard(shard, ShardInput::Control(message.clone()));
            self.schedule.in_lane(Lane::ToShard(life, shard), ms(1) / 4, Event::Broker(life, input));
        }
    }
}
