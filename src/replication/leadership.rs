//! One partition in one leader epoch: its followers' progress, its high watermark, and who belongs in its ISR.

use millrace_wire::peer::IsrMember;
use millrace_wire::{BrokerEpoch, BrokerId, Offset, PartitionState};

use super::produce::Waiters;
use super::verification::Parked;
use super::{ReplicaLog, StreamId};

#[derive(Debug)]
pub(super) struct Leadership {
    /// The end of the log when this epoch began. Anything before it may have been committed by an earlier leader.
    pub epoch_start: Offset,
    pub followers: Vec<Follower>,
    /// The one proposal that the controller may still commit.
    pub proposed: Option<Vec<IsrMember>>,
    /// The controller has just refused or removed someone, so asking again at once would be futile.
    pub held_back: bool,
    pub waiters: Waiters,
    pub parked: Parked,
    /// The lowest durable start of any replica that could be elected.
    pub low_watermark: Offset,
    /// Every assigned replica has compacted this far, so none could miss a tombstone or marker below it. It falls
    /// when a replica is added, or has lost its log.
    pub cleaned_everywhere: Offset,
}

/// What a leader tells its followers besides batches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Marks {
    pub high_watermark: Offset,
    pub start_offset: Offset,
    pub cleaned_everywhere: Offset,
}

#[derive(Debug)]
pub(super) struct Follower {
    pub broker: BrokerId,
    /// None until it has shown, in this epoch, that its log is a prefix of ours.
    pub durable: Option<Offset>,
    /// As it last reported them in this epoch, or 0.
    pub start: Offset,
    pub cleaned: Offset,
    pub subscription: Option<Subscription>,
    /// An offset that it has yet to reach, and for how many ticks. Ticks, so that our own pause blames nobody.
    behind: Option<(Offset, u32)>,
}

#[derive(Debug)]
pub(super) struct Subscription {
    pub stream: StreamId,
    pub broker_epoch: BrokerEpoch,
    /// The next offset to send.
    pub cursor: Offset,
    pub told: Option<Marks>,
    /// It is in one of its feed's queues, or its read from disk is under way.
    pub queued: bool,
}

impl Leadership {
    pub fn new(me: BrokerId, state: &PartitionState, epoch_start: Offset) -> Self {
        let mut leadership = Self {
            epoch_start,
            followers: Vec::new(),
            proposed: None,
            held_back: false,
            waiters: Waiters::default(),
            parked: Parked::default(),
            low_watermark: Offset(0),
            cleaned_everywhere: Offset(0),
        };
        leadership.track(me, &state.replicas);
        leadership
    }

    pub fn track(&mut self, me: BrokerId, replicas: &[BrokerId]) {
        self.followers.retain(|follower| replicas.contains(&follower.broker));
        for &broker in replicas {
            if broker != me && self.follower(broker).is_none() {
                let (start, cleaned) = (Offset(0), Offset(0));
                self.followers.push(Follower {
                    broker,
                    durable: None,
                    start,
                    cleaned,
                    subscription: None,
                    behind: None,
                });
            }
        }
    }

    pub fn follower(&mut self, broker: BrokerId) -> Option<&mut Follower> {
        self.followers.iter_mut().find(|follower| follower.broker == broker)
    }

    /// The offset that every replica which the controller could elect has stored, if enough of them are in sync.
    pub fn committed(&self, isr: &[BrokerId], min_isr: usize, own_durable: Offset) -> Option<Offset> {
        if isr.len() < min_isr {
            return None;
        }
        self.electable(isr).try_fold(own_durable, |least, follower| Some(least.min(follower.durable?)))
    }

    /// The followers that are in the ISR, or may be by now.
    pub fn electable(&self, isr: &[BrokerId]) -> impl Iterator<Item = &Follower> {
        let proposed = |broker| self.proposed.iter().flatten().any(|member| member.broker == broker);
        self.followers.iter().filter(move |follower| isr.contains(&follower.broker) || proposed(follower.broker))
    }

    pub fn marks(&self, log: &impl ReplicaLog) -> Marks {
        let (high_watermark, start_offset) = (log.high_watermark(), log.start_offset());
        Marks { high_watermark, start_offset, cleaned_everywhere: self.cleaned_everywhere }
    }

    /// Followers are measured against what we have stored ourselves, so that our slow disk evicts none of them.
    pub fn count_lag(&mut self, own_durable: Offset) {
        for follower in &mut self.followers {
            let reached = |offset| follower.durable.is_some_and(|durable| durable >= offset);
            follower.behind = match follower.behind {
                Some((target, ticks)) if !reached(target) => Some((target, ticks.saturating_add(1))),
                _ => (!reached(own_durable)).then_some((own_durable, 0)),
            };
        }
    }

    /// A different ISR, if followers lag or have caught up and no proposal is open.
    pub fn better_isr(
        &mut self,
        isr: &[BrokerId],
        marks: Marks,
        max_lag_ticks: u32,
        is_live: impl Fn(BrokerId) -> bool,
    ) -> Option<Vec<IsrMember>> {
        if self.proposed.is_some() || self.held_back {
            return None;
        }
        let needed = marks.high_watermark.max(self.epoch_start);
        let (mut leaving, mut joining) = (Vec::new(), Vec::new());
        for follower in &mut self.followers {
            let broker = follower.broker;
            let lags = follower.behind.is_some_and(|(_, ticks)| ticks >= max_lag_ticks);
            if isr.contains(&broker) {
                leaving.extend(lags.then_some(broker));
            } else if let Some(subscription) = &follower.subscription
                && follower.durable >= Some(needed)
                // Or its election would bring deleted records back.
                && follower.start >= marks.start_offset
                // A stalled follower is level with a high watermark that it has itself frozen.
                && !follower.behind.is_some_and(|(target, _)| lags && follower.durable < Some(target))
                && is_live(broker)
            {
                follower.behind = None;
                joining.push(IsrMember { broker, broker_epoch: subscription.broker_epoch });
            }
        }
        if leaving.is_empty() && joining.is_empty() {
            return None;
        }
        let staying = isr.iter().filter(|broker| !leaving.contains(broker));
        Some(staying.map(|&broker| IsrMember { broker, broker_epoch: BrokerEpoch(0) }).chain(joining).collect())
    }

    /// Whether nothing can become due with time alone.
    pub fn is_settled(&self, isr: &[BrokerId], end: Offset, marks: Marks) -> bool {
        let settled = |follower: &Follower| {
            let informed = follower.subscription.as_ref().is_none_or(|sent| sent.told == Some(marks));
            if isr.contains(&follower.broker) {
                informed && follower.durable >= Some(end)
            } else {
                follower.subscription.is_none()
            }
        };
        self.waiters.is_empty() && self.parked.is_empty() && !self.held_back && self.followers.iter().all(settled)
    }
}
