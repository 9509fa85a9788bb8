//! One producer: sends on schedule whatever the cluster does, and accounts for every record.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use millrace_client::{Offset, SendError};

use super::load::Load;
use super::meter::{Micros, Pulse, Tally};
use super::schedule::{Router, Schedule};
use super::transact;
use crate::audit::Ledger;
#[cfg(feature = "kafka-driver")]
use crate::driver::kafka;
use crate::driver::{Outgoing, Producer, Seat, Sent, native};
use crate::payload::Stamp;

/// At `--rate max`, producers wait while consumers are further behind, so the rate found is one that can last.
const MAX_LAG_BYTES: u64 = 32 << 20;
/// The most outcomes between two looks at the clock.
const OUTCOMES_PER_LOOK: u32 = 64;

pub(super) enum Connected {
    Native(native::Producer),
    NativeTransactor(Box<(native::Transactor, Seat)>),
    #[cfg(feature = "kafka-driver")]
    Kafka(kafka::Producer),
    #[cfg(feature = "kafka-driver")]
    KafkaTransactor(Box<(kafka::Transactor, Seat)>),
}

impl Connected {
    pub async fn new(seat: Seat) -> Result<Self> {
        let is_transactional = seat.transactional_id().is_some();
        #[cfg(feature = "kafka-driver")]
        if seat.workload.driver == crate::workload::Driver::Kafka {
            return Ok(match is_transactional {
                true => Self::KafkaTransactor((transact::prepare(&seat).await?, seat).into()),
                false => Self::Kafka(kafka::Producer::connect(seat).await?),
            });
        }
        Ok(match is_transactional {
            true => Self::NativeTransactor((transact::prepare(&seat).await?, seat).into()),
            false => Self::Native(native::Producer::connect(seat).await?),
        })
    }

    pub async fn produce(self, id: usize, load: Arc<Load>) -> Ledger {
        match self {
            Self::Native(producer) => produce(producer, id, &load).await,
            Self::NativeTransactor(seated) => transact::run(seated.0, seated.1, &load).await,
            #[cfg(feature = "kafka-driver")]
            Self::Kafka(producer) => produce(producer, id, &load).await,
            #[cfg(feature = "kafka-driver")]
            Self::KafkaTransactor(seated) => transact::run(seated.0, seated.1, &load).await,
        }
    }
}

/// librdkafka waits for its threads, which would hold up the other producers on this one.
pub(super) fn discard(client: impl Send + 'static) {
    tokio::task::spawn_blocking(move || drop(client));
}

async fn produce(producer: impl Producer, id: usize, load: &Load) -> Ledger {
    let mut sender = Sender { composer: Composer::new(id, load), sent: 0, flight: Flight::new(&producer, load) };
    // Polled first: a sender that is never idle uses up the task's budget, and then no timer of the task fires.
    let grace_is_over = async {
        while load.may_send_overdue() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    match Schedule::of(&load.workload, id) {
        None => futures_lite::future::or(grace_is_over, sender.flat_out()).await,
        Some(schedule) => {
            futures_lite::future::or(grace_is_over, sender.on_schedule(schedule)).await;
            give_up(schedule, sender.sent, load);
        }
    }
    let ledger = sender.flight.land().await;
    discard(producer);
    ledger
}

/// Whether a producer at `--rate max` must wait.
pub(super) fn are_consumers_behind(load: &Load) -> bool {
    load.counts().lag(load.workload.subscriptions) * load.workload.size as u64 > MAX_LAG_BYTES
}

/// Awaits `future`, and calls `collect` whenever it has to wait.
pub(super) async fn meanwhile<T>(future: impl Future<Output = T>, mut collect: impl FnMut(&mut Context<'_>)) -> T {
    let mut future = pin!(future);
    poll_fn(|context| {
        let poll = future.as_mut().poll(context);
        if poll.is_pending() {
            collect(context);
        }
        poll
    })
    .await
}

/// Counts the records that were due and never sent, each with its age as its latency.
pub(super) fn give_up(schedule: Schedule, sent: u64, load: &Load) {
    let (now, due) = (load.meter.now(), schedule.due_before(load.end()));
    let mut tally = load.meter.tally();
    tally.counts.unsent += due.saturating_sub(sent);
    let stride = due.saturating_sub(sent) / 10_000 + 1;
    for first in (sent..due).step_by(stride as usize) {
        tally.answered(schedule.due(first), now, stride.min(due - first));
    }
}

/// Makes one producer's records.
pub(super) struct Composer {
    id: u16,
    router: Router,
    key: Option<[u8; 4]>,
    value: Vec<u8>,
    started_ms: i64,
}

impl Composer {
    pub fn new(id: usize, load: &Load) -> Self {
        let started_ms = load.started.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
        Self { id: id as u16, router: Router::new(&load.workload, id), key: None, value: Vec::new(), started_ms }
    }

    pub fn next(&mut self, due_us: Micros, ledger: &mut Ledger, load: &Load) -> (Sent, Outgoing<'_>) {
        let route = self.router.next();
        let partition = self.router.number(&route);
        let sequence = ledger.next_sequence(partition);
        load.payloads.write(partition, Stamp { producer: self.id, sequence, due_us }, &mut self.value);
        self.key = route.key;
        let (key, timestamp_ms) = (self.key.as_ref().map(|key| &key[..]), self.started_ms + (due_us / 1000) as i64);
        let outgoing = Outgoing { topic: route.topic, index: route.index, key, value: &self.value, timestamp_ms };
        (Sent { partition, sequence, due_us }, outgoing)
    }
}

struct Sender<'a, P: Producer> {
    composer: Composer,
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
        while !load.has_ended() {
            if are_consumers_behind(load) {
                self.flight.collecting(tokio::time::sleep(Duration::from_millis(1))).await;
                continue;
            }
            for _ in 0..((64 << 10) / load.workload.size).max(1) {
                self.send(load.meter.now()).await;
            }
        }
    }

    async fn send(&mut self, due: Micros) {
        let load = self.flight.load;
        let (sent, outgoing) = self.composer.next(due, &mut self.flight.books.ledger, load);
        let producer = self.flight.producer;
        let queued = self.flight.collecting(producer.send(outgoing)).await;
        self.sent += 1;
        self.flight.add(sent, queued);
    }
}

