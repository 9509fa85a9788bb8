//! The controller's picture of the cluster. It changes only by reading the quorum's tree, at first and afterwards.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::controller::PlacedPartition;
use millrace_wire::{
    BrokerId, ErrorCode, PartitionId, PartitionState, Placement, Refusal, Setting, TopicId, TopicState,
};

use super::access::Entries;
use super::brokers::Brokers;
use super::election::Rules;
use super::nodes::{self, Assignment, BadNode, ConfigNode, MoveNode, StateNode, TopicNode};
use super::phases::{PartitionPhase, Phase, ReplicaPhase};
use super::removal::Removals;
use crate::config::{Config, TopicSettings};
use crate::quorum::Tree;

pub struct Partition {
    /// Those of `state`, once there is one.
    pub replicas: Vec<BrokerId>,
    pub placement: Placement,
    /// None while the partition is new.
    pub state: Option<StateNode>,
    pub moving: Option<MoveNode>,
    pub phase: PartitionPhase,
    /// One for each of `replicas`.
    replica_phases: Vec<ReplicaPhase>,
}

impl Partition {
    fn new(Assignment { replicas, placement }: Assignment) -> Self {
        let (mut phase, mut replica_phase) = (PartitionPhase::NonExistent, ReplicaPhase::NonExistent);
        phase.advance(PartitionPhase::New);
        replica_phase.advance(ReplicaPhase::New);
        let replica_phases = vec![replica_phase; replicas.len()];
        Self { replicas, placement, state: None, moving: None, phase, replica_phases }
    }

    /// A move changes the minimum only when it is complete.
    pub fn rules(&self, settings: &TopicSettings) -> Rules<'_> {
        let settled = self.moving.as_ref().map_or(&self.replicas, |moving| &moving.original);
        Rules { replicas: &self.replicas, min_isr: settings.min_isr(settled.len()) }
    }

    /// The replicas that it has once any move is complete.
    pub fn target(&self) -> &[BrokerId] {
        self.moving.as_ref().map_or(&self.replicas, |moving| &moving.target)
    }

    pub fn leader(&self) -> BrokerId {
        self.state.as_ref().map_or(BrokerId::NONE, |state| state.leader)
    }

    pub fn is_led_by_preferred(&self) -> bool {
        self.replicas.first() == Some(&self.leader())
    }

    pub fn online_replicas(&self) -> impl Iterator<Item = BrokerId> {
        let phases = self.replicas.iter().zip(&self.replica_phases);
        phases.filter(|(_, phase)| **phase == ReplicaPhase::Online).map(|(id, _)| *id)
    }

    pub fn is_online_at(&self, broker: BrokerId) -> bool {
        self.online_replicas().any(|id| id == broker)
    }

    /// Moves each replica to the phase that its broker's liveness calls for.
    pub fn follow_brokers(&mut self, brokers: &Brokers) {
        for (&id, phase) in self.replicas.iter().zip(&mut self.replica_phases) {
            phase.advance(if brokers.is_live(id) { ReplicaPhase::Online } else { ReplicaPhase::Offline });
        }
    }

    pub fn placed(&self, partition: PartitionId) -> PlacedPartition {
        PlacedPartition { partition, placement: self.placement }
    }

    pub fn describe(&self, index: i32) -> Option<PartitionState> {
        let StateNode { leader, replicas, adding, removing, isr, elr, min_isr, leader_epoch, partition_epoch, .. } =
            self.state.clone()?;
        Some(PartitionState {
            index,
            placement: self.placement,
            leader,
            leader_epoch,
            partition_epoch,
            replicas,
            isr,
            elr,
            min_isr,
            adding,
            removing,
        })
    }
}

pub struct Topic {
    pub name: String,
    pub id: TopicId,
    request: u64,
    /// As they were given.
    pub settings: Vec<Setting>,
    /// With the defaults filled in.
    pub effective: TopicSettings,
    pub partitions: Vec<Partition>,
    /// How many partitions have no state yet.
    new_partitions: usize,
    /// How many the brokers may hear of. Those that are made together appear together.
    pub public: usize,
    /// How many are moving.
    pub moves: usize,
}

impl Topic {
    pub fn was_made_by(&self, request: u64) -> bool {
        self.request == request
    }

    pub fn read_settings(&mut self, tree: &Tree, defaults: &TopicSettings) -> Result<(), BadNode> {
        let path = nodes::child(nodes::TOPIC_CONFIGS, &self.name);
        self.settings = nodes::read::<ConfigNode>(tree, &path)?.unwrap_or_default().into();
        self.effective = defaults.with(&self.settings).map_err(|refusal| BadNode { path, cause: refusal.message })?;
        Ok(())
    }

    /// Reads a partition's state and its move.
    pub fn read_partition(&mut self, tree: &Tree, index: i32, brokers: &Brokers) -> Result<(), BadNode> {
        let Some(partition) = self.partitions.get_mut(index as usize) else { return Ok(()) };
        let Some(state) = nodes::read::<StateNode>(tree, &nodes::state_path(&self.name, index))? else { return Ok(()) };
        let moving = nodes::read(tree, &nodes::move_path(&self.name, index))?;
        self.moves = self.moves + usize::from(moving.is_some()) - usize::from(partition.moving.is_some());
        partition.moving = moving;
        if partition.replicas != state.replicas {
            partition.replicas.clone_from(&state.replicas);
            partition.replica_phases = vec![ReplicaPhase::New; state.replicas.len()];
        }
        partition.follow_brokers(brokers);
        partition.phase.advance(PartitionPhase::of(&state));
        self.new_partitions -= usize::from(partition.state.replace(state).is_none());
        if self.new_partitions == 0 {
            self.public = self.partitions.len();
        }
        Ok(())
    }

