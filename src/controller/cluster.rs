//! The controller's picture of the cluster. It changes only by reading the quorum's tree, at first and afterwards.

use std::collections::BTreeMap;

use millrace_wire::controller::{BrokerAddresses, NamedEndpoint, PlacedPartition};
use millrace_wire::{
    BrokerEpoch, BrokerId, PartitionId, PartitionState, Placement, Revision, Setting, TopicId, TopicState,
};

use super::election::{Rules, Standing};
use super::isr::Life;
use super::nodes::{self, AdmittedNode, Assignment, BadNode, BrokerNode, ConfigNode, StateNode, TopicNode};
use super::phases::{PartitionPhase, Phase, ReplicaPhase};
use crate::config::TopicSettings;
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
pub struct Brokers(pub BTreeMap<BrokerId, Broker>);

impl Brokers {
    pub fn read(tree: &Tree) -> Result<Self, BadNode> {
        let mut brokers = BTreeMap::new();
        for id in tree.children(nodes::BROKER_IDS).into_iter().filter_map(|name| name.parse().ok().map(BrokerId)) {
            let path = nodes::child(nodes::BROKER_IDS, id);
            let (Some(stored), Some(node)) = (tree.get(&path), nodes::read::<BrokerNode>(tree, &path)?) else {
                continue;
            };
            let epoch = BrokerEpoch(stored.created.0);
            let last: Option<AdmittedNode> = nodes::read(tree, &nodes::child(nodes::ADMITTED, id))?;
            let admitted = last.as_ref().is_some_and(|last| last.broker_epoch == epoch);
            let new_directory = last.is_none_or(|last| last.directory != node.directory);
            brokers.insert(id, Broker { epoch, node, admitted, new_directory });
        }
        Ok(Self(brokers))
    }

    pub fn live(&self) -> impl Iterator<Item = (BrokerId, &Broker)> {
        self.0.iter().filter(|(_, broker)| broker.admitted).map(|(id, broker)| (*id, broker))
    }

    pub fn is_live(&self, id: BrokerId) -> bool {
        self.0.get(&id).is_some_and(|broker| broker.admitted)
    }

    pub fn standing(&self, id: BrokerId, partition: PartitionId) -> Standing {
        match self.0.get(&id) {
            Some(broker) if broker.admitted => Standing::Live,
            Some(broker) if broker.new_directory || broker.node.reports_lossy(partition) => Standing::Lossy,
            _ => Standing::Down,
        }
    }

    /// `revision` is that of the tree from which these brokers were read.
    pub fn life(&self, id: BrokerId, epoch: BrokerEpoch, revision: Revision) -> Life {
        match self.0.get(&id).filter(|broker| broker.epoch == epoch) {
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
            holds_partitions: true,
            shutting_down: false,
        };
        self.live().map(describe).collect()
    }
}

pub struct Partition {
    pub replicas: Vec<BrokerId>,
    placement: Placement,
    min_isr: usize,
    /// None while the partition is new.
    pub state: Option<StateNode>,
    pub phase: PartitionPhase,
    /// One for each of `replicas`.
    pub replica_phases: Vec<ReplicaPhase>,
}

impl Partition {
    fn new(Assignment { replicas, placement }: Assignment, settings: &TopicSettings) -> Self {
        let (mut phase, mut replica_phase) = (PartitionPhase::NonExistent, ReplicaPhase::NonExistent);
        phase.advance(PartitionPhase::New);
        replica_phase.advance(ReplicaPhase::New);
        let (min_isr, replica_phases) = (settings.min_isr(replicas.len()), vec![replica_phase; replicas.len()]);
        Self { replicas, placement, min_isr, state: None, phase, replica_phases }
    }

    pub fn rules(&self) -> Rules<'_> {
        Rules { replicas: &self.replicas, min_isr: self.min_isr }
    }

    pub fn replicas_in(&self, phase: ReplicaPhase) -> impl Iterator<Item = BrokerId> {
        self.replicas.iter().zip(&self.replica_phases).filter(move |(_, its)| **its == phase).map(|(id, _)| *id)
    }

    pub fn has_replica(&self, broker: BrokerId, phase: ReplicaPhase) -> bool {
        self.replicas_in(phase).any(|id| id == broker)
    }

    /// Moves each replica to the phase that its broker's liveness calls for.
    pub fn follow_brokers(&mut self, brokers: &Brokers, deleting: bool) {
        use ReplicaPhase::*;
        for (&id, phase) in self.replicas.iter().zip(&mut self.replica_phases) {
            if deleting && matches!(phase, New | Online) {
                phase.advance(Offline);
            }
            phase.advance(match (deleting, brokers.is_live(id)) {
                _ if *phase == DeletionSuccessful => continue,
                (false, true) => Online,
                (false, false) => Offline,
                (true, true) => DeletionStarted,
                (true, false) => DeletionIneligible,
            });
        }
    }

    pub fn placed(&self, partition: PartitionId) -> PlacedPartition {
        PlacedPartition { partition, placement: self.placement }
    }

    pub fn describe(&self, index: i32) -> Option<PartitionState> {
        let StateNode { leader, isr, elr, min_isr, leader_epoch, partition_epoch, .. } = self.state.clone()?;
        let (placement, replicas) = (self.placement, self.replicas.clone());
        Some(PartitionState {
            index,
            placement,
            leader,
            leader_epoch,
            partition_epoch,
            replicas,
            isr,
            elr,
            min_isr,
            ..Default::default()
        })
    }
}

