//! The command-line options that describe a workload.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::{Acks, Compression, Driver, Fault, Keys, Rate, Workload, file};
use crate::units::{bytes, duration, fraction};

/// Three replicas of half an hour come to 11 GB, and a wiped broker fetches its third of that in seconds.
const CHAOS_RATE: u64 = 2000;
/// Of which two are transactional, so that open transactions overlap each other and plain records.
const CHAOS_PRODUCERS: usize = 3;
const CHAOS_TRANSACTION_SIZE: usize = 50;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Workload")]
pub struct Flags {
    /// A workload file, which the options below override
    #[arg(long, short, value_name = "FILE")]
    workload: Option<PathBuf>,

    /// What the reports call this run
    #[arg(long)]
    name: Option<String>,

    /// Records a second, or max for as many as the cluster can take and deliver [default: 20000; 2000 with --chaos]
    #[arg(long, value_name = "N|max")]
    rate: Option<Rate>,

    /// How long to measure [default: 20s]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    duration: Option<Duration>,

    /// Load before that, which is audited but not measured [default: 0]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    warmup: Option<Duration>,

    /// A fault, when to inject it, and when to heal it (3s later; a stall 8s; a restart at once): kill-leader@8s,
    /// freeze-follower@5s+10s. The kinds are kill-, freeze-, cut-, wipe- or stall- with leader or follower, and
    /// kill-controller, kill-all, cut-link, restart, kill-consumer, kill-coordinator and kill-mid-commit.
    /// May be repeated
    #[arg(long = "fault", value_name = "KIND@WHEN[+LENGTH]")]
    faults: Vec<Fault>,

    /// With --local, draw faults of every kind from this number, for the whole of --duration
    #[arg(long, value_name = "SEED", conflicts_with = "faults")]
    chaos: Option<u64>,

    /// The size of a record's value [default: 1024]
    #[arg(long, value_parser = bytes, value_name = "BYTES")]
    size: Option<u64>,

    /// [default: 1]
    #[arg(long, value_name = "N")]
    topics: Option<usize>,

    /// Of each topic [default: 24]
    #[arg(long, value_name = "N")]
    partitions: Option<usize>,

    /// Of each partition [default: 3, or every broker if there are fewer]
    #[arg(long, value_name = "N")]
    replicas: Option<u16>,

    /// A setting for the topics, such as durability=written. May be repeated
    #[arg(long = "topic-config", short = 'c', value_name = "KEY=VALUE")]
    topic_settings: Vec<String>,

    /// Each writes to every partition [default: 1; 3 with --chaos; at least --transactional]
    #[arg(long, value_name = "N")]
    producers: Option<usize>,

    /// How many of the producers write in transactions, which also commit an offset [default: 0; 2 with --chaos]
    #[arg(long, value_name = "N")]
    transactional: Option<usize>,

    /// The records in a transaction [default: 10; 50 with --chaos]
    #[arg(long, value_name = "N")]
    transaction_size: Option<usize>,

    /// The share of transactions to abort or abandon, whose records are then sent again [default: 0.1]
    #[arg(long, value_parser = fraction, value_name = "FRACTION")]
    abort_ratio: Option<f64>,

    /// How many times each record is read live; 0 for no consumers [default: 1]
    #[arg(long, value_name = "N")]
    subscriptions: Option<usize>,

    /// How many consumers share each subscription [default: 1]
    #[arg(long, value_name = "N")]
    consumers: Option<usize>,

    /// Make each subscription a consumer group that commits its offsets
    #[arg(long)]
    groups: bool,

    /// How long a group waits for a silent member [default: 6s]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    session_timeout: Option<Duration>,

    /// [default: none]
    #[arg(long)]
    keys: Option<Keys>,

    /// Without keys, fill a batch for one partition before going on to the next, as Kafka's producers do
    #[arg(long)]
    sticky: bool,

    /// The share of each value that is random; the rest compresses to nothing [default: 1]
    #[arg(long, value_parser = fraction, value_name = "FRACTION")]
    random_ratio: Option<f64>,

    /// How many different values to send [default: enough that no batch holds one twice]
    #[arg(long, value_name = "N")]
    payload_pool: Option<usize>,

