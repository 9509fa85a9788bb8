//! The memory that one shard lets its clients hold, by the stage that a request is in.

use std::cell::Cell;

use crate::config::{Config, Share};
use crate::runtime::{Budget, process};

pub struct Budgets {
    /// Connections' full-sized buffers.
    pub buffers: Budget,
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
    pipe_bytes: Cell<usize>,
}

impl Budgets {
    pub fn new(config: &Config) -> Self {
        let budget = |share| Budget::new(config.memory.bytes(share));
        Self {
            buffers: budget(Share::BUFFERS),
            arriving: budget(Share::ARRIVING),
            arriving_large: Budget::new(config.request_max_bytes),
            unanswered: Budget::new(config.client_memory_bytes),
            working: budget(Share::WORKING),
            reading: budget(Share::READING),
            unsent: budget(Share::UNSENT),
            sessions: budget(Share::SESSIONS),
            pipe_bytes: Cell::new(0),
        }
    }

    /// What a response that splices is charged, so that `unsent` also keeps pipes to an eighth of the descriptors.
    pub fn pipe_bytes(&self) -> usize {
        self.pipe_bytes.get()
    }

    /// For each new connection, because the limit on descriptors can be changed from outside.
    pub fn weigh_pipes(&self, shards: u16) {
        let pipes = process::descriptor_limit() / 8 / 2 / u64::from(shards);
        self.pipe_bytes.set(self.unsent.limit() / pipes.max(1) as usize);
    }
}
