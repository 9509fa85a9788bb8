//! One coordinator's time in office: from its replay until its leader epoch or the broker's lease ends.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_channel::{Receiver, Sender};
use bytes::BytesMut;
use futures_lite::future;
use millrace_wire::client::{Acks, ProduceResult};
use millrace_wire::group::{GroupListing, OFFSETS_TOPIC};
use millrace_wire::{ErrorCode, LeaderEpoch, PartitionId, Revision, TopicId};
use rustc_hash::FxHashMap;

use crate::broker::metadata::Metadata;
use crate::broker::shard::{Interest, Shard};
use crate::group::{Answer, Coordinator, Now, Request, Token};
use crate::log::{self, Log};
use crate::runtime::{self, Chunk, Notify};

/// The shard does other work between these.
const REPLAY_BYTES: usize = 256 << 10;
/// Nothing announces that a lease is back, or that a replica has taken the role that the metadata gives it.
const OFFICE_POLL: Duration = Duration::from_millis(20);
const REFUSED_PAUSE: Duration = Duration::from_millis(100);
const FAILED_PAUSE: Duration = Duration::from_secs(5);

pub(super) struct Tenure {
    partition: PartitionId,
    epoch: LeaderEpoch,
    coordinator: RefCell<Coordinator>,
    /// Of the metadata that the coordinator has been told of.
    revision: Cell<Option<Revision>>,
    /// Dropping one answers its request with `NOT_COORDINATOR`.
    waiting: RefCell<FxHashMap<Token, Sender<Answer>>>,
    tokens: Cell<Token>,
    /// Final: members were turned away meanwhile, and only a replay gives them new sessions.
    is_over: Cell<bool>,
    writer: Notify,
    timer: Notify,
}

/// Coordinates for as long as the caller leaves it running, whenever this shard may.
pub(super) async fn run(shard: Rc<Shard>, partition: PartitionId, epoch: LeaderEpoch) {
    loop {
        if let Some(log) = led_log(&shard, partition, epoch)
            && let Err(error) = hold_office(&shard, partition, epoch, &log).await
            && led_log(&shard, partition, epoch).is_some()
        {
            tracing::error!("cannot coordinate the groups of {OFFSETS_TOPIC}-{}: {error:#}", partition.index);
            runtime::sleep(FAILED_PAUSE).await;
        }
        runtime::sleep(OFFICE_POLL).await;
    }
}

/// The metadata must show the same epoch. It is then newer than any under which earlier coordinators wrote, so a topic
/// that has offsets in the log and is not in the metadata has been deleted.
fn led_log(shard: &Shard, partition: PartitionId, epoch: LeaderEpoch) -> Option<Log> {
    let replicas = shard.replicas.borrow();
    let agrees = shard.metadata().partition(partition).is_some_and(|state| state.leader_epoch == epoch);
    replicas.led_log(partition, epoch).ok().filter(|_| agrees && replicas.has_lease(Instant::now())).cloned()
}

fn now() -> Now {
    Now { instant: Instant::now(), unix_ms: log::now_ms() }
}

fn find_topic(metadata: &Metadata, name: &str) -> Option<(TopicId, usize)> {
    metadata.topic_named(name).map(|topic| (topic.id, topic.partitions.len()))
}

async fn hold_office(shard: &Rc<Shard>, partition: PartitionId, epoch: LeaderEpoch, log: &Log) -> Result<()> {
    let config = shard.config();
    let coordinator = Coordinator::new(config.groups, config.topic_defaults.max_message_bytes, fastrand::u64(..));
    let tenure = Rc::new(Tenure {
        partition,
        epoch,
        coordinator: RefCell::new(coordinator),
        revision: Cell::new(None),
        waiting: RefCell::default(),
        tokens: Cell::new(0),
        is_over: Cell::new(false),
        writer: Notify::new(),
        timer: Notify::new(),
    });
    let serve = async {
        tenure.replay(log).await?;
        tenure.wait_until_committed(shard, log).await;
        tenure.coordinator.borrow_mut().start(now());
        shard.groups.tenures.borrow_mut().insert(partition.index, Rc::downgrade(&tenure));
        future::or(tenure.keep_time(shard), tenure.write(shard, log)).await
    };
    let deposed = async {
        let watch = shard.watchers.watch(vec![Interest::Partition(partition)]);
        while shard.replicas.borrow().led_log(partition, epoch).is_ok() {
            watch.changed().await;
        }
        Ok(())
    };
    future::or(deposed, serve).await
}

