//! The fault `kill-consumer`: a member vanishes without a commit or a word to its coordinator, and another joins later.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_lite::future::zip;
use tokio::time::sleep;

use super::{Groups, State};
use crate::report::{FaultReport, KilledConsumer};
use crate::run::meter::micros;
use crate::run::stage::Stage;

/// The victim is the first group's oldest member that has partitions, which is usually the group's leader.
pub async fn play(stage: &Stage, groups: &Arc<Groups>, place: usize, report: &mut FaultReport) -> Result<()> {
    let (load, group) = (&stage.load, &groups.all[0]);
    let (fault, warmup) = (load.workload.faults[place], micros(load.workload.warmup));
    stage.sleep_within_load(warmup + micros(fault.at)).await;
    ensure!(!load.has_ended(), "it hit nothing, because the run stopped before its time");
    // The fault before may have cost the members their sessions.
    if load.workload.chaos_seed.is_some() {
        groups.wait_for("share out its partitions", group, State::imbalance).await?;
    }

    let victim = {
        let mut state = group.state();
        let id = state.members.keys().copied().find(|&member| !state.share(member).is_empty());
        id.and_then(|id| state.members.remove_entry(&id))
    };
    let (id, (task, thread)) = victim.context("it hit nothing, because no member had a partition")?;
    stage.begin_fault(place);
    task.abort();
    let _ = task.await;
    let from = load.meter.now();
    let orphans = group.state().share(id);
    group.state().owners.iter_mut().for_each(|owner| _ = owner.take_if(|owner| *owner == id));
    report.at_s = (from - warmup) as f64 / 1e6;
    report.consumer = Some(KilledConsumer { group: group.name.clone(), partitions: orphans.len() });
    stage.progress.event(format_args!("{} hits a member with {} partitions", fault.kind, orphans.len()));

    let clock = || (load.meter.now() - from) as f64 / 1e3;
    let replace = async {
        sleep(fault.length).await;
        groups.add_member(group, &thread);
        clock()
    };
    let adopt = async {
        let unowned = |state: &State| orphans.iter().filter(|&&it| state.owners[it].is_none()).count() as i64;
        groups.wait_for("take over a killed member's partitions", group, unowned).await.map(|()| clock())
    };
    let (healed_ms, adopted_ms) = zip(replace, adopt).await;
    (report.anatomy.healed_ms, report.unavailable_ms) = (Some(healed_ms), adopted_ms?);
    groups.wait_for("give its new member a share", group, State::imbalance).await
}
