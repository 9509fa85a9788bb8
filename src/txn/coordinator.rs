//! The set of transactional ids: what waits for the log, for markers or for a timer, and how much memory they take.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem::take;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::{Bytes, BytesMut};
use millrace_wire::batch::{self, Marker, Records};
use millrace_wire::group::TopicPartitions;
use millrace_wire::txn::*;
use millrace_wire::{CoordinatorEpoch, ErrorCode, PartitionId, ProducerId, Refusal};

use super::rules::{self, Step, Turn};
use super::state::{Phase, State};
use super::{Request, Tally, check_id, records};
use crate::config::TransactionSettings;
use crate::coordination::{Answer, BadRecord, Now, Outbox, Token, Topics, has_partition};
use crate::replication::Ending;

/// How long a request waits for the markers of the transaction before it.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(1);
const MAX_WAITING_BYTES: usize = 16 << 20;
/// The fixed part of an id in memory, and of a request that waits.
const ID_BYTES: usize = 512;
/// Each id is charged this much for partitions in advance, so that small transactions go on when memory is short.
const RESERVED_BYTES: usize = 1024;
/// Of a marker that is not yet stored: its place in `unmarked`, and what its sender keeps to repeat it.
pub(super) const MARKER_BYTES: usize = 320;
/// Room in a batch for its header and for all of a record but its id and its partitions.
const RECORD_BYTES: usize = 256;

pub struct Coordinator {
    settings: TransactionSettings,
    epoch: CoordinatorEpoch,
    ids: BTreeMap<Rc<str>, Entry>,
    /// Changed since the log last took batches, with the answers that show it. Only an id's latest state is written.
    changed: BTreeMap<Rc<str>, Vec<(Token, Answer)>>,
    changed_at: Option<Now>,
    /// Prepared, with the position in the outbox from which their markers may go.
    decided: VecDeque<(u64, Rc<str>)>,
    /// Each entry's `due`.
    timers: BTreeSet<(Instant, Rc<str>)>,
    /// None until the replay is over.
    next_expiry: Option<Instant>,
    spare_id: Option<ProducerId>,
    needing_ids: VecDeque<Waiting>,
    waiting_bytes: usize,
    outbox: Outbox,
    tally: Tally,
    memory_bytes: usize,
    is_full: bool,
}

struct Entry {
    state: State,
    /// The position of its last record in the outbox.
    written: u64,
    /// When the open transaction times out, or the first of `waiting` gives up.
    due: Option<Instant>,
    /// These three are about a prepared transaction.
    unmarked: BTreeSet<PartitionId>,
    waiting: Vec<Waiting>,
    is_resumed: bool,
}

struct Waiting {
    token: Token,
    request: Request,
    deadline: Instant,
}

impl Waiting {
    fn bytes(&self) -> usize {
        let partitions = if let Request::Add(_, partitions) = &self.request { size_of_val(&partitions[..]) } else { 0 };
        ID_BYTES + self.request.id().len() + partitions
    }
}

fn weigh(id: &str, state: Option<&State>) -> usize {
    state.map_or(0, |state| ID_BYTES + id.len() + state.partition_bytes().max(RESERVED_BYTES))
}

fn unavailable(cause: &str) -> Refusal {
    ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause)
}

impl Coordinator {
    pub fn new(settings: TransactionSettings, max_batch_bytes: usize, epoch: CoordinatorEpoch) -> Self {
        Self {
            settings,
            epoch,
            ids: BTreeMap::new(),
            changed: BTreeMap::new(),
            changed_at: None,
            decided: VecDeque::new(),
            timers: BTreeSet::new(),
            next_expiry: None,
            spare_id: None,
            needing_ids: VecDeque::new(),
            waiting_bytes: 0,
            outbox: Outbox::new(max_batch_bytes),
            tally: Tally::default(),
            memory_bytes: 0,
            is_full: false,
        }
    }

