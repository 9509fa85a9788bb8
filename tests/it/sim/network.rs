//! Control links, which lose, repeat and delay messages, and replication streams, which only break.

use std::collections::{BTreeMap, BTreeSet};

use millrace::broker::control::Message;
use millrace::quorum::LinkEvent;
use millrace_wire::quorum::{pack, unpack};
use millrace_wire::{Endpoint, Incarnation};

use super::events::{End, Event, Input, Lane, Life, ShardInput, ms};
use super::world::World;

/// Given the sender, the receiver and a message, says whether to hold it back.
pub type Filter = Box<dyn Fn(usize, usize, &Message) -> bool>;

#[derive(Default)]
pub struct Network {
    /// Pairs of brokers that cannot reach each other, the lower first.
    pub cuts: BTreeSet<(usize, usize)>,
    /// The chance that a control message is lost, and that it comes again much later.
    pub unreliability: f64,
    pub filter: Option<Filter>,
    /// What the filter has held back, with its sender and receiver.
    pub held: Vec<(usize, usize, Message)>,
    /// What was sent to an address instead of a broker.
    pub strays: Vec<(Endpoint, Message)>,
    /// Each end of each open stream, and its other end.
    pub streams: BTreeMap<End, End>,
}

impl Network {
    pub fn is_cut(&self, one: usize, other: usize) -> bool {
        self.cuts.contains(&(one.min(other), one.max(other)))
    }
}

impl World {
    pub fn send(&mut self, from: usize, to: usize, message: Message) {
        assert_ne!(from, to, "a broker's messages to itself never reach the network");
        if self.network.filter.as_ref().is_some_and(|holds| holds(from, to, &message)) {
            return self.network.held.push((from, to, message));
        }
        let Some(life) = self.life(to).filter(|_| !self.network.is_cut(from, to)) else { return };
        let message = unpack(&pack(&message)).expect("a message survives the wire");
        if self.schedule.chance(self.network.unreliability / 2.0) {
            let delay = ms(self.schedule.random.u64(..2000));
            self.schedule.after(delay, Event::Broker(life, Input::Message(from, Message::clone(&message))));
        }
        if !self.schedule.chance(self.network.unreliability) {
            self.schedule.in_lane(
                Lane::Link { from, to },
                ms(1) / 2,
                Event::Broker(life, Input::Message(from, message)),
            );
        }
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

    pub fn send_on_stream(&mut self, to: End, input: ShardInput) {
        self.schedule.in_lane(Lane::StreamTo(to), ms(1), Event::Broker(to.life, Input::Shard(to.shard, input)));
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

    /// An input has missed its process. Only a dialler would notice.
    pub fn bounce(&mut self, input: Input) {
        if let Input::Shard(_, ShardInput::Accept(from)) = input {
            self.send_on_stream(from, ShardInput::Closed(from.stream));
        }
    }
}
