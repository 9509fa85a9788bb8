//! The settings that a topic can override.

use std::time::Duration;

use millrace_wire::{ErrorCode, Refusal, Setting};

use super::values::{Entry, Scope, Values};
use super::{Config, ConfigError, table};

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
        Config::default().topic_defaults
    }
}

impl TopicSettings {
    /// The fewest in-sync replicas with which a partition of `replicas` commits.
    pub fn min_isr(&self, replicas: usize) -> usize {
        self.min_insync_replicas.unwrap_or(if replicas >= 3 { 2 } else { 1 }).min(replicas).max(1)
    }

    /// These settings with a topic's own on top.
    pub fn with(&self, settings: &[Setting]) -> Result<Self, Refusal> {
        let entry = |Setting { name, value }: &Setting| Entry { name: name.clone(), value: value.clone(), place: None };
        Values::new(Scope::Topic, settings.iter().map(entry).collect())
            .and_then(|values| Self::resolve(&values, Some(self)))
            .map_err(|error| ErrorCode::INVALID_CONFIG.because(error.to_string()))
    }

    /// What is not in `values` comes from `base`, or else from the table.
    pub(super) fn resolve(values: &Values, base: Option<&Self>) -> Result<Self, ConfigError> {
        let roll_hours = values.get_or(&table::ROLL_HOURS, base.map(|base| base.segment_age))?;
        Ok(Self {
            segment_bytes: values.get_or(&table::SEGMENT_BYTES, base.map(|base| base.segment_bytes))?,
            segment_age: values.get_or(&table::ROLL_MS, Some(roll_hours))?,
            index_interval_bytes: values.get_or(&table::INDEX_INTERVAL, base.map(|base| base.index_interval_bytes))?,
            max_message_bytes: values.get_or(&table::MESSAGE_MAX_BYTES, base.map(|base| base.max_message_bytes))?,
            durability: values.get_or(&table::DURABILITY, base.map(|base| base.durability))?,
            min_insync_replicas: values.given(&table::MIN_ISR)?.or(base.and_then(|base| base.min_insync_replicas)),
        })
    }
}
