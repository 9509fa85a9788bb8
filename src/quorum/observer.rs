//! A broker that does not vote. It applies what the leader has committed, and keeps that on disk as a voter would: to
//! know the voters after a restart, and so that a quorum can be recovered from it. Nothing waits for those writes.

use millrace_wire::quorum::{CommittedEntries, LogEntry, StoredRecord};

use super::member::SNAPSHOT_AFTER_BYTES;
use super::mirror::Mirror;
use super::{Context, Output, StoreId};

/// What the disk holds after its snapshot, or will.
#[derive(Default)]
struct Tail {
    entries: u64,
    bytes: usize,
    unstored: Vec<LogEntry>,
}

pub(super) struct Observer {
    /// For when it becomes a voter.
    pub raft_id: u64,
    /// None if the next store has to be a snapshot.
    tail: Option<Tail>,
    storing: Option<StoreId>,
}

impl Observer {
    pub fn new(raft_id: u64) -> Self {
        Self { raft_id, tail: None, storing: None }
    }

    pub fn handle_committed(&mut self, committed: CommittedEntries, context: &mut Context) {
        let before = context.mirror.tree.revision();
        if let Some(snapshot) = committed.snapshot.filter(|snapshot| snapshot.revision > before) {
            (context.mirror, self.tail) = (Mirror::from_snapshot(snapshot), None);
            context.outputs.push_back(Output::Reloaded);
        } else if let Some(known) = before.0.checked_sub(committed.after.0).filter(|_| before.0 > 0) {
            for entry in committed.entries.into_iter().skip(known as usize) {
                context.outputs.extend(context.mirror.apply(&entry));
                if let Some(tail) = &mut self.tail {
                    (tail.entries, tail.bytes) = (tail.entries + 1, tail.bytes + entry.command.len());
                    tail.unstored.push(entry);
                }
            }
            self.tail.take_if(|tail| {
                tail.entries >= context.settings.snapshot_entries || tail.bytes >= SNAPSHOT_AFTER_BYTES
            });
        }
    }

    pub fn handle_stored(&mut self, id: StoreId) {
        self.storing.take_if(|storing| *storing <= id);
    }

    pub fn settle(&mut self, context: &mut Context) {
        let mirror = &context.mirror;
        if self.storing.is_some() || mirror.is_empty() || self.tail.as_ref().is_some_and(|it| it.unstored.is_empty()) {
            return;
        }
        let snapshot = self.tail.is_none().then(|| mirror.to_snapshot());
        let entries = std::mem::take(&mut self.tail.get_or_insert_default().unstored);
        let (term, commit) = (mirror.term, mirror.tree.revision().0);
        let first_index = commit + 1 - entries.len() as u64;
        let record = StoredRecord { raft_id: self.raft_id, term, vote: 0, commit, snapshot, first_index, entries };
        self.storing = Some(context.store(record));
    }
}
