//! Every setting. Parsing, defaults and the tables of `docs/configuration.md` all come from here.

use std::path::PathBuf;
use std::time::Duration;

use millrace_wire::{BrokerId, Endpoint};

use super::value::{self, Parsed, hours, milliseconds, number};
use super::{Cpus, Durability, listeners};

const INT_MAX: u64 = i32::MAX as u64;
const MIB: u64 = 1 << 20;
const HOUR_MS: u64 = 3_600_000;

pub(super) struct Row {
    pub name: &'static str,
    /// Another name that Kafka has for it.
    pub alias: Option<&'static str>,
    /// The name under which a topic overrides it.
    pub topic: Option<&'static str>,
    /// None if it follows from other settings, as its description says.
    pub default: Option<&'static str>,
}

pub(super) struct Key<T> {
    pub row: Row,
    pub parse: fn(&str) -> Parsed<T>,
}

macro_rules! table {
    ($($(#[doc = $about:literal])+ $key:ident: $type:ty = $name:literal $(, $field:ident $text:literal)* => $parse:expr;)*) => {
        $(
            $(#[doc = $about])+
            pub(super) const $key: Key<$type> = Key { row: Row { name: $name, $($field: Some($text),)* ..BLANK }, parse: $parse };
        )*
        pub(super) const ROWS: &[Row] = &[$($key.row),*];
        /// In the order of `ROWS`.
        #[cfg(test)]
        pub(super) const DESCRIPTIONS: &[&str] = &[$(concat!($($about),+)),*];
    };
}

const BLANK: Row = Row { name: "", alias: None, topic: None, default: None };

table! {
    /// Unique in the cluster, and fixed for the life of the data directory.
    BROKER_ID: BrokerId = "broker.id", alias "node.id", default "0" => value::broker_id;
    /// Where clients connect, as `NAME://HOST:PORT,...`. An empty host or `0.0.0.0` is every interface.
    LISTENERS: Vec<(String, Endpoint)> = "listeners", default "PLAINTEXT://127.0.0.1:9092" => listeners::addresses;
    /// The address that each listener's clients are told. By default its own, with the machine's name in place of a
    /// wildcard. A client is told only of the brokers that have a listener named like the one that it came in on.
    ADVERTISED: Vec<(String, Endpoint)> = "advertised.listeners" => listeners::advertised;
    /// `NAME:PLAINTEXT,...`, for each listener that is not named `PLAINTEXT`. There is no other protocol.
    PROTOCOL_MAP: Vec<(String, String)> = "listener.security.protocol.map" => listeners::protocols;
    /// The entry of `listeners` that is not for clients, and stands for `peer.listener`.
    CONTROLLER_LISTENERS: Vec<String> = "controller.listener.names" => listeners::names;
    /// The quorum's 1, 3 or 5 voters, as `ID@HOST:PORT,...`, the same on every broker. By default this broker alone.
    VOTERS: Vec<(BrokerId, Endpoint)> = "controller.quorum.voters" => value::voters;
    /// Where other brokers connect, as `HOST:PORT`. By default a voter's entry in `controller.quorum.voters`, or a
    /// free loopback port if that is not set. A broker that is not a voter must set it.
    PEER_LISTENER: Endpoint = "peer.listener" => listeners::peer;
    /// A label that is shown with the broker's registration.
    RACK: String = "broker.rack" => |text| Ok(text.to_owned());
    /// The data directory: only one. A relative path starts at the working directory.
    LOG_DIRS: PathBuf = "log.dirs", alias "log.dir", default "data" => value::directory;
    /// A directory of its own for the quorum's log. By default that is kept in `log.dirs`.
    METADATA_LOG_DIR: PathBuf = "metadata.log.dir" => value::directory;
    /// Executors that own partitions. By default one for each entry of `cpus`, or for each core that the affinity mask
    /// and the cgroup's quota allow. It can change at any restart.
    SHARDS: u16 = "shards" => |text| number(text, 1..=1024);
    /// Where shards are pinned: a list such as `0-3,8`, `none`, or `auto`, which pins them if each gets its own core.
    CPUS: Cpus = "cpus", default "auto" => value::cpus;
    /// How long a broker may be silent before it loses its leaderships. A killed process is noticed sooner.
    SESSION_TIMEOUT: Duration = "broker.session.timeout.ms", default "1500" => |text| milliseconds(text, 200..=HOUR_MS);
    /// How long a follower may be behind before it leaves the ISR.
    REPLICA_LAG_MAX: Duration = "replica.lag.time.max.ms", default "5000" => |text| milliseconds(text, 100..=INT_MAX);
    /// Partitions of a topic that is created without a count.
    NUM_PARTITIONS: i32 = "num.partitions", default "1" => |text| number(text, 1..=INT_MAX);
    /// Replicas of a topic that is created without a count. By default the number of voters, up to 3.
    REPLICATION_FACTOR: i16 = "default.replication.factor" => |text| number(text, 1..=i16::MAX as u64);
    /// Whether a client that asks for a missing topic may create it.
    AUTO_CREATE_TOPICS: bool = "auto.create.topics.enable", default "true" => value::boolean;
    /// Whether topics can be deleted.
    DELETE_TOPIC_ENABLE: bool = "delete.topic.enable", default "false" => value::boolean;
    /// The largest request that a client may send.
    REQUEST_MAX_BYTES: usize = "socket.request.max.bytes", default "104857600" => |text| number(text, 1024..=INT_MAX);
    /// Memory of each shard for requests that have been read and not yet answered. Beyond it, clients are not read.
    CLIENT_MEMORY_BYTES: usize = "shard.request.memory.bytes", default "67108864" => |text| number(text, MIB..=MIB << 20);
    /// Memory of each shard for the newest batches, which are fetched without reading the disk.
    CACHE_BYTES: usize = "shard.cache.bytes", default "134217728" => |text| number(text, 0..=MIB << 20);

    /// When a replica counts a record as stored. `fsync`: once it is synced, which survives power loss. `written`: once
    /// its write has completed, which survives a killed process.
    DURABILITY: Durability = "durability", topic "durability", default "fsync" => value::durability;
    /// With fewer replicas in sync, acks=all is refused and nothing is committed. It is capped at the topic's replicas.
    /// By default 2 for a topic with three or more, else 1.
    MIN_ISR: usize = "min.insync.replicas", topic "min.insync.replicas" => |text| number(text, 1..=INT_MAX);
    /// The largest record batch, after compression.
    MESSAGE_MAX_BYTES: usize = "message.max.bytes", topic "max.message.bytes", default "1048588"
        => |text| number(text, 0..=100 * MIB);
    /// The size at which a new segment is begun.
    SEGMENT_BYTES: u64 = "log.segment.bytes", topic "segment.bytes", default "1073741824"
        => |text| number(text, 1024..=INT_MAX);
    /// The age at which a new segment is begun. By default `log.roll.hours`.
    ROLL_MS: Duration = "log.roll.ms", topic "segment.ms" => |text| milliseconds(text, 1..=i64::MAX as u64);
    /// Used if `log.roll.ms` is not set.
    ROLL_HOURS: Duration = "log.roll.hours", default "168" => |text| hours(text, 1..=INT_MAX);
    /// Bytes of batches between two entries of a segment's index.
    INDEX_INTERVAL: u32 = "log.index.interval.bytes", topic "index.interval.bytes", default "4096"
        => |text| number(text, 0..=INT_MAX);
}
