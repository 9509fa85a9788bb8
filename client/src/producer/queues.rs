//! Records on their way into batches, and the account of every batch until it has an outcome.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use millrace_wire::batch::{BatchBuilder, HEADER_BYTES};
use millrace_wire::{BrokerId, ErrorCode, Offset, PartitionId, TopicId, TopicState};
use rustc_hash::FxHashMap;

use super::delivery::Receipt;
use super::transaction::Transaction;
use super::{Delivery, Partitioner, ProducerConfig, Record, partition_for_key};
use crate::{Error, SendError};

/// Rises with each batch that a producer begins.
pub(super) type BatchId = u64;

/// What identifies a batch and its share of memory, from its first record to its outcome.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub id: BatchId,
    pub began: Instant,
    pub bytes: usize,
}

/// A batch that has not been sent, and may still take records.
pub(super) struct Unsent {
    pub ticket: Ticket,
    pub builder: BatchBuilder,
    receipt: Arc<Receipt>,
    /// The round robin has moved on from it.
    full: bool,
}

/// The end of a batch.
pub(super) struct Outcome {
    pub ticket: Ticket,
    pub base_offset: Result<Offset, SendError>,
    /// Its buffer, for reuse.
    pub bytes: Bytes,
}

#[derive(Debug, PartialEq)]
pub(super) enum Blocked {
    UnknownTopic,
    Memory,
    ForGood(Error),
}

#[derive(Default)]
struct Queue {
    /// All but the last are full.
    batches: VecDeque<Unsent>,
    /// The size of the previous batch, which predicts the next.
    last_bytes: usize,
    online: bool,
}

struct Topic {
    queues: Vec<Queue>,
    batch_bytes: usize,
    /// The partition whose turn it is in the round robin.
    turn: usize,
}

pub(super) struct Queues {
    config: ProducerConfig,
    first_turn: usize,
    ids: FxHashMap<String, TopicId>,
    topics: FxHashMap<TopicId, Topic>,
    unsettled: BTreeMap<BatchId, Arc<Receipt>>,
    next_batch: BatchId,
    /// Batches before this one do not linger.
    flush_before: BatchId,
    used_bytes: usize,
    /// Full-size buffers, kept because faulting in fresh pages costs more than filling them.
    spare: Vec<BytesMut>,
    failure: Option<SendError>,
    closed: bool,
    /// None without a transactional id.
    pub transaction: Option<Transaction>,
}

impl Queues {
    /// `first_turn` keeps short-lived producers from all starting on one partition.
    pub fn new(config: ProducerConfig, first_turn: usize, transaction: Option<Transaction>) -> Self {
        Self {
            config,
            first_turn,
            ids: FxHashMap::default(),
            topics: FxHashMap::default(),
            unsettled: BTreeMap::new(),
            next_batch: 0,
            flush_before: 0,
            used_bytes: 0,
            spare: Vec::new(),
            failure: None,
            closed: false,
            transaction,
        }
    }

