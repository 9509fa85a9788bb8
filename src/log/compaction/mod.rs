//! Compaction: each shard's cleaner rewrites sealed segments without the records that later ones supersede.
//!
//! Every replica compacts for itself. Offsets never change, and a crash at any point leaves each run of segments
//! either as it was or as it was to become. A failure before that choice costs only the pass.

mod keys;
mod pass;
mod plan;
mod sieve;
pub(super) mod swap;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_wire::PartitionId;
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::txn::TRANSACTIONS_TOPIC;

use super::partition::Partition;
use super::shard::Shard;
use super::{LogIdentity, now_ms};
use crate::config::Config;
use crate::runtime::{self, Notify, timeout};

/// Between rounds that find nothing to do.
const MIN_REST: Duration = Duration::from_millis(10);
const MAX_REST: Duration = Duration::from_secs(24 * 3600);
/// After a step the cleaner pauses for as long as the step took, up to this.
const MAX_PAUSE: Duration = Duration::from_millis(5);
const RETRY_AFTER: Duration = Duration::from_secs(300);

/// One shard's share of the broker's cleaner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CleanerSettings {
    pub enabled: bool,
    pub backoff: Duration,
    pub buffer_bytes: usize,
    pub bytes_per_second: Option<u64>,
    /// Works on another thread, with pauses. Without that, a run can be repeated exactly.
    pub gentle: bool,
}

impl CleanerSettings {
    pub fn new(config: &Config, shards: u16) -> Self {
        let shards = shards.max(1);
        Self {
            enabled: config.cleaner_enable,
            backoff: config.cleaner_backoff,
            buffer_bytes: config.cleaner_buffer_bytes / usize::from(shards),
            bytes_per_second: config.cleaner_bytes_per_second.map(|rate| rate / u64::from(shards)),
            gentle: true,
        }
    }
}

#[derive(Default)]
pub struct Cleaner {
    settings: Cell<CleanerSettings>,
    reconfigured: Notify,
}

impl Cleaner {
    pub fn configure(&self, settings: CleanerSettings) {
        if self.settings.replace(settings) != settings {
            self.reconfigured.notify();
        }
    }

    /// New settings end it early.
    async fn rest(&self, duration: Duration) {
        let _ = timeout(duration.min(MAX_REST), self.reconfigured.notified()).await;
    }

    /// Computes where the shard does not wait for it, and then gives way. `bytes` count against the rate.
    async fn step<T: Send + 'static>(&self, bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
        let started = Instant::now();
        if !self.settings.get().gentle {
            return Ok(work());
        }
        let outcome = runtime::unblock_gently(work).await?;
        runtime::sleep(started.elapsed().min(MAX_PAUSE)).await;
        self.throttle(bytes).await;
        Ok(outcome)
    }

    async fn throttle(&self, bytes: usize) {
        if let Some(rate) = self.settings.get().bytes_per_second {
            self.rest(Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64)).await;
        }
    }
}

impl Shard {
    /// In each round, every log that needs it gets one pass, the dirtiest first.
    pub async fn compact_logs(self: Rc<Self>) -> io::Result<()> {
        let (mut failed, mut last_roll) = (BTreeMap::<PartitionId, Instant>::new(), Instant::now());
        loop {
            self.check()?;
            let CleanerSettings { enabled, backoff, .. } = self.cleaner.settings.get();
            failed.retain(|_, when| when.elapsed() < RETRY_AFTER);
            let compacted = |log: &&Rc<Partition>| {
                enabled && log.state.borrow().settings.cleanup.compact && !failed.contains_key(&log.identity.partition)
            };
            let logs: Vec<_> = self.logs.borrow().values().filter(compacted).cloned().collect();
            let may_roll = last_roll.elapsed() >= backoff;
            if may_roll {
                last_roll = Instant::now();
            }
            let mut due = Vec::new();
            for log in logs {
                if may_roll {
                    log.roll_for_compaction().await?;
                }
                let plan = log.state.borrow().plan_compaction(now_ms());
                due.extend(plan.map(|plan| (plan.dirty_ratio, log)));
                runtime::yield_if_needed().await;
            }
            due.sort_by(|a, b| b.0.total_cmp(&a.0));

            let mut progressed = false;
            for (_, log) in due {
                match log.compact().await {
                    Ok(finished) => progressed |= finished,
                    Err(error) => {
                        self.check()?;
                        let LogIdentity { topic, partition, .. } = &log.identity;
                        let (index, seconds) = (partition.index, RETRY_AFTER.as_secs());
                        tracing::error!("cannot compact {topic}-{index}, and will try again in {seconds} s: {error}");
                        failed.insert(*partition, Instant::now());
                    }
                }
            }
            if !progressed {
                self.cleaner.rest(if enabled { backoff.max(MIN_REST) } else { MAX_REST }).await;
            }
        }
    }
}

impl Partition {
    /// Waits for the sealing, so that the same round can compact the segment.
    async fn roll_for_compaction(self: &Rc<Self>) -> io::Result<()> {
        let eager = self.identity.topic == OFFSETS_TOPIC || self.identity.topic == TRANSACTIONS_TOPIC;
        if !self.takes_changes() || !self.state.borrow().compaction_needs_roll(now_ms(), eager) {
            return Ok(());
        }
        self.state.borrow_mut().roll();
        self.schedule();
        let end = self.state.borrow().end().offset;
        self.shard.until(&self.changed, || !self.writing.get() || self.state.borrow().sealed_to >= end).await
    }
}
