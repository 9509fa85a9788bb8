//! The first half of a rebalance: members join, and a generation begins with a protocol and a leader.

use std::time::Duration;

use millrace_wire::group::*;
use millrace_wire::{ErrorCode, Refusal};

use super::member::{Member, millis};
use super::membership::{INVITED_BYTES, Phase, Roster, fenced, rebalancing};
use super::{Joiner, Token, Topics, Turn};

/// Of an instance id, a protocol or its type. A longer client id is cut.
const MAX_NAME_BYTES: usize = 255;
const MAX_PROTOCOLS: usize = 32;
const MAX_INVITED: usize = 1024;
const MIN_JOIN_EXTENSION: Duration = Duration::from_secs(1);

impl Roster {
    pub fn join(
        &mut self,
        token: Token,
        request: JoinGroupRequest,
        joiner: Joiner,
        topics: Topics,
        turn: &mut Turn,
    ) -> Result<(), Refusal> {
        check_request(&request, turn)?;
        let Membership { member_id, instance_id, .. } = request.member.clone();
        let protocol_type = request.protocol_type.clone();
        let mut member = new_member(request, &joiner, turn);

        // The place in the group that it takes over: its own, or that of a static member's last life.
        let place = if member_id.is_empty() {
            instance_id.as_ref().and_then(|instance| self.instances.get(instance)).cloned()
        } else if instance_id.is_none() && self.invited.contains_key(&member_id) {
            None
        } else {
            self.check_identity(&member_id, instance_id.as_ref())?;
            Some(member_id.clone())
        };
        let is_nameless = member_id.is_empty();
        let id = if is_nameless { new_id(instance_id.as_ref().unwrap_or(&member.client_id), turn) } else { member_id };
        if let Some(old) = place.as_ref().map(|place| &self.members[place]) {
            (member.instance_id, member.assignment) = (old.instance_id.clone(), old.assignment.clone());
            (member.seniority, member.owes_sync) = (old.seniority, old.owes_sync);
        }
        self.check_fit(&id, &member, &protocol_type, place.as_ref(), turn)?;
        if is_nameless && instance_id.is_none() && joiner.takes_member_id {
            return self.invite(token, id, &member, turn);
        }

        let is_same_type = self.protocol_type == protocol_type;
        self.protocol_type = protocol_type;
        let answer = match place {
            None => self.admit(&id, member, turn),
            Some(old_id) if is_nameless => {
                let is_sound = is_same_type && !self.has_unassigned_partitions(topics);
                self.replace(old_id, &id, member, &joiner, is_sound, turn)
            }
            Some(_) => self.rejoin(&id, member, is_same_type, turn),
        };
        match answer {
            Some(response) => turn.outbox.answer(token, response),
            None => {
                self.begin_joining(turn);
                self.members.get_mut(&id).expect("it was just inserted").waiting = Some(token);
                self.finish_joining(turn);
            }
        }
        Ok(())
    }

