//! The operations on partitions. Each partition is allowed or refused by itself.

use std::io;
use std::time::Instant;

use bytes::BytesMut;
use millrace_wire::batch::BatchHeader;
use millrace_wire::client::{
    Acks, DeleteRecordsPartition, DeletedRecords, OffsetQuery, OffsetResult, PartitionProducers, ProduceResult,
};
use millrace_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId, Refusal, TopicId};

use super::{Caller, Operation, Resource};
use crate::broker::ops::{EpochEnd, EpochQuery, Fetch, Fetched, Unsent, unwritten};
use crate::replication::Writer;
use crate::runtime::net::Stream;
use crate::runtime::{Budget, Permit};

/// Of one connection's idempotent batches for unknown partitions. Each takes a place in a table shared by all.
pub const MAX_UNROUTED: usize = 1024;

/// None if the client is over its quota.
type Read = Result<Option<(Vec<Fetched>, Unsent)>, Refusal>;

impl Caller {
    /// The ACLs are asked first, so that the error does not tell whether a forbidden topic exists.
    pub fn find_topic(&self, operation: Operation, name: &str) -> Result<TopicId, ErrorCode> {
        self.check(operation, Resource::Topic(name)).map_err(|refusal| refusal.code)?;
        self.metadata().topic_ids.get(name).copied().ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION)
    }

    /// An unknown id is refused here, or its topic could appear between this check and the work.
    pub(super) fn check_topic(&self, operation: Operation, id: TopicId) -> Result<(), Refusal> {
        let metadata = self.metadata();
        let Some(topic) = metadata.topics.get(&id) else {
            return Err(self.shard.unknown(PartitionId { topic: id, index: 0 }));
        };
        self.check(operation, Resource::Topic(&topic.name)).map_err(|refusal| {
            // An id must not give away its name.
            if self.may(Operation::DESCRIBE, Resource::Topic(&topic.name)) {
                return refusal;
            }
            refusal.code.because(format!("the operation {operation} is not allowed on the topic with the id {id}"))
        })
    }

    /// The batches' quota is charged by `pace_produce`, before they are read.
    pub async fn produce(
        &self,
        mut batches: Vec<(PartitionId, BytesMut)>,
        acks: Acks,
        deadline: Instant,
        writer: Writer,
        memory: Option<Permit>,
    ) -> Result<impl Future<Output = Vec<ProduceResult>> + use<>, Refusal> {
        if let Writer::Transactional { id, .. } = &writer {
            self.check(Operation::WRITE, Resource::TransactionalId(id))?;
        }
        let mut unrouted = Vec::new();
        let refused = self.screen(&mut batches, |(partition, _)| self.check_topic(Operation::WRITE, partition.topic));
        let refused = refused.answer(|(partition, batch), refusal| {
            if refusal.code == ErrorCode::UNKNOWN_TOPIC_ID {
                unrouted.extend(idempotent(&batch).map(|header| (partition, header)));
            }
            unwritten(partition, refusal)
        });
        if !unrouted.is_empty() && !self.may_write_somewhere() {
            unrouted.clear();
        }
        self.count_unrouted(unrouted.len(), &batches)?;
        self.shard.note_unrouted(unrouted).await;
        let results = self.shard.produce(batches, acks, deadline, writer, memory).await?;
        Ok(async move { refused.among(results.await) })
    }

    /// The shard notes those of `allowed` that it cannot route.
    fn count_unrouted(&self, refused: usize, allowed: &[(PartitionId, BytesMut)]) -> Result<(), Refusal> {
        let metadata = self.metadata();
        let unknown =
            allowed.iter().filter(|(id, batch)| metadata.partition(*id).is_none() && idempotent(batch).is_some());
        self.unrouted.set(self.unrouted.get() + refused + unknown.count());
        self.check_unrouted().map_err(|error| ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(error.to_string()))
    }

    /// An error must end the connection. On a new one the producer starts again from its first unanswered batch.
    pub fn check_unrouted(&self) -> io::Result<()> {
        if self.unrouted.get() > MAX_UNROUTED {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it keeps producing to unknown partitions"));
        }
        Ok(())
    }

    /// For batches that `find_topic` allowed, and found no topic for.
    pub async fn note_unrouted(&self, refused: Vec<(PartitionId, BatchHeader)>) {
        self.shard.note_unrouted(refused).await;
    }

    /// `own` is the connection's budget for results, unless it has one fetch at a time.
    pub async fn fetch(&self, mut request: Fetch, client: &Stream, own: Option<&Budget>) -> Read {
        let Some(turn) = self.await_fetch_turn(&mut request).await else { return Ok(None) };
        let refused = self.screen(&mut request.partitions, |it| self.check_topic(Operation::READ, it.partition.topic));
        let refused = refused.answer(|wanted, refusal| Fetched::failed(wanted.partition, refusal.code));
        if !refused.is_empty() {
            request.max_wait_ms = 0;
        }
        let (fetched, unsent) = match own {
            Some(own) => self.shard.fetch(request, client, own).await?,
            None => self.shard.fetch_alone(request, client).await?,
        };
        Ok(turn.take(&fetched).then(|| (refused.among(fetched), unsent)))
    }

    pub async fn list_offsets(
        &self,
        mut queries: Vec<OffsetQuery>,
        read_committed: bool,
    ) -> Result<Vec<OffsetResult>, Refusal> {
        let refused = self.screen(&mut queries, |query| self.check_topic(Operation::DESCRIBE, query.partition.topic));
        let refused = refused.answer(|OffsetQuery { partition, .. }, Refusal { code, .. }| OffsetResult {
            partition,
            code,
            offset: Offset::NONE,
            timestamp: -1,
            leader_epoch: LeaderEpoch::NONE,
        });
        Ok(refused.among(self.shard.list_offsets(queries, read_committed).await?))
    }

    pub async fn epoch_ends(&self, mut queries: Vec<EpochQuery>) -> Vec<Result<EpochEnd, ErrorCode>> {
        let refused = self.screen(&mut queries, |query| self.check_topic(Operation::DESCRIBE, query.partition.topic));
        refused.answer(|_, refusal| Err(refusal.code)).among(self.shard.epoch_ends(queries).await)
    }

    pub async fn describe_producers(
        &self,
        mut partitions: Vec<PartitionId>,
    ) -> Result<Vec<PartitionProducers>, Refusal> {
        let refused = self.screen(&mut partitions, |partition| self.check_topic(Operation::READ, partition.topic));
        let refused = refused.answer(|partition, Refusal { code, .. }| PartitionProducers {
            partition,
            code,
            producers: Vec::new(),
        });
        Ok(refused.among(self.shard.describe_producers(partitions).await?))
    }

    pub async fn delete_records(
        &self,
        mut cuts: Vec<DeleteRecordsPartition>,
        deadline: Instant,
    ) -> Result<Vec<DeletedRecords>, Refusal> {
        let refused = self.screen(&mut cuts, |cut| self.check_topic(Operation::DELETE, cut.partition.topic));
        let refused = refused.answer(|cut, Refusal { code, .. }| DeletedRecords {
            partition: cut.partition,
            code,
            start_offset: Offset::NONE,
        });
        Ok(refused.among(self.shard.delete_records(cuts, deadline).await?))
    }
}

fn idempotent(batch: &[u8]) -> Option<BatchHeader> {
    BatchHeader::parse(batch).ok().filter(|header| header.base_sequence >= 0)
}
