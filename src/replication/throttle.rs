//! The limit on what leaders send to replicas that a reassignment is adding.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use super::replicas::Replicas;
use super::{Output, ReplicaLog, TICK};

/// A broker's rate, shared by its shards so that one busy shard can use all of it.
#[derive(Default)]
pub struct Throttle {
    last_drawn: Mutex<Option<Instant>>,
}

impl Throttle {
    /// The bytes that have accrued since any shard last drew. A long pause earns no burst.
    pub fn draw(&self, bytes_per_second: u64, now: Instant) -> u64 {
        let mut last = self.last_drawn.lock().unwrap_or_else(PoisonError::into_inner);
        let elapsed = last.map_or(TICK, |last| now.saturating_duration_since(last)).min(2 * TICK);
        *last = Some(now).max(*last);
        (bytes_per_second as f64 * elapsed.as_secs_f64()).ceil() as u64
    }
}

/// What one shard may still send. None is no limit. It is negative after a batch that was larger than what was left.
#[derive(Clone, Copy, Default)]
pub(super) struct Allowance(Option<i64>);

impl Allowance {
    /// The most of `wanted` that a read may take, or None if it must wait.
    pub fn room(self, is_throttled: bool, wanted: usize) -> Option<usize> {
        match self.0.filter(|_| is_throttled) {
            None => Some(wanted),
            Some(left) => (left > 0).then(|| wanted.min(left as usize)),
        }
    }

    pub fn spend(&mut self, bytes: usize) {
        self.0 = self.0.map(|left| left - bytes as i64);
    }
}

impl<L: ReplicaLog> Replicas<L> {
    /// Whether the throttle holds anything back, in which case each tick should bring a `handle_allowance`.
    pub fn wants_allowance(&self) -> bool {
        self.feeds.values().any(|feed| feed.is_held())
    }

    /// Lets this many more bytes go to replicas that are being added. None lifts the limit.
    pub fn handle_allowance(&mut self, bytes: Option<u64>) {
        let debt = self.allowance.0.map_or(0, |left| left.min(0));
        self.allowance = Allowance(bytes.map(|bytes| debt.saturating_add_unsigned(bytes)));
        for (&stream, feed) in self.feeds.iter_mut().filter(|(_, feed)| feed.is_held()) {
            feed.release();
            self.outputs.push_back(Output::Wake(stream));
        }
    }
}
