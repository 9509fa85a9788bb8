//! The threads that clients run on. Each client stays on one, so that none of its wake-ups crosses threads.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::runtime::{Builder, Handle, Runtime};

use crate::host;

pub(super) struct Workers(Vec<Runtime>);

impl Workers {
    /// Producers and consumers each get up to half of the cores.
    pub fn new(name: &str, clients: usize) -> Result<Self> {
        let mut workers = Self(Vec::new());
        for _ in 0..clients.min(host::cores() / 2).max(1) {
            let runtime = Builder::new_multi_thread().worker_threads(1).thread_name(name).enable_all().build();
            workers.0.push(runtime.context("cannot start a thread")?);
        }
        Ok(workers)
    }

    pub fn of(&self, client: usize) -> &Handle {
        self.0[client % self.0.len()].handle()
    }

    /// The CPU time of the thread that has used most.
    pub async fn busiest(&self) -> Duration {
        let mut most = Duration::ZERO;
        for runtime in &self.0 {
            let used = runtime.spawn(async { host::cpu_time("thread-self") }).await;
            most = most.max(used.ok().flatten().unwrap_or_default());
        }
        most
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.drain(..).for_each(Runtime::shutdown_background);
    }
}
