//! A log in memory, whose owner decides when writes become durable. Tests and the simulator run replicas on it.

use std::cell::RefCell;
use std::rc::Rc;

use bytes::Bytes;
use millrace_wire::batch::BatchHeader;
use millrace_wire::{LeaderEpoch, Offset, ProducerId};

use super::ReplicaLog;
use crate::log::{Epochs, ProducerEntry, Producers, Read};
use crate::runtime::Chunk;

/// Clones share one log.
#[derive(Clone, Default)]
pub struct MemoryLog(Rc<RefCell<Contents>>);

#[derive(Default)]
struct Contents {
    batches: Vec<(BatchHeader, Bytes)>,
    epochs: Epochs,
    producers: Producers,
    durable: Offset,
    high_watermark: Offset,
    cached_from: Offset,
    truncating: bool,
}

impl MemoryLog {
    pub fn batches(&self) -> Vec<(BatchHeader, Bytes)> {
        self.0.borrow().batches.clone()
    }

    /// Makes everything durable, and says whether anything was not.
    pub fn sync(&self) -> bool {
        let end = self.end_offset();
        std::mem::replace(&mut self.0.borrow_mut().durable, end) < end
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
    }

    /// At least one batch, cached or not.
    pub fn read(&self, from: Offset, max_bytes: usize) -> Read {
        let mut read = Read { chunks: Vec::new(), bytes: 0, next_offset: from };
        let batches = &self.0.borrow().batches;
        for (header, batch) in &batches[batches.partition_point(|(header, _)| header.next_offset() <= from)..] {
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
        Offset(0)
    }

    fn end_offset(&self) -> Offset {
        self.0.borrow().batches.last().map_or(Offset(0), |(header, _)| header.next_offset())
    }

    fn durable_offset(&self) -> Offset {
        self.0.borrow().durable
    }

    fn high_watermark(&self) -> Offset {
        self.0.borrow().high_watermark
    }

    fn set_high_watermark(&mut self, offset: Offset) {
        self.0.borrow_mut().high_watermark = offset;
    }

    fn last_epoch(&self) -> LeaderEpoch {
        self.0.borrow().epochs.last()
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset) {
        self.0.borrow().epochs.end_of(epoch, self.start_offset(), self.end_offset())
    }

    fn producer(&self, id: ProducerId) -> Option<ProducerEntry> {
        self.0.borrow().producers.get(id).cloned()
    }

    fn append(&mut self, batch: Bytes) {
        let header = BatchHeader::parse_whole(&batch).expect("only checked batches are appended");
        assert_eq!(header.base_offset, self.end_offset(), "an append must continue the log");
        let contents = &mut *self.0.borrow_mut();
        assert!(!contents.truncating, "an append must wait for a truncation");
        contents.epochs.record(header.leader_epoch, header.base_offset);
        contents.producers.record(&header, 0);
        contents.batches.push((header, batch));
    }

    fn truncate(&mut self, offset: Offset) {
        let old = self.0.take();
        let kept = old.batches.into_iter().take_while(|(header, _)| header.next_offset() <= offset);
        kept.for_each(|(_, batch)| self.append(batch));
        let end = self.end_offset();
        let contents = &mut *self.0.borrow_mut();
        contents.durable = old.durable.min(end);
        contents.high_watermark = old.high_watermark.min(end);
        contents.cached_from = old.cached_from.min(end);
        contents.truncating = true;
    }

    fn read_cached(&self, from: Offset, max_bytes: usize) -> Option<Read> {
        (from >= self.0.borrow().cached_from).then(|| self.read(from, max_bytes))
    }
}
