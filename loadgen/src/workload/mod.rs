//! What a run sends, reads and breaks.

pub(crate) mod chaos;
mod fault;
mod file;
mod flags;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use millrace_client::Isolation;
use serde::{Deserialize, Serialize};

use crate::payload::STAMP_BYTES;
use crate::units::seconds;
pub use fault::{Fault, FaultKind, Harm, Target};
pub use flags::Flags;

const MAX_RECORD_BYTES: usize = 64 << 20;
/// Each pair of a producer and a partition has its own sequence and its own place in the audit.
const MAX_STREAMS: usize = 1_000_000;
const MAX_CLIENTS: usize = 1000;
const MAX_TRANSACTION_SIZE: usize = 1_000_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Workload {
    pub name: String,
    pub topics: usize,
    /// Of each topic.
    pub partitions: usize,
    /// None is three, or every broker if there are fewer. A report holds the number that was used.
    pub replicas: Option<u16>,
    pub topic_settings: BTreeMap<String, String>,
    /// Each writes to every partition.
    pub producers: usize,
    /// How many of them, from the first, write in transactions.
    pub transactional: usize,
    /// The records in a transaction. One that is behind its schedule takes more, and none waits long for its next.
    pub transaction_size: usize,
    /// The share of transactions that are aborted or abandoned on purpose. Their records are then sent again.
    pub abort_ratio: f64,
    /// How many times every record is read while the load runs.
    pub subscriptions: usize,
    /// How many consumers share the partitions of one subscription.
    pub consumers: usize,
    /// Each subscription is a consumer group. If not, its consumers are assigned their partitions.
    pub groups: bool,
    /// Of a group's members.
    #[serde(rename = "session_timeout_s", with = "seconds")]
    pub session_timeout: Duration,
    /// The bytes in a record's value.
    pub size: usize,
    pub keys: Keys,
    /// Records without keys fill a batch for one partition before they go to the next.
    pub sticky: bool,
    /// The share of each value that is random. The rest is zeros.
    pub random_ratio: f64,
    /// How many different values there are. None is enough that no batch holds one twice.
    pub payload_pool: Option<usize>,
    /// Values are cut from this file instead.
    pub payload_file: Option<PathBuf>,
    pub rate: Rate,
    #[serde(rename = "warmup_s", with = "seconds")]
    pub warmup: Duration,
    #[serde(rename = "duration_s", with = "seconds")]
    pub duration: Duration,
    /// Consumers start once this much is acknowledged, and the run goes on until they have caught up.
    pub backlog_bytes: u64,
    /// How much of the backlog they must work off.
    pub backlog_drain_ratio: f64,
    /// The backlog is written as fast as possible, and the schedule starts with the consumers.
    pub prefill: bool,
    /// Whether the audit reads the log again after the run.
    pub read_back: bool,
    pub driver: Driver,
    /// For librdkafka.
    pub client_settings: BTreeMap<String, String>,
    pub acks: Acks,
    pub compression: Compression,
    pub batch_bytes: usize,
    #[serde(rename = "linger_s", with = "seconds")]
    pub linger: Duration,
    #[serde(rename = "delivery_timeout_s", with = "seconds")]
    pub delivery_timeout: Duration,
    /// In order of time.
    pub faults: Vec<Fault>,
    /// The seed from which `faults` were drawn.
    pub chaos_seed: Option<u64>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            name: "default".to_owned(),
            topics: 1,
            partitions: 24,
            replicas: None,
            topic_settings: BTreeMap::new(),
            producers: 1,
            transactional: 0,
            transaction_size: 10,
            abort_ratio: 0.1,
            subscriptions: 1,
            consumers: 1,
            groups: false,
            session_timeout: Duration::from_secs(6),
            size: 1024,
            keys: Keys::None,
            sticky: false,
            random_ratio: 1.0,
            payload_pool: None,
            payload_file: None,
            rate: Rate::new(20_000),
            warmup: Duration::ZERO,
            duration: Duration::from_secs(20),
            backlog_bytes: 0,
            backlog_drain_ratio: 1.0,
            prefill: false,
            read_back: true,
            driver: Driver::Native,
            client_settings: BTreeMap::new(),
            acks: Acks::All,
            compression: Compression::None,
            batch_bytes: 512 << 10,
            linger: Duration::from_millis(1),
            delivery_timeout: Duration::from_secs(30),
            faults: Vec::new(),
            chaos_seed: None,
        }
    }
}

