//! Work that crosses from one shard to another.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use async_channel::{Receiver, Sender};
use futures_lite::{Stream, future};
use millrace_wire::{PartitionId, Placement};
use pin_project_lite::pin_project;

use super::Shard;
use crate::runtime;

const QUEUED_JOBS: usize = 1024;

/// Runs on the shard that it is sent to, and must not wait: so a full queue always drains.
pub type Job = Box<dyn FnOnce(&Rc<Shard>) + Send>;

/// A bounded queue into each shard.
pub struct Router(Vec<Sender<Job>>);

/// The result of `Shard::submit`. Dropping it cancels the wait.
pub struct Submitted<F: Future>(Place<F, F::Output>);

pin_project! {
    /// An async block would have room for `work` three times, in every request that waits.
    #[project = PinnedPlace]
    enum Place<F, T> {
        Here { #[pin] work: F },
        Elsewhere { #[pin] replied: Receiver<T> },
    }
}

impl Router {
    pub fn new(shards: u16) -> (Self, Vec<Receiver<Job>>) {
        let (senders, receivers) = (0..shards).map(|_| async_channel::bounded(QUEUED_JOBS)).unzip();
        (Self(senders), receivers)
    }

    pub fn shards(&self) -> u16 {
        self.0.len() as u16
    }

    /// A shard that has stopped drops the job.
    pub async fn send(&self, shard: u16, job: impl FnOnce(&Rc<Shard>) + Send + 'static) {
        let _ = self.0[usize::from(shard)].send(Box::new(job)).await;
    }
}

impl Shard {
    pub fn owner(&self, placement: Placement) -> u16 {
        placement.shard(self.common.router.shards())
    }

    /// Sorts a request's entries by owning shard, keeping their order. The rest name no known partition.
    pub fn route<T>(&self, entries: Vec<T>, partition: impl Fn(&T) -> PartitionId) -> (Vec<(u16, Vec<T>)>, Vec<T>) {
        let metadata = self.metadata.borrow();
        let (mut groups, mut unknown) = (Vec::<(u16, Vec<T>)>::new(), Vec::new());
        for entry in entries {
            let Some(owner) = metadata.partition(partition(&entry)).map(|state| self.owner(state.placement)) else {
                unknown.push(entry);
                continue;
            };
            match groups.iter_mut().find(|(shard, _)| *shard == owner) {
                Some((_, group)) => group.push(entry),
                None => groups.push((owner, vec![entry])),
            }
        }
        (groups, unknown)
    }

    /// Calls `start` on a shard, in the order of submission. The future that it returns runs there too.
    pub async fn submit<F>(
        self: &Rc<Self>,
        to: u16,
        start: impl FnOnce(Rc<Shard>) -> F + Send + 'static,
    ) -> Submitted<F>
    where
        F: Future<Output: Send> + 'static,
    {
        if to == self.index {
            return Submitted(Place::Here { work: start(self.clone()) });
        }
        let (reply, replied) = async_channel::bounded(1);
        let job = move |shard: &Rc<Shard>| {
            let work = start(shard.clone());
            runtime::spawn(async move {
                let work = pin!(work);
                future::or(async { drop(reply.try_send(work.await)) }, reply.closed()).await;
            });
        };
        self.common.router.send(to, job).await;
        Submitted(Place::Elsewhere { replied })
    }

    pub(super) async fn run_jobs(self: Rc<Self>, jobs: Receiver<Job>) {
        while let Ok(job) = jobs.recv().await {
            job(&self);
            runtime::yield_if_needed().await;
        }
    }
}

impl<F: Future> Submitted<F> {
    pub fn result(self) -> impl Future<Output = F::Output> {
        self.0
    }
}

impl<F: Future> Future for Place<F, F::Output> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        match self.project() {
            PinnedPlace::Here { work } => work.poll(context),
            // Without a reply, that shard has stopped, so the process is about to end and close the connection.
            PinnedPlace::Elsewhere { replied } => ready!(replied.poll_next(context)).map_or(Poll::Pending, Poll::Ready),
        }
    }
}
