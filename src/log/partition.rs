//! The log of one replica, as its shard sees it.

use std::cell::{Cell, RefCell};
use std::io;
use std::path::Path;
use std::rc::Rc;

use bytes::Bytes;
use millrace_wire::batch::BatchHeader;
use millrace_wire::client::AbortedTransaction;
use millrace_wire::{LeaderEpoch, Offset, ProducerId};

use super::shard::Shard;
use super::state::State;
use super::wait::Signal;
use super::writer::Head;
use super::{LogEvent, LogIdentity, Mark, ProducerEntry, Producers, Read, now_ms};
use crate::config::TopicSettings;
use crate::runtime::disk::{Access, File};

/// A handle to the log of one replica. Once that is deleted, or its store has closed or failed, it ignores changes.
#[derive(Clone)]
pub struct Log(pub(super) Rc<Partition>);

impl Log {
    /// The log follows these from now on.
    pub fn configure(&self, settings: TopicSettings) {
        self.0.state.borrow_mut().settings = settings;
        // A batch that waits for the journal may now need a new listing first.
        self.0.schedule();
    }

    /// Of the batches in all its segments.
    pub fn size_bytes(&self) -> u64 {
        self.0.state.borrow().segments.iter().map(|segment| segment.extent.length).sum()
    }

    pub fn start_offset(&self) -> Offset {
        self.0.state.borrow().start
    }

    /// No crash takes the start below this.
    pub fn durable_start_offset(&self) -> Offset {
        self.0.state.borrow().bounds.start
    }

    /// The start that the topic's retention calls for, committed or not: the end of a segment, or the present start.
    pub fn expired_below(&self, now_ms: i64) -> Offset {
        self.0.state.borrow().expired_below(now_ms)
    }

    /// Hides the records below `offset` at once, and deletes their segments later. The start never goes back or past
    /// the end, and takes the high watermark with it. During a truncation this does nothing.
    pub fn advance_start(&self, offset: Offset) {
        let log = &self.0;
        if offset > self.start_offset() && log.takes_changes() && log.state.borrow().truncating.is_none() {
            log.state.borrow_mut().advance_start(offset);
            log.schedule();
        }
    }

    /// Below this, compaction has durably removed every record that a later one below this supersedes.
    pub fn cleaned_offset(&self) -> Offset {
        self.0.state.borrow().cleaned_offset()
    }

    /// The least cleaned offset of all the partition's replicas. Tombstones stay unless they are below it.
    pub fn set_cleaned_everywhere(&self, offset: Offset) {
        self.0.state.borrow_mut().cleaned_everywhere = offset;
    }

    pub fn end_offset(&self) -> Offset {
        self.0.state.borrow().end().offset
    }

    /// What lies below this is stored as the topic's `durability` demands.
    pub fn durable_offset(&self) -> Offset {
        self.0.state.borrow().durable.offset
    }

    /// After a crash it may be lower than it was.
    pub fn high_watermark(&self) -> Offset {
        self.0.state.borrow().high_watermark
    }

    /// It is kept between the start and the end. Compaction stays below it, and below open transactions.
    pub fn set_high_watermark(&self, offset: Offset) {
        if offset != self.high_watermark() {
            self.0.state.borrow_mut().set_high_watermark(offset);
            self.0.shard.checkpoints.note_change();
        }
        self.0.finish_repair();
    }

    /// Every transaction that starts below this has a committed marker. It lies between the start and the high
    /// watermark.
    pub fn last_stable_offset(&self) -> Offset {
        self.0.state.borrow().stable_below().max(self.start_offset())
    }

    pub fn last_epoch(&self) -> LeaderEpoch {
        self.0.state.borrow().history.epochs.last()
    }

