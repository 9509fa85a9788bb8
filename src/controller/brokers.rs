//! The brokers, as the quorum's tree has them.

use std::collections::BTreeMap;

use millrace_wire::controller::{BrokerAddresses, NamedEndpoint};
use millrace_wire::{BrokerEpoch, BrokerId, PartitionId, Revision};

use super::election::Standing;
use super::isr::Life;
use super::nodes::{self, AdmittedNode, BadNode, BrokerNode};
use super::placement::Host;
use crate::quorum::Tree;

pub struct Broker {
    pub epoch: BrokerEpoch,
    pub node: BrokerNode,
    /// Every partition state has taken account of this registration. Until then the broker counts as down.
    pub admitted: bool,
    /// It is back with another data directory, so all its replicas are lossy.
    new_directory: bool,
}

#[derive(Default)]
pub struct Brokers {
    pub registered: BTreeMap<BrokerId, Broker>,
    /// Every broker that has ever been live.
    known: BTreeMap<BrokerId, AdmittedNode>,
}

impl Brokers {
    pub fn read(tree: &Tree) -> Result<Self, BadNode> {
        let known: BTreeMap<_, AdmittedNode> = nodes::read_by_broker(tree, nodes::ADMITTED)?;
        let mut registered = BTreeMap::new();
        for (id, node) in nodes::read_by_broker::<BrokerNode>(tree, nodes::BROKER_IDS)? {
            let Some(stored) = tree.get(&nodes::child(nodes::BROKER_IDS, id)) else { continue };
            let (epoch, last) = (BrokerEpoch(stored.created.0), known.get(&id));
            let admitted = last.is_some_and(|last| last.broker_epoch == epoch);
            let new_directory = last.is_none_or(|last| last.directory != node.directory);
            registered.insert(id, Broker { epoch, node, admitted, new_directory });
        }
        Ok(Self { registered, known })
    }

    pub fn live(&self) -> impl Iterator<Item = (BrokerId, &Broker)> {
        self.registered.iter().filter(|(_, broker)| broker.admitted).map(|(id, broker)| (*id, broker))
    }

    pub fn is_live(&self, id: BrokerId) -> bool {
        self.registered.get(&id).is_some_and(|broker| broker.admitted)
    }

    pub fn is_known(&self, id: BrokerId) -> bool {
        self.known.contains_key(&id)
    }

    /// Whether the broker held partitions when it was last live.
    pub fn holds_partitions(&self, id: BrokerId) -> bool {
        self.known.get(&id).is_some_and(|last| last.holds_partitions)
    }

    /// The brokers that take new partitions, by id.
    pub fn hosts(&self) -> Vec<Host<'_>> {
        let hosts = self.live().filter(|(_, broker)| broker.node.holds_partitions && !broker.node.shutting_down);
        hosts.map(|(id, broker)| Host { id, rack: broker.node.rack.as_deref() }).collect()
    }

    pub fn standing(&self, id: BrokerId, partition: PartitionId) -> Standing {
        match self.registered.get(&id) {
            Some(broker) if broker.admitted && broker.node.shutting_down => Standing::Stopping,
            Some(broker) if broker.admitted => Standing::Live,
            Some(broker) if broker.new_directory || broker.node.reports_lossy(partition) => Standing::Lossy,
            _ => Standing::Down,
        }
    }

    /// `revision` is that of the tree from which these brokers were read.
    pub fn life(&self, id: BrokerId, epoch: BrokerEpoch, revision: Revision) -> Life {
        match self.registered.get(&id).filter(|broker| broker.epoch == epoch) {
            Some(broker) if broker.node.shutting_down => Life::Over,
            Some(broker) if broker.admitted => Life::Current,
            None if epoch.0 <= revision.0 => Life::Over,
            _ => Life::Unknown,
        }
    }

    pub fn addresses(&self) -> Vec<BrokerAddresses> {
        let describe = |(id, Broker { node, .. }): (_, &Broker)| BrokerAddresses {
            id,
            listeners: node
                .listeners
                .clone()
                .into_iter()
                .map(|(name, endpoint)| NamedEndpoint { name, endpoint })
                .collect(),
            peer: node.peer.clone(),
            rack: node.rack.clone(),
            shards: node.shards,
            holds_partitions: node.holds_partitions,
            shutting_down: node.shutting_down,
        };
        self.live().map(describe).collect()
    }
}
