//! All the producers and consumers of a run.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::consume::{Ends, consume};
use super::groups::Groups;
use super::load::Load;
use super::produce::Connected;
use super::schedule::Router;
use super::workers::Workers;
use crate::audit::{self, Ledger, Reader, Reading, Source};
use crate::driver::Seat;
use crate::report::{Findings, TransactionFindings};
use crate::workload::{Rate, Workload};

/// Dropping it stops them all.
pub(super) struct Clients {
    pub load: Arc<Load>,
    /// In place of `consumers`.
    pub groups: Option<Arc<Groups>>,
    source: Source,
    sending: Workers,
    reading: Workers,
    producers: Vec<JoinHandle<Ledger>>,
    consumers: Vec<JoinHandle<Result<Vec<Reading>>>>,
    ends: watch::Sender<Ends>,
    /// What the consumers read, once they have finished.
    live: Vec<Reading>,
    /// The worst that any reading has shown so far.
    pub transactions: TransactionFindings,
}

impl Clients {
    /// The clock starts once all have connected.
    pub async fn start(source: Source, workload: &Workload) -> Result<Self> {
        let consumer_count = workload.subscriptions * workload.consumers;
        let (sending, reading) =
            (Workers::new("producer", workload.producers)?, Workers::new("consumer", consumer_count)?);
        let mut producers = Vec::new();
        for id in 0..workload.producers {
            let (brokers, workload, topics) = (source.brokers.clone(), workload.clone(), source.topics.clone());
            producers
                .push(sending.of(id).spawn(Connected::new(Seat { brokers, workload, topics, producer: id })).await??);
        }
        let groups = if workload.groups { Some(Groups::form(source.clone(), workload, &reading).await?) } else { None };
        let mut readers = Vec::new();
        for id in (0..consumer_count).filter(|_| !workload.groups) {
            let connecting = Reader::connect(source.clone(), id % workload.consumers, workload.consumers);
            readers.push(reading.of(id).spawn(connecting).await??);
        }

        let load = Load::begin(workload.clone(), source.topics.clone(), source.payloads.clone());
        if let Rate::PerSecond(rate) = workload.rate {
            load.keep_time(rate.get());
        }
        groups.as_ref().inspect(|groups| _ = groups.load.set(load.clone()));
        let ends = watch::Sender::default();
        let start_producer = |(id, producer): (_, Connected)| sending.of(id).spawn(producer.produce(id, load.clone()));
        let producers = producers.into_iter().enumerate().map(start_producer).collect();
        let start_consumer = |(id, reader)| reading.of(id).spawn(consume(reader, load.clone(), ends.subscribe()));
        let consumers = readers.into_iter().enumerate().map(start_consumer).collect();
        let (live, transactions) = Default::default();
        Ok(Self { load, groups, source, sending, reading, producers, consumers, ends, live, transactions })
    }

    pub async fn finish_producing(&mut self) -> Result<Arc<[Ledger]>> {
        let mut ledgers = Vec::new();
        for producer in self.producers.drain(..) {
            ledgers.push(producer.await?);
        }
        Ok(ledgers.into())
    }

    /// Lets the live consumers read up to `ends`. None if there are none.
    pub async fn finish_consuming(&mut self, ends: &Ends, ledgers: &[Ledger]) -> Result<Option<Findings>> {
        self.ends.send_replace(ends.clone());
        self.live = match &self.groups {
            Some(groups) => groups.finish(ends).await?,
            None => gather(std::mem::take(&mut self.consumers)).await?,
        };
        for view in self.live.chunks(self.load.workload.all_partitions()) {
            self.transactions.combine(compare_transactions(&self.load.workload, view, ledgers), u64::max);
        }
        Ok((!self.live.is_empty()).then(|| audit::conclude(self.live.clone(), ledgers, false)))
    }

    pub async fn read_back(&mut self, ends: &Ends, ledgers: &Arc<[Ledger]>) -> Result<Findings> {
        let readers = self.load.workload.consumers;
        let start = |place| {
            let (source, ends, ledgers) = (self.source.clone(), ends.clone(), ledgers.clone());
            let read =
                async move { Reader::connect(source, place, readers).await?.finish(&ends, &ledgers, |_| ()).await };
            self.reading.of(place).spawn(read)
        };
        let mut log = gather((0..readers).map(start).collect()).await?;
        self.transactions.combine(compare_transactions(&self.load.workload, &log, ledgers), u64::max);
        audit::expect_again(&mut log, &self.live);
        Ok(audit::conclude(log, ledgers, true))
    }

    /// The CPU time of the thread that has used most.
    pub async fn busiest_thread(&self) -> Duration {
        self.sending.busiest().await.max(self.reading.busiest().await)
    }
}

/// A router gives the same routes again, so no transaction's partitions need be remembered.
fn compare_transactions(workload: &Workload, view: &[Reading], ledgers: &[Ledger]) -> TransactionFindings {
    let mut total = TransactionFindings::default();
    for (producer, ledger) in ledgers.iter().enumerate().take(workload.transactional) {
        let mut router = Router::new(workload, producer);
        let routes = || {
            let route = router.next();
            router.number(&route)
        };
        total.combine(ledger.transactions.compare(producer, view, routes), u64::saturating_add);
    }
    total
}

async fn gather(readers: Vec<JoinHandle<Result<Vec<Reading>>>>) -> Result<Vec<Reading>> {
    let mut readings = Vec::new();
    for reader in readers {
        readings.extend(reader.await??);
    }
    Ok(readings)
}
