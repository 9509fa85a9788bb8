//! The memory that one shard lets its clients hold, by the stage that a request is in.

use crate::config::{Config, Share};
use crate::runtime::Budget;

pub struct Budgets {
    /// Connections' full-sized buffers for small frames.
    pub staging: Budget,
    /// Frames, while they are read.
    pub arriving: Budget,
    /// The same for frames that would take too much of `arriving`.
    pub arriving_large: Budget,
    /// Produce requests, from when they have been read until they are stored and answered.
    pub unanswered: Budget,
    /// Other requests, until they are answered. They are apart so that a slow disk does not hold them up.
    pub working: Budget,
    /// What fetches copy from the disk, while they do.
    pub reading: Budget,
    /// Responses, until the socket has taken them.
    pub unsent: Budget,
    /// What Kafka clients' fetch sessions remember.
    pub sessions: Budget,
}

impl Budgets {
    pub fn new(config: &Config) -> Self {
        let budget = |share| Budget::new(config.memory.bytes(share));
        Self {
            staging: budget(Share::STAGING),
            arriving: budget(Share::ARRIVING),
            arriving_large: Budget::new(config.request_max_bytes),
            unanswered: Budget::new(config.client_memory_bytes),
            working: budget(Share::WORKING),
            reading: budget(Share::READING),
            unsent: budget(Share::UNSENT),
            sessions: budget(Share::SESSIONS),
        }
    }
}
