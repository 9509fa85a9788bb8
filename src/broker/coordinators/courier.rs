//! Takes calls to the leaders of partitions, until each has an outcome. [`Courier`] does no I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use millrace_wire::peer::{Call, MarkerCall};
use millrace_wire::{BrokerId, ErrorCode, LeaderEpoch, PartitionState, Refusal, Revision};

use super::delivery::target_of;
use crate::broker::metadata::Metadata;

const FIRST_PAUSE: Duration = Duration::from_millis(2);
/// Pauses double up to this. They then grow only to a tenth of the time spent, so that a short outage ends promptly.
const SHORT_PAUSE: Duration = Duration::from_millis(200);
const LAST_PAUSE: Duration = Duration::from_secs(5);
/// A marker that is refused for this long is complained of, but only one in each interval.
const PATIENCE: Duration = Duration::from_secs(5);
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(60);
/// Only a backstop: a broker answers each call, a broken connection fails it, and a new leader is tried at once.
const SILENCE: Duration = Duration::from_secs(10);

/// One try of a call. It is answered with `handle_reply`, or not at all.
#[derive(Clone, Debug)]
pub struct Dispatch {
    pub attempt: u64,
    pub broker: BrokerId,
    pub shard: u16,
    pub call: Call,
}

/// `K` tells the sender which call an outcome belongs to.
pub struct Courier<K> {
    /// By their latest attempts.
    errands: BTreeMap<u64, Errand<K>>,
    timers: BTreeSet<(Instant, u64)>,
    attempts: u64,
    revision: Revision,
    dispatches: VecDeque<Dispatch>,
    outcomes: VecDeque<(K, Result<(), Refusal>)>,
    complaint: Option<(MarkerCall, Refusal)>,
    complained_at: Option<Instant>,
}

struct Errand<K> {
    key: K,
    call: Call,
    deadline: Option<Instant>,
    /// Where the latest attempt went.
    leader: Option<(BrokerId, LeaderEpoch)>,
    /// When that leader was first tried.
    since: Instant,
    due: Instant,
    pause: Duration,
}

fn leader_of(state: &PartitionState, metadata: &Metadata) -> Option<(BrokerId, LeaderEpoch)> {
    metadata.brokers.contains_key(&state.leader).then_some((state.leader, state.leader_epoch))
}

/// A decided transaction must get its markers whatever is in the way, unless the partition has moved on.
fn is_final(call: &Call, code: ErrorCode) -> bool {
    match call {
        Call::Marker(_) => code == ErrorCode::INVALID_PRODUCER_EPOCH,
        _ => !code.is_retriable(),
    }
}

impl<K> Courier<K> {
    /// Attempts are numbered from after `attempts`, so that it need not be confused by replies to its predecessor.
    pub fn new(attempts: u64) -> Self {
        let (errands, timers, revision, dispatches, outcomes) = Default::default();
        Self { errands, timers, attempts, revision, dispatches, outcomes, complaint: None, complained_at: None }
    }

    /// Exactly one outcome follows. A call to a partition that does not exist is refused.
    pub fn send(&mut self, key: K, call: Call, deadline: Option<Instant>, metadata: &Metadata, now: Instant) {
        self.attempt(
            Errand { key, call, deadline, leader: None, since: now, due: now, pause: FIRST_PAUSE },
            metadata,
            now,
        );
    }

