//! Who leads a partition, and who stays electable. Pure functions of its state.
//!
//! Every member of the ISR and of the ELR holds every committed record. That is true of the ELR because the high
//! watermark stands still while the ISR is below its minimum.

use millrace_wire::{BrokerId, ControllerEpoch, LeaderEpoch, Offset, PartitionEpoch};

use super::nodes::StateNode;

/// What the controller knows of one replica.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// Its broker is registered and admitted.
    Live,
    /// Its broker is gone, or is back and not yet admitted.
    Down,
    /// Its broker is back, not yet admitted, and may have lost some of its records.
    Lossy,
}

/// The epoch of a log's last batch and its end. The greater is the more complete.
pub type Completeness = (LeaderEpoch, Offset);

/// What stays the same from one state of a partition to the next.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub replicas: &'a [BrokerId],
    pub min_isr: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Decision {
    pub state: StateNode,
    pub cause: &'static str,
}

impl Rules<'_> {
    /// The state before the first: nothing is committed, so every replica is complete.
    pub fn unborn(self) -> StateNode {
        StateNode {
            leader: BrokerId::NONE,
            isr: self.replicas.to_vec(),
            elr: Vec::new(),
            min_isr: self.min_isr as u32,
            leader_epoch: LeaderEpoch::NONE,
            partition_epoch: PartitionEpoch(-1),
            controller_epoch: ControllerEpoch::default(),
        }
    }

    pub fn replicas_where(self, wanted: impl Fn(&BrokerId) -> bool) -> Vec<BrokerId> {
        self.replicas.iter().copied().filter(wanted).collect()
    }

    /// The state after `old` with this leader and ISR. Below the minimum, those who were electable stay so.
    pub fn succeed(self, old: &StateNode, leader: BrokerId, isr: Vec<BrokerId>) -> StateNode {
        let frozen = isr.len() < self.min_isr;
        let elr =
            self.replicas_where(|id| frozen && !isr.contains(id) && (old.isr.contains(id) || old.elr.contains(id)));
        let same_reign = leader == old.leader && old.leader_epoch != LeaderEpoch::NONE;
        StateNode {
            leader,
            isr,
            elr,
            min_isr: self.min_isr as u32,
            leader_epoch: if same_reign { old.leader_epoch } else { old.leader_epoch.next() },
            partition_epoch: old.partition_epoch.next(),
            controller_epoch: old.controller_epoch,
        }
    }

    /// The state that the replicas' standing calls for, unless `old` is that state already.
    pub fn repair(
        self,
        old: &StateNode,
        standing: impl Fn(BrokerId) -> Standing,
        log_end: impl Fn(BrokerId) -> Option<Completeness>,
    ) -> Option<Decision> {
        let live = |id: &BrokerId| standing(*id) == Standing::Live;
        let mut isr = self.replicas_where(|id| old.isr.contains(id) && live(id));
        let (leader, cause) = if isr.contains(&old.leader) {
            (old.leader, "a follower is down or has lost records")
        } else if let Some(&first) = isr.first() {
            (first, "its leader is down, and the first live member of the ISR takes over")
        } else if let Some(&first) = old.elr.iter().find(|id| live(id)) {
            (first, "its ISR is empty, and the first live member of the ELR takes over")
        } else if let Some(best) = self.most_complete(old, live, log_end) {
            (best, "every electable replica lost records, and the most complete log takes over")
        } else {
            (BrokerId::NONE, "no live replica is known to hold every committed record")
        };
        if isr.is_empty() && leader != BrokerId::NONE {
            isr.push(leader);
        }
        let mut state = self.succeed(old, leader, isr);
        state.elr.retain(|&id| standing(id) != Standing::Lossy);
        let changed = (state.leader, &state.isr, &state.elr) != (old.leader, &old.isr, &old.elr);
        changed.then_some(Decision { state, cause })
    }

    /// Any replica may be the only one with some committed record, so all must answer. Ties go to the first.
    fn most_complete(
        self,
        old: &StateNode,
        live: impl Fn(&BrokerId) -> bool,
        log_end: impl Fn(BrokerId) -> Option<Completeness>,
    ) -> Option<BrokerId> {
        if !old.has_no_candidate() || !self.replicas.iter().all(live) {
            return None;
        }
        let ends: Option<Vec<_>> = self.replicas.iter().map(|&id| Some((id, log_end(id)?))).collect();
        ends?.into_iter().rev().max_by_key(|&(_, end)| end).map(|(id, _)| id)
    }
}