    /// See [`super::Epochs::end_of`].
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset) {
        self.0.state.borrow().history.epochs.end_of(epoch, self.start_offset(), self.end_offset())
    }

    pub fn producer(&self, producer: ProducerId) -> Option<ProducerEntry> {
        self.0.state.borrow().history.producers.get(producer).cloned()
    }

    pub fn with_producers<T>(&self, look: impl FnOnce(&Producers) -> T) -> T {
        look(&self.0.state.borrow().history.producers)
    }

    pub fn has_room_for_producer(&self, now_ms: i64) -> bool {
        self.0.state.borrow().history.producers.has_room(now_ms)
    }

    /// Takes one checked batch that starts at the end offset or after it, in the last epoch or a later one. A log
    /// without batches also takes the batch that holds its end offset.
    ///
    /// The caller bounds the bytes that are not yet durable. A large batch is cached as it is and charged by its
    /// length, so what else shares its allocation should be batches that are appended too.
    pub fn append(&self, batch: Bytes) {
        let log = &self.0;
        if log.takes_changes() {
            let header = BatchHeader::parse(&batch).expect("only checked batches are appended");
            log.change_tail(|state| state.append(&header, batch, now_ms(), log.shard.settings.summary_interval_bytes));
            log.shard.trim_cache();
            log.schedule();
        }
    }

    /// Starts to remove every batch that reaches past `offset`. Until [`LogEvent::Truncated`], which comes even if
    /// there is none, the log looks as before and must not be appended to.
    pub fn truncate(&self, offset: Offset) {
        let log = &self.0;
        if !log.takes_changes() {
            return;
        }
        let mut state = log.state.borrow_mut();
        let (offset, end) = (offset.max(state.start), state.end());
        if offset < end.offset {
            state.truncating = Some(state.truncating.map_or(offset, |earlier| earlier.min(offset)));
            state.flush(end);
        } else if state.truncating.is_none() {
            log.shard.emit(LogEvent::Truncated(log.identity.partition));
        }
        drop(state);
        log.schedule();
    }

    /// Starts to drop every batch, epoch and producer, and to make `offset` both start and end. It ends as
    /// [`Self::truncate`] does.
    pub fn restart_at(&self, offset: Offset) {
        let log = &self.0;
        if log.takes_changes() {
            let mut state = log.state.borrow_mut();
            let (offset, end) = (offset.max(Offset(0)), state.end());
            (state.restarting, state.truncating) = (Some(offset), Some(offset));
            state.flush(end);
            drop(state);
            log.schedule();
        }
    }

    /// As [`Self::read`], or `None` if that would need the disk or fail.
    pub fn read_cached(&self, from: Offset, below: Offset, max_bytes: usize, at_least_one: bool) -> Option<Read> {
        let state = self.0.state.borrow();
        if from < state.start { None } else { state.tail.read(from, below, max_bytes, at_least_one) }
    }

    /// Batches from the one that holds `from`, that end by `below` and fit in `max_bytes`. With `at_least_one` the
    /// first need not fit. It may stop sooner, at the end of a segment or where the cache takes over.
    ///
    /// It fails with `NotFound` if `from` is below the start, which may have moved meanwhile.
    pub async fn read(&self, from: Offset, below: Offset, max_bytes: usize, at_least_one: bool) -> io::Result<Read> {
        let read = self.0.undisturbed(async || self.0.read(from, below, max_bytes, at_least_one, true).await);
        self.0.noting_damage(from, read.await)
    }

    /// As [`Self::read_committed`], or `None` if that would need the disk or fail.
    pub fn read_committed_cached(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Option<(Read, Vec<AbortedTransaction>)> {
        let read = self.read_cached(from, below, max_bytes, at_least_one)?;
        let aborted = self.0.state.borrow().aborted(from..read.next_offset)?;
        Some((read, aborted))
    }

    /// As [`Self::read`], with the aborted transactions that overlap the batches. Compaction cannot come between the
    /// two. `below` is at most the last stable offset.
    pub async fn read_committed(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> io::Result<(Read, Vec<AbortedTransaction>)> {
        let read = self.0.undisturbed(async || {
            let read = self.0.read(from, below, max_bytes, at_least_one, true).await?;
            let aborted = self.0.aborted(from..read.next_offset).await?;
            Ok((read, aborted))
        });
        self.0.noting_damage(from, read.await)
    }

    /// As [`Self::read`] up to the end, for at least one batch, with nothing left to splice and checksums verified.
    /// Damage is an `InvalidData` error.
    pub async fn read_into_memory(&self, from: Offset, max_bytes: usize) -> io::Result<Read> {
        self.0.noting_damage(from, self.0.undisturbed(async || self.0.read_verified(from, max_bytes).await).await)
    }

    /// Since [`LogEvent::Damaged`], and until that part is deleted or discarded.
    pub fn is_damaged(&self) -> bool {
        self.0.state.borrow().damaged_segment().is_some()
    }

    /// Starts to cut the log before its damaged segment, and ends as [`Self::truncate`] does. What is cut off stays on
    /// disk until the log has those records again.
    pub fn discard_damage(&self) {
        match self.0.begin_repair() {
            cut if cut <= self.start_offset() => self.restart_at(self.start_offset()),
            cut => self.truncate(cut),
        }
    }

    /// Of any record, committed or not. Negative if none has one.
    pub fn max_timestamp(&self) -> i64 {
        let state = self.0.state.borrow();
        let live = state.segments.iter().filter(|segment| segment.extent.next_offset > state.start);
        live.map(|segment| segment.extent.latest.timestamp).max().unwrap_or(-1)
    }

    /// The offset and timestamp of the first record below `below` whose timestamp is `timestamp` or later.
    pub async fn offset_for_time(&self, timestamp: i64, below: Offset) -> io::Result<Option<(Offset, i64)>> {
        self.0.undisturbed(async || self.0.offset_for_time(timestamp, below).await).await
    }
}

pub struct Partition {
    pub shard: Rc<Shard>,
    pub identity: LogIdentity,
    pub state: RefCell<State>,
    /// Raised after each of the writer's jobs, and each turn.
    pub changed: Signal,
    pub head: Cell<Option<Head>>,
    pub writing: Cell<bool>,
    pub trimming: Cell<bool>,
    /// Someone has the [`Turn`].
    pub in_turn: Cell<bool>,
    pub deleted: Cell<bool>,
    pub in_journal_queue: Cell<bool>,
    /// A `Durable` event waits to be taken.
    pub announced: Cell<bool>,
}

/// The sole right to change a log's bounds, or to remove or replace its files. Its holder never waits for the writer.
pub struct Turn<'a>(&'a Partition);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.in_turn.set(false);
        self.0.changed.raise();
    }
}

