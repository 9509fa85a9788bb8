//! Virtual time, and the events that wait for it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use millrace::broker::control::Message;
use millrace::broker::coordinators::{Request, Term};
use millrace::broker::link::{FromShard, ToShards};
use millrace::group::Answer;
use millrace::quorum::LinkEvent;
use millrace::replication::{CatchUp, ProduceError, StreamId, Writer};
use millrace_wire::batch::BatchHeader;
use millrace_wire::client::AbortedTransaction;
use millrace_wire::peer::{ToFollower, ToLeader};
use millrace_wire::{Offset, PartitionId};

use super::calls::CallInput;
use super::consumer::Fetch;
use super::coordinator::CoordinatorInput;

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// One run of one broker. What is addressed to it is lost when it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Life {
    pub broker: usize,
    pub number: u64,
}

/// One end of a replication stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct End {
    pub life: Life,
    pub shard: usize,
    pub stream: StreamId,
}

pub enum Input {
    Message(usize, Message),
    Link(usize, LinkEvent),
    /// The oldest write of the quorum's log is durable.
    Stored,
    FromShard(FromShard),
    ClearLossyMarks,
    /// Its clean stop is complete.
    Exit,
    Shard(usize, ShardInput),
}

pub enum ShardInput {
    Control(ToShards),
    Tick,
    /// The disk has finished what it was given for this log, which then ended here.
    DiskDone(PartitionId, Offset),
    Damaged(PartitionId),
    DiskFull(bool),
    CaughtUp(CatchUp),
    Accept(End),
    Connected(StreamId),
    Closed(StreamId),
    FromFollower(StreamId, ToLeader),
    FromLeader(StreamId, ToFollower, Bytes),
    Produce {
        token: u64,
        partition: PartitionId,
        batch: BytesMut,
        writer: Writer,
    },
    Fetch(Fetch),
    Coordinate {
        token: u64,
        partition: PartitionId,
        request: Request,
    },
    Coordinator(Term, CoordinatorInput),
    Calls(CallInput),
}

pub enum Event {
    Broker(Life, Input),
    Produced { token: u64, result: Result<Offset, ProduceError> },
    Fetched { consumer: usize, batches: Vec<(BatchHeader, Bytes)>, aborted: Vec<AbortedTransaction> },
    Answered { token: u64, answer: Answer },
    ProducerTurn(usize),
    ConsumerTurn(usize),
    MemberTurn(usize),
    TransactorTurn(usize),
    ScribeTurn,
}

/// Something that keeps its events in order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Link {
        from: usize,
        to: usize,
    },
    QuorumDisk(Life),
    ToShard(Life, usize),
    FromShard(Life, usize),
    StreamTo(End),
    Calls(Life, usize, Life, usize),
    /// A producer's.
    Connection(u64),
}

pub struct Schedule {
    pub random: fastrand::Rng,
    pub start: Instant,
    pub now: Instant,
    /// The chance that something takes twenty times as long as usual.
    pub hiccups: f64,
    /// Differs between two runs that have differed at any point.
    pub digest: crc32fast::Hasher,
    events: BTreeMap<(Instant, u64), Event>,
    scheduled: u64,
    lanes: BTreeMap<Lane, Instant>,
}

impl Schedule {
    pub fn new(seed: u64) -> Self {
        let (random, start) = (fastrand::Rng::with_seed(seed), Instant::now());
        let (digest, events, lanes) = Default::default();
        Self { random, start, now: start, hiccups: 0.02, digest, events, scheduled: 0, lanes }
    }

    pub fn chance(&mut self, probability: f64) -> bool {
        self.random.f64() < probability
    }

    /// Mostly up to `usual`, and now and then twenty times that.
    pub fn jitter(&mut self, usual: Duration) -> Duration {
        let stretch = if self.chance(self.hiccups) { 20.0 } else { 1.0 };
        usual.mul_f64(self.random.f64().max(0.05) * stretch)
    }

    pub fn after(&mut self, delay: Duration, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), event);
    }

    pub fn in_lane(&mut self, lane: Lane, usual: Duration, event: Event) {
        let delay = self.jitter(usual);
        self.in_lane_after(lane, delay, event);
    }

    pub fn in_lane_after(&mut self, lane: Lane, delay: Duration, event: Event) {
        let arrival = self.now + delay;
        let last = self.lanes.entry(lane).or_insert(arrival);
        *last = arrival.max(*last);
        let delay = *last - self.now;
        self.after(delay, event);
    }

    /// The next event, unless it comes after `limit`.
    pub fn pop(&mut self, limit: Instant) -> Option<Event> {
        let ((at, _), event) = self.events.first_entry().filter(|first| first.key().0 <= limit)?.remove_entry();
        self.now = at;
        self.digest.update(&(at - self.start).as_nanos().to_le_bytes());
        Some(event)
    }
}
