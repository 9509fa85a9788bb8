//! The task that moves batches from the queues through the lanes to the links, and outcomes back.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_lite::future::{Boxed, FutureExt};
use millrace_wire::client::{InitProducerRequest, InitProducerResponse};
use millrace_wire::{PartitionId, TopicId};

use super::Shared;
use super::dispatch::{Lanes, plan};
use super::lane::{Answer, Identity, Lane};
use super::link::{Answers, Link};
use super::queues::{Outcome, Queues};
use super::transaction::Transaction;
use crate::cluster::{BROKER_TIMEOUT_MS, View, Watchers};
use crate::connection::Route;
use crate::{Error, backoff, lock};

pub(super) struct Driver {
    shared: Arc<Shared>,
    _watchers: Watchers,
    view: Arc<View>,
    lanes: Lanes,
    links: BTreeMap<Route, Link>,
    identity: Option<Identity>,
    identity_call: Option<Boxed<Result<InitProducerResponse, Error>>>,
    identity_fault: Option<Error>,
    answers: Answers,
    outcomes: Vec<Outcome>,
    /// No lane needs `expire` before this, unless an attempt fails or a leader changes. None is at once.
    next_expiry: Option<Instant>,
}

/// What the driver should do after a step.
enum Next {
    Again,
    Wait(Option<Instant>),
    Stop,
}

