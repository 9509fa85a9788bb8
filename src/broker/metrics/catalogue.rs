//! Every metric. Each is also listed in `docs/metrics.md`, and a test compares the two.

use std::sync::Arc;
use std::time::SystemTime;

use bytes::Bytes;
use millrace_wire::client::QuorumRole;
use millrace_wire::{BrokerId, PartitionState, Revision};

use super::RequestType;
use super::collector::Sample;
use super::lag::Lags;
use super::page::Page;
use crate::broker::control::Report;
use crate::broker::ops::Totals;
use crate::broker::shard::Common;
use crate::controller::Tally;
use crate::runtime::usage::{ExecutorUsage, ProcessUsage};
use crate::runtime::{Histogram, logging, process};

pub struct Scrape<'a> {
    pub common: &'a Common,
    /// By shard, as is `answered`.
    pub samples: Vec<Sample>,
    pub answered: Vec<bool>,
    pub control: Option<(Report, ExecutorUsage)>,
    pub lags: Lags,
}

/// There is no `scrape` while the broker recovers its logs.
pub fn render(started: SystemTime, scrape: Option<&Scrape>) -> Bytes {
    let mut page = Page::default();
    let report = scrape.and_then(|scrape| scrape.control.as_ref()).map(|(report, _)| report);
    page.gauge("millrace_ready", "Whether /readyz succeeds.").flag(report.is_some_and(|it| it.unready.is_none()));
    process(&mut page, started);
    if let Some(scrape) = scrape {
        scrape.broker(&mut page);
        scrape.clients(&mut page);
        scrape.refusals(&mut page);
        scrape.transactions(&mut page);
        scrape.disk(&mut page);
        scrape.shards(&mut page);
        groups(&mut page, &scrape.lags);
    }
    if let Some(report) = report {
        partitions(&mut page, report);
        controller(&mut page, report);
        quorum(&mut page, report);
    }
    page.finish()
}

fn process(page: &mut Page, started: SystemTime) {
    let usage = ProcessUsage::now();
    page.gauge("process_start_time_seconds", "When the process started, since 1970.")
        .if_known(started.duration_since(SystemTime::UNIX_EPOCH).ok().map(|since| since.as_secs_f64()));
    page.counter("process_cpu_seconds_total", "Time on a core, in all threads.")
        .if_known(usage.as_ref().map(|it| it.cpu.as_secs_f64()));
    page.gauge("process_resident_memory_bytes", "Memory in use.").if_known(usage.as_ref().map(|it| it.resident_bytes));
    page.gauge("process_open_fds", "Open descriptors.").if_known(usage.map(|it| it.descriptors));
    page.gauge("process_max_fds", "The limit on descriptors.").value(process::descriptor_limit());
    page.counter("millrace_logging_dropped_lines_total", "Log lines that standard error did not take.")
        .value(logging::dropped_lines());
}

