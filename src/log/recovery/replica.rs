//! One replica's way through recovery: inspected, continued from the journal, judged, and only then repaired.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use millrace_wire::Offset;
use millrace_wire::batch::{self, BatchHeader};

use super::RecoveredLog;
use super::inspect::{Inspection, inspect};
use crate::log::bounds::Bounds;
use crate::log::checkpoint::Entry;
use crate::log::compaction::swap;
use crate::log::damage::aside_path;
use crate::log::layout::{INDEX, LOG, SUMMARY, TIME_INDEX, TXN_INDEX, parse_segment_name, replica_dir, segment_file};
use crate::log::segment::Segment;
use crate::log::writer::take_proper_name;
use crate::log::{LogIdentity, replica_file};
use crate::runtime::disk::{Access, BLOCK_BYTES, Buffer, Disk, File};

const COPY_BYTES: usize = 1 << 20;
/// What is safe to assume in place of a damaged file. The leader tells the start again, and compaction starts over.
static UNKNOWN_BOUNDS: Bounds = Bounds {
    start: Offset(0),
    cleaned: Offset(0),
    gaps_to: Offset(i64::MAX / 2),
    tombstones: Vec::new(),
    damaged: None,
};

pub struct Replica {
    pub identity: LogIdentity,
    pub generation: u64,
    dir: PathBuf,
    index_interval: u32,
    found: Inspection,
    /// As they are on disk, unless they are damaged.
    bounds: Option<Bounds>,
    /// Batches from the journal that the segments lack.
    journalled: BTreeMap<Offset, (BatchHeader, Bytes)>,
    /// For each segment that the journal continues: where, and with what.
    additions: BTreeMap<Offset, (u64, Vec<Bytes>)>,
    /// What a checkpoint says of this generation.
    checkpointed: Option<Entry>,
}

