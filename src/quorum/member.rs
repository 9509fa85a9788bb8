//! The Raft node: what it may be given, what it stores, what it sends once that is stored, and what it applies.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use millrace_wire::BrokerId;
use millrace_wire::quorum::{Command, LogEntry, QuorumSnapshot, RaftMember, RaftMessage, StoredRecord, pack};
use raft::eraftpb::{ConfChange, ConfChangeType, Entry, EntryType, HardState, Message, MessageType};
use raft::{RaftState, RawNode, SnapshotStatus, StateRole};

use super::election::{ELECTION_TICKS, HEARTBEAT_TICKS, NEVER_TICKS};
use super::mirror::Mirror;
use super::raft_log::RaftLog;
use super::{Context, Output, StoreId, Stored, raft_wire};

pub(super) const MAX_MESSAGE_BYTES: u64 = 1 << 20;
/// A snapshot that has not been acknowledged by then is taken for lost.
pub(super) const SNAPSHOT_PATIENCE: Duration = Duration::from_secs(1);
pub(super) const SNAPSHOT_AFTER_BYTES: usize = 16 << 20;
/// For each of unapplied entries, unfinished stores, and messages that wait for them.
const MAX_BACKLOG: usize = 1024;

struct Unstored {
    id: StoreId,
    /// The number of the `Ready` that it came from, or 0.
    ready: u64,
    since: Instant,
}

pub(super) struct Member {
    pub node: RawNode<RaftLog>,
    /// Rounds of reads that a majority has confirmed, each with the commit index at its start.
    pub confirmed_reads: Vec<(u64, u64)>,
    /// The broker behind each Raft id that has written, for answers to members that the mirror does not have yet.
    senders: BTreeMap<BrokerId, u64>,
    last_store: StoreId,
    /// The latest store of a term, a vote or a snapshot.
    last_vote_store: StoreId,
    /// The latest store of a commit index that covers a change of members.
    last_members_store: StoreId,
    stored_vote: (u64, u64),
    unstored: VecDeque<Unstored>,
    held: VecDeque<(StoreId, Message)>,
    /// The leader's call to take over, while stores are in flight: `raft` cannot campaign safely then.
    held_call: Option<Message>,
    incoming_snapshot: Option<QuorumSnapshot>,
    snapshots_sent: BTreeMap<u64, Instant>,
    snapshot_index: u64,
    bytes_since_snapshot: usize,
}

impl Member {
    pub fn new(Stored(stored): Stored, context: &mut Context) -> Self {
        context.mirror = stored.snapshot.map(Mirror::from_snapshot).unwrap_or_default();
        let hard_state =
            HardState { term: stored.term, vote: stored.vote, commit: stored.commit, ..HardState::default() };
        Self::start(stored.raft_id, hard_state, stored.entries, context)
    }

    /// For a broker that has only watched so far. Its mirror is committed, and so the start of any later log.
    pub fn from_mirror(raft_id: u64, context: &mut Context) -> Self {
        let (term, commit) = (context.mirror.term, context.mirror.tree.revision().0);
        let mut member = Self::start(raft_id, HardState { term, commit, ..HardState::default() }, Vec::new(), context);
        member.take_snapshot(context);
        member.last_vote_store = member.last_store;
        member
    }

    fn start(raft_id: u64, hard_state: HardState, entries: Vec<LogEntry>, context: &Context) -> Self {
        Self {
            stored_vote: (hard_state.term, hard_state.vote),
            node: start_node(raft_id, hard_state, entries, &context.mirror),
            confirmed_reads: Vec::new(),
            senders: BTreeMap::new(),
            last_store: StoreId(0),
            last_vote_store: StoreId(0),
            last_members_store: StoreId(0),
            unstored: VecDeque::new(),
            held: VecDeque::new(),
            held_call: None,
            incoming_snapshot: None,
            snapshots_sent: BTreeMap::new(),
            snapshot_index: context.mirror.tree.revision().0,
            bytes_since_snapshot: 0,
        }
    }

