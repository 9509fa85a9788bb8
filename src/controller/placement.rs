//! Which brokers hold a new topic's replicas.

use millrace_wire::common::ReplicaSet;
use millrace_wire::{BrokerId, Placement};

use super::nodes::Assignment;

/// Internal topics are placed from 0, and do not move the cluster's count.
pub fn is_internal(topic: &str) -> bool {
    matches!(topic, "__consumer_offsets" | "__transaction_state")
}

/// Replica j of the cluster's i-th partition goes to broker (i + j) mod n. `brokers` is sorted, and not empty.
pub fn place(brokers: &[BrokerId], placed: u64, partitions: usize, replicas: usize) -> Vec<Assignment> {
    let assign = |count: u64| {
        let first = (count % brokers.len() as u64) as usize;
        Assignment {
            replicas: brokers.iter().cycle().skip(first).take(replicas).copied().collect(),
            placement: Placement { count, brokers: brokers.len() as u32 },
        }
    };
    (placed..).take(partitions).map(assign).collect()
}

/// The user has chosen the brokers. Shards still follow the running count.
pub fn place_as_given(brokers: usize, placed: u64, given: &[ReplicaSet]) -> Vec<Assignment> {
    let assign = |(count, set): (u64, &ReplicaSet)| Assignment {
        replicas: set.brokers.clone(),
        placement: Placement { count, brokers: brokers as u32 },
    };
    (placed..).zip(given).map(assign).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_follow_the_formula_from_the_running_count() {
        let ids = |placed, partitions| -> Vec<Vec<i32>> {
            let assignments = place(&[2, 5, 9].map(BrokerId), placed, partitions, 2);
            assignments.iter().map(|assignment| assignment.replicas.iter().map(|id| id.0).collect()).collect()
        };
        assert_eq!(ids(0, 4), [[2, 5], [5, 9], [9, 2], [2, 5]]);
        assert_eq!(ids(4, 1), [[5, 9]]);
    }
}
