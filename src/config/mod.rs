//! A broker's settings, and those that a topic can override.

mod access;
mod describe;
mod environment;
mod foreign;
mod groups;
mod listeners;
mod live;
mod memory;
mod peers;
mod properties;
mod security;
mod table;
#[cfg(test)]
mod tests;
mod topic;
mod transactions;
mod value;
mod values;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use millrace_wire::{BrokerId, Endpoint, ErrorCode, Refusal};

pub use access::{AccessSettings, read_password};
pub use describe::{Described, Layer, Source};
pub use environment::Environment;
pub use groups::GroupSettings;
pub use listeners::Listener;
pub use live::{Alteration, Operation, alter};
pub use memory::{Memory, Share};
use peers::Peers;
pub use properties::read_file;
pub use security::{Sasl, Security, Tls, TlsVersion};
pub use topic::{Cleanup, Durability, TopicSettings};
pub use transactions::TransactionSettings;
use values::{Scope, Values};

/// Names the setting, where it was given, and what to do about it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

impl From<ConfigError> for Refusal {
    fn from(error: ConfigError) -> Self {
        ErrorCode::INVALID_CONFIG.because(error.0)
    }
}

/// One broker's settings, checked and with every default filled in. `docs/configuration.md` describes them.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub broker_id: BrokerId,
    /// Where clients are accepted. Never empty.
    pub listeners: Vec<Listener>,
    /// Where other brokers are accepted. The port is 0, for any, in a cluster of one that nobody can join.
    pub peer_listener: Endpoint,
    /// Where they dial it, if `advertised.listeners` says.
    pub peer_alias: Option<Endpoint>,
    pub security: Security,
    /// Sorted by id. Empty if the broker joins through `bootstrap_servers`.
    pub voters: Vec<(BrokerId, Endpoint)>,
    /// Peer addresses through which a running cluster is joined. The broker's own is left out.
    pub bootstrap_servers: Vec<Endpoint>,
    /// False for a broker that only votes.
    pub holds_partitions: bool,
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
    pub max_connections: usize,
    pub memory: Memory,
    pub request_max_bytes: usize,
    /// For each shard: client requests that have been read and not yet answered.
    pub client_memory_bytes: usize,
    /// For each shard: the tail cache.
    pub cache_bytes: usize,
    pub auto_leader_rebalance: bool,
    pub leader_imbalance_check_interval: Duration,
    pub controlled_shutdown: bool,
    /// Bytes a second sent to the replicas that reassignments are adding.
    pub leader_throttled_rate: Option<u64>,
    /// Bytes a second that such replicas fetch.
    pub follower_throttled_rate: Option<u64>,
    pub retention_check_interval: Duration,
    pub cleaner_enable: bool,
    pub cleaner_backoff: Duration,
    /// For the whole broker.
    pub cleaner_buffer_bytes: usize,
    /// For the whole broker. None is no limit.
    pub cleaner_bytes_per_second: Option<u64>,
    /// For the whole broker. Zero is no scrub.
    pub scrub_bytes_per_second: u64,
    pub min_free_bytes: u64,
    pub metrics_listener: Option<Endpoint>,
    pub metrics_max_group_series: usize,
    pub disk_fault_file: Option<PathBuf>,
    pub access: AccessSettings,
    pub groups: GroupSettings,
    pub transactions: TransactionSettings,
    pub transaction_fault_file: Option<PathBuf>,
    pub topic_defaults: TopicSettings,
    /// The settings that were given in each place, as they were written. The first place wins.
    pub given: Vec<(Source, Texts)>,
    /// One for each of Kafka's settings that was given and is ignored.
    pub warnings: Vec<String>,
}

/// Values by the name of their setting.
pub type Texts = BTreeMap<&'static str, String>;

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
        Self::load(None, &[]).expect("the table's defaults are valid")
    }
}

impl Config {
    pub fn load(file: Option<&Path>, overrides: &[String]) -> Result<Self, ConfigError> {
        Self::load_with(file, Environment::default(), overrides)
    }

    /// Reads a properties file, then the environment, then `key=value` overrides. The last value of a setting wins.
    pub fn load_with(file: Option<&Path>, environment: Environment, overrides: &[String]) -> Result<Self, ConfigError> {
        let mut entries = file.map(properties::read).transpose()?.unwrap_or_default();
        entries.extend(environment.into_entries());
        for text in overrides {
            entries.push(properties::parse_override(text)?);
        }
        Self::resolve(&Values::new(Scope::Broker, entries)?)
    }

    /// The bytes a second that this broker may send to replicas that are being added. Only leaders enforce a limit.
    pub fn throttled_rate(&self) -> Option<u64> {
        self.leader_throttled_rate.into_iter().chain(self.follower_throttled_rate).min()
    }

