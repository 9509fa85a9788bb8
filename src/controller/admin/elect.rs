//! Elections that an operator asks for.

use millrace_wire::admin::{AdminResult, Election};
use millrace_wire::{BrokerId, ErrorCode, PartitionId, Refusal};

use super::Progress;
use crate::controller::cluster::{Cluster, Partition};
use crate::controller::election::Standing;
use crate::controller::nodes::{self, BadNode, ElectionNode};
use crate::controller::plan::Write;
use crate::quorum::Tree;

/// Adds the partitions that can have their election to those that wait for one.
pub fn begin(
    cluster: &Cluster,
    tree: &Tree,
    election: &Election,
    write: &mut Write,
) -> Result<Vec<AdminResult>, BadNode> {
    let path = if election.unclean { nodes::UNCLEAN_ELECTION } else { nodes::PREFERRED_ELECTION };
    let mut node = nodes::read::<ElectionNode>(tree, path)?.unwrap_or_default();
    let mut judge = |topic: &str, index| {
        let outcome = cluster.topics.find_partition(topic, index).and_then(|(id, partition)| {
            if is_settled(election, partition) {
                let cause = if election.unclean { "has a leader" } else { "is led by its preferred replica" };
                return Err(ErrorCode::ELECTION_NOT_NEEDED.because(format!("{topic}-{index} {cause} already")));
            }
            if !has_candidate(cluster, election, id, partition) {
                return Err(no_candidate(election, topic, index));
            }
            node.partitions.entry(id.topic).or_default().insert(index);
            Ok(())
        });
        AdminResult::new(topic, index, outcome)
    };
    let results: Vec<_> = if election.all {
        let unsettled = cluster.topics.partitions().filter(|(_, partition)| !is_settled(election, partition));
        unsettled.map(|(id, _)| judge(&cluster.topics.by_id[&id.topic].name, id.index)).collect()
    } else {
        election.partitions.iter().map(|named| judge(&named.topic, named.index)).collect()
    };
    if results.iter().any(|result| result.code.is_ok()) {
        write.ops.push(nodes::set(path.to_owned(), &node));
    }
    Ok(results)
}

/// A candidate can fail between the request and its election.
pub fn conclude(cluster: &Cluster, election: &Election, mut results: Vec<AdminResult>) -> Progress {
    for result in results.iter_mut().filter(|result| result.code.is_ok()) {
        let outcome = match cluster.topics.find_partition(&result.topic, result.index) {
            Ok((_, partition)) if is_settled(election, partition) => continue,
            Ok((id, _)) if election.unclean && cluster.unclean_wanted.contains(&id) => return Progress::Later,
            Ok(_) => no_candidate(election, &result.topic, result.index),
            Err(refusal) => refusal,
        };
        (result.code, result.message) = (outcome.code, outcome.message);
    }
    Progress::Done(results)
}

fn is_settled(election: &Election, partition: &Partition) -> bool {
    if election.unclean { partition.leader() != BrokerId::NONE } else { partition.is_led_by_preferred() }
}

fn has_candidate(cluster: &Cluster, election: &Election, id: PartitionId, partition: &Partition) -> bool {
    let live = |broker: &BrokerId| cluster.brokers.standing(*broker, id) == Standing::Live;
    let in_sync = |broker: &BrokerId| partition.state.as_ref().is_some_and(|state| state.isr.contains(broker));
    if election.unclean {
        partition.replicas.iter().any(live)
    } else {
        partition.replicas.first().is_some_and(|broker| live(broker) && in_sync(broker))
    }
}

fn no_candidate(election: &Election, topic: &str, index: i32) -> Refusal {
    if election.unclean {
        ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE.because(format!("no replica of {topic}-{index} is live"))
    } else {
        let message = format!("the preferred replica of {topic}-{index} is not live and in sync");
        ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE.because(message)
    }
}
