//! What a broker keeps across restarts, in memory. The file holds the same records, and simulations use this as is.

use millrace_wire::quorum::StoredRecord;

use super::checks;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored(pub(super) StoredRecord);

impl Stored {
    /// An empty disk. The id must be random, and new for every empty disk: a member that has forgotten its votes and
    /// its log is another member.
    pub fn new(raft_id: u64) -> Self {
        Self(StoredRecord { raft_id: raft_id.max(1), first_index: 1, ..StoredRecord::default() })
    }

    /// Takes in the record of a [`Store`](super::Store). An error means that it does not continue this state.
    pub fn apply(&mut self, record: StoredRecord) -> Result<(), &'static str> {
        checks::record(&record)?;
        let state = &mut self.0;
        if let Some(snapshot) = record.snapshot {
            state.first_index = snapshot.revision.0 + 1;
            state.entries.clear();
            state.snapshot = Some(snapshot);
        }
        if !record.entries.is_empty() {
            let kept = record.first_index.checked_sub(state.first_index);
            let kept = kept.filter(|kept| *kept <= state.entries.len() as u64 && state.snapshot.is_some());
            state.entries.truncate(kept.ok_or("its entries do not continue the log")? as usize);
            state.entries.extend(record.entries);
        }
        if !(state.first_index - 1..state.first_index + state.entries.len() as u64).contains(&record.commit) {
            return Err("its commit index is outside the log");
        }
        (state.raft_id, state.term, state.vote, state.commit) =
            (record.raft_id, record.term, record.vote, record.commit);
        Ok(())
    }

    /// Whether this disk has never been part of a cluster.
    pub fn is_empty(&self) -> bool {
        self.0.snapshot.is_none()
    }
}
