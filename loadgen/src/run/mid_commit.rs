//! The fault `kill-mid-commit`: gets a coordinator to stand between a decision and its markers, and proves afterwards
//! that the kill found it there.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use millrace_client::{Admin, BrokerId, Transaction};
use tokio::time::sleep;

use super::stage::Stage;
use super::topics::RECOVERY_LIMIT;
use crate::driver::Seat;

/// Counts the transactions that a coordinator found decided when it took over, and finished.
pub(super) const RESUMED: &str = "transactions_resumed";
/// A broker notices its fault file within a third of this.
const STILL: Duration = Duration::from_millis(300);
const LOOK: Duration = Duration::from_millis(20);

/// The load ended first.
#[derive(Debug, thiserror::Error)]
#[error("it hit nothing, because the load ended before a commit could be held")]
pub(super) struct TooLate;

/// Returns the broker that coordinates the first producer, once that has decided to commit and is holding the markers.
pub(super) async fn hold(stage: &Stage) -> Result<BrokerId> {
    let admin = stage.topics.admin.native().context("it needs the native driver")?;
    let (id, deadline) = (Seat::name(&stage.topics.names, 0), Instant::now() + RECOVERY_LIMIT);
    loop {
        let broker = admin.find_transaction_coordinator(&id).await?;
        stage.testbed.hold_markers(broker, true)?;
        if is_commit_held(admin, &id).await && admin.find_transaction_coordinator(&id).await == Ok(broker) {
            return Ok(broker);
        }
        stage.testbed.hold_markers(broker, false)?;
        ensure!(!stage.load.has_ended(), TooLate);
        ensure!(Instant::now() < deadline, "it hit nothing, because no commit was held within {RECOVERY_LIMIT:?}");
        sleep(STILL).await;
    }
}

/// It may be an abort that gets held instead.
async fn is_commit_held(admin: &Admin, id: &str) -> bool {
    let deadline = Instant::now() + 10 * STILL;
    let mut seen = None::<(Transaction, Instant)>;
    while Instant::now() < deadline
        && let Ok(now) = admin.describe_transaction(id).await
    {
        match &seen {
            Some((before, since)) if *before == now && now.state.starts_with("Prepare") => {
                if since.elapsed() >= STILL {
                    return now.state == "PrepareCommit";
                }
            }
            _ => seen = Some((now, Instant::now())),
        }
        sleep(LOOK).await;
    }
    false
}

pub(super) async fn resumed(stage: &Stage) -> u64 {
    stage.totals().await.counter(RESUMED)
}

/// How many transactions a new coordinator has finished since `resumed` gave `before`. There must be one.
pub(super) async fn prove(stage: &Stage, before: u64) -> Result<u64> {
    let deadline = Instant::now() + RECOVERY_LIMIT;
    loop {
        if let more @ 1.. = resumed(stage).await.saturating_sub(before) {
            return Ok(more);
        }
        ensure!(Instant::now() < deadline, "it missed: no coordinator finished a transaction that another had decided");
        sleep(LOOK).await;
    }
}