    /// Starts an empty member again from the first state of a new cluster.
    pub fn found(&mut self, snapshot: QuorumSnapshot, context: &mut Context) {
        let mut hard_state = self.node.raft.hard_state();
        (hard_state.term, hard_state.commit) = (hard_state.term.max(snapshot.term), snapshot.revision.0);
        context.mirror = Mirror::from_snapshot(snapshot);
        self.node = start_node(self.id(), hard_state, Vec::new(), &context.mirror);
        self.unstored.iter_mut().for_each(|unstored| unstored.ready = 0);
        self.take_snapshot(context);
        self.last_vote_store = self.last_store;
    }

    pub fn id(&self) -> u64 {
        self.node.raft.id
    }

    pub fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub fn leader(&self, mirror: &Mirror) -> Option<BrokerId> {
        self.broker_of(self.node.raft.leader_id, mirror)
    }

    /// Since when the disk has been busy with the oldest unfinished store.
    pub fn storing_since(&self) -> Option<Instant> {
        self.unstored.front().map(|unstored| unstored.since)
    }

    pub fn is_storing_vote(&self) -> bool {
        !self.is_stored(self.last_vote_store)
    }

    pub fn step(&mut self, from: BrokerId, wire: RaftMessage, context: &mut Context) {
        let impostor = context.mirror.member(wire.from).is_some_and(|member| member.broker != from);
        if wire.to != self.id() || impostor || self.unstored.len() >= MAX_BACKLOG {
            return;
        }
        let Some(message) = raft_wire::to_raft(&wire).filter(|message| self.can_step(message)) else { return };
        if message.msg_type == MessageType::MsgTimeoutNow && !self.unstored.is_empty() {
            self.held_call = Some(message);
            return;
        }
        self.senders.insert(from, wire.from);
        self.incoming_snapshot = wire.snapshot;
        // The only errors are for a response from a member that has been removed.
        _ = self.node.step(message);
        self.settle(context);
        self.incoming_snapshot = None;
    }

    /// The cases in which `raft` would panic, at once or later.
    fn can_step(&self, message: &Message) -> bool {
        let raft = &self.node.raft;
        match message.msg_type {
            _ if message.term < raft.term => true,
            MessageType::MsgHeartbeat => message.commit <= raft.raft_log.last_index(),
            MessageType::MsgAppendResponse => message.term > raft.term || message.index <= raft.raft_log.last_index(),
            MessageType::MsgRequestVoteResponse => raft.state != StateRole::Candidate || self.unstored.is_empty(),
            _ => true,
        }
    }

    /// Returns whether the command is now in the log.
    pub fn propose(&mut self, command: &Command) -> bool {
        let raft = &mut self.node.raft;
        let backlog = raft.raft_log.last_index() - raft.raft_log.applied;
        let changes_twice = matches!(command, Command::Members(_)) && raft.has_pending_conf();
        if raft.state != StateRole::Leader || backlog >= MAX_BACKLOG as u64 || changes_twice {
            return false;
        }
        let entries = vec![raft_wire::to_entry(&LogEntry { term: 0, command: pack(command) }, 0)].into();
        raft.step(Message { msg_type: MessageType::MsgPropose, from: raft.id, entries, ..Message::default() }).is_ok()
    }

    pub fn step_down(&mut self) {
        let term = self.node.raft.term;
        self.node.raft.become_follower(term, raft::INVALID_ID);
    }

    pub fn retry_lost_snapshots(&mut self, now: Instant) {
        for (id, _) in self.snapshots_sent.extract_if(.., |_, sent| now >= *sent + SNAPSHOT_PATIENCE) {
            self.node.report_snapshot(id, SnapshotStatus::Failure);
        }
    }

