//! The messages of `schemas/client.fbs`, which documents their fields.

use bytes::Bytes;

use crate::access::{DescribeAccessRequest, DescribeAccessResponse, IdentifyRequest, IdentifyResponse};
use crate::admin::{AdminRequest, AdminResponse};
use crate::generated::client_generated as fb;
use crate::group::*;
use crate::login::{AuthenticateRequest, AuthenticateResponse};
use crate::settings::{DescribeSettingsRequest, DescribeSettingsResponse};
use crate::txn::*;
use crate::{
    BrokerId, ClusterId, CoordinatorEpoch, DirectoryId, Endpoint, ErrorCode, Incarnation, LeaderEpoch, NewTopic,
    Offset, PartitionId, ProducerEpoch, ProducerId, Refusal, Revision, TopicId, TopicState,
};

/// `OffsetQuery::timestamp` for the first offset.
pub const EARLIEST: i64 = -2;
/// `OffsetQuery::timestamp` for the high watermark.
pub const LATEST: i64 = -1;
/// `OffsetQuery::timestamp` for the first record that has the largest timestamp.
pub const MAX_TIMESTAMP: i64 = -3;

/// A broker's part in the quorum. Open-ended, so that later ones can be added.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QuorumRole(pub u8);

newtype_field!(QuorumRole(u8));

impl QuorumRole {
    pub const OBSERVER: Self = Self(0);
    pub const VOTER: Self = Self(1);
    /// It is to vote, once it has caught up.
    pub const JOINING: Self = Self(2);
    pub const LEAVING: Self = Self(3);
    /// It was part of the cluster before a recovery, and has not been seen since.
    pub const STRAY: Self = Self(4);
}