impl Workload {
    /// The partitions of all topics together.
    pub fn all_partitions(&self) -> usize {
        self.topics.saturating_mul(self.partitions)
    }

    /// Whether the load outlasts `duration` if a fault has yet to begin. A drawn one is left out instead.
    pub(crate) fn waits_for_faults(&self) -> bool {
        !self.faults.is_empty() && self.chaos_seed.is_none() && self.backlog_bytes == 0
    }

    /// Of every reader.
    pub(crate) fn isolation(&self) -> Isolation {
        if self.transactional > 0 { Isolation::ReadCommitted } else { Isolation::ReadUncommitted }
    }

    /// Within what brokers allow by default.
    pub(crate) fn transaction_timeout(&self) -> Duration {
        self.delivery_timeout.clamp(Duration::from_secs(10), Duration::from_secs(900))
    }

    /// How long a transaction may take to end: its timeout, a fault that keeps its coordinator away, and a recovery.
    pub(crate) fn transaction_limit(&self) -> Duration {
        let longest_fault = self.faults.iter().map(|fault| fault.length).max().unwrap_or_default();
        self.transaction_timeout() + longest_fault + Duration::from_secs(15)
    }

    pub(crate) fn backlog_records(&self) -> u64 {
        self.backlog_bytes.div_ceil(self.size as u64)
    }

    /// How many records of the backlog the consumers may leave unread.
    pub(crate) fn backlog_allowance(&self) -> u64 {
        (self.backlog_bytes as f64 / self.size as f64 * (1.0 - self.backlog_drain_ratio)) as u64
    }

    fn check(&self) -> Result<()> {
        let counts = [
            ("topics", self.topics),
            ("partitions", self.partitions),
            ("producers", self.producers),
            ("consumers", self.consumers),
            ("replicas", self.replicas.map_or(1, usize::from)),
            ("payload-pool", self.payload_pool.unwrap_or(1)),
        ];
        for (name, count) in counts {
            ensure!(count > 0, "--{name} must be at least 1");
        }
        let clients = self.subscriptions.saturating_mul(self.consumers).saturating_add(self.producers);
        ensure!(clients <= MAX_CLIENTS, "the workload has {clients} producers and consumers, over {MAX_CLIENTS}");
        let streams = self.all_partitions().saturating_mul(self.producers);
        ensure!(streams <= MAX_STREAMS, "topics x partitions x producers is {streams}, over {MAX_STREAMS}");
        ensure!(
            (STAMP_BYTES..=MAX_RECORD_BYTES).contains(&self.size),
            "--size must be {STAMP_BYTES} bytes to 64 MiB: the first {STAMP_BYTES} identify the record for the audit"
        );
        ensure!((1..=MAX_RECORD_BYTES).contains(&self.batch_bytes), "--batch-size must be 1 byte to 64 MiB");
        ensure!(self.random_ratio <= 1.0, "--random-ratio must be 0 to 1");
        ensure!(self.backlog_drain_ratio <= 1.0, "--backlog-drain-ratio must be 0 to 1");
        ensure!(!self.duration.is_zero(), "--duration must be more than 0");
        ensure!(self.delivery_timeout > self.linger, "--delivery-timeout must be longer than --linger");
        ensure!(self.backlog_bytes == 0 || self.subscriptions > 0, "a backlog needs a subscription to read it");
        ensure!(
            self.backlog_bytes == 0 || self.rate != Rate::Max,
            "a backlog needs a number for --rate: at max, producers wait for the consumers"
        );
        ensure!(self.keys == Keys::None || !self.sticky, "--sticky is for records without --keys");
        ensure!(self.backlog_bytes > 0 || !self.prefill, "--prefill needs a --backlog");
        ensure!(self.read_back || self.subscriptions > 0, "--no-read-back needs a subscription, or nothing is audited");
        ensure!(self.client_settings.is_empty() || self.driver == Driver::Kafka, "-K needs --driver kafka");
        ensure!(!self.groups || self.subscriptions > 0, "--groups needs a subscription");
        ensure!(!self.groups || self.driver == Driver::Native, "--groups needs the native driver");
        self.check_transactions()?;
        for fault in &self.faults {
            ensure!(self.groups || !fault.kind.needs_groups(), "the fault {fault} needs --groups");
            ensure!(
                self.driver == Driver::Native || fault.kind != FaultKind::KillController,
                "{fault} needs the native driver: Kafka's protocol does not tell clients which broker is the controller"
            );
            ensure!(
                self.driver == Driver::Native || fault.kind.harm() != Harm::Wipe,
                "{fault} needs the native driver, to see that the wiped broker is back in the quorum"
            );
            ensure!(
                fault.at < self.duration,
                "the fault {fault} would hit nothing: the run ends at {:?}",
                self.duration
            );
        }
        Ok(())
    }

