//! DeleteTopics and CreatePartitions.

use std::rc::Rc;
use std::time::Instant;

use millrace_wire::admin::{AdminRequest, NewPartitions};
use millrace_wire::common::ReplicaSet;
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, Refusal, TopicId};

use super::changes::{self, Outcome, code_and_message, distinct};
use crate::broker::caller::{Caller, Operation, Resource};
use crate::broker::link::{ControlReply, ControlRequest};

pub async fn delete(caller: &Rc<Caller>, version: i16, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let DeleteTopicsRequest { mut topics, names, timeout_ms } = request;
    topics.extend(names.into_iter().map(|name| DeletableTopic { name: Some(name), id: TopicId::NONE }));
    let (deadline, mut response) = (changes::deadline(timeout_ms), DeleteTopicsResponse::default());
    for (mut topic, outcome) in distinct(topics, |topic| (topic.name.clone(), topic.id)) {
        let outcome = match outcome {
            Ok(()) => delete_one(caller, &mut topic, deadline).await,
            refused => refused,
        };
        let (code, message) = match code_and_message(outcome) {
            (ErrorCode::TOPIC_DELETION_DISABLED, _) if version < 3 => (ErrorCode::INVALID_REQUEST, None),
            (ErrorCode::INVALID_TOPIC_EXCEPTION, message) => (ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, message),
            other => other,
        };
        response.topics.push(DeletedTopic { name: topic.name, id: topic.id, code, message });
    }
    response
}

/// Fills in the name or the id that `topic` lacks.
async fn delete_one(caller: &Rc<Caller>, topic: &mut DeletableTopic, deadline: Instant) -> Outcome {
    let request = match (&topic.name, topic.id) {
        (None, TopicId::NONE) => return Err(ErrorCode::INVALID_REQUEST.because("give the topic's name or its id")),
        (Some(name), TopicId::NONE) => ControlRequest::DeleteTopic(name.clone()),
        (Some(_), _) => return Err(ErrorCode::INVALID_REQUEST.because("give the topic's name or its id, not both")),
        (None, id) => {
            let unknown = || ErrorCode::UNKNOWN_TOPIC_ID.because(format!("no topic has the id {id}"));
            let name = caller.metadata().topics.get(&id).ok_or_else(unknown)?.name.clone();
            let may_know = caller.may(Operation::DESCRIBE, Resource::Topic(&name))
                || caller.may(Operation::DELETE, Resource::Cluster);
            topic.name = may_know.then_some(name);
            ControlRequest::DeleteTopicId(id)
        }
    };
    if let ControlReply::Topic(id, _) = caller.ask_control(request, deadline).await? {
        topic.id = id;
    }
    Ok(())
}

pub async fn add_partitions(caller: &Rc<Caller>, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let CreatePartitionsRequest { topics, timeout_ms, validate_only } = request;
    let item = |(topic, outcome): (GrowingTopic, Outcome)| (topic.name.clone(), outcome.and(new_partitions(topic)));
    let (names, items): (Vec<_>, Vec<_>) = distinct(topics, |topic| topic.name.clone()).into_iter().map(item).unzip();
    let request = |add_partitions| AdminRequest { add_partitions, validate_only, ..Default::default() };
    let outcomes = changes::make(caller, items, timeout_ms, request).await.into_iter().map(code_and_message);
    let topics = names.into_iter().zip(outcomes).map(|(name, (code, message))| GrownTopic { name, code, message });
    CreatePartitionsResponse { throttle_time_ms: 0, topics: topics.collect() }
}

fn new_partitions(GrowingTopic { name, count, assignments }: GrowingTopic) -> Result<NewPartitions, Refusal> {
    if assignments.as_ref().is_some_and(Vec::is_empty) {
        return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because("the list of assignments is empty, and not null"));
    }
    let assignments = assignments.into_iter().flatten().map(|set| ReplicaSet { brokers: set.brokers }).collect();
    Ok(NewPartitions { topic: name, count, assignments })
}
