//! Whether a batch may begin, continue or end a transaction on a partition.

use std::time::Instant;

use millrace_wire::batch::{BatchHeader, Marker};
use millrace_wire::client::Acks;
use millrace_wire::{
    CoordinatorEpoch, ErrorCode, LeaderEpoch, Offset, PartitionId, ProducerEpoch, ProducerId, Refusal,
};

use super::sequence::check_epoch;
use super::{Append, ReplicaLog, Replicas, Writer};
use crate::log::ProducerEntry;

/// A marker for one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub partition: PartitionId,
    /// An operator's has `CoordinatorEpoch::NONE`.
    pub marker: Marker,
    /// The producer's epoch was raised to end the transaction. One that is open in the marker's epoch is then the next.
    pub bumped: bool,
}

/// Taken before a coordinator is asked about a transaction. Its answer is void if a marker comes in between, since a
/// batch that followed that marker would open a transaction that nobody ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    leader_epoch: LeaderEpoch,
    /// The end of the log.
    since: Offset,
    is_open: bool,
    /// The producer may begin a transaction before the markers of its last one are written.
    may_overlap: bool,
}

impl Guard {
    pub(super) fn new(leader_epoch: LeaderEpoch, since: Offset, may_overlap: bool) -> Self {
        Self { leader_epoch, since, is_open: false, may_overlap }
    }

    /// The transaction is already open here, so there is nothing to ask.
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    pub(super) fn holds(&self, known: Option<&ProducerEntry>) -> bool {
        let last = known.and_then(|entry| entry.marker);
        last.is_none_or(|marker| marker.offset < self.since || (self.may_overlap && marker.ended_earlier_epoch))
    }

    pub(super) fn check(
        &self,
        batch: &BatchHeader,
        leader_epoch: LeaderEpoch,
        known: Option<&ProducerEntry>,
    ) -> Result<(), Refusal> {
        check_epoch(batch.producer_id, batch.producer_epoch, known)?;
        if leader_epoch != self.leader_epoch || !self.holds(known) || awaits_marker(batch.producer_epoch, known) {
            return Err(unverified(batch));
        }
        Ok(())
    }
}

/// Whether a transaction of an earlier epoch is open. A batch of this one would become part of it.
pub(super) fn awaits_marker(epoch: ProducerEpoch, known: Option<&ProducerEntry>) -> bool {
    known.is_some_and(|entry| entry.open.is_some() && entry.epoch < epoch)
}

fn unverified(batch: &BatchHeader) -> Refusal {
    let cause = format!("the transaction of producer {} is not known to include this partition", batch.producer_id);
    ErrorCode::INVALID_TXN_STATE.because(cause)
}

/// For a client's batch that is next in its producer's sequence.
pub(super) fn check_client(
    batch: &BatchHeader,
    writer: &Writer,
    acks: Acks,
    known: Option<&ProducerEntry>,
    is_verified: bool,
) -> Result<(), Refusal> {
    let producer = batch.producer_id;
    if !batch.is_transactional() {
        let Some(first) = known.and_then(|entry| entry.open) else { return Ok(()) };
        let cause = format!("producer {producer} has a transaction open since offset {first}, and wrote outside it");
        Err(ErrorCode::INVALID_TXN_STATE.because(cause))
    } else if *writer == Writer::Client {
        let cause = "a batch is transactional, but its request has no transactional id";
        Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED.because(cause))
    } else if acks != Acks::All {
        Err(ErrorCode::INVALID_REQUIRED_ACKS.because("a transaction's batches need acks=all"))
    } else if is_verified || known.is_some_and(|entry| entry.is_open_in(batch.producer_epoch)) {
        Ok(())
    } else {
        Err(unverified(batch))
    }
}

/// It takes the last coordinator's epoch, and no new producer epoch, or it would fence the coordinator's own markers.
fn operators_marker(marker: Marker, known: Option<&ProducerEntry>) -> Result<Marker, Refusal> {
    let Marker { producer_id: producer, producer_epoch: epoch, .. } = marker;
    let Some(entry) = known.filter(|entry| entry.open.is_some()) else {
        return Err(ErrorCode::INVALID_TXN_STATE.because(format!("producer {producer} has no transaction open here")));
    };
    if entry.epoch != epoch {
        let cause = format!("the open transaction of producer {producer} has epoch {}, not {epoch}", entry.epoch);
        return Err(ErrorCode::INVALID_PRODUCER_EPOCH.because(cause));
    }
    Ok(Marker { coordinator_epoch: entry.marker.map_or(CoordinatorEpoch(0), |last| last.coordinator_epoch), ..marker })
}

