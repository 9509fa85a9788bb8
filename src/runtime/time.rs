//! Timers on the current executor.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use glommio::timer::Timer;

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
    let mut timer = Timer::new(Duration::ZERO);
    poll_fn(|context| {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Poll::Ready(()) };
        // glommio registers a timer anew at each poll and forgets the last registration. A reset removes it.
        timer.reset(left);
        Pin::new(&mut timer).poll(context).map(drop)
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
            for task in (0..600).map(|step| sleeper(step * 517)).collect::<Vec<_>>() {
                task.await;
            }
            assert_eq!(timeout(Duration::ZERO, async { 1 }).await, Ok(1));
        })
        .unwrap();
    }
}
