//! Reads from segments. Only the headers around both ends of a range are looked at, and the rest is spliced.

use std::io;
use std::rc::Rc;

use bytes::Bytes;
use millrace_wire::Offset;
use millrace_wire::batch::{self, BatchHeader, Records};

use super::Read;
use super::index::Index;
use super::layout::{INDEX, LOG, SUMMARY, TIME_INDEX, TXN_INDEX, segment_file};
use super::partition::Partition;
use super::segment::{Digest, Segment, Summary, load_index, write_index};
use super::walker::Walker;
use crate::runtime::Chunk;
use crate::runtime::disk::{Access, damaged, page_bytes, read_ahead};

/// Below this, a splice costs more than a copy.
const MIN_SPLICE_BYTES: u64 = 32 << 10;
const MAX_AHEAD_BYTES: u64 = 4 << 20;
const TIME_SEARCH_BYTES: usize = 16 << 10;

impl Partition {
    /// Runs `read` until no truncation, deletion or replacement of segments has overlapped it.
    pub async fn undisturbed<T>(&self, read: impl AsyncFn() -> io::Result<T>) -> io::Result<T> {
        loop {
            self.changed.until(|| self.is_settled() || self.deleted.get() || self.shard.is_halted()).await;
            let version = self.version();
            if self.deleted.get() {
                return Err(self.gone());
            }
            self.shard.check()?;
            let outcome = read().await;
            if self.is_still(version) {
                return outcome;
            }
        }
    }

    fn is_settled(&self) -> bool {
        self.state.borrow().truncating.is_none() && !self.state.borrow().swapping
    }

    /// Whether what has been read since `version` can be believed.
    pub fn is_still(&self, version: (u64, u64)) -> bool {
        self.is_settled() && version == self.version() && !self.deleted.get()
    }

    /// While this stays the same, so does every byte that has been written.
    pub fn version(&self) -> (u64, u64) {
        let state = self.state.borrow();
        (state.generation, state.revision)
    }

    pub async fn read(
        self: &Rc<Self>,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
        may_splice: bool,
    ) -> io::Result<Read> {
        let base = {
            let state = self.state.borrow();
            if from < state.start {
                return Err(self.gone());
            }
            match state.tail.read(from, below, max_bytes, at_least_one) {
                Some(read) => return Ok(read),
                None if from >= below => return Ok(Read::empty(from)),
                None => state.segments[state.find_segment(from)].base.offset,
            }
        };
        let mut walker = self.walker_before(base, from).await?;
        // The page that holds the end of the segment may be written again, and must not be cached before then.
        let stable = walker.end - walker.end % page_bytes();
        let cached = if may_splice { Some(self.file(base, Access::Read).await?) } else { None };
        // Nor must those that a truncation could yet cut off.
        let committed = |segment: &Segment, index: &Index| {
            let point = index.last_where(|point| point.offset < segment.relative(below));
            point.map_or(0, |point| point.position - point.position % page_bytes())
        };
        let cacheable = self.with_index(base, committed).await?.min(stable);
        cached.iter().for_each(|cached| walker.prefer(cached.clone(), cacheable));
        let first = self.walk_to(&mut walker, base, from, drop).await?;
        if first.next_offset() > below || (first.size > max_bytes && !at_least_one) {
            return Ok(Read::empty(from));
        }

        let (start, written) = (walker.position, walker.end);
        let limit = start.saturating_add(max_bytes.max(first.size) as u64).min(written);
        if let Some(cached) = cached.as_ref().filter(|_| limit - start >= MIN_SPLICE_BYTES) {
            // The disk fetches the next range while the reader is busy with this one.
            let length = cacheable.saturating_sub(limit).min(limit - start).min(MAX_AHEAD_BYTES);
            cached.range(limit, length as usize).filter(|_| length > 0).into_iter().for_each(read_ahead);
        }
        let sparse = self.state.borrow().may_have_gap_at(from);
        let near_end = |segment: &Segment, index: &Index| {
            let below = segment.relative(below);
            let before = |limit| index.last_where(|point| point.position < limit && point.offset < below);
            // Among gaps, a batch that does not fit does not tell where the one before it ends.
            let point = before(limit).and_then(|last| if sparse { before(last.position) } else { Some(last) });
            point.map_or(0, |point| point.position)
        };
        walker.position = self.with_index(base, near_end).await?.max(start);
        let mut next_offset = None;
        while walker.position < limit {
            let header = self.intact_header(&mut walker, base).await?;
            next_offset.get_or_insert(header.base_offset);
            if walker.position + header.size as u64 > limit || header.next_offset() > below {
                break;
            }
            walker.skip(&header);
            next_offset = Some(header.next_offset());
        }
        let end = walker.position;

        let splice_end = end.min(stable);
        let mut chunks = Vec::new();
        if let Some(cached) = cached.filter(|_| splice_end >= start + MIN_SPLICE_BYTES) {
            chunks.extend(cached.range(start, (splice_end - start) as usize).map(Chunk::File));
        }
        let rest = if chunks.is_empty() { start } else { splice_end };
        if rest < end {
            let copied = self.file(base, Access::DirectRead).await?.read(rest, (end - rest) as usize).await?;
            if copied.len() as u64 != end - rest {
                return Err(self.damage(base, rest));
            }
            chunks.push(Chunk::Copied(copied));
        }
        Ok(Read { chunks, bytes: (end - start) as usize, next_offset: next_offset.unwrap_or(from) })
    }

