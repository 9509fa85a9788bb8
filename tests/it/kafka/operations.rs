//! The requests that change topics, settings, replicas and leaders.

use millrace_wire::{ErrorCode, TopicId};

use super::*;
use crate::harness::wait_for;

pub fn delete(name: &str) -> DeleteTopicsRequest {
    let topics = vec![DeletableTopic { name: Some(name.into()), id: TopicId::NONE }];
    DeleteTopicsRequest { topics, names: vec![name.into()], timeout_ms: 20_000 }
}

pub fn grow(name: &str, count: i32) -> CreatePartitionsRequest {
    let topics = vec![GrowingTopic { name: name.into(), count, assignments: None }];
    CreatePartitionsRequest { topics, timeout_ms: 20_000, validate_only: false }
}

pub fn replace(topic: &str, name: &str, value: &str) -> AlterConfigsRequest {
    let configs = vec![CreatableConfig { name: name.into(), value: Some(value.into()) }];
    let resources = vec![ReplacedResource { resource_type: TOPIC_RESOURCE, name: topic.into(), configs }];
    AlterConfigsRequest { resources, validate_only: false }
}

pub fn edit(topic: &str, operation: i8, name: &str, value: &str) -> IncrementalAlterConfigsRequest {
    let configs = vec![EditedConfig { name: name.into(), operation, value: Some(value.into()) }];
    let resources = vec![EditedResource { resource_type: TOPIC_RESOURCE, name: topic.into(), configs }];
    IncrementalAlterConfigsRequest { resources, validate_only: false }
}

pub fn first_of(topic: &str) -> Option<Vec<NamedPartitions>> {
    Some(vec![NamedPartitions { name: topic.into(), partitions: vec![0] }])
}

pub fn elect(topic: &str) -> ElectLeadersRequest {
    ElectLeadersRequest { election_type: PREFERRED_ELECTION, topics: first_of(topic), timeout_ms: 20_000 }
}

pub fn reassign(topic: &str, replicas: Option<&[i32]>) -> AlterPartitionReassignmentsRequest {
    let replicas = replicas.map(|ids| ids.iter().copied().map(BrokerId).collect());
    let partitions = vec![ReassignablePartition { index: 0, replicas }];
    let topics = vec![ReassignableTopic { name: topic.into(), partitions }];
    AlterPartitionReassignmentsRequest { timeout_ms: 20_000, allow_replication_factor_change: true, topics }
}

#[test]
fn every_version_deletes_grows_and_reconfigures_a_topic() {
    let cluster = Cluster::start(1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    for version in DeleteTopicsRequest::API.versions.clone() {
        cluster.create("brief", 1, 1, &[]);
        let codes = [(); 2].map(|()| kafka.call(version, &delete("brief")).topics[0].code);
        assert_eq!(codes, [ErrorCode::NONE, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION], "version {version}");
    }

    cluster.create("events", 1, 1, &["segment.ms=1000000"]);
    let view = || cluster.views_of("events").map(|mut views| views.remove(0));
    for (version, count) in CreatePartitionsRequest::API.versions.clone().zip(2..) {
        let rehearsal = CreatePartitionsRequest { validate_only: true, ..grow("events", count) };
        let requests = [rehearsal, grow("events", count), grow("events", count)];
        let codes = requests.map(|request| kafka.call(version, &request).topics[0].code);
        assert_eq!(codes, [ErrorCode::NONE, ErrorCode::NONE, ErrorCode::INVALID_PARTITIONS]);
        wait_for("the new partition", view, |topic| topic.partitions.len() == count as usize);
    }

    let expect = |wanted: &[&str]| {
        let shown = || Ok(Vec::from_iter(view()?.settings.iter().map(|it| format!("{}={}", it.name, it.value))));
        wait_for("the settings", shown, |shown| shown == wanted);
    };
    for version in AlterConfigsRequest::API.versions.clone() {
        let value = format!("100{version}");
        let requests = [value.as_str(), "soon"].map(|value| replace("events", "retention.ms", value));
        let codes = requests.map(|request| kafka.call(version, &request).resources[0].code);
        assert_eq!(codes, [ErrorCode::NONE, ErrorCode::INVALID_CONFIG]);
        expect(&[&format!("retention.ms={value}")]);
    }
    kafka.call(0, &edit("events", DELETE_CONFIG, "retention.ms", ""));
    for version in IncrementalAlterConfigsRequest::API.versions.clone() {
        for (operation, left) in [(APPEND_CONFIG, "delete,compact"), (SUBTRACT_CONFIG, "delete")] {
            let response = kafka.call(version, &edit("events", operation, "cleanup.policy", "compact"));
            assert_eq!(response.resources[0].code, ErrorCode::NONE);
            expect(&[&format!("cleanup.policy={left}")]);
        }
    }
}

#[test]
fn every_version_moves_lists_cancels_and_elects() {
    let mut cluster = Cluster::start(2, &["auto.leader.rebalance.enable=false"]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    topic.append(&cluster, 10, 100);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let code = |topics: Vec<TopicOutcomes>| topics[0].partitions[0].code;

    // The move waits for this broker.
    cluster.stop(BrokerId(1));
    let everything = ListPartitionReassignmentsRequest { timeout_ms: 20_000, topics: None };
    for version in AlterPartitionReassignmentsRequest::API.versions.clone() {
        let unknown = kafka.call(version, &reassign("events", Some(&[7])));
        assert_eq!(code(unknown.topics), ErrorCode::INVALID_REPLICA_ASSIGNMENT);
        assert_eq!(code(kafka.call(version, &reassign("events", Some(&[1]))).topics), ErrorCode::NONE);
        let moving = kafka.call(0, &everything).topics.remove(0).partitions.remove(0);
        assert_eq!((moving.adding, moving.removing), (vec![BrokerId(1)], vec![BROKER]));
        let codes = [(); 2].map(|()| code(kafka.call(version, &reassign("events", None)).topics));
        assert_eq!(codes, [ErrorCode::NONE, ErrorCode::NO_REASSIGNMENT_IN_PROGRESS]);
        assert!(kafka.call(0, &everything).topics.is_empty());
    }
    let mut wider = reassign("events", Some(&[0, 1]));
    wider.allow_replication_factor_change = false;
    assert_eq!(code(kafka.call(1, &wider).topics), ErrorCode::INVALID_REPLICATION_FACTOR);

    cluster.start_all();
    for (version, order) in ElectLeadersRequest::API.versions.clone().zip([[1, 0], [0, 1], [1, 0]]) {
        assert_eq!(code(kafka.call(0, &reassign("events", Some(&order))).topics), ErrorCode::NONE);
        topic.wait_for_state(&cluster, 0, |state| state.isr == order.map(BrokerId) && !state.is_moving());
        let codes = [(); 2].map(|()| code(kafka.call(version, &elect("events")).topics));
        assert_eq!(codes, [ErrorCode::NONE, ErrorCode::ELECTION_NOT_NEEDED]);
        topic.wait_for_state(&cluster, 0, |state| state.leader == BrokerId(order[0]));
    }

    let size_bytes = cluster.status(BROKER).unwrap().replicas[0].size_bytes as i64;
    for version in DescribeLogDirsRequest::API.versions.clone() {
        let dir = kafka.call(version, &DescribeLogDirsRequest { topics: first_of("events") }).dirs.remove(0);
        assert!(size_bytes > 1000 && dir.topics[0].partitions[0].size_bytes == size_bytes, "{dir:?}");
    }
    topic.audit(&mut cluster);
}
