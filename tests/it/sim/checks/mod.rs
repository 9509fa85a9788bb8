//! What must hold, judged only from what brokers store and say.

mod groups;
mod logs;
mod quorum;
mod register;
mod transactions;

use std::collections::BTreeMap;

use millrace_wire::LeaderEpoch;

pub use self::register::FIRST_VALUE;
pub use self::transactions::Label;

#[derive(Default)]
pub struct History {
    pub logs: logs::Logs,
    pub quorum: quorum::Mirrors,
    pub register: register::Register,
    pub groups: groups::Groups,
    pub transactions: transactions::Transactions,
}

/// The most that each epoch's leader has vouched for. A leader answers for its predecessors, and not for a successor
/// that it has yet to hear of.
#[derive(Default)]
struct Floors<T>(BTreeMap<LeaderEpoch, T>);

impl<T: Copy + Ord> Floors<T> {
    fn raise(&mut self, epoch: LeaderEpoch, value: T) {
        self.0.entry(epoch).and_modify(|floor| *floor = value.max(*floor)).or_insert(value);
    }

    fn at(&self, epoch: LeaderEpoch) -> Option<T> {
        self.0.range(..=epoch).map(|(_, floor)| *floor).max()
    }
}
