//! Asks where the partitions' stable records end, during the load and until its last transaction is over.

use std::time::Duration;

use anyhow::Result;
use millrace_client::Isolation;
use tokio::sync::oneshot;
use tokio::sync::oneshot::error::TryRecvError;

use super::stage::Stage;
use crate::audit::Stability;
use crate::driver::Admin;
use crate::report::TransactionFindings;

const INTERVAL: Duration = Duration::from_millis(200);

/// Goes on after the sender of `producing` is dropped, until no partition is held back, or those that are are stuck.
pub(super) async fn watch(stage: &Stage, mut producing: oneshot::Receiver<()>) -> Result<TransactionFindings> {
    let Stage { load, topics, testbed, .. } = stage;
    let uncommitted = Admin::connect(&testbed.brokers, &load.workload, Isolation::ReadUncommitted).await?;
    let mut stability = Stability::new(load.workload.all_partitions(), load.workload.transaction_limit());
    loop {
        let is_over = producing.try_recv() == Err(TryRecvError::Closed);
        let look = async { anyhow::Ok((topics.ends_for(&uncommitted).await?, topics.ends_now().await?)) };
        match look.await {
            Ok((ends, stable)) => stability.observe(&ends, &stable, Duration::from_micros(load.meter.now())),
            Err(error) if is_over => return Err(error),
            // A fault may keep a partition away for longer than a call waits.
            Err(_) => {}
        }
        if is_over && stability.is_settled() {
            return Ok(stability.findings);
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
