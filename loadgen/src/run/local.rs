//! Harms and heals the brokers of a local cluster, without holding up the thread that measures.

use std::cell::RefCell;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use millrace_client::BrokerId;
use rustix::process::Signal;

use super::testbed::Wound;
use crate::cluster::Cluster;
use crate::workload::{FaultKind, Harm};

const STOP_LIMIT: Duration = Duration::from_secs(60);

pub(super) async fn harm(cluster: &RefCell<Cluster>, wound: &Wound) -> Result<()> {
    let signal = |signal| wound.brokers().try_for_each(|id| cluster.borrow_mut().broker(id).signal(signal));
    match wound.kind.harm() {
        Harm::Kill | Harm::Wipe => signal(Signal::KILL),
        Harm::Freeze => signal(Signal::STOP),
        Harm::Stop => {
            signal(Signal::TERM)?;
            wait_for_clean_exit(cluster, wound.broker).await
        }
        Harm::Cut => cluster.borrow().proxy().map(|proxy| proxy.cut(wound.broker, wound.others.first().copied())),
        Harm::Stall => tell(&cluster.borrow_mut().broker(wound.broker).disk_fault_file(), "stall"),
    }
}

/// Returns the bytes that a cut dropped.
pub(super) async fn heal(cluster: &RefCell<Cluster>, wound: &Wound) -> Result<Option<u64>> {
    match wound.kind.harm() {
        Harm::Kill | Harm::Stop | Harm::Wipe => start_again(cluster, wound).await?,
        Harm::Freeze => cluster.borrow_mut().broker(wound.broker).thaw()?,
        Harm::Cut => return Ok(Some(cluster.borrow().proxy()?.heal(wound.broker))),
        Harm::Stall => tell(&cluster.borrow_mut().broker(wound.broker).disk_fault_file(), "")?,
    }
    Ok(None)
}

pub(super) fn hold_markers(cluster: &RefCell<Cluster>, broker: BrokerId, hold: bool) -> Result<()> {
    tell(&cluster.borrow_mut().broker(broker).transaction_fault_file(), if hold { "hold" } else { "" })
}

fn tell(file: &Path, word: &str) -> Result<()> {
    std::fs::write(file, word).with_context(|| format!("cannot write {}", file.display()))
}

async fn start_again(cluster: &RefCell<Cluster>, wound: &Wound) -> Result<()> {
    // Each has had its signal, so this only waits for it, and fails if it is gone already.
    wound.brokers().for_each(|id| _ = cluster.borrow_mut().broker(id).kill());
    if wound.kind == FaultKind::KillMidCommit {
        hold_markers(cluster, wound.broker, false)?;
    }
    if wound.kind.harm() == Harm::Wipe {
        let dir = cluster.borrow_mut().broker(wound.broker).data_dir();
        let wipe = move || std::fs::remove_dir_all(&dir).with_context(|| format!("cannot remove {}", dir.display()));
        tokio::task::spawn_blocking(wipe).await??;
    }
    wound.brokers().try_for_each(|id| cluster.borrow_mut().broker(id).start())
}

async fn wait_for_clean_exit(cluster: &RefCell<Cluster>, id: BrokerId) -> Result<()> {
    let exit = async {
        loop {
            if let Some(status) = cluster.borrow_mut().broker(id).exit_status() {
                return status;
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let status = tokio::time::timeout(STOP_LIMIT, exit).await.ok();
    let status = status.with_context(|| format!("broker {id} ignored SIGTERM for {STOP_LIMIT:?}"))?;
    let last_words = || cluster.borrow_mut().broker(id).log_tail();
    ensure!(status.success(), "broker {id} did not stop cleanly ({status}):\n{}", last_words());
    Ok(())
}
