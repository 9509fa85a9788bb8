//! Where a local cluster's data goes, and when there is too much of it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::host;
use crate::units::show_bytes;

/// A directory that this run made, and removes when it is dropped.
pub(super) struct Scratch {
    pub path: PathBuf,
    pub keep: bool,
}

impl Scratch {
    pub fn create(parent: Option<&Path>, name: &str, keep: bool) -> Result<Self> {
        let parent = parent.map_or_else(default_parent, |parent| Ok(parent.to_owned()))?;
        let path = parent.join(name);
        let made = std::fs::create_dir_all(&parent).and_then(|()| std::fs::create_dir(&path));
        made.with_context(|| format!("cannot make {}. Choose another place with --dir", path.display()))?;
        Ok(Self { path, keep })
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if !self.keep
            && let Err(error) = std::fs::remove_dir_all(&self.path)
        {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

fn default_parent() -> Result<PathBuf> {
    let is_usable = |dir: &PathBuf| {
        rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok()
            && host::filesystem(dir).is_ok_and(|filesystem| !filesystem.is_memory())
    };
    let found = [std::env::temp_dir(), "/var/tmp".into(), ".".into()].into_iter().find(is_usable);
    found.context("the temporary and current directories are in memory or read-only. Name one on a disk with --dir")
}

/// Keeps a run within half of the space that was free when it began, and within the user's limit.
pub(super) struct Guard {
    pub free_at_start: u64,
    pub limit: Option<u64>,
}

/// How long the load may go on between two looks at the disk, with room to spare.
const REACTION: Duration = Duration::from_millis(500);
/// Brokers allocate ahead of their writes, in steps that grow with the log.
const PREALLOCATION: f64 = 1.05;

impl Guard {
    fn budget(&self) -> u64 {
        self.limit.unwrap_or(u64::MAX).min(self.free_at_start / 2)
    }

    /// A warning, if storing at this rate will use up the budget within `duration`.
    pub fn forecast(&self, bytes_per_s: f64, duration: Duration) -> Option<String> {
        let (needed, budget) = (bytes_per_s * duration.as_secs_f64(), self.budget());
        (needed > budget as f64).then(|| {
            format!(
                "this run would store about {}, and may use {}: it will stop after about {:.0} s",
                show_bytes(needed as u64),
                show_bytes(budget),
                budget as f64 / bytes_per_s
            )
        })
    }

    /// Why to stop now. Both counts are for all replicas: `sent` includes what is `in_flight`.
    pub fn verdict(&self, free_now: u64, sent: u64, in_flight: u64, bytes_per_s: f64) -> Option<String> {
        let coming = (bytes_per_s * REACTION.as_secs_f64()) as u64;
        if let Some(limit) = self.limit.filter(|&limit| sent + coming >= limit) {
            return Some(format!("its data was about to exceed --max-disk ({})", show_bytes(limit)));
        }
        let used = self.free_at_start.saturating_sub(free_now) + in_flight + coming;
        (used as f64 * PREALLOCATION >= (self.free_at_start / 2) as f64)
            .then(|| format!("it was about to use half of the {} that was free", show_bytes(self.free_at_start)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1_000_000_000;

    #[test]
    fn a_fast_run_stops_before_half_with_what_is_in_flight_counted() {
        let guard = Guard { free_at_start: 40 * GB, limit: None };
        let (step, in_flight) = (GB / 5, GB / 4);
        let stops = |used: &u64| guard.verdict(40 * GB - used, used + in_flight, in_flight, 2e9).is_some();
        let used = (0..).map(|tick| tick * step).find(stops).unwrap();
        assert!(used > 16 * GB && used + step + in_flight < 20 * GB, "{used}");
    }

    #[test]
    fn a_run_that_cannot_fit_is_told_how_long_it_has() {
        let guard = Guard { free_at_start: 40 * GB, limit: None };
        assert_eq!(guard.forecast(6e7, Duration::from_secs(60)), None);
        let warning = guard.forecast(1e9, Duration::from_secs(60)).unwrap();
        assert!(warning.contains("60.00 GB") && warning.contains("after about 20 s"), "{warning}");
    }
}