impl Scrape<'_> {
    fn sum(&self, part: fn(&Totals) -> u64) -> u64 {
        self.samples.iter().map(|sample| part(&sample.totals)).sum()
    }

    fn broker(&self, page: &mut Page) {
        let Common { config, control, .. } = self.common;
        page.gauge("millrace_broker_info", "Always 1.")
            .labelled(&[("broker", &config.broker_id.to_string()), ("version", env!("CARGO_PKG_VERSION"))], 1);
        page.gauge("millrace_memory_limit_bytes", "The setting memory.").value(config.memory.total_bytes);
        page.counter("millrace_sessions_expired_total", "Times that this broker lost its session.")
            .value(control.sessions_expired());
    }

    fn clients(&self, page: &mut Page) {
        // The first reference is not a connection's.
        page.gauge("millrace_connections", "Open client connections.")
            .value(Arc::strong_count(&self.common.clients) - 1);
        page.histogram("millrace_request_duration_seconds", "From a request's last byte until its response is ready.");
        for request in RequestType::all() {
            let durations: Histogram = self.samples.iter().map(|sample| sample.requests.of(request)).sum();
            let (protocol, name) = request.names();
            if durations.count() > 0 || matches!(name, "Produce" | "Fetch") {
                page.durations(&[("protocol", protocol), ("request", name)], &durations);
            }
        }
        page.counter("millrace_fetched_bytes_total", "Batches sent to consumers, by the way they went.").by(
            "path",
            [
                ("cache", self.sum(|it| it.counters.fetched.cache)),
                ("splice", self.sum(|it| it.counters.fetched.splice)),
                ("copy", self.sum(|it| it.counters.fetched.copy)),
            ],
        );
        page.counter("millrace_cache_hits_total", "Reads for consumers that the tail cache served.")
            .value(self.sum(|it| it.counters.cache_hits));
        page.counter("millrace_cache_misses_total", "Reads for consumers that went to a segment.")
            .value(self.sum(|it| it.counters.cache_misses));
        page.counter("millrace_replicated_bytes_total", "Batches sent to followers, by the way they went.").by(
            "path",
            [
                ("cache", self.sum(|it| it.counters.replicated.cache)),
                ("copy", self.sum(|it| it.counters.replicated.copy)),
            ],
        );
    }

    fn refusals(&self, page: &mut Page) {
        page.counter("millrace_failed_logins_total", "SASL logins that failed.")
            .value(self.sum(|it| it.counters.failed_logins));
        page.counter("millrace_acl_denials_total", "Operations that the ACLs refused.")
            .value(self.sum(|it| it.counters.denials));
        page.counter("millrace_throttled_seconds_total", "Time that requests were held for their quotas.")
            .value(self.sum(|it| it.counters.throttled_us) as f64 / 1e6);
    }

    fn transactions(&self, page: &mut Page) {
        let committed = ("committed", self.sum(|it| it.counters.transactions.committed));
        page.counter("millrace_transactions_ended_total", "Transactions that ended with this broker as coordinator.")
            .by("outcome", [committed, ("aborted", self.sum(|it| it.counters.transactions.aborted))]);
        page.counter("millrace_transaction_timeouts_total", "Transactions that it aborted for taking too long.")
            .value(self.sum(|it| it.counters.transactions.timed_out));
        let open = ("open", self.sum(|it| it.transactions_open));
        page.gauge("millrace_unfinished_transactions", "Those that are open, or decided and short of markers.")
            .by("state", [open, ("completing", self.sum(|it| it.transactions_completing))]);
        page.gauge("millrace_oldest_transaction_seconds", "The age of the oldest of them.")
            .if_known(self.samples.iter().map(|sample| sample.oldest_transaction).max().map(|age| age.as_secs_f64()));
        page.gauge("millrace_idlest_transaction_seconds", "The longest silence of one open in a partition here.")
            .if_known(self.samples.iter().map(|sample| sample.idlest_transaction).max().map(|age| age.as_secs_f64()));
        page.gauge("millrace_unstable_records", "Offsets past the last stable one, in the partitions led here.")
            .value(self.sum(|it| it.unstable_records));
    }

    fn disk(&self, page: &mut Page) {
        page.counter("millrace_appended_bytes_total", "Batches appended, by leaders and followers.")
            .value(self.sum(|it| it.appended_bytes));
        page.histogram("millrace_sync_duration_seconds", "Syncs, and writes that sync themselves.")
            .durations(&[("log", "data")], &self.samples.iter().map(|sample| &sample.usage.syncs).sum());
        if let Some((_, usage)) = &self.control {
            page.durations(&[("log", "quorum")], &usage.syncs);
        }
        let space = self.common.volume.space();
        page.gauge("millrace_disk_size_bytes", "The filesystem of log.dirs.").if_known(space.map(|[size, _]| size));
        page.gauge("millrace_disk_free_bytes", "What the broker may use of it.").if_known(space.map(|[_, free]| free));
        page.gauge("millrace_disk_full", "Whether records are refused for lack of space.")
            .flag(self.common.volume.is_full());
        page.gauge("millrace_stored_bytes", "Batches in this broker's replicas.").value(self.sum(|it| it.stored_bytes));
        page.counter("millrace_retention_deleted_bytes_total", "Segments deleted from the start of logs.")
            .value(self.sum(|it| it.cleaning.deleted_bytes));
        page.counter("millrace_compaction_read_bytes_total", "Segments that compaction rewrote, as they were before.")
            .value(self.sum(|it| it.cleaning.compacted_bytes));
        page.counter("millrace_compaction_removed_bytes_total", "How much smaller that made them.")
            .value(self.sum(|it| it.cleaning.reclaimed_bytes));
        page.counter("millrace_scrubbed_bytes_total", "Segments read in search of damage.")
            .value(self.sum(|it| it.scrubbed_bytes));
        page.gauge("millrace_replicas", "Replicas on this broker.").value(self.sum(|it| it.replicas));
        page.gauge("millrace_leaders", "Those that lead.").value(self.sum(|it| it.leaders));
        page.gauge("millrace_damaged_replicas", "Those with damage that is not yet repaired.")
            .value(self.sum(|it| it.damaged_replicas));
    }

    fn shards(&self, page: &mut Page) {
        let names = || (0..self.samples.len()).map(|index| index.to_string());
        page.counter("millrace_shard_busy_seconds_total", "Time that a shard had work to do.")
            .by("shard", names().zip(self.samples.iter().map(|sample| sample.usage.busy.as_secs_f64())));
        page.gauge("millrace_shard_responsive", "Whether it answered this scrape within a second.")
            .by("shard", names().zip(self.answered.iter().copied().map(u8::from)));
        page.gauge("millrace_shard_oldest_write_seconds", "The age of its oldest unfinished write.")
            .by("shard", names().zip(self.samples.iter().map(|sample| sample.writing.as_secs_f64())));
    }
}

