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
    /// Its broker is live and shutting down.
    Stopping,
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
    pub cause: Cause,
}

/// Elections beyond those that failures call for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wishes {
    pub preferred: bool,
    pub unclean: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    FollowerLost,
    FellBehind,
    Damaged,
    CaughtUp,
    Minimum,
    Preferred,
    HandedOver,
    FromIsr,
    FromElr,
    MostComplete,
    Unclean,
    NoCandidate,
    Moving,
    Moved,
}

impl Cause {
    pub fn describe(self) -> &'static str {
        match self {
            Self::FollowerLost => "a follower is down, is shutting down or has lost records",
            Self::FellBehind => "a follower fell behind",
            Self::Damaged => "a replica has found damage in its log, and leaves to fetch it again",
            Self::CaughtUp => "a follower caught up",
            Self::Minimum => "min.insync.replicas has changed",
            Self::Preferred => "its preferred replica takes over",
            Self::HandedOver => "its leader is shutting down, and hands over",
            Self::FromIsr => "its leader is down, and the first live member of the ISR takes over",
            Self::FromElr => "its ISR is empty, and the first live member of the ELR takes over",
            Self::MostComplete => "every electable replica lost records, and the most complete log takes over",
            Self::Unclean => {
                "an unclean election: the most complete live log takes over, and may lack committed records"
            }
            Self::NoCandidate => "no live replica is known to hold every committed record",
            Self::Moving => "it is being moved",
            Self::Moved => "its move is over",
        }
    }
}

