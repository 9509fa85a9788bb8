//! Where a call about a transaction goes, and what it becomes there.

use millrace_wire::batch::Marker;
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::peer::{Call, MarkerCall, VerifyCall};
use millrace_wire::txn::{TRANSACTIONS_TOPIC, Transactor};
use millrace_wire::{ErrorCode, LeaderEpoch, PartitionId, PartitionState, Refusal};

use super::{Request, Surroundings, home_of};
use crate::broker::metadata::Metadata;
use crate::replication::{Ending, ReplicaLog, Verification};
use crate::txn;

pub enum Delivery {
    /// For `Replicas::handle_marker`.
    Append(Ending),
    /// For that partition's `Tenure`.
    Coordinate(PartitionId, Request),
}

/// The partition whose leader must take the call.
pub(super) fn target_of<'a>(call: &Call, metadata: &'a Metadata) -> Result<(PartitionId, &'a PartitionState), Refusal> {
    let partition = match call {
        Call::Marker(marker) => Some(marker.partition),
        Call::Watermarks(_) => None,
        Call::Verify(VerifyCall { transactional_id, .. }) => {
            txn::check_id(transactional_id)?;
            home_of(metadata, TRANSACTIONS_TOPIC, transactional_id)
        }
    };
    let found = partition.and_then(|partition| Some((partition, metadata.partition(partition)?)));
    found.ok_or_else(|| ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because("this broker does not know the call's partition"))
}

impl From<Ending> for Call {
    fn from(Ending { partition, marker, bumped }: Ending) -> Self {
        let Marker { producer_id, producer_epoch, coordinator_epoch, committed } = marker;
        let leader_epoch = LeaderEpoch::NONE;
        MarkerCall { partition, leader_epoch, producer_id, producer_epoch, coordinator_epoch, committed, bumped }.into()
    }
}

impl From<&Verification> for Call {
    fn from(asked: &Verification) -> Self {
        let Verification { producer_id, producer_epoch, partition, add, .. } = *asked;
        let (transactional_id, topic) = (asked.transactional_id.to_string(), asked.topic.to_string());
        VerifyCall { transactional_id, producer_id, producer_epoch, topic, partition, add }.into()
    }
}

impl<L: ReplicaLog> Surroundings<'_, L> {
    /// On the shard that owns the call's partition.
    pub fn accept(&self, call: Call) -> Result<Delivery, Refusal> {
        let (target, _) = target_of(&call, self.metadata)?;
        match call {
            Call::Marker(call) => self.accept_marker(call),
            Call::Watermarks(_) => unreachable!("it has no target"),
            Call::Verify(VerifyCall { transactional_id, producer_id, producer_epoch, topic, partition, add }) => {
                let producer = Transactor { transactional_id, producer_id, producer_epoch };
                let partition = txn::Partition { topic: topic.into(), id: partition };
                let request = match add {
                    true => txn::Request::Add(producer, vec![partition]),
                    false => txn::Request::Verify(producer, partition),
                };
                Ok(Delivery::Coordinate(target, request.into()))
            }
        }
    }

    fn accept_marker(&self, call: MarkerCall) -> Result<Delivery, Refusal> {
        let MarkerCall { partition, producer_id, producer_epoch, coordinator_epoch, committed, bumped, .. } = call;
        // One that was sent to an earlier leader may have been repeated since, and would end the next transaction.
        if let Err(code) = self.replicas.led_log(partition, call.leader_epoch) {
            return Err(code.because(format!("this broker does not lead {partition} in the marker's epoch")));
        }
        let marker = Marker { producer_id, producer_epoch, coordinator_epoch, committed };
        let ending = Ending { partition, marker, bumped };
        match self.metadata.topics[&partition.topic].name.as_str() {
            OFFSETS_TOPIC => Ok(Delivery::Coordinate(partition, Request::Marker(ending))),
            TRANSACTIONS_TOPIC => {
                Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(format!("{TRANSACTIONS_TOPIC} takes no markers")))
            }
            _ => Ok(Delivery::Append(ending)),
        }
    }
}
