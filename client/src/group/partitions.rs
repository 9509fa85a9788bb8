//! Partitions by name, as groups know them, and what is committed for each.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use millrace_wire::consumer_protocol::TopicPartitions;
use millrace_wire::group::{self, PartitionOffset, TopicCodes, TopicOffsets};
use millrace_wire::{LeaderEpoch, Offset, TopicId};

use crate::Error;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub partition: i32,
}

impl TopicPartition {
    pub fn new(topic: impl Into<Arc<str>>, partition: i32) -> Self {
        Self { topic: topic.into(), partition }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

/// How far a group has read a partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    /// Of the next record to read.
    pub offset: Offset,
    /// Of the last record that was read, or `NONE`. It lets the next reader notice that the log was cut meanwhile.
    pub leader_epoch: LeaderEpoch,
    /// The application's own.
    pub metadata: String,
}

impl From<Offset> for Committed {
    fn from(offset: Offset) -> Self {
        Self { offset, leader_epoch: LeaderEpoch::NONE, metadata: String::new() }
    }
}

pub type Partitions = BTreeSet<TopicPartition>;
pub type Offsets = BTreeMap<TopicPartition, Committed>;
/// Offsets to commit, each with the life of the topic in which it was read, if that is known.
pub(crate) type Progress = BTreeMap<TopicPartition, (TopicId, Committed)>;

fn by_topic<'a>(partitions: impl IntoIterator<Item = &'a TopicPartition>) -> BTreeMap<&'a str, Vec<i32>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    partitions.into_iter().for_each(|it| topics.entry(&*it.topic).or_default().push(it.partition));
    topics
}

pub(super) fn to_wire(partitions: &Partitions) -> Vec<TopicPartitions> {
    let topics = by_topic(partitions).into_iter();
    topics.map(|(topic, partitions)| TopicPartitions { topic: topic.into(), partitions }).collect()
}

pub(super) fn from_wire(topics: Vec<TopicPartitions>) -> Partitions {
    let each = |TopicPartitions { topic, partitions }| {
        let topic = Arc::<str>::from(topic);
        partitions.into_iter().map(move |partition| TopicPartition::new(topic.clone(), partition))
    };
    topics.into_iter().flat_map(each).collect()
}

pub(super) fn to_request(partitions: &Partitions) -> Vec<group::TopicPartitions> {
    let topics = by_topic(partitions).into_iter();
    topics.map(|(topic, partitions)| group::TopicPartitions { topic: topic.into(), partitions }).collect()
}

pub(super) fn to_commit(progress: &Progress) -> Vec<TopicOffsets> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for (at, (id, committed)) in progress {
        let Committed { offset, leader_epoch, metadata } = committed.clone();
        let entry = PartitionOffset { index: at.partition, offset, leader_epoch, metadata };
        topics.entry((&*at.topic, *id)).or_default().push(entry);
    }
    topics.into_iter().map(|((topic, id), partitions)| TopicOffsets { topic: topic.into(), id, partitions }).collect()
}

/// Leaves out the partitions that have no offset.
pub(super) fn from_fetch(topics: Vec<TopicOffsets>) -> Offsets {
    let mut offsets = Offsets::new();
    for TopicOffsets { topic, partitions, .. } in topics {
        let topic = Arc::<str>::from(topic);
        for PartitionOffset { index, offset, leader_epoch, metadata } in partitions {
            let at = TopicPartition::new(topic.clone(), index);
            offsets.extend((offset.0 >= 0).then_some((at, Committed { offset, leader_epoch, metadata })));
        }
    }
    offsets
}

/// Fails for the first partition that was refused. `verb` is what was to be done to its offset.
pub(super) fn check_codes(topics: &[TopicCodes], verb: &str) -> Result<(), Error> {
    for TopicCodes { topic, partitions } in topics {
        if let Some(refused) = partitions.iter().find(|it| !it.code.is_ok()) {
            return Err(refused.code.because(format!("cannot {verb} the offset of {topic}-{}", refused.index)).into());
        }
    }
    Ok(())
}

pub(crate) fn check_offsets(offsets: &Offsets) -> Result<(), Error> {
    match offsets.iter().find(|(_, committed)| committed.offset.0 < 0) {
        Some((at, it)) => Err(Error::Invalid(format!("cannot commit the negative offset {} for {at}", it.offset))),
        None => Ok(()),
    }
}
