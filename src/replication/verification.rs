//! The first batch of a transaction waits at the leader until the coordinator vouches that it will send a marker here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_wire::batch::BatchHeader;
use millrace_wire::client::Acks;
use millrace_wire::{ErrorCode, PartitionId, ProducerEpoch, ProducerId, Refusal};

use super::replicas::{Replica, Role};
use super::sequence::{Verdict, judge};
use super::transaction::{Guard, awaits_marker};
use super::{Append, Output, ReplicaLog, Replicas, Writer};

/// Clients have five in flight.
pub(super) const MAX_PARKED_BATCHES: usize = 16;
const MAX_PARKED_PRODUCERS: usize = 10_000;
/// A client that is refused tries again, and so does the leader.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(5);

/// A question for a transaction's coordinator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verification {
    pub ticket: u64,
    pub partition: PartitionId,
    pub topic: Arc<str>,
    pub transactional_id: Arc<str>,
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    /// Add the partition to the transaction, rather than check that it is there.
    pub add: bool,
    /// An answer is not needed after this.
    pub deadline: Instant,
}

/// One partition's waiting batches. They end with the leader epoch.
#[derive(Debug, Default)]
pub(super) struct Parked(BTreeMap<ProducerId, Queue>);

/// One producer's batches, in the order of their arrival. The question is about the first.
#[derive(Debug)]
struct Queue {
    batches: Vec<Append>,
    epoch: ProducerEpoch,
    ticket: u64,
    guard: Guard,
    deadline: Instant,
    is_verified: bool,
}

impl Parked {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn into_batches(self) -> impl Iterator<Item = Append> {
        self.0.into_values().flat_map(|queue| queue.batches)
    }
}

/// Every client retries this code, and none takes it as a reason to look for another leader or coordinator.
fn try_again(cause: &str) -> Refusal {
    ErrorCode::NOT_ENOUGH_REPLICAS.because(format!("cannot yet verify the transaction: {cause}"))
}

/// A coordinator's refusal, as a producer's client understands it.
fn for_producer(refusal: Refusal, add: bool) -> Refusal {
    match refusal.code {
        ErrorCode::PRODUCER_FENCED => ErrorCode::INVALID_PRODUCER_EPOCH.because(refusal.message),
        ErrorCode::CONCURRENT_TRANSACTIONS if add => refusal,
        code if code.is_retriable() => try_again(&refusal.message),
        _ => refusal,
    }
}

impl<L: ReplicaLog> Replicas<L> {
    /// Gives the batch back if it need not wait, which includes any that is bound to be refused.
    pub(super) fn park(&mut self, append: Append, now: Instant) -> Option<Append> {
        let (Writer::Transactional { id, add }, partition) = (&append.writer, append.partition) else {
            return Some(append);
        };
        let (Ok(header), Some(Replica { topic, state, log, role: Role::Leader(leadership), .. })) =
            (BatchHeader::parse(&append.batch), self.replicas.get_mut(&partition))
        else {
            return Some(append);
        };
        let (BatchHeader { producer_id, producer_epoch, .. }, Parked(queues)) = (header, &mut leadership.parked);
        let has_room = queues.len() < MAX_PARKED_PRODUCERS;
        if let Some(queue) = queues.get_mut(&producer_id) {
            if queue.batches.len() < MAX_PARKED_BATCHES {
                queue.deadline = queue.deadline.min(append.deadline);
                queue.batches.push(append);
            } else {
                self.handle_shed(&append, try_again("too many of its batches are waiting"));
            }
            return None;
        }

        let (known, start) =
            (log.producer(producer_id), self.refused.must_start_at(partition, &header, log.end_offset()));
        let begins = header.is_transactional()
            && !header.is_control()
            && !known.as_ref().is_some_and(|entry| entry.is_open_in(producer_epoch));
        if !begins
            || producer_id.0 < 0
            || append.acks != Acks::All
            || judge(&header, known.as_ref(), start) != Ok(Verdict::New)
        {
            return Some(append);
        }
        if !has_room {
            self.handle_shed(&append, try_again("too many producers are waiting"));
            return None;
        }
        self.verifications_begun += 1;
        let (ticket, deadline) = (self.verifications_begun, append.deadline.min(now + MAX_WAIT));
        let (topic, transactional_id, add) = (topic.clone(), id.clone(), *add);
        let guard = Guard::new(state.leader_epoch, log.end_offset(), add);
        let queue = Queue { batches: vec![append], epoch: producer_epoch, ticket, guard, deadline, is_verified: false };
        queues.insert(producer_id, queue);
        self.unsettled.insert(partition);
        let asked =
            Verification { ticket, partition, topic, transactional_id, producer_id, producer_epoch, add, deadline };
        self.outputs.push_back(Output::Verify(asked));
        None
    }

    /// The coordinator's answer. A late or repeated one is ignored.
    pub fn handle_verified(&mut self, asked: &Verification, answer: Result<(), Refusal>, now: Instant) {
        let Verification { ticket, partition, producer_id, add, .. } = *asked;
        let Some((Parked(queues), _)) = self.parked(partition) else { return };
        let Some(queue) = queues.get_mut(&producer_id).filter(|queue| queue.ticket == ticket) else { return };
        let Err(refusal) = answer else {
            queue.is_verified = true;
            return self.release(partition, producer_id, now);
        };
        let (epoch, refusal) = (Some(queue.epoch), for_producer(refusal, add));
        for append in queues.remove(&producer_id).into_iter().flat_map(|queue| queue.batches) {
            if BatchHeader::parse(&append.batch).ok().map(|header| header.producer_epoch) == epoch {
                self.handle_shed(&append, refusal.clone());
            } else {
                self.handle_append(append, now);
            }
        }
    }

    /// Lets a producer's batches go on, if nothing holds them any more. Those whose guard has failed start over.
    pub(super) fn release(&mut self, partition: PartitionId, producer: ProducerId, now: Instant) {
        let Some((Parked(queues), log)) = self.parked(partition) else { return };
        let Some(queue) = queues.get(&producer).filter(|queue| queue.is_verified) else { return };
        let known = log.producer(producer);
        if awaits_marker(queue.epoch, known.as_ref()) {
            return;
        }
        let holds = queue.guard.holds(known.as_ref());
        let mut batches = queues.remove(&producer).into_iter().flat_map(|queue| queue.batches);
        if holds && let Some(first) = batches.next() {
            self.take(first, true, now);
        }
        batches.for_each(|append| self.handle_append(append, now));
    }

    pub(super) fn expire_parked(&mut self, partition: PartitionId, now: Instant) {
        let Some((Parked(queues), _)) = self.parked(partition) else { return };
        let expired: Vec<_> = queues.extract_if(.., |_, queue| queue.deadline <= now).collect();
        for (_, Queue { batches, is_verified, .. }) in expired {
            let cause =
                if is_verified { "the one before it has not ended" } else { "its coordinator has not answered" };
            batches.iter().for_each(|append| self.handle_shed(append, try_again(cause)));
        }
    }

    fn parked(&mut self, partition: PartitionId) -> Option<(&mut Parked, &L)> {
        let Replica { log, role: Role::Leader(leadership), .. } = self.replicas.get_mut(&partition)? else {
            return None;
        };
        Some((&mut leadership.parked, log))
    }
}
