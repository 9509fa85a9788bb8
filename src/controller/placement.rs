//! Which brokers hold the replicas of new partitions.

use std::collections::BTreeMap;

use millrace_wire::common::ReplicaSet;
use millrace_wire::{BrokerId, Placement};

use super::nodes::Assignment;

/// A broker that takes partitions. Those without a rack count as one rack.
#[derive(Clone, Copy, Debug)]
pub struct Host<'a> {
    pub id: BrokerId,
    pub rack: Option<&'a str>,
}

/// Internal topics are placed from 0, and do not move the cluster's count.
pub fn is_internal(topic: &str) -> bool {
    matches!(topic, "__consumer_offsets" | "__transaction_state")
}

/// Replica j of the cluster's i-th partition goes to broker (i + j) mod n, except that brokers are passed over for those
/// whose racks have fewer of its replicas. `hosts` is sorted by id, and has at least `replicas` entries.
pub fn place(hosts: &[Host], placed: u64, partitions: usize, replicas: usize) -> Vec<Assignment> {
    let hosts = alternate_racks(hosts);
    let mut led_by = BTreeMap::new();
    let assign = |count: u64| {
        let first = (count % hosts.len() as u64) as usize;
        Assignment {
            replicas: led_by.entry(first).or_insert_with(|| spread(&hosts, first, replicas)).clone(),
            placement: Placement { count, brokers: hosts.len() as u32 },
        }
    };
    (placed..).take(partitions).map(assign).collect()
}

/// The first broker of each rack, then the second of each, and so on, so that followers are spread like leaders.
fn alternate_racks<'a>(hosts: &[Host<'a>]) -> Vec<Host<'a>> {
    let mut racks = BTreeMap::new();
    let mut rank = |host: &Host<'a>| {
        let (first, seen) = racks.entry(host.rack).or_insert((host.id, 0));
        *seen += 1;
        (*seen, *first)
    };
    let ranked: BTreeMap<_, _> = hosts.iter().map(|host| (rank(host), *host)).collect();
    ranked.into_values().collect()
}

fn spread(hosts: &[Host], first: usize, replicas: usize) -> Vec<BrokerId> {
    let mut left: Vec<_> = hosts[first..].iter().chain(&hosts[..first]).collect();
    let mut used = BTreeMap::<_, usize>::new();
    let take = || {
        let best = (0..left.len()).min_by_key(|&position| used.get(&left[position].rack).copied())?;
        let host = left.remove(best);
        *used.entry(host.rack).or_default() += 1;
        Some(host.id)
    };
    std::iter::from_fn(take).take(replicas).collect()
}

/// The user has chosen the brokers. Shards still follow the running count.
pub fn place_as_given(brokers: usize, placed: u64, given: &[ReplicaSet]) -> Vec<Assignment> {
    let assign = |(count, set): (u64, &ReplicaSet)| Assignment {
        replicas: set.brokers.clone(),
        placement: Placement { count, brokers: brokers as u32 },
    };
    (placed..).zip(given).map(assign).collect()
}

/// What is wrong with the replicas that a user has chosen for a partition. `objection` says why a broker will not do.
pub fn fault_in(replicas: &[BrokerId], objection: impl Fn(BrokerId) -> Option<&'static str>) -> Option<String> {
    let fault = |(position, broker): (usize, &BrokerId)| match objection(*broker) {
        Some(objection) => Some(format!("is assigned to broker {broker}, which {objection}")),
        None => replicas[..position].contains(broker).then(|| format!("is assigned to broker {broker} twice")),
    };
    if replicas.is_empty() { Some("has no replicas".to_owned()) } else { replicas.iter().enumerate().find_map(fault) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn placed(hosts: &[(i32, &str)], placed: u64, partitions: usize, replicas: usize) -> Vec<Vec<i32>> {
        let hosts = hosts.iter().map(|&(id, rack)| Host { id: BrokerId(id), rack: (!rack.is_empty()).then_some(rack) });
        let assignments = place(&Vec::from_iter(hosts), placed, partitions, replicas);
        assignments.iter().map(|assignment| assignment.replicas.iter().map(|id| id.0).collect()).collect()
    }

    #[test]
    fn replicas_follow_the_formula_from_the_running_count() {
        for hosts in [[(2, ""), (5, ""), (9, "")], [(2, "c"), (5, "b"), (9, "a")]] {
            assert_eq!(placed(&hosts, 0, 4, 2), [[2, 5], [5, 9], [9, 2], [2, 5]]);
            assert_eq!(placed(&hosts, 4, 1, 2), [[5, 9]]);
        }
    }

    #[test]
    fn no_rack_gets_a_second_replica_before_each_has_one() {
        let even = [(0, "a"), (1, "a"), (2, "b"), (3, "b"), (4, "c"), (5, "c")];
        assert_eq!(placed(&even, 0, 6, 3), [[0, 2, 4], [2, 4, 1], [4, 1, 3], [1, 3, 5], [3, 5, 0], [5, 0, 2]]);
        let uneven = [(0, "a"), (1, "a"), (2, "a"), (3, "b")];
        assert_eq!(placed(&uneven, 0, 4, 3), [[0, 3, 1], [3, 1, 2], [1, 3, 2], [2, 3, 0]]);
    }
}
