//! A log in memory, whose owner decides when writes become durable. Tests and the simulator run replicas on it.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use millrace_wire::batch::BatchHeader;
use millrace_wire::client::AbortedTransaction;
use millrace_wire::{LeaderEpoch, Offset, ProducerId};

use super::ReplicaLog;
use crate::config::TopicSettings;
use crate::log::{Aborts, Epochs, ProducerEntry, Producers, Read};
use crate::runtime::Chunk;

/// Clones share one log.
#[derive(Clone, Default)]
pub struct MemoryLog(Rc<RefCell<Contents>>);

#[derive(Default)]
struct Contents {
    /// Those below the start too, as in a segment that is not yet deleted.
    batches: Vec<(BatchHeader, Bytes)>,
    /// Where the log ends while it has no batches.
    base: Offset,
    start: Offset,
    durable_start: Offset,
    expired: Offset,
    cleaned: Offset,
    cleaned_everywhere: Offset,
    epochs: Epochs,
    producers: Producers,
    aborts: Aborts,
    durable: Offset,
    high_watermark: Offset,
    cached_from: Offset,
    truncating: bool,
    damaged: Option<Offset>,
}

impl Contents {
    fn end(&self) -> Offset {
        self.batches.last().map_or(self.base, |(header, _)| header.next_offset())
    }

    /// How many batches lie wholly below `offset`.
    fn count_below(&self, offset: Offset) -> usize {
        self.batches.partition_point(|(header, _)| header.next_offset() <= offset)
    }

    fn rebuild_producers(&mut self) {
        (self.producers, self.aborts) = Default::default();
        let aborts = self.batches.iter().filter_map(|(header, batch)| self.producers.record(header, batch, 0));
        aborts.for_each(|abort| self.aborts.push(abort));
        self.producers.commit(self.high_watermark);
    }
}

impl MemoryLog {
    pub fn batches(&self) -> Vec<(BatchHeader, Bytes)> {
        self.0.borrow().batches.clone()
    }

    /// Those that a reader of these offsets must know of.
    pub fn aborted(&self, from: Offset, below: Offset) -> Vec<AbortedTransaction> {
        self.0.borrow().aborts.overlapping(from..below)
    }

    /// Makes everything durable, and says whether anything was not.
    pub fn sync(&self) -> bool {
        self.sync_below(self.end_offset())
    }

    /// The same for the start, and for the batches that lie wholly below `offset`.
    pub fn sync_below(&self, offset: Offset) -> bool {
        let contents = &mut *self.0.borrow_mut();
        let last = contents.batches[..contents.count_below(offset)].last();
        let end = last.map_or(contents.base, |(header, _)| header.next_offset()).max(contents.durable);
        let Contents { durable, durable_start, start, .. } = contents;
        (std::mem::replace(durable, end), std::mem::replace(durable_start, *start)) != (end, *start)
    }

    /// Has retention call for this start.
    pub fn expire(&self, below: Offset) {
        self.0.borrow_mut().expired = below;
    }

    /// Compacts up to `below`, removing the batches that `superseded` picks. Markers stay.
    pub fn clean(&self, below: Offset, superseded: impl Fn(Offset) -> bool) {
        let contents = &mut *self.0.borrow_mut();
        contents.batches.retain(|(header, _)| {
            header.next_offset() > below || header.is_control() || !superseded(header.base_offset)
        });
        contents.cleaned = below;
    }

    pub fn damage(&self, offset: Offset) {
        self.0.borrow_mut().damaged = Some(offset);
    }

    pub fn cleaned_everywhere(&self) -> Offset {
        self.0.borrow().cleaned_everywhere
    }

    pub fn is_truncating(&self) -> bool {
        self.0.borrow().truncating
    }

    /// Says whether a truncation was under way.
    pub fn finish_truncation(&self) -> bool {
        std::mem::take(&mut self.0.borrow_mut().truncating)
    }

    /// What is durable now can no longer be read from the cache.
    pub fn evict(&self) {
        let contents = &mut *self.0.borrow_mut();
        contents.cached_from = contents.durable;
    }

    /// Loses the cache, and every batch that was not durable.
    pub fn crash(&mut self) {
        self.truncate(self.durable_offset());
        self.finish_truncation();
        self.evict();
        let contents = &mut *self.0.borrow_mut();
        (contents.start, contents.cleaned_everywhere) = (contents.durable_start, Offset(0));
        contents.rebuild_producers();
    }