    /// Copies a record into a batch, and tells whether it began a new one. Only then is the clock read.
    pub fn push(
        &mut self,
        record: &Record<'_>,
        timestamp: i64,
        now: impl FnOnce() -> Instant,
    ) -> Result<(Delivery, bool), Blocked> {
        let bound = BatchBuilder::record_bound(record.key, record.value, record.headers);
        if self.closed {
            return Err(Blocked::ForGood(Error::Closed));
        } else if let Some(Err(cause)) = self.transaction.as_ref().map(Transaction::admits_records) {
            return Err(Blocked::ForGood(cause));
        } else if bound > self.config.max_record_bytes() {
            let fault = format!("a record of {bound} bytes exceeds the producer's {}", self.config.max_record_bytes());
            return Err(Blocked::ForGood(ErrorCode::MESSAGE_TOO_LARGE.because(fault).into()));
        } else if self.used_bytes + HEADER_BYTES + bound > self.config.memory_bytes {
            // No record can join the batches that linger, so they may as well go.
            self.flush_before = self.next_batch;
            return Err(Blocked::Memory);
        }
        let topic = self.ids.get(record.topic).and_then(|id| self.topics.get_mut(id)).ok_or(Blocked::UnknownTopic)?;
        let (count, batch_bytes) = (topic.queues.len(), topic.batch_bytes);
        let index = topic.choose(record, bound, &self.config.partitioner);
        let queue = usize::try_from(index).ok().and_then(|index| topic.queues.get_mut(index));
        let queue = queue.ok_or_else(|| Blocked::ForGood(Error::no_partition(record.topic, index, count)))?;

        let begins = !queue.has_room(bound, batch_bytes);
        if begins {
            let expected = 2 * queue.batches.back().map_or(queue.last_bytes, |full| full.builder.size());
            let buffer = match expected >= self.config.batch_bytes / 2 {
                true => self.spare.pop().unwrap_or_else(|| BytesMut::with_capacity(self.config.batch_bytes)),
                false => BytesMut::with_capacity(expected.max(HEADER_BYTES + bound)),
            };
            let (ticket, receipt) = (Ticket { id: self.next_batch, began: now(), bytes: 0 }, Receipt::new(index));
            self.next_batch += 1;
            self.transaction.iter_mut().for_each(Transaction::note_batch);
            self.unsettled.insert(ticket.id, receipt.clone());
            queue.batches.push_back(Unsent {
                ticket,
                builder: BatchBuilder::with_buffer(buffer),
                receipt,
                full: false,
            });
        }
        let batch = queue.batches.back_mut().expect("a batch has room or was just begun");
        let delivery = Delivery::new(batch.receipt.clone(), batch.builder.record_count());
        batch.builder.push(timestamp, record.key, record.value, record.headers);
        self.used_bytes += batch.builder.size() - batch.ticket.bytes;
        batch.ticket.bytes = batch.builder.size();
        Ok((delivery, begins))
    }

    /// A partition's oldest unsent batch, and whether it is full.
    pub fn peek(&self, partition: PartitionId) -> Option<(Ticket, bool)> {
        let topic = self.topics.get(&partition.topic)?;
        let batches = &topic.queues.get(partition.index as usize)?.batches;
        let &Unsent { ticket, full, .. } = batches.front()?;
        Some((ticket, full || batches.len() > 1 || ticket.bytes >= topic.batch_bytes))
    }

    pub fn pop(&mut self, partition: PartitionId) -> Option<Unsent> {
        let (topic, index) = (self.topics.get_mut(&partition.topic)?, partition.index as usize);
        let queue = topic.queues.get_mut(index)?;
        let batch = queue.batches.pop_front()?;
        queue.last_bytes = batch.builder.size();
        if matches!(self.config.partitioner, Partitioner::ByBatch) && topic.turn == index && queue.batches.is_empty() {
            topic.pass_turn(|queue| queue.online && queue.batches.is_empty());
        }
        Some(batch)
    }

    /// When a batch that is not full has lingered long enough.
    pub fn due(&self, ticket: Ticket) -> Instant {
        if self.closed || ticket.id < self.flush_before { ticket.began } else { ticket.began + self.config.linger }
    }

    pub fn settle(&mut self, Outcome { ticket, base_offset, bytes }: Outcome) {
        self.used_bytes -= ticket.bytes;
        if let Err(error) = &base_offset {
            self.failure.get_or_insert_with(|| error.clone());
            self.fail_transaction(error.cause());
        }
        if let Some(receipt) = self.unsettled.remove(&ticket.id) {
            receipt.resolve(base_offset);
        }
        if let Ok(buffer) = bytes.try_into_mut()
            && buffer.capacity() == self.config.batch_bytes
            && self.used_bytes + (self.spare.len() + 1) * buffer.capacity() <= self.config.memory_bytes
        {
            self.spare.push(buffer);
        }
    }

    /// Fails a partition's unsent batches, oldest first, for as long as `cause` gives a reason.
    pub fn fail_unsent(&mut self, partition: PartitionId, cause: impl Fn(Ticket) -> Option<Error>) {
        while let Some((ticket, _)) = self.peek(partition)
            && let Some(cause) = cause(ticket)
        {
            self.pop(partition);
            self.settle(Outcome { ticket, base_offset: Err(SendError::NotWritten(cause)), bytes: Bytes::new() });
        }
    }

