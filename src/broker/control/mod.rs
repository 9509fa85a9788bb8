//! A broker's control plane: its part in the quorum, its registration, the controller while it holds that role, and
//! the receiving end of the controller's commands. [`ControlPlane`] does no I/O, so the simulator runs it as it is.

mod browse;
mod context;
pub mod driver;
mod errands;
mod inbox;
mod membership;
mod producer_ids;
mod proposals;
mod report;
mod requests;
mod rival;
mod shutdown;
mod types;
mod view;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use millrace_wire::controller::{FromController, ReplicasDeleted};
use millrace_wire::{BrokerId, Revision};

use super::link::{ControlRequest, FromShard};
use super::metadata::Metadata;
use crate::config::Config;
use crate::controller::nodes::{self, BadNode};
use crate::controller::{self, Controller, Tally};
use crate::quorum::{self, LinkEvent, Quorum, RequestId, StoreId, WriteError};
use context::Context;
use inbox::{Inbox, Receipt};
use membership::Membership;
use proposals::Proposals;
pub use report::Report;
use requests::Requests;
use rival::Rivals;
use shutdown::Shutdown;
pub use types::{Identity, Message, Output};

const PAUSE_WHEN_OVERLOADED: Duration = Duration::from_millis(50);

/// After any call, drain [`poll_output`](Self::poll_output) and look at [`next_deadline`](Self::next_deadline).
pub struct ControlPlane {
    context: Context,
    /// As the broker was started.
    config: Config,
    membership: Membership,
    rivals: Rivals,
    controller: Option<Controller>,
    controller_write: Option<RequestId>,
    /// When the last controller that this broker has seen was elected.
    elected_at: Revision,
    inbox: Inbox,
    proposals: Proposals,
    requests: Requests,
    joined: bool,
    shutdown: Option<Shutdown>,
    withdrawn: bool,
    sessions_expired: u64,
    tally: Tally,
    /// It has said `Fatal`, and does nothing more.
    failed: bool,
}

impl ControlPlane {
    /// `seed` must be random in production: topic ids come from it.
    pub fn new(config: &Config, identity: &Identity, quorum: Quorum, seed: u64, now: Instant) -> Self {
        let mut plane = Self {
            config: config.clone(),
            membership: Membership::new(config, identity),
            rivals: Rivals::default(),
            context: Context {
                broker: config.broker_id,
                quorum,
                now,
                random: fastrand::Rng::with_seed(seed),
                controller: None,
                writes_paused_until: None,
                inbound: VecDeque::new(),
                outputs: VecDeque::new(),
            },
            controller: None,
            controller_write: None,
            elected_at: Revision(0),
            inbox: Inbox::default(),
            proposals: Proposals::default(),
            requests: Requests::default(),
            joined: false,
            shutdown: None,
            withdrawn: false,
            sessions_expired: 0,
            tally: Tally::default(),
            failed: false,
        };
        plane.settle(now);
        plane
    }

    pub fn handle_message(&mut self, from: BrokerId, message: Message, now: Instant) {
        self.context.inbound.push_back((from, message));
        self.settle(now);
    }

    pub fn handle_link(&mut self, peer: BrokerId, event: LinkEvent, now: Instant) {
        if let LinkEvent::Up { endpoint, .. } = &event {
            self.rivals.handle_link_up(peer, endpoint, &mut self.context);
            if let Some(controller) = &mut self.controller {
                controller.handle_link_up(peer, now);
            }
            if self.context.controller == Some(peer) {
                self.resend_to_controller(now);
            }
        }
        self.context.quorum.handle_link(peer, event, now);
        self.settle(now);
    }

    /// Every `Store` up to and including `id` is durable.
    pub fn handle_stored(&mut self, id: StoreId, now: Instant) {
        self.context.quorum.handle_stored(id, now);
        self.settle(now);
    }

    /// Due at [`next_deadline`](Self::next_deadline), and harmless at any other time.
    pub fn handle_tick(&mut self, now: Instant) {
        self.context.quorum.handle_tick(now);
        self.settle(now);
    }

    pub fn handle_shard(&mut self, message: FromShard, now: Instant) {
        let context = &mut self.context;
        context.now = now;
        match message {
            FromShard::ProposeIsr(proposals) => self.proposals.propose(proposals, context),
            FromShard::Deleted(partitions) => {
                context.tell_controller(ReplicasDeleted { partitions, revision: self.inbox.metadata().revision });
            }
            FromShard::LogEnds { token, ends } => self.inbox.handle_log_ends(token, ends, context),
        }
        self.handle_tick(now);
    }

