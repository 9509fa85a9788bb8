//! A bound on the bytes that the tasks of one executor hold at once.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Poll, Waker};

/// Grants bytes in the order they were asked for. Clones share one budget.
#[derive(Clone)]
pub struct Budget(Rc<Shared>);

struct Shared {
    limit: usize,
    used: Cell<usize>,
    next_ticket: Cell<u64>,
    waiters: RefCell<BTreeMap<u64, Waker>>,
}

/// Gives its bytes back when it is dropped.
#[must_use = "dropping a permit gives its bytes back"]
pub struct Permit {
    shared: Rc<Shared>,
    bytes: usize,
}

/// A place in the queue, given up on drop.
struct Ticket<'a> {
    shared: &'a Shared,
    number: u64,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        Self(Rc::new(Shared { limit, used: Cell::new(0), next_ticket: Cell::new(0), waiters: RefCell::default() }))
    }

    /// Waits until `bytes` fit. More than the whole budget is granted when nothing else is held. Cancel-safe.
    pub async fn acquire(&self, bytes: usize) -> Permit {
        if let Some(permit) = self.try_acquire(bytes) {
            return permit;
        }
        let shared = &*self.0;
        let ticket = Ticket { shared, number: shared.next_ticket.replace(shared.next_ticket.get() + 1) };
        poll_fn(|context| {
            let mut waiters = shared.waiters.borrow_mut();
            waiters.insert(ticket.number, context.waker().clone());
            let first = waiters.keys().next() == Some(&ticket.number);
            if first && shared.fits(bytes) { Poll::Ready(self.take(bytes)) } else { Poll::Pending }
        })
        .await
    }

    /// None if `bytes` do not fit now, or if others are waiting.
    pub fn try_acquire(&self, bytes: usize) -> Option<Permit> {
        (!self.has_waiters() && self.0.fits(bytes)).then(|| self.take(bytes))
    }

    pub fn used(&self) -> usize {
        self.0.used.get()
    }

    pub fn limit(&self) -> usize {
        self.0.limit
    }

    pub fn has_waiters(&self) -> bool {
        !self.0.waiters.borrow().is_empty()
    }

    /// Takes `bytes` whether or not they fit, for memory that is already in use.
    pub fn take(&self, bytes: usize) -> Permit {
        self.0.used.set(self.used() + bytes);
        Permit { shared: self.0.clone(), bytes }
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Shared {
    fn fits(&self, bytes: usize) -> bool {
        let used = self.used.get();
        used == 0 || used.saturating_add(bytes) <= self.limit
    }

    fn wake_first(&self) {
        let first = self.waiters.borrow().values().next().cloned();
        if let Some(waker) = first {
            waker.wake();
        }
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.shared.waiters.borrow_mut().remove(&self.number);
        self.shared.wake_first();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.shared.used.set(self.shared.used.get() - self.bytes);
        self.shared.wake_first();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{Task, block_on, yield_now};

    async fn waiter(budget: &Budget, bytes: usize) -> Task<Permit> {
        let budget = budget.clone();
        let task = Task::spawn(async move { budget.acquire(bytes).await });
        yield_now().await;
        task
    }

    #[test]
    fn a_request_larger_than_the_budget_proceeds_alone_and_in_its_turn() {
        block_on(async {
            let budget = Budget::new(100);
            let first = budget.acquire(10).await;
            let (huge, small) = (waiter(&budget, 500).await, waiter(&budget, 1).await);
            assert!(budget.try_acquire(1).is_none());
            assert_eq!(budget.used(), 10);
            drop(first);
            let huge = huge.await;
            yield_now().await;
            assert_eq!(budget.used(), 500);
            drop(huge);
            let _small = small.await;
            assert_eq!(budget.used(), 1);
        })
        .unwrap();
    }

    #[test]
    fn a_cancelled_waiter_lets_the_next_one_through() {
        block_on(async {
            let budget = Budget::new(100);
            let _held = budget.acquire(60).await;
            let (blocked, behind) = (waiter(&budget, 60).await, waiter(&budget, 40).await);
            drop(blocked);
            let _behind = behind.await;
            assert_eq!(budget.used(), 100);
        })
        .unwrap();
    }
}
