//! The group coordinator in real clusters, request by request.

use std::fmt::Debug;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use anyhow::Result;
use millrace::group::partition_for;
use millrace_wire::admin::{AdminRequest, AdminResponse, EditOperation, SettingEdit, SettingsChange};
use millrace_wire::client::{DeleteTopicRequest, DeleteTopicResponse, Request, Response};
use millrace_wire::group::*;
use millrace_wire::{BrokerId, ErrorCode, Offset, PartitionState, Refusal};

use crate::harness::{Cluster, Connection, PATIENCE, SHORT_SESSIONS, eventually, wait_for};

const GROUP: &str = "readers";
const TOPIC: &str = "events";

fn start(brokers: usize, settings: &[&str]) -> Cluster {
    let quick = ["group.initial.rebalance.delay.ms=0", "offsets.topic.num.partitions=4"];
    let cluster = Cluster::start(brokers, &[&quick, settings].concat());
    cluster.create(TOPIC, 4, 1, &[]);
    cluster
}

fn search() -> FindCoordinatorRequest {
    FindCoordinatorRequest { key: GROUP.into(), transactional: false }
}

pub fn find(cluster: &Cluster) -> Result<BrokerId> {
    Ok(cluster.call::<FindCoordinatorResponse>(search())?.broker)
}

pub fn code<T: Debug>(result: Result<T>) -> ErrorCode {
    result.unwrap_err().downcast::<Refusal>().unwrap().code
}

#[track_caller]
pub fn ask<T: TryFrom<Response, Error = Response>>(cluster: &Cluster, request: impl Into<Request>) -> Result<T> {
    ask_about(cluster, search(), request)
}

/// Follows the coordinator, and retries only what a client may.
#[track_caller]
pub fn ask_about<T>(cluster: &Cluster, search: FindCoordinatorRequest, request: impl Into<Request>) -> Result<T>
where
    T: TryFrom<Response, Error = Response>,
{
    let request = request.into();
    eventually("the coordinator's answer", || {
        let found: FindCoordinatorResponse = cluster.call(search.clone())?;
        match cluster.try_connect(found.broker)?.call(request.clone()) {
            Err(error) if error.downcast_ref::<Refusal>().is_none_or(|it| it.code.is_retriable()) => Err(error),
            answer => Ok(answer),
        }
    })
}

pub fn outsider() -> Membership {
    Membership { group: GROUP.into(), generation: NO_GENERATION, ..Default::default() }
}

fn join(member: &Membership, session_timeout_ms: i32) -> JoinGroupRequest {
    JoinGroupRequest {
        member: member.clone(),
        client_id: "test".into(),
        session_timeout_ms,
        rebalance_timeout_ms: 120_000,
        protocol_type: CONSUMER.into(),
        protocols: vec![GroupProtocol { name: "range".into(), subscription: "wants".into() }],
    }
}

fn invited(cluster: &Cluster) -> Membership {
    let response: JoinGroupResponse = ask(cluster, join(&outsider(), 120_000)).unwrap();
    assert!(response.member_id_required);
    Membership { member_id: response.member_id, ..outsider() }
}

fn sync(member: &Membership) -> SyncGroupRequest {
    let assignments = vec![MemberAssignment { member_id: member.member_id.clone(), assignment: "gets".into() }];
    SyncGroupRequest { member: member.clone(), assignments, ..Default::default() }
}

/// The only member of a stable group.
fn lone_member(cluster: &Cluster) -> Membership {
    let mut member = invited(cluster);
    member.generation = ask::<JoinGroupResponse>(cluster, join(&member, 120_000)).unwrap().generation;
    assert_eq!(ask::<SyncGroupResponse>(cluster, sync(&member)).unwrap().assignment, "gets");
    member
}

pub fn commit(member: &Membership, index: usize, offset: i64) -> OffsetCommitRequest {
    let partitions = vec![PartitionOffset { index: index as i32, offset: Offset(offset), ..Default::default() }];
    let topics = vec![TopicOffsets { topic: TOPIC.into(), partitions, ..Default::default() }];
    OffsetCommitRequest { member: member.clone(), topics }
}

#[track_caller]
pub fn store(cluster: &Cluster, member: &Membership, index: usize, offset: i64) {
    let attempt = || Ok(ask::<OffsetCommitResponse>(cluster, commit(member, index, offset))?.topics[0].partitions[0]);
    assert_eq!(wait_for("a commit", attempt, |it| !it.code.is_retriable()).code, ErrorCode::NONE);
}

pub fn fetch() -> OffsetFetchRequest {
    let topics = vec![TopicPartitions { topic: TOPIC.into(), partitions: vec![0, 1, 2, 3] }];
    OffsetFetchRequest { group: GROUP.into(), topics, all_topics: false, require_stable: false }
}

/// The first answer that any coordinator gives.
#[track_caller]
pub fn offsets(cluster: &Cluster) -> Vec<i64> {
    let response: OffsetFetchResponse = ask(cluster, fetch()).unwrap();
    response.topics[0].partitions.iter().map(|partition| partition.offset.0).collect()
}

