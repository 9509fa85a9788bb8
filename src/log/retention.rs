//! Moving the start of a log, and deleting the segments below it.
//!
//! This runs beside the log's writer, so no append waits for it.

use std::io;
use std::path::Path;
use std::rc::Rc;

use millrace_wire::Offset;

use super::bounds::{Bounds, store_origin};
use super::layout::{ORIGIN, SEGMENT_FILES, segment_file};
use super::partition::Partition;
use super::segment::{Segment, to_json};
use super::state::State;
use crate::runtime;
use crate::runtime::disk::Disk;

impl State {
    /// See [`super::Log::expired_below`].
    pub fn expired_below(&self, now_ms: i64) -> Offset {
        if !self.settings.cleanup.delete {
            return self.start;
        }
        let live = || self.segments.iter().filter(|segment| segment.extent.next_offset > self.start);
        let too_old = |segment: &&Segment| self.settings.retention.is_some_and(|limit| segment.age(now_ms) > limit);
        let mut left_bytes: u64 = live().map(|segment| segment.extent.length).sum();
        let surplus = |segment: &&Segment| {
            left_bytes -= segment.extent.length;
            self.settings.retention_bytes.is_some_and(|limit| left_bytes >= limit)
        };
        let last_expired = [live().take_while(too_old).last(), live().take_while(surplus).last()];
        last_expired.into_iter().flatten().map(|segment| segment.extent.next_offset).max().unwrap_or(self.start)
    }

    pub fn advance_start(&mut self, offset: Offset) {
        self.start = offset.clamp(self.start, self.end().offset);
        self.set_high_watermark(self.high_watermark);
        if self.start == self.end().offset {
            self.roll();
        } else if self.start > self.synced.offset {
            self.flush(self.end());
        }
    }

    /// A start is stored only once the batches before it are, so that no crash leaves it beyond the end.
    fn start_to_store(&self) -> Option<Offset> {
        Some(self.start.min(self.synced.offset)).filter(|&start| start > self.bounds.start)
    }

    fn deletable(&self) -> &[Segment] {
        let below = self.bounds.start.min(self.sealed_to);
        let deletable = |segment: &&Segment| segment.base.offset < below && segment.extent.next_offset <= below;
        &self.segments[..self.segments.iter().take_while(deletable).count()]
    }

    pub fn wants_trimming(&self) -> bool {
        let has_news = self.start_to_store().is_some() || self.damaged_segment() != self.bounds.damaged;
        self.truncating.is_none() && (has_news || !self.deletable().is_empty())
    }
}

impl Partition {
    pub fn start_trimming(self: &Rc<Self>) {
        if self.trimming.replace(true) {
            return;
        }
        let log = self.clone();
        runtime::spawn(async move {
            let _turn = log.turn().await;
            if !log.deleted.get() && !log.shard.is_halted() {
                log.shard.halt_on_error(log.trim().await);
            }
            log.trimming.set(false);
            if !log.deleted.get() && !log.shard.is_halted() {
                log.schedule();
            }
        });
    }

    async fn trim(&self) -> io::Result<()> {
        let (start, damaged) = (self.state.borrow().start_to_store(), self.state.borrow().damaged_segment());
        self.change_bounds(|bounds| (bounds.start, bounds.damaged) = (start.unwrap_or(bounds.start), damaged)).await?;
        let (bases, bytes, end) = {
            let state = self.state.borrow();
            let doomed = state.deletable();
            let Some(last) = doomed.last() else { return Ok(()) };
            let bases: Vec<_> = doomed.iter().map(|segment| segment.base.offset).collect();
            (bases, doomed.iter().map(|segment| segment.extent.length).sum::<u64>(), last.end())
        };
        let (disk, dir) = (&*self.shard.disk, self.dir()?);
        let history = self.history_after(bases[bases.len() - 1], end.offset).await?;
        store_origin(disk, &dir, end.offset, to_json(&history).as_bytes()).await?;
        self.change_tail(|state| {
            state.segments.drain(..bases.len());
            state.tail.evict(end);
            state.revision += 1;
        });
        self.shard.descriptors.forget(self.identity.partition, ..end.offset);
        remove_segments(disk, &dir, &bases).await?;
        disk.remove(&segment_file(&dir, bases[0], ORIGIN)).await?;
        self.shard.cleaning.borrow_mut().deleted_bytes += bytes;
        Ok(())
    }

    /// Stores a change, which takes effect once it is durable. The caller has the turn.
    pub async fn change_bounds(&self, change: impl FnOnce(&mut Bounds)) -> io::Result<()> {
        let old = self.state.borrow().bounds.clone();
        let mut new = old.clone();
        change(&mut new);
        if new != old {
            self.shard.watched(new.store(&*self.shard.disk, &self.dir()?)).await?;
            if new.start > old.start || new.cleaned > old.cleaned {
                self.announce();
            }
            self.state.borrow_mut().bounds = new;
        }
        Ok(())
    }
}

/// In no order that a crash must keep: something durable already says that these segments are gone.
pub async fn remove_segments(disk: &dyn Disk, dir: &Path, bases: &[Offset]) -> io::Result<()> {
    for &base in bases {
        for extension in SEGMENT_FILES {
            disk.remove(&segment_file(dir, base, extension)).await?;
        }
    }
    Ok(())
}