impl Replica {
    /// `None` if the directory does not say whose it is.
    pub async fn open(disk: &dyn Disk, dir: PathBuf, index_interval: u32) -> io::Result<Option<Self>> {
        let Some((identity, generation)) = replica_file::load(disk, &dir).await? else { return Ok(None) };
        swap::recover(disk, &dir).await?;
        let bounds = Bounds::load(disk, &dir).await?;
        let found = inspect(disk, &dir, index_interval, bounds.as_ref().unwrap_or(&UNKNOWN_BOUNDS).gaps_to).await?;
        let (journalled, additions) = (BTreeMap::new(), BTreeMap::new());
        Ok(Some(Self {
            identity,
            generation,
            dir,
            index_interval,
            found,
            bounds,
            journalled,
            additions,
            checkpointed: None,
        }))
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Entries may come in any order, since within a generation an offset has only one batch.
    pub fn offer_journalled(&mut self, batches: Bytes) {
        for (header, batch) in batch::split(batches).flatten() {
            if header.base_offset >= self.found.end().offset {
                // Copied, so that the journal file's buffer can go.
                self.journalled.insert(header.base_offset, (header, Bytes::copy_from_slice(&batch)));
            }
        }
    }

    pub fn offer_checkpointed(&mut self, entry: Entry) {
        if self.checkpointed.is_none_or(|known| known.durable_offset < entry.durable_offset) {
            self.checkpointed = Some(entry);
        }
    }

    /// Continues the log from the journal, in memory, and says why it is lossy if it is.
    pub fn judge(&mut self) -> Option<String> {
        let found = &mut self.found;
        for (header, batch) in std::mem::take(&mut self.journalled).into_values() {
            let end = found.end();
            if !found.is_continued_by(&header, Offset(0)) {
                found.loss.get_or_insert("the journal goes on after a gap".to_owned());
                break;
            }
            if !found.segments.last().is_some_and(|last| last.has_room(&header, u64::MAX)) {
                if let Some(last) = found.segments.last_mut() {
                    last.seal();
                    found.rebuilt.push(last.snapshot(&found.history));
                }
                found.segments.push(Segment::new(end, self.index_interval));
            }
            let base = found.segments.last().map_or(end, |last| last.base);
            found.scanned.insert(base.offset);
            found.add(&header, &batch);
            self.additions.entry(base.offset).or_insert((end.bytes - base.bytes, Vec::new())).1.push(batch);
        }
        let end = found.end().offset;
        if let Some(Entry { durable_offset, .. }) = self.checkpointed.filter(|entry| entry.durable_offset > end) {
            found.loss.get_or_insert(format!("it was durable up to offset {durable_offset}"));
        }
        let last = found.segments.last().map_or(end, |last| last.base.offset);
        let file = segment_file(&self.dir, last, LOG);
        found
            .loss
            .as_ref()
            .map(|loss| format!("its intact batches end at offset {end} in {}, and {loss}", file.display()))
    }

    /// Makes the files durable and exactly as long as what was found. A crash at any point can be recovered from.
    pub async fn repair(mut self, disk: &dyn Disk, root: &Path, is_vouched_for: bool) -> io::Result<RecoveredLog> {
        self.set_stranded_aside(disk).await?;
        if self.found.loss.is_some() || !is_vouched_for {
            self.copy_cut_segments_aside(disk).await?;
        }
        let cleaned = self.bounds != Some(Bounds::default())
            || self.found.segments.first().is_some_and(|first| first.base.offset > Offset(0));
        if cleaned {
            // What a killed process said of its bounds and origin must be durable before anything relies on it.
            disk.sync_dir(&self.dir).await?;
        }
        for name in &self.found.leftovers {
            disk.remove(&self.dir.join(name)).await?;
        }
        for segment in self.found.segments.iter().filter(|segment| self.found.scanned.contains(&segment.base.offset)) {
            self.complete(disk, segment).await?;
        }
        for snapshot in &self.found.rebuilt {
            snapshot.save(disk, &self.dir).await?;
            if let Some(segment) = self.found.segments.iter_mut().find(|segment| segment.base == snapshot.base) {
                (segment.saved, segment.index) = (Some(snapshot.summary), None);
            }
        }
        let mut bounds = self.bounds.as_ref().unwrap_or(&UNKNOWN_BOUNDS).clone();
        bounds.cut(self.found.end().offset);
        if self.bounds.as_ref() != Some(&bounds) {
            bounds.store(disk, &self.dir).await?;
        }
        let lost = self.found.loss.is_some();
        // A killed process may have left the generation, or the directory, changed but not synced.
        if lost || self.checkpointed.is_none() || !self.found.scanned.is_empty() {
            disk.sync_dir(&self.dir).await?;
        }
        if lost {
            // Its offsets will be used again.
            self.generation = fastrand::u64(..);
        }
        if lost || self.checkpointed.is_none() {
            replica_file::store(disk, &self.dir, &self.identity, self.generation).await?;
        }
        if self.dir != replica_dir(root, &self.identity) {
            self.dir = take_proper_name(disk, root, &self.dir, &self.identity).await?;
        }
        let high_watermark =
            self.checkpointed.map_or(Offset(0), |entry| entry.high_watermark.min(self.found.end().offset));
        let Self { identity, dir, generation, found: Inspection { segments, history, .. }, .. } = self;
        Ok(RecoveredLog { identity, dir, generation, segments, history, bounds, high_watermark })
    }

    /// Segments beyond damage are kept for an operator, since this replica may be the only one.
    async fn set_stranded_aside(&self, disk: &dyn Disk) -> io::Result<()> {
        if self.found.stranded.is_empty() {
            return Ok(());
        }
        for entry in disk.list(&self.dir).await? {
            let path = self.dir.join(&entry.name);
            match parse_segment_name(&entry.name).filter(|(base, _)| self.found.stranded.contains(base)) {
                Some((base, LOG)) => disk.rename(&path, &aside_path(disk, &self.dir, base).await?).await?,
                Some((_, INDEX | TIME_INDEX | TXN_INDEX | SUMMARY)) => disk.remove(&path).await?,
                _ => {}
            }
        }
        Ok(())
    }

    /// What follows the intact batches of a segment is about to be cut off, and may be more than a torn write.
    async fn copy_cut_segments_aside(&self, disk: &dyn Disk) -> io::Result<()> {
        for segment in self.found.segments.iter().filter(|segment| self.found.scanned.contains(&segment.base.offset)) {
            let base = segment.base.offset;
            let file = disk.open(&segment_file(&self.dir, base, LOG), Access::Direct).await?;
            let intact = self.additions.get(&base).map_or(segment.extent.length, |(position, _)| *position);
            let (length, mut has_more) = (file.length().await?, false);
            for position in (intact..length).step_by(COPY_BYTES) {
                has_more = has_more || file.read(position, COPY_BYTES).await?.iter().any(|&byte| byte != 0);
            }
            if has_more {
                let path = aside_path(disk, &self.dir, base).await?;
                if let Err(error) = copy(disk, &*file, intact..length, &path).await {
                    _ = disk.remove(&path).await;
                    let reason = format!("cannot keep {} bytes in {}: {error}", length - intact, path.display());
                    return Err(io::Error::new(error.kind(), reason));
                }
                disk.sync_dir(&self.dir).await?;
                tracing::warn!("keeping a segment's bytes from {intact} on in {}", path.display());
            }
        }
        Ok(())
    }

    async fn complete(&self, disk: &dyn Disk, segment: &Segment) -> io::Result<()> {
        let base = segment.base.offset;
        if segment.saved.is_none() {
            // One that was not trusted now must not be trusted later, when the file has grown again.
            disk.remove(&segment_file(&self.dir, base, SUMMARY)).await?;
        }
        let file = disk.open(&segment_file(&self.dir, base, LOG), Access::Direct).await?;
        if let Some((position, batches)) = self.additions.get(&base) {
            let partial = position % BLOCK_BYTES;
            let mut buffer = Buffer::from(&file.read(position - partial, partial as usize).await?[..]);
            batches.iter().for_each(|batch| buffer.extend(batch));
            buffer.pad();
            file.write(position - partial, buffer, false).await?;
        }
        file.set_length(segment.extent.length).await?;
        file.sync().await
    }
}

async fn copy(disk: &dyn Disk, file: &dyn File, range: Range<u64>, path: &Path) -> io::Result<()> {
    let copy = disk.open(path, Access::Buffered).await?;
    for position in range.clone().step_by(COPY_BYTES) {
        let bytes = file.read(position, COPY_BYTES).await?;
        copy.write(position - range.start, Buffer::from(&bytes[..]), false).await?;
    }
    copy.sync().await
}
