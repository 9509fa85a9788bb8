//! One producer: sends on schedule whatever the cluster does, and accounts for every record.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use millrace_client::{self as client, ClientConfig, Delivery, Producer, ProducerConfig, Record, SendError};

use super::load::Load;
use super::meter::{Micros, Pulse, Tally};
use super::schedule::{Route, Router, Schedule};
use crate::audit::Ledger;
use crate::payload::Stamp;
use crate::workload::{Acks, Compression, Rate, Workload};

/// At `--rate max`, producers wait while consumers are further behind, so the rate found is one that can last.
const MAX_LAG_BYTES: u64 = 32 << 20;
/// Shared by all producers.
const MEMORY_BYTES: usize = 64 << 20;

pub(super) async fn connect(brokers: ClientConfig, workload: Workload, topics: Vec<String>) -> Result<Producer> {
    let config = ProducerConfig {
        acks: match workload.acks {
            Acks::None => client::Acks::None,
            Acks::Leader => client::Acks::Leader,
            Acks::All => client::Acks::All,
        },
        compression: match workload.compression {
            Compression::None => client::Compression::None,
            Compression::Gzip => client::Compression::Gzip,
            Compression::Snappy => client::Compression::Snappy,
            Compression::Lz4 => client::Compression::Lz4,
            Compression::Zstd => client::Compression::Zstd,
        },
        linger: workload.linger,
        batch_bytes: workload.batch_bytes,
        memory_bytes: (MEMORY_BYTES / workload.producers).max(4 * workload.batch_bytes.max(workload.size)),
        delivery_timeout: workload.delivery_timeout,
        create_topics: false,
        ..ProducerConfig::default()
    };
    let producer = Producer::connect(&brokers, config).await?;
    for topic in &topics {
        producer.partitions(topic).await?;
    }
    Ok(producer)
}

pub(super) async fn produce(producer: Producer, id: usize, load: Arc<Load>) -> Ledger {
    let Workload { keys, topics, partitions, producers, rate, .. } = load.workload;
    let mut sender = Sender {
        producer: &producer,
        id: id as u16,
        router: Router::new(keys, topics, partitions, id),
        value: Vec::new(),
        started_ms: load.started.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64),
        sent: 0,
        flight: Flight::new(&load),
    };
    // Polled first: a sender that is never idle uses up the task's budget, and then no timer of the task fires.
    let grace_is_over = async {
        while load.may_send_overdue() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    match rate {
        Rate::Max => futures_lite::future::or(grace_is_over, sender.flat_out()).await,
        Rate::PerSecond(rate) => {
            let schedule = Schedule { rate: rate.get(), producer: id as u64, producers: producers as u64 };
            futures_lite::future::or(grace_is_over, sender.on_schedule(schedule)).await;
            give_up(schedule, sender.sent, &load);
        }
    }
    sender.flight.land().await
}

/// Counts the records that were due and never sent, each with its age as its latency.
fn give_up(schedule: Schedule, sent: u64, load: &Load) {
    let (now, due) = (load.meter.now(), schedule.due_before(load.end()));
    let mut tally = load.meter.tally();
    tally.counts.unsent += due.saturating_sub(sent);
    let stride = due.saturating_sub(sent) / 10_000 + 1;
    for first in (sent..due).step_by(stride as usize) {
        tally.answered(schedule.due(first), now, stride.min(due - first));
    }
}

struct Sender<'a> {
    producer: &'a Producer,
    id: u16,
    router: Router,
    value: Vec<u8>,
    started_ms: i64,
    sent: u64,
    flight: Flight<'a>,
}

impl Sender<'_> {
    async fn on_schedule(&mut self, schedule: Schedule) {
        let load = self.flight.load;
        let (mut now, mut has_waited) = (0, false);
        loop {
            let due = schedule.due(self.sent);
            if due > now {
                let beat = load.beat.notified();
                now = load.meter.now();
                if now < due && due < load.end() {
                    self.flight.collecting(beat).await;
                    has_waited = true;
                    continue;
                }
            }
            if due >= load.end() {
                return;
            }
            if std::mem::take(&mut has_waited) {
                load.meter.tally().send_delay.record(now - due, 1);
            }
            self.send(due).await;
        }
    }

    async fn flat_out(&mut self) {
        let load = self.flight.load;
        let Workload { size, subscriptions, .. } = load.workload;
        while !load.has_ended() {
            let counts = load.counts();
            if counts.lag(subscriptions) * size as u64 > MAX_LAG_BYTES && load.is_backlog_written(counts) {
                self.flight.collecting(tokio::time::sleep(Duration::from_millis(1))).await;
                continue;
            }
            for _ in 0..((64 << 10) / size).max(1) {
                self.send(load.meter.now()).await;
            }
        }
    }

    async fn send(&mut self, due: Micros) {
        let load = self.flight.load;
        let Route { topic, index, key } = self.router.next();
        let partition = topic * load.workload.partitions + index;
        let sequence = self.flight.ledger.next_sequence(partition);
        load.payloads.write(partition, Stamp { producer: self.id, sequence, due_us: due }, &mut self.value);
        let record = Record::to(&load.topics[topic]).partition(index as i32).value(&self.value);
        let record = Record { key: key.as_ref().map(|key| &key[..]), ..record };
        let sending = self.producer.send(record.timestamp(self.started_ms + (due / 1000) as i64));
        let queued = self.flight.collecting(sending).await;
        self.sent += 1;
        self.flight.add(partition, sequence, due, queued);
    }
}

