//! Describing the cluster and its topics.

use std::rc::Rc;
use std::time::Instant;

use millrace_wire::admin::{AdminRequest, AdminResponse};
use millrace_wire::client::{MetadataRequest, MetadataResponse, TopicError};
use millrace_wire::common::check_topic_name;
use millrace_wire::{BrokerId, ErrorCode, NewTopic, Refusal, Revision, TopicState};
use rustc_hash::FxHashMap;

use super::deadline_in;
use crate::broker::link::{ControlReply, ControlRequest, ControlResult};
use crate::broker::shard::{Interest, Shard};
use crate::runtime;

/// How long a metadata request spends on creating its missing topics.
const AUTO_CREATE_MS: u32 = 2000;

impl Shard {
    /// `listener` names the one that the client came in on.
    pub async fn describe(
        self: &Rc<Self>,
        mut request: MetadataRequest,
        listener: &str,
        check_creation: impl Fn(&str) -> Result<(), Refusal>,
    ) -> MetadataResponse {
        request.topics.sort_unstable();
        request.topics.dedup();
        let mut refused = FxHashMap::default();
        if request.create_missing && self.config().auto_create_topics {
            refused = self.create_missing(&request.topics, check_creation).await;
        }
        if request.max_wait_ms > 0 {
            let newer = self.metadata_where(|revision| revision > request.known_revision);
            let _ = runtime::timeout_at(deadline_in(request.max_wait_ms), newer).await;
        }

        let metadata = self.metadata();
        let mut response = MetadataResponse {
            cluster_id: metadata.cluster_id,
            revision: metadata.revision,
            controller: metadata.controller.unwrap_or(BrokerId::NONE),
            brokers: metadata.brokers_on(listener),
            topics: Vec::new(),
            missing: Vec::new(),
            unclean_elections: metadata.unclean_elections,
        };
        let names = if request.all_topics { metadata.topic_ids.keys().cloned().collect() } else { request.topics };
        for name in names {
            if let Some(topic) = metadata.topic_named(&name) {
                response.topics.push(TopicState::clone(topic));
            } else {
                let Refusal { code, message } =
                    refused.remove(&name).unwrap_or_else(|| why_missing(&name, metadata.revision));
                response.missing.push(TopicError { name, code, message });
            }
        }
        response
    }

    /// A change is answered once every shard has it, so that the client's next request cannot miss it.
    pub async fn ask_control(self: &Rc<Self>, mut request: ControlRequest, deadline: Instant) -> ControlResult {
        self.guard_internal_topics(&mut request)?;
        let reply = self.common.control.ask(request, deadline).await?;
        if let ControlReply::Topic(_, changed) | ControlReply::Admin(AdminResponse { revision: changed, .. }) = reply {
            for index in 0..self.common.router.shards() {
                let informed = move |shard: Rc<Shard>| async move { shard.metadata_where(|at| at >= changed).await };
                // The change stands even if a shard is stuck.
                _ = runtime::timeout_at(deadline, async { self.submit(index, informed).await.result().await }).await;
            }
        }
        Ok(reply)
    }

    pub async fn administer(
        self: &Rc<Self>,
        request: AdminRequest,
        deadline: Instant,
    ) -> Result<AdminResponse, Refusal> {
        match self.ask_control(ControlRequest::Admin(request), deadline).await? {
            ControlReply::Admin(response) => Ok(response),
            _ => unreachable!("a change is answered with its results"),
        }
    }

    /// Returns the names that could not be created.
    async fn create_missing(
        self: &Rc<Self>,
        names: &[String],
        check: impl Fn(&str) -> Result<(), Refusal>,
    ) -> FxHashMap<String, Refusal> {
        let deadline = deadline_in(AUTO_CREATE_MS);
        let mut refused = FxHashMap::default();
        for name in names {
            if self.metadata().topic_named(name).is_some() || check_topic_name(name).is_err() {
                continue;
            }
            if let Err(refusal) = check(name) {
                refused.insert(name.clone(), refusal);
                continue;
            }
            let topic = NewTopic { name: name.clone(), partitions: -1, replication_factor: -1, ..Default::default() };
            if let Err(Refusal { code, message }) = self.ask_control(ControlRequest::CreateTopic(topic), deadline).await
            {
                // Another client has just created it, or a broker that it needs is still starting.
                let passing = [ErrorCode::TOPIC_ALREADY_EXISTS, ErrorCode::INVALID_REPLICATION_FACTOR].contains(&code);
                let code = if passing || code.is_retriable() { ErrorCode::LEADER_NOT_AVAILABLE } else { code };
                refused.insert(name.clone(), code.because(message));
            }
        }
        refused
    }

    pub async fn metadata_where(&self, wanted: impl Fn(Revision) -> bool) {
        let watch = self.watchers.watch(vec![Interest::Metadata]);
        while !wanted(self.metadata().revision) {
            watch.changed().await;
        }
    }
}

fn why_missing(name: &str, revision: Revision) -> Refusal {
    match check_topic_name(name) {
        Err(refusal) => refusal,
        Ok(()) if revision == Revision(0) => {
            ErrorCode::LEADER_NOT_AVAILABLE.because("this broker has not yet heard from a controller")
        }
        Ok(()) => ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("there is no topic named {name}")),
    }
}
