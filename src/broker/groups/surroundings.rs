//! What a shard knows at one moment, and what follows from it for coordinators.

use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::{ErrorCode, LeaderEpoch, PartitionId, PartitionState, Placement, Refusal, TopicId};

use crate::broker::metadata::Metadata;
use crate::config::Config;
use crate::group::Now;
use crate::replication::{ReplicaLog, Replicas};

/// A partition of `__consumer_offsets`, and one of its leader epochs.
pub type Term = (PartitionId, LeaderEpoch);

pub struct Surroundings<'a, L> {
    pub replicas: &'a Replicas<L>,
    pub metadata: &'a Metadata,
    /// With what was set at run time.
    pub config: &'a Config,
    pub now: Now,
}

pub(super) fn not_coordinator() -> Refusal {
    ErrorCode::NOT_COORDINATOR.because("this broker is not the group's coordinator, or cannot be sure that it is")
}

impl<'a, L: ReplicaLog> Surroundings<'a, L> {
    /// Those that the metadata gives to this broker, on the shard that `owns` speaks for.
    pub fn terms(&self, owns: impl Fn(Placement) -> bool) -> Vec<Term> {
        let Some(topic) = self.metadata.topic_named(OFFSETS_TOPIC) else { return Vec::new() };
        let is_ours = |state: &&PartitionState| state.leader == self.config.broker_id && owns(state.placement);
        let term = |state: &PartitionState| (PartitionId { topic: topic.id, index: state.index }, state.leader_epoch);
        topic.partitions.iter().filter(is_ours).map(term).collect()
    }

    /// For a request that finds no coordinator ready to answer it.
    pub fn refusal(&self, partition: PartitionId) -> Refusal {
        let leads = self.metadata.partition(partition).is_some_and(|state| state.leader == self.config.broker_id);
        if leads && self.replicas.has_lease(self.now.instant) {
            let cause = format!("the coordinator is loading {OFFSETS_TOPIC}-{}", partition.index);
            return ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.because(cause);
        }
        not_coordinator()
    }

    /// The metadata must show the same epoch. It is then newer than any under which earlier coordinators wrote, so a
    /// topic that has offsets in the log and is not in the metadata has been deleted.
    pub(super) fn led_log(&self, (partition, epoch): Term) -> Option<&'a L> {
        let agrees = self.metadata.partition(partition).is_some_and(|state| state.leader_epoch == epoch);
        self.replicas.led_log(partition, epoch).ok().filter(|_| agrees && self.replicas.has_lease(self.now.instant))
    }

    pub(super) fn find_topic(&self, name: &str) -> Option<(TopicId, usize)> {
        self.metadata.topic_named(name).map(|topic| (topic.id, topic.partitions.len()))
    }
}
