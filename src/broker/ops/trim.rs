//! Deleting a partition's oldest records on request.

use std::rc::Rc;
use std::time::Instant;

use millrace_wire::client::{DeleteRecordsPartition, DeletedRecords};
use millrace_wire::{ErrorCode, Offset, PartitionId, Refusal};

use super::check_distinct;
use crate::broker::shard::{Interest, Shard};
use crate::runtime;

impl Shard {
    /// The results, in the request's order. Each comes once every replica in sync has stored its new start.
    pub async fn delete_records(
        self: &Rc<Self>,
        cuts: Vec<DeleteRecordsPartition>,
        deadline: Instant,
    ) -> Result<Vec<DeletedRecords>, Refusal> {
        let partitions: Vec<_> = cuts.iter().map(|cut| cut.partition).collect();
        check_distinct(partitions.iter().copied())?;
        // All are begun before any is awaited, so that their writes overlap.
        let begin = |shard: Rc<Self>, DeleteRecordsPartition { partition, offset }| async move {
            shard.check_is_open_to_clients(partition.topic).map_err(|refusal| refusal.code)?;
            shard.drive(|replicas| replicas.handle_delete_records(partition, offset, Instant::now()))
        };
        let begun = self.ask_owners(cuts, |cut| cut.partition, begin).await;
        let waits = partitions.iter().zip(begun).map(|(&partition, begun)| (partition, begun, deadline)).collect();
        let finish = |shard: Rc<Self>, (partition, begun, deadline): (_, Result<_, _>, _)| async move {
            let reached = runtime::timeout_at(deadline, shard.await_low_watermark(partition, begun?)).await;
            reached.unwrap_or(Err(ErrorCode::REQUEST_TIMED_OUT))
        };
        let finished = self.ask_owners(waits, |wait| wait.0, finish).await;
        let result = |(partition, start): (_, Result<_, _>)| DeletedRecords {
            partition,
            code: start.err().unwrap_or(ErrorCode::NONE),
            start_offset: start.unwrap_or(Offset::NONE),
        };
        Ok(partitions.into_iter().zip(finished).map(result).collect())
    }

    async fn await_low_watermark(&self, partition: PartitionId, wanted: Offset) -> Result<Offset, ErrorCode> {
        let watch = self.watchers.watch(vec![Interest::Partition(partition)]);
        loop {
            let reached = self.replicas.borrow().low_watermark(partition)?;
            if reached >= wanted {
                return Ok(reached);
            }
            watch.changed().await;
        }
    }
}
