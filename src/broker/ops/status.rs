//! This broker's counters, and the state of its replicas.

use std::future::ready;
use std::rc::Rc;

use millrace_wire::client::{BrokerStatusResponse, Counter, ReplicaStatus};

use crate::broker::shard::{Counters, Shard};
use crate::log::Cleaning;

/// One shard's share of the counters, for `BrokerStatus` and the metrics alike.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    pub counters: Counters,
    pub appended_bytes: u64,
    pub cleaning: Cleaning,
    pub scrubbed_bytes: u64,
    pub stored_bytes: u64,
    pub replicas: u64,
    pub leaders: u64,
    pub damaged_replicas: u64,
    /// From the last stable offset to the high watermark, in the partitions that it leads.
    pub unstable_records: u64,
    pub transactions_open: u64,
    /// Decided, and still without some of their markers.
    pub transactions_completing: u64,
}

impl Shard {
    pub fn totals(&self) -> Totals {
        let (transactions_open, transactions_completing) = self.unfinished_transactions();
        let replicas = self.replicas.borrow();
        let mut totals = Totals {
            transactions_open,
            transactions_completing,
            counters: self.counters.get(),
            appended_bytes: replicas.appended_bytes(),
            cleaning: self.store.cleaning(),
            scrubbed_bytes: self.store.scrubbed_bytes(),
            ..Totals::default()
        };
        for (_, log, leading) in replicas.logs() {
            totals.stored_bytes += log.size_bytes();
            totals.replicas += 1;
            totals.leaders += u64::from(leading);
            let unstable = log.high_watermark().0 - log.last_stable_offset().0;
            totals.unstable_records += if leading { unstable.max(0) as u64 } else { 0 };
            totals.damaged_replicas += u64::from(log.is_damaged());
        }
        totals
    }

    pub async fn status(self: &Rc<Self>, with_replicas: bool) -> BrokerStatusResponse {
        let (mut shares, mut replicas) = (Vec::new(), Vec::new());
        for index in 0..self.common.router.shards() {
            let ask = move |shard: Rc<Shard>| ready((shard.totals(), with_replicas.then(|| shard.replica_status())));
            let (totals, held) = self.submit(index, ask).await.result().await;
            shares.push(totals);
            replicas.extend(held.into_iter().flatten());
        }
        replicas.sort_unstable_by_key(|replica| replica.partition);

        let sum = |part: fn(&Totals) -> u64| shares.iter().map(part).sum::<u64>();
        let counters = [
            ("fetch_bytes_cache", sum(|it| it.counters.fetched.cache)),
            ("fetch_bytes_splice", sum(|it| it.counters.fetched.splice)),
            ("fetch_bytes_copy", sum(|it| it.counters.fetched.copy)),
            ("replicate_bytes_cache", sum(|it| it.counters.replicated.cache)),
            ("replicate_bytes_copy", sum(|it| it.counters.replicated.copy)),
            ("appended_bytes", sum(|it| it.appended_bytes)),
            ("retention_deleted_bytes", sum(|it| it.cleaning.deleted_bytes)),
            ("compaction_read_bytes", sum(|it| it.cleaning.compacted_bytes)),
            ("compaction_removed_bytes", sum(|it| it.cleaning.reclaimed_bytes)),
            ("scrubbed_bytes", sum(|it| it.scrubbed_bytes)),
            ("damaged_replicas", sum(|it| it.damaged_replicas)),
            ("failed_logins", sum(|it| it.counters.failed_logins)),
            ("acl_denials", sum(|it| it.counters.denials)),
            ("throttled_ms", sum(|it| it.counters.throttled_us) / 1000),
            ("transactions_committed", sum(|it| it.counters.transactions.committed)),
            ("transactions_aborted", sum(|it| it.counters.transactions.aborted)),
            ("transactions_timed_out", sum(|it| it.counters.transactions.timed_out)),
            ("transactions_resumed", sum(|it| it.counters.transactions.resumed)),
            ("transactions_open", sum(|it| it.transactions_open)),
            ("transactions_completing", sum(|it| it.transactions_completing)),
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