impl Partition {
    pub fn new(shard: &Rc<Shard>, identity: LogIdentity, state: State) -> Rc<Self> {
        Rc::new(Self {
            shard: shard.clone(),
            identity,
            state: state.into(),
            changed: Signal::default(),
            head: Cell::new(None),
            writing: Cell::new(false),
            trimming: Cell::new(false),
            in_turn: Cell::new(false),
            deleted: Cell::new(false),
            in_journal_queue: Cell::new(false),
            announced: Cell::new(false),
        })
    }

    pub async fn turn(&self) -> Turn<'_> {
        self.changed.until(|| !self.in_turn.get()).await;
        self.in_turn.set(true);
        Turn(self)
    }

    pub fn takes_changes(&self) -> bool {
        !(self.deleted.get() || self.shard.is_halted() || self.state.borrow().closing)
    }

    /// Hands outstanding work to the journal or the writer. Both start only once the caller gives way, so all the
    /// appends of one turn go out together.
    pub fn schedule(self: &Rc<Self>) {
        let state = self.state.borrow();
        if state.wants_journal() && !self.in_journal_queue.replace(true) {
            self.shard.journal.enqueue(self.clone());
        }
        if state.has_work() || state.closing {
            self.start_writer();
        }
        if state.wants_trimming() {
            self.start_trimming();
        }
    }

    pub fn advance_durable(&self, mark: Mark) {
        let mut state = self.state.borrow_mut();
        if mark > state.durable {
            state.durable = mark;
            self.shard.checkpoints.note_change();
            self.announce();
        }
    }

    pub fn announce(&self) {
        if !self.deleted.get() && !self.announced.replace(true) {
            self.shard.emit(LogEvent::Durable(self.identity.partition));
        }
    }

    /// Every change to the tail goes through here, to keep the cache's account.
    pub fn change_tail(&self, change: impl FnOnce(&mut State)) {
        let (mut state, total) = (self.state.borrow_mut(), &self.shard.cached_bytes);
        let others = total.get() - state.tail.charge();
        change(&mut state);
        total.set(others + state.tail.charge());
    }

    pub fn dir(&self) -> io::Result<Rc<Path>> {
        self.state.borrow().dir.clone().ok_or_else(|| self.gone())
    }

    pub fn gone(&self) -> io::Error {
        let LogIdentity { topic, partition, .. } = &self.identity;
        io::Error::new(io::ErrorKind::NotFound, format!("that part of {topic}-{} has been removed", partition.index))
    }

    pub async fn file(&self, segment: Offset, access: Access) -> io::Result<Rc<dyn File>> {
        self.shard.descriptors.get(&*self.shard.disk, &self.dir()?, (self.identity.partition, segment, access)).await
    }
}
