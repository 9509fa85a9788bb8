//! The high watermarks of partitions.

use std::collections::BTreeSet;
use std::future::ready;
use std::rc::Rc;
use std::time::{Duration, Instant};

use millrace_wire::{LeaderEpoch, Offset, PartitionId};

use crate::broker::shard::Shard;
use crate::runtime;

impl Shard {
    /// Of those that this broker leads.
    pub async fn high_watermarks(
        self: &Rc<Self>,
        partitions: BTreeSet<PartitionId>,
        patience: Duration,
    ) -> Vec<(PartitionId, Offset)> {
        runtime::timeout(patience, self.own_watermarks(partitions.into_iter().collect())).await.unwrap_or_default()
    }

    async fn own_watermarks(self: &Rc<Self>, partitions: Vec<PartitionId>) -> Vec<(PartitionId, Offset)> {
        let look = |shard: Rc<Shard>, partition: PartitionId| {
            let replicas = shard.replicas.borrow();
            let current = replicas.check_watermark_is_current(partition, Instant::now());
            ready(
                current
                    .and(replicas.led_log(partition, LeaderEpoch::NONE))
                    .map(|log| (partition, log.high_watermark())),
            )
        };
        self.ask_owners(partitions, |&partition| partition, look).await.into_iter().flatten().collect()
    }
}
