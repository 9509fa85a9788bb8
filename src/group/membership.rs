//! Who is in a group, how they stay and leave, and what the log keeps of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use millrace_wire::consumer_protocol::Assignment;
use millrace_wire::group::*;
use millrace_wire::kafka::{GroupKey, GroupValue};
use millrace_wire::{ErrorCode, Refusal};

use super::member::Member;
use super::records::Record;
use super::{Topics, Turn};

/// Room in a batch for its header and for all of a group's record but its id and its members.
const RECORD_BYTES: usize = 1024;
pub(super) const INVITED_BYTES: usize = 384;
/// The assignors that are known to hand out every partition. Others may leave some out on purpose.
const THOROUGH_ASSIGNORS: [&str; 4] = ["range", "roundrobin", "sticky", "cooperative-sticky"];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Empty,
    /// Waiting for every member to join. A group that was empty also waits for newcomers, until `not_before`.
    Joining {
        deadline: Instant,
        not_before: Option<Instant>,
    },
    /// Waiting for the leader's assignment.
    Syncing,
    Stable,
}

#[derive(Default)]
pub(super) struct Roster {
    pub phase: Phase,
    pub generation: i32,
    /// Empty for a group that has only ever been used to store offsets.
    pub protocol_type: String,
    pub protocol: String,
    pub leader: String,
    pub members: BTreeMap<String, Member>,
    /// The member id of each static member.
    pub instances: BTreeMap<String, String>,
    /// Member ids that were handed out and have not joined yet, with when they lapse. No rebalance waits for them.
    pub invited: BTreeMap<String, Instant>,
    pub admitted: u64,
    /// When those that still owe a sync are removed.
    pub sync_deadline: Option<Instant>,
    /// The group's last record, which is what the next coordinator starts from.
    pub stored: Option<GroupValue>,
}

pub(super) fn rebalancing() -> Refusal {
    ErrorCode::REBALANCE_IN_PROGRESS.because("the group is rebalancing: join again")
}

pub(super) fn unknown_member() -> Refusal {
    ErrorCode::UNKNOWN_MEMBER_ID.because("the group has no such member: it has left or timed out, or never joined")
}

pub(super) fn fenced() -> Refusal {
    ErrorCode::FENCED_INSTANCE_ID.because("another member has joined with the same group.instance.id")
}

impl Roster {
    /// Every session starts afresh.
    pub fn restore(&mut self, now: Instant) {
        let Some(GroupValue { protocol_type, generation, protocol, leader, members, .. }) = self.stored.clone() else {
            return;
        };
        self.phase = if members.is_empty() { Phase::Empty } else { Phase::Stable };
        (self.protocol_type, self.generation) = (protocol_type, generation);
        (self.protocol, self.leader) = (protocol.unwrap_or_default(), leader.unwrap_or_default());
        for value in members {
            self.admitted += 1;
            self.insert(value.member_id.clone(), Member::restore(value, &self.protocol, self.admitted, now));
        }
    }

