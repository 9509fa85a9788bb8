//! A broker's settings, and those that a topic can override.

mod topic;

use std::path::PathBuf;
use std::time::Duration;

use millrace_wire::{BrokerId, Endpoint};

pub use topic::{Durability, TopicSettings};

/// One broker's settings, checked and with every default filled in. `docs/configuration.md` describes them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub broker_id: BrokerId,
    /// Where clients are accepted. An empty host is every interface.
    pub listener: Endpoint,
    /// The address that clients are told.
    pub advertised: Endpoint,
    /// Where other brokers are accepted.
    pub peer_listener: Endpoint,
    /// Sorted by id, and never empty.
    pub voters: Vec<(BrokerId, Endpoint)>,
    pub rack: Option<String>,
    pub log_dir: PathBuf,
    /// Equal to `log_dir` unless it was moved.
    pub metadata_log_dir: PathBuf,
    /// None is one for each core.
    pub shards: Option<u16>,
    pub cpus: Cpus,
    pub session_timeout: Duration,
    pub replica_lag_max: Duration,
    pub num_partitions: i32,
    pub default_replication_factor: i16,
    pub auto_create_topics: bool,
    pub delete_topic_enable: bool,
    pub request_max_bytes: usize,
    /// For each shard: client requests that have been read and not yet answered.
    pub client_memory_bytes: usize,
    /// For each shard: batches from leaders that are not yet on disk.
    pub peer_memory_bytes: usize,
    /// For each shard: the tail cache.
    pub cache_bytes: usize,
    pub topic_defaults: TopicSettings,
}

/// Where shards run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cpus {
    /// Pinned to the cores that the process may use.
    Auto,
    Unpinned,
    /// Pinned to these, in order.
    List(Vec<usize>),
}

/// A cluster of one.
impl Default for Config {
    fn default() -> Self {
        let loopback = |port| Endpoint { host: "127.0.0.1".to_owned(), port };
        Self {
            broker_id: BrokerId(0),
            listener: loopback(9092),
            advertised: loopback(9092),
            peer_listener: loopback(9093),
            voters: vec![(BrokerId(0), loopback(9093))],
            rack: None,
            log_dir: "data".into(),
            metadata_log_dir: "data".into(),
            shards: None,
            cpus: Cpus::Auto,
            session_timeout: Duration::from_millis(1500),
            replica_lag_max: Duration::from_millis(5000),
            num_partitions: 1,
            default_replication_factor: 1,
            auto_create_topics: true,
            delete_topic_enable: false,
            request_max_bytes: 100 << 20,
            client_memory_bytes: 64 << 20,
            peer_memory_bytes: 64 << 20,
            cache_bytes: 128 << 20,
            topic_defaults: TopicSettings::default(),
        }
    }
}
