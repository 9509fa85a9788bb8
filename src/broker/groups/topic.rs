//! Making and guarding `__consumer_offsets`, and finding a group's coordinator in it.

use std::rc::Rc;

use millrace_wire::admin::{EditOperation, SettingsChange};
use millrace_wire::group::{FindCoordinatorResponse, OFFSETS_TOPIC};
use millrace_wire::{ErrorCode, NewTopic, Refusal, Setting, TopicId};

use crate::broker::link::ControlRequest;
use crate::broker::ops::deadline_in;
use crate::broker::shard::Shard;
use crate::config::GroupSettings;
use crate::runtime;

const CREATE_MS: u32 = 5000;
const POLICY: &str = "cleanup.policy";
const COMPACT: &str = "compact";

fn must_compact() -> Refusal {
    let cause = format!("{OFFSETS_TOPIC} needs {POLICY}={COMPACT}, or retention would delete offsets");
    ErrorCode::INVALID_CONFIG.because(cause)
}

fn is_compact(policy: &str) -> bool {
    policy.trim().eq_ignore_ascii_case(COMPACT)
}

fn ends_compaction(SettingsChange { topic, replace, edits, .. }: &SettingsChange) -> bool {
    let policies = || edits.iter().filter(|edit| edit.name == POLICY);
    let ends_it = policies().any(|edit| edit.operation != EditOperation::SET || !is_compact(&edit.value));
    topic.as_deref() == Some(OFFSETS_TOPIC) && (ends_it || (*replace && policies().next().is_none()))
}

/// Fills in what a request to create the topic leaves open, whoever sends it. The replication factor is never lowered
/// to fit the brokers that are up, so the controller refuses the topic until there are enough.
fn complete_offsets_topic(topic: &mut NewTopic, settings: &GroupSettings) -> Result<(), Refusal> {
    if topic.name != OFFSETS_TOPIC {
        return Ok(());
    }
    if topic.assignments.is_empty() && topic.partitions == -1 {
        topic.partitions = settings.offsets_partitions;
    }
    if topic.assignments.is_empty() && topic.replication_factor == -1 {
        topic.replication_factor = settings.offsets_replication_factor;
    }
    if topic.settings.iter().any(|setting| setting.name == POLICY && !is_compact(&setting.value)) {
        return Err(must_compact());
    }
    let defaults = [(POLICY, COMPACT.to_owned()), ("segment.bytes", settings.offsets_segment_bytes.to_string())];
    for (name, value) in defaults {
        if topic.settings.iter().all(|setting| setting.name != name) {
            topic.settings.push(Setting { name: name.to_owned(), value });
        }
    }
    Ok(())
}

impl Shard {
    /// Only coordinators may add to the topic or take from it.
    pub(in crate::broker) fn check_is_open_to_clients(&self, topic: TopicId) -> Result<(), Refusal> {
        if self.metadata().topic_ids.get(OFFSETS_TOPIC) == Some(&topic) {
            let cause = format!("{OFFSETS_TOPIC} is internal: only group coordinators write to it");
            return Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(cause));
        }
        Ok(())
    }

    /// The controller itself refuses to delete it or to add partitions.
    pub(in crate::broker) fn guard_offsets_topic(&self, request: &mut ControlRequest) -> Result<(), Refusal> {
        match request {
            ControlRequest::CreateTopic(topic) => complete_offsets_topic(topic, &self.config().groups),
            ControlRequest::Admin(admin) if admin.alter_settings.iter().any(ends_compaction) => Err(must_compact()),
            _ => Ok(()),
        }
    }

    /// Does nothing if it exists.
    pub async fn create_offsets_topic(self: &Rc<Self>) -> Result<(), Refusal> {
        let exists = || self.metadata().topic_named(OFFSETS_TOPIC).is_some();
        if exists() {
            return Ok(());
        }
        let topic =
            NewTopic { name: OFFSETS_TOPIC.into(), partitions: -1, replication_factor: -1, ..Default::default() };
        let deadline = deadline_in(CREATE_MS);
        let cause = match self.ask_control(ControlRequest::CreateTopic(topic), deadline).await {
            Ok(_) => return Ok(()),
            Err(Refusal { code: ErrorCode::TOPIC_ALREADY_EXISTS, .. }) => {
                _ = runtime::timeout_at(deadline, self.metadata_where(|_| exists())).await;
                return Ok(());
            }
            Err(Refusal { code: ErrorCode::INVALID_REPLICATION_FACTOR, message }) => {
                format!("{message} (see offsets.topic.replication.factor)")
            }
            Err(Refusal { message, .. }) => message,
        };
        let cause = format!("groups cannot work until {OFFSETS_TOPIC} is created: {cause}");
        self.groups.warn(|| cause.clone());
        Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause))
    }

    /// `listener` names the one that the client came in on.
    pub fn find_coordinator(&self, group: &str, listener: &str) -> Result<FindCoordinatorResponse, Refusal> {
        let found = self.home_of(group).and_then(|(_, state)| {
            let broker = self.metadata().broker_on(state.leader, listener)?;
            let shard = state.placement.shard(broker.shards);
            Some(FindCoordinatorResponse { broker: broker.id, endpoint: broker.endpoint, shard })
        });
        let cause = "the group's partition of __consumer_offsets has no leader that this listener can reach";
        found.ok_or_else(|| ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause))
    }
}