fn groups(page: &mut Page, lags: &Lags) {
    page.gauge("millrace_group_lag_records", "Offsets from a group's commits to the high watermarks of a topic.");
    lags.records.iter().for_each(|((group, topic), lag)| page.labelled(&[("group", group), ("topic", topic)], lag));
    page.gauge("millrace_group_lag_omitted_series", "Pairs of a group and a topic whose lag is not shown.")
        .by("reason", [("limit", lags.over_limit), ("unanswered", lags.unknown)]);
}

/// As in Kafka, one broker counts each partition, so that a sum over brokers is the cluster's.
fn partitions(page: &mut Page, report: &Report) {
    let all = || report.metadata.topics.values().flat_map(|topic| &topic.partitions).filter(|_| report.is_current);
    let led = || all().filter(|state| state.leader == report.quorum.broker);
    let is_short = |state: &&PartitionState| state.isr.len() < state.min_isr as usize;
    page.gauge("millrace_offline_partitions", "Partitions without a leader. The controller counts them.")
        .value(all().filter(|state| report.is_controller && state.leader == BrokerId::NONE).count());
    page.gauge("millrace_under_replicated_partitions", "Partitions led here with a replica outside the ISR.")
        .value(led().filter(|state| state.is_under_replicated()).count());
    page.gauge("millrace_under_min_isr_partitions", "Partitions led here that are below min.insync.replicas.")
        .value(led().filter(is_short).count());
    page.gauge("millrace_moving_partitions", "Partitions led here that are being reassigned.")
        .value(led().filter(|state| state.is_moving()).count());
}

fn controller(page: &mut Page, Report { is_controller, is_current, tally, metadata, .. }: &Report) {
    page.gauge("millrace_controller_active", "Whether this broker is the controller.").flag(*is_controller);
    page.gauge("millrace_live_brokers", "Registered brokers, as this one has been told.")
        .if_known(is_current.then_some(metadata.brokers.len()));
    page.counter("millrace_leader_elections_total", "New leaders that this broker chose as the controller.")
        .by("cause", Tally::ELECTION_CAUSES.into_iter().zip(tally.elections));
    page.counter("millrace_isr_changes_total", "Changes of an ISR that this broker made as the controller.")
        .by("change", [("shrink", tally.isr_shrinks), ("expand", tally.isr_expansions)]);
    page.counter("millrace_cluster_unclean_elections_total", "Unclean elections in the life of the cluster.")
        .if_known((metadata.revision > Revision(0)).then_some(metadata.unclean_elections));
}

fn quorum(page: &mut Page, Report { quorum, .. }: &Report) {
    let voters = || quorum.brokers.iter().filter(|it| [QuorumRole::VOTER, QuorumRole::LEAVING].contains(&it.role));
    let state = match quorum.members.iter().filter(|it| it.broker == quorum.broker).map(|it| it.learner).max() {
        _ if quorum.leader == quorum.broker => "leader",
        Some(false) => "follower",
        Some(true) => "learner",
        None => "observer",
    };
    page.gauge("millrace_quorum_state", "1 for this broker's part in the quorum.")
        .by("state", ["leader", "follower", "learner", "observer"].map(|name| (name, u8::from(name == state))));
    page.gauge("millrace_quorum_has_leader", "Whether this broker is in touch with the quorum's leader.")
        .flag(quorum.leader != BrokerId::NONE);
    page.gauge("millrace_quorum_term", "The Raft term, which rises with each of the quorum's elections.")
        .value(quorum.term);
    page.gauge("millrace_quorum_revision", "How far this broker's copy of the tree has got.").value(quorum.revision.0);
    page.gauge("millrace_quorum_voters", "Voters.").value(voters().count());
    page.gauge("millrace_quorum_live_voters", "Those that have a session.")
        .value(voters().filter(|it| it.live).count());
}
