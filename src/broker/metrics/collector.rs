//! Gathers what a scrape shows from the threads that own it, within a deadline.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_channel::{Receiver, bounded};
use bytes::Bytes;

use super::catalogue::{self, Scrape};
use super::lag::{self, Positions};
use super::{Requests, Watched};
use crate::broker::control::Report;
use crate::broker::ops::Totals;
use crate::broker::shard::{Common, Shard};
use crate::log::{Producers, now_ms};
use crate::runtime::usage::ExecutorUsage;
use crate::runtime::{self, Budget, Task};

/// For a shard, for the control plane, and for other brokers.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// Between collections, however many clients ask.
const REST: Duration = Duration::from_millis(100);

pub struct Collector {
    broker: Watched,
    started: SystemTime,
    probes: OnceCell<Vec<Rc<Probe>>>,
    turn: Budget,
    /// For the collection that has yet to begin. It closes when that has ended.
    next: RefCell<Option<Receiver<()>>>,
    latest: RefCell<Bytes>,
}

#[derive(Clone, Default)]
pub struct Sample {
    pub totals: Totals,
    pub requests: Requests,
    pub usage: ExecutorUsage,
    /// How long its oldest unfinished write has taken.
    pub writing: Duration,
    pub oldest_transaction: Duration,
    pub idlest_transaction: Duration,
}

#[derive(Default)]
struct Probe {
    /// It stands in for a shard that does not answer, so that no counter falls.
    sample: RefCell<Sample>,
    /// A stuck shard is asked only once.
    asked: RefCell<Option<Receiver<(Sample, Positions)>>>,
}

impl Collector {
    pub fn new(broker: Watched) -> Self {
        let (probes, next, latest) = Default::default();
        Self { broker, started: SystemTime::now(), probes, turn: Budget::new(1), next, latest }
    }

    pub async fn unready(&self) -> Option<&'static str> {
        let Some(common) = self.broker.get() else { return Some("it is recovering its logs") };
        ask_control(common.clone()).await.map_or(Some("its control plane does not answer"), |(it, _)| it.unready)
    }

    /// Never older than the call. Those who wait together share one.
    pub async fn page(self: &Rc<Self>) -> Bytes {
        let next = self.next.borrow_mut().get_or_insert_with(|| self.clone().schedule()).clone();
        _ = next.recv().await;
        self.latest.borrow().clone()
    }

    /// In a task of its own, so that a client that leaves cancels neither the collection nor the rest after it.
    fn schedule(self: Rc<Self>) -> Receiver<()> {
        let (unfinished, finished) = bounded(1);
        runtime::spawn(async move {
            let _turn = self.turn.acquire(1).await;
            self.next.take();
            let scrape = match self.broker.get() {
                Some(common) => Some(self.collect(common).await),
                None => None,
            };
            self.latest.replace(catalogue::render(self.started, scrape.as_ref()));
            drop(unfinished);
            runtime::sleep_until(Instant::now() + REST).await;
        });
        finished
    }

    async fn collect<'a>(&self, common: &'a Arc<Common>) -> Scrape<'a> {
        let probes = self.probes.get_or_init(|| (0..common.router.shards()).map(|_| Rc::default()).collect());
        let control = Task::spawn(ask_control(common.clone()));
        let refresh = |(probe, index): (&Rc<Probe>, u16)| Task::spawn(probe.clone().refresh(common.clone(), index));
        let (mut positions, mut answered) = (Positions::default(), Vec::new());
        for answer in probes.iter().zip(0..).map(refresh).collect::<Vec<_>>() {
            let answer = answer.await;
            answered.push(answer.is_some());
            positions.merge(answer.unwrap_or_default(), common.config.metrics_max_group_series);
        }
        let lags = lag::measure(common, positions, !answered.contains(&false)).await;
        let samples = probes.iter().map(|probe| probe.sample.borrow().clone()).collect();
        Scrape { common, samples, answered, control: control.await, lags }
    }
}

async fn ask_control(common: Arc<Common>) -> Option<(Report, ExecutorUsage)> {
    runtime::timeout(PATIENCE, common.control.report()).await.ok().flatten()
}

