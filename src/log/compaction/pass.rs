//! One pass over one log: it learns the keys of the dirty range, then rewrites the segments up to its end.

use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::future;
use millrace_wire::Offset;
use millrace_wire::batch::{BatchError, Visibility};

use super::plan::Plan;
use super::sieve::{Output, Sieve};
use super::swap;
use crate::log::layout::{LOG, segment_file, staged_file};
use crate::log::partition::{Partition, Turn};
use crate::log::segment::{Extent, Segment};
use crate::log::walker::Walker;
use crate::log::{Mark, now_ms};
use crate::runtime::disk::{Access, BLOCK_BYTES, Buffer, File, damaged};
use crate::runtime::sleep;

/// Reads and writes are small, and syncs frequent, so that an append never queues behind much.
const STEP_BYTES: usize = 256 << 10;
const SYNC_BYTES: u64 = 4 << 20;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl Partition {
    /// Makes a pass if one is due, and says whether it did. A truncation, a deletion, a full disk or a stop ends it.
    pub async fn compact(self: &Rc<Self>) -> io::Result<bool> {
        let Some(plan) = self.state.borrow().plan_compaction(now_ms()) else { return Ok(false) };
        let pass = Pass { log: self, generation: self.state.borrow().generation };
        match pass.run(plan).await {
            Ok(()) => Ok(true),
            Err(_) if pass.check().is_err() => Ok(false),
            Err(error) => Err(error),
        }
    }
}

struct Pass<'a> {
    log: &'a Rc<Partition>,
    generation: u64,
}

/// A sealed segment that is being read.
struct Input {
    base: Mark,
    extent: Extent,
    path: PathBuf,
    walker: Walker,
    /// Of the last batch read.
    next_offset: Option<Offset>,
}

/// The file of an [`Output`].
struct Staged {
    file: Rc<dyn File>,
    written: u64,
    synced: u64,
}

impl<'a> Pass<'a> {
    fn check(&self) -> io::Result<()> {
        let state = self.log.state.borrow();
        let intact = state.generation == self.generation && state.truncating.is_none();
        let wanted = state.settings.cleanup.compact && self.log.shard.cleaner.settings.get().enabled;
        let has_room = !self.log.shard.disk.is_full();
        if intact && wanted && has_room && self.log.takes_changes() {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    }

    /// A write may wait for space, and the staged file may be what has taken it.
    async fn unless_ended(&self, write: impl Future<Output = io::Result<()>>) -> io::Result<()> {
        let ended = async {
            loop {
                sleep(CHECK_INTERVAL).await;
                self.check()?;
            }
        };
        future::or(write, ended).await
    }

    async fn turn(&self) -> io::Result<Turn<'a>> {
        let turn = self.log.turn().await;
        self.check().map(|()| turn)
    }

    async fn run(&self, plan: Plan) -> io::Result<()> {
        let (log, cleaner) = (self.log, &self.log.shard.cleaner);
        let (start, pinned) = {
            let state = log.state.borrow();
            (state.bounds.start, state.history.epochs.starts().chain(state.history.producers.batch_offsets()).collect())
        };
        let (mut next, budget_bytes) = (plan.dirty.start, cleaner.settings.get().buffer_bytes);
        let mut sieve = cleaner.step(0, move || Sieve::new(plan, start, pinned, budget_bytes)).await?;

        while let Some(mut input) = self.open(next, sieve.plan.dirty.end).await? {
            while input.next_offset < Some(sieve.plan.dirty.end) && !input.is_read() {
                sieve = self.feed(&mut input, sieve, Sieve::learn).await?;
            }
            next = input.extent.next_offset;
        }

        next = start;
        while let Some(first) = self.open(next, sieve.plan.end()).await? {
            let base = first.base.offset;
            let rewritten = self.rewrite(first, sieve).await;
            // Once the store has halted, a swap may be half done, and recovery needs the staged files.
            let _turn = log.turn().await;
            if !log.deleted.get() && !log.shard.is_halted() {
                swap::discard_staged(&*log.shard.disk, &log.dir()?, base).await?;
            }
            (sieve, next) = rewritten?;
        }

        let (Plan { dirty, horizon, .. }, kept) = (sieve.plan.clone(), sieve.new_tombstones.take());
        cleaner.step(0, move || drop(sieve)).await?;
        let _turn = self.turn().await?;
        log.shard
            .halt_on_error(log.change_bounds(|bounds| bounds.handle_pass(dirty.end, horizon, kept, now_ms())).await);
        log.shard.check()
    }

    /// The first sealed segment that has offsets in `from..below`.
    async fn open(&self, from: Offset, below: Offset) -> io::Result<Option<Input>> {
        let _turn = self.turn().await?;
        let (base, extent) = {
            let state = self.log.state.borrow();
            let segment = &state.segments[state.find_segment(from)];
            if from.max(segment.base.offset) >= below.min(state.sealed_to) {
                return Ok(None);
            }
            (segment.base, segment.extent)
        };
        let path = segment_file(&self.log.dir()?, base.offset, LOG);
        let file = self.log.shard.disk.open(&path, Access::DirectRead).await?;
        let walker = Walker::reading(file, 0, extent.length, STEP_BYTES);
        Ok(Some(Input { base, extent, path, walker, next_offset: None }))
    }

