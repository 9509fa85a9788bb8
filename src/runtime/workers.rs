//! Threads for work that takes milliseconds, and that strangers can ask for at will.

use std::{io, thread};

use async_channel::{Sender, bounded};

use super::process;

const QUEUED_JOBS: usize = 64;

type Job = Box<dyn FnOnce() + Send>;

/// The threads end when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Workers(Sender<Job>);

impl Workers {
    /// Gentle threads give way to all others.
    pub fn start(name: &str, threads: usize, is_gentle: bool) -> io::Result<Self> {
        let (sender, jobs) = bounded::<Job>(QUEUED_JOBS);
        for _ in 0..threads {
            let jobs = jobs.clone();
            thread::Builder::new().name(name.to_owned()).spawn(move || {
                if is_gentle {
                    process::make_thread_gentle();
                }
                while let Ok(job) = jobs.recv_blocking() {
                    job();
                }
            })?;
        }
        Ok(Self(sender))
    }

    /// Waits for a place in the queue. Work that has not begun is dropped with this future.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
        let (sender, result) = bounded(1);
        let job = move || {
            if !sender.is_closed() {
                _ = sender.try_send(work());
            }
        };
        _ = self.0.send(Box::new(job)).await;
        result.recv().await.map_err(|_| io::Error::other("a worker thread ended without a result"))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};
    use std::sync::{Arc, mpsc};

    use futures_lite::future::poll_once;

    use super::*;
    use crate::runtime::block_on;

    #[test]
    fn the_queue_is_bounded_and_work_that_nobody_awaits_is_skipped() {
        block_on(async {
            let (workers, done) = (Workers::start("test", 1, false).unwrap(), Arc::new(AtomicUsize::new(0)));
            let (release, held) = mpsc::channel::<()>();
            let mut busy = Box::pin(workers.run(move || held.recv()));
            assert!(poll_once(&mut busy).await.is_none());
            for _ in 0..3 * QUEUED_JOBS {
                let done = done.clone();
                assert!(poll_once(workers.run(move || done.fetch_add(1, Ordering::Relaxed))).await.is_none());
            }
            assert!(workers.0.len() <= QUEUED_JOBS);
            drop(release);
            assert_eq!(workers.run(move || done.load(Ordering::Relaxed)).await.unwrap(), 0);
        })
        .unwrap();
    }
}
