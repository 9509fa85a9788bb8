//! One partition's coordinator for one leader epoch: when it loads, when it may answer, and how its batches reach the
//! log. [`Tenure`] does no I/O, so the simulator runs it as it is.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::BytesMut;
use millrace_wire::{ErrorCode, Offset, ProducerId, Refusal, Revision};

use super::Dispatch;
use super::coordinator::{Coordinator, Request};
use super::surroundings::{Surroundings, Term, name_of, not_coordinator};
use crate::coordination::{Answer, Now, Token};
use crate::log::Read;
use crate::replication::{ProduceError, ReplicaLog, Writer};
use crate::runtime::Chunk;
use crate::{group, txn};

/// Nothing announces that a lease is back, or that a replica has taken the role that the metadata gives it.
const OFFICE_POLL: Duration = Duration::from_millis(20);
const REFUSED_PAUSE: Duration = Duration::from_millis(100);
const FAILED_PAUSE: Duration = Duration::from_secs(5);

/// One at a time, so that no batch can overtake one that was refused. Whatever gathers meanwhile goes as the next.
pub enum Work<L> {
    /// Into memory. Answered with `handle_read`.
    Read(L, Offset),
    /// All at once, with acks=all, and before any other event, or they could land in a later epoch. Each is answered
    /// with `handle_appended`.
    Append(Vec<(BytesMut, Writer)>),
    /// A new one from the control plane. Answered with `handle_producer_id`.
    ProducerId,
}

/// After any call, drain [`poll_answer`](Self::poll_answer) and [`poll_call`](Self::poll_call), and look at
/// [`has_work`](Self::has_work) and [`next_deadline`](Self::next_deadline).
pub struct Tenure {
    term: Term,
    office: Option<Office>,
    /// While there is no office: when to look for one again, and before when none may begin.
    look_at: Instant,
    paused_until: Instant,
    /// The answers that the work under way still owes. No office begins meanwhile, so none gets another's.
    owed: usize,
    /// The worst outcome among the appends under way.
    failure: Option<ProduceError>,
    waiting: BTreeSet<Token>,
    refused: VecDeque<(Token, Answer)>,
    random: fastrand::Rng,
}

/// From a replay until the leader epoch or the broker's lease ends. Members are turned away after that, and only
/// another replay gives them new sessions.
struct Office {
    coordinator: Coordinator,
    stage: Stage,
    /// Taken from the coordinator, and not yet committed.
    batches: Vec<(BytesMut, Writer)>,
    /// Of the metadata that the coordinator has been told of.
    revision: Option<Revision>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// To the end of the log, because the last leader may have acknowledged more than our high watermark shows.
    Replaying(Offset),
    /// Until all that was replayed is committed.
    Replayed,
    Writing,
    /// The log did not take the batches, which are offered again then.
    Refused(Instant),
    /// The batches are in the log, and are taking long to commit.
    Overdue,
}

impl Office {
    fn is_open(&self) -> bool {
        !matches!(self.stage, Stage::Replaying(_) | Stage::Replayed)
    }

    fn advance<L: ReplicaLog>(&mut self, (partition, _): Term, log: &L, around: &Surroundings<L>) {
        if matches!(self.stage, Stage::Replaying(from) if from >= log.end_offset()) {
            self.stage = Stage::Replayed;
        }
        // Only the coordinator appends, so the end stands still while it waits.
        let is_committed = log.high_watermark() >= log.end_offset();
        match self.stage {
            Stage::Replayed if is_committed => {
                self.coordinator.start(around.now);
                self.stage = Stage::Writing;
            }
            Stage::Overdue if is_committed => self.finish_batches(),
            Stage::Refused(until) if until <= around.now.instant => self.stage = Stage::Writing,
            _ => {}
        }
        if !self.is_open() {
            return;
        }
        if self.revision.replace(around.metadata.revision) != Some(around.metadata.revision) {
            self.coordinator.handle_metadata(partition, around);
        }
        self.coordinator.advance(self.stage != Stage::Writing, around);
    }

    fn replay(&mut self, from: Offset, read: io::Result<Read>, now: Now) -> Result<()> {
        let read = read?;
        ensure!(read.next_offset > from, "the log has no batch there or after it");
        for chunk in read.chunks {
            let (Chunk::Memory(run) | Chunk::Copied(run)) = chunk else { unreachable!("nothing was spliced") };
            self.coordinator.replay(run, now)?;
        }
        self.stage = Stage::Replaying(read.next_offset);
        Ok(())
    }

