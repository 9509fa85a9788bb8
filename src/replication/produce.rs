//! A producer's batch, from its arrival at the leader to its answer.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::BytesMut;
use millrace_wire::batch::{self, BatchHeader};
use millrace_wire::client::Acks;
use millrace_wire::{ErrorCode, Offset, PartitionId, Refusal};

use super::disk::needs_room;
use super::replicas::{Replica, Replicas, Role, min_isr};
use super::sequence::{RefusedSequences, Verdict, judge};
use super::transaction::{Guard, check_client, check_marker};
use super::{Output, ProduceError, ReplicaLog};

/// Who offers a batch, which decides what it may be.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Writer {
    /// Anyone who names no transaction.
    #[default]
    Client,
    /// With `add`, the leader adds its partition to the transaction. Otherwise the client must have done so.
    Transactional { id: Arc<str>, add: bool },
    /// A group coordinator, with offsets of a transaction that it has verified. They have no sequence.
    Guarded(Guard),
    /// A transaction coordinator, with a marker. See [`super::Ending::bumped`].
    Coordinator { bumped: bool },
}

impl Writer {
    pub fn of_client(transactional_id: Option<&str>, add: bool) -> Self {
        transactional_id.map_or(Self::Client, |id| Self::Transactional { id: id.into(), add })
    }
}

/// One batch from a client, not yet checked. Exactly one `Output::Produced` answers it, under `Acks::None` too.
#[derive(Debug)]
pub struct Append {
    pub token: u64,
    pub partition: PartitionId,
    pub batch: BytesMut,
    pub acks: Acks,
    pub deadline: Instant,
    /// When it arrived, in milliseconds since 1970.
    pub clock_ms: i64,
    pub writer: Writer,
}

#[derive(Debug)]
struct Waiter {
    token: u64,
    base_offset: Offset,
    next_offset: Offset,
    deadline: Instant,
    /// The batch, if none of its producer's was committed: a truncation could then leave no trace of that producer.
    newcomer: Option<Box<BatchHeader>>,
}

/// Batches in the log that await their answers, in offset order. They end with the leader epoch.
#[derive(Debug, Default)]
pub(super) struct Waiters {
    for_disk: VecDeque<Waiter>,
    for_commit: VecDeque<Waiter>,
}

impl Waiter {
    fn fail(&self, partition: PartitionId, refusal: Refusal, refused: &mut RefusedSequences) -> Output {
        self.newcomer.iter().for_each(|header| refused.note(partition, header));
        Output::Produced { token: self.token, partition, result: Err(ProduceError { refusal, maybe_written: true }) }
    }
}

impl Waiters {
    pub fn is_empty(&self) -> bool {
        self.for_disk.is_empty() && self.for_commit.is_empty()
    }

    fn add(&mut self, acks: Acks, waiter: Waiter) {
        let queue = if acks == Acks::All { &mut self.for_commit } else { &mut self.for_disk };
        queue.insert(queue.partition_point(|earlier| earlier.next_offset <= waiter.next_offset), waiter);
    }

    pub fn complete(&mut self, partition: PartitionId, durable: Offset, committed: Offset, out: &mut VecDeque<Output>) {
        for (queue, reached) in [(&mut self.for_disk, durable), (&mut self.for_commit, committed)] {
            while let Some(done) = queue.pop_front_if(|waiter| waiter.next_offset <= reached) {
                out.push_back(Output::Produced { token: done.token, partition, result: Ok(done.base_offset) });
            }
        }
    }

    /// Batches that our own disk has yet to store stay: they hold the memory that stops clients from outrunning it.
    pub fn expire(
        &mut self,
        partition: PartitionId,
        durable: Offset,
        now: Instant,
        refused: &mut RefusedSequences,
        out: &mut VecDeque<Output>,
    ) {
        let cause = "the in-sync replicas did not all store the batch within the request's timeout";
        self.for_commit.retain(|waiter| {
            let expired = waiter.deadline <= now && waiter.next_offset <= durable;
            out.extend(expired.then(|| waiter.fail(partition, ErrorCode::REQUEST_TIMED_OUT.because(cause), refused)));
            !expired
        });
    }

    pub fn fail_uncommittable(
        &mut self,
        partition: PartitionId,
        refused: &mut RefusedSequences,
        out: &mut VecDeque<Output>,
    ) {
        let (code, cause) = (ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND, "the ISR fell below min.insync.replicas");
        out.extend(self.for_commit.drain(..).map(|waiter| waiter.fail(partition, code.because(cause), refused)));
    }

    pub fn fail_all(
        &mut self,
        partition: PartitionId,
        refusal: &Refusal,
        refused: &mut RefusedSequences,
        out: &mut VecDeque<Output>,
    ) {
        let waiters = self.for_disk.drain(..).chain(self.for_commit.drain(..));
        out.extend(waiters.map(|waiter| waiter.fail(partition, refusal.clone(), refused)));
    }
}

impl<L: ReplicaLog> Replicas<L> {
    pub fn handle_append(&mut self, append: Append, now: Instant) {
        if let Some(append) = self.park(append, now) {
            self.take(append, false, now);
        }
    }

    /// `is_verified` if the transaction's coordinator vouches for the batch, and no marker has come since.
    pub(super) fn take(&mut self, append: Append, is_verified: bool, now: Instant) {
        let (token, partition) = (append.token, append.partition);
        let claimed = BatchHeader::parse(&append.batch).ok();
        match self.append(append, is_verified, now) {
            Ok(()) => {
                self.unsettled.insert(partition);
                self.offer(partition);
                if let Some(marker) = claimed.filter(BatchHeader::is_control) {
                    self.release(partition, marker.producer_id, now);
                }
            }
            Err(refusal) => self.refuse(token, partition, claimed, refusal),
        }
    }

