//! Topics, metadata, offsets and the quorum.

mod access;
mod changes;
mod inspect;
pub mod plan;
mod quorum;
mod transactions;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use millrace_wire::client::{
    BrokerStatusRequest, BrokerStatusResponse, CreateTopicRequest, CreateTopicResponse, DeleteTopicRequest,
    DeleteTopicResponse, MetadataRequest, MetadataResponse, QuorumReadRequest, QuorumReadResponse, QuorumStatusRequest,
    QuorumStatusResponse, QuorumWatchRequest, QuorumWatchResponse, Request, Response,
};
use millrace_wire::common::check_topic_name;
use millrace_wire::{Endpoint, ErrorCode, NewTopic, Offset, Refusal, Revision, TopicId, TopicState};
use tokio::task::JoinSet;
use tokio::time::timeout;

pub use self::changes::Owner;
pub use self::inspect::Logs;
pub use self::transactions::Transaction;
use crate::cluster::{BROKER_TIMEOUT_MS, Cluster, Watchers, call_while_alive};
use crate::connection::Route;
use crate::{ClientConfig, Error, Isolation, Position, millis};

/// How long a change waits for the slowest broker to hear of it.
const SPREAD_TIMEOUT: Duration = Duration::from_millis(500);

/// Each call goes to a broker that has just answered, and moves on to another if that one fails.
pub struct Admin {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) isolation: Isolation,
    _watchers: Watchers,
}

impl Admin {
    pub async fn connect(config: &ClientConfig) -> Result<Self, Error> {
        let (cluster, _watchers) = Cluster::connect(config).await?;
        Ok(Self { cluster, isolation: Isolation::default(), _watchers })
    }

    /// Makes it give partitions' ends and groups' offsets as such a consumer finds them.
    pub fn with_isolation(self, isolation: Isolation) -> Self {
        Self { isolation, ..self }
    }

    /// The live brokers, the controller and every topic.
    pub async fn metadata(&self) -> Result<MetadataResponse, Error> {
        self.cluster.metadata(&MetadataRequest { all_topics: true, ..Default::default() }).await
    }

    /// Every topic, in order of name.
    pub async fn list_topics(&self) -> Result<Vec<TopicState>, Error> {
        let mut topics = self.metadata().await?.topics;
        topics.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(topics)
    }

    pub async fn describe_topic(&self, name: &str) -> Result<TopicState, Error> {
        self.cluster.describe(name, false).await?.topics.pop().ok_or_else(|| Error::topic_deleted(name))
    }

    /// A partition count or replication factor of -1 takes the broker's default.
    pub async fn create_topic(&self, topic: NewTopic) -> Result<(), Error> {
        let name = topic.name.clone();
        let before = self.topic_id(&name).await?;
        let request = CreateTopicRequest { topic, timeout_ms: BROKER_TIMEOUT_MS };
        let done_already = before.is_none().then_some(ErrorCode::TOPIC_ALREADY_EXISTS);
        let excused = self.change::<CreateTopicResponse>(request.into(), done_already).await?;
        self.await_spread(Some(&name), |view| !view.topics.is_empty()).await;
        match excused {
            // A namesake that is still being deleted gets the same refusal, and is not in the metadata.
            Some(refusal) if self.topic_id(&name).await?.is_none() => Err(refusal.into()),
            _ => Ok(()),
        }
    }

    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        let before = self.topic_id(name).await?;
        let request = DeleteTopicRequest { name: name.into(), timeout_ms: BROKER_TIMEOUT_MS };
        let done_already = before.map(|_| ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        self.change::<DeleteTopicResponse>(request.into(), done_already).await?;
        self.await_spread(Some(name), move |view| view.topics.iter().all(|topic| Some(topic.id) != before)).await;
        Ok(())
    }

    /// The offset of `position` in each of the topic's partitions, in their order.
    pub async fn list_offsets(&self, topic: &str, position: Position) -> Result<Vec<Offset>, Error> {
        let topic = self.cluster.follow(topic, false).await?;
        let indexes: Vec<_> = (0..topic.partitions.len() as i32).collect();
        self.cluster.offsets(&topic, &indexes, position, self.isolation).await
    }

