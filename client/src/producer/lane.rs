//! One partition's batches from their first attempt to their outcome: sequence numbers, retries and doubt.
//!
//! A batch keeps its sequence for as long as it may be in the log, so the broker can recognise a repeat. It remembers
//! five batches per producer, so nothing is sent five or more places after the oldest batch without an outcome.
//! In a transaction the coordinator gives the epochs, so a batch that fails cannot be numbered around.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use millrace_wire::batch::{Compression, Origin, seal, sequence_after};
use millrace_wire::client::Acks;
use millrace_wire::{BrokerId, ErrorCode, LeaderEpoch, Offset, ProducerEpoch, ProducerId};

use super::ProducerConfig;
use super::queues::{Outcome, Ticket, Unsent};
use crate::{Error, SendError, backoff};

const WINDOW: u64 = 5;

/// What a broker granted this producer.
pub(super) type Identity = (ProducerId, ProducerEpoch);

/// One sending of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Attempt {
    place: u64,
    serial: u64,
    /// Every earlier batch had its outcome.
    first: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Answer {
    Stored(Offset),
    Failed { cause: Error, maybe_written: bool },
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Readiness {
    Blocked,
    /// It needs a producer id that it has not used up.
    NeedsIdentity,
    Resend,
    /// It can take a new batch.
    Room,
}

struct Batch {
    ticket: Ticket,
    /// Counts this lane's batches.
    place: u64,
    bytes: Bytes,
    records: i32,
    /// False once its sequence has been given up.
    numbered: bool,
    /// The attempt that the lane waits for.
    awaited: Option<u64>,
    /// Attempts with no answer yet, abandoned ones included.
    unanswered: u32,
    /// An attempt ended without showing that it wrote nothing.
    doubted: bool,
}

impl Batch {
    fn maybe_written(&self) -> bool {
        self.doubted || self.unanswered > 0
    }
}

pub(super) struct Lane {
    acks: Acks,
    idempotent: bool,
    transactional: bool,
    compression: Compression,
    delivery_timeout: Duration,
    throttled_until: Option<Instant>,
    leader: (LeaderEpoch, BrokerId),
    batches: VecDeque<Batch>,
    next_place: u64,
    next_serial: u64,
    /// For the next batch to be numbered.
    origin: Origin,
    /// The broker knows this epoch. Until then it might accept a second batch after refusing the first.
    established: bool,
    /// A numbered batch has failed, so the next to be numbered begins a new epoch.
    broken: bool,
    /// The broker lacks what comes before the oldest batch, so none here can be stored under its present sequence.
    gap: bool,
    failures: u32,
    retry_at: Option<Instant>,
    obstacle: Option<Error>,
}

impl Lane {
    pub fn new(config: &ProducerConfig) -> Self {
        Self {
            acks: config.acks,
            idempotent: config.idempotent,
            transactional: config.transactional_id.is_some(),
            compression: config.compression,
            delivery_timeout: config.delivery_timeout,
            throttled_until: None,
            leader: (LeaderEpoch::NONE, BrokerId::NONE),
            batches: VecDeque::new(),
            next_place: 0,
            next_serial: 0,
            origin: Origin::NONE,
            established: false,
            broken: config.idempotent,
            gap: false,
            failures: 0,
            retry_at: None,
            obstacle: None,
        }
    }

    pub fn expiry(&self, ticket: Ticket) -> Instant {
        self.throttled_until.map_or(ticket.began, |until| until.max(ticket.began)) + self.delivery_timeout
    }

    /// A quota is to slow a producer and not to fail it, so the timeout begins again unless something else is wrong.
    pub fn handle_throttle(&mut self, until: Instant) {
        if self.obstacle().is_none() {
            self.throttled_until = Some(until);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.batches.is_empty()
    }

    /// Why the last attempt failed, unless one has succeeded since.
    pub fn obstacle(&self) -> Option<&Error> {
        self.obstacle.as_ref()
    }

    /// The old leader may never answer, so everything goes again at once. Its late answers still count.
    pub fn handle_leader(&mut self, epoch: LeaderEpoch, leader: BrokerId) {
        if epoch >= self.leader.0 && (epoch, leader) != self.leader {
            self.leader = (epoch, leader);
            self.batches.iter_mut().for_each(|batch| batch.awaited = None);
            (self.failures, self.retry_at, self.gap) = (0, None, false);
        }
    }

    pub fn handle_answer(&mut self, attempt: Attempt, answer: Answer, now: Instant, outcomes: &mut Vec<Outcome>) {
        let Some(index) = self.batches.iter().position(|batch| batch.place == attempt.place) else { return };
        let batch = &mut self.batches[index];
        batch.unanswered -= 1;
        let awaited = batch.awaited.take_if(|serial| *serial == attempt.serial).is_some();
        match answer {
            Answer::Stored(base_offset) => {
                self.established |= batch.numbered;
                if index == 0 {
                    (self.failures, self.retry_at, self.gap, self.obstacle) = (0, None, false, None);
                }
                self.finish(index, Ok(base_offset), outcomes);
            }
            Answer::Failed { cause, maybe_written } => {
                batch.doubted |= maybe_written;
                let out_of_order = cause.code() == Some(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
                if !awaited {
                    // The attempt that replaced this one decides.
                } else if (out_of_order && !(self.transactional && attempt.first)) || cause.is_retriable() {
                    self.gap |= out_of_order && attempt.first;
                    if index == 0 || self.failures == 0 {
                        self.failures += 1;
                        (self.retry_at, self.obstacle) = (Some(now + backoff(self.failures)), Some(cause));
                    }
                } else {
                    self.fail(index, cause, outcomes);
                }
            }
        }
        self.close_gap(outcomes);
    }

    /// Fails the batches whose time is up, and tells when to look again.
    pub fn handle_tick(
        &mut self,
        now: Instant,
        cause: impl Fn(&Self) -> Error,
        outcomes: &mut Vec<Outcome>,
    ) -> Option<Instant> {
        while self.batches.front().is_some_and(|batch| self.expiry(batch.ticket) <= now) {
            self.fail(0, cause(self), outcomes);
        }
        self.close_gap(outcomes);
        self.retry_at.take_if(|at| *at <= now);
        let expiry = self.batches.front().map(|batch| self.expiry(batch.ticket));
        expiry.into_iter().chain(self.retry_at).min()
    }

    pub fn fail_all(&mut self, cause: &Error, outcomes: &mut Vec<Outcome>) {
        while !self.is_idle() {
            self.fail(0, cause.clone(), outcomes);
        }
    }

    /// What the lane can do next. It begins a new epoch if one is due.
    pub fn poll(&mut self, identity: Option<Identity>) -> Readiness {
        let in_flight = self.batches.iter().any(|batch| batch.awaited.is_some());
        let one_at_a_time = !self.idempotent || !self.established || self.failures > 0;
        if self.retry_at.is_some() || (in_flight && (one_at_a_time || self.gap)) {
            return Readiness::Blocked;
        }
        self.broken |= self.transactional && identity != Some((self.origin.producer_id, self.origin.producer_epoch));
        if self.broken && !self.batches.iter().any(|batch| batch.numbered) && !self.begin_epoch(identity) {
            return if self.transactional { Readiness::Blocked } else { Readiness::NeedsIdentity };
        }
        let oldest = self.batches.front().map_or(self.next_place, |batch| batch.place);
        match self.batches.iter().find(|batch| batch.awaited.is_none()) {
            Some(batch) if batch.numbered || !self.broken => Readiness::Resend,
            None if !self.broken && self.next_place - oldest < WINDOW => Readiness::Room,
            _ => Readiness::Blocked,
        }
    }

    /// This is where a batch is compressed and gets its checksum.
    fn admit(&mut self, Unsent { ticket, mut builder, .. }: Unsent) {
        if self.transactional {
            builder.set_transactional();
        }
        let records = builder.record_count();
        let bytes = builder.finish(self.compression, self.number(records)).freeze();
        let place = self.next_place;
        self.next_place += 1;
        let batch =
            Batch { ticket, place, bytes, records, numbered: true, awaited: None, unanswered: 0, doubted: false };
        self.batches.push_back(batch);
    }

    /// The size of the batch that `attempt` would send.
    pub fn next_bytes(&self) -> usize {
        self.batches.iter().find(|batch| batch.awaited.is_none()).map_or(0, |batch| batch.bytes.len())
    }

    /// Sends a new batch after `Readiness::Room`, or the oldest that is not in flight after `Readiness::Resend`.
    pub fn attempt(&mut self, new: Option<Unsent>) -> (Attempt, Bytes) {
        if let Some(unsent) = new {
            self.admit(unsent);
        }
        let index =
            self.batches.iter().position(|batch| batch.awaited.is_none()).expect("the lane has a batch to send");
        if !self.batches[index].numbered {
            let mut bytes = BytesMut::from(std::mem::take(&mut self.batches[index].bytes));
            seal(&mut bytes, self.number(self.batches[index].records));
            (self.batches[index].bytes, self.batches[index].numbered) = (bytes.freeze(), true);
        }
        self.next_serial += 1;
        let batch = &mut self.batches[index];
        batch.awaited = Some(self.next_serial);
        batch.unanswered += 1;
        (Attempt { place: batch.place, serial: self.next_serial, first: index == 0 }, batch.bytes.clone())
    }

    fn number(&mut self, records: i32) -> Origin {
        let origin = self.origin;
        if self.idempotent {
            self.origin.base_sequence = sequence_after(origin.base_sequence, records);
        }
        origin
    }

    /// A broker accepts a higher epoch at sequence 0, and from then on refuses stragglers from the old one.
    fn begin_epoch(&mut self, identity: Option<Identity>) -> bool {
        let Origin { producer_id, producer_epoch, .. } = self.origin;
        let (producer_id, producer_epoch) = match identity {
            Some(fresh) if fresh.0 != producer_id => fresh,
            Some(fresh) if self.transactional && fresh.1 != producer_epoch => fresh,
            Some(_) if !self.transactional && producer_epoch.0 < i16::MAX => (producer_id, producer_epoch.next()),
            _ => return false,
        };
        self.origin = Origin { producer_id, producer_epoch, base_sequence: 0 };
        (self.broken, self.established) = (false, false);
        true
    }

    /// Once the answers are in, frees the batches behind a gap to be numbered again.
    fn close_gap(&mut self, outcomes: &mut Vec<Outcome>) {
        if !self.gap || self.batches.iter().any(|batch| batch.awaited.is_some()) {
            return;
        }
        // A lost attempt could still arrive, along with what fills the gap, and a new number would store it twice.
        // Under acks=1 a gap means that a change of leader lost records, and those attempts went with the old leader.
        while let Some(index) = self.batches.iter().position(|batch| self.acks == Acks::All && batch.maybe_written()) {
            let cause = ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER.because("an earlier batch for the partition failed");
            self.fail(index, cause.into(), outcomes);
        }
        self.batches.iter_mut().for_each(|batch| batch.numbered = false);
        (self.gap, self.broken) = (false, self.idempotent);
    }

    fn fail(&mut self, index: usize, cause: Error, outcomes: &mut Vec<Outcome>) {
        let batch = &self.batches[index];
        self.broken |= self.idempotent && batch.numbered;
        let error = if batch.maybe_written() { SendError::Unknown(cause) } else { SendError::NotWritten(cause) };
        self.finish(index, Err(error), outcomes);
    }

    fn finish(&mut self, index: usize, base_offset: Result<Offset, SendError>, outcomes: &mut Vec<Outcome>) {
        let finished = self.batches.remove(index);
        outcomes.extend(finished.map(|Batch { ticket, bytes, .. }| Outcome { ticket, base_offset, bytes }));
    }
}
