//! Makes a salvaged tree safe to start from. It may be older than the brokers' logs by any amount, so no ISR in it is
//! believed, and every counter jumps past what the lost quorum can have handed out.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::txn::TRANSACTIONS_TOPIC;
use millrace_wire::{
    BrokerId, ControllerEpoch, DirectoryId, LeaderEpoch, PartitionEpoch, PartitionId, Placement, TopicId,
};

use super::creation::MAX_TOPIC_PARTITIONS;
use super::election::Rules;
use super::nodes::{
    self, AdmittedNode, Assignment, BadNode, ConfigNode, CountNode, EpochNode, RemovalNode, StateNode, TopicNode,
};
use super::placement::is_internal;
use crate::quorum::{Op, Tree};

/// Epochs have 31 bits, so this allows for 2,000 recoveries.
const EPOCH_JUMP: i32 = 1_000_000;

/// A replica in the survivor's directory.
#[derive(Clone, Debug)]
pub struct Held {
    pub topic: String,
    pub placement: Placement,
    pub last_epoch: LeaderEpoch,
}

pub struct Disaster {
    pub survivor: BrokerId,
    pub held: BTreeMap<PartitionId, Held>,
    pub directory: DirectoryId,
    /// The survivor's replicas that may lack records which they once stored.
    pub lossy: BTreeSet<PartitionId>,
    /// Brokers that no election is to wait for.
    pub lost: BTreeSet<BrokerId>,
    /// Beyond any that has been used. A second producer with an old id would have its records taken for repeats.
    pub first_producer_id: u64,
    /// For `__consumer_offsets`, if the tree does not know it.
    pub offsets_partitions: i32,
    /// Likewise for `__transaction_state`.
    pub transaction_partitions: i32,
}