tables! {
    pub struct ErrorResponse: ErrorResponseArgs {
        code: ErrorCode,
        message: String,
    }

    pub struct MetadataRequest: MetadataRequestArgs {
        topics: Vec<String>,
        all_topics: bool,
        create_missing: bool,
        known_revision: Revision,
        max_wait_ms: u32,
    }

    pub struct BrokerInfo: BrokerInfoArgs {
        id: BrokerId,
        endpoint: Endpoint,
        rack: Option<String>,
        shards: u16,
        holds_partitions: bool,
        shutting_down: bool,
    }

    pub struct TopicError: TopicErrorArgs {
        name: String,
        code: ErrorCode,
        message: String,
    }

    pub struct MetadataResponse: MetadataResponseArgs {
        cluster_id: ClusterId,
        revision: Revision,
        controller: BrokerId,
        brokers: Vec<BrokerInfo>,
        topics: Vec<TopicState>,
        missing: Vec<TopicError>,
        unclean_elections: u64,
    }

    #[derive(Copy)]
    pub struct ProducePartition: ProducePartitionArgs {
        partition: PartitionId,
        length: u32,
    }

    pub struct ProduceRequest: ProduceRequestArgs {
        acks: i16,
        timeout_ms: u32,
        partitions: Vec<ProducePartition>,
        transactional_id: Option<String>,
    }

    pub struct ProduceResult: ProduceResultArgs {
        partition: PartitionId,
        code: ErrorCode,
        message: String,
        base_offset: Offset,
        maybe_written: bool,
        append_time_ms: i64,
        start_offset: Offset,
    }

    pub struct ProduceResponse: ProduceResponseArgs {
        partitions: Vec<ProduceResult>,
        throttle_ms: u32,
    }

    #[derive(Copy)]
    pub struct FetchPartition: FetchPartitionArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        offset: Offset,
        max_bytes: u32,
        last_epoch: LeaderEpoch,
    }

    pub struct FetchRequest: FetchRequestArgs {
        max_wait_ms: u32,
        min_bytes: u32,
        max_bytes: u32,
        partitions: Vec<FetchPartition>,
        read_committed: bool,
    }

    #[derive(Copy)]
    pub struct AbortedTransaction: AbortedTransactionArgs {
        producer_id: ProducerId,
        first_offset: Offset,
    }

    pub struct FetchResult: FetchResultArgs {
        partition: PartitionId,
        code: ErrorCode,
        start_offset: Offset,
        high_watermark: Offset,
        length: u32,
        diverged_epoch: LeaderEpoch,
        diverged_end: Offset,
        last_stable_offset: Offset,
        aborted: Vec<AbortedTransaction>,
    }

    pub struct FetchResponse: FetchResponseArgs {
        partitions: Vec<FetchResult>,
        throttle_ms: u32,
    }

    #[derive(Copy)]
    pub struct OffsetQuery: OffsetQueryArgs {
        partition: PartitionId,
        leader_epoch: LeaderEpoch,
        timestamp: i64,
    }

    pub struct ListOffsetsRequest: ListOffsetsRequestArgs {
        partitions: Vec<OffsetQuery>,
        read_committed: bool,
    }

    #[derive(Copy)]
    pub struct OffsetResult: OffsetResultArgs {
        partition: PartitionId,
        code: ErrorCode,
        offset: Offset,
        timestamp: i64,
        leader_epoch: LeaderEpoch,
    }

    pub struct ListOffsetsResponse: ListOffsetsResponseArgs {
        partitions: Vec<OffsetResult>,
    }

    #[derive(Copy)]
    pub struct DeleteRecordsPartition: DeleteRecordsPartitionArgs {
        partition: PartitionId,
        offset: Offset,
    }

    pub struct DeleteRecordsRequest: DeleteRecordsRequestArgs {
        partitions: Vec<DeleteRecordsPartition>,
        timeout_ms: u32,
    }

    #[derive(Copy)]
    pub struct DeletedRecords: DeletedRecordsArgs {
        partition: PartitionId,
        code: ErrorCode,
        start_offset: Offset,
    }

    pub struct DeleteRecordsResponse: DeleteRecordsResponseArgs {
        partitions: Vec<DeletedRecords>,
    }

    pub struct DescribeProducersRequest: DescribeProducersRequestArgs {
        partitions: Vec<PartitionId>,
    }

    #[derive(Copy)]
    pub struct ProducerState: ProducerStateArgs {
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        last_sequence: i32,
        last_timestamp: i64,
        coordinator_epoch: CoordinatorEpoch,
        transaction_start: Offset,
    }

    pub struct PartitionProducers: PartitionProducersArgs {
        partition: PartitionId,
        code: ErrorCode,
        producers: Vec<ProducerState>,
    }

    pub struct DescribeProducersResponse: DescribeProducersResponseArgs {
        partitions: Vec<PartitionProducers>,
    }

    pub struct InitProducerRequest: InitProducerRequestArgs {
        timeout_ms: u32,
    }

    pub struct InitProducerResponse: InitProducerResponseArgs {
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
    }

    pub struct CreateTopicRequest: CreateTopicRequestArgs {
        topic: NewTopic,
        timeout_ms: u32,
    }

    pub struct CreateTopicResponse: CreateTopicResponseArgs {
        id: TopicId,
    }

    pub struct DeleteTopicRequest: DeleteTopicRequestArgs {
        name: String,
        timeout_ms: u32,
    }

    pub struct DeleteTopicResponse: DeleteTopicResponseArgs {
        id: TopicId,
    }

    pub struct QuorumReadRequest: QuorumReadRequestArgs {
        path: String,
        timeout_ms: u32,
    }

    pub struct QuorumReadResponse: QuorumReadResponseArgs {
        revision: Revision,
        value: Option<String>,
        version: u64,
        ephemeral: bool,
        children: Vec<String>,
    }

    pub struct QuorumWatchRequest: QuorumWatchRequestArgs {
        path: String,
        after_revision: Revision,
        max_wait_ms: u32,
    }

    pub struct NodeChange: NodeChangeArgs {
        revision: Revision,
        path: String,
        value: Option<String>,
    }

    pub struct QuorumWatchResponse: QuorumWatchResponseArgs {
        revision: Revision,
        snapshot: bool,
        changes: Vec<NodeChange>,
    }

    pub struct QuorumStatusRequest: QuorumStatusRequestArgs {
        timeout_ms: u32,
    }

    #[derive(Copy)]
    pub struct QuorumMemberInfo: QuorumMemberInfoArgs {
        broker: BrokerId,
        raft_id: u64,
        learner: bool,
    }

    pub struct QuorumBrokerInfo: QuorumBrokerInfoArgs {
        broker: BrokerId,
        role: QuorumRole,
        endpoint: Endpoint,
        directory: DirectoryId,
        live: bool,
        revision: Revision,
    }

    pub struct QuorumStatusResponse: QuorumStatusResponseArgs {
        broker: BrokerId,
        leader: BrokerId,
        term: u64,
        revision: Revision,
        members: Vec<QuorumMemberInfo>,
        brokers: Vec<QuorumBrokerInfo>,
    }

    pub struct QuorumDescribeRequest: QuorumDescribeRequestArgs {
        timeout_ms: u32,
    }

    pub struct ChangeVoterRequest: ChangeVoterRequestArgs {
        broker: BrokerId,
        add: bool,
        timeout_ms: u32,
    }

    pub struct QuorumExportRequest: QuorumExportRequestArgs {
        timeout_ms: u32,
    }

    pub struct QuorumExportResponse: QuorumExportResponseArgs {
        revision: Revision,
        contents: Bytes,
    }

    pub struct BrokerStatusRequest: BrokerStatusRequestArgs {
        with_replicas: bool,
    }

    pub struct Counter: CounterArgs {
        name: String,
        value: u64,
    }

    #[derive(Copy)]
    pub struct ReplicaStatus: ReplicaStatusArgs {
        partition: PartitionId,
        shard: u16,
        leading: bool,
        start_offset: Offset,
        high_watermark: Offset,
        end_offset: Offset,
        size_bytes: u64,
    }

    pub struct BrokerStatusResponse: BrokerStatusResponseArgs {
        broker: BrokerId,
        incarnation: Incarnation,
        counters: Vec<Counter>,
        replicas: Vec<ReplicaStatus>,
    }
}

