//! The settings of consumer groups and their committed offsets.

use std::time::Duration;

use super::values::Values;
use super::{ConfigError, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupSettings {
    pub offsets_partitions: i32,
    pub offsets_replication_factor: i16,
    pub offsets_segment_bytes: u64,
    pub offsets_retention: Duration,
    pub offsets_retention_check_interval: Duration,
    pub commit_timeout: Duration,
    pub metadata_max_bytes: usize,
    pub min_session_timeout: Duration,
    pub max_session_timeout: Duration,
    pub initial_rebalance_delay: Duration,
    pub max_size: usize,
}

impl GroupSettings {
    /// `replicas` is the default for the offsets topic.
    pub(super) fn resolve(values: &Values, replicas: i16) -> Result<Self, ConfigError> {
        let settings = Self {
            offsets_partitions: values.get(&table::OFFSETS_PARTITIONS)?,
            offsets_replication_factor: values.get_or(&table::OFFSETS_REPLICATION_FACTOR, Some(replicas))?,
            offsets_segment_bytes: values.get(&table::OFFSETS_SEGMENT_BYTES)?,
            offsets_retention: values.get(&table::OFFSETS_RETENTION)?,
            offsets_retention_check_interval: values.get(&table::OFFSETS_RETENTION_CHECK)?,
            commit_timeout: values.get(&table::OFFSETS_COMMIT_TIMEOUT)?,
            metadata_max_bytes: values.get(&table::OFFSET_METADATA_MAX_BYTES)?,
            min_session_timeout: values.get(&table::GROUP_MIN_SESSION)?,
            max_session_timeout: values.get(&table::GROUP_MAX_SESSION)?,
            initial_rebalance_delay: values.get(&table::GROUP_INITIAL_DELAY)?,
            max_size: values.get(&table::GROUP_MAX_SIZE)?,
        };
        if settings.min_session_timeout > settings.max_session_timeout {
            return Err(ConfigError(
                "group.min.session.timeout.ms cannot be more than group.max.session.timeout.ms".to_owned(),
            ));
        }
        Ok(settings)
    }
}
