//! Appending batches.

use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use millrace_wire::batch::{BatchHeader, Compression};
use millrace_wire::client::{Acks, ProduceResult};
use millrace_wire::{ErrorCode, Offset, PartitionId, Refusal};

use super::check_distinct;
use crate::broker::shard::Shard;
use crate::replication::{Append, ProduceError, Writer};
use crate::runtime::{self, Permit};
use crate::{log, txn};

/// A request's batches are checked without a pause, to keep their order, and tiny ones can inflate to gigabytes.
const MAX_INFLATING: Duration = Duration::from_millis(250);

type Batches = Vec<(PartitionId, BytesMut)>;

impl Shard {
    /// Returns once the batches have their places behind earlier requests'. The inner future gives their outcomes.
    ///
    /// `memory` is held until then even if that future is dropped, or clients that hang up could outrun the disk.
    pub async fn produce(
        self: &Rc<Self>,
        mut batches: Batches,
        acks: Acks,
        deadline: Instant,
        writer: Writer,
        memory: Option<Permit>,
    ) -> Result<impl Future<Output = Vec<ProduceResult>> + use<>, Refusal> {
        check_distinct(batches.iter().map(|(partition, _)| *partition))?;
        if let Writer::Transactional { id, .. } = &writer {
            txn::check_id(id)?;
        }
        let mut results = Vec::new();
        batches.retain(|&(partition, _)| {
            let Err(refusal) = self.check_is_open_to_clients(partition.topic) else { return true };
            results.push(unwritten(partition, refusal));
            false
        });
        let (groups, unknown) = self.route(batches, |(partition, _)| *partition);
        let refuse = |&(partition, _): &(PartitionId, _)| unwritten(partition, self.unknown(partition));
        results.extend(unknown.iter().map(refuse));
        let header = |(partition, batch): (_, BytesMut)| Some((partition, BatchHeader::parse(&batch).ok()?));
        self.note_unrouted(unknown.into_iter().filter_map(header).collect()).await;

        let mut parts = Vec::with_capacity(groups.len());
        for (owner, batches) in groups {
            let writer = writer.clone();
            parts.push(self.submit(owner, move |shard| shard.append(batches, acks, deadline, writer)).await);
        }
        let (reply, replied) = async_channel::bounded(1);
        runtime::spawn(async move {
            for part in parts {
                results.extend(part.result().await);
            }
            drop((memory, reply.try_send(results)));
        });
        Ok(async move { replied.recv().await.unwrap_or_default() })
    }

    pub(in crate::broker) fn append(
        self: Rc<Self>,
        batches: Batches,
        acks: Acks,
        deadline: Instant,
        writer: Writer,
    ) -> impl Future<Output = Vec<ProduceResult>> {
        let (token, outcomes) = self.answers.expect(batches.len());
        let (now, clock_ms) = (Instant::now(), log::now_ms());
        self.drive(|replicas| {
            for (partition, batch) in batches {
                let append = Append { token, partition, batch, acks, deadline, clock_ms, writer: writer.clone() };
                if now.elapsed() > MAX_INFLATING && is_compressed(&append.batch) {
                    let refusal = ErrorCode::REQUEST_TIMED_OUT.because("the request took too long to decompress");
                    replicas.handle_shed(&append, refusal);
                } else {
                    replicas.handle_append(append, now);
                }
            }
        });
        async move {
            let mut results: Vec<_> = outcomes.await.into_iter().map(|(id, outcome)| result(id, outcome)).collect();
            for result in results.iter_mut().filter(|result| result.code.is_ok()) {
                if let Some((start_offset, is_stamped)) = self.replicas.borrow().produce_facts(result.partition) {
                    (result.start_offset, result.append_time_ms) =
                        (start_offset, if is_stamped { clock_ms } else { -1 });
                }
            }
            results
        }
    }

    /// Any shard may turn out to lead these partitions, and must not let the producer's next batch overtake this one.
    pub async fn note_unrouted(self: &Rc<Self>, refused: Vec<(PartitionId, BatchHeader)>) {
        if refused.is_empty() {
            return;
        }
        for shard in 0..self.common.router.shards() {
            let refused = refused.clone();
            let note = move |shard: Rc<Shard>| {
                let mut replicas = shard.replicas.borrow_mut();
                refused.iter().for_each(|(partition, header)| replicas.handle_unrouted(*partition, header));
                std::future::ready(())
            };
            self.submit(shard, note).await;
        }
    }
}

fn is_compressed(batch: &[u8]) -> bool {
    BatchHeader::parse(batch).is_ok_and(|header| header.compression() != Ok(Compression::None))
}

pub(in crate::broker) fn unwritten(partition: PartitionId, refusal: Refusal) -> ProduceResult {
    result(partition, Err(ProduceError { refusal, maybe_written: false }))
}

fn result(partition: PartitionId, outcome: Result<Offset, ProduceError>) -> ProduceResult {
    let (base_offset, Refusal { code, message }, maybe_written) = match outcome {
        Ok(base_offset) => (base_offset, ErrorCode::NONE.because(""), false),
        Err(ProduceError { refusal, maybe_written }) => (Offset::NONE, refusal, maybe_written),
    };
    ProduceResult {
        partition,
        code,
        message,
        base_offset,
        maybe_written,
        append_time_ms: -1,
        start_offset: Offset::NONE,
    }
}
