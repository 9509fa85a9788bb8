//! Partitions: replicas agree on what is committed, nothing is repeated or skipped, and an epoch has one leader.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use millrace::broker::metadata::Metadata;
use millrace::replication::{MemoryLog, ReplicaLog};
use millrace::runtime::Chunk;
use millrace_wire::batch::BatchHeader;
use millrace_wire::{
    BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionEpoch, PartitionId, PartitionState, ProducerId,
};

use super::Floors;
use crate::sim::events::Life;
use crate::sim::machine::Machine;
use crate::sim::producer::{Producer, label_of};

/// The batches that have been below some replica's high watermark.
#[derive(Default)]
struct Committed {
    batches: BTreeMap<Offset, (BatchHeader, Bytes)>,
    end: Offset,
    /// By producer.
    next_numbers: BTreeMap<usize, i32>,
}

/// One process's log, as it was last seen.
#[derive(Default)]
struct Seen {
    /// How far it has been compared with what is committed.
    compared: Offset,
    end: Offset,
    is_damaged: bool,
}

#[derive(Default)]
pub struct Logs {
    committed: BTreeMap<PartitionId, Committed>,
    seen: BTreeMap<(Life, PartitionId), Seen>,
    leaders: BTreeMap<PartitionId, BTreeMap<LeaderEpoch, (Life, BrokerEpoch)>>,
    states: BTreeMap<(PartitionId, PartitionEpoch), PartitionState>,
    newest: Arc<Metadata>,
    latest_offsets: BTreeMap<PartitionId, Floors<Offset>>,
    pub elections: u64,
    pub truncations: u64,
    pub repairs: u64,
    /// Queries for log ends.
    pub surveys: u64,
    pub removals: u64,
}

impl Committed {
    fn agree(&mut self, id: PartitionId, batch: Bytes) -> Offset {
        let header = BatchHeader::parse_whole(&batch).expect("logs hold whole batches");
        if header.base_offset == self.end {
            if header.producer_id != ProducerId::NONE && !header.is_transactional() {
                let (producer, number) = label_of(&header);
                let next = self.next_numbers.entry(producer).or_default();
                assert_eq!(number, *next, "{id}: a batch at {} is repeated or out of order", self.end);
                *next += 1;
            }
            self.end = header.next_offset();
            self.batches.insert(header.base_offset, (header, batch));
        } else {
            let known = self.batches.get(&header.base_offset).map(|(_, known)| known);
            assert!(known == Some(&batch), "{id}: replicas disagree below the high watermark, at {header:?}");
        }
        header.next_offset()
    }
}

impl Logs {
    pub fn observe_shard(&mut self, life: Life, index: usize, machines: &[Machine]) {
        let shard = &machines[life.broker].process.as_ref().expect("the broker is running").shards[index];
        for (id, log, leading) in shard.replicas.logs() {
            if self.observe_log(life, id, log) {
                self.check_candidates(id, machines);
            }
            if leading {
                self.observe_leader(id, shard.epochs[&id], (life, shard.registration), log);
            }
        }
    }

    /// Returns whether its high watermark has risen.
    fn observe_log(&mut self, life: Life, id: PartitionId, log: &MemoryLog) -> bool {
        let Seen { compared, end, is_damaged } = self.seen.entry((life, id)).or_default();
        if *is_damaged && !log.is_damaged() {
            *compared = log.end_offset().min(*compared);
            self.repairs += 1;
        } else if log.end_offset() < *end {
            self.truncations += 1;
        }
        (*end, *is_damaged) = (log.end_offset(), log.is_damaged());
        assert!(log.end_offset() >= *compared, "{id}: {life:?} cut its log below its high watermark");
        let has_risen = *compared < log.high_watermark();
        while *compared < log.high_watermark() {
            let Some(Chunk::Memory(batch)) = log.read(*compared, 0).chunks.pop() else {
                panic!("{id}: {life:?} has a high watermark beyond its log")
            };
            *compared = self.committed.entry(id).or_default().agree(id, batch);
        }
        has_risen
    }

