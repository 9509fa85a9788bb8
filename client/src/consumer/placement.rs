//! Finds where a group is to read: at its commits, or else by its rule for resets.
//!
//! The look-ups are tasks, so that the partitions that have a position are read, and rebalances go on, meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use millrace_wire::{Offset, PartitionId, TopicId};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::cursor::{Cursor, State};
use super::source::Cursors;
use crate::cluster::Coordinator;
use crate::{Error, Isolation, OffsetReset, Offsets, Partitions, Position, TopicPartition};

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// The topics that exist with how many partitions each has, and the commits for them.
type Found = (BTreeMap<Arc<str>, (TopicId, usize)>, Offsets);

pub(super) struct Placement {
    pub coordinator: Arc<Coordinator>,
    reset: OffsetReset,
    isolation: Isolation,
    /// Ours, but without a cursor yet.
    unplaced: Partitions,
    /// At most one, begun after all of `unplaced` became ours. An earlier one might miss a last commit.
    look_up: JoinSet<Result<Found, Error>>,
    /// `NONE` is an offset that could not be found.
    resets: JoinSet<Vec<(PartitionId, Offset)>>,
    is_reset_needed: bool,
}

impl Placement {
    pub fn new(coordinator: Coordinator, reset: OffsetReset, isolation: Isolation) -> Self {
        let (coordinator, look_up, resets) = (Arc::new(coordinator), JoinSet::new(), JoinSet::new());
        Self { coordinator, reset, isolation, unplaced: Partitions::new(), look_up, resets, is_reset_needed: false }
    }

    pub fn add(&mut self, partitions: Partitions) {
        self.unplaced.extend(partitions);
        self.look_up_after(Duration::ZERO);
    }

    pub fn remove(&mut self, partitions: &Partitions) {
        self.unplaced.retain(|it| !partitions.contains(it));
    }

    pub fn clear(&mut self) {
        (self.unplaced, self.look_up) = (Partitions::new(), JoinSet::new());
    }

    /// Cursors for the partitions whose commits have been found.
    pub fn poll_placed(&mut self, context: &mut Context<'_>) -> Option<Vec<(PartitionId, Cursor)>> {
        let Poll::Ready(Some(Ok(found))) = self.look_up.poll_join_next(context) else { return None };
        let found = found.inspect_err(|error| tracing::warn!("still looking for the group's offsets: {error}"));
        let placed = found.ok().map(|found| self.place(&found));
        if placed.is_none() || !self.unplaced.is_empty() {
            self.look_up_after(RETRY_PAUSE);
            context.waker().wake_by_ref();
        }
        placed
    }

    /// Begins the resets that are needed and applies those that have ended. Tells whether there were any of the latter.
    pub fn poll_resets(&mut self, context: &mut Context<'_>, cursors: &mut Cursors) -> bool {
        if std::mem::take(&mut self.is_reset_needed) {
            self.begin_resets(cursors);
        }
        let Poll::Ready(Some(Ok(offsets))) = self.resets.poll_join_next(context) else { return false };
        for (id, offset) in offsets {
            match cursors.get_mut(&id).filter(|cursor| cursor.state == State::Resetting) {
                Some(cursor) if offset == Offset::NONE => self.ask_for_reset(cursor),
                Some(cursor) => cursor.jump(offset),
                None => {}
            }
        }
        true
    }

    /// Applies the rule for resets to a fault, and tells whether that took care of it.
    pub fn recover(&mut self, cursor: &mut Cursor, fault: &Error) -> bool {
        match fault {
            _ if self.reset == OffsetReset::None => return false,
            Error::OutOfRange { .. } => self.ask_for_reset(cursor),
            Error::Truncated { offset, .. } => {
                cursor.rewind(*offset);
                cursor.wake();
            }
            _ => return false,
        }
        tracing::warn!("the group's position has been moved: {fault}");
        true
    }

