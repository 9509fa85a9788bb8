//! Builds each metadata snapshot from the controller's updates.

use std::sync::Arc;

use millrace_wire::controller::UpdateMetadata;
use millrace_wire::{BrokerId, ClusterId, TopicState};

use crate::broker::metadata::Metadata;

#[derive(Default)]
pub struct View {
    current: Arc<Metadata>,
    /// The snapshot before `current`, and the update between them. Shards have usually let go of it by the next
    /// update, so it is brought up to date in place, and a change to one partition copies none of the others.
    spare: Option<(Arc<Metadata>, UpdateMetadata)>,
}

impl View {
    pub fn current(&self) -> &Arc<Metadata> {
        &self.current
    }

    pub fn update(&mut self, cluster_id: ClusterId, controller: BrokerId, update: UpdateMetadata) -> Arc<Metadata> {
        let mut next = match self.spare.take() {
            _ if update.full => Arc::default(),
            Some((mut spare, missed)) => {
                apply(Arc::make_mut(&mut spare), &missed);
                spare
            }
            None => self.current.clone(),
        };
        let metadata = Arc::make_mut(&mut next);
        (metadata.cluster_id, metadata.controller) = (cluster_id, Some(controller));
        apply(metadata, &update);
        let previous = std::mem::replace(&mut self.current, next);
        self.spare = (!update.full).then_some((previous, update));
        self.current.clone()
    }
}

fn apply(metadata: &mut Metadata, update: &UpdateMetadata) {
    metadata.revision = update.revision;
    metadata.brokers = update.brokers.iter().map(|broker| (broker.id, broker.clone())).collect();
    metadata.broker_settings = update.settings.iter().map(|given| (given.broker, given.settings.clone())).collect();
    metadata.cluster_settings = metadata.broker_settings.remove(&BrokerId::NONE).unwrap_or_default();
    metadata.unclean_elections = update.unclean_elections;
    if !update.access.is_empty() {
        Arc::make_mut(&mut metadata.access).apply(&update.access, update.revision);
    }
    for deleted in &update.deleted {
        if let Some(topic) = metadata.topics.remove(&deleted.id) {
            metadata.topic_ids.remove(&topic.name);
        }
    }
    update.topics.iter().for_each(|topic| apply_topic(metadata, topic));
}

fn apply_topic(metadata: &mut Metadata, changed: &TopicState) {
    if let Some(topic) = metadata.topics.get_mut(&changed.id) {
        let topic = Arc::make_mut(topic);
        topic.settings.clone_from(&changed.settings);
        for state in &changed.partitions {
            if let Some(known) = topic.partitions.get_mut(state.index as usize) {
                known.clone_from(state);
            } else if state.index as usize == topic.partitions.len() {
                topic.partitions.push(state.clone());
            }
        }
    } else if changed.partitions.iter().zip(0..).all(|(state, index)| state.index == index) {
        metadata.topic_ids.insert(changed.name.clone(), changed.id);
        metadata.topics.insert(changed.id, Arc::new(changed.clone()));
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::{PartitionState, TopicId};

    use super::*;

    fn lead(view: &mut View, indexes: std::ops::Range<i32>, leader: i32) -> Arc<Metadata> {
        let state = |index| PartitionState { index, leader: BrokerId(leader), ..Default::default() };
        let topic = TopicState { id: TopicId(1), partitions: indexes.map(state).collect(), ..Default::default() };
        view.update(ClusterId(1), BrokerId(0), UpdateMetadata { topics: vec![topic], ..Default::default() })
    }

    fn leaders(metadata: &Metadata) -> Vec<i32> {
        metadata.topics[&TopicId(1)].partitions.iter().map(|state| state.leader.0).collect()
    }

    #[test]
    fn a_snapshot_that_is_still_held_never_changes() {
        let view = &mut View::default();
        let held = [lead(view, 0..3, 0), lead(view, 0..1, 1), lead(view, 1..2, 2), lead(view, 2..3, 3)];
        assert_eq!(held.map(|metadata| leaders(&metadata)), [[0, 0, 0], [1, 0, 0], [1, 2, 0], [1, 2, 3]]);
    }

    #[test]
    fn a_change_to_one_partition_does_not_copy_its_topic() {
        let view = &mut View::default();
        lead(view, 0..4, 0);
        let mut change = |index| lead(view, index..index + 1, 7).topics[&TopicId(1)].partitions.as_ptr();
        let places = [0, 1, 2, 3].map(&mut change);
        assert_eq!(places[..2], places[2..]);
        assert_eq!(leaders(view.current()), [7; 4]);
    }
}
