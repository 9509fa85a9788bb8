//! Counts of the changes that a controller has committed.

use std::ops::AddAssign;

use millrace_wire::BrokerId;

use super::election::Cause;
use super::nodes::StateNode;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// Elections for each of `ELECTION_CAUSES`.
    pub elections: [u64; Self::ELECTION_CAUSES.len()],
    pub isr_shrinks: u64,
    pub isr_expansions: u64,
}

impl Tally {
    pub const ELECTION_CAUSES: [&str; 6] = ["failure", "shutdown", "preferred", "reassignment", "unclean", "recovery"];

    pub(super) fn count(&mut self, old: &StateNode, new: &StateNode, cause: Cause) {
        if new.leader != old.leader && new.leader != BrokerId::NONE {
            self.elections[match cause {
                Cause::HandedOver => 1,
                Cause::Preferred => 2,
                Cause::Moving | Cause::Moved => 3,
                Cause::Unclean => 4,
                // Nobody is replaced: a replica has come back, perhaps from a clean restart.
                _ if old.leader == BrokerId::NONE => 5,
                _ => 0,
            }] += 1;
        }
        self.isr_shrinks += u64::from(old.isr.iter().any(|id| !new.isr.contains(id)));
        self.isr_expansions += u64::from(new.isr.iter().any(|id| !old.isr.contains(id)));
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.elections.iter_mut().zip(more.elections).for_each(|(count, more)| *count += more);
        self.isr_shrinks += more.isr_shrinks;
        self.isr_expansions += more.isr_expansions;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::controller::election::tests::state;

    #[test]
    fn only_a_new_leader_is_an_election_and_it_counts_under_its_cause() {
        let named = |old, leader, cause| {
            let mut tally = Tally::default();
            tally.count(&state(old, &[1, 2], &[]), &state(leader, &[1, 2], &[]), cause);
            Some(Tally::ELECTION_CAUSES[tally.elections.iter().position(|&count| count == 1)?])
        };
        let causes = [Cause::FromElr, Cause::HandedOver, Cause::Preferred, Cause::Moved, Cause::Unclean];
        assert_eq!(causes.map(|cause| named(1, 2, cause).unwrap()), Tally::ELECTION_CAUSES[..5]);
        assert_eq!([named(1, 1, Cause::Minimum), named(1, -1, Cause::NoCandidate)], [None; 2]);
        let from_none = [Cause::FromElr, Cause::MostComplete, Cause::Unclean].map(|cause| named(-1, 2, cause).unwrap());
        assert_eq!(from_none, ["recovery", "recovery", "unclean"]);
    }
}
