//! The operations on topics, settings, brokers and the quorum.

use std::sync::Arc;
use std::time::Instant;

use millrace_wire::admin::{AdminRequest, AdminResponse, AdminResult};
use millrace_wire::client::{BrokerStatusResponse, MetadataRequest, MetadataResponse, TopicError};
use millrace_wire::settings::{DescribeSettingsRequest, DescribeSettingsResponse};
use millrace_wire::{ErrorCode, Refusal};

use super::{Caller, Operation, Resource};
use crate::broker::link::{ControlReply, ControlRequest, ControlResult, QuorumRequest};
use crate::broker::metadata::Metadata;
use crate::config::Described;
use crate::controller::check_admin_request;

/// The one setting that is shown to all who may describe its topic, since producers size their batches by it.
const BATCH_LIMIT: &str = "max.message.bytes";

fn owner(topic: &Option<String>) -> Resource<'_> {
    topic.as_deref().map_or(Resource::Cluster, Resource::Topic)
}

impl Caller {
    /// A topic that it may not describe is left out of a list of all. If named, it is refused whether it exists or not.
    pub async fn describe(&self, request: MetadataRequest) -> MetadataResponse {
        let check = |name: &str| self.check(Operation::DESCRIBE, Resource::Topic(name));
        let check_creation =
            |name: &str| check(name).and_then(|()| self.check_topic_or_cluster(Operation::CREATE, name));
        let are_named = !request.all_topics;
        let mut response = self.shard.describe(request, &self.listener, check_creation).await;
        if !self.is_restricted {
            return response;
        }
        let MetadataResponse { topics, missing, .. } = &mut response;
        let hidden = topics.extract_if(.., |topic| !self.may(Operation::DESCRIBE, Resource::Topic(&topic.name)));
        missing.extend(hidden.filter(|_| are_named).map(|topic| TopicError { name: topic.name, ..Default::default() }));
        missing.sort_unstable_by(|one, other| one.name.cmp(&other.name));
        for error in missing {
            if let Err(Refusal { code, message }) = check(&error.name) {
                (error.code, error.message) = (code, message);
            }
        }
        for topic in topics.iter_mut().filter(|it| !self.may(Operation::DESCRIBE_CONFIGS, Resource::Topic(&it.name))) {
            topic.settings.retain(|setting| setting.name == BATCH_LIMIT);
        }
        response
    }

    /// For a response that tells of every topic.
    pub fn whole_metadata(&self) -> Result<Arc<Metadata>, Refusal> {
        self.check(Operation::DESCRIBE, Resource::Cluster).map(|()| self.metadata())
    }

    pub async fn status(&self, with_replicas: bool) -> Result<BrokerStatusResponse, Refusal> {
        self.check(Operation::DESCRIBE, Resource::Cluster)?;
        Ok(self.shard.status(with_replicas).await)
    }

    pub fn settings(&self, request: &DescribeSettingsRequest) -> Result<Vec<Described>, Refusal> {
        self.check(Operation::DESCRIBE_CONFIGS, owner(&request.topic))?;
        self.shard.settings(request)
    }

    pub fn settings_in_force(&self, request: &DescribeSettingsRequest) -> Result<DescribeSettingsResponse, Refusal> {
        self.check(Operation::DESCRIBE_CONFIGS, owner(&request.topic))?;
        self.shard.settings_in_force(request)
    }

    pub async fn ask_control(&self, request: ControlRequest, deadline: Instant) -> ControlResult {
        let on_cluster = |operation| self.check(operation, Resource::Cluster);
        match request {
            ControlRequest::Admin(request) => return self.administer(request, deadline).await.map(ControlReply::Admin),
            ControlRequest::CreateTopic(ref topic) => self.check_topic_or_cluster(Operation::CREATE, &topic.name)?,
            ControlRequest::DeleteTopic(ref name) => self.check_deletion(name)?,
            ControlRequest::DeleteTopicId(_) if self.may(Operation::DELETE, Resource::Cluster) => {}
            ControlRequest::DeleteTopicId(id) => self.check_topic(Operation::DELETE, id)?,
            ControlRequest::NewProducerId if self.may_write_somewhere() => {}
            ControlRequest::NewProducerId => on_cluster(Operation::IDEMPOTENT_WRITE)?,
            ControlRequest::QuorumStatus | ControlRequest::Quorum(QuorumRequest::Describe) => {
                on_cluster(Operation::DESCRIBE)?;
            }
            // The tree holds settings and quotas too.
            ControlRequest::QuorumRead(_)
            | ControlRequest::QuorumWatch(_)
            | ControlRequest::Quorum(QuorumRequest::Export) => {
                [Operation::DESCRIBE, Operation::DESCRIBE_CONFIGS].into_iter().try_for_each(on_cluster)?;
            }
            ControlRequest::Quorum(QuorumRequest::ChangeVoter { .. }) => on_cluster(Operation::ALTER)?,
        }
        self.shard.ask_control(request, deadline).await
    }

    pub async fn administer(&self, mut request: AdminRequest, deadline: Instant) -> Result<AdminResponse, Refusal> {
        check_admin_request(&request)?;
        // Every field is named, so that a new kind of change does not compile without its rule.
        let AdminRequest {
            timeout_ms: _,
            validate_only: _,
            reassign,
            elect,
            resign_controller,
            add_partitions,
            alter_settings,
            alter_access,
        } = &mut request;
        let is_about_replicas = !reassign.is_empty() || elect.is_some() || *resign_controller;
        if is_about_replicas {
            self.check(Operation::ALTER, Resource::Cluster)?;
        }
        let answer = |topic: &str, refusal| AdminResult::new(topic, -1, Err(refusal));
        let refused = [
            self.screen(add_partitions, |item| self.check(Operation::ALTER, Resource::Topic(&item.topic)))
                .answer(|item, refusal| answer(&item.topic, refusal)),
            self.screen(alter_settings, |item| self.check(Operation::ALTER_CONFIGS, owner(&item.topic)))
                .answer(|item, refusal| answer(&item.topic.unwrap_or_default(), refusal)),
            self.screen_access(alter_access)?.answer(|_, refusal| answer("", refusal)),
        ];
        let mut response = AdminResponse::default();
        if is_about_replicas || add_partitions.len() + alter_settings.len() + alter_access.len() > 0 {
            response = self.shard.administer(request, deadline).await?;
        }
        // Only one kind has any items.
        response.results = refused.into_iter().fold(response.results, |results, refused| refused.among(results));
        Ok(response)
    }

    fn check_topic_or_cluster(&self, operation: Operation, name: &str) -> Result<(), Refusal> {
        if self.may(operation, Resource::Cluster) { Ok(()) } else { self.check(operation, Resource::Topic(name)) }
    }

    fn check_deletion(&self, name: &str) -> Result<(), Refusal> {
        self.check_topic_or_cluster(Operation::DELETE, name).map_err(|refusal| {
            if self.may(Operation::DESCRIBE, Resource::Topic(name)) && self.metadata().topic_named(name).is_none() {
                return ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because("the topic does not exist");
            }
            refusal
        })
    }

    pub(super) fn may_write_somewhere(&self) -> bool {
        let otherwise = self.shard.common.config.access.allows_without_acl;
        self.can_be_judged()
            && self.metadata().access.acls.allows_on_some_topic(&self.identity, Operation::WRITE, otherwise)
    }
}
