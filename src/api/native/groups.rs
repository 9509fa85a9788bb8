//! The native requests about groups.

use std::rc::Rc;

use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::ErrorCode;
use millrace_wire::client::{Request, Response};
use millrace_wire::group::*;

use super::requests::Client;
use super::transactions;
use crate::group::{self, Answer, Joiner};

/// Gives back a request that is not for a coordinator. A connection's requests reach a coordinator in the order in which they were sent.
pub async fn start(client: &Rc<Client>, request: Request) -> Result<BoxedLocal<Answer>, Request> {
    let caller = client.caller.clone();
    let request = match request {
        Request::JoinGroup(request) => {
            let joiner =
                Joiner { address: client.stream.peer_addr().ip(), takes_member_id: true, can_skip_assignment: true };
            group::Request::Join(request, joiner)
        }
        Request::SyncGroup(request) => group::Request::Sync(request),
        Request::Heartbeat(request) => group::Request::Heartbeat(request),
        Request::LeaveGroup(request) => group::Request::Leave(request),
        Request::OffsetCommit(request) => group::Request::Commit(request),
        Request::TxnOffsetCommit(request) => group::Request::Stage { request, adds: true },
        Request::OffsetFetch(request) if request.require_stable => {
            let answer = caller.coordinate(group::Request::Fetch(request)).await;
            return Ok(async move { answer.await.and_then(check_stable) }.boxed_local());
        }
        Request::OffsetFetch(request) => group::Request::Fetch(request),
        Request::OffsetDelete(request) => group::Request::DeleteOffsets(request),
        Request::FindCoordinator(FindCoordinatorRequest { key, transactional }) => {
            return Ok(later(async move { caller.find_coordinators(&[key], transactional).await.remove(0) }));
        }
        Request::DescribeGroups(DescribeGroupsRequest { groups }) => {
            return Ok(later(
                async move { Ok(DescribeGroupsResponse { groups: caller.describe_groups(&groups).await }) },
            ));
        }
        Request::DeleteGroups(DeleteGroupsRequest { groups }) => {
            return Ok(later(async move { Ok(DeleteGroupsResponse { codes: caller.delete_groups(&groups).await }) }));
        }
        Request::ListGroups(_) => {
            return Ok(later(async move { Ok(ListGroupsResponse { groups: caller.list_groups().await? }) }));
        }
        other => return transactions::start(caller, other).await,
    };
    Ok(caller.coordinate(request).await.boxed_local())
}

fn check_stable(response: Response) -> Answer {
    let Response::OffsetFetch(OffsetFetchResponse { topics }) = &response else { return Ok(response) };
    match topics.iter().find(|topic| topic.partitions.iter().any(|it| it.offset == group::UNSTABLE)) {
        Some(TopicOffsets { topic, .. }) => {
            Err(ErrorCode::UNSTABLE_OFFSET_COMMIT
                .because(format!("a transaction with offsets of {topic} has not ended")))
        }
        None => Ok(response),
    }
}

pub fn later<T: Into<Response>>(
    work: impl Future<Output = Result<T, millrace_wire::Refusal>> + 'static,
) -> BoxedLocal<Answer> {
    async { work.await.map(Into::into) }.boxed_local()
}