/// Waits until the group's partition has all its replicas in sync.
fn home(cluster: &Cluster) -> PartitionState {
    let look = || {
        let views = cluster.views_of(OFFSETS_TOPIC)?;
        Ok(views.iter().map(|view| view.partitions[partition_for(GROUP, view.partitions.len())].clone()).collect())
    };
    let is_whole = |all: &Vec<PartitionState>| all.iter().all(|it| it.isr == it.replicas && *it == all[0]);
    wait_for("a full ISR", look, is_whole).remove(0)
}

#[test]
fn a_killed_coordinator_loses_no_acknowledged_commit_and_no_member() {
    let mut cluster = start(3, &[]);
    let (member, endpoints) = (lone_member(&cluster), cluster.endpoints.clone());
    let acknowledged = [(); 4].map(|()| AtomicI64::new(0));
    let snapshot = || acknowledged.each_ref().map(|offset| offset.load(SeqCst));
    for _ in 0..3 {
        let (victim, before) = (home(&cluster).leader, snapshot());
        offsets(&cluster);
        std::thread::scope(|scope| {
            for (index, acknowledged) in acknowledged.iter().enumerate() {
                let mut connection = Connection::open(&endpoints[victim.0 as usize], Some(index as u16 % 2)).unwrap();
                let (member, deadline) = (&member, std::time::Instant::now() + PATIENCE);
                scope.spawn(move || {
                    let next = || commit(member, index, acknowledged.load(SeqCst) + 1);
                    while let Ok(OffsetCommitResponse { topics }) = connection.call(next()) {
                        assert!(topics[0].partitions[0].code.is_ok() && std::time::Instant::now() < deadline);
                        acknowledged.fetch_add(1, SeqCst);
                    }
                });
            }
            wait_for("commits", || Ok(snapshot()), |now| now.iter().zip(before).all(|(now, then)| *now > then + 20));
            cluster.kill(victim);
        });
        // The one that was in flight may have been stored too.
        let (found, least) = (offsets(&cluster), snapshot());
        assert!(
            found.iter().zip(least).all(|(found, least)| [least, least + 1].contains(found)),
            "{found:?} {least:?}"
        );
        ask::<HeartbeatResponse>(&cluster, HeartbeatRequest { member: member.clone() }).unwrap();
        cluster.start_all();
    }

    let before = offsets(&cluster);
    cluster.kill_all();
    cluster.start_all();
    assert_eq!(offsets(&cluster), before);
    assert_eq!(ask::<SyncGroupResponse>(&cluster, sync(&member)).unwrap().assignment, "gets");
}

#[test]
fn a_frozen_coordinator_that_wakes_answers_nothing_from_its_old_state() {
    let mut cluster = start(3, &[SHORT_SESSIONS]);
    store(&cluster, &outsider(), 0, 1);
    let old = home(&cluster).leader;
    let mut stale = cluster.connect(old);
    cluster.freeze(old);
    store(&cluster, &outsider(), 0, 2);
    stale.send(fetch(), &[]).unwrap();
    stale.send(commit(&outsider(), 0, 0), &[]).unwrap();
    cluster.thaw(old);
    for _ in 0..2 {
        let code = code(stale.receive::<OffsetFetchResponse>());
        assert!([ErrorCode::NOT_COORDINATOR, ErrorCode::COORDINATOR_LOAD_IN_PROGRESS].contains(&code), "{code}");
    }
    assert_eq!(offsets(&cluster)[0], 2);
}

#[test]
fn a_commit_is_neither_acknowledged_nor_shown_until_the_followers_have_it() {
    let mut cluster = start(3, &["offsets.commit.timeout.ms=300", "replica.lag.time.max.ms=120000"]);
    store(&cluster, &outsider(), 0, 1);
    let leader = home(&cluster).leader;
    let raft_leader = cluster.quorum_status().unwrap().leader;
    let follower = cluster.all_but(leader).into_iter().find(|&id| id != raft_leader).unwrap();
    cluster.freeze(follower);
    let mut connection = cluster.connect(leader);
    let refused = connection.call::<OffsetCommitResponse>(commit(&outsider(), 0, 2));
    assert_eq!(code(refused), ErrorCode::COORDINATOR_NOT_AVAILABLE);
    assert_eq!(code(connection.call::<OffsetFetchResponse>(fetch())), ErrorCode::COORDINATOR_NOT_AVAILABLE);
    cluster.thaw(follower);
    assert_eq!(offsets(&cluster)[0], 2);
}

#[test]
fn the_offsets_topic_waits_for_enough_brokers() {
    let mut cluster = start(3, &[]);
    cluster.kill(BrokerId(2));
    cluster.wait_until_ready();
    let refusal: Refusal = find(&cluster).unwrap_err().downcast().unwrap();
    assert_eq!(refusal.code, ErrorCode::COORDINATOR_NOT_AVAILABLE);
    assert!(refusal.message.contains("offsets.topic.replication.factor"), "{refusal}");
    assert!(cluster.views_of(OFFSETS_TOPIC).is_err());

    cluster.start_all();
    store(&cluster, &outsider(), 0, 1);
    assert_eq!(home(&cluster).replicas.len(), 3);
}

