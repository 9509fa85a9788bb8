//! Where each broker is. The mirror may be behind a broker that has moved, and a handshake may come from a second
//! process that was given a running broker's id.

use std::collections::BTreeMap;

use millrace_wire::quorum::{SessionId, SessionState};
use millrace_wire::{BrokerId, Endpoint, Revision};

use super::LinkEvent;
use super::mirror::Mirror;

/// Far more than a cluster has brokers.
const MAX_BROKERS: usize = 4096;

#[derive(Default)]
struct Sighting {
    endpoint: Endpoint,
    /// The mirror's revision at the time.
    revision: Revision,
    /// The session whose holder has been met, with no connection lost since.
    connected: Option<SessionId>,
}

#[derive(Default)]
pub(super) struct Addresses(BTreeMap<BrokerId, Sighting>);

impl Addresses {
    pub fn handle_link(&mut self, peer: BrokerId, event: &LinkEvent, mirror: &Mirror) {
        let LinkEvent::Up { incarnation, endpoint } = event else {
            self.0.entry(peer).and_modify(|sighting| sighting.connected = None);
            return;
        };
        let earlier = self.0.get(&peer).map(|sighting| sighting.revision);
        self.note(peer, endpoint.clone(), mirror);
        // A session that is newer than the last sighting was opened over the connection that was made then.
        let met = |it: &&SessionState| {
            it.opened_by.incarnation == *incarnation || earlier.is_some_and(|revision| revision.0 < it.id.0)
        };
        if let Some(session) = mirror.sessions.get(&peer).filter(met) {
            self.0.entry(peer).and_modify(|sighting| sighting.connected = Some(session.id));
        }
    }

    pub fn note(&mut self, broker: BrokerId, endpoint: Endpoint, mirror: &Mirror) {
        if self.0.len() == MAX_BROKERS {
            self.0.clear();
        }
        let sighting = self.0.entry(broker).or_default();
        (sighting.endpoint, sighting.revision) = (endpoint, mirror.tree.revision());
    }

    pub fn of<'a>(&'a self, broker: BrokerId, mirror: &'a Mirror) -> Option<&'a Endpoint> {
        match (mirror.sessions.get(&broker), self.0.get(&broker)) {
            (Some(session), Some(seen)) if seen.connected == Some(session.id) || seen.revision.0 < session.id.0 => {
                Some(&session.opened_by.endpoint)
            }
            (_, Some(seen)) => Some(&seen.endpoint),
            (Some(session), None) => Some(&session.opened_by.endpoint),
            (None, None) => mirror.voters.get(&broker).or_else(|| mirror.strays.get(&broker)),
        }
    }
}
