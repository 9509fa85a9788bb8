//! Looking at transactions, and aborting one from outside.

use std::collections::BTreeMap;

use millrace_wire::client::{DescribeProducersRequest, DescribeProducersResponse, ProducerState};
use millrace_wire::txn::*;
use millrace_wire::{BrokerId, ErrorCode, Offset, PartitionId, ProducerEpoch, ProducerId};

use super::Admin;
use crate::cluster::{Coordinator, call_while_alive};
use crate::connection::Route;
use crate::{Error, Partitions, TopicPartition};

/// A transactional id, and its latest transaction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transaction {
    pub transactional_id: String,
    /// Empty, Ongoing, PrepareCommit, PrepareAbort, CompleteCommit or CompleteAbort.
    pub state: String,
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    pub timeout_ms: i32,
    /// In milliseconds since 1970. None before the producer's first transaction.
    pub started_at_ms: Option<i64>,
    /// Those of an open transaction, or those that still lack their marker.
    pub partitions: Partitions,
}

impl Admin {
    /// The ids that pass the request's filters, in order. It fails rather than leave out any whose coordinator is away.
    pub async fn list_transactions(&self, filter: &ListTransactionsRequest) -> Result<Vec<TransactionListing>, Error> {
        let ask_coordinators = |_| async move {
            let mut found = BTreeMap::new();
            for broker in self.cluster.coordinators(TRANSACTIONS_TOPIC).await? {
                let listed: ListTransactionsResponse = self.ask_broker(&broker, filter.clone()).await?;
                if let Some(state) = listed.unknown_states.first() {
                    return Err(Error::Invalid(format!("no transaction can be in the state {state:?}")));
                }
                found.extend(listed.transactions.into_iter().map(|it| (it.transactional_id.clone(), it)));
            }
            Ok(found.into_values().collect())
        };
        self.cluster.retry(ask_coordinators).await
    }

    /// One that does not exist is `TRANSACTIONAL_ID_NOT_FOUND`.
    pub async fn describe_transaction(&self, transactional_id: &str) -> Result<Transaction, Error> {
        let check = |mut response: DescribeTransactionsResponse| {
            let found = response.transactions.pop();
            let found = found.ok_or_else(|| Error::Connection("a coordinator's answer leaves out the id".into()))?;
            let id = &found.producer.transactional_id;
            match found.code {
                ErrorCode::NONE => Ok(found),
                code @ ErrorCode::TRANSACTIONAL_ID_NOT_FOUND => {
                    Err(code.because(format!("transactional id {id:?} does not exist")).into())
                }
                code => Err(code.because(format!("cannot describe transactional id {id:?}")).into()),
            }
        };
        let request = DescribeTransactionsRequest { transactional_ids: vec![transactional_id.into()] };
        let found = self.transaction_coordinator(transactional_id).call(request, check).await?;
        let TransactionDescription { producer, state, timeout_ms, started_at_ms, topics, .. } = found;
        let Transactor { transactional_id, producer_id, producer_epoch } = producer;
        let each =
            topics.iter().flat_map(|it| it.partitions.iter().map(|&index| TopicPartition::new(&*it.topic, index)));
        let (started_at_ms, partitions) = ((started_at_ms >= 0).then_some(started_at_ms), each.collect());
        Ok(Transaction { transactional_id, state, producer_id, producer_epoch, timeout_ms, started_at_ms, partitions })
    }

    /// Aborts the id's open transaction and fences its producer. With none open, it is `INVALID_TXN_STATE`. It is
    /// `PRODUCER_FENCED` if the id goes on to another epoch meanwhile, whose transaction is left alone.
    pub async fn abort_transaction(&self, transactional_id: &str) -> Result<(), Error> {
        // With its epoch, a repeat after a lost answer cannot abort the transaction of a producer that came since.
        let Transaction { producer_id, producer_epoch, .. } = self.describe_transaction(transactional_id).await?;
        let request =
            AbortTransactionRequest { transactional_id: transactional_id.into(), producer_id, producer_epoch };
        self.transaction_coordinator(transactional_id).call(request, |_: AbortTransactionResponse| Ok(())).await
    }

    /// The broker that coordinates the id, or would if it existed.
    pub async fn find_transaction_coordinator(&self, transactional_id: &str) -> Result<BrokerId, Error> {
        Ok(self.transaction_coordinator(transactional_id).find().await?.broker)
    }

    /// The producers that a partition's leader remembers, each with where its open transaction begins.
    pub async fn describe_producers(&self, topic: &str, index: i32) -> Result<Vec<ProducerState>, Error> {
        self.cluster.follow(topic, false).await?;
        let ask_leader = |_| async move {
            let (partition, route) = self.leader_of(topic, index)?;
            let refusal = |code: ErrorCode| code.because(format!("cannot ask for the producers of {topic}-{index}"));
            let request = DescribeProducersRequest { partitions: vec![partition] };
            let mut response: DescribeProducersResponse =
                call_while_alive(&self.cluster.connection(&route), request).await?;
            match response.partitions.pop() {
                Some(found) if found.code.is_ok() => Ok(found.producers),
                Some(found) => Err(refusal(found.code).into()),
                None => Err(Error::Connection("a broker's response left a partition out".into())),
            }
        };
        self.cluster.retry(ask_leader).await
    }

    /// Aborts, on one partition only, the transaction that is open there since `first_offset`. It is for one that no
    /// coordinator knows, and would tear any other. With none open since then, it is `INVALID_TXN_STATE`.
    pub async fn abort_on_partition(&self, topic: &str, index: i32, first_offset: Offset) -> Result<(), Error> {
        let mut open = self.describe_producers(topic, index).await?;
        open.retain(|it| it.transaction_start != Offset::NONE);
        let Some(found) = open.iter().find(|it| it.transaction_start == first_offset) else {
            let oldest = open.iter().map(|it| it.transaction_start).min();
            let hint = oldest.map_or("none is open".into(), |at| format!("the oldest begins at {at}"));
            let cause = format!("no open transaction of {topic}-{index} begins at offset {first_offset}: {hint}");
            return Err(ErrorCode::INVALID_TXN_STATE.because(cause).into());
        };
        let (partition, route) = self.leader_of(topic, index)?;
        let request =
            AbortOnPartitionRequest { partition, producer_id: found.producer_id, producer_epoch: found.producer_epoch };
        // Only once, since a repeat could meet the producer's next transaction.
        let _: AbortOnPartitionResponse = call_while_alive(&self.cluster.connection(&route), request).await?;
        Ok(())
    }

    fn leader_of(&self, topic: &str, index: i32) -> Result<(PartitionId, Route), Error> {
        let view = self.cluster.view();
        let known = view.topic(topic).ok_or_else(|| Error::topic_deleted(topic))?;
        let state = usize::try_from(index).ok().and_then(|index| known.partitions.get(index));
        let state = state.ok_or_else(|| Error::no_partition(topic, index, known.partitions.len()))?;
        let leaderless = || ErrorCode::LEADER_NOT_AVAILABLE.because(format!("{topic}-{index} has no leader"));
        Ok((PartitionId { topic: known.id, index }, view.route(state).ok_or_else(leaderless)?))
    }

    fn transaction_coordinator(&self, transactional_id: &str) -> Coordinator {
        Coordinator::of_transactions(self.cluster.clone(), transactional_id)
    }
}
