//! The requests that change topics, settings, replicas and leaders, which go to any broker, and DescribeLogDirs.

use crate::{BrokerId, ErrorCode, TopicId};

/// Values of `operation`.
pub const SET_CONFIG: i8 = 0;
pub const DELETE_CONFIG: i8 = 1;
pub const APPEND_CONFIG: i8 = 2;
pub const SUBTRACT_CONFIG: i8 = 3;

/// Values of `election_type`.
pub const PREFERRED_ELECTION: i8 = 0;
pub const UNCLEAN_ELECTION: i8 = 1;

structs! {
    pub struct DeleteTopicsRequest {
        topics: Vec<DeletableTopic> [6..],
        names: Vec<String> [0..=5],
        timeout_ms: i32,
    }

    /// Has a name or an id.
    pub struct DeletableTopic {
        name: Option<String>,
        id: TopicId,
    }

    pub struct DeleteTopicsResponse {
        throttle_time_ms: i32 [1..],
        topics: Vec<DeletedTopic>,
    }

    pub struct DeletedTopic {
        /// Never null before version 6.
        name: Option<String>,
        id: TopicId [6..],
        code: ErrorCode,
        message: Option<String> [5..],
    }

    pub struct CreatePartitionsRequest {
        topics: Vec<GrowingTopic>,
        timeout_ms: i32,
        validate_only: bool,
    }

    pub struct GrowingTopic {
        name: String,
        /// The old partitions included.
        count: i32,
        assignments: Option<Vec<NewPartitionBrokers>>,
    }

    pub struct NewPartitionBrokers {
        brokers: Vec<BrokerId>,
    }

    pub struct CreatePartitionsResponse {
        throttle_time_ms: i32,
        topics: Vec<GrownTopic>,
    }

    pub struct GrownTopic {
        name: String,
        code: ErrorCode,
        message: Option<String>,
    }

    pub struct AlterConfigsRequest {
        resources: Vec<ReplacedResource>,
        validate_only: bool,
    }

    pub struct ReplacedResource {
        resource_type: i8,
        name: String,
        configs: Vec<super::CreatableConfig>,
    }

    pub struct IncrementalAlterConfigsRequest {
        resources: Vec<EditedResource>,
        validate_only: bool,
    }

    pub struct EditedResource {
        resource_type: i8,
        name: String,
        configs: Vec<EditedConfig>,
    }

    pub struct EditedConfig {
        name: String,
        operation: i8,
        value: Option<String>,
    }

    /// To the incremental request too.
    pub struct AlterConfigsResponse {
        throttle_time_ms: i32,
        resources: Vec<AlteredResource>,
    }

    pub struct AlteredResource {
        code: ErrorCode,
        message: Option<String>,
        resource_type: i8,
        name: String,
    }

    pub struct NamedPartitions {
        name: String,
        partitions: Vec<i32>,
    }

    pub struct TopicOutcomes {
        name: String,
        partitions: Vec<PartitionOutcome>,
    }

    pub struct PartitionOutcome {
        index: i32,
        code: ErrorCode,
        message: Option<String>,
    }

    pub struct ElectLeadersRequest {
        election_type: i8 [1..],
        /// Every partition if it is null.
        topics: Option<Vec<NamedPartitions>>,
        timeout_ms: i32,
    }

    pub struct ElectLeadersResponse {
        throttle_time_ms: i32,
        code: ErrorCode [1..],
        topics: Vec<TopicOutcomes>,
    }

    pub struct AlterPartitionReassignmentsRequest {
        timeout_ms: i32,
        allow_replication_factor_change: bool [1..] = true,
        topics: Vec<ReassignableTopic>,
    }

    pub struct ReassignableTopic {
        name: String,
        partitions: Vec<ReassignablePartition>,
    }

    pub struct ReassignablePartition {
        index: i32,
        /// Null cancels.
        replicas: Option<Vec<BrokerId>>,
    }

    pub struct AlterPartitionReassignmentsResponse {
        throttle_time_ms: i32,
        allow_replication_factor_change: bool [1..] = true,
        code: ErrorCode,
        message: Option<String>,
        topics: Vec<TopicOutcomes>,
    }

    pub struct ListPartitionReassignmentsRequest {
        timeout_ms: i32,
        /// Every partition if it is null.
        topics: Option<Vec<NamedPartitions>>,
    }

    pub struct ListPartitionReassignmentsResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        message: Option<String>,
        topics: Vec<MovingTopic>,
    }

    pub struct MovingTopic {
        name: String,
        partitions: Vec<MovingPartition>,
    }

    pub struct MovingPartition {
        index: i32,
        replicas: Vec<BrokerId>,
        adding: Vec<BrokerId>,
        removing: Vec<BrokerId>,
    }

    pub struct DescribeLogDirsRequest {
        /// Every replica if it is null.
        topics: Option<Vec<NamedPartitions>>,
    }

    pub struct DescribeLogDirsResponse {
        throttle_time_ms: i32,
        code: ErrorCode [3..],
        dirs: Vec<LogDir>,
    }

    pub struct LogDir {
        code: ErrorCode,
        path: String,
        topics: Vec<LogDirTopic>,
        total_bytes: i64 [4..] = -1,
        usable_bytes: i64 [4..] = -1,
    }

    pub struct LogDirTopic {
        name: String,
        partitions: Vec<LogDirPartition>,
    }

    pub struct LogDirPartition {
        index: i32,
        size_bytes: i64,
        offset_lag: i64,
        is_future: bool,
    }
}