    /// The only way in which an id's state changes, live or in a replay.
    fn apply(&mut self, id: &Rc<str>, state: Option<State>) {
        self.memory_bytes += weigh(id, state.as_ref());
        let old = match (self.ids.get_mut(id), state) {
            (Some(entry), Some(state)) => Some(std::mem::replace(&mut entry.state, state)),
            (None, Some(state)) => {
                let (unmarked, waiting) = Default::default();
                self.ids
                    .insert(id.clone(), Entry { state, written: 0, due: None, unmarked, waiting, is_resumed: false });
                None
            }
            (_, None) => self.ids.remove(id).map(|entry| entry.state),
        };
        self.memory_bytes -= weigh(id, old.as_ref());
    }

    fn change(&mut self, id: &Rc<str>, state: Option<State>, now: Now) {
        let was_open = self.ids.get(id).is_some_and(|entry| entry.state.phase == Phase::Ongoing);
        match &state {
            Some(State { phase: Phase::Ongoing, .. }) if was_open => self.apply(id, state),
            _ => {
                self.apply(id, state);
                self.set_timeout(id, now);
            }
        }
        self.changed.entry(id.clone()).or_default();
        self.changed_at = Some(now);
    }

    /// Takes the partition's next run of batches, before `start`.
    pub fn replay(&mut self, batches: Bytes, _: Now) -> Result<(), BadRecord> {
        for batch in batch::split(batches) {
            let (header, batch) = batch?;
            if header.is_control() || header.record_count == 0 {
                continue;
            }
            for record in Records::new(&batch)? {
                let batch::Record { key, value, .. } = record?;
                if let Some((id, state)) = records::decode(key.as_deref().unwrap_or_default(), value.as_deref())? {
                    self.apply(&id.into(), state);
                }
            }
        }
        Ok(())
    }

    /// The replay has reached the end of the log, and all of that is committed.
    pub fn start(&mut self, now: Now) {
        for id in self.ids.keys().cloned().collect::<Vec<_>>() {
            self.set_timeout(&id, now);
        }
        for (id, entry) in self.ids.iter_mut().filter(|(_, it)| matches!(it.state.phase, Phase::Prepared { .. })) {
            entry.is_resumed = true;
            self.decided.push_back((0, id.clone()));
        }
        self.next_expiry = now.instant.checked_add(self.settings.expiration_check_interval);
    }

    pub fn set_limits(&mut self, settings: TransactionSettings, max_batch_bytes: usize) {
        (self.settings, self.outbox.max_batch_bytes) = (settings, max_batch_bytes);
    }

    /// While it is set, nothing may take more memory.
    pub fn set_full(&mut self, is_full: bool) {
        self.is_full = is_full;
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes + self.waiting_bytes
    }

    /// Exactly one answer follows, unless the coordinator is dropped first. Here and elsewhere, `topics` must be no
    /// older than what any earlier coordinator knew.
    pub fn handle_request(&mut self, token: Token, request: Request, topics: Topics, now: Now) {
        match check_id(request.id()) {
            Ok(()) => self.serve(Waiting { token, request, deadline: now.instant + MAX_WAIT }, topics, now),
            Err(refusal) => self.outbox.answer_now(token, Err(refusal)),
        }
    }

    fn serve(&mut self, asked: Waiting, topics: Topics, now: Now) {
        if let Err(refusal) = self.outbox.check_room() {
            return self.outbox.answer_now(asked.token, Err(refusal));
        }
        let id = asked.request.id();
        let id = self.ids.get_key_value(id).map_or_else(|| id.into(), |(known, _)| known.clone());
        let (state, response) = match self.decide(&id, &asked.request, topics, now) {
            Ok(Step::Answer(state, response)) => (state, Some(response)),
            Ok(Step::Wait(state)) => (state, None),
            Ok(Step::NeedId) => {
                self.waiting_bytes += asked.bytes();
                return self.needing_ids.push_back(asked);
            }
            Err(refusal) => return self.answer(&id, asked.token, Err(refusal)),
        };
        if state.is_some() {
            self.change(&id, state, now);
        }
        match response {
            Some(response) => self.answer(&id, asked.token, Ok(response)),
            None => self.wait(&id, asked),
        }
    }

