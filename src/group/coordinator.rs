//! The set of groups: which request goes where, whose timer is due, and how much memory they take.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Instant;

use bytes::{Bytes, BytesMut};
use millrace_wire::batch::{self, Marker, Records};
use millrace_wire::group::*;
use millrace_wire::txn::{TxnOffsetCommitRequest, TxnOffsetCommitResponse};
use millrace_wire::{ErrorCode, Offset, PartitionId, ProducerId, Refusal, TopicId};

use super::membership::Roster;
use super::offsets::Offsets;
use super::records::Record;
use super::{Answer, Now, Request, Token, Topics, Turn};
use crate::config::GroupSettings;
use crate::coordination::{BadRecord, Outbox, done};

/// The fixed part of a group in memory.
const GROUP_BYTES: usize = 2048;
/// Likewise of an entry of `Coordinator::staging`.
const STAGING_BYTES: usize = 128;

pub struct Coordinator {
    settings: GroupSettings,
    groups: BTreeMap<Rc<str>, Group>,
    /// Each group's `due`.
    timers: BTreeSet<(Instant, Rc<str>)>,
    next_expiry: Option<Instant>,
    /// Every topic that may have offsets here.
    topics: BTreeMap<TopicId, String>,
    /// The groups in which each open transaction may have offsets.
    staging: BTreeMap<ProducerId, BTreeSet<String>>,
    outbox: Outbox,
    random: fastrand::Rng,
    memory_bytes: usize,
    is_full: bool,
}

#[derive(Default)]
struct Group {
    roster: Roster,
    offsets: Offsets,
    /// These two take a walk over the members, which heartbeats and commits must not pay for. So `due` may be early.
    due: Option<Instant>,
    roster_bytes: usize,
    /// Its share of `Coordinator::memory_bytes`.
    counted_bytes: usize,
}

impl Group {
    fn exists(&self) -> bool {
        let Roster { members, invited, stored, .. } = &self.roster;
        !(members.is_empty() && invited.is_empty() && stored.is_none() && self.offsets.is_empty())
    }

    fn check_exists(&self) -> Result<(), Refusal> {
        self.exists().then_some(()).ok_or_else(|| ErrorCode::GROUP_ID_NOT_FOUND.because("there is no such group"))
    }

    fn check_generation_exists(&self, member: &Membership) -> Result<(), Refusal> {
        if !self.exists() && member.generation >= 0 {
            return Err(ErrorCode::ILLEGAL_GENERATION.because("there is no such group"));
        }
        Ok(())
    }

    fn change_roster<R>(&mut self, change: impl FnOnce(&mut Roster) -> R) -> R {
        let result = change(&mut self.roster);
        (self.due, self.roster_bytes) = (self.roster.next_deadline(), self.roster.memory_bytes());
        result
    }

    fn delete(&mut self, turn: &mut Turn) -> Result<(), Refusal> {
        self.check_exists()?;
        if !self.roster.members.is_empty() {
            return Err(ErrorCode::NON_EMPTY_GROUP.because("the group has members"));
        }
        self.offsets.delete_where(turn, |_| true);
        if self.roster.stored.is_some() {
            self.roster.write(None, turn);
        }
        self.change_roster(std::mem::take);
        Ok(())
    }

    fn handle(&mut self, token: Token, request: Request, topics: Topics, turn: &mut Turn) -> Result<(), Refusal> {
        let now = turn.now.instant;
        match request {
            Request::Join(request, joiner) => {
                self.change_roster(|roster| roster.join(token, request, joiner, topics, turn))?
            }
            Request::Sync(request) => self.change_roster(|roster| roster.sync(token, request, turn))?,
            Request::Heartbeat(request) => {
                self.roster.heartbeat(&request.member, now)?;
                turn.outbox.answer_now(token, Ok(HeartbeatResponse {}.into()));
            }
            Request::Leave(request) => {
                let codes = self.change_roster(|roster| roster.leave(&request.members, turn));
                turn.outbox.answer(token, LeaveGroupResponse { codes });
            }
            Request::Commit(request) => {
                self.check_generation_exists(&request.member)?;
                self.roster.check_committer(&request.member, now)?;
                let topics = self.offsets.commit(&request.topics, None, topics, turn)?;
                turn.outbox.answer(token, OffsetCommitResponse { topics });
            }
            Request::Stage { request: TxnOffsetCommitRequest { producer, member, topics: given }, .. } => {
                self.check_generation_exists(&member)?;
                self.roster.check_stager(&member, now)?;
                let stager = Some((producer.producer_id, producer.producer_epoch));
                let topics = self.offsets.commit(&given, stager, topics, turn)?;
                turn.outbox.answer(token, TxnOffsetCommitResponse { topics });
            }
            Request::Fetch(request) => {
                let topics = self.offsets.fetch(&request);
                let partitions = topics.iter().flat_map(|topic| &topic.partitions);
                let bytes = partitions.map(|partition| size_of_val(partition) + partition.metadata.len()).sum();
                turn.outbox.answer_at(turn.outbox.position(), token, Ok(OffsetFetchResponse { topics }.into()), bytes);
            }
            Request::DeleteOffsets(request) => {
                self.check_exists()?;
                let topics = self.offsets.delete(&request.topics, &self.roster, topics, turn)?;
                turn.outbox.answer(token, OffsetDeleteResponse { topics });
            }
            Request::Describe(group) => {
                let mut description = self.roster.describe(&group);
                if !self.exists() {
                    description.state = "Dead".to_owned();
                }
                turn.outbox.answer_now(token, Ok(DescribeGroupsResponse { groups: vec![description] }.into()));
            }
            Request::Delete(_) => {
                let code = self.delete(turn).map_or_else(|refusal| refusal.code, |()| ErrorCode::NONE);
                turn.outbox.answer(token, DeleteGroupsResponse { codes: vec![code] });
            }
        }
        Ok(())
    }
}

