//! Cutting the end off a log. Everything has been written and synced first, so the journal holds nothing it needs.

use std::io;
use std::rc::Rc;

use millrace_wire::Offset;

use super::layout::{INDEX, LOG, SUMMARY, TIME_INDEX, segment_file};
use super::partition::Partition;
use super::recovery::inspect;
use super::{LogEvent, Mark, replica_file};

impl Partition {
    pub async fn truncate(self: &Rc<Self>, offset: Offset) -> io::Result<()> {
        let place = self.state.borrow().find_segment(offset);
        let base = self.state.borrow().segments[place].base;
        let mut kept = Vec::new();
        let (walker, first_removed) = match self.find_batch(base.offset, offset, |header| kept.push(header)).await {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                self.distrust(offset).await?;
                return Err(error);
            }
            found => found?,
        };
        let end = Mark { offset: first_removed.base_offset, bytes: base.bytes + walker.position };

        let generation = fastrand::u64(..);
        self.shard.watched(self.cut_files(place, walker.position, generation)).await?;
        let mut producers = self.state.borrow().history.producers.clone();
        if !producers.truncate(end.offset) {
            let interval = self.state.borrow().settings.index_interval_bytes;
            producers = inspect(&*self.shard.disk, &self.dir()?, interval).await?.history.producers;
        }
        self.change_tail(|state| {
            state.history.producers = producers;
            state.handle_cut(place, end, &kept, generation);
        });
        self.shard.limit_eviction(self, Some(end));
        self.shard.checkpoints.note_change();
        if self.state.borrow().truncating.is_none() && !self.deleted.get() {
            self.shard.emit(LogEvent::Truncated(self.identity.partition));
        }
        Ok(())
    }

    /// Whatever promises that the removed batches exist goes before they do, so a crash leaves a longer log, not one
    /// that looks damaged.
    async fn cut_files(&self, place: usize, length: u64, generation: u64) -> io::Result<()> {
        let (disk, dir) = (&*self.shard.disk, self.dir()?);
        replica_file::store(disk, &dir, &self.identity, generation).await?;

        let (bases, saved_length) = {
            let segments = &self.state.borrow().segments[place..];
            (segments.iter().map(|segment| segment.base.offset).collect::<Vec<_>>(), segments[0].saved_length())
        };
        for &base in bases[1..].iter().rev() {
            for extensions in [&[SUMMARY, INDEX, TIME_INDEX][..], &[LOG]] {
                for extension in extensions {
                    disk.remove(&segment_file(&dir, base, extension)).await?;
                }
                disk.sync_dir(&dir).await?;
            }
            self.shard.descriptors.forget(self.identity.partition, base);
        }
        if saved_length > Some(length) {
            disk.remove(&segment_file(&dir, bases[0], SUMMARY)).await?;
            disk.sync_dir(&dir).await?;
        }
        self.cut_file(bases[0], length).await
    }
}
