//! The requests about transactions, and the records of `__transaction_state`.

use super::{CommitPartition, GroupTopic, OffsetOutcomes};
use crate::{CoordinatorEpoch, ErrorCode, LeaderEpoch, Offset, ProducerEpoch, ProducerId};

/// `FindCoordinatorRequest::key_type` for a transactional id.
pub const TRANSACTION_KEY: i8 = 1;

structs! {
    pub struct AddPartitionsToTxnRequest {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        topics: Vec<GroupTopic>,
    }

    pub struct AddPartitionsToTxnResponse {
        throttle_time_ms: i32,
        topics: Vec<OffsetOutcomes>,
    }

    pub struct AddOffsetsToTxnRequest {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        group: String,
    }

    pub struct AddOffsetsToTxnResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
    }

    pub struct EndTxnRequest {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        commit: bool,
    }

    pub struct EndTxnResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        producer_id: ProducerId [5..] = ProducerId::NONE,
        producer_epoch: ProducerEpoch [5..] = ProducerEpoch(-1),
    }

    pub struct WriteTxnMarkersRequest {
        markers: Vec<TxnMarker>,
    }

    pub struct TxnMarker {
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        commit: bool,
        topics: Vec<GroupTopic>,
        coordinator_epoch: CoordinatorEpoch,
    }

    pub struct WriteTxnMarkersResponse {
        markers: Vec<WrittenMarker>,
    }

    pub struct WrittenMarker {
        producer_id: ProducerId,
        topics: Vec<OffsetOutcomes>,
    }

    pub struct TxnOffsetCommitRequest {
        transactional_id: String,
        group: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        generation: i32 [3..] = -1,
        member_id: String [3..],
        instance_id: Option<String> [3..],
        topics: Vec<TxnCommitTopic>,
    }

    pub struct TxnCommitTopic {
        name: String,
        partitions: Vec<TxnCommitPartition>,
    }

    pub struct TxnCommitPartition {
        index: i32,
        offset: Offset,
        leader_epoch: LeaderEpoch [2..] = LeaderEpoch::NONE,
        metadata: Option<String>,
    }

    pub struct TxnOffsetCommitResponse {
        throttle_time_ms: i32,
        topics: Vec<OffsetOutcomes>,
    }

    pub struct DescribeTransactionsRequest {
        transactional_ids: Vec<String>,
    }

    pub struct DescribeTransactionsResponse {
        throttle_time_ms: i32,
        transactions: Vec<DescribedTransaction>,
    }

    pub struct DescribedTransaction {
        code: ErrorCode,
        transactional_id: String,
        state: String,
        timeout_ms: i32,
        started_at_ms: i64,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        topics: Vec<GroupTopic>,
    }

    pub struct ListTransactionsRequest {
        states: Vec<String>,
        producer_ids: Vec<ProducerId>,
        min_duration_ms: i64 [1..] = -1,
    }

    pub struct ListTransactionsResponse {
        throttle_time_ms: i32,
        code: ErrorCode,
        unknown_states: Vec<String>,
        transactions: Vec<ListedTransaction>,
    }

    pub struct ListedTransaction {
        transactional_id: String,
        producer_id: ProducerId,
        state: String,
    }

    pub struct TransactionKey {
        transactional_id: String,
    }

    /// `previous_epoch` is not Kafka's, whose tools skip it.
    pub struct TransactionValue {
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
        timeout_ms: i32,
        status: i8,
        topics: Option<Vec<GroupTopic>>,
        updated_at_ms: i64,
        started_at_ms: i64,
    }
    tagged {
        0 => previous_producer_id: ProducerId [1..] = ProducerId::NONE,
        1 => next_producer_id: ProducerId [1..] = ProducerId::NONE,
        2 => transaction_version: i16 [1..],
        10_000 => previous_epoch: ProducerEpoch [1..] = ProducerEpoch(-1),
    }
}

impl From<TxnCommitPartition> for CommitPartition {
    fn from(TxnCommitPartition { index, offset, leader_epoch, metadata }: TxnCommitPartition) -> Self {
        Self { index, offset, leader_epoch, metadata }
    }
}
