//! Damage inside durable data: noting it, and setting files aside so that a healthy copy can take their place.

use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use millrace_wire::{LeaderEpoch, Offset};

use super::LogEvent;
use super::layout::{LOG, segment_file, segment_name};
use super::partition::Partition;
use super::state::State;
use crate::runtime;
use crate::runtime::disk::Disk;

/// A repair, from its start until the log again has all the committed records that it gave up.
pub struct Repair {
    high_watermark: Offset,
    /// Of the last of those records. With its offset it tells them from others that a loss has put in their place.
    epoch: LeaderEpoch,
    /// Segments that are cut off are kept, until the cut is complete.
    pub is_cutting: bool,
    pub files: Vec<PathBuf>,
}

impl State {
    /// The first segment that is known to be damaged, unless retention has passed it.
    pub fn damaged_segment(&self) -> Option<Offset> {
        self.damaged.filter(|&base| {
            let segment = self.segments.get(self.find_segment(base));
            segment.is_some_and(|segment| segment.base.offset == base && segment.extent.next_offset > self.start)
        })
    }

    fn epoch_before(&self, offset: Offset) -> LeaderEpoch {
        let mut epochs = self.history.epochs.clone();
        epochs.truncate(offset);
        epochs.last()
    }

    fn is_repaired(&self, repair: &Repair) -> bool {
        !repair.is_cutting
            && self.high_watermark >= repair.high_watermark
            && (self.start >= repair.high_watermark || self.epoch_before(repair.high_watermark) == repair.epoch)
    }
}

impl Partition {
    pub fn report_damage(self: &Rc<Self>, base: Offset, offset: Offset, reason: &str) {
        let Ok(dir) = self.dir() else { return };
        let takes_changes = self.takes_changes();
        let mut state = self.state.borrow_mut();
        if state.damaged_segment().is_none_or(|known| base < known) {
            state.damaged = Some(base);
            tracing::error!(
                "{} is damaged at offset {offset}: {reason}. It stays as it is until another replica is in sync, and \
                 is then fetched again",
                segment_file(&dir, base, LOG).display()
            );
            self.shard.emit(LogEvent::Damaged(self.identity.partition));
            // Recovery stops at damage that no summary covers, and would drop whatever is acknowledged after it.
            let is_last = state.segments.last().is_some_and(|last| last.base.offset == base);
            if is_last && takes_changes && state.truncating.is_none() {
                state.roll();
            }
            drop(state);
            self.schedule();
        }
    }

    /// Passes on the outcome of a read from `offset`, and reports the damage that it has met.
    pub fn noting_damage<T>(self: &Rc<Self>, offset: Offset, outcome: io::Result<T>) -> io::Result<T> {
        if let Err(error) = &outcome
            && error.kind() == io::ErrorKind::InvalidData
        {
            let state = self.state.borrow();
            let base = state.segments.get(state.find_segment(offset)).map(|segment| segment.base.offset);
            drop(state);
            base.into_iter().for_each(|base| self.report_damage(base, offset, &error.to_string()));
        }
        outcome
    }

    /// Says where the log must be cut.
    pub fn begin_repair(&self) -> Offset {
        let mut state = self.state.borrow_mut();
        let Some(base) = state.damaged_segment() else { return state.end().offset };
        let (high_watermark, epoch) = (state.high_watermark, state.epoch_before(state.high_watermark));
        match &mut state.repair {
            Some(earlier) if earlier.high_watermark >= high_watermark => earlier.is_cutting = true,
            other => {
                let files = other.take().map(|earlier| earlier.files).unwrap_or_default();
                *other = Some(Repair { high_watermark, epoch, is_cutting: true, files });
            }
        }
        base
    }

    /// Removes the files that were set aside, once their records are back.
    pub fn finish_repair(self: &Rc<Self>) {
        let mut state = self.state.borrow_mut();
        let is_repaired = state.repair.as_ref().is_some_and(|repair| state.is_repaired(repair));
        let Some(Repair { files, .. }) = state.repair.take_if(|_| is_repaired) else { return };
        let log = self.clone();
        runtime::spawn(async move {
            let _turn = log.turn().await;
            let Ok(dir) = log.dir() else { return };
            tracing::info!("{} is whole again: removing the files that were set aside", dir.display());
            for path in files {
                log.shard.halt_on_error(log.shard.disk.remove(&path).await);
            }
        });
    }
}

/// A name for the segment at `base` that recovery ignores, and that nothing set aside earlier has.
pub async fn aside_path(disk: &dyn Disk, dir: &Path, base: Offset) -> io::Result<PathBuf> {
    let (entries, stem) = (disk.list(dir).await?, segment_name(base, LOG));
    let (mut name, mut number) = (format!("{stem}.damaged"), 1);
    while entries.iter().any(|entry| entry.name == name) {
        number += 1;
        name = format!("{stem}.{number}.damaged");
    }
    Ok(dir.join(name))
}
