//! The consumer. It has no task of its own: polling it sends the next fetches, whose answers arrive in the background.

mod cursor;
mod membership;
mod placement;
mod source;
mod subscription;

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cursor::{Cursor, State};
use futures_lite::{Stream, StreamExt};
use membership::Membership;
use millrace_wire::batch::Headers;
use millrace_wire::{Offset, PartitionId, TopicId, TopicState};
use source::{Cursors, Source};
use tokio::time::Sleep;

use crate::cluster::{Cluster, Watchers};
use crate::connection::Route;
use crate::{ClientConfig, Error, GroupConfig, Isolation, Offsets, Partitions, Position, TopicPartition};

#[derive(Clone, Debug)]
pub struct ConsumerConfig {
    /// The most bytes fetched ahead of the caller, beyond one batch for each shard that it reads from.
    pub prefetch_bytes: usize,
    /// The most bytes of one partition in one fetch. A larger batch still comes.
    pub partition_bytes: usize,
    /// A broker holds a fetch until it has this many bytes, or until `max_wait`.
    pub min_bytes: usize,
    pub max_wait: Duration,
    pub isolation: Isolation,
    /// Needed to subscribe and to commit.
    pub group: Option<GroupConfig>,
}

impl Default for ConsumerConfig {
    fn default() -> Self {
        Self {
            prefetch_bytes: 32 << 20,
            partition_bytes: 1 << 20,
            min_bytes: 1,
            max_wait: Duration::from_millis(500),
            isolation: Isolation::default(),
            group: None,
        }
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

/// A change to a member's partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Rebalance {
    /// These are added, and none of their records has been handed out yet. It ends each rebalance, and may be empty.
    Assigned(Partitions),
    /// These go to others at the next poll. Until then they can still be committed.
    Revoked(Partitions),
    /// These are gone already, and cannot be committed.
    Lost(Partitions),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Record(ConsumerRecord),
    Rebalance(Rebalance),
}

type Callback = Box<dyn FnMut(&mut Consumer, &Rebalance) + Send + Sync>;

/// A stream of the replicated records of the assigned partitions, in order within each and a batch from each in turn.
///
/// Changes of leader and lost connections are retried without end. An error is one that retrying cannot cure, and it
/// unassigns its partition, or under a subscription stops it until a seek. The stream ends while nothing is assigned or
/// subscribed to. Cancelling any call loses no record.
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
    /// Whether `sources` is up to date with `cursors`.
    is_routed: bool,
    timer: Pin<Box<Sleep>>,
    membership: Option<Membership>,
    on_rebalance: Option<Callback>,
}

