//! The controller: the only writer of partition state. `docs/controller.md` gives its rules.
//!
//! It works from levels, not edges. Whatever happens only marks partitions to be checked against the quorum's tree,
//! so a controller that has just been elected does exactly what one that saw every event would do.

mod cluster;
mod creation;
mod deletion;
mod election;
mod isr;
pub mod nodes;
mod phases;
mod placement;
mod plan;
mod queue;
mod survey;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use millrace_wire::controller::{CreateTopic, DeleteTopic, FromController, ToController};
use millrace_wire::peer::IsrProposal;
use millrace_wire::{BrokerId, ControllerEpoch, PartitionId, Revision, TopicId};

use crate::config::{Config, TopicSettings};
use crate::quorum::{Change, Op, Tree, WriteError};
use cluster::{Brokers, Cluster};
pub use creation::check_new_topic;
use nodes::{BadNode, Subject};
pub use placement::is_internal;
use plan::Write;
use queue::{Queue, View};
use survey::Survey;

/// How long until a broker is asked again for a deletion or a log end.
const ASK_AGAIN: Duration = Duration::from_millis(500);
const PAUSE_AFTER_FAILED_WRITE: Duration = Duration::from_millis(100);
/// More are dropped, and their senders repeat them.
const MAX_TOPIC_REQUESTS: usize = 1024;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub num_partitions: i32,
    pub default_replication_factor: i16,
    pub delete_topic_enable: bool,
    pub topic_defaults: TopicSettings,
}

impl From<&Config> for Settings {
    fn from(config: &Config) -> Self {
        let &Config { num_partitions, default_replication_factor, delete_topic_enable, topic_defaults, .. } = config;
        Self { num_partitions, default_replication_factor, delete_topic_enable, topic_defaults }
    }
}

/// One broker's time as the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Reign {
    pub epoch: ControllerEpoch,
    /// The version of the epoch's node, on which every write is conditional.
    pub version: u64,
}

#[derive(Debug)]
pub enum Output {
    /// To be answered with `handle_written`.
    Write(Vec<Op>),
    /// Perhaps to the controller's own broker.
    Send { to: BrokerId, message: FromController },
}

enum TopicRequest {
    Create(CreateTopic),
    Delete(DeleteTopic),
}

impl TopicRequest {
    fn id(&self) -> u64 {
        match self {
            Self::Create(CreateTopic { request, .. }) | Self::Delete(DeleteTopic { request, .. }) => *request,
        }
    }
}

/// Where a [`TopicRequest`] stands.
enum Progress {
    Done(TopicId),
    Write {
        ops: Vec<Op>,
        summary: String,
    },
    /// No answer yet: the sender repeats the request.
    Later,
}

/// Give it every change of the tree, then call [`step`](Self::step), then drain [`poll_output`](Self::poll_output).
pub struct Controller {
    reign: Reign,
    settings: Settings,
    random: fastrand::Rng,
    cluster: Cluster,
    /// Partitions whose state may not suit the live brokers.
    unchecked: BTreeSet<PartitionId>,
    /// The brokers have changed and the repairs are not all committed, so new commands would be stale at once.
    settling: bool,
    survey: Survey,
    proposals: BTreeMap<PartitionId, (BrokerId, IsrProposal)>,
    requests: VecDeque<(BrokerId, TopicRequest)>,
    deleting: BTreeSet<TopicId>,
    /// Topics of which a replica was removed since they were last looked at.
    maybe_deleted: BTreeSet<TopicId>,
    /// The summaries of the write in flight.
    writing: Option<Vec<String>>,
    paused_until: Option<Instant>,
    /// One for each live broker.
    queues: BTreeMap<BrokerId, Queue>,
    next_sequence: u64,
    ask_again_at: Option<Instant>,
    outputs: VecDeque<Output>,
}

impl Controller {
    /// `tree` must have reached this controller's election. Topic ids come from `seed`.
    pub fn new(reign: Reign, settings: Settings, tree: &Tree, seed: u64) -> Result<Self, BadNode> {
        let mut controller = Self {
            reign,
            settings,
            random: fastrand::Rng::with_seed(seed),
            cluster: Cluster::default(),
            unchecked: BTreeSet::new(),
            settling: true,
            survey: Survey::default(),
            proposals: BTreeMap::new(),
            requests: VecDeque::new(),
            deleting: BTreeSet::new(),
            maybe_deleted: BTreeSet::new(),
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

    /// Reads the whole tree afresh, and tells every broker everything.
    pub fn load(&mut self, tree: &Tree) -> Result<(), BadNode> {
        self.cluster = Cluster::default();
        self.queues.clear();
        self.deleting.clear();
        tree.children(nodes::TOPICS).into_iter().try_for_each(|name| self.read_topic(tree, name))?;
        self.read_brokers(tree)
    }

    pub fn handle_changes(&mut self, tree: &Tree, changes: &[Change]) -> Result<(), BadNode> {
        let mut brokers_changed = false;
        for subject in changes.iter().filter_map(|change| Subject::of(&change.path)) {
            match subject {
                Subject::Broker => brokers_changed = true,
                Subject::Topic(name) => self.read_topic(tree, name)?,
                Subject::Partition(name, index) => self.read_partition(tree, name, index)?,
            }
        }
        if brokers_changed { self.read_brokers(tree) } else { Ok(()) }
    }

    pub fn handle_written(&mut self, result: Result<Revision, WriteError>, now: Instant) {
        let summaries = self.writing.take().unwrap_or_default();
        let Err(error) = result else { return plan::log(&summaries) };
        tracing::warn!("a write of the controller with epoch {} failed: {error}", self.reign.epoch);
        // The first request may be the cause, and must not hold up the others. Its sender repeats it.
        self.requests.pop_front();
        self.maybe_deleted.clone_from(&self.deleting);
        self.check_everything();
        self.paused_until = Some(now + PAUSE_AFTER_FAILED_WRITE);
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
                deleted.partitions.into_iter().for_each(|partition| self.handle_deleted(from, partition));
            }
            ToController::AlterIsr(alter) => {
                alter.proposals.into_iter().for_each(|proposal| self.handle_proposal(from, proposal));
            }
            ToController::CreateTopic(create) => self.handle_request(from, TopicRequest::Create(create)),
            ToController::Administer(_) => {}
            ToController::DeleteTopic(delete) => self.handle_request(from, TopicRequest::Delete(delete)),
        }
    }

