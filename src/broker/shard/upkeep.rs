//! What a shard does as settings change and time passes: retention, compaction, the scrub and the throttle.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_lite::future;
use millrace_wire::Revision;

use super::{Interest, Shard};
use crate::broker::apply::reconfigure;
use crate::broker::metadata::Metadata;
use crate::config::Config;
use crate::{log, runtime};

impl Shard {
    /// The start-up settings, with those that were set at run time on top.
    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub(super) fn adopt(self: &Rc<Self>, new: &Arc<Metadata>) {
        let (old, before) = (self.metadata.replace(new.clone()), self.config());
        let me = before.broker_id;
        if (&old.cluster_settings, old.broker_settings.get(&me))
            != (&new.cluster_settings, new.broker_settings.get(&me))
        {
            match new.live_config(&self.common.config) {
                Ok(config) => _ = self.config.replace(Arc::new(config)),
                Err(refusal) => tracing::error!("keeping the settings that were in force: {refusal}"),
            }
            self.drive(|replicas| reconfigure(&before, &self.config(), new, replicas));
        }
        // Not before the cluster's defaults are known, for the same reason as retention.
        if new.revision > Revision(0) {
            self.store.configure_cleaner(log::CleanerSettings::new(&self.config(), self.common.router.shards()));
        }
        self.store.configure_scrub(self.config().scrub_bytes_per_second.div_ceil(self.common.router.shards().into()));
        self.watchers.wake(Interest::Metadata);
    }

    pub(super) fn refill_allowance(self: &Rc<Self>, now: Instant) {
        if self.replicas.borrow().wants_allowance() {
            let bytes = self.config().throttled_rate().map(|rate| self.common.throttle.draw(rate, now));
            self.drive(|replicas| replicas.handle_allowance(bytes));
        }
    }

    pub(super) async fn apply_retention(self: Rc<Self>) {
        // Until then the cluster's defaults are unknown, and they may keep more than this broker's file does.
        self.metadata_where(|revision| revision > Revision(0)).await;
        loop {
            let interval = self.config().retention_check_interval;
            let interval_changes = async {
                let watch = self.watchers.watch(vec![Interest::Metadata]);
                while self.config().retention_check_interval == interval {
                    watch.changed().await;
                }
            };
            future::or(runtime::sleep(interval), interval_changes).await;
            self.drive(|replicas| replicas.handle_retention(log::now_ms(), Instant::now()));
        }
    }
}
