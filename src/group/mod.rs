//! The coordinator of the groups in one partition of `__consumer_offsets`. `docs/groups.md` has the rules.
//!
//! [`Coordinator`] is a state machine with no I/O and no clock. Its driver replays the partition into it, then feeds it
//! requests and the time, appends its batches one after another, and passes on its answers.
//!
//! A change takes effect in memory at once, and any answer that could show it is held until its batch is committed.
//! Nothing is ever undone: a batch that the log refuses is offered again, and a coordinator whose leader epoch or lease
//! has ended is thrown away.

mod coordinator;
mod join;
mod member;
mod membership;
mod offsets;
mod outbox;
mod records;
mod sync;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Instant;

use millrace_wire::client::Response;
use millrace_wire::group::*;
use millrace_wire::{ErrorCode, Refusal, TopicId};

pub use self::coordinator::Coordinator;
use self::outbox::Outbox;
pub use self::records::BadRecord;
use crate::config::GroupSettings;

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

/// Each is about one group, and gets the response of the same name.
#[derive(Clone, Debug)]
pub enum Request {
    Join(JoinGroupRequest, Joiner),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    Leave(LeaveGroupRequest),
    Commit(OffsetCommitRequest),
    Fetch(OffsetFetchRequest),
    DeleteOffsets(OffsetDeleteRequest),
    Describe(String),
    Delete(String),
}

/// What the broker knows of a client that joins.
#[derive(Clone, Debug)]
pub struct Joiner {
    pub address: IpAddr,
    /// It understands `member_id_required`.
    pub takes_member_id: bool,
    /// It understands `skip_assignment`.
    pub can_skip_assignment: bool,
}

impl Request {
    pub fn check_group_id(&self) -> Result<(), Refusal> {
        /// The longest string that a record can hold.
        const MOST: usize = i16::MAX as usize;
        // Kafka's older clients keep offsets under the empty id.
        let least = match self {
            Self::Commit(_) | Self::Fetch(_) | Self::Describe(_) | Self::Delete(_) => 0,
            _ => 1,
        };
        if !(least..=MOST).contains(&self.group().len()) {
            return Err(ErrorCode::INVALID_GROUP_ID.because(format!("a group id has 1 to {MOST} bytes")));
        }
        Ok(())
    }

    pub fn group(&self) -> &str {
        match self {
            Self::Join(JoinGroupRequest { member, .. }, _)
            | Self::Sync(SyncGroupRequest { member, .. })
            | Self::Heartbeat(HeartbeatRequest { member })
            | Self::Commit(OffsetCommitRequest { member, .. }) => &member.group,
            Self::Leave(LeaveGroupRequest { group, .. })
            | Self::Fetch(OffsetFetchRequest { group, .. })
            | Self::DeleteOffsets(OffsetDeleteRequest { group, .. })
            | Self::Describe(group)
            | Self::Delete(group) => group,
        }
    }
}

/// The partition that holds a group. It comes from Java's hash of a string, as in Kafka.
pub fn partition_for(group: &str, partitions: usize) -> usize {
    let hash = group.encode_utf16().fold(0i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) as usize % partitions
}

/// What a group may use while it handles one event.
struct Turn<'a> {
    group: &'a str,
    now: Now,
    settings: &'a GroupSettings,
    outbox: &'a mut Outbox,
    random: &'a mut fastrand::Rng,
    /// Memory is short, so nothing may grow.
    is_full: bool,
}

impl Turn<'_> {
    fn check_growth(&self, bytes_before: usize, bytes_after: usize) -> Result<(), Refusal> {
        if self.is_full && bytes_after > bytes_before {
            let cause = "this coordinator has no memory for more members or offsets: delete the groups that are unused";
            return Err(millrace_wire::ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause));
        }
        Ok(())
    }
}