    fn decide(&mut self, id: &str, request: &Request, topics: Topics, now: Now) -> Result<Step, Refusal> {
        let entry = self.ids.get(id);
        let (state, max_timeout) = (entry.map(|entry| &entry.state), self.settings.max_timeout);
        let mut turn = Turn { state, now_ms: now.unix_ms, topics, spare_id: &mut self.spare_id, max_timeout };
        let step = match request {
            Request::Init(request) => turn.init(request)?,
            Request::Add(sender, partitions) => turn.add(sender, partitions)?,
            Request::Verify(sender, partition) => turn.verify(sender, partition)?,
            Request::End { request, bumps } => turn.end(request, *bumps)?,
            Request::Abort(target) => turn.abort(target)?,
            Request::Describe(_) => {
                let transactions = vec![entry.ok_or_else(rules::not_found)?.describe(id, topics)];
                Step::Answer(None, DescribeTransactionsResponse { transactions }.into())
            }
        };
        match &step {
            Step::Answer(Some(next), _) if matches!(next.phase, Phase::Empty | Phase::Ongoing) => {
                let (bytes, limit) = (RECORD_BYTES + id.len() + next.partition_bytes(), self.outbox.max_batch_bytes);
                if bytes > limit {
                    let cause = format!(
                        "the transaction would take {bytes} bytes, and {TRANSACTIONS_TOPIC} has max.message.bytes={limit}"
                    );
                    return Err(ErrorCode::INVALID_REQUEST.because(cause));
                }
                if self.is_full && weigh(id, Some(next)) > weigh(id, state) {
                    return Err(unavailable("this coordinator has no memory for more transactional ids or partitions"));
                }
            }
            Step::Wait(_) | Step::NeedId if self.waiting_bytes > MAX_WAITING_BYTES => {
                return Err(unavailable("too many requests are waiting at this coordinator"));
            }
            _ => {}
        }
        Ok(step)
    }

    /// Once the id's state is committed, whatever other ids wait for. A refusal shows that state too.
    fn answer(&mut self, id: &str, token: Token, answer: Answer) {
        match (self.changed.get_mut(id), self.ids.get(id)) {
            (Some(answers), _) => answers.push((token, answer)),
            (None, Some(entry)) => self.outbox.answer_at(entry.written, token, answer, weigh(id, Some(&entry.state))),
            (None, None) => self.outbox.answer_at(self.outbox.position(), token, answer, 0),
        }
    }

    fn wait(&mut self, id: &Rc<str>, asked: Waiting) {
        self.waiting_bytes += asked.bytes();
        let entry = self.ids.get_mut(id).expect("it has a prepared transaction");
        let due = entry.due.map_or(asked.deadline, |due| due.min(asked.deadline));
        entry.waiting.push(asked);
        self.set_due(id, Some(due));
    }

    fn serve_again(&mut self, asked: Waiting, topics: Topics, now: Now) {
        self.waiting_bytes -= asked.bytes();
        self.serve(asked, topics, now);
    }

    fn give_up(&mut self, asked: &Waiting, refusal: Refusal) {
        self.waiting_bytes -= asked.bytes();
        self.outbox.answer_now(asked.token, Err(refusal));
    }

    pub fn wants_producer_id(&self) -> bool {
        !self.needing_ids.is_empty()
    }

    /// One that has never been used, or None if there is none to be had.
    pub fn handle_producer_id(&mut self, id: Option<ProducerId>, topics: Topics, now: Now) {
        self.spare_id = id;
        while id.is_none() || self.spare_id.is_some() {
            match self.needing_ids.pop_front() {
                Some(asked) if id.is_some() => self.serve_again(asked, topics, now),
                Some(asked) => self.give_up(&asked, unavailable("the quorum has not given out a producer id")),
                None => break,
            }
        }
    }

    /// The markers of the decisions that have been committed. Each is to be sent until `handle_marked`.
    pub fn poll_markers(&mut self, topics: Topics, now: Now) -> Vec<(Rc<str>, Ending)> {
        let mut endings = Vec::new();
        while let Some((_, id)) = self.decided.pop_front_if(|(position, _)| self.outbox.is_committed(*position)) {
            let Entry { state, unmarked, .. } = self.ids.get_mut(&id).expect("a prepared transaction stays");
            for (topic, indexes) in &state.partitions {
                // What has been deleted needs no marker.
                let Some(found) = topics(topic) else { continue };
                let indexes = indexes.iter().filter(|&&index| has_partition(Some(found), index));
                unmarked.extend(indexes.map(|&index| PartitionId { topic: found.0, index }));
            }
            self.memory_bytes += unmarked.len() * MARKER_BYTES;
            let ((producer_id, producer_epoch), bumped) = (state.producer, state.is_bumped);
            let committed = state.phase == Phase::Prepared { commit: true };
            let marker = Marker { producer_id, producer_epoch, coordinator_epoch: self.epoch, committed };
            endings.extend(unmarked.iter().map(|&partition| (id.clone(), Ending { partition, marker, bumped })));
            if unmarked.is_empty() {
                self.complete(&id, topics, now);
            }
        }
        endings
    }