    fn finish_batches(&mut self) {
        self.stage = Stage::Writing;
        self.batches.drain(..).for_each(|_| self.coordinator.handle_committed());
    }
}

impl Tenure {
    /// `seed` must be random in production: member ids come from it.
    pub fn new(term: Term, seed: u64, now: Instant) -> Self {
        Self {
            term,
            office: None,
            look_at: now,
            paused_until: now,
            owed: 0,
            failure: None,
            waiting: BTreeSet::new(),
            refused: VecDeque::new(),
            random: fastrand::Rng::with_seed(seed),
        }
    }

    /// Due when the metadata, or the partition's leader or high watermark, has changed.
    pub fn handle_change<L: ReplicaLog>(&mut self, around: &Surroundings<L>) {
        let now = around.now.instant;
        self.look_at = self.paused_until.max(now + OFFICE_POLL);
        let Some(log) = around.led_log(self.term) else { return self.vacate() };
        if self.office.is_none() && self.owed == 0 && self.paused_until <= now {
            let coordinator = Coordinator::new(self.term, self.random.u64(..), around);
            let stage = Stage::Replaying(log.start_offset());
            self.office = Some(Office { coordinator, stage, batches: Vec::new(), revision: None });
        }
        if let Some(office) = &mut self.office {
            office.advance(self.term, log, around);
        }
    }

    pub fn handle_time<L: ReplicaLog>(&mut self, around: &Surroundings<L>) {
        if let Some(coordinator) = self.confirm(around) {
            coordinator.handle_time(around.now);
        }
    }

    /// Exactly one answer follows, unless the tenure is dropped first. Nothing may grow while memory `is_full`.
    pub fn handle_request<L: ReplicaLog>(
        &mut self,
        token: Token,
        request: impl Into<Request>,
        is_full: bool,
        around: &Surroundings<L>,
    ) {
        let Some(coordinator) = self.confirm(around) else {
            return self.refused.push_back((token, Err(around.refusal(self.term.0))));
        };
        match coordinator.handle_request(token, request.into(), is_full, around) {
            Ok(()) => _ = self.waiting.insert(token),
            Err(refusal) => self.refused.push_back((token, Err(refusal))),
        }
        self.handle_change(around);
    }

    /// The outcome of a `Dispatch`.
    pub fn handle_reply<L: ReplicaLog>(
        &mut self,
        attempt: u64,
        outcome: Result<(), Refusal>,
        around: &Surroundings<L>,
    ) {
        if let Some(office) = &mut self.office {
            office.coordinator.handle_reply(attempt, outcome, around.now.instant);
        }
        self.handle_change(around);
    }

    /// None if the control plane gave none.
    pub fn handle_producer_id<L: ReplicaLog>(&mut self, id: Option<ProducerId>, around: &Surroundings<L>) {
        if let Some(coordinator) = self.confirm(around) {
            coordinator.handle_producer_id(id, around);
        }
        self.owed = 0;
        self.handle_change(around);
    }

    pub fn handle_read<L: ReplicaLog>(&mut self, read: io::Result<Read>, around: &Surroundings<L>) {
        // First, because a read that fails for a deposed leader is no fault.
        self.handle_change(around);
        self.owed = 0;
        if let Some(office) = &mut self.office
            && let Stage::Replaying(from) = office.stage
            && let Err(error) = office.replay(from, read, around.now).with_context(|| format!("at offset {from}"))
        {
            self.fail(&error, around);
        }
        self.handle_change(around);
    }

    pub fn handle_appended<L: ReplicaLog>(&mut self, outcome: Result<(), ProduceError>, around: &Surroundings<L>) {
        if let Err(error) = outcome
            && self.failure.as_ref().is_none_or(|earlier| earlier.maybe_written)
        {
            self.failure = Some(error);
        }
        self.owed -= 1;
        if self.owed > 0 {
            return;
        }
        match (self.failure.take().map_or(Ok(()), Err), &mut self.office) {
            (_, None) => {}
            (Ok(()), Some(office)) => office.finish_batches(),
            (Err(error), _) if error.refusal.code == ErrorCode::NOT_LEADER_OR_FOLLOWER => self.vacate(),
            (Err(error), _) if !error.refusal.code.is_retriable() => {
                self.fail(&anyhow!("its log refused a batch: {}", error.refusal.message), around);
            }
            (Err(ProduceError { refusal, maybe_written }), Some(office)) => {
                office.coordinator.handle_stalled(&refusal.message);
                office.stage =
                    if maybe_written { Stage::Overdue } else { Stage::Refused(around.now.instant + REFUSED_PAUSE) };
            }
        }
        self.handle_change(around);
    }

