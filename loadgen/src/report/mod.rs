//! The result of a run, which is also the JSON file, and the ways to show it.
//!
//! Times named `_s` count from the end of the warm-up. MB is 1,000,000 bytes. Fields are only ever added: a change of
//! meaning raises `SCHEMA_VERSION`.

mod chaos;
mod compare;
mod document;
mod summary;
#[cfg(test)]
pub(crate) mod tests;
mod thresholds;
mod transactions;
mod verdict;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::workload::{FaultKind, Workload};
pub use compare::compare;
pub(crate) use document::Block;
pub use document::Document;
pub(crate) use summary::{figure, latency_table};
pub use thresholds::Thresholds;

pub const SCHEMA_VERSION: u32 = 1;

/// Declares plain records that read back from JSON even when a later version has added fields.
macro_rules! sections {
    ($($section:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        $section
    )*};
}

sections! {
    pub struct Report {
        pub schema_version: u32,
        pub millrace_version: String,
        /// When the load began, in milliseconds since 1970.
        pub started_unix_ms: u64,
        pub outcome: Outcome,
        /// Why the outcome is not `passed`.
        pub problems: Vec<String>,
        pub warnings: Vec<String>,
        pub workload: Workload,
        pub cluster: ClusterInfo,
        /// The generator's machine, which is also the brokers' in a local run.
        pub host: Host,
        /// From the end of the warm-up to the last acknowledgement.
        pub measured_s: f64,
        /// Why the load ended before its time.
        pub stopped_early: Option<String>,
        pub records: Records,
        /// None without `--transactional`.
        pub transactions: Option<Transactions>,
        pub throughput: Throughput,
        pub latency_ms: Latencies,
        /// From p0 to the maximum, with more points towards the tail.
        pub percentile_curve: Vec<CurvePoint>,
        pub consumer_lag: ConsumerLag,
        pub audit: Audit,
        pub faults: Vec<FaultReport>,
        pub brokers: BrokerFigures,
        pub generator: GeneratorFigures,
        /// Topics and directories that the run made and did not remove.
        pub left_behind: Vec<String>,
        /// The rates that a sweep tried, in order. The rest of the report is the best of them.
        pub sweep: Vec<SweepStep>,
        /// The limit that a sweep kept to.
        pub sweep_p99_ms: Option<f64>,
        /// 100, doubled as often as it takes to keep a long run's timeline within 12,000 points.
        pub timeline_step_ms: u64,
        pub timeline: Vec<Point>,
    }

    pub struct ClusterInfo {
        /// Whether the generator started it.
        pub local: bool,
        pub brokers: Vec<BrokerInfo>,
        /// The `-X` settings of a local cluster, without their secrets.
        pub settings: Vec<String>,
        /// `PLAINTEXT`, `SSL`, `SASL_PLAINTEXT` or `SASL_SSL`.
        pub security: String,
        pub topics: Vec<String>,
    }

    pub struct BrokerInfo {
        pub id: i32,
        pub address: String,
        pub shards: u16,
    }

    pub struct Host {
        pub cpu: String,
        pub cores: usize,
        pub memory_bytes: u64,
        pub kernel: String,
        /// Where a local cluster kept its data.
        pub filesystem: Option<Filesystem>,
    }

    pub struct Filesystem {
        pub path: String,
        /// Such as ext4.
        pub kind: String,
        pub device: String,
        pub options: String,
        pub free_bytes: u64,
    }

    /// These include the warm-up. `scheduled` = `acked` + `failed` + `unsent`.
    pub struct Records {
        pub scheduled: u64,
        pub acked: u64,
        /// The producer gave up on them.
        pub failed: u64,
        /// They were due, but the producer had no room for them before the end.
        pub unsent: u64,
        /// By all subscriptions together.
        pub consumed: u64,
        /// This and the next two are the worse of the audit's two views.
        pub lost: u64,
        pub duplicated: u64,
        pub reordered: u64,
    }

    /// The counts include the warm-up. The records of an aborted transaction are sent again, and count only once.
    pub struct Transactions {
        pub committed: u64,
        /// For any reason.
        pub aborted: u64,
        /// Of those, the ones that were not meant to be.
        pub aborted_by_errors: u64,
        /// Left to a new producer on purpose. They count as committed or aborted too.
        pub abandoned: u64,
        /// How often a producer met a fatal error, and was replaced.
        pub fenced: u64,
        /// Of those two kinds.
        pub first_error: Option<String>,
        /// Why producers gave up.
        pub failures: Vec<String>,
        pub commits_per_s: f64,
        /// The `kill-mid-commit` faults after which a new coordinator finished a transaction that was decided.
        pub kills_mid_commit: u64,
        /// All the transactions that were finished so, after any fault, by the brokers' counters.
        pub resumed: u64,
    }

    pub struct Throughput {
        /// Acknowledged.
        pub records_per_s: f64,
        /// Of acknowledged values, before compression.
        pub mb_per_s: f64,
        /// What all replicas together appended to their logs, by the brokers' own counters.
        pub stored_mb_per_s: f64,
        pub consumed_mb_per_s: f64,
    }

    /// Both count from the time at which a record was due to be sent.
    pub struct Latencies {
        /// Failed and unsent records are in here too, with their age when they were given up.
        pub ack: Percentiles,
        pub end_to_end: Percentiles,
    }

    /// In milliseconds. All are 0 when `count` is.
    #[derive(Copy)]
    pub struct Percentiles {
        pub count: u64,
        pub p50: f64,
        pub p90: f64,
        pub p99: f64,
        pub p999: f64,
        pub max: f64,
    }

    pub struct CurvePoint {
        /// 0 to 100.
        pub percentile: f64,
        pub ack_ms: f64,
        pub end_to_end_ms: f64,
    }

    /// What finished during one step of the timeline.
    pub struct Point {
        /// The end of the step.
        pub at_s: f64,
        pub records_per_s: f64,
        pub mb_per_s: f64,
        pub consumed_per_s: f64,
        pub lag_records: u64,
        pub latency_ms: Latencies,
    }

    /// Records acknowledged and not yet read, averaged over the subscriptions.
    pub struct ConsumerLag {
        pub max_records: u64,
        /// When the producers had finished.
        pub final_records: u64,
        /// From the consumers' start on a backlog until they had worked it off.
        pub backlog_drain_s: Option<f64>,
        /// The acknowledgements during that time.
        pub backlog_ack_ms: Option<Percentiles>,
    }

    pub struct Audit {
        /// False too if nothing was acknowledged, or the log could not be read back.
        pub passed: bool,
        /// What an acknowledgement promised in this run.
        pub meaning: String,
        /// What the live consumers saw. None without any.
        pub live: Option<Findings>,
        /// The log, read from its start after the run. None if that failed, or was not asked for.
        pub log: Option<Findings>,
        /// None without `--groups`.
        pub groups: Option<GroupFindings>,
        /// None without `--transactional`.
        pub transactions: Option<TransactionFindings>,
    }

    /// The first three count transactions, in the reading that shows most.
    pub struct TransactionFindings {
        /// Some of its records were read, and not all.
        pub torn: u64,
        /// Committed, and not all read.
        pub lost: u64,
        /// Aborted, and read in whole or in part.
        pub aborted_read: u64,
        /// How often a group had an offset from a transaction that had not committed.
        pub stray_offsets: u64,
        /// How often it lacked that of the last commit.
        pub missing_offsets: u64,
        /// How often a last stable offset stood still, behind the high watermark, for longer than any transaction may.
        pub stuck: u64,
        /// How often one fell.
        pub gone_back: u64,
        /// The longest that one was seen to stand still so, which is no damage.
        pub longest_hold_ms: f64,
        /// The first few, described.
        pub examples: Vec<String>,
    }

    pub struct GroupFindings {
        /// Those that were acknowledged.
        pub commits: u64,
        /// Records that a member read again after a rebalance, which is no damage. Nothing else counts them.
        pub redelivered: u64,
        /// How often a coordinator gave a partition's offset as less than it had acknowledged.
        pub rewound: u64,
        /// The first few of those, described.
        pub examples: Vec<String>,
    }

    pub struct KilledConsumer {
        pub group: String,
        pub partitions: usize,
    }

    pub struct Findings {
        pub read: u64,
        /// Acknowledged, and not read. For the log, also those that a live consumer had read.
        pub lost: u64,
        pub duplicated: u64,
        /// Read after a later record of the same producer and partition.
        pub reordered: u64,
        /// Not a value that this run sent to that partition.
        pub corrupt: u64,
        /// Read, although the producer reported it as not written.
        pub phantom: u64,
        /// Pairs of a producer and a partition whose records are not at the offsets that were acknowledged.
        pub misplaced: u64,
        /// The first few, described.
        pub examples: Vec<String>,
    }

    pub struct Victim {
        pub broker: i32,
        pub address: String,
        /// Of "partition leader", "follower", "controller" and "Raft leader".
        pub roles: Vec<String>,
        pub partitions_led: usize,
        pub partitions_followed: usize,
        /// The brokers that were hit with it: all the rest by `kill-all`, and the far end by `cut-link`.
        pub others: Vec<i32>,
    }

    /// When each step was seen from outside, in milliseconds after the injection. None if it did not happen.
    #[derive(Copy)]
    pub struct Anatomy {
        /// The victim's registration left the quorum.
        pub detection_ms: Option<f64>,
        /// Another broker became the controller.
        pub controller_ms: Option<f64>,
        /// The quorum held a new leader or ISR for every partition that had relied on the victim.
        pub election_ms: Option<f64>,
        /// The brokers had acted on that: the new leaders were leading, and the metadata showed it.
        pub leader_and_isr_ms: Option<f64>,
        /// The last partition acknowledged its first record that was due after the injection, or the longest stall
        /// ended, whichever was later. None if no acknowledgement ended that stall.
        pub first_ack_ms: Option<f64>,
        /// The harm was undone: the victim was restarted, say, or thawed.
        pub healed_ms: Option<f64>,
        pub full_isr_ms: Option<f64>,
    }

    pub struct Phases {
        /// Up to 5 s before the injection.
        pub before: Latencies,
        /// From the injection until every ISR was full again.
        pub during: Latencies,
        /// Up to 5 s after that.
        pub after: Latencies,
    }

    pub struct BrokerFigures {
        /// How much each BrokerStatus counter rose under load, summed over brokers and restarts.
        pub counters: BTreeMap<String, u64>,
        /// The same, while the audit read the log back.
        pub read_back_counters: BTreeMap<String, u64>,
        pub sessions_expired: u64,
        /// Of all brokers together, while measuring. This and the next two are known only for a local cluster,
        /// or with `--broker-pid`.
        pub cpu_s: Option<f64>,
        /// For each GB of acknowledged values.
        pub cpu_s_per_gb: Option<f64>,
        /// The most that any one broker had resident.
        pub peak_memory_bytes: Option<u64>,
    }

    pub struct GeneratorFigures {
        pub cpu_s: f64,
        /// The share of a core that its busiest thread used.
        pub busiest_thread: f64,
        pub peak_memory_bytes: u64,
        /// How late records were handed to a producer that had room for them. It is part of their latency.
        pub send_delay_ms: Percentiles,
    }

    pub struct SweepStep {
        pub rate: u64,
        pub records_per_s: f64,
        pub p99_ms: f64,
        pub within_limit: bool,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FaultReport {
    pub kind: FaultKind,
    /// When it was injected.
    pub at_s: f64,
    /// None if it hit no broker.
    pub victim: Option<Victim>,
    #[serde(default)]
    pub consumer: Option<KilledConsumer>,
    /// By the proxy, in a local cut.
    #[serde(default)]
    pub dropped_bytes: Option<u64>,
    /// For `kill-mid-commit`: the decided transactions that a new coordinator finished. None if the kill missed.
    #[serde(default)]
    pub resumed_transactions: Option<u64>,
    /// The longest that any partition had a record waiting and acknowledged none, around the fault. For a consumer,
    /// how long it took until all its partitions had new owners.
    pub unavailable_ms: f64,
    /// When that stall began, after the injection.
    #[serde(default)]
    pub unavailable_from_ms: f64,
    pub anatomy: Anatomy,
    pub latency_ms: Phases,
}

/// From best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    #[default]
    Passed,
    ThresholdMissed,
    /// The run did not do what was asked, so its figures mean little.
    Broken,
    AuditFailed,
}

impl Outcome {
    pub(crate) fn verdict(self) -> &'static str {
        match self {
            Self::Passed => "PASSED",
            Self::ThresholdMissed => "FAILED: a threshold was missed",
            Self::Broken => "FAILED: the run was broken",
            Self::AuditFailed => "FAILED: the audit found damage",
        }
    }

    /// 2 is taken by usage errors.
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Passed => 0,
            Self::Broken => 1,
            Self::AuditFailed => 3,
            Self::ThresholdMissed => 4,
        }
    }
}

