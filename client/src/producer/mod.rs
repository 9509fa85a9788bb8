//! The producer. Callers copy records into `queues`. One task, the `driver`, asks `dispatch` which batches should go,
//! numbers and retries them through a `lane` per partition, and writes them to a `link` per shard.
//! A `transaction` sits with the queues, under their lock, and decides which records may enter and when it may end.

mod config;
mod delivery;
mod dispatch;
mod driver;
mod lane;
mod link;
mod partitioner;
mod queues;
#[cfg(test)]
mod tests;
mod transaction;
mod transactional;

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};

pub use config::ProducerConfig;
pub use delivery::{Delivered, Delivery};
pub use partitioner::{Partitioner, partition_for_key};
use queues::{Blocked, Queues};
use tokio::sync::Notify;
use transactional::Coordinators;

use crate::cluster::Cluster;
use crate::{ClientConfig, Error, SendError, lock};

/// A record to send. It borrows its contents, which `send` copies straight into a batch.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub topic: &'a str,
    /// None leaves the choice to the partitioner.
    pub partition: Option<i32>,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: &'a [(&'a str, Option<&'a [u8]>)],
    /// Milliseconds since 1970. None is the time of sending.
    pub timestamp: Option<i64>,
}

impl<'a> Record<'a> {
    /// A record with a null key and a null value.
    pub fn to(topic: &'a str) -> Self {
        Self { topic, partition: None, key: None, value: None, headers: &[], timestamp: None }
    }

    pub fn partition(self, partition: i32) -> Self {
        Self { partition: Some(partition), ..self }
    }

    pub fn key(self, key: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { key: Some(key.as_ref()), ..self }
    }

    pub fn value(self, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { value: Some(value.as_ref()), ..self }
    }

    pub fn headers(self, headers: &'a [(&'a str, Option<&'a [u8]>)]) -> Self {
        Self { headers, ..self }
    }

    pub fn timestamp(self, timestamp: i64) -> Self {
        Self { timestamp: Some(timestamp), ..self }
    }
}

/// Batches records and delivers them in order per partition, through retries and changes of leader.
///
/// Share one between tasks with an `Arc`. If it is dropped without `close`, delivery goes on while the runtime lives.
pub struct Producer(Arc<Shared>);

struct Shared {
    config: ProducerConfig,
    cluster: Arc<Cluster>,
    queues: Mutex<Queues>,
    /// None without a transactional id.
    coordinators: Option<tokio::sync::Mutex<Coordinators>>,
    /// Wakes the driver.
    work: Notify,
    /// Wakes the callers who wait for memory or for a topic's queues.
    progress: Notify,
}

impl Producer {
    pub async fn connect(client: &ClientConfig, config: ProducerConfig) -> Result<Self, Error> {
        let config = config.checked()?;
        let (cluster, watchers) = Cluster::connect(client).await?;
        let (coordinators, transaction) = Coordinators::claim(&cluster, &config).await?.unzip();
        let queues = Mutex::new(Queues::new(config.clone(), fastrand::usize(..1 << 16), transaction));
        let (work, progress) = (Notify::new(), Notify::new());
        let shared = Arc::new(Shared { config, cluster, queues, coordinators, work, progress });
        tokio::spawn(driver::Driver::new(shared.clone(), watchers).run());
        Ok(Self(shared))
    }

    /// Queues a record, waiting only while memory is full or its topic is first looked up. Await the result for the
    /// record's partition and offset. If this call is cancelled or fails, the record is not sent.
    /// A failure, here or in the delivery, leaves an open transaction nothing but to be aborted.
    pub async fn send(&self, record: Record<'_>) -> Result<Delivery, SendError> {
        // Lets the driver run on a thread that a caller's loop would otherwise keep.
        tokio::task::coop::consume_budget().await;
        let timestamp = record.timestamp.unwrap_or_else(|| {
            SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_millis() as i64)
        });
        match self.push(&record, timestamp) {
            Ok(delivery) => Ok(delivery),
            Err(_) => Box::pin(self.push_when_possible(&record, timestamp)).await.map_err(|cause| {
                lock(&self.0.queues).fail_transaction(&cause);
                SendError::NotWritten(cause)
            }),
        }
    }

    /// The number of partitions of a topic, which is created as it would be by `send`.
    pub async fn partitions(&self, topic: &str) -> Result<usize, Error> {
        Ok(self.0.cluster.follow(topic, self.0.config.create_topics).await?.partitions.len())
    }

    /// Sends what is queued without lingering, and waits until every record sent so far has an outcome.
    /// Fails with the first failed delivery since the last flush, if there was one.
    pub async fn flush(&self) -> Result<(), SendError> {
        for delivery in self.hurry() {
            let _ = delivery.await;
        }
        lock(&self.0.queues).take_failure().map_or(Ok(()), Err)
    }

    /// Refuses further records, then flushes. A transaction that is still open is aborted, which counts as a failure.
    pub async fn close(&self) -> Result<(), SendError> {
        lock(&self.0.queues).close();
        self.0.progress.notify_waiters();
        self.abandon_transaction().await?;
        self.flush().await
    }

    /// Ends the lingering of every batch so far, and returns a delivery from each that has no outcome yet.
    fn hurry(&self) -> Vec<Delivery> {
        let unsettled = lock(&self.0.queues).flush();
        self.0.work.notify_one();
        unsettled
    }

    fn push(&self, record: &Record<'_>, timestamp: i64) -> Result<Delivery, Blocked> {
        let (delivery, began_batch) = lock(&self.0.queues).push(record, timestamp, std::time::Instant::now)?;
        if began_batch {
            self.0.work.notify_one();
        }
        Ok(delivery)
    }

    async fn push_when_possible(&self, record: &Record<'_>, timestamp: i64) -> Result<Delivery, Error> {
        let Shared { config, cluster, work, progress, .. } = &*self.0;
        let mut expiry = pin!(tokio::time::sleep(config.delivery_timeout));
        loop {
            let progressed = progress.notified();
            let obstacle = match self.push(record, timestamp) {
                Ok(delivery) => return Ok(delivery),
                Err(Blocked::ForGood(error)) => return Err(error),
                Err(Blocked::Memory) => "the producer's memory stayed full of unacknowledged records",
                Err(Blocked::UnknownTopic) => {
                    tokio::select! {
                        topic = cluster.follow(record.topic, config.create_topics) => drop(topic?),
                        () = &mut expiry => {}
                    }
                    "no broker described the topic"
                }
            };
            work.notify_one();
            tokio::select! {
                biased;
                () = &mut expiry => return Err(Error::TimedOut(obstacle.into())),
                () = progressed => {}
            }
        }
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        lock(&self.0.queues).close();
        self.0.work.notify_one();
    }
}
