//! The settings of transactions.

use std::time::Duration;

use super::values::Values;
use super::{ConfigError, table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransactionSettings {
    pub partitions: i32,
    pub replication_factor: i16,
    pub min_isr: Option<usize>,
    pub segment_bytes: u64,
    pub max_timeout: Duration,
    pub id_expiration: Duration,
    pub expiration_check_interval: Duration,
}

impl TransactionSettings {
    /// `replicas` is the default for their topic.
    pub(super) fn resolve(values: &Values, replicas: i16) -> Result<Self, ConfigError> {
        Ok(Self {
            partitions: values.get(&table::TRANSACTION_PARTITIONS)?,
            replication_factor: values.get_or(&table::TRANSACTION_REPLICATION_FACTOR, Some(replicas))?,
            min_isr: values.given(&table::TRANSACTION_MIN_ISR)?,
            segment_bytes: values.get(&table::TRANSACTION_SEGMENT_BYTES)?,
            max_timeout: values.get(&table::TRANSACTION_MAX_TIMEOUT)?,
            id_expiration: values.get(&table::TRANSACTIONAL_ID_EXPIRATION)?,
            expiration_check_interval: values.get(&table::TRANSACTIONAL_ID_CHECK)?,
        })
    }
}