/// The records that have no outcome yet. A partition's are answered in order, so only its oldest is watched.
struct Flight<'a> {
    load: &'a Load,
    lanes: Vec<Lane>,
    /// The lanes that are not empty.
    busy: Vec<usize>,
    /// Sent, and not yet in the tally.
    uncounted: u64,
    ledger: Ledger,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Waiting>,
    /// The oldest record has this task's waker.
    is_watched: bool,
    pulse: Pulse,
}

struct Waiting {
    delivery: Delivery,
    sequence: u64,
    due: Micros,
}

impl<'a> Flight<'a> {
    fn new(load: &'a Load) -> Self {
        let partitions = load.workload.all_partitions();
        let lanes = std::iter::repeat_with(Lane::default).take(partitions).collect();
        Self { load, lanes, busy: Vec::new(), uncounted: 0, ledger: Ledger::new(partitions) }
    }

    fn add(&mut self, partition: usize, sequence: u64, due: Micros, queued: Result<Delivery, SendError>) {
        self.uncounted += 1;
        let lane = &mut self.lanes[partition];
        match queued {
            Ok(delivery) => {
                if lane.waiting.is_empty() {
                    self.busy.push(partition);
                }
                lane.waiting.push_back(Waiting { delivery, sequence, due });
            }
            Err(error) => {
                let mut tally = self.load.meter.tally();
                tally.answered(due, self.load.meter.now(), 1);
                lane.pulse.answered(due);
                count_failure(&mut self.ledger, &mut tally, partition, sequence, &error);
            }
        }
    }

    /// Awaits `future`, and takes in outcomes whenever it has to wait.
    async fn collecting<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        poll_fn(|context| {
            let poll = future.as_mut().poll(context);
            if poll.is_pending() {
                self.collect(context);
            }
            poll
        })
        .await
    }

    fn collect(&mut self, context: &mut Context<'_>) {
        let Self { load, lanes, busy, uncounted, ledger } = self;
        let mut tally = load.meter.tally();
        let now = load.meter.now();
        tally.counts.sent += std::mem::take(uncounted);
        busy.retain(|&partition| {
            let lane = &mut lanes[partition];
            let mut last_acked = None;
            while let Some(oldest) = lane.waiting.front_mut() {
                let outcome = match oldest.delivery.outcome() {
                    Some(outcome) => outcome,
                    None if std::mem::replace(&mut lane.is_watched, true) => break,
                    None => match Pin::new(&mut oldest.delivery).poll(context) {
                        Poll::Ready(outcome) => outcome,
                        Poll::Pending => break,
                    },
                };
                let Waiting { sequence, due, .. } = *oldest;
                lane.waiting.pop_front();
                lane.is_watched = false;
                lane.pulse.answered(due);
                tally.answered(due, now, 1);
                match outcome {
                    Ok(delivered) => {
                        ledger.acknowledged(partition, sequence, delivered.offset);
                        tally.counts.acked += 1;
                        last_acked = Some(due);
                    }
                    Err(error) => count_failure(ledger, &mut tally, partition, sequence, &error),
                }
            }
            last_acked.inspect(|&due| lane.pulse.acknowledged(due, now, &mut tally.outages));
            !lane.waiting.is_empty()
        });
    }

    /// Waits for the last outcomes, which the delivery timeout bounds.
    async fn land(mut self) -> Ledger {
        poll_fn(|context| {
            self.collect(context);
            if self.busy.is_empty() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let (now, mut tally) = (self.load.meter.now(), self.load.meter.tally());
        self.lanes.iter_mut().for_each(|lane| lane.pulse.end_stall(now, &mut tally.outages));
        self.ledger
    }
}

fn count_failure(ledger: &mut Ledger, tally: &mut Tally, partition: usize, sequence: u64, error: &SendError) {
    tally.counts.failed += 1;
    tally.first_failure.get_or_insert_with(|| error.to_string());
    if let SendError::NotWritten(_) = error {
        ledger.not_written(partition, sequence);
    }
}
