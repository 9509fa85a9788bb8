//! What the brokers have done and used, summed over their restarts.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use millrace_client::{BrokerId, Endpoint};
use millrace_wire::Incarnation;
use millrace_wire::client::Counter;

use super::testbed::Testbed;
use crate::driver::Admin;
use crate::host;

/// Keeps the last figures of each process, so they must be refreshed before one is killed.
pub(super) struct Accounts {
    brokers: Vec<(BrokerId, Endpoint)>,
    counters: RefCell<BTreeMap<(BrokerId, Incarnation), Vec<Counter>>>,
    /// CPU time and peak memory, by pid.
    usage: RefCell<BTreeMap<u32, (Duration, u64)>>,
}

#[derive(Clone, Default)]
pub(super) struct Totals {
    counters: BTreeMap<String, u64>,
    /// None unless the brokers' processes are known.
    pub cpu: Option<Duration>,
    pub peak_memory_bytes: Option<u64>,
}

impl Totals {
    pub fn counter(&self, name: &str) -> u64 {
        self.counters.get(name).copied().unwrap_or(0)
    }

    pub fn counters_since(&self, earlier: &Self) -> BTreeMap<String, u64> {
        let rise = |name: &str, value: u64| value.saturating_sub(earlier.counter(name));
        self.counters.iter().map(|(name, &value)| (name.clone(), rise(name, value))).collect()
    }
}

impl Accounts {
    pub fn new(brokers: Vec<(BrokerId, Endpoint)>) -> Self {
        Self { brokers, counters: RefCell::default(), usage: RefCell::default() }
    }

    pub async fn refresh(&self, admin: &Admin, testbed: &Testbed) -> Totals {
        for (id, endpoint) in &self.brokers {
            if !testbed.wounded().contains(id)
                && let Some(admin) = admin.native()
                && let Ok(status) = admin.broker_status(endpoint, false).await
            {
                self.counters.borrow_mut().insert((status.broker, status.incarnation), status.counters);
            }
        }
        let mut usage = self.usage.borrow_mut();
        for pid in testbed.pids() {
            let process = pid.to_string();
            usage.extend(host::cpu_time(&process).zip(host::peak_memory_bytes(&process)).map(|used| (pid, used)));
        }
        let mut counters = BTreeMap::<_, u64>::new();
        for Counter { name, value } in self.counters.borrow().values().flatten() {
            let sum = counters.entry(name.clone()).or_default();
            *sum = sum.saturating_add(*value);
        }
        let cpu = usage.values().map(|(cpu, _)| *cpu).reduce(Duration::saturating_add);
        Totals { counters, cpu, peak_memory_bytes: usage.values().map(|(_, memory)| *memory).max() }
    }
}
