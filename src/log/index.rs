//! A segment's indexes, held as the bytes of Kafka's `.index`, `.timeindex` and `.txnindex` files.
//!
//! Offsets here are relative to the segment's base, and name the last record of a batch.

use super::aborts::Aborts;

const OFFSET_ENTRY_BYTES: usize = 8;
const TIME_ENTRY_BYTES: usize = 12;

/// The largest timestamp so far, and the first batch that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Latest {
    pub timestamp: i64,
    pub offset: u32,
}

impl Latest {
    pub const NONE: Self = Self { timestamp: -1, offset: 0 };

    fn decode(entry: &[u8; TIME_ENTRY_BYTES]) -> Self {
        let [timestamp @ .., a, b, c, d] = *entry;
        Self { timestamp: i64::from_be_bytes(timestamp), offset: u32::from_be_bytes([a, b, c, d]) }
    }
}

/// Where a batch starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Point {
    pub offset: u32,
    pub position: u64,
}

impl Point {
    fn decode(entry: &[u8; OFFSET_ENTRY_BYTES]) -> Self {
        let both = u64::from_be_bytes(*entry);
        Self { offset: (both >> 32) as u32, position: both & u64::from(u32::MAX) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Index {
    pub offsets: Vec<u8>,
    pub times: Vec<u8>,
    pub aborts: Aborts,
}

impl Index {
    /// Indexes a batch if more than `interval` bytes have passed since the last one. `latest` includes the batch.
    pub fn add(&mut self, batch: Point, latest: Latest, interval: u32) {
        if batch.position > self.last().map_or(0, |last| last.position) + u64::from(interval) {
            self.offsets.extend((u64::from(batch.offset) << 32 | batch.position).to_be_bytes());
            self.add_time(latest);
        }
    }

    pub fn add_time(&mut self, latest: Latest) {
        if latest.timestamp > self.latest().timestamp {
            self.times.extend(latest.timestamp.to_be_bytes());
            self.times.extend(latest.offset.to_be_bytes());
        }
    }

    /// The last entry of the time index.
    pub fn latest(&self) -> Latest {
        self.times.last_chunk().map_or(Latest::NONE, Latest::decode)
    }

    fn last(&self) -> Option<Point> {
        self.offsets.last_chunk().map(Point::decode)
    }

    fn count_while(&self, holds: impl Fn(Point) -> bool) -> usize {
        self.offsets.as_chunks().0.partition_point(|entry| holds(Point::decode(entry)))
    }

    /// The last point of the leading run for which `holds`.
    pub fn last_where(&self, holds: impl Fn(Point) -> bool) -> Option<Point> {
        self.offsets[..self.count_while(holds) * OFFSET_ENTRY_BYTES].last_chunk().map(Point::decode)
    }

    /// An offset shortly before the first record at or after `timestamp`, which `latest` must have reached.
    pub fn before_time(&self, timestamp: i64, latest: Latest) -> u32 {
        let entries = self.times.as_chunks().0;
        let reached = entries.get(entries.partition_point(|entry| Latest::decode(entry).timestamp < timestamp));
        let reached = reached.map_or(latest, Latest::decode);
        // Had the time been reached at this point already, the time index would have an entry for it.
        self.last_where(|point| point.offset < reached.offset).map_or(0, |point| point.offset)
    }

    /// Returns offsets and times to how they were just after the last point before `position` had been added.
    pub fn rewind(&mut self, position: u64) {
        self.offsets.truncate(self.count_while(|point| point.position < position) * OFFSET_ENTRY_BYTES);
        let last = self.last().map(|point| point.offset);
        let kept = self.times.as_chunks().0.partition_point(|entry| Some(Latest::decode(entry).offset) <= last);
        self.times.truncate(kept * TIME_ENTRY_BYTES);
    }

    pub fn memory_bytes(&self) -> usize {
        self.offsets.capacity() + self.times.capacity() + self.aborts.0.capacity()
    }
}
