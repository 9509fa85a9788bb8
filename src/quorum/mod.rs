//! The embedded quorum: a small tree with sessions, ephemeral nodes and atomic writes, replicated by Raft.
//!
//! Every broker applies the same committed commands to its own mirror: a voter gets them from Raft, any other broker
//! by watching the leader's log. So a broker learns the fate of its session and its writes from its mirror alone.
//! Everything here but [`Storage`] is free of I/O and clocks.

mod addresses;
mod checks;
mod client;
mod context;
mod election;
mod formation;
mod leader;
mod member;
mod mirror;
mod observer;
mod raft_log;
mod raft_wire;
mod salvage;
mod search;
mod storage;
mod stored;
#[cfg(test)]
mod tests;
mod tree;
mod types;
mod voter;
mod voters;

use std::time::Instant;

use millrace_wire::client::{QuorumBrokerInfo, QuorumMemberInfo, QuorumRole, QuorumStatusResponse};
pub use millrace_wire::quorum::SessionId;
use millrace_wire::quorum::{AskProgress, BrokerProgress, ChangeVoters, CommittedEntries, QuorumMessage, RaftMember};
use millrace_wire::{BrokerId, ClusterId, DirectoryId, Endpoint, Refusal, Revision};

use client::Client;
use context::Context;
use member::Member;
use observer::Observer;
pub use salvage::Salvage;
use search::Search;
pub use storage::Storage;
pub use stored::Stored;
pub use tree::{Change, Node, Op, OpError, Tree, is_within};
pub use types::{LinkEvent, Output, RequestId, Settings, Store, StoreId, WriteError};
use voter::Voter;

/// How this broker comes by the log. It follows what the mirror says of who votes.
enum Part {
    Voter(Box<Voter>),
    Observer(Observer),
}

/// One broker's part in the quorum. After any call, drain [`poll_output`](Self::poll_output).
pub struct Quorum {
    context: Context,
    part: Part,
    client: Client,
    search: Search,
    /// The leader's latest answer to `ask_progress`.
    progress: Vec<BrokerProgress>,
    random: fastrand::Rng,
}

impl Quorum {
    /// Starts opening a session at once. `seed` must be random in production: cluster and Raft ids come from it.
    pub fn new(settings: Settings, stored: Stored, seed: u64, now: Instant) -> Self {
        let (mut context, mut random) = (Context::new(settings, now), fastrand::Rng::with_seed(seed));
        let mut member = Member::new(stored, &mut context);
        member.settle(&mut context);
        context.is_voter = context.should_vote(member.id());
        let part = if context.is_voter {
            Part::Voter(Voter::new(member, random.u64(..), &mut context).into())
        } else {
            Part::Observer(Observer::new(random.u64(1..)))
        };
        let (client, search) = (Client::new(now), Search::new(now));
        let mut quorum = Self { context, part, client, search, progress: Vec::new(), random };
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
        self.context.now = now;
        self.context.addresses.handle_link(peer, &event, &self.context.mirror);
        if matches!(event, LinkEvent::Up { .. }) {
            self.client.handle_link_up(peer, &mut self.context);
            search::ask(peer, self.leader(), &mut self.context);
        }
        if let Part::Voter(voter) = &mut self.part {
            voter.handle_link(peer, &event, &mut self.context);
        }
        self.settle();
    }

    /// Every [`Store`] up to and including `id` is durable.
    pub fn handle_stored(&mut self, id: StoreId, now: Instant) {
        self.context.now = now;
        match &mut self.part {
            Part::Voter(voter) => voter.handle_stored(id, &mut self.context),
            Part::Observer(observer) => observer.handle_stored(id),
        }
        self.settle();
    }

    /// Due at [`next_deadline`](Self::next_deadline), and harmless at any other time.
    pub fn handle_tick(&mut self, now: Instant) {
        self.context.now = now;
        if let Part::Voter(voter) = &mut self.part {
            voter.handle_tick(&mut self.context);
        }
        self.client.handle_tick(&mut self.context);
        self.search.handle_tick(self.leader(), &mut self.context);
        self.settle();
    }

