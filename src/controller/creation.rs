//! Whether a topic can be made, and the nodes that make it.

use millrace_wire::common::{ReplicaSet, check_topic_name};
use millrace_wire::controller::CreateTopic;
use millrace_wire::{BrokerId, ErrorCode, NewTopic, Refusal, TopicId};

use super::cluster::Cluster;
use super::nodes::{self, ConfigNode, CountNode, TopicNode};
use super::{Progress, Settings, deletion, placement};
use crate::config::TopicSettings;

/// A topic's assignment is one quorum node, and the whole cluster's metadata one frame.
const MAX_TOPIC_PARTITIONS: i32 = 10_000;
const MAX_CLUSTER_PARTITIONS: usize = 100_000;
const MAX_SETTINGS_BYTES: usize = 16 << 10;

/// The checks that need no knowledge of the cluster, so that any broker can make them.
pub fn check_new_topic(topic: &NewTopic, defaults: &TopicSettings) -> Result<(), Refusal> {
    check_topic_name(&topic.name)?;
    let bytes: usize = topic.settings.iter().map(|setting| setting.name.len() + setting.value.len()).sum();
    if bytes > MAX_SETTINGS_BYTES {
        let message = format!("the topic's settings take {bytes} bytes, and the limit is {MAX_SETTINGS_BYTES}");
        return Err(ErrorCode::INVALID_CONFIG.because(message));
    }
    let assigned: usize = topic.assignments.iter().map(|set| set.brokers.len().max(1)).sum();
    if assigned > MAX_CLUSTER_PARTITIONS {
        let message = format!("the assignments list {assigned} replicas, and the limit is {MAX_CLUSTER_PARTITIONS}");
        return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(message));
    }
    defaults.with(&topic.settings).map(drop)
}

/// `placed` is the cluster's running count of partitions, and `id` is for the topic if it is new.
pub fn create(
    cluster: &Cluster,
    settings: &Settings,
    CreateTopic { request, topic }: &CreateTopic,
    placed: u64,
    id: TopicId,
) -> Result<Progress, Refusal> {
    check_new_topic(topic, &settings.topic_defaults)?;
    let name = &topic.name;
    if let Some(existing) = cluster.topics.named(name) {
        let message = match deletion::awaited_broker(existing) {
            _ if existing.request == *request => return Ok(Progress::Done(existing.id)),
            Some(broker) => format!("the topic {name:?} is being deleted, which needs broker {broker} to come back"),
            None if existing.deleting => return Ok(Progress::Later),
            None => format!("the topic {name:?} already exists"),
        };
        return Err(ErrorCode::TOPIC_ALREADY_EXISTS.because(message));
    }

    let live: Vec<_> = cluster.brokers.live().map(|(id, _)| id).collect();
    let internal = placement::is_internal(name);
    let first = if internal { 0 } else { placed };
    let assignments = if topic.assignments.is_empty() {
        let partitions = count_partitions(cluster, settings, topic.partitions)?;
        placement::place(&live, first, partitions, count_replicas(live.len(), settings, topic.replication_factor)?)
    } else {
        count_partitions(cluster, settings, topic.assignments.len().try_into().unwrap_or(i32::MAX))?;
        check_assignments(topic, &live)?;
        placement::place_as_given(live.len(), first, &topic.assignments)
    };
    if topic.validate_only {
        return Ok(Progress::Done(TopicId::NONE));
    }
    let (partitions, replicas) = (assignments.len(), assignments[0].replicas.len());

    let config = topic.settings.iter().map(|setting| (setting.name.clone(), setting.value.clone())).collect();
    let mut ops = vec![
        nodes::create(nodes::child(nodes::TOPIC_CONFIGS, name), &ConfigNode { config }),
        nodes::create(
            nodes::child(nodes::TOPICS, name),
            &TopicNode { topic_id: id, request: *request, partitions: assignments },
        ),
    ];
    let count = CountNode { count: placed + partitions as u64 };
    ops.extend((!internal).then(|| nodes::set(nodes::PLACED.to_owned(), &count)));
    let summary = format!("created the topic {name} with {partitions} partitions and replication factor {replicas}");
    Ok(Progress::Write { ops, summary })
}

fn check_assignments(topic: &NewTopic, live: &[BrokerId]) -> Result<(), Refusal> {
    if (topic.partitions, topic.replication_factor) != (-1, -1) {
        let message = "a topic with assignments takes its counts from them: give -1 for both";
        return Err(ErrorCode::INVALID_REQUEST.because(message));
    }
    for (index, ReplicaSet { brokers }) in topic.assignments.iter().enumerate() {
        let fault = if brokers.is_empty() {
            "has no replicas".to_owned()
        } else if brokers.len() != topic.assignments[0].brokers.len() {
            "does not have as many replicas as partition 0".to_owned()
        } else if let Some(broker) = brokers.iter().find(|broker| !live.contains(broker)) {
            format!("is assigned to broker {broker}, which is not live")
        } else if (1..brokers.len()).any(|position| brokers[..position].contains(&brokers[position])) {
            "is assigned to one broker twice".to_owned()
        } else {
            continue;
        };
        return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(format!("partition {index} {fault}")));
    }
    Ok(())
}

fn count_partitions(cluster: &Cluster, settings: &Settings, asked: i32) -> Result<usize, Refusal> {
    let count = if asked == -1 { settings.num_partitions } else { asked };
    let existing: usize = cluster.topics.by_id.values().map(|topic| topic.partitions.len()).sum();
    let message = if !(1..=MAX_TOPIC_PARTITIONS).contains(&count) {
        format!("a topic has from 1 to {MAX_TOPIC_PARTITIONS} partitions, not {count}")
    } else if existing + count as usize > MAX_CLUSTER_PARTITIONS {
        format!(
            "the cluster has {existing} partitions, and {count} more would pass its limit of {MAX_CLUSTER_PARTITIONS}"
        )
    } else {
        return Ok(count as usize);
    };
    Err(ErrorCode::INVALID_PARTITIONS.because(message))
}

fn count_replicas(live: usize, settings: &Settings, asked: i16) -> Result<usize, Refusal> {
    let count = if asked == -1 { settings.default_replication_factor } else { asked };
    let message = if count < 1 {
        format!("the replication factor must be at least 1, not {count}")
    } else if count as usize > live {
        format!("a replication factor of {count} needs {count} live brokers, and the cluster has {live}")
    } else {
        return Ok(count as usize);
    };
    Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(message))
}
