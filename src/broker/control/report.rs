//! The control plane, as monitoring sees it.

use std::sync::Arc;
use std::time::Instant;

use millrace_wire::client::QuorumStatusResponse;

use super::ControlPlane;
use crate::broker::metadata::Metadata;
use crate::controller::Tally;

#[derive(Clone, Debug)]
pub struct Report {
    /// Why clients should be sent elsewhere.
    pub unready: Option<&'static str>,
    /// Its session is known to be alive, and it has heard from a controller. Otherwise `metadata` may be stale.
    pub is_current: bool,
    /// A controller without a lease may have been replaced, and does not count.
    pub is_controller: bool,
    /// Of every reign since the broker started.
    pub tally: Tally,
    pub quorum: QuorumStatusResponse,
    pub metadata: Arc<Metadata>,
}

impl ControlPlane {
    pub fn report(&self, now: Instant) -> Report {
        let (quorum, metadata) = (&self.context.quorum, self.inbox.metadata().clone());
        let has_lease = self.membership.epoch().is_some() && quorum.lease_until().is_some_and(|until| now < until);
        let is_current = has_lease && metadata.brokers.contains_key(&self.context.broker);
        let obstacles = [
            (self.shutdown.is_some(), "it is stopping"),
            (self.withdrawn, "a shard or a disk has stalled"),
            (!has_lease, "it is not in touch with a majority of the quorum"),
            (!is_current, "it has not yet heard from the controller"),
        ];
        Report {
            unready: obstacles.into_iter().find_map(|(holds, obstacle)| holds.then_some(obstacle)),
            is_current,
            is_controller: has_lease && self.controller.is_some(),
            tally: self.tally,
            quorum: quorum.status(),
            metadata,
        }
    }
}
