//! A run in a screenful.

use std::collections::BTreeMap;

use super::{Document, FaultReport, Findings, GroupFindings, Percentiles, Report};
use crate::units::show_bytes;
use crate::workload::{Driver, Keys, name_of};

impl Report {
    pub fn summary(&self) -> Document {
        let mut page = Document::default();
        page.heading(format!("Load test: {}", self.workload.name));
        self.describe_setup(&mut page);
        self.describe_sweep(&mut page);
        self.describe_load(&mut page);
        latency_table(&mut page, &[("acknowledged", self.latency_ms.ack), ("end to end", self.latency_ms.end_to_end)]);
        match self.workload.chaos_seed {
            Some(seed) => self.describe_chaos(seed, &mut page),
            None => self.faults.iter().for_each(|fault| describe_fault(&mut page, fault)),
        }
        self.describe_audit(&mut page);
        page.heading(self.outcome.verdict().to_owned());
        self.describe_problems(&mut page);
        page
    }

    pub(crate) fn describe_problems(&self, page: &mut Document) {
        self.problems.iter().for_each(|text| page.fact("Problem", text));
        self.stopped_early.iter().for_each(|reason| page.fact("Warning", format!("Stopped early: {reason}.")));
        self.warnings.iter().for_each(|text| page.fact("Warning", text));
        self.left_behind.iter().for_each(|text| page.fact("Left behind", text));
    }

    pub(crate) fn describe_sweep(&self, page: &mut Document) {
        if !self.sweep.is_empty() {
            let rows = self.sweep.iter().map(|step| {
                let verdict = if step.within_limit { "yes" } else { "no" };
                vec![step.rate.to_string(), format!("{:.0}", step.records_per_s), figure(step.p99_ms), verdict.into()]
            });
            page.table(&["rate tried", "records/s", "p99 ms", "within limit"], rows);
        }
    }

    pub(crate) fn describe_setup(&self, page: &mut Document) {
        let Self { workload: load, cluster, host, .. } = self;
        let mut traffic = format!("{} records/s of {} bytes for {:?}", load.rate, load.size, load.duration);
        let extras = [
            (!load.warmup.is_zero(), format!("after {:?} of warm-up", load.warmup)),
            (load.keys != Keys::None, format!("{} keys", name_of(&load.keys))),
            (load.sticky, "a batch to each partition in turn".to_owned()),
            (load.random_ratio < 1.0, format!("{:.0}% random", load.random_ratio * 100.0)),
            (
                load.transactional > 0,
                format!("{} in transactions of {}", counted(load.transactional, "producer"), load.transaction_size),
            ),
            (load.backlog_bytes > 0, format!("a backlog of {}", show_bytes(load.backlog_bytes))),
        ];
        extras.iter().filter(|(applies, _)| *applies).for_each(|(_, text)| traffic += &format!(", {text}"));
        load.chaos_seed.inspect(|seed| traffic += &format!(", chaos from seed {seed}"));
        page.fact("Load", traffic);

        let settings: String = load.topic_settings.iter().map(|(key, value)| format!(", {key}={value}")).collect();
        let (partitions, replicas) = (counted(load.partitions, "partition"), load.replicas.unwrap_or(0).into());
        page.fact("Topics", format!("{} x {partitions}, {}{settings}", load.topics, counted(replicas, "replica")));
        let settings: String = load.client_settings.iter().map(|(key, value)| format!(", {key}={value}")).collect();
        let driver = if self.is_native() { String::new() } else { format!(", on librdkafka{settings}") };
        page.fact(
            "Clients",
            format!(
                "{} (acks={}, compression {}, batch size {}, linger {:?}), {}{driver}",
                counted(load.producers, "producer"),
                name_of(&load.acks),
                name_of(&load.compression),
                load.batch_bytes,
                load.linger,
                counted(load.subscriptions * load.consumers, "consumer"),
            ),
        );

        let brokers = counted(cluster.brokers.len(), if cluster.local { "local broker" } else { "broker" });
        let shards = counted(cluster.brokers.iter().map(|broker| usize::from(broker.shards)).sum(), "shard");
        let settings: String = cluster.settings.iter().map(|setting| format!(", {setting}")).collect();
        let shards = if self.is_native() { format!(", {shards} in all") } else { String::new() };
        let security = if matches!(&*cluster.security, "" | "PLAINTEXT") {
            String::new()
        } else {
            format!(", {}", cluster.security)
        };
        page.fact("Cluster", format!("{brokers}{shards}{security}{settings}"));
        let disk = host.filesystem.as_ref().map(|disk| format!(", {} on {}", disk.kind, disk.device));
        let (cores, memory) = (counted(host.cores, "core"), show_bytes(host.memory_bytes));
        page.fact(
            "Host",
            format!("{}, {cores}, {memory}, Linux {}{}", host.cpu, host.kernel, disk.unwrap_or_default()),
        );
    }

