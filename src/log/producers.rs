//! What a replica remembers of idempotent producers, so that any replica can recognise a retry.

use std::collections::{BTreeMap, VecDeque};

use millrace_wire::batch::BatchHeader;
use millrace_wire::{Offset, ProducerEpoch, ProducerId};
use serde::{Deserialize, Serialize};

/// As many as a producer may have in flight.
const BATCHES_KEPT: usize = 5;
/// For each partition. Beyond it, those that wrote longest ago are forgotten.
const MAX_PRODUCERS: usize = 10_000;
/// Well beyond the two minutes for which clients retry by default.
const RETRYING_MS: u64 = 5 * 60_000;
const MAX_UNDO_RECORDS: usize = 16_384;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducedBatch {
    pub base_sequence: i32,
    pub last_sequence: i32,
    pub base_offset: Offset,
    pub next_offset: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerEntry {
    pub epoch: ProducerEpoch,
    /// The last five of this epoch, oldest first.
    pub batches: Vec<ProducedBatch>,
    /// By the broker's clock, never the producer's.
    written_at_ms: i64,
}

/// What takes one batch back out of the state.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Undo {
    next_offset: Offset,
    producer: ProducerId,
    change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Change {
    Extended { pushed_out: Option<ProducedBatch> },
    Replaced(Option<ProducerEntry>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Producers {
    entries: BTreeMap<ProducerId, ProducerEntry>,
    /// Every batch that ends after this has an undo record.
    floor: Offset,
    undo: VecDeque<Undo>,
}

impl Producers {
    pub fn get(&self, producer: ProducerId) -> Option<&ProducerEntry> {
        self.entries.get(&producer)
    }

    /// Whether one more can come without pushing out any that may still retry.
    pub fn has_room(&self, now_ms: i64) -> bool {
        let idle = self.entries.values().filter(|entry| entry.written_at_ms.abs_diff(now_ms) >= RETRYING_MS);
        self.entries.len() < MAX_PRODUCERS || idle.count() >= MAX_PRODUCERS / 10
    }

    /// Where each batch that is remembered starts.
    pub fn batch_offsets(&self) -> impl Iterator<Item = Offset> {
        self.entries.values().flat_map(|entry| &entry.batches).map(|batch| batch.base_offset)
    }

    /// Takes note of an appended batch. `now_ms` is only ever compared with the argument of `expire`.
    pub fn record(&mut self, header: &BatchHeader, now_ms: i64) {
        let (producer, epoch, next_offset) = (header.producer_id, header.producer_epoch, header.next_offset());
        if producer.0 < 0 {
            return;
        }
        let batch = ProducedBatch {
            base_sequence: header.base_sequence,
            last_sequence: header.last_sequence(),
            base_offset: header.base_offset,
            next_offset,
        };
        let change = match self.entries.get_mut(&producer).filter(|entry| entry.epoch == epoch) {
            Some(entry) => {
                let pushed_out = (entry.batches.len() >= BATCHES_KEPT).then(|| entry.batches.remove(0));
                entry.batches.push(batch);
                entry.written_at_ms = now_ms;
                Change::Extended { pushed_out }
            }
            None => {
                let entry = ProducerEntry { epoch, batches: vec![batch], written_at_ms: now_ms };
                Change::Replaced(self.entries.insert(producer, entry))
            }
        };
        self.undo.push_back(Undo { next_offset, producer, change });
        if self.undo.len() > MAX_UNDO_RECORDS {
            self.commit(self.undo[0].next_offset);
        }
        if self.entries.len() > MAX_PRODUCERS {
            self.forget_oldest_tenth();
        }
    }

    /// Drops the undo records of batches below the high watermark, which are seldom truncated.
    pub fn commit(&mut self, high_watermark: Offset) {
        while let Some(undo) = self.undo.pop_front_if(|undo| undo.next_offset <= high_watermark) {
            self.floor = undo.next_offset;
        }
    }

    /// Takes back the batches that reach past `end`. If it cannot, it changes nothing and returns false: the state
    /// must then be rebuilt from the log.
    #[must_use]
    pub fn truncate(&mut self, end: Offset) -> bool {
        if end < self.floor {
            return false;
        }
        while let Some(Undo { producer, change, .. }) = self.undo.pop_back_if(|undo| undo.next_offset > end) {
            let restored = match change {
                Change::Replaced(previous) => previous,
                Change::Extended { pushed_out } => self.entries.remove(&producer).map(|mut entry| {
                    entry.batches.pop();
                    entry.batches.splice(..0, pushed_out);
                    entry
                }),
            };
            match restored.filter(|entry| !entry.batches.is_empty()) {
                Some(entry) => self.entries.insert(producer, entry),
                None => self.entries.remove(&producer),
            };
        }
        true
    }

    /// Forgets the producers that have not written since `before_ms`.
    pub fn expire(&mut self, before_ms: i64) {
        self.entries.retain(|_, entry| entry.written_at_ms >= before_ms);
    }

    fn forget_oldest_tenth(&mut self) {
        let end = |entry: &ProducerEntry| entry.batches.last().map(|batch| batch.next_offset);
        let mut ends: Vec<_> = self.entries.values().map(end).collect();
        let oldest_kept = *ends.select_nth_unstable(MAX_PRODUCERS / 10).1;
        self.entries.retain(|_, entry| end(entry) >= oldest_kept);
    }
}