messages! {
    pub enum Request: ClientKind {
        Authenticate(AuthenticateRequest),
        Metadata(MetadataRequest),
        Produce(ProduceRequest),
        Fetch(FetchRequest),
        ListOffsets(ListOffsetsRequest),
        DeleteRecords(DeleteRecordsRequest),
        DescribeProducers(DescribeProducersRequest),
        InitProducer(InitProducerRequest),
        CreateTopic(CreateTopicRequest),
        DeleteTopic(DeleteTopicRequest),
        Admin(AdminRequest),
        Identify(IdentifyRequest),
        DescribeAccess(DescribeAccessRequest),
        DescribeSettings(DescribeSettingsRequest),
        QuorumRead(QuorumReadRequest),
        QuorumWatch(QuorumWatchRequest),
        QuorumStatus(QuorumStatusRequest),
        QuorumDescribe(QuorumDescribeRequest),
        ChangeVoter(ChangeVoterRequest),
        QuorumExport(QuorumExportRequest),
        BrokerStatus(BrokerStatusRequest),
        FindCoordinator(FindCoordinatorRequest),
        JoinGroup(JoinGroupRequest),
        SyncGroup(SyncGroupRequest),
        Heartbeat(HeartbeatRequest),
        LeaveGroup(LeaveGroupRequest),
        OffsetCommit(OffsetCommitRequest),
        OffsetFetch(OffsetFetchRequest),
        OffsetDelete(OffsetDeleteRequest),
        DescribeGroups(DescribeGroupsRequest),
        ListGroups(ListGroupsRequest),
        DeleteGroups(DeleteGroupsRequest),
        InitTransactions(InitTransactionsRequest),
        EndTransaction(EndTransactionRequest),
        TxnOffsetCommit(TxnOffsetCommitRequest),
        DescribeTransactions(DescribeTransactionsRequest),
        ListTransactions(ListTransactionsRequest),
        AbortTransaction(AbortTransactionRequest),
        AbortOnPartition(AbortOnPartitionRequest),
    }
}

