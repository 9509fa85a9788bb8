//! An entry of the fault schedule.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::units::{self, seconds};

/// Twice the default session timeout, so that a freeze causes a failover.
const DEFAULT_LENGTH: Duration = Duration::from_secs(3);
/// Likewise, well over the 5 s that a broker waits for a write.
const DEFAULT_STALL: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    KillLeader,
    KillFollower,
    KillController,
    /// Of the first group.
    KillCoordinator,
    /// A member of the first group.
    KillConsumer,
    /// The coordinator of the first producer's transactions, after a decision to commit and before its markers.
    KillMidCommit,
    /// Every broker at once.
    KillAll,
    FreezeLeader,
    FreezeFollower,
    /// Cuts the broker's links to the others.
    CutLeader,
    CutFollower,
    /// Cuts only the link between a follower and one of its leaders.
    CutLink,
    /// Kills the broker and removes its data.
    WipeLeader,
    WipeFollower,
    /// The broker's disk finishes nothing.
    StallLeader,
    StallFollower,
    /// Stops a broker cleanly and starts it again. Each one takes the next broker, so a series is a rolling restart.
    Restart,
}

/// The role for which a victim is chosen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Leader,
    Follower,
    Controller,
    Any,
}

/// What is done to a victim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Kill,
    Stop,
    Freeze,
    Cut,
    Wipe,
    Stall,
}

impl FaultKind {
    /// None if it hits no broker.
    pub fn target(self) -> Option<Target> {
        Some(match self {
            Self::KillLeader | Self::FreezeLeader | Self::CutLeader | Self::WipeLeader | Self::StallLeader => {
                Target::Leader
            }
            Self::KillFollower
            | Self::FreezeFollower
            | Self::CutFollower
            | Self::CutLink
            | Self::WipeFollower
            | Self::StallFollower => Target::Follower,
            Self::KillController => Target::Controller,
            Self::Restart | Self::KillCoordinator | Self::KillMidCommit | Self::KillAll => Target::Any,
            Self::KillConsumer => return None,
        })
    }

    pub fn harm(self) -> Harm {
        match self {
            Self::KillLeader
            | Self::KillFollower
            | Self::KillController
            | Self::KillCoordinator
            | Self::KillConsumer
            | Self::KillMidCommit
            | Self::KillAll => Harm::Kill,
            Self::Restart => Harm::Stop,
            Self::FreezeLeader | Self::FreezeFollower => Harm::Freeze,
            Self::CutLeader | Self::CutFollower | Self::CutLink => Harm::Cut,
            Self::WipeLeader | Self::WipeFollower => Harm::Wipe,
            Self::StallLeader | Self::StallFollower => Harm::Stall,
        }
    }

    pub fn ends_broker(self) -> bool {
        self.target().is_some() && matches!(self.harm(), Harm::Kill | Harm::Stop | Harm::Wipe)
    }

    /// It begins on a whole cluster, and no other fault begins until that is whole again.
    pub fn goes_alone(self) -> bool {
        self == Self::KillAll || self.harm() == Harm::Wipe
    }

    pub fn needs_groups(self) -> bool {
        matches!(self, Self::KillConsumer | Self::KillCoordinator)
    }

    /// A `--fault-cmd` is not offered these.
    pub fn needs_local_cluster(self) -> bool {
        matches!(self, Self::KillAll | Self::CutLink | Self::KillMidCommit)
            || matches!(self.harm(), Harm::Wipe | Harm::Stall)
    }

    /// Of a local cluster. With fewer than three there is one voter, whose disk holds the only quorum.
    pub fn fewest_brokers(self) -> usize {
        match self.harm() {
            Harm::Wipe => 3,
            Harm::Cut => 2,
            _ => 1,
        }
    }
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&super::name_of(self))
    }
}

/// Written `KIND@WHEN` or `KIND@WHEN+LENGTH`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    /// From the end of the warm-up.
    #[serde(rename = "at_s", with = "seconds")]
    pub at: Duration,
    /// Until it is healed.
    #[serde(rename = "length_s", with = "seconds")]
    pub length: Duration,
}

impl Fault {
    pub fn end(&self) -> Duration {
        self.at + self.length
    }

    /// How many of the faults before it in its schedule must be over, with the cluster recovered, before it begins.
    /// Those that were drawn apart stay apart, however slow a recovery is.
    pub(crate) fn predecessors(&self, before: &[Self], is_drawn: bool) -> usize {
        let must_be_over =
            |other: &Self| self.kind.goes_alone() || other.kind.goes_alone() || is_drawn && other.end() < self.at;
        before.iter().rposition(must_be_over).map_or(0, |last| last + 1)
    }
}

impl FromStr for Fault {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, times) = text.split_once('@').context("a fault is KIND@WHEN[+LENGTH], such as kill-leader@8s")?;
        let kind: FaultKind = super::choice(kind)?;
        let (at, length) = match times.split_once('+') {
            Some((at, length)) => (at, units::duration(length)?),
            None if kind == FaultKind::Restart => (times, Duration::ZERO),
            None if kind.harm() == Harm::Stall => (times, DEFAULT_STALL),
            None => (times, DEFAULT_LENGTH),
        };
        Ok(Self { kind, at: units::duration(at)?, length })
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{:?}+{:?}", self.kind, self.at, self.length)
    }
}
