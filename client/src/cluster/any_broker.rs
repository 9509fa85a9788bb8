//! Calls that any broker can answer, made so that a dead or frozen one does not hold them up.

use std::time::Duration;

use millrace_wire::client::{MetadataRequest, MetadataResponse, Request, Response};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Cluster;
use crate::connection::{Connection, Route};
use crate::{Error, backoff, lock};

/// How long a broker may work on one attempt.
pub(crate) const BROKER_TIMEOUT_MS: u32 = 4000;
/// The head start that each broker gets over the next.
const STAGGER: Duration = Duration::from_millis(100);
const PING_INTERVAL: Duration = Duration::from_millis(500);
const PING_TIMEOUT: Duration = Duration::from_millis(1500);

impl Cluster {
    /// Repeats `attempt`, each time on a broker that has just answered, until the call timeout.
    pub async fn retry<T, F>(&self, attempt: impl FnMut(Connection) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.retry_within(self.config.call_timeout, attempt).await
    }

    /// Makes a request that is safe to repeat.
    pub async fn ask<T: TryFrom<Response>>(&self, request: impl Into<Request>) -> Result<T, Error> {
        let request = &request.into();
        self.retry(|connection| async move { call_while_alive(&connection, request.clone()).await }).await
    }

    pub(super) async fn retry_within<T, F>(
        &self,
        limit: Duration,
        mut attempt: impl FnMut(Connection) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut obstacle = None;
        let attempts = async {
            let mut failures = 0;
            loop {
                let result = match self.responsive_broker(failures > 0).await {
                    Ok(connection) => attempt(connection).await,
                    Err(error) => Err(error),
                };
                match result {
                    Err(error) if error.is_retriable() => obstacle = Some(error.to_string()),
                    result => return result,
                }
                failures += 1;
                sleep(backoff(failures)).await;
            }
        };
        let result = timeout(limit, attempts).await;
        let silence = || {
            let endpoints: Vec<_> = self.endpoints().iter().map(ToString::to_string).collect();
            format!("no answer from {}", endpoints.join(", "))
        };
        result.unwrap_or_else(|_| Err(Error::TimedOut(obstacle.unwrap_or_else(silence))))
    }

    /// Pings the brokers in turn, without waiting long for any, and takes the first to answer.
    async fn responsive_broker(&self, move_on: bool) -> Result<Connection, Error> {
        let mut endpoints = self.endpoints();
        let favourite = lock(&self.favourite).clone();
        let first = endpoints.iter().position(|endpoint| Some(endpoint) == favourite.as_ref());
        endpoints.rotate_left(first.map_or(0, |first| first + usize::from(move_on)));

        let mut untried = endpoints.into_iter();
        let mut pings = JoinSet::new();
        let (mut faults, mut refusal) = (Vec::new(), None);
        loop {
            if let Some(endpoint) = untried.next() {
                let route = Route { endpoint, shard: None };
                let connection = self.connection(&route);
                pings.spawn(async move { (ping(&connection).await, route, connection) });
            }
            let Ok(joined) = timeout(STAGGER, pings.join_next()).await else { continue };
            let Some(Ok((answer, route, connection))) = joined else {
                faults.sort();
                return Err(refusal.unwrap_or(Error::Connection(faults.join("; "))));
            };
            match answer.and_then(|response| self.absorb(&response)) {
                Ok(()) => {
                    *lock(&self.favourite) = Some(route.endpoint);
                    return Ok(connection);
                }
                Err(error) => {
                    // One that is still connecting may only be waiting for a slow name server.
                    if connection.is_greeted() {
                        self.disconnect(&route);
                    }
                    faults.push(error.to_string());
                    // A wrong password or certificate, which is final if no other broker takes it.
                    refusal = refusal.or(Some(error).filter(|error| !error.is_retriable()));
                }
            }
        }
    }
}

async fn ping(connection: &Connection) -> Result<MetadataResponse, Error> {
    connection.call(MetadataRequest::default(), PING_TIMEOUT).await
}

/// Waits for a response for as long as the broker answers pings, which tells a slow call from a frozen broker.
pub(crate) async fn call_while_alive<T: TryFrom<Response>>(
    connection: &Connection,
    request: impl Into<Request>,
) -> Result<T, Error> {
    let silence = async {
        loop {
            sleep(PING_INTERVAL).await;
            if let Err(error) = ping(connection).await {
                return error;
            }
        }
    };
    tokio::select! {
        biased;
        response = connection.call(request, Duration::MAX) => response,
        error = silence => Err(error),
    }
}
