//! The logs of one shard.

use std::cell::Cell;
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::time::Instant;

use millrace_wire::PartitionId;

use super::bounds::Bounds;
use super::layout::deleted_dir;
use super::partition::Partition;
use super::segment::History;
use super::shard::Shard;
use super::state::{Listing, State};
use super::{CleanerSettings, Cleaning, Log, LogEvent, LogIdentity, RecoveredLog, StoreSettings, now_ms};
use crate::config::TopicSettings;
use crate::runtime::disk::Disk;
use crate::runtime::{self, Task};

/// How many times in a producer's lifetime expiry is checked.
const EXPIRY_CHECKS: u32 = 100;

/// Dropping it without [`Store::close`] is like a crash.
pub struct Store {
    pub(super) shard: Rc<Shard>,
    closing: Cell<bool>,
    _tasks: [Task<()>; 6],
}

impl Store {
    /// `recovered` must be all the logs that recovery found for this shard.
    pub fn open(
        disk: Rc<dyn Disk>,
        dir: &Path,
        shard: u16,
        settings: StoreSettings,
        recovered: Vec<RecoveredLog>,
    ) -> Self {
        let shard = Rc::new(Shard::new(disk, dir.to_owned(), shard, settings));
        for RecoveredLog { identity, dir, generation, segments, history, bounds, high_watermark } in recovered {
            let mut state = State::new(TopicSettings::default(), generation, segments, history);
            (state.dir, state.listing, state.listed) = (Some(dir.into()), Listing::Synced, Listing::Synced);
            state.set_high_watermark(high_watermark);
            state.advance_start(bounds.start);
            state.bounds = Bounds { start: state.start, ..bounds };
            let log = Partition::new(&shard, identity, state);
            if let Some(base) = bounds.damaged {
                log.report_damage(base, base, "the damage was found before this start, at that offset or after it");
            }
            log.schedule();
            shard.logs.borrow_mut().insert(log.identity.partition, log);
        }
        let tasks = [
            supervise(&shard, shard.clone().write_journal()),
            supervise(&shard, shard.clone().supply_journal_files()),
            supervise(&shard, shard.clone().write_checkpoints()),
            supervise(&shard, shard.clone().compact_logs()),
            Task::spawn(shard.clone().scrub_logs()),
            Task::spawn(expire_producers(shard.clone())),
        ];
        Self { shard, closing: Cell::new(false), _tasks: tasks }
    }

    /// The replica's log, which from now on follows `settings`. A new one has no files until its first record.
    pub fn log(&self, identity: LogIdentity, settings: TopicSettings) -> Log {
        let mut logs = self.shard.logs.borrow_mut();
        let log = logs.entry(identity.partition).or_insert_with(|| {
            let state = State::new(settings, fastrand::u64(..), Vec::new(), History::default());
            Partition::new(&self.shard, identity, state)
        });
        log.state.borrow_mut().closing = self.closing.get();
        let log = Log(log.clone());
        log.configure(settings);
        log
    }

    pub fn find(&self, partition: PartitionId) -> Option<Log> {
        self.shard.logs.borrow().get(&partition).cloned().map(Log)
    }

    /// Waits for at least one. Cancel-safe, and for one task only.
    pub async fn events(&self) -> Vec<LogEvent> {
        while self.shard.events.borrow().is_empty() {
            self.shard.has_events.notified().await;
        }
        let (events, logs) = (self.shard.events.take(), self.shard.logs.borrow());
        for event in &events {
            if let LogEvent::Durable(partition) = event
                && let Some(log) = logs.get(partition)
            {
                log.announced.set(false);
            }
        }
        events
    }

    /// Nothing is compacted until this is called.
    pub fn configure_cleaner(&self, settings: CleanerSettings) {
        self.shard.cleaner.configure(settings);
    }

    /// Nothing is scrubbed until this is called, nor at a rate of zero.
    pub fn configure_scrub(&self, bytes_per_second: u64) {
        self.shard.scrubber.configure(bytes_per_second);
    }

    pub fn scrubbed_bytes(&self) -> u64 {
        self.shard.scrubber.read_bytes.get()
    }