pub struct Topic {
    pub name: String,
    pub id: TopicId,
    pub request: u64,
    settings: Vec<Setting>,
    pub partitions: Vec<Partition>,
    pub deleting: bool,
    /// How many partitions have no state yet.
    new_partitions: usize,
}

impl Topic {
    fn read(tree: &Tree, name: &str, node: TopicNode, defaults: &TopicSettings) -> Result<Self, BadNode> {
        let path = nodes::child(nodes::TOPIC_CONFIGS, name);
        let settings = nodes::read::<ConfigNode>(tree, &path)?.unwrap_or_default().config;
        let settings: Vec<_> = settings.into_iter().map(|(name, value)| Setting { name, value }).collect();
        let effective = defaults.with(&settings).map_err(|refusal| BadNode { path, cause: refusal.message })?;
        let mut topic = Self {
            name: name.to_owned(),
            id: node.topic_id,
            request: node.request,
            settings,
            new_partitions: node.partitions.len(),
            partitions: node.partitions.into_iter().map(|assignment| Partition::new(assignment, &effective)).collect(),
            deleting: false,
        };
        topic.partition_ids().try_for_each(|id| topic.read_state(tree, id.index))?;
        Ok(topic)
    }

    pub fn read_state(&mut self, tree: &Tree, index: i32) -> Result<(), BadNode> {
        let partition = self.partitions.get_mut(index as usize).filter(|_| !self.deleting);
        let (Some(partition), Some(state)) = (partition, nodes::read(tree, &nodes::state_path(&self.name, index))?)
        else {
            return Ok(());
        };
        partition.phase.advance(PartitionPhase::of(&state));
        if partition.state.replace(state).is_none() {
            self.new_partitions -= 1;
        }
        Ok(())
    }

    /// Brokers hear of a topic from when all its partitions have a state until its deletion begins.
    pub fn is_public(&self) -> bool {
        self.new_partitions == 0 && !self.deleting
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> + use<> {
        let topic = self.id;
        (0..self.partitions.len() as i32).map(move |index| PartitionId { topic, index })
    }

    pub fn describe(&self, partitions: Vec<PartitionState>) -> TopicState {
        TopicState { name: self.name.clone(), id: self.id, settings: self.settings.clone(), partitions }
    }
}

#[derive(Default)]
pub struct Topics {
    pub by_id: BTreeMap<TopicId, Topic>,
    ids: BTreeMap<String, TopicId>,
}

impl Topics {
    /// Brings one topic's existence and deletion mark up to date. Returns it if it exists.
    pub fn read(&mut self, tree: &Tree, name: &str, defaults: &TopicSettings) -> Result<Option<&Topic>, BadNode> {
        let node: Option<TopicNode> = nodes::read(tree, &nodes::child(nodes::TOPICS, name))?;
        let known = self.ids.remove(name).and_then(|id| self.by_id.remove(&id));
        let Some(node) = node else { return Ok(None) };
        let mut topic = match known.filter(|known| known.id == node.topic_id) {
            Some(known) => known,
            None => Topic::read(tree, name, node, defaults)?,
        };
        topic.deleting = tree.get(&nodes::child(nodes::DELETE_TOPICS, name)).is_some();
        self.ids.insert(name.to_owned(), topic.id);
        Ok(Some(self.by_id.entry(topic.id).or_insert(topic)))
    }

    pub fn named(&self, name: &str) -> Option<&Topic> {
        self.by_id.get(self.ids.get(name)?)
    }

    pub fn named_mut(&mut self, name: &str) -> Option<&mut Topic> {
        self.by_id.get_mut(self.ids.get(name)?)
    }

    pub fn partition(&self, id: PartitionId) -> Option<(&Topic, &Partition)> {
        let topic = self.by_id.get(&id.topic)?;
        Some((topic, topic.partitions.get(id.index as usize)?))
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        self.by_id.values().flat_map(Topic::partition_ids)
    }
}

#[derive(Default)]
pub struct Cluster {
    pub brokers: Brokers,
    pub topics: Topics,
}
