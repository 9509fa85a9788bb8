//! The embedded quorum: a small tree with sessions, ephemeral nodes and atomic writes, replicated by Raft.
//!
//! Every broker applies the same committed commands to its own mirror: a voter gets them from Raft, any other broker
//! by watching the leader's log. So a broker learns the fate of its session and its writes from its mirror alone.
//! Everything here but [`Storage`] is free of I/O and clocks.

mod checks;
mod client;
mod election;
mod formation;
mod leader;
mod member;
mod mirror;
mod raft_log;
mod raft_wire;
mod storage;
mod stored;
#[cfg(test)]
mod tests;
mod tree;
mod types;
mod voter;

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use millrace_wire::client::{QuorumMemberInfo, QuorumStatusResponse};
use millrace_wire::quorum::QuorumMessage;
pub use millrace_wire::quorum::SessionId;
use millrace_wire::{BrokerId, ClusterId, Endpoint, Revision};

use client::Client;
use mirror::Mirror;
pub use storage::Storage;
pub use stored::Stored;
pub use tree::{Change, Node, Op, OpError, Tree, is_within};
pub use types::{LinkEvent, Output, RequestId, Settings, Store, StoreId, WriteError};
use voter::Voter;

/// What the parts of a [`Quorum`] share.
struct Context {
    settings: Settings,
    /// The time of the latest input.
    now: Instant,
    mirror: Mirror,
    outputs: VecDeque<Output>,
    /// Messages from this broker to itself.
    loopback: VecDeque<QuorumMessage>,
}

impl Context {
    fn send(&mut self, to: BrokerId, message: impl Into<QuorumMessage>) {
        if to == self.settings.broker {
            self.loopback.push_back(message.into());
        } else {
            self.outputs.push_back(Output::Send { to, message: message.into() });
        }
    }

    fn send_to_other_voters(&mut self, message: impl Into<QuorumMessage>) {
        let message = message.into();
        let others = self.settings.voter_ids().filter(|voter| *voter != self.settings.broker);
        self.outputs.extend(others.map(|to| Output::Send { to, message: message.clone() }));
    }
}

/// One broker's part in the quorum. After any call, drain [`poll_output`](Self::poll_output).
pub struct Quorum {
    context: Context,
    voter: Option<Voter>,
    client: Client,
    /// Where the brokers that have connected say they are.
    addresses: BTreeMap<BrokerId, Endpoint>,
}

impl Quorum {
    /// Starts opening a session at once. `seed` must be random in production: the cluster id comes from it.
    pub fn new(settings: Settings, stored: Stored, seed: u64, now: Instant) -> Self {
        let mut context =
            Context { settings, now, mirror: Mirror::default(), outputs: VecDeque::new(), loopback: VecDeque::new() };
        let is_voter = context.settings.is_voter(context.settings.broker);
        let voter = is_voter.then(|| Voter::new(stored, seed, &mut context));
        let mut quorum = Self { client: Client::new(now), context, voter, addresses: BTreeMap::new() };
        quorum.handle_tick(now);
        quorum
    }

    pub fn handle_message(&mut self, from: BrokerId, message: QuorumMessage, now: Instant) {
        self.context.now = now;
        match checks::message(&message) {
            Ok(()) => self.dispatch(from, message),
            Err(fault) => tracing::warn!("ignoring a quorum message from broker {from}: {fault}"),
        }
        self.settle();
    }

    pub fn handle_link(&mut self, peer: BrokerId, event: LinkEvent, now: Instant) {
        /// Far more than a cluster has brokers.
        const MAX_ADDRESSES: usize = 4096;

        self.context.now = now;
        if let LinkEvent::Up { endpoint, .. } = &event {
            if self.addresses.len() == MAX_ADDRESSES {
                self.addresses.clear();
            }
            self.addresses.insert(peer, endpoint.clone());
            self.client.handle_link_up(peer, &mut self.context);
        }
        if let Some(voter) = &mut self.voter {
            voter.handle_link(peer, &event, &mut self.context);
        }
        self.settle();
    }

    /// Every [`Store`] up to and including `id` is durable.
    pub fn handle_stored(&mut self, id: StoreId, now: Instant) {
        self.context.now = now;
        if let Some(voter) = &mut self.voter {
            voter.handle_stored(id, &mut self.context);
        }
        self.settle();
    }

