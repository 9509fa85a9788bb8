//! A broker that is about to stop, and waits for others to take over its work.

use std::time::{Duration, Instant};

use millrace_wire::{BrokerId, PartitionState, Revision};

use super::context::Context;
use crate::broker::metadata::Metadata;

const PATIENCE: Duration = Duration::from_secs(3);

pub struct Handover {
    give_up_at: Instant,
    /// Whether the metadata of this revision leaves the broker free to go.
    relieved: (Revision, bool),
}

impl Handover {
    pub fn new(now: Instant) -> Self {
        Self { give_up_at: now + PATIENCE, relieved: (Revision(0), false) }
    }

    /// Without a lease the quorum is out of reach, and nothing can be handed over.
    pub fn deadline(&self, context: &Context) -> Instant {
        context.quorum.lease_until().map_or(context.now, |until| until.min(self.give_up_at))
    }

    /// The controller names a broker as shutting down only once it has moved all that it can. What is left may still
    /// move, if a live replica is catching up.
    pub fn is_relieved(&mut self, me: BrokerId, metadata: &Metadata) -> bool {
        if self.relieved.0 != metadata.revision {
            let stopping = |id| metadata.brokers.get(id).map(|broker| broker.shutting_down);
            let awaits_successor = |state: &PartitionState| {
                let joining =
                    |id| !state.isr.contains(&id) && metadata.brokers.get(&id).is_some_and(|it| !it.shutting_down);
                state.isr.contains(&me) && state.replicas.iter().copied().any(joining)
            };
            let mut states = metadata.topics.values().flat_map(|topic| &topic.partitions);
            self.relieved = (metadata.revision, stopping(&me) == Some(true) && !states.any(awaits_successor));
        }
        self.relieved.1
    }
}
