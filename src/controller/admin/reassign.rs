//! Whether a move can begin, change its target or be cancelled.

use millrace_wire::admin::Reassignment;
use millrace_wire::{ErrorCode, Refusal};

use crate::controller::cluster::Cluster;
use crate::controller::nodes::{self, MoveNode};
use crate::controller::placement;
use crate::controller::plan::Write;

/// A broker that is down may be named: the move then waits for it.
pub fn begin(cluster: &Cluster, wanted: &Reassignment, write: &mut Write) -> Result<(), Refusal> {
    let Reassignment { topic, index, replicas, cancel } = wanted;
    let (_, partition) = cluster.topics.find_partition(topic, *index)?;
    let original = partition.moving.as_ref().map_or(&partition.replicas, |moving| &moving.original);
    let objection = |id| match (cluster.brokers.is_known(id), cluster.brokers.holds_partitions(id)) {
        _ if partition.replicas.contains(&id) => None,
        (false, _) => Some("has never been in this cluster"),
        (true, holds) => (!holds).then_some("only votes"),
    };
    let target = if *cancel {
        if partition.moving.is_none() {
            return Err(ErrorCode::NO_REASSIGNMENT_IN_PROGRESS.because(format!("{topic}-{index} is not being moved")));
        }
        original
    } else if let Some(fault) = placement::fault_in(replicas, objection) {
        return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because(format!("{topic}-{index} {fault}")));
    } else {
        replicas
    };
    if target != partition.target() {
        let node = MoveNode { original: original.clone(), target: target.clone() };
        write.ops.push(nodes::set(nodes::move_path(topic, *index), &node));
    }
    Ok(())
}
