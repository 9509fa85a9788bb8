//! What the parts of a [`Quorum`](super::Quorum) share.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use millrace_wire::quorum::{QuorumMessage, StoredRecord};
use millrace_wire::{BrokerId, Endpoint};

use super::addresses::Addresses;
use super::mirror::Mirror;
use super::{Output, Settings, Store, StoreId};

pub(super) struct Context {
    pub settings: Settings,
    /// The time of the latest input.
    pub now: Instant,
    pub mirror: Mirror,
    pub addresses: Addresses,
    /// Who leads according to the last broker that was asked. The mirror may be too old to know it as a voter.
    pub hinted_leader: Option<BrokerId>,
    /// Whether this broker runs Raft, if only as a learner.
    pub is_voter: bool,
    pub retiring: bool,
    pub outputs: VecDeque<Output>,
    /// Messages from this broker to itself.
    pub loopback: VecDeque<QuorumMessage>,
    last_store: StoreId,
}

impl Context {
    pub fn new(settings: Settings, now: Instant) -> Self {
        let (mirror, addresses, outputs, loopback, last_store) = Default::default();
        let (hinted_leader, is_voter, retiring) = (None, false, false);
        Self { settings, now, mirror, addresses, hinted_leader, is_voter, retiring, outputs, loopback, last_store }
    }

    /// The brokers that vote or are on their way in or out. The settings count only until there is a mirror.
    pub fn voter_ids(&self) -> BTreeSet<BrokerId> {
        if self.mirror.is_empty() {
            return self.settings.voters.iter().map(|(id, _)| *id).collect();
        }
        self.mirror.voters.keys().copied().chain(self.mirror.members.iter().map(|member| member.broker)).collect()
    }

    pub fn should_vote(&self, raft_id: u64) -> bool {
        let me = self.settings.broker;
        if self.mirror.is_empty() {
            return self.settings.voters.iter().any(|(id, _)| *id == me);
        }
        self.mirror.voters.contains_key(&me) || self.mirror.member(raft_id).is_some()
    }

    pub fn endpoint(&self, broker: BrokerId) -> Option<&Endpoint> {
        let configured = || self.settings.voters.iter().find(|(id, _)| *id == broker).map(|(_, endpoint)| endpoint);
        self.addresses.of(broker, &self.mirror).or_else(configured)
    }

    pub fn send(&mut self, to: BrokerId, message: impl Into<QuorumMessage>) {
        if to == self.settings.broker {
            self.loopback.push_back(message.into());
        } else {
            self.outputs.push_back(Output::Send { to, message: message.into() });
        }
    }

    pub fn send_to_other_voters(&mut self, message: impl Into<QuorumMessage>) {
        let (message, mut others) = (message.into(), self.voter_ids());
        others.extend(self.hinted_leader);
        others.remove(&self.settings.broker);
        self.outputs.extend(others.into_iter().map(|to| Output::Send { to, message: message.clone() }));
    }

    pub fn store(&mut self, record: StoredRecord) -> StoreId {
        self.last_store.0 += 1;
        self.outputs.push_back(Output::Store(Store { id: self.last_store, record }));
        self.last_store
    }
}
