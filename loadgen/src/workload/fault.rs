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
    FreezeLeader,
    FreezeFollower,
    /// Cuts the broker's links, which takes a `--fault-cmd`.
    CutLeader,
    CutFollower,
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

impl FaultKind {
    /// None if it hits no broker.
    pub fn target(self) -> Option<Target> {
        Some(match self {
            Self::KillLeader | Self::FreezeLeader | Self::CutLeader => Target::Leader,
            Self::KillFollower | Self::FreezeFollower | Self::CutFollower => Target::Follower,
            Self::KillController => Target::Controller,
            Self::Restart | Self::KillCoordinator => Target::Any,
            Self::KillConsumer => return None,
        })
    }

    pub fn ends_broker(self) -> bool {
        matches!(
            self,
            Self::KillLeader | Self::KillFollower | Self::KillController | Self::KillCoordinator | Self::Restart
        )
    }

    pub fn is_cut(self) -> bool {
        matches!(self, Self::CutLeader | Self::CutFollower)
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
    /// Until the broker is restarted or thawed, or the consumer replaced.
    #[serde(rename = "length_s", with = "seconds")]
    pub length: Duration,
}

impl FromStr for Fault {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, times) = text.split_once('@').context("a fault is KIND@WHEN[+LENGTH], such as kill-leader@8s")?;
        let kind = super::choice(kind)?;
        let (at, length) = match times.split_once('+') {
            Some((at, length)) => (at, units::duration(length)?),
            None if kind == FaultKind::Restart => (times, Duration::ZERO),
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
