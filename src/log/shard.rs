//! What the logs of one shard share.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::time::Instant;

use millrace_wire::{Offset, PartitionId};

use super::checkpoint::Schedule;
use super::compaction::Cleaner;
use super::descriptors::Descriptors;
use super::journal::Journal;
use super::partition::Partition;
use super::scrub::Scrubber;
use super::wait::{Gate, Signal};
use super::{Cleaning, LogEvent, Mark, StoreSettings};
use crate::runtime::Notify;
use crate::runtime::disk::Disk;

const INDEXES_CACHED: usize = 1024;
/// Each holds a descriptor while it syncs, and its calls on names stand in line with those of the writers.
pub const REMOVALS_AT_ONCE: usize = 16;
/// Of directories and segments. Enough to share the filesystem's commits. Thousands would look like a stuck disk.
pub const CREATIONS_AT_ONCE: usize = 64;

pub struct Shard {
    pub disk: Rc<dyn Disk>,
    pub root: PathBuf,
    pub number: u16,
    pub settings: StoreSettings,
    pub logs: RefCell<BTreeMap<PartitionId, Rc<Partition>>>,
    /// Replicas whose files are being removed.
    pub deleting: RefCell<BTreeSet<PartitionId>>,
    pub removals: Gate,
    pub creations: Gate,
    pub descriptors: Descriptors,
    pub journal: Journal,
    pub checkpoints: Schedule,
    /// Raised when a checkpoint or a deletion has finished.
    pub changed: Signal,
    pub events: RefCell<Vec<LogEvent>>,
    pub has_events: Notify,
    pub cleaner: Cleaner,
    pub cleaning: RefCell<Cleaning>,
    pub scrubber: Scrubber,
    /// The sum of the logs' tail charges.
    pub cached_bytes: Cell<usize>,
    /// How far each log's tail may be evicted, in the order of writing.
    evictable: RefCell<VecDeque<(Weak<Partition>, Mark)>>,
    /// The log, segment and size of each index that was loaded, oldest first.
    indexes: RefCell<VecDeque<(Weak<Partition>, Offset, usize)>>,
    writes: RefCell<BTreeMap<u64, Instant>>,
    halted: Cell<bool>,
}

impl Shard {
    pub fn new(disk: Rc<dyn Disk>, root: PathBuf, number: u16, settings: StoreSettings) -> Self {
        Self {
            disk,
            root,
            number,
            settings,
            logs: RefCell::default(),
            deleting: RefCell::default(),
            removals: Gate::new(REMOVALS_AT_ONCE),
            creations: Gate::new(CREATIONS_AT_ONCE),
            descriptors: Descriptors::new(settings.open_files),
            journal: Journal::default(),
            checkpoints: Schedule::default(),
            changed: Signal::default(),
            events: RefCell::default(),
            has_events: Notify::new(),
            cleaner: Cleaner::default(),
            cleaning: RefCell::default(),
            scrubber: Scrubber::default(),
            cached_bytes: Cell::new(0),
            evictable: RefCell::default(),
            indexes: RefCell::default(),
            writes: RefCell::default(),
            halted: Cell::new(false),
        }
    }

    pub fn emit(&self, event: LogEvent) {
        self.events.borrow_mut().push(event);
        self.has_events.notify();
    }

    /// An error is final, because a sync that is tried again can succeed although the data is gone.
    pub fn halt_on_error(&self, outcome: io::Result<()>) {
        if let Err(error) = outcome
            && !self.halted.get()
        {
            self.emit(LogEvent::Failed(error));
            self.halt();
        }
    }

    pub fn halt(&self) {
        self.halted.set(true);
        self.changed.raise();
        self.logs.borrow().values().for_each(|log| log.changed.raise());
    }

    pub fn is_halted(&self) -> bool {
        self.halted.get()
    }

    pub fn check(&self) -> io::Result<()> {
        if self.is_halted() {
            return Err(io::Error::other(format!("the logs in {} are offline", self.root.display())));
        }
        Ok(())
    }

    /// Waits for a condition, or fails once the store has halted.
    pub async fn until(&self, signal: &Signal, holds: impl Fn() -> bool) -> io::Result<()> {
        signal.until(|| self.is_halted() || holds()).await;
        self.check()
    }

    /// Runs a write where `oldest_write` sees it. It fails if any other has failed meanwhile.
    pub async fn watched(&self, write: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let id = self.writes.borrow().last_key_value().map_or(0, |(id, _)| id + 1);
        self.writes.borrow_mut().insert(id, Instant::now());
        let outcome = write.await;
        self.writes.borrow_mut().remove(&id);
        outcome.and(self.check())
    }

    pub fn writes_in_flight(&self) -> usize {
        self.writes.borrow().len()
    }

    pub fn oldest_write(&self) -> Option<Instant> {
        self.writes.borrow().values().next().copied()
    }

    /// The log's batches up to `written` can be read from its segments.
    pub fn allow_eviction(&self, log: &Rc<Partition>, written: Mark) {
        self.evictable.borrow_mut().push_back((Rc::downgrade(log), written));
        self.trim_cache();
    }

    /// Takes back the promises of `allow_eviction` that reach past `end`, and promises that much instead.
    pub fn limit_eviction(&self, log: &Rc<Partition>, end: Option<Mark>) {
        self.evictable.borrow_mut().retain(|(other, mark)| other.as_ptr() != Rc::as_ptr(log) || Some(*mark) < end);
        if let Some(end) = end {
            self.allow_eviction(log, end);
        }
    }

    pub fn trim_cache(&self) {
        while self.cached_bytes.get() > self.settings.cache_bytes {
            let Some((log, written)) = self.evictable.borrow_mut().pop_front() else { return };
            if let Some(log) = log.upgrade() {
                log.change_tail(|state| state.tail.evict(written));
            }
        }
    }

    /// Makes room for the index of a sealed segment that has just been loaded.
    pub fn admit_index(&self, log: &Rc<Partition>, base: Offset, bytes: usize) {
        let mut indexes = self.indexes.borrow_mut();
        let mut total = bytes + indexes.iter().map(|&(.., bytes)| bytes).sum::<usize>();
        while total > self.settings.index_cache_bytes || indexes.len() >= INDEXES_CACHED {
            let Some((log, base, bytes)) = indexes.pop_front() else { break };
            total -= bytes;
            if let Some(log) = log.upgrade() {
                log.unload_index(base);
            }
        }
        indexes.push_back((Rc::downgrade(log), base, bytes));
    }
}