    pub async fn read_verified(self: &Rc<Self>, from: Offset, max_bytes: usize) -> io::Result<Read> {
        let end = self.state.borrow().end().offset;
        let read = self.read(from, end, max_bytes, true, false).await?;
        let mut next = from;
        for chunk in &read.chunks {
            let Chunk::Copied(run) = chunk else { continue };
            let mut rest = &run[..];
            while !rest.is_empty() {
                let in_order = |header: &BatchHeader| {
                    (header.base_offset <= next || self.state.borrow().may_have_gap_at(header.base_offset))
                        && header.next_offset() > next
                };
                let Some(header) = batch::verify(rest).ok().filter(in_order) else {
                    return Err(damaged(&self.dir()?, &format!("the batch at offset {next} fails its checks")));
                };
                (next, rest) = (header.next_offset(), &rest[header.size..]);
            }
        }
        Ok(read)
    }

    /// Without its summary, the segment that holds `offset` is scanned at the next start, which deals with damage.
    pub async fn distrust(&self, offset: Offset) -> io::Result<()> {
        let base = {
            let state = self.state.borrow();
            state.segments[state.find_segment(offset)].base.offset
        };
        self.shard.disk.remove(&segment_file(&self.dir()?, base, SUMMARY)).await
    }

    pub async fn offset_for_time(self: &Rc<Self>, timestamp: i64, below: Offset) -> io::Result<Option<(Offset, i64)>> {
        let start = self.state.borrow().start;
        let reached =
            |segment: &&Segment| segment.extent.next_offset > start && segment.extent.latest.timestamp >= timestamp;
        let base = self.state.borrow().segments.iter().find(reached).map(|segment| segment.base.offset);
        let Some(base) = base else { return Ok(None) };
        let before = |segment: &Segment, index: &Index| match timestamp {
            ..0 => 0,
            _ => index.before_time(timestamp, segment.extent.latest),
        };
        let mut from = base + i64::from(self.with_index(base, before).await?);
        loop {
            let start = self.state.borrow().start;
            from = from.max(start);
            let read = self.read(from, below, TIME_SEARCH_BYTES, true, false).await?;
            if read.next_offset <= from {
                return Ok(None);
            }
            from = read.next_offset;
            for chunk in read.chunks {
                let (Chunk::Memory(run) | Chunk::Copied(run)) = chunk else { unreachable!("nothing was spliced") };
                let found = first_record_since(run, start, timestamp);
                if let Some(found) = found.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))? {
                    return Ok(Some(found));
                }
            }
        }
    }

    /// Walks to the written batch that holds `offset`. `passed` sees those from the last index point before it.
    pub async fn find_batch(
        self: &Rc<Self>,
        base: Offset,
        offset: Offset,
        passed: impl FnMut(BatchHeader),
    ) -> io::Result<(Walker, BatchHeader)> {
        let mut walker = self.walker_before(base, offset).await?;
        let header = self.walk_to(&mut walker, base, offset, passed).await?;
        Ok((walker, header))
    }

    /// From the last index point before `offset` to the end of what is written.
    async fn walker_before(self: &Rc<Self>, base: Offset, offset: Offset) -> io::Result<Walker> {
        let locate = |segment: &Segment, index: &Index| {
            let point = index.last_where(|point| point.offset < segment.relative(offset));
            (point.map_or(0, |point| point.position), self.state.borrow().written_part(segment).0)
        };
        let (position, written) = self.with_index(base, locate).await?;
        Ok(Walker::hopping(self.file(base, Access::DirectRead).await?, position, written))
    }

    async fn walk_to(
        &self,
        walker: &mut Walker,
        base: Offset,
        offset: Offset,
        mut passed: impl FnMut(BatchHeader),
    ) -> io::Result<BatchHeader> {
        loop {
            let header = self.intact_header(walker, base).await?;
            if header.next_offset() > offset {
                return Ok(header);
            }
            walker.skip(&header);
            passed(header);
        }
    }

    async fn intact_header(&self, walker: &mut Walker, base: Offset) -> io::Result<BatchHeader> {
        walker.header().await?.ok_or_else(|| self.damage(base, walker.position))
    }

    fn damage(&self, base: Offset, position: u64) -> io::Error {
        let reason = format!("there is no whole batch at byte {position}");
        self.dir().map_or_else(|gone| gone, |dir| damaged(&segment_file(&dir, base, LOG), &reason))
    }

    pub async fn with_index<T>(self: &Rc<Self>, base: Offset, ask: impl Fn(&Segment, &Index) -> T) -> io::Result<T> {
        loop {
            let (summary, empty) = {
                let state = self.state.borrow();
                match state.segments.get(state.find_segment(base)).filter(|segment| segment.base.offset == base) {
                    Some(segment @ Segment { index: Some(index), .. }) => return Ok(ask(segment, index)),
                    Some(Segment { saved: Some(summary), base, .. }) => {
                        (*summary, Segment::new(*base, summary.extent.index_interval))
                    }
                    _ => return Err(self.gone()),
                }
            };
            let version = self.version();
            let index = match load_index(&*self.shard.disk, &self.dir()?, base, &summary).await? {
                Some(index) => index,
                None if version != self.version() || self.state.borrow().swapping => return Err(self.gone()),
                None => self.rebuild_index(empty, &summary).await?,
            };
            self.shard.admit_index(self, base, index.memory_bytes());
            if version == self.version()
                && let Some(segment) = self.state.borrow_mut().segment_mut(base)
            {
                segment.index.get_or_insert(index);
            }
        }
    }

    async fn rebuild_index(self: &Rc<Self>, mut segment: Segment, summary: &Summary) -> io::Result<Index> {
        let (base, dir, length, version) = (segment.base.offset, self.dir()?, summary.extent.length, self.version());
        let has_aborts = summary.txn_index.length > 0;
        let before = if has_aborts { self.history_before(base).await? } else { None };
        let (knows_what_is_open, mut history) = (before.is_some(), before.unwrap_or_default());
        tracing::warn!("rebuilding the damaged indexes of {}", segment_file(&dir, base, LOG).display());
        let mut walker = Walker::scanning(self.file(base, Access::DirectRead).await?, 0, length);
        while walker.position < length {
            let header = self.intact_header(&mut walker, base).await?;
            segment.add(&header, 0);
            if has_aborts {
                let batch = walker.batch(&header).await?;
                if batch::verify(batch).is_err() {
                    return Err(self.damage(base, walker.position));
                }
                segment.add_abort(history.record(&header, batch, 0));
            }
            walker.skip(&header);
        }
        segment.seal();
        let index = segment.index.unwrap_or_default();
        if version != self.version() {
            return Err(self.gone());
        }
        // The list rightly differs once compaction has taken the starts of its transactions. If it differs for lack of
        // a history, readers would take aborted records for committed ones.
        if !knows_what_is_open && Digest::of(&index.aborts.0) != summary.txn_index {
            let reason = "its aborted transactions cannot be found again";
            self.report_damage(base, base, reason);
            return Err(io::Error::other(format!("{}: {reason}", segment_file(&dir, base, LOG).display())));
        }
        let aborts = has_aborts.then_some((TXN_INDEX, &index.aborts.0));
        for (extension, bytes) in [(INDEX, &index.offsets), (TIME_INDEX, &index.times)].into_iter().chain(aborts) {
            // Asked for each time, because a deleted log's directory may by now be its namesake's.
            write_index(&*self.shard.disk, &segment_file(&self.dir()?, base, extension), 0, bytes).await?;
        }
        // Or every load would rebuild it again.
        if self.is_still(version)
            && let Some(Segment { saved: Some(saved), .. }) = self.state.borrow_mut().segment_mut(base)
        {
            saved.txn_index = Digest::of(&index.aborts.0);
        }
        Ok(index)
    }

    /// Only where it can be loaded again, and no truncation is about to need it.
    pub fn unload_index(&self, base: Offset) {
        let mut state = self.state.borrow_mut();
        if state.truncating.is_none()
            && state.segments.last().is_some_and(|last| last.base.offset != base)
            && let Some(segment) = state.segment_mut(base)
            && segment.saved_length() == Some(segment.extent.length)
        {
            segment.index = None;
        }
    }
}

fn first_record_since(run: Bytes, start: Offset, timestamp: i64) -> Result<Option<(Offset, i64)>, batch::BatchError> {
    for batch in batch::split(run) {
        let (header, batch) = batch?;
        if header.max_timestamp >= timestamp {
            for record in Records::new(&batch)? {
                let record = record?;
                if record.offset >= start && record.timestamp >= timestamp {
                    return Ok(Some((record.offset, record.timestamp)));
                }
            }
        }
    }
    Ok(None)
}
