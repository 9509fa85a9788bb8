//! The broker's view of the cluster: an immutable snapshot that the control plane hands to every shard.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_wire::client::BrokerInfo;
use millrace_wire::controller::BrokerAddresses;
use millrace_wire::{
    BrokerId, ClusterId, PartitionId, PartitionState, Refusal, Revision, Setting, TopicId, TopicState,
};

use super::access::Access;
use crate::config::Config;

/// Topics are shared between snapshots, so an update copies only the ones that it changes.
#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub cluster_id: ClusterId,
    /// The quorum revision that the controller had reached. Zero until one has been heard from.
    pub revision: Revision,
    pub controller: Option<BrokerId>,
    pub brokers: BTreeMap<BrokerId, BrokerAddresses>,
    /// Each topic's partitions are complete and in index order.
    pub topics: BTreeMap<TopicId, Arc<TopicState>>,
    pub topic_ids: BTreeMap<String, TopicId>,
    /// Settings changed at run time for every broker, and for single ones, which come on top.
    pub cluster_settings: Vec<Setting>,
    pub broker_settings: BTreeMap<BrokerId, Vec<Setting>>,
    pub unclean_elections: u64,
    pub access: Arc<Access>,
}

impl Metadata {
    /// A live broker as the clients of `listener` know it. None if it has no listener of that name.
    pub fn broker_on(&self, id: BrokerId, listener: &str) -> Option<BrokerInfo> {
        let &BrokerAddresses { ref listeners, ref rack, shards, holds_partitions, shutting_down, .. } =
            self.brokers.get(&id)?;
        let endpoint = listeners.iter().find(|known| known.name == listener)?.endpoint.clone();
        Some(BrokerInfo { id, endpoint, rack: rack.clone(), shards, holds_partitions, shutting_down })
    }

    pub fn brokers_on(&self, listener: &str) -> Vec<BrokerInfo> {
        self.brokers.keys().filter_map(|&id| self.broker_on(id, listener)).collect()
    }

    /// A broker's start-up settings, with those that were set at run time on top.
    pub fn live_config(&self, base: &Config) -> Result<Config, Refusal> {
        base.live(&self.cluster_settings, self.broker_settings.get(&base.broker_id).map_or(&[], Vec::as_slice))
    }

    pub fn topic_named(&self, name: &str) -> Option<&Arc<TopicState>> {
        self.topics.get(self.topic_ids.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<&PartitionState> {
        self.topics.get(&id.topic)?.partitions.get(usize::try_from(id.index).ok()?)
    }
}
