//! What a shard knows at one moment, and what follows from it for coordinators.

use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::txn::TRANSACTIONS_TOPIC;
use millrace_wire::{ErrorCode, LeaderEpoch, PartitionId, PartitionState, Placement, Refusal, TopicId};

use crate::broker::metadata::Metadata;
use crate::config::Config;
use crate::coordination::{Now, partition_for};
use crate::replication::{ReplicaLog, Replicas};

pub(super) const INTERNAL_TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];

/// A partition of an internal topic, and one of its leader epochs.
pub type Term = (PartitionId, LeaderEpoch);

pub struct Surroundings<'a, L> {
    pub replicas: &'a Replicas<L>,
    pub metadata: &'a Metadata,
    /// With what was set at run time.
    pub config: &'a Config,
    pub now: Now,
}

pub(super) fn not_coordinator() -> Refusal {
    ErrorCode::NOT_COORDINATOR.because("this broker is not the coordinator, or cannot be sure that it is")
}

/// The partition of an internal topic that holds a group or a transactional id, if that topic exists.
pub fn home_of(metadata: &Metadata, topic: &str, key: &str) -> Option<PartitionId> {
    let topic = metadata.topic_named(topic)?;
    Some(PartitionId { topic: topic.id, index: partition_for(key, topic.partitions.len()) as i32 })
}

/// For people.
pub(super) fn name_of(metadata: &Metadata, partition: PartitionId) -> String {
    metadata
        .topics
        .get(&partition.topic)
        .map_or_else(|| partition.to_string(), |it| format!("{}-{}", it.name, partition.index))
}

impl<'a, L: ReplicaLog> Surroundings<'a, L> {
    /// Those that the metadata gives to this broker, on the shard that `owns` speaks for.
    pub fn terms(&self, owns: impl Fn(Placement) -> bool) -> Vec<Term> {
        let is_ours = |state: &&PartitionState| state.leader == self.config.broker_id && owns(state.placement);
        let mut terms = Vec::new();
        for topic in INTERNAL_TOPICS.iter().filter_map(|name| self.metadata.topic_named(name)) {
            let term =
                |state: &PartitionState| (PartitionId { topic: topic.id, index: state.index }, state.leader_epoch);
            terms.extend(topic.partitions.iter().filter(is_ours).map(term));
        }
        terms
    }

    /// For a request that finds no coordinator ready to answer it.
    pub fn refusal(&self, partition: PartitionId) -> Refusal {
        let leads = self.metadata.partition(partition).is_some_and(|state| state.leader == self.config.broker_id);
        if leads && self.replicas.has_lease(self.now.instant) {
            let cause = format!("the coordinator is loading {}", name_of(self.metadata, partition));
            return ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.because(cause);
        }
        not_coordinator()
    }

    /// The metadata must show the same epoch. It is then newer than any under which earlier coordinators wrote, so a
    /// topic that the log names and that is not in the metadata has been deleted.
    pub(super) fn led_log(&self, (partition, epoch): Term) -> Option<&'a L> {
        let agrees = self.metadata.partition(partition).is_some_and(|state| state.leader_epoch == epoch);
        self.replicas.led_log(partition, epoch).ok().filter(|_| agrees && self.replicas.has_lease(self.now.instant))
    }

    pub(super) fn find_topic(&self, name: &str) -> Option<(TopicId, usize)> {
        self.metadata.topic_named(name).map(|topic| (topic.id, topic.partitions.len()))
    }
}
