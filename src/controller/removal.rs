//! Replicas whose files must go, because their topic was deleted or they were moved away.
//!
//! Only such a record ever makes a broker remove data. That the tree does not know a replica is no reason to.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use millrace_wire::controller::PlacedPartition;
use millrace_wire::{BrokerId, PartitionId, Placement, Revision, TopicId};

use super::brokers::Brokers;
use super::nodes::{self, BadNode, RemovalNode};
use super::phases::{Phase, ReplicaPhase};
use crate::quorum::Tree;

/// One node: some replicas of one topic on one broker.
struct Removal {
    broker: BrokerId,
    created: Revision,
    named: Vec<PartitionId>,
    left: BTreeSet<PartitionId>,
    phase: ReplicaPhase,
}

impl Removal {
    fn follow(&mut self, brokers: &Brokers) {
        use ReplicaPhase::*;
        if self.phase != DeletionSuccessful {
            self.phase.advance(if brokers.is_live(self.broker) { DeletionStarted } else { DeletionIneligible });
        }
    }
}

#[derive(Default)]
pub struct Removals {
    by_path: BTreeMap<Arc<str>, Removal>,
    owed: BTreeMap<(BrokerId, PartitionId), (Placement, Arc<str>)>,
    /// Nodes that have served their purpose.
    finished: BTreeSet<Arc<str>>,
}

impl Removals {
    /// Returns the broker and its replicas, if there is such a node.
    pub fn read(
        &mut self,
        tree: &Tree,
        path: &str,
        brokers: &Brokers,
    ) -> Result<Option<(BrokerId, BTreeSet<PartitionId>)>, BadNode> {
        self.finished.remove(path);
        if let Some(old) = self.by_path.remove(path) {
            for id in old.left {
                // A later node may have taken the replica over.
                if self.owed.get(&(old.broker, id)).is_some_and(|(_, by)| **by == *path) {
                    self.owed.remove(&(old.broker, id));
                }
            }
        }
        let (Some(stored), Some(node)) = (tree.get(path), nodes::read(tree, path)?) else { return Ok(None) };
        let (RemovalNode { broker, topic_id: topic, partitions }, path) = (node, Arc::<str>::from(path));
        let mut left = BTreeSet::new();
        for (index, placement) in partitions {
            left.insert(PartitionId { topic, index });
            self.owed.insert((broker, PartitionId { topic, index }), (placement, path.clone()));
        }
        let named = left.iter().copied().collect();
        let mut removal =
            Removal { broker, created: stored.created, named, left: left.clone(), phase: ReplicaPhase::Offline };
        removal.follow(brokers);
        self.by_path.insert(path, removal);
        Ok(Some((broker, left)))
    }

    pub fn follow_brokers(&mut self, brokers: &Brokers) {
        self.by_path.values_mut().for_each(|removal| removal.follow(brokers));
    }

    /// `known` is the revision of the broker's metadata. An answer from before the node is about an earlier removal.
    pub fn handle_removed(&mut self, broker: BrokerId, id: PartitionId, known: Revision) {
        let Some((_, path)) = self.owed.get(&(broker, id)) else { return };
        let Some(removal) = self.by_path.get_mut(path) else { return };
        if removal.phase == ReplicaPhase::DeletionStarted && removal.created <= known {
            removal.left.remove(&id);
            if removal.left.is_empty() && removal.phase.advance(ReplicaPhase::DeletionSuccessful) {
                self.finished.insert(path.clone());
            }
            self.owed.remove(&(broker, id));
        }
    }

    pub fn owed(&self, broker: BrokerId, partition: PartitionId) -> Option<PlacedPartition> {
        self.owed.get(&(broker, partition)).map(|&(placement, _)| PlacedPartition { partition, placement })
    }

    /// Whether the broker was moved away from the partition, and some controller may yet ask it to remove its log.
    pub fn is_on_record(&self, broker: BrokerId, partition: PartitionId) -> bool {
        !self.by_path.is_empty() && self.by_path.contains_key(nodes::removal_path(partition, broker).as_str())
    }

    pub fn owed_by(&self, broker: BrokerId) -> impl Iterator<Item = PartitionId> {
        let first = PartitionId { topic: TopicId::NONE, index: i32::MIN };
        self.owed.range((broker, first)..).map_while(move |(&(by, id), _)| (by == broker).then_some(id))
    }

    /// The broker and the replicas that a node named when it was last read.
    pub fn named_by(&self, path: &str) -> Option<(BrokerId, Vec<PartitionId>)> {
        self.by_path.get(path).map(|removal| (removal.broker, removal.named.clone()))
    }

    /// The paths of the nodes to delete.
    pub fn finished(&self) -> impl Iterator<Item = &str> {
        self.finished.iter().map(|path| &**path)
    }
}
