//! The controller: the only writer of partition state. `docs/controller.md` gives its rules.
//!
//! It works from levels, not edges. Whatever happens only marks partitions to be checked against the quorum's tree,
//! so a controller that has just been elected does exactly what one that saw every event would do.

mod access;
mod admin;
mod brokers;
mod cluster;
mod creation;
mod deletion;
mod election;
mod isr;
mod moves;
pub mod nodes;
mod phases;
mod placement;
mod plan;
mod queue;
pub mod recovery;
mod removal;
mod survey;
mod tally;
mod watch;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use millrace_wire::controller::{Administer, CreateTopic, DeleteTopic, FromController, ToController};
use millrace_wire::peer::IsrProposal;
use millrace_wire::{BrokerId, ControllerEpoch, PartitionId, Revision};

use crate::config::Config;
use crate::quorum::{Op, Tree, WriteError};
pub use admin::check_admin_request;
use cluster::Cluster;
pub use creation::check_new_topic;
use nodes::BadNode;
pub use placement::is_internal;
use plan::Write;
use queue::{Queue, View};
use survey::Survey;
pub use tally::Tally;

/// How long until a broker is asked again for a removal or a log end.
const ASK_AGAIN: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILED_WRITE: Duration = Duration::from_millis(100);
/// More are dropped, and their senders repeat them.
const MAX_REQUESTS: usize = 1024;

/// One broker's time as the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reign {
    pub epoch: ControllerEpoch,
    /// The version of the epoch's node, on which every write is conditional.
    pub version: u64,
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every output is the large one")]
pub enum Output {
    /// To be answered with `handle_written`.
    Write(Vec<Op>),
    /// Perhaps to the controller's own broker.
    Send { to: BrokerId, message: FromController },
}

enum Request {
    Create(CreateTopic),
    Delete(DeleteTopic),
    Admin(Administer),
}

impl Request {
    fn id(&self) -> u64 {
        match self {
            Self::Create(CreateTopic { request, .. })
            | Self::Delete(DeleteTopic { request, .. })
            | Self::Admin(Administer { request, .. }) => *request,
        }
    }
}

/// Give it every change of the tree, then call [`step`](Self::step), then drain [`poll_output`](Self::poll_output).
pub struct Controller {
    reign: Reign,
    random: fastrand::Rng,
    cluster: Cluster,
    /// Partitions whose state may not be the one that is called for.
    unchecked: BTreeSet<PartitionId>,
    /// Those of them that go to their preferred replica, if it can lead.
    preferring: BTreeSet<PartitionId>,
    /// When leaders were last given back to the preferred replicas unasked, or else when this reign began.
    rebalanced_at: Instant,
    /// The brokers have changed and the repairs are not all committed, so new commands would be stale at once.
    settling: bool,
    survey: Survey,
    proposals: BTreeMap<PartitionId, (BrokerId, IsrProposal)>,
    requests: VecDeque<(BrokerId, Request)>,
    /// The write in flight, without its operations.
    writing: Option<Write>,
    paused_until: Option<Instant>,
    /// One for each live broker.
    queues: BTreeMap<BrokerId, Queue>,
    next_sequence: u64,
    ask_again_at: Option<Instant>,
    outputs: VecDeque<Output>,
}

impl Controller {
    /// `tree` must have reached this controller's election. Topic ids come from `seed`.
    pub fn new(reign: Reign, config: &Config, tree: &Tree, seed: u64, now: Instant) -> Result<Self, BadNode> {
        let mut controller = Self {
            reign,
            random: fastrand::Rng::with_seed(seed),
            cluster: Cluster::new(config.clone()),
            unchecked: BTreeSet::new(),
            preferring: BTreeSet::new(),
            rebalanced_at: now,
            settling: true,
            survey: Survey::default(),
            proposals: BTreeMap::new(),
            requests: VecDeque::new(),
            writing: None,
            paused_until: None,
            queues: BTreeMap::new(),
            next_sequence: 1,
            ask_again_at: None,
            outputs: VecDeque::new(),
        };
        controller.load(tree)?;
        Ok(controller)
    }

    pub fn reign(&self) -> Reign {
        self.reign
    }

    /// Whether every live broker has taken all that it was to be told.
    pub fn has_told_all(&self) -> bool {
        self.queues.values().all(Queue::is_idle)
    }

    /// Returns what the write has changed.
    pub fn handle_written(&mut self, result: Result<Revision, WriteError>, now: Instant) -> Tally {
        let write = self.writing.take().unwrap_or_default();
        let Err(error) = result else {
            write.log();
            return write.tally;
        };
        tracing::warn!("a write of the controller with epoch {} failed: {error}", self.reign.epoch);
        // The first request may be the cause, and must not hold up the others. Its sender repeats it.
        self.requests.pop_front();
        self.check_everything();
        self.paused_until = Some(now + PAUSE_AFTER_FAILED_WRITE);
        Tally::default()
    }

