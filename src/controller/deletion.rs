//! Deleting a topic: mark it, have every replica removed, then remove its nodes. Until then its name is taken.

use millrace_wire::{BrokerId, ErrorCode, Refusal, TopicId};

use super::cluster::{Partition, Topic, Topics};
use super::nodes::{self, DeletionNode};
use super::phases::{PartitionPhase, Phase, ReplicaPhase};
use super::{Progress, Settings};
use crate::quorum::Op;

pub fn begin(topics: &Topics, settings: &Settings, id: TopicId) -> Result<Progress, Refusal> {
    let Some(Topic { name, .. }) = topics.by_id.get(&id).filter(|topic| !topic.deleting) else {
        return Ok(Progress::Done(id));
    };
    if !settings.delete_topic_enable {
        let message = format!("cannot delete the topic {name:?}: set delete.topic.enable=true on the brokers");
        return Err(ErrorCode::TOPIC_DELETION_DISABLED.because(message));
    }
    let mark = nodes::create(nodes::child(nodes::DELETE_TOPICS, name), &DeletionNode { topic_id: id });
    Ok(Progress::Write { ops: vec![mark], summary: format!("deleting the topic {name}") })
}

pub fn note_removed(partition: &mut Partition, broker: BrokerId) {
    for (&id, phase) in partition.replicas.iter().zip(&mut partition.replica_phases) {
        if id == broker && *phase == ReplicaPhase::DeletionStarted {
            phase.advance(ReplicaPhase::DeletionSuccessful);
        }
    }
}

/// A broker that is down and holds up the topic's deletion.
pub fn awaited_broker(topic: &Topic) -> Option<BrokerId> {
    topic.partitions.iter().find_map(|partition| partition.replicas_in(ReplicaPhase::DeletionIneligible).next())
}

/// What removes the topic's nodes, once every replica is gone.
pub fn finish(topic: &Topic) -> Option<[Op; 3]> {
    let removed = |partition: &Partition| {
        partition.phase.may_become(PartitionPhase::NonExistent)
            && partition.replica_phases.iter().all(|phase| phase.may_become(ReplicaPhase::NonExistent))
    };
    let delete = |parent| Op::Delete { path: nodes::child(parent, &topic.name), version: None };
    topic
        .partitions
        .iter()
        .all(removed)
        .then(|| [nodes::TOPICS, nodes::TOPIC_CONFIGS, nodes::DELETE_TOPICS].map(delete))
}