/// The records that have no outcome yet.
struct Flight<'a, P: Producer> {
    producer: &'a P,
    load: &'a Load,
    unanswered: P::Unanswered,
    /// Sent, and not yet in the tally.
    uncounted: u64,
    open: u64,
    books: Books,
}

/// What has become of one producer's records.
pub(super) struct Books {
    pub ledger: Ledger,
    /// By partition.
    pulses: Vec<Pulse>,
}

impl Books {
    pub fn new(load: &Load) -> Self {
        let partitions = load.workload.all_partitions();
        Self { ledger: Ledger::new(partitions), pulses: vec![Pulse::default(); partitions] }
    }

    pub fn finish(mut self, load: &Load) -> Ledger {
        let (now, mut tally) = (load.meter.now(), load.meter.tally());
        self.pulses.iter_mut().for_each(|pulse| pulse.end_stall(now, &mut tally.outages));
        self.ledger
    }

    pub fn close(&mut self, sent: Sent, outcome: Result<Offset, SendError>, now: Micros, tally: &mut Tally) {
        let Sent { partition, sequence, due_us: due } = sent;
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
        Self { producer, load, unanswered: Default::default(), uncounted: 0, open: 0, books: Books::new(load) }
    }

    fn add(&mut self, sent: Sent, queued: Result<P::Ticket, SendError>) {
        self.uncounted += 1;
        self.open += u64::from(queued.is_ok());
        match queued {
            Ok(ticket) => P::expect(&mut self.unanswered, sent, ticket),
            Err(error) => self.books.close(sent, Err(error), self.load.meter.now(), &mut self.load.meter.tally()),
        }
    }

    /// Awaits `future`, and takes in outcomes whenever it has to wait.
    async fn collecting<T>(&mut self, future: impl Future<Output = T>) -> T {
        meanwhile(future, |context| self.collect(context)).await
    }

    fn collect(&mut self, context: &mut Context<'_>) {
        let Self { producer, load, unanswered, uncounted, open, books } = self;
        let mut tally = load.meter.tally();
        let (mut now, mut count) = (0, 0_u32);
        tally.counts.sent += std::mem::take(uncounted);
        producer.collect(unanswered, context, |sent, outcome| {
            // Outcomes may go on arriving while these are taken.
            if count.is_multiple_of(OUTCOMES_PER_LOOK) {
                now = load.meter.now();
            }
            count += 1;
            *open -= 1;
            books.close(sent, outcome, now, &mut tally);
        });
    }

    /// Waits for the last outcomes, which the delivery timeout bounds.
    async fn land(mut self) -> Ledger {
        poll_fn(|context| {
            self.collect(context);
            if self.open == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        self.books.finish(self.load)
    }
}