    pub fn handle_link_up(&mut self, peer: BrokerId, now: Instant) {
        self.queues.entry(peer).and_modify(|queue| queue.handle_link_up(now));
    }

    /// Does all that is due. `tree` must hold no change that this controller has not been given.
    pub fn step(&mut self, tree: &Tree, now: Instant) -> Result<(), BadNode> {
        self.paused_until.take_if(|until| *until <= now);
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
        if !(self.deleting.is_empty() && self.survey.is_empty()) {
            self.ask_again_at.get_or_insert(now + ASK_AGAIN);
        }
        self.send_commands(tree.revision(), now);
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.queues.values().filter_map(Queue::next_deadline).chain(self.paused_until).chain(self.ask_again_at).min()
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    fn read_brokers(&mut self, tree: &Tree) -> Result<(), BadNode> {
        let brokers = Brokers::read(tree)?;
        self.queues.retain(|id, queue| {
            let same_life = brokers.0.get(id).is_some_and(|broker| broker.epoch == queue.broker_epoch);
            if !same_life {
                tracing::info!("broker {id} is down: its session has ended");
            }
            same_life
        });
        for (id, broker) in brokers.live() {
            self.queues.entry(id).or_insert_with(|| Queue::new(id, broker.epoch)).tell_brokers();
        }
        self.cluster.brokers = brokers;
        self.check_everything();
        Ok(())
    }

    fn check_everything(&mut self) {
        self.unchecked = self.cluster.topics.partition_ids().collect();
        self.survey = Survey::starting_at(self.next_sequence);
        self.settling = true;
    }

    fn read_topic(&mut self, tree: &Tree, name: &str) -> Result<(), BadNode> {
        if let Some(known) = self.cluster.topics.named(name) {
            self.deleting.remove(&known.id);
        }
        let Some(topic) = self.cluster.topics.read(tree, name, &self.settings.topic_defaults)? else { return Ok(()) };
        self.unchecked.extend(topic.partition_ids());
        if topic.deleting {
            self.deleting.insert(topic.id);
            self.queues.values_mut().for_each(|queue| queue.tell_deleted(topic.id));
        }
        Ok(())
    }

    fn read_partition(&mut self, tree: &Tree, name: &str, index: i32) -> Result<(), BadNode> {
        let Some(topic) = self.cluster.topics.named_mut(name) else { return Ok(()) };
        let was_public = topic.is_public();
        topic.read_state(tree, index)?;
        for queue in self.queues.values_mut() {
            if was_public {
                queue.tell_partitions([PartitionId { topic: topic.id, index }].into_iter());
            } else if topic.is_public() {
                queue.tell_partitions(topic.partition_ids());
            }
        }
        Ok(())
    }

    fn handle_deleted(&mut self, from: BrokerId, id: PartitionId) {
        let topic = self.cluster.topics.by_id.get_mut(&id.topic).filter(|topic| topic.deleting);
        if let Some(partition) = topic.and_then(|topic| topic.partitions.get_mut(id.index as usize)) {
            deletion::note_removed(partition, from);
            self.maybe_deleted.insert(id.topic);
        }
    }

    fn handle_proposal(&mut self, from: BrokerId, proposal: IsrProposal) {
        let state = self.cluster.topics.partition(proposal.partition).and_then(|(_, it)| it.state.as_ref());
        if state.is_some_and(|state| (state.leader, state.partition_epoch) == (from, proposal.partition_epoch)) {
            self.proposals.insert(proposal.partition, (from, proposal));
        }
    }

    fn handle_request(&mut self, from: BrokerId, request: TopicRequest) {
        let waiting = self.requests.iter().any(|(_, earlier)| earlier.id() == request.id());
        if !waiting && self.requests.len() < MAX_TOPIC_REQUESTS {
            self.requests.push_back((from, request));
        }
    }

    fn start(&mut self, Write { mut ops, summaries }: Write) {
        if !ops.is_empty() {
            ops.insert(0, Op::Check { path: nodes::CONTROLLER_EPOCH.to_owned(), version: self.reign.version });
            self.writing = Some(summaries);
            self.outputs.push_back(Output::Write(ops));
        }
    }

    fn send_commands(&mut self, revision: Revision, now: Instant) {
        let Self { cluster, survey, deleting, .. } = self;
        let view = View { cluster, survey, deleting, controller_epoch: self.reign.epoch, revision };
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
