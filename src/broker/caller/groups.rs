//! The operations on groups and their offsets.

use std::rc::Rc;

use millrace_wire::client::Response;
use millrace_wire::group::*;
use millrace_wire::txn::{TRANSACTIONS_TOPIC, TxnOffsetCommitRequest, TxnOffsetCommitResponse};
use millrace_wire::{ErrorCode, Refusal};
use rustc_hash::FxHashSet;

use super::{Caller, Operation, Placed, Resource};
use crate::group::{Answer, Request};
use crate::runtime;

enum Outlook<F> {
    Known(Box<Response>),
    Asked(F),
}

impl Caller {
    /// Returns once the request has its place behind earlier ones. The inner future gives its answer.
    pub async fn coordinate(self: &Rc<Self>, mut request: Request) -> impl Future<Output = Answer> + use<> {
        let started = match self.screen_group_request(&mut request) {
            Ok(refused) => Ok(match without_topics(&request).filter(|_| !refused.is_empty()) {
                Some(response) => (refused, Outlook::Known(Box::new(response))),
                None => (refused, Outlook::Asked(self.shard.coordinate(request.into()).await)),
            }),
            Err(refusal) => Err(refusal),
        };
        let caller = self.clone();
        async move {
            let (refused, mut response) = match started? {
                (refused, Outlook::Asked(answer)) => (refused, answer.await?),
                (refused, Outlook::Known(response)) => (refused, *response),
            };
            match &mut response {
                Response::OffsetCommit(OffsetCommitResponse { topics })
                | Response::TxnOffsetCommit(TxnOffsetCommitResponse { topics })
                | Response::OffsetDelete(OffsetDeleteResponse { topics }) => {
                    *topics = refused.among(std::mem::take(topics));
                }
                Response::OffsetFetch(OffsetFetchResponse { topics }) => {
                    topics.retain(|it| caller.may(Operation::DESCRIBE, Resource::Topic(&it.topic)));
                }
                _ => {}
            }
            Ok(response)
        }
    }

    /// `T` is the request's own response.
    pub async fn ask_coordinator<T: TryFrom<Response>>(self: &Rc<Self>, request: Request) -> Result<T, Refusal> {
        let response = self.coordinate(request).await.await?;
        Ok(response.try_into().unwrap_or_else(|_| unreachable!("a request gets the response of its name")))
    }

    fn screen_group_request(&self, request: &mut Request) -> Result<Placed<TopicCodes>, Refusal> {
        let operation = match request {
            Request::Join(..) | Request::Sync(_) | Request::Heartbeat(_) | Request::Leave(_) => Operation::READ,
            Request::Commit(_) => Operation::READ,
            Request::Stage { request, .. } => {
                self.check(Operation::WRITE, Resource::TransactionalId(&request.producer.transactional_id))?;
                Operation::READ
            }
            Request::Fetch(_) | Request::Describe(_) => Operation::DESCRIBE,
            Request::DeleteOffsets(_) | Request::Delete(_) => Operation::DELETE,
        };
        self.check(operation, Resource::Group(request.group()))?;
        let check_read = |topic: &str| self.check(Operation::READ, Resource::Topic(topic));
        Ok(match request {
            Request::Commit(OffsetCommitRequest { topics, .. })
            | Request::Stage { request: TxnOffsetCommitRequest { topics, .. }, .. } => (self
                .screen(topics, |it| check_read(&it.topic)))
            .answer(|it, refusal| codes(it.topic, it.partitions.iter().map(|it| it.index), refusal.code)),
            Request::DeleteOffsets(OffsetDeleteRequest { topics, .. }) => (self
                .screen(topics, |it| check_read(&it.topic)))
            .answer(|it, refusal| codes(it.topic, it.partitions.into_iter(), refusal.code)),
            // Its response has no place for one topic's error.
            Request::Fetch(OffsetFetchRequest { topics, .. }) => {
                topics.iter().try_for_each(|it| self.check(Operation::DESCRIBE, Resource::Topic(&it.topic)))?;
                Placed(Vec::new())
            }
            _ => Placed(Vec::new()),
        })
    }

    /// Of groups, or of transactional ids, in the order given.
    pub async fn find_coordinators(
        &self,
        keys: &[String],
        transactional: bool,
    ) -> Vec<Result<FindCoordinatorResponse, Refusal>> {
        let topic = if transactional { TRANSACTIONS_TOPIC } else { OFFSETS_TOPIC };
        let (mut usable, mut found) = (None, Vec::new());
        for key in keys {
            let resource = if transactional { Resource::TransactionalId(key) } else { Resource::Group(key) };
            let allowed = self.check(Operation::DESCRIBE, resource);
            if allowed.is_ok() && usable.is_none() {
                usable = Some(self.shard.create_internal_topic(topic).await);
            }
            let usable = allowed.and(usable.clone().unwrap_or(Ok(())));
            found.push(usable.and_then(|()| self.shard.find_coordinator(topic, key, &self.listener)));
        }
        found
    }

    /// In the order given, but once for a group that is named twice, or a small request could have a huge answer.
    pub async fn describe_groups(self: &Rc<Self>, groups: &[String]) -> Vec<GroupDescription> {
        let (mut seen, mut descriptions) = (FxHashSet::default(), Vec::new());
        for group in groups.iter().filter(|&group| seen.insert(group)) {
            match self.ask_coordinator(Request::Describe(group.clone())).await {
                Ok(DescribeGroupsResponse { groups }) => descriptions.extend(groups),
                Err(Refusal { code, .. }) => {
                    descriptions.push(GroupDescription { group: group.clone(), code, ..Default::default() });
                }
            }
            runtime::yield_if_needed().await;
        }
        descriptions
    }

    /// The outcomes, in the order given.
    pub async fn delete_groups(self: &Rc<Self>, groups: &[String]) -> Vec<ErrorCode> {
        let mut outcomes = Vec::with_capacity(groups.len());
        for group in groups {
            match self.ask_coordinator(Request::Delete(group.clone())).await {
                Ok(DeleteGroupsResponse { codes }) => outcomes.extend(codes),
                Err(Refusal { code, .. }) => outcomes.push(code),
            }
            runtime::yield_if_needed().await;
        }
        outcomes
    }

    pub async fn list_groups(&self) -> Result<Vec<GroupListing>, Refusal> {
        let mut groups = self.shard.list_groups().await?;
        if !self.may(Operation::DESCRIBE, Resource::Cluster) {
            groups.retain(|listing| self.may(Operation::DESCRIBE, Resource::Group(&listing.group)));
        }
        Ok(groups)
    }
}

fn codes(topic: String, indexes: impl Iterator<Item = i32>, code: ErrorCode) -> TopicCodes {
    TopicCodes { topic, partitions: indexes.map(|index| PartitionCode { index, code }).collect() }
}

/// The response to a request that has no topic left, and so is no business of a coordinator's.
fn without_topics(request: &Request) -> Option<Response> {
    match request {
        Request::Commit(it) if it.topics.is_empty() => Some(OffsetCommitResponse::default().into()),
        Request::Stage { request: it, .. } if it.topics.is_empty() => Some(TxnOffsetCommitResponse::default().into()),
        Request::DeleteOffsets(it) if it.topics.is_empty() => Some(OffsetDeleteResponse::default().into()),
        _ => None,
    }
}