impl Coordinator {
    pub fn new(settings: GroupSettings, max_batch_bytes: usize, seed: u64) -> Self {
        Self {
            settings,
            groups: BTreeMap::new(),
            timers: BTreeSet::new(),
            next_expiry: None,
            topics: BTreeMap::new(),
            staging: BTreeMap::new(),
            outbox: Outbox::new(max_batch_bytes),
            random: fastrand::Rng::with_seed(seed),
            memory_bytes: 0,
            is_full: false,
        }
    }

    /// Takes the partition's next run of batches, before `start`.
    pub fn replay(&mut self, batches: Bytes, now: Now) -> Result<(), BadRecord> {
        for batch in batch::split(batches) {
            let (header, batch) = batch?;
            if header.is_control() || header.record_count == 0 {
                Marker::parse(&batch).into_iter().for_each(|marker| self.apply_marker(marker, now));
                continue;
            }
            let stager = header.is_transactional().then_some((header.producer_id, header.producer_epoch));
            for record in Records::new(&batch)? {
                let batch::Record { key, value, .. } = record?;
                match Record::decode(key.as_deref().unwrap_or_default(), value.as_deref())? {
                    Some(Record::Offset(key, value)) => {
                        value.iter().for_each(|value| self.note_topic(value.topic_id, &key.topic));
                        self.with_group(&key.group, now, |group, _| group.offsets.apply(&key, value, stager));
                        stager.into_iter().for_each(|(producer, _)| self.note_staging(producer, &key.group));
                    }
                    Some(Record::Group(key, value)) => {
                        self.with_group(&key.group, now, |group, _| group.roster.stored = value);
                    }
                    None => {}
                }
            }
        }
        Ok(())
    }

    /// The replay has reached the end of the log, and all of that is committed.
    pub fn start(&mut self, now: Now) {
        self.with_each_group(now, |group, _| group.change_roster(|roster| roster.restore(now.instant)));
        self.next_expiry = now.instant.checked_add(self.settings.offsets_retention_check_interval);
    }

    pub fn set_limits(&mut self, settings: GroupSettings, max_batch_bytes: usize) {
        (self.settings, self.outbox.max_batch_bytes) = (settings, max_batch_bytes);
    }

