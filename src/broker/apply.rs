//! Carries the control plane's word to one shard's replicas. The broker and the simulator share it.

use std::sync::Arc;

use millrace_wire::peer::LogEnd;
use millrace_wire::{LeaderEpoch, Offset, PartitionId, Placement, TopicState};

use super::link::{FromShard, ToShards};
use super::metadata::Metadata;
use crate::config::{Config, TopicSettings};
use crate::log::LogIdentity;
use crate::replication::{ReplicaLog, Replicas};

/// Where a shard keeps its logs.
pub trait Logs {
    type Log: ReplicaLog;

    /// Whether this is the shard for such a partition.
    fn owns(&self, placement: Placement) -> bool;

    /// The partition's stored log, or a new one, with these settings from now on.
    fn open(&mut self, identity: LogIdentity, settings: TopicSettings) -> Self::Log;

    fn find(&self, partition: PartitionId) -> Option<Self::Log>;
}

/// Returns the answer that the message calls for. The caller removes the files named in a `FromShard::Deleted` before
/// it sends that on.
pub fn apply<S: Logs>(
    message: &ToShards,
    replicas: &mut Replicas<S::Log>,
    logs: &mut S,
    defaults: &TopicSettings,
) -> Option<FromShard> {
    let owned = |partitions: &[(PartitionId, Placement)]| {
        let ids: Vec<_> = partitions.iter().filter(|(_, placement)| logs.owns(*placement)).map(|(id, _)| *id).collect();
        (!ids.is_empty()).then_some(ids)
    };
    match message {
        ToShards::Registered(epoch) => replicas.handle_registered(*epoch),
        ToShards::Lease(until) => replicas.handle_lease(*until),
        ToShards::Resign => replicas.handle_resign(),
        ToShards::IsrRefused(proposal) => replicas.handle_isr_refused(proposal),
        ToShards::Metadata(metadata) => {
            replicas.handle_stopping(metadata.brokers.values().filter(|it| it.shutting_down).map(|it| it.id).collect());
            replicas.handle_brokers(metadata.brokers.iter().map(|(&id, broker)| (id, broker.shards)).collect());
        }
        ToShards::LeaderAndIsr(topics) => topics.iter().for_each(|topic| assign(topic, replicas, logs, defaults)),
        ToShards::Delete(partitions) => {
            let ids = owned(partitions)?;
            ids.iter().for_each(|&id| replicas.handle_delete(id));
            return Some(FromShard::Deleted(ids));
        }
        ToShards::QueryLogEnds { token, partitions } => {
            let end = |partition| match logs.find(partition) {
                Some(log) => durable_end(partition, &log),
                None => LogEnd { partition, last_epoch: LeaderEpoch::NONE, end_offset: Offset(0) },
            };
            // The controller asks again about the others.
            let settled = owned(partitions)?.into_iter().filter(|&id| !replicas.is_truncating(id));
            return Some(FromShard::LogEnds { token: *token, ends: settled.map(end).collect() });
        }
    }
    None
}

/// Tells the replicas of the broker's settings that have changed.
pub fn reconfigure<L: ReplicaLog>(before: &Config, config: &Config, metadata: &Metadata, replicas: &mut Replicas<L>) {
    if config.throttled_rate() != before.throttled_rate() {
        replicas.handle_allowance(config.throttled_rate().map(|_| 0));
    }
    if config.topic_defaults != before.topic_defaults {
        for topic in metadata.topics.values() {
            let Ok(settings) = config.topic_defaults.with(&topic.settings) else { continue };
            for state in &topic.partitions {
                replicas.handle_settings(PartitionId { topic: topic.id, index: state.index }, settings);
            }
        }
    }
}

/// An election must not rest on batches that a crash could still take from the winner.
fn durable_end(partition: PartitionId, log: &impl ReplicaLog) -> LogEnd {
    let (mut last_epoch, end_offset) = (log.last_epoch(), log.durable_offset());
    while last_epoch > LeaderEpoch::NONE {
        match log.end_of_epoch(LeaderEpoch(last_epoch.0 - 1)) {
            (earlier, its_end) if its_end >= end_offset => last_epoch = earlier,
            _ => break,
        }
    }
    LogEnd { partition, last_epoch, end_offset }
}

fn assign<S: Logs>(topic: &TopicState, replicas: &mut Replicas<S::Log>, logs: &mut S, defaults: &TopicSettings) {
    let usable = millrace_wire::common::check_topic_name(&topic.name).and_then(|()| defaults.with(&topic.settings));
    let settings = match usable {
        Ok(settings) => settings,
        Err(refusal) => return tracing::error!("not serving the topic {:?}: {refusal}", topic.name),
    };
    let name: Arc<str> = topic.name.as_str().into();
    for state in &topic.partitions {
        if logs.owns(state.placement) {
            let partition = PartitionId { topic: topic.id, index: state.index };
            let identity = || LogIdentity { partition, topic: topic.name.clone(), placement: state.placement };
            replicas.handle_state(partition, &name, settings, state, || logs.open(identity(), settings));
        }
    }
}
