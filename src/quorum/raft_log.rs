//! The Raft log in memory, as the `raft` crate reads it. It may be ahead of the disk.

use std::collections::VecDeque;

use millrace_wire::quorum::LogEntry;
use raft::eraftpb::{Entry, Snapshot};
use raft::{Error, GetEntriesContext, RaftState, StorageError};

use super::raft_wire;

pub(super) struct RaftLog {
    pub initial: RaftState,
    /// The index and term just before `entries`.
    base: (u64, u64),
    entries: VecDeque<LogEntry>,
}

impl RaftLog {
    pub fn new(initial: RaftState, base: (u64, u64), entries: Vec<LogEntry>) -> Self {
        Self { initial, base, entries: entries.into() }
    }

    pub fn reset(&mut self, base: (u64, u64)) {
        self.base = base;
        self.entries.clear();
    }

    /// Replaces the log from `first` on.
    pub fn append(&mut self, first: u64, entries: &[LogEntry]) {
        self.entries.truncate((first - self.base.0 - 1) as usize);
        self.entries.extend(entries.iter().cloned());
    }

    pub fn drop_through(&mut self, index: u64) {
        if let Some(last) = self.entries.drain(..index.saturating_sub(self.base.0) as usize).next_back() {
            self.base = (index, last.term);
        }
    }

    /// None if the entry that follows `index` is gone.
    pub fn after(&self, index: u64) -> Option<impl Iterator<Item = &LogEntry>> {
        Some(self.entries.iter().skip(index.checked_sub(self.base.0)? as usize))
    }
}

/// The first entries that fit in `max_bytes`, and at least one.
pub(super) fn limit<'a>(
    entries: impl Iterator<Item = &'a LogEntry>,
    max_bytes: u64,
) -> impl Iterator<Item = &'a LogEntry> {
    let mut bytes = 0;
    entries.enumerate().map_while(move |(position, entry)| {
        bytes += (size_of::<LogEntry>() + entry.command.len()) as u64;
        (position == 0 || bytes <= max_bytes).then_some(entry)
    })
}

impl raft::Storage for RaftLog {
    fn initial_state(&self) -> raft::Result<RaftState> {
        Ok(self.initial.clone())
    }

    fn entries(
        &self,
        low: u64,
        high: u64,
        max_size: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft::Result<Vec<Entry>> {
        let entries = self.after(low.saturating_sub(1)).ok_or(Error::Store(StorageError::Compacted))?;
        let entries = limit(entries.take((high - low) as usize), max_size.into().unwrap_or(u64::MAX));
        Ok(entries.zip(low..).map(|(entry, index)| raft_wire::to_entry(entry, index)).collect())
    }

    fn term(&self, index: u64) -> raft::Result<u64> {
        match index.checked_sub(self.base.0) {
            None => Err(StorageError::Compacted),
            Some(0) => Ok(self.base.1),
            Some(past) => self.entries.get(past as usize - 1).map(|entry| entry.term).ok_or(StorageError::Unavailable),
        }
        .map_err(Error::Store)
    }

    fn first_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + 1)
    }

    fn last_index(&self) -> raft::Result<u64> {
        Ok(self.base.0 + self.entries.len() as u64)
    }

    /// Only a marker. The mirror, which is at least as new, takes its place when the message is sent.
    fn snapshot(&self, _: u64, _: u64) -> raft::Result<Snapshot> {
        let mut snapshot = Snapshot::default();
        let metadata = snapshot.mut_metadata();
        (metadata.index, metadata.term) = self.base;
        Ok(snapshot)
    }
}
