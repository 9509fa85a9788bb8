//! FindCoordinator, and the requests about groups and their members.

use std::rc::Rc;

use millrace_wire::group::{self as native, Membership};
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, Refusal};

use super::Client;
use super::cluster::operations;
use crate::broker::caller::{Caller, Resource};
use crate::group::{self, Joiner};

/// The type of every group here.
const CLASSIC: &str = "classic";

fn code_of<T>(result: &Result<T, Refusal>) -> ErrorCode {
    result.as_ref().map_or_else(|refusal| refusal.code, |_| ErrorCode::NONE)
}

/// Kafka never gives this code to a heartbeat or a sync, and Java's consumer takes it for fatal there.
fn without_loading(code: ErrorCode) -> ErrorCode {
    if code == ErrorCode::COORDINATOR_LOAD_IN_PROGRESS { ErrorCode::COORDINATOR_NOT_AVAILABLE } else { code }
}

pub async fn find(client: &Client, version: i16, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let keys = if version >= 4 { request.keys } else { vec![request.key] };
    let found = match request.key_type {
        kind @ (GROUP_KEY | TRANSACTION_KEY) => client.caller.find_coordinators(&keys, kind == TRANSACTION_KEY).await,
        _ => {
            vec![Err(ErrorCode::INVALID_REQUEST.because("only groups and transactions have coordinators")); keys.len()]
        }
    };
    let describe = |(key, found)| match found {
        Ok(native::FindCoordinatorResponse { broker: id, endpoint, .. }) => {
            FoundCoordinator { key, id, host: endpoint.host, port: endpoint.port.into(), ..Default::default() }
        }
        Err(Refusal { code, message }) => FoundCoordinator { key, code, message: Some(message), ..Default::default() },
    };
    let mut coordinators: Vec<_> = keys.into_iter().zip(found).map(describe).collect();
    if version >= 4 {
        return FindCoordinatorResponse { coordinators, ..Default::default() };
    }
    let FoundCoordinator { id, host, port, code, message, .. } = coordinators.remove(0);
    FindCoordinatorResponse { id, host, port, code, message, ..Default::default() }
}

pub async fn join(client: &Client, version: i16, client_id: String, request: JoinGroupRequest) -> JoinGroupResponse {
    let JoinGroupRequest { group, member_id, instance_id, protocol_type, protocols, .. } = request;
    let protocol = |JoinProtocol { name, subscription }| native::GroupProtocol { name, subscription };
    let request = native::JoinGroupRequest {
        member: Membership { group, member_id: member_id.clone(), instance_id, generation: native::NO_GENERATION },
        client_id,
        session_timeout_ms: request.session_timeout_ms,
        rebalance_timeout_ms: request.rebalance_timeout_ms,
        protocol_type,
        protocols: protocols.into_iter().map(protocol).collect(),
    };
    let joiner = Joiner {
        address: client.stream.peer_addr().ip(),
        takes_member_id: version >= 4,
        can_skip_assignment: version >= 9,
    };
    let refused = |code, member_id| JoinGroupResponse {
        code,
        member_id,
        protocol: (version < 7).then(String::new),
        ..Default::default()
    };
    let member = |native::JoinedMember { member_id, instance_id, subscription }| JoinMember {
        member_id,
        instance_id,
        subscription,
    };
    match client.caller.ask_coordinator::<native::JoinGroupResponse>(group::Request::Join(request, joiner)).await {
        Err(refusal) => refused(refusal.code, member_id),
        Ok(joined) if joined.member_id_required => refused(ErrorCode::MEMBER_ID_REQUIRED, joined.member_id),
        Ok(joined) => JoinGroupResponse {
            generation: joined.generation,
            protocol_type: Some(joined.protocol_type),
            protocol: Some(joined.protocol),
            leader: joined.leader,
            skip_assignment: joined.skip_assignment,
            member_id: joined.member_id,
            members: joined.members.into_iter().map(member).collect(),
            ..Default::default()
        },
    }
}

