//! Whether a topic, or more partitions of one, can be made, and the nodes that make them.

use millrace_wire::admin::NewPartitions;
use millrace_wire::common::{ReplicaSet, check_topic_name};
use millrace_wire::controller::CreateTopic;
use millrace_wire::{ErrorCode, NewTopic, Refusal, Setting, TopicId};

use super::cluster::Cluster;
use super::nodes::{self, Assignment, BadNode, ConfigNode, CountNode, TopicNode};
use super::placement::{self, is_internal};
use super::plan::Write;
use crate::config::TopicSettings;
use crate::quorum::{Op, Tree};

/// A topic's assignment is one quorum node, and the whole cluster's metadata one frame.
pub(super) const MAX_TOPIC_PARTITIONS: i32 = 10_000;
const MAX_CLUSTER_PARTITIONS: usize = 100_000;
const MAX_SETTINGS_BYTES: usize = 16 << 10;

/// The checks that need no knowledge of the cluster, so that any broker can make them.
pub fn check_new_topic(topic: &NewTopic, defaults: &TopicSettings) -> Result<(), Refusal> {
    check_topic_name(&topic.name)?;
    check_settings_size(&topic.settings)?;
    let assigned: usize = topic.assignments.iter().map(|set| set.brokers.len().max(1)).sum();
    if assigned > MAX_CLUSTER_PARTITIONS {
        let message = format!("the assignments list {assigned} replicas, and the limit is {MAX_CLUSTER_PARTITIONS}");
        return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(message));
    }
    defaults.with(&topic.settings).map(drop)
}

pub fn check_settings_size(settings: &[Setting]) -> Result<(), Refusal> {
    let bytes: usize = settings.iter().map(|setting| setting.name.len() + setting.value.len()).sum();
    if bytes > MAX_SETTINGS_BYTES {
        let message = format!("the settings take {bytes} bytes, and the limit is {MAX_SETTINGS_BYTES}");
        return Err(ErrorCode::INVALID_CONFIG.because(message));
    }
    Ok(())
}

/// Places the partitions of one write.
pub struct Placer<'a> {
    cluster: &'a Cluster,
    /// The cluster's running count.
    placed: u64,
    existing: usize,
}

impl<'a> Placer<'a> {
    pub fn new(cluster: &'a Cluster, tree: &Tree) -> Result<Self, BadNode> {
        let placed = nodes::read::<CountNode>(tree, nodes::PLACED)?.unwrap_or_default().count;
        Ok(Self { cluster, placed, existing: cluster.topics.partition_count() })
    }

    /// `id` is for the topic if it is new. The write is empty if nothing is left to do.
    pub fn create(mut self, create: &CreateTopic, id: TopicId) -> Result<(TopicId, Write), Refusal> {
        let (CreateTopic { request, topic }, config) = (create, &self.cluster.config);
        check_new_topic(topic, &config.topic_defaults)?;
        let name = &topic.name;
        match self.cluster.topics.named(name) {
            Some(existing) if existing.was_made_by(*request) => return Ok((existing.id, Write::default())),
            Some(_) => {
                return Err(ErrorCode::TOPIC_ALREADY_EXISTS.because(format!("the topic {name:?} already exists")));
            }
            None => {}
        }
        let (count, replicas) = match (topic.assignments.first(), topic.partitions, topic.replication_factor) {
            (None, count, replicas) => (
                if count == -1 { config.num_partitions } else { count },
                if replicas == -1 { config.default_replication_factor } else { replicas }.into(),
            ),
            (Some(first), -1, -1) => (topic.assignments.len() as i32, first.brokers.len() as i32),
            (Some(_), ..) => {
                let message = "a topic with assignments takes its counts from them: give -1 for both";
                return Err(ErrorCode::INVALID_REQUEST.because(message));
            }
        };
        if is_internal(name) {
            self.placed = 0;
        }
        let partitions = self.place(0, count, replicas, &topic.assignments)?;
        if topic.validate_only {
            return Ok((TopicId::NONE, Write::default()));
        }

        let mut write = Write::default();
        write.ops.extend([
            nodes::set(nodes::child(nodes::TOPIC_CONFIGS, name), &ConfigNode::from(&topic.settings[..])),
            nodes::create(
                nodes::child(nodes::TOPICS, name),
                &TopicNode { topic_id: id, request: *request, partitions },
            ),
        ]);
        write.ops.extend((!is_internal(name)).then(|| self.count()));
        write
            .summaries
            .push(format!("created the topic {name} with {count} partitions and replication factor {replicas}"));
        Ok((id, write))
    }