    /// Answered by one `Reply` with this token, at `deadline` if not before.
    pub fn handle_request(&mut self, token: u64, request: ControlRequest, deadline: Instant, now: Instant) {
        self.handle_tick(now);
        self.requests.accept(token, request, deadline, &self.config.topic_defaults, &mut self.context);
        self.settle(now);
    }

    /// Gives up every leadership and ISR place, and the controller's role, until [`restore`](Self::restore).
    /// The broker stays a voter.
    pub fn withdraw(&mut self, now: Instant) {
        self.end_session();
        self.handle_tick(now);
    }

    /// Registers again, under a new broker epoch.
    pub fn restore(&mut self, now: Instant) {
        if self.shutdown.is_none() {
            self.withdrawn = false;
            self.context.quorum.open_session();
        }
        self.handle_tick(now);
    }

    /// Whether the quorum has committed the withdrawal, so that other brokers are taking over.
    pub fn is_withdrawn(&self) -> bool {
        self.withdrawn && self.context.quorum.session().is_none()
    }

    /// How many sessions have ended other than by `withdraw`.
    pub fn sessions_expired(&self) -> u64 {
        self.sessions_expired
    }

    pub fn quorum(&self) -> &Quorum {
        &self.context.quorum
    }

    pub fn next_deadline(&self) -> Instant {
        let own = [
            self.controller.as_ref().and_then(Controller::next_deadline),
            self.context.writes_paused_until,
            self.membership.next_deadline(),
            self.shutdown.as_ref().and_then(|shutdown| shutdown.next_deadline(&self.context)),
            self.proposals.next_deadline(),
            self.requests.next_deadline(),
        ];
        own.into_iter().flatten().filter(|_| !self.failed).fold(self.context.quorum.next_deadline(), Instant::min)
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.context.outputs.pop_front()
    }

    fn settle(&mut self, now: Instant) {
        self.context.now = now;
        self.context.writes_paused_until.take_if(|until| *until <= now);
        if !self.failed
            && let Err(error) = self.react()
        {
            self.failed = true;
            self.context.outputs.push_back(Output::Fatal(error.to_string()));
        }
    }

    /// Lets the parts react to each other until nothing is left to do.
    fn react(&mut self) -> Result<(), BadNode> {
        self.drain()?;
        loop {
            self.step()?;
            if !self.drain()? {
                return Ok(());
            }
        }
    }

    /// Returns whether there was anything to pass on.
    fn drain(&mut self) -> Result<bool, BadNode> {
        let mut any = false;
        loop {
            if let Some(output) = self.context.quorum.poll_output() {
                self.take_from_quorum(output)?;
            } else if let Some((from, message)) = self.context.inbound.pop_front() {
                self.deliver(from, message)?;
            } else {
                return Ok(any);
            }
            any = true;
        }
    }

    fn step(&mut self) -> Result<(), BadNode> {
        if let Some(cluster_id) = self.context.quorum.cluster_id().filter(|_| !self.joined) {
            self.joined = true;
            self.context.outputs.push_back(Output::Joined(cluster_id));
        }
        self.membership.observe(&mut self.context);
        self.run_controller()?;
        let context = &mut self.context;
        self.membership.claim(context)?;
        self.inbox.step(context);
        self.proposals.step(self.inbox.metadata(), context);
        self.requests.step(self.inbox.metadata(), context)?;
        self.run_shutdown()
    }

    fn end_session(&mut self) {
        self.withdrawn = true;
        self.membership.abandon_session(&self.context);
        self.context.quorum.close_session();
    }

    fn run_controller(&mut self) -> Result<(), BadNode> {
        let context = &mut self.context;
        let reign = self.membership.reign(context)?;
        let last_elected_at = self.elected_at;
        self.elected_at = context.quorum.tree().get(nodes::CONTROLLER).map_or(last_elected_at, |node| node.created);
        if let Some(ended) = self.controller.take_if(|controller| Some(controller.reign()) != reign) {
            tracing::info!("no longer the controller of epoch {}", ended.reign().epoch);
            self.controller_write = None;
            if self.membership.epoch().is_some() {
                self.membership.handle_resigned(context)?;
            }
        }
        let controller = match (&mut self.controller, reign) {
            (_, None) => return Ok(()),
            (Some(controller), _) => controller,
            (vacant, Some(reign)) => {
                let cause = vacancy_cause(context, self.inbox.metadata(), last_elected_at);
                tracing::info!("elected as the controller, with epoch {}: {cause}", reign.epoch);
                let seed = context.random.u64(..);
                vacant.insert(Controller::new(reign, &self.config, context.quorum.tree(), seed, context.now)?)
            }
        };
        controller.step(context.quorum.tree(), context.now)?;
        while let Some(output) = controller.poll_output() {
            match output {
                controller::Output::Write(ops) => self.controller_write = Some(context.quorum.write(ops)),
                controller::Output::Send { to, message } => context.send(to, Message::FromController(message)),
            }
        }
        Ok(())
    }

