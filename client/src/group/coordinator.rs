//! Calls to the broker that coordinates a group, wherever that is at the time.

use std::sync::{Arc, Mutex};

use millrace_wire::client::{Request, Response};
use millrace_wire::group::*;
use tokio::time::{sleep, timeout};

use super::partitions::{self, Offsets, Partitions, Progress};
use crate::cluster::{Cluster, call_while_alive};
use crate::connection::Route;
use crate::{Error, backoff, lock};

pub(crate) struct Coordinator {
    pub cluster: Arc<Cluster>,
    group: String,
    route: Mutex<Option<Route>>,
}

impl Coordinator {
    pub fn new(cluster: Arc<Cluster>, group: &str) -> Self {
        Self { cluster, group: group.into(), route: Mutex::default() }
    }

    /// Sends a request once, and waits for as long as the broker is alive.
    pub(super) async fn attempt<T: TryFrom<Response>>(&self, request: impl Into<Request>) -> Result<T, Error> {
        self.attempt_and(request.into(), Ok).await
    }

    /// Repeats a request until the call timeout, for as long as it or `check` fails for a passing reason.
    pub(super) async fn call<T: TryFrom<Response>, U>(
        &self,
        request: impl Into<Request>,
        check: fn(T) -> Result<U, Error>,
    ) -> Result<U, Error> {
        let request = request.into();
        let mut obstacle = format!("group {:?} has no coordinator that answers", self.group);
        let attempts = async {
            let mut failures = 0;
            loop {
                match self.attempt_and(request.clone(), check).await {
                    Err(error) if error.is_retriable() => obstacle = error.to_string(),
                    result => return result,
                }
                failures += 1;
                sleep(backoff(failures)).await;
            }
        };
        let result = timeout(self.cluster.call_timeout(), attempts).await;
        result.unwrap_or(Err(Error::TimedOut(obstacle)))
    }

    async fn attempt_and<T: TryFrom<Response>, U>(
        &self,
        request: Request,
        check: fn(T) -> Result<U, Error>,
    ) -> Result<U, Error> {
        let known = lock(&self.route).clone();
        let route = match known {
            Some(route) => route,
            None => {
                let request = FindCoordinatorRequest { key: self.group.clone(), transactional: false };
                let FindCoordinatorResponse { endpoint, shard, .. } = self.cluster.ask(request).await?;
                lock(&self.route).insert(Route { endpoint, shard: Some(shard) }).clone()
            }
        };
        let result = call_while_alive(&self.cluster.connection(&route), request).await.and_then(check);
        if result.as_ref().is_err_and(Error::is_retriable) {
            *lock(&self.route) = None;
        }
        if let Err(Error::Connection(_)) = result {
            self.cluster.disconnect(&route);
        }
        result
    }

    /// The offsets that the group has for these partitions, or for all.
    pub async fn committed(&self, wanted: Option<&Partitions>) -> Result<Offsets, Error> {
        let topics = wanted.map(partitions::to_request).unwrap_or_default();
        let request = OffsetFetchRequest {
            group: self.group.clone(),
            topics,
            all_topics: wanted.is_none(),
            require_stable: false,
        };
        self.call(request, |response: OffsetFetchResponse| Ok(partitions::from_fetch(response.topics))).await
    }

    pub(super) async fn commit(&self, request: OffsetCommitRequest) -> Result<(), Error> {
        let OffsetCommitResponse { topics } = self.call(request, Ok).await?;
        partitions::check_codes(&topics, "commit")
    }
}

pub(super) fn commit_request(member: Membership, progress: &Progress) -> OffsetCommitRequest {
    OffsetCommitRequest { member, topics: partitions::to_commit(progress) }
}
