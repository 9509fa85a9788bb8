//! Either kind of coordinator, with the calls that it makes, as a [`super::Tenure`] drives it.

use std::rc::Rc;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use millrace_wire::batch::BatchHeader;
use millrace_wire::txn::TRANSACTIONS_TOPIC;
use millrace_wire::{CoordinatorEpoch, ErrorCode, PartitionId, ProducerId, Refusal};

use super::gate::Gate;
use super::surroundings::{name_of, not_coordinator};
use super::{Courier, Dispatch, Surroundings, Term};
use crate::coordination::{Answer, BadRecord, Now, Token};
use crate::replication::{Ending, ReplicaLog, Writer};
use crate::{group, txn};

#[derive(Clone, Debug)]
pub enum Request {
    Group(group::Request),
    Transaction(txn::Request),
    /// For a partition of `__consumer_offsets`, to which only its coordinator appends.
    Marker(Ending),
}

impl From<group::Request> for Request {
    fn from(request: group::Request) -> Self {
        Self::Group(request)
    }
}

impl From<txn::Request> for Request {
    fn from(request: txn::Request) -> Self {
        Self::Transaction(request)
    }
}

pub(super) enum Coordinator {
    Groups(Box<group::Coordinator>, Gate),
    /// Its errands are markers, known by transactional id and partition.
    Transactions(Box<txn::Coordinator>, Courier<(Rc<str>, PartitionId)>),
}

/// For what both kinds do under the same name.
macro_rules! either {
    ($self:expr, $inner:ident => $call:expr) => {
        match $self {
            Coordinator::Groups($inner, _) => $call,
            Coordinator::Transactions($inner, _) => $call,
        }
    };
    ($self:expr, courier $courier:ident => $call:expr) => {
        match $self {
            Coordinator::Groups(_, Gate { courier: $courier, .. }) => $call,
            Coordinator::Transactions(_, $courier) => $call,
        }
    };
}

impl Coordinator {
    pub fn new<L>((partition, epoch): Term, seed: u64, around: &Surroundings<L>) -> Self {
        let Surroundings { metadata, config, .. } = around;
        let (max_batch_bytes, attempts) = (config.topic_defaults.max_message_bytes, seed / 2);
        if metadata.topics[&partition.topic].name == TRANSACTIONS_TOPIC {
            let inner = txn::Coordinator::new(config.transactions, max_batch_bytes, CoordinatorEpoch(epoch.0));
            return Self::Transactions(inner.into(), Courier::new(attempts));
        }
        let inner = group::Coordinator::new(config.groups, max_batch_bytes, seed);
        Self::Groups(inner.into(), Gate::new(partition, Courier::new(attempts)))
    }

    pub fn replay(&mut self, batches: Bytes, now: Now) -> Result<(), BadRecord> {
        either!(self, inner => inner.replay(batches, now))
    }

    pub fn start(&mut self, now: Now) {
        either!(self, inner => inner.start(now));
    }

    pub fn handle_metadata<L: ReplicaLog>(&mut self, partition: PartitionId, around: &Surroundings<L>) {
        let Surroundings { metadata, config, .. } = around;
        let own = config.topic_defaults.with(&metadata.topics[&partition.topic].settings);
        let max_batch_bytes = own.unwrap_or(config.topic_defaults).max_message_bytes;
        match self {
            Self::Groups(inner, _) => {
                inner.set_limits(config.groups, max_batch_bytes);
                inner.handle_topics(&|name| around.find_topic(name), around.now);
            }
            Self::Transactions(inner, _) => inner.set_limits(config.transactions, max_batch_bytes),
        }
    }

    /// Passes on what the coordinator and its courier have for each other.
    pub fn advance<L: ReplicaLog>(&mut self, is_stalled: bool, around: &Surroundings<L>) {
        let (topics, now) = (&|name: &str| around.find_topic(name), around.now);
        match self {
            Self::Groups(_, gate) => {
                gate.advance(around);
                if is_stalled {
                    gate.turn_away();
                }
            }
            Self::Transactions(inner, courier) => {
                courier.advance(around.metadata, now.instant);
                for (id, ending) in inner.poll_markers(topics, now) {
                    courier.send((id, ending.partition), ending.into(), None, around.metadata, now.instant);
                }
                if let Some((marker, refusal)) = courier.poll_complaint() {
                    let (name, producer) = (name_of(around.metadata, marker.partition), marker.producer_id);
                    tracing::warn!("producer {producer} is held up until {name} takes its marker: {refusal}");
                }
                // A marker fails only where its partition is gone, or will never take it.
                while let Some(((id, partition), outcome)) = courier.poll_outcome() {
                    if let Err(refusal @ Refusal { code: ErrorCode::INVALID_PRODUCER_EPOCH, .. }) = outcome {
                        let name = name_of(around.metadata, partition);
                        tracing::warn!(
                            "gave up the marker of the transaction {id:?} for {name}: {refusal}. If committed readers \
                             stand still there, see `millrace txn abort --help`"
                        );
                    }
                    inner.handle_marked(&id, partition, topics, now);
                }
            }
        }
    }

