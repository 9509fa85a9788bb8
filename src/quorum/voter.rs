//! A voter: routes events to its Raft node, its elections and, while it leads, its service to the brokers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace_wire::quorum::QuorumMessage;
use millrace_wire::{BrokerId, Incarnation};

use super::election::{Election, TICK, Trigger};
use super::formation::Formation;
use super::leader::Leader;
use super::member::Member;
use super::raft_wire;
use super::{Context, LinkEvent, Output, StoreId};

/// A lone voter has no heartbeats to send, and should idle cheaply.
const LONE_TICK: Duration = Duration::from_millis(100);
const PROBE_INTERVAL: Duration = Duration::from_millis(20);
/// A leader whose disk takes longer leaves the job to another voter.
const STALLED_DISK: Duration = Duration::from_secs(5);
const MAX_DEFERRED: usize = 1024;

pub(super) struct Voter {
    member: Member,
    pub election: Election,
    formation: Formation,
    /// Present from when this voter has applied an entry of a term that it leads.
    leader: Option<Leader>,
    /// Requests that came between the election and then.
    deferred: Vec<(BrokerId, QuorumMessage)>,
    /// The leader of this term, whose connection broke.
    suspect: Option<(BrokerId, u64)>,
    incarnations: BTreeMap<BrokerId, Incarnation>,
    random: fastrand::Rng,
    tick_at: Instant,
    probe_at: Option<Instant>,
    /// It has called on another voter to take over, and its vote may yet be needed.
    handing_over: bool,
}

impl Voter {
    pub fn new(mut member: Member, seed: u64, context: &mut Context) -> Self {
        let mut election = Election::new(&member);
        election.hurry(&mut member, context);
        let mut voter = Self {
            member,
            election,
            formation: Formation::default(),
            leader: None,
            deferred: Vec::new(),
            suspect: None,
            incarnations: BTreeMap::new(),
            random: fastrand::Rng::with_seed(seed),
            tick_at: context.now,
            probe_at: None,
            handing_over: false,
        };
        voter.try_founding(context);
        voter
    }

    pub fn raft_id(&self) -> u64 {
        self.member.id()
    }

    /// Whether stopping now would cost the others an election that they can still be spared.
    pub fn is_handing_over(&self) -> bool {
        self.handing_over
    }

    pub fn leader(&self, context: &Context) -> (u64, Option<BrokerId>) {
        (self.member.node.raft.term, self.member.leader(&context.mirror))
    }

    pub fn next_deadline(&self) -> Instant {
        [self.probe_at, self.election.next_deadline()].into_iter().flatten().fold(self.tick_at, Instant::min)
    }

    pub fn handle_message(&mut self, from: BrokerId, message: QuorumMessage, context: &mut Context) {
        match message {
            // The sender may have become a voter at a revision that this one has yet to reach.
            QuorumMessage::Raft(message) => {
                if raft_wire::is_hand_over(&message) {
                    self.election.note(from, Trigger::HandedOver);
                }
                self.election.give_way(from, &message, &mut self.member, context);
                self.member.step(from, message, context);
            }
            QuorumMessage::Join(join) => {
                if let Some(leader) = &mut self.leader {
                    leader.handle_join(from, &join, &mut self.member, context);
                }
                if context.voter_ids().contains(&from) {
                    self.formation.handle_join(from, join, context.now);
                    self.try_founding(context);
                }
            }
            request => match &mut self.leader {
                Some(leader) => leader.handle_message(from, request, &mut self.member, context),
                None if self.member.is_leader() && self.deferred.len() < MAX_DEFERRED => {
                    self.deferred.push((from, request))
                }
                None => {}
            },
        }
    }