    pub fn handle_stored(&mut self, id: StoreId, context: &mut Context) {
        while let Some(done) = self.unstored.pop_front_if(|unstored| unstored.id <= id) {
            self.node.on_persist_ready(done.ready);
        }
        for (needed, message) in std::mem::take(&mut self.held) {
            self.send_after(needed, message, context);
        }
        self.report_applied(context);
        if let Some(call) = self.held_call.take_if(|_| self.unstored.is_empty()) {
            _ = self.node.step(call);
        }
    }

    pub fn settle(&mut self, context: &mut Context) {
        while self.node.has_ready() {
            self.handle_ready(context);
        }
        let entries = context.mirror.tree.revision().0 - self.snapshot_index;
        if entries >= context.settings.snapshot_entries.max(1) || self.bytes_since_snapshot >= SNAPSHOT_AFTER_BYTES {
            self.take_snapshot(context);
        }
    }

    fn handle_ready(&mut self, context: &mut Context) {
        let mut ready = self.node.ready();
        let snapshot = if ready.snapshot().is_empty() { None } else { self.incoming_snapshot.take() };
        if let Some(snapshot) = &snapshot {
            self.node.mut_store().reset((snapshot.revision.0, snapshot.term));
            (self.snapshot_index, self.bytes_since_snapshot) = (snapshot.revision.0, 0);
            context.mirror = Mirror::from_snapshot(snapshot.clone());
            context.outputs.push_back(Output::Reloaded);
        }
        let first_index = ready.entries().first().map_or(0, |entry| entry.index);
        let entries: Vec<_> = ready.entries().iter().map(raft_wire::from_entry).collect();
        if !entries.is_empty() {
            self.node.mut_store().append(first_index, &entries);
        }
        // A new commit index alone is not stored: it goes with the next record, and a leader can tell it again.
        // But one that changes the members is, before anyone hears of it: the old members may never elect a leader.
        let changes_members = ready.committed_entries().iter().any(|it| it.entry_type == EntryType::EntryConfChange);
        if ready.must_sync() || changes_members {
            let binding = snapshot.is_some() || self.stored_vote != (self.node.raft.term, self.node.raft.vote);
            self.store(ready.number(), snapshot, first_index, entries, context);
            if binding {
                self.last_vote_store = self.last_store;
            }
            if changes_members {
                self.last_members_store = self.last_store;
            }
        } else if let Some(last) = self.unstored.back_mut() {
            last.ready = ready.number();
        }

        for message in ready.take_messages() {
            self.send_after(self.last_members_store, message, context);
        }
        for message in ready.take_persisted_messages() {
            // These promise nothing about the log, so a slow disk must not make this member look dead.
            let needed = match message.msg_type {
                MessageType::MsgHeartbeatResponse | MessageType::MsgRequestPreVoteResponse => self.last_vote_store,
                _ => self.last_store,
            };
            self.send_after(needed, message, context);
        }
        let reads = ready.take_read_states();
        self.confirmed_reads.extend(reads.iter().map(|read| (raft_wire::read_round(&read.request_ctx), read.index)));

        let (number, committed) = (ready.number(), ready.take_committed_entries());
        self.node.advance_append_async(ready);
        if self.unstored.is_empty() {
            self.node.on_persist_ready(number);
        }
        committed.iter().for_each(|entry| self.apply(entry, context));
        self.report_applied(context);
    }

