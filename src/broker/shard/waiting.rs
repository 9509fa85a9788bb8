//! Requests that wait on a shard: for their batches' outcomes, or for something to read.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

use millrace_wire::{Offset, PartitionId};
use rustc_hash::FxHashMap;

use crate::replication::ProduceError;
use crate::runtime::Notify;

pub type Outcome = (PartitionId, Result<Offset, ProduceError>);

/// Gathers the outcomes of each produce request, so that its task wakes once.
#[derive(Default)]
pub struct Answers {
    pending: RefCell<FxHashMap<u64, Rc<Gathering>>>,
    tokens: Cell<u64>,
}

struct Gathering {
    expected: usize,
    outcomes: RefCell<Vec<Outcome>>,
    waiter: Cell<Option<Waker>>,
}

impl Answers {
    /// The token for a request of one or more batches, and their outcomes.
    pub fn expect(&self, batches: usize) -> (u64, impl Future<Output = Vec<Outcome>> + use<>) {
        let token = self.tokens.replace(self.tokens.get() + 1);
        let outcomes = RefCell::new(Vec::with_capacity(batches));
        let gathering = Rc::new(Gathering { expected: batches, outcomes, waiter: Cell::default() });
        self.pending.borrow_mut().insert(token, gathering.clone());
        let gathered = poll_fn(move |context| {
            if gathering.outcomes.borrow().len() == gathering.expected {
                return Poll::Ready(gathering.outcomes.take());
            }
            gathering.waiter.set(Some(context.waker().clone()));
            Poll::Pending
        });
        (token, gathered)
    }

    pub fn deliver(&self, token: u64, partition: PartitionId, result: Result<Offset, ProduceError>) {
        let mut pending = self.pending.borrow_mut();
        let gathering = pending.get(&token).expect("each append is answered once");
        gathering.outcomes.borrow_mut().push((partition, result));
        if gathering.outcomes.borrow().len() == gathering.expected
            && let Some(waiter) = pending.remove(&token).and_then(|gathering| gathering.waiter.take())
        {
            waiter.wake();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Interest {
    /// Its high watermark or its leader.
    Partition(PartitionId),
    Metadata,
}

#[derive(Default)]
pub struct Watchers(RefCell<FxHashMap<Interest, Vec<Rc<Notify>>>>);

/// Stops watching when it is dropped.
pub struct Watch<'a> {
    watchers: &'a Watchers,
    interests: Vec<Interest>,
    notify: Rc<Notify>,
}

impl Watchers {
    pub fn watch(&self, interests: Vec<Interest>) -> Watch<'_> {
        let notify = Rc::new(Notify::new());
        let mut watching = self.0.borrow_mut();
        interests.iter().for_each(|&interest| watching.entry(interest).or_default().push(notify.clone()));
        Watch { watchers: self, interests, notify }
    }

    pub fn wake(&self, interest: Interest) {
        self.0.borrow().get(&interest).into_iter().flatten().for_each(|notify| notify.notify());
    }
}

impl Watch<'_> {
    pub async fn changed(&self) {
        self.notify.notified().await;
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut watching = self.watchers.0.borrow_mut();
        for interest in &self.interests {
            let Some(others) = watching.get_mut(interest) else { continue };
            others.retain(|other| !Rc::ptr_eq(other, &self.notify));
            if others.is_empty() {
                watching.remove(interest);
            }
        }
    }
}
