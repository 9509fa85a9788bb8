//! Finds the intact part of a replica's segments. It changes nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use bytes::Bytes;
use millrace_wire::Offset;
use millrace_wire::batch::BatchHeader;

use crate::log::bounds::load_origin;
use crate::log::layout::{
    INDEX, LOG, ORIGIN, SEGMENT_FILES, SUMMARY, TIME_INDEX, TXN_INDEX, parse_segment_name, segment_file, segment_name,
};
use crate::log::segment::{History, Segment, Snapshot, Summary, load_index, load_summary};
use crate::log::state::may_follow;
use crate::log::walker::Walker;
use crate::log::{Mark, now_ms};
use crate::runtime::disk::{Access, Disk, damaged};

#[derive(Default)]
pub struct Inspection {
    pub segments: Vec<Segment>,
    pub history: History,
    /// New summaries and indexes for the sealed segments that had to be scanned.
    pub rebuilt: Vec<Snapshot>,
    /// Segments that were scanned, and so must be cut to their batches and synced.
    pub scanned: BTreeSet<Offset>,
    /// Segments that do not continue the intact part.
    pub stranded: BTreeSet<Offset>,
    /// The names of files that an interrupted deletion left.
    pub leftovers: Vec<String>,
    /// Why batches that were once synced are known to be gone.
    pub loss: Option<String>,
}

impl Inspection {
    pub fn end(&self) -> Mark {
        self.segments.last().map_or(Mark::default(), Segment::end)
    }

    /// The checksum covers neither offset nor epoch, so their order is checked too.
    pub fn is_continued_by(&self, header: &BatchHeader, gaps_to: Offset) -> bool {
        (header.base_offset == self.end().offset
            || (header.base_offset < gaps_to && may_follow(&self.segments, header)))
            && header.leader_epoch >= self.history.epochs.last()
    }

    pub fn add(&mut self, header: &BatchHeader, batch: &[u8]) {
        let now_ms = now_ms();
        // When it arrived is not known any more, and its own time is the best guess.
        let arrived_ms = if header.max_timestamp > 0 { header.max_timestamp.min(now_ms) } else { now_ms };
        let last = self.segments.last_mut().expect("batches are added to a segment");
        last.add(header, arrived_ms);
        last.add_abort(self.history.record(header, batch, now_ms));
    }
}

pub async fn inspect(disk: &dyn Disk, dir: &Path, index_interval: u32, gaps_to: Offset) -> io::Result<Inspection> {
    let entries = disk.list(dir).await?;
    let lengths: BTreeMap<_, _> =
        entries.iter().filter_map(|entry| Some((parse_segment_name(&entry.name)?, entry.length))).collect();
    let bases = lengths.keys().filter(|(_, extension)| [LOG, SUMMARY].contains(extension)).map(|&(base, _)| base);
    let mut found = Inspection::default();
    let origin = lengths.keys().rfind(|(_, extension)| *extension == ORIGIN).map(|&(base, _)| base);
    if let Some(origin) = origin {
        found.history = load_origin(disk, dir, origin).await?;
    }
    let mut next = Mark { offset: origin.unwrap_or_default(), bytes: 0 };
    let mut bases = bases.filter(|&base| base >= next.offset).collect::<BTreeSet<_>>();
    let left_over = |&&(base, extension): &&(Offset, &str)| {
        base < next.offset && (extension == ORIGIN || SEGMENT_FILES.contains(&extension))
    };
    found.leftovers =
        lengths.keys().filter(left_over).map(|&(base, extension)| segment_name(base, extension)).collect();
    // Only the last of a run of summaries needs its history parsed.
    let mut unparsed: Option<Bytes> = None;
    let parse = |json: Bytes| serde_json::from_slice(&json).map_err(|error| damaged(dir, &error.to_string()));

    while bases.remove(&next.offset) {
        let base = next;
        let length = |extension| lengths.get(&(base.offset, extension)).copied();
        let (file_length, is_last) = (length(LOG).unwrap_or(0), bases.is_empty());
        let summary = load_summary(disk, dir, base.offset).await?;
        let promised = summary.as_ref().map(|(summary, _)| summary.extent);

        let mut segment = Segment::new(base, promised.map_or(index_interval, |extent| extent.index_interval));
        if let Some((summary, history)) = summary.filter(|(summary, _)| summary.extent.length <= file_length) {
            let Summary { extent, index, time_index, txn_index } = summary;
            // A sealed segment's indexes are checked when they are first used.
            let sealed = extent.length == file_length
                && bases.contains(&extent.next_offset)
                && (length(INDEX), length(TIME_INDEX)) == (Some(index.length as u64), Some(time_index.length as u64))
                && length(TXN_INDEX).unwrap_or(0) >= txn_index.length as u64;
            let mut index = if sealed { None } else { load_index(disk, dir, base.offset, &summary).await? };
            if sealed || index.is_some() {
                index.iter_mut().for_each(|index| index.rewind(extent.length));
                (segment, unparsed) = (Segment { base, extent, index, saved: Some(summary) }, Some(history));
            }
        }
        let (trusted, has_index) = (segment.saved_length(), segment.index.is_some());
        found.segments.push(segment);
        if !has_index {
            next = found.end();
            continue;
        }

        if let Some(json) = unparsed.take() {
            found.history = parse(json)?;
        }
        if trusted != Some(file_length) || !is_last {
            found.scanned.insert(base.offset);
        }
        if trusted.unwrap_or(0) < file_length {
            let file = disk.open(&segment_file(dir, base.offset, LOG), Access::DirectRead).await?;
            let mut walker = Walker::scanning(file, trusted.unwrap_or(0), file_length);
            while let Some(header) = walker.verified().await?.filter(|header| found.is_continued_by(header, gaps_to)) {
                found.add(&header, walker.batch(&header).await?);
                walker.skip(&header);
            }
        }
        next = found.end();
        if promised.is_some_and(|extent| extent.next_offset > next.offset) {
            found.loss = Some("a segment is damaged or cut short".to_owned());
        }
        if let Some(segment) = found.segments.last_mut().filter(|_| bases.contains(&next.offset)) {
            segment.seal();
            found.rebuilt.push(segment.snapshot(&found.history));
        }
    }
    if found.segments.is_empty() && origin.is_some() {
        found.segments.push(Segment::new(next, index_interval));
    }
    if let Some(next) = bases.first() {
        found.loss = Some(format!("a later segment starts at offset {next}"));
    }
    found.stranded = bases;
    Ok(found)
}
