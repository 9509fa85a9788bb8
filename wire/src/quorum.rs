//! The messages of `schemas/quorum.fbs`, which documents their fields.

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;

use crate::generated::quorum_generated as fb;
use crate::{BrokerId, ClusterId, DecodeError, DirectoryId, Endpoint, Incarnation, Message, Revision};

/// The revision that opened a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SessionId(pub u64);

newtype_field!(SessionId(u64));

impl SessionId {
    pub const NONE: Self = Self(0);
}

tables! {
    pub struct PeerAddress: PeerAddressArgs {
        broker: BrokerId,
        endpoint: Endpoint,
    }

    #[derive(Copy)]
    pub struct RaftMember: RaftMemberArgs {
        broker: BrokerId,
        raft_id: u64,
        learner: bool,
    }

    pub struct LogEntry: LogEntryArgs {
        term: u64,
        command: Bytes,
    }

    pub struct SnapshotNode: SnapshotNodeArgs {
        path: String,
        value: String,
        version: u64,
        created: Revision,
        owner: SessionId,
    }

    #[derive(Copy)]
    pub struct WriteOutcome: WriteOutcomeArgs {
        sequence: u64,
        revision: Revision,
        code: u8,
        op: u32,
    }

    pub struct OpenSession: OpenSessionArgs {
        broker: BrokerId,
        incarnation: Incarnation,
        directory: DirectoryId,
        attempt: u64,
        endpoint: Endpoint,
        timeout_ms: u32,
    }

    pub struct SessionState: SessionStateArgs {
        id: SessionId,
        opened_by: OpenSession,
        next_sequence: u64,
        outcomes: Vec<WriteOutcome>,
    }

    pub struct QuorumSnapshot: QuorumSnapshotArgs {
        cluster_id: ClusterId,
        revision: Revision,
        term: u64,
        members: Vec<RaftMember>,
        sessions: Vec<SessionState>,
        nodes: Vec<SnapshotNode>,
        voters: Vec<PeerAddress>,
        voters_version: u64,
        strays: Vec<PeerAddress>,
    }

    #[derive(Copy)]
    pub struct EndSession: EndSessionArgs {
        broker: BrokerId,
        session: SessionId,
    }

    pub struct TreeOp: TreeOpArgs {
        kind: u8,
        path: String,
        value: String,
        conditional: bool,
        version: u64,
    }

    pub struct TreeWrite: TreeWriteArgs {
        broker: BrokerId,
        session: SessionId,
        sequence: u64,
        seen_below: u64,
        ops: Vec<TreeOp>,
    }

    pub struct SetMembers: SetMembersArgs {
        members: Vec<RaftMember>,
    }

    #[derive(Copy)]
    pub struct ChangeVoters: ChangeVotersArgs {
        broker: BrokerId,
        add: bool,
        version: u64,
    }

    pub struct RaftMessage: RaftMessageArgs {
        kind: u8,
        from: u64,
        to: u64,
        term: u64,
        index: u64,
        log_term: u64,
        commit: u64,
        reject: bool,
        reject_hint: u64,
        read_round: u64,
        entries: Vec<LogEntry>,
        snapshot: Option<QuorumSnapshot>,
        handed_over: bool,
    }

    pub struct JoinQuorum: JoinQuorumArgs {
        raft_id: u64,
        empty: bool,
        voters: Vec<BrokerId>,
        incarnation: Incarnation,
    }

    pub struct FindLeader: FindLeaderArgs {
        term: u64,
    }

    pub struct LeaderHint: LeaderHintArgs {
        leader: PeerAddress,
    }

    pub struct AskProgress: AskProgressArgs {
        term: u64,
    }

    pub struct BrokerProgress: BrokerProgressArgs {
        broker: BrokerId,
        revision: Revision,
    }

    pub struct QuorumProgress: QuorumProgressArgs {
        brokers: Vec<BrokerProgress>,
    }

    #[derive(Copy)]
    pub struct SessionHeartbeat: SessionHeartbeatArgs {
        incarnation: Incarnation,
        session: SessionId,
        token: u64,
    }

    #[derive(Copy)]
    pub struct SessionConfirm: SessionConfirmArgs {
        term: u64,
        incarnation: Incarnation,
        token: u64,
        session: SessionId,
        revision: Revision,
    }

    #[derive(Copy)]
    pub struct WatchLog: WatchLogArgs {
        incarnation: Incarnation,
        after: Revision,
    }

    pub struct CommittedEntries: CommittedEntriesArgs {
        after: Revision,
        entries: Vec<LogEntry>,
        snapshot: Option<QuorumSnapshot>,
    }

    pub struct StoredRecord: StoredRecordArgs {
        raft_id: u64,
        term: u64,
        vote: u64,
        commit: u64,
        snapshot: Option<QuorumSnapshot>,
        first_index: u64,
        entries: Vec<LogEntry>,
    }
}

messages! {
    pub enum QuorumMessage: QuorumKind {
        Raft(RaftMessage),
        Join(JoinQuorum),
        Heartbeat(SessionHeartbeat),
        Confirm(SessionConfirm),
        Watch(WatchLog),
        Committed(CommittedEntries),
        Open(OpenSession),
        End(EndSession),
        Write(TreeWrite),
        Voters(ChangeVoters),
        Find(FindLeader),
        Hint(LeaderHint),
        AskProgress(AskProgress),
        Progress(QuorumProgress),
    }
}

messages! {
    /// What a log entry holds.
    pub enum Command: QuorumKind {
        Open(OpenSession),
        End(EndSession),
        Write(TreeWrite),
        Members(SetMembers),
        Voters(ChangeVoters),
    }
}

messages! {
    pub enum OnDisk: QuorumKind {
        Record(StoredRecord),
    }
}

/// A message outside a frame: its kind, then its table.
pub fn pack(message: &impl Message) -> Bytes {
    let mut builder = FlatBufferBuilder::new();
    message.build(&mut builder);
    [&message.kind().to_le_bytes(), builder.finished_data()].concat().into()
}

pub fn unpack<M: Message>(bytes: &[u8]) -> Result<M, DecodeError> {
    let (kind, body) = bytes.split_first_chunk().ok_or(DecodeError::BadField("kind"))?;
    M::decode(u16::from_le_bytes(*kind), body)
}

/// Whether a packed command is a `SetMembers`, without decoding it.
pub fn is_set_members(command: &[u8]) -> bool {
    command.starts_with(&fb::QuorumKind::SetMembers.0.to_le_bytes())
}
