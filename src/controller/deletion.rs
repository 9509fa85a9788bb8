//! Deleting a topic. One write frees its name, and leaves a record for each broker of the replicas that it must remove.

use std::collections::BTreeMap;

use millrace_wire::{ErrorCode, Refusal, TopicId};

use super::cluster::Cluster;
use super::nodes::{self, RemovalNode};
use super::placement::is_internal;
use super::plan::Write;

/// The write is empty if the topic is gone already.
pub fn delete(cluster: &Cluster, id: TopicId) -> Result<Write, Refusal> {
    let Some(topic) = cluster.topics.by_id.get(&id) else { return Ok(Write::default()) };
    let name = &topic.name;
    if !cluster.config.delete_topic_enable {
        let message = format!("cannot delete the topic {name:?}: set delete.topic.enable=true on the brokers");
        return Err(ErrorCode::TOPIC_DELETION_DISABLED.because(message));
    }
    if is_internal(name) {
        let message = format!("cannot delete the topic {name:?}: the brokers keep their own state in it");
        return Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(message));
    }

    let mut held = BTreeMap::<_, Vec<_>>::new();
    for (partition, index) in topic.partitions.iter().zip(0..) {
        partition
            .replicas
            .iter()
            .for_each(|&broker| held.entry(broker).or_default().push((index, partition.placement)));
    }
    let mut write = Write::default();
    let parents = [nodes::TOPICS, nodes::TOPIC_CONFIGS, nodes::REASSIGNMENTS];
    write.ops.extend(parents.map(|parent| nodes::delete(nodes::child(parent, name))));
    for (broker, partitions) in held {
        let path = format!("{}/{name}/{id}/{broker}", nodes::DELETE_TOPICS);
        write.ops.push(nodes::create(path, &RemovalNode { broker, topic_id: id, partitions }));
    }
    write.summaries.push(format!("deleted the topic {name}"));
    Ok(write)
}
