//! The requests about topics and settings, which go to any broker.

use crate::{BrokerId, ErrorCode, TopicId};

/// Values of `resource_type`.
pub const TOPIC_RESOURCE: i8 = 2;
pub const BROKER_RESOURCE: i8 = 4;

/// Values of `source`.
pub const FROM_TOPIC: i8 = 1;
pub const FROM_BROKER: i8 = 2;
pub const FROM_CLUSTER: i8 = 3;
pub const FROM_BROKER_FILE: i8 = 4;
pub const FROM_DEFAULT: i8 = 5;

structs! {
    pub struct CreateTopicsRequest {
        topics: Vec<CreatableTopic>,
        timeout_ms: i32,
        validate_only: bool [1..],
    }

    pub struct CreatableTopic {
        name: String,
        partitions: i32 = -1,
        replication_factor: i16 = -1,
        assignments: Vec<CreatableAssignment>,
        configs: Vec<CreatableConfig>,
    }

    pub struct CreatableAssignment {
        index: i32,
        brokers: Vec<BrokerId>,
    }

    pub struct CreatableConfig {
        name: String,
        value: Option<String>,
    }

    pub struct CreateTopicsResponse {
        throttle_time_ms: i32 [2..],
        topics: Vec<CreatedTopic>,
    }

    pub struct CreatedTopic {
        name: String,
        id: TopicId [7..],
        code: ErrorCode,
        message: Option<String> [1..],
        partitions: i32 [5..] = -1,
        replication_factor: i16 [5..] = -1,
        configs: Option<Vec<CreatedConfig>> [5..] = Some(Vec::new()),
    }
    tagged {
        0 => configs_code: ErrorCode [5..],
    }

    pub struct CreatedConfig {
        name: String,
        value: Option<String>,
        read_only: bool,
        source: i8,
        is_sensitive: bool,
    }

    pub struct DescribeConfigsRequest {
        resources: Vec<ConfigResource>,
        include_synonyms: bool [1..],
        include_documentation: bool [3..],
    }

    pub struct ConfigResource {
        resource_type: i8,
        name: String,
        /// Every setting if it is null or empty.
        keys: Option<Vec<String>>,
    }

    pub struct DescribeConfigsResponse {
        throttle_time_ms: i32,
        resources: Vec<DescribedResource>,
    }

    pub struct DescribedResource {
        code: ErrorCode,
        message: Option<String>,
        resource_type: i8,
        name: String,
        configs: Vec<DescribedConfig>,
    }

    pub struct DescribedConfig {
        name: String,
        value: Option<String>,
        read_only: bool,
        is_default: bool [0],
        source: i8 [1..],
        is_sensitive: bool,
        synonyms: Vec<ConfigSynonym> [1..],
        /// 0 is unknown.
        config_type: i8 [3..],
        documentation: Option<String> [3..],
    }

    pub struct ConfigSynonym {
        name: String,
        value: Option<String>,
        source: i8,
    }
}
