//! A group's offsets, at its coordinator.

use millrace_wire::TopicId;
use millrace_wire::group::*;
use millrace_wire::txn::{Transactor, TxnOffsetCommitRequest, TxnOffsetCommitResponse};

use super::partitions::{self, Offsets, Partitions, Progress};
use crate::Error;
use crate::cluster::Coordinator;

/// Who commits offsets in a transaction. The group refuses a member that it has gone on without.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupMetadata(pub(crate) Membership);

impl GroupMetadata {
    /// For one who is not a member, and whom no rebalance can therefore fence.
    pub fn outside(group: impl Into<String>) -> Self {
        Self(Membership { group: group.into(), generation: NO_GENERATION, ..Default::default() })
    }

    pub fn group(&self) -> &str {
        &self.0.group
    }

    /// -1 for one who is not a member.
    pub fn generation(&self) -> i32 {
        self.0.generation
    }
}

impl Coordinator {
    /// The offsets that the group has for these partitions, or for all. With `require_stable` it waits for the end of
    /// any transaction that has sent offsets for them.
    pub async fn committed(&self, wanted: Option<&Partitions>, require_stable: bool) -> Result<Offsets, Error> {
        let topics = wanted.map(partitions::to_request).unwrap_or_default();
        let request =
            OffsetFetchRequest { group: self.key().into(), topics, all_topics: wanted.is_none(), require_stable };
        self.call(request, |response: OffsetFetchResponse| Ok(partitions::from_fetch(response.topics))).await
    }

    pub(super) async fn commit(&self, request: OffsetCommitRequest) -> Result<(), Error> {
        let OffsetCommitResponse { topics } = self.call(request, Ok).await?;
        partitions::check_codes(&topics, "commit")
    }

    /// Adds offsets to a producer's transaction.
    pub async fn stage(&self, producer: Transactor, member: &GroupMetadata, offsets: &Offsets) -> Result<(), Error> {
        let OffsetCommitRequest { member, topics } = commit_by_name(member, offsets)?;
        let check = |response: TxnOffsetCommitResponse| partitions::check_codes(&response.topics, "send");
        self.call(TxnOffsetCommitRequest { producer, member, topics }, check).await
    }
}

pub(super) fn commit_request(member: Membership, progress: &Progress) -> OffsetCommitRequest {
    OffsetCommitRequest { member, topics: partitions::to_commit(progress) }
}

/// For whichever topics have these names now.
pub(super) fn commit_by_name(member: &GroupMetadata, offsets: &Offsets) -> Result<OffsetCommitRequest, Error> {
    partitions::check_offsets(offsets)?;
    let progress = offsets.iter().map(|(at, committed)| (at.clone(), (TopicId::NONE, committed.clone()))).collect();
    Ok(commit_request(member.0.clone(), &progress))
}
