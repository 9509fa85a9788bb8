//! What the coordinators of groups and of transactions have in common.
//!
//! Each is a state machine for one partition of an internal topic, with no I/O and no clock. Its driver replays the
//! partition into it, then feeds it requests and the time, appends its batches in order, and passes on its answers.
//!
//! A change takes effect in memory at once, and any answer that could show it is held until its batch is committed.
//! Nothing is ever undone: a batch that the log refuses is offered again, and a coordinator whose leader epoch or lease
//! has ended is thrown away.

mod outbox;
mod records;

use std::time::Instant;

use millrace_wire::client::{ErrorResponse, Response};
use millrace_wire::{Refusal, TopicId};

pub use self::outbox::{Encoded, Outbox};
pub use self::records::{BadRecord, read_value, split_version};

/// Names a request until it is answered.
pub type Token = u64;
pub type Answer = Result<Response, Refusal>;

/// The id and the partition count of the topic that now has a name.
pub type Topics<'a> = &'a dyn Fn(&str) -> Option<(TopicId, usize)>;

#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    /// Since 1970, for what must outlast this coordinator.
    pub unix_ms: i64,
}

/// The response to a request that native clients do not make, and that has nothing to tell but its success.
pub fn done() -> Response {
    ErrorResponse::default().into()
}

/// The partition that holds a group or a transactional id. It comes from Java's hash of a string, as in Kafka.
pub fn partition_for(key: &str, partitions: usize) -> usize {
    let hash = key.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) as usize % partitions
}

/// `found` is what [`Topics`] gave.
pub fn has_partition(found: Option<(TopicId, usize)>, index: i32) -> bool {
    found.is_some_and(|(_, count)| usize::try_from(index).is_ok_and(|index| index < count))
}
