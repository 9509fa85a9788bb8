//! The follower's end of a replication stream: it grants credit, appends what arrives, and reports what is durable.

use std::collections::{BTreeSet, VecDeque};

use bytes::Bytes;
use millrace_wire::peer::{
    Follow, FollowPartition, PartitionProgress, Progress, RefusedPartition, ReplicatePartition, ToFollower, ToLeader,
};
use millrace_wire::{BrokerId, LeaderEpoch, Offset, PartitionId, batch};

use super::disk::needs_room;
use super::feed::MESSAGE_PARTITIONS;
use super::replicas::{Replica, Replicas, Role};
use super::trim::cleaned_offset;
use super::{Output, ReplicaLog, StreamId};

/// The bytes that one leader shard may have on their way to our disk. Credit returns as they become durable.
pub(super) const WINDOW_BYTES: u32 = 16 << 20;

const LOST: &str = "committed records are lost, since no replica that had them could be elected";

pub(super) struct Source {
    /// The leader's broker and shard.
    target: (BrokerId, u16),
    partitions: BTreeSet<PartitionId>,
    to_follow: BTreeSet<PartitionId>,
    to_report: BTreeSet<PartitionId>,
    credit_due: u32,
    /// Batches came while the disk was full.
    pub has_dropped: bool,
}

pub(super) struct Following {
    stream: StreamId,
    /// Batches that are not yet durable: where each message's ended, and its bytes.
    in_window: VecDeque<(Offset, u32)>,
    leader_start: Offset,
    leader_high_watermark: Offset,
}

impl Following {
    /// The leader's marks hold here as far as the batches below them are stored. An idle leader does not repeat them.
    fn keep_in_step(&self, log: &mut impl ReplicaLog) {
        log.set_high_watermark(self.leader_high_watermark.min(log.durable_offset()).max(log.high_watermark()));
        let start = self.leader_start.min(log.high_watermark());
        if start > log.start_offset() {
            log.advance_start(start);
        }
    }
}

impl Source {
    pub fn is_unused(&self) -> bool {
        self.partitions.is_empty()
    }

    fn refund(&mut self, bytes: u32) {
        self.credit_due = self.credit_due.saturating_add(bytes);
    }
}

impl<L: ReplicaLog> Replicas<L> {
    pub fn handle_from_leader(&mut self, stream: StreamId, message: ToFollower, mut payload: Bytes) {
        let Some((leader, _)) = self.sources.get(&stream).map(|source| source.target) else { return };
        let outcome = match message {
            ToFollower::Refuse(refuse) => refuse.partitions.into_iter().try_for_each(|end| self.cut_back(stream, end)),
            ToFollower::Replicate(replicate) => replicate.partitions.into_iter().try_for_each(|part| {
                if part.length as usize > payload.len() {
                    return Err("a message is shorter than its batches".to_owned());
                }
                self.replicate(stream, part, payload.split_to(part.length as usize))
            }),
        };
        if let Err(cause) = outcome {
            tracing::warn!("reconnecting to the leader, broker {leader}: {cause}");
            self.outputs.push_back(Output::Close(stream));
            self.redial_source(stream);
        }
    }

    /// The next message for a leader.
    pub fn poll_to_leader(&mut self, stream: StreamId) -> Option<ToLeader> {
        let source = self.sources.get_mut(&stream)?;
        let take = |queue: &mut BTreeSet<PartitionId>| {
            let ids = std::iter::from_fn(|| queue.pop_first()).take(MESSAGE_PARTITIONS);
            ids.filter_map(|id| Some((id, self.replicas.get(&id)?))).collect::<Vec<_>>()
        };
        if !source.to_follow.is_empty() {
            let partitions = take(&mut source.to_follow).into_iter().map(|(partition, replica)| FollowPartition {
                partition,
                leader_epoch: replica.state.leader_epoch,
                last_epoch: replica.log.last_epoch(),
                end_offset: replica.log.end_offset(),
                durable_offset: replica.log.durable_offset(),
                start_offset: replica.log.durable_start_offset(),
                cleaned_offset: cleaned_offset(&replica.log),
            });
            return Some(Follow { broker_epoch: self.broker_epoch, partitions: partitions.collect() }.into());
        }
        if source.to_report.is_empty() && source.credit_due == 0 {
            return None;
        }
        let partitions = take(&mut source.to_report).into_iter().map(|(partition, replica)| PartitionProgress {
            partition,
            leader_epoch: replica.state.leader_epoch,
            durable_offset: replica.log.durable_offset(),
            start_offset: replica.log.durable_start_offset(),
            cleaned_offset: cleaned_offset(&replica.log),
        });
        Some(Progress { credit_bytes: std::mem::take(&mut source.credit_due), partitions: partitions.collect() }.into())
    }

