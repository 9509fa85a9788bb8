//! A shard's side of its link to the control plane.

use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_channel::Receiver;
use millrace_wire::{PartitionId, Placement};

use super::Shard;
use crate::broker::apply::{Logs, apply};
use crate::broker::control::driver::Progress;
use crate::broker::link::{FromShard, ToShards};
use crate::config::TopicSettings;
use crate::log::{Log, LogIdentity};
use crate::runtime;

const SIGN_OF_LIFE: Duration = Duration::from_millis(900);

impl Logs for &Shard {
    type Log = Log;

    fn owns(&self, placement: Placement) -> bool {
        self.owner(placement) == self.index
    }

    fn open(&mut self, identity: LogIdentity, settings: TopicSettings) -> Log {
        self.store.log(identity, settings)
    }

    fn find(&self, partition: PartitionId) -> Option<Log> {
        self.store.find(partition)
    }
}

impl Shard {
    /// Until the control plane stops.
    pub(super) async fn obey(self: &Rc<Self>, commands: Receiver<ToShards>) {
        while let Ok(command) = commands.recv().await {
            if let ToShards::Metadata(metadata) = &command {
                self.adopt(metadata);
            }
            let defaults = &self.config().topic_defaults;
            if let Some(answer) = self.drive(|replicas| apply(&command, replicas, &mut &**self, defaults)) {
                self.report(answer);
            }
            runtime::yield_if_needed().await;
        }
    }

    pub(super) async fn show_life(self: Rc<Self>, progress: Arc<Progress>) {
        loop {
            // A broker that waits for space must go on serving reads and deletions.
            let stuck_since = self.store.oldest_write().filter(|_| !self.common.volume.is_starved());
            progress.publish(stuck_since.unwrap_or_else(Instant::now));
            // So that idle replicas too hear that the disk has room again.
            self.drive(|_| ());
            runtime::sleep(SIGN_OF_LIFE).await;
        }
    }

    pub(super) fn report(&self, message: FromShard) {
        let doomed = if let FromShard::Deleted(partitions) = &message { &partitions[..] } else { &[] };
        let removals: Vec<_> = doomed.iter().map(|&partition| self.store.delete(partition)).collect();
        let common = self.common.clone();
        runtime::spawn(async move {
            for removal in removals {
                // The store reports its own failure, which stops the broker.
                if removal.await.is_err() {
                    return;
                }
            }
            common.control.tell(message).await;
        });
    }
}
