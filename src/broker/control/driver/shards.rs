//! The control plane's side of its shards: queues that a stuck shard cannot block, and the watchdog.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::discriminant;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use async_channel::{Sender, TrySendError};

use crate::broker::link::ToShards;
use crate::runtime::{Notify, Task};

pub(super) const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Checks are counted, not timed, so a pause of the whole process is not held against a shard.
pub(super) const SILENT_CHECKS: u32 = 10;
/// A shard this far behind counts as stuck. The broker then has no session, and gets nothing that could pile up.
const MAX_BACKLOG: usize = 4096;

/// A shard's sign of life.
#[derive(Debug)]
pub struct Progress {
    origin: Instant,
    elapsed_us: AtomicU64,
}

impl Default for Progress {
    fn default() -> Self {
        Self { origin: Instant::now(), elapsed_us: AtomicU64::new(0) }
    }
}

impl Progress {
    /// Each shard calls this at least once a second, with the start of its oldest unfinished write, or else the time.
    pub fn publish(&self, reached: Instant) {
        self.elapsed_us.store(reached.saturating_duration_since(self.origin).as_micros() as u64, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct Backlog {
    commands: RefCell<VecDeque<ToShards>>,
    grown: Notify,
    /// One command has left `commands` and waits for room in the channel.
    sending: Cell<bool>,
}

pub(super) struct Shard {
    channel: Sender<ToShards>,
    backlog: Rc<Backlog>,
    progress: Arc<Progress>,
    last_seen: u64,
    silent_checks: u32,
    draining: Option<Task<()>>,
}

impl Shard {
    /// Commands wait in the backlog until `release`.
    pub fn new(channel: Sender<ToShards>, progress: Arc<Progress>) -> Self {
        Self { channel, backlog: Rc::default(), progress, last_seen: 0, silent_checks: 0, draining: None }
    }

    pub fn release(&mut self) {
        self.draining.get_or_insert_with(|| Task::spawn(drain(self.backlog.clone(), self.channel.clone())));
    }

    pub fn send(&self, mut command: ToShards) {
        let mut commands = self.backlog.commands.borrow_mut();
        if self.draining.is_some() && commands.is_empty() && !self.backlog.sending.get() {
            match self.channel.try_send(command) {
                Err(TrySendError::Full(returned)) => command = returned,
                Ok(()) | Err(TrySendError::Closed(_)) => return,
            }
        }
        if matches!(command, ToShards::Lease(_) | ToShards::Metadata(_)) {
            commands.retain(|older| discriminant(older) != discriminant(&command));
        }
        commands.push_back(command);
        self.backlog.grown.notify();
    }

    /// To be called once in each `CHECK_INTERVAL`. Returns whether the shard is stuck.
    pub fn check(&mut self) -> bool {
        let seen = self.progress.elapsed_us.load(Ordering::Relaxed);
        self.silent_checks = if seen == self.last_seen { self.silent_checks.saturating_add(1) } else { 0 };
        self.last_seen = seen;
        self.silent_checks >= SILENT_CHECKS || self.backlog.commands.borrow().len() >= MAX_BACKLOG
    }
}

async fn drain(backlog: Rc<Backlog>, channel: Sender<ToShards>) {
    loop {
        let next = backlog.commands.borrow_mut().pop_front();
        backlog.sending.set(next.is_some());
        match next {
            // A closed channel means that the broker is stopping.
            Some(command) => _ = channel.send(command).await,
            None => backlog.grown.notified().await,
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::BrokerEpoch;

    use super::*;
    use crate::runtime::block_on;

    #[test]
    fn waiting_commands_keep_their_order_and_only_the_newest_lease() {
        let test = async {
            let (sender, receiver) = async_channel::bounded(1);
            let mut shard = Shard::new(sender, Arc::default());
            let (early, late) = (Instant::now(), Instant::now() + CHECK_INTERVAL);
            let registered = ToShards::Registered(BrokerEpoch(1));
            for command in [ToShards::Resign, ToShards::Lease(early), registered, ToShards::Lease(late)] {
                shard.send(command);
            }
            assert!(receiver.is_empty());
            shard.release();
            assert!(matches!(receiver.recv().await, Ok(ToShards::Resign)));
            assert!(matches!(receiver.recv().await, Ok(ToShards::Registered(_))));
            assert!(matches!(receiver.recv().await, Ok(ToShards::Lease(until)) if until == late));
        };
        block_on(test).unwrap();
    }

    #[test]
    fn a_silent_shard_is_stuck_until_it_publishes_a_later_time() {
        let test = async {
            let progress = Arc::new(Progress::default());
            let mut shard = Shard::new(async_channel::bounded(1).0, progress.clone());
            let write_began = Instant::now() + CHECK_INTERVAL;
            let stuck_after = (1..100).find(|_| {
                progress.publish(write_began);
                shard.check()
            });
            assert_eq!(stuck_after, Some(SILENT_CHECKS + 1));
            progress.publish(write_began + CHECK_INTERVAL);
            assert!(!shard.check());
        };
        block_on(test).unwrap();
    }
}
