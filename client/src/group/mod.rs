//! Consumer groups: a member's dealings with its coordinator, the assignors, and the calls that manage groups.
//!
//! `member` decides and does no I/O. `driver` runs it on a thread of its own, so that heartbeats go on whatever the
//! application does with its threads. The consumer sends it `Order`s and takes its `News`.

mod admin;
mod assignor;
mod commits;
mod coordinator;
mod driver;
mod interest;
mod member;
mod partitions;
mod round;

use std::time::Duration;

pub use admin::{Group, GroupMember};
pub use assignor::Assignor;
pub use commits::Commit;
pub(crate) use commits::CommitOrder;
pub use coordinator::GroupMetadata;
pub(crate) use driver::Link;
pub(crate) use interest::Topics;
pub(crate) use member::{News, Order};
pub use partitions::{Committed, Offsets, Partitions, TopicPartition};
pub(crate) use partitions::{Progress, check_offsets};

use crate::Error;

/// Where to read when a partition has no committed offset, or the position is no longer in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OffsetReset {
    Earliest,
    #[default]
    Latest,
    /// Report an error instead. So does a truncation, which the others follow to where the log was cut.
    None,
}

/// A consumer's place in a group. The defaults are those of Kafka's Java client.
#[derive(Clone, Debug)]
pub struct GroupConfig {
    pub id: String,
    /// Makes a static member, which keeps its partitions if it is back within the session timeout.
    pub instance_id: Option<String>,
    /// Names the member in a description of the group.
    pub client_id: String,
    /// The preferred one first. Rebalances are cooperative only if `CooperativeSticky` is the only one.
    pub assignors: Vec<Assignor>,
    /// How often to commit the positions. None leaves it to the application.
    pub auto_commit: Option<Duration>,
    pub offset_reset: OffsetReset,
    /// How long the coordinator waits for a heartbeat before it gives the partitions to others.
    pub session_timeout: Duration,
    /// Also how long it may take to hear of a rebalance.
    pub heartbeat_interval: Duration,
    /// How long the application may go without asking for a record before the member gives up its partitions.
    pub max_poll_interval: Duration,
}

impl GroupConfig {
    pub fn new(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            instance_id: None,
            client_id: "millrace".into(),
            assignors: vec![Assignor::Range, Assignor::CooperativeSticky],
            auto_commit: Some(Duration::from_secs(5)),
            offset_reset: OffsetReset::default(),
            session_timeout: Duration::from_secs(45),
            heartbeat_interval: Duration::from_secs(3),
            max_poll_interval: Duration::from_secs(300),
        }
    }

    /// Refuses what cannot work, and brings the times within what the protocol can carry.
    pub(crate) fn checked(mut self) -> Result<Self, Error> {
        let (shortest, longest) = (Duration::from_millis(1), Duration::from_millis(i32::MAX as u64));
        let times = [&mut self.session_timeout, &mut self.heartbeat_interval, &mut self.max_poll_interval];
        times.into_iter().chain(&mut self.auto_commit).for_each(|time| *time = (*time).clamp(shortest, longest));
        let require = |holds: bool, fault: &str| if holds { Ok(()) } else { Err(Error::Invalid(fault.into())) };
        require(!self.id.is_empty(), "a group's id cannot be empty")?;
        require(self.instance_id.as_deref() != Some(""), "an instance id cannot be empty")?;
        require(!self.assignors.is_empty(), "a group needs at least one assignor")?;
        let is_in_time = self.heartbeat_interval < self.session_timeout;
        require(is_in_time, "the heartbeat interval must be shorter than the session timeout")?;
        Ok(self)
    }

    fn is_cooperative(&self) -> bool {
        self.assignors.iter().all(|&assignor| assignor == Assignor::CooperativeSticky)
    }
}