    /// The address that other brokers dial.
    pub fn peer_advertised(&self) -> Endpoint {
        match self.voters.iter().find(|(id, _)| *id == self.broker_id) {
            Some((_, endpoint)) => endpoint.clone(),
            None => reachable(self.peer_alias.as_ref().unwrap_or(&self.peer_listener), || {
                self.listeners[0].advertised.host.clone()
            }),
        }
    }

    fn resolve(values: &Values) -> Result<Self, ConfigError> {
        let broker_id = values.get(&table::BROKER_ID)?;
        let (listeners, for_peers) = listeners::resolve(values)?;
        let security = Security::resolve(values, &listeners, for_peers.as_ref())?;
        let Peers { listener: peer_listener, alias: peer_alias, voters, bootstrap_servers, replicas } =
            Peers::resolve(values, broker_id, for_peers, &listeners[0].advertised)?;
        if listeners.iter().any(|listener| listeners::share_a_port(&listener.address, &peer_listener)) {
            return Err(ConfigError(format!(
                "listeners and this broker's peer address both use port {}: give controller.quorum.voters or \
                 peer.listener a port of its own",
                peer_listener.port
            )));
        }
        let log_dir = values.get(&table::LOG_DIRS)?;
        let mut config = Self {
            broker_id,
            listeners,
            peer_listener,
            peer_alias,
            security,
            rack: values.given(&table::RACK)?,
            metadata_log_dir: values.given(&table::METADATA_LOG_DIR)?.unwrap_or_else(|| log_dir.clone()),
            log_dir,
            shards: values.given(&table::SHARDS)?,
            cpus: values.get(&table::CPUS)?,
            session_timeout: values.get(&table::SESSION_TIMEOUT)?,
            replica_lag_max: values.get(&table::REPLICA_LAG_MAX)?,
            num_partitions: values.get(&table::NUM_PARTITIONS)?,
            default_replication_factor: values.given(&table::REPLICATION_FACTOR)?.unwrap_or(replicas),
            voters,
            bootstrap_servers,
            holds_partitions: values.get(&table::HOLDS_PARTITIONS)?,
            auto_create_topics: values.get(&table::AUTO_CREATE_TOPICS)?,
            delete_topic_enable: values.get(&table::DELETE_TOPIC_ENABLE)?,
            max_connections: values.get(&table::MAX_CONNECTIONS)?,
            memory: Memory::resolve(values)?,
            request_max_bytes: 0,
            client_memory_bytes: 0,
            cache_bytes: 0,
            auto_leader_rebalance: values.get(&table::AUTO_LEADER_REBALANCE)?,
            leader_imbalance_check_interval: values.get(&table::LEADER_IMBALANCE_CHECK)?,
            controlled_shutdown: values.get(&table::CONTROLLED_SHUTDOWN)?,
            leader_throttled_rate: values.given(&table::LEADER_THROTTLE)?,
            follower_throttled_rate: values.given(&table::FOLLOWER_THROTTLE)?,
            retention_check_interval: values.get(&table::RETENTION_CHECK)?,
            cleaner_enable: values.get(&table::CLEANER_ENABLE)?,
            cleaner_backoff: values.get(&table::CLEANER_BACKOFF)?,
            cleaner_buffer_bytes: 0,
            cleaner_bytes_per_second: values.given(&table::CLEANER_RATE)?.flatten(),
            scrub_bytes_per_second: values.get(&table::SCRUB_RATE)?,
            min_free_bytes: values.get(&table::MIN_FREE_BYTES)?,
            metrics_listener: values.given(&table::METRICS_LISTENER)?,
            metrics_max_group_series: values.get(&table::METRICS_MAX_GROUP_SERIES)?,
            disk_fault_file: values.given(&table::DISK_FAULT_FILE)?,
            access: AccessSettings::resolve(values)?,
            groups: GroupSettings::resolve(values, replicas)?,
            transactions: TransactionSettings::resolve(values, replicas)?,
            transaction_fault_file: values.given(&table::TRANSACTION_FAULT_FILE)?,
            topic_defaults: TopicSettings::resolve(values, None)?,
            given: vec![(Source::File, values.texts())],
            warnings: values.warnings().to_vec(),
        };
        config.warnings.extend(config.access.warning());
        // A broker does this again once it knows its machine.
        config.divide_memory(config.shards.unwrap_or(1), usize::MAX)?;
        Ok(config)
    }
}

fn is_wildcard(endpoint: &Endpoint) -> bool {
    endpoint.host.is_empty() || endpoint.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified())
}

/// An address at which `listener` can be dialled.
fn reachable(listener: &Endpoint, host: impl FnOnce() -> String) -> Endpoint {
    if is_wildcard(listener) { Endpoint { host: host(), port: listener.port } } else { listener.clone() }
}

fn host_name() -> String {
    std::fs::read_to_string("/proc/sys/kernel/hostname").as_deref().unwrap_or("localhost").trim().to_owned()
}
