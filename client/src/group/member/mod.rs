//! A member of a group, from its subscription until it leaves. Orders, answers and the time go in. Calls to the
//! cluster and news for the consumer come out.
//!
//! A partition is given up in two steps, so that the consumer can commit in between: `News::Revoked`, `Order::Release`.
//! When the group may already have given our partitions to others, `News::Lost` begins a new *life*, and whatever the
//! consumer ordered in the old one is void. That keeps a stale commit from being sent with a fresh generation.

#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use millrace_wire::ErrorCode;
use millrace_wire::client::{MetadataRequest, MetadataResponse};
use millrace_wire::group::*;

use super::GroupConfig;
use super::commits::{CommitOrder, Queue, Step};
use super::coordinator::commit_request;
use super::interest::{Basis, Interest, Topics};
use super::partitions::Partitions;
use super::round::{Outcome, Round};
use crate::{Error, backoff, millis};

/// The first pause between heartbeats after a cooperative round. A second round often follows at once, and only a
/// heartbeat tells of it, so the pauses grow from here to the configured interval.
const BRISK_HEARTBEAT: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub(crate) enum Order {
    Subscribe(Topics),
    /// Answers `News::Nudge`.
    Polled,
    Commit {
        life: u64,
        order: CommitOrder,
    },
    /// Answers `News::Revoked`.
    Release {
        life: u64,
    },
    Leave,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum News {
    /// Asks for a sign that the application still polls.
    Nudge,
    /// Who the member is after a round. It comes before the rest of that round's news.
    Joined(Membership),
    /// The partitions that a round has added, which may be none.
    Assigned(Partitions),
    Revoked(Partitions),
    Lost,
    /// The member cannot go on. It follows `Lost`.
    Failed(Error),
}

/// The number in a call comes back with its answer, and tells whether that still matters.
#[derive(Debug)]
pub(super) enum Call {
    Round(u64, JoinGroupRequest),
    Heartbeat(u64, HeartbeatRequest),
    Commit(u64, OffsetCommitRequest),
    Watch(u64, MetadataRequest),
    Leave(LeaveGroupRequest),
}

#[derive(Debug)]
pub(super) enum Answer {
    Round(u64, Round),
    Heartbeat(u64, Result<(), Error>),
    Commit(u64, Result<(), Error>),
    Watch(u64, Result<MetadataResponse, Error>),
    Left,
}

#[derive(Debug, PartialEq, Eq)]
enum Phase {
    /// Not in a round, whether or not it has been in one.
    Settled,
    /// Waits for the consumer to release these.
    Revoking(Partitions),
    Joining,
    /// Out of the group until the application polls again.
    Stalled,
    /// Out of the group for good.
    Ended,
}

pub(super) struct Member {
    config: GroupConfig,
    identity: Membership,
    phase: Phase,
    /// Rises when a round ends, and with any other change of identity.
    turn: u64,
    life: u64,
    interest: Interest,
    /// The version of `interest` for which a long poll is open.
    watching: Option<u64>,
    /// The topics in the latest join.
    joined_with: Option<Vec<String>>,
    /// When to begin another round, if one is needed.
    join_at: Option<Instant>,
    join_failures: u32,
    owned: Partitions,
    /// The latest assignment and its generation.
    previous: (Partitions, i32),
    queue: Queue,
    /// In this turn the coordinator takes no commit.
    commits_held: Option<u64>,
    /// The life in which the commit in flight was ordered.
    commit_life: u64,
    /// Until then the coordinator cannot have given up on us.
    lease: Instant,
    heartbeat_at: Instant,
    heartbeat_pause: Duration,
    heartbeat_sent: Option<Instant>,
    /// When the next nudge is due, or when the unanswered one was made.
    nudge_at: Instant,
    is_nudging: bool,
    leaves_in_flight: usize,
    calls: VecDeque<Call>,
    news: VecDeque<News>,
}

impl Member {
    pub fn new(config: GroupConfig, now: Instant) -> Self {
        let (group, instance_id) = (config.id.clone(), config.instance_id.clone());
        Self {
            identity: Membership { group, member_id: String::new(), instance_id, generation: NO_GENERATION },
            phase: Phase::Settled,
            turn: 0,
            life: 0,
            interest: Interest::default(),
            watching: None,
            joined_with: None,
            join_at: None,
            join_failures: 0,
            owned: Partitions::new(),
            previous: (Partitions::new(), NO_GENERATION),
            queue: Queue::default(),
            commits_held: None,
            commit_life: 0,
            lease: now,
            heartbeat_at: now,
            heartbeat_pause: config.heartbeat_interval,
            heartbeat_sent: None,
            nudge_at: now,
            is_nudging: false,
            leaves_in_flight: 0,
            calls: VecDeque::new(),
            news: VecDeque::new(),
            config,
        }
    }

    pub fn poll_call(&mut self) -> Option<Call> {
        self.calls.pop_front()
    }

    pub fn poll_news(&mut self) -> Option<News> {
        self.news.pop_front()
    }

    pub fn has_ended(&self) -> bool {
        self.phase == Phase::Ended && self.leaves_in_flight == 0
    }

    /// When `advance` has something to do even if nothing happens.
    pub fn deadline(&self) -> Option<Instant> {
        let patience = if self.is_nudging { self.config.max_poll_interval } else { Duration::ZERO };
        let may_stall = !self.is_nudging || self.joined_with.is_some();
        let times = [
            (self.is_active() && may_stall).then_some(self.nudge_at + patience),
            self.join_at.filter(|_| self.phase == Phase::Settled && self.interest.names().is_some()),
            self.wants_heartbeat().then_some(self.heartbeat_at),
            (!self.owned.is_empty()).then_some(self.lease),
        ];
        times.into_iter().flatten().min()
    }

    pub fn handle_order(&mut self, order: Order, now: Instant) {
        match order {
            Order::Subscribe(topics) => self.interest.subscribe(topics),
            Order::Polled => {
                let interval = self.config.heartbeat_interval.min(self.config.auto_commit.unwrap_or(Duration::MAX));
                (self.is_nudging, self.nudge_at) = (false, now + interval);
                if self.phase == Phase::Stalled {
                    self.phase = Phase::Settled;
                }
            }
            Order::Commit { life, order } if life != self.life => order.finish(&Err(self.lost())),
            Order::Commit { order, .. } => self.queue.push(Step::Commit(order)),
            Order::Release { life } if life != self.life => {}
            Order::Release { .. } => self.queue.push(Step::Release),
            Order::Leave => self.queue.push(Step::Leave),
        }
    }

    pub fn handle_answer(&mut self, answer: Answer, now: Instant) {
        match answer {
            Answer::Round(turn, round) if turn == self.turn => self.end_round(round, now),
            Answer::Round(..) => {}
            Answer::Heartbeat(turn, result) => self.end_heartbeat(turn, result, now),
            Answer::Commit(turn, result) => self.end_commit(turn, result, now),
            Answer::Watch(version, result) if version == self.interest.version => {
                self.watching = None;
                if result.is_ok_and(|metadata| self.interest.handle_metadata(&metadata)) {
                    self.join_at.get_or_insert(now);
                }
            }
            Answer::Watch(..) => {}
            Answer::Left => self.leaves_in_flight -= 1,
        }
    }

    /// Does what is due. Call it after every input, and at the deadline.
    pub fn advance(&mut self, now: Instant) {
        if !self.owned.is_empty() && self.lease <= now {
            self.lose("its coordinator has not answered for the session timeout", now);
        }
        self.mind_the_application(now);
        self.work_through_queue();
        if !self.is_active() {
            return;
        }
        if self.watching != Some(self.interest.version)
            && let Some(request) = self.interest.request()
        {
            self.watching = Some(self.interest.version);
            self.calls.push_back(Call::Watch(self.interest.version, request));
        }
        if self.phase == Phase::Settled
            && let Some(topics) = self.interest.names()
            && self.join_at.map_or(self.joined_with.as_deref() != Some(topics), |at| at <= now)
        {
            self.revoke_or_join(topics.to_vec(), now);
        }
        if self.wants_heartbeat() && self.heartbeat_at <= now {
            self.heartbeat_sent = Some(now);
            self.calls.push_back(Call::Heartbeat(self.turn, HeartbeatRequest { member: self.identity.clone() }));
        }
    }

    fn is_active(&self) -> bool {
        !matches!(self.phase, Phase::Stalled | Phase::Ended)
    }

    fn wants_heartbeat(&self) -> bool {
        self.identity.generation != NO_GENERATION && self.heartbeat_sent.is_none()
    }

    fn mind_the_application(&mut self, now: Instant) {
        if !self.is_active() || now < self.nudge_at {
        } else if !self.is_nudging {
            (self.is_nudging, self.nudge_at) = (true, now);
            self.news.push_back(News::Nudge);
        } else if self.joined_with.is_some() && self.nudge_at + self.config.max_poll_interval <= now {
            self.lose("the application has not asked for a record within the max poll interval", now);
            self.leave(Phase::Stalled);
        }
    }

    fn work_through_queue(&mut self) {
        while self.commits_held != Some(self.turn)
            && let Some(step) = self.queue.pop()
        {
            match step {
                Step::Commit(order) => {
                    let mut member = self.identity.clone();
                    member.instance_id.take_if(|_| self.joined_with.is_none());
                    self.calls.push_back(Call::Commit(self.turn, commit_request(member, &order.progress)));
                    self.commit_life = self.life;
                    self.queue.sent(order);
                }
                Step::Release => {
                    if let Phase::Revoking(released) = &self.phase {
                        (self.owned, self.phase) = (&self.owned - released, Phase::Settled);
                    }
                }
                Step::Leave => {
                    self.owned.clear();
                    self.leave(Phase::Ended);
                }
            }
        }
    }

    fn revoke_or_join(&mut self, topics: Vec<String>, now: Instant) {
        let mut revoked = self.owned.clone();
        if self.config.is_cooperative() {
            revoked.retain(|it| !is_among(&topics, &it.topic));
        }
        if !revoked.is_empty() {
            return self.revoke(revoked, now);
        }
        let (previous, generation) = &self.previous;
        let protocols = self.config.assignors.iter().map(|assignor| GroupProtocol {
            name: assignor.name().into(),
            subscription: assignor.subscription(&topics, &self.owned, previous, *generation),
        });
        let request = JoinGroupRequest {
            member: self.identity.clone(),
            client_id: self.config.client_id.clone(),
            session_timeout_ms: millis(self.config.session_timeout) as i32,
            rebalance_timeout_ms: millis(self.config.max_poll_interval) as i32,
            protocol_type: CONSUMER.into(),
            protocols: protocols.collect(),
        };
        self.calls.push_back(Call::Round(self.turn, request));
        (self.phase, self.join_at, self.joined_with) = (Phase::Joining, None, Some(topics));
        self.interest.lead(None);
    }

    fn revoke(&mut self, partitions: Partitions, now: Instant) {
        self.news.push_back(News::Revoked(partitions.clone()));
        (self.phase, self.join_at) = (Phase::Revoking(partitions), Some(now));
    }

    fn end_round(&mut self, Round { member, outcome }: Round, now: Instant) {
        (self.identity, self.phase, self.turn, self.join_at) = (member, Phase::Settled, self.turn + 1, Some(now));
        match outcome {
            Ok(Outcome::JoinAgain) => {}
            Ok(Outcome::Assigned(share, basis)) => self.take_share(share, basis, now),
            Err(error) => {
                self.join_failures += 1;
                self.join_at = Some(now + backoff(self.join_failures));
                if !self.handle_refusal(&error, now) && !is_passing(&error) {
                    self.fail(error, now);
                }
            }
        }
    }

    fn take_share(&mut self, mut share: Partitions, basis: Option<Basis>, now: Instant) {
        // A static member that comes back with other topics is at first given what it had.
        let (given, topics) = (share.len(), self.joined_with.as_deref().unwrap_or_default());
        share.retain(|it| is_among(topics, &it.topic));
        (self.join_at, self.join_failures) = ((share.len() < given).then_some(now), 0);
        self.interest.lead(basis);
        if self.config.is_cooperative() {
            self.heartbeat_pause = BRISK_HEARTBEAT.min(self.config.heartbeat_interval);
        }
        (self.lease, self.heartbeat_at) = (now + self.config.session_timeout, now + self.heartbeat_pause);

        self.news.push_back(News::Joined(self.identity.clone()));
        let (added, revoked) = (&share - &self.owned, &self.owned - &share);
        if !revoked.is_empty() {
            self.revoke(revoked, now);
        }
        self.owned.extend(added.iter().cloned());
        self.previous = (share, self.identity.generation);
        self.news.push_back(News::Assigned(added));
    }

    fn end_heartbeat(&mut self, turn: u64, result: Result<(), Error>, now: Instant) {
        let Some(sent) = self.heartbeat_sent.take().filter(|_| turn == self.turn) else { return };
        self.heartbeat_pause = self.heartbeat_pause.mul_f32(1.4).min(self.config.heartbeat_interval);
        self.heartbeat_at = sent + self.heartbeat_pause;
        if result.as_ref().err().is_none_or(|error| self.is_due_to_our_round(error) || is_rebalancing(error)) {
            self.lease = self.lease.max(sent + self.config.session_timeout);
        }
        match result {
            Ok(()) => {}
            Err(error) if is_passing(&error) => self.heartbeat_at = self.heartbeat_at.min(now + backoff(u32::MAX)),
            // The round will tell, but it may be held up while others are given what we still read.
            Err(error) if self.phase == Phase::Joining => {
                let is_out = matches!(error.code(), Some(ErrorCode::UNKNOWN_MEMBER_ID | ErrorCode::FENCED_INSTANCE_ID));
                if is_out && !self.owned.is_empty() {
                    self.lose("the group has gone on without it", now);
                }
            }
            Err(error) if self.handle_refusal(&error, now) => {}
            Err(error) => self.fail(error, now),
        }
    }

    fn end_commit(&mut self, turn: u64, result: Result<(), Error>, now: Instant) {
        let Some(order) = self.queue.answered() else { return };
        if let Err(error) = &result
            && self.commit_life == self.life
            && self.joined_with.is_some()
        {
            // Its partitions are still ours, since a release waits behind it.
            if self.is_due_to_our_round(error) || (turn != self.turn && is_outdated(error)) {
                self.commits_held = Some(turn);
                return self.queue.retry(order);
            }
            if turn == self.turn && self.phase != Phase::Joining {
                self.handle_refusal(error, now);
            }
        }
        order.finish(&result);
    }

    fn is_due_to_our_round(&self, error: &Error) -> bool {
        self.phase == Phase::Joining && is_outdated(error)
    }

    /// Acts on a refusal that is about our place in the group, and tells whether it was one.
    fn handle_refusal(&mut self, error: &Error, now: Instant) -> bool {
        match error.code() {
            Some(ErrorCode::REBALANCE_IN_PROGRESS) => _ = self.join_at.get_or_insert(now),
            Some(code @ (ErrorCode::ILLEGAL_GENERATION | ErrorCode::UNKNOWN_MEMBER_ID)) => {
                self.lose("the group has gone on without it", now);
                (self.identity.generation, self.turn) = (NO_GENERATION, self.turn + 1);
                if code == ErrorCode::UNKNOWN_MEMBER_ID {
                    self.identity.member_id.clear();
                }
            }
            Some(ErrorCode::FENCED_INSTANCE_ID) => self.fail(error.clone(), now),
            _ => return false,
        }
        true
    }

    fn lose(&mut self, cause: &str, now: Instant) {
        if !self.owned.is_empty() {
            tracing::warn!("a member of group {:?} has lost its partitions: {cause}", self.config.id);
        }
        if let Phase::Revoking(_) = self.phase {
            self.phase = Phase::Settled;
        }
        self.owned.clear();
        self.queue.abandon(&self.lost());
        self.join_at.get_or_insert(now);
        (self.life, self.commits_held) = (self.life + 1, None);
        self.news.push_back(News::Lost);
    }

    fn lost(&self) -> Error {
        let cause = format!("this member has lost its partitions in group {:?}, and cannot commit", self.config.id);
        ErrorCode::ILLEGAL_GENERATION.because(cause).into()
    }

    fn fail(&mut self, error: Error, now: Instant) {
        self.lose(&error.to_string(), now);
        self.leave(Phase::Ended);
        self.news.push_back(News::Failed(error));
    }

    /// A static member only falls silent, so that its partitions wait for it.
    fn leave(&mut self, phase: Phase) {
        if self.identity.instance_id.is_none() && !self.identity.member_id.is_empty() {
            let leaver = LeavingMember { member_id: std::mem::take(&mut self.identity.member_id), instance_id: None };
            self.calls
                .push_back(Call::Leave(LeaveGroupRequest { group: self.config.id.clone(), members: vec![leaver] }));
            self.leaves_in_flight += 1;
        }
        (self.phase, self.identity.generation, self.turn) = (phase, NO_GENERATION, self.turn + 1);
    }
}

/// `topics` are sorted.
fn is_among(topics: &[String], topic: &str) -> bool {
    topics.binary_search_by(|name| name.as_str().cmp(topic)).is_ok()
}

fn is_passing(error: &Error) -> bool {
    error.is_retriable() || matches!(error, Error::TimedOut(_))
}

fn is_rebalancing(error: &Error) -> bool {
    error.code() == Some(ErrorCode::REBALANCE_IN_PROGRESS)
}

/// The coordinator knows the member, and is past the generation that it named.
fn is_outdated(error: &Error) -> bool {
    is_rebalancing(error) || error.code() == Some(ErrorCode::ILLEGAL_GENERATION)
}
