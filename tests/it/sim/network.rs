//! Control links, which lose, repeat and delay messages; replication streams, which lag and break; and clients' routes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace::broker::control::Message;
use millrace::quorum::LinkEvent;
use millrace_wire::quorum::{QuorumMessage, pack, unpack};
use millrace_wire::{Endpoint, Incarnation, LeaderEpoch, PartitionId};

use super::calls::{CallInput, unanswered};
use super::events::{End, Event, Input, Lane, Life, ShardInput, ms};
use super::world::World;

/// Given the sender, the receiver and a message, says whether to hold it back.
pub type Filter = Box<dyn Fn(usize, usize, &Message) -> bool>;

/// A client's way to what some broker took for a partition's leader.
#[derive(Clone, Copy)]
pub struct Route {
    pub life: Life,
    pub shard: usize,
    pub leader_epoch: LeaderEpoch,
}

#[derive(Default)]
pub struct Network {
    /// The first of each pair can neither send to the second nor dial it.
    pub cuts: BTreeSet<(usize, usize)>,
    /// How much longer everything takes from the first to the second.
    pub lags: BTreeMap<(usize, usize), Duration>,
    /// Brokers whose session heartbeats are lost, and nothing else.
    pub muted: BTreeSet<usize>,
    /// How much longer messages take between a broker and the controller, while those of the quorum are on time.
    pub controller_lags: BTreeMap<usize, Duration>,
    /// The chance that a control message or an answer to a client is lost, and that the message comes again much later.
    pub unreliability: f64,
    /// The brokers whose markers fail to leave.
    pub holding_markers: BTreeSet<usize>,
    pub filter: Option<Filter>,
    /// What the filter has held back, with its sender and receiver.
    pub held: Vec<(usize, usize, Message)>,
    /// What was sent to an address instead of a broker.
    pub strays: Vec<(Endpoint, Message)>,
    /// Each end of each open stream, and its other end.
    pub streams: BTreeMap<End, End>,
}

impl Network {
    pub fn is_cut(&self, from: usize, to: usize) -> bool {
        self.cuts.contains(&(from, to))
    }
}

impl World {
    pub fn send(&mut self, from: usize, to: usize, message: Message) {
        assert_ne!(from, to, "a broker's messages to itself never reach the network");
        if self.network.filter.as_ref().is_some_and(|holds| holds(from, to, &message)) {
            return self.network.held.push((from, to, message));
        }
        let Some(life) = self.life(to).filter(|_| !self.network.is_cut(from, to)) else { return };
        if self.network.muted.contains(&from) && matches!(message, Message::Quorum(QuorumMessage::Heartbeat(_))) {
            return;
        }
        let packed = pack(&message);
        self.schedule.digest.update(&packed);
        let message: Message = unpack(&packed).expect("a message survives the wire");
        if self.schedule.chance(self.network.unreliability / 2.0) {
            let delay = ms(self.schedule.random.u64(..2000));
            self.schedule.after(delay, Event::Broker(life, Input::Message(from, Message::clone(&message))));
        }
        let commanded = match message {
            Message::Quorum(_) => None,
            Message::ToController(_) => Some(from),
            Message::FromController(_) => Some(to),
        };
        if let Some(&lag) = commanded.and_then(|broker| self.network.controller_lags.get(&broker)) {
            self.schedule.after(lag, Event::Broker(life, Input::Message(from, message)));
        } else if !self.schedule.chance(self.network.unreliability) {
            let (delay, event) = (self.delay(from, to, ms(1) / 2), Event::Broker(life, Input::Message(from, message)));
            self.schedule.in_lane_after(Lane::Link { from, to }, delay, event);
        }
    }

    pub fn delay(&mut self, from: usize, to: usize, usual: Duration) -> Duration {
        self.schedule.jitter(usual) + self.network.lags.get(&(from, to)).copied().unwrap_or_default()
    }

    pub fn probe(&mut self, life: Life, peer: usize) {
        let machine = &self.machines[peer];
        let (delay, event) = match self.greeting(peer) {
            _ if self.network.is_cut(life.broker, peer) || !machine.powered => (ms(300), LinkEvent::Reset),
            Some(up) => (ms(1), up),
            None if machine.process.is_some() => (ms(300), LinkEvent::Reset),
            None => (ms(1) / 4, LinkEvent::Refused),
        };
        self.schedule.after(delay, Event::Broker(life, Input::Link(peer, event)));
    }