pub async fn sync(caller: &Rc<Caller>, request: SyncGroupRequest) -> SyncGroupResponse {
    let SyncGroupRequest { group, generation, member_id, instance_id, protocol_type, protocol, assignments } = request;
    let member = Membership { group, member_id, instance_id, generation };
    let assignment = |SyncAssignment { member_id, assignment }| native::MemberAssignment { member_id, assignment };
    let assignments = assignments.into_iter().map(assignment).collect();
    let request = native::SyncGroupRequest { member, protocol_type, protocol, assignments };
    match caller.ask_coordinator(group::Request::Sync(request)).await {
        Ok(native::SyncGroupResponse { protocol_type, protocol, assignment }) => {
            let (protocol_type, protocol) = (Some(protocol_type), Some(protocol));
            SyncGroupResponse { protocol_type, protocol, assignment, ..Default::default() }
        }
        Err(Refusal { code, .. }) => SyncGroupResponse { code: without_loading(code), ..Default::default() },
    }
}

pub async fn heartbeat(caller: &Rc<Caller>, request: HeartbeatRequest) -> HeartbeatResponse {
    let HeartbeatRequest { group, generation, member_id, instance_id } = request;
    let request = native::HeartbeatRequest { member: Membership { group, member_id, instance_id, generation } };
    let code = without_loading(code_of(&caller.coordinate(group::Request::Heartbeat(request)).await.await));
    HeartbeatResponse { throttle_time_ms: 0, code }
}

pub async fn leave(caller: &Rc<Caller>, version: i16, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let LeaveGroupRequest { group, member_id, mut members } = request;
    members.extend((version < 3).then(|| Leaver { member_id, ..Default::default() }));
    let leaving =
        |it: &Leaver| native::LeavingMember { member_id: it.member_id.clone(), instance_id: it.instance_id.clone() };
    let request = native::LeaveGroupRequest { group, members: members.iter().map(leaving).collect() };
    match caller.ask_coordinator(group::Request::Leave(request)).await {
        Ok(native::LeaveGroupResponse { codes }) if version < 3 => {
            LeaveGroupResponse { code: codes[0], ..Default::default() }
        }
        Ok(native::LeaveGroupResponse { codes }) => {
            let left = |(Leaver { member_id, instance_id, .. }, code)| LeftMember { member_id, instance_id, code };
            LeaveGroupResponse { members: members.into_iter().zip(codes).map(left).collect(), ..Default::default() }
        }
        Err(Refusal { code, .. }) => LeaveGroupResponse { code, ..Default::default() },
    }
}

pub async fn describe(caller: &Rc<Caller>, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let member = |member: native::MemberDescription| DescribedMember {
        member_id: member.member_id,
        instance_id: member.instance_id,
        client_id: member.client_id,
        client_host: member.client_host,
        subscription: member.subscription,
        assignment: member.assignment,
    };
    let group =
        |native::GroupDescription { group, code, state, protocol_type, protocol, members, .. }| DescribedGroup {
            code,
            authorized_operations: operations(caller, request.include_authorized_operations, Resource::Group(&group)),
            group,
            state,
            protocol_type,
            protocol,
            members: members.into_iter().map(member).collect(),
        };
    let groups = caller.describe_groups(&request.groups).await.into_iter().map(group).collect();
    DescribeGroupsResponse { throttle_time_ms: 0, groups }
}

pub async fn list(caller: &Rc<Caller>, request: ListGroupsRequest) -> ListGroupsResponse {
    let lower = |names: &[String]| names.iter().map(|name| name.trim().to_ascii_lowercase()).collect();
    let (states, types): (std::collections::BTreeSet<_>, _) = (lower(&request.states), lower(&request.types));
    let is_wanted = |listing: &native::GroupListing| {
        (states.is_empty() || states.contains(&listing.state.to_ascii_lowercase()))
            && (types.is_empty() || types.contains(CLASSIC))
    };
    let listed = |native::GroupListing { group, state, protocol_type }| ListedGroup {
        group,
        protocol_type,
        state,
        group_type: CLASSIC.to_owned(),
    };
    let found = caller.list_groups().await;
    let code = code_of(&found);
    let groups = found.into_iter().flatten().filter(is_wanted).map(listed).collect();
    ListGroupsResponse { throttle_time_ms: 0, code, groups }
}

pub async fn delete(caller: &Rc<Caller>, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let codes = caller.delete_groups(&request.groups).await;
    let groups = request.groups.into_iter().zip(codes).map(|(group, code)| DeletedGroup { group, code }).collect();
    DeleteGroupsResponse { throttle_time_ms: 0, groups }
}
