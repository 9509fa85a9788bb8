//! The leader's end of a replication stream: it sends batches as far as the follower's credit goes.

use std::collections::VecDeque;

use millrace_wire::peer::{
    FollowPartition, PartitionProgress, Refuse, RefusedPartition, Replicate, ReplicatePartition, ToFollower, ToLeader,
};
use millrace_wire::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionId};
use rustc_hash::FxHashMap;

use super::leadership::{Marks, Subscription};
use super::replicas::{Replica, Replicas, Role};
use super::source::WINDOW_BYTES;
use super::{Output, ReplicaLog, StreamId};
use crate::log::Read;
use crate::runtime::Chunk;

/// A message ends once it has this many bytes of batches, so that the follower can start on them.
const MESSAGE_BYTES: usize = 1 << 20;
pub(super) const MESSAGE_PARTITIONS: usize = 4096;
/// More than any shard holds.
const MAX_PARKED: usize = 1 << 18;

pub(super) struct Feed {
    broker: BrokerId,
    broker_epoch: BrokerEpoch,
    /// Negative after a batch that was larger than what was left.
    credit: i64,
    /// Requests for epochs or from replicas that we have not heard of: the controller can reach a follower first.
    parked: FxHashMap<PartitionId, FollowPartition>,
    refused: Vec<RefusedPartition>,
    /// Partitions with something to send, in turn.
    live: VecDeque<PartitionId>,
    /// Partitions whose next batch is only on disk. They are read one at a time.
    cold: VecDeque<PartitionId>,
    /// Partitions that wait for the throttle.
    held: Vec<PartitionId>,
    reading: bool,
    caught_up: Option<(CatchUp, Read)>,
}

impl Feed {
    pub fn refuse(&mut self, partition: RefusedPartition) {
        self.refused.push(partition);
    }

    pub fn is_held(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn release(&mut self) {
        self.live.extend(self.held.drain(..));
    }
}

/// A read from disk for a follower that is behind the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CatchUp {
    pub stream: StreamId,
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub from: Offset,
    pub max_bytes: usize,
}

/// A partition that is being sent to one follower.
struct Subscribed<'a, L> {
    log: &'a L,
    leader_epoch: LeaderEpoch,
    marks: Marks,
    /// A reassignment is adding the follower, and no commit waits for it yet.
    is_throttled: bool,
    sent: &'a mut Subscription,
}

fn subscribed<L: ReplicaLog>(
    replica: Option<&mut Replica<L>>,
    broker: BrokerId,
    stream: StreamId,
) -> Option<Subscribed<'_, L>> {
    let Replica { state, log, role: Role::Leader(leadership), .. } = replica? else { return None };
    let marks = leadership.marks(log);
    let is_throttled =
        state.adding.contains(&broker) && leadership.electable(&state.isr).all(|follower| follower.broker != broker);
    let sent = leadership.follower(broker)?.subscription.as_mut().filter(|sent| sent.stream == stream)?;
    Some(Subscribed { log, leader_epoch: state.leader_epoch, marks, is_throttled, sent })
}

impl<L: ReplicaLog> Replicas<L> {
    /// A follower has connected.
    pub fn handle_accepted(&mut self, broker: BrokerId) -> StreamId {
        let stream = self.next_stream();
        let feed = Feed {
            broker,
            broker_epoch: BrokerEpoch(0),
            credit: 0,
            parked: FxHashMap::default(),
            refused: Vec::new(),
            live: VecDeque::new(),
            cold: VecDeque::new(),
            held: Vec::new(),
            reading: false,
            caught_up: None,
        };
        self.feeds.insert(stream, feed);
        stream
    }

    pub fn handle_from_follower(&mut self, stream: StreamId, message: ToLeader) {
        let Some(feed) = self.feeds.get_mut(&stream) else { return };
        match message {
            ToLeader::Follow(follow)
                if feed.parked.len() + feed.refused.len() + follow.partitions.len() > MAX_PARKED =>
            {
                self.drop_feed(stream);
                self.outputs.push_back(Output::Close(stream));
            }
            ToLeader::Follow(follow) => {
                feed.broker_epoch = follow.broker_epoch;
                follow.partitions.into_iter().for_each(|request| self.admit(stream, request));
            }
            ToLeader::Progress(progress) => {
                feed.credit = feed.credit.saturating_add(progress.credit_bytes.into());
                if !feed.live.is_empty() || !feed.cold.is_empty() {
                    self.outputs.push_back(Output::Wake(stream));
                }
                progress.partitions.into_iter().for_each(|progress| self.note_progress(stream, progress));
            }
        }
    }

