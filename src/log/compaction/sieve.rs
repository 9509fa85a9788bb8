//! What a pass keeps of each batch. No I/O, and it can move between threads.

use std::collections::BTreeSet;
use std::ops::Range;

use bytes::Bytes;
use millrace_wire::batch::{self, BatchError, BatchHeader, Record, Records, Visibility};
use millrace_wire::{Offset, ProducerId};

use super::keys::Keys;
use super::plan::Plan;
use crate::log::segment::Segment;

pub struct Sieve {
    keys: Keys,
    /// Its dirty range ends early if not all its keys fit.
    pub plan: Plan,
    start: Offset,
    /// The base offsets of batches that stay even if they are empty.
    pinned: BTreeSet<Offset>,
    /// The producers whose next marker must stay, because a history before it shows their transaction as open.
    pub unfinished: BTreeSet<ProducerId>,
    /// Covers the tombstones and markers that it has kept of the dirty range.
    pub new_tombstones: Option<Range<Offset>>,
}

/// A segment in the making.
pub struct Output {
    pub segment: Segment,
    /// What is not yet in its file.
    pub unwritten: Vec<u8>,
    /// The last batch, if that was left out.
    left_out: Option<(BatchHeader, Bytes)>,
}

impl Sieve {
    pub fn new(plan: Plan, start: Offset, pinned: BTreeSet<Offset>, budget_bytes: usize) -> Self {
        let keys = Keys::new(budget_bytes, usize::try_from(plan.dirty.end - plan.dirty.start).unwrap_or(usize::MAX));
        Self { keys, plan, start, pinned, unfinished: BTreeSet::new(), new_tombstones: None }
    }

    /// Takes note of the keys in a run of batches.
    pub fn learn(&mut self, run: Bytes, mut visibility: Visibility) -> Result<(), BatchError> {
        let dirty = &mut self.plan.dirty;
        for batch in batch::split(run) {
            let (header, batch) = batch?;
            if !visibility.shows(&header, &batch)
                || header.next_offset() <= dirty.start
                || header.base_offset >= dirty.end
            {
                continue;
            }
            batch::verify(&batch)?;
            for record in Records::new(&batch)? {
                let Record { offset, key, .. } = record?;
                if dirty.contains(&offset) && key.is_some_and(|key| !self.keys.insert(&key, offset)) {
                    dirty.end = offset;
                }
            }
        }
        Ok(())
    }

    /// Adds what stays of a run of batches to `output`. No aborted record does, and committed ones leave their
    /// transactions, so nothing in the output depends on a marker.
    pub fn sift(&mut self, run: Bytes, mut visibility: Visibility, output: &mut Output) -> Result<(), BatchError> {
        for batch in batch::split(run) {
            let (_, mut batch) = batch?;
            // A damaged batch must not get a fresh checksum.
            let old = batch::verify(&batch)?;
            let is_shown = visibility.shows(&old, &batch);
            if !old.is_control() && (!is_shown || old.base_offset < self.plan.dirty.end) {
                batch = batch::retain(&batch, |record| is_shown && self.keeps(record))?;
            }
            if !old.is_control() && old.is_transactional() {
                let mut committed = batch.to_vec();
                batch::clear_transactional(&mut committed);
                batch = committed.into();
            }
            let header = BatchHeader::parse(&batch)?;
            let stays = if header.is_control() { self.keeps_marker(&header) } else { header.record_count > 0 };
            if stays || self.pinned.contains(&header.base_offset) {
                output.push(&header, &batch);
            } else {
                output.left_out = Some((header, batch));
            }
        }
        Ok(())
    }

    fn keeps(&mut self, record: &Record) -> bool {
        let offset = record.offset;
        if offset >= self.plan.dirty.end {
            return true;
        }
        // One without a key dates from before the topic was compacted.
        let is_latest = record.key.as_ref().is_some_and(|key| self.keys.get(key).is_none_or(|latest| latest <= offset));
        if !is_latest || offset < self.start {
            return false;
        }
        record.value.is_some() || self.keeps_tombstone(offset)
    }

    /// It goes like a tombstone: once every replica has compacted past it, none has a batch that needs it.
    fn keeps_marker(&mut self, header: &BatchHeader) -> bool {
        let is_needed = self.unfinished.remove(&header.producer_id);
        header.base_offset >= self.plan.dirty.end || self.keeps_tombstone(header.base_offset) || is_needed
    }

    fn keeps_tombstone(&mut self, offset: Offset) -> bool {
        if offset >= self.plan.dirty.start {
            let range = self.new_tombstones.get_or_insert(offset..offset);
            range.end = range.end.max(offset.next());
        }
        offset >= self.plan.horizon
    }
}

impl Output {
    pub fn new(segment: Segment) -> Self {
        Self { segment, unwritten: Vec::new(), left_out: None }
    }

    fn push(&mut self, header: &BatchHeader, batch: &[u8]) {
        self.segment.add(header, self.segment.extent.started_ms);
        self.unwritten.extend_from_slice(batch);
        self.left_out = None;
    }

    /// A segment keeps its last batch, so that it ends where the next one starts, and readers get past its end.
    pub fn seal(&mut self) {
        if let Some((header, batch)) = self.left_out.take() {
            self.push(&header, &batch);
        }
        self.segment.seal();
    }
}
