//! The settings that a topic can override.

use std::time::Duration;

use millrace_wire::batch::Rules;
use millrace_wire::{Refusal, Setting};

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

/// With neither, a log keeps everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cleanup {
    /// Whether `retention` and `retention_bytes` apply.
    pub delete: bool,
    pub compact: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicSettings {
    pub segment_bytes: u64,
    pub segment_age: Duration,
    pub index_interval_bytes: u32,
    pub max_message_bytes: usize,
    pub durability: Durability,
    /// None leaves it to `min_isr`.
    pub min_insync_replicas: Option<usize>,
    pub cleanup: Cleanup,
    /// None is for ever.
    pub retention: Option<Duration>,
    /// None is no limit.
    pub retention_bytes: Option<u64>,
    /// How long compaction keeps a tombstone.
    pub delete_retention: Duration,
    pub min_compaction_lag: Duration,
    pub max_compaction_lag: Duration,
    pub min_cleanable_dirty_ratio: f64,
    /// Whether the leader's clock replaces the producer's timestamps.
    pub log_append_time: bool,
    pub timestamp_before_max: Duration,
    pub timestamp_after_max: Duration,
    pub unclean_election: bool,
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

    /// What is asked of the records that arrive when the leader's clock reads `clock_ms`.
    pub fn rules(&self, clock_ms: i64) -> Rules {
        let [before, after] =
            [self.timestamp_before_max, self.timestamp_after_max].map(|limit| limit.as_millis() as i64);
        let timestamps = match self.log_append_time {
            true => Rules::default().timestamps,
            false => clock_ms.saturating_sub(before)..=clock_ms.saturating_add(after),
        };
        Rules { keys_required: self.cleanup.compact, timestamps }
    }

    /// These settings with a topic's own on top.
    pub fn with(&self, settings: &[Setting]) -> Result<Self, Refusal> {
        let values = Values::new(Scope::Topic, settings.iter().map(Entry::from).collect())?;
        Ok(Self::resolve(&values, Some(self))?)
    }

    /// What is not in `values` comes from `base`, or else from the table.
    pub(super) fn resolve(values: &Values, base: Option<&Self>) -> Result<Self, ConfigError> {
        macro_rules! get {
            ($key:ident, $field:ident) => {
                values.get_or(&table::$key, base.map(|base| base.$field))?
            };
        }
        // Only among the values given together, so that a new default cannot make a topic's own settings invalid.
        let lags = values.given(&table::MIN_COMPACTION_LAG)?.zip(values.given(&table::MAX_COMPACTION_LAG)?);
        if lags.is_some_and(|(min, max)| min > max) {
            return Err(ConfigError("min.compaction.lag.ms cannot be more than max.compaction.lag.ms".to_owned()));
        }
        let retention = values.get_or(&table::RETENTION_MINUTES, Some(get!(RETENTION_HOURS, retention)))?;
        Ok(Self {
            segment_bytes: get!(SEGMENT_BYTES, segment_bytes),
            segment_age: values.get_or(&table::ROLL_MS, Some(get!(ROLL_HOURS, segment_age)))?,
            index_interval_bytes: get!(INDEX_INTERVAL, index_interval_bytes),
            max_message_bytes: get!(MESSAGE_MAX_BYTES, max_message_bytes),
            durability: get!(DURABILITY, durability),
            min_insync_replicas: values.given(&table::MIN_ISR)?.or(base.and_then(|base| base.min_insync_replicas)),
            cleanup: get!(CLEANUP, cleanup),
            retention: values.get_or(&table::RETENTION_MS, Some(retention))?,
            retention_bytes: get!(RETENTION_BYTES, retention_bytes),
            delete_retention: get!(DELETE_RETENTION, delete_retention),
            min_compaction_lag: get!(MIN_COMPACTION_LAG, min_compaction_lag),
            max_compaction_lag: get!(MAX_COMPACTION_LAG, max_compaction_lag),
            min_cleanable_dirty_ratio: get!(MIN_DIRTY_RATIO, min_cleanable_dirty_ratio),
            log_append_time: get!(LOG_APPEND_TIME, log_append_time),
            timestamp_before_max: get!(TIMESTAMP_BEFORE_MAX, timestamp_before_max),
            timestamp_after_max: get!(TIMESTAMP_AFTER_MAX, timestamp_after_max),
            unclean_election: get!(UNCLEAN_ELECTION, unclean_election),
        })
    }
}
