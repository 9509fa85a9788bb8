//! A shard's journal, through which the small appends of all its logs share one write and one sync.
//!
//! It has two files, which are written full of zeros once and then take turns. It is only ever a shortcut: while
//! neither file is ready, appends go straight to their segments, unless they are many.

pub mod format;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::rc::Rc;

use bytes::Bytes;
use millrace_wire::PartitionId;

use super::Mark;
use super::layout::{JOURNAL, journal_file};
use super::partition::Partition;
use super::shard::Shard;
use super::state::DIRECT_BYTES;
use super::wait::concurrently;
use crate::runtime::Notify;
use crate::runtime::disk::{Access, BLOCK_BYTES, Buffer, File};
use format::{ENTRY_HEADER_BYTES, Entry, FRAME_OVERHEAD_BYTES};

const FILES: u8 = 2;
const MAX_FRAME_BYTES: u64 = 1 << 20;
/// A file with less room than the largest entry needs is full.
const MIN_ROOM_BYTES: u64 = DIRECT_BYTES + BLOCK_BYTES;
/// Beyond this many writes at once, waiting for a file is quicker than a sync for each log.
const MAX_BYPASSING: usize = 64;
const ZEROING_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Journal {
    /// Logs with batches to take.
    queue: RefCell<VecDeque<Rc<Partition>>>,
    has_queue: Notify,
    /// The first is in use.
    ready: RefCell<VecDeque<JournalFile>>,
    has_ready: Notify,
    full: RefCell<VecDeque<JournalFile>>,
    /// One more file than there is will soon be needed.
    wants_file: Cell<bool>,
    has_chores: Notify,
    files: Cell<u8>,
}

struct JournalFile {
    file: Rc<dyn File>,
    /// Random, so that neither old frames nor a record's contents can pass for a frame.
    life: u64,
    position: u64,
    synced: bool,
    /// How far each log depends on this file.
    claims: BTreeMap<PartitionId, Claim>,
}

#[derive(Clone)]
struct Claim {
    log: Rc<Partition>,
    generation: u64,
    end: Mark,
}

impl Claim {
    /// A truncation or deletion voids it.
    fn stands(&self) -> bool {
        !self.log.deleted.get() && self.log.state.borrow().generation == self.generation
    }

    async fn move_to_segment(self) -> io::Result<()> {
        let log = &self.log;
        if self.stands() {
            log.state.borrow_mut().flush(self.end);
            log.schedule();
        }
        log.shard.until(&log.changed, || !self.stands() || log.state.borrow().synced >= self.end).await
    }
}

#[derive(Default)]
struct Frame {
    entries: Vec<Entry<Vec<Bytes>>>,
    claims: Vec<Claim>,
    sync: bool,
}

impl Journal {
    pub fn enqueue(&self, log: Rc<Partition>) {
        self.queue.borrow_mut().push_back(log);
        self.has_queue.notify();
    }

    pub fn files(&self) -> u8 {
        self.files.get()
    }

    pub fn clear(&self) {
        drop((self.queue.take(), self.ready.take(), self.full.take()));
    }

    fn next_log(&self) -> Option<Rc<Partition>> {
        std::iter::from_fn(|| self.queue.borrow_mut().pop_front()).find(|log| {
            log.in_journal_queue.set(false);
            !log.deleted.get() && log.state.borrow().wants_journal()
        })
    }

    fn gather(&self, room: u64) -> Frame {
        let (mut frame, mut bytes) = (Frame::default(), FRAME_OVERHEAD_BYTES as u64);
        while bytes + ENTRY_HEADER_BYTES as u64 + DIRECT_BYTES <= room.min(MAX_FRAME_BYTES)
            && let Some(log) = self.next_log()
        {
            let state = log.state.borrow();
            let (generation, end) = (state.generation, state.end());
            let batches = state.tail.from(state.durable.offset).map(|(_, batch)| batch.clone()).collect();
            bytes += ENTRY_HEADER_BYTES as u64 + end.bytes - state.durable.bytes;
            frame.sync |= state.needs_sync();
            frame.entries.push(Entry { partition: log.identity.partition, generation, batches });
            frame.claims.push(Claim { log: log.clone(), generation, end });
        }
        frame
    }

    fn ask_for_file(&self, if_fewer_than: u8) {
        if self.files.get() < if_fewer_than && !self.wants_file.replace(true) {
            self.has_chores.notify();
        }
    }
}

