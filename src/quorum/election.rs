//! When a voter campaigns. Timeouts are staggered by rank, so that two voters seldom stand at once.

use std::time::{Duration, Instant};

use millrace_wire::BrokerId;
use millrace_wire::quorum::RaftMessage;
use raft::StateRole;

use super::Context;
use super::member::Member;
use super::raft_wire;

pub(super) const TICK: Duration = Duration::from_millis(25);
pub(super) const HEARTBEAT_TICKS: usize = 2;
/// For this long after a heartbeat, a voter ignores other candidates.
pub(super) const ELECTION_TICKS: usize = 12;
pub(super) const NEVER_TICKS: usize = usize::MAX / 2;
const TICKS_PER_RANK: usize = 3;
const HURRY_PER_RANK: Duration = Duration::from_millis(15);
const PRE_VOTE_INTERVAL: Duration = Duration::from_millis(30);

#[derive(Default)]
pub(super) struct Election {
    /// The last term known to have had a leader, or the one found at start.
    settled_term: u64,
    last_leader: Option<BrokerId>,
    /// The first sign that it would lead no longer. Without one, it has timed out.
    trigger: Option<Trigger>,
    /// Why this voter last took the lead.
    pub cause: String,
    /// When to ask for pre-votes next, as long as the term stays this one and has no leader.
    hurry: Option<(Instant, u64)>,
}

#[derive(Clone, Copy)]
pub(super) enum Trigger {
    ProcessEnded,
    HandedOver,
}

impl Election {
    pub fn new(member: &Member) -> Self {
        Self { settled_term: member.node.raft.term, ..Self::default() }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.hurry.map(|(at, _)| at)
    }

    pub fn note(&mut self, leader: BrokerId, trigger: Trigger) {
        if self.last_leader == Some(leader) {
            self.trigger.get_or_insert(trigger);
        }
    }

    /// Campaigns without waiting for the timeout. A pre-vote disturbs nobody who still has a leader.
    pub fn hurry(&mut self, member: &mut Member, context: &Context) {
        let raft = &mut member.node.raft;
        raft.leader_id = raft::INVALID_ID;
        if self.hurry.is_none() {
            self.hurry = Some((context.now + HURRY_PER_RANK * self.rank(context) as u32, raft.term));
        }
    }

    pub fn tick(&mut self, member: &mut Member, random: &mut fastrand::Rng, context: &Context) {
        // The time that a vote takes to sync is not time that anyone has had to answer it.
        if member.is_storing_vote() && !member.is_leader() {
            return;
        }
        let stagger = 1 + TICKS_PER_RANK * self.rank(context) + random.usize(..2);
        let timeout = match member.node.raft.state {
            _ if member.storing_since().is_some() => NEVER_TICKS,
            // The voters' disks may be slower than any fixed timeout allows.
            StateRole::Candidate => (ELECTION_TICKS << (member.node.raft.term - self.settled_term).min(5)) + stagger,
            _ => ELECTION_TICKS + stagger,
        };
        member.node.raft.set_randomized_election_timeout(timeout);
        member.node.tick();
        if member.node.raft.state == StateRole::PreCandidate && self.hurry.is_none() {
            self.hurry = Some((context.now + PRE_VOTE_INTERVAL, member.node.raft.term));
        }
    }

    /// Of two voters whose pre-votes cross, the higher broker gives way. Otherwise both would stand, and tie.
    pub fn give_way(&self, from: BrokerId, message: &RaftMessage, member: &mut Member, context: &Context) {
        let raft = &member.node.raft;
        if raft.state == StateRole::PreCandidate
            && raft_wire::is_pre_vote(message)
            && from < context.settings.broker
            && message.term > raft.term
            && raft.raft_log.is_up_to_date(message.index, message.log_term)
        {
            member.step_down();
        }
    }

    pub fn settle(&mut self, member: &mut Member, context: &Context) {
        let (term, leader) = (member.node.raft.term, member.leader(&context.mirror));
        if leader.is_some() {
            if member.is_leader() && term != self.settled_term {
                self.cause = self.explain(context.settings.broker);
                tracing::info!("this broker leads the quorum in term {term}: {}", self.cause);
            }
            self.trigger.take_if(|_| (term, leader) != (self.settled_term, self.last_leader));
            (self.settled_term, self.last_leader) = (term, leader);
        }
        self.hurry = self.hurry.filter(|(_, hurried_term)| *hurried_term == term && leader.is_none());
        if self.hurry.is_some_and(|(at, _)| at <= context.now) {
            if !member.node.raft.promotable() {
                self.hurry = None;
                return;
            }
            // With stores in flight `raft` cannot campaign safely, and the votes would wait for them anyway.
            let storing = member.storing_since().is_some();
            self.hurry = Some((context.now + if storing { PRE_VOTE_INTERVAL / 6 } else { PRE_VOTE_INTERVAL }, term));
            if !storing {
                _ = member.node.campaign();
            }
        }
    }

    fn explain(&self, own: BrokerId) -> String {
        match (self.last_leader, self.trigger) {
            (None, _) => "it had none".to_owned(),
            (Some(old), _) if old == own => "it had stepped down, and nobody else took over".to_owned(),
            (Some(old), Some(Trigger::HandedOver)) => format!("broker {old} handed over"),
            (Some(old), Some(Trigger::ProcessEnded)) => format!("the process of broker {old} has ended"),
            (Some(old), None) => format!("broker {old} fell silent"),
        }
    }

    /// This voter's place in the order of broker ids, in which the last leader comes last.
    fn rank(&self, context: &Context) -> usize {
        let place = |broker| (Some(broker) == self.last_leader, broker);
        context.voter_ids().into_iter().filter(|voter| place(*voter) < place(context.settings.broker)).count()
    }
}
