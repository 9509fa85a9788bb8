//! A topic, together with a record of what it has acknowledged.

use std::fs;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytes::Bytes;
use millrace_wire::batch::Origin;
use millrace_wire::client::*;
use millrace_wire::{BrokerId, ErrorCode, NewTopic, Offset, PartitionId, PartitionState, Refusal, Setting, TopicId};

use super::{Cluster, Connection, batch, eventually, files_under, values, wait_for};

pub struct Topic {
    pub name: String,
    pub id: TopicId,
    /// By partition: the values that it must hold, and no others.
    pub acknowledged: Vec<Vec<Bytes>>,
}

impl Cluster {
    /// `settings` are `key=value`.
    pub fn try_create(&self, name: &str, partitions: i32, replicas: i16, settings: &[&str]) -> Result<TopicId> {
        let settings = settings.iter().map(|text| text.split_once('=').unwrap());
        let settings = settings.map(|(name, value)| Setting { name: name.into(), value: value.into() }).collect();
        let topic = NewTopic {
            name: name.to_owned(),
            partitions,
            replication_factor: replicas,
            settings,
            ..Default::default()
        };
        Ok(self.call::<CreateTopicResponse>(CreateTopicRequest { topic, timeout_ms: 20_000 })?.id)
    }

    /// Returns once each partition's leader serves it.
    #[track_caller]
    pub fn create(&self, name: &str, partitions: i32, replicas: i16, settings: &[&str]) -> Topic {
        let id = eventually("the topic's creation", || match self.try_create(name, partitions, replicas, settings) {
            Err(error) if error.downcast_ref().is_some_and(|refusal: &Refusal| refusal.code.is_retriable()) => {
                Err(error)
            }
            result => Ok(result.unwrap()),
        });
        let topic = Topic { name: name.to_owned(), id, acknowledged: vec![Vec::new(); partitions as usize] };
        topic.verify(self);
        topic
    }

    /// A new idempotent producer, at sequence 0.
    #[track_caller]
    pub fn new_producer(&self) -> Origin {
        let InitProducerResponse { producer_id, producer_epoch } =
            eventually("a producer id", || self.call(InitProducerRequest { timeout_ms: 5000 }));
        Origin { producer_id, producer_epoch, base_sequence: 0 }
    }
}

impl Topic {
    pub fn partition(&self, index: usize) -> PartitionId {
        PartitionId { topic: self.id, index: index as i32 }
    }

    pub fn dir(&self, cluster: &mut Cluster, broker: BrokerId, index: usize) -> PathBuf {
        cluster.broker(broker).data_dir().join(format!("{}-{index}", self.name))
    }

    /// Waits until every broker that is awake has the same state for the partition, and that state is `wanted`.
    #[track_caller]
    pub fn wait_for_state(
        &self,
        cluster: &Cluster,
        index: usize,
        wanted: impl Fn(&PartitionState) -> bool,
    ) -> PartitionState {
        wait_for(&format!("a state of {}-{index}", self.name), || self.agreed_state(cluster, index), wanted)
    }

    #[track_caller]
    pub fn state(&self, cluster: &Cluster, index: usize) -> PartitionState {
        self.wait_for_state(cluster, index, |_| true)
    }

    /// Sends a batch with acks=all, again and again until some leader takes it.
    #[track_caller]
    pub fn send(&self, cluster: &Cluster, index: usize, batch: &[u8]) -> Offset {
        let send = || self.leader(cluster, index)?.produce(self.partition(index), Acks::All, batch);
        let result = wait_for("an acknowledgement", send, |result| !result.code.is_retriable());
        assert_eq!(result.code, ErrorCode::NONE, "{result:?}");
        result.base_offset
    }

    /// Adds one batch to each partition.
    #[track_caller]
    pub fn append(&mut self, cluster: &Cluster, records: usize, record_bytes: usize) {
        let producer = cluster.new_producer();
        for index in 0..self.acknowledged.len() {
            let end = self.acknowledged[index].len();
            let new: Vec<_> = (end..end + records).map(|offset| value(index, offset, record_bytes)).collect();
            assert_eq!(self.send(cluster, index, &batch(&new, producer)), Offset(end as i64));
            self.acknowledged[index].extend(new);
        }
    }

    /// Checks that each partition's leader serves exactly what was acknowledged.
    #[track_caller]
    pub fn verify(&self, cluster: &Cluster) {
        for index in 0..self.acknowledged.len() {
            let found = eventually(&format!("{}-{index} to be read", self.name), || self.read(cluster, index));
            self.assert_holds(index, &found, "its leader");
        }
    }