    pub fn grow(&mut self, wanted: &NewPartitions, write: &mut Write) -> Result<(), Refusal> {
        let NewPartitions { topic: name, count, assignments } = wanted;
        let topic = self.cluster.topics.find(name)?;
        let had = topic.partitions.len() as i32;
        if is_internal(name) {
            let message = format!("cannot add partitions to {name:?}: their number decides where each key is kept");
            return Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(message));
        }
        if *count <= had {
            let message =
                format!("the topic {name:?} already has {had} partitions, and can only get more, not {count}");
            return Err(ErrorCode::INVALID_PARTITIONS.because(message));
        }
        if ![0, (count - had) as usize].contains(&assignments.len()) {
            let message = format!("{} partitions are added, but {} are assigned", count - had, assignments.len());
            return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(message));
        }
        let mut node = topic.node();
        node.partitions.extend(self.place(had, *count, topic.partitions[0].target().len() as i32, assignments)?);
        write.ops.extend([nodes::set(nodes::child(nodes::TOPICS, name), &node), self.count()]);
        write.summaries.push(format!("the topic {name} grows from {had} to {count} partitions"));
        Ok(())
    }

    fn count(&self) -> Op {
        nodes::set(nodes::PLACED.to_owned(), &CountNode { count: self.placed })
    }

    /// The partitions that take a topic from `had` to `count`.
    fn place(&mut self, had: i32, count: i32, replicas: i32, given: &[ReplicaSet]) -> Result<Vec<Assignment>, Refusal> {
        let added = self.check_partitions(had, count)?;
        let hosts = self.cluster.brokers.hosts();
        let assignments = if given.is_empty() {
            check_replicas(replicas, hosts.len())?;
            placement::place(&hosts, self.placed, added, replicas as usize)
        } else {
            given.iter().zip(had..).try_for_each(|(set, index)| self.check_given(index, set, replicas))?;
            placement::place_as_given(hosts.len(), self.placed, given)
        };
        self.placed += added as u64;
        self.existing += added;
        Ok(assignments)
    }

    fn check_partitions(&self, had: i32, count: i32) -> Result<usize, Refusal> {
        let (existing, added) = (self.existing, count.saturating_sub(had) as usize);
        let message = if !(1..=MAX_TOPIC_PARTITIONS).contains(&count) {
            format!("a topic has from 1 to {MAX_TOPIC_PARTITIONS} partitions, not {count}")
        } else if existing + added > MAX_CLUSTER_PARTITIONS {
            format!(
                "the cluster has {existing} partitions, and {added} more would pass its limit of {MAX_CLUSTER_PARTITIONS}"
            )
        } else {
            return Ok(added);
        };
        Err(ErrorCode::INVALID_PARTITIONS.because(message))
    }

    fn check_given(&self, index: i32, set: &ReplicaSet, replicas: i32) -> Result<(), Refusal> {
        let brokers = &self.cluster.brokers;
        let objection = |id| match (brokers.is_live(id), brokers.holds_partitions(id)) {
            (false, _) => Some("is not live"),
            (true, holds) => (!holds).then_some("only votes"),
        };
        let uneven =
            || (set.brokers.len() != replicas as usize).then(|| "does not have as many replicas as partition 0".into());
        match placement::fault_in(&set.brokers, objection).or_else(uneven) {
            Some(fault) => Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(format!("partition {index} {fault}"))),
            None => Ok(()),
        }
    }
}

fn check_replicas(count: i32, hosts: usize) -> Result<(), Refusal> {
    let message = if count < 1 {
        format!("the replication factor must be at least 1, not {count}")
    } else if count as usize > hosts {
        format!(
            "a replication factor of {count} needs {count} live brokers, and the cluster has {hosts} that take partitions"
        )
    } else {
        return Ok(());
    };
    Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(message))
}