    /// Due at [`next_deadline`](Self::next_deadline), and harmless at any other time.
    pub fn handle_tick(&mut self, now: Instant) {
        self.context.now = now;
        if let Some(voter) = &mut self.voter {
            voter.handle_tick(&mut self.context);
        }
        self.client.handle_tick(&mut self.context);
        self.settle();
    }

    pub fn next_deadline(&self) -> Instant {
        let client = self.client.next_deadline();
        self.voter.as_ref().map_or(client, |voter| voter.next_deadline().min(client))
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.context.outputs.pop_front()
    }

    /// Applies all of `ops` or none, once, after this session's earlier writes. Always answered by `Written`.
    pub fn write(&mut self, ops: Vec<Op>) -> RequestId {
        let request = self.client.write(ops, &mut self.context);
        self.settle();
        request
    }

    /// Answered by `Synced` once a majority can be reached, or never if thousands are waiting. Needs no session.
    pub fn read_barrier(&mut self) -> RequestId {
        let request = self.client.read_barrier(&mut self.context);
        self.settle();
        request
    }

    /// Ends the session, if there is one: `SessionExpired` follows. No other is opened until `open_session`.
    pub fn close_session(&mut self) {
        self.client.want_session(false, &mut self.context);
        self.settle();
    }

    /// Undoes `close_session`, with a new session.
    pub fn open_session(&mut self) {
        self.client.want_session(true, &mut self.context);
        self.settle();
    }

    /// The mirror. It may be stale until the first `SessionOpened`, and never goes back.
    pub fn tree(&self) -> &Tree {
        &self.context.mirror.tree
    }

    /// The changes at or under `path` after `revision`, in order. None if they are no longer all known.
    pub fn changes_since(&self, path: &str, revision: Revision) -> Option<Vec<Change>> {
        self.context.mirror.changes_since(path, revision)
    }

    pub fn session(&self) -> Option<SessionId> {
        self.client.session()
    }

    /// The session cannot time out before then. It moves with each confirmed heartbeat, without an output.
    pub fn lease_until(&self) -> Option<Instant> {
        self.client.lease_until()
    }

    /// Known before the first `SessionOpened`.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        // The founding snapshot is only one voter's proposal until something has committed after it.
        (self.tree().revision() > formation::FOUNDING_REVISION).then_some(self.context.mirror.cluster_id)
    }

    /// Where to dial a broker.
    pub fn endpoint(&self, broker: BrokerId) -> Option<&Endpoint> {
        let configured =
            self.context.settings.voters.iter().find(|(id, _)| *id == broker).map(|(_, endpoint)| endpoint);
        let in_session = || self.context.mirror.sessions.get(&broker).map(|session| &session.opened_by.endpoint);
        configured.or_else(in_session).or_else(|| self.addresses.get(&broker))
    }

    pub fn status(&self) -> QuorumStatusResponse {
        let (term, leader) = match &self.voter {
            Some(voter) => voter.leader(&self.context),
            None => self.client.leader(&self.context),
        };
        let members = self.context.mirror.members.iter();
        QuorumStatusResponse {
            broker: self.context.settings.broker,
            leader: leader.unwrap_or(BrokerId::NONE),
            term,
            revision: self.tree().revision(),
            members: members
                .map(|member| QuorumMemberInfo {
                    broker: member.broker,
                    raft_id: member.raft_id,
                    learner: member.learner,
                })
                .collect(),
        }
    }

    fn dispatch(&mut self, from: BrokerId, message: QuorumMessage) {
        let context = &mut self.context;
        match (message, &mut self.voter) {
            (QuorumMessage::Confirm(confirm), _) => self.client.handle_confirm(from, confirm, context),
            (QuorumMessage::Committed(committed), None) => self.client.handle_committed(committed, context),
            (message, Some(voter)) => voter.handle_message(from, message, context),
            (_, None) => {}
        }
    }

    /// Lets the parts react to each other until nothing is left to do.
    fn settle(&mut self) {
        loop {
            if let Some(voter) = &mut self.voter {
                voter.settle(&mut self.context);
                if let (term, Some(leader)) = voter.leader(&self.context) {
                    self.client.follow(term, leader, &mut self.context);
                }
            }
            self.client.observe(&mut self.context);
            let Some(message) = self.context.loopback.pop_front() else { return };
            self.dispatch(self.context.settings.broker, message);
        }
    }
}
