//! The native requests about groups.

use std::rc::Rc;

use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::client::{Request, Response};
use millrace_wire::group::*;

use super::requests::Client;
use crate::group::{self, Answer, Joiner};

/// Gives back any other request. A connection's requests reach a coordinator in the order in which they were sent.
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
        Request::OffsetFetch(request) => group::Request::Fetch(request),
        Request::OffsetDelete(request) => group::Request::DeleteOffsets(request),
        Request::FindCoordinator(FindCoordinatorRequest { key: group, transactional: false }) => {
            return Ok(later(async move { caller.find_coordinators(&[group]).await.remove(0) }));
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
        Request::FindCoordinator(_)
        | Request::InitTransactions(_)
        | Request::EndTransaction(_)
        | Request::TxnOffsetCommit(_)
        | Request::DescribeTransactions(_)
        | Request::ListTransactions(_)
        | Request::AbortTransaction(_) => {
            let refusal = millrace_wire::ErrorCode::UNSUPPORTED_VERSION.because("this broker has no transactions");
            return Ok(std::future::ready(Err(refusal)).boxed_local());
        }
        other => return Err(other),
    };
    Ok(caller.coordinate(request).await.boxed_local())
}

fn later<T: Into<Response>>(
    work: impl Future<Output = Result<T, millrace_wire::Refusal>> + 'static,
) -> BoxedLocal<Answer> {
    async { work.await.map(Into::into) }.boxed_local()
}
