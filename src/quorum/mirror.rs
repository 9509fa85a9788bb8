//! The replicated state machine. Every broker applies the same commands and so reaches the same state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use millrace_wire::quorum::{
    Command, LogEntry, OpenSession, PeerAddress, QuorumSnapshot, RaftMember, SessionId, SessionState, TreeWrite,
    WriteOutcome, unpack,
};
use millrace_wire::{BrokerId, ClusterId, Endpoint, Revision};

use super::Output;
use super::tree::{Change, Tree, is_within};

/// How many changes a watch can fall behind before it needs the whole subtree.
const HISTORY_CHANGES: usize = 8192;

#[derive(Debug, Default)]
pub(super) struct Mirror {
    pub cluster_id: ClusterId,
    /// The term of the last entry applied.
    pub term: u64,
    /// The brokers that should vote. The leader brings `members` into line with them.
    pub voters: BTreeMap<BrokerId, Endpoint>,
    pub voters_version: u64,
    pub members: Vec<RaftMember>,
    /// Brokers from before a recovery that have not been seen since.
    pub strays: BTreeMap<BrokerId, Endpoint>,
    /// A broker has one session at most.
    pub sessions: BTreeMap<BrokerId, SessionState>,
    pub tree: Tree,
    history: VecDeque<Change>,
    /// `history` is complete for the revisions after this one.
    history_after: Revision,
}

impl Mirror {
    pub fn from_snapshot(snapshot: QuorumSnapshot) -> Self {
        let by_broker = |list: Vec<PeerAddress>| list.into_iter().map(|it| (it.broker, it.endpoint)).collect();
        Self {
            cluster_id: snapshot.cluster_id,
            term: snapshot.term,
            voters: by_broker(snapshot.voters),
            voters_version: snapshot.voters_version,
            members: snapshot.members,
            strays: by_broker(snapshot.strays),
            sessions: snapshot.sessions.into_iter().map(|session| (session.opened_by.broker, session)).collect(),
            tree: Tree::from_snapshot(snapshot.nodes, snapshot.revision),
            history: VecDeque::new(),
            history_after: snapshot.revision,
        }
    }

    pub fn to_snapshot(&self) -> QuorumSnapshot {
        let listed = |addresses: &BTreeMap<BrokerId, Endpoint>| {
            addresses.clone().into_iter().map(|(broker, endpoint)| PeerAddress { broker, endpoint }).collect()
        };
        QuorumSnapshot {
            cluster_id: self.cluster_id,
            revision: self.tree.revision,
            term: self.term,
            members: self.members.clone(),
            sessions: self.sessions.values().cloned().collect(),
            nodes: self.tree.to_snapshot(),
            voters: listed(&self.voters),
            voters_version: self.voters_version,
            strays: listed(&self.strays),
        }
    }

    /// Whether it has yet to get its first state.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub fn member(&self, raft_id: u64) -> Option<&RaftMember> {
        self.members.iter().find(|member| member.raft_id == raft_id)
    }

    pub fn changes_since(&self, path: &str, revision: Revision) -> Option<Vec<Change>> {
        let later = self.history.range(self.history.partition_point(|change| change.revision <= revision)..);
        (revision >= self.history_after)
            .then(|| later.filter(|change| is_within(&change.path, path)).cloned().collect())
    }

    /// Applies the next entry, which has passed `checks`. Gives `Changed` if any node did.
    pub fn apply(&mut self, entry: &LogEntry) -> Option<Output> {
        self.tree.revision = self.tree.revision.next();
        self.term = entry.term;
        let changes = match unpack(&entry.command).ok()? {
            Command::Open(open) => self.open(open),
            Command::End(end) => self.end(end.broker, end.session),
            Command::Write(write) => self.write(write),
            Command::Members(set) => self.set_members(set.members),
            Command::Voters(change) => {
                self.change_voters(change);
                Vec::new()
            }
        };
        self.history.extend(changes.iter().cloned());
        let excess = self.history.len().saturating_sub(HISTORY_CHANGES);
        if let Some(dropped) = self.history.drain(..excess).next_back() {
            self.history_after = dropped.revision;
        }
        (!changes.is_empty()).then_some(Output::Changed(changes))
    }

    /// A data directory is locked, so a newer request from it proves that the older session's owner is gone. One from
    /// another directory proves nothing, and has to wait.
    pub fn admits(&self, open: &OpenSession) -> bool {
        self.sessions.get(&open.broker).map(|session| &session.opened_by).is_none_or(|old| {
            old.directory == open.directory && (old.incarnation != open.incarnation || old.attempt < open.attempt)
        })
    }

    fn open(&mut self, open: OpenSession) -> Vec<Change> {
        if !self.admits(&open) {
            return Vec::new();
        }
        self.voters.entry(open.broker).and_modify(|endpoint| endpoint.clone_from(&open.endpoint));
        self.strays.remove(&open.broker);
        let id = SessionId(self.tree.revision.0);
        let session = SessionState { id, opened_by: open, next_sequence: 0, outcomes: Vec::new() };
        let old = self.sessions.insert(session.opened_by.broker, session);
        old.map(|old| self.tree.remove_ephemerals(old.id)).unwrap_or_default()
    }

    fn end(&mut self, broker: BrokerId, id: SessionId) -> Vec<Change> {
        if self.sessions.get(&broker).is_none_or(|session| session.id != id) {
            return Vec::new();
        }
        self.sessions.remove(&broker);
        self.tree.remove_ephemerals(id)
    }

    fn write(&mut self, write: TreeWrite) -> Vec<Change> {
        let session = self.sessions.get_mut(&write.broker);
        let Some(session) = session.filter(|it| it.id == write.session && it.next_sequence == write.sequence) else {
            return Vec::new();
        };
        let result = self.tree.write(write.ops, session.id);
        let (op, code) = result.as_ref().err().map_or((0, 0), |(op, error)| (*op as u32, *error as u8));
        session.next_sequence += 1;
        session.outcomes.retain(|outcome| outcome.sequence >= write.seen_below);
        session.outcomes.push(WriteOutcome { sequence: write.sequence, revision: self.tree.revision, code, op });
        result.unwrap_or_default()
    }

    /// Two majorities overlap only if the sets of voters differ by one at most.
    fn set_members(&mut self, members: Vec<RaftMember>) -> Vec<Change> {
        let voters = |members: &[RaftMember]| -> BTreeSet<u64> {
            members.iter().filter(|member| !member.learner).map(|member| member.raft_id).collect()
        };
        if voters(&self.members).symmetric_difference(&voters(&members)).count() <= 1 {
            self.members = members;
        }
        Vec::new()
    }
}
