//! One producer: sends on schedule whatever the cluster does, and accounts for every record.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use millrace_client::{ClientConfig, Offset, SendError};

use super::load::Load;
use super::meter::{Micros, Pulse, Tally};
use super::schedule::{Route, Router, Schedule};
use crate::audit::Ledger;
#[cfg(feature = "kafka-driver")]
use crate::driver::kafka;
use crate::driver::{Outgoing, Producer, Sent, native};
use crate::payload::Stamp;
use crate::workload::{Rate, Workload};

/// At `--rate max`, producers wait while consumers are further behind, so the rate found is one that can last.
const MAX_LAG_BYTES: u64 = 32 << 20;
/// The most outcomes between two looks at the clock.
const OUTCOMES_PER_LOOK: u32 = 64;

pub(super) enum Connected {
    Native(native::Producer),
    #[cfg(feature = "kafka-driver")]
    Kafka(kafka::Producer),
}

impl Connected {
    pub async fn new(brokers: ClientConfig, workload: Workload, topics: Vec<String>) -> Result<Self> {
        #[cfg(feature = "kafka-driver")]
        if workload.driver == crate::workload::Driver::Kafka {
            return kafka::Producer::connect(brokers, workload, topics).await.map(Self::Kafka);
        }
        native::Producer::connect(brokers, workload, topics).await.map(Self::Native)
    }

    pub async fn produce(self, id: usize, load: Arc<Load>) -> Ledger {
        let ledger = match &self {
            Self::Native(producer) => produce(producer, id, &load).await,
            #[cfg(feature = "kafka-driver")]
            Self::Kafka(producer) => produce(producer, id, &load).await,
        };
        // librdkafka waits for its threads, which would hold up the other producers on this one.
        tokio::task::spawn_blocking(move || drop(self));
        ledger
    }
}

async fn produce(producer: &impl Producer, id: usize, load: &Load) -> Ledger {
    let Workload { producers, rate, .. } = load.workload;
    let mut sender = Sender {
        id: id as u16,
        router: Router::new(&load.workload, id),
        value: Vec::new(),
        started_ms: load.started.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64),
        sent: 0,
        flight: Flight::new(producer, load),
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
            give_up(schedule, sender.sent, load);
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

struct Sender<'a, P: Producer> {
    id: u16,
    router: Router,
    value: Vec<u8>,
    started_ms: i64,
    sent: u64,
    flight: Flight<'a, P>,
}

impl<P: Producer> Sender<'_, P> {
    async fn on_schedule(&mut self, schedule: Schedule) {
        let load = self.flight.load;
        if load.workload.prefill {
            self.prefill().await;
            self.sent = schedule.due_before(load.meter.now());
        }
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

    /// Writes its share of the backlog, and waits for the consumers to start.
    async fn prefill(&mut self) {
        let load = self.flight.load;
        let share = load.workload.backlog_records().div_ceil(load.workload.producers as u64);
        while self.sent < share && !load.has_ended() {
            self.send(load.meter.now()).await;
        }
        while load.are_consumers_held() && !load.has_ended() {
            self.flight.collecting(tokio::time::sleep(Duration::from_millis(1))).await;
        }
    }

    async fn flat_out(&mut self) {
        let load = self.flight.load;
        let Workload { size, subscriptions, .. } = load.workload;
        while !load.has_ended() {
            if load.counts().lag(subscriptions) * size as u64 > MAX_LAG_BYTES {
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
        let sequence = self.flight.books.ledger.next_sequence(partition);
        load.payloads.write(partition, Stamp { producer: self.id, sequence, due_us: due }, &mut self.value);
        let (key, timestamp_ms) = (key.as_ref().map(|key| &key[..]), self.started_ms + (due / 1000) as i64);
        let producer = self.flight.producer;
        let sending = producer.send(Outgoing { topic, index, key, value: &self.value, timestamp_ms });
        let queued = self.flight.collecting(sending).await;
        self.sent += 1;
        self.flight.add(Sent { partition, sequence, due_us: due }, queued);
    }
}

/// The records that have no outcome yet.
struct Flight<'a, P: Producer> {
    producer: &'a P,
    load: &'a Load,
    unanswered: P::Unanswered,
    /// Sent, and not yet in the tally.
    uncounted: u64,
    books: Books,
}

/// What has become of one producer's records.
struct Books {
    ledger: Ledger,
    /// By partition.
    pulses: Vec<Pulse>,
    open: u64,
}

impl Books {
    fn close(&mut self, sent: Sent, outcome: Result<Offset, SendError>, now: Micros, tally: &mut Tally) {
        let Sent { partition, sequence, due_us: due } = sent;
        self.open -= 1;
        self.pulses[partition].answered(due);
        tally.answered(due, now, 1);
        match outcome {
            Ok(offset) => {
                self.ledger.acknowledged(partition, sequence, offset);
                self.pulses[partition].acknowledged(due, now, &mut tally.outages);
                tally.counts.acked += 1;
            }
            Err(error) => {
                tally.counts.failed += 1;
                tally.first_failure.get_or_insert_with(|| error.to_string());
                if let SendError::NotWritten(_) = error {
                    self.ledger.not_written(partition, sequence);
                }
            }
        }
    }
}

impl<'a, P: Producer> Flight<'a, P> {
    fn new(producer: &'a P, load: &'a Load) -> Self {
        let partitions = load.workload.all_partitions();
        let books = Books { ledger: Ledger::new(partitions), pulses: vec![Pulse::default(); partitions], open: 0 };
        Self { producer, load, unanswered: Default::default(), uncounted: 0, books }
    }

    fn add(&mut self, sent: Sent, queued: Result<P::Ticket, SendError>) {
        self.uncounted += 1;
        self.books.open += 1;
        match queued {
            Ok(ticket) => P::expect(&mut self.unanswered, sent, ticket),
            Err(error) => self.books.close(sent, Err(error), self.load.meter.now(), &mut self.load.meter.tally()),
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
        let Self { producer, load, unanswered, uncounted, books } = self;
        let mut tally = load.meter.tally();
        let (mut now, mut count) = (0, 0_u32);
        tally.counts.sent += std::mem::take(uncounted);
        producer.collect(unanswered, context, |sent, outcome| {
            // Outcomes may go on arriving while these are taken.
            if count.is_multiple_of(OUTCOMES_PER_LOOK) {
                now = load.meter.now();
            }
            count += 1;
            books.close(sent, outcome, now, &mut tally);
        });
    }

    /// Waits for the last outcomes, which the delivery timeout bounds.
    async fn land(mut self) -> Ledger {
        poll_fn(|context| {
            self.collect(context);
            if self.books.open == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        let (now, mut tally) = (self.load.meter.now(), self.load.meter.tally());
        self.books.pulses.iter_mut().for_each(|pulse| pulse.end_stall(now, &mut tally.outages));
        self.books.ledger
    }
}