    /// Answers a batch with a passing refusal, without looking into it.
    pub fn handle_shed(&mut self, append: &Append, refusal: Refusal) {
        self.refuse(append.token, append.partition, BatchHeader::parse(&append.batch).ok(), refusal);
    }

    fn refuse(&mut self, token: u64, partition: PartitionId, claimed: Option<BatchHeader>, refusal: Refusal) {
        if let Some(header) = claimed.filter(|header| header.producer_id.0 >= 0 && refusal.code.is_retriable()) {
            self.refused.note(partition, &header);
        }
        let result = Err(ProduceError { refusal, maybe_written: false });
        self.outputs.push_back(Output::Produced { token, partition, result });
    }

    /// The start of a partition's log, and whether its leader puts its own time on records.
    pub fn produce_facts(&self, id: PartitionId) -> Option<(Offset, bool)> {
        self.replicas.get(&id).map(|replica| (replica.log.start_offset(), replica.settings.log_append_time))
    }

    /// The broker has refused a batch for a passing reason, without handing it to `handle_append`.
    pub fn handle_unrouted(&mut self, partition: PartitionId, header: &BatchHeader) {
        self.refused.note(partition, header);
    }

    fn append(&mut self, append: Append, is_verified: bool, now: Instant) -> Result<(), Refusal> {
        let Append { token, partition, mut batch, acks, deadline, clock_ms, writer } = append;
        // Until a marker is stored nobody can read on, so no limit of the topic or the disk applies to it.
        let is_marker = matches!(writer, Writer::Coordinator { .. });
        // Without a lease another broker may lead by now. Only followers could tell us, and only acks=all asks them.
        let has_lease = self.has_lease(now);
        let trusted = acks == Acks::All || has_lease;
        let Some(Replica { topic, settings, state, log, role: Role::Leader(leadership), .. }) =
            self.replicas.get_mut(&partition).filter(|_| trusted)
        else {
            let cause = format!("broker {} does not lead partition {}, or cannot be sure", self.me, partition.index);
            return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER.because(cause));
        };
        if batch.len() > settings.max_message_bytes && !is_marker {
            let (bytes, limit) = (batch.len(), settings.max_message_bytes);
            let cause = format!("a batch of {bytes} bytes exceeds the max.message.bytes of {topic}, which is {limit}");
            return Err(ErrorCode::MESSAGE_TOO_LARGE.because(cause));
        }
        if self.disk_full && needs_room(topic) && !is_marker {
            let cause = format!("the disk of broker {} is full: delete records or topics, or add space", self.me);
            return Err(ErrorCode::KAFKA_STORAGE_ERROR.because(cause));
        }
        let (in_sync, min_isr) = (state.isr.len(), min_isr(settings, state));
        if acks == Acks::All && in_sync < min_isr {
            let name = format!("{topic}-{}", state.index);
            let cause = format!("{name} has {in_sync} replicas in sync, and min.insync.replicas is {min_isr}");
            return Err(ErrorCode::NOT_ENOUGH_REPLICAS.because(cause));
        }
        let is_client = matches!(writer, Writer::Client | Writer::Transactional { .. });
        let header = match is_client {
            true => batch::validate(&mut batch, settings.rules(clock_ms))?,
            false => BatchHeader::parse_whole(&batch)?,
        };

        let (mut verdict, mut newcomer) = (Verdict::New, None);
        if let Writer::Coordinator { bumped } = writer {
            batch =
                check_marker(&batch, bumped, log.producer(header.producer_id).as_ref())?.batch(header.max_timestamp);
        } else if let Writer::Guarded(guard) = writer {
            guard.check(&header, state.leader_epoch, log.producer(header.producer_id).as_ref())?;
        } else if header.producer_id.0 >= 0 {
            let known = log.producer(header.producer_id);
            if known.is_none() && !log.has_room_for_producer(clock_ms) {
                let cause = format!("{topic}-{} has too many idempotent producers: reuse them", state.index);
                return Err(ErrorCode::THROTTLING_QUOTA_EXCEEDED.because(cause));
            }
            let start = self.refused.must_start_at(partition, &header, log.end_offset());
            // What looks like a gap may be stored by our successor, and a producer that believed in it would give up.
            let unsure = |refusal: Refusal| ErrorCode::NOT_LEADER_OR_FOLLOWER.because(refusal.message);
            verdict = judge(&header, known.as_ref(), start).map_err(|it| if has_lease { it } else { unsure(it) })?;
            if verdict == Verdict::New {
                check_client(&header, &writer, acks, known.as_ref(), is_verified)?;
            }
            self.refused.forget(partition, &header);
            let oldest = known.as_ref().and_then(|entry| entry.batches.first());
            newcomer = oldest.is_none_or(|batch| batch.next_offset > log.high_watermark()).then(|| Box::new(header));
        }
        let (base_offset, next_offset) = match verdict {
            Verdict::Retry(stored) => (stored.base_offset, stored.next_offset),
            Verdict::New => {
                let base_offset = log.end_offset();
                if settings.log_append_time {
                    batch::stamp_append_time(&mut batch, clock_ms);
                }
                batch::stamp(&mut batch, base_offset, state.leader_epoch);
                self.appended_bytes += batch.len() as u64;
                log.append(batch.freeze());
                (base_offset, log.end_offset())
            }
        };
        leadership.waiters.add(acks, Waiter { token, base_offset, next_offset, deadline, newcomer });
        leadership.waiters.complete(partition, log.durable_offset(), log.high_watermark(), &mut self.outputs);
        Ok(())
    }
}
