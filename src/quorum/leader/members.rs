//! The leader brings Raft's members into line with the brokers that should vote, one step at a time, and hands over
//! its own role. Each step follows from the mirror alone, so that the next leader can finish the job.

use std::cmp::Reverse;
use std::time::Duration;

use millrace_wire::quorum::{BrokerProgress, Command, JoinQuorum, QuorumProgress, RaftMember, SetMembers};
use millrace_wire::{BrokerId, Revision};

use super::{Health, Leader, is_twin};
use crate::quorum::member::Member;
use crate::quorum::{Context, Output};

/// Nothing is proposed during a hand-over, which `raft` gives up after an election timeout. This leaves a gap.
const HAND_OVER_INTERVAL: Duration = Duration::from_millis(600);
const STRAY_INTERVAL: Duration = Duration::from_millis(500);

impl Leader {
    pub fn handle_join(&mut self, from: BrokerId, join: &JoinQuorum, member: &mut Member, context: &Context) {
        if context.mirror.member(join.raft_id).is_some() {
            return;
        }
        if !context.mirror.voters.contains_key(&from) {
            self.send_state(from);
        } else if !is_twin(from, join.incarnation, context) {
            let members = with_learner(&context.mirror.members, from, join.raft_id);
            if member.propose(&Command::Members(SetMembers { members })) {
                tracing::info!("broker {from} joins the quorum as a learner");
            }
        }
    }

    /// Shows a broker that takes itself for a voter that it is none.
    pub(super) fn send_state(&mut self, to: BrokerId) {
        self.watches.entry(to).or_insert(Revision(0));
    }

    pub(super) fn tend_members(&mut self, member: &mut Member, context: &mut Context) {
        // Strays may have a majority of their own, and then would never look for this leader.
        if self.strays_at.is_none_or(|at| at <= context.now) {
            self.strays_at = Some(context.now + STRAY_INTERVAL);
            context.outputs.extend(context.mirror.strays.keys().copied().map(Output::Probe));
        }

        let (me, members) = (context.settings.broker, &context.mirror.members);
        let is_wanted = |it: &RaftMember| context.mirror.voters.contains_key(&it.broker);
        let caught_up = |it: &RaftMember| matched(member, it) >= member.node.raft.raft_log.committed;
        if let Some(learner) = members.iter().find(|it| it.learner && it.broker != me && is_wanted(it) && caught_up(it))
        {
            let members = advanced(members, *learner);
            let promoted = !members.contains(learner);
            if member.propose(&Command::Members(SetMembers { members })) && promoted {
                tracing::info!("broker {} votes in the quorum: it has caught up", learner.broker);
            }
        } else if let Some(leaving) = members.iter().find(|it| !is_wanted(it)) {
            let members: Vec<_> = members.iter().copied().filter(|it| it != leaving).collect();
            let voters = || members.iter().filter(|it| !it.learner);
            let working = voters().filter(|it| it.broker == me || caught_up(it) && self.is_running(it.broker));
            if !leaving.learner && working.count() * 2 <= voters().count() {
                return;
            }
            if leaving.raft_id == member.id() {
                self.hand_over(member, context);
            } else if member.propose(&Command::Members(SetMembers { members })) {
                tracing::info!("broker {} no longer votes in the quorum", leaving.broker);
            }
        }
    }

    /// Calls on the best placed voter to take over. Returns false if none could.
    pub fn hand_over(&mut self, member: &mut Member, context: &Context) -> bool {
        let mirror = &context.mirror;
        let fit = mirror.members.iter().filter(|it| {
            let stays = !it.learner && mirror.voters.contains_key(&it.broker);
            stays && it.broker != context.settings.broker && self.is_running(it.broker)
        });
        let merit = |it: &&RaftMember| {
            let timer = &self.timers[&it.broker];
            (matched(member, it), timer.health == Health::Alive, Reverse(timer.silent_for))
        };
        let Some(best) = fit.max_by_key(merit) else { return false };
        if self.heir.is_none_or(|(heir, since)| !self.is_running(heir) || since + HAND_OVER_INTERVAL <= context.now) {
            tracing::info!("handing the lead of the quorum to broker {}", best.broker);
            self.heir = Some((best.broker, context.now));
            member.node.transfer_leader(best.raft_id);
        }
        true
    }

    pub(super) fn progress(&self, member: &Member, context: &Context) -> QuorumProgress {
        let members = context.mirror.members.iter().map(|it| (it.broker, Revision(matched(member, it))));
        let mut reached = self.watched.clone();
        reached.extend(members);
        QuorumProgress {
            brokers: reached.into_iter().map(|(broker, revision)| BrokerProgress { broker, revision }).collect(),
        }
    }

    fn is_running(&self, broker: BrokerId) -> bool {
        self.timers.get(&broker).is_some_and(|timer| timer.is_running())
    }
}

fn matched(leader: &Member, member: &RaftMember) -> u64 {
    leader.node.raft.prs().get(member.raft_id).map_or(0, |progress| progress.matched)
}

/// The members with a stranger added as its broker's only learner.
fn with_learner(members: &[RaftMember], broker: BrokerId, raft_id: u64) -> Vec<RaftMember> {
    let kept = members.iter().filter(|member| !(member.learner && member.broker == broker));
    kept.copied().chain([RaftMember { broker, raft_id, learner: true }]).collect()
}

/// The next step for a learner that has caught up. Its broker's old id goes first: that one never answers again, so
/// a larger set with it inside would only be harder to get a majority of.
fn advanced(members: &[RaftMember], learner: RaftMember) -> Vec<RaftMember> {
    let mut members = members.to_vec();
    match members.iter().position(|member| member.broker == learner.broker && !member.learner) {
        Some(old) => _ = members.remove(old),
        None => members.iter_mut().filter(|member| **member == learner).for_each(|member| member.learner = false),
    }
    members.sort_by_key(|member| member.broker);
    members
}