impl Rules<'_> {
    /// The state before the first: nothing is committed, so every replica is complete.
    pub fn unborn(self) -> StateNode {
        StateNode {
            leader: BrokerId::NONE,
            replicas: self.replicas.to_vec(),
            adding: Vec::new(),
            removing: Vec::new(),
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
        let elr = self.replicas_where(|id| frozen && !isr.contains(id) && old.is_electable(*id));
        let same_reign = leader == old.leader && old.leader_epoch != LeaderEpoch::NONE;
        StateNode {
            leader,
            replicas: self.replicas.to_vec(),
            adding: old.adding.clone(),
            removing: old.removing.clone(),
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
        wishes: Wishes,
        standing: impl Fn(BrokerId) -> Standing,
        log_end: impl Fn(BrokerId) -> Option<Completeness>,
    ) -> Option<Decision> {
        let live = |id: &BrokerId| standing(*id) == Standing::Live;
        let mut isr = self.replicas_where(|id| old.isr.contains(id) && live(id));
        if isr.len() < self.min_isr {
            // Their leaving would stop all commits, so brokers that are stopping stay for as long as they run.
            isr = self.replicas_where(|id| old.isr.contains(id) && (live(id) || standing(*id) == Standing::Stopping));
        }
        let successor = isr.iter().copied().find(live);
        let (leader, cause) = match successor {
            Some(first) if wishes.preferred && first == self.replicas[0] && first != old.leader => {
                (first, Cause::Preferred)
            }
            _ if isr.contains(&old.leader) && (live(&old.leader) || successor.is_none()) => (
                old.leader,
                if isr == old.isr && self.min_isr != old.min_isr as usize {
                    Cause::Minimum
                } else {
                    Cause::FollowerLost
                },
            ),
            Some(first) if old.leader != BrokerId::NONE && standing(old.leader) == Standing::Stopping => {
                (first, Cause::HandedOver)
            }
            Some(first) => (first, Cause::FromIsr),
            None => {
                let eligible = old.elr.iter().find(|id| live(id)).map(|&first| (first, Cause::FromElr));
                let last_resort = || {
                    let cause = self.last_resort(old, wishes, &standing)?;
                    Some((most_complete(self.replicas_where(live), log_end)?, cause))
                };
                let elected = eligible.or_else(last_resort);
                isr = Vec::from_iter(elected.map(|(leader, _)| leader));
                elected.unwrap_or((BrokerId::NONE, Cause::NoCandidate))
            }
        };
        let mut state = self.succeed(old, leader, isr);
        // After an unclean election the others' logs hold records that are no longer the partition's.
        state.elr.retain(|&id| standing(id) != Standing::Lossy && cause != Cause::Unclean);
        let same =
            (state.leader, &state.isr, &state.elr, state.min_isr) == (old.leader, &old.isr, &old.elr, old.min_isr);
        (!same).then_some(Decision { state, cause })
    }

    /// Whether the most complete live log may lead. Any replica may be the only one with some committed record, so
    /// only an unclean election does without one of them.
    pub fn last_resort(
        self,
        old: &StateNode,
        wishes: Wishes,
        standing: impl Fn(BrokerId) -> Standing,
    ) -> Option<Cause> {
        let live = |id: &BrokerId| standing(*id) == Standing::Live;
        if old.leader != BrokerId::NONE {
            None
        } else if old.has_no_candidate() && self.replicas.iter().all(live) {
            Some(Cause::MostComplete)
        } else {
            (wishes.unclean && self.replicas.iter().any(live)).then_some(Cause::Unclean)
        }
    }
}

/// None until all have answered. Ties go to the first.
fn most_complete(replicas: Vec<BrokerId>, log_end: impl Fn(BrokerId) -> Option<Completeness>) -> Option<BrokerId> {
    let ends: Option<Vec<_>> = replicas.into_iter().map(|id| Some((id, log_end(id)?))).collect();
    ends?.into_iter().rev().max_by_key(|&(_, end)| end).map(|(id, _)| id)
}

impl StateNode {
    pub fn has_no_candidate(&self) -> bool {
        self.isr.is_empty() && self.elr.is_empty()
    }

    pub fn is_electable(&self, id: BrokerId) -> bool {
        self.isr.contains(&id) || self.elr.contains(&id)
    }

    pub fn is_moving(&self) -> bool {
        !self.adding.is_empty() || !self.removing.is_empty()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::Standing::*;
    use super::*;

    pub const RULES: Rules = Rules { replicas: &[BrokerId(1), BrokerId(2), BrokerId(0)], min_isr: 2 };

    pub fn ids(ids: &[i32]) -> Vec<BrokerId> {
        ids.iter().copied().map(BrokerId).collect()
    }

    pub fn state(leader: i32, isr: &[i32], elr: &[i32]) -> StateNode {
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
        RULES.repair(&old, Wishes::default(), |id| standings[id.0 as usize], |_| None).map(|decision| decision.state)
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
    fn a_stopping_broker_hands_over_and_leaves_the_isr_unless_that_falls_below_the_minimum() {
        assert_eq!(repair(state(1, &[1, 2, 0], &[]), [Live, Stopping, Live]), Some(after(6, state(2, &[2, 0], &[]))));
        assert_eq!(repair(state(1, &[1, 0], &[]), [Live, Stopping, Down]), Some(after(6, state(0, &[1, 0], &[]))));
        assert_eq!(repair(state(1, &[1], &[2]), [Live, Stopping, Live]), None);
        assert_eq!(repair(state(1, &[1, 2], &[]), [Live, Down, Stopping]), Some(after(6, state(-1, &[], &[1, 2]))));
    }

    #[test]
    fn the_preferred_replica_leads_on_request_only_from_the_isr() {
        let wishes = Wishes { preferred: true, unclean: false };
        let prefer = |old| RULES.repair(&old, wishes, |_| Live, |_| None).map(|decision| decision.state);
        assert_eq!(prefer(state(0, &[1, 2, 0], &[])), Some(after(6, state(1, &[1, 2, 0], &[]))));
        assert_eq!((prefer(state(0, &[2, 0], &[])), prefer(state(0, &[0], &[1]))), (None, None));
    }

    #[test]
    fn a_lower_minimum_clears_the_elr_once_the_isr_can_commit_without_it() {
        let lower = |old, standing| {
            let decision = Rules { min_isr: 1, ..RULES }.repair(&old, Wishes::default(), |_| standing, |_| None);
            decision.map(|Decision { state, .. }| (state.min_isr, state.elr))
        };
        assert_eq!(lower(state(1, &[1], &[2]), Live), Some((1, ids(&[]))));
        assert_eq!(lower(state(-1, &[], &[1, 2]), Down), Some((1, ids(&[1, 2]))));
    }

    #[test]
    fn an_unclean_election_takes_the_most_complete_live_log_and_voids_the_elr() {
        let (wishes, standings) = (Wishes { preferred: false, unclean: true }, [Live, Down, Live]);
        let log_end = |id: BrokerId| Some((LeaderEpoch(3), Offset(9 - i64::from(id.0))));
        let elect = |old| RULES.repair(&old, wishes, |id| standings[id.0 as usize], log_end).unwrap();
        assert_eq!(
            elect(state(-1, &[], &[1])),
            Decision { state: after(6, state(0, &[0], &[])), cause: Cause::Unclean }
        );
        assert_eq!(elect(state(-1, &[], &[1, 2])).cause, Cause::FromElr);
    }

    #[test]
    fn with_no_candidate_every_replica_must_answer_and_the_latest_epoch_beats_the_longest_log() {
        let ends = [(4, 10), (3, 99), (4, 10)].map(|(epoch, end)| (LeaderEpoch(epoch), Offset(end)));
        let elect = |silent, down| {
            let standing = |id: BrokerId| if id.0 == down { Down } else { Live };
            let decision = RULES.repair(&state(-1, &[], &[]), Wishes::default(), standing, |id| {
                (id.0 != silent).then(|| ends[id.0 as usize])
            });
            decision.map(|decision| decision.state)
        };
        assert_eq!((elect(1, -1), elect(-1, 1)), (None, None));
        assert_eq!(elect(-1, -1), Some(after(6, state(2, &[2], &[]))));
    }
}