    /// If not, nothing is known of shards and of the brokers' counters.
    fn is_native(&self) -> bool {
        self.workload.driver == Driver::Native
    }

    pub(crate) fn describe_load(&self, page: &mut Document) {
        let Self { throughput: rates, records, consumer_lag: lag, brokers, generator, .. } = self;
        let stored = self.is_native().then(|| format!(" ({:.1} MB/s stored by all replicas)", rates.stored_mb_per_s));
        let stored = stored.unwrap_or_default();
        page.heading(format!("{:.0} records/s, {:.1} MB/s{stored}", rates.records_per_s, rates.mb_per_s));
        let (acked, failed, unsent) = (records.acked, records.failed, records.unsent);
        page.fact("Records", format!("{acked} acknowledged, {failed} failed, {unsent} unsent"));
        self.describe_transactions(page);
        if self.workload.subscriptions > 0 {
            let drained = lag.backlog_drain_s.map(|seconds| format!("; backlog drained in {seconds:.1} s"));
            let meanwhile =
                lag.backlog_ack_ms.map(|ack| format!(", with a p99 acknowledgement of {} ms", figure(ack.p99)));
            let drained = drained.map(|drained| drained + &meanwhile.unwrap_or_default());
            let behind = format!("at most {} records behind, {} at the end", lag.max_records, lag.final_records);
            page.fact(
                "Consumers",
                format!("{:.1} MB/s, {behind}{}", rates.consumed_mb_per_s, drained.unwrap_or_default()),
            );
        }
        let mut cost = Vec::new();
        if self.is_native() {
            page.fact("Fetched", paths(&brokers.counters, "fetch"));
            page.fact("Replicated", paths(&brokers.counters, "replicate"));
            page.fact("Read back", paths(&brokers.read_back_counters, "fetch"));
            cost.push(format!("{} expired", counted(brokers.sessions_expired as usize, "session")));
        }
        if let (Some(per_gb), Some(memory)) = (brokers.cpu_s_per_gb, brokers.peak_memory_bytes) {
            cost.push(format!("{per_gb:.2} CPU-s per GB, {} peak memory in the largest", show_bytes(memory)));
        }
        if !cost.is_empty() {
            page.fact("Brokers", cost.join(", "));
        }
        let (memory, delay) = (show_bytes(generator.peak_memory_bytes), figure(generator.send_delay_ms.p99));
        page.fact(
            "Generator",
            format!("{:.1} CPU-s, {memory} peak memory, p99 send delay {delay} ms", generator.cpu_s),
        );
    }

