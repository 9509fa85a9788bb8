//! Calls to the broker that coordinates a group or a transactional id, wherever that is at the time.

use std::sync::{Arc, Mutex};

use millrace_wire::client::{MetadataRequest, Request, Response};
use millrace_wire::group::{FindCoordinatorRequest, FindCoordinatorResponse};
use millrace_wire::{BrokerId, Endpoint, ErrorCode};
use tokio::time::{sleep, timeout};

use super::{Cluster, call_while_alive, watcher};
use crate::connection::Route;
use crate::{Error, backoff, lock};

pub(crate) struct Coordinator {
    pub cluster: Arc<Cluster>,
    subject: FindCoordinatorRequest,
    route: Mutex<Option<Route>>,
}

impl Coordinator {
    pub fn of_group(cluster: Arc<Cluster>, group: &str) -> Self {
        let subject = FindCoordinatorRequest { key: group.into(), transactional: false };
        Self { cluster, subject, route: Mutex::default() }
    }

    pub fn of_transactions(cluster: Arc<Cluster>, transactional_id: &str) -> Self {
        let subject = FindCoordinatorRequest { key: transactional_id.into(), transactional: true };
        Self { cluster, subject, route: Mutex::default() }
    }

    /// The group, or the transactional id.
    pub fn key(&self) -> &str {
        &self.subject.key
    }

    pub async fn find(&self) -> Result<FindCoordinatorResponse, Error> {
        self.cluster.ask(self.subject.clone()).await
    }

    /// Sends a request once, and waits for as long as the broker is alive.
    pub async fn attempt<T: TryFrom<Response>>(&self, request: impl Into<Request>) -> Result<T, Error> {
        self.attempt_and(request.into(), Ok).await
    }

    /// Repeats a request until the call timeout, for as long as it or `check` fails for a passing reason.
    pub async fn call<T: TryFrom<Response>, U>(
        &self,
        request: impl Into<Request>,
        check: fn(T) -> Result<U, Error>,
    ) -> Result<U, Error> {
        let (request, mut obstacle) = (request.into(), None);
        let attempts = async {
            let mut failures = 0;
            loop {
                match self.attempt_and(request.clone(), check).await {
                    Err(error) if error.is_retriable() => obstacle = Some(error.to_string()),
                    result => return result,
                }
                failures += 1;
                sleep(backoff(failures)).await;
            }
        };
        let result = timeout(self.cluster.call_timeout(), attempts).await;
        let noun = if self.subject.transactional { "transactional id" } else { "group" };
        let silence = || format!("{noun} {:?} has no coordinator that answers", self.key());
        result.unwrap_or_else(|_| Err(Error::TimedOut(obstacle.unwrap_or_else(silence))))
    }

    async fn attempt_and<T: TryFrom<Response>, U>(
        &self,
        request: Request,
        check: fn(T) -> Result<U, Error>,
    ) -> Result<U, Error> {
        let known = lock(&self.route).clone().filter(|route| self.cluster.view().is_live(&route.endpoint));
        let route = match known {
            Some(route) => route,
            None => {
                let FindCoordinatorResponse { endpoint, shard, .. } = self.find().await?;
                lock(&self.route).insert(Route { endpoint, shard: Some(shard) }).clone()
            }
        };
        let connection = self.cluster.connection(&route);
        let result = tokio::select! {
            biased;
            response = call_while_alive(&connection, request) => response.and_then(check),
            // A broker that is cut off from the others still answers pings.
            error = watcher::departure(&self.cluster, &route.endpoint) => Err(error),
        };
        if result.as_ref().is_err_and(Error::is_retriable) {
            *lock(&self.route) = None;
        }
        if let Err(Error::Connection(_)) = result {
            self.cluster.disconnect(&route);
        }
        result
    }
}

impl Cluster {
    /// The brokers that lead an internal topic's partitions. It fails if a partition has none.
    pub async fn coordinators(&self, topic: &str) -> Result<Vec<Endpoint>, Error> {
        let metadata = self.metadata(&MetadataRequest { topics: vec![topic.into()], ..Default::default() }).await?;
        let states = || metadata.topics.iter().flat_map(|topic| &topic.partitions);
        if let Some(state) = states().find(|state| state.leader == BrokerId::NONE) {
            let cause = format!("{topic}-{} has no leader, so what it holds is unknown", state.index);
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause).into());
        }
        let leaders = metadata.brokers.iter().filter(|broker| states().any(|state| state.leader == broker.id));
        Ok(leaders.map(|broker| broker.endpoint.clone()).collect())
    }
}
