//! Finding the leader from any address that is known, however old: whoever answers there is asked who leads.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use millrace_wire::quorum::{FindLeader, LeaderHint, PeerAddress};
use millrace_wire::{BrokerId, Endpoint};

use super::formation::Reminder;
use super::{Context, Output};

/// It has no timer of its own, and rides on the ticks of the heartbeats.
const INTERVAL: Duration = Duration::from_millis(200);

/// A term, and its leader if this broker is in touch with one.
type Known = (u64, Option<BrokerId>);

pub(super) struct Search {
    next_at: Instant,
    reminder: Reminder,
}

impl Search {
    pub fn new(now: Instant) -> Self {
        Self { next_at: now, reminder: Reminder::default() }
    }

    pub fn handle_tick(&mut self, (term, leader): Known, context: &mut Context) {
        let warn = self.reminder.is_due(leader.is_none() && !context.is_voter, context.now);
        if leader.is_some() {
            context.hinted_leader.take_if(|hinted| leader != Some(*hinted));
        }
        if leader.is_some() || context.now < self.next_at && !warn {
            return;
        }
        self.next_at = context.now + INTERVAL;
        context.send_to_other_voters(FindLeader { term });

        let settings = &context.settings;
        let asked: BTreeSet<_> = context.voter_ids().into_iter().filter_map(|id| context.endpoint(id)).collect();
        let mut others: BTreeSet<_> = settings.voters.iter().map(|(_, endpoint)| endpoint).collect();
        others.extend(&settings.bootstrap);
        others.remove(&settings.endpoint);
        if warn {
            let all: Vec<_> = asked.union(&others).map(ToString::to_string).collect();
            tracing::warn!("waiting for a quorum leader among {}", all.join(", "));
        }
        let unasked: Vec<Endpoint> = others.difference(&asked).copied().cloned().collect();
        context.outputs.extend(unasked.into_iter().map(Output::Discover));
    }
}

/// Asks a broker that has just been met, if there is anything to ask.
pub(super) fn ask(peer: BrokerId, (term, leader): Known, context: &mut Context) {
    if leader.is_none() {
        context.send(peer, FindLeader { term });
    }
}

pub(super) fn answer(from: BrokerId, find: &FindLeader, (term, leader): Known, context: &mut Context) {
    let Some(broker) = leader.filter(|leader| term >= find.term && *leader != from) else { return };
    let own = (broker == context.settings.broker).then_some(&context.settings.endpoint);
    if let Some(endpoint) = own.or_else(|| context.endpoint(broker)).cloned() {
        context.send(from, LeaderHint { leader: PeerAddress { broker, endpoint } });
    }
}

/// Returns whether the hint is news.
pub(super) fn handle_hint(LeaderHint { leader }: LeaderHint, context: &mut Context) -> bool {
    let moved = context.endpoint(leader.broker) != Some(&leader.endpoint);
    if moved {
        context.addresses.note(leader.broker, leader.endpoint, &context.mirror);
    }
    context.hinted_leader.replace(leader.broker) != Some(leader.broker) || moved
}