    pub(crate) fn describe_audit(&self, page: &mut Document) {
        page.heading(format!("Audit {}", if self.audit.passed { "passed" } else { "failed" }));
        let views = [("live consumers", &self.audit.live), ("log read back", &self.audit.log)];
        let views = views.into_iter().filter_map(|(name, findings)| Some((name, findings.as_ref()?)));
        let row = |(name, it): (&str, &Findings)| {
            let counts = [it.read, it.lost, it.duplicated, it.reordered, it.corrupt, it.phantom, it.misplaced];
            [name.to_owned()].into_iter().chain(counts.map(|count| count.to_string())).collect()
        };
        let header = ["records", "read", "lost", "duplicated", "reordered", "corrupt", "phantom", "misplaced"];
        page.table(&header, views.clone().map(row));
        for (name, findings) in views {
            findings.examples.iter().for_each(|example| page.fact("Found", format!("{name}, {example}")));
        }
        if let Some(GroupFindings { commits, redelivered, rewound, examples }) = &self.audit.groups {
            page.fact(
                "Groups",
                format!("{commits} commits, {rewound} offsets gone back, {redelivered} records read again"),
            );
            examples.iter().for_each(|example| page.fact("Found", example));
        }
        self.describe_transaction_audit(page);
        page.fact("Meaning", &self.audit.meaning);
    }
}

fn describe_fault(page: &mut Document, fault: &FaultReport) {
    let FaultReport { kind, at_s, victim, unavailable_ms, anatomy, latency_ms, .. } = fault;
    if let Some(story) = fault.consumer_story() {
        page.heading(format!("{kind} at {at_s:.1} s"));
        return page.fact("Victim", story);
    }
    let Some(victim) = victim else { return page.heading(format!("{kind} at {at_s:.1} s hit nothing")) };
    page.heading(format!("{kind} at {at_s:.1} s: writes unavailable for {} ms", figure(*unavailable_ms)));
    let (roles, led) = (victim.roles.join(", "), counted(victim.partitions_led, "partition"));
    page.fact(
        "Victim",
        format!("broker {} ({roles}): led {led}, followed {}", victim.broker, victim.partitions_followed),
    );
    if !victim.others.is_empty() {
        page.fact("Hit", victim.names());
    }
    fault.dropped_bytes.inspect(|&bytes| page.fact("Dropped", show_bytes(bytes)));
    fault.resumed_transactions.inspect(|&count| page.fact("Resumed", counted(count as usize, "decided transaction")));
    let steps = [
        ("detected", anatomy.detection_ms),
        ("new controller", anatomy.controller_ms),
        ("elected", anatomy.election_ms),
        ("LeaderAndIsr", anatomy.leader_and_isr_ms),
        ("first ack", anatomy.first_ack_ms),
        ("healed", anatomy.healed_ms),
        ("full ISR", anatomy.full_isr_ms),
    ];
    let steps: Vec<_> = steps.iter().filter_map(|(name, at)| Some(format!("{name} {:.0}", (*at)?))).collect();
    page.fact("After (ms)", steps.join(", "));
    let phases = [("before", &latency_ms.before), ("during", &latency_ms.during), ("after", &latency_ms.after)];
    latency_table(page, &phases.map(|(name, latencies)| (name, latencies.ack)));
}

pub(crate) fn latency_table(page: &mut Document, rows: &[(&str, Percentiles)]) {
    let row = |(name, it): &(&str, Percentiles)| {
        [name.to_string()].into_iter().chain([it.p50, it.p90, it.p99, it.p999, it.max].map(figure)).collect()
    };
    page.table(
        &["latency, ms ", "p50", "p90", "p99", "p99.9", "max"],
        rows.iter().filter(|it| it.1.count > 0).map(row),
    );
}

fn paths(counters: &BTreeMap<String, u64>, purpose: &str) -> String {
    let bytes = |path| show_bytes(counters.get(&format!("{purpose}_bytes_{path}")).copied().unwrap_or(0));
    format!("{} from the cache, {} by splice, {} copied", bytes("cache"), bytes("splice"), bytes("copy"))
}

pub(super) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// About three significant digits.
pub(crate) fn figure(value: f64) -> String {
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$}")
}
