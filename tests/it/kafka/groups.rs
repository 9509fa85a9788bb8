use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::{ErrorCode, LeaderEpoch};

use super::*;
use crate::harness::wait_for;

const SETTINGS: &[&str] = &["group.initial.rebalance.delay.ms=0", "offsets.topic.num.partitions=3"];
const NONE: ErrorCode = ErrorCode::NONE;

pub fn find(group: &str) -> FindCoordinatorRequest {
    FindCoordinatorRequest { key: group.into(), key_type: GROUP_KEY, keys: vec![group.into()] }
}

pub fn join(group: &str, member_id: &str) -> JoinGroupRequest {
    JoinGroupRequest {
        group: group.into(),
        session_timeout_ms: 120_000,
        rebalance_timeout_ms: 120_000,
        member_id: member_id.into(),
        protocol_type: "consumer".into(),
        protocols: vec![JoinProtocol { name: "range".into(), subscription: "wants".into() }],
        ..Default::default()
    }
}

pub fn sync(group: &str, member_id: &str, generation: i32) -> SyncGroupRequest {
    let assignments = vec![SyncAssignment { member_id: member_id.into(), assignment: "gets".into() }];
    SyncGroupRequest { group: group.into(), generation, member_id: member_id.into(), assignments, ..Default::default() }
}

pub fn heartbeat(group: &str, member_id: &str, generation: i32) -> HeartbeatRequest {
    HeartbeatRequest { group: group.into(), generation, member_id: member_id.into(), instance_id: None }
}

pub fn leave(group: &str, member_id: &str) -> LeaveGroupRequest {
    let members = vec![Leaver { member_id: member_id.into(), ..Default::default() }];
    LeaveGroupRequest { group: group.into(), member_id: member_id.into(), members }
}

/// To partition 0, from outside the group.
pub fn commit(group: &str, topic: &str, offset: i64) -> OffsetCommitRequest {
    let (offset, leader_epoch, metadata) = (Offset(offset), LeaderEpoch(7), Some("note".into()));
    let partitions = vec![CommitPartition { index: 0, offset, leader_epoch, metadata }];
    let topics = vec![CommitTopic { name: topic.into(), partitions }];
    OffsetCommitRequest { group: group.into(), topics, ..Default::default() }
}

/// Of partitions 0 and 1.
pub fn committed(group: &str, topic: &str) -> OffsetFetchRequest {
    let topics = Some(vec![GroupTopic { name: topic.into(), partitions: vec![0, 1] }]);
    let groups = vec![OffsetFetchGroup { group: group.into(), topics: topics.clone() }];
    OffsetFetchRequest { group: group.into(), topics, groups, require_stable: true }
}

pub fn forget(group: &str, topic: &str) -> OffsetDeleteRequest {
    OffsetDeleteRequest { group: group.into(), topics: vec![GroupTopic { name: topic.into(), partitions: vec![0] }] }
}

/// Returns once every coordinator of the one broker has loaded.
fn start() -> (Cluster, Kafka) {
    let cluster = Cluster::start(1, SETTINGS);
    let mut kafka = Kafka::to(&cluster, BROKER);
    wait_for("a coordinator", || Ok(kafka.call(0, &find("any"))), |found| found.code.is_ok());
    wait_for("the load", || Ok(kafka.call(0, &ListGroupsRequest::default())), |listed| listed.code.is_ok());
    (cluster, kafka)
}

fn newest<C: Call>(kafka: &mut Kafka, at_most: i16, request: &C) -> C::Response {
    kafka.call(at_most.clamp(*C::API.versions.start(), *C::API.versions.end()), request)
}