    /// Waits until every replica is in the ISR and has the whole log.
    #[track_caller]
    pub fn wait_until_in_sync(&self, cluster: &Cluster) {
        for (index, acknowledged) in self.acknowledged.iter().enumerate() {
            let state = self.wait_for_state(cluster, index, |state| state.isr == state.replicas);
            let is_level = |replica: &ReplicaStatus| {
                replica.partition == self.partition(index) && replica.end_offset.0 == acknowledged.len() as i64
            };
            for broker in state.replicas {
                wait_for("a replica's end", || cluster.status(broker), |status| status.replicas.iter().any(is_level));
            }
        }
    }

    /// Ends a test: verifies the topic, stops the cluster, and compares the replicas' segments byte for byte.
    #[track_caller]
    pub fn audit(&self, cluster: &mut Cluster) {
        self.verify(cluster);
        self.wait_until_in_sync(cluster);
        let states = cluster.views_of(&self.name).unwrap().remove(0).partitions;
        cluster.stop_all();
        for (index, state) in states.iter().enumerate() {
            let logs: Vec<_> = state.replicas.iter().map(|&broker| self.stored(cluster, broker, index)).collect();
            for (log, broker) in logs.iter().zip(&state.replicas) {
                self.assert_holds(index, &values(log.clone()), &format!("the disk of broker {broker}"));
                assert!(*log == logs[0], "the replicas of {}-{index} differ on broker {broker}", self.name);
            }
        }
    }

    pub fn segments(&self, cluster: &mut Cluster, broker: BrokerId, index: usize) -> Vec<PathBuf> {
        let mut files = files_under(&self.dir(cluster, broker, index));
        files.retain(|file| file.extension().is_some_and(|extension| extension == "log"));
        files
    }

    /// The batches in a stopped broker's segments, without the space that was reserved after them.
    fn stored(&self, cluster: &mut Cluster, broker: BrokerId, index: usize) -> Bytes {
        let mut log = Vec::new();
        for segment in self.segments(cluster, broker, index) {
            let bytes = Bytes::from(fs::read(&segment).unwrap());
            let end =
                millrace_wire::batch::split(bytes.clone()).map_while(Result::ok).map(|(header, _)| header.size).sum();
            assert!(bytes[end..].iter().all(|&byte| byte == 0), "{} ends in rubbish", segment.display());
            log.extend_from_slice(&bytes[..end]);
        }
        log.into()
    }

    fn agreed_state(&self, cluster: &Cluster, index: usize) -> Result<PartitionState> {
        let states: Vec<_> =
            cluster.views_of(&self.name)?.into_iter().map(|view| view.partitions[index].clone()).collect();
        ensure!(states.iter().all(|state| *state == states[0]), "the brokers disagree: {states:?}");
        Ok(states[0].clone())
    }

    pub fn leader(&self, cluster: &Cluster, index: usize) -> Result<Connection> {
        let state = self.agreed_state(cluster, index)?;
        cluster.try_connect(state.leader).map_err(|error| error.context(format!("{state:?}")))
    }

    fn read(&self, cluster: &Cluster, index: usize) -> Result<Vec<Bytes>> {
        let (mut leader, mut found) = (self.leader(cluster, index)?, Vec::new());
        let latest = leader.list_offset(self.partition(index), LATEST)?;
        ensure!(latest.code.is_ok(), "{latest:?}");
        while (found.len() as i64) < latest.offset.0 {
            let (result, batches) = leader.fetch(self.partition(index), found.len() as i64)?;
            ensure!(result.code.is_ok() && !batches.is_empty(), "{result:?}");
            found.extend(values(batches));
        }
        Ok(found)
    }

    #[track_caller]
    fn assert_holds(&self, index: usize, found: &[Bytes], place: &str) {
        let expected = &self.acknowledged[index];
        let common = found.iter().zip(expected).take_while(|(found, expected)| found == expected).count();
        let show = |values: &[Bytes]| values.get(common).map(|value| value.slice(..value.len().min(40)));
        assert!(
            found == expected,
            "{}-{index} has {} records on {place} and acknowledged {}; offset {common} is {:?}, not {:?}",
            self.name,
            found.len(),
            expected.len(),
            show(found),
            show(expected)
        );
    }
}

/// Names its place, then fills up with noise.
pub(super) fn value(partition: usize, offset: usize, bytes: usize) -> Bytes {
    let mut value = format!("{partition}:{offset}:").into_bytes();
    let named = value.len();
    value.resize(bytes.max(named), 0);
    fastrand::Rng::with_seed((partition << 32 | offset) as u64).fill(&mut value[named..]);
    value.into()
}
