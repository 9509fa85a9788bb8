//! The state machines of a partition and of a replica.

use std::fmt::Debug;

use millrace_wire::BrokerId;

use super::nodes::StateNode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PartitionPhase {
    NonExistent,
    /// Assigned to brokers, with no state node yet.
    New,
    Online,
    /// Without a leader.
    Offline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplicaPhase {
    NonExistent,
    New,
    Online,
    Offline,
    /// Its broker is being told to remove it.
    DeletionStarted,
    DeletionSuccessful,
    /// It must be removed, and its broker is down.
    DeletionIneligible,
}

pub trait Phase: Copy + Debug + PartialEq {
    fn may_become(self, next: Self) -> bool;

    /// Moves to `next`. An illegal move is a bug in the controller: it is logged, and changes nothing.
    fn advance(&mut self, next: Self) -> bool {
        let legal = *self == next || self.may_become(next);
        if legal {
            *self = next;
        } else {
            tracing::error!("refused the illegal transition from {self:?} to {next:?}");
        }
        legal
    }
}

impl PartitionPhase {
    pub fn of(state: &StateNode) -> Self {
        if state.leader == BrokerId::NONE { Self::Offline } else { Self::Online }
    }
}

impl Phase for PartitionPhase {
    fn may_become(self, next: Self) -> bool {
        use PartitionPhase::*;
        matches!(
            (self, next),
            (NonExistent, New) | (New | Offline, Online) | (New | Online, Offline) | (Online | Offline, NonExistent)
        )
    }
}

impl Phase for ReplicaPhase {
    fn may_become(self, next: Self) -> bool {
        use ReplicaPhase::*;
        matches!(
            (self, next),
            (NonExistent, New)
                | (New | Offline, Online)
                | (New | Online, Offline)
                | (Offline | DeletionIneligible, DeletionStarted)
                | (Offline | DeletionStarted, DeletionIneligible)
                | (DeletionStarted, DeletionSuccessful)
                | (DeletionSuccessful, NonExistent)
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_cannot_come_online_without_an_assignment_or_become_new_again() {
        use PartitionPhase::*;
        for (from, to) in [(NonExistent, Online), (Online, New), (Offline, New)] {
            let mut phase = from;
            assert!(!phase.advance(to));
            assert_eq!(phase, from);
        }
        let mut phase = NonExistent;
        assert!([New, Online, Offline, Online, Offline, NonExistent].into_iter().all(|next| phase.advance(next)));
    }

    #[test]
    fn a_replica_is_stopped_before_its_deletion_and_never_returns_from_it() {
        use ReplicaPhase::*;
        assert!(!Online.may_become(DeletionStarted));
        assert!(!DeletionIneligible.may_become(DeletionSuccessful));
        for phase in [DeletionStarted, DeletionIneligible, DeletionSuccessful] {
            assert!(!phase.may_become(Online) && !phase.may_become(Offline));
        }
    }
}
