//! Making and guarding the internal topics, and finding coordinators in them.

use std::rc::Rc;

use millrace_wire::admin::{EditOperation, SettingsChange};
use millrace_wire::group::{FindCoordinatorResponse, OFFSETS_TOPIC};
use millrace_wire::txn::TRANSACTIONS_TOPIC;
use millrace_wire::{ErrorCode, NewTopic, Refusal, Setting, TopicId};

use super::home_of;
use super::surroundings::INTERNAL_TOPICS;
use crate::broker::link::ControlRequest;
use crate::broker::ops::deadline_in;
use crate::broker::shard::Shard;
use crate::config::Config;
use crate::runtime;

const CREATE_MS: u32 = 5000;
const POLICY: &str = "cleanup.policy";
const COMPACT: &str = "compact";

fn must_compact(topic: &str) -> Refusal {
    let cause = format!("{topic} needs {POLICY}={COMPACT}, or retention would delete what is still in force");
    ErrorCode::INVALID_CONFIG.because(cause)
}

fn is_compact(policy: &str) -> bool {
    policy.trim().eq_ignore_ascii_case(COMPACT)
}

fn ends_compaction(SettingsChange { topic, replace, edits, .. }: &SettingsChange) -> bool {
    let policies = || edits.iter().filter(|edit| edit.name == POLICY);
    let ends_it = policies().any(|edit| edit.operation != EditOperation::SET || !is_compact(&edit.value));
    topic.as_deref().is_some_and(|topic| INTERNAL_TOPICS.contains(&topic))
        && (ends_it || (*replace && policies().next().is_none()))
}

/// Fills in what a request to create the topic leaves open, whoever sends it. The replication factor is never lowered
/// to fit the brokers that are up, so the controller refuses the topic until there are enough.
fn complete_internal_topic(topic: &mut NewTopic, Config { groups, transactions, .. }: &Config) -> Result<(), Refusal> {
    let (partitions, replication_factor, segment_bytes, min_isr) = match topic.name.as_str() {
        OFFSETS_TOPIC => {
            (groups.offsets_partitions, groups.offsets_replication_factor, groups.offsets_segment_bytes, None)
        }
        TRANSACTIONS_TOPIC => {
            (transactions.partitions, transactions.replication_factor, transactions.segment_bytes, transactions.min_isr)
        }
        _ => return Ok(()),
    };
    if topic.assignments.is_empty() && topic.partitions == -1 {
        topic.partitions = partitions;
    }
    if topic.assignments.is_empty() && topic.replication_factor == -1 {
        topic.replication_factor = replication_factor;
    }
    if topic.settings.iter().any(|setting| setting.name == POLICY && !is_compact(&setting.value)) {
        return Err(must_compact(&topic.name));
    }
    let mut defaults = vec![(POLICY, COMPACT.to_owned()), ("segment.bytes", segment_bytes.to_string())];
    defaults.extend(min_isr.map(|count| ("min.insync.replicas", count.to_string())));
    // A decision that was lost after some of its markers were written would tear its transaction.
    defaults.extend((topic.name == TRANSACTIONS_TOPIC).then(|| ("unclean.leader.election.enable", "false".to_owned())));
    for (name, value) in defaults {
        if topic.settings.iter().all(|setting| setting.name != name) {
            topic.settings.push(Setting { name: name.to_owned(), value });
        }
    }
    Ok(())
}

impl Shard {
    /// Only coordinators may add to an internal topic or take from it.
    pub(in crate::broker) fn check_is_open_to_clients(&self, topic: TopicId) -> Result<(), Refusal> {
        let metadata = self.metadata();
        match metadata.topics.get(&topic).map(|topic| topic.name.as_str()) {
            Some(name) if INTERNAL_TOPICS.contains(&name) => Err(ErrorCode::INVALID_TOPIC_EXCEPTION
                .because(format!("{name} is internal: only coordinators write to it"))),
            _ => Ok(()),
        }
    }

    /// The controller itself refuses to delete one or to add partitions.
    pub(in crate::broker) fn guard_internal_topics(&self, request: &mut ControlRequest) -> Result<(), Refusal> {
        match request {
            ControlRequest::CreateTopic(topic) => complete_internal_topic(topic, &self.config()),
            ControlRequest::Admin(admin) => match admin.alter_settings.iter().find(|change| ends_compaction(change)) {
                Some(change) => Err(must_compact(change.topic.as_deref().unwrap_or_default())),
                None => Ok(()),
            },
            _ => Ok(()),
        }
    }

    /// Does nothing if it exists.
    pub(in crate::broker) async fn create_internal_topic(self: &Rc<Self>, name: &str) -> Result<(), Refusal> {
        let exists = || self.metadata().topic_named(name).is_some();
        if exists() {
            return Ok(());
        }
        let (users, settings) = match name {
            OFFSETS_TOPIC => ("groups", "offsets.topic"),
            _ => ("transactions", "transaction.state.log"),
        };
        let topic = NewTopic { name: name.into(), partitions: -1, replication_factor: -1, ..Default::default() };
        let deadline = deadline_in(CREATE_MS);
        let cause = match self.ask_control(ControlRequest::CreateTopic(topic), deadline).await {
            Ok(_) => return Ok(()),
            Err(Refusal { code: ErrorCode::TOPIC_ALREADY_EXISTS, .. }) => {
                _ = runtime::timeout_at(deadline, self.metadata_where(|_| exists())).await;
                return Ok(());
            }
            Err(Refusal { code: ErrorCode::INVALID_REPLICATION_FACTOR, message }) => {
                format!("{message} (see {settings}.replication.factor)")
            }
            Err(Refusal { message, .. }) => message,
        };
        let cause = format!("{users} cannot work until {name} is created: {cause}");
        self.coordinators.warn(|| cause.clone());
        Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause))
    }

    /// `listener` names the one that the client came in on.
    pub(in crate::broker) fn find_coordinator(
        &self,
        topic: &str,
        key: &str,
        listener: &str,
    ) -> Result<FindCoordinatorResponse, Refusal> {
        let metadata = self.metadata();
        let found = home_of(&metadata, topic, key).and_then(|home| {
            let state = metadata.partition(home)?;
            let broker = metadata.broker_on(state.leader, listener)?;
            let shard = state.placement.shard(broker.shards);
            Some(FindCoordinatorResponse { broker: broker.id, endpoint: broker.endpoint, shard })
        });
        let cause = || format!("the coordinator's partition of {topic} has no leader that this listener can reach");
        found.ok_or_else(|| ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause()))
    }
}
