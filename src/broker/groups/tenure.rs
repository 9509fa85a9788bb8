//! One partition's coordinator for one leader epoch: when it loads, when it may answer, and how its batches reach the
//! log. [`Tenure`] does no I/O, so the simulator runs it as it is.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::BytesMut;
use millrace_wire::group::{GroupListing, OFFSETS_TOPIC};
use millrace_wire::{ErrorCode, Offset, Revision};

use super::surroundings::{Surroundings, Term, not_coordinator};
use crate::group::{Answer, Coordinator, Now, Request, Token};
use crate::log::Read;
use crate::replication::{ProduceError, ReplicaLog};
use crate::runtime::Chunk;

/// Nothing announces that a lease is back, or that a replica has taken the role that the metadata gives it.
const OFFICE_POLL: Duration = Duration::from_millis(20);
const REFUSED_PAUSE: Duration = Duration::from_millis(100);
const FAILED_PAUSE: Duration = Duration::from_secs(5);

/// One at a time, so that no batch can overtake one that was refused. Whatever gathers meanwhile goes as the next.
pub enum Work<L> {
    /// Into memory. Answered with `handle_read`.
    Read(L, Offset),
    /// With acks=all, and before any other event, or it could land in a later epoch. Answered with `handle_appended`.
    Append(BytesMut),
}

/// After any call, drain [`poll_answer`](Self::poll_answer), and look at [`has_work`](Self::has_work) and
/// [`next_deadline`](Self::next_deadline).
pub struct Tenure {
    term: Term,
    office: Option<Office>,
    /// While there is no office: when to look for one again, and before when none may begin.
    look_at: Instant,
    paused_until: Instant,
    /// Work is under way. No office begins meanwhile, so none gets the outcome of another's.
    is_working: bool,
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
    batch: Option<BytesMut>,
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
    /// The log did not take the batch, which is offered again then.
    Refused(Instant),
    /// The batch is in the log, and is taking long to commit.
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
            Stage::Overdue if is_committed => self.finish_batch(),
            Stage::Refused(until) if until <= around.now.instant => self.stage = Stage::Writing,
            _ => {}
        }
        let Surroundings { metadata, config, .. } = around;
        if self.is_open() && self.revision.replace(metadata.revision) != Some(metadata.revision) {
            let own = config.topic_defaults.with(&metadata.topics[&partition.topic].settings);
            self.coordinator.set_limits(config.groups, own.unwrap_or(config.topic_defaults).max_message_bytes);
            self.coordinator.handle_topics(&|name| around.find_topic(name), around.now);
        }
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

    fn finish_batch(&mut self) {
        (self.stage, self.batch) = (Stage::Writing, None);
        self.coordinator.handle_committed();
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
            is_working: false,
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
        if self.office.is_none() && !self.is_working && self.paused_until <= now {
            let (settings, max_batch_bytes) = (around.config.groups, around.config.topic_defaults.max_message_bytes);
            let coordinator = Coordinator::new(settings, max_batch_bytes, self.random.u64(..));
            let stage = Stage::Replaying(log.start_offset());
            self.office = Some(Office { coordinator, stage, batch: None, revision: None });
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
        request: Request,
        is_full: bool,
        around: &Surroundings<L>,
    ) {
        let Some(coordinator) = self.confirm(around) else {
            return self.refused.push_back((token, Err(around.refusal(self.term.0))));
        };
        coordinator.set_full(is_full);
        coordinator.handle_request(token, request, &|name| around.find_topic(name), around.now);
        self.waiting.insert(token);
    }

    pub fn handle_read<L: ReplicaLog>(&mut self, read: io::Result<Read>, around: &Surroundings<L>) {
        // First, because a read that fails for a deposed leader is no fault.
        self.handle_change(around);
        self.is_working = false;
        if let Some(office) = &mut self.office
            && let Stage::Replaying(from) = office.stage
            && let Err(error) = office.replay(from, read, around.now).with_context(|| format!("at offset {from}"))
        {
            self.fail(&error, around.now);
        }
        self.handle_change(around);
    }

    pub fn handle_appended<L: ReplicaLog>(&mut self, outcome: Result<(), ProduceError>, around: &Surroundings<L>) {
        self.is_working = false;
        match (outcome, &mut self.office) {
            (_, None) => {}
            (Ok(()), Some(office)) => office.finish_batch(),
            (Err(error), _) if error.refusal.code == ErrorCode::NOT_LEADER_OR_FOLLOWER => self.vacate(),
            (Err(error), _) if !error.refusal.code.is_retriable() => {
                self.fail(&anyhow!("its log refused a batch: {}", error.refusal.message), around.now);
            }
            (Err(ProduceError { refusal, maybe_written }), Some(office)) => {
                office.coordinator.handle_stalled(&refusal.message);
                office.stage =
                    if maybe_written { Stage::Overdue } else { Stage::Refused(around.now.instant + REFUSED_PAUSE) };
            }
        }
        self.handle_change(around);
    }

    /// None if it may not answer now.
    pub fn list<L: ReplicaLog>(&mut self, around: &Surroundings<L>) -> Option<Vec<GroupListing>> {
        Some(self.confirm(around)?.list().collect())
    }

    /// Likewise.
    pub fn inspect<L: ReplicaLog>(&mut self, around: &Surroundings<L>) -> Option<&Coordinator> {
        self.confirm(around).map(|coordinator| &*coordinator)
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

    pub fn has_work(&self) -> bool {
        let wants = |office: &Office| match office.stage {
            Stage::Replaying(_) => true,
            Stage::Writing => office.batch.is_some() || office.coordinator.has_batch(),
            Stage::Replayed | Stage::Refused(_) | Stage::Overdue => false,
        };
        !self.is_working && self.office.as_ref().is_some_and(wants)
    }

    pub fn poll_work<L: ReplicaLog + Clone>(&mut self, around: &Surroundings<L>) -> Option<Work<L>> {
        self.handle_change(around);
        if !self.has_work() {
            return None;
        }
        let office = self.office.as_mut()?;
        let work = if let Stage::Replaying(from) = office.stage {
            Work::Read(around.led_log(self.term)?.clone(), from)
        } else {
            office.batch = office.batch.take().or_else(|| office.coordinator.poll_batch());
            Work::Append(office.batch.clone()?)
        };
        self.is_working = true;
        Some(work)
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

    fn fail(&mut self, error: &anyhow::Error, now: Now) {
        tracing::error!("cannot coordinate the groups of {OFFSETS_TOPIC}-{}: {error:#}", self.term.0.index);
        self.paused_until = now.instant + FAILED_PAUSE;
        self.vacate();
    }
}
