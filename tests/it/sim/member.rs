//! Members of consumer groups. They join, take their shares and commit, and go on doing so until they are told not to.

use std::time::Instant;

use millrace::group::{self, Answer, Joiner, Request};
use millrace_wire::client::Response;
use millrace_wire::consumer_protocol::{self, Assignment, Subscription};
use millrace_wire::group::*;
use millrace_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId, Refusal, TopicId};

use super::events::{Event, Input, ShardInput, ms};
use super::network::Route;
use super::world::{PATIENCE, World, new_topic};

/// One in each partition of the offsets topic.
pub const GROUPS: [&str; 2] = ["a", "b"];
const SESSION_MS: u64 = 1200;
const REBALANCE_MS: u64 = 1500;

enum Stage {
    Joining,
    Syncing(Vec<MemberAssignment>),
    Consuming(Vec<i32>),
}

pub struct Member {
    pub identity: Membership,
    topic: String,
    partitions: i32,
    pub is_running: bool,
    stage: Stage,
    route: Option<Route>,
    /// The request in flight, and when it is given up.
    asked: Option<(u64, Instant)>,
    paused_until: Instant,
}

pub fn outsider(group: &str) -> Membership {
    Membership { group: group.into(), generation: NO_GENERATION, ..Default::default() }
}

/// The checks know a commit by its offset, so each needs its own.
pub fn commit(member: Membership, topic: &str, share: &[i32], offset: u64) -> Request {
    Request::Commit(OffsetCommitRequest { member, topics: offsets(topic, share, offset) })
}

pub fn offsets(topic: &str, share: &[i32], offset: u64) -> Vec<TopicOffsets> {
    let (offset, leader_epoch) = (Offset(offset as i64), LeaderEpoch::NONE);
    let partitions = share.iter().map(|&index| PartitionOffset { index, offset, leader_epoch, metadata: "".into() });
    vec![TopicOffsets { topic: topic.into(), id: TopicId::NONE, partitions: partitions.collect() }]
}

pub fn fetch(group: &str) -> Request {
    Request::Fetch(OffsetFetchRequest {
        group: group.into(),
        topics: Vec::new(),
        all_topics: true,
        require_stable: false,
    })
}

pub fn share_in(assignment: &[u8]) -> Vec<i32> {
    Assignment::decode(assignment).unwrap().partitions.into_iter().flat_map(|topic| topic.partitions).collect()
}

impl Member {
    pub fn share(&self) -> Option<&[i32]> {
        if let Stage::Consuming(share) = &self.stage { Some(share) } else { None }
    }

    fn forget_id(&mut self) {
        (self.identity.member_id, self.stage) = (String::new(), Stage::Joining);
    }

    fn next_request(&self, token: u64, random: &mut fastrand::Rng) -> Request {
        let member = self.identity.clone();
        match &self.stage {
            Stage::Joining => {
                let subscription = Subscription { topics: vec![self.topic.clone()], ..Default::default() }.encode();
                let request = JoinGroupRequest {
                    member,
                    client_id: "member".into(),
                    session_timeout_ms: SESSION_MS as i32,
                    rebalance_timeout_ms: REBALANCE_MS as i32,
                    protocol_type: CONSUMER.into(),
                    protocols: vec![GroupProtocol { name: "range".into(), subscription }],
                };
                let (takes_member_id, can_skip_assignment) = (random.bool(), random.bool());
                Request::Join(request, Joiner { address: [10, 0, 0, 1].into(), takes_member_id, can_skip_assignment })
            }
            Stage::Syncing(given) => {
                Request::Sync(SyncGroupRequest { member, assignments: given.clone(), ..Default::default() })
            }
            Stage::Consuming(share) => match random.u8(..10) {
                0..5 => commit(member, &self.topic, share, token),
                5 => fetch(&member.group),
                _ => Request::Heartbeat(HeartbeatRequest { member }),
            },
        }
    }

    /// At random, so that two assignments for one generation would differ.
    fn assign(&self, members: &[JoinedMember], random: &mut fastrand::Rng) -> Vec<MemberAssignment> {
        let owners: Vec<_> = (0..self.partitions).map(|_| random.choice(0..members.len())).collect();
        let give = |(position, member): (usize, &JoinedMember)| {
            let partitions = (0..self.partitions).filter(|&index| owners[index as usize] == Some(position)).collect();
            let partitions = vec![consumer_protocol::TopicPartitions { topic: self.topic.clone(), partitions }];
            let assignment = Assignment { partitions, user_data: None }.encode();
            MemberAssignment { member_id: member.member_id.clone(), assignment }
        };
        members.iter().enumerate().map(give).collect()
    }

    fn take(&mut self, answer: Answer, has_double: bool, random: &mut fastrand::Rng) {
        match answer {
            Ok(Response::JoinGroup(joined)) => {
                (self.identity.member_id, self.identity.generation) = (joined.member_id, joined.generation);
                if !joined.member_id_required {
                    self.stage = Stage::Syncing(self.assign(&joined.members, random));
                }
            }
            Ok(Response::SyncGroup(synced)) => self.stage = Stage::Consuming(share_in(&synced.assignment)),
            Ok(_) => {}
            Err(Refusal { code, message }) => match code {
                ErrorCode::REBALANCE_IN_PROGRESS | ErrorCode::ILLEGAL_GENERATION => self.stage = Stage::Joining,
                ErrorCode::UNKNOWN_MEMBER_ID => self.forget_id(),
                ErrorCode::FENCED_INSTANCE_ID => {
                    self.forget_id();
                    self.is_running = !has_double;
                }
                _ if code.is_retriable() => self.route = None,
                _ => panic!("{:?} was refused for good: {message}", self.identity),
            },
        }
    }
}

