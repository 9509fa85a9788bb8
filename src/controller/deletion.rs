//! Deleting a topic. One write frees its name, and leaves a record for each broker of the replicas that it must remove.

use std::collections::BTreeMap;

use millrace_wire::{ErrorCode, PartitionId, Refusal, TopicId};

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
        // The new record takes over from that of a replica which was moved away and back.
        let replicas = partitions.iter().map(|&(index, _)| PartitionId { topic: id, index });
        let on_record = replicas.filter(|&replica| cluster.removals.is_on_record(broker, replica));
        write.ops.extend(on_record.map(|replica| nodes::delete(nodes::removal_path(replica, broker))));
        let path = format!("{}/{name}/{id}/{broker}", nodes::DELETE_TOPICS);
        write.ops.push(nodes::create(path, &RemovalNode { broker, topic_id: id, partitions }));
    }
    write.summaries.push(format!("deleted the topic {name}"));
    Ok(write)
}