    /// None if it is of the other kind, or may not answer now.
    pub fn groups<L: ReplicaLog>(&mut self, around: &Surroundings<L>) -> Option<&group::Coordinator> {
        if let Coordinator::Groups(inner, _) = self.confirm(around)? { Some(inner) } else { None }
    }

    /// Likewise.
    pub fn transactions<L: ReplicaLog>(&mut self, around: &Surroundings<L>) -> Option<&txn::Coordinator> {
        if let Coordinator::Transactions(inner, _) = self.confirm(around)? { Some(inner) } else { None }
    }

    /// Since it was last taken.
    pub fn take_tally(&mut self) -> txn::Tally {
        match &mut self.office {
            Some(Office { coordinator: Coordinator::Transactions(inner, _), .. }) => inner.take_tally(),
            _ => txn::Tally::default(),
        }
    }

    pub fn memory_bytes(&self) -> usize {
        self.office.as_ref().map_or(0, |office| office.coordinator.memory_bytes())
    }

    /// When `handle_time` is next due.
    pub fn next_deadline(&self) -> Option<Instant> {
        let Some(office) = &self.office else { return Some(self.look_at) };
        let retry_at = if let Stage::Refused(until) = office.stage { Some(until) } else { None };
        office.coordinator.next_deadline().into_iter().chain(retry_at).min()
    }

    pub fn poll_answer(&mut self) -> Option<(Token, Answer)> {
        let answer = self.office.as_mut().and_then(|office| office.coordinator.poll_answer());
        answer.inspect(|(token, _)| _ = self.waiting.remove(token)).or_else(|| self.refused.pop_front())
    }

    pub fn has_calls(&self) -> bool {
        self.office.as_ref().is_some_and(|office| office.coordinator.has_calls())
    }

    pub fn poll_call(&mut self) -> Option<Dispatch> {
        self.office.as_mut()?.coordinator.poll_call()
    }

    pub fn has_work(&self) -> bool {
        let wants = |office: &Office| match office.stage {
            Stage::Replaying(_) => true,
            Stage::Replayed => false,
            Stage::Writing if !office.batches.is_empty() || office.coordinator.has_batches() => true,
            Stage::Writing | Stage::Refused(_) | Stage::Overdue => office.coordinator.wants_producer_id(),
        };
        self.owed == 0 && self.office.as_ref().is_some_and(wants)
    }

    pub fn poll_work<L: ReplicaLog + Clone>(&mut self, around: &Surroundings<L>) -> Option<Work<L>> {
        self.handle_change(around);
        if !self.has_work() {
            return None;
        }
        let office = self.office.as_mut()?;
        let (work, owed) = if let Stage::Replaying(from) = office.stage {
            (Work::Read(around.led_log(self.term)?.clone(), from), 1)
        } else if office.coordinator.wants_producer_id() {
            (Work::ProducerId, 1)
        } else {
            if office.batches.is_empty() {
                office.batches = office.coordinator.poll_batches(self.term.0, around);
            }
            (Work::Append(office.batches.clone()), office.batches.len())
        };
        self.owed = owed;
        if owed == 0 {
            self.handle_change(around);
        }
        (owed > 0).then_some(work)
    }

    /// The coordinator, if it may act now. It has then caught up with the metadata.
    fn confirm<L: ReplicaLog>(&mut self, around: &Surroundings<L>) -> Option<&mut Coordinator> {
        self.handle_change(around);
        self.office.as_mut().filter(|office| office.is_open()).map(|office| &mut office.coordinator)
    }

    fn vacate(&mut self) {
        self.office = None;
        self.refused.extend(std::mem::take(&mut self.waiting).into_iter().map(|token| (token, Err(not_coordinator()))));
    }

    fn fail<L>(&mut self, error: &anyhow::Error, around: &Surroundings<L>) {
        tracing::error!("cannot coordinate {}: {error:#}", name_of(around.metadata, self.term.0));
        self.paused_until = around.now.instant + FAILED_PAUSE;
        self.vacate();
    }
}
