//! The operations on transactions. Their offsets go to a group's coordinator.

use std::rc::Rc;

use millrace_wire::batch::Marker;
use millrace_wire::client::Response;
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::txn::*;
use millrace_wire::{CoordinatorEpoch, ErrorCode, PartitionId, Refusal};
use rustc_hash::FxHashSet;

use super::{Caller, Operation, Resource};
use crate::broker::coordinators::home_of;
use crate::coordination::Answer;
use crate::replication::Ending;
use crate::runtime;
use crate::txn::{Partition, Request};

impl Caller {
    /// Returns once the request has its place behind earlier ones. The inner future gives its answer.
    pub async fn transact(&self, request: Request) -> impl Future<Output = Answer> + use<> {
        let started = match self.check_transaction_request(&request) {
            Ok(()) => Ok(self.shard.coordinate(request.into()).await),
            Err(refusal) => Err(refusal),
        };
        async move { started?.await }
    }

    /// `T` is the request's own response.
    pub async fn ask_transactor<T: TryFrom<Response>>(&self, request: Request) -> Result<T, Refusal> {
        let response = self.transact(request).await.await?;
        Ok(response.try_into().unwrap_or_else(|_| unreachable!("a request gets the response of its name")))
    }

    fn check_transaction_request(&self, request: &Request) -> Result<(), Refusal> {
        let (operation, partitions) = match request {
            Request::Describe(_) => (Operation::DESCRIBE, &[][..]),
            Request::Init(_) | Request::End { .. } | Request::Abort(_) => (Operation::WRITE, &[][..]),
            Request::Add(_, partitions) => (Operation::WRITE, &partitions[..]),
            Request::Verify(_, partition) => (Operation::WRITE, std::slice::from_ref(partition)),
        };
        self.check(operation, Resource::TransactionalId(request.id()))?;
        partitions.iter().try_for_each(|it| {
            self.check(Operation::WRITE, Resource::Topic(&it.topic))?;
            // Its marker would go there. `add_offsets` is the way to a group's partition.
            let internal = |refusal: Refusal| ErrorCode::TOPIC_AUTHORIZATION_FAILED.because(refusal.message);
            self.shard.check_is_open_to_clients(it.id.topic).map_err(internal)
        })
    }

    /// Adds the partition that holds the group's offsets.
    pub async fn add_offsets(&self, producer: Transactor, group: &str) -> Result<(), Refusal> {
        self.check(Operation::WRITE, Resource::TransactionalId(&producer.transactional_id))?;
        self.check(Operation::READ, Resource::Group(group))?;
        self.shard.create_internal_topic(OFFSETS_TOPIC).await?;
        let unknown = || ErrorCode::COORDINATOR_NOT_AVAILABLE.because(format!("{OFFSETS_TOPIC} is not yet known"));
        let id = home_of(&self.metadata(), OFFSETS_TOPIC, group).ok_or_else(unknown)?;
        let request = Request::Add(producer, vec![Partition { topic: OFFSETS_TOPIC.into(), id }]);
        match self.shard.coordinate(request.into()).await.await {
            // Clients do not repeat this request after that code.
            Err(Refusal { code: ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, .. }) => Err(unknown()),
            answer => answer.map(drop),
        }
    }

    /// In the order given, but once for an id that is named twice, or a small request could have a huge answer.
    pub async fn describe_transactions(&self, ids: &[String]) -> Vec<TransactionDescription> {
        let (mut seen, mut descriptions) = (FxHashSet::default(), Vec::new());
        for id in ids.iter().filter(|&id| seen.insert(id)) {
            match self.ask_transactor(Request::Describe(id.clone())).await {
                Ok(DescribeTransactionsResponse { transactions }) => descriptions.extend(transactions),
                Err(Refusal { code, .. }) => {
                    descriptions.push(TransactionDescription {
                        producer: Transactor::new(id),
                        code,
                        ..Default::default()
                    });
                }
            }
            runtime::yield_if_needed().await;
        }
        for description in &mut descriptions {
            description.topics.retain(|it| self.may(Operation::DESCRIBE, Resource::Topic(&it.topic)));
        }
        descriptions
    }

    pub async fn list_transactions(
        &self,
        request: ListTransactionsRequest,
    ) -> Result<ListTransactionsResponse, Refusal> {
        let mut response = self.shard.list_transactions(request).await?;
        response
            .transactions
            .retain(|it| self.may(Operation::DESCRIBE, Resource::TransactionalId(&it.transactional_id)));
        Ok(response)
    }

    pub fn check_may_write_markers(&self) -> Result<(), Refusal> {
        if self.may(Operation::ALTER, Resource::Cluster) {
            return Ok(());
        }
        self.check(Operation::CLUSTER_ACTION, Resource::Cluster)
    }

    /// An operator's abort on one partition that this broker leads, of a transaction that no coordinator knows.
    pub async fn write_marker(self: &Rc<Self>, partition: PartitionId, marker: Marker) -> Result<(), Refusal> {
        self.check_may_write_markers()?;
        if marker.committed {
            return Err(ErrorCode::INVALID_REQUEST.because("only a transaction's coordinator can commit it"));
        }
        let marker = Marker { coordinator_epoch: CoordinatorEpoch::NONE, ..marker };
        self.shard.deliver(Ending { partition, marker, bumped: false }.into()).await.await
    }
}
