//! How much of its quota each tenant has used on this broker. All shards share a meter, and charge it without a lock.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Limit;

/// The most unused time that a tenant saves up.
const BURST: Duration = Duration::from_millis(500);

/// Bytes are paid for with time. A tenant is in debt for as long as that time has not passed.
pub struct Meter {
    pub bytes_per_second: u64,
    origin: Instant,
    /// On a clock that showed `BURST` at `origin`.
    paid_at_ns: AtomicU64,
}

impl Meter {
    fn new(bytes_per_second: u64, now: Instant) -> Self {
        Self { bytes_per_second, origin: now, paid_at_ns: AtomicU64::new(0) }
    }

    pub fn debt(&self, now: Instant) -> Duration {
        Duration::from_nanos(self.paid_at_ns.load(Ordering::Relaxed).saturating_sub(self.clock_ns(now)))
    }

    /// Returns whether it took the bytes, which it does unless the debt is already more than `tolerated`.
    pub fn charge(&self, bytes: usize, tolerated: Duration, now: Instant) -> bool {
        let cost_ns = self.cost_ns(bytes);
        let (now_ns, [tolerated_ns, burst_ns]) =
            (self.clock_ns(now), [tolerated, BURST].map(|it| it.as_nanos() as u64));
        let pay = |at: u64| (at <= now_ns + tolerated_ns).then(|| at.max(now_ns - burst_ns).saturating_add(cost_ns));
        self.paid_at_ns.fetch_update(Ordering::Relaxed, Ordering::Relaxed, pay).is_ok()
    }

    /// Takes back the charge for `bytes`, but no more than `most` of it.
    pub fn refund(&self, bytes: usize, most: Duration) {
        let refund_ns = self.cost_ns(bytes).min(most.as_nanos() as u64);
        _ = self.paid_at_ns.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |at| Some(at.saturating_sub(refund_ns)));
    }

    fn cost_ns(&self, bytes: usize) -> u64 {
        (bytes as u64).saturating_mul(1_000_000_000) / self.bytes_per_second.max(1)
    }

    fn clock_ns(&self, now: Instant) -> u64 {
        (now.saturating_duration_since(self.origin) + BURST).as_nanos() as u64
    }

    fn is_as_new(&self, now: Instant) -> bool {
        Duration::from_nanos(self.paid_at_ns.load(Ordering::Relaxed)) <= now.saturating_duration_since(self.origin)
    }
}

/// A connection comes here only when its quota may have changed. A debt outlasts its connections.
#[derive(Default)]
pub struct Meters {
    /// Keyed at random, so that nobody can choose a name that shares another's meter.
    hasher: RandomState,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    meters: FxHashMap<u64, Arc<Meter>>,
    sweep_at: usize,
}

impl Meters {
    pub fn find(&self, limit: Limit, now: Instant) -> Arc<Meter> {
        let mut known = self.known.lock().unwrap_or_else(PoisonError::into_inner);
        if known.meters.len() >= known.sweep_at {
            known.meters.retain(|_, meter| Arc::strong_count(meter) > 1 || !meter.is_as_new(now));
            known.sweep_at = 2 * known.meters.len() + 64;
        }
        let new = || Arc::new(Meter::new(limit.bytes_per_second, now));
        known.meters.entry(self.hasher.hash_one(limit)).or_insert_with(new).clone()
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::access::Direction;

    use super::*;

    fn limit(user: &str) -> Limit<'_> {
        Limit { user: Some(user), client_id: None, direction: Direction::PRODUCE, bytes_per_second: 1000 }
    }

    #[test]
    fn a_greedy_tenant_gets_its_rate_and_a_long_rest_earns_only_the_burst() {
        let start = Instant::now();
        let meter = Meter::new(1000, start);
        let taken_between = |from_ms: u64, to_ms| {
            let greedy = |now| std::iter::from_fn(|| meter.charge(10, Duration::ZERO, now).then_some(10)).sum::<u64>();
            (from_ms..=to_ms).map(|ms| greedy(start + Duration::from_millis(ms))).sum::<u64>()
        };
        assert_eq!(taken_between(0, 10_000), 10_510);
        assert_eq!(taken_between(60_000, 60_000), 510);
    }

    #[test]
    fn a_debt_outlasts_its_connections_and_idle_meters_are_forgotten() {
        let (meters, now) = (Meters::default(), Instant::now());
        assert!(meters.find(limit("ann"), now).charge(10_500, Duration::ZERO, now));
        (0..10_000).for_each(|number| drop(meters.find(limit(&number.to_string()), now)));
        assert_eq!(meters.find(limit("ann"), now).debt(now), Duration::from_secs(10));
        assert!(meters.known.lock().unwrap().meters.len() < 100);
    }
}
