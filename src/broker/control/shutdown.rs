//! A clean stop: the broker hands over its partitions, then ends its session and with it the controller's role, and
//! last hands over the lead of the quorum.

use std::time::{Duration, Instant};

use millrace_wire::{BrokerId, PartitionState, Revision};

use super::ControlPlane;
use super::context::Context;
use crate::broker::metadata::Metadata;
use crate::controller::Controller;
use crate::controller::nodes::BadNode;

const HANDOVER_PATIENCE: Duration = Duration::from_secs(3);
/// Without the quorum's answer, the closed peer port has the same effect a moment later.
const LEAVING_PATIENCE: Duration = Duration::from_secs(1);

pub enum Shutdown {
    HandingOver(Handover),
    Leaving { until: Instant },
    Retiring { until: Instant },
    Stopped,
}

impl Shutdown {
    pub fn next_deadline(&self, context: &Context) -> Option<Instant> {
        match self {
            Self::HandingOver(handover) => Some(handover.deadline(context)),
            Self::Leaving { until } | Self::Retiring { until } => Some(*until),
            Self::Stopped => None,
        }
    }
}

impl ControlPlane {
    /// Gives up every role, for good. It takes a few seconds at most until [`has_stopped`](Self::has_stopped).
    pub fn shut_down(&mut self, now: Instant) {
        if self.shutdown.is_none() {
            self.context.now = now;
            self.membership.announce_shutdown();
            if self.inbox.metadata().live_config(&self.config).as_ref().unwrap_or(&self.config).controlled_shutdown {
                let handover = Handover { give_up_at: now + HANDOVER_PATIENCE, relieved: (Revision(0), false) };
                self.shutdown = Some(Shutdown::HandingOver(handover));
            } else {
                self.leave();
            }
        }
        self.handle_tick(now);
    }

    /// Whether the process may end.
    pub fn has_stopped(&self) -> bool {
        matches!(self.shutdown, Some(Shutdown::Stopped))
    }

    pub(super) fn run_shutdown(&mut self) -> Result<(), BadNode> {
        if self.is_handover_over()? {
            self.leave();
            // The shards must hear of it now, even if the quorum has nothing to say.
            return self.step();
        }
        if matches!(self.shutdown, Some(Shutdown::Leaving { .. })) && self.is_withdrawn() {
            self.context.quorum.retire();
            self.shutdown = Some(Shutdown::Retiring { until: self.context.now + LEAVING_PATIENCE });
        }
        if let Some(Shutdown::Leaving { until } | Shutdown::Retiring { until }) = self.shutdown
            && (self.context.quorum.is_retired() || until <= self.context.now)
        {
            self.shutdown = Some(Shutdown::Stopped);
        }
        Ok(())
    }

    /// A controller stays until the others know their new roles, so that they need not wait for its successor.
    fn is_handover_over(&mut self) -> Result<bool, BadNode> {
        let (Some(Shutdown::HandingOver(handover)), context) = (&mut self.shutdown, &self.context) else {
            return Ok(false);
        };
        let done = handover.is_relieved(context.broker, self.inbox.metadata())
            && self.controller.as_ref().is_none_or(Controller::has_told_all)
            && !self.requests.has_changes();
        if done {
            tracing::info!("handed over all that other brokers can take");
        } else if self.membership.epoch().is_some() && self.membership.has_successor(context)? {
            if context.now < handover.deadline(context) {
                return Ok(false);
            }
            tracing::warn!("stopping before the handover is complete: the quorum or a replica is too slow");
        }
        Ok(true)
    }

    fn leave(&mut self) {
        self.shutdown = Some(Shutdown::Leaving { until: self.context.now + LEAVING_PATIENCE });
        self.end_session();
    }
}

pub struct Handover {
    give_up_at: Instant,
    /// Whether the metadata of this revision leaves the broker free to go.
    relieved: (Revision, bool),
}

impl Handover {
    /// Without a lease the quorum is out of reach, and nothing can be handed over.
    fn deadline(&self, context: &Context) -> Instant {
        context.quorum.lease_until().map_or(context.now, |until| until.min(self.give_up_at))
    }

    /// The controller names a broker as shutting down only once it has moved all that it can. What is left may still
    /// move, if a live replica is catching up.
    fn is_relieved(&mut self, me: BrokerId, metadata: &Metadata) -> bool {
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