    /// Has `work` take the next run of the input's batches into `state`.
    async fn feed<T: Send + 'static>(
        &self,
        input: &mut Input,
        mut state: T,
        work: fn(&mut T, Bytes, Visibility) -> Result<(), BatchError>,
    ) -> io::Result<T> {
        self.check()?;
        let from = input.next_offset.unwrap_or(input.base.offset);
        let run = input.next_run().await?;
        let range = from..input.next_offset.unwrap_or(from);
        let visibility = Visibility::new(self.log.undisturbed(async || self.log.aborted(range.clone()).await).await?);
        let (bytes, work) = (run.len(), move || work(&mut state, run, visibility).map(|()| state));
        let fed = self.log.shard.cleaner.step(bytes, work).await?;
        fed.map_err(|error| damaged(&input.path, &error.to_string()))
    }

    /// Replaces `input`, and as many segments after it as may join it, with one. Says where to go on.
    async fn rewrite(&self, mut input: Input, mut sieve: Sieve) -> io::Result<(Sieve, Offset)> {
        let (log, base) = (self.log, input.base.offset);
        let mut staged = {
            let _turn = self.turn().await?;
            // Recovery may go on from the log's origin, and must then find the ends of what is open there.
            let before = log.history_before(base).await?.unwrap_or_default().producers;
            sieve.unfinished.extend(before.iter().filter(|(_, entry)| entry.open.is_some()).map(|(id, _)| id));
            let file = log.shard.disk.open(&staged_file(&log.dir()?, base, LOG), Access::Direct).await?;
            Staged { file, written: 0, synced: 0 }
        };
        let mut segment = Segment::new(input.base, log.state.borrow().settings.index_interval_bytes);
        segment.extent.started_ms = input.extent.started_ms;
        let mut output = Output::new(segment);
        loop {
            while !input.is_read() {
                let sift = |(sieve, output): &mut (Sieve, Output), run, visibility| sieve.sift(run, visibility, output);
                (sieve, output) = self.feed(&mut input, (sieve, output), sift).await?;
                if output.unwritten.len() >= STEP_BYTES {
                    log.shard.cleaner.throttle(output.unwritten.len()).await;
                    self.unless_ended(staged.write_blocks(&mut output.unwritten)).await?;
                }
            }
            let next = self.open(input.extent.next_offset, sieve.plan.end()).await?;
            match next.filter(|next| log.state.borrow().may_merge(&output.segment, &next.extent)) {
                Some(next) => input = next,
                None => break,
            }
        }
        output.seal();
        self.unless_ended(staged.finish(&mut output)).await?;

        let _turn = self.turn().await?;
        // Otherwise retention has taken the first of them, and the rest are done again.
        if log.state.borrow_mut().segment_mut(base).is_none() {
            return Ok((sieve, base));
        }
        log.swap_in(output.segment, input.base.offset, sieve.plan.dirty.end).await?;
        Ok((sieve, input.extent.next_offset))
    }
}

impl Input {
    fn is_read(&self) -> bool {
        self.walker.position == self.walker.end
    }

    /// No checksum covers a batch's offset, and a wrong one would displace the wrong records, so order is checked.
    async fn next_run(&mut self) -> io::Result<Bytes> {
        let (previous, end) = (&mut self.next_offset, self.extent.next_offset);
        let run = self.walker.run(|header| {
            let in_order = Some(header.base_offset) >= *previous && header.base_offset < end;
            *previous = if in_order { Some(header.next_offset()) } else { *previous };
            in_order
        });
        let run = run.await?;
        if run.is_empty() || (self.is_read() && self.next_offset != Some(end)) {
            let reason = format!("its batches are out of order or cut short near byte {}", self.walker.position);
            return Err(damaged(&self.path, &reason));
        }
        Ok(run)
    }
}

impl Staged {
    /// Takes the whole blocks off the front of `bytes`.
    async fn write_blocks(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        let length = bytes.len() - bytes.len() % BLOCK_BYTES as usize;
        for piece in bytes[..length].chunks(2 * STEP_BYTES) {
            self.file.write(self.written, Buffer::from(piece), false).await?;
            self.written += piece.len() as u64;
            if self.written - self.synced >= SYNC_BYTES {
                self.file.sync().await?;
                self.synced = self.written;
            }
        }
        bytes.drain(..length);
        Ok(())
    }

    async fn finish(mut self, output: &mut Output) -> io::Result<()> {
        output.unwritten.resize(output.unwritten.len().next_multiple_of(BLOCK_BYTES as usize), 0);
        self.write_blocks(&mut output.unwritten).await?;
        self.file.set_length(output.segment.extent.length).await?;
        self.file.sync().await
    }
}
