//! Millrace's native client: a [`Producer`], a [`Consumer`] and an [`Admin`].
//!
//! Each needs a tokio runtime with I/O and time enabled, and a current-thread one is enough. Each follows the cluster's
//! metadata by itself, so a change of leader needs nothing from the caller. See `examples/` for whole programs.

mod admin;
mod cluster;
mod config;
mod connection;
mod consumer;
mod error;
mod group;
mod producer;
mod security;
mod trim;

pub use admin::{Admin, Logs, Owner, Transaction, plan};
pub use cluster::{Isolation, Position};
pub use config::ClientConfig;
pub use consumer::{Consumer, ConsumerConfig, ConsumerRecord, Event, Rebalance};
pub use error::{Error, SendError, TransactionError};
pub use group::{
    Assignor, Commit, Committed, Group, GroupConfig, GroupMember, GroupMetadata, OffsetReset, Offsets, Partitions,
    TopicPartition,
};
pub use millrace_wire as wire;
pub use millrace_wire::batch::{Compression, Headers};
pub use millrace_wire::client::Acks;
pub use millrace_wire::sasl::Mechanism;
pub use millrace_wire::{BrokerId, Endpoint, ErrorCode, NewTopic, Offset, Setting, TopicState};
pub use producer::{Delivered, Delivery, Partitioner, Producer, ProducerConfig, Record, partition_for_key};
pub use security::{Login, Security, Tls};

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The pause after the given number of failures in a row. It starts short, since most last only as long as an election.
fn backoff(failures: u32) -> Duration {
    Duration::from_millis((1 << failures.saturating_sub(1).min(6)).min(50))
}

fn millis(duration: Duration) -> u32 {
    duration.as_millis().try_into().unwrap_or(u32::MAX)
}

/// Only a caller's partitioner can panic under one of our locks, and it does so before anything has changed.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
