//! The producer's settings.

use std::time::Duration;

use millrace_wire::batch::{Compression, HEADER_BYTES, MAX_INFLATED_BYTES};
use millrace_wire::client::Acks;

use super::Partitioner;
use crate::Error;
use crate::config::bounded;

#[derive(Clone, Debug)]
pub struct ProducerConfig {
    pub acks: Acks,
    /// Numbers the batches, so that retries neither duplicate nor reorder and five can be in flight per partition.
    /// Without it, or with `Acks::None`, a partition has one in flight.
    pub idempotent: bool,
    pub compression: Compression,
    /// How long a batch that is not full waits for more records. It waits longer while its broker is busy.
    pub linger: Duration,
    /// The size before compression at which a batch is full. A larger record gets a batch to itself.
    pub batch_bytes: usize,
    /// The most bytes of unacknowledged records. Beyond it, `send` waits.
    pub memory_bytes: usize,
    /// How long a batch may take, from its first record to its acknowledgement, and how long `send` waits for memory.
    /// It begins again whenever a broker says that a quota holds the batch back.
    pub delivery_timeout: Duration,
    /// How long a broker may work on one request before it is tried again.
    pub request_timeout: Duration,
    pub partitioner: Partitioner,
    /// Asks the broker to create a topic that does not exist, which its own settings may forbid.
    pub create_topics: bool,
    /// Makes the producer send in transactions only. Connecting fences any other producer that has this id.
    pub transactional_id: Option<String>,
    /// The coordinator aborts a transaction that stays open longer.
    pub transaction_timeout: Duration,
}

impl Default for ProducerConfig {
    fn default() -> Self {
        Self {
            acks: Acks::All,
            idempotent: true,
            compression: Compression::None,
            linger: Duration::from_millis(1),
            batch_bytes: 512 << 10,
            memory_bytes: 64 << 20,
            delivery_timeout: Duration::from_secs(120),
            request_timeout: Duration::from_secs(10),
            partitioner: Partitioner::ByBatch,
            create_topics: true,
            transactional_id: None,
            transaction_timeout: Duration::from_secs(60),
        }
    }
}

impl ProducerConfig {
    /// The largest record that `send` takes. A topic's `max.message.bytes` is usually lower.
    pub fn max_record_bytes(&self) -> usize {
        self.memory_bytes.min(MAX_INFLATED_BYTES).saturating_sub(HEADER_BYTES)
    }

    pub(super) fn checked(mut self) -> Result<Self, Error> {
        self.delivery_timeout = bounded(self.delivery_timeout);
        self.request_timeout = bounded(self.request_timeout);
        self.idempotent &= self.acks != Acks::None;
        self.batch_bytes = self.batch_bytes.min(self.max_record_bytes());
        if self.memory_bytes < 1024 {
            Err(Error::Invalid(format!("memory_bytes is {}, and must be at least 1024", self.memory_bytes)))
        } else if self.linger >= self.delivery_timeout {
            Err(Error::Invalid("the linger must be shorter than the delivery timeout".into()))
        } else if self.request_timeout.is_zero() {
            Err(Error::Invalid("request_timeout must be above zero".into()))
        } else if self.transactional_id.as_deref() == Some("") {
            Err(Error::Invalid("a transactional id cannot be empty".into()))
        } else if self.transactional_id.is_some() && (self.acks != Acks::All || !self.idempotent) {
            Err(Error::Invalid("transactions need acks=all and idempotence".into()))
        } else {
            Ok(self)
        }
    }
}
