//! Founding a cluster, and how a voter without a leader makes itself known.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use millrace_wire::quorum::{JoinQuorum, PeerAddress, QuorumSnapshot, RaftMember};
use millrace_wire::{BrokerId, ClusterId, Revision};

use super::Context;

pub(super) const FOUNDING_REVISION: Revision = Revision(1);
const ANNOUNCE_INTERVAL: Duration = Duration::from_millis(50);
/// A voter counts as reachable for this long after its announcement.
const HEARD_FOR: Duration = Duration::from_secs(1);

/// Paces a log line about a state that is normal for a moment and worth repeating if it lasts.
#[derive(Default)]
pub(super) struct Reminder(Option<Instant>);

impl Reminder {
    pub fn is_due(&mut self, waiting: bool, now: Instant) -> bool {
        let due = waiting && self.0.is_some_and(|at| at <= now);
        let next = if due { now + Duration::from_secs(10) } else { self.0.unwrap_or(now + Duration::from_secs(2)) };
        self.0 = waiting.then_some(next);
        due
    }
}

/// The announcements of the voters that know of no leader.
#[derive(Default)]
pub(super) struct Formation {
    heard: BTreeMap<BrokerId, (JoinQuorum, Instant)>,
    announce_at: Option<Instant>,
    reminder: Reminder,
}

impl Formation {
    pub fn handle_join(&mut self, from: BrokerId, join: JoinQuorum, now: Instant) {
        self.heard.insert(from, (join, now));
    }

    pub fn handle_tick(&mut self, raft_id: u64, has_leader: bool, context: &mut Context) {
        let now = context.now;
        self.heard.retain(|_, (_, at)| now < *at + HEARD_FOR);
        if !has_leader && self.announce_at.is_none_or(|at| at <= now) {
            self.announce_at = Some(now + ANNOUNCE_INTERVAL);
            context.send_to_other_voters(announcement(raft_id, context));
        }
        if self.reminder.is_due(!has_leader, now) {
            tracing::warn!("{}", self.obstacles(raft_id, context));
        }
    }

    /// The first state of a new cluster, if this voter is the one to make it: the lowest of them, all being empty.
    /// The others then elect it, and get the state as any empty follower would.
    pub fn found(&self, raft_id: u64, random: &mut fastrand::Rng, context: &Context) -> Option<QuorumSnapshot> {
        let own = announcement(raft_id, context);
        let me = context.settings.broker;
        let member = |broker: &BrokerId| {
            let join = if *broker == me { &own } else { &self.heard.get(broker)?.0 };
            let agrees = join.empty && join.voters == own.voters;
            agrees.then_some(RaftMember { broker: *broker, raft_id: join.raft_id, learner: false })
        };
        let members: Vec<_> = own.voters.iter().map(member).collect::<Option<_>>()?;
        let address = |(broker, endpoint)| PeerAddress { broker, endpoint };
        let distinct = members.iter().all(|a| members.iter().all(|b| a == b || a.raft_id != b.raft_id));
        (distinct && members.first()?.broker == me).then(|| QuorumSnapshot {
            cluster_id: ClusterId(random.u128(1..)),
            revision: FOUNDING_REVISION,
            term: 1,
            members,
            voters: context.settings.voters.iter().cloned().map(address).collect(),
            ..QuorumSnapshot::default()
        })
    }

    fn obstacles(&self, raft_id: u64, context: &Context) -> String {
        let own = announcement(raft_id, context);
        let others = context.voter_ids().into_iter().filter(|id| *id != context.settings.broker);
        let described = others.filter_map(|id| {
            let state = match self.heard.get(&id) {
                None => "is not answering",
                Some((join, _)) if own.empty && join.voters != own.voters => "has another controller.quorum.voters",
                Some((join, _)) if join.empty => "is up with an empty disk",
                Some(_) => "is up",
            };
            Some(format!("broker {id} at {} {state}", context.endpoint(id)?))
        });
        let goal = if own.empty {
            "waiting for every voter to form a new cluster, or for the leader of an existing one"
        } else {
            "waiting for a majority of the quorum's voters with their data"
        };
        format!("{goal}: {}", described.collect::<Vec<_>>().join("; "))
    }
}

fn announcement(raft_id: u64, context: &Context) -> JoinQuorum {
    let mut voters: Vec<_> = context.settings.voters.iter().map(|(id, _)| *id).collect();
    voters.sort();
    let empty = context.mirror.is_empty() && context.settings.cluster_id == ClusterId::NONE;
    JoinQuorum { raft_id, empty, voters, incarnation: context.settings.incarnation }
}