    /// Completes a handshake between `broker` and each other that it can reach.
    pub fn connect(&mut self, broker: usize) {
        for peer in (0..self.machines.len()).filter(|&peer| peer != broker) {
            if let (Some(ours), Some(theirs)) = (self.greeting(broker), self.greeting(peer)) {
                self.report_link(broker, peer, ours);
                self.report_link(peer, broker, theirs);
            }
        }
    }

    /// Tells `to` what has become of its link to `from`.
    pub fn report_link(&mut self, from: usize, to: usize, event: LinkEvent) {
        if let Some(life) = self.life(to).filter(|_| !self.network.is_cut(from, to)) {
            self.schedule.in_lane(Lane::Link { from, to }, ms(1) / 2, Event::Broker(life, Input::Link(from, event)));
        }
    }

    fn greeting(&self, broker: usize) -> Option<LinkEvent> {
        let machine = &self.machines[broker];
        let incarnation = Incarnation(machine.running()?.life.number);
        Some(LinkEvent::Up { incarnation, endpoint: machine.config.peer_advertised() })
    }

    pub fn dial(&mut self, from: End, broker: usize, shard: usize, again: bool) {
        let pause = if again { ms(50) } else { ms(0) } + self.schedule.jitter(ms(1));
        let reachable = self.machines[broker].process.as_ref().filter(|process| shard < process.shards.len());
        let event = match reachable.filter(|_| !self.network.is_cut(from.life.broker, broker)) {
            Some(process) => Event::Broker(process.life, Input::Shard(shard, ShardInput::Accept(from))),
            None => Event::Broker(from.life, Input::Shard(from.shard, ShardInput::Closed(from.stream))),
        };
        self.schedule.after(pause, event);
    }

    pub fn send_on_stream(&mut self, from: usize, to: End, input: ShardInput) {
        let delay = self.delay(from, to.life.broker, ms(1));
        self.schedule.in_lane_after(Lane::StreamTo(to), delay, Event::Broker(to.life, Input::Shard(to.shard, input)));
    }

    /// Each end learns of it in its own time, and what was on its way may still arrive.
    pub fn break_stream(&mut self, end: End, notice_ms: u64) {
        let Some(other) = self.network.streams.remove(&end) else { return };
        self.network.streams.remove(&other);
        for End { life, shard, stream } in [end, other] {
            let delay = ms(self.schedule.random.u64(..=notice_ms));
            self.schedule.after(delay, Event::Broker(life, Input::Shard(shard, ShardInput::Closed(stream))));
        }
    }

    /// An input has missed its process. Only a dialler or a caller would notice.
    pub fn bounce(&mut self, broker: usize, input: Input) {
        match input {
            Input::Shard(_, ShardInput::Accept(from)) => {
                self.send_on_stream(broker, from, ShardInput::Closed(from.stream))
            }
            Input::Shard(_, ShardInput::Calls(CallInput::Call(caller, _))) => {
                self.reply_to(broker, caller, unanswered())
            }
            _ => {}
        }
    }

    /// Believes whichever broker it asks, however stale.
    pub fn route(&mut self, partition: PartitionId) -> Option<Route> {
        let broker = self.schedule.random.usize(..self.machines.len());
        self.route_by(broker, partition)
    }

    pub fn route_by(&self, broker: usize, partition: PartitionId) -> Option<Route> {
        let state = self.machines[broker].running()?.metadata.partition(partition)?;
        let leader = self.machines.get(state.leader.0 as usize)?.process.as_ref()?;
        let shard = state.placement.shard(leader.shards.len() as u16).into();
        Some(Route { life: leader.life, shard, leader_epoch: state.leader_epoch })
    }

    /// A machine that has power resets the connections of a process that has ended.
    pub fn is_reset(&self, Route { life, .. }: Route) -> bool {
        self.machines[life.broker].powered && self.life(life.broker) != Some(life)
    }

    /// How long a client's request takes to arrive. Some come long after their client has given up on them.
    pub fn client_delay(&mut self) -> Duration {
        let is_late = self.schedule.chance(self.network.unreliability / 4.0);
        if is_late { ms(self.schedule.random.u64(..2000)) } else { self.schedule.jitter(ms(1)) }
    }

    pub fn answer_client(&mut self, answer: Event) {
        if !self.schedule.chance(self.network.unreliability) {
            let delay = self.schedule.jitter(ms(1));
            self.schedule.after(delay, answer);
        }
    }
}
