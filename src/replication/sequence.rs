//! Whether an idempotent producer's batch is new, a retry, or out of order.

use millrace_wire::batch::{BatchHeader, sequence_after};
use millrace_wire::{ErrorCode, Offset, PartitionId, ProducerEpoch, ProducerId, Refusal};
use rustc_hash::FxHashMap;

use crate::log::{ProducedBatch, ProducerEntry};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    New,
    Retry(ProducedBatch),
}

pub(super) fn check_epoch(
    producer: ProducerId,
    epoch: ProducerEpoch,
    known: Option<&ProducerEntry>,
) -> Result<(), Refusal> {
    let Some(entry) = known.filter(|entry| epoch < entry.epoch) else { return Ok(()) };
    let cause = format!("producer {producer} sent epoch {epoch}, but has already used epoch {}", entry.epoch);
    Err(ErrorCode::INVALID_PRODUCER_EPOCH.because(cause))
}

/// `must_start_at` applies to a producer whose sequence the log does not know, or has forgotten.
pub(super) fn judge(
    batch: &BatchHeader,
    known: Option<&ProducerEntry>,
    must_start_at: Option<i32>,
) -> Result<Verdict, Refusal> {
    let BatchHeader { producer_id: producer, producer_epoch: epoch, base_sequence: sequence, .. } = *batch;
    check_epoch(producer, epoch, known)?;
    let expected = match known {
        None => must_start_at.filter(|&start| sequence > start),
        Some(entry) if epoch > entry.epoch => Some(0),
        Some(entry) => {
            let range = (sequence, batch.last_sequence());
            if let Some(stored) = entry.batches.iter().find(|old| (old.base_sequence, old.last_sequence) == range) {
                return Ok(Verdict::Retry(*stored));
            }
            match entry.batches.last() {
                Some(last) => Some(sequence_after(last.last_sequence, 1)),
                None if entry.is_whole => Some(0),
                None => must_start_at.filter(|&start| sequence > start),
            }
        }
    };
    match expected {
        Some(expected) if expected != sequence => Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
            .because(format!("producer {producer} sent sequence {sequence}, but {expected} is next"))),
        _ => Ok(Verdict::New),
    }
}

type Key = (PartitionId, ProducerId, ProducerEpoch);

/// The lowest sequence that was refused for a passing reason, for each producer that will send it again.
///
/// A log takes any sequence from a producer that it does not know. Without this record a pipelined second batch could
/// be that first one, and the real first batch would then be out of order for ever.
#[derive(Default)]
pub(super) struct RefusedSequences {
    recent: FxHashMap<Key, i32>,
    older: FxHashMap<Key, i32>,
}

impl RefusedSequences {
    const GENERATION_SIZE: usize = 1 << 15;

    /// `end` is that of the partition's log. No producer of one that was never written can have been forgotten.
    pub fn must_start_at(&self, partition: PartitionId, batch: &BatchHeader, end: Offset) -> Option<i32> {
        if end == Offset(0) { Some(0) } else { self.lowest(partition, batch) }
    }

    fn lowest(&self, partition: PartitionId, batch: &BatchHeader) -> Option<i32> {
        let key = (partition, batch.producer_id, batch.producer_epoch);
        self.recent.get(&key).or_else(|| self.older.get(&key)).copied()
    }

    pub fn note(&mut self, partition: PartitionId, batch: &BatchHeader) {
        if batch.base_sequence < 0 {
            return;
        }
        let lowest = self.lowest(partition, batch).map_or(batch.base_sequence, |old| old.min(batch.base_sequence));
        if self.recent.len() >= Self::GENERATION_SIZE {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert((partition, batch.producer_id, batch.producer_epoch), lowest);
    }

    pub fn forget(&mut self, partition: PartitionId, batch: &BatchHeader) {
        let key = (partition, batch.producer_id, batch.producer_epoch);
        self.recent.remove(&key);
        self.older.remove(&key);
    }
}
