//! The messages of `schemas/group.fbs`, which documents their fields.

use bytes::Bytes;

use crate::generated::group_generated as fb;
use crate::{BrokerId, Endpoint, ErrorCode, LeaderEpoch, Offset, TopicId};

/// The topic in which coordinators keep groups and their offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The `protocol_type` of consumers.
pub const CONSUMER: &str = "consumer";
/// `Membership::generation` of one who is not a member.
pub const NO_GENERATION: i32 = -1;

tables! {
    pub struct FindCoordinatorRequest: FindCoordinatorRequestArgs {
        key: String,
        transactional: bool,
    }

    pub struct FindCoordinatorResponse: FindCoordinatorResponseArgs {
        broker: BrokerId,
        endpoint: Endpoint,
        shard: u16,
    }

    pub struct Membership: MembershipArgs {
        group: String,
        member_id: String,
        instance_id: Option<String>,
        generation: i32,
    }

    pub struct GroupProtocol: GroupProtocolArgs {
        name: String,
        subscription: Bytes,
    }

    pub struct JoinGroupRequest: JoinGroupRequestArgs {
        member: Membership,
        client_id: String,
        session_timeout_ms: i32,
        rebalance_timeout_ms: i32,
        protocol_type: String,
        protocols: Vec<GroupProtocol>,
    }

    pub struct JoinedMember: JoinedMemberArgs {
        member_id: String,
        instance_id: Option<String>,
        subscription: Bytes,
    }

    pub struct JoinGroupResponse: JoinGroupResponseArgs {
        member_id: String,
        member_id_required: bool,
        generation: i32,
        protocol_type: String,
        protocol: String,
        leader: String,
        skip_assignment: bool,
        members: Vec<JoinedMember>,
    }

    pub struct MemberAssignment: MemberAssignmentArgs {
        member_id: String,
        assignment: Bytes,
    }

    pub struct SyncGroupRequest: SyncGroupRequestArgs {
        member: Membership,
        protocol_type: Option<String>,
        protocol: Option<String>,
        assignments: Vec<MemberAssignment>,
    }

    pub struct SyncGroupResponse: SyncGroupResponseArgs {
        protocol_type: String,
        protocol: String,
        assignment: Bytes,
    }

    pub struct HeartbeatRequest: HeartbeatRequestArgs {
        member: Membership,
    }

    pub struct HeartbeatResponse: HeartbeatResponseArgs {}

    pub struct LeavingMember: LeavingMemberArgs {
        member_id: String,
        instance_id: Option<String>,
    }

    pub struct LeaveGroupRequest: LeaveGroupRequestArgs {
        group: String,
        members: Vec<LeavingMember>,
    }

    pub struct LeaveGroupResponse: LeaveGroupResponseArgs {
        codes: Vec<ErrorCode>,
    }

    pub struct PartitionOffset: PartitionOffsetArgs {
        index: i32,
        offset: Offset,
        leader_epoch: LeaderEpoch,
        metadata: String,
    }

    pub struct TopicOffsets: TopicOffsetsArgs {
        topic: String,
        id: TopicId,
        partitions: Vec<PartitionOffset>,
    }

    pub struct TopicPartitions: TopicPartitionsArgs {
        topic: String,
        partitions: Vec<i32>,
    }

    #[derive(Copy)]
    pub struct PartitionCode: PartitionCodeArgs {
        index: i32,
        code: ErrorCode,
    }

    pub struct TopicCodes: TopicCodesArgs {
        topic: String,
        partitions: Vec<PartitionCode>,
    }

    pub struct OffsetCommitRequest: OffsetCommitRequestArgs {
        member: Membership,
        topics: Vec<TopicOffsets>,
    }

    pub struct OffsetCommitResponse: OffsetCommitResponseArgs {
        topics: Vec<TopicCodes>,
    }

    pub struct OffsetFetchRequest: OffsetFetchRequestArgs {
        group: String,
        topics: Vec<TopicPartitions>,
        all_topics: bool,
        require_stable: bool,
    }

    pub struct OffsetFetchResponse: OffsetFetchResponseArgs {
        topics: Vec<TopicOffsets>,
    }

    pub struct OffsetDeleteRequest: OffsetDeleteRequestArgs {
        group: String,
        topics: Vec<TopicPartitions>,
    }

    pub struct OffsetDeleteResponse: OffsetDeleteResponseArgs {
        topics: Vec<TopicCodes>,
    }

    pub struct DescribeGroupsRequest: DescribeGroupsRequestArgs {
        groups: Vec<String>,
    }

    pub struct MemberDescription: MemberDescriptionArgs {
        member_id: String,
        instance_id: Option<String>,
        client_id: String,
        client_host: String,
        subscription: Bytes,
        assignment: Bytes,
    }

    pub struct GroupDescription: GroupDescriptionArgs {
        group: String,
        code: ErrorCode,
        state: String,
        generation: i32,
        protocol_type: String,
        protocol: String,
        members: Vec<MemberDescription>,
    }

    pub struct DescribeGroupsResponse: DescribeGroupsResponseArgs {
        groups: Vec<GroupDescription>,
    }

    pub struct ListGroupsRequest: ListGroupsRequestArgs {}

    pub struct GroupListing: GroupListingArgs {
        group: String,
        state: String,
        protocol_type: String,
    }

    pub struct ListGroupsResponse: ListGroupsResponseArgs {
        groups: Vec<GroupListing>,
    }

    pub struct DeleteGroupsRequest: DeleteGroupsRequestArgs {
        groups: Vec<String>,
    }

    pub struct DeleteGroupsResponse: DeleteGroupsResponseArgs {
        codes: Vec<ErrorCode>,
    }
}