    /// Cut the values from this file
    #[arg(long, value_name = "FILE")]
    payload_file: Option<PathBuf>,

    /// Start the consumers once this much is written, and run until they have caught up
    #[arg(long, value_parser = bytes, value_name = "BYTES")]
    backlog: Option<u64>,

    /// How much of the backlog they must work off [default: 1]
    #[arg(long, value_parser = fraction, value_name = "FRACTION")]
    backlog_drain_ratio: Option<f64>,

    /// Write the backlog as fast as possible, and start --rate only with the consumers
    #[arg(long)]
    prefill: bool,

    /// Audit only what the live consumers see, as when retention deletes records during the run
    #[arg(long)]
    no_read_back: bool,

    /// The client. kafka needs a program that was built with --features kafka-driver [default: native]
    #[arg(long)]
    driver: Option<Driver>,

    /// A setting for librdkafka, such as fetch.wait.max.ms=100. May be repeated
    #[arg(long = "client-config", short = 'K', value_name = "KEY=VALUE")]
    client_settings: Vec<String>,

    /// [default: all]
    #[arg(long)]
    acks: Option<Acks>,

    /// [default: none]
    #[arg(long)]
    compression: Option<Compression>,

    /// The size at which a batch is full [default: 512KiB]
    #[arg(long, value_parser = bytes, value_name = "BYTES")]
    batch_size: Option<u64>,

    /// How long a batch waits for more records [default: 1ms]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    linger: Option<Duration>,

    /// How long a record is retried before it counts as failed [default: 30s]
    #[arg(long, value_parser = duration, value_name = "TIME")]
    delivery_timeout: Option<Duration>,
}

impl Flags {
    /// The defaults, under the file, under the options. Also returns warnings about the file.
    pub fn resolve(&self) -> Result<(Workload, Vec<String>)> {
        let (mut workload, warnings) = self.workload.as_deref().map(file::load).transpose()?.unwrap_or_default();
        if self.chaos.is_some() && self.workload.is_none() {
            workload.rate = Rate::new(CHAOS_RATE);
            (workload.producers, workload.transaction_size) = (CHAOS_PRODUCERS, CHAOS_TRANSACTION_SIZE);
            // What chaos refuses is reported as such, and not as the fault of an option that was never given.
            if self.acks.is_none_or(|acks| acks == Acks::All) && !self.prefill {
                workload.transactional = self.producers.unwrap_or(usize::MAX).min(CHAOS_PRODUCERS - 1);
            }
        }
        macro_rules! take {
            ($($field:ident),*) => {$(
                if let Some(value) = self.$field.clone() {
                    workload.$field = value.into();
                }
            )*};
        }
        take!(name, rate, duration, warmup, topics, partitions, replicas, producers, subscriptions, consumers, keys);
        take!(random_ratio, payload_pool, backlog_drain_ratio, acks, compression, linger, delivery_timeout, driver);
        (workload.prefill, workload.sticky, workload.read_back) = (self.prefill, self.sticky, !self.no_read_back);
        take!(session_timeout, transactional, transaction_size, abort_ratio);
        workload.producers = self.producers.unwrap_or(workload.producers.max(workload.transactional));
        workload.groups |= self.groups;
        if self.random_ratio.is_some() || self.payload_file.is_some() {
            workload.payload_file.clone_from(&self.payload_file);
        }
        workload.size = self.size.map_or(workload.size, |size| size as usize);
        workload.batch_bytes = self.batch_size.map_or(workload.batch_bytes, |size| size as usize);
        workload.backlog_bytes = self.backlog.unwrap_or(workload.backlog_bytes);
        for (given, settings) in [
            (&self.topic_settings, &mut workload.topic_settings),
            (&self.client_settings, &mut workload.client_settings),
        ] {
            for setting in given {
                let (key, value) = crate::split_setting(setting)?;
                settings.insert(key.to_owned(), value.to_owned());
            }
        }
        workload.chaos_seed = self.chaos;
        if !self.faults.is_empty() || self.chaos.is_some() {
            workload.faults.clone_from(&self.faults);
        }
        workload.faults.sort_by_key(|fault| fault.at);
        workload.check()?;
        Ok((workload, warnings))
    }
}
