//! The broker's view of the cluster: an immutable snapshot that the control plane hands to every shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_wire::client::BrokerInfo;
use millrace_wire::{BrokerId, ClusterId, Endpoint, PartitionId, PartitionState, Revision, TopicId, TopicState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LiveBroker {
    pub info: BrokerInfo,
    pub peer: Endpoint,
}

/// Topics are shared between snapshots, so an update copies only the ones that it changes.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub cluster_id: ClusterId,
    /// The quorum revision that the controller had reached. Zero until one has been heard from.
    pub revision: Revision,
    pub controller: Option<BrokerId>,
    pub brokers: BTreeMap<BrokerId, LiveBroker>,
    /// Each topic's partitions are complete and in index order.
    pub topics: BTreeMap<TopicId, Arc<TopicState>>,
    pub topic_ids: BTreeMap<String, TopicId>,
}

impl Metadata {
    pub fn topic_named(&self, name: &str) -> Option<&Arc<TopicState>> {
        self.topics.get(self.topic_ids.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<&PartitionState> {
        self.topics.get(&id.topic)?.partitions.get(usize::try_from(id.index).ok()?)
    }
}
