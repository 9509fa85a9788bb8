//! The set of replicas, and the role that the controller has given each.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_wire::peer::IsrProposal;
use millrace_wire::{BrokerEpoch, BrokerId, ErrorCode, LeaderEpoch, Offset, PartitionId, PartitionState};
use rustc_hash::{FxHashMap, FxHashSet};

use super::feed::Feed;
use super::leadership::Leadership;
use super::sequence::RefusedSequences;
use super::source::{Following, Source};
use super::throttle::Allowance;
use super::trim::cleaned_offset;
use super::{Output, ReplicaLog, StreamId, TICK};
use crate::config::TopicSettings;

pub struct Replicas<L> {
    pub(super) me: BrokerId,
    pub(super) broker_epoch: BrokerEpoch,
    lease_until: Option<Instant>,
    max_lag_ticks: u32,
    /// The live brokers, and how many shards each has.
    pub(super) brokers: BTreeMap<BrokerId, u16>,
    /// Those of them that are shutting down.
    stopping: BTreeSet<BrokerId>,
    pub(super) replicas: FxHashMap<PartitionId, Replica<L>>,
    /// The led partitions that a tick visits. Idle ones are not among them.
    pub(super) unsettled: FxHashSet<PartitionId>,
    pub(super) feeds: BTreeMap<StreamId, Feed>,
    pub(super) sources: BTreeMap<StreamId, Source>,
    streams_opened: u64,
    pub(super) verifications_begun: u64,
    pub(super) refused: RefusedSequences,
    pub(super) allowance: Allowance,
    pub(super) appended_bytes: u64,
    pub(super) disk_full: bool,
    pub(super) outputs: VecDeque<Output>,
}

pub(super) struct Replica<L> {
    pub topic: Arc<str>,
    pub settings: TopicSettings,
    pub state: PartitionState,
    pub log: L,
    pub role: Role,
    /// `state` was given under the broker's current registration.
    active: bool,
    /// The log takes no appends, so the role in `state` waits.
    pub truncating: bool,
    /// The last leader epoch in which it took a role.
    pub served_epoch: LeaderEpoch,
}

pub(super) enum Role {
    Idle,
    Leader(Leadership),
    Follower(Following),
}

pub(super) fn min_isr(settings: &TopicSettings, state: &PartitionState) -> usize {
    settings.min_isr(state.replicas.len().saturating_sub(state.adding.len())).max(state.min_isr as usize)
}

impl<L: ReplicaLog> Replica<L> {
    fn configure(&mut self, settings: TopicSettings) {
        if std::mem::replace(&mut self.settings, settings) != settings {
            self.log.configure(settings);
        }
    }

    pub fn name(&self) -> String {
        format!("{}-{}", self.topic, self.state.index)
    }
}

impl<L: ReplicaLog> Replicas<L> {
    pub fn new(me: BrokerId, max_lag: Duration) -> Self {
        Self {
            me,
            broker_epoch: BrokerEpoch(0),
            lease_until: None,
            max_lag_ticks: max_lag.as_millis().div_ceil(TICK.as_millis()).clamp(1, u32::MAX.into()) as u32,
            brokers: BTreeMap::new(),
            stopping: BTreeSet::new(),
            replicas: FxHashMap::default(),
            unsettled: FxHashSet::default(),
            feeds: BTreeMap::new(),
            sources: BTreeMap::new(),
            streams_opened: 0,
            verifications_begun: 0,
            refused: RefusedSequences::default(),
            allowance: Allowance::default(),
            appended_bytes: 0,
            disk_full: false,
            outputs: VecDeque::new(),
        }
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.outputs.pop_front()
    }

    pub fn handle_registered(&mut self, broker_epoch: BrokerEpoch) {
        self.handle_resign();
        self.broker_epoch = broker_epoch;
    }

    pub fn handle_lease(&mut self, until: Instant) {
        self.lease_until = Some(until);
    }