impl Report {
    pub fn load(path: &Path) -> Result<Self> {
        let not_ours = || format!("{} is not a result of millrace loadgen", path.display());
        let json: serde_json::Value = serde_json::from_str(&crate::read_text(path)?).with_context(not_ours)?;
        let version = json["schema_version"].as_u64().filter(|_| json["records"].is_object()).with_context(not_ours)?;
        ensure!(
            version == u64::from(SCHEMA_VERSION),
            "{} has schema version {version}, and this program reads version {SCHEMA_VERSION}",
            path.display()
        );
        serde_json::from_value(json).with_context(not_ours)
    }

    /// For writes.
    pub fn longest_unavailable_ms(&self) -> Option<f64> {
        self.faults.iter().filter(|fault| fault.consumer.is_none()).map(|fault| fault.unavailable_ms).reduce(f64::max)
    }

    /// Whether the load ran to its end and every record was acknowledged. If not, latencies are only lower bounds.
    pub(crate) fn is_whole(&self) -> bool {
        self.records.acked == self.records.scheduled && self.stopped_early.is_none()
    }

    pub(crate) fn fail(&mut self, outcome: Outcome, problem: String) {
        self.outcome = self.outcome.max(outcome);
        self.problems.push(problem);
    }
}

impl FaultReport {
    /// What became of a killed consumer's partitions.
    pub(crate) fn consumer_story(&self) -> Option<String> {
        let (KilledConsumer { group, partitions }, ms) = (self.consumer.as_ref()?, figure(self.unavailable_ms));
        Some(format!("A member of {group} had {partitions} of the partitions, which were unread for {ms} ms."))
    }
}

impl Victim {
    /// Such as "broker 1", or "broker 1 with 0 and 2".
    pub(crate) fn names(&self) -> String {
        let others: Vec<_> = self.others.iter().map(i32::to_string).collect();
        format!("broker {}{}{}", self.broker, if others.is_empty() { "" } else { " with " }, others.join(" and "))
    }
}

impl Findings {
    pub fn is_clean(&self) -> bool {
        [self.lost, self.duplicated, self.reordered, self.corrupt, self.phantom, self.misplaced] == [0; 6]
    }
}
