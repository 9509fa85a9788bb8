//! The transactions that hold back a replica's last stable offset.

use std::collections::{BTreeSet, VecDeque};

use millrace_wire::Offset;
use serde::{Deserialize, Serialize};

use super::producers::MAX_UNDO_RECORDS;

/// Each is known by its first offset. It counts until its marker is committed, since a truncation could reopen it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Unstable {
    open: BTreeSet<Offset>,
    /// Each with its marker's offset. Both rise: one that lies within another holds back nothing more.
    ended: VecDeque<(Offset, Offset)>,
}

impl Unstable {
    pub fn first(&self) -> Option<Offset> {
        self.first_open().into_iter().chain(self.ended.front().map(|&(first, _)| first)).min()
    }

    pub fn first_open(&self) -> Option<Offset> {
        self.open.first().copied()
    }

    /// A producer's open transaction was `old`, and is now `new`.
    pub fn replace_open(&mut self, old: Option<Offset>, new: Option<Offset>) {
        old.iter().for_each(|first| _ = self.open.remove(first));
        self.open.extend(new);
    }

    pub fn end(&mut self, first: Offset, marker: Offset) {
        while self.ended.pop_back_if(|(inner, _)| *inner >= first).is_some() {}
        self.ended.push_back((first, marker));
        // Joining the oldest two errs on the safe side, and no truncation undoes that many batches.
        if self.ended.len() > MAX_UNDO_RECORDS + 1 {
            self.ended[1].0 = self.ended[0].0;
            self.ended.pop_front();
        }
    }

    pub fn commit(&mut self, high_watermark: Offset) {
        while self.ended.pop_front_if(|(_, marker)| *marker < high_watermark).is_some() {}
    }

    pub fn truncate(&mut self, end: Offset) {
        while self.ended.pop_back_if(|(_, marker)| *marker >= end).is_some() {}
    }
}
