//! What must hold of anything that comes from a socket or a file, whatever the state. The `raft` crate panics on input
//! that a correct peer never sends.

use std::collections::BTreeSet;

use millrace_wire::quorum::{
    Command, LogEntry, QuorumMessage, QuorumSnapshot, RaftMember, RaftMessage, StoredRecord, TreeWrite, unpack,
};

use super::tree;

type Checked = Result<(), &'static str>;

fn require(holds: bool, fault: &'static str) -> Checked {
    if holds { Ok(()) } else { Err(fault) }
}

/// Leaves room for any arithmetic on terms, indexes and sequences.
fn in_range(numbers: &[u64]) -> Checked {
    require(numbers.iter().all(|number| *number < 1 << 62), "a number is out of range")
}

pub(super) fn message(message: &QuorumMessage) -> Checked {
    match message {
        QuorumMessage::Raft(message) => raft(message),
        QuorumMessage::Join(join) => require(join.raft_id != 0, "the Raft id is 0"),
        QuorumMessage::Watch(watch) => in_range(&[watch.after.0]),
        QuorumMessage::Committed(committed) => {
            committed.snapshot.iter().try_for_each(snapshot)?;
            entries(&committed.entries)
        }
        QuorumMessage::Write(request) => write(request),
        QuorumMessage::Heartbeat(_)
        | QuorumMessage::Confirm(_)
        | QuorumMessage::Open(_)
        | QuorumMessage::End(_)
        | QuorumMessage::Voters(_)
        | QuorumMessage::Find(_)
        | QuorumMessage::Hint(_)
        | QuorumMessage::AskProgress(_)
        | QuorumMessage::Progress(_) => Ok(()),
    }
}

pub(super) fn record(record: &StoredRecord) -> Checked {
    require(record.raft_id != 0, "the Raft id is 0")?;
    in_range(&[record.term, record.commit, record.first_index])?;
    record.snapshot.iter().try_for_each(snapshot)?;
    entries(&record.entries)
}

fn raft(message: &RaftMessage) -> Checked {
    require(message.from != 0 && message.from != message.to && message.term != 0, "it has no sender or no term")?;
    in_range(&[message.term, message.index, message.log_term, message.commit, message.reject_hint])?;
    message.snapshot.iter().try_for_each(snapshot)?;
    let terms = message.entries.iter().map(|entry| entry.term).chain(message.snapshot.iter().map(|state| state.term));
    let ordered = message.entries.is_empty() && message.snapshot.is_none()
        || [message.log_term].into_iter().chain(terms).chain([message.term]).is_sorted();
    require(ordered, "its terms are out of order")?;
    entries(&message.entries)
}

fn entries(entries: &[LogEntry]) -> Checked {
    entries.iter().try_for_each(|entry| {
        require(entry.term != 0, "an entry has no term")?;
        in_range(&[entry.term])?;
        if entry.command.is_empty() {
            return Ok(());
        }
        match unpack(&entry.command).map_err(|_| "an entry is damaged, or comes from a newer version")? {
            Command::Write(request) => write(&request),
            Command::Members(set) => members(&set.members),
            Command::Open(_) | Command::End(_) | Command::Voters(_) => Ok(()),
        }
    })
}

fn write(write: &TreeWrite) -> Checked {
    require(write.ops.iter().all(tree::is_known), "a write has an unknown operation")
}

fn snapshot(snapshot: &QuorumSnapshot) -> Checked {
    require(snapshot.revision.0 != 0 && snapshot.term != 0, "a snapshot has no revision or no term")?;
    in_range(&[snapshot.revision.0, snapshot.term, snapshot.voters_version])?;
    require(!snapshot.voters.is_empty(), "a snapshot has no voters")?;
    snapshot.sessions.iter().try_for_each(|session| in_range(&[session.next_sequence]))?;
    members(&snapshot.members)
}

fn members(members: &[RaftMember]) -> Checked {
    let ids: BTreeSet<_> = members.iter().map(|member| member.raft_id).collect();
    require(ids.len() == members.len() && !ids.contains(&0), "a member's Raft id is 0 or repeated")?;
    require(members.iter().any(|member| !member.learner), "no member is a voter")
}