    fn attempt(&mut self, mut errand: Errand<K>, metadata: &Metadata, now: Instant) {
        let state = match target_of(&errand.call, metadata) {
            Ok(_) if errand.deadline.is_some_and(|deadline| deadline <= now) => {
                let cause = "the transaction's coordinator cannot be reached, or is busy";
                return self.outcomes.push_back((errand.key, Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause))));
            }
            Ok((_, state)) => state,
            Err(refusal) => return self.outcomes.push_back((errand.key, Err(refusal))),
        };
        self.attempts += 1;
        errand.leader = leader_of(state, metadata);
        if let Some((broker, leader_epoch)) = errand.leader {
            let (shard, mut call) = (state.placement.shard(metadata.brokers[&broker].shards), errand.call.clone());
            if let Call::Marker(marker) = &mut call {
                marker.leader_epoch = leader_epoch;
            }
            self.dispatches.push_back(Dispatch { attempt: self.attempts, broker, shard, call });
        }
        self.keep(self.attempts, errand, now + SILENCE);
    }

    fn keep(&mut self, attempt: u64, mut errand: Errand<K>, until: Instant) {
        errand.due = errand.deadline.map_or(until, |deadline| deadline.min(until));
        self.timers.insert((errand.due, attempt));
        self.errands.insert(attempt, errand);
    }

    fn take(&mut self, attempt: u64) -> Option<Errand<K>> {
        self.errands.remove(&attempt).inspect(|errand| _ = self.timers.remove(&(errand.due, attempt)))
    }

    pub fn handle_reply(&mut self, attempt: u64, outcome: Result<(), Refusal>, now: Instant) {
        let Some(mut errand) = self.take(attempt) else { return };
        match outcome {
            Err(refusal) if !is_final(&errand.call, refusal.code) => {
                tracing::debug!("repeating {:?}: {refusal}", errand.call);
                let spent = now.saturating_duration_since(errand.since);
                if let Call::Marker(marker) = &errand.call
                    && spent >= PATIENCE
                    && self.complained_at.is_none_or(|at| at + COMPLAINT_INTERVAL <= now)
                {
                    (self.complaint, self.complained_at) = (Some((*marker, refusal)), Some(now));
                }
                let pause = (spent / 10).clamp(errand.pause, LAST_PAUSE);
                errand.pause = SHORT_PAUSE.min(errand.pause * 2);
                self.keep(attempt, errand, now + pause);
            }
            outcome => self.outcomes.push_back((errand.key, outcome)),
        }
    }

    /// Due when the metadata has changed, and at `next_deadline`.
    pub fn advance(&mut self, metadata: &Metadata, now: Instant) {
        let mut due: Vec<_> = self.timers.iter().take_while(|(due, _)| *due <= now).map(|&(_, it)| it).collect();
        if std::mem::replace(&mut self.revision, metadata.revision) != metadata.revision {
            let has_moved = |errand: &Errand<K>| {
                !target_of(&errand.call, metadata).is_ok_and(|(_, state)| leader_of(state, metadata) == errand.leader)
            };
            for (&attempt, errand) in self.errands.iter_mut().filter(|(_, errand)| has_moved(errand)) {
                (errand.pause, errand.since) = (FIRST_PAUSE, now);
                due.push(attempt);
            }
        }
        for attempt in due {
            if let Some(errand) = self.take(attempt) {
                self.attempt(errand, metadata, now);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.first().map(|(due, _)| *due)
    }

    pub fn has_calls(&self) -> bool {
        !self.dispatches.is_empty()
    }

    pub fn poll_call(&mut self) -> Option<Dispatch> {
        self.dispatches.pop_front()
    }

    /// A marker that keeps being refused. It is still repeated.
    pub fn poll_complaint(&mut self) -> Option<(MarkerCall, Refusal)> {
        self.complaint.take()
    }

    pub fn poll_outcome(&mut self) -> Option<(K, Result<(), Refusal>)> {
        self.outcomes.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use millrace_wire::controller::BrokerAddresses;
    use millrace_wire::{PartitionId, TopicId, TopicState};

    use super::*;

    fn led_by(leaders: &[i32], revision: u64) -> Metadata {
        let state = |(index, &leader)| PartitionState {
            index,
            leader: BrokerId(leader),
            leader_epoch: LeaderEpoch(leader),
            ..Default::default()
        };
        let topic = TopicState { partitions: (0..).zip(leaders).map(state).collect(), ..Default::default() };
        Metadata {
            revision: Revision(revision),
            brokers: (0..3).map(|id| (BrokerId(id), BrokerAddresses::default())).collect(),
            topics: [(TopicId(1), Arc::new(topic))].into(),
            ..Default::default()
        }
    }

    fn marking(partitions: i32, metadata: &Metadata, now: Instant) -> Courier<i32> {
        let mut courier = Courier::new(0);
        for index in 0..partitions {
            let call = MarkerCall { partition: PartitionId { topic: TopicId(1), index }, ..Default::default() };
            courier.send(index, call.into(), None, metadata, now);
        }
        courier
    }

    fn calls(courier: &mut Courier<i32>) -> Vec<(u64, i32)> {
        std::iter::from_fn(|| courier.poll_call()).map(|it| (it.attempt, it.broker.0)).collect()
    }

    #[test]
    fn a_silent_broker_delays_no_other_and_its_successor_is_tried_at_once() {
        let now = Instant::now();
        let mut courier = marking(3, &led_by(&[0, 1, -1], 1), now);
        assert_eq!(calls(&mut courier), [(1, 0), (2, 1)]);
        courier.handle_reply(2, Ok(()), now);
        assert_eq!(courier.poll_outcome(), Some((1, Ok(()))));
        courier.advance(&led_by(&[0, 2, -1], 2), now);
        assert_eq!(calls(&mut courier), []);
        courier.advance(&led_by(&[2, 2, 1], 3), now);
        assert_eq!(calls(&mut courier), [(4, 2), (5, 1)]);
    }

    #[test]
    fn refusals_that_last_are_repeated_ever_more_slowly_and_complained_of_seldom() {
        let (start, metadata) = (Instant::now(), led_by(&[0, 0], 1));
        let (mut courier, mut now, mut complaints) = (marking(2, &metadata, start), start, Vec::new());
        let refuse = |courier: &mut Courier<i32>, now| {
            for (attempt, _) in calls(courier) {
                courier.handle_reply(attempt, Err(ErrorCode::NOT_ENOUGH_REPLICAS.because("")), now);
            }
            courier.next_deadline().unwrap() - now
        };
        let mut pause = Duration::ZERO;
        while now < start + 2 * COMPLAINT_INTERVAL {
            pause = refuse(&mut courier, now);
            assert!(pause <= SHORT_PAUSE.max((now - start) / 10));
            complaints.extend(courier.poll_complaint().map(|_| now - start));
            now += pause;
            courier.advance(&metadata, now);
        }
        assert_eq!(pause, LAST_PAUSE);
        assert!(complaints.len() == 2 && complaints[0] >= PATIENCE, "{complaints:?}");
        refuse(&mut courier, now);
        courier.advance(&led_by(&[1, 1], 2), now);
        assert_eq!(refuse(&mut courier, now), FIRST_PAUSE, "a new leader starts afresh");
    }

    #[test]
    fn a_marker_is_repeated_until_it_is_stored_or_its_topic_is_gone() {
        let (mut now, metadata) = (Instant::now(), led_by(&[0], 1));
        let mut courier = marking(1, &metadata, now);
        for code in [ErrorCode::NOT_ENOUGH_REPLICAS, ErrorCode::TRANSACTION_COORDINATOR_FENCED, ErrorCode(999)] {
            let [(attempt, 0)] = calls(&mut courier)[..] else { panic!("there is not one call") };
            courier.handle_reply(attempt, Err(code.because("")), now);
            assert!(courier.next_deadline() <= Some(now + SHORT_PAUSE) && courier.poll_outcome().is_none());
            now += SHORT_PAUSE;
            courier.advance(&metadata, now);
        }
        courier.advance(&Metadata { revision: Revision(2), ..Default::default() }, now);
        assert!(courier.poll_outcome().is_some() && courier.next_deadline().is_none());
    }
}
