//! One log's share of the tail cache: its newest batches, without gaps.

use std::collections::VecDeque;

use bytes::Bytes;
use millrace_wire::Offset;

use super::{Mark, Read};
use crate::runtime::Chunk;

/// A smaller batch is copied, or it could keep a whole receive buffer alive while being charged for a sliver of it.
const COPY_BELOW_BYTES: usize = 16 << 10;
/// Its place in the queue, its reference count and the allocator's share.
const BATCH_OVERHEAD_BYTES: usize = 128;
const NEAR_END: usize = 8;

#[derive(Default)]
pub struct Tail {
    start: Mark,
    /// Each with its end.
    batches: VecDeque<(Mark, Bytes)>,
}

impl Tail {
    pub fn new(start: Mark) -> Self {
        Self { start, batches: VecDeque::new() }
    }

    pub fn end(&self) -> Mark {
        self.batches.back().map_or(self.start, |&(end, _)| end)
    }

    /// What this costs the cache.
    pub fn charge(&self) -> usize {
        (self.end().bytes - self.start.bytes) as usize + self.batches.len() * BATCH_OVERHEAD_BYTES
    }

    pub fn push(&mut self, batch: Bytes, next_offset: Offset) {
        let end = Mark { offset: next_offset, bytes: self.end().bytes + batch.len() as u64 };
        self.batches
            .push_back((end, if batch.len() < COPY_BELOW_BYTES { Bytes::copy_from_slice(&batch) } else { batch }));
    }

    /// The batches from the one that holds `offset`, each with its end.
    pub fn from(&self, offset: Offset) -> impl Iterator<Item = &(Mark, Bytes)> {
        // Most readers are near the end, and a search from the middle would miss the CPU's cache at every step.
        let is_wanted = |(end, _): &(Mark, Bytes)| end.offset > offset;
        let first = match self.batches.iter().rev().take(NEAR_END).position(|batch| !is_wanted(batch)) {
            Some(wanted) => self.batches.len() - wanted,
            None => self.batches.partition_point(|batch| !is_wanted(batch)),
        };
        self.batches.range(first..)
    }

    /// `None` if `from` is older than the cache.
    pub fn read(&self, from: Offset, below: Offset, max_bytes: usize, at_least_one: bool) -> Option<Read> {
        if from < self.start.offset {
            return None;
        }
        let mut read = Read::empty(from);
        for (end, batch) in self.from(from).take_while(|(end, _)| end.offset <= below) {
            if read.bytes + batch.len() > max_bytes && !(at_least_one && read.bytes == 0) {
                break;
            }
            read.chunks.push(Chunk::Memory(batch.clone()));
            read.bytes += batch.len();
            read.next_offset = end.offset;
        }
        Some(read)
    }

    pub fn evict(&mut self, up_to: Mark) {
        while let Some((end, _)) = self.batches.pop_front_if(|(end, _)| *end <= up_to) {
            self.start = end;
        }
        if self.batches.capacity() > 4 * self.batches.len() {
            self.batches.shrink_to(2 * self.batches.len());
        }
    }

    pub fn cut(&mut self, at: Mark) {
        self.batches.truncate(self.batches.partition_point(|&(end, _)| end <= at));
        self.start = self.start.min(at);
    }
}
