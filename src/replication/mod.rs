//! The replicas of one shard: who leads, what is committed, and what leaders and followers tell each other.
//!
//! [`Replicas`] is a state machine with no I/O and no clock. Its driver feeds it events through `handle_*`, acts on
//! [`Output`]s, and asks it for a stream's next message whenever that stream can take one, so that messages grow with
//! the load and never queue.
//!
//! A record is committed once it is durable on every member of the ISR, and the ISR is no smaller than its minimum.
//! Safety rests on leader epochs alone: a follower acknowledges only to the epoch that it last heard of, and cuts its
//! log only where that epoch's leader says that it diverges.

mod disk;
mod feed;
mod leadership;
mod memory_log;
mod produce;
mod replicas;
mod sequence;
mod source;
#[cfg(test)]
mod tests;
mod throttle;
mod transaction;
mod trim;
mod verification;

use std::time::Duration;

use bytes::Bytes;
use millrace_wire::peer::IsrProposal;
use millrace_wire::{BrokerId, LeaderEpoch, Offset, PartitionId, ProducerId, Refusal};

pub use self::feed::CatchUp;
pub use self::memory_log::MemoryLog;
pub use self::produce::{Append, Writer};
pub use self::replicas::Replicas;
pub use self::throttle::Throttle;
pub use self::transaction::{Ending, Guard};
pub use self::verification::Verification;
use crate::config::TopicSettings;
use crate::log::{Log, ProducerEntry, Read};

/// How often `Replicas::handle_tick` is due while `Replicas::wants_ticks`.
pub const TICK: Duration = Duration::from_millis(100);

/// What replication needs of a log. Its driver reports when an append is durable and when a truncation is done.
pub trait ReplicaLog {
    fn start_offset(&self) -> Offset;
    fn end_offset(&self) -> Offset;
    fn durable_offset(&self) -> Offset;
    fn high_watermark(&self) -> Offset;
    fn set_high_watermark(&mut self, offset: Offset);
    /// Every transaction that starts below this has a committed marker.
    fn last_stable_offset(&self) -> Offset;
    fn last_epoch(&self) -> LeaderEpoch;
    /// The largest epoch with batches that is not above `epoch`, and where it ends.
    fn end_of_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset);
    fn producer(&self, id: ProducerId) -> Option<ProducerEntry>;
    fn has_room_for_producer(&self, clock_ms: i64) -> bool;
    fn append(&mut self, batch: Bytes);
    fn truncate(&mut self, offset: Offset);
    /// Drops everything and goes on from `offset`. It ends as a truncation does.
    fn restart_at(&mut self, offset: Offset);
    fn is_damaged(&self) -> bool;
    /// Cuts the log somewhere before its damage. It ends as a truncation does.
    fn discard_damage(&mut self);
    /// The start that the retention settings call for.
    fn expired_below(&self, clock_ms: i64) -> Offset;
    fn advance_start(&mut self, offset: Offset);
    fn durable_start_offset(&self) -> Offset;
    /// Compaction has removed every record that one below this has superseded.
    fn cleaned_offset(&self) -> Offset;
    fn set_cleaned_everywhere(&mut self, offset: Offset);
    fn configure(&mut self, settings: TopicSettings);
    /// At least one batch from `from` on, or None if that takes a disk read.
    fn read_cached(&self, from: Offset, max_bytes: usize) -> Option<Read>;
}

/// One connection between a follower's shard and a leader's. Later connections have larger ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ProduceError {
    pub refusal: Refusal,
    /// The batch is in this log, and may yet be committed.
    pub maybe_written: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// The outcome of an `Append`: its base offset.
    Produced {
        token: u64,
        partition: PartitionId,
        result: Result<Offset, ProduceError>,
    },
    /// Ask the transaction's coordinator, and answer with `handle_verified`.
    Verify(Verification),
    /// A watermark, the last stable offset or the leader has changed, so waiting requests should look again.
    Readable(PartitionId),
    ProposeIsr(IsrProposal),
    /// Connect to a leader's shard, after a pause if the last connection failed. `handle_closed` reports a failure.
    Dial {
        stream: StreamId,
        broker: BrokerId,
        shard: u16,
        again: bool,
    },
    /// `poll_to_follower` or `poll_to_leader` may have something for this stream.
    Wake(StreamId),
    /// The stream is already forgotten.
    Close(StreamId),
    /// Read from disk, and answer with `handle_caught_up`, or with `handle_closed` on failure.
    CatchUp(CatchUp),
}

impl ReplicaLog for Log {
    fn start_offset(&self) -> Offset {
        Log::start_offset(self)
    }

    fn end_offset(&self) -> Offset {
        Log::end_offset(self)
    }

    fn durable_offset(&self) -> Offset {
        Log::durable_offset(self)
    }

    fn high_watermark(&self) -> Offset {
        Log::high_watermark(self)
    }

    fn set_high_watermark(&mut self, offset: Offset) {
        Log::set_high_watermark(self, offset);
    }

    fn last_stable_offset(&self) -> Offset {
        Log::last_stable_offset(self)
    }

    fn last_epoch(&self) -> LeaderEpoch {
        Log::last_epoch(self)
    }

    fn end_of_epoch(&self, epoch: LeaderEpoch) -> (LeaderEpoch, Offset) {
        Log::end_of_epoch(self, epoch)
    }

    fn has_room_for_producer(&self, clock_ms: i64) -> bool {
        Log::has_room_for_producer(self, clock_ms)
    }

    fn producer(&self, id: ProducerId) -> Option<ProducerEntry> {
        Log::producer(self, id)
    }

    fn append(&mut self, batch: Bytes) {
        Log::append(self, batch);
    }

    fn truncate(&mut self, offset: Offset) {
        Log::truncate(self, offset);
    }

    fn restart_at(&mut self, offset: Offset) {
        Log::restart_at(self, offset);
    }

    fn is_damaged(&self) -> bool {
        Log::is_damaged(self)
    }

    fn discard_damage(&mut self) {
        Log::discard_damage(self);
    }

    fn expired_below(&self, clock_ms: i64) -> Offset {
        Log::expired_below(self, clock_ms)
    }

    fn advance_start(&mut self, offset: Offset) {
        Log::advance_start(self, offset);
    }

    fn durable_start_offset(&self) -> Offset {
        Log::durable_start_offset(self)
    }

    fn cleaned_offset(&self) -> Offset {
        Log::cleaned_offset(self)
    }

    fn set_cleaned_everywhere(&mut self, offset: Offset) {
        Log::set_cleaned_everywhere(self, offset);
    }

    fn configure(&mut self, settings: TopicSettings) {
        Log::configure(self, settings);
    }

    fn read_cached(&self, from: Offset, max_bytes: usize) -> Option<Read> {
        Log::read_cached(self, from, Log::end_offset(self), max_bytes, true)
    }
}