impl World {
    /// Each group gets two members without an instance id, and two that share one, of which one runs at first.
    pub fn start_groups(&mut self, topic: &str) {
        if self.metadata().topic_named(OFFSETS_TOPIC).is_none() {
            self.create(new_topic(OFFSETS_TOPIC, GROUPS.len() as i32, 3, &[]));
        }
        let partitions = self.metadata().topic_named(topic).expect("the topic exists").partitions.len() as i32;
        for group in GROUPS {
            // With offsets, a group outlasts its members, and its generations never start again.
            let offset = self.next_token();
            self.ask_coordinator(commit(outsider(group), topic, &Vec::from_iter(0..partitions), offset)).unwrap();
            for (instance, is_running) in [(None, true), (None, true), (Some("one"), true), (Some("one"), false)] {
                self.schedule.after(ms(1), Event::MemberTurn(self.members.len()));
                self.members.push(Member {
                    identity: Membership { instance_id: instance.map(Into::into), ..outsider(group) },
                    topic: topic.into(),
                    partitions,
                    is_running,
                    stage: Stage::Joining,
                    route: None,
                    asked: None,
                    paused_until: self.schedule.now,
                });
            }
        }
    }

    pub fn home_of(&self, group: &str) -> PartitionId {
        let topic = self.offsets_topic.expect("the offsets topic was made");
        PartitionId { topic, index: group::partition_for(group, GROUPS.len()) as i32 }
    }

    /// Its answer goes to the member that waits for `token`, or else to `answers`.
    pub fn send_to_coordinator(&mut self, Route { life, shard, .. }: Route, token: u64, request: Request) {
        let input = ShardInput::Coordinate { token, partition: self.home_of(request.group()), request: request.into() };
        let delay = self.client_delay();
        self.schedule.after(delay, Event::Broker(life, Input::Shard(shard, input)));
    }

    /// Asks again for as long as that may help. No answer may be lost meanwhile.
    pub fn ask_coordinator(&mut self, request: Request) -> Answer {
        let deadline = self.schedule.now + PATIENCE;
        while self.schedule.now < deadline {
            if let Some(route) = self.route(self.home_of(request.group())) {
                let answer = self.ask_coordinator_at(route, request.clone());
                if !answer.as_ref().is_err_and(|refusal| refusal.code.is_retriable()) {
                    return answer;
                }
            }
            self.run_for(ms(10));
        }
        panic!("no coordinator takes {request:?}\n{}", self.describe())
    }

    pub fn ask_coordinator_at(&mut self, route: Route, request: Request) -> Answer {
        let token = self.next_token();
        self.send_to_coordinator(route, token, request);
        self.run_until("a coordinator answers", |world| world.answers.contains_key(&token));
        self.answers[&token].clone()
    }

    pub fn run_member(&mut self, index: usize) {
        let (now, pause) = (self.schedule.now, ms(self.schedule.random.u64(1..150)));
        self.schedule.after(pause, Event::MemberTurn(index));
        let Member { is_running, paused_until, route, asked, identity, .. } = &self.members[index];
        let is_waiting = asked.is_some_and(|(_, until)| now < until) && !route.is_some_and(|it| self.is_reset(it));
        if !is_running || now < *paused_until || is_waiting {
            return;
        }
        let (kept, home) = (route.filter(|_| asked.is_none()), self.home_of(&identity.group));
        let (route, token) = (kept.or_else(|| self.route(home)), self.next_token());
        let member = &mut self.members[index];
        (member.route, member.asked) = (route, None);
        let Some(route) = route else { return };
        // What a new coordinator has lost must be seen before the next commit covers it.
        let request = match kept {
            None => fetch(&member.identity.group),
            Some(_) => member.next_request(token, &mut self.schedule.random),
        };
        let patience = if matches!(request, Request::Join(..) | Request::Sync(_)) { 2 * REBALANCE_MS } else { 400 };
        member.asked = Some((token, now + ms(patience)));
        self.send_to_coordinator(route, token, request);
    }

    pub fn answer_member(&mut self, token: u64, answer: Answer) {
        let Some(index) = self.members.iter().position(|it| it.asked.is_some_and(|(asked, _)| asked == token)) else {
            self.answers.insert(token, answer);
            return;
        };
        let Membership { group, instance_id, .. } = &self.members[index].identity;
        let is_alike = |it: &&Member| it.identity.group == *group && it.identity.instance_id == *instance_id;
        let has_double = self.members.iter().filter(is_alike).filter(|it| it.is_running).count() > 1;
        self.members[index].asked = None;
        self.members[index].take(answer, has_double, &mut self.schedule.random);
    }

    /// One member pauses, perhaps beyond its session, or starts afresh with or without having left.
    pub fn disturb_member(&mut self) {
        let (token, random) = (self.next_token(), &mut self.schedule.random);
        let index = random.usize(..self.members.len());
        let member = &mut self.members[index];
        if member.is_running && random.bool() {
            member.paused_until = self.schedule.now + ms(random.u64(..3 * SESSION_MS));
            return;
        }
        let (Membership { group, member_id, instance_id, .. }, route) = (member.identity.clone(), member.route);
        member.forget_id();
        (member.is_running, member.route, member.asked) = (true, None, None);
        if let Some(route) = route.filter(|_| random.bool()) {
            let members = vec![LeavingMember { member_id, instance_id }];
            self.send_to_coordinator(route, token, Request::Leave(LeaveGroupRequest { group, members }));
        }
    }
}