    fn apply(&mut self, entry: &Entry, context: &mut Context) {
        let old = context.mirror.members.clone();
        self.bytes_since_snapshot += entry.context.len();
        context.outputs.extend(context.mirror.apply(&raft_wire::from_entry(entry)));
        let new = &context.mirror.members;
        if *new == old {
            return;
        }
        // Before `raft` hears of it: it assumes that a leader is a member.
        if self.node.raft.state != StateRole::Follower && context.mirror.member(self.id()).is_none_or(|me| me.learner) {
            self.step_down();
        }
        let kind = |it: &RaftMember| if it.learner { ConfChangeType::AddLearnerNode } else { ConfChangeType::AddNode };
        let added = new.iter().filter(|member| !old.contains(member)).map(|member| (kind(member), member));
        let removed = old.iter().filter(|member| context.mirror.member(member.raft_id).is_none());
        for (change_type, member) in added.chain(removed.map(|member| (ConfChangeType::RemoveNode, member))) {
            let change = ConfChange { change_type, node_id: member.raft_id, ..ConfChange::default() };
            self.node.apply_conf_change(&change).expect("the mirror changes one voter at a time and keeps one");
        }
    }

    /// The mirror takes a received snapshot at once, but `raft` may hear of that only when it is on disk.
    fn report_applied(&mut self, context: &Context) {
        let applied = context.mirror.tree.revision().0;
        if applied <= self.node.raft.raft_log.persisted {
            self.node.advance_apply_to(applied);
        }
    }

    fn take_snapshot(&mut self, context: &mut Context) {
        let snapshot = context.mirror.to_snapshot();
        let index = snapshot.revision.0;
        let log = self.node.mut_store();
        let entries = log.after(index).into_iter().flatten().cloned().collect();
        // Memory keeps the entries since the snapshot before, for followers that are only a little behind.
        log.drop_through(self.snapshot_index);
        (self.snapshot_index, self.bytes_since_snapshot) = (index, 0);
        self.store(0, Some(snapshot), index + 1, entries, context);
    }

    fn store(
        &mut self,
        ready: u64,
        snapshot: Option<QuorumSnapshot>,
        first_index: u64,
        entries: Vec<LogEntry>,
        context: &mut Context,
    ) {
        let HardState { term, vote, commit, .. } = self.node.raft.hard_state();
        self.stored_vote = (term, vote);
        let record = StoredRecord { raft_id: self.id(), term, vote, commit, snapshot, first_index, entries };
        self.last_store = context.store(record);
        self.unstored.push_back(Unstored { id: self.last_store, ready, since: context.now });
    }

    fn is_stored(&self, id: StoreId) -> bool {
        self.unstored.front().is_none_or(|oldest| id < oldest.id)
    }

    fn send_after(&mut self, needed: StoreId, message: Message, context: &mut Context) {
        if !self.is_stored(needed) {
            if self.held.len() < MAX_BACKLOG {
                self.held.push_back((needed, message));
            }
            return;
        }
        if message.msg_type == MessageType::MsgSnapshot {
            self.snapshots_sent.insert(message.to, context.now);
        }
        let wire = raft_wire::from_raft(&message, || context.mirror.to_snapshot());
        if let Some((to, wire)) = self.broker_of(message.to, &context.mirror).zip(wire) {
            context.send(to, wire);
        }
    }

    fn broker_of(&self, raft_id: u64, mirror: &Mirror) -> Option<BrokerId> {
        let sender = || self.senders.iter().find(|(_, id)| **id == raft_id).map(|(broker, _)| *broker);
        mirror.member(raft_id).map(|member| member.broker).or_else(sender)
    }
}

fn start_node(id: u64, hard_state: HardState, entries: Vec<LogEntry>, mirror: &Mirror) -> RawNode<RaftLog> {
    let applied = mirror.tree.revision().0;
    let config = raft::Config {
        id,
        applied,
        heartbeat_tick: HEARTBEAT_TICKS,
        election_tick: ELECTION_TICKS,
        max_election_tick: NEVER_TICKS + 1,
        pre_vote: true,
        check_quorum: true,
        max_size_per_msg: MAX_MESSAGE_BYTES,
        max_inflight_msgs: 64,
        ..raft::Config::default()
    };
    let initial = RaftState::new(hard_state, raft_wire::conf_state(&mirror.members));
    let log = RaftLog::new(initial, (applied, mirror.term), entries);
    RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!())).expect("the stored state was checked")
}