    fn check_fit(
        &self,
        id: &str,
        member: &Member,
        protocol_type: &str,
        place: Option<&String>,
        turn: &Turn,
    ) -> Result<(), Refusal> {
        let others = || self.members.iter().filter(|(other, _)| Some(*other) != place);
        let is_shared = |protocol: &GroupProtocol| others().all(|(_, other)| other.supports(&protocol.name));
        if others().next().is_some() && protocol_type != self.protocol_type {
            let cause = format!("the group's members are of the type {:?}, not {protocol_type:?}", self.protocol_type);
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.because(cause));
        } else if !member.protocols.iter().any(is_shared) {
            let cause = "none of this member's assignors is supported by all the group's other members";
            return Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.because(cause));
        } else if place.is_none() && self.members.len() >= turn.settings.max_size {
            let cause = format!("the group has {} members, which is group.max.size", self.members.len());
            return Err(ErrorCode::GROUP_MAX_SIZE_REACHED.because(cause));
        }
        turn.check_growth(place.map_or(0, |place| self.members[place].memory_bytes(place)), member.memory_bytes(id))?;
        let stored = |id: &str, member: &Member| member.stored_bytes(id) + member.assignment.len();
        let bytes = stored(id, member) + others().map(|(id, other)| stored(id, other)).sum::<usize>();
        Self::check_record_size(bytes, ErrorCode::GROUP_MAX_SIZE_REACHED, turn)
    }

    /// A client that retries a join whose answer was lost would otherwise leave a member behind each time.
    fn invite(&mut self, token: Token, member_id: String, member: &Member, turn: &mut Turn) -> Result<(), Refusal> {
        if self.invited.len() >= MAX_INVITED {
            let cause = format!("{MAX_INVITED} clients have been given ids for this group, and have not joined it");
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause));
        }
        self.invited.insert(member_id.clone(), turn.now.instant + millis(member.session_timeout_ms));
        let response =
            JoinGroupResponse { member_id, member_id_required: true, generation: NO_GENERATION, ..Default::default() };
        turn.outbox.answer_at(turn.outbox.position(), token, Ok(response.into()), INVITED_BYTES);
        Ok(())
    }

    /// Like the next two, it returns the answer if there is no need for a rebalance.
    fn admit(&mut self, id: &str, mut member: Member, turn: &mut Turn) -> Option<JoinGroupResponse> {
        self.invited.remove(id);
        self.admitted += 1;
        member.seniority = self.admitted;
        self.insert(id.to_owned(), member);
        self.rename_stored(id, turn);
        if let Phase::Joining { not_before: Some(not_before), .. } = &mut self.phase {
            *not_before = turn.now.instant + turn.settings.initial_rebalance_delay;
        }
        None
    }

    /// A member that missed its answer gets it again. A stable group's leader joins to ask for a rebalance.
    fn rejoin(&mut self, id: &str, member: Member, is_same_type: bool, turn: &mut Turn) -> Option<JoinGroupResponse> {
        let old = self.remove(id, &rebalancing(), turn)?;
        let is_unchanged = is_same_type && old.protocols == member.protocols;
        self.insert(id.to_owned(), member);
        let may_stay = self.phase == Phase::Syncing || (self.phase == Phase::Stable && self.leader != id);
        (is_unchanged && may_stay).then(|| self.joined(id))
    }

    /// A static member has restarted. Unless the group's assignment `is_sound`, it cannot go on with its share.
    fn replace(
        &mut self,
        old_id: String,
        id: &str,
        member: Member,
        joiner: &Joiner,
        is_sound: bool,
        turn: &mut Turn,
    ) -> Option<JoinGroupResponse> {
        let old = self.remove(&old_id, &fenced(), turn)?;
        let has_same_topics =
            self.protocol_type != CONSUMER || old.topics(&self.protocol) == member.topics(&self.protocol);
        self.insert(id.to_owned(), member);
        if self.leader == old_id {
            self.leader = id.to_owned();
        }
        if !(self.phase == Phase::Stable && is_sound && has_same_topics && self.elect_protocol() == self.protocol) {
            self.rename_stored(id, turn);
            return None;
        }
        self.store(turn);
        let mut response = self.joined(id);
        if self.leader == id && joiner.can_skip_assignment {
            response.skip_assignment = true;
        } else if self.leader == id {
            // Taking itself for a follower, it computes no assignment that nobody would get.
            (response.leader, response.members) = (old_id, Vec::new());
        }
        Some(response)
    }

    /// Gives a static member its new id in the last generation's record. Otherwise a coordinator that took over in this
    /// rebalance would know the old id, and fence the new one for good.
    fn rename_stored(&mut self, id: &str, turn: &mut Turn) {
        let instance_id = &self.members[id].instance_id;
        let Some(mut value) = instance_id.as_ref().and_then(|_| self.stored.clone()) else { return };
        let Some(member) = value.members.iter_mut().find(|member| member.instance_id == *instance_id) else { return };
        if value.leader.as_ref() == Some(&member.member_id) {
            value.leader = Some(id.to_owned());
        }
        member.member_id = id.to_owned();
        self.write(Some(value), turn);
    }

    /// For when members have gone.
    pub fn rebalance(&mut self, turn: &mut Turn) {
        self.begin_joining(turn);
        self.finish_joining(turn);
    }

    fn rebalance_timeout(&self) -> Duration {
        millis(self.members.values().map(|member| member.rebalance_timeout_ms).max().unwrap_or(0))
    }

    fn begin_joining(&mut self, turn: &mut Turn) {
        if matches!(self.phase, Phase::Joining { .. }) {
            return;
        }
        let (now, refusal) = (turn.now.instant, rebalancing());
        self.members.values_mut().for_each(|member| member.refuse_wait(&refusal, turn));
        let not_before = (self.phase == Phase::Empty).then(|| now + turn.settings.initial_rebalance_delay);
        self.phase = Phase::Joining { deadline: now + self.rebalance_timeout(), not_before };
        self.sync_deadline = None;
    }

    /// Begins the next generation, if everyone has joined or the time is up.
    pub fn finish_joining(&mut self, turn: &mut Turn) {
        let Phase::Joining { deadline, not_before } = self.phase else { return };
        let now = turn.now.instant;
        let is_complete = self.members.values().all(|member| member.waiting.is_some())
            && (self.members.is_empty() || not_before.is_none_or(|at| at <= now));
        if !is_complete && now < deadline {
            return;
        }
        // A static member may only be restarting, so it keeps its place until its session ends.
        let is_absent = |member: &Member| member.waiting.is_none() && member.instance_id.is_none();
        self.expel("it did not join within the rebalance timeout", turn, is_absent);

        let present = self.members.iter().filter(|(_, member)| member.waiting.is_some());
        let leader = present.min_by_key(|(id, member)| (**id != self.leader, member.seniority));
        let leader = leader.map(|(id, _)| id.clone());
        if leader.is_none() && !self.members.is_empty() {
            let deadline = now + self.rebalance_timeout().max(MIN_JOIN_EXTENSION);
            self.phase = Phase::Joining { deadline, not_before: None };
            return;
        }
        self.generation = self.generation.wrapping_add(1).max(1);
        self.leader = leader.unwrap_or_default();
        self.protocol = self.elect_protocol();
        if self.members.is_empty() {
            self.phase = Phase::Empty;
            return self.store(turn);
        }

        (self.phase, self.sync_deadline) = (Phase::Syncing, Some(now + self.rebalance_timeout()));
        let mut answered = Vec::new();
        for (id, member) in &mut self.members {
            member.owes_sync = member.waiting.is_some();
            answered.extend(member.stop_waiting(now).map(|token| (token, id.clone())));
        }
        answered.into_iter().for_each(|(token, id)| turn.outbox.answer(token, self.joined(&id)));
    }

    /// Each member votes for its first that all support. The leader's order breaks a tie.
    fn elect_protocol(&self) -> String {
        let offered = self.members.get(&self.leader).into_iter().flat_map(|leader| &leader.protocols);
        let is_shared = |name: &&String| self.members.values().all(|member| member.supports(name));
        let mut votes: Vec<_> =
            offered.map(|protocol| &protocol.name).filter(is_shared).map(|name| (name, 0)).collect();
        for member in self.members.values() {
            let choice = member.protocols.iter().find_map(|own| votes.iter().position(|(name, _)| **name == own.name));
            choice.into_iter().for_each(|position| votes[position].1 += 1);
        }
        votes.into_iter().rev().max_by_key(|(_, count)| *count).map(|(name, _)| name.clone()).unwrap_or_default()
    }

    fn joined(&self, id: &str) -> JoinGroupResponse {
        let listed = |(id, member): (&String, &Member)| JoinedMember {
            member_id: id.clone(),
            instance_id: member.instance_id.clone(),
            subscription: member.subscription(&self.protocol).clone(),
        };
        JoinGroupResponse {
            member_id: id.to_owned(),
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader.clone(),
            members: if id == self.leader { self.members.iter().map(listed).collect() } else { Vec::new() },
            ..Default::default()
        }
    }
}

