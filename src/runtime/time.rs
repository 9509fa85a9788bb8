//! Timers on the current executor.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::future::poll_fn;
use std::io;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::future::or;

use super::reactor::Reactor;

#[derive(Default)]
pub(super) struct Timers {
    waiting: RefCell<BTreeMap<(Instant, u64), Waker>>,
    next_id: Cell<u64>,
}

impl Timers {
    pub fn earliest(&self) -> Option<Instant> {
        self.waiting.borrow().keys().next().map(|&(deadline, _)| deadline)
    }

    pub fn wake_due(&self, now: Instant) {
        while let Some(waker) = self.pop_due(now) {
            waker.wake();
        }
    }

    fn pop_due(&self, now: Instant) -> Option<Waker> {
        self.waiting.borrow_mut().first_entry().filter(|first| first.key().0 <= now).map(|first| first.remove())
    }
}

/// A place in the map, given up on drop.
struct Timer {
    reactor: Rc<Reactor>,
    key: (Instant, u64),
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.reactor.timers.waiting.borrow_mut().remove(&self.key);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct Elapsed;

impl From<Elapsed> for io::Error {
    fn from(_: Elapsed) -> Self {
        io::ErrorKind::TimedOut.into()
    }
}

pub async fn sleep(duration: Duration) {
    sleep_until(Instant::now() + duration).await;
}

pub async fn sleep_until(deadline: Instant) {
    let reactor = Reactor::current();
    let id = reactor.timers.next_id.replace(reactor.timers.next_id.get() + 1);
    let timer = Timer { key: (deadline, id), reactor };
    poll_fn(|context| {
        if deadline <= Instant::now() {
            return Poll::Ready(());
        }
        timer.reactor.timers.waiting.borrow_mut().insert(timer.key, context.waker().clone());
        Poll::Pending
    })
    .await;
}

pub async fn timeout<T>(duration: Duration, future: impl Future<Output = T>) -> Result<T, Elapsed> {
    timeout_at(Instant::now() + duration, future).await
}

/// A future that is ready wins over a deadline that has passed.
pub async fn timeout_at<T>(deadline: Instant, future: impl Future<Output = T>) -> Result<T, Elapsed> {
    let expiry = async {
        sleep_until(deadline).await;
        Err(Elapsed)
    };
    or(async { Ok(future.await) }, expiry).await
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{Task, block_on};

    #[test]
    fn timers_fire_and_never_early() {
        block_on(async {
            let sleeper = |micros| {
                Task::spawn(async move {
                    let deadline = Instant::now() + Duration::from_micros(micros);
                    assert_eq!(timeout_at(deadline, std::future::pending::<()>()).await, Err(Elapsed));
                    assert!(Instant::now() >= deadline);
                })
            };
            for task in (0..600).rev().map(|step| sleeper(step * 517)).collect::<Vec<_>>() {
                task.await;
            }
            assert_eq!(timeout(Duration::ZERO, async { 1 }).await, Ok(1));
        })
        .unwrap();
    }
}