    /// The partition has committed its marker, or needs none.
    pub fn handle_marked(&mut self, id: &Rc<str>, partition: PartitionId, topics: Topics, now: Now) {
        let Some(Entry { unmarked, .. }) = self.ids.get_mut(id) else { return };
        if !unmarked.remove(&partition) {
            return;
        }
        self.memory_bytes -= MARKER_BYTES;
        if unmarked.is_empty() {
            self.complete(id, topics, now);
        }
    }

    fn complete(&mut self, id: &Rc<str>, topics: Topics, now: Now) {
        let entry = self.ids.get_mut(id).expect("a prepared transaction stays");
        let commit = entry.state.phase == Phase::Prepared { commit: true };
        *(if commit { &mut self.tally.committed } else { &mut self.tally.aborted }) += 1;
        if take(&mut entry.is_resumed) {
            self.tally.resumed += 1;
            let ending = if commit { "commit" } else { "abort" };
            tracing::info!("finished the {ending} of the transaction {id:?}, which an earlier coordinator had decided");
        }
        let (state, waiting) = (entry.state.complete(commit, now.unix_ms), take(&mut entry.waiting));
        self.change(id, Some(state), now);
        waiting.into_iter().for_each(|asked| self.serve_again(asked, topics, now));
    }

    /// Another coordinator's clock may have been ahead, so no transaction gets more than its whole timeout from now.
    fn set_timeout(&mut self, id: &Rc<str>, now: Now) {
        let open = self.ids.get(id).map(|entry| &entry.state).filter(|state| state.phase == Phase::Ongoing);
        let left_ms = open.map(|state| {
            let age_ms = now.unix_ms.saturating_sub(state.started_at_ms).max(0);
            i64::from(state.timeout_ms).saturating_sub(age_ms).max(0) as u64
        });
        self.set_due(id, left_ms.map(|left_ms| now.instant + Duration::from_millis(left_ms)));
    }

    fn set_due(&mut self, id: &Rc<str>, due: Option<Instant>) {
        let Some(entry) = self.ids.get_mut(id) else { return };
        if let Some(old) = std::mem::replace(&mut entry.due, due) {
            self.timers.remove(&(old, id.clone()));
        }
        self.timers.extend(due.map(|due| (due, id.clone())));
    }

