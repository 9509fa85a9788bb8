//! Putting one compacted segment in the place of several.
//!
//! Its files are staged and synced. Storing its summary as `<base>.swap` then decides the swap: from there on it is
//! finished, by recovery if need be.

use std::io;
use std::path::Path;

use millrace_wire::Offset;

use crate::log::layout::{
    INDEX, LOG, SEGMENT_FILES, STAGED, SUMMARY, SWAP, TIME_INDEX, TXN_INDEX, parse_segment_name, segment_file,
    staged_file,
};
use crate::log::partition::Partition;
use crate::log::retention::remove_segments;
use crate::log::segment::{SUMMARY_FILE, Segment, Snapshot, read_summary};
use crate::runtime::disk::{Disk, Entry, write_file};

const STAGED_FILES: [&str; 3] = [LOG, INDEX, TIME_INDEX];

impl Partition {
    /// `segment` has its `.log` staged, and replaces those from its base to the one at `last`. The caller has the turn.
    pub(super) async fn swap_in(&self, segment: Segment, last: Offset, pass_end: Offset) -> io::Result<()> {
        let (disk, dir, end) = (&*self.shard.disk, self.dir()?, segment.extent.next_offset);
        let mut history = self.history_after(last, end).await?;
        // A log that is cut back to here may never get the markers again.
        history.producers.settle(end);
        let snapshot = segment.snapshot(&history);
        let index = segment.index.unwrap_or_default();
        for (extension, bytes) in [(INDEX, &index.offsets), (TIME_INDEX, &index.times)] {
            write_file(disk, &staged_file(&dir, segment.base.offset, extension), bytes).await?;
        }
        let decided = async {
            self.change_bounds(|bounds| bounds.gaps_to = bounds.gaps_to.max(end).max(pass_end)).await?;
            disk.sync_dir(&dir).await?;
            self.swap(&dir, &snapshot).await
        };
        self.shard.halt_on_error(decided.await);
        self.shard.check()
    }

    async fn swap(&self, dir: &Path, snapshot: &Snapshot) -> io::Result<()> {
        let (disk, base, end) = (&*self.shard.disk, snapshot.base.offset, snapshot.end().offset);
        SUMMARY_FILE.store(disk, &segment_file(dir, base, SWAP), &snapshot.body).await?;
        self.state.borrow_mut().swapping = true;
        install_staged(disk, dir, base).await?;

        let Snapshot { summary, .. } = *snapshot;
        let segment = Segment { base: snapshot.base, extent: summary.extent, index: None, saved: Some(summary) };
        let mut replaced = Vec::new();
        self.change_tail(|state| {
            let places = state.find_segment(base)..state.find_segment(end);
            state.tail.evict(state.segments[places.end].base);
            replaced.extend(state.segments.splice(places, [segment]));
            (state.swapping, state.revision) = (false, state.revision + 1);
        });
        self.shard.descriptors.forget(self.identity.partition, base..end);
        self.changed.raise();

        let merged: Vec<_> = replaced[1..].iter().map(|segment| segment.base.offset).collect();
        finish(disk, dir, base, &merged).await?;
        let old_bytes: u64 = replaced.iter().map(|segment| segment.extent.length).sum();
        let mut cleaning = self.shard.cleaning.borrow_mut();
        cleaning.compacted_bytes += old_bytes;
        cleaning.reclaimed_bytes += old_bytes.saturating_sub(summary.extent.length);
        Ok(())
    }
}

/// Those that are missing were installed before a crash.
async fn install_staged(disk: &dyn Disk, dir: &Path, base: Offset) -> io::Result<()> {
    for extension in STAGED_FILES {
        match disk.rename(&staged_file(dir, base, extension), &segment_file(dir, base, extension)).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            renamed => renamed?,
        }
    }
    Ok(())
}

async fn finish(disk: &dyn Disk, dir: &Path, base: Offset, merged: &[Offset]) -> io::Result<()> {
    remove_segments(disk, dir, merged).await?;
    disk.remove(&segment_file(dir, base, TXN_INDEX)).await?;
    disk.sync_dir(dir).await?;
    disk.rename(&segment_file(dir, base, SWAP), &segment_file(dir, base, SUMMARY)).await?;
    disk.sync_dir(dir).await
}

pub(super) async fn discard_staged(disk: &dyn Disk, dir: &Path, base: Offset) -> io::Result<()> {
    for extension in STAGED_FILES {
        disk.remove(&staged_file(dir, base, extension)).await?;
    }
    Ok(())
}

/// Finishes the swap that was decided, if there is one, and removes what was staged for any other.
pub async fn recover(disk: &dyn Disk, dir: &Path) -> io::Result<()> {
    let entries = disk.list(dir).await?;
    let files = || entries.iter().filter_map(|Entry { name, .. }| parse_segment_name(name));
    for (base, _) in files().filter(|&(_, extension)| extension == SWAP) {
        // A killed process may have decided without syncing.
        disk.sync_dir(dir).await?;
        let path = segment_file(dir, base, SWAP);
        let Some((summary, _)) = read_summary(disk, &path).await? else {
            // Inspection then finds the old segments, or damage.
            disk.remove(&path).await?;
            continue;
        };
        let is_merged = |&(other, extension): &(Offset, &str)| {
            base < other && other < summary.extent.next_offset && SEGMENT_FILES.contains(&extension)
        };
        let mut merged: Vec<_> = files().filter(is_merged).map(|(other, _)| other).collect();
        merged.dedup();
        install_staged(disk, dir, base).await?;
        finish(disk, dir, base, &merged).await?;
    }
    let is_unfinished = |extension: &str| extension.ends_with(STAGED) || extension.ends_with(".tmp");
    for (base, extension) in files().filter(|(_, extension)| is_unfinished(extension)) {
        disk.remove(&segment_file(dir, base, extension)).await?;
    }
    Ok(())
}