    /// This shows a broken rule at once, without the further crash that it would take to lose a record by it.
    fn check_candidates(&self, id: PartitionId, machines: &[Machine]) {
        let Some(state) = self.newest.partition(id) else { return };
        for broker in state.isr.iter().chain(&state.elr) {
            let disk = &machines[broker.0 as usize].disk;
            let is_unreported = disk.is_new || disk.lossy.contains(&id);
            assert!(
                is_unreported || self.holds_all_committed(id, &disk.logs.get(&id).cloned().unwrap_or_default()),
                "{id}: broker {broker} could be elected, and lacks committed records: {state:?}"
            );
        }
    }

    fn observe_leader(&mut self, id: PartitionId, epoch: LeaderEpoch, who: (Life, BrokerEpoch), log: &MemoryLog) {
        let leaders = self.leaders.entry(id).or_default();
        match leaders.insert(epoch, who) {
            Some(earlier) => assert_eq!(earlier, who, "{id} has had two leaders in epoch {epoch}"),
            None => self.elections += u64::from(epoch > LeaderEpoch(0)),
        }
        if leaders.last_key_value().is_some_and(|(newest, _)| *newest == epoch) {
            assert!(self.holds_all_committed(id, log), "{id}: the leader of epoch {epoch} lacks committed records");
        }
    }

    /// Whether a later leader than this one has taken up its role.
    pub fn is_superseded(&self, id: PartitionId, epoch: LeaderEpoch) -> bool {
        self.leaders.get(&id).and_then(BTreeMap::last_key_value).is_some_and(|(newest, _)| *newest > epoch)
    }

    pub fn observe_latest(&mut self, id: PartitionId, epoch: LeaderEpoch, offset: Offset) {
        let floors = self.latest_offsets.entry(id).or_default();
        assert!(Some(offset) >= floors.at(epoch), "{id}: the latest offset went back to {offset} in epoch {epoch}");
        floors.raise(epoch, offset);
    }

    pub fn committed_batches(&self) -> impl Iterator<Item = &Bytes> {
        self.committed.values().flat_map(|committed| committed.batches.values()).map(|(_, batch)| batch)
    }

    pub fn committed_from(&self, id: PartitionId, from: Offset) -> impl Iterator<Item = &(BatchHeader, Bytes)> {
        self.committed.get(&id).into_iter().flat_map(move |it| it.batches.range(from..)).map(|(_, batch)| batch)
    }

    pub fn observe_removal(&mut self, life: Life, id: PartitionId) {
        self.removals += u64::from(self.seen.remove(&(life, id)).is_some());
    }

    /// Before an unclean election, which may lose what was committed.
    pub fn forget(&mut self, id: PartitionId) {
        self.committed.remove(&id);
        self.seen.retain(|(_, of), _| *of != id);
    }

    /// Logs that agree on a batch and its epoch agree on everything before it.
    pub fn holds_all_committed(&self, id: PartitionId, log: &MemoryLog) -> bool {
        let last = self.committed.get(&id).and_then(|committed| committed.batches.values().next_back());
        last.is_none_or(|(header, _)| {
            let (epoch, end) = log.end_of_epoch(header.leader_epoch);
            epoch == header.leader_epoch && end.min(log.durable_offset()) >= header.next_offset()
        })
    }

    pub fn observe_ack(&self, producer: &Producer, number: i32, offset: Offset) {
        let Producer { index, partition, .. } = producer;
        let found = self.committed.get(partition).and_then(|committed| committed.batches.get(&offset));
        let found = found.map(|(header, _)| label_of(header));
        assert_eq!(found, Some((*index, number)), "{partition}: a false acknowledgement of {offset}");
    }

    pub fn observe_metadata(&mut self, previous: &Metadata, metadata: &Arc<Metadata>, machines: &[Machine]) {
        assert!(metadata.revision >= previous.revision, "a broker's metadata went back in time");
        if metadata.revision > self.newest.revision {
            self.newest = metadata.clone();
            self.committed.keys().for_each(|&id| self.check_candidates(id, machines));
        }
        for topic in metadata.topics.values() {
            for state in &topic.partitions {
                let id = PartitionId { topic: topic.id, index: state.index };
                let first = self.states.entry((id, state.partition_epoch)).or_insert_with(|| state.clone());
                assert_eq!(first, state, "{id} has two states with one partition epoch");
                assert_eq!(state.isr.contains(&state.leader), state.leader != BrokerId::NONE, "{state:?}");
            }
        }
    }
}
