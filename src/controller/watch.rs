//! Follows the quorum's tree: each change updates the picture, and marks what must be checked or told.

use millrace_wire::PartitionId;

use super::Controller;
use super::brokers::Brokers;
use super::cluster::Cluster;
use super::nodes::{self, BadNode, CountNode, ElectionNode, Subject};
use super::queue::Queue;
use super::survey::Survey;
use crate::quorum::{Change, Tree};

impl Controller {
    /// Reads the whole tree afresh, and tells every broker everything.
    pub fn load(&mut self, tree: &Tree) -> Result<(), BadNode> {
        self.cluster = Cluster::new(self.cluster.base.clone());
        self.queues.clear();
        self.cluster.read_settings(tree)?;
        tree.children(nodes::TOPICS).into_iter().try_for_each(|name| self.read_topic(tree, name))?;
        let mut removals = tree.subtree(nodes::DELETE_TOPICS).chain(tree.subtree(nodes::DELETE_REPLICAS));
        removals.try_for_each(|(path, _)| self.read_removal(tree, path))?;
        self.read_elections(tree)?;
        tree.subtree(nodes::ACCESS).try_for_each(|(path, _)| self.read_access(tree, path))?;
        self.read_brokers(tree)
    }

    pub fn handle_changes(&mut self, tree: &Tree, changes: &[Change]) -> Result<(), BadNode> {
        let (mut brokers_changed, mut settings_changed) = (false, false);
        for Change { path, .. } in changes {
            match Subject::of(path) {
                Some(Subject::Broker) => brokers_changed = true,
                Some(Subject::Settings) => settings_changed = true,
                Some(Subject::Topic(name)) => self.read_topic(tree, name)?,
                Some(Subject::TopicSettings(name)) => self.read_topic_settings(tree, name)?,
                Some(Subject::Partition(name, index)) => self.read_partition(tree, name, index)?,
                Some(Subject::Removal) => self.read_removal(tree, path)?,
                Some(Subject::Elections) => self.read_elections(tree)?,
                Some(Subject::Access) => self.read_access(tree, path)?,
                None => {}
            }
        }
        if settings_changed {
            self.cluster.read_settings(tree)?;
            self.queues.values_mut().for_each(Queue::tell_cluster);
            self.check_everything();
        }
        if brokers_changed { self.read_brokers(tree) } else { Ok(()) }
    }

    pub(super) fn check_everything(&mut self) {
        self.unchecked = self.cluster.topics.partition_ids().collect();
        self.survey = Survey::starting_at(self.next_sequence);
        self.settling = true;
    }

    fn read_brokers(&mut self, tree: &Tree) -> Result<(), BadNode> {
        let brokers = Brokers::read(tree)?;
        self.queues.retain(|id, queue| {
            let same_life = brokers.registered.get(id).is_some_and(|broker| broker.epoch == queue.broker_epoch);
            if !same_life {
                tracing::info!("broker {id} is down: its session has ended");
            }
            same_life
        });
        for (id, broker) in brokers.live() {
            self.queues.entry(id).or_insert_with(|| Queue::new(id, broker.epoch)).tell_cluster();
        }
        self.cluster.removals.follow_brokers(&brokers);
        self.cluster.brokers = brokers;
        self.check_everything();
        Ok(())
    }

    fn read_topic(&mut self, tree: &Tree, name: &str) -> Result<(), BadNode> {
        let known = self.cluster.topics.named(name).map_or(0, |topic| topic.public);
        let ended = self.cluster.read_topic(tree, name)?;
        if let Some(id) = ended {
            self.survey.close_topic(id);
            self.queues.values_mut().for_each(|queue| queue.tell_deleted(id));
        }
        if let Some(topic) = self.cluster.topics.named(name) {
            let new = || topic.partition_ids().skip(if ended.is_some() { 0 } else { known });
            self.unchecked.extend(new());
            self.queues.values_mut().for_each(|queue| queue.tell_partitions(new().filter(|_| topic.is_all_public())));
        }
        Ok(())
    }

    fn read_topic_settings(&mut self, tree: &Tree, name: &str) -> Result<(), BadNode> {
        let Some(topic) = self.cluster.topics.named_mut(name) else { return Ok(()) };
        topic.read_settings(tree, &self.cluster.config.topic_defaults)?;
        self.unchecked.extend(topic.partition_ids());
        self.queues.values_mut().for_each(|queue| queue.tell_partitions(topic.partition_ids().take(topic.public)));
        Ok(())
    }

    fn read_partition(&mut self, tree: &Tree, name: &str, index: i32) -> Result<(), BadNode> {
        let Some(topic) = self.cluster.topics.named_mut(name) else { return Ok(()) };
        let (id, was_public) = (PartitionId { topic: topic.id, index }, topic.public);
        topic.read_partition(tree, index, &self.cluster.brokers)?;
        self.unchecked.insert(id);
        let told =
            if (index as usize) < was_public { index..index + 1 } else { was_public as i32..topic.public as i32 };
        for queue in self.queues.values_mut() {
            queue.tell_partitions(told.clone().map(|index| PartitionId { index, ..id }));
        }
        Ok(())
    }

    fn read_removal(&mut self, tree: &Tree, path: &str) -> Result<(), BadNode> {
        let before = self.cluster.removals.named_by(path);
        if let Some((broker, partitions)) = self.cluster.removals.read(tree, path, &self.cluster.brokers)? {
            self.queues.entry(broker).and_modify(|queue| queue.tell_to_remove(partitions));
        } else if let Some((broker, partitions)) = before {
            let topics = &self.cluster.topics;
            let is_back = |&id: &PartitionId| topics.partition(id).is_some_and(|(_, it)| it.replicas.contains(&broker));
            self.queues.entry(broker).and_modify(|queue| queue.tell_partitions(partitions.into_iter().filter(is_back)));
        }
        Ok(())
    }

    fn read_access(&mut self, tree: &Tree, path: &str) -> Result<(), BadNode> {
        if let Some(edit) = self.cluster.access.read(tree, path)? {
            self.queues.values_mut().for_each(|queue| queue.tell_access(path, edit.clone()));
        }
        Ok(())
    }

    pub(super) fn read_elections(&mut self, tree: &Tree) -> Result<(), BadNode> {
        let wanted = |path| nodes::read(tree, path).map(|node| node.map(ElectionNode::ids));
        let preferred = wanted(nodes::PREFERRED_ELECTION)?;
        let broker = |&id: &PartitionId| self.cluster.topics.partition(id)?.1.replicas.first().copied();
        self.cluster.preferred_brokers = preferred.as_ref().map(|ids| ids.iter().filter_map(broker).collect());
        self.preferring.extend(preferred.into_iter().flatten());
        self.cluster.unclean_wanted = wanted(nodes::UNCLEAN_ELECTION)?.unwrap_or_default();
        self.unchecked.extend(self.preferring.iter().chain(&self.cluster.unclean_wanted));
        self.cluster.unclean_elections =
            nodes::read::<CountNode>(tree, nodes::UNCLEAN_COUNT)?.unwrap_or_default().count;
        Ok(())
    }
}
