//! Commits on their way to the coordinator. They go one at a time and in order, so that none undoes a later one.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

use super::partitions::Progress;
use crate::Error;

type Reply = oneshot::Sender<Result<(), Error>>;

/// Resolves once the offsets are committed in the log. The commit is made whether or not this is awaited.
#[derive(Debug)]
pub struct Commit(oneshot::Receiver<Result<(), Error>>);

impl Commit {
    pub(crate) fn ready(result: Result<(), Error>) -> Self {
        let (reply, outcome) = oneshot::channel();
        let _ = reply.send(result);
        Self(outcome)
    }
}

impl Future for Commit {
    type Output = Result<(), Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let dropped = |_| Err(Error::Invalid("the consumer was dropped before the commit was answered".into()));
        Pin::new(&mut self.0).poll(context).map(|result| result.unwrap_or_else(dropped))
    }
}

#[derive(Debug)]
pub(crate) struct CommitOrder {
    pub(super) progress: Progress,
    replies: Vec<Reply>,
}

impl CommitOrder {
    pub fn new(progress: Progress) -> (Self, Commit) {
        let (reply, outcome) = oneshot::channel();
        (Self { progress, replies: vec![reply] }, Commit(outcome))
    }

    pub(super) fn finish(self, result: &Result<(), Error>) {
        let heard = self.replies.into_iter().filter_map(|reply| reply.send(result.clone()).ok()).count();
        if let (0, Err(error)) = (heard, result) {
            tracing::warn!("a commit failed: {error}");
        }
    }
}

/// What must wait for the commits before it.
#[derive(Debug)]
pub(super) enum Step {
    Commit(CommitOrder),
    Release,
    Leave,
}

#[derive(Default)]
pub(super) struct Queue {
    steps: VecDeque<Step>,
    in_flight: Option<CommitOrder>,
}

impl Queue {
    /// Commits that wait next to each other become one, which bounds the queue.
    pub fn push(&mut self, step: Step) {
        match (self.steps.back_mut(), step) {
            (Some(Step::Commit(waiting)), Step::Commit(later)) => {
                waiting.progress.extend(later.progress);
                waiting.replies.pop_if(|reply| reply.is_closed());
                waiting.replies.extend(later.replies);
            }
            (_, step) => self.steps.push_back(step),
        }
    }

    pub fn pop(&mut self) -> Option<Step> {
        if self.in_flight.is_some() { None } else { self.steps.pop_front() }
    }

    pub fn sent(&mut self, order: CommitOrder) {
        self.in_flight = Some(order);
    }

    pub fn answered(&mut self) -> Option<CommitOrder> {
        self.in_flight.take()
    }

    pub fn retry(&mut self, order: CommitOrder) {
        self.steps.push_front(Step::Commit(order));
    }

    /// Fails the commits that have not been sent. Only a leave still makes sense.
    pub fn abandon(&mut self, error: &Error) {
        for step in std::mem::take(&mut self.steps) {
            match step {
                Step::Commit(order) => order.finish(&Err(error.clone())),
                Step::Release => {}
                Step::Leave => self.steps.push_back(step),
            }
        }
    }
}