messages! {
    pub enum Response: ClientKind {
        Error(ErrorResponse),
        Authenticate(AuthenticateResponse),
        Metadata(MetadataResponse),
        Produce(ProduceResponse),
        Fetch(FetchResponse),
        ListOffsets(ListOffsetsResponse),
        DeleteRecords(DeleteRecordsResponse),
        DescribeProducers(DescribeProducersResponse),
        InitProducer(InitProducerResponse),
        CreateTopic(CreateTopicResponse),
        DeleteTopic(DeleteTopicResponse),
        Admin(AdminResponse),
        Identify(IdentifyResponse),
        DescribeAccess(DescribeAccessResponse),
        DescribeSettings(DescribeSettingsResponse),
        QuorumRead(QuorumReadResponse),
        QuorumWatch(QuorumWatchResponse),
        QuorumStatus(QuorumStatusResponse),
        QuorumExport(QuorumExportResponse),
        BrokerStatus(BrokerStatusResponse),
        FindCoordinator(FindCoordinatorResponse),
        JoinGroup(JoinGroupResponse),
        SyncGroup(SyncGroupResponse),
        Heartbeat(HeartbeatResponse),
        LeaveGroup(LeaveGroupResponse),
        OffsetCommit(OffsetCommitResponse),
        OffsetFetch(OffsetFetchResponse),
        OffsetDelete(OffsetDeleteResponse),
        DescribeGroups(DescribeGroupsResponse),
        ListGroups(ListGroupsResponse),
        DeleteGroups(DeleteGroupsResponse),
        InitTransactions(InitTransactionsResponse),
        EndTransaction(EndTransactionResponse),
        TxnOffsetCommit(TxnOffsetCommitResponse),
        DescribeTransactions(DescribeTransactionsResponse),
        ListTransactions(ListTransactionsResponse),
        AbortTransaction(AbortTransactionResponse),
        AbortOnPartition(AbortOnPartitionResponse),
    }
}

impl From<Refusal> for Response {
    fn from(Refusal { code, message }: Refusal) -> Self {
        Self::Error(ErrorResponse { code, message })
    }
}

impl FetchResult {
    /// One with no records, and no word on the log.
    pub fn bare(partition: PartitionId, code: ErrorCode) -> Self {
        let (start_offset, high_watermark, diverged_end) = (Offset::NONE, Offset::NONE, Offset::NONE);
        Self {
            partition,
            code,
            start_offset,
            high_watermark,
            length: 0,
            diverged_epoch: LeaderEpoch::NONE,
            diverged_end,
            last_stable_offset: Offset::NONE,
            aborted: Vec::new(),
        }
    }

    pub fn has_diverged(&self) -> bool {
        self.diverged_end != Offset::NONE
    }
}

/// What must have happened to a batch before the broker answers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(i16)]
pub enum Acks {
    /// Nothing: there is no answer.
    None = 0,
    /// The leader has stored it.
    Leader = 1,
    /// Every in-sync replica has stored it.
    #[default]
    All = -1,
}

impl TryFrom<i16> for Acks {
    type Error = Refusal;

    fn try_from(acks: i16) -> Result<Self, Refusal> {
        [Self::None, Self::Leader, Self::All]
            .into_iter()
            .find(|known| *known as i16 == acks)
            .ok_or_else(|| ErrorCode::INVALID_REQUIRED_ACKS.because(format!("acks is {acks}, not 0, 1 or -1")))
    }
}
