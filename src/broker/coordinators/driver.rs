//! Runs one [`Tenure`] on its shard: its timer, its reads, appends and calls, and the requests that wait for it.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;

use async_channel::{Receiver, Sender};
use bytes::BytesMut;
use futures_lite::future;
use millrace_wire::client::{Acks, ProduceResult};
use millrace_wire::{ErrorCode, PartitionId, Refusal};
use rustc_hash::FxHashMap;

use super::Request;
use super::surroundings::{Surroundings, Term, name_of};
use super::tenure::{Tenure, Work};
use crate::broker::link::{ControlReply, ControlRequest};
use crate::broker::ops::deadline_in;
use crate::broker::shard::{Interest, Shard};
use crate::coordination::{Answer, Token};
use crate::log::Log;
use crate::replication::{ProduceError, Writer};
use crate::runtime::{self, Notify};

/// The shard does other work between these.
const REPLAY_BYTES: usize = 256 << 10;
/// The partition's appends wait meanwhile.
const PRODUCER_ID_MS: u32 = 1000;

pub(super) struct Driver {
    partition: PartitionId,
    tenure: RefCell<Tenure>,
    /// Dropping one answers its request with `NOT_COORDINATOR`.
    waiting: RefCell<FxHashMap<Token, Sender<Answer>>>,
    tokens: Cell<Token>,
    worker: Notify,
    caller: Notify,
    timer: Notify,
}

/// A timer that is early only looks again, so it is woken only for a deadline that has come closer.
pub(super) fn is_sooner(deadline: Option<Instant>, before: Option<Instant>) -> bool {
    deadline.is_some_and(|deadline| before.is_none_or(|before| deadline < before))
}

/// Calls `wake` at each deadline, for ever.
pub(super) async fn keep_time(timer: &Notify, next_deadline: impl Fn() -> Option<Instant>, wake: impl Fn()) {
    loop {
        match next_deadline() {
            Some(deadline) if deadline <= Instant::now() => wake(),
            Some(deadline) => _ = runtime::timeout_at(deadline, timer.notified()).await,
            None => timer.notified().await,
        }
        runtime::yield_if_needed().await;
    }
}

impl Driver {
    pub fn new(term: Term) -> Self {
        Self {
            partition: term.0,
            tenure: RefCell::new(Tenure::new(term, fastrand::u64(..), Instant::now())),
            waiting: RefCell::default(),
            tokens: Cell::new(0),
            worker: Notify::new(),
            caller: Notify::new(),
            timer: Notify::new(),
        }
    }

    /// For as long as the caller leaves it running.
    pub async fn run(self: Rc<Self>, shard: Rc<Shard>) {
        let next_deadline = || self.tenure.borrow().next_deadline();
        let timing = keep_time(&self.timer, next_deadline, || self.drive(&shard, Tenure::handle_time));
        let working = future::or(self.work(&shard), self.make_calls(&shard));
        future::or(self.follow_partition(&shard), future::or(timing, working)).await;
    }

    pub fn ask(&self, shard: &Shard, request: Request) -> Receiver<Answer> {
        let (reply, replied) = async_channel::bounded(1);
        let token = self.tokens.replace(self.tokens.get() + 1);
        self.waiting.borrow_mut().insert(token, reply);
        let is_full = shard.coordinators.is_full(shard);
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
        if tenure.has_calls() {
            self.caller.notify();
        }
        if is_sooner(tenure.next_deadline(), deadline) {
            self.timer.notify();
        }
        let tally = tenure.take_tally();
        if tally != Default::default() {
            shard.count(|counters| counters.transactions += tally);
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

    async fn make_calls(self: &Rc<Self>, shard: &Rc<Shard>) {
        loop {
            self.caller.notified().await;
            while let Some(dispatch) = self.tenure.borrow_mut().poll_call() {
                let driver = Rc::downgrade(self);
                shard.dispatch(dispatch, move |shard, attempt, outcome| {
                    if let Some(driver) = driver.upgrade() {
                        driver.drive(shard, |tenure, around| tenure.handle_reply(attempt, outcome, around));
                    }
                });
            }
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
                Some(Work::Append(batches)) => {
                    let appends: Vec<_> =
                        batches.into_iter().map(|(batch, by)| self.append(shard, batch, by)).collect();
                    for append in appends {
                        let outcome = append.await;
                        self.drive(shard, |tenure, around| tenure.handle_appended(outcome, around));
                    }
                }
                Some(Work::ProducerId) => {
                    let reply =
                        shard.common.control.ask(ControlRequest::NewProducerId, deadline_in(PRODUCER_ID_MS)).await;
                    let id = if let Ok(ControlReply::ProducerId(id)) = reply { Some(id) } else { None };
                    self.drive(shard, |tenure, around| tenure.handle_producer_id(id, around));
                }
            }
        }
    }

    /// The log has the batch when this returns.
    fn append(
        &self,
        shard: &Rc<Shard>,
        batch: BytesMut,
        writer: Writer,
    ) -> impl Future<Output = Result<(), ProduceError>> {
        let deadline = Instant::now() + shard.config().groups.commit_timeout;
        let appended = shard.clone().append(vec![(self.partition, batch)], Acks::All, deadline, writer);
        async move {
            let ProduceResult { code, message, maybe_written, .. } = appended.await.remove(0);
            if code.is_ok() {
                return Ok(());
            }
            if code != ErrorCode::NOT_LEADER_OR_FOLLOWER {
                shard
                    .coordinators
                    .warn(|| format!("cannot commit to {}: {message}", name_of(&shard.metadata(), self.partition)));
            }
            Err(ProduceError { refusal: Refusal { code, message }, maybe_written })
        }
    }
}
