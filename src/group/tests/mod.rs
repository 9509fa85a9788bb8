//! A coordinator on virtual time, with a list of batches for its log.

mod bounds;
mod failover;
mod membership;
mod offsets;
mod transactions;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_wire::client::Response;
use millrace_wire::consumer_protocol::Subscription;
use millrace_wire::{ErrorCode, LeaderEpoch, Offset, TopicId};

use super::*;
use crate::coordination::BadRecord;

const GROUP: &str = "group";
const SESSION_MS: u64 = 10_000;
const REBALANCE_MS: u64 = 60_000;
const RETENTION_MS: u64 = 600_000;
const BATCH_BYTES: usize = 1 << 20;

struct Desk {
    coordinator: Coordinator,
    settings: GroupSettings,
    now: Now,
    /// Each has four partitions.
    topics: BTreeMap<String, TopicId>,
    log: Vec<Bytes>,
    /// Batches are committed only by `commit_batches`.
    is_slow: bool,
    answers: BTreeMap<Token, Answer>,
    tokens: Token,
}

impl Desk {
    fn new() -> Self {
        Self::with(|_| ())
    }

    fn with(change: impl FnOnce(&mut GroupSettings)) -> Self {
        let mut settings = GroupSettings {
            offsets_partitions: 1,
            offsets_replication_factor: 1,
            offsets_segment_bytes: 1 << 20,
            offsets_retention: Duration::from_millis(RETENTION_MS),
            offsets_retention_check_interval: Duration::from_secs(1),
            commit_timeout: Duration::from_secs(5),
            metadata_max_bytes: 100,
            min_session_timeout: Duration::from_secs(1),
            max_session_timeout: Duration::from_secs(3600),
            initial_rebalance_delay: Duration::ZERO,
            max_size: 1000,
        };
        change(&mut settings);
        let mut desk = Self {
            coordinator: Coordinator::new(settings, BATCH_BYTES, 0),
            settings,
            now: Now { instant: Instant::now(), unix_ms: 1_700_000_000_000 },
            topics: [("a".into(), TopicId(1)), ("b".into(), TopicId(2))].into(),
            log: Vec::new(),
            is_slow: false,
            answers: BTreeMap::new(),
            tokens: 0,
        };
        desk.fail_over();
        desk
    }

    /// A new coordinator replays what was committed.
    fn fail_over(&mut self) {
        self.coordinator = Coordinator::new(self.settings, BATCH_BYTES, self.tokens);
        self.log.iter().for_each(|batch| self.coordinator.replay(batch.clone(), self.now).unwrap());
        self.coordinator.start(self.now);
        self.change_topics(|_| ());
    }

    fn change_topics(&mut self, change: impl FnOnce(&mut BTreeMap<String, TopicId>)) {
        change(&mut self.topics);
        self.coordinator.handle_topics(&|name| self.topics.get(name).map(|&id| (id, 4)), self.now);
        self.settle();
    }

    fn commit_batches(&mut self) {
        while let Some(batch) = self.coordinator.poll_batch() {
            assert!(batch.len() <= BATCH_BYTES);
            self.log.push(batch.freeze());
            self.coordinator.handle_committed();
        }
    }

    fn settle(&mut self) {
        if !self.is_slow {
            self.commit_batches();
        }
        while let Some((token, answer)) = self.coordinator.poll_answer() {
            assert!(self.answers.insert(token, answer).is_none(), "a request was answered twice");
        }
    }

    /// Wakes the coordinator only when it asks for it.
    fn pass(&mut self, millis: u64) {
        let end = self.now.instant + Duration::from_millis(millis);
        while let Some(due) = self.coordinator.next_deadline().filter(|&due| due <= end) {
            self.set_clock(due.max(self.now.instant));
            self.coordinator.handle_time(self.now);
            assert!(self.coordinator.next_deadline() > Some(self.now.instant), "the timer would spin");
            self.settle();
        }
        self.set_clock(end);
    }

    fn set_clock(&mut self, instant: Instant) {
        self.now = Now { instant, unix_ms: self.now.unix_ms + (instant - self.now.instant).as_millis() as i64 };
    }

    /// Lets time pass while these members keep their sessions.
    fn pass_with(&mut self, millis: u64, members: &[&Membership]) {
        for _ in 0..millis / 1000 {
            members.iter().for_each(|member| _ = self.heartbeat(member));
            self.pass(1000);
        }
    }

    fn send(&mut self, request: Request) -> Token {
        self.tokens += 1;
        let topics = |name: &str| self.topics.get(name).map(|&id| (id, 4));
        self.coordinator.handle_request(self.tokens, request, &topics, self.now);
        self.settle();
        self.tokens
    }

    fn is_waiting(&mut self, token: Token) -> bool {
        self.settle();
        !self.answers.contains_key(&token)
    }

    #[track_caller]
    fn take<T: TryFrom<Response, Error = Response>>(&mut self, token: Token) -> Result<T, ErrorCode> {
        self.settle();
        let answer = self.answers.remove(&token).expect("the request is unanswered");
        answer.map(|response| response.try_into().unwrap()).map_err(|refusal| refusal.code)
    }

    #[track_caller]
    fn call<T: TryFrom<Response, Error = Response>>(&mut self, request: Request) -> Result<T, ErrorCode> {
        let token = self.send(request);
        self.take(token)
    }

    fn join(&mut self, member: &Membership) -> Token {
        self.send(join(member, |_| ()))
    }

    /// Gives the member its id and generation.
    #[track_caller]
    fn joined(&mut self, token: Token, member: &mut Membership) -> JoinGroupResponse {
        let response: JoinGroupResponse = self.take(token).unwrap();
        (member.member_id, member.generation) = (response.member_id.clone(), response.generation);
        response
    }