/// What the operator must know. Partitions are named `topic-index`.
#[derive(Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct Outlook {
    pub partitions: usize,
    /// Each of these must start before the partitions that it holds get a leader.
    pub awaited: BTreeSet<BrokerId>,
    /// No remaining replica of these is known to hold every committed record.
    pub doubtful: Vec<String>,
    /// Every replica of these is lost. They stay assigned as they were.
    pub gone: Vec<String>,
    /// Topics that only the survivor's directory knew.
    pub adopted: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Unrecoverable {
    #[error(transparent)]
    Node(#[from] BadNode),
    #[error("the data directory holds two topics named {0:?}: move the partitions of one of them away")]
    Namesakes(String),
    #[error("the data directory holds {0}, but no topic has such a partition: move it away")]
    BadIndex(String),
}

impl Disaster {
    /// The write that turns `tree` into the new quorum's.
    pub fn recover(&self, tree: &Tree) -> Result<(Vec<Op>, Outlook), Unrecoverable> {
        // A move on record may have been undone since, and would then delete a good copy.
        let unfinished = [nodes::REASSIGNMENTS, nodes::PREFERRED_ELECTION, nodes::UNCLEAN_ELECTION];
        let mut ops = Vec::from(unfinished.map(|path| nodes::delete(path.to_owned())));
        let mut outlook = Outlook::default();
        let mut topics = BTreeMap::new();
        for name in tree.children(nodes::TOPICS) {
            let node: Option<TopicNode> = nodes::read(tree, &nodes::child(nodes::TOPICS, name))?;
            topics.extend(node.map(|node| (name.to_owned(), node)));
        }
        // So may a removal, unless its topic has been deleted too.
        let existing = topics.values().map(|topic| nodes::child(nodes::DELETE_REPLICAS, topic.topic_id));
        ops.extend(existing.map(nodes::delete));
        for (name, topic_id) in self.unknown_topics(tree, &topics)? {
            // Its settings are unknown, and the defaults might expire or compact what was meant to be kept.
            let policy = if is_internal(&name) { "compact" } else { "delete" };
            let keep = [("cleanup.policy", policy), ("retention.ms", "-1"), ("retention.bytes", "-1")];
            let config = keep.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
            ops.push(nodes::set(nodes::child(nodes::TOPIC_CONFIGS, &name), &ConfigNode { config }));
            ops.push(nodes::delete(nodes::child(nodes::TOPICS, &name)));
            topics.insert(name.clone(), TopicNode { topic_id, request: 0, partitions: Vec::new() });
            outlook.adopted.push(name);
        }

        let admitted: Option<AdmittedNode> = nodes::read(tree, &nodes::child(nodes::ADMITTED, self.survivor))?;
        let is_emptied = admitted.is_some_and(|last| last.directory != self.directory);
        let mut states = Vec::new();
        for (name, mut topic) in topics {
            let known = topic.partitions.len();
            self.add_unknown_partitions(&name, &mut topic)?;
            for (index, assignment) in topic.partitions.iter_mut().enumerate() {
                let id = PartitionId { topic: topic.topic_id, index: index as i32 };
                let path = nodes::state_path(&name, id.index);
                let stored = if index < known { nodes::read(tree, &path)? } else { None };
                let old = stored.unwrap_or_else(|| {
                    let unborn = Rules { replicas: &assignment.replicas, min_isr: 1 }.unborn();
                    if index < known { unborn } else { StateNode { isr: Vec::new(), ..unborn } }
                });
                let is_lossy = |broker| broker == self.survivor && (is_emptied || self.lossy.contains(&id));
                let remaining = self.remaining(id, &old);
                if remaining.is_empty() {
                    outlook.gone.push(format!("{name}-{index}"));
                } else if !remaining.iter().any(|&broker| old.is_electable(broker) && !is_lossy(broker)) {
                    outlook.doubtful.push(format!("{name}-{index}"));
                }
                outlook.awaited.extend(remaining.iter().filter(|it| **it != self.survivor));
                assignment.replicas = if remaining.is_empty() { old.replicas.clone() } else { remaining };
                states.push((path, assignment.replicas.clone(), old));
            }
            ops.push(nodes::set(nodes::child(nodes::TOPICS, &name), &topic));
        }

        let in_logs = self.held.values().map(|held| held.last_epoch);
        let highest = states.iter().map(|(_, _, old)| old.leader_epoch).chain(in_logs).max().unwrap_or_default();
        let controller_epoch = ControllerEpoch(nodes::controller_epoch(tree)?.0.saturating_add(EPOCH_JUMP));
        outlook.partitions = states.len();
        for (path, replicas, old) in states {
            // With neither an ISR nor an ELR, the controller compares the logs of all the replicas.
            let state = StateNode {
                isr: Vec::new(),
                leader_epoch: LeaderEpoch(highest.0.saturating_add(EPOCH_JUMP)),
                partition_epoch: PartitionEpoch(old.partition_epoch.0.saturating_add(EPOCH_JUMP)),
                controller_epoch,
                ..Rules { replicas: &replicas, min_isr: replicas.len().min(old.min_isr as usize) }.unborn()
            };
            ops.push(nodes::set(path, &state));
        }
        ops.push(nodes::set(nodes::CONTROLLER_EPOCH.to_owned(), &EpochNode { controller_epoch }));
        ops.push(nodes::set(nodes::PRODUCER_IDS.to_owned(), &CountNode { count: self.first_producer_id }));
        Ok((ops, outlook))
    }

    /// Those made after the tree was saved. Any that it has seen deleted is still on record, until its files are gone.
    fn unknown_topics(
        &self,
        tree: &Tree,
        topics: &BTreeMap<String, TopicNode>,
    ) -> Result<BTreeMap<String, TopicId>, Unrecoverable> {
        let mut known: BTreeSet<_> = topics.values().map(|topic| topic.topic_id).collect();
        for (path, _) in tree.subtree(nodes::DELETE_TOPICS).chain(tree.subtree(nodes::DELETE_REPLICAS)) {
            known.extend(nodes::read::<RemovalNode>(tree, path)?.map(|removal| removal.topic_id));
        }
        let mut unknown = BTreeMap::new();
        for (id, held) in self.held.iter().filter(|(id, _)| !known.contains(&id.topic)) {
            if unknown.insert(held.topic.clone(), id.topic).is_some_and(|other| other != id.topic) {
                return Err(Unrecoverable::Namesakes(held.topic.clone()));
            }
        }
        Ok(unknown)
    }

    /// A partition that never had a record has no files, so the count is only the least that fits.
    fn add_unknown_partitions(&self, name: &str, topic: &mut TopicNode) -> Result<(), Unrecoverable> {
        let id = |index| PartitionId { topic: topic.topic_id, index };
        let Some((last, held)) = self.held.range(id(0)..=id(i32::MAX)).next_back() else { return Ok(()) };
        if last.index >= MAX_TOPIC_PARTITIONS {
            return Err(Unrecoverable::BadIndex(format!("{name}-{}", last.index)));
        }
        let configured = if name == TRANSACTIONS_TOPIC { self.transaction_partitions } else { self.offsets_partitions };
        let least = if is_internal(name) && topic.partitions.is_empty() { configured } else { 0 };
        for index in topic.partitions.len() as i32..least.max(last.index + 1) {
            let count = held.placement.count.saturating_add_signed((index - last.index).into());
            let placement = self.held.get(&id(index)).map_or(Placement { count, ..held.placement }, |it| it.placement);
            topic.partitions.push(Assignment { replicas: vec![self.survivor], placement });
        }
        Ok(())
    }

    fn remaining(&self, id: PartitionId, old: &StateNode) -> Vec<BrokerId> {
        let mut replicas: Vec<_> = old.replicas.iter().copied().filter(|it| !self.lost.contains(it)).collect();
        if self.held.contains_key(&id) && !replicas.contains(&self.survivor) {
            replicas.push(self.survivor);
        }
        replicas
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::{ClusterId, Revision};

    use super::*;
    use crate::controller::election::tests::{ids, state};
    use crate::quorum::{Salvage, Stored};

    fn apply(salvage: Salvage, ops: Vec<Op>) -> Salvage {
        let mut stored = Stored::new(0);
        stored.apply(salvage.refound(Default::default(), 1, (1, Revision(1)), ops).unwrap()).unwrap();
        Salvage::from_stored(stored).unwrap()
    }

    /// The topic `a`, with the id 1, and each partition's replicas and ISR.
    fn saved(partitions: &[(&[i32], &[i32])], mut ops: Vec<Op>) -> Salvage {
        let mut topic = TopicNode { topic_id: TopicId(1), request: 0, partitions: Vec::new() };
        for ((replicas, isr), index) in partitions.iter().zip(0..) {
            topic.partitions.push(Assignment { replicas: ids(replicas), placement: Placement::default() });
            let state = StateNode { replicas: ids(replicas), ..state(isr[0], isr, &[]) };
            ops.push(nodes::set(nodes::state_path("a", index), &state));
        }
        ops.push(nodes::set(nodes::child(nodes::TOPICS, "a"), &topic));
        apply(Salvage::nothing(ClusterId(1)), ops)
    }

    /// Broker 2 survives with these replicas, and 0 and 1 are lost.
    fn recover(salvage: Salvage, held: &[(&str, u128, i32)]) -> (Tree, Outlook) {
        let held = held.iter().map(|&(name, id, index)| {
            let (placement, last_epoch) = (Placement { count: 40, brokers: 3 }, LeaderEpoch(70));
            (PartitionId { topic: TopicId(id), index }, Held { topic: name.into(), placement, last_epoch })
        });
        let (survivor, held, lost) = (BrokerId(2), held.collect(), ids(&[0, 1]).into_iter().collect());
        let (directory, lossy) = Default::default();
        let disaster = Disaster {
            survivor,
            held,
            lost,
            directory,
            lossy,
            first_producer_id: 9000,
            offsets_partitions: 5,
            transaction_partitions: 5,
        };
        let (ops, outlook) = disaster.recover(salvage.tree()).unwrap();
        (apply(salvage, ops).tree().clone(), outlook)
    }

    fn topic(tree: &Tree, name: &str) -> TopicNode {
        nodes::read(tree, &nodes::child(nodes::TOPICS, name)).unwrap().unwrap()
    }

    #[test]
    fn lost_brokers_leave_every_partition_that_has_another_replica_and_no_isr_is_believed() {
        let partitions: [(&[i32], &[i32]); 5] =
            [(&[0, 1, 2], &[0, 2]), (&[0, 1, 2], &[0, 1]), (&[1, 2, 3], &[1, 3]), (&[0, 1], &[0]), (&[0], &[0])];
        let (tree, outlook) = recover(saved(&partitions, Vec::new()), &[("a", 1, 0), ("a", 1, 4)]);
        let expected: [(&[i32], u32); 5] = [(&[2], 1), (&[2], 1), (&[2, 3], 2), (&[0, 1], 2), (&[2], 1)];
        for (index, (replicas, min_isr)) in expected.into_iter().enumerate() {
            let state: StateNode = nodes::read(&tree, &nodes::state_path("a", index as i32)).unwrap().unwrap();
            assert_eq!((&state.replicas, state.min_isr), (&ids(replicas), min_isr));
            assert_eq!(topic(&tree, "a").partitions[index].replicas, state.replicas);
            assert!(state.leader == BrokerId::NONE && state.has_no_candidate());
            assert_eq!(state.leader_epoch, LeaderEpoch(70 + EPOCH_JUMP));
        }
        assert_eq!((outlook.doubtful.join(" "), outlook.gone.join(" ")), ("a-1 a-4".into(), "a-3".into()));
        assert_eq!(outlook.awaited, [BrokerId(3)].into());
    }

    #[test]
    fn what_is_newer_than_the_tree_is_adopted_and_what_it_deleted_is_not() {
        let removal = |id| RemovalNode { broker: BrokerId(2), topic_id: TopicId(id), partitions: Vec::new() };
        let pending = vec![
            nodes::set(nodes::child(nodes::DELETE_TOPICS, "old/7/2"), &removal(7)),
            nodes::set(nodes::removal_path(PartitionId { topic: TopicId(1), index: 0 }, BrokerId(2)), &removal(1)),
        ];
        let held = [("a", 1, 2), ("new", 5, 1), ("__consumer_offsets", 6, 1), ("old", 7, 0)];
        let (tree, outlook) = recover(saved(&[(&[2], &[2])], pending), &held);
        assert_eq!(outlook.adopted, ["__consumer_offsets", "new"]);
        let counts = tree.children(nodes::TOPICS).into_iter().map(|name| topic(&tree, name).partitions.len());
        assert_eq!(Vec::from_iter(counts), [5, 3, 2]);
        let settings = &tree.get("/config/topics/new").unwrap().value;
        assert!(settings.contains(r#"{"cleanup.policy":"delete","retention.bytes":"-1","retention.ms":"-1"}"#));
        assert_eq!(tree.children("/admin"), ["delete_topics"]);
    }

    #[test]
    fn a_replica_that_was_moved_away_from_a_topic_since_deleted_does_not_displace_its_namesake() {
        let path = nodes::removal_path(PartitionId { topic: TopicId(7), index: 0 }, BrokerId(2));
        let removal = RemovalNode { broker: BrokerId(2), topic_id: TopicId(7), partitions: Vec::new() };
        let pending = vec![nodes::set(path.clone(), &removal)];
        let (tree, outlook) = recover(saved(&[(&[3], &[3])], pending), &[("a", 7, 0)]);
        assert_eq!((topic(&tree, "a").topic_id, outlook.adopted.len()), (TopicId(1), 0));
        assert!(tree.get(&path).is_some());
    }

    #[test]
    fn a_topic_that_was_made_again_replaces_its_namesake_in_the_tree() {
        let (tree, _) = recover(saved(&[(&[2], &[2]), (&[2], &[2])], Vec::new()), &[("a", 8, 0)]);
        assert_eq!(topic(&tree, "a").topic_id, TopicId(8));
        assert_eq!(tree.children("/brokers/topics/a/partitions"), ["0"]);
    }
}