impl Shard {
    /// One frame is in flight at a time, and whatever arrives meanwhile makes up the next.
    pub async fn write_journal(self: Rc<Self>) -> io::Result<()> {
        let (journal, file_bytes) = (&self.journal, self.settings.journal_file_bytes);
        loop {
            while journal.queue.borrow().is_empty() {
                journal.has_queue.notified().await;
            }
            self.check()?;
            let Some(mut current) = journal.ready.borrow_mut().pop_front() else {
                if journal.queue.borrow().len() + self.writes_in_flight() > MAX_BYPASSING {
                    journal.ask_for_file(1);
                    journal.has_ready.notified().await;
                    continue;
                }
                while let Some(log) = journal.next_log() {
                    journal.ask_for_file(1);
                    log.state.borrow_mut().bypass_journal();
                    log.schedule();
                }
                continue;
            };
            let frame = journal.gather(file_bytes - current.position);
            if !frame.entries.is_empty() {
                self.watched(current.write(&frame)).await?;
            }
            for claim in frame.claims.into_iter().filter(Claim::stands) {
                claim.log.advance_durable(claim.end);
                claim.log.schedule();
                current.claims.insert(claim.log.identity.partition, claim);
            }
            if current.position > file_bytes / 2 {
                journal.ask_for_file(FILES);
            }
            if file_bytes - current.position < MIN_ROOM_BYTES {
                journal.full.borrow_mut().push_back(current);
                journal.has_chores.notify();
            } else {
                journal.ready.borrow_mut().push_front(current);
            }
        }
    }

    /// Makes files when they are first needed, and empties the full ones.
    pub async fn supply_journal_files(self: Rc<Self>) -> io::Result<()> {
        let journal = &self.journal;
        loop {
            self.check()?;
            let full = journal.full.borrow_mut().pop_front();
            let ready = if let Some(JournalFile { file, claims, .. }) = full {
                // A few at a time, or their syncs would delay the journal's own.
                let at_once = 4.max(claims.len() / 16);
                concurrently(at_once, claims.into_values().map(Claim::move_to_segment)).await?;
                JournalFile::start_life(file).await?
            } else if journal.wants_file.get() {
                let ready = JournalFile::start_life(self.zeroed_file(journal.files.get()).await?).await?;
                self.disk.sync_dir(&self.root.join(JOURNAL)).await?;
                journal.files.set(journal.files.get() + 1);
                journal.wants_file.set(false);
                self.checkpoint().await?;
                ready
            } else {
                journal.has_chores.notified().await;
                continue;
            };
            journal.ready.borrow_mut().push_back(ready);
            journal.has_ready.notify();
        }
    }

    /// Syncing a write over written blocks changes no metadata, and takes less than half as long.
    async fn zeroed_file(&self, number: u8) -> io::Result<Rc<dyn File>> {
        let file = self.disk.open(&journal_file(&self.root, self.number, number), Access::Direct).await?;
        let (length, wanted) = (file.length().await?, self.settings.journal_file_bytes);
        let mut position = length - length % BLOCK_BYTES;
        while position < wanted {
            let mut zeros = Buffer::default();
            while (zeros.length() as u64) < ZEROING_BYTES.min(wanted - position) {
                zeros.extend(&[0]);
                zeros.pad();
            }
            let written = zeros.length() as u64;
            file.write(position, zeros, false).await?;
            position += written;
        }
        file.sync().await?;
        Ok(file)
    }
}

impl JournalFile {
    /// Voids all that the file holds.
    async fn start_life(file: Rc<dyn File>) -> io::Result<Self> {
        let life = fastrand::u64(1..);
        file.write(0, format::encode_title(life), true).await?;
        Ok(Self { file, life, position: BLOCK_BYTES, synced: true, claims: BTreeMap::new() })
    }

    async fn write(&mut self, frame: &Frame) -> io::Result<()> {
        let buffer = format::encode_frame(self.life, self.synced, &frame.entries);
        let length = buffer.length() as u64;
        self.file.write(self.position, buffer, frame.sync && self.synced).await?;
        if frame.sync && !self.synced {
            self.file.sync().await?;
        }
        (self.position, self.synced) = (self.position + length, frame.sync);
        Ok(())
    }
}
