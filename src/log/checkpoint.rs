//! A shard's checkpoint: which replicas have held data, and how much of it recovery must find.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use millrace_wire::{Offset, PartitionId};
use serde::{Deserialize, Serialize};

use super::layout::checkpoint_file;
use super::shard::Shard;
use super::state::Listing;
use crate::runtime::disk::SmallFile;
use crate::runtime::{Notify, timeout};

pub const FORMAT: SmallFile = SmallFile { kind: "checkpoint", version: 1 };

/// Between checkpoints that nobody waits for. Above a thousand logs it grows with their number.
const INTERVAL_MS: u64 = 1000;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Checkpoint {
    pub boot_id: Option<String>,
    /// How many of the shard's journal files may hold entries.
    pub journal_files: u8,
    pub logs: Vec<Entry>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Entry {
    #[serde(flatten)]
    pub partition: PartitionId,
    pub generation: u64,
    pub durable_offset: Offset,
    pub high_watermark: Offset,
    /// See [`Listing::Unsynced`].
    pub unsynced: bool,
}

/// When to write the next checkpoint.
#[derive(Default)]
pub struct Schedule {
    changed: Notify,
    awaited: Notify,
    started: Cell<u64>,
    finished: Cell<u64>,
    /// Their names are not synced yet. One sync before the checkpoint serves them all.
    pub has_new_dirs: Cell<bool>,
    /// Every log is synced and the journal is void.
    pub clean: Cell<bool>,
}

impl Schedule {
    pub fn note_change(&self) {
        self.changed.notify();
    }
}

impl Shard {
    /// Waits until a checkpoint of the present state is durable.
    pub async fn checkpoint(&self) -> io::Result<()> {
        let schedule = &self.checkpoints;
        let needed = schedule.started.get() + 1;
        schedule.changed.notify();
        schedule.awaited.notify();
        self.until(&self.changed, || schedule.finished.get() >= needed).await
    }

    pub async fn write_checkpoints(self: Rc<Self>) -> io::Result<()> {
        let (schedule, boot_id) = (&self.checkpoints, self.disk.boot_id());
        let path = checkpoint_file(&self.root, self.number, self.settings.shards);
        loop {
            schedule.changed.notified().await;
            let interval = Duration::from_millis(INTERVAL_MS.max(self.logs.borrow().len() as u64));
            let _ = timeout(interval, schedule.awaited.notified()).await;
            self.check()?;
            schedule.started.set(schedule.started.get() + 1);
            let clean = schedule.clean.get();
            let checkpoint = Checkpoint {
                boot_id: boot_id.clone(),
                journal_files: if clean { 0 } else { self.journal.files() },
                logs: self.checkpoint_entries(clean),
            };
            if schedule.has_new_dirs.take() {
                self.watched(self.disk.sync_dir(&self.root)).await?;
            }
            self.watched(FORMAT.store_json(&*self.disk, &path, &checkpoint)).await?;
            schedule.finished.set(schedule.started.get());
            self.changed.raise();
            if clean {
                return Ok(());
            }
        }
    }

    fn checkpoint_entries(&self, clean: bool) -> Vec<Entry> {
        let logs = self.logs.borrow();
        let entries = logs.iter().filter_map(|(&partition, log)| {
            let state = log.state.borrow();
            (state.listing != Listing::Absent).then(|| Entry {
                partition,
                generation: state.generation,
                durable_offset: state.durable.offset,
                high_watermark: state.high_watermark,
                unsynced: state.listing == Listing::Unsynced && !clean,
            })
        });
        entries.collect()
    }
}
