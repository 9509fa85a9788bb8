//! Waiting for conditions and for groups of tasks.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::task::{Poll, Waker};

use crate::runtime::Task;

/// Lets any number of tasks wait for state to change.
#[derive(Default)]
pub struct Signal(RefCell<Vec<Waker>>);

impl Signal {
    pub fn raise(&self) {
        self.0.take().into_iter().for_each(Waker::wake);
    }

    pub async fn until(&self, holds: impl Fn() -> bool) {
        poll_fn(|context| {
            if holds() {
                return Poll::Ready(());
            }
            let mut waiters = self.0.borrow_mut();
            if !waiters.last().is_some_and(|last| last.will_wake(context.waker())) {
                waiters.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await;
    }
}

/// Lets only so many jobs run at once. The others wait in line.
pub struct Gate(async_channel::Sender<()>, async_channel::Receiver<()>);

impl Gate {
    pub fn new(at_once: usize) -> Self {
        let (enter, leave) = async_channel::bounded(at_once);
        Self(enter, leave)
    }

    /// A job that is dropped halfway keeps its place for good.
    pub async fn run<T>(&self, job: impl Future<Output = T>) -> T {
        _ = self.0.send(()).await;
        let outcome = job.await;
        _ = self.1.try_recv();
        outcome
    }
}

/// Runs `jobs`, `at_once` at a time, and gives their results in order. The first error cancels the rest.
pub async fn concurrently<T: 'static>(
    at_once: usize,
    mut jobs: impl Iterator<Item = impl Future<Output = io::Result<T>> + 'static>,
) -> io::Result<Vec<T>> {
    let mut running: VecDeque<_> = jobs.by_ref().take(at_once).map(Task::spawn).collect();
    let mut results = Vec::new();
    while let Some(task) = running.pop_front() {
        results.push(task.await?);
        running.extend(jobs.next().map(Task::spawn));
    }
    Ok(results)
}