#[test]
fn the_offsets_topic_cannot_be_deleted_or_given_to_retention() {
    let cluster = start(1, &["delete.topic.enable=true"]);
    let uncompacted = cluster.try_create(OFFSETS_TOPIC, -1, -1, &["cleanup.policy=delete"]);
    assert_eq!(code(uncompacted), ErrorCode::INVALID_CONFIG);
    store(&cluster, &outsider(), 0, 1);
    let delete = DeleteTopicRequest { name: OFFSETS_TOPIC.into(), timeout_ms: 20_000 };
    assert_eq!(code(cluster.call::<DeleteTopicResponse>(delete)), ErrorCode::INVALID_TOPIC_EXCEPTION);

    let edit = |operation| SettingEdit { name: "cleanup.policy".into(), operation, value: "delete".into() };
    let edits = [EditOperation::SET, EditOperation::DELETE, EditOperation::APPEND].map(|it| vec![edit(it)]);
    for edits in edits.into_iter().chain([Vec::new()]) {
        let (topic, replace) = (Some(OFFSETS_TOPIC.into()), edits.is_empty());
        let alter_settings = vec![SettingsChange { topic, replace, edits, ..Default::default() }];
        let request = AdminRequest { alter_settings, timeout_ms: 20_000, ..Default::default() };
        assert_eq!(code(cluster.call::<AdminResponse>(request)), ErrorCode::INVALID_CONFIG);
    }
    assert_eq!(offsets(&cluster)[0], 1);
}

#[test]
fn a_deleted_topics_offsets_do_not_show_for_its_namesake() {
    let mut cluster = start(1, &["delete.topic.enable=true"]);
    (0..2).for_each(|index| store(&cluster, &outsider(), index, 9));
    cluster.call::<DeleteTopicResponse>(DeleteTopicRequest { name: TOPIC.into(), timeout_ms: 20_000 }).unwrap();
    eventually("the name to be free", || cluster.try_create(TOPIC, 4, 1, &[]));
    assert_eq!(offsets(&cluster), [-1; 4]);
    store(&cluster, &outsider(), 1, 2);
    cluster.kill_all();
    cluster.start_all();
    assert_eq!(offsets(&cluster), [-1, 2, -1, -1]);
}

#[test]
fn a_join_waits_for_the_group_and_a_silent_member_times_out() {
    let cluster = start(1, &["group.min.session.timeout.ms=1"]);
    let (mut leader, newcomer) = (lone_member(&cluster), invited(&cluster));
    let mut connection = cluster.connect(BrokerId(0));
    connection.send(join(&newcomer, 100), &[]).unwrap();
    let heartbeat = HeartbeatRequest { member: leader.clone() };
    assert_eq!(code(connection.call::<HeartbeatResponse>(heartbeat)), ErrorCode::REBALANCE_IN_PROGRESS);
    let led: JoinGroupResponse = ask(&cluster, join(&leader, 120_000)).unwrap();
    let (_, followed, _) = connection.receive::<JoinGroupResponse>().unwrap();
    assert_eq!((led.members.len(), followed.generation, &followed.leader), (2, 2, &leader.member_id));

    leader.generation = led.generation;
    let describe = || ask::<DescribeGroupsResponse>(&cluster, DescribeGroupsRequest { groups: vec![GROUP.into()] });
    wait_for("the newcomer to time out", describe, |described| described.groups[0].members.len() == 1);
    let heartbeat = HeartbeatRequest { member: leader };
    assert_eq!(code(connection.call::<HeartbeatResponse>(heartbeat)), ErrorCode::REBALANCE_IN_PROGRESS);
}

#[test]
fn a_compacted_partition_replays_to_the_same_groups_and_offsets() {
    let mut cluster = start(1, &["log.cleaner.backoff.ms=50", "log.cleaner.delete.retention.ms=0"]);
    (1..3).for_each(|index| store(&cluster, &outsider(), index, 7));
    let topics = vec![TopicPartitions { topic: TOPIC.into(), partitions: vec![2] }];
    ask::<OffsetDeleteResponse>(&cluster, OffsetDeleteRequest { group: GROUP.into(), topics }).unwrap();
    let member = lone_member(&cluster);
    let mut many = commit(&member, 0, 0);
    many.topics[0].partitions =
        (1..=2000).map(|offset| PartitionOffset { offset: Offset(offset), ..Default::default() }).collect();
    ask::<OffsetCommitResponse>(&cluster, many).unwrap();
    wait_for("compaction", || Ok(cluster.counter(BrokerId(0), "compaction_removed_bytes")), |&bytes| bytes > 100_000);

    cluster.kill_all();
    cluster.start_all();
    assert_eq!(offsets(&cluster), [2000, 7, -1, -1]);
    assert_eq!(ask::<SyncGroupResponse>(&cluster, sync(&member)).unwrap().assignment, "gets");
}