    /// At least one batch, cached or not.
    pub fn read(&self, from: Offset, max_bytes: usize) -> Read {
        let mut read = Read { chunks: Vec::new(), bytes: 0, next_offset: from };
        let contents = self.0.borrow();
        for (header, batch) in &contents.batches[contents.count_below(from)..] {
            if read.bytes > 0 && read.bytes + batch.len() > max_bytes {
                break;
            }
            read.chunks.push(Chunk::Memory(batch.clone()));
            read.bytes += batch.len();
            read.next_offset = header.next_offset();
        }
        read
    }
}

impl ReplicaLog for MemoryLog {
    fn start_offset(&self) -> Offset {
        self.0.borrow().start
    }

    fn end_offset(&self) -> Offset {
        self.0.borrow().end()
    }

    fn durable_offset(&self) -> Offset {
        self.0.borrow().durable
    }

    fn high_watermark(&self) -> Offset {
        self.0.borrow().high_watermark
    }

    fn set_high_watermark(&mut self, offset: Offset) {
        let contents = &mut *self.0.borrow_mut();
        contents.high_watermark = offset;
        contents.producers.commit(offset);
    }

    fn last_stable_offset(&self) -> Offset {
        let Contents { producers, start, high_watermark, .. } = &*self.0.borrow();
        producers.first_unstable().map_or(*high_watermark, |first| first.max(*start).min(*high_watermark))
    }

    fn last_epoch(&self) -> LeaderEpoch {
        self.0.borrow().epochs.last()
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset) {
        self.0.borrow().epochs.end_of(epoch, self.start_offset(), self.end_offset())
    }

    fn has_room_for_producer(&self, clock_ms: i64) -> bool {
        self.0.borrow().producers.has_room(clock_ms)
    }

    fn producer(&self, id: ProducerId) -> Option<ProducerEntry> {
        self.0.borrow().producers.get(id).cloned()
    }

    fn append(&mut self, batch: Bytes) {
        let header = BatchHeader::parse_whole(&batch).expect("only checked batches are appended");
        assert!(header.next_offset() > self.end_offset(), "an append must continue the log");
        let contents = &mut *self.0.borrow_mut();
        assert!(!contents.truncating, "an append must wait for a truncation");
        contents.epochs.record(header.leader_epoch, header.base_offset);
        contents.producers.record(&header, &batch, 0).into_iter().for_each(|abort| contents.aborts.push(abort));
        contents.batches.push((header, batch));
    }

    fn truncate(&mut self, offset: Offset) {
        let contents = &mut *self.0.borrow_mut();
        contents.batches.truncate(contents.count_below(offset));
        let end = contents.end();
        // A first batch may start below the base.
        contents.epochs.truncate(if contents.batches.is_empty() { Offset(0) } else { end });
        contents.aborts.cut(end);
        if !contents.producers.truncate(end) {
            contents.rebuild_producers();
        }
        for mark in [&mut contents.durable, &mut contents.high_watermark, &mut contents.cached_from] {
            *mark = end.min(*mark);
        }
        contents.truncating = true;
    }

    fn restart_at(&mut self, offset: Offset) {
        let (base, start, durable_start, durable, high_watermark) = (offset, offset, offset, offset, offset);
        self.0.replace(Contents {
            base,
            start,
            durable_start,
            durable,
            high_watermark,
            truncating: true,
            ..Contents::default()
        });
    }

    fn is_damaged(&self) -> bool {
        self.0.borrow().damaged.is_some()
    }

    fn discard_damage(&mut self) {
        let cut = self.0.borrow_mut().damaged.take();
        self.truncate(cut.unwrap_or(self.end_offset()));
    }

    fn expired_below(&self, _: i64) -> Offset {
        self.0.borrow().expired
    }

    fn advance_start(&mut self, offset: Offset) {
        assert!((self.start_offset()..=self.high_watermark()).contains(&offset), "only committed records are deleted");
        self.0.borrow_mut().start = offset;
    }

    fn durable_start_offset(&self) -> Offset {
        self.0.borrow().durable_start
    }

    fn cleaned_offset(&self) -> Offset {
        self.0.borrow().cleaned
    }

    fn set_cleaned_everywhere(&mut self, offset: Offset) {
        self.0.borrow_mut().cleaned_everywhere = offset;
    }

    fn configure(&mut self, _: TopicSettings) {}

    fn read_cached(&self, from: Offset, max_bytes: usize) -> Option<Read> {
        (from >= self.0.borrow().cached_from).then(|| self.read(from, max_bytes))
    }
}
