//! Keeps a consumer's cursors in step with its member's news. Nothing changes except while the caller polls, so a
//! position never covers a record that the caller has not come back from.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use millrace_wire::{PartitionId, TopicId};

use super::cursor::Cursor;
use super::placement::Placement;
use super::{Consumer, Rebalance};
use crate::cluster::{Cluster, Coordinator};
use crate::group::{CommitOrder, Link, News, Order, Progress};
use crate::{Commit, Error, GroupConfig, GroupMetadata, Isolation, Partitions, TopicPartition};

pub(super) struct Membership {
    pub config: GroupConfig,
    pub link: Link,
    pub placement: Placement,
    pub is_subscribed: bool,
    /// The generation under which the cursors are ours. The member may be further on, with other partitions.
    pub joined: Option<GroupMetadata>,
    /// How many times the member has reported a loss.
    life: u64,
    /// For the caller.
    changes: VecDeque<Result<Rebalance, Error>>,
    /// The caller has been told that these are revoked, and its next poll lets them go.
    releasing: Option<Partitions>,
    /// A rebalance has ended, and the caller has not been told.
    is_assigned: bool,
    committed_at: Instant,
}

impl Membership {
    pub fn new(cluster: Arc<Cluster>, config: GroupConfig, isolation: Isolation) -> Result<Self, Error> {
        Ok(Self {
            link: Link::open(&cluster, config.clone())?,
            placement: Placement::new(Coordinator::of_group(cluster, &config.id), config.offset_reset, isolation),
            config,
            is_subscribed: false,
            joined: None,
            life: 0,
            changes: VecDeque::new(),
            releasing: None,
            is_assigned: false,
            committed_at: Instant::now(),
        })
    }

    pub fn commit(&self, progress: Progress) -> Commit {
        if progress.is_empty() {
            return Commit::ready(Ok(()));
        }
        let (order, commit) = CommitOrder::new(progress);
        self.link.send(Order::Commit { life: self.life, order });
        commit
    }
}

impl Consumer {
    /// Takes in the news that has come, up to the first that the caller must hear. It runs before every record.
    pub(super) fn follow_group(&mut self) -> Option<Result<Rebalance, Error>> {
        loop {
            let membership = self.membership.as_mut()?;
            if let Some(change) = membership.changes.pop_front() {
                return Some(change);
            }
            match membership.releasing.take() {
                Some(released) => self.release(&released),
                None => {
                    let news = membership.link.news.try_recv().ok()?;
                    self.handle_news(news);
                }
            }
        }
    }

    /// Tells whether anything has happened, and otherwise arranges to be woken when it does.
    pub(super) fn poll_group(&mut self, context: &mut Context<'_>) -> bool {
        let Some(membership) = &mut self.membership else { return false };
        if let Poll::Ready(Some(news)) = membership.link.news.poll_recv(context) {
            self.handle_news(news);
        } else if let Some(placed) = membership.placement.poll_placed(context) {
            self.adopt(placed);
        } else if membership.placement.poll_resets(context, &mut self.cursors) {
            self.is_routed = false;
        } else {
            return false;
        }
        true
    }

    /// The positions of the partitions that pass the filter.
    pub(super) fn progress(&self, filter: impl Fn(&TopicPartition) -> bool) -> Progress {
        let entry = |(id, cursor): (&PartitionId, &Cursor)| {
            let at = Some(TopicPartition::new(cursor.topic.clone(), id.index)).filter(&filter)?;
            Some((at, (id.topic, cursor.progress()?)))
        };
        self.cursors.iter().filter_map(entry).collect()
    }

    /// The partitions stay ours until a rebalance says otherwise, so a namesake of the topic is read from its own start.
    pub(super) fn lose_topic(&mut self, topic: TopicId) {
        let gone = self.cursors.extract_if(.., |id, _| id.topic == topic);
        let gone: Partitions = gone.map(|(id, cursor)| TopicPartition::new(cursor.topic, id.index)).collect();
        if let Some(membership) = self.membership.as_mut().filter(|_| !gone.is_empty()) {
            membership.placement.add(gone.clone());
            membership.changes.push_back(Ok(Rebalance::Lost(gone)));
        }
    }

    fn handle_news(&mut self, news: News) {
        let held = if matches!(news, News::Revoked(_) | News::Lost) { self.assignment() } else { Partitions::new() };
        let Some(membership) = &mut self.membership else { return };
        match news {
            News::Nudge => {
                membership.link.send(Order::Polled);
                if membership.config.auto_commit.is_some_and(|interval| membership.committed_at.elapsed() >= interval) {
                    membership.committed_at = Instant::now();
                    drop(self.commit());
                }
            }
            News::Joined(member) => membership.joined = Some(GroupMetadata(member)),
            News::Assigned(added) => {
                membership.is_assigned = true;
                membership.placement.add(added);
            }
            News::Revoked(revoked) => {
                // Another rebalance has begun, and a look-up for the last must not seem to end it.
                membership.is_assigned = false;
                membership.placement.remove(&revoked);
                let revoked = &revoked & &held;
                membership.changes.extend((!revoked.is_empty()).then(|| Ok(Rebalance::Revoked(revoked.clone()))));
                membership.releasing = Some(revoked);
            }
            News::Lost => {
                (membership.life, membership.is_assigned, membership.joined) = (membership.life + 1, false, None);
                if membership.is_subscribed {
                    membership.placement.clear();
                    membership.changes.extend((!held.is_empty()).then_some(Ok(Rebalance::Lost(held))));
                    self.cursors.clear();
                    self.is_routed = false;
                }
            }
            News::Failed(error) => {
                membership.is_subscribed = false;
                membership.changes.push_back(Err(error));
            }
        }
    }

    fn release(&mut self, released: &Partitions) {
        let Some(membership) = &self.membership else { return };
        if membership.config.auto_commit.is_some() {
            drop(membership.commit(self.progress(|it| released.contains(it))));
        }
        membership.link.send(Order::Release { life: membership.life });
        self.cursors.retain(|id, cursor| !released.contains(&TopicPartition::new(cursor.topic.clone(), id.index)));
        self.is_routed = false;
    }

    fn adopt(&mut self, placed: Vec<(PartitionId, Cursor)>) {
        let mut added = Partitions::new();
        for (id, cursor) in placed {
            if let Some(deleted) = self.topic_ids.insert(cursor.topic.clone(), id.topic).filter(|old| *old != id.topic)
            {
                self.lose_topic(deleted);
            }
            added.insert(TopicPartition::new(cursor.topic.clone(), id.index));
            self.cursors.insert(id, cursor);
        }
        self.is_routed = false;
        if let Some(membership) = &mut self.membership
            && (std::mem::take(&mut membership.is_assigned) || !added.is_empty())
        {
            membership.changes.push_back(Ok(Rebalance::Assigned(added)));
        }
    }
}
