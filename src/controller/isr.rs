//! Whether a leader gets the ISR that it asks for, and whether a damaged replica may leave it.

use millrace_wire::peer::{IsrMember, IsrProposal};
use millrace_wire::{BrokerEpoch, BrokerId};

use super::election::{Cause, Decision, Rules, Standing};
use super::nodes::StateNode;

/// What became of one registration of a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    Current,
    /// Ended or ending. For ever, as broker epochs are never reused and a shutdown is never called off.
    Over,
    /// Too new for this controller to vouch for.
    Unknown,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Accept(Decision),
    /// For a reason that cannot pass, so every copy of the proposal fares the same under any controller.
    Refuse,
    /// The leader keeps asking until it has a newer state. Refusing a stale proposal would be wrong, as it may be
    /// stale because an earlier copy was committed.
    Ignore,
}

pub fn judge(
    rules: Rules,
    old: &StateNode,
    from: BrokerId,
    proposal: &IsrProposal,
    life: impl Fn(BrokerId, BrokerEpoch) -> Life,
) -> Verdict {
    if (from, proposal.leader_epoch, proposal.partition_epoch) != (old.leader, old.leader_epoch, old.partition_epoch) {
        return Verdict::Ignore;
    }
    let isr = rules.replicas_where(|id| proposal.isr.iter().any(|member| member.broker == *id));
    if isr.len() != proposal.isr.len() || !isr.contains(&old.leader) {
        return Verdict::Refuse;
    }
    let joiners = proposal.isr.iter().filter(|member| !old.isr.contains(&member.broker));
    let lives: Vec<_> = joiners.map(|&IsrMember { broker, broker_epoch }| life(broker, broker_epoch)).collect();
    if lives.contains(&Life::Over) {
        return Verdict::Refuse;
    }
    if lives.contains(&Life::Unknown) {
        return Verdict::Ignore;
    }
    let cause = if lives.is_empty() { Cause::FellBehind } else { Cause::CaughtUp };
    Verdict::Accept(Decision { state: rules.succeed(old, old.leader, isr), cause })
}

/// A damaged replica is left out once another that is live has every committed record. The leader epoch always rises,
/// so that nothing it has reported can bring it back.
pub fn judge_resignation(
    rules: Rules,
    old: &StateNode,
    from: BrokerId,
    proposal: &IsrProposal,
    standing: impl Fn(BrokerId) -> Standing,
) -> Verdict {
    let isr = rules.replicas_where(|id| old.isr.contains(id) && *id != from);
    let successor = isr.iter().copied().find(|&id| standing(id) == Standing::Live);
    let is_current = proposal.partition_epoch == old.partition_epoch && old.replicas.contains(&from);
    let Some(successor) = successor.filter(|_| is_current) else { return Verdict::Ignore };
    let mut state = rules.succeed(old, if from == old.leader { successor } else { old.leader }, isr);
    state.leader_epoch = old.leader_epoch.next();
    state.elr.retain(|&id| id != from);
    Verdict::Accept(Decision { state, cause: Cause::Damaged })
}

#[cfg(test)]
mod tests {
    use std::cmp::Ordering;

    use super::*;
    use crate::controller::election::tests::{RULES, after, state};

    /// Every broker's current epoch is 7.
    fn ask(old: &StateNode, asked_in: &StateNode, isr: &[(i32, u64)]) -> Verdict {
        let member = |&(id, epoch)| IsrMember { broker: BrokerId(id), broker_epoch: BrokerEpoch(epoch) };
        let proposal = IsrProposal {
            leader_epoch: asked_in.leader_epoch,
            partition_epoch: asked_in.partition_epoch,
            isr: isr.iter().map(member).collect(),
            ..Default::default()
        };
        judge(RULES, old, asked_in.leader, &proposal, |_, epoch| match epoch.0.cmp(&7) {
            Ordering::Less => Life::Over,
            Ordering::Equal => Life::Current,
            Ordering::Greater => Life::Unknown,
        })
    }

    fn accepted(old: StateNode, isr: &[(i32, u64)]) -> StateNode {
        match ask(&old, &old, isr) {
            Verdict::Accept(decision) => decision.state,
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_elr_fills_below_the_minimum_and_empties_at_it() {
        assert_eq!(accepted(state(0, &[1, 2, 0], &[]), &[(0, 0)]), after(5, state(0, &[0], &[1, 2])));
        assert_eq!(accepted(state(0, &[0], &[1]), &[(0, 0), (2, 7)]), after(5, state(0, &[2, 0], &[])));
    }

    #[test]
    fn a_delayed_expansion_cannot_admit_a_broker_that_restarted_since() {
        let old = state(1, &[1], &[]);
        assert_eq!(ask(&old, &old, &[(1, 0), (2, 6)]), Verdict::Refuse);
        assert_eq!(ask(&old, &old, &[(1, 0), (2, 8)]), Verdict::Ignore);
    }

    #[test]
    fn the_repeat_of_a_committed_proposal_is_not_refused() {
        let (old, isr) = (state(1, &[1], &[]), [(1, 0), (2, 7)]);
        assert_eq!(ask(&accepted(old.clone(), &isr), &old, &isr), Verdict::Ignore);
    }

    #[test]
    fn a_damaged_replica_stops_being_electable_in_a_new_epoch_unless_no_other_is_in_sync() {
        let resign = |old: StateNode, from, standing| {
            let proposal = IsrProposal { partition_epoch: old.partition_epoch, ..Default::default() };
            match judge_resignation(RULES, &old, BrokerId(from), &proposal, |_| standing) {
                Verdict::Accept(decision) => Some(decision.state),
                _ => None,
            }
        };
        assert_eq!(resign(state(1, &[1, 2, 0], &[]), 1, Standing::Live), Some(after(6, state(2, &[2, 0], &[]))));
        assert_eq!(resign(state(0, &[1, 0], &[]), 1, Standing::Live), Some(after(6, state(0, &[0], &[]))));
        assert_eq!(resign(state(0, &[1, 0], &[]), 2, Standing::Live), Some(after(6, state(0, &[1, 0], &[]))));
        assert_eq!(resign(state(1, &[1], &[2]), 1, Standing::Live), None);
        assert_eq!(resign(state(1, &[1, 2], &[]), 1, Standing::Stopping), None);
    }

    #[test]
    fn an_isr_without_its_leader_or_with_a_stranger_is_refused() {
        let old = state(1, &[1, 2], &[]);
        for isr in [&[(2, 0)][..], &[(1, 0), (4, 7)], &[(1, 0), (1, 0)]] {
            assert_eq!(ask(&old, &old, isr), Verdict::Refuse, "{isr:?}");
        }
    }
}
