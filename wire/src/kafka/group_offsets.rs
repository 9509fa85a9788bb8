//! The requests about a group's committed offsets.

use crate::{ErrorCode, LeaderEpoch, Offset};

structs! {
    pub struct OffsetCommitRequest {
        group: String,
        generation: i32 = -1,
        member_id: String,
        instance_id: Option<String> [7..],
        retention_time_ms: i64 [0..=4] = -1,
        topics: Vec<CommitTopic>,
    }

    pub struct CommitTopic {
        name: String,
        partitions: Vec<CommitPartition>,
    }

    pub struct CommitPartition {
        index: i32,
        offset: Offset,
        leader_epoch: LeaderEpoch [6..] = LeaderEpoch::NONE,
        metadata: Option<String>,
    }

    pub struct OffsetCommitResponse {
        throttle_time_ms: i32 [3..],
        topics: Vec<OffsetOutcomes>,
    }

    pub struct OffsetOutcomes {
        name: String,
        partitions: Vec<OffsetOutcome>,
    }

    pub struct OffsetOutcome {
        index: i32,
        code: ErrorCode,
    }

    pub struct OffsetFetchRequest {
        group: String [0..=7],
        /// Null for all.
        topics: Option<Vec<GroupTopic>> [0..=7],
        groups: Vec<OffsetFetchGroup> [8..],
        require_stable: bool [7..],
    }

    pub struct OffsetFetchGroup {
        group: String,
        topics: Option<Vec<GroupTopic>>,
    }

    pub struct GroupTopic {
        name: String,
        partitions: Vec<i32>,
    }

    pub struct OffsetFetchResponse {
        throttle_time_ms: i32 [3..],
        topics: Vec<CommittedTopic> [0..=7],
        code: ErrorCode [2..=7],
        groups: Vec<CommittedGroup> [8..],
    }

    pub struct CommittedGroup {
        group: String,
        topics: Vec<CommittedTopic>,
        code: ErrorCode,
    }

    pub struct CommittedTopic {
        name: String,
        partitions: Vec<CommittedPartition>,
    }

    pub struct CommittedPartition {
        index: i32,
        offset: Offset = Offset::NONE,
        leader_epoch: LeaderEpoch [5..] = LeaderEpoch::NONE,
        /// Never null, which breaks some clients.
        metadata: String,
        code: ErrorCode,
    }

    pub struct OffsetDeleteRequest {
        group: String,
        topics: Vec<GroupTopic>,
    }

    pub struct OffsetDeleteResponse {
        code: ErrorCode,
        throttle_time_ms: i32,
        topics: Vec<OffsetOutcomes>,
    }
}