    pub fn is_all_public(&self) -> bool {
        self.public == self.partitions.len()
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> + use<> {
        let topic = self.id;
        (0..self.partitions.len() as i32).map(move |index| PartitionId { topic, index })
    }

    /// The topic's node, as it will be when every move is complete.
    pub fn node(&self) -> TopicNode {
        let assign = |it: &Partition| Assignment { replicas: it.target().to_vec(), placement: it.placement };
        TopicNode { topic_id: self.id, request: self.request, partitions: self.partitions.iter().map(assign).collect() }
    }

    pub fn describe(&self, partitions: Vec<PartitionState>) -> TopicState {
        TopicState { name: self.name.clone(), id: self.id, settings: self.settings.clone(), partitions }
    }
}

#[derive(Default)]
pub struct Topics {
    pub by_id: BTreeMap<TopicId, Topic>,
    ids: BTreeMap<String, TopicId>,
    partition_count: usize,
}

impl Topics {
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

    /// A topic that a client has named.
    pub fn find(&self, name: &str) -> Result<&Topic, Refusal> {
        millrace_wire::common::check_topic_name(name)?;
        let missing = || ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("the topic {name:?} does not exist"));
        self.named(name).ok_or_else(missing)
    }

    pub fn find_partition(&self, name: &str, index: i32) -> Result<(PartitionId, &Partition), Refusal> {
        let topic = self.find(name)?;
        let missing = || {
            let last = topic.partitions.len() - 1;
            let message = format!("the topic {name:?} has the partitions 0 to {last}, and no partition {index}");
            ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(message)
        };
        Ok((PartitionId { topic: topic.id, index }, topic.partitions.get(index as usize).ok_or_else(missing)?))
    }

    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        self.by_id.values().flat_map(|topic| topic.partition_ids().zip(&topic.partitions))
    }

    pub fn partition_ids(&self) -> impl Iterator<Item = PartitionId> {
        self.by_id.values().flat_map(Topic::partition_ids)
    }

    pub fn partition_count(&self) -> usize {
        self.partition_count
    }
}

pub struct Cluster {
    pub brokers: Brokers,
    pub topics: Topics,
    pub removals: Removals,
    /// What was changed at run time, by broker. `BrokerId::NONE` stands for all of them.
    pub settings: BTreeMap<BrokerId, Vec<Setting>>,
    /// The controller's own broker's, as it was started.
    pub base: Config,
    /// With `settings` on top.
    pub config: Config,
    /// While a preferred election is recorded: the brokers that it is for.
    pub preferred_brokers: Option<BTreeSet<BrokerId>>,
    /// The partitions for which an unclean election has been asked.
    pub unclean_wanted: BTreeSet<PartitionId>,
    pub unclean_elections: u64,
    pub access: Entries,
}

impl Cluster {
    pub fn new(base: Config) -> Self {
        Self {
            brokers: Brokers::default(),
            topics: Topics::default(),
            removals: Removals::default(),
            settings: BTreeMap::new(),
            config: base.clone(),
            base,
            preferred_brokers: None,
            unclean_wanted: BTreeSet::new(),
            unclean_elections: 0,
            access: Entries::default(),
        }
    }

    pub fn settings_of(&self, broker: BrokerId) -> &[Setting] {
        self.settings.get(&broker).map_or(&[], Vec::as_slice)
    }

    pub fn read_settings(&mut self, tree: &Tree) -> Result<(), BadNode> {
        let mut stored = nodes::read_by_broker::<ConfigNode>(tree, nodes::BROKER_CONFIGS)?;
        stored.extend(nodes::read(tree, nodes::CLUSTER_CONFIG)?.map(|node| (BrokerId::NONE, node)));
        self.settings = stored.into_iter().map(|(broker, node)| (broker, node.into())).collect();
        let live = self.base.live(self.settings_of(BrokerId::NONE), self.settings_of(self.base.broker_id));
        self.config = live.map_err(|refusal| BadNode { path: "/config".to_owned(), cause: refusal.message })?;
        self.topics.by_id.values_mut().try_for_each(|topic| topic.read_settings(tree, &self.config.topic_defaults))
    }

    /// Brings a topic's existence and its number of partitions up to date. Returns the id of one that has ended.
    pub fn read_topic(&mut self, tree: &Tree, name: &str) -> Result<Option<TopicId>, BadNode> {
        let Self { topics: Topics { by_id, ids, partition_count }, brokers, config, .. } = self;
        let node: Option<TopicNode> = nodes::read(tree, &nodes::child(nodes::TOPICS, name))?;
        let ended = ids.remove(name).filter(|&id| node.as_ref().is_none_or(|node| node.topic_id != id));
        *partition_count -= ended.and_then(|id| by_id.remove(&id)).map_or(0, |topic| topic.partitions.len());
        let Some(TopicNode { topic_id: id, request, partitions }) = node else { return Ok(ended) };

        ids.insert(name.to_owned(), id);
        let topic = by_id.entry(id).or_insert_with(|| Topic {
            name: name.to_owned(),
            id,
            request,
            settings: Vec::new(),
            effective: config.topic_defaults,
            partitions: Vec::new(),
            new_partitions: 0,
            public: 0,
            moves: 0,
        });
        let known = topic.partitions.len();
        if known == 0 {
            topic.read_settings(tree, &config.topic_defaults)?;
        }
        topic.partitions.extend(partitions.into_iter().skip(known).map(Partition::new));
        topic.new_partitions += topic.partitions.len() - known;
        *partition_count += topic.partitions.len() - known;
        topic.partition_ids().skip(known).try_for_each(|id| topic.read_partition(tree, id.index, brokers))?;
        Ok(ended)
    }
}
