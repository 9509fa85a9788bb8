//! Waking a task from another on the same executor.

use std::cell::Cell;
use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

/// Wakes the one task that waits on it. A notification is kept until it is taken, and several count as one.
#[derive(Default)]
pub struct Notify {
    notified: Cell<bool>,
    waiter: Cell<Option<Waker>>,
}

impl Notify {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn notify(&self) {
        self.notified.set(true);
        if let Some(waiter) = self.waiter.take() {
            waiter.wake();
        }
    }

    /// Cancel-safe. Only one task may wait at a time.
    pub async fn notified(&self) {
        poll_fn(|context| self.poll_notified(context)).await;
    }

    fn poll_notified(&self, context: &Context<'_>) -> Poll<()> {
        if self.notified.take() {
            return Poll::Ready(());
        }
        self.waiter.set(Some(context.waker().clone()));
        Poll::Pending
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once, zip};

    use super::*;

    #[test]
    fn a_notification_is_kept_for_one_wait() {
        let notify = Notify::new();
        notify.notify();
        notify.notify();
        assert_eq!(block_on(poll_once(notify.notified())), Some(()));
        assert_eq!(block_on(poll_once(notify.notified())), None);
        block_on(zip(notify.notified(), async { notify.notify() }));
    }
}
