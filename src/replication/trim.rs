//! Removing old records in step: the leader decides where the log starts, and how far every replica has compacted.

use std::time::Instant;

use millrace_wire::peer::RefusedPartition;
use millrace_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId};

use super::replicas::{Replica, Replicas, Role};
use super::{Output, ReplicaLog};

impl<L: ReplicaLog> Replicas<L> {
    /// Applies `retention.ms` and `retention.bytes` to the partitions that this shard leads.
    pub fn handle_retention(&mut self, clock_ms: i64, now: Instant) {
        // Without a lease the settings that are known here may no longer hold.
        if !self.has_lease(now) {
            return;
        }
        let expiring =
            |replica: &Replica<L>| replica.settings.cleanup.delete && matches!(replica.role, Role::Leader(_));
        for id in self.partitions_where(expiring) {
            // Or a transaction could commit with its first records gone.
            let log = &self.replicas[&id].log;
            self.trim(id, log.expired_below(clock_ms).min(log.last_stable_offset()));
        }
    }

    /// Deletes the records below `offset`, or all committed ones for `NONE`. It is done once `low_watermark` reaches
    /// the offset that this returns.
    pub fn handle_delete_records(
        &mut self,
        id: PartitionId,
        offset: Offset,
        now: Instant,
    ) -> Result<Offset, ErrorCode> {
        let high_watermark = self.led_log(id, LeaderEpoch::NONE)?.high_watermark();
        if !self.replicas[&id].settings.cleanup.delete {
            return Err(ErrorCode::POLICY_VIOLATION);
        }
        if offset == Offset::NONE || offset > high_watermark {
            self.check_watermark_is_current(id, now).map_err(|_| ErrorCode::LEADER_NOT_AVAILABLE)?;
        }
        let offset = if offset == Offset::NONE { high_watermark } else { offset };
        if !(Offset(0)..=high_watermark).contains(&offset) {
            return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
        }
        self.trim(id, offset);
        Ok(offset)
    }

    /// No replica in sync would serve a record below this, even after a crash.
    pub fn low_watermark(&self, id: PartitionId) -> Result<Offset, ErrorCode> {
        match self.replicas.get(&id) {
            Some(Replica { role: Role::Leader(leadership), .. }) => Ok(leadership.low_watermark),
            _ => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
        }
    }

    fn trim(&mut self, id: PartitionId, offset: Offset) {
        let Some(Replica { state, log, role: Role::Leader(leadership), .. }) = self.replicas.get_mut(&id) else {
            return;
        };
        let start = offset.min(log.high_watermark());
        if start <= log.start_offset() {
            return;
        }
        log.advance_start(start);
        for follower in &mut leadership.followers {
            if let Some(overtaken) = follower.subscription.take_if(|sent| sent.cursor < start)
                && let Some(feed) = self.feeds.get_mut(&overtaken.stream)
            {
                follower.durable = None;
                feed.refuse(RefusedPartition {
                    partition: id,
                    leader_epoch: state.leader_epoch,
                    last_epoch: LeaderEpoch::NONE,
                    end_offset: start,
                    start_offset: start,
                });
                self.outputs.push_back(Output::Wake(overtaken.stream));
            }
        }
        self.offer(id);
    }
}

/// How far a replica is known to hold no record that a later one with its key has superseded.
pub(super) fn cleaned_offset(log: &impl ReplicaLog) -> Offset {
    log.cleaned_offset().max(log.durable_start_offset())
}
