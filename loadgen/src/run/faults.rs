//! One fault, from the choice of its victim to the cluster's recovery.

use std::future::pending;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use futures_lite::future::or;
use millrace_client::BrokerId;
use millrace_wire::client::MetadataResponse;
use tokio::time::{sleep, timeout};

use super::anatomy::Witness;
use super::groups::kill;
use super::meter::{Micros, Outage, micros};
use super::stage::Stage;
use super::testbed::Wound;
use super::topics::RECOVERY_LIMIT;
use super::victim::{self, partitions};
use super::{mid_commit, wipe};
use crate::report::{Anatomy, FaultReport, Outcome, Phases};
use crate::workload::{Fault, FaultKind, Harm};

/// How much of the calm before and after a fault is measured for comparison.
const CALM: Micros = 5_000_000;
/// A broker that takes longer to answer has been harmed.
const PROBE_LIMIT: Duration = Duration::from_millis(500);

/// Plays the fault at this place in the schedule. Returns its report, and its place among the meter's outages if it was
/// injected. A drawn fault whose turn comes after the load has ended is left out.
pub(super) async fn play(stage: &Stage, place: usize) -> Option<(FaultReport, Option<usize>)> {
    let (schedule, is_drawn) = (&stage.load.workload.faults, stage.load.workload.chaos_seed.is_some());
    let fault = schedule[place];
    let predecessors = fault.predecessors(&schedule[..place], is_drawn);
    _ = stage.unfinished.subscribe().wait_for(|places| places.range(..predecessors).next().is_none()).await;
    if is_drawn && stage.load.has_ended() {
        stage.finish_fault(place);
        return None;
    }
    let mut episode = Episode {
        stage,
        place,
        fault,
        outage: None,
        report: FaultReport {
            kind: fault.kind,
            at_s: fault.at.as_secs_f64(),
            victim: None,
            consumer: None,
            dropped_bytes: None,
            resumed_transactions: None,
            unavailable_ms: 0.0,
            unavailable_from_ms: 0.0,
            anatomy: Anatomy::default(),
            latency_ms: Phases::default(),
        },
    };
    let played = match &stage.groups {
        Some(groups) if fault.kind == FaultKind::KillConsumer => {
            kill::play(stage, groups, place, &mut episode.report).await
        }
        _ => episode.play().await,
    };
    if is_drawn && played.as_ref().is_err_and(|error| error.is::<mid_commit::TooLate>()) {
        stage.finish_fault(place);
        return None;
    }
    if let Err(error) = played {
        stage.fail(Outcome::Broken, format!("{fault}: {error:#}"));
        // The rest of the schedule counts on a whole cluster.
        if is_drawn {
            stage.stop(format!("{fault} went wrong"));
        }
    }
    stage.finish_fault(place);
    Some((episode.report, episode.outage))
}

/// Adds what the producers saw, which is known only once they have finished.
pub(super) fn complete(report: &mut FaultReport, outage: &Outage) {
    report.unavailable_ms = outage.longest_stall as f64 / 1e3;
    let detected = report.anatomy.detection_ms.map(|after_ms| outage.from + (after_ms * 1e3) as u64);
    let [stalled_ms, first_ack_ms] = [Some(outage.stall_start), outage.first_ack(detected)]
        .map(|time| Some(time?.saturating_sub(outage.from) as f64 / 1e3));
    report.unavailable_from_ms = stalled_ms.unwrap_or_default();
    report.anatomy.first_ack_ms = first_ack_ms;
}

fn epochs(view: &MetadataResponse) -> i64 {
    partitions(view).map(|it| i64::from(it.partition_epoch.0)).sum()
}

/// The cluster just before a fault, what is to be done to it, and who will watch.
type Aim = (MetadataResponse, Wound, Option<Witness>);

struct Episode<'a> {
    stage: &'a Stage,
    place: usize,
    fault: Fault,
    outage: Option<usize>,
    report: FaultReport,
}