#[test]
fn a_member_lives_its_life_in_every_version() {
    let (cluster, mut kafka) = start();
    for version in JoinGroupRequest::API.versions.clone() {
        let (group, kafka) = (&format!("group-{version}"), &mut kafka);
        let found = newest(kafka, version, &find(group));
        let port = found.coordinators.first().map_or(found.port, |first| first.port);
        assert_eq!(port, i32::from(cluster.endpoints[0].port));

        let mut joined = kafka.call(version, &join(group, ""));
        if version >= 4 {
            assert_eq!(joined.code, ErrorCode::MEMBER_ID_REQUIRED);
            joined = kafka.call(version, &join(group, &joined.member_id));
        }
        let id = &joined.member_id;
        assert_eq!((joined.code, joined.generation, &joined.leader), (NONE, 1, id));
        assert_eq!((joined.protocol.as_deref(), &joined.members[0].subscription[..]), (Some("range"), &b"wants"[..]));
        assert_eq!(newest(kafka, version, &sync(group, id, 1)).assignment, "gets");
        assert_eq!(newest(kafka, version, &heartbeat(group, id, 1)).code, NONE);
        assert_eq!(newest(kafka, version, &heartbeat(group, id, 0)).code, ErrorCode::ILLEGAL_GENERATION);

        let describe = DescribeGroupsRequest { groups: vec![group.clone()], include_authorized_operations: false };
        let described = newest(kafka, version, &describe).groups.remove(0);
        let DescribedMember { client_id, client_host, assignment, .. } = &described.members[0];
        assert_eq!([&described.state, client_id, client_host], ["Stable", "test", "/127.0.0.1"]);
        assert_eq!(assignment, "gets");
        let list = |state: &str| ListGroupsRequest { states: vec![state.into()], types: Vec::new() };
        assert_eq!(newest(kafka, version, &list("stable")).groups[0].group, *group);
        assert_eq!(newest(kafka, version, &list("Empty")).groups.is_empty(), version >= 4);

        let delete = DeleteGroupsRequest { groups: vec![group.clone()] };
        assert_eq!(newest(kafka, version, &delete).groups[0].code, ErrorCode::NON_EMPTY_GROUP);
        assert_eq!(newest(kafka, version, &leave(group, id)).code, NONE);
        assert_eq!(newest(kafka, version, &delete).groups[0].code, NONE);
        assert_eq!(newest(kafka, version, &delete).groups[0].code, ErrorCode::GROUP_ID_NOT_FOUND);
        assert_eq!(newest(kafka, version, &describe).groups[0].state, "Dead");
    }
}

#[test]
fn offsets_are_committed_fetched_and_deleted_in_every_version() {
    let (cluster, mut kafka) = start();
    cluster.create("events", 2, 1, &[]);
    let fetch = |kafka: &mut Kafka, version| {
        let mut response = kafka.call(version, &committed("group", "events"));
        let topics = response.groups.pop().map_or(response.topics, |group| group.topics);
        let found = topics.into_iter().flat_map(|topic| topic.partitions);
        found.map(|it| (it.code, it.offset.0, it.leader_epoch.0, it.metadata)).collect::<Vec<_>>()
    };
    let absent = (NONE, -1, -1, String::new());
    for version in OffsetFetchRequest::API.versions.clone() {
        let outcomes = newest(&mut kafka, version, &commit("group", "events", version.into())).topics;
        assert_eq!(outcomes[0].partitions[0].code, NONE);
        let epoch = if version >= 6 { 7 } else { -1 };
        assert_eq!(fetch(&mut kafka, version), [(NONE, version.into(), epoch, "note".into()), absent.clone()]);
    }
    let outcomes = kafka.call(8, &commit("group", "absent", 1)).topics;
    assert_eq!(outcomes[0].partitions[0].code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(kafka.call(0, &forget("group", "events")).topics[0].partitions[0].code, NONE);
    assert_eq!(fetch(&mut kafka, 8), [absent.clone(), absent]);
}

#[test]
fn the_offsets_topic_is_internal_and_closed_to_clients() {
    let (_cluster, mut kafka) = start();
    let described = kafka.call(12, &metadata(OFFSETS_TOPIC, false)).topics.remove(0);
    assert_eq!((described.is_internal, described.partitions.len()), (true, 3));
    assert_eq!(kafka.produce(9, OFFSETS_TOPIC, 0, &one("x")).code, ErrorCode::INVALID_TOPIC_EXCEPTION);
    let trimmed = kafka.call(2, &trim::request(OFFSETS_TOPIC, 0, 0));
    assert_eq!(trimmed.topics[0].partitions[0].code, ErrorCode::INVALID_TOPIC_EXCEPTION);
}
