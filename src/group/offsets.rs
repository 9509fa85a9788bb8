//! A group's committed offsets.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::group::*;
use millrace_wire::kafka::{OffsetKey, OffsetValue};
use millrace_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId, ProducerEpoch, ProducerId, Refusal, TopicId};

use super::membership::{Phase, Roster};
use super::records::Record;
use super::staged::Staged;
use super::{Turn, UNSTABLE};
use crate::coordination::{Topics, has_partition};

/// The fixed part of an offset, which covers both its record and its place in memory.
const OFFSET_BYTES: usize = 160;
/// Each record repeats the group and the topic, so a small request can make many bytes of them.
const MAX_COMMIT_BYTES: usize = 16 << 20;

#[derive(Default)]
pub(super) struct Offsets {
    topics: BTreeMap<String, BTreeMap<i32, OffsetValue>>,
    /// With their keys, so that it also bounds their tombstones.
    bytes: usize,
    pub staged: Staged,
}

/// The producer whose transaction a record belongs to, if any.
pub(super) type Stager = Option<(ProducerId, ProducerEpoch)>;

pub(super) fn weigh(group: &str, topic: &str, metadata: &str) -> usize {
    OFFSET_BYTES + group.len() + topic.len() + metadata.len()
}

impl Offsets {
    /// With `apply_marker`, the only way in which they change, live or in a replay.
    pub fn apply(&mut self, key: &OffsetKey, value: Option<OffsetValue>, stager: Stager) {
        let OffsetKey { group, topic, partition } = key;
        match (value, stager) {
            (Some(value), Some((producer, _))) => {
                self.staged.insert(group, (topic.clone(), *partition), producer, value)
            }
            (value, _) => {
                self.staged.supersede(group, topic, *partition);
                self.set(group, topic, *partition, value);
            }
        }
    }

    pub fn apply_marker(&mut self, group: &str, producer: ProducerId, commit: bool) {
        for ((topic, index), value) in self.staged.end(group, producer, commit) {
            self.set(group, &topic, index, Some(value));
        }
    }

    fn set(&mut self, group: &str, topic: &str, index: i32, value: Option<OffsetValue>) {
        let weight = |value: &Option<OffsetValue>| value.as_ref().map_or(0, |it| weigh(group, topic, &it.metadata));
        self.bytes += weight(&value);
        let partitions = match self.topics.get_mut(topic) {
            Some(partitions) => partitions,
            None => self.topics.entry(topic.to_owned()).or_default(),
        };
        let old = match value {
            Some(value) => partitions.insert(index, value),
            None => partitions.remove(&index),
        };
        self.bytes -= weight(&old);
        if partitions.is_empty() {
            self.topics.remove(topic);
        }
    }

