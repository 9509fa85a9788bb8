//! What a partition's leader does for transactions: writing markers, and describing producers.

use std::future::ready;
use std::rc::Rc;
use std::time::Instant;

use millrace_wire::client::{PartitionProducers, ProducerState};
use millrace_wire::{CoordinatorEpoch, ErrorCode, LeaderEpoch, Offset, PartitionId, ProducerId, Refusal};

use super::check_distinct;
use crate::broker::shard::Shard;
use crate::log::{self, ProducerEntry};
use crate::replication::{Ending, Verification};

/// In one response, which then has some 20 MB at most.
const MAX_DESCRIBED_PRODUCERS: usize = 400_000;

impl Shard {
    /// The outcomes, in the same order, once the markers are committed. A partition may have several.
    pub async fn write_markers(self: &Rc<Self>, endings: Vec<Ending>, deadline: Instant) -> Vec<Result<(), Refusal>> {
        let (groups, unknown) = self.route(endings.into_iter().enumerate().collect(), |(_, ending)| ending.partition);
        let refuse = |(position, ending): (_, Ending)| (position, Err(self.unknown(ending.partition)));
        let mut outcomes: Vec<_> = unknown.into_iter().map(refuse).collect();
        let mut parts = Vec::with_capacity(groups.len());
        for (owner, group) in groups {
            parts.push(self.submit(owner, move |shard| shard.write_markers_here(group, deadline)).await);
        }
        for part in parts {
            outcomes.extend(part.result().await);
        }
        outcomes.sort_by_key(|(position, _)| *position);
        outcomes.into_iter().map(|(_, outcome)| outcome).collect()
    }

    fn write_markers_here(
        self: Rc<Self>,
        endings: Vec<(usize, Ending)>,
        deadline: Instant,
    ) -> impl Future<Output = Vec<(usize, Result<(), Refusal>)>> {
        let (now, clock_ms, mut answers) = (Instant::now(), log::now_ms(), Vec::with_capacity(endings.len()));
        self.drive(|replicas| {
            for (position, ending) in endings {
                let (token, answer) = self.answers.expect(1);
                replicas.handle_marker(token, ending, deadline, clock_ms, now);
                answers.push((position, answer));
            }
        });
        async move {
            let mut outcomes = Vec::with_capacity(answers.len());
            for (position, answer) in answers {
                let (_, outcome) = answer.await.remove(0);
                outcomes.push((position, outcome.map(drop).map_err(|error| error.refusal)));
            }
            outcomes
        }
    }

    pub(in crate::broker) fn verify(self: &Rc<Self>, asked: Verification) {
        let refusal = ErrorCode::COORDINATOR_NOT_AVAILABLE.because("there is no transaction coordinator");
        self.drive(|replicas| replicas.handle_verified(&asked, Err(refusal), Instant::now()));
    }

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