    pub fn handle_link(&mut self, peer: BrokerId, event: &LinkEvent, context: &mut Context) {
        if let Some(leader) = &mut self.leader {
            leader.handle_link(peer, event, context);
        }
        let (term, leader) = self.leader(context);
        if peer == context.settings.broker || leader != Some(peer) && !context.voter_ids().contains(&peer) {
            return;
        }
        let suspected = self.suspect == Some((peer, term));
        let dead = match event {
            LinkEvent::Up { incarnation, .. } => {
                self.suspect = self.suspect.filter(|_| !suspected);
                self.incarnations.insert(peer, *incarnation).is_some_and(|old| old != *incarnation)
            }
            LinkEvent::Refused if suspected => true,
            LinkEvent::Reset | LinkEvent::Refused => {
                if leader == Some(peer) && !suspected {
                    (self.suspect, self.probe_at) = (Some((peer, term)), Some(context.now));
                }
                false
            }
        };
        // Probing goes on afterwards: a heartbeat that was still on its way would bring the leader back.
        if dead && leader == Some(peer) {
            self.election.note(peer, Trigger::ProcessEnded);
            self.election.hurry(&mut self.member, context);
        }
    }

    pub fn handle_stored(&mut self, id: StoreId, context: &mut Context) {
        self.member.handle_stored(id, context);
    }

    /// One tick at most, however late: time in which this process did not run says nothing about the others.
    pub fn handle_tick(&mut self, context: &mut Context) {
        let now = context.now;
        if now < self.tick_at {
            return;
        }
        let alone = context.mirror.members.len() == 1;
        let tick = if alone { LONE_TICK } else { TICK };
        self.tick_at = if self.tick_at + tick > now { self.tick_at + tick } else { now + tick };

        if let Some(leader) = &mut self.leader {
            leader.tick(tick, &mut self.member, context);
        }
        if self.member.is_leader()
            && !alone
            && self.member.storing_since().is_some_and(|since| now > since + STALLED_DISK)
        {
            tracing::warn!("giving up the lead of the quorum: a write to its log has taken over {STALLED_DISK:?}");
            self.member.step_down();
        }
        self.member.retry_lost_snapshots(now);
        self.election.tick(&mut self.member, &mut self.random, context);
        let has_leader = self.member.leader(&context.mirror).is_some();
        self.formation.handle_tick(self.member.id(), has_leader, context);
    }

    pub fn settle(&mut self, context: &mut Context) {
        loop {
            self.member.settle(context);
            self.election.settle(&mut self.member, context);
            self.update_role(context);
            if let Some(leader) = &mut self.leader {
                leader.settle(&mut self.member, context);
            }
            if context.retiring {
                self.retire(context);
            }
            if !self.member.node.has_ready() {
                break;
            }
        }
        self.probe(context);
    }

    fn retire(&mut self, context: &Context) {
        self.handing_over = match &mut self.leader {
            Some(leader) => leader.hand_over(&mut self.member, context),
            None => self.member.is_leader() || self.handing_over && self.member.leader(&context.mirror).is_none(),
        };
    }

    fn try_founding(&mut self, context: &mut Context) {
        if let Some(snapshot) = self.formation.found(self.member.id(), &mut self.random, context) {
            self.member.found(snapshot, context);
            self.election = Election::new(&self.member);
            self.election.hurry(&mut self.member, context);
        }
    }

    fn update_role(&mut self, context: &mut Context) {
        let (term, leads) = (self.member.node.raft.term, self.member.is_leader());
        self.suspect = self.suspect.filter(|(_, suspected_in)| *suspected_in == term);
        if self.leader.as_ref().is_some_and(|leader| leader.term != term) || !leads {
            self.leader = None;
            self.deferred.clear();
            self.member.confirmed_reads.clear();
        }
        if leads && self.leader.is_none() && context.mirror.term == term {
            let leader = self.leader.insert(Leader::new(term, context));
            for (from, request) in self.deferred.drain(..) {
                leader.handle_message(from, request, &mut self.member, context);
            }
        }
    }

    fn probe(&mut self, context: &mut Context) {
        let urgent = self.leader.as_mut().is_some_and(|leader| std::mem::take(&mut leader.wants_probe));
        if urgent || self.probe_at.is_some_and(|at| at <= context.now) {
            let suspects = self.leader.iter().flat_map(Leader::suspects).chain(self.suspect.map(|(broker, _)| broker));
            let before = context.outputs.len();
            context.outputs.extend(suspects.map(Output::Probe));
            self.probe_at = (context.outputs.len() > before).then_some(context.now + PROBE_INTERVAL);
        }
    }
}
