//! One core's share of the broker: the driver of its replicas, its logs and its replication streams.
//!
//! Everything here belongs to one executor. Other shards reach it only through [`Shard::submit`].

mod budgets;
mod commands;
mod router;
mod streams;
mod upkeep;
mod waiting;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use async_channel::Receiver;
use futures_lite::future;
use rustc_hash::FxHashMap;

pub use self::budgets::Budgets;
pub use self::router::{Job, Router};
use self::streams::StreamTask;
pub(super) use self::waiting::{Answers, Interest, Watchers};
use super::access::Meters;
use super::calls::Calls;
use super::control::driver::{ControlHandle, Progress};
use super::coordinators::Coordinators;
use super::link::{FromShard, ToShards};
use super::metadata::Metadata;
use super::metrics::Requests;
use super::peers::Connection;
use super::security::Doors;
use crate::config::Config;
use crate::log::{Log, LogEvent, Store};
use crate::replication::{self, Output, Replicas, StreamId, Throttle};
use crate::runtime::disk::Volume;
use crate::runtime::framed::SentBytes;
use crate::runtime::{self, Notify, Task};
use crate::txn::Tally;

/// What all of a broker's shards have in common.
pub struct Common {
    /// As it was at start-up. `Shard::config` has what may change.
    pub config: Config,
    pub router: Router,
    /// Each client connection holds a reference.
    pub clients: Arc<()>,
    pub control: ControlHandle,
    pub doors: Doors,
    pub throttle: Throttle,
    pub meters: Meters,
    pub volume: Arc<Volume>,
}

/// What reaches a shard from other threads.
pub struct Inputs {
    pub commands: Receiver<ToShards>,
    pub connections: Receiver<Connection>,
    pub jobs: Receiver<Job>,
    pub progress: Arc<Progress>,
}

pub struct Shard {
    pub index: u16,
    pub common: Arc<Common>,
    pub counters: Cell<Counters>,
    pub requests: RefCell<Requests>,
    pub budgets: Budgets,
    pub(super) replicas: RefCell<Replicas<Log>>,
    pub(super) answers: Answers,
    pub(super) watchers: Watchers,
    pub(super) coordinators: Coordinators,
    pub(super) calls: Calls,
    pub(super) store: Store,
    config: RefCell<Arc<Config>>,
    metadata: RefCell<Arc<Metadata>>,
    streams: RefCell<FxHashMap<StreamId, StreamTask>>,
    ticker: Notify,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub fetched: SentBytes,
    pub replicated: SentBytes,
    pub transactions: Tally,
    /// Of consumers' reads of one partition.
    pub cache_hits: u64,
    pub cache_misses: u64,
    /// By the ACLs.
    pub denials: u64,
    /// How long requests have been held for their quotas.
    pub throttled_us: u64,
    /// By SASL.
    pub failed_logins: u64,
}

impl Shard {
    pub fn new(index: u16, common: Arc<Common>, store: Store) -> Rc<Self> {
        let mut replicas = Replicas::new(common.config.broker_id, common.config.replica_lag_max);
        replicas.handle_allowance(common.config.throttled_rate().map(|_| 0));
        Rc::new(Self {
            index,
            budgets: Budgets::new(&common.config),
            replicas: RefCell::new(replicas),
            config: RefCell::new(Arc::new(common.config.clone())),
            common,
            counters: Cell::default(),
            requests: RefCell::default(),
            answers: Answers::default(),
            watchers: Watchers::default(),
            coordinators: Coordinators::default(),
            calls: Calls::default(),
            store,
            metadata: RefCell::default(),
            streams: RefCell::default(),
            ticker: Notify::new(),
        })
    }

    /// Serves until the control plane stops, then stores what is left.
    pub(super) async fn run(self: Rc<Self>, inputs: Inputs) -> io::Result<()> {
        let Inputs { commands, connections, jobs, progress } = inputs;
        let _tasks = [
            Task::spawn(self.clone().run_jobs(jobs)),
            Task::spawn(self.clone().feed_followers(connections)),
            Task::spawn(self.clone().tick()),
            Task::spawn(self.clone().apply_retention()),
            Task::spawn(self.clone().run_coordinators()),
            Task::spawn(self.clone().show_life(progress)),
        ];
        let serve = async {
            self.obey(commands).await;
            self.drive(Replicas::handle_resign);
            self.store.close().await
        };
        future::or(async { Err(self.follow_disk().await) }, serve).await
    }

    pub fn metadata(&self) -> Arc<Metadata> {
        self.metadata.borrow().clone()
    }

    pub fn count(&self, change: impl FnOnce(&mut Counters)) {
        let mut counters = self.counters.get();
        change(&mut counters);
        self.counters.set(counters);
    }

    /// Hands the replicas an event, then does what they ask.
    pub(super) fn drive<R>(self: &Rc<Self>, event: impl FnOnce(&mut Replicas<Log>) -> R) -> R {
        self.replicas.borrow_mut().handle_disk_full(self.common.volume.is_full());
        let result = event(&mut self.replicas.borrow_mut());
        let mut proposals = Vec::new();
        while let Some(output) = self.next_output() {
            match output {
                Output::Produced { token, partition, result } => self.answers.deliver(token, partition, result),
                Output::Verify(verification) => self.verify(verification),
                Output::Readable(partition) => self.watchers.wake(Interest::Partition(partition)),
                Output::ProposeIsr(proposal) => proposals.push(proposal),
                Output::Dial { stream, broker, shard, again } => self.dial(stream, broker, shard, again),
                Output::Wake(stream) => self.wake_stream(stream),
                Output::Close(stream) => self.close_stream(stream),
                Output::CatchUp(request) => self.catch_up(request),
            }
        }
        if !proposals.is_empty() {
            self.report(FromShard::ProposeIsr(proposals));
        }
        result
    }

    fn next_output(&self) -> Option<Output> {
        let mut replicas = self.replicas.borrow_mut();
        replicas.poll_output().or_else(|| {
            if replicas.wants_ticks() {
                self.ticker.notify();
            }
            None
        })
    }

    /// Ticks while the replicas want it, so that an idle shard sleeps.
    async fn tick(self: Rc<Self>) {
        loop {
            self.ticker.notified().await;
            runtime::sleep(replication::TICK).await;
            let now = Instant::now();
            self.refill_allowance(now);
            self.drive(|replicas| replicas.handle_tick(now));
        }
    }

    /// Tells the replicas what the disk has done, until it fails.
    async fn follow_disk(self: &Rc<Self>) -> io::Error {
        loop {
            let events = self.store.events().await;
            let failure = self.drive(|replicas| {
                events.into_iter().find_map(|event| {
                    match event {
                        LogEvent::Durable(partition) => replicas.handle_durable(partition),
                        LogEvent::Truncated(partition) => replicas.handle_truncated(partition),
                        LogEvent::Damaged(partition) => replicas.handle_damaged(partition),
                        LogEvent::Failed(error) => return Some(error),
                    }
                    None
                })
            });
            if let Some(error) = failure {
                return error;
            }
        }
    }
}
