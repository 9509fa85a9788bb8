//! What an executor, and the whole process, have used so far.

use std::cell::{Cell, RefCell};
use std::fs;
use std::time::{Duration, Instant};

use super::Histogram;
use super::reactor::Reactor;

/// An executor's own record.
pub(super) struct Meter {
    started: Instant,
    pub asleep: Cell<Duration>,
    pub syncs: RefCell<Histogram>,
}

impl Default for Meter {
    fn default() -> Self {
        Self { started: Instant::now(), asleep: Cell::default(), syncs: RefCell::default() }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ExecutorUsage {
    /// With a task to run, whether or not it had a core.
    pub busy: Duration,
    /// Of syncs, and of writes that sync themselves.
    pub syncs: Histogram,
}

impl ExecutorUsage {
    /// Of the executor that calls this.
    pub fn now() -> Self {
        let meter = &Reactor::current().meter;
        Self { busy: meter.started.elapsed().saturating_sub(meter.asleep.get()), syncs: *meter.syncs.borrow() }
    }
}

pub struct ProcessUsage {
    pub cpu: Duration,
    pub resident_bytes: u64,
    pub descriptors: u64,
}

impl ProcessUsage {
    /// Blocks. None without `/proc`, or without a descriptor to read it by.
    pub fn now() -> Option<Self> {
        let stat = fs::read_to_string("/proc/self/stat").ok()?;
        // The third field follows the program's name, which may hold anything.
        let (_, rest) = stat.rsplit_once(") ")?;
        let field = |number: usize| rest.split(' ').nth(number - 3)?.parse::<u64>().ok();
        Some(Self {
            cpu: Duration::from_millis((field(14)? + field(15)?) * 1000 / rustix::param::clock_ticks_per_second()),
            resident_bytes: field(24)? * rustix::param::page_size() as u64,
            descriptors: fs::read_dir("/proc/self/fd").ok()?.count() as u64,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::{block_on, sleep};

    #[test]
    fn an_executor_is_busy_while_a_task_runs_and_not_while_it_sleeps() {
        const STEP: Duration = Duration::from_millis(20);
        block_on(async {
            std::thread::sleep(STEP);
            assert!(ExecutorUsage::now().busy >= STEP);
            // A crowded machine can keep it from falling asleep in time, but not every time.
            for _ in 0..1000 {
                let before = ExecutorUsage::now().busy;
                sleep(STEP).await;
                if ExecutorUsage::now().busy < before + STEP / 2 {
                    return;
                }
            }
            panic!("sleep counts as work");
        })
        .unwrap();
    }
}
