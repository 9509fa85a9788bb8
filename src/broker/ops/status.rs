//! This broker's counters, and the state of its replicas.

use std::future::ready;
use std::rc::Rc;

use millrace_wire::client::{BrokerStatusResponse, Counter, ReplicaStatus};

use crate::broker::shard::{Counters, Shard};
use crate::log::Cleaning;

impl Shard {
    pub async fn status(self: &Rc<Self>, with_replicas: bool) -> BrokerStatusResponse {
        let (mut total, mut appended_bytes, mut replicas) = (Counters::default(), 0, Vec::new());
        let (mut cleaning, mut scrubbed_bytes, mut damaged_replicas) = (Cleaning::default(), 0, 0);
        for index in 0..self.common.router.shards() {
            let ask = move |shard: Rc<Shard>| {
                ready((
                    shard.counters.get(),
                    shard.replicas.borrow().appended_bytes(),
                    shard.store.cleaning(),
                    shard.store.scrubbed_bytes(),
                    shard.replicas.borrow().logs().filter(|(_, log, _)| log.is_damaged()).count() as u64,
                    with_replicas.then(|| shard.replica_status()),
                ))
            };
            let (counters, appended, cleaned, scrubbed, damaged, held) = self.submit(index, ask).await.result().await;
            total.fetched += counters.fetched;
            total.replicated += counters.replicated;
            appended_bytes += appended;
            scrubbed_bytes += scrubbed;
            damaged_replicas += damaged;
            cleaning.deleted_bytes += cleaned.deleted_bytes;
            cleaning.compacted_bytes += cleaned.compacted_bytes;
            cleaning.reclaimed_bytes += cleaned.reclaimed_bytes;
            replicas.extend(held.into_iter().flatten());
        }
        replicas.sort_unstable_by_key(|replica| replica.partition);

        let counters = [
            ("fetch_bytes_cache", total.fetched.cache),
            ("fetch_bytes_splice", total.fetched.splice),
            ("fetch_bytes_copy", total.fetched.copy),
            ("replicate_bytes_cache", total.replicated.cache),
            ("replicate_bytes_copy", total.replicated.copy),
            ("appended_bytes", appended_bytes),
            ("retention_deleted_bytes", cleaning.deleted_bytes),
            ("compaction_read_bytes", cleaning.compacted_bytes),
            ("compaction_removed_bytes", cleaning.reclaimed_bytes),
            ("scrubbed_bytes", scrubbed_bytes),
            ("damaged_replicas", damaged_replicas),
            ("disk_full", self.common.volume.is_full().into()),
            ("sessions_expired", self.common.control.sessions_expired()),
        ];
        BrokerStatusResponse {
            broker: self.common.config.broker_id,
            incarnation: self.common.control.local.incarnation,
            counters: counters.map(|(name, value)| Counter { name: name.to_owned(), value }).into(),
            replicas,
        }
    }

    fn replica_status(&self) -> Vec<ReplicaStatus> {
        let replicas = self.replicas.borrow();
        let statuses = replicas.logs().map(|(partition, log, leading)| ReplicaStatus {
            partition,
            shard: self.index,
            leading,
            start_offset: log.start_offset(),
            high_watermark: log.high_watermark(),
            end_offset: log.end_offset(),
            size_bytes: log.size_bytes(),
        });
        statuses.collect()
    }
}