    pub fn next_deadline(&self) -> Instant {
        match &self.part {
            Part::Voter(voter) => voter.next_deadline().min(self.client.next_deadline()),
            Part::Observer(_) => self.client.next_deadline(),
        }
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

    /// Whether that read barrier has been answered.
    pub fn is_synced(&self, barrier: RequestId) -> bool {
        self.client.is_synced(barrier)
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

    /// Where to send to a broker.
    pub fn endpoint(&self, broker: BrokerId) -> Option<&Endpoint> {
        self.context.endpoint(broker)
    }

    /// Where to probe a broker: the question is whether the process that holds its session is still there.
    pub fn probe_endpoint(&self, broker: BrokerId) -> Option<&Endpoint> {
        let session = self.context.mirror.sessions.get(&broker);
        session.map(|session| &session.opened_by.endpoint).or_else(|| self.endpoint(broker))
    }

    /// Hands the lead to another voter, now and whenever this one gets it. For a broker that is about to stop.
    pub fn retire(&mut self) {
        self.context.retiring = true;
        self.settle();
    }

    /// Whether `retire` has done all that it can.
    pub fn is_retired(&self) -> bool {
        self.context.retiring && !matches!(&self.part, Part::Voter(voter) if voter.is_handing_over())
    }

    /// Asks the leader to add or remove a voter, unless the mirror shows a reason not to. The request may be lost, and
    /// is safe to repeat until [`role`](Self::role) shows it.
    pub fn change_voters(&mut self, broker: BrokerId, add: bool) -> Result<(), Refusal> {
        self.context.mirror.check_change(broker, add)?;
        self.client.send(ChangeVoters { broker, add, version: self.context.mirror.voters_version }, &mut self.context);
        self.settle();
        Ok(())
    }

    pub fn role(&self, broker: BrokerId) -> QuorumRole {
        self.context.mirror.role(broker)
    }

    /// The answer comes before that of a later read barrier, unless the leader changes.
    pub fn ask_progress(&mut self) {
        self.client.send(AskProgress { term: self.leader().0 }, &mut self.context);
        self.settle();
    }

    /// How far a broker's log had got at the last `ask_progress`, or 0.
    pub fn progress(&self, broker: BrokerId) -> Revision {
        self.progress.iter().find(|it| it.broker == broker).map_or(Revision(0), |it| it.revision)
    }

    /// The mirror without the subtree `omitted`, as the contents of a file that [`Salvage::from_export`] reads.
    pub fn export(&self, omitted: &str) -> Vec<u8> {
        salvage::export(&self.context.mirror, omitted)
    }

    pub fn status(&self) -> QuorumStatusResponse {
        let ((term, leader), mirror) = (self.leader(), &self.context.mirror);
        let member = |it: &RaftMember| QuorumMemberInfo { broker: it.broker, raft_id: it.raft_id, learner: it.learner };
        let broker = |broker| QuorumBrokerInfo {
            broker,
            role: mirror.role(broker),
            endpoint: self.probe_endpoint(broker).cloned().unwrap_or_default(),
            directory: mirror.sessions.get(&broker).map_or(DirectoryId::NONE, |it| it.opened_by.directory),
            live: mirror.sessions.contains_key(&broker),
            revision: Revision(0),
        };
        let mut known = self.context.voter_ids();
        known.extend(mirror.sessions.keys().chain(mirror.strays.keys()));
        QuorumStatusResponse {
            broker: self.context.settings.broker,
            leader: leader.unwrap_or(BrokerId::NONE),
            term,
            revision: self.tree().revision(),
            members: mirror.members.iter().map(member).collect(),
            brokers: known.into_iter().map(broker).collect(),
        }
    }

    /// The term, and its leader if this broker is in touch with one.
    fn leader(&self) -> (u64, Option<BrokerId>) {
        match &self.part {
            Part::Voter(voter) => voter.leader(&self.context),
            Part::Observer(_) => self.client.leader(&self.context),
        }
    }

    fn dispatch(&mut self, from: BrokerId, message: QuorumMessage) {
        let (leader, context) = (self.leader(), &mut self.context);
        match (message, &mut self.part) {
            (QuorumMessage::Confirm(confirm), _) => self.client.handle_confirm(from, confirm, context),
            (QuorumMessage::Committed(committed), _) => self.handle_committed(committed),
            (QuorumMessage::Find(find), _) => search::answer(from, &find, leader, context),
            (QuorumMessage::Hint(hint), _) => {
                if leader.1.is_none() && search::handle_hint(hint, context) {
                    self.client.heartbeat(context);
                }
            }
            (QuorumMessage::Progress(progress), _) => self.progress = progress.brokers,
            (message, Part::Voter(voter)) => voter.handle_message(from, message, context),
            (_, Part::Observer(_)) => {}
        }
    }

    fn handle_committed(&mut self, committed: CommittedEntries) {
        let (me, before) = (self.context.settings.broker, self.tree().revision());
        // A voter that missed its own removal, or a recovery, is shown a later state that has no place for it.
        if let (Part::Voter(voter), Some(state)) = (&self.part, &committed.snapshot)
            && state.revision > before
            && state.voters.iter().all(|it| it.broker != me)
            && state.members.iter().all(|it| it.raft_id != voter.raft_id())
        {
            self.become_observer();
        }
        if let Part::Observer(observer) = &mut self.part {
            observer.handle_committed(committed, &mut self.context);
            if self.tree().revision() > before {
                self.client.watch(&mut self.context);
            }
        }
    }

    /// Under a new Raft id, since it forgets its votes.
    fn become_observer(&mut self) {
        tracing::info!("this broker is not one of the quorum's voters, and only watches it from now on");
        (self.part, self.context.is_voter) = (Part::Observer(Observer::new(self.random.u64(1..))), false);
    }

    /// Lets the parts react to each other until nothing is left to do.
    fn settle(&mut self) {
        loop {
            self.settle_part();
            self.client.observe(&mut self.context);
            let Some(message) = self.context.loopback.pop_front() else { return };
            self.dispatch(self.context.settings.broker, message);
        }
    }

    fn settle_part(&mut self) {
        let context = &mut self.context;
        match &mut self.part {
            Part::Voter(voter) => {
                voter.settle(context);
                if let (term, Some(leader)) = voter.leader(context) {
                    self.client.follow(term, leader, context);
                }
                if !context.should_vote(voter.raft_id()) {
                    self.become_observer();
                    self.client.heartbeat(&mut self.context);
                }
            }
            Part::Observer(observer) if context.should_vote(observer.raft_id) => {
                tracing::info!("this broker is to be one of the quorum's voters");
                let member = Member::from_mirror(observer.raft_id, context);
                context.is_voter = true;
                let mut voter = Voter::new(member, self.random.u64(..), context);
                voter.handle_tick(context);
                voter.settle(context);
                self.part = Part::Voter(voter.into());
            }
            Part::Observer(observer) => observer.settle(context),
        }
    }
}
