//! The high watermarks of partitions, from whichever brokers lead them.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::rc::Rc;
use std::time::Instant;

use millrace_wire::peer::{Reply, Watermark, Watermarks, WatermarksCall};
use millrace_wire::{LeaderEpoch, PartitionId};

use crate::broker::shard::Shard;
use crate::runtime;

/// Keeps a call's frames small, and its turn on a shard short.
const PARTITIONS_IN_A_CALL: usize = 1000;

impl Shard {
    /// Leaves out those whose leader has not answered by the deadline.
    pub async fn high_watermarks(
        self: &Rc<Self>,
        partitions: BTreeSet<PartitionId>,
        deadline: Instant,
    ) -> Vec<Watermark> {
        let (metadata, mut owners) = (self.metadata(), BTreeMap::<_, Vec<_>>::new());
        for partition in partitions {
            if let Some(state) = metadata.partition(partition)
                && let Some(leader) = metadata.brokers.get(&state.leader)
            {
                owners.entry((leader.id, state.placement.shard(leader.shards))).or_default().push(partition);
            }
            runtime::yield_if_needed().await;
        }
        drop(metadata);
        let mut replies = Vec::new();
        for ((broker, shard), partitions) in owners {
            for some in partitions.chunks(PARTITIONS_IN_A_CALL) {
                replies.push(self.call(broker, shard, WatermarksCall { partitions: some.to_vec() }.into()));
                runtime::yield_if_needed().await;
            }
        }
        let mut found = Vec::new();
        // Side by side, so that a silent broker uses up nobody else's time.
        for reply in replies.into_iter().map(runtime::Task::spawn).collect::<Vec<_>>() {
            if let Ok(Ok(Reply::Watermarks(Watermarks { partitions }))) = runtime::timeout_at(deadline, reply).await {
                found.extend(partitions);
            }
        }
        found
    }

    pub(in crate::broker) async fn own_watermarks(self: Rc<Self>, call: WatermarksCall) -> Reply {
        let look = |shard: Rc<Shard>, partition: PartitionId| {
            let replicas = shard.replicas.borrow();
            let current = replicas.check_watermark_is_current(partition, Instant::now());
            let log = current.and(replicas.led_log(partition, LeaderEpoch::NONE));
            ready(log.map(|log| Watermark { partition, offset: log.high_watermark() }))
        };
        let found = self.ask_owners(call.partitions, |&partition| partition, look).await;
        Watermarks { partitions: found.into_iter().flatten().collect() }.into()
    }
}