    pub fn handle_time(&mut self, now: Now) {
        either!(self, inner => inner.handle_time(now));
    }

    pub fn handle_request<L: ReplicaLog>(
        &mut self,
        token: Token,
        request: Request,
        is_full: bool,
        around: &Surroundings<L>,
    ) -> Result<(), Refusal> {
        either!(self, inner => inner.set_full(is_full));
        let (topics, now) = (&|name: &str| around.find_topic(name), around.now);
        match (self, request) {
            (Self::Groups(_, gate), Request::Marker(ending)) => gate.handle_marker(token, ending),
            (Self::Groups(_, gate), Request::Group(group::Request::Stage { request, adds })) => {
                gate.handle_offsets(token, request, adds, around);
            }
            (Self::Groups(inner, _), Request::Group(request)) => inner.handle_request(token, request, topics, now),
            (Self::Transactions(inner, _), Request::Transaction(request)) => {
                inner.handle_request(token, request, topics, now);
            }
            _ => return Err(not_coordinator()),
        }
        Ok(())
    }

    pub fn wants_producer_id(&self) -> bool {
        matches!(self, Self::Transactions(inner, _) if inner.wants_producer_id())
    }

    pub fn handle_producer_id<L: ReplicaLog>(&mut self, id: Option<ProducerId>, around: &Surroundings<L>) {
        if let Self::Transactions(inner, _) = self {
            inner.handle_producer_id(id, &|name| around.find_topic(name), around.now);
        }
    }

    pub fn has_batches(&self) -> bool {
        either!(self, inner => inner.has_batch()) || matches!(self, Self::Groups(_, gate) if gate.is_waiting())
    }

    /// All that has gathered. The log must have every earlier batch.
    pub fn poll_batches<L: ReplicaLog>(
        &mut self,
        partition: PartitionId,
        around: &Surroundings<L>,
    ) -> Vec<(BytesMut, Writer)> {
        if let Self::Groups(inner, gate) = self {
            gate.admit(inner, around);
        }
        // The gate has just made the stricter checks.
        let writer = |header: BatchHeader| match header {
            _ if header.is_control() => Some(Writer::Coordinator { bumped: false }),
            BatchHeader { producer_id, producer_epoch, .. } if header.is_transactional() => {
                around.replicas.guard(partition, producer_id, producer_epoch).ok().map(Writer::Guarded)
            }
            _ => None,
        };
        let batches = std::iter::from_fn(|| either!(&mut *self, inner => inner.poll_batch()));
        let with_writer = |batch: BytesMut| {
            let writer = BatchHeader::parse(&batch).ok().and_then(writer);
            (batch, writer.unwrap_or_default())
        };
        batches.map(with_writer).collect()
    }

    pub fn handle_committed(&mut self) {
        either!(self, inner => inner.handle_committed());
    }

    pub fn handle_stalled(&mut self, cause: &str) {
        either!(self, inner => inner.handle_stalled(cause));
    }

    pub fn has_calls(&self) -> bool {
        either!(self, courier it => it.has_calls())
    }

    pub fn poll_call(&mut self) -> Option<Dispatch> {
        either!(self, courier it => it.poll_call())
    }

    pub fn handle_reply(&mut self, attempt: u64, outcome: Result<(), Refusal>, now: Instant) {
        either!(self, courier it => it.handle_reply(attempt, outcome, now));
    }

    pub fn poll_answer(&mut self) -> Option<(Token, Answer)> {
        match self {
            Self::Groups(inner, gate) => inner.poll_answer().or_else(|| gate.poll_answer()),
            Self::Transactions(inner, _) => inner.poll_answer(),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        match self {
            Self::Groups(inner, gate) => inner.memory_bytes() + gate.memory_bytes(),
            Self::Transactions(inner, _) => inner.memory_bytes(),
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let own = either!(self, inner => inner.next_deadline());
        own.into_iter().chain(either!(self, courier it => it.next_deadline())).min()
    }
}
