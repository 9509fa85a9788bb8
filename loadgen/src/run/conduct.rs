//! The course of a run on a cluster that is ready, and the figures that come of it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use futures_lite::future::{or, zip};
use millrace_wire::client::MetadataResponse;
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinSet, spawn_local};

use super::accounts::{Accounts, Totals};
use super::clients::Clients;
use super::disk::Guard;
use super::meter::{Counts, Micros, micros};
use super::recorder::{Recorder, percentile_curve};
use super::stage::Stage;
use super::testbed::Testbed;
use super::topics::Topics;
use super::{Plan, backlog, faults, intervals, mid_commit, stability};
use crate::audit::{self, Ledger, Source};
use crate::host;
use crate::payload::Payloads;
use crate::report::{
    BrokerInfo, ClusterInfo, Host, Outcome, Report, SCHEMA_VERSION, TransactionFindings, Transactions,
};
use crate::security::shown;
use crate::workload::Workload;

/// The state of things at one moment.
struct Mark {
    at: Micros,
    counts: Counts,
    brokers: Totals,
}

pub(super) async fn conduct(
    plan: Plan<'_>,
    payloads: Arc<Payloads>,
    testbed: Rc<Testbed>,
    topics: Rc<Topics>,
) -> Result<Report> {
    let view = topics.view().await?;
    let replicas = plan.workload.replicas.or(Some(view.brokers.len().clamp(1, 3) as u16));
    let workload = Workload { replicas, ..plan.workload.clone() };
    topics.create(&workload).await?;
    let mut report = describe(plan, &workload, &view, &testbed, &topics)?;
    let accounts = Accounts::new(view.brokers.into_iter().map(|broker| (broker.id, broker.endpoint)).collect());
    let origin = Mark { at: 0, counts: Counts::default(), brokers: accounts.refresh(&topics.admin, &testbed).await };

    let source = Source::new(testbed.brokers.clone(), &workload, topics.names.clone(), payloads);
    let own_cpu = host::cpu_time("self").unwrap_or_default();
    let mut clients = Clients::start(source, &workload).await?;
    report.started_unix_ms = clients.load.started.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
    let stage = Rc::new(Stage {
        load: clients.load.clone(),
        groups: clients.groups.clone(),
        testbed,
        topics,
        accounts,
        progress: plan.progress,
        recorder: Recorder::new(&workload).into(),
        report: report.into(),
        aiming: Default::default(),
        restarted: Default::default(),
        pending: RefCell::new((0..workload.faults.len()).collect()),
        unfinished: watch::Sender::new((0..workload.faults.len()).collect()),
        has_broker_died: Default::default(),
    });
    // Opened before anything is sampled, so that they miss nothing.
    let [measured, logged] = [(); 2].map(|()| stage.recorder.borrow_mut().open_window());
    let (is_over, over) = oneshot::channel::<()>();
    let logging = plan.interval_log.map(|path| {
        let (stage, path) = (stage.clone(), path.to_owned());
        spawn_local(async move {
            intervals::log(&stage, logged, &path, over)
                .await
                .with_context(|| format!("cannot write {}", path.display()))
        })
    });

    let (is_producing, producing) = oneshot::channel();
    let watching = (workload.transactional > 0).then(|| {
        let stage = stage.clone();
        spawn_local(async move { stability::watch(&stage, producing).await })
    });

    let (ledgers, start, end) = apply_load(plan, &stage, &mut clients, &origin).await?;
    let busiest = clients.busiest_thread().await;
    stage.progress.event(format_args!("auditing {} records", end.counts.acked));
    drop(is_producing);
    let mut transactions = None;
    if let Some(watching) = watching {
        transactions = Some(watching.await?.unwrap_or_else(|error| {
            stage.fail(Outcome::Broken, format!("the last stable offsets could not be read: {error:#}"));
            TransactionFindings::default()
        }));
    }
    if let Err(error) = run_audit(&stage, &mut clients, &ledgers, &origin, own_cpu).await {
        stage.fail(Outcome::Broken, format!("the audit could not be completed: {error:#}"));
    }
    drop(is_over);
    if let Some(logging) = logging
        && let Err(error) = logging.await?
    {
        stage.fail(Outcome::Broken, format!("{error:#}"));
    }
    if let Err(error) = stage.testbed.check() {
        stage.fail(Outcome::Broken, format!("{error:#}"));
    }

    let latencies = stage.close_window(measured);
    let mut report = stage.report.take();
    (report.latency_ms, report.percentile_curve) = (latencies.summary(), percentile_curve(&latencies));
    report.audit.groups = stage.groups.as_ref().map(|groups| groups.findings());
    report.audit.transactions = transactions.map(|mut total| {
        let of_offsets = ledgers.iter().map(|ledger| ledger.transactions.findings.clone());
        of_offsets.chain([clients.transactions.clone()]).for_each(|found| total.combine(found, u64::saturating_add));
        total
    });
    report.generator.busiest_thread = busiest.as_secs_f64() * 1e6 / end.at.max(1) as f64;
    add_figures(&mut report, &stage, &start, &end);
    report.judge(stage.load.meter.tally().first_failure.take());
    Ok(report)
}

