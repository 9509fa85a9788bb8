//! The index of aborted transactions. Each segment lists those whose markers it holds, in Kafka's `.txnindex` layout.

use std::io;
use std::ops::Range;
use std::rc::Rc;

use bytes::{Buf, BufMut};
use millrace_wire::client::AbortedTransaction;
use millrace_wire::{Offset, ProducerId};

use super::index::Index;
use super::partition::Partition;
use super::segment::Segment;
use super::state::State;

const ENTRY_BYTES: usize = 34;
const VERSION: i16 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abort {
    pub producer: ProducerId,
    pub first: Offset,
    pub marker: Offset,
    /// No transaction that ends later starts below this.
    pub stable: Offset,
}

impl Abort {
    fn decode(entry: &[u8; ENTRY_BYTES]) -> Self {
        let mut fields = &entry[size_of_val(&VERSION)..];
        let [producer, first, marker, stable] = [(); 4].map(|()| fields.get_i64());
        Self { producer: ProducerId(producer), first: Offset(first), marker: Offset(marker), stable: Offset(stable) }
    }
}

/// In the order of their markers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Aborts(pub Vec<u8>);

impl Aborts {
    pub fn push(&mut self, Abort { producer, first, marker, stable }: Abort) {
        self.0.put_i16(VERSION);
        [producer.0, first.0, marker.0, stable.0].into_iter().for_each(|field| self.0.put_i64(field));
    }

    /// Forgets those whose markers are not below `end`.
    pub fn cut(&mut self, end: Offset) {
        self.0.truncate(self.count_below(end) * ENTRY_BYTES);
    }

    pub fn least_first(&self) -> Option<Offset> {
        self.0.as_chunks().0.iter().map(|entry| Abort::decode(entry).first).min()
    }

    /// Those that a reader of `range` must know of.
    pub fn overlapping(&self, range: Range<Offset>) -> Vec<AbortedTransaction> {
        let mut found = Vec::new();
        for abort in self.0.as_chunks().0[self.count_below(range.start)..].iter().map(Abort::decode) {
            if abort.first < range.end {
                found.push(AbortedTransaction { producer_id: abort.producer, first_offset: abort.first });
            }
            if abort.stable >= range.end {
                break;
            }
        }
        found
    }

    fn count_below(&self, offset: Offset) -> usize {
        self.0.as_chunks().0.partition_point(|entry| Abort::decode(entry).marker < offset)
    }
}

impl State {
    /// Those that list a transaction which may overlap `range`. No other index need be loaded.
    fn segments_aborting(&self, range: Range<Offset>) -> impl Iterator<Item = &Segment> {
        let reaches = move |segment: &&Segment| segment.extent.aborted_from.is_some_and(|first| first < range.end);
        self.segments[self.find_segment(range.start)..].iter().filter(reaches)
    }

    /// `None` if an index must be loaded first.
    pub fn aborted(&self, range: Range<Offset>) -> Option<Vec<AbortedTransaction>> {
        let mut found = Vec::new();
        for segment in self.segments_aborting(range.clone()).filter(|_| !range.is_empty()) {
            found.extend(segment.index.as_ref()?.aborts.overlapping(range.clone()));
        }
        Some(found)
    }
}

impl Partition {
    /// The caller checks that no segment was replaced or cut meanwhile.
    pub async fn aborted(self: &Rc<Self>, range: Range<Offset>) -> io::Result<Vec<AbortedTransaction>> {
        let bases: Vec<_> = self.state.borrow().segments_aborting(range.clone()).map(|it| it.base.offset).collect();
        let (mut found, version) = (Vec::new(), self.version());
        for base in bases.into_iter().filter(|_| !range.is_empty()) {
            let listed = self.with_index(base, |_, index: &Index| index.aborts.overlapping(range.clone())).await;
            if !self.is_still(version) {
                return Err(self.gone());
            }
            // Of another kind, or the caller would blame the segment that it is reading.
            let blamed = |error: io::Error| match error.kind() {
                io::ErrorKind::InvalidData => io::Error::other(error),
                _ => error,
            };
            found.extend(self.noting_damage(base, listed).map_err(blamed)?);
        }
        Ok(found)
    }
}
