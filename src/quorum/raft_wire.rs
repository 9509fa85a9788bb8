//! Between our schema and the `raft` crate's types, so that its protobuf parser never sees bytes from outside.
//!
//! Proposals and reads have no kind on the wire. No follower can forward a command, so one that a
//! leader decides on, such as an expiry, is only ever appended in the term that decided it.

use millrace_wire::quorum::{LogEntry, QuorumSnapshot, RaftMember, RaftMessage, is_set_members};
use raft::CAMPAIGN_TRANSFER;
use raft::eraftpb::{ConfState, Entry, EntryType, Message, MessageType};

/// A kind on the wire is its position here, from 1.
const KINDS: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgAppendResponse,
    MessageType::MsgHeartbeat,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgSnapshot,
    MessageType::MsgTimeoutNow,
];

/// The command goes in `context`, which `raft` never parses. It must know a change of members for what it is, to allow
/// one at a time and to hold elections back until it is applied.
pub(super) fn to_entry(entry: &LogEntry, index: u64) -> Entry {
    let entry_type = if is_set_members(&entry.command) { EntryType::EntryConfChange } else { EntryType::EntryNormal };
    Entry { entry_type, term: entry.term, index, context: entry.command.clone(), ..Entry::default() }
}

pub(super) fn from_entry(entry: &Entry) -> LogEntry {
    LogEntry { term: entry.term, command: entry.context.clone() }
}

pub(super) fn conf_state(members: &[RaftMember]) -> ConfState {
    let ids = |learner| members.iter().filter(move |member| member.learner == learner).map(|member| member.raft_id);
    ConfState::from((ids(false), ids(true)))
}

pub(super) fn read_round(context: &[u8]) -> u64 {
    context.try_into().map_or(0, u64::from_le_bytes)
}

/// None for a kind that is unknown or lacks what it needs.
pub(super) fn to_raft(wire: &RaftMessage) -> Option<Message> {
    let mut message = Message {
        msg_type: kind_of(wire)?,
        from: wire.from,
        to: wire.to,
        term: wire.term,
        index: wire.index,
        log_term: wire.log_term,
        commit: wire.commit,
        reject: wire.reject,
        reject_hint: wire.reject_hint,
        ..Message::default()
    };
    match message.msg_type {
        // `raft` takes term 0 for a match with any index beyond its log.
        MessageType::MsgAppend if wire.log_term == 0 => return None,
        MessageType::MsgAppend => {
            message.entries =
                wire.entries.iter().zip(wire.index + 1..).map(|(entry, at)| to_entry(entry, at)).collect();
        }
        MessageType::MsgHeartbeat | MessageType::MsgHeartbeatResponse if wire.read_round != 0 => {
            message.context = wire.read_round.to_le_bytes().to_vec().into();
        }
        MessageType::MsgRequestVote if wire.handed_over => message.context = CAMPAIGN_TRANSFER.into(),
        MessageType::MsgSnapshot => {
            let snapshot = wire.snapshot.as_ref()?;
            let metadata = message.mut_snapshot().mut_metadata();
            (metadata.index, metadata.term) = (snapshot.revision.0, snapshot.term);
            metadata.set_conf_state(conf_state(&snapshot.members));
        }
        _ => {}
    }
    Some(message)
}

pub(super) fn from_raft(message: &Message, snapshot: impl FnOnce() -> QuorumSnapshot) -> Option<RaftMessage> {
    Some(RaftMessage {
        kind: KINDS.iter().position(|kind| *kind == message.msg_type)? as u8 + 1,
        from: message.from,
        to: message.to,
        term: message.term,
        index: message.index,
        log_term: message.log_term,
        commit: message.commit,
        reject: message.reject,
        reject_hint: message.reject_hint,
        read_round: read_round(&message.context),
        entries: message.entries.iter().map(from_entry).collect(),
        snapshot: (message.msg_type == MessageType::MsgSnapshot).then(snapshot),
        handed_over: message.context == CAMPAIGN_TRANSFER,
    })
}

pub(super) fn is_pre_vote(wire: &RaftMessage) -> bool {
    kind_of(wire) == Some(MessageType::MsgRequestPreVote)
}

pub(super) fn is_hand_over(wire: &RaftMessage) -> bool {
    kind_of(wire) == Some(MessageType::MsgTimeoutNow)
}

fn kind_of(wire: &RaftMessage) -> Option<MessageType> {
    KINDS.get(usize::from(wire.kind).checked_sub(1)?).copied()
}