impl StateNode {
    pub fn has_no_candidate(&self) -> bool {
        self.isr.is_empty() && self.elr.is_empty()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::Standing::*;
    use super::*;

    pub const RULES: Rules = Rules { replicas: &[BrokerId(1), BrokerId(2), BrokerId(0)], min_isr: 2 };

    pub fn state(leader: i32, isr: &[i32], elr: &[i32]) -> StateNode {
        let ids = |ids: &[i32]| ids.iter().copied().map(BrokerId).collect();
        StateNode {
            leader: BrokerId(leader),
            isr: ids(isr),
            elr: ids(elr),
            leader_epoch: LeaderEpoch(5),
            partition_epoch: PartitionEpoch(9),
            ..RULES.unborn()
        }
    }

    pub fn after(leader_epoch: i32, state: StateNode) -> StateNode {
        StateNode { leader_epoch: LeaderEpoch(leader_epoch), partition_epoch: PartitionEpoch(10), ..state }
    }

    fn repair(old: StateNode, standings: [Standing; 3]) -> Option<StateNode> {
        RULES.repair(&old, |id| standings[id.0 as usize], |_| None).map(|decision| decision.state)
    }

    #[test]
    fn a_new_partition_starts_at_epoch_zero_with_its_live_replicas() {
        let first = repair(RULES.unborn(), [Live, Down, Live]).unwrap();
        assert_eq!((first.leader, first.isr), (BrokerId(2), vec![BrokerId(2), BrokerId(0)]));
        assert_eq!((first.leader_epoch, first.partition_epoch), (LeaderEpoch(0), PartitionEpoch(0)));
        assert_eq!(repair(RULES.unborn(), [Down; 3]).unwrap().leader_epoch, LeaderEpoch(0));
    }

    #[test]
    fn the_first_live_member_of_the_isr_follows_a_dead_leader() {
        assert_eq!(repair(state(1, &[1, 2, 0], &[]), [Live, Down, Live]), Some(after(6, state(2, &[2, 0], &[]))));
    }

    #[test]
    fn a_dead_follower_leaves_the_isr_without_a_new_leader_epoch() {
        assert_eq!(repair(state(2, &[1, 2, 0], &[]), [Down, Live, Live]), Some(after(5, state(2, &[1, 2], &[]))));
        assert_eq!(repair(state(2, &[1, 2], &[]), [Down, Live, Live]), None);
    }

    #[test]
    fn replicas_removed_below_the_minimum_stay_electable() {
        assert_eq!(repair(state(1, &[1, 2], &[]), [Live, Live, Down]), Some(after(5, state(1, &[1], &[2]))));
        assert_eq!(repair(state(1, &[1], &[2]), [Live, Down, Down]), Some(after(6, state(-1, &[], &[1, 2]))));
        assert_eq!(repair(state(-1, &[], &[1, 2]), [Live, Down, Down]), None);
        assert_eq!(repair(state(-1, &[], &[1, 2]), [Live, Down, Live]), Some(after(6, state(2, &[2], &[1]))));
    }

    #[test]
    fn the_last_isr_member_is_not_elected_after_it_lost_records() {
        assert_eq!(repair(state(1, &[1], &[2]), [Live, Lossy, Down]), Some(after(6, state(-1, &[], &[2]))));
        assert_eq!(repair(state(-1, &[], &[2]), [Live, Live, Down]), None);
    }

    #[test]
    fn with_no_candidate_every_replica_must_answer_and_the_latest_epoch_beats_the_longest_log() {
        let ends = [(4, 10), (3, 99), (4, 10)].map(|(epoch, end)| (LeaderEpoch(epoch), Offset(end)));
        let elect = |silent, down| {
            let standing = |id: BrokerId| if id.0 == down { Down } else { Live };
            let decision =
                RULES.repair(&state(-1, &[], &[]), standing, |id| (id.0 != silent).then(|| ends[id.0 as usize]));
            decision.map(|decision| decision.state)
        };
        assert_eq!((elect(1, -1), elect(-1, 1)), (None, None));
        assert_eq!(elect(-1, -1), Some(after(6, state(2, &[2], &[]))));
    }
}