    fn take_from_quorum(&mut self, output: quorum::Output) -> Result<(), BadNode> {
        let context = &mut self.context;
        match (output, &mut self.controller) {
            (quorum::Output::Send { to, message }, _) => context.send(to, Message::Quorum(message)),
            (quorum::Output::Probe(peer), _) => context.outputs.push_back(Output::Probe(peer)),
            (quorum::Output::Discover(endpoint), _) => context.outputs.push_back(Output::Discover(endpoint)),
            (quorum::Output::Store(store), _) => context.outputs.push_back(Output::Store(store)),
            (quorum::Output::Changed(changes), Some(controller)) => {
                controller.handle_changes(context.quorum.tree(), &changes)?;
            }
            (quorum::Output::Reloaded, Some(controller)) => controller.load(context.quorum.tree())?,
            (quorum::Output::Written { request, result }, _) => self.handle_written(request, result),
            (quorum::Output::Synced { request }, _) => self.requests.handle_synced(request, context)?,
            (quorum::Output::SessionExpired, _) => {
                if !self.membership.handle_session_ended() {
                    self.sessions_expired += 1;
                }
            }
            (quorum::Output::SessionOpened(_) | quorum::Output::Changed(_) | quorum::Output::Reloaded, _) => {}
        }
        Ok(())
    }

    fn handle_written(&mut self, request: RequestId, result: Result<Revision, WriteError>) {
        if result == Err(WriteError::Overloaded) {
            self.context.writes_paused_until = Some(self.context.now + PAUSE_WHEN_OVERLOADED);
        }
        self.membership.handle_written(request);
        self.requests.handle_written(request, result.is_ok());
        if let Some(controller) = self.controller.as_mut().filter(|_| self.controller_write == Some(request)) {
            self.tally += controller.handle_written(result, self.context.now);
        }
    }

    fn deliver(&mut self, from: BrokerId, message: Message) -> Result<(), BadNode> {
        let context = &mut self.context;
        match message {
            Message::Quorum(message) => context.quorum.handle_message(from, message, context.now),
            Message::ToController(message) => {
                if let Some(controller) = &mut self.controller {
                    controller.handle_message(from, message);
                }
            }
            Message::FromController(FromController::Commands(commands)) => {
                let receipt = self.inbox.handle_commands(from, commands, self.membership.epoch(), context)?;
                if receipt != Receipt::NotTaken {
                    self.membership.handle_admitted(context);
                }
                if receipt == Receipt::NewController {
                    self.resend_to_controller(self.context.now);
                }
            }
            Message::FromController(FromController::IsrRefused(refused)) => {
                self.proposals.handle_refused(refused.proposals, context);
            }
            Message::FromController(FromController::TopicAnswer(answer)) => self.requests.handle_answer(&answer),
            Message::FromController(FromController::Administered(answer)) => self.requests.handle_administered(answer),
            Message::FromController(FromController::IdInUse(notice)) => rival::handle_id_in_use(notice, context),
        }
        Ok(())
    }

    fn resend_to_controller(&mut self, now: Instant) {
        self.proposals.resend_now(now);
        self.requests.resend_now(now);
    }
}

/// What became of the last controller, which was elected at `elected_at` and sent `metadata`.
fn vacancy_cause(context: &Context, metadata: &Metadata, elected_at: Revision) -> String {
    let Some(old) = context.controller else { return "there was none".to_owned() };
    let registration = context.quorum.tree().get(&nodes::child(nodes::BROKER_IDS, old));
    if metadata.brokers.get(&old).is_some_and(|broker| broker.shutting_down) {
        format!("broker {old} is shutting down")
    } else if registration.is_some_and(|node| node.created < elected_at) {
        format!("broker {old} resigned")
    } else {
        format!("broker {old} lost its session")
    }
}