fn describe(
    plan: Plan<'_>,
    workload: &Workload,
    view: &MetadataResponse,
    testbed: &Testbed,
    topics: &Topics,
) -> Result<Report> {
    let brokers = view.brokers.iter();
    let brokers = brokers.map(|it| BrokerInfo { id: it.id.0, address: it.endpoint.to_string(), shards: it.shards });
    let show = |(name, value)| format!("{name}={}", shown(name, value));
    let mut report = Report {
        schema_version: SCHEMA_VERSION,
        millrace_version: env!("CARGO_PKG_VERSION").to_owned(),
        workload: workload.clone(),
        cluster: ClusterInfo {
            local: testbed.is_local(),
            brokers: brokers.collect(),
            settings: plan.options.settings.iter().flat_map(|text| crate::split_setting(text)).map(show).collect(),
            security: testbed.brokers.security.protocol().to_string(),
            topics: topics.names.clone(),
        },
        host: Host { filesystem: testbed.filesystem()?, ..host::describe() },
        ..Report::default()
    };
    report.workload.client_settings.iter_mut().for_each(|(name, value)| *value = shown(name, value).to_owned());
    report.audit.meaning = audit::meaning(workload.acks).to_owned();
    Ok(report)
}

/// Returns when the producers have finished and every fault has been healed, with the marks between which to measure.
async fn apply_load(
    plan: Plan<'_>,
    stage: &Rc<Stage>,
    clients: &mut Clients,
    origin: &Mark,
) -> Result<(Arc<[Ledger]>, Mark, Mark)> {
    let load = &stage.load;
    let mut episodes = JoinSet::new();
    for place in 0..load.workload.faults.len() {
        let stage = stage.clone();
        episodes.spawn_local(async move { faults::play(&stage, place).await });
    }
    let disk = stage.report.borrow().host.filesystem.clone();
    let guard =
        Guard { free_at_start: disk.as_ref().map_or(u64::MAX, |it| it.free_bytes), limit: plan.options.max_disk };
    let watch = async {
        let limits = zip(
            stage.guard_disk(guard, disk.map(|disk| disk.path)),
            backlog::see_through(stage, plan.options.backlog_cmd.as_deref()),
        );
        zip(zip(stage.keep_timeline(), stage.broker_death()), limits).await;
        unreachable!("the timeline never ends")
    };
    let warm_up = async {
        stage.sleep_within_load(micros(load.workload.warmup)).await;
        if load.workload.warmup.is_zero() || load.has_ended() {
            return Mark { brokers: origin.brokers.clone(), ..*origin };
        }
        Mark { at: load.meter.now(), counts: load.counts(), brokers: stage.totals().await }
    };
    let produce = async {
        let ledgers = clients.finish_producing().await;
        (ledgers, load.meter.now().max(load.end()), load.counts())
    };
    let (start, (ledgers, at, counts)) = or(zip(warm_up, produce), watch).await;

    let mut episodes: Vec<_> = episodes.join_all().await.into_iter().flatten().collect();
    episodes.sort_by(|(first, _), (second, _)| first.at_s.total_cmp(&second.at_s));
    for (mut fault, outage) in episodes {
        outage.inspect(|&outage| faults::complete(&mut fault, &load.meter.tally().outages[outage]));
        stage.report.borrow_mut().faults.push(fault);
    }
    Ok((ledgers?, start, Mark { at, counts, brokers: stage.totals().await }))
}

