//! A client's hold on the cluster: its metadata, its connections, and calls that any broker can answer.

mod any_broker;
mod coordinator;
mod offsets;
mod view;
mod watcher;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

pub(crate) use any_broker::{BROKER_TIMEOUT_MS, call_while_alive};
pub(crate) use coordinator::Coordinator;
use millrace_wire::client::{MetadataRequest, MetadataResponse};
use millrace_wire::common::check_topic_name;
use millrace_wire::{Endpoint, ErrorCode, Revision, TopicState};
pub use offsets::{Isolation, Position};
use tokio::sync::watch;
use tokio::task::JoinSet;
pub(crate) use view::View;

use crate::config::bounded;
use crate::connection::{Connection, Route};
use crate::{ClientConfig, Error, lock};

pub(crate) struct Cluster {
    pub config: ClientConfig,
    view: watch::Sender<Arc<View>>,
    connections: Mutex<BTreeMap<Route, Connection>>,
    /// The broker to try first for a call that any can answer.
    favourite: Mutex<Option<Endpoint>>,
    /// The topics that the watchers ask about.
    followed: watch::Sender<BTreeSet<String>>,
    /// The brokers that they ask.
    watched: Mutex<[Option<Endpoint>; watcher::WATCHERS]>,
}

/// The tasks that keep a cluster's view current. They stop when this is dropped.
pub(crate) type Watchers = JoinSet<()>;

impl Cluster {
    /// Returns once any broker has answered.
    pub async fn connect(config: &ClientConfig) -> Result<(Arc<Self>, Watchers), Error> {
        if config.brokers.is_empty() {
            return Err(Error::Invalid("no broker was given".into()));
        }
        config.security.check()?;
        let cluster =
            Self::new(ClientConfig { call_timeout: bounded(config.call_timeout), ..config.clone() }, Arc::default());
        match cluster.retry_within(config.connect_timeout, |_| async { Ok(()) }).await {
            Err(Error::TimedOut(cause)) => return Err(Error::Connection(format!("cannot reach a broker: {cause}"))),
            reached => reached?,
        }
        let watchers = (0..watcher::WATCHERS).map(|slot| watcher::run(cluster.clone(), slot)).collect();
        Ok((cluster, watchers))
    }

    /// A hold on the same cluster that shares no connection, for use on another runtime. It has no watchers.
    pub fn fork(&self) -> Arc<Self> {
        Self::new(self.config.clone(), self.view())
    }

    fn new(config: ClientConfig, view: Arc<View>) -> Arc<Self> {
        Arc::new(Self {
            config,
            view: watch::Sender::new(view),
            connections: Mutex::default(),
            favourite: Mutex::default(),
            followed: watch::Sender::default(),
            watched: Mutex::default(),
        })
    }

    pub fn call_timeout(&self) -> std::time::Duration {
        self.config.call_timeout
    }

    pub fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// Resolves once `seen` is out of date.
    pub fn changed(&self, seen: Arc<View>) -> impl Future<Output = ()> + Send + Sync + use<> {
        let mut views = self.view.subscribe();
        async move {
            if views.wait_for(|view| !Arc::ptr_eq(view, &seen)).await.is_err() {
                std::future::pending::<()>().await;
            }
        }
    }

    /// The one connection for this route, opened anew if the last has closed.
    pub fn connection(&self, route: &Route) -> Connection {
        let mut connections = lock(&self.connections);
        connections.retain(|_, connection| !connection.is_closed());
        connections.entry(route.clone()).or_insert_with(|| Connection::open(route.clone(), &self.config)).clone()
    }

    /// Makes the next use of this route connect again.
    pub fn disconnect(&self, route: &Route) {
        lock(&self.connections).remove(route);
    }

    /// Metadata from any broker that has heard from a controller.
    pub async fn metadata(&self, request: &MetadataRequest) -> Result<MetadataResponse, Error> {
        self.retry(|connection| async move {
            let response: MetadataResponse = call_while_alive(&connection, request.clone()).await?;
            if response.revision == Revision(0) {
                let fault =
                    format!("{} knows of no controller: is a majority of the voters up?", connection.endpoint());
                return Err(ErrorCode::LEADER_NOT_AVAILABLE.because(fault).into());
            }
            // A topic that is being created is missing for a passing reason.
            let passing = |code: ErrorCode| code.is_retriable() && code != ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
            match response.missing.iter().find(|error| passing(error.code)) {
                Some(error) => Err(error.code.because(&error.message).into()),
                None => Ok(response),
            }
        })
        .await
    }

    /// Asks for a topic's current state.
    pub async fn describe(&self, name: &str, create_missing: bool) -> Result<MetadataResponse, Error> {
        check_topic_name(name)?;
        let request = MetadataRequest { topics: vec![name.into()], create_missing, ..Default::default() };
        let response = self.metadata(&request).await?;
        match response.missing.first() {
            Some(error) if !error.message.is_empty() => Err(error.code.because(&error.message).into()),
            Some(error) => Err(error.code.because(format!("topic {name:?} does not exist")).into()),
            None => Ok(response),
        }
    }

    /// Looks a topic up, and keeps it current in the view from then on.
    pub async fn follow(&self, name: &str, create_missing: bool) -> Result<Arc<TopicState>, Error> {
        self.absorb(&self.describe(name, create_missing).await?)?;
        self.followed.send_if_modified(|followed| followed.insert(name.into()));
        self.view().topic(name).cloned().ok_or_else(|| Error::topic_deleted(name))
    }

    fn absorb(&self, response: &MetadataResponse) -> Result<(), Error> {
        if self.view.borrow().is_foreign(response) {
            return Err(Error::Connection(format!("a broker belongs to another cluster, {}", response.cluster_id)));
        }
        // `changed` compares addresses, and its callers hold the view they saw, so `make_mut` moves a changed one.
        if self.view.send_if_modified(|view| Arc::make_mut(view).merge(response)) {
            let view = self.view();
            lock(&self.connections).retain(|route, _| route.shard.is_none() || view.is_live(&route.endpoint));
        }
        Ok(())
    }

    /// Every broker known, with the configured ones first.
    fn endpoints(&self) -> Vec<Endpoint> {
        let view = self.view();
        let learnt = view.brokers.iter().map(|broker| &broker.endpoint);
        let learnt = learnt.filter(|endpoint| !self.config.brokers.contains(endpoint));
        self.config.brokers.iter().chain(learnt).cloned().collect()
    }
}