/// Gives the marker to store.
///
/// A repeat passes if it finds nothing open: a coordinator that takes over cannot know which markers were written.
pub(super) fn check_marker(batch: &[u8], bumped: bool, known: Option<&ProducerEntry>) -> Result<Marker, Refusal> {
    let Some(marker @ Marker { producer_id: producer, producer_epoch: epoch, coordinator_epoch, .. }) =
        Marker::parse(batch).filter(|marker| marker.producer_id.0 >= 0 && marker.producer_epoch.0 >= 0)
    else {
        return Err(ErrorCode::INVALID_RECORD.because("a marker needs a producer id and an epoch"));
    };
    if coordinator_epoch == CoordinatorEpoch::NONE {
        return operators_marker(marker, known);
    }
    check_epoch(producer, epoch, known)?;
    if bumped && known.is_some_and(|entry| entry.is_open_in(epoch)) {
        let cause = format!("producer {producer} has begun another transaction in epoch {epoch}");
        return Err(ErrorCode::INVALID_PRODUCER_EPOCH.because(cause));
    }
    match known.and_then(|entry| entry.marker).map(|last| last.coordinator_epoch) {
        Some(later) if later > coordinator_epoch => Err(ErrorCode::TRANSACTION_COORDINATOR_FENCED
            .because(format!("producer {producer} has a coordinator of epoch {later}, not {coordinator_epoch}"))),
        _ => Ok(marker),
    }
}

impl<L: ReplicaLog> Replicas<L> {
    /// One `Output::Produced` answers it, once it is committed.
    pub fn handle_marker(&mut self, token: u64, ending: Ending, deadline: Instant, clock_ms: i64, now: Instant) {
        let Ending { partition, marker, bumped } = ending;
        let (batch, writer) = (marker.batch(clock_ms), Writer::Coordinator { bumped });
        self.handle_append(Append { token, partition, batch, acks: Acks::All, deadline, clock_ms, writer }, now);
    }

    /// The marker to store, if a leader's producer state lets it be appended now.
    pub fn would_take(&self, Ending { partition, marker, bumped }: &Ending) -> Result<Marker, Refusal> {
        check_marker(&marker.batch(0), *bumped, self.known(*partition, marker.producer_id)?.as_ref())
    }

    /// Likewise for a `Writer::Guarded` batch. False if the coordinator must be asked again.
    pub fn still_holds(
        &self,
        partition: PartitionId,
        guard: &Guard,
        producer: ProducerId,
        epoch: ProducerEpoch,
    ) -> Result<bool, Refusal> {
        let known = self.known(partition, producer)?;
        check_epoch(producer, epoch, known.as_ref())?;
        if awaits_marker(epoch, known.as_ref()) {
            return Err(ErrorCode::CONCURRENT_TRANSACTIONS.because("the transaction before it has not ended"));
        }
        Ok(guard.holds(known.as_ref()))
    }

    fn known(&self, partition: PartitionId, producer: ProducerId) -> Result<Option<ProducerEntry>, Refusal> {
        Ok(self.leading(partition)?.producer(producer))
    }

    fn leading(&self, partition: PartitionId) -> Result<&L, Refusal> {
        let not_led = |code: ErrorCode| code.because(format!("broker {} does not lead {partition}", self.me));
        self.led_log(partition, LeaderEpoch::NONE).map_err(not_led)
    }

    /// For a later `Writer::Guarded`.
    pub fn guard(&self, partition: PartitionId, producer: ProducerId, epoch: ProducerEpoch) -> Result<Guard, Refusal> {
        let log = self.leading(partition)?;
        let known = log.producer(producer);
        check_epoch(producer, epoch, known.as_ref())?;
        let is_open = known.is_some_and(|entry| entry.is_open_in(epoch));
        Ok(Guard { is_open, ..Guard::new(self.leader_epoch(partition), log.end_offset(), true) })
    }
}
