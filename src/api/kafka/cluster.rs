//! ApiVersions, Metadata and DescribeCluster.

use millrace_wire::client::{self as native, BrokerInfo, TopicError};
use millrace_wire::kafka::*;
use millrace_wire::{BrokerId, ErrorCode, PartitionState, TopicState};

use super::{Client, partitions};
use crate::broker::caller::{Caller, Operation, Resource};
use crate::broker::metadata::Metadata;
use crate::controller::is_internal;

/// Tells clients that they may take an epoch for each transaction, and leave adding partitions to the broker.
const TRANSACTION_FEATURE: (&str, i16) = ("transaction.version", 2);

pub fn api_versions(code: ErrorCode) -> ApiVersionsResponse {
    // A refusal names only the version to ask again with. Given the whole list, franz-go would go on without features.
    let listed = APIS.iter().filter(|api| code.is_ok() || api.key == ApiVersionsRequest::API.key);
    let apis = listed.map(|api| ApiVersion { key: api.key, min: *api.versions.start(), max: *api.versions.end() });
    let (name, level) = (TRANSACTION_FEATURE.0.to_owned(), TRANSACTION_FEATURE.1);
    ApiVersionsResponse {
        code,
        apis: apis.collect(),
        throttle_time_ms: 0,
        supported_features: vec![SupportedFeature { name: name.clone(), min: level, max: level }],
        finalized_features_epoch: 1,
        finalized_features: vec![FinalizedFeature { name, min: level, max: level }],
    }
}

pub async fn metadata(client: &Client, version: i16, request: MetadataRequest) -> MetadataResponse {
    let all_topics = request.topics.as_ref().is_none_or(|topics| version == 0 && topics.is_empty());
    let (known, mut names, mut topics) = (client.caller.metadata(), Vec::new(), Vec::new());
    let mut create_missing = request.allow_auto_topic_creation;
    let nameless = |id, code| DescribedTopic { code, name: (version < 12).then(String::new), id, ..Default::default() };
    for MetadataTopic { id, name } in request.topics.into_iter().flatten() {
        // Beside an id, some clients send an empty name in place of null.
        match (name.filter(|name| !name.is_empty() || id == Default::default()), known.topics.get(&id)) {
            (Some(name), _) => names.push(name),
            (None, Some(topic)) if !client.caller.may(Operation::DESCRIBE, Resource::Topic(&topic.name)) => {
                topics.push(nameless(id, ErrorCode::TOPIC_AUTHORIZATION_FAILED));
            }
            (None, Some(topic)) => {
                names.push(topic.name.clone());
                create_missing = false;
            }
            (None, None) => topics.push(nameless(id, ErrorCode::UNKNOWN_TOPIC_ID)),
        }
    }

    let asked = native::MetadataRequest { topics: names, all_topics, create_missing, ..Default::default() };
    let view = client.caller.describe(asked).await;
    let live = client.caller.metadata();
    topics.extend(view.topics.into_iter().map(|TopicState { name, id, partitions, .. }| DescribedTopic {
        code: ErrorCode::NONE,
        is_internal: is_internal(&name),
        authorized_operations: operations(
            &client.caller,
            request.include_topic_authorized_operations,
            Resource::Topic(&name),
        ),
        name: Some(name),
        id,
        partitions: partitions.into_iter().map(|state| partition(state, &view.brokers, &live, version)).collect(),
    }));
    let missing = |TopicError { name, code, .. }| DescribedTopic { code, name: Some(name), ..Default::default() };
    topics.extend(view.missing.into_iter().map(missing));

    let broker = |Broker { id, host, port, rack }| MetadataBroker { id, host, port, rack };
    MetadataResponse {
        throttle_time_ms: 0,
        controller_id: controller(client, view.controller, &view.brokers),
        brokers: view.brokers.into_iter().map(partitions::broker).map(broker).collect(),
        cluster_id: Some(view.cluster_id.to_string()),
        topics,
        cluster_authorized_operations: operations(
            &client.caller,
            request.include_cluster_authorized_operations,
            Resource::Cluster,
        ),
    }
}

/// `listed` are the live brokers that have the client's listener.
fn partition(state: PartitionState, listed: &[BrokerInfo], live: &Metadata, version: i16) -> DescribedPartition {
    let PartitionState { index, leader, leader_epoch, replicas, isr, .. } = state;
    let is_listed = |id: BrokerId| listed.iter().any(|broker| broker.id == id);
    let (code, leader) = match leader {
        _ if is_listed(leader) => (ErrorCode::NONE, leader),
        _ if version >= 6 && live.brokers.contains_key(&leader) => (ErrorCode::LISTENER_NOT_FOUND, BrokerId::NONE),
        _ => (ErrorCode::LEADER_NOT_AVAILABLE, BrokerId::NONE),
    };
    let offline_replicas = replicas.iter().copied().filter(|&id| !is_listed(id)).collect();
    DescribedPartition { code, index, leader, leader_epoch, replicas, isr, offline_replicas }
}

pub fn describe(client: &Client, request: &DescribeClusterRequest) -> DescribeClusterResponse {
    if request.endpoint_type != 1 {
        let is_known = request.endpoint_type == 2;
        let code = if is_known { ErrorCode::MISMATCHED_ENDPOINT_TYPE } else { ErrorCode::UNSUPPORTED_ENDPOINT_TYPE };
        let message = Some("this is a broker's endpoint: use bootstrap.servers".to_owned());
        return DescribeClusterResponse { code, message, ..Default::default() };
    }
    let metadata = client.caller.metadata();
    let brokers = metadata.brokers_on(client.caller.listener());
    DescribeClusterResponse {
        cluster_id: metadata.cluster_id.to_string(),
        controller_id: controller(client, metadata.controller.unwrap_or(BrokerId::NONE), &brokers),
        brokers: brokers.into_iter().map(partitions::broker).collect(),
        authorized_operations: operations(&client.caller, request.include_authorized_operations, Resource::Cluster),
        ..Default::default()
    }
}

/// Clients send admin requests there, so it must be one that they can reach. Any broker takes them.
fn controller(client: &Client, controller: BrokerId, listed: &[BrokerInfo]) -> BrokerId {
    let candidates = [controller, client.caller.config().broker_id];
    candidates.into_iter().find(|&id| listed.iter().any(|broker| broker.id == id)).unwrap_or(BrokerId::NONE)
}

/// For the fields that tell a client what it may do.
pub fn operations(caller: &Caller, asked: bool, resource: Resource) -> i32 {
    match asked {
        true if caller.may(Operation::DESCRIBE, resource) => caller.operations(resource),
        true => 0,
        false => NOT_ASKED,
    }
}
