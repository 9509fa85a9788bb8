//! The second half of a rebalance: the leader's assignment is stored, then handed out.

use std::collections::BTreeMap;

use millrace_wire::group::{MemberAssignment, SyncGroupRequest, SyncGroupResponse};
use millrace_wire::{ErrorCode, Refusal};

use super::membership::{Phase, Roster, rebalancing};
use super::{Token, Turn};

impl Roster {
    pub fn sync(&mut self, token: Token, request: SyncGroupRequest, turn: &mut Turn) -> Result<(), Refusal> {
        let SyncGroupRequest { member: sender, protocol_type, protocol, assignments } = request;
        let agrees = protocol_type.is_none_or(|given| given == self.protocol_type)
            && protocol.is_none_or(|given| given == self.protocol);
        let (phase, is_leader) = (self.phase, sender.member_id == self.leader);
        let member = self.hear_from(&sender, turn.now.instant)?;
        if !agrees {
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.because("that is not the group's protocol or its type"));
        } else if matches!(phase, Phase::Joining { .. }) {
            return Err(rebalancing());
        }
        member.refuse_wait(&rebalancing(), turn);
        member.owes_sync = false;
        if phase == Phase::Syncing && !is_leader {
            member.waiting = Some(token);
            return Ok(());
        } else if phase == Phase::Syncing {
            self.assign(assignments, turn).inspect_err(|_| self.rebalance(turn))?;
        }
        turn.outbox.answer(token, self.synced(&sender.member_id));
        Ok(())
    }

    fn assign(&mut self, assignments: Vec<MemberAssignment>, turn: &mut Turn) -> Result<(), Refusal> {
        let known = assignments.into_iter().filter(|given| self.members.contains_key(&given.member_id));
        let mut given: BTreeMap<_, _> = known.map(|given| (given.member_id, given.assignment)).collect();
        let bytes: usize = given.values().map(|assignment| assignment.len()).sum();
        turn.check_growth(self.members.values().map(|member| member.assignment.len()).sum(), bytes)?;
        let members: usize = self.members.iter().map(|(id, member)| member.stored_bytes(id)).sum();
        // The code is Kafka's for this.
        Self::check_record_size(members + bytes, ErrorCode::UNKNOWN_SERVER_ERROR, turn)?;

        let mut answered = Vec::new();
        for (id, member) in &mut self.members {
            member.assignment = given.remove(id).unwrap_or_default();
            answered.extend(member.stop_waiting(turn.now.instant).map(|token| (token, id.clone())));
        }
        self.phase = Phase::Stable;
        self.store(turn);
        answered.into_iter().for_each(|(token, id)| turn.outbox.answer(token, self.synced(&id)));
        let (generation, members) = (self.generation, self.members.len());
        tracing::info!("the group {:?} is stable in generation {generation}, with {members} member(s)", turn.group);
        Ok(())
    }

    fn synced(&self, id: &str) -> SyncGroupResponse {
        let (protocol_type, protocol) = (self.protocol_type.clone(), self.protocol.clone());
        SyncGroupResponse { protocol_type, protocol, assignment: self.members[id].assignment.clone() }
    }
}