    pub fn update_topic(&mut self, state: &TopicState) {
        if state.partitions.is_empty() {
            return;
        }
        self.ids.insert(state.name.clone(), state.id);
        let turn = self.first_turn % state.partitions.len();
        let topic = self.topics.entry(state.id).or_insert(Topic { queues: Vec::new(), batch_bytes: 0, turn });
        let limit = state.settings.iter().find(|setting| setting.name == "max.message.bytes");
        let limit = limit.and_then(|setting| setting.value.parse().ok());
        topic.batch_bytes = self.config.batch_bytes.min(limit.unwrap_or(usize::MAX));
        topic.queues.resize_with(topic.queues.len().max(state.partitions.len()), Queue::default);
        for (queue, partition) in topic.queues.iter_mut().zip(&state.partitions) {
            queue.online = partition.leader != BrokerId::NONE;
        }
    }

    /// Forgets the topics that `keep` rejects, whose unsent batches must have been failed.
    pub fn retain_topics(&mut self, keep: impl Fn(&str, TopicId) -> bool) {
        self.ids.retain(|name, id| keep(name, *id) || self.topics.remove(id).is_none());
    }

    /// Ends the lingering of every batch so far, and returns a delivery from each that has no outcome yet.
    pub fn flush(&mut self) -> Vec<Delivery> {
        self.flush_before = self.next_batch;
        self.unsettled.values().map(|receipt| Delivery::new(receipt.clone(), 0)).collect()
    }

    pub fn fail_transaction(&mut self, cause: &Error) {
        self.transaction.iter_mut().for_each(|transaction| transaction.fail(cause));
    }

    /// Why the batches that have no outcome yet, if there are any, need not be sent.
    pub fn doom(&self) -> Option<Error> {
        self.transaction.as_ref().filter(|_| !self.unsettled.is_empty())?.doom()
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    pub fn take_failure(&mut self) -> Option<SendError> {
        self.failure.take()
    }

    pub fn close(&mut self) {
        self.closed = true;
    }

    pub fn is_finished(&self) -> bool {
        self.closed && self.unsettled.is_empty()
    }

    /// Leaves nobody waiting on a driver that has gone.
    pub fn abort(&mut self) {
        self.closed = true;
        self.fail_transaction(&Error::Closed);
        for receipt in std::mem::take(&mut self.unsettled).into_values() {
            receipt.resolve(Err(self.failure.get_or_insert(SendError::Unknown(Error::Closed)).clone()));
        }
    }
}

impl Queue {
    fn has_room(&self, record_bytes: usize, batch_bytes: usize) -> bool {
        self.batches.back().is_some_and(|batch| batch.builder.size() + record_bytes <= batch_bytes)
    }
}

impl Topic {
    fn choose(&mut self, record: &Record<'_>, record_bytes: usize, partitioner: &Partitioner) -> i32 {
        match (record.partition, partitioner, record.key) {
            (Some(given), ..) => return given,
            (_, Partitioner::Custom(choose), _) => return choose(record, self.queues.len()),
            (.., Some(key)) => return partition_for_key(key, self.queues.len()),
            (_, Partitioner::ByRecord, None) => self.pass_turn(|queue| queue.online),
            (_, Partitioner::ByBatch, None) => {
                let queue = &self.queues[self.turn];
                let full = !queue.batches.is_empty() && !queue.has_room(record_bytes, self.batch_bytes);
                if full || !queue.online {
                    if let Some(batch) = self.queues[self.turn].batches.back_mut() {
                        batch.full = true;
                    }
                    let shortest =
                        self.queues.iter().filter(|queue| queue.online).map(|queue| queue.batches.len()).min();
                    self.pass_turn(|queue| queue.online && Some(queue.batches.len()) == shortest);
                }
            }
        }
        self.turn as i32
    }

    /// Moves to the next partition that is `fit`, or just to the next if none is.
    fn pass_turn(&mut self, fit: impl Fn(&Queue) -> bool) {
        let count = self.queues.len();
        let step = (1..=count).find(|step| fit(&self.queues[(self.turn + step) % count]));
        self.turn = (self.turn + step.unwrap_or(1)) % count;
    }
}