    pub fn handle_caught_up(&mut self, request: CatchUp, read: Read) {
        if let Some(feed) = self.feeds.get_mut(&request.stream) {
            feed.caught_up = Some((request, read));
            self.outputs.push_back(Output::Wake(request.stream));
        }
    }

    /// The stream goes on with its other partitions. This one waits for [`Self::handle_read_again`].
    pub fn handle_unreadable(&mut self, request: CatchUp) {
        if let Some(feed) = self.feeds.get_mut(&request.stream) {
            feed.reading = false;
            self.start_catch_up(request.stream);
        }
    }

    pub fn handle_read_again(&mut self, request: CatchUp) {
        if let Some(feed) = self.feeds.get_mut(&request.stream) {
            feed.cold.push_back(request.partition);
            self.start_catch_up(request.stream);
        }
    }

    /// The next message for a follower, and its payload. Outputs may follow.
    pub fn poll_to_follower(&mut self, stream: StreamId) -> Option<(ToFollower, Vec<Chunk>)> {
        let feed = self.feeds.get_mut(&stream)?;
        if !feed.refused.is_empty() {
            return Some((Refuse { partitions: std::mem::take(&mut feed.refused) }.into(), Vec::new()));
        }
        let (mut partitions, mut chunks, mut bytes) = (Vec::new(), Vec::new(), 0);
        let mut from_disk = feed.caught_up.take();
        while partitions.len() < MESSAGE_PARTITIONS {
            // Live partitions go first, and what was read from disk ends the message.
            let next_live = if feed.credit > 0 && bytes < MESSAGE_BYTES { feed.live.pop_front() } else { None };
            let (id, finished) = match next_live {
                Some(id) => (id, None),
                None => {
                    let Some((request, read)) = from_disk.take() else { break };
                    feed.reading = false;
                    (request.partition, Some((request, read)))
                }
            };
            let Some(Subscribed { log, leader_epoch, marks, is_throttled, sent }) =
                subscribed(self.replicas.get_mut(&id), feed.broker, stream)
            else {
                continue;
            };
            let read = match finished {
                Some((request, read)) if (request.leader_epoch, request.from) == (leader_epoch, sent.cursor) => {
                    Some(read)
                }
                Some(_) => continue,
                None if sent.cursor >= log.end_offset() => None,
                None => {
                    let Some(room) = self.allowance.room(is_throttled, MESSAGE_BYTES.min(feed.credit as usize)) else {
                        feed.held.push(id);
                        continue;
                    };
                    let Some(read) = log.read_cached(sent.cursor, room) else {
                        feed.cold.push_back(id);
                        continue;
                    };
                    Some(read)
                }
            };
            let (from_offset, length) = (sent.cursor, read.as_ref().map_or(0, |read| read.bytes));
            if let Some(read) = read {
                sent.cursor = read.next_offset;
                chunks.extend(read.chunks);
            }
            bytes += length;
            feed.credit -= length as i64;
            self.allowance.spend(if is_throttled { length } else { 0 });
            sent.told = Some(marks);
            sent.queued = sent.cursor < log.end_offset();
            feed.live.extend(sent.queued.then_some(id));
            let Marks { high_watermark, start_offset, cleaned_everywhere } = marks;
            partitions.push(ReplicatePartition {
                partition: id,
                leader_epoch,
                high_watermark,
                length: length as u32,
                from_offset,
                start_offset,
                cleaned_everywhere,
            });
        }
        feed.caught_up = from_disk;
        self.start_catch_up(stream);
        (!partitions.is_empty()).then(|| (Replicate { partitions }.into(), chunks))
    }

    /// Queues a led partition on the stream of each follower that lacks batches or the latest marks.
    pub(super) fn offer(&mut self, id: PartitionId) {
        let Some(Replica { log, role: Role::Leader(leadership), .. }) = self.replicas.get_mut(&id) else { return };
        let marks = leadership.marks(log);
        for sent in leadership.followers.iter_mut().filter_map(|follower| follower.subscription.as_mut()) {
            let stale = sent.cursor < log.end_offset() || sent.told != Some(marks);
            if let Some(feed) = self.feeds.get_mut(&sent.stream).filter(|_| stale && !sent.queued) {
                sent.queued = true;
                feed.live.push_back(id);
                self.outputs.push_back(Output::Wake(sent.stream));
            }
        }
    }

    pub(super) fn admit_parked(&mut self, id: PartitionId) {
        let parked = |(&stream, feed): (&StreamId, &mut Feed)| Some((stream, feed.parked.remove(&id)?));
        for (stream, request) in self.feeds.iter_mut().filter_map(parked).collect::<Vec<_>>() {
            self.admit(stream, request);
        }
    }