fn check_request(request: &JoinGroupRequest, turn: &Turn) -> Result<(), Refusal> {
    let JoinGroupRequest { member, session_timeout_ms, protocol_type, protocols, .. } = request;
    let (least, most) = (turn.settings.min_session_timeout, turn.settings.max_session_timeout);
    let mut names = protocols.iter().map(|protocol| &protocol.name).chain([protocol_type]).chain(&member.instance_id);
    if *session_timeout_ms <= 0 || !(least..=most).contains(&millis(*session_timeout_ms)) {
        Err(ErrorCode::INVALID_SESSION_TIMEOUT.because(format!(
            "the session timeout is {session_timeout_ms} ms, which is not from {} (group.min.session.timeout.ms) to {} \
             (group.max.session.timeout.ms)",
            least.as_millis(),
            most.as_millis()
        )))
    } else if protocol_type.is_empty() || !(1..=MAX_PROTOCOLS).contains(&protocols.len()) {
        let cause = format!("a member needs a protocol type, and from 1 to {MAX_PROTOCOLS} protocols");
        Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL.because(cause))
    } else if names.any(|name| name.len() > MAX_NAME_BYTES) {
        let cause = format!("an instance id, a protocol and a protocol type may each have {MAX_NAME_BYTES} bytes");
        Err(ErrorCode::INVALID_REQUEST.because(cause))
    } else {
        Ok(())
    }
}

fn new_member(request: JoinGroupRequest, joiner: &Joiner, turn: &Turn) -> Member {
    let JoinGroupRequest { member, client_id, session_timeout_ms, rebalance_timeout_ms, protocols, .. } = request;
    Member {
        instance_id: member.instance_id,
        client_id: client_id[..client_id.floor_char_boundary(MAX_NAME_BYTES)].to_owned(),
        // Java prints an address so, and tools expect it.
        client_host: format!("/{}", joiner.address),
        session_timeout_ms,
        rebalance_timeout_ms: if rebalance_timeout_ms > 0 { rebalance_timeout_ms } else { session_timeout_ms },
        protocols,
        assignment: Default::default(),
        seniority: 0,
        heard_at: turn.now.instant,
        waiting: None,
        owes_sync: false,
    }
}

/// In Kafka's form, since some clients look for their instance id at its start.
fn new_id(prefix: &str, turn: &mut Turn) -> String {
    let hex = format!("{:032x}", turn.random.u128(..));
    format!("{prefix}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
