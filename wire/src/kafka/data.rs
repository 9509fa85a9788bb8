//! The requests about partitions, which go to their leaders.

use super::{Broker, Records};
use crate::{BrokerId, ErrorCode, LeaderEpoch, Offset, ProducerId, TopicId};

/// An `isolation_level`.
pub const READ_COMMITTED: i8 = 1;

structs! {
    pub struct ProduceRequest {
        transactional_id: Option<String> [3..],
        acks: i16,
        timeout_ms: i32,
        topics: Vec<ProduceTopic>,
    }

    pub struct ProduceTopic {
        name: String,
        partitions: Vec<ProducePartition>,
    }

    pub struct ProducePartition {
        index: i32,
        records: Records,
    }

    pub struct ProduceResponse {
        topics: Vec<ProducedTopic>,
        throttle_time_ms: i32 [1..],
    }
    tagged {
        0 => node_endpoints: Vec<Broker> [10..],
    }

    pub struct ProducedTopic {
        name: String,
        partitions: Vec<ProducedPartition>,
    }

    pub struct ProducedPartition {
        index: i32,
        code: ErrorCode,
        base_offset: Offset = Offset::NONE,
        log_append_time_ms: i64 [2..] = -1,
        log_start_offset: Offset [5..] = Offset::NONE,
        record_errors: Vec<RecordError> [8..],
        message: Option<String> [8..],
    }
    tagged {
        0 => current_leader: CurrentLeader [10..],
    }

    pub struct RecordError {
        batch_index: i32,
        message: Option<String>,
    }

    #[derive(Copy)]
    pub struct CurrentLeader {
        id: BrokerId = BrokerId::NONE,
        epoch: LeaderEpoch = LeaderEpoch::NONE,
    }

    pub struct DeleteRecordsRequest {
        topics: Vec<DeleteRecordsTopic>,
        timeout_ms: i32,
    }

    pub struct DeleteRecordsTopic {
        name: String,
        partitions: Vec<DeleteRecordsPartition>,
    }

    pub struct DeleteRecordsPartition {
        index: i32,
        offset: Offset,
    }

    pub struct DeleteRecordsResponse {
        throttle_time_ms: i32,
        topics: Vec<TrimmedTopic>,
    }

    pub struct TrimmedTopic {
        name: String,
        partitions: Vec<TrimmedPartition>,
    }

    pub struct TrimmedPartition {
        index: i32,
        low_watermark: Offset = Offset::NONE,
        code: ErrorCode,
    }

    pub struct FetchRequest {
        replica_id: BrokerId [0..=14] = BrokerId::NONE,
        max_wait_ms: i32,
        min_bytes: i32,
        max_bytes: i32 = i32::MAX,
        isolation_level: i8,
        session_id: i32 [7..],
        session_epoch: i32 [7..] = -1,
        topics: Vec<FetchTopic>,
        forgotten: Vec<ForgottenTopic> [7..],
        rack_id: String [11..],
    }

    pub struct FetchTopic {
        name: String [0..=12],
        id: TopicId [13..],
        partitions: Vec<FetchPartition>,
    }

    #[derive(Copy)]
    pub struct FetchPartition {
        index: i32,
        current_leader_epoch: LeaderEpoch [9..] = LeaderEpoch::NONE,
        offset: Offset,
        last_fetched_epoch: LeaderEpoch [12..] = LeaderEpoch::NONE,
        log_start_offset: Offset [5..] = Offset::NONE,
        max_bytes: i32,
    }

    pub struct ForgottenTopic {
        name: String [0..=12],
        id: TopicId [13..],
        partitions: Vec<i32>,
    }

    pub struct FetchResponse {
        throttle_time_ms: i32,
        code: ErrorCode [7..],
        session_id: i32 [7..],
        topics: Vec<FetchedTopic>,
    }
    tagged {
        0 => node_endpoints: Vec<Broker> [16..],
    }

    pub struct FetchedTopic {
        name: String [0..=12],
        id: TopicId [13..],
        partitions: Vec<FetchedPartition>,
    }

    pub struct FetchedPartition {
        index: i32,
        code: ErrorCode,
        high_watermark: Offset = Offset::NONE,
        last_stable_offset: Offset = Offset::NONE,
        log_start_offset: Offset [5..] = Offset::NONE,
        aborted_transactions: Option<Vec<AbortedTransaction>> = Some(Vec::new()),
        preferred_read_replica: BrokerId [11..] = BrokerId::NONE,
        records: Records,
    }
    tagged {
        0 => diverging_epoch: EpochEnd [12..],
        1 => current_leader: CurrentLeader [12..],
    }

    pub struct AbortedTransaction {
        producer_id: ProducerId,
        first_offset: Offset,
    }

    #[derive(Copy)]
    pub struct EpochEnd {
        epoch: LeaderEpoch = LeaderEpoch::NONE,
        end_offset: Offset = Offset::NONE,
    }

    pub struct ListOffsetsRequest {
        replica_id: BrokerId = BrokerId::NONE,
        isolation_level: i8 [2..],
        topics: Vec<ListOffsetsTopic>,
    }

    pub struct ListOffsetsTopic {
        name: String,
        partitions: Vec<ListOffsetsPartition>,
    }

    pub struct ListOffsetsPartition {
        index: i32,
        current_leader_epoch: LeaderEpoch [4..] = LeaderEpoch::NONE,
        timestamp: i64,
    }

    pub struct ListOffsetsResponse {
        throttle_time_ms: i32 [2..],
        topics: Vec<ListedTopic>,
    }

    pub struct ListedTopic {
        name: String,
        partitions: Vec<ListedPartition>,
    }

    pub struct ListedPartition {
        index: i32,
        code: ErrorCode,
        timestamp: i64 = -1,
        offset: Offset = Offset::NONE,
        leader_epoch: LeaderEpoch [4..] = LeaderEpoch::NONE,
    }

    pub struct DescribeProducersRequest {
        topics: Vec<ProducersTopic>,
    }

    pub struct ProducersTopic {
        name: String,
        partitions: Vec<i32>,
    }

    pub struct DescribeProducersResponse {
        throttle_time_ms: i32,
        topics: Vec<TopicProducers>,
    }

    pub struct TopicProducers {
        name: String,
        partitions: Vec<PartitionProducers>,
    }

    pub struct PartitionProducers {
        index: i32,
        code: ErrorCode,
        message: Option<String>,
        producers: Vec<ActiveProducer>,
    }

    pub struct ActiveProducer {
        producer_id: ProducerId,
        producer_epoch: i32,
        last_sequence: i32,
        last_timestamp: i64,
        coordinator_epoch: i32,
        transaction_start: Offset,
    }

    pub struct OffsetForLeaderEpochRequest {
        replica_id: BrokerId [3..] = BrokerId::NONE,
        topics: Vec<EpochTopic>,
    }

    pub struct EpochTopic {
        name: String,
        partitions: Vec<EpochPartition>,
    }

    pub struct EpochPartition {
        index: i32,
        current_leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        leader_epoch: LeaderEpoch,
    }

    pub struct OffsetForLeaderEpochResponse {
        throttle_time_ms: i32,
        topics: Vec<EpochEndTopic>,
    }

    pub struct EpochEndTopic {
        name: String,
        partitions: Vec<EpochEndPartition>,
    }

    pub struct EpochEndPartition {
        code: ErrorCode,
        index: i32,
        leader_epoch: LeaderEpoch = LeaderEpoch::NONE,
        end_offset: Offset = Offset::NONE,
    }
}