    pub(super) fn drop_feed(&mut self, stream: StreamId) {
        let Some(feed) = self.feeds.remove(&stream) else { return };
        for replica in self.replicas.values_mut() {
            if let Role::Leader(leadership) = &mut replica.role
                && let Some(follower) = leadership.follower(feed.broker)
            {
                follower.subscription.take_if(|sent| sent.stream == stream);
            }
        }
    }

    /// Starts sending a partition, if the follower's log is a prefix of ours.
    fn admit(&mut self, stream: StreamId, request: FollowPartition) {
        let Some(feed) = self.feeds.get_mut(&stream) else { return };
        let FollowPartition { partition: id, leader_epoch, .. } = request;
        let (log, leadership) = match self.replicas.get_mut(&id) {
            // The controller will tell that follower of the newer epoch.
            Some(replica) if leader_epoch < replica.state.leader_epoch => return,
            Some(Replica { state, log, role: Role::Leader(leadership), .. }) if state.leader_epoch == leader_epoch => {
                (log, leadership)
            }
            _ => {
                feed.parked.insert(id, request);
                return;
            }
        };
        let Some(follower) = leadership.follower(feed.broker) else {
            feed.parked.insert(id, request);
            return;
        };
        // The last words of a broken connection can arrive after the first of its replacement.
        if follower.subscription.as_ref().is_some_and(|sent| sent.stream > stream) {
            return;
        }

        let (last_epoch, end_offset) = log.end_of_epoch(request.last_epoch);
        let start_offset = log.start_offset();
        // A log without batches has nothing to disagree about, wherever it starts.
        let common_end = if request.last_epoch == LeaderEpoch::NONE { log.end_offset() } else { end_offset };
        (follower.start, follower.cleaned) = (request.start_offset, request.cleaned_offset);
        if last_epoch != request.last_epoch || !(start_offset..=common_end).contains(&request.end_offset) {
            (follower.subscription, follower.durable) = (None, None);
            feed.refuse(RefusedPartition { partition: id, leader_epoch, last_epoch, end_offset, start_offset });
            self.outputs.push_back(Output::Wake(stream));
        } else {
            follower.durable = Some(request.durable_offset.min(request.end_offset));
            follower.subscription = Some(Subscription {
                stream,
                broker_epoch: feed.broker_epoch,
                cursor: request.end_offset,
                told: None,
                queued: false,
            });
        }
        self.unsettled.insert(id);
        self.review(id);
        self.offer(id);
    }

    fn note_progress(&mut self, stream: StreamId, progress: PartitionProgress) {
        let Some(feed) = self.feeds.get_mut(&stream) else { return };
        let PartitionProgress { partition: id, leader_epoch, durable_offset, start_offset, cleaned_offset } = progress;
        if let Some(parked) = feed.parked.get_mut(&id).filter(|parked| parked.leader_epoch == leader_epoch) {
            *parked = FollowPartition { durable_offset, start_offset, cleaned_offset, ..*parked };
        } else if let Some(Replica { state, role: Role::Leader(leadership), .. }) = self.replicas.get_mut(&id)
            && state.leader_epoch == leader_epoch
            && let Some(follower) = leadership.follower(feed.broker)
            && let Some(sent) = follower.subscription.as_ref().filter(|sent| sent.stream == stream)
        {
            follower.durable = Some(durable_offset.min(sent.cursor));
            (follower.start, follower.cleaned) = (start_offset, cleaned_offset);
            self.review(id);
        }
    }

    /// Half of the follower's window is kept for live partitions, so that catching up never holds them back.
    fn start_catch_up(&mut self, stream: StreamId) {
        let Some(feed) = self.feeds.get_mut(&stream) else { return };
        while !feed.reading
            && feed.credit > i64::from(WINDOW_BYTES / 2)
            && let Some(partition) = feed.cold.pop_front()
        {
            let replica = self.replicas.get_mut(&partition);
            let Some(Subscribed { log, leader_epoch, is_throttled, sent, .. }) =
                subscribed(replica, feed.broker, stream)
            else {
                continue;
            };
            match self.allowance.room(is_throttled, MESSAGE_BYTES) {
                _ if sent.cursor >= log.end_offset() => {}
                None => feed.held.push(partition),
                Some(max_bytes) => {
                    feed.reading = true;
                    let request = CatchUp { stream, partition, leader_epoch, from: sent.cursor, max_bytes };
                    self.outputs.push_back(Output::CatchUp(request));
                }
            }
        }
    }
}