    pub fn handle_resign(&mut self) {
        self.lease_until = None;
        for id in self.partitions_where(|replica| replica.active) {
            self.leave_role(id);
            self.replicas.entry(id).and_modify(|replica| replica.active = false);
        }
        let streams = std::mem::take(&mut self.feeds).into_keys().chain(std::mem::take(&mut self.sources).into_keys());
        self.outputs.extend(streams.map(Output::Close));
    }

    /// The live brokers, with their shard counts.
    pub fn handle_brokers(&mut self, brokers: BTreeMap<BrokerId, u16>) {
        if brokers == self.brokers {
            return;
        }
        self.brokers = brokers;
        for id in self.partitions_where(|replica| !matches!(replica.role, Role::Leader(_))) {
            if self.source_has_moved(id) {
                self.leave_role(id);
            }
            self.take_role(id);
        }
        for id in self.unsettled.clone() {
            self.review(id);
        }
    }

    /// These brokers are not proposed for an ISR: commits would wait for them until the controller had refused.
    pub fn handle_stopping(&mut self, brokers: BTreeSet<BrokerId>) {
        self.stopping = brokers;
    }

    /// The controller's word on one partition. `open` is called if this shard has no replica of it yet.
    pub fn handle_state(
        &mut self,
        id: PartitionId,
        topic: &Arc<str>,
        settings: TopicSettings,
        state: &PartitionState,
        open: impl FnOnce() -> L,
    ) {
        let replica = self.replicas.entry(id).or_insert_with(|| Replica {
            topic: topic.clone(),
            settings,
            state: state.clone(),
            log: open(),
            role: Role::Idle,
            active: false,
            truncating: false,
            served_epoch: LeaderEpoch::NONE,
        });
        if state.partition_epoch < replica.state.partition_epoch || state.leader_epoch < replica.state.leader_epoch {
            return;
        }
        let old = std::mem::replace(&mut replica.state, state.clone());
        replica.configure(settings);
        replica.active = true;
        if (old.leader, old.leader_epoch) != (state.leader, state.leader_epoch) {
            self.leave_role(id);
        } else if let Role::Leader(leadership) = &mut replica.role
            && state.partition_epoch > old.partition_epoch
        {
            leadership.track(self.me, &state.replicas);
            leadership.proposed = None;
            leadership.held_back = old.isr.iter().any(|broker| !state.isr.contains(broker));
            self.unsettled.insert(id);
            self.admit_parked(id);
        }
        self.take_role(id);
        self.review(id);
        self.handle_damaged(id);
    }

    /// A topic's settings, or the defaults under them, have changed.
    pub fn handle_settings(&mut self, id: PartitionId, settings: TopicSettings) {
        self.replicas.entry(id).and_modify(|replica| replica.configure(settings));
        self.review(id);
    }

    pub fn handle_isr_refused(&mut self, proposal: &IsrProposal) {
        if let Some(Replica { state, role: Role::Leader(leadership), .. }) = self.replicas.get_mut(&proposal.partition)
            && (state.leader_epoch, state.partition_epoch) == (proposal.leader_epoch, proposal.partition_epoch)
            && leadership.proposed.as_ref() == Some(&proposal.isr)
        {
            leadership.proposed = None;
            leadership.held_back = true;
            self.unsettled.insert(proposal.partition);
            self.review(proposal.partition);
            self.handle_damaged(proposal.partition);
        }
    }

    /// Forgets a replica whose files are about to be removed.
    pub fn handle_delete(&mut self, id: PartitionId) {
        self.leave_role(id);
        self.replicas.remove(&id);
    }

    /// The log's durable offset has advanced, or its durable start, or how far it is compacted.
    pub fn handle_durable(&mut self, id: PartitionId) {
        self.review(id);
        self.report_progress(id);
    }

    pub fn handle_truncated(&mut self, id: PartitionId) {
        self.replicas.entry(id).and_modify(|replica| replica.truncating = false);
        self.take_role(id);
        self.handle_damaged(id);
    }