    pub fn cleaning(&self) -> Cleaning {
        *self.shard.cleaning.borrow()
    }

    /// When the oldest write or sync that is still outstanding began.
    pub fn oldest_write(&self) -> Option<Instant> {
        self.shard.oldest_write()
    }

    /// Forgets the log at once, if there is one. Its files are removed whether or not the result is awaited.
    pub fn delete(&self, partition: PartitionId) -> impl Future<Output = io::Result<()>> + use<> {
        let shard = self.shard.clone();
        let removed = shard.logs.borrow_mut().remove(&partition);
        if let Some(log) = removed {
            log.deleted.set(true);
            log.changed.raise();
            shard.changed.raise();
            shard.events.borrow_mut().retain(
                |event| !matches!(event, LogEvent::Durable(about) | LogEvent::Truncated(about) | LogEvent::Damaged(about) if *about == partition),
            );
            // A log that was made while its predecessor was still being removed has no files.
            let has_turn = shard.deleting.borrow_mut().insert(partition);
            runtime::spawn(async move {
                log.shard.halt_on_error(remove_files(&log).await);
                if has_turn {
                    log.shard.deleting.borrow_mut().remove(&partition);
                    log.shard.changed.raise();
                }
            });
        }
        async move { shard.until(&shard.changed, || !shard.deleting.borrow().contains(&partition)).await }
    }

    /// Stores everything that was appended, and leaves nothing for the next start to scan or replay.
    pub async fn close(&self) -> io::Result<()> {
        let shard = &self.shard;
        self.closing.set(true);
        let logs: Vec<_> = shard.logs.borrow().values().cloned().collect();
        for log in &logs {
            log.state.borrow_mut().closing = true;
            log.schedule();
        }
        for log in &logs {
            shard.until(&log.changed, || !(log.writing.get() || log.trimming.get() || log.in_turn.get())).await?;
        }
        shard.until(&shard.changed, || shard.deleting.borrow().is_empty()).await?;
        shard.checkpoints.clean.set(true);
        shard.checkpoint().await?;
        shard.halt();
        Ok(())
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.shard.halt();
        // Logs refer to their shard.
        self.shard.logs.take();
        self.shard.journal.clear();
    }
}

fn supervise(shard: &Rc<Shard>, work: impl Future<Output = io::Result<()>> + 'static) -> Task<()> {
    let shard = shard.clone();
    Task::spawn(async move { shard.halt_on_error(work.await) })
}

async fn expire_producers(shard: Rc<Shard>) {
    let expiry = shard.settings.producer_expiry;
    loop {
        runtime::sleep(expiry / EXPIRY_CHECKS).await;
        let before_ms = now_ms() - expiry.as_millis() as i64;
        shard.logs.borrow().values().for_each(|log| log.state.borrow_mut().history.producers.expire(before_ms));
    }
}

/// The checkpoint goes first, or a crash would look like a lost replica. The rename makes the rest one step.
async fn remove_files(log: &Rc<Partition>) -> io::Result<()> {
    let (shard, partition) = (&log.shard, log.identity.partition);
    log.changed.until(|| !log.writing.get()).await;
    let _turn = log.turn().await;
    log.change_tail(|state| state.tail.evict(state.end()));
    shard.limit_eviction(log, None);
    let Some(dir) = log.state.borrow_mut().dir.take() else { return Ok(()) };
    shard.checkpoint().await?;
    shard.removals.run(remove_dir(shard, partition, &dir)).await
}

async fn remove_dir(shard: &Shard, partition: PartitionId, dir: &Path) -> io::Result<()> {
    shard.check()?;
    let deleted = deleted_dir(&shard.root, partition);
    shard.disk.rename(dir, &deleted).await?;
    shard.disk.sync_dir(&shard.root).await?;
    shard.descriptors.forget(partition, ..);
    // A file at a time, so that other work on names gets its turn.
    for entry in shard.disk.list(&deleted).await? {
        shard.disk.remove(&deleted.join(entry.name)).await?;
    }
    shard.disk.remove(&deleted).await
}