    fn change(&mut self, changes: Vec<(&str, i32, Option<OffsetValue>)>, stager: Stager, turn: &mut Turn) {
        let record = |(topic, partition, value): (&str, _, _)| {
            Record::Offset(OffsetKey { group: turn.group.to_owned(), topic: topic.to_owned(), partition }, value)
        };
        let records: Vec<_> = changes.into_iter().map(record).collect();
        let encoded: Vec<_> = records.iter().map(Record::encode).collect();
        match stager {
            Some(producer) => turn.outbox.write_in_transaction(&encoded, producer, turn.now),
            None => turn.outbox.write(&encoded, turn.now),
        }
        for record in records {
            if let Record::Offset(key, value) = record {
                self.apply(&key, value, stager);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.topics.is_empty() && self.staged.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes + self.staged.bytes
    }

    pub fn by_topic(&self) -> impl Iterator<Item = (&str, impl ExactSizeIterator<Item = (PartitionId, Offset)>)> {
        self.topics.iter().map(|(topic, stored)| {
            (topic.as_str(), stored.iter().map(|(&index, it)| (PartitionId { topic: it.topic_id, index }, it.offset)))
        })
    }

    fn get(&self, topic: &str, index: i32) -> Option<&OffsetValue> {
        self.topics.get(topic)?.get(&index)
    }

    pub fn commit(
        &mut self,
        given: &[TopicOffsets],
        stager: Stager,
        topics: Topics,
        turn: &mut Turn,
    ) -> Result<Vec<TopicCodes>, Refusal> {
        let (mut results, mut changes, mut bytes) = (Vec::new(), Vec::new(), 0);
        for TopicOffsets { topic, id, partitions } in given {
            let found = topics(topic);
            let (topic_id, mut codes) = (found.map_or(TopicId::NONE, |(id, _)| id), Vec::new());
            for &PartitionOffset { index, offset, leader_epoch, ref metadata } in partitions {
                let weight = weigh(turn.group, topic, metadata);
                let code = if *id != TopicId::NONE && *id != topic_id {
                    ErrorCode::UNKNOWN_TOPIC_ID
                } else if !has_partition(found, index) {
                    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                } else if metadata.len() > turn.settings.metadata_max_bytes.min(i16::MAX as usize) {
                    ErrorCode::OFFSET_METADATA_TOO_LARGE
                } else {
                    bytes += weight;
                    check_commit_size(weight, bytes, turn)?;
                    let old = self.get(topic, index).map_or(0, |old| weigh(turn.group, topic, &old.metadata));
                    // One transaction may go on with a partition that is stored already, however short memory is.
                    let is_second = stager.is_some() && self.staged.has(topic, index);
                    turn.check_growth(if is_second { 0 } else { old }, weight)?;
                    let (metadata, committed_at_ms) = (metadata.clone(), turn.now.unix_ms);
                    let value = OffsetValue { offset, leader_epoch, metadata, committed_at_ms, topic_id };
                    changes.push((topic.as_str(), index, Some(value)));
                    ErrorCode::NONE
                };
                codes.push(PartitionCode { index, code });
            }
            results.push(TopicCodes { topic: topic.clone(), partitions: codes });
        }
        self.change(changes, stager, turn);
        Ok(results)
    }

    /// A committed offset is given once however often it is asked for, which bounds the answer.
    pub fn fetch(&self, request: &OffsetFetchRequest) -> Vec<TopicOffsets> {
        if request.all_topics {
            let mut all: BTreeMap<&str, BTreeSet<i32>> =
                self.topics.iter().map(|(topic, stored)| (topic.as_str(), stored.keys().copied().collect())).collect();
            for (topic, index, ..) in self.staged.iter().filter(|_| request.require_stable) {
                all.entry(topic).or_default().insert(index);
            }
            return all.into_iter().map(|(topic, indexes)| self.look_up(topic, indexes.into_iter(), request)).collect();
        }
        let mut seen = BTreeSet::new();
        let mut results = Vec::new();
        for TopicPartitions { topic, partitions } in &request.topics {
            let is_due = |&index: &i32| self.get(topic, index).is_none() || seen.insert((topic, index));
            results.push(self.look_up(topic, partitions.iter().copied().filter(is_due), request));
        }
        results
    }

    fn look_up(&self, topic: &str, indexes: impl Iterator<Item = i32>, request: &OffsetFetchRequest) -> TopicOffsets {
        let id = self.topics.get(topic).and_then(|stored| stored.values().next()).map(|value| value.topic_id);
        let partition = |index| match self.get(topic, index) {
            _ if request.require_stable && self.staged.has(topic, index) => {
                PartitionOffset { index, offset: UNSTABLE, leader_epoch: LeaderEpoch::NONE, metadata: "".into() }
            }
            Some(&OffsetValue { offset, leader_epoch, ref metadata, .. }) => {
                PartitionOffset { index, offset, leader_epoch, metadata: metadata.clone() }
            }
            None => {
                PartitionOffset { index, offset: Offset::NONE, leader_epoch: LeaderEpoch::NONE, metadata: "".into() }
            }
        };
        TopicOffsets {
            topic: topic.to_owned(),
            id: id.unwrap_or_default(),
            partitions: indexes.map(partition).collect(),
        }
    }

    pub fn delete(
        &mut self,
        named: &[TopicPartitions],
        roster: &Roster,
        topics: Topics,
        turn: &mut Turn,
    ) -> Result<Vec<TopicCodes>, Refusal> {
        if !roster.members.is_empty() && roster.protocol_type != CONSUMER {
            return Err(ErrorCode::NON_EMPTY_GROUP.because("the group has members, and they are not consumers"));
        }
        let subscribed = roster.subscribed_topics();
        let (mut results, mut doomed) = (Vec::new(), BTreeSet::new());
        for TopicPartitions { topic, partitions } in named {
            let (found, is_in_use) = (topics(topic), subscribed.as_ref().is_none_or(|all| all.contains(topic)));
            let outcome = |&index: &i32| {
                let code = if !has_partition(found, index) {
                    ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                } else if is_in_use {
                    ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC
                } else {
                    let exists = self.get(topic, index).is_some() || self.staged.has(topic, index);
                    doomed.extend(exists.then_some((topic.as_str(), index)));
                    ErrorCode::NONE
                };
                PartitionCode { index, code }
            };
            results.push(TopicCodes { topic: topic.clone(), partitions: partitions.iter().map(outcome).collect() });
        }
        self.change(doomed.into_iter().map(|(topic, index)| (topic, index, None)).collect(), None, turn);
        Ok(results)
    }

    /// Staged ones too.
    pub fn delete_where(&mut self, turn: &mut Turn, is_doomed: impl Fn(&OffsetValue) -> bool) {
        let staged = self.staged.iter().map(|(topic, index, _, value)| (topic, index, value));
        let doomed = self.stored().chain(staged).filter(|(_, _, value)| is_doomed(value));
        self.erase(doomed.map(|(topic, index, _)| (topic.to_owned(), index)).collect(), turn);
    }

    fn stored(&self) -> impl Iterator<Item = (&str, i32, &OffsetValue)> {
        self.topics.iter().flat_map(|(topic, stored)| stored.iter().map(|(&index, it)| (topic.as_str(), index, it)))
    }

    fn erase(&mut self, doomed: BTreeSet<(String, i32)>, turn: &mut Turn) {
        self.change(doomed.iter().map(|(topic, index)| (topic.as_str(), *index, None)).collect(), None, turn);
    }

    /// An offset's age counts from its commit, or from when the group's last member left if that is later.
    pub fn expire(&mut self, roster: &Roster, turn: &mut Turn) {
        let (idle_since_ms, in_use) = match roster.phase {
            Phase::Empty if roster.invited.is_empty() => {
                (roster.stored.as_ref().map_or(0, |stored| stored.changed_at_ms), Some(BTreeSet::new()))
            }
            Phase::Stable => (0, roster.subscribed_topics()),
            _ => return,
        };
        let Some(in_use) = in_use else { return };
        let retention_ms = turn.settings.offsets_retention.as_millis().try_into().unwrap_or(i64::MAX);
        let oldest_ms = turn.now.unix_ms.saturating_sub(retention_ms);
        let doomed = self.stored().filter(|&(topic, index, it)| {
            it.committed_at_ms.max(idle_since_ms) <= oldest_ms
                && !in_use.contains(topic)
                && !self.staged.has(topic, index)
        });
        self.erase(doomed.map(|(topic, index, _)| (topic.to_owned(), index)).collect(), turn);
    }
}

fn check_commit_size(record_bytes: usize, all_bytes: usize, turn: &Turn) -> Result<(), Refusal> {
    let cause = if all_bytes > MAX_COMMIT_BYTES {
        format!("the commit would take over {MAX_COMMIT_BYTES} bytes of records: split it")
    } else if record_bytes + millrace_wire::batch::HEADER_BYTES > turn.outbox.max_batch_bytes {
        format!("an offset's record would exceed the max.message.bytes of {OFFSETS_TOPIC}")
    } else {
        return Ok(());
    };
    Err(ErrorCode::INVALID_COMMIT_OFFSET_SIZE.because(cause))
}
