//! The requests about groups and their members.

use bytes::Bytes;

use super::NOT_ASKED;
use crate::{BrokerId, ErrorCode};

/// `FindCoordinatorRequest::key_type` for a group.
pub const GROUP_KEY: i8 = 0;

structs! {
    pub struct FindCoordinatorRequest {
        key: String [0..=3],
        key_type: i8 [1..],
        keys: Vec<String> [4..],
    }

    pub struct FindCoordinatorResponse {
        throttle_time_ms: i32 [1..],
        code: ErrorCode [0..=3],
        message: Option<String> [1..=3],
        id: BrokerId [0..=3],
        host: String [0..=3],
        port: i32 [0..=3],
        coordinators: Vec<FoundCoordinator> [4..],
    }

    pub struct FoundCoordinator {
        key: String,
        id: BrokerId = BrokerId::NONE,
        host: String,
        port: i32 = -1,
        code: ErrorCode,
        message: Option<String>,
    }

    pub struct JoinGroupRequest {
        group: String,
        session_timeout_ms: i32,
        rebalance_timeout_ms: i32 [1..] = -1,
        member_id: String,
        instance_id: Option<String> [5..],
        protocol_type: String,
        protocols: Vec<JoinProtocol>,
        reason: Option<String> [8..],
    }

    pub struct JoinProtocol {
        name: String,
        subscription: Bytes,
    }

    pub struct JoinGroupResponse {
        throttle_time_ms: i32 [2..],
        code: ErrorCode,
        generation: i32 = -1,
        protocol_type: Option<String> [7..],
        /// May be null from version 7.
        protocol: Option<String>,
        leader: String,
        skip_assignment: bool [9..],
        member_id: String,
        members: Vec<JoinMember>,
    }

    pub struct JoinMember {
        member_id: String,
        instance_id: Option<String> [5..],
        subscription: Bytes,
    }

    pub struct SyncGroupRequest {
        group: String,
        generation: i32,
        member_id: String,
        instance_id: Option<String> [3..],
        protocol_type: Option<String> [5..],
        protocol: Option<String> [5..],
        assignments: Vec<SyncAssignment>,
    }

    pub struct SyncAssignment {
        member_id: String,
        assignment: Bytes,
    }

    pub struct SyncGroupResponse {
        throttle_time_ms: i32 [1..],
        code: ErrorCode,
        protocol_type: Option<String> [5..],
        protocol: Option<String> [5..],
        assignment: Bytes,
    }

    pub struct HeartbeatRequest {
        group: String,
        generation: i32,
        member_id: String,
        instance_id: Option<String> [3..],
    }

    pub struct HeartbeatResponse {
        throttle_time_ms: i32 [1..],
        code: ErrorCode,
    }

    pub struct LeaveGroupRequest {
        group: String,
        member_id: String [0..=2],
        members: Vec<Leaver> [3..],
    }

    pub struct Leaver {
        member_id: String,
        instance_id: Option<String>,
        reason: Option<String> [5..],
    }

    pub struct LeaveGroupResponse {
        throttle_time_ms: i32 [1..],
        code: ErrorCode,
        members: Vec<LeftMember> [3..],
    }

    pub struct LeftMember {
        member_id: String,
        instance_id: Option<String>,
        code: ErrorCode,
    }

    pub struct DescribeGroupsRequest {
        groups: Vec<String>,
        include_authorized_operations: bool [3..],
    }

    pub struct DescribeGroupsResponse {
        throttle_time_ms: i32 [1..],
        groups: Vec<DescribedGroup>,
    }

    pub struct DescribedGroup {
        code: ErrorCode,
        group: String,
        state: String,
        protocol_type: String,
        protocol: String,
        members: Vec<DescribedMember>,
        authorized_operations: i32 [3..] = NOT_ASKED,
    }

    pub struct DescribedMember {
        member_id: String,
        instance_id: Option<String> [4..],
        client_id: String,
        client_host: String,
        subscription: Bytes,
        assignment: Bytes,
    }

    pub struct ListGroupsRequest {
        /// Empty for all, as is `types`.
        states: Vec<String> [4..],
        types: Vec<String> [5..],
    }

    pub struct ListGroupsResponse {
        throttle_time_ms: i32 [1..],
        code: ErrorCode,
        groups: Vec<ListedGroup>,
    }

    pub struct ListedGroup {
        group: String,
        protocol_type: String,
        state: String [4..],
        group_type: String [5..],
    }

    pub struct DeleteGroupsRequest {
        groups: Vec<String>,
    }

    pub struct DeleteGroupsResponse {
        throttle_time_ms: i32,
        groups: Vec<DeletedGroup>,
    }

    pub struct DeletedGroup {
        group: String,
        code: ErrorCode,
    }
}
