//! The calls of a consumer that has a group.

use tokio::time::timeout;

use super::membership::Membership;
use super::{Consumer, Rebalance};
use crate::group::{Order, Progress, Topics, check_offsets};
use crate::{Commit, Error, ErrorCode, GroupMetadata, Offsets, Partitions};

impl Consumer {
    /// Joins the group and reads a share of these topics, in place of any earlier ones. They need not exist yet.
    pub fn subscribe(&mut self, topics: impl IntoIterator<Item = impl Into<String>>) -> Result<(), Error> {
        self.join(Topics::named(topics.into_iter().map(Into::into).collect())?)
    }

    /// As `subscribe`, to every topic whose whole name matches a regular expression, now or later.
    pub fn subscribe_matching(&mut self, pattern: &str) -> Result<(), Error> {
        self.join(Topics::matching(pattern)?)
    }

    /// The callback runs within `recv`, the stream and `close`. It may commit, pause, resume and `seek_to_offset`.
    pub fn on_rebalance(&mut self, callback: impl FnMut(&mut Self, &Rebalance) + Send + Sync + 'static) {
        self.on_rebalance = Some(Box::new(callback));
    }

    /// Commits the position of every assigned partition, which is after the last record handed out.
    pub fn commit(&self) -> Commit {
        self.commit_with(Ok(self.progress(|_| true)))
    }

    /// Commits for assigned partitions. Each offset is that of the next record to read.
    pub fn commit_offsets(&self, offsets: Offsets) -> Commit {
        let entry = |(at, committed): (crate::TopicPartition, _)| match self
            .id_of(&at.topic, at.partition)
            .filter(|id| self.cursors.contains_key(id))
        {
            Some(id) => Ok((at, (id.topic, committed))),
            None => Err(Error::Invalid(format!("cannot commit for {at}, which is not assigned"))),
        };
        self.commit_with(check_offsets(&offsets).and_then(|()| offsets.into_iter().map(entry).collect()))
    }

    /// For `Producer::send_offsets`. It changes only while the consumer is polled, and fails while that has no place
    /// in the group that it subscribes through.
    pub fn group_metadata(&self) -> Result<GroupMetadata, Error> {
        let Membership { joined, config, link, is_subscribed, .. } = self.member()?;
        if !is_subscribed && !link.news.is_closed() {
            return Ok(GroupMetadata::outside(&config.id));
        }
        let absent = || ErrorCode::ILLEGAL_GENERATION.because(format!("this consumer is not in group {:?}", config.id));
        joined.clone().ok_or_else(|| absent().into())
    }

    /// Moves every assigned partition to the group's offset, as after an abort, or else by `offset_reset`.
    pub async fn seek_to_committed(&mut self) -> Result<(), Error> {
        let commits = self.committed(&self.assignment()).await?;
        let placement = &mut self.membership.as_mut().ok_or_else(no_group)?.placement;
        for (id, cursor) in &mut self.cursors {
            let (at, is_paused) = (crate::TopicPartition::new(cursor.topic.clone(), id.index), cursor.is_paused);
            *cursor = placement.cursor(at, &commits);
            cursor.is_paused = is_paused;
        }
        self.is_routed = false;
        Ok(())
    }

    /// The group's offsets for those of these partitions that have one. It waits for transactions that have sent any.
    pub async fn committed(&self, partitions: &Partitions) -> Result<Offsets, Error> {
        self.member()?.placement.coordinator.committed(Some(partitions), true).await
    }

    /// Commits if commits are automatic, and leaves the group. A consumer that is only dropped does neither, and the
    /// group waits for its session timeout. So it does for a static member.
    pub async fn close(mut self) -> Result<(), Error> {
        let held = self.assignment();
        if self.is_subscribed() && !held.is_empty() {
            self.call_back(&Rebalance::Revoked(held));
        }
        let is_automatic = self.member().is_ok_and(|membership| membership.config.auto_commit.is_some());
        let commit = if is_automatic { self.commit() } else { Commit::ready(Ok(())) };
        let Some(Membership { link, config, .. }) = &mut self.membership else { return Ok(()) };
        link.send(Order::Leave);
        let left = async {
            while link.news.recv().await.is_some() {}
            commit.await
        };
        let left = timeout(self.cluster.call_timeout(), left).await;
        left.unwrap_or_else(|_| Err(Error::TimedOut(format!("cannot leave group {:?}", config.id))))
    }

    pub(super) fn call_back(&mut self, change: &Rebalance) {
        if let Some(mut callback) = self.on_rebalance.take() {
            callback(self, change);
            self.on_rebalance.get_or_insert(callback);
        }
    }

    pub(super) fn is_subscribed(&self) -> bool {
        self.membership.as_ref().is_some_and(|membership| membership.is_subscribed)
    }

    pub(super) fn check_unsubscribed(&self) -> Result<(), Error> {
        if self.is_subscribed() { Err(both_ways()) } else { Ok(()) }
    }

    fn join(&mut self, topics: Topics) -> Result<(), Error> {
        if !self.is_subscribed() && !self.cursors.is_empty() {
            return Err(both_ways());
        }
        let membership = self.membership.as_mut().ok_or_else(no_group)?;
        if membership.link.news.is_closed() {
            return Err(Error::Invalid("this consumer's membership has ended with an error: make a new one".into()));
        }
        membership.is_subscribed = true;
        membership.link.send(Order::Subscribe(topics));
        Ok(())
    }

    fn commit_with(&self, progress: Result<Progress, Error>) -> Commit {
        let commit = self.member().and_then(|membership| Ok(membership.commit(progress?)));
        commit.unwrap_or_else(|error| Commit::ready(Err(error)))
    }

    fn member(&self) -> Result<&Membership, Error> {
        self.membership.as_ref().ok_or_else(no_group)
    }
}

fn no_group() -> Error {
    Error::Invalid("this consumer has no group: set ConsumerConfig::group".into())
}

fn both_ways() -> Error {
    Error::Invalid("a consumer can subscribe or be assigned partitions, but not both".into())
}
