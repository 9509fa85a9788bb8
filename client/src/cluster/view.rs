//! What the client believes about the cluster, merged from answers that may come from any broker in any order.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_wire::client::{BrokerInfo, MetadataResponse};
use millrace_wire::{ClusterId, Endpoint, ErrorCode, PartitionState, Revision, TopicState};

use crate::connection::Route;

#[derive(Clone, Debug, Default)]
pub(crate) struct View {
    cluster_id: Option<ClusterId>,
    pub revision: Revision,
    pub brokers: Vec<BrokerInfo>,
    /// Each has its own revision, because an answer covers only the topics asked about. None is a missing topic.
    topics: BTreeMap<String, (Revision, Option<Arc<TopicState>>)>,
}

impl View {
    pub fn topic(&self, name: &str) -> Option<&Arc<TopicState>> {
        self.topics.get(name)?.1.as_ref()
    }

    pub fn topics(&self) -> impl Iterator<Item = &Arc<TopicState>> {
        self.topics.values().filter_map(|(_, topic)| topic.as_ref())
    }

    pub fn is_live(&self, endpoint: &Endpoint) -> bool {
        self.brokers.iter().any(|broker| broker.endpoint == *endpoint)
    }

    /// The shard that leads the partition, unless it is offline.
    pub fn route(&self, partition: &PartitionState) -> Option<Route> {
        let leader = self.brokers.iter().find(|broker| broker.id == partition.leader)?;
        Some(Route { endpoint: leader.endpoint.clone(), shard: Some(partition.placement.shard(leader.shards)) })
    }

    /// Revisions and producer ids mean nothing in another cluster, even one at the same address.
    pub fn is_foreign(&self, response: &MetadataResponse) -> bool {
        response.revision > Revision(0) && self.cluster_id.is_some_and(|id| id != response.cluster_id)
    }

    /// Takes whatever is newer in `response`, and tells whether that changed anything.
    pub fn merge(&mut self, response: &MetadataResponse) -> bool {
        let revision = response.revision;
        if revision == Revision(0) || self.is_foreign(response) {
            return false;
        }
        self.cluster_id = Some(response.cluster_id);
        let mut changed = false;
        if revision > self.revision {
            changed = self.brokers != response.brokers;
            (self.revision, self.brokers) = (revision, response.brokers.clone());
        }
        let found = response.topics.iter().map(|topic| (&topic.name, Some(topic)));
        let missing = response.missing.iter().filter(|error| error.code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        for (name, new) in found.chain(missing.map(|error| (&error.name, None))) {
            let (known_at, known) = self.topics.entry(name.clone()).or_default();
            if revision < *known_at {
                continue;
            }
            *known_at = revision;
            if known.as_deref() != new {
                *known = new.map(|new| Arc::new(without_older_epochs(new.clone(), known.as_deref())));
                changed = true;
            }
        }
        changed
    }
}

fn without_older_epochs(mut new: TopicState, old: Option<&TopicState>) -> TopicState {
    if let Some(old) = old.filter(|old| old.id == new.id) {
        for (new, old) in new.partitions.iter_mut().zip(&old.partitions) {
            if new.leader_epoch < old.leader_epoch {
                new.clone_from(old);
            }
        }
    }
    new
}

#[cfg(test)]
mod tests {
    use millrace_wire::client::TopicError;
    use millrace_wire::{LeaderEpoch, TopicId};

    use super::*;

    fn answer(revision: u64, name: &str, id: u128, epoch: i32) -> MetadataResponse {
        let partitions = vec![PartitionState { leader_epoch: LeaderEpoch(epoch), ..Default::default() }];
        let topics = vec![TopicState { name: name.into(), id: TopicId(id), partitions, ..Default::default() }];
        MetadataResponse { revision: Revision(revision), topics, ..Default::default() }
    }

    fn epoch(view: &View, name: &str) -> Option<i32> {
        view.topic(name).map(|topic| topic.partitions[0].leader_epoch.0)
    }

    #[test]
    fn a_lagging_broker_can_add_a_topic_but_not_undo_one() {
        let mut view = View::default();
        assert!(view.merge(&answer(9, "a", 1, 4)));
        assert!(!view.merge(&answer(8, "a", 2, 7)));
        assert!(view.merge(&answer(8, "b", 3, 1)));
        assert_eq!((epoch(&view, "a"), epoch(&view, "b"), view.revision), (Some(4), Some(1), Revision(9)));
    }

    #[test]
    fn a_leader_epoch_goes_back_only_in_a_new_life_of_the_topic() {
        let mut view = View::default();
        view.merge(&answer(1, "a", 1, 4));
        view.merge(&answer(2, "a", 1, 3));
        assert_eq!(epoch(&view, "a"), Some(4));
        view.merge(&answer(3, "a", 2, 0));
        assert_eq!(epoch(&view, "a"), Some(0));
    }

    #[test]
    fn a_deleted_topic_stays_deleted() {
        let mut view = View::default();
        view.merge(&answer(1, "a", 1, 0));
        let missing = TopicError { name: "a".into(), code: ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, message: "".into() };
        view.merge(&MetadataResponse { revision: Revision(3), missing: vec![missing], ..Default::default() });
        view.merge(&answer(2, "a", 1, 0));
        assert_eq!(epoch(&view, "a"), None);
    }

    #[test]
    fn another_cluster_and_a_broker_without_a_controller_are_ignored() {
        let mut view = View::default();
        assert!(!view.merge(&answer(0, "a", 1, 0)));
        view.merge(&answer(1, "a", 1, 0));
        assert!(!view.merge(&MetadataResponse { cluster_id: ClusterId(5), ..answer(2, "a", 1, 1) }));
    }
}
