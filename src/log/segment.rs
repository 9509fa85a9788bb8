//! What is known of one segment, and the files beside its `.log` that spare recovery a scan.

use std::io;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use millrace_wire::Offset;
use millrace_wire::batch::BatchHeader;
use serde::{Deserialize, Serialize};

use super::aborts::{Abort, Aborts};
use super::index::{Index, Latest, Point};
use super::layout::{INDEX, SUMMARY, TIME_INDEX, TXN_INDEX, segment_file};
use super::{Epochs, Mark, Producers, elapsed};
use crate::runtime::disk::{Access, Buffer, Disk, SmallFile, read_file, replace_file};

pub const SUMMARY_FILE: SmallFile = SmallFile { kind: "summary", version: 1 };

/// Indexes hold positions and relative offsets in 31 bits.
pub const MAX_SPAN: u64 = i32::MAX as u64;
/// The last segment's list of aborted transactions stays in memory.
const MAX_ABORT_BYTES: usize = 1 << 20;

/// What the batches up to some point add up to.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    pub epochs: Epochs,
    pub producers: Producers,
}

impl History {
    pub fn record(&mut self, header: &BatchHeader, batch: &[u8], now_ms: i64) -> Option<Abort> {
        self.epochs.record(header.leader_epoch, header.base_offset);
        self.producers.record(header, batch, now_ms)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub length: u64,
    pub next_offset: Offset,
    /// When the first batch arrived.
    pub started_ms: i64,
    pub index_interval: u32,
    pub latest: Latest,
    /// Where the earliest transaction starts that its index lists as aborted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub aborted_from: Option<Offset>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest {
    pub length: usize,
    checksum: u32,
}

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self { length: bytes.len(), checksum: crc32fast::hash(bytes) }
    }
}

/// Describes a synced prefix of a segment, and the prefixes of the index files that go with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    #[serde(flatten)]
    pub extent: Extent,
    pub index: Digest,
    pub time_index: Digest,
    #[serde(default)]
    pub txn_index: Digest,
}

#[derive(Debug)]
pub struct Segment {
    pub base: Mark,
    pub extent: Extent,
    /// Always there for the last segment, and for any whose index files are behind.
    pub index: Option<Index>,
    pub saved: Option<Summary>,
}

/// A summary that waits to be saved until its batches are synced.
#[derive(Clone, Debug)]
pub struct Snapshot {
    pub base: Mark,
    pub summary: Summary,
    pub body: Bytes,
    /// What the index files lack, and where it goes.
    additions: [(usize, Bytes); 3],
}

impl Segment {
    pub fn new(base: Mark, index_interval: u32) -> Self {
        let extent = Extent {
            length: 0,
            next_offset: base.offset,
            started_ms: 0,
            index_interval,
            latest: Latest::NONE,
            aborted_from: None,
        };
        Self { base, extent, index: Some(Index::default()), saved: None }
    }

    pub fn end(&self) -> Mark {
        self.extent.end(self.base)
    }

    pub fn saved_length(&self) -> Option<u64> {
        self.saved.map(|saved| saved.extent.length)
    }

    /// By its latest timestamp, or by the broker's clock if no record has one.
    pub fn age(&self, now_ms: i64) -> Duration {
        let Extent { latest, started_ms, .. } = self.extent;
        elapsed(if latest.timestamp < 0 { started_ms } else { latest.timestamp }, now_ms)
    }

    /// An empty segment takes a batch of any size.
    pub fn has_room(&self, header: &BatchHeader, max_bytes: u64) -> bool {
        self.extent.length == 0
            || (self.extent.length + header.size as u64 <= max_bytes.min(MAX_SPAN)
                && header.last_offset() - self.base.offset <= MAX_SPAN as i64
                && self.index.as_ref().is_none_or(|index| index.aborts.0.len() < MAX_ABORT_BYTES))
    }

    pub fn relative(&self, offset: Offset) -> u32 {
        (offset - self.base.offset).clamp(0, u32::MAX.into()) as u32
    }

    pub fn add(&mut self, header: &BatchHeader, now_ms: i64) {
        let batch = Point { offset: self.relative(header.last_offset()), position: self.extent.length };
        let extent = &mut self.extent;
        if extent.length == 0 {
            extent.started_ms = now_ms;
        }
        // A batch that compaction has emptied keeps a timestamp that no record has.
        if header.record_count > 0 && header.max_timestamp > extent.latest.timestamp {
            extent.latest = Latest { timestamp: header.max_timestamp, offset: batch.offset };
        }
        extent.length += header.size as u64;
        extent.next_offset = header.next_offset();
        let Extent { latest, index_interval, .. } = *extent;
        self.growing_index().add(batch, latest, index_interval);
    }

    /// For the batch that was added last.
    pub fn add_abort(&mut self, abort: Option<Abort>) {
        if let Some(abort) = abort {
            self.extent.aborted_from = Some(self.extent.aborted_from.map_or(abort.first, |from| from.min(abort.first)));
            self.growing_index().aborts.push(abort);
        }
    }

    /// Ends the time index with the segment's largest timestamp, as Kafka's tools expect.
    pub fn seal(&mut self) {
        let latest = self.extent.latest;
        self.growing_index().add_time(latest);
    }