    fn place(&mut self, (topics, commits): &Found) -> Vec<(PartitionId, Cursor)> {
        let mut placed = Vec::new();
        for at in std::mem::take(&mut self.unplaced) {
            match topics.get(&at.topic).filter(|(_, size)| usize::try_from(at.partition).is_ok_and(|it| it < *size)) {
                Some(&(topic, _)) => {
                    placed.push((PartitionId { topic, index: at.partition }, self.cursor(at, commits)))
                }
                None => _ = self.unplaced.insert(at),
            }
        }
        placed
    }

    pub fn cursor(&mut self, at: TopicPartition, commits: &Offsets) -> Cursor {
        if let Some(committed) = commits.get(&at) {
            return Cursor::after(at.topic, at.partition, committed);
        }
        let mut cursor = Cursor::new(at.topic, at.partition, Offset::NONE);
        match self.reset {
            OffsetReset::None => {
                cursor.fault = Some(Error::NoOffset { topic: cursor.topic.to_string(), partition: at.partition })
            }
            _ => self.ask_for_reset(&mut cursor),
        }
        cursor
    }

    fn ask_for_reset(&mut self, cursor: &mut Cursor) {
        cursor.jump(Offset::NONE);
        (cursor.state, self.is_reset_needed) = (State::NeedsReset, true);
    }

    fn look_up_after(&mut self, pause: Duration) {
        let (coordinator, wanted) = (self.coordinator.clone(), self.unplaced.clone());
        self.look_up = JoinSet::new();
        self.look_up.spawn(async move {
            if !pause.is_zero() {
                sleep(pause).await;
            }
            look_up(&coordinator, &wanted).await
        });
    }

    /// One task for each topic and leader, so that a partition that is offline holds up no other.
    fn begin_resets(&mut self, cursors: &mut Cursors) {
        let (view, mut batches) = (self.coordinator.cluster.view(), BTreeMap::<_, (_, Vec<_>)>::new());
        for (id, cursor) in cursors.iter_mut().filter(|(_, cursor)| cursor.state == State::NeedsReset) {
            let Some(topic) = view.topic(&cursor.topic).filter(|topic| topic.id == id.topic) else { continue };
            let leader = topic.partitions.get(id.index as usize).map(|state| state.leader);
            batches.entry((id.topic, leader)).or_insert_with(|| (topic.clone(), Vec::new())).1.push(id.index);
            cursor.state = State::Resetting;
        }
        let position = if self.reset == OffsetReset::Earliest { Position::Start } else { Position::End };
        for (topic, indexes) in batches.into_values() {
            let (cluster, isolation) = (self.coordinator.cluster.clone(), self.isolation);
            self.resets.spawn(async move {
                let offsets = cluster.offsets(&topic, &indexes, position, isolation).await;
                if let Err(error) = &offsets {
                    tracing::warn!("still looking for where to read topic {:?}: {error}", topic.name);
                    sleep(RETRY_PAUSE).await;
                }
                let offsets = offsets.unwrap_or_else(|_| vec![Offset::NONE; indexes.len()]);
                indexes.into_iter().map(|index| PartitionId { topic: topic.id, index }).zip(offsets).collect()
            });
        }
    }
}

/// The topics come first. Had one been replaced after its commits were read, they would be applied to its namesake.
async fn look_up(coordinator: &Coordinator, wanted: &Partitions) -> Result<Found, Error> {
    let highest: BTreeMap<_, _> = wanted.iter().map(|it| (it.topic.clone(), it.partition as usize)).collect();
    let (view, mut topics) = (coordinator.cluster.view(), BTreeMap::new());
    for (name, highest) in highest {
        let topic = match view.topic(&name).filter(|topic| highest < topic.partitions.len()) {
            Some(known) => Ok(known.clone()),
            None => coordinator.cluster.follow(&name, false).await,
        };
        match topic {
            Ok(topic) => _ = topics.insert(name, (topic.id, topic.partitions.len())),
            Err(Error::Refused(_)) => {}
            Err(error) => return Err(error),
        }
    }
    let commits = if topics.is_empty() { Offsets::new() } else { coordinator.committed(Some(wanted), true).await? };
    Ok((topics, commits))
}
