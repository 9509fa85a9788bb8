//! What must hold, judged only from what brokers store and say.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use millrace::broker::link::{ControlReply, ControlResult};
use millrace::broker::metadata::Metadata;
use millrace::replication::{MemoryLog, ReplicaLog};
use millrace::runtime::Chunk;
use millrace_wire::batch::BatchHeader;
use millrace_wire::{
    BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionEpoch, PartitionId, PartitionState, ProducerId,
};

use super::events::Life;
use super::machine::{Machine, Shard};
use super::producer::{Producer, RECORDS_PER_BATCH};
use super::world::World;

/// The batches that have been below some replica's high watermark.
#[derive(Default)]
struct Committed {
    batches: BTreeMap<Offset, (BatchHeader, Bytes)>,
    end: Offset,
    next_sequences: BTreeMap<ProducerId, i32>,
}

#[derive(Default)]
pub struct History {
    committed: BTreeMap<PartitionId, Committed>,
    /// How far each process's log has been compared with `committed`.
    compared: BTreeMap<(Life, PartitionId), Offset>,
    leaders: BTreeMap<PartitionId, BTreeMap<LeaderEpoch, (Life, BrokerEpoch)>>,
    states: BTreeMap<(PartitionId, PartitionEpoch), PartitionState>,
    producer_ids: BTreeSet<ProducerId>,
    pub elections: u64,
    pub truncations: u64,
    /// Queries for log ends.
    pub surveys: u64,
    pub removals: u64,
}

impl Committed {
    fn agree(&mut self, id: PartitionId, batch: Bytes) -> Offset {
        let header = BatchHeader::parse_whole(&batch).expect("logs hold whole batches");
        if header.base_offset == self.end {
            let next = self.next_sequences.entry(header.producer_id).or_default();
            assert_eq!(header.base_sequence, *next, "{id}: a batch at {} is repeated or out of order", self.end);
            *next += header.record_count;
            self.end = header.next_offset();
            self.batches.insert(header.base_offset, (header, batch));
        } else {
            let known = self.batches.get(&header.base_offset).map(|(_, known)| known);
            assert!(known == Some(&batch), "{id}: replicas disagree below the high watermark, at {header:?}");
        }
        header.next_offset()
    }
}

impl History {
    pub fn observe_shard(&mut self, life: Life, shard: &Shard) {
        for (id, log, leading) in shard.replicas.logs() {
            self.observe_log(life, id, log);
            if leading {
                self.observe_leader(id, shard.epochs[&id], (life, shard.registration), log);
            }
        }
    }