impl Consumer {
    pub async fn connect(client: &ClientConfig, mut config: ConsumerConfig) -> Result<Self, Error> {
        config.max_wait = config.max_wait.clamp(Duration::from_millis(1), Duration::from_secs(3600));
        let group = config.group.take().map(GroupConfig::checked).transpose()?;
        let (cluster, _watchers) = Cluster::connect(client).await?;
        Ok(Self {
            membership: group.map(|group| Membership::new(cluster.clone(), group, config.isolation)).transpose()?,
            on_rebalance: None,
            is_routed: true,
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
        self.check_unsubscribed()?;
        let topic = self.cluster.follow(topic, false).await?;
        Ok(self.place(&topic, &[partition], from).await?[0])
    }

    /// Assigns every partition of a topic. Returns the offsets that it will read from, in the partitions' order.
    pub async fn assign_topic(&mut self, topic: &str, from: Position) -> Result<Vec<Offset>, Error> {
        self.check_unsubscribed()?;
        let topic = self.cluster.follow(topic, false).await?;
        self.place(&topic, &Vec::from_iter(0..topic.partitions.len() as i32), from).await
    }

    /// Moves an assigned partition, and drops what was fetched for it.
    pub async fn seek(&mut self, topic: &str, partition: i32, to: Position) -> Result<Offset, Error> {
        self.cursor_to("seek in", topic, partition)?;
        let state = self.cluster.view().topic(topic).filter(|it| self.topic_ids.get(topic) == Some(&it.id)).cloned();
        let state = state.ok_or_else(|| Error::topic_deleted(topic))?;
        let offset = self.cluster.offsets(&state, &[partition], to, self.config.isolation).await?[0];
        self.seek_to_offset(topic, partition, offset).map(|()| offset)
    }

    /// As `seek`, for a caller that cannot wait, such as a rebalance callback.
    pub fn seek_to_offset(&mut self, topic: &str, partition: i32, offset: Offset) -> Result<(), Error> {
        if offset.0 < 0 {
            return Err(Error::Invalid(format!("offset {offset} is negative")));
        }
        let cursor = self.cursor_to("seek in", topic, partition)?;
        cursor.jump(offset);
        self.is_routed = false;
        Ok(())
    }

    /// Hands out and fetches nothing of an assigned partition until `resume`, or until the group revokes it.
    pub fn pause(&mut self, topic: &str, partition: i32) -> Result<(), Error> {
        self.cursor_to("pause", topic, partition).map(Cursor::pause)
    }

    pub fn resume(&mut self, topic: &str, partition: i32) -> Result<(), Error> {
        let cursor = self.cursor_to("resume", topic, partition)?;
        if std::mem::take(&mut cursor.is_paused) {
            cursor.wake();
            self.is_routed = false;
        }
        Ok(())
    }

    pub fn assignment(&self) -> Partitions {
        self.cursors.iter().map(|(id, cursor)| TopicPartition::new(cursor.topic.clone(), id.index)).collect()
    }

    /// Does nothing under a subscription, where the group decides.
    pub fn unassign(&mut self, topic: &str, partition: i32) {
        if let Some(&topic) = self.topic_ids.get(topic).filter(|_| !self.is_subscribed()) {
            self.cursors.remove(&PartitionId { topic, index: partition });
        }
    }

    /// The offset of the next record of an assigned partition. None too while the group's rule is finding it one.
    pub fn position(&self, topic: &str, partition: i32) -> Option<Offset> {
        Some(self.cursor(topic, partition)?.progress()?.offset)
    }

    /// The position of every assigned partition that has one, in the form that a commit takes.
    pub fn positions(&self) -> Offsets {
        self.progress(|_| true).into_iter().map(|(at, (_, committed))| (at, committed)).collect()
    }

    /// How many offsets lay between the position and `Position::End` at the last fetch, markers and aborted ones too.
    pub fn lag(&self, topic: &str, partition: i32) -> Option<i64> {
        let cursor = self.cursor(topic, partition)?;
        let end = match self.config.isolation {
            Isolation::ReadUncommitted => cursor.high_watermark,
            Isolation::ReadCommitted => cursor.last_stable_offset,
        };
        Some((end? - cursor.progress()?.offset).max(0))
    }

    /// Where an assigned partition's replicated records ended at its last fetch.
    pub fn high_watermark(&self, topic: &str, partition: i32) -> Option<Offset> {
        self.cursor(topic, partition)?.high_watermark
    }

    /// The stream's next item.
    pub async fn recv(&mut self) -> Option<Result<ConsumerRecord, Error>> {
        self.next().await
    }

    /// As `recv`, but returns the rebalances too, in place of a callback. That lets the caller await work in between.
    pub async fn recv_event(&mut self) -> Option<Result<Event, Error>> {
        std::future::poll_fn(|context| self.poll_event(context)).await
    }

    fn id_of(&self, topic: &str, partition: i32) -> Option<PartitionId> {
        Some(PartitionId { topic: *self.topic_ids.get(topic)?, index: partition })
    }

    fn cursor(&self, topic: &str, partition: i32) -> Option<&Cursor> {
        self.cursors.get(&self.id_of(topic, partition)?)
    }

    fn cursor_to(&mut self, verb: &str, topic: &str, partition: i32) -> Result<&mut Cursor, Error> {
        let cursor = self.id_of(topic, partition).and_then(|id| self.cursors.get_mut(&id));
        cursor.ok_or_else(|| Error::Invalid(format!("cannot {verb} {topic}-{partition}, which is not assigned")))
    }

    async fn place(&mut self, topic: &TopicState, indexes: &[i32], from: Position) -> Result<Vec<Offset>, Error> {
        let offsets = self.cluster.offsets(topic, indexes, from, self.config.isolation).await?;
        let name = Arc::<str>::from(topic.name.as_str());
        if let Some(deleted) = self.topic_ids.insert(name.clone(), topic.id).filter(|old| *old != topic.id) {
            self.cursors.retain(|id, _| id.topic != deleted);
        }
        for (&index, &offset) in indexes.iter().zip(&offsets) {
            self.cursors.insert(PartitionId { topic: topic.id, index }, Cursor::new(name.clone(), index, offset));
        }
        self.is_routed = false;
        Ok(offsets)
    }

    /// Groups the partitions by the shard that leads them. A shard with a new partition or epoch is asked afresh.
    fn reroute(&mut self) {
        let view = self.cluster.view();
        self.is_routed = true;
        self.sources.values_mut().for_each(|source| source.members.clear());
        for (&id, cursor) in &mut self.cursors {
            let topic = view.topic(&cursor.topic).filter(|topic| topic.id == id.topic);
            let Some(state) = topic.and_then(|topic| topic.partitions.get(id.index as usize)) else {
                (cursor.fault, cursor.is_paused) = (Some(Error::topic_deleted(&cursor.topic)), false);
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
        while !self.is_routed || self.view_changed.as_mut().poll(context).is_ready() {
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

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Event, Error>>> {
        loop {
            if let Some(news) = self.follow_group() {
                return Poll::Ready(Some(news.map(Event::Rebalance)));
            }
            if let Some(record) = self.cursors.get_mut(&self.current).and_then(Cursor::next_record) {
                return Poll::Ready(Some(Ok(Event::Record(record))));
            }
            if self.cursors.is_empty() && !self.is_subscribed() {
                return Poll::Ready(None);
            }
            if self.poll_group(context) {
                continue;
            }
            if self.exchange(context) {
                // Yields, so that on a single thread the fetch goes out before the caller works through the records.
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
            if let Some(cursor) = self.next_turn() {
                if !cursor.open_batch()
                    && let Some(fault) = cursor.fault.take()
                    && let Some(fault) = self.handle_fault(fault)
                {
                    return Poll::Ready(Some(Err(fault)));
                }
                continue;
            }
            let deadline = self.sources.values().filter_map(|source| source.deadline(&self.cursors)).min();
            let Some(deadline) = deadline else { return Poll::Pending };
            self.timer.as_mut().reset(deadline.into());
            std::task::ready!(self.timer.as_mut().poll(context));
        }
    }

    /// Deals with a fault of the current partition, and returns it if the caller must hear of it.
    fn handle_fault(&mut self, fault: Error) -> Option<Error> {
        let (is_subscribed, view) = (self.is_subscribed(), self.cluster.view());
        let cursor = self.cursors.get_mut(&self.current)?;
        let is_deleted = view.topic(&cursor.topic).is_none_or(|topic| topic.id != self.current.topic);
        if is_deleted && is_subscribed {
            self.lose_topic(self.current.topic);
            return None;
        }
        if self.membership.as_mut().is_some_and(|membership| membership.placement.recover(cursor, &fault)) {
            self.is_routed = false;
            return None;
        }
        cursor.state = State::Stopped;
        if !is_subscribed {
            self.cursors.remove(&self.current);
        }
        Some(fault)
    }
}

impl Stream for Consumer {
    type Item = Result<ConsumerRecord, Error>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            match std::task::ready!(this.poll_event(context)) {
                Some(Ok(Event::Record(record))) => return Poll::Ready(Some(Ok(record))),
                Some(Ok(Event::Rebalance(change))) => this.call_back(&change),
                Some(Err(error)) => return Poll::Ready(Some(Err(error))),
                None => return Poll::Ready(None),
            }
        }
    }
}
