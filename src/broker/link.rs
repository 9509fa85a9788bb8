//! What a broker's control plane and its shards tell each other. Plain data, so that the simulator carries it too.

use std::sync::Arc;
use std::time::Instant;

use millrace_wire::admin::{AdminRequest, AdminResponse};
use millrace_wire::client::{
    QuorumExportResponse, QuorumReadResponse, QuorumStatusResponse, QuorumWatchRequest, QuorumWatchResponse,
};
use millrace_wire::peer::{IsrProposal, LogEnd};
use millrace_wire::{
    BrokerEpoch, BrokerId, NewTopic, PartitionId, Placement, ProducerId, Refusal, Revision, TopicId, TopicState,
};

use super::metadata::Metadata;

/// From the control plane to every shard, in order. A shard acts on the partitions that it owns.
#[derive(Clone, Debug)]
pub enum ToShards {
    /// The broker is registered under this epoch. Comes before any `LeaderAndIsr` for it.
    Registered(BrokerEpoch),
    /// The session is known to be alive until then.
    Lease(Instant),
    /// The session has ended: stop leading and following until the controller says otherwise.
    Resign,
    /// Partitions of which this broker is a replica. A shard ignores states older than the one that it has.
    LeaderAndIsr(Arc<Vec<TopicState>>),
    /// Stop these replicas and remove their files. Each is answered by `FromShard::Deleted`, held here or not.
    Delete(Arc<Vec<(PartitionId, Placement)>>),
    /// The controller refused this proposal, and no copy of it can still commit. An accepted one comes back as
    /// `LeaderAndIsr`, and the control plane resends a proposal until one of the two happens.
    IsrRefused(Arc<IsrProposal>),
    /// Each is answered by `FromShard::LogEnds` with the same token, with an empty log for one that is not held here.
    QueryLogEnds {
        token: u64,
        partitions: Arc<Vec<(PartitionId, Placement)>>,
    },
    Metadata(Arc<Metadata>),
}

#[derive(Clone, Debug)]
pub enum FromShard {
    ProposeIsr(Vec<IsrProposal>),
    Deleted(Vec<PartitionId>),
    LogEnds { token: u64, ends: Vec<LogEnd> },
}

/// Work that a client asks of the control plane, on any broker.
#[derive(Clone, Debug)]
pub enum ControlRequest {
    /// Answered once this broker's metadata has the topic.
    CreateTopic(NewTopic),
    /// Answered once this broker's metadata no longer has it.
    DeleteTopic(String),
    DeleteTopicId(TopicId),
    /// Answered once this broker's metadata shows the changes. The request's own `timeout_ms` is not looked at.
    Admin(AdminRequest),
    NewProducerId,
    QuorumRead(String),
    QuorumWatch(QuorumWatchRequest),
    QuorumStatus,
    Quorum(QuorumRequest),
}

/// These need a majority of the voters. All but `Export` are answered by a `QuorumStatus`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuorumRequest {
    ChangeVoter { broker: BrokerId, add: bool },
    Describe,
    Export,
}

#[derive(Clone, Debug)]
pub enum ControlReply {
    /// With the revision of metadata that shows the change.
    Topic(TopicId, Revision),
    Admin(AdminResponse),
    ProducerId(ProducerId),
    QuorumRead(QuorumReadResponse),
    QuorumWatch(QuorumWatchResponse),
    QuorumStatus(QuorumStatusResponse),
    QuorumExport(QuorumExportResponse),
}

pub type ControlResult = Result<ControlReply, Refusal>;