    fn observe_log(&mut self, life: Life, id: PartitionId, log: &MemoryLog) {
        let compared = self.compared.entry((life, id)).or_default();
        assert!(log.end_offset() >= *compared, "{id}: {life:?} cut its log below its high watermark");
        while *compared < log.high_watermark() {
            let Some(Chunk::Memory(batch)) = log.read(*compared, 0).chunks.pop() else {
                panic!("{id}: {life:?} has a high watermark beyond its log")
            };
            *compared = self.committed.entry(id).or_default().agree(id, batch);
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

    pub fn observe_removal(&mut self, life: Life, id: PartitionId) {
        self.removals += u64::from(self.compared.remove(&(life, id)).is_some());
    }

    /// Before an unclean election, which may lose what was committed.
    pub fn forget(&mut self, id: PartitionId) {
        self.committed.remove(&id);
        self.compared.retain(|(_, of), _| *of != id);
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
        let Producer { id, partition, .. } = producer;
        let found = self.committed.get(partition).and_then(|committed| committed.batches.get(&offset));
        let found = found.map(|(header, _)| (header.producer_id, header.base_sequence));
        assert_eq!(found, Some((*id, number * RECORDS_PER_BATCH)), "{partition}: a false acknowledgement of {offset}");
    }

    pub fn observe_metadata(&mut self, previous: &Metadata, metadata: &Metadata) {
        assert!(metadata.revision >= previous.revision, "a broker's metadata went back in time");
        for topic in metadata.topics.values() {
            for state in &topic.partitions {
                let id = PartitionId { topic: topic.id, index: state.index };
                let first = self.states.entry((id, state.partition_epoch)).or_insert_with(|| state.clone());
                assert_eq!(first, state, "{id} has two states with one partition epoch");
                assert_eq!(state.isr.contains(&state.leader), state.leader != BrokerId::NONE, "{state:?}");
            }
        }
    }

    pub fn observe_reply(&mut self, result: &ControlResult) {
        if let Ok(ControlReply::ProducerId(id)) = result {
            assert!(self.producer_ids.insert(*id), "the producer id {id} was handed out twice");
        }
    }
}

impl World {
    /// Every broker is live and has the same metadata, in which every partition has a leader and a full ISR.
    pub fn is_whole(&self) -> bool {
        let newest = self.metadata();
        let informed = |machine: &Machine| {
            machine.running().is_some_and(|process| {
                process.metadata.brokers.len() == self.machines.len() && process.metadata.topics == newest.topics
            })
        };
        let mut states = newest.topics.values().flat_map(|topic| &topic.partitions);
        self.machines.iter().all(informed)
            && states.all(|state| state.isr == state.replicas && state.adding.is_empty() && state.removing.is_empty())
    }

    /// Ends all faults and all producing, and checks that every replica ends up with exactly what was acknowledged.
    pub fn audit(&mut self) {
        self.heal();
        let before: Vec<_> = self.producers.iter().map(|producer| producer.acknowledged.len()).collect();
        self.run_until("every partition takes writes", |world| {
            world.producers.iter().zip(&before).all(|(producer, &before)| producer.acknowledged.len() > before)
        });
        self.producers.iter_mut().for_each(|producer| producer.stopped = true);
        self.run_until("every batch is acknowledged and every deleted replica is gone", |world| {
            let is_tidy = |Machine { config, disk, .. }: &Machine| {
                let state = |&id| world.metadata().partition(id);
                disk.logs.keys().all(|id| state(id).is_some_and(|state| state.replicas.contains(&config.broker_id)))
            };
            let drained = world.producers.iter().all(Producer::is_drained);
            drained && world.is_whole() && world.machines.iter().all(is_tidy)
        });

        let mut expected = BTreeMap::<_, BTreeSet<_>>::new();
        for Producer { id, partition, acknowledged, .. } in &self.producers {
            let batches =
                acknowledged.iter().zip(0..).map(|(&offset, number)| (offset, *id, number * RECORDS_PER_BATCH));
            expected.entry(*partition).or_default().extend(batches);
        }
        for (id, expected) in expected {
            for broker in &self.metadata().partition(id).expect("the topic exists").replicas {
                let stored = self.machines[broker.0 as usize].disk.logs[&id].batches();
                let stored =
                    stored.iter().map(|(header, _)| (header.base_offset, header.producer_id, header.base_sequence));
                assert!(
                    stored.eq(expected.iter().copied()),
                    "{id}: broker {broker} differs from what was acknowledged"
                );
            }
        }
    }

    pub fn describe(&self) -> String {
        let mut lines = Vec::new();
        for (broker, Machine { process, disk, .. }) in self.machines.iter().enumerate() {
            let Some(process) = process else { continue };
            let (status, Metadata { controller, revision, brokers, .. }) =
                (process.plane.quorum().status(), &*process.metadata);
            lines.push(format!(
                "broker {broker}: {status:?}, controller {controller:?} at {revision}, {:?}",
                brokers.keys()
            ));
            for (&id, log) in &disk.logs {
                let (watermark, end, state) = (log.high_watermark(), log.end_offset(), process.metadata.partition(id));
                lines.push(format!("  {id}: committed {watermark} of {end}, {state:?}"));
            }
        }
        lines.join("\n")
    }
}
