//! The requests with which a client finds its way, which go to any broker.

use crate::{BrokerId, ErrorCode, LeaderEpoch, ProducerEpoch, ProducerId, TopicId};

/// For authorized operations that were not asked for.
pub const NOT_ASKED: i32 = i32::MIN;

structs! {
    pub struct ApiVersionsRequest {
        client_software_name: String [3..],
        client_software_version: String [3..],
    }

    pub struct ApiVersionsResponse {
        code: ErrorCode,
        apis: Vec<ApiVersion>,
        throttle_time_ms: i32 [1..],
    }
    tagged {
        0 => supported_features: Vec<SupportedFeature> [3..],
        1 => finalized_features_epoch: i64 [3..] = -1,
        2 => finalized_features: Vec<FinalizedFeature> [3..],
    }

    pub struct SupportedFeature {
        name: String,
        min: i16,
        max: i16,
    }

    pub struct FinalizedFeature {
        name: String,
        max: i16,
        min: i16,
    }

    pub struct ApiVersion {
        key: i16,
        min: i16,
        max: i16,
    }

    pub struct MetadataRequest {
        /// Every topic if it is null, or empty in version 0.
        topics: Option<Vec<MetadataTopic>>,
        allow_auto_topic_creation: bool [4..] = true,
        include_cluster_authorized_operations: bool [8..=10],
        include_topic_authorized_operations: bool [8..],
    }

    pub struct MetadataTopic {
        id: TopicId [10..],
        name: Option<String>,
    }

    pub struct MetadataResponse {
        throttle_time_ms: i32 [3..],
        brokers: Vec<MetadataBroker>,
        cluster_id: Option<String> [2..],
        controller_id: BrokerId [1..] = BrokerId::NONE,
        topics: Vec<DescribedTopic>,
        cluster_authorized_operations: i32 [8..=10] = NOT_ASKED,
    }

    pub struct MetadataBroker {
        id: BrokerId,
        host: String,
        port: i32,
        rack: Option<String> [1..],
    }

    pub struct DescribedTopic {
        code: ErrorCode,
        /// Null only from version 12.
        name: Option<String>,
        id: TopicId [10..],
        is_internal: bool [1..],
        partitions: Vec<DescribedPartition>,
        authorized_operations: i32 [8..] = NOT_ASKED,
    }

    pub struct DescribedPartition {
        code: ErrorCode,
        index: i32,
        leader: BrokerId,
        leader_epoch: LeaderEpoch [7..] = LeaderEpoch::NONE,
        replicas: Vec<BrokerId>,
        isr: Vec<BrokerId>,
        offline_replicas: Vec<BrokerId> [5..],
    }

    pub struct DescribeClusterRequest {
        include_authorized_operations: bool,
        /// 1 for brokers, 2 for controllers.
        endpoint_type: i8 [1..] = 1,
    }

    pub struct DescribeClusterResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        message: Option<String>,
        endpoint_type: i8 [1..] = 1,
        cluster_id: String,
        controller_id: BrokerId = BrokerId::NONE,
        brokers: Vec<Broker>,
        authorized_operations: i32 = NOT_ASKED,
    }

    pub struct Broker {
        id: BrokerId,
        host: String,
        port: i32,
        rack: Option<String>,
    }

    pub struct InitProducerIdRequest {
        transactional_id: Option<String>,
        transaction_timeout_ms: i32,
        producer_id: ProducerId [3..] = ProducerId::NONE,
        producer_epoch: ProducerEpoch [3..] = ProducerEpoch(-1),
    }

    pub struct InitProducerIdResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        producer_id: ProducerId = ProducerId::NONE,
        producer_epoch: ProducerEpoch = ProducerEpoch(-1),
    }
}
