//! Collects the log ends of partitions that have no electable replica to lead them.

use std::collections::BTreeMap;

use millrace_wire::peer::LogEnd;
use millrace_wire::{BrokerId, PartitionId, TopicId};

use super::election::Completeness;

#[derive(Default)]
pub struct Survey {
    answers: BTreeMap<PartitionId, BTreeMap<BrokerId, Completeness>>,
    /// Answers to earlier commands may describe logs that have been lost since.
    first_sequence: u64,
}

impl Survey {
    pub fn starting_at(first_sequence: u64) -> Self {
        Self { answers: BTreeMap::new(), first_sequence }
    }

    pub fn is_empty(&self) -> bool {
        self.answers.is_empty()
    }

    /// Returns whether the partition is new to the survey.
    pub fn open(&mut self, partition: PartitionId) -> bool {
        let new = !self.answers.contains_key(&partition);
        self.answers.entry(partition).or_default();
        new
    }

    pub fn close(&mut self, partition: PartitionId) {
        self.answers.remove(&partition);
    }

    pub fn close_topic(&mut self, topic: TopicId) {
        self.answers.retain(|partition, _| partition.topic != topic);
    }

    pub fn is_open(&self, partition: PartitionId) -> bool {
        self.answers.contains_key(&partition)
    }

    /// Returns whether the answer counts.
    pub fn record(&mut self, broker: BrokerId, sequence: u64, end: LogEnd) -> bool {
        let answers = self.answers.get_mut(&end.partition).filter(|_| sequence >= self.first_sequence);
        answers.map(|answers| answers.insert(broker, (end.last_epoch, end.end_offset))).is_some()
    }

    pub fn answer(&self, partition: PartitionId, broker: BrokerId) -> Option<Completeness> {
        self.answers.get(&partition)?.get(&broker).copied()
    }

    pub fn unanswered_by(&self, broker: BrokerId) -> impl Iterator<Item = PartitionId> {
        self.answers.iter().filter(move |(_, answers)| !answers.contains_key(&broker)).map(|(partition, _)| *partition)
    }
}
