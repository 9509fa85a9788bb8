//! The settings that a topic can override.

use std::time::Duration;

use millrace_wire::{ErrorCode, Refusal, Setting};

/// When a replica counts a record as stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Once it is synced, which survives power loss.
    Fsync,
    /// Once its write has completed, which survives a killed process.
    Written,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicSettings {
    pub segment_bytes: u64,
    pub segment_age: Duration,
    pub index_interval_bytes: u32,
    pub max_message_bytes: usize,
    pub durability: Durability,
    /// None leaves it to `min_isr`.
    pub min_insync_replicas: Option<usize>,
}

impl Default for TopicSettings {
    fn default() -> Self {
        Self {
            segment_bytes: 1 << 30,
            segment_age: Duration::from_secs(7 * 24 * 3600),
            index_interval_bytes: 4096,
            max_message_bytes: 1_048_588,
            durability: Durability::Fsync,
            min_insync_replicas: None,
        }
    }
}

impl TopicSettings {
    /// The fewest in-sync replicas with which a partition of `replicas` commits.
    pub fn min_isr(&self, replicas: usize) -> usize {
        self.min_insync_replicas.unwrap_or(if replicas >= 3 { 2 } else { 1 }).min(replicas).max(1)
    }

    /// These settings with a topic's own on top.
    pub fn with(&self, settings: &[Setting]) -> Result<Self, Refusal> {
        let mut result = *self;
        for Setting { name, value } in settings {
            let bad = || ErrorCode::INVALID_CONFIG.because(format!("{name}={value} is not a valid topic setting"));
            match (name.as_str(), value.as_str()) {
                ("durability", "fsync") => result.durability = Durability::Fsync,
                ("durability", "written") => result.durability = Durability::Written,
                ("min.insync.replicas", _) => result.min_insync_replicas = Some(value.parse().map_err(|_| bad())?),
                _ => return Err(bad()),
            }
        }
        Ok(result)
    }
}
