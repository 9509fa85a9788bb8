//! Reads a share of the partitions into the audit, live or after the run.

use std::collections::{BTreeMap, HashMap};
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result};
use futures_lite::StreamExt;
use millrace_client::{ClientConfig, Consumer, ConsumerConfig, ConsumerRecord, Error, Isolation, Offset, Position};

use super::{Ledger, Reading};
#[cfg(feature = "kafka-driver")]
use crate::driver::kafka;
use crate::payload::Payloads;
use crate::workload::{Driver, Workload};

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
    pub driver: Driver,
    pub isolation: Isolation,
    pub client_settings: BTreeMap<String, String>,
}

impl Source {
    pub fn new(brokers: ClientConfig, workload: &Workload, topics: Vec<String>, payloads: Arc<Payloads>) -> Self {
        let Workload { partitions, producers, driver, client_settings, .. } = workload.clone();
        Self {
            brokers,
            topics,
            partitions,
            producers,
            payloads,
            driver,
            isolation: workload.isolation(),
            client_settings,
        }
    }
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
    feed: Feed,
    intake: Intake,
}

enum Feed {
    Native(Box<Consumer>),
    #[cfg(feature = "kafka-driver")]
    Kafka(kafka::Consumer),
}

/// What has been read.
struct Intake {
    source: Source,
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
        let partitions: Vec<_> = (place..source.topics.len() * source.partitions).step_by(readers).collect();
        let share =
            partitions.iter().map(|&partition| (Reading::new(partition, source.producers), Offset(0))).collect();
        let feed = Feed::connect(&source, partitions, readers == 1).await?;
        let topic_numbers = source.topics.iter().cloned().zip(0..).collect();
        let (latest_topic, handful) = (("".into(), 0), Handful::default());
        Ok(Self { feed, intake: Intake { source, readers, topic_numbers, latest_topic, share, handful } })
    }

    /// Waits for at least one record, or for a partition to prove unreadable. Cancelling it loses nothing.
    pub async fn read(&mut self, ledgers: &[Ledger]) -> Result<&Handful> {
        // The consumer has records in hand for long stretches, and its neighbours on this thread must get their turn.
        tokio::task::coop::consume_budget().await;
        poll_fn(|context| self.poll_handful(context, ledgers)).await?;
        Ok(&self.intake.handful)
    }

    /// Reads up to `ends`, which has an offset for every partition of the run.
    pub async fn finish(
        mut self,
        ends: &[Offset],
        ledgers: &[Ledger],
        seen: impl Fn(&Handful),
    ) -> Result<Vec<Reading>> {
        let mut complete = 0;
        while let Some((reading, next)) = self.intake.share.get(complete) {
            let (partition, next) = (reading.partition, *next);
            if next >= ends[partition] {
                complete += 1;
                continue;
            }
            tokio::task::coop::consume_budget().await;
            let read = poll_fn(|context| match self.poll_handful(context, ledgers) {
                Poll::Pending if self.position(partition) >= Some(ends[partition]) => {
                    self.intake.reach(partition, ends[partition]);
                    Poll::Ready(Ok(()))
                }
                poll => poll,
            });
            tokio::time::timeout(PATIENCE, read).await.ok().with_context(|| {
                format!("partition {partition} gave nothing for {PATIENCE:?}, at offset {next} of {}", ends[partition])
            })??;
            seen(&self.intake.handful);
        }
        Ok(self.intake.share.into_iter().map(|(reading, _)| reading).collect())
    }

    /// Markers and aborted records move it without any news. The other driver has news of them.
    fn position(&self, partition: usize) -> Option<Offset> {
        let Source { topics, partitions, .. } = &self.intake.source;
        match &self.feed {
            Feed::Native(consumer) => {
                Consumer::position(consumer, &topics[partition / partitions], (partition % partitions) as i32)
            }
            #[cfg(feature = "kafka-driver")]
            Feed::Kafka(_) => None,
        }
    }

    fn poll_handful(&mut self, context: &mut Context<'_>, ledgers: &[Ledger]) -> Poll<Result<()>> {
        let Self { feed, intake } = self;
        intake.handful.due_us.clear();
        intake.handful.passed = 0;
        let mut count = 0;
        match feed {
            Feed::Native(consumer) => {
                while count < HANDFUL {
                    match consumer.poll_next(context) {
                        Poll::Ready(Some(Ok(record))) => intake.take(&record, ledgers),
                        Poll::Ready(Some(Err(error))) => intake.abandon(error)?,
                        Poll::Ready(None) | Poll::Pending => break,
                    }
                    count += 1;
                }
            }
            #[cfg(feature = "kafka-driver")]
            Feed::Kafka(consumer) => consumer.poll(context, |partition, news| {
                count += 1;
                match news {
                    kafka::News::Record(offset, value) => intake.record(partition, offset, value, ledgers),
                    kafka::News::Reached(offset) => intake.reach(partition, offset),
                    kafka::News::Unreadable(reason) => intake.give_up(partition, reason),
                }
            })?,
        }
        if count == 0 { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

impl Feed {
    async fn connect(source: &Source, partitions: Vec<usize>, is_alone: bool) -> Result<Self> {
        #[cfg(feature = "kafka-driver")]
        if source.driver == Driver::Kafka {
            return kafka::Consumer::connect(source, partitions).map(Self::Kafka);
        }
        let config = ConsumerConfig { isolation: source.isolation, ..Default::default() };
        let mut consumer = Consumer::connect(&source.brokers, config).await?;
        for partition in partitions {
            let (topic, index) = (&source.topics[partition / source.partitions], partition % source.partitions);
            if !is_alone {
                consumer.assign(topic, index as i32, Position::Start).await?;
            } else if index == 0 {
                consumer.assign_topic(topic, Position::Start).await?;
            }
        }
        Ok(Self::Native(Box::new(consumer)))
    }
}

impl Intake {
    fn take(&mut self, record: &ConsumerRecord, ledgers: &[Ledger]) {
        if !Arc::ptr_eq(&self.latest_topic.0, &record.topic) {
            self.latest_topic = (record.topic.clone(), self.topic_numbers[&*record.topic]);
        }
        let partition = self.latest_topic.1 * self.source.partitions + record.partition as usize;
        self.record(partition, record.offset, record.value.as_deref(), ledgers);
    }

    fn record(&mut self, partition: usize, offset: Offset, value: Option<&[u8]>, ledgers: &[Ledger]) {
        let Some((reading, next)) = self.share.get_mut(partition / self.readers) else { return };
        let stamp = value.and_then(|value| self.source.payloads.read(partition, value));
        self.handful.passed += reading.record(offset, stamp, ledgers);
        self.handful.due_us.extend(stamp.map(|stamp| stamp.due_us));
        *next = offset.next();
    }

    fn reach(&mut self, partition: usize, offset: Offset) {
        if let Some((_, next)) = self.share.get_mut(partition / self.readers) {
            *next = offset.max(*next);
        }
    }

    /// A log that is damaged, or has shrunk under its reader, is a finding. Any other error breaks the run.
    fn abandon(&mut self, error: Error) -> Result<()> {
        let (Error::OutOfRange { topic, partition, .. }
        | Error::Truncated { topic, partition, .. }
        | Error::Corrupt { topic, partition, .. }) = &error
        else {
            return Err(error.into());
        };
        let partition = self.topic_numbers[topic] * self.source.partitions + *partition as usize;
        self.give_up(partition, error.to_string());
        Ok(())
    }

    fn give_up(&mut self, partition: usize, reason: String) {
        if let Some((reading, next)) = self.share.get_mut(partition / self.readers) {
            reading.findings.corrupt += 1;
            reading.note(|| reason);
            *next = Offset(i64::MAX);
        }
    }
}
