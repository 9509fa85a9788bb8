//! Runs one [`Tenure`] on its shard: its timer, its reads and appends, and the requests that wait for it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use async_channel::{Receiver, Sender};
use bytes::BytesMut;
use futures_lite::future;
use millrace_wire::client::{Acks, ProduceResult};
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::{ErrorCode, PartitionId, Refusal};
use rustc_hash::FxHashMap;

use super::surroundings::{Surroundings, Term};
use super::tenure::{Tenure, Work};
use crate::broker::shard::{Interest, Shard};
use crate::group::{Answer, Request, Token};
use crate::log::Log;
use crate::replication::ProduceError;
use crate::runtime::{self, Notify};

/// The shard does other work between these.
const REPLAY_BYTES: usize = 256 << 10;

pub(super) struct Driver {
    partition: PartitionId,
    tenure: RefCell<Tenure>,
    /// Dropping one answers its request with `NOT_COORDINATOR`.
    waiting: RefCell<FxHashMap<Token, Sender<Answer>>>,
    tokens: Cell<Token>,
    worker: Notify,
    timer: Notify,
}

impl Driver {
    pub fn new(term: Term) -> Self {
        Self {
            partition: term.0,
            tenure: RefCell::new(Tenure::new(term, fastrand::u64(..), Instant::now())),
            waiting: RefCell::default(),
            tokens: Cell::new(0),
            worker: Notify::new(),
            timer: Notify::new(),
        }
    }

    /// For as long as the caller leaves it running.
    pub async fn run(self: Rc<Self>, shard: Rc<Shard>) {
        future::or(self.follow_partition(&shard), future::or(self.keep_time(&shard), self.work(&shard))).await;
    }

    pub fn ask(&self, shard: &Shard, request: Request) -> Receiver<Answer> {
        let (reply, replied) = async_channel::bounded(1);
        let token = self.tokens.replace(self.tokens.get() + 1);
        self.waiting.borrow_mut().insert(token, reply);
        let is_full = shard.groups.is_full(shard);
        self.drive(shard, |tenure, around| tenure.handle_request(token, request, is_full, around));
        replied
    }

    pub fn memory_bytes(&self) -> usize {
        self.tenure.borrow().memory_bytes()
    }

    /// Hands the tenure an event, then does what it asks.
    pub fn drive<R>(&self, shard: &Shard, event: impl FnOnce(&mut Tenure, &Surroundings<Log>) -> R) -> R {
        let mut tenure = self.tenure.borrow_mut();
        let deadline = tenure.next_deadline();
        let result = shard.look_around(|around| event(&mut tenure, around));
        while let Some((token, answer)) = tenure.poll_answer() {
            _ = self.waiting.borrow_mut().remove(&token).expect("each request is answered once").try_send(answer);
        }
        if tenure.has_work() {
            self.worker.notify();
        }
        if tenure.next_deadline() != deadline {
            self.timer.notify();
        }
        result
    }

    async fn follow_partition(&self, shard: &Shard) {
        let watch = shard.watchers.watch(vec![Interest::Partition(self.partition)]);
        loop {
            self.drive(shard, Tenure::handle_change);
            watch.changed().await;
        }
    }

    async fn keep_time(&self, shard: &Shard) {
        loop {
            let deadline = self.tenure.borrow().next_deadline();
            match deadline {
                Some(deadline) if deadline <= Instant::now() => self.drive(shard, Tenure::handle_time),
                Some(deadline) => _ = runtime::timeout_at(deadline, self.timer.notified()).await,
                None => self.timer.notified().await,
            }
            runtime::yield_if_needed().await;
        }
    }

    async fn work(&self, shard: &Rc<Shard>) {
        loop {
            match self.drive(shard, Tenure::poll_work) {
                None => self.worker.notified().await,
                Some(Work::Read(log, from)) => {
                    let read = log.read_into_memory(from, REPLAY_BYTES).await;
                    self.drive(shard, |tenure, around| tenure.handle_read(read, around));
                    runtime::yield_if_needed().await;
                }
                Some(Work::Append(batch)) => {
                    let outcome = self.append(shard, batch).await;
                    self.drive(shard, |tenure, around| tenure.handle_appended(outcome, around));
                }
            }
        }
    }

    async fn append(&self, shard: &Rc<Shard>, batch: BytesMut) -> Result<(), ProduceError> {
        let deadline = Instant::now() + shard.config().groups.commit_timeout;
        let appended = shard.clone().append(vec![(self.partition, batch)], Acks::All, deadline, Default::default());
        let ProduceResult { code, message, maybe_written, .. } = appended.await.remove(0);
        if code.is_ok() {
            return Ok(());
        }
        if code != ErrorCode::NOT_LEADER_OR_FOLLOWER {
            shard.groups.warn(|| format!("cannot commit to {OFFSETS_TOPIC}-{}: {message}", self.partition.index));
        }
        Err(ProduceError { refusal: Refusal { code, message }, maybe_written })
    }
}
