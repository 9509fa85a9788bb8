//! The requests about transactions.

use std::rc::Rc;
use std::sync::Arc;

use millrace_wire::batch::Marker;
use millrace_wire::group::{Membership, TopicPartitions};
use millrace_wire::kafka::*;
use millrace_wire::txn::{self as native, Transactor};
use millrace_wire::{ErrorCode, Refusal};

use super::{group_offsets, partitions};
use crate::broker::caller::{Caller, Operation, Resource};
use crate::{group, runtime, txn};

/// The first version of EndTxn and of TxnOffsetCommit whose clients take an epoch for each transaction.
const BUMPING: i16 = 5;

/// Older clients know only one code for both.
fn code_of(refusal: &Refusal, knows_fenced: bool) -> ErrorCode {
    match refusal.code {
        ErrorCode::PRODUCER_FENCED if !knows_fenced => ErrorCode::INVALID_PRODUCER_EPOCH,
        code => code,
    }
}

/// For a request that has a transactional id.
pub async fn init(caller: &Caller, version: i16, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let InitProducerIdRequest { transactional_id, transaction_timeout_ms, producer_id, producer_epoch } = request;
    let producer = Transactor { transactional_id: transactional_id.unwrap_or_default(), producer_id, producer_epoch };
    let request = txn::Request::Init(native::InitTransactionsRequest { producer, transaction_timeout_ms });
    match caller.ask_transactor(request).await {
        Ok(native::InitTransactionsResponse { producer_id, producer_epoch }) => {
            InitProducerIdResponse { producer_id, producer_epoch, ..Default::default() }
        }
        Err(refusal) => InitProducerIdResponse { code: code_of(&refusal, version >= 4), ..Default::default() },
    }
}

/// All are added, or none.
pub async fn add_partitions(
    caller: &Caller,
    version: i16,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let AddPartitionsToTxnRequest { transactional_id, producer_id, producer_epoch, topics } = request;
    let allowed = caller.check(Operation::WRITE, Resource::TransactionalId(&transactional_id));
    let find = |topic: &str, index| match &allowed {
        Ok(()) => partitions::find(caller, Operation::WRITE, topic, index),
        Err(refusal) => Err(refusal.code),
    };
    let mut found = Vec::new();
    for GroupTopic { name, partitions } in &topics {
        let topic = Arc::<str>::from(name.as_str());
        found.extend(
            partitions.iter().map(|&index| find(name, index).map(|id| txn::Partition { topic: topic.clone(), id })),
        );
    }
    let code = match found.iter().cloned().collect() {
        Ok(all) => {
            let request = txn::Request::Add(Transactor { transactional_id, producer_id, producer_epoch }, all);
            caller.transact(request).await.await.map_or_else(|it| code_of(&it, version >= 2), |_| ErrorCode::NONE)
        }
        Err(_) => ErrorCode::OPERATION_NOT_ATTEMPTED,
    };
    let mut codes = found.into_iter().map(|found| found.err().unwrap_or(code));
    let outcomes = |GroupTopic { name, partitions }| OffsetOutcomes {
        name,
        partitions: partitions.into_iter().zip(&mut codes).map(|(index, code)| OffsetOutcome { index, code }).collect(),
    };
    AddPartitionsToTxnResponse { throttle_time_ms: 0, topics: topics.into_iter().map(outcomes).collect() }
}

pub async fn add_offsets(caller: &Caller, version: i16, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
    let AddOffsetsToTxnRequest { transactional_id, producer_id, producer_epoch, group } = request;
    let added = caller.add_offsets(Transactor { transactional_id, producer_id, producer_epoch }, &group).await;
    let code = added.map_or_else(|refusal| code_of(&refusal, version >= 2), |()| ErrorCode::NONE);
    AddOffsetsToTxnResponse { throttle_time_ms: 0, code }
}