    /// As `list_offsets`, in these partitions only.
    pub async fn offsets_in(&self, topic: &str, partitions: &[i32], position: Position) -> Result<Vec<Offset>, Error> {
        self.cluster.offsets(&*self.cluster.follow(topic, false).await?, partitions, position, self.isolation).await
    }

    /// A linearizable read of one node. A missing one is `RESOURCE_NOT_FOUND`.
    pub async fn quorum_read(&self, path: &str) -> Result<QuorumReadResponse, Error> {
        self.cluster.ask(QuorumReadRequest { path: path.into(), timeout_ms: BROKER_TIMEOUT_MS }).await
    }

    /// Waits for changes at or under `path`. Revision 0 gets a snapshot, and each answer gives the next revision to pass.
    pub async fn quorum_watch(&self, path: &str, mut after_revision: Revision) -> Result<QuorumWatchResponse, Error> {
        loop {
            let request = QuorumWatchRequest { path: path.into(), after_revision, max_wait_ms: 1000 };
            let response: QuorumWatchResponse = self.cluster.ask(request).await?;
            if response.snapshot || !response.changes.is_empty() {
                return Ok(response);
            }
            after_revision = after_revision.max(response.revision);
        }
    }

    /// The quorum as the answering broker sees it, with or without a majority.
    pub async fn quorum_status(&self) -> Result<QuorumStatusResponse, Error> {
        self.cluster.ask(QuorumStatusRequest { timeout_ms: BROKER_TIMEOUT_MS }).await
    }

    /// The counters of one broker, and its replicas if asked.
    pub async fn broker_status(&self, broker: &Endpoint, with_replicas: bool) -> Result<BrokerStatusResponse, Error> {
        self.ask_broker(broker, BrokerStatusRequest { with_replicas }).await
    }

    /// Sends one broker a request from `wire::client`, to get its own view. Fails if that broker is down or frozen.
    pub async fn ask_broker<T: TryFrom<Response>>(
        &self,
        broker: &Endpoint,
        request: impl Into<Request>,
    ) -> Result<T, Error> {
        call_while_alive(&self.cluster.connection(&Route { endpoint: broker.clone(), shard: None }), request).await
    }

    async fn topic_id(&self, name: &str) -> Result<Option<TopicId>, Error> {
        check_topic_name(name)?;
        let request = MetadataRequest { topics: vec![name.into()], ..Default::default() };
        Ok(self.cluster.metadata(&request).await?.topics.first().map(|topic| topic.id))
    }

    /// Makes a request that may take effect unseen. A repeat refused with `done_already` succeeds, with that refusal.
    async fn change<T: TryFrom<Response>>(
        &self,
        request: Request,
        done_already: Option<ErrorCode>,
    ) -> Result<Option<Refusal>, Error> {
        let (request, repeated) = (&request, &AtomicBool::new(false));
        let attempt = |connection| async move {
            let repeated = repeated.swap(true, Ordering::Relaxed);
            match call_while_alive::<T>(&connection, request.clone()).await {
                Ok(_) => Ok(Ok(None)),
                Err(Error::Refused(refusal)) if repeated && Some(refusal.code) == done_already => Ok(Ok(Some(refusal))),
                // Retriable for a producer, but an answer here.
                Err(error) if error.code() == Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => Ok(Err(error)),
                Err(error) => Err(error),
            }
        };
        self.cluster.retry(attempt).await?
    }

    /// Gives every live broker a moment to show a change, so that the caller's next step finds it wherever it asks.
    async fn await_spread(
        &self,
        topic: Option<&str>,
        shows: impl Fn(&MetadataResponse) -> bool + Copy + Send + 'static,
    ) {
        let mut waits = JoinSet::new();
        for broker in &self.cluster.view().brokers {
            let connection = self.cluster.connection(&Route { endpoint: broker.endpoint.clone(), shard: None });
            let mut request = MetadataRequest {
                topics: topic.into_iter().map(String::from).collect(),
                max_wait_ms: millis(SPREAD_TIMEOUT),
                ..Default::default()
            };
            waits.spawn(async move {
                while let Ok(response) = connection.call::<MetadataResponse>(request.clone(), SPREAD_TIMEOUT).await
                    && !shows(&response)
                {
                    request.known_revision = response.revision;
                }
            });
        }
        let _ = timeout(SPREAD_TIMEOUT, waits.join_all()).await;
    }
}