impl Episode<'_> {
    async fn play(&mut self) -> Result<()> {
        let Self { stage, fault, .. } = *self;
        let (load, warmup) = (&stage.load, micros(stage.load.workload.warmup));
        let due = warmup + micros(fault.at);
        stage.sleep_within_load(due.saturating_sub(CALM).max(warmup)).await;
        let before = stage.open_window();
        stage.sleep_within_load(due).await;
        ensure!(load.end() > due, "it hit nothing, because the run stopped before its time");
        if fault.kind.goes_alone() {
            self.wait_for_every_copy().await?;
        }
        let mut round = if fault.kind == FaultKind::Restart { Some(stage.restarted.lock().await) } else { None };
        let (view, wound, witness) = self.find_victim(round.as_deref().map_or(&[], Vec::as_slice)).await?;
        if let Some(round) = &mut round {
            round.push(wound.broker);
            if view.brokers.iter().all(|broker| round.contains(&broker.id)) {
                round.clear();
            }
        }

        let resumed =
            if fault.kind == FaultKind::KillMidCommit { Some(mid_commit::resumed(stage).await) } else { None };
        self.report.latency_ms.before = stage.close_window(before).summary();
        let during = stage.open_window();
        let from = load.meter.now();
        self.report.at_s = (from - warmup) as f64 / 1e6;
        let outage = *self.outage.insert(load.meter.tally().begin_outage(from));
        self.report
            .victim
            .as_ref()
            .inspect(|it| stage.progress.event(format_args!("{} hits {}", fault.kind, it.names())));

        let clock = || (load.meter.now() - from) as f64 / 1e3;
        let mut anatomy = Anatomy::default();
        let observation = async {
            if let Some((witness, admin)) = witness.zip(stage.topics.admin.native()) {
                witness.observe(admin, &mut anatomy, clock).await;
            }
            pending().await
        };
        let outcome = or(self.harm_and_heal(&wound, &view, clock), observation).await;
        drop(round);
        let Anatomy { healed_ms, full_isr_ms, .. } = self.report.anatomy;
        self.report.anatomy = Anatomy { healed_ms, full_isr_ms, ..anatomy };
        load.meter.tally().outages[outage].until = Some(load.meter.now());
        self.report.latency_ms.during = stage.close_window(during).summary();

        if !outcome? && anatomy.detection_ms.or(anatomy.election_ms).is_none() {
            self.report.victim = None;
            bail!("it hit nothing: broker {} went on answering, and kept its session and its places", wound.broker);
        }
        if let Some(before) = resumed {
            self.report.resumed_transactions = Some(mid_commit::prove(stage, before).await?);
        }
        stage.finish_fault(self.place);
        let after = stage.open_window();
        let later = load.workload.faults.iter().map(|other| warmup + micros(other.at)).find(|&at| at > due);
        stage.sleep_within_load((load.meter.now() + CALM).min(later.unwrap_or(Micros::MAX))).await;
        self.report.latency_ms.after = stage.close_window(after).summary();
        Ok(())
    }

    async fn wait_for_every_copy(&self) -> Result<()> {
        let brokers = self.stage.report.borrow().cluster.brokers.len();
        let is_complete = async |view: &MetadataResponse| view.brokers.len() == brokers && self.has_copies(None).await;
        self.stage.topics.wait_until_whole(Duration::ZERO, is_complete).await
    }

    /// Only a wipe needs, and destroys, more than the ISRs of the run's own topics show.
    async fn has_copies(&self, lost_raft_id: Option<u64>) -> bool {
        match self.stage.topics.admin.native() {
            Some(admin) if self.fault.kind.harm() == Harm::Wipe => {
                wipe::are_all_copies_whole(admin, lost_raft_id).await
            }
            _ => true,
        }
    }

    /// A drawn fault may come in the middle of a failover, when no broker has the role for a moment.
    async fn find_victim(&mut self, spared: &[BrokerId]) -> Result<Aim> {
        let (is_drawn, deadline) = (self.stage.load.workload.chaos_seed.is_some(), Instant::now() + RECOVERY_LIMIT);
        loop {
            if let Some(aim) = self.aim(spared).await? {
                return Ok(aim);
            }
            ensure!(is_drawn && Instant::now() < deadline, "it hit nothing, because no unharmed broker had that role");
            sleep(PROBE_LIMIT / 10).await;
        }
    }

    async fn aim(&mut self, spared: &[BrokerId]) -> Result<Option<Aim>> {
        let _turn = self.stage.aiming.lock().await;
        let coordinator = match (self.fault.kind, &self.stage.groups) {
            (FaultKind::KillCoordinator, Some(groups)) => Some(groups.coordinator().await?),
            (FaultKind::KillMidCommit, _) => Some(mid_commit::hold(self.stage).await?),
            _ => None,
        };
        let aim = self.aim_at(coordinator, spared).await;
        if let Some(broker) =
            coordinator.filter(|_| self.fault.kind == FaultKind::KillMidCommit && !matches!(aim, Ok(Some(_))))
        {
            self.stage.testbed.hold_markers(broker, false)?;
        }
        aim
    }

    /// At any broker that has the role, if `only` is None.
    async fn aim_at(&mut self, only: Option<BrokerId>, spared: &[BrokerId]) -> Result<Option<Aim>> {
        let Stage { topics, testbed, .. } = self.stage;
        let view = topics.view().await?;
        let (raft_leader, voters) = match topics.admin.native() {
            Some(admin) => admin.quorum_status().await.map(|status| (status.leader, status.members))?,
            None => (BrokerId::NONE, Vec::new()),
        };
        let (kind, wounded) = (self.fault.kind, testbed.wounded());
        let mut spared = [&wounded, spared].concat();
        spared.extend(view.brokers.iter().map(|broker| broker.id).filter(|&id| only.is_some_and(|only| id != only)));
        let victim = kind.target().and_then(|target| victim::choose(target, &view, raft_leader, &spared));
        let others =
            victim.as_ref().and_then(|it| victim::others(kind, BrokerId(it.broker), &view, raft_leader, &spared));
        let Some((mut victim, others)) = victim.zip(others) else { return Ok(None) };
        victim.others = others.iter().map(|id| id.0).collect();
        let broker = BrokerId(victim.broker);
        let lost_raft_id =
            voters.iter().find(|it| it.broker == broker && kind.harm() == Harm::Wipe).map(|it| it.raft_id);
        let wound = Wound { kind, broker, endpoint: victim.address.parse()?, others, lost_raft_id };
        let witness = match topics.admin.native() {
            Some(admin) => Witness::call(admin, &view, broker, &[&wounded[..], &wound.others].concat()).await,
            None => None,
        };
        // Last, since whatever the victim counts after this dies with it.
        self.stage.totals().await;
        self.report.victim = Some(victim);
        Ok(Some((view, wound, witness)))
    }

    /// Tells whether the victim was seen to be harmed.
    async fn harm_and_heal(&mut self, wound: &Wound, view: &MetadataResponse, clock: impl Fn() -> f64) -> Result<bool> {
        let Stage { topics, testbed, progress, load, .. } = self.stage;
        let had_ended = load.has_ended();
        self.stage.begin_fault(self.place);
        let harmed = testbed.harm(wound).await;
        // Our own signals are sure to land, and at once. The user's command may take long, or do nothing.
        let mut was_felt = testbed.is_local();
        let was_late = load.workload.chaos_seed.is_none() && if was_felt { had_ended } else { load.has_ended() };
        let probe = async {
            while !was_felt {
                was_felt = timeout(PROBE_LIMIT, topics.admin.is_answering(&wound.endpoint)).await != Ok(true);
                sleep(PROBE_LIMIT / 10).await;
            }
            // The Kafka driver knows only of the changes that it has seen, and the victim may be back soon.
            while topics.admin.native().is_none() && !topics.view().await.is_ok_and(|now| epochs(&now) > epochs(view)) {
                sleep(PROBE_LIMIT / 10).await;
            }
            pending().await
        };
        or(sleep(if harmed.is_ok() { self.fault.length } else { Duration::ZERO }), probe).await;
        self.report.dropped_bytes = match (harmed, testbed.heal(wound).await) {
            (Err(harming), Err(healing)) => bail!("{harming:#}, and then {healing:#}"),
            (harmed, healed) => harmed.and(healed)?,
        };
        self.report.anatomy.healed_ms = Some(clock());

        // After a quick restart, a view from before the failover would look whole too.
        let must_change =
            was_felt && wound.kind.ends_broker() && partitions(view).any(|it| it.isr.contains(&wound.broker));
        let is_back = async |now: &MetadataResponse| {
            (!must_change || epochs(now) > epochs(view))
                && wound.brokers().all(|id| now.brokers.iter().any(|broker| broker.id == id))
                && topics.is_current(now, &testbed.wounded()).await
                && self.has_copies(wound.lost_raft_id).await
        };
        let lost_bytes =
            if wound.kind.harm() == Harm::Wipe { load.counts().sent * load.workload.size as u64 } else { 0 };
        let death = async {
            self.stage.broker_death().await;
            bail!("the cluster could not recover without the broker that ended")
        };
        or(topics.wait_until_whole(wipe::time_to_refill(lost_bytes), is_back), death).await?;
        self.report.anatomy.full_isr_ms = Some(clock());
        progress.event(format_args!("broker {} is back, and every ISR is full", wound.broker));
        if was_late {
            self.report.victim = None;
            bail!("it hit nothing, because the load had ended by the time it landed");
        }
        Ok(was_felt)
    }
}
