//! One log in memory, and the decisions about what to write where. No I/O.
//!
//! `synced <= written <= durable <= end`. What lies between `written` and `durable` is in the journal, and everything
//! after `written` is in the tail cache.

use std::collections::VecDeque;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use millrace_wire::Offset;
use millrace_wire::batch::BatchHeader;

use super::bounds::Bounds;
use super::damage::Repair;
use super::segment::{History, Segment, Snapshot};
use super::tail::Tail;
use super::{Mark, elapsed};
use crate::config::{Durability, TopicSettings};

/// This much earns a write and a sync of its own. Less goes through the journal.
pub const DIRECT_BYTES: u64 = 64 << 10;
/// Journalled bytes move to their segment once there are this many.
const BACKGROUND_WRITE_BYTES: u64 = 256 << 10;
/// The most that one round of writes takes, unless a single batch is larger.
const ROUND_BYTES: u64 = 8 << 20;

/// How the shard's checkpoint describes a log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Listing {
    Absent,
    Synced,
    /// It counts records that are not synced, so a reboot without a clean stop makes it lossy.
    Unsynced,
}

pub enum Job {
    /// Create the directory if need be, and have the checkpoint say this.
    List(Listing),
    Write(Round),
    Sync {
        segment: Offset,
    },
    /// With `trim`, first cut the preallocated space off the file.
    Save {
        snapshot: Box<Snapshot>,
        trim: bool,
    },
    Truncate(Offset),
    Restart(Offset),
}

/// Consecutive batches for one segment.
pub struct Round {
    pub segment: Offset,
    pub position: u64,
    pub batches: Vec<Bytes>,
    pub end: Mark,
    pub sync: bool,
    /// Earlier writes to the segment have not been synced.
    pub follows_unsynced: bool,
    /// What [`Bounds::gaps_to`] must be before these are written.
    pub gaps_to: Offset,
}

pub struct State {
    pub settings: TopicSettings,
    /// `None` until the first record.
    pub dir: Option<Rc<Path>>,
    /// Random, and new after each truncation: journal entries and checkpoints of another generation are void.
    pub generation: u64,
    /// What the next checkpoint will say.
    pub listing: Listing,
    /// What the last one did say.
    pub listed: Listing,
    /// Each starts where the one before it ends. Only the last may be empty, and it may then have no file.
    pub segments: Vec<Segment>,
    /// Rises whenever sealed segments are deleted or replaced.
    pub revision: u64,
    /// Their files are being replaced.
    pub swapping: bool,
    /// The writer has finished with the segments below this.
    pub sealed_to: Offset,
    pub start: Offset,
    /// As they are on disk.
    pub bounds: Bounds,
    /// The end of the last batch that was appended after a gap.
    pub gaps_to: Offset,
    /// The least cleaned offset of all the partition's replicas.
    pub cleaned_everywhere: Offset,
    pub history: History,
    pub tail: Tail,
    pub high_watermark: Offset,
    pub durable: Mark,
    pub written: Mark,
    pub synced: Mark,
    /// Also set during a restart.
    pub truncating: Option<Offset>,
    pub restarting: Option<Offset>,
    /// The base of a segment. See `damaged_segment`.
    pub damaged: Option<Offset>,
    pub repair: Option<Repair>,
    pub closing: bool,
    /// The file that is being written may be longer than its batches.
    pub preallocated: bool,
    write_to: Mark,
    sync_to: Mark,
    /// Each with whether it is the last for its segment, at least in this run.
    snapshots: VecDeque<(Snapshot, bool)>,
}

impl State {
    /// A log whose `segments` are all synced.
    pub fn new(settings: TopicSettings, generation: u64, segments: Vec<Segment>, history: History) -> Self {
        let end = segments.last().map_or(Mark::default(), Segment::end);
        Self {
            settings,
            dir: None,
            generation,
            listing: Listing::Absent,
            listed: Listing::Absent,
            revision: 0,
            swapping: false,
            sealed_to: segments.last().map_or(end, |last| last.base).offset,
            start: segments.first().map_or(end, |first| first.base).offset,
            bounds: Bounds::default(),
            gaps_to: Offset(0),
            cleaned_everywhere: Offset(0),
            segments,
            history,
            tail: Tail::new(end),
            high_watermark: Offset(0),
            durable: end,
            written: end,
            synced: end,
            truncating: None,
            restarting: None,
            damaged: None,
            repair: None,
            closing: false,
            preallocated: false,
            write_to: end,
            sync_to: end,
            snapshots: VecDeque::new(),
        }
    }

    pub fn cleaned_offset(&self) -> Offset {
        self.bounds.cleaned.max(self.bounds.start)
    }

    pub fn may_have_gap_at(&self, offset: Offset) -> bool {
        offset < self.gaps_to.max(self.bounds.gaps_to)
    }

    pub fn end(&self) -> Mark {
        self.tail.end()
    }

    /// The place in `segments` of the one that holds `offset`, or would.
    pub fn find_segment(&self, offset: Offset) -> usize {
        self.segments.partition_point(|segment| segment.base.offset <= offset).saturating_sub(1)
    }