    /// Writes the group as it is, which must be stable or empty.
    pub fn store(&mut self, turn: &mut Turn) {
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|(_, member)| member.seniority);
        let unless_empty = |text: &String| (!members.is_empty()).then(|| text.clone());
        let value = GroupValue {
            protocol_type: self.protocol_type.clone(),
            generation: self.generation,
            protocol: unless_empty(&self.protocol),
            leader: unless_empty(&self.leader),
            changed_at_ms: turn.now.unix_ms,
            members: members.iter().map(|(id, member)| member.value(id, &self.protocol)).collect(),
        };
        self.write(Some(value), turn);
    }

    pub fn write(&mut self, value: Option<GroupValue>, turn: &mut Turn) {
        turn.outbox
            .write(&[Record::Group(GroupKey { group: turn.group.to_owned() }, value.clone()).encode()], turn.now);
        self.stored = value;
    }

    /// Whether a record whose members take `member_bytes` fits in a batch.
    pub fn check_record_size(member_bytes: usize, code: ErrorCode, turn: &Turn) -> Result<(), Refusal> {
        let (bytes, limit) = (RECORD_BYTES + turn.group.len() + member_bytes, turn.outbox.max_batch_bytes);
        if bytes > limit {
            let cause =
                format!("the group would take {bytes} bytes, and {OFFSETS_TOPIC} has max.message.bytes={limit}");
            tracing::warn!("refusing a change to the group {:?}: {cause}", turn.group);
            return Err(code.because(cause));
        }
        Ok(())
    }

    pub fn insert(&mut self, id: String, member: Member) {
        self.instances.extend(member.instance_id.clone().map(|instance| (instance, id.clone())));
        self.members.insert(id, member);
    }

    /// Whatever it waits for gets `refusal`.
    pub fn remove(&mut self, id: &str, refusal: &Refusal, turn: &mut Turn) -> Option<Member> {
        let mut member = self.members.remove(id)?;
        member.refuse_wait(refusal, turn);
        member.instance_id.as_ref().and_then(|instance| self.instances.remove(instance));
        Some(member)
    }

    /// Returns whether there were any.
    pub fn expel(&mut self, why: &str, turn: &mut Turn, is_due: impl Fn(&Member) -> bool) -> bool {
        let due: Vec<_> = self.members.iter().filter(|(_, member)| is_due(member)).map(|(id, _)| id.clone()).collect();
        for id in &due {
            tracing::info!("removing the member {id:?} from the group {:?}: {why}", turn.group);
            self.remove(id, &unknown_member(), turn);
        }
        !due.is_empty()
    }

    pub fn check_identity(&self, member_id: &str, instance_id: Option<&String>) -> Result<(), Refusal> {
        match instance_id.map(|instance| self.instances.get(instance)) {
            Some(Some(holder)) if holder != member_id => Err(fenced()),
            None | Some(Some(_)) if self.members.contains_key(member_id) => Ok(()),
            _ => Err(unknown_member()),
        }
    }

    /// Checks that the sender belongs to this generation, and renews its session.
    pub fn hear_from(&mut self, sender: &Membership, now: Instant) -> Result<&mut Member, Refusal> {
        self.check_identity(&sender.member_id, sender.instance_id.as_ref())?;
        if sender.generation != self.generation {
            let cause = format!("the group is in generation {}, not {}", self.generation, sender.generation);
            return Err(ErrorCode::ILLEGAL_GENERATION.because(cause));
        }
        let member = self.members.get_mut(&sender.member_id).expect("its identity was checked");
        member.heard_at = now;
        Ok(member)
    }

    pub fn heartbeat(&mut self, sender: &Membership, now: Instant) -> Result<(), Refusal> {
        self.hear_from(sender, now)?;
        if matches!(self.phase, Phase::Joining { .. }) { Err(rebalancing()) } else { Ok(()) }
    }

    /// Members commit until the next generation begins, and then again once it has its assignment.
    pub fn check_committer(&mut self, sender: &Membership, now: Instant) -> Result<(), Refusal> {
        let is_outsider = sender.generation < 0;
        match self.phase {
            Phase::Empty if is_outsider => Ok(()),
            _ if is_outsider && sender.member_id.is_empty() && sender.instance_id.is_none() => {
                Err(ErrorCode::UNKNOWN_MEMBER_ID.because("the group has members, and only they may commit"))
            }
            Phase::Syncing => self.hear_from(sender, now).and(Err(rebalancing())),
            _ => self.hear_from(sender, now).map(drop),
        }
    }

    /// Older clients name no member. A transaction's offsets are taken during a rebalance too, since whoever gets the
    /// partitions next waits for its end.
    pub fn check_stager(&mut self, sender: &Membership, now: Instant) -> Result<(), Refusal> {
        let is_nameless = sender.member_id.is_empty() && sender.instance_id.is_none();
        if sender.generation < 0 && (is_nameless || self.phase == Phase::Empty) {
            return Ok(());
        }
        self.hear_from(sender, now).map(drop)
    }

    pub fn leave(&mut self, leavers: &[LeavingMember], turn: &mut Turn) -> Vec<ErrorCode> {
        let before = self.members.len();
        let leave = |LeavingMember { member_id, instance_id }: &LeavingMember| {
            let holder = instance_id.as_ref().and_then(|instance| self.instances.get(instance));
            let id = holder.filter(|_| member_id.is_empty()).unwrap_or(member_id).clone();
            if self.invited.remove(&id).is_none() {
                self.check_identity(&id, instance_id.as_ref())?;
                self.remove(&id, &unknown_member(), turn);
            }
            Ok(ErrorCode::NONE)
        };
        let codes = leavers.iter().map(leave).map(|left| left.unwrap_or_else(|why: Refusal| why.code)).collect();
        if self.members.len() < before {
            self.rebalance(turn);
        }
        codes
    }

    /// Hearing from a member only ever makes this later.
    pub fn next_deadline(&self) -> Option<Instant> {
        let phase = match self.phase {
            Phase::Joining { deadline, not_before } => Some(not_before.map_or(deadline, |at| at.min(deadline))),
            _ => self.sync_deadline,
        };
        self.members.values().filter_map(Member::expires_at).chain(self.invited.values().copied()).chain(phase).min()
    }

    pub fn handle_time(&mut self, turn: &mut Turn) {
        let now = turn.now.instant;
        self.invited.retain(|_, lapses| *lapses > now);
        let mut shrunk = self.expel("its session timed out", turn, |it| it.expires_at().is_some_and(|at| at <= now));
        if self.sync_deadline.take_if(|deadline| *deadline <= now).is_some() {
            shrunk |= self.expel("it did not sync within the rebalance timeout", turn, |member| member.owes_sync);
        }
        if shrunk { self.rebalance(turn) } else { self.finish_joining(turn) }
    }

    /// None if the members are not consumers, or the subscription of one cannot be read.
    pub fn subscribed_topics(&self) -> Option<BTreeSet<String>> {
        let mut all = BTreeSet::new();
        for member in self.members.values() {
            all.extend(member.topics(&self.protocol).filter(|_| self.protocol_type == CONSUMER)?);
        }
        Some(all)
    }

    /// Some member then owes the group a join: the leader if a topic has grown, or one that is giving partitions up
    /// between two cooperative rounds. A static member that restarts has forgotten that.
    pub fn has_unassigned_partitions(&self, topics: Topics) -> bool {
        if self.phase != Phase::Stable || !THOROUGH_ASSIGNORS.contains(&self.protocol.as_str()) {
            return false;
        }
        let mut assigned = BTreeMap::<String, BTreeSet<i32>>::new();
        for member in self.members.values() {
            let Ok(share) = Assignment::decode(&member.assignment) else { return false };
            for part in share.partitions {
                assigned.entry(part.topic).or_default().extend(part.partitions);
            }
        }
        self.subscribed_topics().into_iter().flatten().any(|topic| {
            let (count, given) = (topics(&topic).map_or(0, |(_, count)| count), assigned.get(&topic));
            (0..count as i32).any(|index| given.is_none_or(|given| !given.contains(&index)))
        })
    }

    pub fn memory_bytes(&self) -> usize {
        let members = self.members.iter().map(|(id, member)| member.memory_bytes(id) + member.assignment.len());
        members.sum::<usize>() + self.invited.len() * INVITED_BYTES
    }

    pub fn state(&self) -> &'static str {
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Joining { .. } => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub fn describe(&self, group: &str) -> GroupDescription {
        let is_stable = self.phase == Phase::Stable;
        let describe = |(id, member): (&String, &Member)| MemberDescription {
            member_id: id.clone(),
            instance_id: member.instance_id.clone(),
            client_id: member.client_id.clone(),
            client_host: member.client_host.clone(),
            subscription: if is_stable { member.subscription(&self.protocol).clone() } else { Default::default() },
            assignment: if is_stable { member.assignment.clone() } else { Default::default() },
        };
        GroupDescription {
            group: group.to_owned(),
            code: ErrorCode::NONE,
            state: self.state().to_owned(),
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: if is_stable { self.protocol.clone() } else { String::new() },
            members: self.members.iter().map(describe).collect(),
        }
    }
}