async fn run_audit(
    stage: &Stage,
    clients: &mut Clients,
    ledgers: &Arc<[Ledger]>,
    origin: &Mark,
    own_cpu: Duration,
) -> Result<()> {
    let live = async {
        let ends = stage.topics.ends(stage.load.workload.acks, stage.load.counts().acked).await?.into();
        let findings = clients.finish_consuming(&ends, ledgers).await;
        // Asked again, since a consumer may have read a record that committed after the first answer.
        anyhow::Ok((stage.topics.ends_now().await?.into(), findings))
    };
    let live = live.await;
    let loaded = stage.totals().await;
    stage.report.borrow_mut().brokers.counters = loaded.counters_since(&origin.brokers);
    let own_cpu = host::cpu_time("self").unwrap_or_default().saturating_sub(own_cpu);
    stage.report.borrow_mut().generator.cpu_s = own_cpu.as_secs_f64();

    let (ends, live) = live?;
    let log = if stage.load.workload.read_back { Some(clients.read_back(&ends, ledgers).await) } else { None };
    let read_back_counters = stage.totals().await.counters_since(&loaded);
    let mut report = stage.report.borrow_mut();
    report.brokers.read_back_counters = read_back_counters;
    report.audit.live = live.as_ref().ok().cloned().flatten();
    report.audit.log = log.transpose()?;
    live.map(drop)
}

fn add_figures(report: &mut Report, stage: &Stage, start: &Mark, end: &Mark) {
    let (size, subscriptions) = (report.workload.size as f64, report.workload.subscriptions);
    let seconds = end.at.saturating_sub(start.at).max(1) as f64 / 1e6;
    let acked = (end.counts.acked - start.counts.acked) as f64;
    let stored = end.brokers.counters_since(&start.brokers).get("appended_bytes").copied().unwrap_or(0);
    report.measured_s = seconds;
    report.throughput.records_per_s = acked / seconds;
    report.throughput.mb_per_s = acked * size / 1e6 / seconds;
    report.throughput.stored_mb_per_s = stored as f64 / 1e6 / seconds;
    report.throughput.consumed_mb_per_s = (end.counts.consumed - start.counts.consumed) as f64 * size / 1e6 / seconds;

    let tally = stage.load.meter.tally();
    let Counts { sent, acked: all_acked, failed, unsent, consumed, .. } = tally.counts;
    let records = &mut report.records;
    (records.scheduled, records.acked, records.failed) = (sent + unsent, all_acked, failed);
    (records.unsent, records.consumed) = (unsent, consumed);
    report.transactions = (report.workload.transactional > 0).then(|| Transactions {
        committed: tally.counts.commits,
        commits_per_s: (end.counts.commits - start.counts.commits) as f64 / seconds,
        kills_mid_commit: report.faults.iter().filter(|fault| fault.resumed_transactions.is_some()).count() as u64,
        resumed: report.brokers.counters.get(mid_commit::RESUMED).copied().unwrap_or(0),
        ..tally.transactions.clone()
    });
    report.generator.send_delay_ms = tally.send_delay.percentiles();
    report.generator.peak_memory_bytes = host::peak_memory_bytes("self").unwrap_or(0);

    let mut recorder = stage.recorder.borrow_mut();
    (report.timeline_step_ms, report.timeline) = (recorder.step / 1000, std::mem::take(&mut recorder.points));
    report.consumer_lag.final_records = end.counts.lag(subscriptions);
    let lags = report.timeline.iter().map(|point| point.lag_records);
    report.consumer_lag.max_records = lags.fold(report.consumer_lag.final_records, u64::max);

    let brokers = &mut report.brokers;
    brokers.sessions_expired = brokers.counters.get("sessions_expired").copied().unwrap_or(0);
    brokers.cpu_s = end.brokers.cpu.zip(start.brokers.cpu).map(|(end, start)| end.saturating_sub(start).as_secs_f64());
    brokers.cpu_s_per_gb = brokers.cpu_s.filter(|_| acked > 0.0).map(|cpu| cpu * 1e9 / (acked * size));
    brokers.peak_memory_bytes = end.brokers.peak_memory_bytes;
}
