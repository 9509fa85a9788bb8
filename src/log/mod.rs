//! The storage engine. `docs/storage.md` has the formats and the reasoning.
//!
//! [`recover`] runs once, before the shards. Each shard then owns a [`Store`], with a [`Log`] for each replica.
//!
//! An append is readable at once, and counts as stored when the log's durable offset has passed it. That offset moves
//! only over bytes that recovery would find, and never again after a write or sync has failed.

mod aborts;
mod boundaries;
mod bounds;
mod checkpoint;
mod compaction;
mod damage;
mod descriptors;
mod epochs;
mod index;
mod journal;
mod layout;
pub mod offline;
mod partition;
mod producers;
mod read;
mod recovery;
mod replica_file;
mod retention;
mod scrub;
mod segment;
mod shard;
mod state;
mod store;
mod tail;
#[cfg(test)]
mod tests;
mod truncate;
mod unstable;
mod wait;
mod walker;
mod writer;

use std::io;
use std::time::{Duration, SystemTime};

use millrace_wire::{Offset, PartitionId, Placement};
use serde::{Deserialize, Serialize};

use crate::runtime::{Chunk, process};
pub use aborts::Aborts;
pub use compaction::CleanerSettings;
pub use epochs::Epochs;
pub use partition::Log;
pub use producers::{ProducedBatch, ProducerEntry, Producers};
pub use recovery::{Recovered, RecoveredLog, clear_lossy, recover};
pub use store::Store;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogIdentity {
    pub partition: PartitionId,
    pub topic: String,
    pub placement: Placement,
}

/// The limits of one shard's store.
#[derive(Clone, Copy, Debug)]
pub struct StoreSettings {
    /// As given to [`recover`].
    pub shards: u16,
    pub cache_bytes: usize,
    /// For the indexes of sealed segments.
    pub index_cache_bytes: usize,
    pub open_files: usize,
    /// Of each of the journal's two files.
    pub journal_file_bytes: u64,
    /// How much a log grows between summaries, and so the most that recovery scans of it.
    pub summary_interval_bytes: u64,
    pub producer_expiry: Duration,
}

impl StoreSettings {
    pub fn new(shards: u16, cache_bytes: usize) -> Self {
        Self {
            shards,
            cache_bytes,
            index_cache_bytes: 64 << 20,
            // The rest is left to sockets and pipes.
            open_files: (process::descriptor_limit() / 4 / u64::from(shards.max(1))).clamp(8, 4096) as usize,
            journal_file_bytes: 32 << 20,
            summary_interval_bytes: 32 << 20,
            producer_expiry: Duration::from_secs(24 * 3600),
        }
    }
}

#[derive(Debug)]
pub enum LogEvent {
    /// The log's durable offset, durable start offset or cleaned offset has advanced.
    Durable(PartitionId),
    /// A truncation or restart is durable, and the log takes appends again.
    Truncated(PartitionId),
    /// Stored batches have turned out to be damaged.
    Damaged(PartitionId),
    /// A write or sync failed. The store writes nothing more, and the broker must stop.
    Failed(io::Error),
}

/// What retention and compaction have done since a store was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cleaning {
    /// Of the segments that were deleted because they lay below their log's start.
    pub deleted_bytes: u64,
    /// Of the segments that compaction has rewritten, as they were before.
    pub compacted_bytes: u64,
    /// How much smaller that made them.
    pub reclaimed_bytes: u64,
}

/// Whole batches, the first of which holds the offset asked for, or follows the gap that does.
#[derive(Clone, Debug)]
pub struct Read {
    pub chunks: Vec<Chunk>,
    pub bytes: usize,
    /// Where the next read starts.
    pub next_offset: Offset,
}

impl Read {
    fn empty(from: Offset) -> Self {
        Self { chunks: Vec::new(), bytes: 0, next_offset: from }
    }
}

/// The boundary between two batches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Mark {
    offset: Offset,
    /// Only differences mean anything, and only within a segment or among batches that were never compacted.
    bytes: u64,
}

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as i64)
}

fn elapsed(since_ms: i64, now_ms: i64) -> Duration {
    Duration::from_millis(now_ms.saturating_sub(since_ms).max(0) as u64)
}