impl Probe {
    async fn refresh(self: Rc<Self>, common: Arc<Common>, index: u16) -> Option<Positions> {
        let ask = async {
            let unanswered = self.asked.borrow().clone().filter(|answer| !answer.is_closed());
            if let Some(answer) = unanswered {
                return answer.recv().await;
            }
            let (reply, answer) = bounded(1);
            self.asked.replace(Some(answer.clone()));
            common.router.send(index, move |shard| _ = reply.try_send((shard.sample(), Positions::of(shard)))).await;
            answer.recv().await
        };
        let (sample, positions) = runtime::timeout(PATIENCE, ask).await.ok()?.ok()?;
        self.sample.replace(sample);
        Some(positions)
    }
}

impl Shard {
    fn sample(&self) -> Sample {
        Sample {
            totals: self.totals(),
            requests: self.requests.borrow().clone(),
            usage: ExecutorUsage::now(),
            writing: self.store.oldest_write().map_or(Duration::ZERO, |began| began.elapsed()),
            oldest_transaction: self.oldest_transaction(),
            idlest_transaction: self.idlest_transaction(),
        }
    }

    /// By the partitions' own account, so that it covers a transaction that no coordinator knows.
    fn idlest_transaction(&self) -> Duration {
        let last_write_ms = |producers: &Producers| {
            // Most partitions have none, and their producers need no visit.
            producers.first_unstable()?;
            producers.iter().filter_map(|(_, entry)| entry.open.and(Some(entry.written_at_ms))).min()
        };
        let replicas = self.replicas.borrow();
        let led = replicas.logs().filter(|&(_, _, leading)| leading);
        let earliest_ms = led.filter_map(|(_, log, _)| log.with_producers(last_write_ms)).min();
        Duration::from_millis(earliest_ms.map_or(0, |at_ms| now_ms().saturating_sub(at_ms).max(0) as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::broker::control::driver::ControlHandle;
    use crate::broker::peers::Local;
    use crate::broker::security::Doors;
    use crate::broker::shard::Router;
    use crate::config::Config;

    #[test]
    fn a_collection_outlives_the_client_that_asked_for_it() {
        let test = async {
            let collector = Rc::new(Collector::new(Watched::default()));
            let earlier = collector.turn.acquire(1).await;
            assert_eq!(futures_lite::future::poll_once(collector.page()).await, None);
            drop(earlier);
            let collected = async {
                while collector.latest.borrow().is_empty() {
                    runtime::sleep_until(Instant::now() + REST).await;
                }
            };
            assert!(runtime::timeout(60 * PATIENCE, collected).await.is_ok());
        };
        runtime::block_on(test).unwrap();
    }

    #[test]
    fn threads_that_never_answer_are_shown_as_such_and_no_jobs_pile_up_for_them() {
        let config = Config::default();
        let (local, doors) = (Local::new(&config, Default::default()), Doors::open(&config, 2).unwrap());
        let ((control, _inbox), (router, jobs)) = (ControlHandle::new(local), Router::new(2));
        let (clients, throttle, meters, volume) = Default::default();
        let common = Arc::new(Common { config, router, clients, control, doors, throttle, meters, volume });
        let test = async {
            let collector = Rc::new(Collector::new(Watched::default()));
            assert_eq!(collector.unready().await, Some("it is recovering its logs"));
            assert!(String::from_utf8_lossy(&collector.page().await).contains("\nmillrace_ready 0\n"));

            collector.broker.get_or_init(|| common);
            let (unready, _) = futures_lite::future::zip(collector.unready(), collector.page()).await;
            assert_eq!(unready, Some("its control plane does not answer"));
            collector.probes.get().unwrap()[1].sample.borrow_mut().totals.appended_bytes = 7;
            let page = String::from_utf8(collector.page().await.into()).unwrap();
            for line in ["millrace_shard_responsive{shard=\"1\"} 0", "millrace_appended_bytes_total 7"] {
                assert!(page.lines().any(|shown| shown == line), "{page}");
            }
        };
        runtime::block_on(test).unwrap();
        assert!(jobs.iter().all(|queue| queue.len() == 1));
    }
}
