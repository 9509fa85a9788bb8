//! The coordinator of the groups in one partition of `__consumer_offsets`. `docs/groups.md` has the rules, and
//! [`crate::coordination`] says how it is driven.

mod coordinator;
mod join;
mod member;
mod membership;
mod offsets;
mod records;
mod staged;
mod sync;
#[cfg(test)]
mod tests;

use std::net::IpAddr;

use millrace_wire::group::*;
use millrace_wire::txn::TxnOffsetCommitRequest;
use millrace_wire::{ErrorCode, Offset, Refusal};

pub use self::coordinator::Coordinator;
use crate::config::GroupSettings;
pub use crate::coordination::{Answer, Now, Token, partition_for};
use crate::coordination::{Outbox, Topics};

/// Under `require_stable`, it stands in an `OffsetFetchResponse` for an offset that a transaction may yet replace.
pub const UNSTABLE: Offset = Offset(i64::MIN);

/// Each is about one group, and gets the response of the same name.
#[derive(Clone, Debug)]
pub enum Request {
    Join(JoinGroupRequest, Joiner),
    Sync(SyncGroupRequest),
    Heartbeat(HeartbeatRequest),
    Leave(LeaveGroupRequest),
    Commit(OffsetCommitRequest),
    /// It may reach a coordinator only while its transaction is known to include the coordinator's partition.
    Stage {
        request: TxnOffsetCommitRequest,
        /// The client leaves it to the broker to add that partition.
        adds: bool,
    },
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
            Self::Commit(_) | Self::Stage { .. } | Self::Fetch(_) | Self::Describe(_) | Self::Delete(_) => 0,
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
            | Self::Stage { request: TxnOffsetCommitRequest { member, .. }, .. }
            | Self::Commit(OffsetCommitRequest { member, .. }) => &member.group,
            Self::Leave(LeaveGroupRequest { group, .. })
            | Self::Fetch(OffsetFetchRequest { group, .. })
            | Self::DeleteOffsets(OffsetDeleteRequest { group, .. })
            | Self::Describe(group)
            | Self::Delete(group) => group,
        }
    }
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
