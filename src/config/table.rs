//! Every setting. Parsing, defaults and the tables of `docs/configuration.md` all come from here.

use std::path::PathBuf;
use std::time::Duration;

use millrace_wire::sasl::{Mechanism, SecurityProtocol};
use millrace_wire::secret::Secret;
use millrace_wire::{BrokerId, Endpoint};

use super::security::{self, ClientAuth, TlsVersion};
use super::value::{self, Parsed, hours, limit, milliseconds, minutes, number, seconds};
use super::{Cleanup, Cpus, Durability, access, listeners};

const INT_MAX: u64 = i32::MAX as u64;
const LONG_MAX: u64 = i64::MAX as u64;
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
    reach: Option<Reach>,
    secret: Option<bool>,
    /// Parses a value and drops it.
    pub check: fn(&str) -> Parsed<()>,
    #[cfg_attr(not(test), expect(dead_code, reason = "only the manual is made from it"))]
    pub about: &'static str,
}

/// Where a setting can be given.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// At start-up.
    Restart,
    /// Also while the cluster runs, for all of it or for one broker.
    Live,
    /// Also while the cluster runs, for all of it alone, since brokers must agree on it.
    Cluster,
    /// On a topic alone.
    Topic,
}

impl Row {
    /// Whether items can be added to it one at a time.
    pub fn is_list(&self) -> bool {
        self.name == CLEANUP.row.name || self.name.ends_with(".replicas") && self.reach() == Reach::Topic
    }

    /// Whether its value must never be shown.
    pub fn is_secret(&self) -> bool {
        self.secret == Some(true)
    }

    pub fn reach(&self) -> Reach {
        self.reach.unwrap_or(if self.topic.is_some() { Reach::Live } else { Reach::Restart })
    }
}

pub(super) struct Key<T> {
    pub row: Row,
    pub parse: fn(&str) -> Parsed<T>,
}

