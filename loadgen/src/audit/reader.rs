//! Reads a share of the partitions into the audit, live or after the run.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures_lite::StreamExt;
use millrace_client::{ClientConfig, Consumer, ConsumerConfig, ConsumerRecord, Error, Offset, Position};

use super::{Ledger, Reading};
use crate::payload::Payloads;

/// How long the log may give nothing before reading it counts as impossible.
const PATIENCE: Duration = Duration::from_secs(30);
/// The most records between two looks at the clock.
const HANDFUL: usize = 256;

/// Where a run's records are. Its partitions are numbered through all the topics in order.
#[derive(Clone)]
pub struct Source {
    pub brokers: ClientConfig,
    pub topics: Vec<String>,
    /// Of each topic.
    pub partitions: usize,
    pub producers: usize,
    pub payloads: Arc<Payloads>,
}

/// Records that were read together.
#[derive(Default)]
pub struct Handful {
    /// When each was due to be sent.
    pub due_us: Vec<u64>,
    /// How many records further on the reader is, gaps included.
    pub passed: u64,
}

pub struct Reader {
    source: Source,
    consumer: Consumer,
    readers: usize,
    topic_numbers: HashMap<String, usize>,
    /// Saves a look-up for all but the first record of a batch.
    latest_topic: (Arc<str>, usize),
    /// For each partition of its share: what was read, and the next offset.
    share: Vec<(Reading, Offset)>,
    handful: Handful,
}

impl Reader {
    /// Takes every `readers`-th partition, from the one numbered `place`.
    pub async fn connect(source: Source, place: usize, readers: usize) -> Result<Self> {
        let mut consumer = Consumer::connect(&source.brokers, ConsumerConfig::default()).await?;
        let mut share = Vec::new();
        for partition in (place..source.topics.len() * source.partitions).step_by(readers) {
            let (topic, index) = (&source.topics[partition / source.partitions], partition % source.partitions);
            if readers > 1 {
                consumer.assign(topic, index as i32, Position::Start).await?;
            } else if index == 0 {
                consumer.assign_topic(topic, Position::Start).await?;
            }
            share.push((Reading::new(partition, source.producers), Offset(0)));
        }
        let topic_numbers = source.topics.iter().cloned().zip(0..).collect();
        Ok(Self {
            source,
            consumer,
            readers,
            topic_numbers,
            latest_topic: ("".into(), 0),
            share,
            handful: Handful::default(),
        })
    }

    /// Waits for at least one record, or for a partition to prove unreadable. Cancelling it loses nothing.
    pub async fn read(&mut self, ledgers: &[Ledger]) -> Result<&Handful> {
        // The consumer has records in hand for long stretches, and its neighbours on this thread must get their turn.
        tokio::task::coop::consume_budget().await;
        poll_fn(|context| self.poll_handful(context, ledgers)).await?;
        Ok(&self.handful)
    }

    /// Reads up to `ends`, which has an offset for every partition of the run.
    pub async fn finish(
        mut self,
        ends: &[Offset],
        ledgers: &[Ledger],
        seen: impl Fn(&Handful),
    ) -> Result<Vec<Reading>> {
        let mut complete = 0;
        while let Some((reading, next)) = self.share.get(complete) {
            let (partition, next) = (reading.partition, *next);
            if next >= ends[partition] {
                complete += 1;
                continue;
            }
            let read = tokio::time::timeout(PATIENCE, self.read(ledgers)).await.ok().with_context(|| {
                format!("partition {partition} gave nothing for {PATIENCE:?}, at offset {next} of {}", ends[partition])
            });
            seen(read??);
        }
        Ok(self.share.into_iter().map(|(reading, _)| reading).collect())
    }

    fn poll_handful(&mut self, context: &mut Context<'_>, ledgers: &[Ledger]) -> Poll<Result<()>> {
        self.handful.due_us.clear();
        self.handful.passed = 0;
        for count in 0..HANDFUL {
            match self.consumer.poll_next(context) {
                Poll::Ready(Some(Ok(record))) => self.take(&record, ledgers),
                Poll::Ready(Some(Err(error))) => self.abandon(error)?,
                Poll::Ready(None) | Poll::Pending if count == 0 => return Poll::Pending,
                Poll::Ready(None) | Poll::Pending => break,
            }
        }
        Poll::Ready(Ok(()))
    }

    fn take(&mut self, record: &ConsumerRecord, ledgers: &[Ledger]) {
        if !Arc::ptr_eq(&self.latest_topic.0, &record.topic) {
            self.latest_topic = (record.topic.clone(), self.topic_numbers[&*record.topic]);
        }
        let partition = self.latest_topic.1 * self.source.partitions + record.partition as usize;
        let Some((reading, next)) = self.share.get_mut(partition / self.readers) else { return };
        let stamp = record.value.as_ref().and_then(|value| self.source.payloads.read(partition, value));
        self.handful.passed += reading.record(record.offset, stamp, ledgers);
        self.handful.due_us.extend(stamp.map(|stamp| stamp.due_us));
        *next = record.offset.next();
    }

    /// A log that is damaged, or has shrunk under its reader, is a finding. Any other error breaks the run.
    fn abandon(&mut self, error: Error) -> Result<()> {
        let (Error::OutOfRange { topic, partition, .. } | Error::Corrupt { topic, partition, .. }) = &error else {
            return Err(error.into());
        };
        let partition = self.topic_numbers[topic] * self.source.partitions + *partition as usize;
        if let Some((reading, next)) = self.share.get_mut(partition / self.readers) {
            reading.findings.corrupt += 1;
            reading.note(|| error.to_string());
            *next = Offset(i64::MAX);
        }
        Ok(())
    }
}
