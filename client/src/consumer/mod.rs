//! The consumer. It has no task of its own: polling it sends the next fetches, whose answers arrive in the background.

mod cursor;
mod source;

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cursor::Cursor;
use futures_lite::{Stream, StreamExt};
use millrace_wire::batch::Headers;
use millrace_wire::{Offset, PartitionId, TopicId, TopicState};
use source::{Cursors, Source};
use tokio::time::Sleep;

use crate::cluster::{Cluster, Watchers};
use crate::connection::Route;
use crate::{ClientConfig, Error, Position};

#[derive(Clone, Debug)]
pub struct ConsumerConfig {
    /// The most bytes fetched ahead of the caller, beyond one batch for each shard that it reads from.
    pub prefetch_bytes: usize,
    /// The most bytes of one partition in one fetch. A larger batch still comes.
    pub partition_bytes: usize,
    /// A broker holds a fetch until it has this many bytes, or until `max_wait`.
    pub min_bytes: usize,
    pub max_wait: Duration,
}

impl Default for ConsumerConfig {
    fn default() -> Self {
        Self { prefetch_bytes: 32 << 20, partition_bytes: 1 << 20, min_bytes: 1, max_wait: Duration::from_millis(500) }
    }
}

/// Its bytes are slices of a whole fetch response, so copy any that you keep for long.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConsumerRecord {
    pub topic: Arc<str>,
    pub partition: i32,
    pub offset: Offset,
    /// Milliseconds since 1970.
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Headers,
}

/// A stream of the committed records of the assigned partitions, in order within each and a batch from each in turn.
///
/// Changes of leader and lost connections are retried without end. An error is one that retrying cannot cure, and it
/// unassigns its partition. The stream ends while nothing is assigned. Cancelling any call loses no record.
pub struct Consumer {
    config: ConsumerConfig,
    cluster: Arc<Cluster>,
    _watchers: Watchers,
    view_changed: Pin<Box<dyn Future<Output = ()> + Send + Sync>>,
    topic_ids: BTreeMap<Arc<str>, TopicId>,
    cursors: Cursors,
    sources: BTreeMap<Route, Source>,
    /// The partition whose turn it is.
    current: PartitionId,
    timer: Pin<Box<Sleep>>,
}

impl Consumer {
    pub async fn connect(client: &ClientConfig, mut config: ConsumerConfig) -> Result<Self, Error> {
        config.max_wait = config.max_wait.clamp(Duration::from_millis(1), Duration::from_secs(3600));
        let (cluster, _watchers) = Cluster::connect(client).await?;
        Ok(Self {
            view_changed: Box::pin(cluster.changed(cluster.view())),
            timer: Box::pin(tokio::time::sleep(config.max_wait)),
            config,
            cluster,
            _watchers,
            topic_ids: BTreeMap::new(),
            cursors: Cursors::new(),
            sources: BTreeMap::new(),
            current: PartitionId::default(),
        })
    }

    /// Adds a partition, or moves one that is assigned. Returns the offset that it will read from.
    pub async fn assign(&mut self, topic: &str, partition: i32, from: Position) -> Result<Offset, Error> {
        let topic = self.cluster.follow(topic, false).await?;
        Ok(self.place(&topic, &[partition], from).await?[0])
    }

    /// Assigns every partition of a topic. Returns the offsets that it will read from, in the partitions' order.
    pub async fn assign_topic(&mut self, topic: &str, from: Position) -> Result<Vec<Offset>, Error> {
        let topic = self.cluster.follow(topic, false).await?;
        self.place(&topic, &Vec::from_iter(0..topic.partitions.len() as i32), from).await
    }

    /// Moves an assigned partition, and drops what was fetched for it.
    pub async fn seek(&mut self, topic: &str, partition: i32, to: Position) -> Result<Offset, Error> {
        match self.cursor(topic, partition) {
            Some(_) => self.assign(topic, partition, to).await,
            None => Err(Error::Invalid(format!("cannot seek in {topic}-{partition}, which is not assigned"))),
        }
    }

    pub fn unassign(&mut self, topic: &str, partition: i32) {
        if let Some(&topic) = self.topic_ids.get(topic) {
            self.cursors.remove(&PartitionId { topic, index: partition });
        }
    }

