//! Reads every segment again and again, slowly, because spliced bytes are not checked on their way out.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use millrace_wire::batch::{self, BatchHeader};
use millrace_wire::{LeaderEpoch, Offset};

use super::layout::{LOG, segment_file};
use super::partition::Partition;
use super::shard::Shard;
use super::walker::Walker;
use crate::runtime::disk::Access;
use crate::runtime::{self, Notify, timeout};

const FIRST_PAUSE: Duration = Duration::from_secs(2);
/// Between passes, so that a broker with little data is mostly idle.
const REST: Duration = Duration::from_secs(10);
/// Reads are small, so that an append never queues behind much.
const STEP_BYTES: u64 = 256 << 10;
const LARGE_BYTES: u64 = 4 << 20;
/// What opening a file is taken to cost.
const OPENING_BYTES: u64 = 64 << 10;

#[derive(Default)]
pub struct Scrubber {
    bytes_per_second: Cell<u64>,
    reconfigured: Notify,
    pub read_bytes: Cell<u64>,
}

impl Scrubber {
    pub fn configure(&self, bytes_per_second: u64) {
        if self.bytes_per_second.replace(bytes_per_second) != bytes_per_second {
            self.reconfigured.notify();
        }
    }

    /// Waits for as long as these bytes take at the rate, which may change meanwhile.
    async fn pay_for(&self, bytes: u64) {
        loop {
            let Some(nanos) = bytes.saturating_mul(1_000_000_000).checked_div(self.bytes_per_second.get()) else {
                self.reconfigured.notified().await;
                continue;
            };
            if timeout(Duration::from_nanos(nanos), self.reconfigured.notified()).await.is_err() {
                return;
            }
        }
    }
}

impl Shard {
    pub async fn scrub_logs(self: Rc<Self>) {
        runtime::sleep(FIRST_PAUSE).await;
        while !self.is_halted() {
            // In any order, so that a broker which often restarts does not always read the same ones.
            let mut partitions: Vec<_> = self.logs.borrow().keys().copied().collect();
            fastrand::shuffle(&mut partitions);
            for partition in partitions {
                let Some(log) = self.logs.borrow().get(&partition).cloned() else { continue };
                log.scrub().await;
                runtime::yield_if_needed().await;
            }
            runtime::sleep(REST).await;
        }
    }
}

impl Partition {
    /// Ends at the first damage, since a repair replaces all that follows it.
    pub async fn scrub(self: &Rc<Self>) {
        let bases: Vec<_> = self.state.borrow().segments.iter().map(|segment| segment.base.offset).collect();
        for base in bases {
            if self.state.borrow().damaged_segment().is_some_and(|known| known <= base) {
                return;
            }
            match self.scrub_segment(base).await {
                Ok(None) => {}
                Ok(Some((offset, reason))) => self.report_damage(base, offset, &reason),
                Err(error) => tracing::debug!("the scrub passes over a segment: {error}"),
            }
        }
    }

    /// The offset at which it is damaged, and how. A segment that changes meanwhile is left to the next pass.
    async fn scrub_segment(&self, base: Offset) -> io::Result<Option<(Offset, String)>> {
        let scrubber = &self.shard.scrubber;
        let identity = || {
            let state = self.state.borrow();
            let segment = state.segments.get(state.find_segment(base)).filter(|found| found.base.offset == base)?;
            let is_settled = state.truncating.is_none() && !state.swapping && segment.extent.next_offset > state.start;
            (is_settled && self.takes_changes())
                .then(|| (state.generation, state.revision, state.written_part(segment)))
        };
        if identity().is_none_or(|(.., (length, _))| length == 0) {
            return Ok(None);
        }
        scrubber.pay_for(OPENING_BYTES).await;
        let Some((generation, revision, (length, end))) = identity() else { return Ok(None) };
        let opened = self.shard.disk.open(&segment_file(&self.dir()?, base, LOG), Access::DirectRead).await;
        if identity().is_none_or(|now| (now.0, now.1) != (generation, revision)) {
            return Ok(None);
        }
        let file = match opened {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Some((base, "the file is missing".to_owned())));
            }
            opened => opened?,
        };
        // Retention and compaction leave an open file as it is. Only a truncation changes its bytes.
        let unless_changed =
            |offset, reason| Ok(identity().is_some_and(|now| now.0 == generation).then_some((offset, reason)));
        let mut walker = Walker::reading(file, 0, length, STEP_BYTES as usize);
        let mut order = Order { next: base, epoch: LeaderEpoch::NONE, is_first: true };
        while walker.position < length {
            // An open file keeps its space, so one that has been deleted is let go at once.
            if identity().is_none() {
                return Ok(None);
            }
            let start = walker.position;
            let run = match next_run(&mut walker).await {
                Err(error) if error.kind() == io::ErrorKind::OutOfMemory => return Err(error),
                Err(error) => return unless_changed(order.next, error.to_string()),
                Ok(run) => run,
            };
            let intact = self.intact_bytes(&run, &mut order);
            if run.is_empty() || intact < run.len() {
                return unless_changed(
                    order.next,
                    format!("the batch at byte {} fails its checks", start + intact as u64),
                );
            }
            let bytes = run.len() as u64;
            drop(run);
            scrubber.read_bytes.set(scrubber.read_bytes.get() + bytes);
            scrubber.pay_for(bytes).await;
        }
        if order.next == end { Ok(None) } else { unless_changed(order.next, format!("it should end at offset {end}")) }
    }

    fn intact_bytes(&self, run: &[u8], order: &mut Order) -> usize {
        let (state, mut length) = (self.state.borrow(), 0);
        while let Ok(header) = batch::verify(&run[length..])
            && header.leader_epoch <= state.history.epochs.last()
            && order.take(&header, state.may_have_gap_at(header.base_offset))
        {
            length += header.size;
        }
        length
    }
}

/// A damaged length could claim the rest of the file, so a large batch is read only if another follows it.
async fn next_run(walker: &mut Walker) -> io::Result<Bytes> {
    let start = walker.position;
    if let Some(header) = walker.header().await?.filter(|header| header.size as u64 > LARGE_BYTES) {
        walker.skip(&header);
        let is_followed = walker.position == walker.end || walker.header().await?.is_some();
        walker.position = start;
        if !is_followed {
            return Ok(Bytes::new());
        }
    }
    walker.run(|_| true).await
}

/// The checksum covers neither offset nor epoch, so their order is checked too.
struct Order {
    next: Offset,
    epoch: LeaderEpoch,
    /// A log that began afresh may have begun inside a batch.
    is_first: bool,
}

impl Order {
    fn take(&mut self, header: &BatchHeader, may_follow_gap: bool) -> bool {
        let is_placed = match header.base_offset.cmp(&self.next) {
            std::cmp::Ordering::Less => self.is_first && header.next_offset() > self.next,
            std::cmp::Ordering::Equal => true,
            std::cmp::Ordering::Greater => may_follow_gap,
        };
        let follows = is_placed && header.leader_epoch >= self.epoch;
        if follows {
            *self = Self { next: header.next_offset(), epoch: header.leader_epoch, is_first: false };
        }
        follows
    }
}