    /// When `handle_time` is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due).into_iter().chain(self.next_expiry).min()
    }

    pub fn handle_time(&mut self, now: Now) {
        while let Some((_, id)) = self.timers.first().filter(|(due, _)| *due <= now.instant).cloned() {
            let Entry { state, waiting, .. } = self.ids.get_mut(&id).expect("an idle id has no timer");
            if state.phase == Phase::Ongoing {
                tracing::info!("aborting the transaction {id:?}, which has been open for {} ms", state.timeout_ms);
                let aborted = rules::time_out(state, now.unix_ms);
                self.tally.timed_out += 1;
                self.change(&id, Some(aborted), now);
                continue;
            }
            let late: Vec<_> = waiting.extract_if(.., |asked| asked.deadline <= now.instant).collect();
            let due = waiting.iter().map(|asked| asked.deadline).min();
            self.set_due(&id, due);
            let refusal = ErrorCode::CONCURRENT_TRANSACTIONS.because("the last transaction still lacks markers");
            late.iter().for_each(|asked| self.give_up(asked, refusal.clone()));
        }
        if self.next_expiry.is_some_and(|at| at <= now.instant) {
            self.next_expiry = now.instant.checked_add(self.settings.expiration_check_interval);
            let oldest_ms = now.unix_ms.saturating_sub(self.settings.id_expiration.as_millis() as i64);
            let is_idle = |State { phase, updated_at_ms, .. }: &State| {
                matches!(phase, Phase::Empty | Phase::Complete { .. }) && *updated_at_ms <= oldest_ms
            };
            let idle = self.ids.iter().filter(|(_, entry)| is_idle(&entry.state)).map(|(id, _)| id.clone());
            idle.collect::<Vec<_>>().iter().for_each(|id| self.change(id, None, now));
        }
    }

    /// Each id, with when its last transaction began.
    pub fn list(&self) -> impl Iterator<Item = (TransactionListing, i64)> {
        self.ids.iter().map(|(id, Entry { state, .. })| {
            let (transactional_id, producer_id) = (id.to_string(), state.producer.0);
            (
                TransactionListing { transactional_id, producer_id, state: state.phase.name().into() },
                state.started_at_ms,
            )
        })
    }

    /// How many transactions are open, and how many are decided and lack markers.
    pub fn unfinished(&self) -> (u64, u64) {
        let count = |wanted: fn(&Entry) -> bool| self.ids.values().filter(|entry| wanted(entry)).count() as u64;
        (count(|entry| entry.state.phase == Phase::Ongoing), count(|entry| !entry.unmarked.is_empty()))
    }

    /// When the oldest of those began.
    pub fn oldest_start_ms(&self) -> Option<i64> {
        let unfinished = self.ids.values().filter(|it| it.state.phase == Phase::Ongoing || !it.unmarked.is_empty());
        unfinished.map(|entry| entry.state.started_at_ms).filter(|&at| at >= 0).min()
    }

    /// Since it was last taken.
    pub fn take_tally(&mut self) -> Tally {
        take(&mut self.tally)
    }

    pub fn poll_answer(&mut self) -> Option<(Token, Answer)> {
        self.outbox.poll_answer()
    }

    pub fn has_batch(&self) -> bool {
        !self.changed.is_empty() || self.outbox.has_batch()
    }

    /// The next batch to append.
    pub fn poll_batch(&mut self) -> Option<BytesMut> {
        self.write_changes();
        self.outbox.poll_batch()
    }

    /// A prepared state is written once, since nothing changes it until it has been committed.
    fn write_changes(&mut self) {
        let Some(now) = self.changed_at.take() else { return };
        for (id, answers) in take(&mut self.changed) {
            let entry = self.ids.get_mut(&id);
            self.outbox.write(&[records::encode(&id, entry.as_ref().map(|entry| &entry.state))], now);
            let position = self.outbox.position();
            answers.into_iter().for_each(|(token, answer)| self.outbox.answer_at(position, token, answer, 0));
            let Some(entry) = entry else { continue };
            entry.written = position;
            if matches!(entry.state.phase, Phase::Prepared { .. }) {
                self.decided.push_back((position, id));
            }
        }
    }

    pub fn handle_committed(&mut self) {
        self.outbox.handle_committed();
    }

    /// A batch is not committed yet, and may not be for long. Until it is, every request is refused.
    pub fn handle_stalled(&mut self, cause: &str) {
        self.write_changes();
        self.outbox.handle_stalled(cause);
    }
}

impl Entry {
    fn describe(&self, id: &str, topics: Topics) -> TransactionDescription {
        let State { producer: (producer_id, producer_epoch), phase, timeout_ms, started_at_ms, .. } = self.state;
        let remaining = |(topic, indexes): (&String, &BTreeSet<i32>)| {
            let topic_id = topics(topic)?.0;
            let is_left = |&index: &i32| {
                self.unmarked.is_empty() || self.unmarked.contains(&PartitionId { topic: topic_id, index })
            };
            let partitions: Vec<_> = indexes.iter().copied().filter(is_left).collect();
            (!partitions.is_empty()).then(|| TopicPartitions { topic: topic.clone(), partitions })
        };
        TransactionDescription {
            producer: Transactor { transactional_id: id.to_owned(), producer_id, producer_epoch },
            code: ErrorCode::NONE,
            state: phase.name().to_owned(),
            timeout_ms,
            started_at_ms,
            topics: self.state.partitions.iter().filter_map(remaining).collect(),
        }
    }
}