    /// The offset of the next record of an assigned partition.
    pub fn position(&self, topic: &str, partition: i32) -> Option<Offset> {
        Some(self.cursor(topic, partition)?.position)
    }

    /// Where an assigned partition's committed records ended at its last fetch.
    pub fn high_watermark(&self, topic: &str, partition: i32) -> Option<Offset> {
        self.cursor(topic, partition)?.high_watermark
    }

    /// The stream's next item.
    pub async fn recv(&mut self) -> Option<Result<ConsumerRecord, Error>> {
        self.next().await
    }

    fn cursor(&self, topic: &str, partition: i32) -> Option<&Cursor> {
        self.cursors.get(&PartitionId { topic: *self.topic_ids.get(topic)?, index: partition })
    }

    async fn place(&mut self, topic: &TopicState, indexes: &[i32], from: Position) -> Result<Vec<Offset>, Error> {
        let offsets = self.cluster.offsets(topic, indexes, from).await?;
        let name = Arc::<str>::from(topic.name.as_str());
        if let Some(deleted) = self.topic_ids.insert(name.clone(), topic.id).filter(|old| *old != topic.id) {
            self.cursors.retain(|id, _| id.topic != deleted);
        }
        for (&index, &offset) in indexes.iter().zip(&offsets) {
            self.cursors.insert(PartitionId { topic: topic.id, index }, Cursor::new(name.clone(), index, offset));
        }
        self.reroute();
        Ok(offsets)
    }

    /// Groups the partitions by the shard that leads them. A shard with a new partition or epoch is asked afresh.
    fn reroute(&mut self) {
        let view = self.cluster.view();
        self.sources.values_mut().for_each(|source| source.members.clear());
        for (&id, cursor) in &mut self.cursors {
            let topic = view.topic(&cursor.topic).filter(|topic| topic.id == id.topic);
            let Some(state) = topic.and_then(|topic| topic.partitions.get(id.index as usize)) else {
                cursor.fault = Some(Error::topic_deleted(&cursor.topic));
                continue;
            };
            if let Some(route) = view.route(state) {
                let source = self.sources.entry(route).or_default();
                source.members.push(id);
                if cursor.handle_leader(state.leader_epoch) {
                    source.abandon_fetch();
                }
            }
        }
        self.sources.retain(|_, source| !source.members.is_empty());
        self.view_changed = Box::pin(self.cluster.changed(view));
    }

    /// Takes in metadata and answers, and tells whether it began any fetch.
    fn exchange(&mut self, context: &mut Context<'_>) -> bool {
        while self.view_changed.as_mut().poll(context).is_ready() {
            self.reroute();
        }
        let Self { cluster, cursors, sources, config, .. } = self;
        let (now, budget_bytes) = (Instant::now(), config.prefetch_bytes / sources.len().max(1));
        let mut began = false;
        for (route, source) in sources {
            source.receive(context, cluster, route, cursors, now);
            began |= source.request(cluster, route, cursors, config, budget_bytes, now);
        }
        began
    }

    fn next_turn(&mut self) -> Option<&mut Cursor> {
        let later = self.cursors.range((Excluded(self.current), Unbounded));
        self.current = *later.chain(self.cursors.range(..=self.current)).find(|(_, cursor)| cursor.has_news())?.0;
        self.cursors.get_mut(&self.current)
    }
}

impl Stream for Consumer {
    type Item = Result<ConsumerRecord, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some(record) = this.cursors.get_mut(&this.current).and_then(Cursor::next_record) {
                return Poll::Ready(Some(Ok(record)));
            }
            if this.cursors.is_empty() {
                return Poll::Ready(None);
            }
            if this.exchange(context) {
                // Yields, so that on a single thread the fetch goes out before the caller works through the records.
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            if let Some(cursor) = this.next_turn() {
                if !cursor.open_batch()
                    && let Some(fault) = cursor.fault.take()
                {
                    this.cursors.remove(&this.current);
                    return Poll::Ready(Some(Err(fault)));
                }
                continue;
            }
            let deadline = this.sources.values().filter_map(|source| source.deadline(&this.cursors)).min();
            let Some(deadline) = deadline else { return Poll::Pending };
            this.timer.as_mut().reset(deadline.into());
            std::task::ready!(this.timer.as_mut().poll(context));
        }
    }
}