    /// A stream's connection has failed or ended.
    pub fn handle_closed(&mut self, stream: StreamId) {
        self.drop_feed(stream);
        self.redial_source(stream);
    }

    pub fn wants_ticks(&self) -> bool {
        !self.unsettled.is_empty() || self.wants_allowance() || self.sources.values().any(Source::is_unused)
    }

    pub fn handle_tick(&mut self, now: Instant) {
        for id in std::mem::take(&mut self.unsettled) {
            let Some(Replica { state, log, role: Role::Leader(leadership), .. }) = self.replicas.get_mut(&id) else {
                continue;
            };
            leadership.held_back = false;
            leadership.count_lag(log.durable_offset());
            leadership.waiters.expire(id, log.durable_offset(), now, &mut self.refused, &mut self.outputs);
            if !leadership.is_settled(&state.isr, log.end_offset(), leadership.marks(log)) {
                self.unsettled.insert(id);
            }
            self.expire_parked(id, now);
            self.review(id);
            // A high watermark rides with the next batch. Only one that none has carried gets a message of its own.
            self.offer(id);
        }
        self.close_unused_sources();
    }

    /// The log of a partition that this shard leads, for reading below its high watermark.
    pub fn led_log(&self, id: PartitionId, believed: LeaderEpoch) -> Result<&L, ErrorCode> {
        let replica = self.replicas.get(&id).ok_or(ErrorCode::NOT_LEADER_OR_FOLLOWER)?;
        let current = replica.state.leader_epoch;
        match replica.role {
            _ if believed > current => Err(ErrorCode::UNKNOWN_LEADER_EPOCH),
            _ if believed < current && believed != LeaderEpoch::NONE => Err(ErrorCode::FENCED_LEADER_EPOCH),
            Role::Leader(_) => Ok(&replica.log),
            _ => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
        }
    }

    pub fn leader_epoch(&self, id: PartitionId) -> LeaderEpoch {
        self.replicas.get(&id).map_or(LeaderEpoch::NONE, |replica| replica.state.leader_epoch)
    }

    /// Whether no client can have seen a higher watermark than this leader's, here or on another broker.
    pub fn check_watermark_is_current(&self, id: PartitionId, now: Instant) -> Result<(), ErrorCode> {
        match self.replicas.get(&id) {
            Some(Replica { log, role: Role::Leader(leadership), .. }) if self.has_lease(now) => {
                (log.high_watermark() >= leadership.epoch_start).then_some(()).ok_or(ErrorCode::OFFSET_NOT_AVAILABLE)
            }
            _ => Err(ErrorCode::NOT_LEADER_OR_FOLLOWER),
        }
    }

    /// Every replica's log, and whether it leads.
    pub fn logs(&self) -> impl Iterator<Item = (PartitionId, &L, bool)> {
        self.replicas.iter().map(|(&id, replica)| (id, &replica.log, matches!(replica.role, Role::Leader(_))))
    }

    /// By leaders and followers alike.
    pub fn appended_bytes(&self) -> u64 {
        self.appended_bytes
    }

    pub(super) fn has_other_in_sync(&self, id: PartitionId) -> bool {
        self.replicas.get(&id).is_some_and(|replica| replica.state.isr.iter().any(|&broker| broker != self.me))
    }

    /// Without one, another broker may by now lead what this one thinks it does.
    pub fn has_lease(&self, now: Instant) -> bool {
        self.lease_until.is_some_and(|until| now < until)
    }

    pub(super) fn next_stream(&mut self) -> StreamId {
        self.streams_opened += 1;
        StreamId(self.streams_opened)
    }

    pub(super) fn partitions_where(&self, wanted: impl Fn(&Replica<L>) -> bool) -> Vec<PartitionId> {
        self.replicas.iter().filter(|(_, replica)| wanted(replica)).map(|(&id, _)| id).collect()
    }

