//! Describing a partition's producers and their open transactions.

use std::future::ready;
use std::rc::Rc;

use millrace_wire::client::{PartitionProducers, ProducerState};
use millrace_wire::{CoordinatorEpoch, ErrorCode, LeaderEpoch, Offset, PartitionId, ProducerId, Refusal};

use super::check_distinct;
use crate::broker::shard::Shard;
use crate::log::ProducerEntry;

/// In one response, which then has some 20 MB at most.
const MAX_DESCRIBED_PRODUCERS: usize = 400_000;

impl Shard {
    /// The results, in the same order.
    pub(in crate::broker) async fn describe_producers(
        self: &Rc<Self>,
        partitions: Vec<PartitionId>,
    ) -> Result<Vec<PartitionProducers>, Refusal> {
        check_distinct(partitions.iter().copied())?;
        let (mut described, mut total) = (Vec::with_capacity(partitions.len()), 0);
        // A few at a time, since each may have thousands of producers.
        for some in partitions.chunks(16) {
            let found = self.ask_owners(some.to_vec(), |&id| id, |shard, id| ready(shard.producers_of(id))).await;
            for (&partition, found) in some.iter().zip(found) {
                let code = found.as_ref().err().copied().unwrap_or(ErrorCode::NONE);
                let producers = found.unwrap_or_default();
                total += producers.len();
                described.push(PartitionProducers { partition, code, producers });
            }
            if total > MAX_DESCRIBED_PRODUCERS {
                let cause = format!("these partitions have over {MAX_DESCRIBED_PRODUCERS} producers: ask about fewer");
                return Err(ErrorCode::INVALID_REQUEST.because(cause));
            }
        }
        Ok(described)
    }

    fn producers_of(&self, partition: PartitionId) -> Result<Vec<ProducerState>, ErrorCode> {
        let log = self.replicas.borrow().led_log(partition, LeaderEpoch::NONE).cloned()?;
        Ok(log.with_producers(|producers| producers.iter().map(describe).collect()))
    }
}

fn describe((producer_id, entry): (ProducerId, &ProducerEntry)) -> ProducerState {
    ProducerState {
        producer_id,
        producer_epoch: entry.epoch,
        last_sequence: entry.batches.last().map_or(-1, |batch| batch.last_sequence),
        last_timestamp: entry.written_at_ms,
        coordinator_epoch: entry.marker.map_or(CoordinatorEpoch::NONE, |marker| marker.coordinator_epoch),
        transaction_start: entry.open.unwrap_or(Offset::NONE),
    }
}