    /// The leader gives each member its own id.
    fn sync(&mut self, member: &Membership, listed: &[JoinedMember]) -> Token {
        let own = |it: &JoinedMember| MemberAssignment {
            member_id: it.member_id.clone(),
            assignment: it.member_id.clone().into(),
        };
        let assignments = listed.iter().map(own).collect();
        self.send(Request::Sync(SyncGroupRequest { member: member.clone(), assignments, ..Default::default() }))
    }

    /// A whole rebalance. The members join from last to first, so newcomers belong at the end.
    #[track_caller]
    fn rebalance(&mut self, members: &mut [Membership]) {
        let tokens: Vec<_> = members.iter().rev().map(|member| self.join(member)).collect();
        let joined: Vec<_> = tokens.into_iter().rev().zip(&mut *members).map(|(at, it)| self.joined(at, it)).collect();
        let tokens: Vec<_> = members.iter().zip(joined).map(|(it, joined)| self.sync(it, &joined.members)).collect();
        for (token, member) in tokens.into_iter().zip(members) {
            assert_eq!(self.take::<SyncGroupResponse>(token).unwrap().assignment, member.member_id);
        }
    }

    /// A stable group of these, in order of seniority.
    #[track_caller]
    fn form<const N: usize>(&mut self, mut members: [Membership; N]) -> [Membership; N] {
        (1..=N).for_each(|count| self.rebalance(&mut members[..count]));
        members
    }

    fn heartbeat(&mut self, member: &Membership) -> Result<(), ErrorCode> {
        self.call::<HeartbeatResponse>(Request::Heartbeat(HeartbeatRequest { member: member.clone() })).map(drop)
    }

    fn leave(&mut self, Membership { group, member_id, instance_id, .. }: &Membership) -> ErrorCode {
        let members = vec![LeavingMember { member_id: member_id.clone(), instance_id: instance_id.clone() }];
        let request = Request::Leave(LeaveGroupRequest { group: group.clone(), members });
        self.call::<LeaveGroupResponse>(request).unwrap().codes[0]
    }

    #[track_caller]
    fn commit(&mut self, member: &Membership, topic: &str, offset: i64) -> Result<(), ErrorCode> {
        self.commit_with(commit(member, topic, offset))
    }

    #[track_caller]
    fn commit_with(&mut self, request: OffsetCommitRequest) -> Result<(), ErrorCode> {
        let code = self.call::<OffsetCommitResponse>(Request::Commit(request))?.topics[0].partitions[0].code;
        if code.is_ok() { Ok(()) } else { Err(code) }
    }

    /// Of partition 0, or -1.
    #[track_caller]
    fn offset(&mut self, topic: &str) -> i64 {
        self.call::<OffsetFetchResponse>(fetch(topic)).unwrap().topics[0].partitions[0].offset.0
    }

    fn describe(&mut self) -> GroupDescription {
        self.call::<DescribeGroupsResponse>(Request::Describe(GROUP.into())).unwrap().groups.remove(0)
    }
}

/// Not a member yet.
fn stranger() -> Membership {
    Membership { group: GROUP.into(), generation: NO_GENERATION, ..Default::default() }
}

fn instance(name: &str) -> Membership {
    Membership { instance_id: Some(name.into()), ..stranger() }
}

fn protocol(name: &str, topic: &str) -> GroupProtocol {
    let subscription = Subscription { topics: vec![topic.into()], ..Default::default() }.encode();
    GroupProtocol { name: name.into(), subscription }
}

/// For the topic `a`, by a client that needs no invitation.
fn join(member: &Membership, change: impl FnOnce(&mut JoinGroupRequest)) -> Request {
    let mut request = JoinGroupRequest {
        member: member.clone(),
        client_id: "client".into(),
        session_timeout_ms: SESSION_MS as i32,
        rebalance_timeout_ms: REBALANCE_MS as i32,
        protocol_type: CONSUMER.into(),
        protocols: vec![protocol("range", "a")],
    };
    change(&mut request);
    let joiner = Joiner { address: Ipv4Addr::LOCALHOST.into(), takes_member_id: false, can_skip_assignment: true };
    Request::Join(request, joiner)
}

fn ask_for_id() -> Request {
    let Request::Join(request, joiner) = join(&stranger(), |_| ()) else { unreachable!() };
    Request::Join(request, Joiner { takes_member_id: true, ..joiner })
}

/// To partition 0.
fn commit(member: &Membership, topic: &str, offset: i64) -> OffsetCommitRequest {
    let partition = PartitionOffset { offset: Offset(offset), leader_epoch: LeaderEpoch(3), ..Default::default() };
    let topics = vec![TopicOffsets { topic: topic.into(), id: TopicId::NONE, partitions: vec![partition] }];
    OffsetCommitRequest { member: member.clone(), topics }
}

fn partition_0(topic: &str) -> Vec<TopicPartitions> {
    vec![TopicPartitions { topic: topic.into(), partitions: vec![0] }]
}

fn fetch(topic: &str) -> Request {
    Request::Fetch(OffsetFetchRequest {
        group: GROUP.into(),
        topics: partition_0(topic),
        all_topics: false,
        require_stable: false,
    })
}

#[test]
fn a_group_goes_to_the_partition_that_kafka_picks() {
    // Java's hashes of these are 99162322, -2147483648 and, from two UTF-16 units, 1772899.
    assert_eq!(["hello", "polygenelubricants", "\u{1f600}", ""].map(|group| partition_for(group, 50)), [22, 0, 49, 0]);
    // A negative hash, -1237460524, is negated and not masked.
    assert_eq!(partition_for("groups", 50), 24);
}