    fn check_transactions(&self) -> Result<()> {
        ensure!(self.transactional <= self.producers, "--transactional cannot be more than --producers");
        let is_sized = (1..=MAX_TRANSACTION_SIZE).contains(&self.transaction_size);
        ensure!(is_sized, "--transaction-size must be 1 to {MAX_TRANSACTION_SIZE}");
        ensure!(self.abort_ratio < 1.0, "--abort-ratio must be below 1, or nothing would be committed");
        ensure!(self.transactional == 0 || self.acks == Acks::All, "--transactional needs --acks all");
        ensure!(self.transactional == 0 || !self.prefill, "--transactional cannot be combined with --prefill");
        if let Some(fault) = self.faults.iter().find(|fault| fault.kind == FaultKind::KillMidCommit) {
            ensure!(self.transactional > 0, "the fault {fault} needs --transactional");
            ensure!(self.driver == Driver::Native, "{fault} needs the native driver, to see the decision");
        }
        Ok(())
    }
}

/// Records a second, from all producers together. In JSON it is a number or "max".
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rate {
    /// As fast as the brokers acknowledge and the consumers read.
    Max,
    #[serde(untagged)]
    PerSecond(NonZeroU64),
}

impl Rate {
    /// Zero means no limit, as it does in OpenMessaging Benchmark's files.
    pub fn new(per_second: u64) -> Self {
        NonZeroU64::new(per_second).map_or(Self::Max, Self::PerSecond)
    }
}

impl FromStr for Rate {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        if text == "max" {
            return Ok(Self::Max);
        }
        let rate = text.parse().ok().filter(|rate| (1..=1_000_000_000).contains(rate));
        rate.map(Self::new).with_context(|| format!("{text:?} is neither max nor 1 to 1000000000 records a second"))
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Max => f.write_str("max"),
            Self::PerSecond(rate) => rate.fmt(f),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Keys {
    /// Records go to each partition in turn
    #[value(alias = "NO_KEY")]
    None,
    /// 10,000 keys in turn
    #[value(alias = "KEY_ROUND_ROBIN")]
    RoundRobin,
    /// 10,000 keys at random
    #[value(alias = "RANDOM_NANO")]
    Random,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Driver {
    /// Millrace's own client
    Native,
    /// librdkafka, for any cluster that speaks Kafka's protocol
    Kafka,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Acks {
    #[serde(rename = "0")]
    #[value(name = "0")]
    None,
    #[serde(rename = "1")]
    #[value(name = "1")]
    Leader,
    #[serde(rename = "all")]
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Compression {
    None,
    Gzip,
    Snappy,
    Lz4,
    Zstd,
}

/// A choice as it is written on the command line.
pub fn name_of(choice: &impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

fn choice<T: ValueEnum>(text: &str) -> Result<T> {
    T::from_str(text, false).ok().with_context(|| {
        format!("{text:?} is none of {}", T::value_variants().iter().map(name_of).collect::<Vec<_>>().join(", "))
    })
}
