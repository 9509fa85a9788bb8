//! What a replica remembers of producers, so that any replica can recognise a retry, and knows which transactions are
//! open.

use std::collections::{BTreeMap, VecDeque};

use millrace_wire::batch::{BatchHeader, Marker};
use millrace_wire::{CoordinatorEpoch, Offset, ProducerEpoch, ProducerId};
use serde::{Deserialize, Serialize};

use super::aborts::Abort;
use super::unstable::Unstable;

/// As many as a producer may have in flight.
const BATCHES_KEPT: usize = 5;
/// For each partition. Beyond it, those that wrote longest ago are forgotten.
const MAX_PRODUCERS: usize = 10_000;
/// Well beyond the two minutes for which clients retry by default.
const RETRYING_MS: u64 = 5 * 60_000;
pub(super) const MAX_UNDO_RECORDS: usize = 16_384;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducedBatch {
    pub base_sequence: i32,
    pub last_sequence: i32,
    pub base_offset: Offset,
    pub next_offset: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastMarker {
    pub offset: Offset,
    pub coordinator_epoch: CoordinatorEpoch,
    /// The transaction that it ended had an earlier producer epoch than its own.
    pub ended_earlier_epoch: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProducerEntry {
    pub epoch: ProducerEpoch,
    /// The last five of this epoch, oldest first. Markers and a group coordinator's batches have no sequence.
    pub batches: Vec<ProducedBatch>,
    /// The log has seen this epoch begin, so no batch of it can have been forgotten.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_whole: bool,
    /// The first offset of its open transaction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub open: Option<Offset>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub marker: Option<LastMarker>,
    /// By the broker's clock, never the producer's.
    pub written_at_ms: i64,
}

impl ProducerEntry {
    pub fn is_open_in(&self, epoch: ProducerEpoch) -> bool {
        self.open.is_some() && self.epoch == epoch
    }

    /// Where each batch starts from which a replica would rebuild this.
    fn offsets(&self) -> impl Iterator<Item = Offset> {
        self.batches.iter().map(|batch| batch.base_offset).chain(self.marker.map(|marker| marker.offset))
    }

    /// Returns the batch that makes room for it.
    fn extend(&mut self, header: &BatchHeader) -> Option<ProducedBatch> {
        let pushed_out = (self.batches.len() >= BATCHES_KEPT).then(|| self.batches.remove(0));
        self.batches.push(ProducedBatch {
            base_sequence: header.base_sequence,
            last_sequence: header.last_sequence(),
            base_offset: header.base_offset,
            next_offset: header.next_offset(),
        });
        pushed_out
    }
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
    #[serde(default)]
    unstable: Unstable,
}

impl Producers {
    pub fn get(&self, producer: ProducerId) -> Option<&ProducerEntry> {
        self.entries.get(&producer)
    }

    pub fn iter(&self) -> impl Iterator<Item = (ProducerId, &ProducerEntry)> {
        self.entries.iter().map(|(&producer, entry)| (producer, entry))
    }

    /// Where the earliest transaction starts that is open, or whose marker is not yet committed.
    pub fn first_unstable(&self) -> Option<Offset> {
        self.unstable.first()
    }

    /// Whether one more can come without pushing out any that may still retry.
    pub fn has_room(&self, now_ms: i64) -> bool {
        let is_idle =
            |entry: &&ProducerEntry| entry.open.is_none() && entry.written_at_ms.abs_diff(now_ms) >= RETRYING_MS;
        self.entries.len() < MAX_PRODUCERS || self.entries.values().filter(is_idle).count() >= MAX_PRODUCERS / 10
    }

    /// Where each batch that is remembered starts.
    pub fn batch_offsets(&self) -> impl Iterator<Item = Offset> {
        self.entries.values().flat_map(ProducerEntry::offsets)
    }

    /// Takes note of an appended batch, and says what it aborts. `now_ms` is only ever compared with other times that
    /// are passed in.
    pub fn record(&mut self, header: &BatchHeader, batch: &[u8], now_ms: i64) -> Option<Abort> {
        let (producer, epoch, next_offset) = (header.producer_id, header.producer_epoch, header.next_offset());
        if producer.0 < 0 {
            return None;
        }
        let is_sequenced = header.base_sequence >= 0 && !header.is_control();
        let opens = header.is_transactional() && !header.is_control();
        let continues = |entry: &&mut ProducerEntry| entry.epoch == epoch && (!opens || entry.open.is_some());
        let mut abort = None;
        let change = match self.entries.get_mut(&producer).filter(continues).filter(|_| is_sequenced) {
            Some(entry) => {
                entry.written_at_ms = now_ms;
                Change::Extended { pushed_out: entry.extend(header) }
            }
            None => {
                let known = self.entries.get(&producer);
                let mut entry = ProducerEntry { epoch, written_at_ms: now_ms, ..known.cloned().unwrap_or_default() };
                let is_new_epoch = known.is_some_and(|known| known.epoch != epoch);
                if is_new_epoch {
                    (entry.batches, entry.is_whole) = (Vec::new(), true);
                }
                if is_sequenced {
                    entry.extend(header);
                }
                entry.open = entry.open.or(opens.then_some(header.base_offset));
                let marker = Marker::parse(batch);
                let ended = entry.open.take_if(|_| marker.is_some());
                if let Some(Marker { coordinator_epoch, .. }) = marker {
                    let ended_earlier_epoch = ended.is_some() && is_new_epoch;
                    entry.marker =
                        Some(LastMarker { offset: header.base_offset, coordinator_epoch, ended_earlier_epoch });
                }
                let previous = self.replace(producer, Some(entry));
                if let Some((first, Marker { committed, .. })) = ended.zip(marker) {
                    self.unstable.end(first, header.base_offset);
                    let stable = self.unstable.first_open().unwrap_or(next_offset);
                    abort = (!committed).then_some(Abort { producer, first, marker: header.base_offset, stable });
                }
                Change::Replaced(previous)
            }
        };
        self.undo.push_back(Undo { next_offset, producer, change });
        if self.undo.len() > MAX_UNDO_RECORDS {
            self.drop_undo(self.undo[0].next_offset);
        }
        if self.entries.len() > MAX_PRODUCERS {
            self.forget_oldest_tenth();
        }
        abort
    }

    fn replace(&mut self, producer: ProducerId, entry: Option<ProducerEntry>) -> Option<ProducerEntry> {
        let open = entry.as_ref().and_then(|entry| entry.open);
        let previous = match entry {
            Some(entry) => self.entries.insert(producer, entry),
            None => self.entries.remove(&producer),
        };
        self.unstable.replace_open(previous.as_ref().and_then(|entry| entry.open), open);
        previous
    }

    pub fn commit(&mut self, high_watermark: Offset) {
        self.unstable.commit(high_watermark);
        // Batches below it are seldom truncated.
        self.drop_undo(high_watermark);
    }

    /// No batch up to `end`, which is the last that this has seen, belongs to a transaction any more.
    pub fn settle(&mut self, end: Offset) {
        self.entries.values_mut().for_each(|entry| entry.open = None);
        self.unstable = Unstable::default();
        self.drop_undo(end);
    }

    fn drop_undo(&mut self, end: Offset) {
        while let Some(undo) = self.undo.pop_front_if(|undo| undo.next_offset <= end) {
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
        self.unstable.truncate(end);
        while let Some(Undo { producer, change, .. }) = self.undo.pop_back_if(|undo| undo.next_offset > end) {
            match (change, self.entries.get_mut(&producer)) {
                (Change::Replaced(previous), _) => _ = self.replace(producer, previous),
                (Change::Extended { pushed_out }, Some(entry)) => {
                    entry.batches.pop();
                    entry.batches.splice(..0, pushed_out);
                }
                (Change::Extended { .. }, None) => {}
            }
        }
        true
    }

    /// Forgets the producers that have not written since `before_ms`, and have no open transaction.
    pub fn expire(&mut self, before_ms: i64) {
        self.entries.retain(|_, entry| entry.written_at_ms >= before_ms || entry.open.is_some());
    }

    fn forget_oldest_tenth(&mut self) {
        let closed = self.iter().filter(|(_, entry)| entry.open.is_none());
        let mut by_age: Vec<_> = closed.map(|(producer, entry)| (entry.offsets().max(), producer)).collect();
        if by_age.len() > MAX_PRODUCERS / 10 {
            let (oldest, ..) = by_age.select_nth_unstable(MAX_PRODUCERS / 10);
            oldest.iter().for_each(|(_, producer)| _ = self.entries.remove(producer));
        }
    }
}
