//! AlterPartitionReassignments, ListPartitionReassignments, ElectLeaders and DescribeLogDirs.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_wire::admin::{AdminRequest, Election, NamedPartition, Reassignment};
use millrace_wire::client::ReplicaStatus;
use millrace_wire::common::check_topic_name;
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, PartitionState, Refusal};

use super::changes::{self, Outcome, code_and_message};
use super::partitions;
use crate::broker::caller::{Caller, Operation, Resource};
use crate::runtime;

pub async fn reassign(
    caller: &Rc<Caller>,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let AlterPartitionReassignmentsRequest { timeout_ms, allow_replication_factor_change, topics } = request;
    if let Err(Refusal { code, message }) = caller.check(Operation::ALTER, Resource::Cluster) {
        return AlterPartitionReassignmentsResponse { code, message: Some(message), ..Default::default() };
    }
    let metadata = caller.metadata();
    let item = |name: &str, ReassignablePartition { index, replicas }: &ReassignablePartition| {
        let NamedPartition { topic, index } = named(name, *index)?;
        if let Some(replicas) = replicas.as_ref().filter(|_| !allow_replication_factor_change)
            && let Some(state) = partitions::named(&metadata, name, index).and_then(|id| metadata.partition(id))
            && state.target().len() != replicas.len()
        {
            let (old, new) = (state.target().len(), replicas.len());
            let message = format!("the replication factor would change from {old} to {new}, which the request forbids");
            return Err(ErrorCode::INVALID_REPLICATION_FACTOR.because(message));
        }
        Ok(Reassignment { topic, index, cancel: replicas.is_none(), replicas: replicas.clone().unwrap_or_default() })
    };
    let items = topics.iter().flat_map(|topic| topic.partitions.iter().map(|it| item(&topic.name, it))).collect();
    let request = |reassign| AdminRequest { reassign, ..Default::default() };
    let outcomes = changes::make(caller, items, timeout_ms, request).await;
    let asked = topics.into_iter().map(|ReassignableTopic { name, partitions }| NamedPartitions {
        name,
        partitions: partitions.iter().map(|partition| partition.index).collect(),
    });
    let topics = by_topic(asked, outcomes);
    AlterPartitionReassignmentsResponse { allow_replication_factor_change, topics, ..Default::default() }
}

pub fn list(caller: &Caller, request: ListPartitionReassignmentsRequest) -> ListPartitionReassignmentsResponse {
    let (wanted, mut response) = (Wanted::new(request.topics), ListPartitionReassignmentsResponse::default());
    let metadata = match caller.whole_metadata() {
        Ok(metadata) => metadata,
        Err(Refusal { code, message }) => {
            return ListPartitionReassignmentsResponse { code, message: Some(message), ..response };
        }
    };
    for topic in metadata.topics.values() {
        let moving = topic.partitions.iter().filter(|state| state.is_moving() && wanted.has(&topic.name, state.index));
        let describe = |PartitionState { index, replicas, adding, removing, .. }| MovingPartition {
            index,
            replicas,
            adding,
            removing,
        };
        let partitions: Vec<_> = moving.cloned().map(describe).collect();
        if !partitions.is_empty() {
            response.topics.push(MovingTopic { name: topic.name.clone(), partitions });
        }
    }
    response
}

