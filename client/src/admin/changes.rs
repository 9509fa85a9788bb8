//! Changes that the controller makes: to replicas, leaders, the number of partitions, and settings.

use std::sync::atomic::{AtomicBool, Ordering};

use millrace_wire::admin::{
    AdminRequest, AdminResponse, AdminResult, Election, NewPartitions, Reassignment, SettingEdit, SettingsChange,
};
use millrace_wire::{BrokerId, ErrorCode};

use super::Admin;
use crate::Error;
use crate::cluster::{BROKER_TIMEOUT_MS, call_while_alive};

/// So many fit in a request, even with the longest names.
const ITEMS_PER_REQUEST: usize = 5000;

/// Whose settings are meant. A topic's override a broker's, and those the cluster's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner<'a> {
    Topic(&'a str),
    Broker(BrokerId),
    Cluster,
}

impl Owner<'_> {
    pub(super) fn on_the_wire(self) -> (Option<String>, BrokerId) {
        match self {
            Self::Topic(name) => (Some(name.to_owned()), BrokerId::NONE),
            Self::Broker(id) => (None, id),
            Self::Cluster => (None, BrokerId::NONE),
        }
    }
}

impl Admin {
    /// Begins moves, or cancels them. Metadata from the returned revision on shows how far they are.
    pub async fn reassign(&self, moves: &[Reassignment], validate_only: bool) -> Result<AdminResponse, Error> {
        let mut all = AdminResponse::default();
        for moves in moves.chunks(ITEMS_PER_REQUEST) {
            let request = AdminRequest { reassign: moves.to_vec(), validate_only, ..Default::default() };
            let response = self.administer(request, ErrorCode::NO_REASSIGNMENT_IN_PROGRESS).await?;
            all.results.extend(response.results);
            all.revision = response.revision;
        }
        Ok(all)
    }

    /// A partition that already has the leader that it should have gets `ELECTION_NOT_NEEDED`.
    pub async fn elect(&self, election: Election) -> Result<Vec<AdminResult>, Error> {
        let Election { unclean, all, partitions } = election;
        let parts = if all { vec![&[][..]] } else { partitions.chunks(ITEMS_PER_REQUEST).collect() };
        let mut results = Vec::new();
        for partitions in parts {
            let elect = Some(Election { unclean, all, partitions: partitions.to_vec() });
            let request = AdminRequest { elect, ..Default::default() };
            results.extend(self.administer(request, ErrorCode::ELECTION_NOT_NEEDED).await?.results);
        }
        Ok(results)
    }

    /// Raises the topic's number of partitions to `count`. Keys then go to other partitions than before.
    pub async fn add_partitions(&self, topic: &str, count: i32) -> Result<(), Error> {
        let partitions = async || Ok::<_, Error>(self.describe_topic(topic).await?.partitions.len() as i32);
        let before = partitions().await?;
        let add_partitions = vec![NewPartitions { topic: topic.to_owned(), count, assignments: Vec::new() }];
        match self.change_one(AdminRequest { add_partitions, ..Default::default() }).await {
            // An attempt whose answer was lost has done it.
            Err(error) if error.code() == Some(ErrorCode::INVALID_PARTITIONS) && before < count => {
                if partitions().await? == count { Ok(()) } else { Err(error) }
            }
            result => result,
        }
    }

    /// Makes all of the edits or none. They take effect without a restart, and outlast one.
    pub async fn alter_settings(&self, owner: Owner<'_>, edits: Vec<SettingEdit>) -> Result<(), Error> {
        let (topic, broker) = owner.on_the_wire();
        let alter_settings = vec![SettingsChange { topic, broker, replace: false, edits }];
        self.change_one(AdminRequest { alter_settings, ..Default::default() }).await
    }

    /// Returns when the next controller is at work. That is another broker, if there is one.
    pub async fn resign_controller(&self) -> Result<(), Error> {
        self.change_one(AdminRequest { resign_controller: true, ..Default::default() }).await
    }

    async fn change_one(&self, request: AdminRequest) -> Result<(), Error> {
        Ok(self.administer(request, ErrorCode::NONE).await?.results.iter().try_for_each(AdminResult::outcome)?)
    }

    /// An item of a repeated request that is refused with `done_already` has succeeded.
    pub(super) async fn administer(
        &self,
        request: AdminRequest,
        done_already: ErrorCode,
    ) -> Result<AdminResponse, Error> {
        let (request, repeated) = (&AdminRequest { timeout_ms: BROKER_TIMEOUT_MS, ..request }, &AtomicBool::new(false));
        let attempt = |connection| async move {
            let repeated = repeated.swap(true, Ordering::Relaxed);
            let mut response: AdminResponse = call_while_alive(&connection, request.clone()).await?;
            for result in response.results.iter_mut().filter(|result| repeated && result.code == done_already) {
                *result = AdminResult::new(&result.topic, result.index, Ok(()));
            }
            Ok(response)
        };
        let response = self.cluster.retry(attempt).await?;
        let changed = response.revision;
        self.await_spread(None, move |view| view.revision >= changed).await;
        Ok(response)
    }
}
