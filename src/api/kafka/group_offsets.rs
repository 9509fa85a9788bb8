//! OffsetCommit, OffsetFetch and OffsetDelete.

use std::collections::BTreeSet;
use std::rc::Rc;

use millrace_wire::group::{self as native, Membership, PartitionCode, PartitionOffset, TopicCodes, TopicOffsets};
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, Refusal, TopicId};

use crate::broker::caller::{Caller, Operation, Resource};
use crate::{group, runtime};

pub async fn commit(caller: &Rc<Caller>, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let OffsetCommitRequest { group, generation, member_id, instance_id, topics: given, .. } = request;
    let member = Membership { group, member_id, instance_id, generation };
    let request = native::OffsetCommitRequest { member, topics: offsets_of(&given) };
    let answer = caller.ask_coordinator(group::Request::Commit(request)).await;
    let answer = answer.map(|native::OffsetCommitResponse { topics }| topics).map_err(|refusal| refusal.code);
    OffsetCommitResponse { throttle_time_ms: 0, topics: commit_outcomes(given, answer) }
}

pub fn offsets_of(given: &[CommitTopic]) -> Vec<TopicOffsets> {
    let partition = |CommitPartition { index, offset, leader_epoch, metadata }| PartitionOffset {
        index,
        offset,
        leader_epoch,
        metadata: metadata.unwrap_or_default(),
    };
    let topic = |CommitTopic { name, partitions }| TopicOffsets {
        topic: name,
        id: TopicId::NONE,
        partitions: partitions.into_iter().map(partition).collect(),
    };
    given.iter().cloned().map(topic).collect()
}

pub fn commit_outcomes(given: Vec<CommitTopic>, answer: Result<Vec<TopicCodes>, ErrorCode>) -> Vec<OffsetOutcomes> {
    answer.map(outcomes).unwrap_or_else(|code| {
        let refused = |CommitTopic { name, partitions }| OffsetOutcomes {
            name,
            partitions: partitions.iter().map(|it| OffsetOutcome { index: it.index, code }).collect(),
        };
        given.into_iter().map(refused).collect()
    })
}

pub async fn fetch(caller: &Rc<Caller>, version: i16, request: OffsetFetchRequest) -> OffsetFetchResponse {
    if version < 8 {
        let CommittedGroup { topics, code, .. } =
            fetch_group(caller, version, request.require_stable, request.group, request.topics).await;
        return OffsetFetchResponse { topics, code, ..Default::default() };
    }
    let (mut response, mut seen) = (OffsetFetchResponse::default(), BTreeSet::new());
    // A small request could otherwise ask for all of a large group many times over.
    for OffsetFetchGroup { group, topics } in request.groups.into_iter().filter(|it| seen.insert(it.group.clone())) {
        response.groups.push(fetch_group(caller, version, request.require_stable, group, topics).await);
        runtime::yield_if_needed().await;
    }
    response
}

async fn fetch_group(
    caller: &Rc<Caller>,
    version: i16,
    require_stable: bool,
    group: String,
    asked: Option<Vec<GroupTopic>>,
) -> CommittedGroup {
    let (all_topics, asked) = (asked.is_none(), asked.unwrap_or_default());
    let (allowed, denied): (Vec<_>, _) =
        asked.iter().cloned().partition(|it| caller.may(Operation::DESCRIBE, Resource::Topic(&it.name)));
    let request =
        native::OffsetFetchRequest { group: group.clone(), topics: named(allowed), all_topics, require_stable };
    match caller.ask_coordinator(group::Request::Fetch(request)).await {
        Ok(native::OffsetFetchResponse { topics }) => {
            let code = ErrorCode::NONE;
            let partition = |PartitionOffset { index, offset, leader_epoch, metadata }| match offset {
                group::UNSTABLE if require_stable => {
                    CommittedPartition { index, code: ErrorCode::UNSTABLE_OFFSET_COMMIT, ..Default::default() }
                }
                _ => CommittedPartition { index, offset, leader_epoch, metadata, code },
            };
            let topic = |TopicOffsets { topic, partitions, .. }| CommittedTopic {
                name: topic,
                partitions: partitions.into_iter().map(partition).collect(),
            };
            let denied = refused(denied, ErrorCode::TOPIC_AUTHORIZATION_FAILED);
            CommittedGroup { group, topics: topics.into_iter().map(topic).chain(denied).collect(), code }
        }
        Err(Refusal { code, .. }) => {
            // Older Java consumers retry the second here, and take the first for fatal.
            let is_unavailable = code == ErrorCode::COORDINATOR_NOT_AVAILABLE;
            let code = if is_unavailable { ErrorCode::COORDINATOR_LOAD_IN_PROGRESS } else { code };
            // Version 1 has only its partitions to carry an error.
            CommittedGroup { group, topics: if version < 2 { refused(asked, code) } else { Vec::new() }, code }
        }
    }
}

fn refused(topics: Vec<GroupTopic>, code: ErrorCode) -> Vec<CommittedTopic> {
    let partition = |index| CommittedPartition { index, code, ..Default::default() };
    let topic = |GroupTopic { name, partitions }| CommittedTopic {
        name,
        partitions: partitions.into_iter().map(partition).collect(),
    };
    topics.into_iter().map(topic).collect()
}

pub async fn delete(caller: &Rc<Caller>, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let request = native::OffsetDeleteRequest { group: request.group, topics: named(request.topics) };
    match caller.ask_coordinator(group::Request::DeleteOffsets(request)).await {
        Ok(native::OffsetDeleteResponse { topics }) => {
            OffsetDeleteResponse { topics: outcomes(topics), ..Default::default() }
        }
        Err(Refusal { code, .. }) => OffsetDeleteResponse { code, ..Default::default() },
    }
}

fn named(topics: Vec<GroupTopic>) -> Vec<native::TopicPartitions> {
    topics
        .into_iter()
        .map(|GroupTopic { name, partitions }| native::TopicPartitions { topic: name, partitions })
        .collect()
}

fn outcomes(topics: Vec<TopicCodes>) -> Vec<OffsetOutcomes> {
    let partition = |PartitionCode { index, code }| OffsetOutcome { index, code };
    let topic = |TopicCodes { topic, partitions }| OffsetOutcomes {
        name: topic,
        partitions: partitions.into_iter().map(partition).collect(),
    };
    topics.into_iter().map(topic).collect()
}