    /// How many bytes of a segment are in its file, and the offset after them.
    pub fn written_part(&self, segment: &Segment) -> (u64, Offset) {
        match self.written {
            written if written.offset >= segment.extent.next_offset => {
                (segment.extent.length, segment.extent.next_offset)
            }
            written => (written.bytes.saturating_sub(segment.base.bytes), written.offset),
        }
    }

    pub fn segment_mut(&mut self, base: Offset) -> Option<&mut Segment> {
        let found = self.find_segment(base);
        self.segments.get_mut(found).filter(|segment| segment.base.offset == base)
    }

    /// It is below the start if records of an open transaction were deleted.
    pub fn stable_below(&self) -> Offset {
        self.history.producers.first_unstable().map_or(self.high_watermark, |first| first.min(self.high_watermark))
    }

    pub fn set_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = offset.clamp(self.start, self.end().offset);
        self.history.producers.commit(self.high_watermark);
    }

    pub fn append(&mut self, header: &BatchHeader, batch: Bytes, now_ms: i64, summary_interval_bytes: u64) {
        assert!(self.truncating.is_none(), "an append during a truncation");
        let end = self.end().offset;
        assert!(header.size == batch.len() && may_follow(&self.segments, header), "not the log's next batch");
        let TopicSettings { segment_bytes, segment_age, index_interval_bytes, .. } = self.settings;
        let full = |last: &Segment| {
            !last.has_room(header, segment_bytes) || elapsed(last.extent.started_ms, now_ms) >= segment_age
        };
        match self.segments.last() {
            None => self.segments.push(Segment::new(self.end(), index_interval_bytes)),
            Some(last) if full(last) => self.roll(),
            Some(_) => {}
        }
        let last = self.segments.last_mut().expect("there is a segment with room");
        last.add(header, now_ms);
        let unsaved_bytes = last.extent.length - last.saved_length().unwrap_or(0);
        last.add_abort(self.history.record(header, &batch, now_ms));
        self.tail.push(batch, header.next_offset());

        if unsaved_bytes >= summary_interval_bytes && self.snapshots.is_empty() {
            self.snapshot(false);
        }
        let unassigned_bytes = self.end().bytes - self.write_to.max(self.durable).bytes;
        // The journal never takes the batch after a gap, so a gap that its replay meets is a loss.
        let follows_gap = header.base_offset != end;
        if follows_gap {
            self.gaps_to = header.next_offset();
        }
        if follows_gap || unassigned_bytes >= DIRECT_BYTES {
            self.bypass_journal();
        }
    }

    /// Seals the last segment, unless it is empty, and starts another.
    pub fn roll(&mut self) {
        if let Some(last) = self.segments.last_mut().filter(|last| last.extent.length > 0) {
            last.seal();
            self.snapshot(true);
            self.segments.push(Segment::new(self.end(), self.settings.index_interval_bytes));
        }
    }

    fn snapshot(&mut self, last_of_segment: bool) {
        let Some(last) = self.segments.last() else { return };
        self.snapshots.push_back((last.snapshot(&self.history), last_of_segment));
        if last_of_segment {
            self.flush(self.end());
        }
    }

    /// Leaves it to the segment's own writes to make everything so far durable.
    pub fn bypass_journal(&mut self) {
        self.write_to = self.end();
    }

    /// Asks for the segments to be written and synced up to `mark`.
    pub fn flush(&mut self, mark: Mark) {
        self.write_to = self.write_to.max(mark);
        self.sync_to = self.sync_to.max(mark);
    }

    /// Whether the batches after `durable` are the journal's to take. They are then under `DIRECT_BYTES`.
    pub fn wants_journal(&self) -> bool {
        self.write_to <= self.durable && self.durable < self.end() && !self.wants_listing()
    }

    /// No batch is stored until the checkpoint lists the log.
    fn wants_listing(&self) -> bool {
        self.durable < self.end() && self.listed < self.needed_listing()
    }

    pub fn needs_sync(&self) -> bool {
        self.settings.durability == Durability::Fsync || self.listed != Listing::Unsynced
    }

    fn needed_listing(&self) -> Listing {
        match self.settings.durability {
            Durability::Fsync => Listing::Synced,
            Durability::Written => Listing::Unsynced,
        }
    }

    fn wants_write(&self) -> bool {
        self.written < self.write_to || self.durable.bytes - self.written.bytes >= BACKGROUND_WRITE_BYTES
    }

    pub fn has_work(&self) -> bool {
        self.wants_listing()
            || self.wants_write()
            || self.synced < self.sync_to
            || !self.snapshots.is_empty()
            || self.truncating.is_some()
    }

    /// One job runs at a time, so no two writes are ever in flight on one block.
    pub fn next_job(&mut self) -> Option<Job> {
        // Not before, or producers would wait for a sync that only the summary needs.
        if let Some(end) = self.snapshots.front().map(|(snapshot, _)| snapshot.end()).filter(|&end| end <= self.durable)
        {
            self.flush(end);
        }
        if self.wants_listing() {
            return Some(Job::List(self.needed_listing()));
        }
        let synced = self.synced;
        if let Some((snapshot, trim)) = self.snapshots.pop_front_if(|(snapshot, _)| snapshot.end() <= synced) {
            return Some(Job::Save { snapshot: Box::new(snapshot), trim });
        }
        let snapshot_end = self.snapshots.front().map(|(snapshot, _)| snapshot.end());
        if self.wants_write() && snapshot_end.is_none_or(|end| self.written < end) {
            return Some(Job::Write(self.next_round(snapshot_end)));
        }
        if self.synced < self.sync_to {
            return Some(Job::Sync { segment: self.segments[self.find_segment(synced.offset)].base.offset });
        }
        if let Some(offset) = self.restarting {
            let has_dir = self.listed != Listing::Absent;
            return Some(if has_dir { Job::Restart(offset) } else { Job::List(self.needed_listing()) });
        }
        if let Some(offset) = self.truncating {
            return Some(Job::Truncate(offset));
        }
        let unsaved = self.segments.last().is_some_and(|last| last.saved_length() != Some(last.extent.length));
        if self.closing && (unsaved || self.preallocated) {
            self.snapshot(true);
            return self.next_job();
        }
        None
    }

    /// A segment ends with a snapshot, so a round never spans two, and none is created before the last is sealed.
    fn next_round(&mut self, snapshot_end: Option<Mark>) -> Round {
        let awaited = self.write_to > self.durable;
        let limit = if awaited { self.end() } else { self.durable };
        let limit = snapshot_end.map_or(limit, |end| end.min(limit));
        let (start, mut end, mut batches) = (self.written, self.written, Vec::new());
        for (next, batch) in self.tail.from(start.offset).take_while(|(next, _)| *next <= limit) {
            if end > start && next.bytes - start.bytes > ROUND_BYTES {
                break;
            }
            batches.push(batch.clone());
            end = *next;
        }
        self.write_to = self.write_to.max(end);
        let base = self.segments[self.find_segment(start.offset)].base;
        Round {
            segment: base.offset,
            position: start.bytes - base.bytes,
            batches,
            end,
            sync: self.synced < self.sync_to || (end > self.durable && self.needs_sync()),
            follows_unsynced: self.synced < start,
            gaps_to: self.gaps_to,
        }
    }

    pub fn handle_saved(&mut self, snapshot: &Snapshot, last_of_segment: bool) {
        let sealed = self.segments.last().is_some_and(|last| last.base != snapshot.base);
        let segment =
            self.segment_mut(snapshot.base.offset).expect("a segment stays until the writer has finished with it");
        segment.saved = Some(snapshot.summary);
        if sealed && snapshot.end() == segment.end() {
            segment.index = None;
        }
        if sealed && last_of_segment {
            self.sealed_to = snapshot.end().offset;
        }
    }

    /// The files now end at `end`, in the segment at `place`. See [`Segment::cut`] for `kept`.
    pub fn handle_cut(&mut self, place: usize, end: Mark, kept: &[BatchHeader], generation: u64) {
        self.segments.truncate(place + 1);
        self.segments[place].cut(end, kept);
        self.tail.cut(end);
        self.truncating = self.truncating.filter(|&offset| offset < end.offset).or(self.restarting);
        self.end_at(end, generation);
    }

    /// The files are gone, and the log goes on from `offset`.
    pub fn handle_restarted(&mut self, offset: Offset, generation: u64) {
        let end = Mark { offset, bytes: 0 };
        self.segments = vec![Segment::new(end, self.settings.index_interval_bytes)];
        (self.history, self.tail) = (History::default(), Tail::new(end));
        (self.start, self.bounds.start, self.damaged) = (offset, offset, None);
        self.restarting = self.restarting.filter(|&wanted| wanted != offset);
        self.truncating = self.restarting;
        self.end_at(end, generation);
    }

    fn end_at(&mut self, end: Mark, generation: u64) {
        (self.durable, self.written, self.synced, self.write_to, self.sync_to) = (end, end, end, end, end);
        (self.generation, self.preallocated) = (generation, false);
        self.damaged = self.damaged.filter(|&base| base < end.offset);
        if let Some(repair) = self.repair.as_mut().filter(|_| self.truncating.is_none()) {
            repair.is_cutting = false;
        }
        self.sealed_to = self.segments.last().map_or(end, |last| last.base).offset;
        for offset in [&mut self.start, &mut self.gaps_to, &mut self.cleaned_everywhere] {
            *offset = end.offset.min(*offset);
        }
        self.set_high_watermark(self.high_watermark);
    }
}

/// Whether a batch's offsets can come next. A log that starts in the middle of a batch holds all of that batch.
pub fn may_follow(segments: &[Segment], header: &BatchHeader) -> bool {
    let end = segments.last().map_or(Offset(0), |last| last.extent.next_offset);
    header.base_offset >= end || (header.next_offset() > end && segments.iter().all(|any| any.extent.length == 0))
}
