//! Waiting until a descriptor can be read or written.
//!
//! A registration lasts for one wait, so between waits a descriptor belongs to no executor and can move to another.

use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Wake, Waker};

use glommio::io::PollableFd;

/// Also returns on a hang-up or an error, which the next read reports.
pub(super) async fn readable(fd: &impl AsRawFd) -> io::Result<()> {
    Ok(poll_when_woken(PollableFd::new(fd.as_raw_fd())?.readable()).await?)
}

pub(super) async fn writable(fd: &impl AsRawFd) -> io::Result<()> {
    Ok(poll_when_woken(PollableFd::new(fd.as_raw_fd())?.writable()).await?)
}

/// glommio keeps a waker from every poll of a wait, so a busy task's idle socket would gather them without bound.
async fn poll_when_woken<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let relay = Arc::new(Relay::default());
    let waker = Waker::from(relay.clone());
    poll_fn(|context| {
        let still_waiting = relay.task().replace(context.waker().clone()).is_some();
        if still_waiting { Poll::Pending } else { future.as_mut().poll(&mut Context::from_waker(&waker)) }
    })
    .await
}

/// Holds the task's waker until it is woken.
#[derive(Default)]
struct Relay(Mutex<Option<Waker>>);

impl Relay {
    fn task(&self) -> MutexGuard<'_, Option<Waker>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        let task = self.task().take();
        if let Some(task) = task {
            task.wake();
        }
    }
}
