//! One transactional producer. It keeps to the same schedule as any other, and a record counts as acknowledged when its
//! transaction has committed. The records of one that was aborted fall due again, at their first times.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use anyhow::Result;
use millrace_client::{Error, Offset, SendError, TransactionError};
use tokio::time::{sleep, timeout};

use super::load::Load;
use super::meter::Micros;
use super::produce::{Books, Composer, are_consumers_behind, discard, give_up, meanwhile};
use super::schedule::Schedule;
use crate::audit::{Fate, Ledger};
use crate::driver::{Producer, Seat, Sent, Transactor};

/// A transaction waits for no record that is due later than this after its first.
const LONGEST_SPAN: Micros = 1_000_000;
/// How many times its size a transaction may take, to catch up with the schedule.
const CATCH_UP: usize = 20;
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// How a transaction is meant to end.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Plan {
    Commit,
    Abort,
    /// Its producer falls silent, as if killed, and a new one takes the id.
    Abandon,
    /// The same, just after asking for the commit. Only the group's offset then tells how it ended.
    AbandonInCommit,
}

/// Connects, and has the cluster make its topic of offsets before the clock starts.
pub(super) async fn prepare<T: Transactor>(seat: &Seat) -> Result<T> {
    let transactor = T::connect(seat.clone()).await?;
    insist(seat, || transactor.stable_offset()).await?;
    Ok(transactor)
}

pub(super) async fn run<T: Transactor>(transactor: T, seat: Seat, load: &Load) -> Ledger {
    let mut writer = Writer {
        load,
        transactor: Arc::new(transactor),
        schedule: Schedule::of(&load.workload, seat.producer),
        random: fastrand::Rng::with_seed(seat.producer as u64),
        composer: Composer::new(seat.producer, load),
        books: Books::new(load),
        seat,
        next: 0,
        flight: Flight { unanswered: Default::default(), sent: 0, outcomes: Vec::new() },
    };
    if let Err(error) = writer.write_all().await {
        let failure = format!("producer {} gave up: {error:#}", writer.seat.producer);
        load.meter.tally().transactions.failures.push(failure);
        load.halt();
    }
    writer.schedule.inspect(|&schedule| give_up(schedule, writer.next, load));
    discard(writer.transactor);
    writer.books.finish(load)
}

/// Repeats a call for as long as a transaction may take.
async fn insist<T, F: Future<Output = Result<T>>>(seat: &Seat, call: impl Fn() -> F) -> Result<T> {
    let deadline = Instant::now() + seat.workload.transaction_limit();
    loop {
        match call().await {
            Err(_) if Instant::now() < deadline => sleep(RETRY_PAUSE).await,
            result => return result,
        }
    }
}

/// Repeats a call for as long as its outcome is unknown. The outer error is that it stayed so.
async fn until_known<F>(seat: &Seat, call: impl Fn() -> F) -> Result<Result<(), TransactionError>>
where
    F: Future<Output = Result<(), TransactionError>>,
{
    let known = || {
        let answer = call();
        async {
            match answer.await {
                Err(TransactionError::Unknown(cause)) => Err(cause.into()),
                known => Ok(known),
            }
        }
    };
    insist(seat, known).await
}

/// The records of the open transaction.
struct Flight<P: Producer> {
    unanswered: P::Unanswered,
    sent: usize,
    outcomes: Vec<(Sent, Result<Offset, SendError>)>,
}

impl<P: Producer> Flight<P> {
    fn collect(&mut self, producer: &P, context: &mut Context<'_>) {
        producer.collect(&mut self.unanswered, context, |sent, outcome| self.outcomes.push((sent, outcome)));
    }

    async fn collecting<T>(&mut self, producer: &P, future: impl Future<Output = T>) -> T {
        meanwhile(future, |context| self.collect(producer, context)).await
    }

