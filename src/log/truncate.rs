//! Cutting the end off a log. Everything has been written and synced first, so the journal holds nothing it needs.

use std::io;
use std::rc::Rc;

use millrace_wire::Offset;

use super::bounds::{Bounds, store_origin};
use super::damage::aside_path;
use super::index::Index;
use super::layout::{INDEX, LOG, ORIGIN, SUMMARY, TIME_INDEX, TXN_INDEX, segment_file};
use super::partition::Partition;
use super::recovery::inspect;
use super::segment::{History, to_json};
use super::{LogEvent, Mark, replica_file};

impl Partition {
    pub async fn truncate(self: &Rc<Self>, offset: Offset) -> io::Result<()> {
        let _turn = self.turn().await;
        let place = self.state.borrow().find_segment(offset);
        let base = self.state.borrow().segments[place].base;
        let mut kept = Vec::new();
        // A segment that goes whole is not read, since damage may be why it goes.
        let (length, first_removed) = if place > 0 && offset == base.offset {
            self.state.borrow_mut().segments[place].index.get_or_insert_with(Index::default);
            (0, offset)
        } else {
            match self.find_batch(base.offset, offset, |header| kept.push(header)).await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    self.distrust(offset).await?;
                    return Err(error);
                }
                found => found.map(|(walker, header)| (walker.position, header.base_offset))?,
            }
        };
        let end_offset = kept.last().map_or(base.offset, |last| last.next_offset());
        let end = Mark { offset: end_offset, bytes: base.bytes + length };

        let generation = fastrand::u64(..);
        self.cut_files(place, length, generation).await?;
        self.change_bounds(|bounds| bounds.cut(end.offset)).await?;
        let mut producers = self.state.borrow().history.producers.clone();
        if !producers.truncate(end.offset) {
            let interval = self.state.borrow().settings.index_interval_bytes;
            producers = inspect(&*self.shard.disk, &self.dir()?, interval, end.offset).await?.history.producers;
        }
        self.change_tail(|state| {
            state.history.producers = producers;
            state.history.epochs.truncate(first_removed);
            state.handle_cut(place, end, &kept, generation);
        });
        self.finish_truncation(end);
        Ok(())
    }

    /// The log shrinks from its end, so a crash leaves a prefix of it, or an empty log.
    pub async fn restart(self: &Rc<Self>, offset: Offset) -> io::Result<()> {
        let _turn = self.turn().await;
        let (disk, dir, generation) = (&*self.shard.disk, self.dir()?, fastrand::u64(..));
        let origin = self.state.borrow().segments.first().map_or(Offset(0), |first| first.base.offset);
        self.head.set(None);
        self.shard.watched(replica_file::store(disk, &dir, &self.identity, generation)).await?;
        self.remove_segments_from(0).await?;
        disk.remove(&segment_file(&dir, origin, ORIGIN)).await?;
        self.shard.watched(disk.sync_dir(&dir)).await?;
        self.change_bounds(|bounds| *bounds = Bounds::default()).await?;
        self.shard.watched(store_origin(disk, &dir, offset, to_json(&History::default()).as_bytes())).await?;
        self.change_tail(|state| state.handle_restarted(offset, generation));
        self.finish_truncation(Mark { offset, bytes: 0 });
        Ok(())
    }

    fn finish_truncation(self: &Rc<Self>, end: Mark) {
        self.shard.limit_eviction(self, Some(end));
        self.shard.checkpoints.note_change();
        if self.state.borrow().truncating.is_none() && !self.deleted.get() {
            self.shard.emit(LogEvent::Truncated(self.identity.partition));
        }
    }

    /// Whatever promises that the removed batches exist goes before they do, so a crash leaves a longer log, not one
    /// that looks damaged.
    async fn cut_files(&self, place: usize, length: u64, generation: u64) -> io::Result<()> {
        let (disk, dir) = (&*self.shard.disk, self.dir()?);
        self.shard.watched(replica_file::store(disk, &dir, &self.identity, generation)).await?;

        let is_set_aside = length == 0 && self.keeps_removed();
        self.remove_segments_from(if is_set_aside { place } else { place + 1 }).await?;
        let (base, saved_length) = {
            let segment = &self.state.borrow().segments[place];
            (segment.base.offset, segment.saved_length())
        };
        if saved_length > Some(length) {
            for extension in [SUMMARY, TXN_INDEX] {
                disk.remove(&segment_file(&dir, base, extension)).await?;
            }
            self.shard.watched(disk.sync_dir(&dir)).await?;
        }
        self.shard.watched(self.cut_file(base, length)).await
    }

    async fn remove_segments_from(&self, place: usize) -> io::Result<()> {
        let (disk, dir) = (&*self.shard.disk, self.dir()?);
        let bases: Vec<_> = self.state.borrow().segments[place..].iter().map(|segment| segment.base.offset).collect();
        for &base in bases.iter().rev() {
            for extension in [SUMMARY, INDEX, TIME_INDEX, TXN_INDEX] {
                disk.remove(&segment_file(&dir, base, extension)).await?;
            }
            self.shard.watched(disk.sync_dir(&dir)).await?;
            let path = segment_file(&dir, base, LOG);
            if self.keeps_removed() {
                let aside = aside_path(disk, &dir, base).await?;
                match disk.rename(&path, &aside).await {
                    Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                    renamed => renamed?,
                }
                self.state.borrow_mut().repair.iter_mut().for_each(|repair| repair.files.push(aside.clone()));
            } else {
                disk.remove(&path).await?;
            }
            self.shard.watched(disk.sync_dir(&dir)).await?;
            self.shard.descriptors.forget(self.identity.partition, base..);
        }
        Ok(())
    }

    fn keeps_removed(&self) -> bool {
        self.state.borrow().repair.as_ref().is_some_and(|repair| repair.is_cutting)
    }
}
