//! What a shard does as settings change and time passes: retention, and the throttle on reassignments.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use futures_lite::future;
use millrace_wire::{PartitionId, Revision};

use super::{Interest, Shard};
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
            let own = new.broker_settings.get(&me).map_or(&[][..], Vec::as_slice);
            match self.common.config.live(&new.cluster_settings, own) {
                Ok(config) => _ = self.config.replace(Arc::new(config)),
                Err(refusal) => tracing::error!("keeping the settings that were in force: {refusal}"),
            }
        }
        let config = self.config();
        if config.throttled_rate() != before.throttled_rate() {
            self.drive(|replicas| replicas.handle_allowance(config.throttled_rate().map(|_| 0)));
        }
        if config.topic_defaults != before.topic_defaults {
            self.drive(|replicas| {
                for topic in new.topics.values() {
                    let Ok(settings) = config.topic_defaults.with(&topic.settings) else { continue };
                    for state in topic.partitions.iter().filter(|state| self.owner(state.placement) == self.index) {
                        replicas.handle_settings(PartitionId { topic: topic.id, index: state.index }, settings);
                    }
                }
            });
        }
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
