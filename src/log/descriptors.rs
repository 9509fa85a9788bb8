//! A shard's open segment files, of which the least recently used are closed.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::RangeBounds;
use std::path::Path;
use std::rc::Rc;

use millrace_wire::{Offset, PartitionId};
use rustc_hash::FxHashMap;

use super::layout::{LOG, segment_file};
use crate::runtime::Budget;
use crate::runtime::disk::{Access, Disk, File};

/// A crowd that asks for one closed file would otherwise take a descriptor each.
const OPENING_AT_ONCE: usize = 8;

type Key = (PartitionId, Offset, Access);

struct Open {
    file: Rc<dyn File>,
    last_use: u64,
}

pub struct Descriptors {
    limit: usize,
    opening: Budget,
    open: RefCell<FxHashMap<Key, Open>>,
    uses: Cell<u64>,
    removals: Cell<u64>,
}

impl Descriptors {
    pub fn new(limit: usize) -> Self {
        let (open, uses, removals) = Default::default();
        Self { limit: limit.max(1), opening: Budget::new(OPENING_AT_ONCE), open, uses, removals }
    }

    /// A file stays open for as long as it is held, even if it is evicted here.
    pub async fn get(&self, disk: &dyn Disk, dir: &Path, key: Key) -> io::Result<Rc<dyn File>> {
        if let Some(file) = self.find(key) {
            return Ok(file);
        }
        let _turn = self.opening.acquire(1).await;
        if let Some(file) = self.find(key) {
            return Ok(file);
        }
        let removals = self.removals.get();
        let file = disk.open(&segment_file(dir, key.1, LOG), key.2).await?;
        // Otherwise the name may by now belong to another file.
        if removals == self.removals.get() {
            if let Some(file) = self.find(key) {
                return Ok(file);
            }
            let mut open = self.open.borrow_mut();
            if open.len() >= self.limit {
                let mut uses: Vec<_> = open.values().map(|open| open.last_use).collect();
                let newest_closed = *uses.select_nth_unstable(self.limit / 8).1;
                open.retain(|_, open| open.last_use > newest_closed);
            }
            open.insert(key, Open { file: file.clone(), last_use: self.uses.get() });
        }
        Ok(file)
    }

    fn find(&self, key: Key) -> Option<Rc<dyn File>> {
        self.uses.update(|uses| uses + 1);
        let mut open = self.open.borrow_mut();
        let found = open.get_mut(&key)?;
        found.last_use = self.uses.get();
        Some(found.file.clone())
    }

    /// Closes the segments of `partition` at `bases`, whose files are removed or replaced.
    pub fn forget(&self, partition: PartitionId, bases: impl RangeBounds<Offset>) {
        self.removals.set(self.removals.get() + 1);
        self.open.borrow_mut().retain(|key, _| key.0 != partition || !bases.contains(&key.1));
    }
}
