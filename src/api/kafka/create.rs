//! CreateTopics.

use std::rc::Rc;
use std::time::Instant;

use millrace_wire::common::ReplicaSet;
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, NewTopic, Refusal, Setting};

use super::{changes, configs};
use crate::broker::caller::{Caller, Operation, Resource};
use crate::broker::link::{ControlReply, ControlRequest};

/// Each has all its settings listed in the response.
const MAX_TOPICS: usize = 10_000;

pub async fn topics(caller: &Rc<Caller>, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let deadline = changes::deadline(request.timeout_ms);
    let (mut response, count) = (CreateTopicsResponse::default(), request.topics.len());
    for (topic, outcome) in changes::distinct(request.topics, |topic| topic.name.clone()) {
        let name = topic.name.clone();
        let result = match outcome {
            Err(refusal) => Err(refusal),
            _ if count > MAX_TOPICS => {
                Err(ErrorCode::INVALID_REQUEST.because(format!("the limit is {MAX_TOPICS} topics")))
            }
            _ => create(caller, topic, request.validate_only, deadline).await,
        };
        let refused =
            |Refusal { code, message }| CreatedTopic { name, code, message: Some(message), ..Default::default() };
        response.topics.push(result.unwrap_or_else(refused));
    }
    response
}

async fn create(
    caller: &Rc<Caller>,
    topic: CreatableTopic,
    validate_only: bool,
    deadline: Instant,
) -> Result<CreatedTopic, Refusal> {
    let (topic, config) = (new_topic(topic, validate_only)?, caller.config());
    let reply = caller.ask_control(ControlRequest::CreateTopic(topic.clone()), deadline).await?;
    let ControlReply::Topic(id, _) = reply else { unreachable!("a creation is answered with a topic's id") };
    if !caller.may(Operation::DESCRIBE_CONFIGS, Resource::Topic(&topic.name)) {
        let configs_code = ErrorCode::TOPIC_AUTHORIZATION_FAILED;
        return Ok(CreatedTopic { name: topic.name, id, configs_code, ..Default::default() });
    }

    let (partitions, replication_factor) = match (caller.metadata().topics.get(&id), topic.assignments.first()) {
        (Some(made), _) => (made.partitions.len() as i32, made.partitions[0].replicas.len() as i16),
        (None, Some(first)) => (topic.assignments.len() as i32, first.brokers.len() as i16),
        (None, None) => (
            if topic.partitions == -1 { config.num_partitions } else { topic.partitions },
            if topic.replication_factor == -1 { config.default_replication_factor } else { topic.replication_factor },
        ),
    };
    let configs = config.describe_topic(&topic.settings, replication_factor as usize).into_iter().map(|setting| {
        let DescribedConfig { name, value, source, .. } = configs::config(setting, false);
        CreatedConfig { name, value, source, ..Default::default() }
    });
    let configs = Some(configs.collect());
    Ok(CreatedTopic { name: topic.name, id, partitions, replication_factor, configs, ..Default::default() })
}

fn new_topic(topic: CreatableTopic, validate_only: bool) -> Result<NewTopic, Refusal> {
    let CreatableTopic { name, partitions, replication_factor, mut assignments, configs } = topic;
    assignments.sort_by_key(|assignment| assignment.index);
    if !assignments.iter().zip(0..).all(|(assignment, index)| assignment.index == index) {
        return Err(ErrorCode::INVALID_REPLICA_ASSIGNMENT.because("partitions must be numbered from 0, without gaps"));
    }
    let assignments = assignments.into_iter().map(|assignment| ReplicaSet { brokers: assignment.brokers }).collect();
    let setting = |CreatableConfig { name, value }| match value {
        Some(value) => Ok(Setting { name, value }),
        None => Err(ErrorCode::INVALID_CONFIG.because(format!("the topic setting {name:?} has a null value"))),
    };
    let settings = configs.into_iter().map(setting).collect::<Result<_, _>>()?;
    Ok(NewTopic { name, partitions, replication_factor, settings, assignments, validate_only })
}