impl Driver {
    pub fn new(shared: Arc<Shared>, _watchers: Watchers) -> Self {
        Self {
            shared,
            _watchers,
            view: Arc::default(),
            lanes: Lanes::default(),
            links: BTreeMap::new(),
            identity: None,
            identity_call: None,
            identity_fault: None,
            answers: Vec::new(),
            outcomes: Vec::new(),
            next_expiry: None,
        }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        if shared.config.idempotent && shared.config.transactional_id.is_none() {
            self.request_identity();
        }
        let mut timer = pin!(tokio::time::sleep(shared.config.delivery_timeout));
        let mut work = pin!(shared.work.notified());
        let mut view_changed = pin!(shared.cluster.changed(self.view.clone()));
        poll_fn(|context| {
            while work.as_mut().poll(context).is_ready() {
                work.set(shared.work.notified());
            }
            while view_changed.as_mut().poll(context).is_ready() {
                self.adopt(shared.cluster.view());
                view_changed.set(shared.cluster.changed(self.view.clone()));
            }
            let again = match self.step(context, Instant::now()) {
                Next::Stop => return Poll::Ready(()),
                Next::Again => true,
                Next::Wait(deadline) => deadline.is_some_and(|deadline| {
                    timer.as_mut().reset(deadline.into());
                    timer.as_mut().poll(context).is_ready()
                }),
            };
            if again {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await;
    }

    /// Sends at most one request on each link, so that the thread is never held for long.
    fn step(&mut self, context: &mut Context<'_>, now: Instant) -> Next {
        let shared = self.shared.clone();
        self.poll_identity(context);
        let mut queues = lock(&shared.queues);
        let mut deadlines = Vec::new();
        for link in self.links.values_mut() {
            let has_work = |id: &PartitionId| queues.peek(*id).is_some() || !self.lanes[id].is_idle();
            let wanted = link.members.iter().any(has_work);
            deadlines.extend(link.poll(context, &shared.cluster, wanted, now, &mut self.answers));
            if let Some(until) = link.throttled_until.filter(|&until| until > now) {
                link.members
                    .iter()
                    .for_each(|&id| _ = self.lanes.entry(id).and_modify(|lane| lane.handle_throttle(until)));
            }
        }
        for (partition, attempt, answer) in self.answers.drain(..) {
            self.next_expiry.take_if(|_| matches!(answer, Answer::Failed { .. }));
            if let Some(lane) = self.lanes.get_mut(&partition) {
                lane.handle_answer(attempt, answer, now, &mut self.outcomes);
            }
        }
        let used_bytes = queues.used_bytes();
        if self.next_expiry.is_none_or(|at| at <= now) {
            // A batch that begins from now on cannot time out sooner than this.
            self.next_expiry =
                self.expire(&mut queues, now).into_iter().chain([now + shared.config.delivery_timeout]).min();
        }
        deadlines.extend(self.next_expiry);
        self.outcomes.drain(..).for_each(|outcome| queues.settle(outcome));
        if let Some(cause) = queues.doom() {
            self.give_up(&mut queues, &cause);
        }
        let (freed, finished) = (queues.used_bytes() < used_bytes, queues.is_finished());
        drop(queues);
        if freed {
            shared.progress.notify_waiters();
        }
        if finished {
            return Next::Stop;
        }

        let (mut sent, mut needs_identity) = (false, false);
        for link in self.links.values_mut() {
            let Some(load) = link.load() else { continue };
            let mut queues = lock(&shared.queues);
            let identity = queues.transaction.as_ref().map(Transaction::identity).or(self.identity);
            let plan = plan(&mut link.members, load, &mut self.lanes, &mut queues, identity, now);
            drop(queues);
            deadlines.extend(plan.deadline);
            needs_identity |= plan.needs_identity;
            if plan.batches.is_empty() {
                continue;
            }
            // Compression and checksums happen here, outside the lock that callers need.
            let batches = plan.batches.into_iter().map(|(partition, unsent)| {
                let lane = self.lanes.get_mut(&partition).expect("a link's members have lanes");
                let (attempt, bytes) = lane.attempt(unsent);
                (partition, attempt, bytes)
            });
            link.send(batches.collect(), &shared.config, now);
            sent = true;
        }
        let asked = needs_identity && self.request_identity();
        if sent || asked { Next::Again } else { Next::Wait(deadlines.into_iter().min()) }
    }

    /// Fails every batch. One that lands all the same is aborted with its transaction, or refused for its old epoch.
    fn give_up(&mut self, queues: &mut Queues, cause: &Error) {
        for (&partition, lane) in &mut self.lanes {
            lane.fail_all(cause, &mut self.outcomes);
            queues.fail_unsent(partition, |_| Some(cause.clone()));
        }
        self.outcomes.drain(..).for_each(|outcome| queues.settle(outcome));
    }

    /// Fails the batches whose delivery timeout has passed, and tells when a lane next needs attention.
    fn expire(&mut self, queues: &mut Queues, now: Instant) -> Option<Instant> {
        let Self { lanes, links, view, identity_fault, outcomes, shared, .. } = self;
        let timeout = shared.config.delivery_timeout;
        let deadlines = lanes.iter_mut().flat_map(|(&partition, lane)| {
            let cause = |lane: &Lane| {
                let obstacle = match links.values().find(|link| link.members.contains(&partition)) {
                    Some(link) => link.obstacle().or_else(|| lane.obstacle().or(identity_fault.as_ref()).cloned()),
                    None => Some(Error::Connection("it has no leader".into())),
                };
                let obstacle = obstacle.map_or_else(|| "no broker answered".into(), |error| error.to_string());
                let topic = topic_name(view, partition.topic);
                Error::TimedOut(format!("{topic}-{} took no batch in {timeout:?}: {obstacle}", partition.index))
            };
            let deadline = lane.handle_tick(now, cause, outcomes);
            queues.fail_unsent(partition, |ticket| (lane.expiry(ticket) <= now).then(|| cause(lane)));
            deadline.into_iter().chain(queues.peek(partition).map(|(ticket, _)| lane.expiry(ticket)))
        });
        deadlines.min()
    }

    /// Brings the queues, lanes and links into line with new metadata.
    fn adopt(&mut self, view: Arc<View>) {
        let Shared { config, cluster, queues, progress, .. } = &*self.shared;
        self.next_expiry = None;
        let old = std::mem::replace(&mut self.view, view.clone());
        let exists = |name: &str, id| view.topic(name).is_some_and(|topic| topic.id == id);
        let mut queues = lock(queues);
        for deleted in old.topics().filter(|topic| !exists(&topic.name, topic.id)) {
            let cause = Error::topic_deleted(&deleted.name);
            for (partition, mut lane) in self.lanes.extract_if(|partition, _| partition.topic == deleted.id) {
                lane.fail_all(&cause, &mut self.outcomes);
                queues.fail_unsent(partition, |_| Some(cause.clone()));
            }
        }
        queues.retain_topics(exists);

        self.links.values_mut().for_each(|link| link.members.clear());
        for topic in view.topics() {
            queues.update_topic(topic);
            for (index, state) in (0..).zip(&topic.partitions) {
                let partition = PartitionId { topic: topic.id, index };
                let lane = self.lanes.entry(partition).or_insert_with(|| Lane::new(config));
                lane.handle_leader(state.leader_epoch, state.leader);
                if let Some(route) = view.route(state) {
                    self.links.entry(route.clone()).or_insert_with(|| Link::new(route)).members.push(partition);
                }
            }
        }
        for (_, mut link) in self.links.extract_if(.., |_, link| link.members.is_empty()) {
            link.hang_up(cluster, &mut self.answers);
        }
        drop(queues);
        progress.notify_waiters();
    }

    /// Tells whether this began a call.
    fn request_identity(&mut self) -> bool {
        if self.identity_call.is_some() {
            return false;
        }
        let (cluster, failed) = (self.shared.cluster.clone(), self.identity_fault.is_some());
        self.identity_call = Some(Box::pin(async move {
            if failed {
                tokio::time::sleep(backoff(u32::MAX)).await;
            }
            cluster.ask(InitProducerRequest { timeout_ms: BROKER_TIMEOUT_MS }).await
        }));
        self.identity_fault.get_or_insert(Error::Connection("no producer id was granted: is the quorum up?".into()));
        true
    }

    fn poll_identity(&mut self, context: &mut Context<'_>) {
        if let Some(Poll::Ready(granted)) = self.identity_call.as_mut().map(|call| call.poll(context)) {
            self.identity_call = None;
            match granted {
                Ok(granted) => {
                    (self.identity, self.identity_fault) = (Some((granted.producer_id, granted.producer_epoch)), None);
                }
                Err(error) => self.identity_fault = Some(Error::Connection(format!("no producer id: {error}"))),
            }
        }
    }
}

fn topic_name(view: &View, id: TopicId) -> &str {
    view.topics().find(|topic| topic.id == id).map_or("", |topic| &topic.name)
}

impl Drop for Driver {
    fn drop(&mut self) {
        lock(&self.shared.queues).abort();
        self.shared.progress.notify_waiters();
    }
}