    /// While it is set, nothing may take more memory.
    pub fn set_full(&mut self, is_full: bool) {
        self.is_full = is_full;
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    /// Drops the offsets of topics that are gone. It must come after `start`, and before any request that follows a
    /// change of `topics`, which must be no older than what any earlier coordinator knew.
    pub fn handle_topics(&mut self, topics: Topics, now: Now) {
        let is_gone = |id: &TopicId, name: &mut String| topics(name).is_none_or(|(current, _)| current != *id);
        let gone: BTreeMap<_, _> = self.topics.extract_if(.., is_gone).collect();
        if !gone.is_empty() {
            self.with_each_group(now, |group, turn| {
                group.offsets.delete_where(turn, |value| gone.contains_key(&value.topic_id));
            });
        }
    }

    /// Exactly one answer follows, unless the coordinator is dropped first.
    pub fn handle_request(&mut self, token: Token, request: Request, topics: Topics, now: Now) {
        let handled = self.admit(&request, topics).and_then(|()| {
            let (id, position) = (request.group().to_owned(), self.outbox.position());
            let stager =
                if let Request::Stage { request, .. } = &request { Some(request.producer.producer_id) } else { None };
            self.with_group(&id, now, |group, turn| group.handle(token, request, topics, turn))?;
            if let Some(producer) = stager.filter(|_| self.outbox.position() > position) {
                self.note_staging(producer, &id);
            }
            Ok(())
        });
        if let Err(refusal) = handled {
            self.outbox.answer_now(token, Err(refusal));
        }
    }

    /// The log must be known to take it. It is answered as a request is.
    pub fn handle_marker(&mut self, token: Token, marker: Marker, now: Now) {
        self.outbox.write_marker(marker, now);
        self.apply_marker(marker, now);
        self.outbox.answer(token, done());
    }

    fn apply_marker(&mut self, Marker { producer_id, committed, .. }: Marker, now: Now) {
        for id in self.staging.remove(&producer_id).into_iter().flatten() {
            self.memory_bytes -= STAGING_BYTES + id.len();
            self.with_group(&id, now, |group, _| group.offsets.apply_marker(&id, producer_id, committed));
        }
    }

    fn note_staging(&mut self, producer: ProducerId, group: &str) {
        if self.staging.entry(producer).or_default().insert(group.to_owned()) {
            self.memory_bytes += STAGING_BYTES + group.len();
        }
    }

    fn admit(&mut self, request: &Request, topics: Topics) -> Result<(), Refusal> {
        request.check_group_id()?;
        if let Request::Commit(OffsetCommitRequest { topics: given, .. })
        | Request::Stage { request: TxnOffsetCommitRequest { topics: given, .. }, .. } = request
        {
            for TopicOffsets { topic, .. } in given {
                topics(topic).into_iter().for_each(|(id, _)| self.note_topic(id, topic));
            }
        }
        if matches!(request, Request::Heartbeat(_) | Request::Describe(_)) { Ok(()) } else { self.outbox.check_room() }
    }

    fn note_topic(&mut self, id: TopicId, name: &str) {
        self.topics.entry(id).or_insert_with(|| name.to_owned());
    }

    pub fn list(&self) -> impl Iterator<Item = GroupListing> {
        self.groups.iter().map(|(id, Group { roster, .. })| GroupListing {
            group: id.to_string(),
            state: roster.state().to_owned(),
            protocol_type: roster.protocol_type.clone(),
        })
    }

    /// Each group with each of its topics, and the offsets that it has committed there.
    pub fn committed(
        &self,
    ) -> impl Iterator<Item = (&str, &str, impl ExactSizeIterator<Item = (PartitionId, Offset)>)> {
        self.groups.iter().flat_map(|(id, group)| group.offsets.by_topic().map(|(topic, at)| (&**id, topic, at)))
    }

    /// When `handle_time` is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due).into_iter().chain(self.next_expiry).min()
    }

    pub fn handle_time(&mut self, now: Now) {
        let due: Vec<_> = self.timers.iter().take_while(|(due, _)| *due <= now.instant).cloned().collect();
        for (_, id) in due {
            self.with_group(&id, now, |group, turn| group.change_roster(|roster| roster.handle_time(turn)));
        }
        if self.next_expiry.is_some_and(|at| at <= now.instant) {
            self.next_expiry = now.instant.checked_add(self.settings.offsets_retention_check_interval);
            self.with_each_group(now, |group, turn| {
                group.offsets.expire(&group.roster, turn);
                if group.offsets.is_empty() && group.roster.invited.is_empty() {
                    // It is refused if the group has members.
                    _ = group.delete(turn);
                }
            });
        }
    }

    pub fn poll_answer(&mut self) -> Option<(Token, Answer)> {
        self.outbox.poll_answer()
    }

    pub fn has_batch(&self) -> bool {
        self.outbox.has_batch()
    }

    /// The next batch to append.
    pub fn poll_batch(&mut self) -> Option<BytesMut> {
        self.outbox.poll_batch()
    }

    pub fn handle_committed(&mut self) {
        self.outbox.handle_committed();
    }

    /// A batch is not committed yet, and may not be for long. Until it is, whatever would wait for it is refused.
    pub fn handle_stalled(&mut self, cause: &str) {
        self.outbox.handle_stalled(cause);
    }

    fn with_each_group(&mut self, now: Now, event: impl Fn(&mut Group, &mut Turn)) {
        for id in self.groups.keys().cloned().collect::<Vec<_>>() {
            self.with_group(&id, now, &event);
        }
    }

    /// A group comes to exist, or ceases to, by what the event leaves in it.
    fn with_group<R>(&mut self, id: &str, now: Now, event: impl FnOnce(&mut Group, &mut Turn) -> R) -> R {
        let id = self.groups.get_key_value(id).map_or_else(|| id.into(), |(known, _)| known.clone());
        let group = self.groups.entry(id.clone()).or_default();
        let was_due = group.due;
        let (settings, outbox, random) = (&self.settings, &mut self.outbox, &mut self.random);
        let result = event(group, &mut Turn { group: &id, now, settings, outbox, random, is_full: self.is_full });

        if group.due != was_due {
            was_due.into_iter().for_each(|due| _ = self.timers.remove(&(due, id.clone())));
            self.timers.extend(group.due.map(|due| (due, id.clone())));
        }
        self.memory_bytes -= group.counted_bytes;
        if group.exists() {
            group.counted_bytes = GROUP_BYTES + id.len() + group.roster_bytes + group.offsets.bytes();
            self.memory_bytes += group.counted_bytes;
        } else {
            self.groups.remove(&id);
        }
        result
    }
}
