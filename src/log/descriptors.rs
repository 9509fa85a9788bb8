//! A shard's open segment files, of which the least recently used are closed.

use std::cell::{Cell, RefCell};
use std::io;
use std::ops::RangeBounds;
use std::path::Path;
use std::rc::Rc;

use millrace_wire::{Offset, PartitionId};
use rustc_hash::FxHashMap;

use super::layout::{LOG, segment_file};
use crate::runtime::disk::{Access, Disk, File};

type Key = (PartitionId, Offset, Access);

struct Open {
    file: Rc<dyn File>,
    last_use: u64,
}

#[derive(Default)]
pub struct Descriptors {
    limit: usize,
    open: RefCell<FxHashMap<Key, Open>>,
    uses: Cell<u64>,
    removals: Cell<u64>,
}

impl Descriptors {
    pub fn new(limit: usize) -> Self {
        Self { limit: limit.max(1), ..Self::default() }
    }

    /// A file stays open for as long as it is held, even if it is evicted here.
    pub async fn get(&self, disk: &dyn Disk, dir: &Path, key: Key) -> io::Result<Rc<dyn File>> {
        let last_use = self.uses.replace(self.uses.get() + 1);
        if let Some(open) = self.open.borrow_mut().get_mut(&key) {
            open.last_use = last_use;
            return Ok(open.file.clone());
        }
        let removals = self.removals.get();
        let file = disk.open(&segment_file(dir, key.1, LOG), key.2).await?;
        // Otherwise the name may by now belong to another file.
        if removals == self.removals.get() {
            let mut open = self.open.borrow_mut();
            if open.len() >= self.limit {
                let mut uses: Vec<_> = open.values().map(|open| open.last_use).collect();
                let newest_closed = *uses.select_nth_unstable(self.limit / 8).1;
                open.retain(|_, open| open.last_use > newest_closed);
            }
            open.insert(key, Open { file: file.clone(), last_use });
        }
        Ok(file)
    }

    /// Closes the segments of `partition` at `bases`, whose files are removed or replaced.
    pub fn forget(&self, partition: PartitionId, bases: impl RangeBounds<Offset>) {
        self.removals.set(self.removals.get() + 1);
        self.open.borrow_mut().retain(|key, _| key.0 != partition || !bases.contains(&key.1));
    }
}