    /// Waits for every outcome, which the delivery timeout bounds.
    async fn land(&mut self, producer: &P) {
        poll_fn(|context| {
            self.collect(producer, context);
            if self.outcomes.len() == self.sent { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

struct Writer<'a, T: Transactor> {
    load: &'a Load,
    seat: Seat,
    transactor: Arc<T>,
    schedule: Option<Schedule>,
    random: fastrand::Rng,
    composer: Composer,
    books: Books,
    /// The place in the schedule of the open transaction's first record.
    next: u64,
    flight: Flight<T::Producer>,
}

impl<T: Transactor> Writer<'_, T> {
    async fn write_all(&mut self) -> Result<()> {
        while let Some(first_due) = self.await_record().await {
            self.transactor.begin()?;
            self.fill(first_due).await;
            let fate = self.conclude().await;
            self.flight.land(self.transactor.producer()).await;
            self.settle(fate.as_ref().map_or(Fate::Unknown, |fate| *fate));
            // The next commit would cover up an offset that an abort had left or a failover had lost.
            if fate? == Fate::Aborted || !self.load.workload.faults.is_empty() {
                self.check_offset().await?;
            }
        }
        self.check_offset().await
    }

    fn next_due(&self) -> Micros {
        let place = self.next + self.flight.sent as u64;
        self.schedule.map_or_else(|| self.load.meter.now(), |schedule| schedule.due(place))
    }

    /// Returns when the next record is due, with that time. None if the load has ended first.
    async fn await_record(&mut self) -> Option<Micros> {
        let load = self.load;
        while self.schedule.is_none() && self.flight.sent == 0 && are_consumers_behind(load) && !load.has_ended() {
            sleep(Duration::from_millis(1)).await;
        }
        loop {
            let (beat, due) = (load.beat.notified(), self.next_due());
            if due >= load.end() || !load.may_send_overdue() {
                return None;
            } else if due <= load.meter.now() {
                return Some(due);
            }
            self.flight.collecting(self.transactor.producer(), beat).await;
        }
    }

    async fn fill(&mut self, first_due: Micros) {
        let (load, mut next) = (self.load, Some(first_due));
        while let Some(due) = next {
            let (sent, outgoing) = self.composer.next(due, &mut self.books.ledger, load);
            let producer = self.transactor.producer();
            match self.flight.collecting(producer, producer.send(outgoing)).await {
                Ok(ticket) => T::Producer::expect(&mut self.flight.unanswered, sent, ticket),
                Err(error) => self.flight.outcomes.push((sent, Err(error))),
            }
            self.flight.sent += 1;
            let (size, due) = (load.workload.transaction_size, self.next_due());
            let takes_more = match self.schedule.is_some() && due <= load.meter.now() {
                true => self.flight.sent < size * CATCH_UP && (self.flight.sent < size || self.is_far_behind(due)),
                false => self.flight.sent < size && due <= first_due + LONGEST_SPAN,
            };
            next = if takes_more { self.await_record().await } else { None };
        }
    }

    /// Whether this transaction is making up for an outage, and not just late by the last one's commit.
    fn is_far_behind(&self, due: Micros) -> bool {
        self.load.meter.now() - due > LONGEST_SPAN / 10
    }

    fn plan(&mut self) -> Plan {
        if self.random.f64() >= self.load.workload.abort_ratio {
            return Plan::Commit;
        }
        [Plan::Abort, Plan::Abort, Plan::Abandon, Plan::AbandonInCommit][self.random.usize(..4)]
    }

    async fn conclude(&mut self) -> Result<Fate> {
        let (plan, offset, transactor) =
            (self.plan(), self.books.ledger.transactions.next_offset(), self.transactor.clone());
        let Self { flight, seat, .. } = self;
        let producer = transactor.producer();
        let mut result = flight.collecting(producer, until_known(seat, || transactor.send_offset(offset))).await?;
        if result.is_ok() && matches!(plan, Plan::Commit | Plan::AbandonInCommit) {
            flight.land(producer).await;
        }
        match plan {
            _ if result.is_err() => {}
            Plan::Commit => match flight.collecting(producer, until_known(seat, || transactor.end(true))).await? {
                Ok(()) => return Ok(Fate::Committed),
                Err(error @ TransactionError::Abortable(_)) => result = Err(error),
                Err(error) => return self.take_over(Some(error), true).await,
            },
            Plan::Abort => {}
            Plan::Abandon => return self.take_over(None, false).await,
            Plan::AbandonInCommit => {
                let _ = timeout(Duration::ZERO, transactor.end(true)).await;
                return self.take_over(None, true).await;
            }
        }
        if let Err(error) = result {
            let mut tally = self.load.meter.tally();
            tally.transactions.aborted_by_errors += 1;
            tally.transactions.first_error.get_or_insert_with(|| error.to_string());
        }
        match flight.collecting(producer, until_known(seat, || transactor.end(false))).await? {
            Ok(()) => Ok(Fate::Aborted),
            Err(error) => self.take_over(Some(error), false).await,
        }
    }

    /// Does what an application does after a crash: takes the id, and reads the group's offset to see where it stands.
    async fn take_over(&mut self, cause: Option<TransactionError>, may_have_committed: bool) -> Result<Fate> {
        {
            let counts = &mut self.load.meter.tally().transactions;
            counts.abandoned += u64::from(cause.is_none());
            counts.fenced += u64::from(cause.is_some());
            counts.first_error = counts.first_error.take().or(cause.map(|cause| cause.to_string()));
        }
        let (old, seat) = (self.transactor.producer(), &self.seat);
        let successor = self.flight.collecting(old, insist(seat, || T::connect(seat.clone()))).await?;
        self.flight.land(old).await;
        discard(std::mem::replace(&mut self.transactor, Arc::new(successor)));
        let (transactor, own) = (&self.transactor, Some(self.books.ledger.transactions.next_offset()));
        let has_committed = may_have_committed && insist(seat, || transactor.stable_offset()).await? == own;
        Ok(if has_committed { Fate::Committed } else { Fate::Aborted })
    }

    fn settle(&mut self, fate: Fate) {
        let (records, now) = (std::mem::take(&mut self.flight.sent) as u64, self.load.meter.now());
        let mut tally = self.load.meter.tally();
        self.books.ledger.transactions.end(fate, records as u32);
        for (sent, outcome) in self.flight.outcomes.drain(..) {
            match fate {
                Fate::Committed => self.books.close(sent, outcome, now, &mut tally),
                Fate::Aborted => self.books.ledger.not_written(sent.partition, sent.sequence),
                Fate::Unknown => {
                    let cause = Error::TimedOut("no coordinator told how its transaction had ended".into());
                    self.books.close(sent, Err(SendError::Unknown(cause)), now, &mut tally);
                }
            }
        }
        if fate == Fate::Aborted {
            tally.counts.withdrawn += records;
            tally.transactions.aborted += 1;
        } else {
            self.next += records;
            tally.counts.sent += records;
            tally.counts.commits += u64::from(fate == Fate::Committed);
        }
    }

    async fn check_offset(&mut self) -> Result<()> {
        let transactor = &self.transactor;
        let seen = insist(&self.seat, || transactor.stable_offset()).await?;
        self.books.ledger.transactions.saw_offset(self.seat.producer, seen);
        Ok(())
    }
}
