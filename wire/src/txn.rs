//! The messages of `schemas/txn.fbs`, which documents their fields.

use crate::generated::txn_generated as fb;
use crate::group::{Membership, TopicCodes, TopicOffsets, TopicPartitions};
use crate::{ErrorCode, PartitionId, ProducerEpoch, ProducerId};

/// The topic in which coordinators keep transactions.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

tables! {
    pub struct Transactor: TransactorArgs {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
    }

    pub struct InitTransactionsRequest: InitTransactionsRequestArgs {
        producer: Transactor,
        transaction_timeout_ms: i32,
    }

    pub struct InitTransactionsResponse: InitTransactionsResponseArgs {
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
    }

    pub struct EndTransactionRequest: EndTransactionRequestArgs {
        producer: Transactor,
        commit: bool,
    }

    pub struct EndTransactionResponse: EndTransactionResponseArgs {
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
    }

    pub struct TxnOffsetCommitRequest: TxnOffsetCommitRequestArgs {
        producer: Transactor,
        member: Membership,
        topics: Vec<TopicOffsets>,
    }

    pub struct TxnOffsetCommitResponse: TxnOffsetCommitResponseArgs {
        topics: Vec<TopicCodes>,
    }

    pub struct DescribeTransactionsRequest: DescribeTransactionsRequestArgs {
        transactional_ids: Vec<String>,
    }

    pub struct TransactionDescription: TransactionDescriptionArgs {
        producer: Transactor,
        code: ErrorCode,
        state: String,
        timeout_ms: i32,
        started_at_ms: i64,
        topics: Vec<TopicPartitions>,
    }

    pub struct DescribeTransactionsResponse: DescribeTransactionsResponseArgs {
        transactions: Vec<TransactionDescription>,
    }

    pub struct ListTransactionsRequest: ListTransactionsRequestArgs {
        states: Vec<String>,
        producer_ids: Vec<ProducerId>,
        min_duration_ms: i64,
    }

    pub struct TransactionListing: TransactionListingArgs {
        transactional_id: String,
        producer_id: ProducerId,
        state: String,
    }

    pub struct ListTransactionsResponse: ListTransactionsResponseArgs {
        transactions: Vec<TransactionListing>,
        unknown_states: Vec<String>,
    }

    pub struct AbortTransactionRequest: AbortTransactionRequestArgs {
        transactional_id: String,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
    }

    pub struct AbortTransactionResponse: AbortTransactionResponseArgs {}

    pub struct AbortOnPartitionRequest: AbortOnPartitionRequestArgs {
        partition: PartitionId,
        producer_id: ProducerId,
        producer_epoch: ProducerEpoch,
    }

    pub struct AbortOnPartitionResponse: AbortOnPartitionResponseArgs {}
}

impl Transactor {
    /// A producer that has no id or epoch yet.
    pub fn new(transactional_id: impl Into<String>) -> Self {
        let transactional_id = transactional_id.into();
        Self { transactional_id, producer_id: ProducerId::NONE, producer_epoch: ProducerEpoch(-1) }
    }
}

impl From<Transactor> for AbortTransactionRequest {
    fn from(Transactor { transactional_id, producer_id, producer_epoch }: Transactor) -> Self {
        Self { transactional_id, producer_id, producer_epoch }
    }
}