pub async fn elect(caller: &Rc<Caller>, request: ElectLeadersRequest) -> ElectLeadersResponse {
    let ElectLeadersRequest { election_type, topics, timeout_ms } = request;
    if let Err(Refusal { code, .. }) = caller.check(Operation::ALTER, Resource::Cluster) {
        // Version 0 has only its partitions to carry an error.
        let asked = topics.unwrap_or_default();
        let outcomes = asked.iter().flat_map(|topic| &topic.partitions).map(|_| Err(code.because(""))).collect();
        return ElectLeadersResponse { code, topics: by_topic(asked, outcomes), ..Default::default() };
    }
    if ![PREFERRED_ELECTION, UNCLEAN_ELECTION].contains(&election_type) {
        return ElectLeadersResponse { code: ErrorCode::INVALID_REQUEST, ..Default::default() };
    }
    let (unclean, all) = (election_type == UNCLEAN_ELECTION, topics.is_none());
    let request =
        |partitions| AdminRequest { elect: Some(Election { unclean, all, partitions }), ..Default::default() };
    if let Some(topics) = topics {
        let items = topics.iter().flat_map(|topic| topic.partitions.iter().map(|&index| named(&topic.name, index)));
        let outcomes = changes::make(caller, items.collect(), timeout_ms, request).await;
        return ElectLeadersResponse { topics: by_topic(topics, outcomes), ..Default::default() };
    }
    match changes::ask(caller, request(Vec::new()), changes::deadline(timeout_ms)).await {
        Ok(results) => {
            let topics = results.chunk_by(|a, b| a.topic == b.topic).map(|results| NamedPartitions {
                name: results[0].topic.clone(),
                partitions: results.iter().map(|result| result.index).collect(),
            });
            let topics = by_topic(topics, results.iter().map(|result| result.outcome()).collect());
            ElectLeadersResponse { topics, ..Default::default() }
        }
        Err(Refusal { code, .. }) => ElectLeadersResponse { code, ..Default::default() },
    }
}

pub async fn log_dirs(caller: &Rc<Caller>, request: DescribeLogDirsRequest) -> DescribeLogDirsResponse {
    let (wanted, replicas) = match caller.status(true).await {
        Ok(status) => (Wanted::new(request.topics), status.replicas),
        Err(Refusal { code, .. }) => return DescribeLogDirsResponse { code, ..Default::default() },
    };
    let (metadata, mut topics) = (caller.metadata(), Vec::new());
    for replicas in replicas.chunk_by(|a, b| a.partition.topic == b.partition.topic) {
        let Some(topic) = metadata.topics.get(&replicas[0].partition.topic) else { continue };
        let describe = |replica: &ReplicaStatus| LogDirPartition {
            index: replica.partition.index,
            size_bytes: replica.size_bytes as i64,
            ..Default::default()
        };
        let partitions: Vec<_> = replicas.iter().map(describe).filter(|it| wanted.has(&topic.name, it.index)).collect();
        if !partitions.is_empty() {
            topics.push(LogDirTopic { name: topic.name.clone(), partitions });
        }
    }
    let path = &caller.config().log_dir;
    let [total_bytes, usable_bytes] = runtime::disk::space(path).map_or([-1; 2], |space| space.map(|it| it as i64));
    let path = std::path::absolute(path).unwrap_or_else(|_| path.clone()).display().to_string();
    let dirs = vec![LogDir { code: ErrorCode::NONE, path, topics, total_bytes, usable_bytes }];
    DescribeLogDirsResponse { dirs, ..Default::default() }
}

/// The name is copied for each partition, so one that is too long must get no further.
fn named(topic: &str, index: i32) -> Result<NamedPartition, Refusal> {
    match check_topic_name(topic) {
        Ok(()) => Ok(NamedPartition { topic: topic.to_owned(), index }),
        Err(_) => Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because("no topic can have this name")),
    }
}

/// `outcomes` are in the order of the partitions.
fn by_topic(topics: impl IntoIterator<Item = NamedPartitions>, outcomes: Vec<Outcome>) -> Vec<TopicOutcomes> {
    let mut outcomes = outcomes.into_iter().map(code_and_message);
    let topic = |NamedPartitions { name, partitions }| {
        let paired = partitions.into_iter().zip(&mut outcomes);
        let partitions = paired.map(|(index, (code, message))| PartitionOutcome { index, code, message }).collect();
        TopicOutcomes { name, partitions }
    };
    topics.into_iter().map(topic).collect()
}

/// The partitions that a request asks about. None is all of them.
struct Wanted(Option<BTreeMap<String, BTreeSet<i32>>>);

impl Wanted {
    fn new(topics: Option<Vec<NamedPartitions>>) -> Self {
        Self(topics.map(|topics| {
            let mut wanted = BTreeMap::<_, BTreeSet<_>>::new();
            topics.into_iter().for_each(|topic| wanted.entry(topic.name).or_default().extend(topic.partitions));
            wanted
        }))
    }

    fn has(&self, topic: &str, index: i32) -> bool {
        self.0.as_ref().is_none_or(|wanted| wanted.get(topic).is_some_and(|indexes| indexes.contains(&index)))
    }
}