    pub fn handle_message(&mut self, from: BrokerId, message: ToController) {
        match message {
            ToController::CommandsTaken(taken) if taken.controller_epoch == self.reign.epoch => {
                self.queues.entry(from).and_modify(|queue| queue.handle_taken(taken.sequence));
            }
            ToController::LogEnds(answer) if answer.controller_epoch == self.reign.epoch => {
                let counted = answer.ends.into_iter().filter(|&end| self.survey.record(from, answer.sequence, end));
                self.unchecked.extend(counted.map(|end| end.partition));
            }
            ToController::CommandsTaken(_) | ToController::LogEnds(_) => {}
            ToController::ReplicasDeleted(deleted) => {
                let removals = &mut self.cluster.removals;
                deleted.partitions.into_iter().for_each(|id| removals.handle_removed(from, id, deleted.revision));
            }
            ToController::AlterIsr(alter) => {
                alter.proposals.into_iter().for_each(|proposal| self.handle_proposal(from, proposal));
            }
            ToController::CreateTopic(create) => self.handle_request(from, Request::Create(create)),
            ToController::DeleteTopic(delete) => self.handle_request(from, Request::Delete(delete)),
            ToController::Administer(administer) => self.handle_request(from, Request::Admin(administer)),
        }
    }

    pub fn handle_link_up(&mut self, peer: BrokerId, now: Instant) {
        self.queues.entry(peer).and_modify(|queue| queue.handle_link_up(now));
    }

    /// Does all that is due. `tree` must hold no change that this controller has not been given.
    pub fn step(&mut self, tree: &Tree, now: Instant) -> Result<(), BadNode> {
        if self.paused_until.take_if(|until| *until <= now).is_some() {
            // The failed write may have held some of them.
            self.read_elections(tree)?;
        }
        if self.rebalance_at().is_some_and(|at| at <= now) {
            self.rebalanced_at = now;
            let misled = self.cluster.topics.partitions().filter(|(_, partition)| !partition.is_led_by_preferred());
            self.preferring.extend(misled.map(|(id, _)| id));
            self.unchecked.extend(&self.preferring);
        }
        if self.writing.is_none() && self.paused_until.is_none() {
            let mut write = self.plan_repairs();
            if write.ops.is_empty() {
                self.settling = false;
                write = self.plan_requests(tree)?;
            }
            self.start(write);
        }
        if self.ask_again_at.take_if(|at| *at <= now).is_some() {
            self.queues.values_mut().for_each(Queue::ask);
        }
        let owes = |&broker: &BrokerId| self.cluster.removals.owed_by(broker).next().is_some();
        if !self.survey.is_empty() || self.queues.keys().any(owes) {
            self.ask_again_at.get_or_insert(now + ASK_AGAIN);
        }
        self.send_commands(tree.revision(), now);
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let own = [self.paused_until, self.ask_again_at, self.rebalance_at()];
        self.queues.values().map(Queue::next_deadline).chain(own).flatten().min()
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn rebalance_at(&self) -> Option<Instant> {
        let config = &self.cluster.config;
        self.rebalanced_at.checked_add(config.leader_imbalance_check_interval).filter(|_| config.auto_leader_rebalance)
    }

    fn handle_proposal(&mut self, from: BrokerId, proposal: IsrProposal) {
        let state = self.cluster.topics.partition(proposal.partition).and_then(|(_, it)| it.state.as_ref());
        let state = state.filter(|state| state.leader == from || proposal.isr.is_empty());
        if state.is_some_and(|state| state.partition_epoch == proposal.partition_epoch) {
            self.proposals.insert(proposal.partition, (from, proposal));
        }
    }

    fn handle_request(&mut self, from: BrokerId, request: Request) {
        let waiting = self.requests.iter().any(|(_, earlier)| earlier.id() == request.id());
        if !waiting && self.requests.len() < MAX_REQUESTS {
            self.requests.push_back((from, request));
        }
    }

    fn start(&mut self, mut write: Write) {
        if !write.ops.is_empty() {
            let mut ops = std::mem::take(&mut write.ops);
            ops.insert(0, Op::Check { path: nodes::CONTROLLER_EPOCH.to_owned(), version: self.reign.version });
            self.writing = Some(write);
            self.outputs.push_back(Output::Write(ops));
        }
    }

    fn send_commands(&mut self, revision: Revision, now: Instant) {
        let view = View { cluster: &self.cluster, survey: &self.survey, controller_epoch: self.reign.epoch, revision };
        for (&to, queue) in &mut self.queues {
            let next = if self.settling { None } else { queue.poll_next(&view, self.next_sequence, now) };
            self.next_sequence += u64::from(next.is_some());
            let commands = next.or_else(|| queue.poll_resend(now));
            self.outputs.extend(commands.map(|commands| Output::Send { to, message: commands.into() }));
        }
    }

    fn send(&mut self, to: BrokerId, message: impl Into<FromController>) {
        self.outputs.push_back(Output::Send { to, message: message.into() });
    }
}