    pub(super) fn start_following(&mut self, id: PartitionId) {
        let Some(target) = self.leader_shard(id) else { return };
        let existing = self.sources.iter().find(|(_, source)| source.target == target).map(|(&stream, _)| stream);
        let stream = existing.unwrap_or_else(|| self.dial(target, false));
        if let (Some(source), Some(replica)) = (self.sources.get_mut(&stream), self.replicas.get_mut(&id)) {
            let (leader_start, leader_high_watermark) = (Offset(0), Offset(0));
            replica.role =
                Role::Follower(Following { stream, in_window: VecDeque::new(), leader_start, leader_high_watermark });
            source.partitions.insert(id);
            source.to_follow.insert(id);
            self.outputs.push_back(Output::Wake(stream));
        }
    }

    pub(super) fn stop_following(&mut self, id: PartitionId, following: Following) {
        if let Some(source) = self.sources.get_mut(&following.stream) {
            for set in [&mut source.partitions, &mut source.to_follow, &mut source.to_report] {
                set.remove(&id);
            }
            following.in_window.iter().for_each(|&(_, bytes)| source.refund(bytes));
            self.outputs.push_back(Output::Wake(following.stream));
        }
    }

    /// Whether the leader has left, or has come back with another shard count.
    pub(super) fn source_has_moved(&self, id: PartitionId) -> bool {
        let Some(Replica { role: Role::Follower(following), .. }) = self.replicas.get(&id) else { return false };
        self.sources.get(&following.stream).map(|source| source.target) != self.leader_shard(id)
    }

    pub(super) fn report_progress(&mut self, id: PartitionId) {
        if let Some(Replica { log, role: Role::Follower(following), .. }) = self.replicas.get_mut(&id)
            && let Some(source) = self.sources.get_mut(&following.stream)
        {
            while let Some((_, bytes)) = following.in_window.pop_front_if(|(end, _)| *end <= log.durable_offset()) {
                source.refund(bytes);
            }
            following.keep_in_step(log);
            source.to_report.insert(id);
            self.outputs.push_back(Output::Wake(following.stream));
        }
    }

    pub(super) fn redial_source(&mut self, stream: StreamId) {
        let Some(source) = self.sources.remove(&stream).filter(|source| !source.is_unused()) else { return };
        self.dial(source.target, true);
        for id in source.partitions {
            self.leave_role(id);
            self.take_role(id);
        }
    }

    pub(super) fn close_unused_sources(&mut self) {
        let unused = self.sources.extract_if(.., |_, source| source.is_unused());
        self.outputs.extend(unused.map(|(stream, _)| Output::Close(stream)));
    }

    fn leader_shard(&self, id: PartitionId) -> Option<(BrokerId, u16)> {
        let state = &self.replicas.get(&id)?.state;
        Some((state.leader, state.placement.shard(*self.brokers.get(&state.leader)?)))
    }

    fn dial(&mut self, target @ (broker, shard): (BrokerId, u16), again: bool) -> StreamId {
        let stream = self.next_stream();
        let source = Source {
            target,
            partitions: BTreeSet::new(),
            to_follow: BTreeSet::new(),
            to_report: BTreeSet::new(),
            credit_due: WINDOW_BYTES,
            has_dropped: false,
        };
        self.sources.insert(stream, source);
        self.outputs.push_back(Output::Dial { stream, broker, shard, again });
        stream
    }