macro_rules! table {
    ($($(#[doc = $about:literal])+ $key:ident: $type:ty = $name:literal $(, $field:ident $text:expr)* => $parse:expr;)*) => {
        $(
            $(#[doc = $about])+
            pub(super) const $key: Key<$type> = {
                const PARSE: fn(&str) -> Parsed<$type> = $parse;
                let (check, about) = (|text: &str| PARSE(text).map(drop), concat!($($about),+));
                let row = Row { name: $name, $($field: Some($text),)* check, about, ..BLANK };
                Key { row, parse: PARSE }
            };
        )*
        const KEYS: &[Row] = &[$($key.row),*];
    };
}

const BLANK: Row =
    Row { name: "", alias: None, topic: None, default: None, reach: None, secret: None, check: |_| Ok(()), about: "" };

table! {
    /// Unique in the cluster, and fixed for the life of the data directory.
    BROKER_ID: BrokerId = "broker.id", alias "node.id", default "0" => value::broker_id;
    /// Where clients connect, as `NAME://HOST:PORT,...`. An empty host or `0.0.0.0` is every interface.
    LISTENERS: Vec<(String, Endpoint)> = "listeners", default "PLAINTEXT://127.0.0.1:9092" => listeners::addresses;
    /// The address that each listener's clients are told. By default its own, with the machine's name in place of a
    /// wildcard. A client is told only of the brokers that have a listener named like the one that it came in on.
    ADVERTISED: Vec<(String, Endpoint)> = "advertised.listeners" => listeners::advertised;
    /// `NAME:PROTOCOL,...`, for each listener that is not named for its protocol: `PLAINTEXT`, `SSL`, `SASL_PLAINTEXT` or
    /// `SASL_SSL`.
    PROTOCOL_MAP: Vec<(String, SecurityProtocol)> = "listener.security.protocol.map" => listeners::protocols;
    /// The entry of `listeners` that is not for clients, and stands for `peer.listener`.
    CONTROLLER_LISTENERS: Vec<String> = "controller.listener.names" => listeners::names;
    /// The quorum's 1, 3 or 5 voters, as `ID@HOST:PORT,...`, the same on every broker. By default this broker alone.
    VOTERS: Vec<(BrokerId, Endpoint)> = "controller.quorum.voters" => value::voters;
    /// Peer addresses of some of the quorum's voters, as `HOST:PORT,...`, for a broker that joins a running cluster
    /// without `controller.quorum.voters`. A broker that names only itself here is a cluster of one.
    BOOTSTRAP_SERVERS: Vec<Endpoint> = "controller.quorum.bootstrap.servers" => value::endpoints;
    /// `controller` alone makes a broker that is given no partitions. It is the quorum's membership that says who votes.
    HOLDS_PARTITIONS: bool = "process.roles", default "broker,controller" => value::holds_partitions;
    /// Where other brokers connect, as `HOST:PORT`. By default a voter's entry in `controller.quorum.voters`, or a
    /// free loopback port if that is not set. A broker that is not a voter must set it.
    PEER_LISTENER: Endpoint = "peer.listener" => listeners::peer;
    /// Where the broker stands. A partition's replicas are spread over racks.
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
    NUM_PARTITIONS: i32 = "num.partitions", default "1", reach Reach::Live => |text| number(text, 1..=INT_MAX);
    /// Replicas of a topic that is created without a count. By default the number of voters, up to 3.
    REPLICATION_FACTOR: i16 = "default.replication.factor", reach Reach::Live
        => |text| number(text, 1..=i16::MAX as u64);
    /// Whether a client that asks for a missing topic may create it.
    AUTO_CREATE_TOPICS: bool = "auto.create.topics.enable", default "true", reach Reach::Live => value::boolean;
    /// Whether topics can be deleted.
    DELETE_TOPIC_ENABLE: bool = "delete.topic.enable", default "false", reach Reach::Live => value::boolean;
    /// The most memory that the broker uses, in bytes or as `512MiB`. [Limits](limits.md#memory) says how it is divided.
    /// By default 1.44 GiB for each shard and 160 MiB more, within three quarters of what the machine or cgroup has.
    MEMORY: usize = "memory" => value::size;
    /// Clients beyond this many are turned away. `memory` and the descriptor limit may allow fewer.
    MAX_CONNECTIONS: usize = "max.connections", default "2147483647" => |text| number(text, 1..=INT_MAX);
    /// The largest request that a client may send. By default 100 MiB, or less if `memory` is small.
    REQUEST_MAX_BYTES: usize = "socket.request.max.bytes" => |text| number(text, 1024..=INT_MAX);
    /// Memory of each shard for produce requests that have been read and not yet answered. Beyond it, producers are not
    /// read. By default a share of `memory`.
    CLIENT_MEMORY_BYTES: usize = "shard.request.memory.bytes" => |text| number(text, MIB..=MIB << 20);
    /// Memory of each shard for the newest batches, which are fetched without reading the disk. By default a share of
    /// `memory`.
    CACHE_BYTES: usize = "shard.cache.bytes" => |text| number(text, 0..=MIB << 20);
    /// Whether leaderships go back to each partition's first replica once it is in sync.
    AUTO_LEADER_REBALANCE: bool = "auto.leader.rebalance.enable", default "true", reach Reach::Live => value::boolean;
    /// How often that is checked.
    LEADER_IMBALANCE_CHECK: Duration = "leader.imbalance.check.interval.seconds", default "300", reach Reach::Live
        => |text| seconds(text, 1..=INT_MAX);
    /// Whether a broker hands over its leaderships before it stops on SIGTERM.
    CONTROLLED_SHUTDOWN: bool = "controlled.shutdown.enable", default "true", reach Reach::Live => value::boolean;
    /// Bytes a second that a broker sends to the replicas that reassignments are adding. By default unlimited.
    LEADER_THROTTLE: u64 = "leader.replication.throttled.rate", reach Reach::Live => |text| number(text, 1..=LONG_MAX);
    /// Bytes a second that such replicas fetch on a broker. By default unlimited.
    FOLLOWER_THROTTLE: u64 = "follower.replication.throttled.rate", reach Reach::Live
        => |text| number(text, 1..=LONG_MAX);
    /// No effect, since a broker has one data directory.
    LOG_DIRS_THROTTLE: u64 = "replica.alter.log.dirs.io.max.bytes.per.second", reach Reach::Live
        => |text| number(text, 0..=LONG_MAX);
    /// How often segments are checked against `retention.ms` and `retention.bytes`.
    RETENTION_CHECK: Duration = "log.retention.check.interval.ms", default "300000", reach Reach::Live
        => |text| milliseconds(text, 1..=LONG_MAX);
    /// Whether compacted topics are compacted. Without it they, and the committed offsets, grow for ever.
    CLEANER_ENABLE: bool = "log.cleaner.enable", default "true", reach Reach::Live => value::boolean;
    /// How long the cleaner rests when it finds nothing to compact.
    CLEANER_BACKOFF: Duration = "log.cleaner.backoff.ms", default "15000", reach Reach::Live
        => |text| milliseconds(text, 0..=LONG_MAX);
    /// Memory for the cleaner's table of keys. A log with more keys than fit takes several passes. By default a
    /// share of `memory`.
    CLEANER_BUFFER_BYTES: usize = "log.cleaner.dedupe.buffer.size", reach Reach::Live
        => |text| number(text, 1024..=MIB << 20);
    /// Bytes a second that the cleaner reads and writes. By default unlimited.
    CLEANER_RATE: Option<u64> = "log.cleaner.io.max.bytes.per.second", reach Reach::Live => value::rate;
    /// Bytes a second that the broker reads to look for damage in its segments. 0 turns that off.
    SCRUB_RATE: u64 = "log.scrub.bytes.per.second", default "8388608", reach Reach::Live
        => |text| number(text, 0..=LONG_MAX);
    /// With less free space than this, or than a tenth of the disk if that is less, the broker refuses new records.
    MIN_FREE_BYTES: u64 = "log.min.free.bytes", default "268435456" => |text| number(text, 0..=LONG_MAX);
    /// Where [`/metrics`, `/healthz` and `/readyz`](metrics.md) are served, as `HOST:PORT`, in plain HTTP to anyone who
    /// can connect. By default nowhere.
    METRICS_LISTENER: Endpoint = "metrics.listener" => value::http_address;
    /// The most pairs of a group and a topic whose lag a broker shows there.
    METRICS_MAX_GROUP_SERIES: usize = "metrics.max.group.series", default "1000" => |text| number(text, 0..=10_000);
    /// For drills. While this file holds `stall`, `full` or `fail`, the broker's disk acts that way.
    DISK_FAULT_FILE: PathBuf = "disk.fault.file" => |text| Ok(PathBuf::from(text));

    /// `standard` turns [ACLs](security.md#acls) on, as does the name of either of Kafka's own classes. Give every broker
    /// the same. Without it every client may do anything.
    AUTHORIZER: () = "authorizer.class.name" => access::authorizer;
    /// Those whom no ACL holds back, as `User:NAME;...`.
    SUPER_USERS: Vec<String> = "super.users" => access::principals;
    /// Whether a resource that no ACL covers is open to all.
    ALLOW_WITHOUT_ACL: bool = "allow.everyone.if.no.acl.found", default "false" => value::boolean;
    /// A [user to create](security.md#the-first-user) at start-up. That happens once for each name.
    INITIAL_USER: String = "initial.user" => access::user;
    /// The file whose first line is its password.
    INITIAL_PASSWORD_FILE: PathBuf = "initial.user.password.file" => value::file;

    /// A PEM file with the certificate for TLS listeners, then the rest of its chain. [Security](security.md) says more.
    /// One listener can have its own value of any `ssl.` or `sasl.` setting, after `listener.name.NAME.`.
    KEYSTORE: PathBuf = "ssl.keystore.location" => value::file;
    /// A PEM file with that certificate's unencrypted key. By default the same file.
    KEY: PathBuf = "ssl.key.location" => value::file;
    /// A PEM file with the authorities that sign clients' certificates.
    TRUSTSTORE: PathBuf = "ssl.truststore.location" => value::file;
    /// Only `PEM`.
    KEYSTORE_TYPE: () = "ssl.keystore.type", default "PEM" => |text| value::only(text, "PEM", "and convert the file");
    /// Likewise.
    TRUSTSTORE_TYPE: () = "ssl.truststore.type", default "PEM" => |text| value::only(text, "PEM", "and convert the file");
    /// Whether clients' certificates are `required`, `requested`, or `none` is asked for. It holds for a `SASL_SSL`
    /// listener only if it is given for that listener by name.
    CLIENT_AUTH: ClientAuth = "ssl.client.auth", default "none" => security::client_auth;
    /// The versions of TLS that clients may use.
    TLS_VERSIONS: Vec<TlsVersion> = "ssl.enabled.protocols", default "TLSv1.2,TLSv1.3" => security::versions;
    /// How clients may log in. `PLAIN` is offered only over TLS.
    MECHANISMS: Vec<Mechanism> = "sasl.enabled.mechanisms", default "SCRAM-SHA-256,SCRAM-SHA-512,PLAIN"
        => security::mechanisms;
    /// The largest frame that a client may send before it has logged in.
    LOGIN_MAX_BYTES: usize = "sasl.server.max.receive.size", default "16384" => |text| number(text, 1024..=MIB);
    /// How long a SASL login lasts before its connection must make another. 0 is for ever. A listener can have its own.
    MAX_REAUTH: Duration = "connections.max.reauth.ms", default "0" => |text| milliseconds(text, 0..=LONG_MAX);
    /// How long a new connection has for its TLS handshake and its login together.
    LOGIN_TIMEOUT: Duration = "connection.authentication.timeout.ms", default "10000"
        => |text| milliseconds(text, 100..=HOUR_MS);
    /// How long a wrong password waits for its answer.
    FAILURE_DELAY: Duration = "connection.failed.authentication.delay.ms", default "100"
        => |text| milliseconds(text, 0..=HOUR_MS);
    /// A file with the secret by which brokers know each other, of 16 characters or more. Further lines are secrets that
    /// are accepted too.
    SECRET_FILE: PathBuf = "cluster.secret.file" => value::file;
    /// The secret itself, in place of that file.
    SECRET: Secret = "cluster.secret", secret true => security::secret;
    /// `SSL` for mutual TLS between brokers. By default the protocol of the listener in `controller.listener.names`, or
    /// `PLAINTEXT`.
    PEER_PROTOCOL: bool = "peer.security.protocol" => security::peers_use_tls;
    /// The certificate that other brokers are shown. By default `ssl.keystore.location`.
    PEER_KEYSTORE: PathBuf = "peer.ssl.keystore.location" => value::file;
    /// Its key. By default the same file.
    PEER_KEY: PathBuf = "peer.ssl.key.location" => value::file;
    /// The authorities that sign brokers' certificates. Without a cluster secret they must sign no others. With one, the
    /// default is `ssl.truststore.location`.
    PEER_TRUSTSTORE: PathBuf = "peer.ssl.truststore.location" => value::file;
    /// Lets the peer port listen beyond loopback with neither a secret nor TLS. Whoever reaches it controls the cluster.
    PEER_UNAUTHENTICATED: bool = "peer.allow.unauthenticated", default "false" => value::boolean;

    /// Partitions of `__consumer_offsets`, which are fixed once it exists.
    OFFSETS_PARTITIONS: i32 = "offsets.topic.num.partitions", default "50" => |text| number(text, 1..=INT_MAX);
    /// Its replicas. It is not created with fewer. By default the number of voters, up to 3.
    OFFSETS_REPLICATION_FACTOR: i16 = "offsets.topic.replication.factor" => |text| number(text, 1..=i16::MAX as u64);
    /// Its `segment.bytes`. The newest segment is never compacted, so a small one is quick to replay.
    OFFSETS_SEGMENT_BYTES: u64 = "offsets.topic.segment.bytes", default "8388608" => |text| number(text, 1024..=INT_MAX);
    /// How long committed offsets outlive the last member of their group.
    OFFSETS_RETENTION: Duration = "offsets.retention.minutes", default "10080" => |text| minutes(text, 1..=INT_MAX);
    /// How often that is checked.
    OFFSETS_RETENTION_CHECK: Duration = "offsets.retention.check.interval.ms", default "600000"
        => |text| milliseconds(text, 1..=LONG_MAX);
    /// How long a write of a group's or a transaction's coordinator may wait for its replicas.
    OFFSETS_COMMIT_TIMEOUT: Duration = "offsets.commit.timeout.ms", default "5000"
        => |text| milliseconds(text, 1..=INT_MAX);
    /// The longest text that may be committed with an offset.
    OFFSET_METADATA_MAX_BYTES: usize = "offset.metadata.max.bytes", default "4096"
        => |text| number(text, 0..=i16::MAX as u64);
    /// The shortest session timeout that a group's member may ask for.
    GROUP_MIN_SESSION: Duration = "group.min.session.timeout.ms", default "6000" => |text| milliseconds(text, 0..=INT_MAX);
    /// The longest.
    GROUP_MAX_SESSION: Duration = "group.max.session.timeout.ms", default "1800000"
        => |text| milliseconds(text, 1..=INT_MAX);
    /// How long an empty group waits for more members before its first assignment.
    GROUP_INITIAL_DELAY: Duration = "group.initial.rebalance.delay.ms", default "3000"
        => |text| milliseconds(text, 0..=INT_MAX);
    /// The most members in a group.
    GROUP_MAX_SIZE: usize = "group.max.size", default "2147483647" => |text| number(text, 1..=INT_MAX);

    /// Partitions of `__transaction_state`, which are fixed once it exists.
    TRANSACTION_PARTITIONS: i32 = "transaction.state.log.num.partitions", default "50" => |text| number(text, 1..=INT_MAX);
    /// Its replicas. It is not created with fewer. By default the number of voters, up to 3.
    TRANSACTION_REPLICATION_FACTOR: i16 = "transaction.state.log.replication.factor"
        => |text| number(text, 1..=i16::MAX as u64);
    /// Its `min.insync.replicas`. By default that of other topics.
    TRANSACTION_MIN_ISR: usize = "transaction.state.log.min.isr" => |text| number(text, 1..=INT_MAX);
    /// Its `segment.bytes`.
    TRANSACTION_SEGMENT_BYTES: u64 = "transaction.state.log.segment.bytes", default "8388608"
        => |text| number(text, 1024..=INT_MAX);
    /// The longest timeout that a producer may ask for its transactions.
    TRANSACTION_MAX_TIMEOUT: Duration = "transaction.max.timeout.ms", default "900000"
        => |text| milliseconds(text, 1..=INT_MAX);
    /// How long a transactional id is kept after its last transaction.
    TRANSACTIONAL_ID_EXPIRATION: Duration = "transactional.id.expiration.ms", default "604800000"
        => |text| milliseconds(text, 1..=INT_MAX);
    /// How often that is checked.
    TRANSACTIONAL_ID_CHECK: Duration = "transaction.remove.expired.transaction.cleanup.interval.ms", default "3600000"
        => |text| milliseconds(text, 1..=INT_MAX);
    /// For drills. While this file holds `hold`, the broker's coordinators decide transactions and send no markers.
    TRANSACTION_FAULT_FILE: PathBuf = "transaction.fault.file" => |text| Ok(PathBuf::from(text));

    /// When a replica counts a record as stored. `fsync`: once it is synced, which survives power loss. `written`: once
    /// its write has completed, which survives a killed process.
    DURABILITY: Durability = "durability", topic "durability", default "fsync" => value::durability;
    /// With fewer replicas in sync, acks=all is refused and nothing is committed. It is capped at the topic's replicas.
    /// By default 2 for a topic with three or more, else 1.
    MIN_ISR: usize = "min.insync.replicas", topic "min.insync.replicas", reach Reach::Cluster
        => |text| number(text, 1..=INT_MAX);
    /// The largest record batch, after compression.
    MESSAGE_MAX_BYTES: usize = "message.max.bytes", topic "max.message.bytes", default "1048588"
        => |text| number(text, 0..=100 * MIB);
    /// The size at which a new segment is begun.
    SEGMENT_BYTES: u64 = "log.segment.bytes", topic "segment.bytes", default "1073741824"
        => |text| number(text, 1024..=INT_MAX);
    /// The age at which a new segment is begun. By default `log.roll.hours`.
    ROLL_MS: Duration = "log.roll.ms", topic "segment.ms" => |text| milliseconds(text, 1..=LONG_MAX);
    /// Used if `log.roll.ms` is not set.
    ROLL_HOURS: Duration = "log.roll.hours", default "168" => |text| hours(text, 1..=INT_MAX);
    /// Bytes of batches between two entries of a segment's index.
    INDEX_INTERVAL: u32 = "log.index.interval.bytes", topic "index.interval.bytes", default "4096"
        => |text| number(text, 0..=INT_MAX);
    /// `delete` removes old segments, and `compact` keeps the newest record of each key. Both may be listed.
    CLEANUP: Cleanup = "log.cleanup.policy", topic "cleanup.policy", default "delete" => value::cleanup;
    /// The age of its newest record at which a segment is deleted, or -1 for never. By default `log.retention.minutes`.
    RETENTION_MS: Option<Duration> = "log.retention.ms", topic "retention.ms"
        => |text| limit(text, |text| milliseconds(text, 0..=LONG_MAX));
    /// Used if `log.retention.ms` is not set. By default `log.retention.hours`.
    RETENTION_MINUTES: Option<Duration> = "log.retention.minutes" => |text| limit(text, |text| minutes(text, 1..=INT_MAX));
    /// Used if neither of those is set.
    RETENTION_HOURS: Option<Duration> = "log.retention.hours", default "168"
        => |text| limit(text, |text| hours(text, 1..=INT_MAX));
    /// A partition's oldest segment is deleted if this many bytes remain without it. -1 is no limit.
    RETENTION_BYTES: Option<u64> = "log.retention.bytes", topic "retention.bytes", default "-1"
        => |text| limit(text, |text| number(text, 0..=LONG_MAX));
    /// How long compaction keeps a tombstone.
    DELETE_RETENTION: Duration = "log.cleaner.delete.retention.ms", topic "delete.retention.ms", default "86400000"
        => |text| milliseconds(text, 0..=LONG_MAX);
    /// Younger records are not compacted.
    MIN_COMPACTION_LAG: Duration = "log.cleaner.min.compaction.lag.ms", topic "min.compaction.lag.ms", default "0"
        => |text| milliseconds(text, 0..=LONG_MAX);
    /// Older records are compacted whatever `min.cleanable.dirty.ratio` says.
    MAX_COMPACTION_LAG: Duration = "log.cleaner.max.compaction.lag.ms", topic "max.compaction.lag.ms",
        default "9223372036854775807" => |text| milliseconds(text, 1..=LONG_MAX);
    /// A log is compacted once this share of its bytes has not been.
    MIN_DIRTY_RATIO: f64 = "log.cleaner.min.cleanable.ratio", topic "min.cleanable.dirty.ratio", default "0.5"
        => value::ratio;
    /// Whose clock a record's timestamp is from: the producer's (`CreateTime`) or the leader's (`LogAppendTime`).
    LOG_APPEND_TIME: bool = "log.message.timestamp.type", topic "message.timestamp.type", default "CreateTime"
        => value::is_log_append_time;
    /// Under `CreateTime`, a record that is further behind the leader's clock is refused.
    TIMESTAMP_BEFORE_MAX: Duration = "log.message.timestamp.before.max.ms", topic "message.timestamp.before.max.ms",
        default "9223372036854775807" => |text| milliseconds(text, 0..=LONG_MAX);
    /// So is one that is further ahead of it.
    TIMESTAMP_AFTER_MAX: Duration = "log.message.timestamp.after.max.ms", topic "message.timestamp.after.max.ms",
        default "3600000" => |text| milliseconds(text, 0..=LONG_MAX);
    /// Whether a replica that may lack acknowledged records leads when no other is alive.
    UNCLEAN_ELECTION: bool = "unclean.leader.election.enable", topic "unclean.leader.election.enable", default "false"
        => value::boolean;
}

/// Kafka's other topic settings, none of which changes what a broker does.
const TOPIC_ONLY: &[Row] = &[
    topic_only(
        "leader.replication.throttled.replicas",
        None,
        value::replicas,
        "No effect: the throttles apply to every replica that a reassignment is adding.",
    ),
    topic_only("follower.replication.throttled.replicas", None, value::replicas, "Likewise."),
    topic_only(
        "compression.type",
        Some("producer"),
        |text| value::only(text, "producer", "and choose the codec in the producer"),
        "Only `producer`: batches are stored as they were sent.",
    ),
    topic_only(
        "remote.storage.enable",
        Some("false"),
        |text| value::only(text, "false", "since there is no tiered storage"),
        "Only `false`: there is no tiered storage.",
    ),
    topic_only(
        "errors.deadletterqueue.group.enable",
        None,
        |text| value::only(text, "false", "since there are no share groups"),
        "Only `false`: there are no share groups.",
    ),
    topic_only(
        "max.decompressed.message.bytes",
        None,
        |_| Err("remove it, since the limit is always 64 MiB for a batch".to_owned()),
        "Refused: the limit is always 64 MiB for a batch.",
    ),
    topic_only("compression.gzip.level", None, value::integer, "No effect: no batch is compressed to another codec."),
    topic_only("compression.lz4.level", None, value::integer, "Likewise."),
    topic_only("compression.zstd.level", None, value::integer, "Likewise."),
    topic_only("flush.messages", None, value::integer, "No effect: `durability` says when records are synced."),
    topic_only("flush.ms", None, value::integer, "Likewise."),
    topic_only(
        "file.delete.delay.ms",
        None,
        value::integer,
        "No effect: a deleted segment's files are removed without a delay.",
    ),
    topic_only("preallocate", None, value::flag, "No effect."),
    topic_only("segment.index.bytes", None, value::integer, "No effect: an index grows with its segment."),
    topic_only("segment.jitter.ms", None, value::integer, "No effect."),
    topic_only("local.retention.ms", None, value::integer, "No effect, as in Kafka without tiered storage."),
    topic_only("local.retention.bytes", None, value::integer, "Likewise."),
    topic_only("remote.copy.lag.ms", None, value::integer, "Likewise."),
    topic_only("remote.copy.lag.bytes", None, value::integer, "Likewise."),
    topic_only("remote.log.copy.disable", None, value::flag, "Likewise."),
    topic_only("remote.log.delete.on.disable", None, value::flag, "Likewise."),
];

const fn topic_only(
    name: &'static str,
    default: Option<&'static str>,
    check: fn(&str) -> Parsed<()>,
    about: &'static str,
) -> Row {
    Row { name, topic: Some(name), default, check, about, reach: Some(Reach::Topic), ..BLANK }
}

pub(super) fn rows() -> impl Iterator<Item = &'static Row> {
    KEYS.iter().chain(TOPIC_ONLY)
}