impl Tenure {
    /// To the end of the log, because the last leader may have acknowledged more than our high watermark shows.
    async fn replay(&self, log: &Log) -> Result<()> {
        let mut from = log.start_offset();
        while from < log.end_offset() {
            let place = || format!("at offset {from}");
            let read = log.read_into_memory(from, REPLAY_BYTES).await.with_context(place)?;
            ensure!(read.next_offset > from, "the log has no batch at or after offset {from}");
            for chunk in read.chunks {
                let (Chunk::Memory(run) | Chunk::Copied(run)) = chunk else { unreachable!("nothing was spliced") };
                self.coordinator.borrow_mut().replay(run, now()).with_context(place)?;
            }
            from = read.next_offset;
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    /// The end stands still meanwhile, since only the coordinator appends.
    async fn wait_until_committed(&self, shard: &Shard, log: &Log) {
        let watch = shard.watchers.watch(vec![Interest::Partition(self.partition)]);
        while log.high_watermark() < log.end_offset() {
            watch.changed().await;
        }
    }

    /// Whether it may still act. If so, it has caught up with the shard's metadata.
    pub fn confirm(&self, shard: &Shard) -> bool {
        if self.is_over.get() || led_log(shard, self.partition, self.epoch).is_none() {
            self.is_over.set(true);
            self.timer.notify();
            return false;
        }
        let metadata = shard.metadata();
        if self.revision.replace(Some(metadata.revision)) != Some(metadata.revision) {
            let config = shard.config();
            let own = config.topic_defaults.with(&metadata.topics[&self.partition.topic].settings);
            self.drive(|coordinator| {
                coordinator.set_limits(config.groups, own.unwrap_or(config.topic_defaults).max_message_bytes);
                coordinator.handle_topics(&|name| find_topic(&metadata, name), now());
            });
        }
        true
    }

    pub fn ask(&self, shard: &Shard, request: Request) -> Receiver<Answer> {
        let (reply, replied) = async_channel::bounded(1);
        let token = self.tokens.replace(self.tokens.get() + 1);
        self.waiting.borrow_mut().insert(token, reply);
        let (metadata, is_full) = (shard.metadata(), shard.groups.is_full(shard));
        self.drive(|coordinator| {
            coordinator.set_full(is_full);
            coordinator.handle_request(token, request, &|name| find_topic(&metadata, name), now());
        });
        replied
    }

    pub fn list(&self) -> Vec<GroupListing> {
        self.coordinator.borrow().list().collect()
    }

    pub fn memory_bytes(&self) -> usize {
        self.coordinator.borrow().memory_bytes()
    }

    /// Hands the coordinator an event, then does what it asks.
    fn drive(&self, event: impl FnOnce(&mut Coordinator)) {
        let mut coordinator = self.coordinator.borrow_mut();
        let deadline = coordinator.next_deadline();
        event(&mut coordinator);
        while let Some((token, answer)) = coordinator.poll_answer() {
            _ = self.waiting.borrow_mut().remove(&token).expect("each request is answered once").try_send(answer);
        }
        if coordinator.has_batch() {
            self.writer.notify();
        }
        if coordinator.next_deadline() != deadline {
            self.timer.notify();
        }
    }

    /// Until the tenure is over.
    async fn keep_time(&self, shard: &Shard) -> Result<()> {
        while self.confirm(shard) {
            self.drive(|coordinator| coordinator.handle_time(now()));
            let deadline = self.coordinator.borrow().next_deadline();
            match deadline {
                Some(deadline) => _ = runtime::timeout_at(deadline, self.timer.notified()).await,
                None => self.timer.notified().await,
            }
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    /// One batch at a time, so that none can overtake one that was refused. Whatever gathers meanwhile goes as the next.
    async fn write(&self, shard: &Rc<Shard>, log: &Log) -> Result<()> {
        loop {
            let batch = self.coordinator.borrow_mut().poll_batch();
            let Some(batch) = batch else {
                self.writer.notified().await;
                continue;
            };
            if !self.commit(shard, log, &batch).await? {
                return Ok(());
            }
            self.drive(Coordinator::handle_committed);
        }
    }

    /// False if the tenure ended first.
    async fn commit(&self, shard: &Rc<Shard>, log: &Log, batch: &BytesMut) -> Result<bool> {
        // Nothing comes between this check and the append, which could otherwise land in a later epoch.
        while self.confirm(shard) {
            let deadline = Instant::now() + shard.config().groups.commit_timeout;
            let appended = shard.clone().append(vec![(self.partition, batch.clone())], Acks::All, deadline);
            let ProduceResult { code, message, maybe_written, .. } = appended.await.remove(0);
            match code {
                ErrorCode::NONE => return Ok(true),
                ErrorCode::NOT_LEADER_OR_FOLLOWER => break,
                _ => ensure!(code.is_retriable(), "its log refused a batch: {message}"),
            }
            shard.groups.warn(|| format!("cannot commit to {OFFSETS_TOPIC}-{}: {message}", self.partition.index));
            self.drive(|coordinator| coordinator.handle_stalled(&message));
            if maybe_written {
                self.wait_until_committed(shard, log).await;
                return Ok(self.confirm(shard));
            }
            runtime::sleep(REFUSED_PAUSE).await;
        }
        Ok(false)
    }
}