    /// The replica, unless a message for it on this stream is left over from an earlier epoch.
    fn addressed(&mut self, stream: StreamId, id: PartitionId, epoch: LeaderEpoch) -> Option<&mut Replica<L>> {
        self.replicas.get_mut(&id).filter(|replica| {
            replica.state.leader_epoch == epoch
                && matches!(&replica.role, Role::Follower(following) if following.stream == stream)
        })
    }

    fn replicate(&mut self, stream: StreamId, part: ReplicatePartition, mut batches: Bytes) -> Result<(), String> {
        let has_no_room = |replica: &Replica<L>| self.disk_full && needs_room(&replica.topic);
        if part.length > 0 && self.replicas.get(&part.partition).is_some_and(has_no_room) {
            self.sources.entry(stream).and_modify(|source| {
                source.refund(part.length);
                source.has_dropped = true;
            });
            self.outputs.push_back(Output::Wake(stream));
            return self.replicate(stream, ReplicatePartition { length: 0, ..part }, Bytes::new());
        }
        let Some(replica) = self.addressed(stream, part.partition, part.leader_epoch) else {
            self.sources.entry(stream).and_modify(|source| source.refund(part.length));
            self.outputs.push_back(Output::Wake(stream));
            return Ok(());
        };
        let wanted = replica.log.end_offset();
        if part.length > 0 && part.from_offset != wanted {
            return Err(format!("{} ends at {wanted}, and was sent what follows {}", replica.name(), part.from_offset));
        }
        while !batches.is_empty() {
            let end = replica.log.end_offset();
            let header = batch::verify(&batches).map_err(|error| format!("{} at {end}: {error}", replica.name()))?;
            // A log that began afresh may have begun inside a batch.
            let is_first = replica.log.last_epoch() == LeaderEpoch::NONE;
            if header.base_offset < if is_first { Offset(0) } else { end }
                || header.next_offset() <= end
                || !(replica.log.last_epoch()..=part.leader_epoch).contains(&header.leader_epoch)
            {
                let (name, offset, epoch) = (replica.name(), header.base_offset, header.leader_epoch);
                return Err(format!("{name} ends at {end}, and cannot take offset {offset} of epoch {epoch}"));
            }
            replica.log.append(batches.split_to(header.size));
        }
        if let Replica { log, role: Role::Follower(following), .. } = replica {
            following.in_window.extend((part.length > 0).then(|| (log.end_offset(), part.length)));
            log.set_cleaned_everywhere(part.cleaned_everywhere);
            (following.leader_start, following.leader_high_watermark) = (part.start_offset, part.high_watermark);
            following.keep_in_step(log);
        }
        self.appended_bytes += u64::from(part.length);
        Ok(())
    }

    /// Cuts the log where it leaves the leader's, then follows again, which may show that more must go.
    fn cut_back(&mut self, stream: StreamId, leader: RefusedPartition) -> Result<(), String> {
        let Some(replica) = self.addressed(stream, leader.partition, leader.leader_epoch) else { return Ok(()) };
        let (name, start, end) = (replica.name(), replica.log.start_offset(), replica.log.end_offset());
        let cut = leader.end_offset.min(replica.log.end_of_epoch(leader.last_epoch).1);
        // With nothing left in common, even the epochs of deleted batches must go.
        if cut < leader.start_offset || (cut <= start && start > Offset(0)) {
            let offset = cut.max(leader.start_offset).max(Offset(0));
            if offset < replica.log.high_watermark() {
                tracing::error!("{name}: {LOST}, so the log starts afresh at {offset}");
            } else {
                tracing::info!("{name}: starting afresh at {offset}, since the leader has nothing that comes before");
            }
            replica.truncating = true;
            replica.log.restart_at(offset);
            self.leave_role(leader.partition);
            return Ok(());
        }
        let cut = cut.max(start);
        if cut >= end {
            return Err(format!("{name} was refused, yet it agrees with the leader up to its end at {end}"));
        }
        let cause = format!("{name}: truncating from {end} to {cut}, to follow leader epoch {}", leader.leader_epoch);
        if cut < replica.log.high_watermark() {
            tracing::error!("{cause}: {LOST}");
        } else {
            tracing::info!("{cause}");
        }
        replica.truncating = true;
        replica.log.truncate(cut);
        self.leave_role(leader.partition);
        Ok(())
    }
}