pub async fn commit_offsets(
    caller: &Rc<Caller>,
    version: i16,
    request: TxnOffsetCommitRequest,
) -> TxnOffsetCommitResponse {
    let TxnOffsetCommitRequest { transactional_id, producer_id, producer_epoch, group, generation, .. } = request;
    let plain = |TxnCommitTopic { name, partitions }| CommitTopic {
        name,
        partitions: partitions.into_iter().map(Into::into).collect(),
    };
    let given: Vec<_> = request.topics.into_iter().map(plain).collect();
    let request = native::TxnOffsetCommitRequest {
        producer: Transactor { transactional_id, producer_id, producer_epoch },
        member: Membership { group, generation, member_id: request.member_id, instance_id: request.instance_id },
        topics: group_offsets::offsets_of(&given),
    };
    let answer = caller.ask_coordinator(group::Request::Stage { request, adds: version >= BUMPING }).await;
    let code_of = |refusal: Refusal| match refusal.code {
        ErrorCode::TRANSACTION_ABORTABLE if version < 4 => ErrorCode::INVALID_TXN_STATE,
        ErrorCode::COORDINATOR_LOAD_IN_PROGRESS if version < 2 => ErrorCode::COORDINATOR_NOT_AVAILABLE,
        code => code,
    };
    let answer = answer.map(|native::TxnOffsetCommitResponse { topics }| topics).map_err(code_of);
    TxnOffsetCommitResponse { throttle_time_ms: 0, topics: group_offsets::commit_outcomes(given, answer) }
}

pub async fn end(caller: &Caller, version: i16, request: EndTxnRequest) -> EndTxnResponse {
    let EndTxnRequest { transactional_id, producer_id, producer_epoch, commit } = request;
    let producer = Transactor { transactional_id, producer_id, producer_epoch };
    let request = native::EndTransactionRequest { producer, commit };
    match caller.ask_transactor(txn::Request::End { request, bumps: version >= BUMPING }).await {
        Ok(native::EndTransactionResponse { producer_id, producer_epoch }) => {
            EndTxnResponse { producer_id, producer_epoch, ..Default::default() }
        }
        // A commit after a timeout. This is Kafka's answer, from which Kafka Streams recovers.
        Err(Refusal { code: ErrorCode::INVALID_PRODUCER_EPOCH, .. }) => {
            EndTxnResponse { code: ErrorCode::PRODUCER_FENCED, ..Default::default() }
        }
        Err(refusal) => EndTxnResponse { code: code_of(&refusal, version >= 2), ..Default::default() },
    }
}

pub async fn write_markers(caller: &Rc<Caller>, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let (mut response, allowed) = (WriteTxnMarkersResponse::default(), caller.check_may_write_markers());
    for TxnMarker { producer_id, producer_epoch, commit, topics: named, coordinator_epoch } in request.markers {
        let (marker, mut topics) =
            (Marker { producer_id, producer_epoch, coordinator_epoch, committed: commit }, Vec::new());
        for GroupTopic { name, partitions: indexes } in named {
            let mut outcomes = Vec::new();
            for index in indexes {
                let code = match (&allowed, partitions::named(&caller.metadata(), &name, index)) {
                    (Err(refusal), _) => refusal.code,
                    (_, None) => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                    (_, Some(id)) => {
                        caller.write_marker(id, marker).await.map_or_else(|it| it.code, |()| ErrorCode::NONE)
                    }
                };
                outcomes.push(OffsetOutcome { index, code });
                runtime::yield_if_needed().await;
            }
            topics.push(OffsetOutcomes { name, partitions: outcomes });
        }
        response.markers.push(WrittenMarker { producer_id, topics });
    }
    response
}

pub async fn describe(caller: &Caller, request: DescribeTransactionsRequest) -> DescribeTransactionsResponse {
    let topic = |TopicPartitions { topic, partitions }| GroupTopic { name: topic, partitions };
    let described = |it: native::TransactionDescription| DescribedTransaction {
        code: it.code,
        transactional_id: it.producer.transactional_id,
        state: it.state,
        timeout_ms: it.timeout_ms,
        started_at_ms: it.started_at_ms,
        producer_id: it.producer.producer_id,
        producer_epoch: it.producer.producer_epoch,
        topics: it.topics.into_iter().map(topic).collect(),
    };
    let transactions =
        caller.describe_transactions(&request.transactional_ids).await.into_iter().map(described).collect();
    DescribeTransactionsResponse { throttle_time_ms: 0, transactions }
}

pub async fn list(caller: &Caller, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let ListTransactionsRequest { states, producer_ids, min_duration_ms } = request;
    let listed = |native::TransactionListing { transactional_id, producer_id, state }| ListedTransaction {
        transactional_id,
        producer_id,
        state,
    };
    match caller.list_transactions(native::ListTransactionsRequest { states, producer_ids, min_duration_ms }).await {
        Ok(native::ListTransactionsResponse { transactions, unknown_states }) => {
            let transactions = transactions.into_iter().map(listed).collect();
            ListTransactionsResponse { transactions, unknown_states, ..Default::default() }
        }
        Err(Refusal { code, .. }) => ListTransactionsResponse { code, ..Default::default() },
    }
}