    /// Forgets the batches from `end` on. `kept` are the headers from the last index point before `end` up to it.
    pub fn cut(&mut self, end: Mark, kept: &[BatchHeader]) {
        let (length, started_ms) = (end.bytes - self.base.bytes, self.extent.started_ms);
        self.growing_index().rewind(length);
        self.extent.latest = self.growing_index().latest();
        self.growing_index().aborts.cut(end.offset);
        self.extent.aborted_from = self.growing_index().aborts.least_first();
        self.extent.length = length - kept.iter().map(|header| header.size as u64).sum::<u64>();
        self.extent.next_offset = end.offset;
        kept.iter().for_each(|header| self.add(header, started_ms));
        self.saved = self.saved.filter(|saved| saved.extent.length <= length);
    }

    pub fn snapshot(&self, history: &History) -> Snapshot {
        let Index { offsets, times, aborts } = self.index.as_ref().expect("a segment that is not saved has its index");
        let [index, time_index, txn_index] = [offsets, times, &aborts.0].map(|bytes| Digest::of(bytes));
        let summary = Summary { extent: self.extent, index, time_index, txn_index };
        let body = [to_json(&summary).as_bytes(), b"\n", to_json(history).as_bytes(), b"\n"].concat().into();
        let addition = |bytes: &[u8], saved: Option<Digest>| {
            let start = saved.filter(|&saved| bytes.get(..saved.length).map(Digest::of) == Some(saved));
            let start = start.map_or(0, |saved| saved.length);
            (start, Bytes::copy_from_slice(&bytes[start..]))
        };
        let saved = self.saved;
        let additions = [
            addition(offsets, saved.map(|saved| saved.index)),
            addition(times, saved.map(|saved| saved.time_index)),
            addition(&aborts.0, saved.map(|saved| saved.txn_index)),
        ];
        Snapshot { base: self.base, summary, body, additions }
    }

    fn growing_index(&mut self) -> &mut Index {
        self.index.as_mut().expect("a segment that changes has its index")
    }
}

impl Extent {
    fn end(&self, base: Mark) -> Mark {
        Mark { offset: self.next_offset, bytes: base.bytes + self.length }
    }
}

impl Snapshot {
    pub fn end(&self) -> Mark {
        self.summary.extent.end(self.base)
    }

    /// Neither the indexes nor the new name are synced: what a power cut takes is noticed and rebuilt.
    pub async fn save(&self, disk: &dyn Disk, dir: &Path) -> io::Result<()> {
        let [(index_at, index), (times_at, times), (aborts_at, aborts)] = &self.additions;
        write_index(disk, &segment_file(dir, self.base.offset, INDEX), *index_at, index).await?;
        write_index(disk, &segment_file(dir, self.base.offset, TIME_INDEX), *times_at, times).await?;
        if self.summary.txn_index.length > 0 {
            write_index(disk, &segment_file(dir, self.base.offset, TXN_INDEX), *aborts_at, aborts).await?;
        }
        replace_file(disk, &segment_file(dir, self.base.offset, SUMMARY), &SUMMARY_FILE.encode(&self.body)).await
    }
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("summaries hold only numbers")
}

/// Makes `bytes` the rest of the file from `position`.
pub async fn write_index(disk: &dyn Disk, path: &Path, position: usize, bytes: &[u8]) -> io::Result<()> {
    let (file, end) = (disk.open(path, Access::Buffered).await?, (position + bytes.len()) as u64);
    file.write(position as u64, Buffer::from(bytes), false).await?;
    if file.length().await? != end {
        file.set_length(end).await?;
    }
    Ok(())
}

/// A segment's summary, and the [`History`] at its end as JSON. `None` if it is missing or damaged.
pub async fn load_summary(disk: &dyn Disk, dir: &Path, base: Offset) -> io::Result<Option<(Summary, Bytes)>> {
    let summary = read_summary(disk, &segment_file(dir, base, SUMMARY)).await?;
    Ok(summary.filter(|(summary, _)| summary.extent.next_offset >= base))
}

pub async fn read_summary(disk: &dyn Disk, path: &Path) -> io::Result<Option<(Summary, Bytes)>> {
    let body = unless_damaged(SUMMARY_FILE.load(disk, path).await)?;
    Ok(body.and_then(|body| {
        let split = body.iter().position(|&byte| byte == b'\n')?;
        Some((serde_json::from_slice(&body[..split]).ok()?, body.slice(split..)))
    }))
}

/// `None` if any of its files is missing or damaged.
pub async fn load_index(disk: &dyn Disk, dir: &Path, base: Offset, summary: &Summary) -> io::Result<Option<Index>> {
    let load = async |extension, digest: Digest| {
        let bytes = unless_damaged(read_file(disk, &segment_file(dir, base, extension), MAX_SPAN).await)?;
        let prefix = bytes.as_ref().and_then(|bytes| bytes.get(..digest.length));
        io::Result::Ok(prefix.filter(|prefix| Digest::of(prefix) == digest).map(<[u8]>::to_vec))
    };
    let (offsets, times) = (load(INDEX, summary.index).await?, load(TIME_INDEX, summary.time_index).await?);
    let aborts =
        if summary.txn_index.length > 0 { load(TXN_INDEX, summary.txn_index).await? } else { Some(Vec::new()) };
    Ok(offsets.zip(times).zip(aborts).map(|((offsets, times), aborts)| Index {
        offsets,
        times,
        aborts: Aborts(aborts),
    }))
}

/// Treats a damaged file as a missing one.
pub fn unless_damaged<T>(loaded: io::Result<Option<T>>) -> io::Result<Option<T>> {
    match loaded {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(None),
        other => other,
    }
}
