//! The rules for changing who should vote. They read only the mirror, so every broker decides alike.

use millrace_wire::client::QuorumRole;
use millrace_wire::quorum::ChangeVoters;
use millrace_wire::{BrokerId, ErrorCode, Refusal};

use super::mirror::Mirror;

/// Each further voter slows every write, and elections are staggered by rank.
const MAX_VOTERS: usize = 7;

impl Mirror {
    pub fn role(&self, broker: BrokerId) -> QuorumRole {
        let mut ids = self.members.iter().filter(|member| member.broker == broker);
        match self.voters.contains_key(&broker) {
            true if ids.any(|member| !member.learner) => QuorumRole::VOTER,
            true => QuorumRole::JOINING,
            false if ids.next().is_some() => QuorumRole::LEAVING,
            false if self.strays.contains_key(&broker) => QuorumRole::STRAY,
            false => QuorumRole::OBSERVER,
        }
    }

    /// A change that is under way can be undone, but no other begun.
    pub fn check_change(&self, broker: BrokerId, add: bool) -> Result<(), Refusal> {
        let refuse = |reason: String| {
            let verb = if add { "add" } else { "remove" };
            Err(ErrorCode::INVALID_REQUEST.because(format!("cannot {verb} broker {broker} as a voter: {reason}")))
        };
        match (add, self.role(broker)) {
            (true, QuorumRole::VOTER | QuorumRole::JOINING) => {
                return Err(ErrorCode::DUPLICATE_VOTER.because(format!("broker {broker} is a voter already")));
            }
            (false, QuorumRole::OBSERVER | QuorumRole::LEAVING) => {
                return Err(ErrorCode::VOTER_NOT_FOUND.because(format!("broker {broker} is not a voter")));
            }
            (false, QuorumRole::JOINING) if self.voters.len() > 1 => return Ok(()),
            (false, QuorumRole::STRAY) => return Ok(()),
            _ => {}
        }
        let others = || self.voters.keys().copied().filter(|other| *other != broker);
        let members = self.members.iter().map(|member| member.broker).filter(|other| *other != broker);
        if let Some(other) = others().chain(members).find(|other| self.role(*other) != QuorumRole::VOTER) {
            return refuse(match self.role(other) {
                QuorumRole::JOINING => format!("broker {other} is still being added; wait for that, or remove it"),
                _ => format!("broker {other} is still being removed; wait for that, or add it again"),
            });
        }
        let down: Vec<_> = others().filter(|other| !self.sessions.contains_key(other)).map(|other| other.0).collect();
        match (add, others().count()) {
            (true, _) if !self.sessions.contains_key(&broker) => {
                refuse("no broker with that id is running in this cluster; start it first".to_owned())
            }
            (true, MAX_VOTERS..) => refuse(format!("a quorum has at most {MAX_VOTERS} voters")),
            (false, 0) => refuse("it is the last one".to_owned()),
            (false, left) if down.len() * 2 >= left => refuse(format!(
                "the quorum would lose its majority, since the voters {down:?} are down; start or remove those first"
            )),
            _ => Ok(()),
        }
    }

    pub fn allows(&self, change: ChangeVoters) -> bool {
        change.version == self.voters_version && self.check_change(change.broker, change.add).is_ok()
    }

    pub fn change_voters(&mut self, change: ChangeVoters) {
        if !self.allows(change) {
            return;
        }
        self.voters_version += 1;
        self.strays.remove(&change.broker);
        match self.sessions.get(&change.broker).filter(|_| change.add) {
            Some(session) => self.voters.insert(change.broker, session.opened_by.endpoint.clone()),
            None => self.voters.remove(&change.broker),
        };
    }
}