    pub(super) fn leave_role(&mut self, id: PartitionId) {
        let Some(replica) = self.replicas.get_mut(&id) else { return };
        match std::mem::replace(&mut replica.role, Role::Idle) {
            Role::Idle => {}
            Role::Follower(following) => self.stop_following(id, following),
            Role::Leader(mut leadership) => {
                let refusal =
                    ErrorCode::NOT_LEADER_OR_FOLLOWER.because("the leader changed before the batch committed");
                leadership.waiters.fail_all(id, &refusal, &mut self.refused, &mut self.outputs);
                leadership.parked.into_batches().for_each(|append| self.handle_shed(&append, refusal.clone()));
                self.outputs.push_back(Output::Readable(id));
            }
        }
    }

    /// Gives an idle replica the role that its state names, if it can have it yet.
    pub(super) fn take_role(&mut self, id: PartitionId) {
        let Some(replica) = self.replicas.get_mut(&id) else { return };
        if !matches!(replica.role, Role::Idle) || !replica.active || replica.truncating {
            return;
        }
        if replica.log.is_damaged() && replica.may_discard(self.me) {
            tracing::warn!("{}: fetching the damaged part again from broker {}", replica.name(), replica.state.leader);
            replica.truncating = true;
            return replica.log.discard_damage();
        }
        replica.served_epoch = replica.state.leader_epoch;
        if replica.state.leader == self.me {
            replica.role = Role::Leader(Leadership::new(self.me, &replica.state, replica.log.end_offset()));
            replica.log.set_cleaned_everywhere(Offset(0));
            self.unsettled.insert(id);
            self.admit_parked(id);
            self.review(id);
        } else {
            self.start_following(id);
        }
    }

    /// Draws a leader's conclusions from its followers' progress and its own.
    pub(super) fn review(&mut self, id: PartitionId) {
        let Some(Replica { topic, settings, state, log, role: Role::Leader(leadership), .. }) =
            self.replicas.get_mut(&id)
        else {
            return;
        };
        let min_isr = min_isr(settings, state);

        let committed = leadership.committed(&state.isr, min_isr, log.durable_offset());
        if let Some(offset) = committed.filter(|&offset| offset > log.high_watermark()) {
            log.set_high_watermark(offset);
            self.outputs.push_back(Output::Readable(id));
            self.unsettled.insert(id);
        }
        leadership.waiters.complete(id, log.durable_offset(), log.high_watermark(), &mut self.outputs);
        if state.isr.len() < min_isr {
            leadership.waiters.fail_uncommittable(id, &mut self.refused, &mut self.outputs);
        }

        let starts = leadership.electable(&state.isr).map(|follower| follower.start);
        let low_watermark = starts.fold(log.durable_start_offset(), Offset::min);
        if std::mem::replace(&mut leadership.low_watermark, low_watermark) != low_watermark {
            self.outputs.push_back(Output::Readable(id));
        }
        let cleaned =
            leadership.followers.iter().map(|follower| follower.cleaned).fold(cleaned_offset(log), Offset::min);
        if cleaned != leadership.cleaned_everywhere {
            leadership.cleaned_everywhere = cleaned;
            log.set_cleaned_everywhere(cleaned);
            self.unsettled.insert(id);
        }

        let is_live = |broker| self.brokers.contains_key(&broker) && !self.stopping.contains(&broker);
        if let Some(isr) = leadership.better_isr(&state.isr, leadership.marks(log), self.max_lag_ticks, is_live) {
            tracing::debug!("{topic}-{}: proposing the ISR {isr:?} in place of {:?}", id.index, state.isr);
            leadership.proposed = Some(isr.clone());
            let (leader_epoch, partition_epoch) = (state.leader_epoch, state.partition_epoch);
            self.outputs.push_back(Output::ProposeIsr(IsrProposal {
                partition: id,
                leader_epoch,
                partition_epoch,
                isr,
            }));
        }
    }
}
