//! DescribeQuorum, AddRaftVoter and RemoveRaftVoter. The quorum's log stands for Kafka's metadata partition, and its
//! revisions for offsets.

use std::rc::Rc;
use std::time::SystemTime;

use millrace_wire::client::{QuorumBrokerInfo, QuorumRole, QuorumStatusResponse};
use millrace_wire::kafka::*;
use millrace_wire::{BrokerId, DirectoryId, ErrorCode, Refusal, Revision};

use super::unsigned;
use crate::broker::caller::{Caller, Operation, Resource};
use crate::broker::link::{ControlReply, ControlRequest, QuorumRequest};
use crate::broker::ops::deadline_in;

const METADATA_TOPIC: &str = "__cluster_metadata";
/// For the requests that carry none.
const TIMEOUT_MS: u32 = 5000;

async fn ask(caller: &Rc<Caller>, request: QuorumRequest, timeout_ms: u32) -> Result<QuorumStatusResponse, Refusal> {
    match caller.ask_control(ControlRequest::Quorum(request), deadline_in(timeout_ms)).await? {
        ControlReply::QuorumStatus(status) => Ok(status),
        other => unreachable!("{request:?} was answered by {other:?}"),
    }
}

pub async fn describe(caller: &Rc<Caller>, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let status = match &request.topics[..] {
        [QuorumTopic { name, partitions }]
            if name == METADATA_TOPIC && matches!(partitions[..], [QuorumPartition { index: 0 }]) =>
        {
            ask(caller, QuorumRequest::Describe, TIMEOUT_MS).await
        }
        _ => (caller.check(Operation::DESCRIBE, Resource::Cluster))
            .and(Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("the only quorum is {METADATA_TOPIC}-0")))),
    };
    let status = match status {
        Ok(status) => status,
        Err(Refusal { code, message }) => {
            return DescribeQuorumResponse { code, message: Some(message), ..Default::default() };
        }
    };
    let now_ms = SystemTime::UNIX_EPOCH.elapsed().map_or(-1, |since| since.as_millis() as i64);
    let committed = status
        .brokers
        .iter()
        .find(|it| it.broker == status.leader)
        .map_or(status.revision, |leader| leader.revision.min(status.revision));
    let replica = |it: &QuorumBrokerInfo| QuorumReplica {
        id: it.broker,
        directory: it.directory,
        log_end_offset: if it.revision == Revision(0) { -1 } else { it.revision.0 as i64 + 1 },
        last_fetch_timestamp: if it.live { now_ms } else { -1 },
        last_caught_up_timestamp: if it.live && it.revision >= committed { now_ms } else { -1 },
    };
    let votes = |it: &&QuorumBrokerInfo| matches!(it.role, QuorumRole::VOTER | QuorumRole::LEAVING);
    let node = |it: &QuorumBrokerInfo| QuorumNode {
        id: it.broker,
        listeners: vec![QuorumListener {
            name: "CONTROLLER".to_owned(),
            host: it.endpoint.host.clone(),
            port: it.endpoint.port,
        }],
    };
    let quorum = DescribedQuorum {
        leader: status.leader,
        leader_epoch: status.term.try_into().unwrap_or(i32::MAX),
        high_watermark: committed.0 as i64 + 1,
        voters: status.brokers.iter().filter(votes).map(replica).collect(),
        observers: status.brokers.iter().filter(|it| it.live && !votes(it)).map(replica).collect(),
        ..Default::default()
    };
    DescribeQuorumResponse {
        topics: vec![DescribedQuorumTopic { name: METADATA_TOPIC.to_owned(), partitions: vec![quorum] }],
        nodes: status.brokers.iter().filter(votes).map(node).collect(),
        ..Default::default()
    }
}

/// The listeners are not looked at: a running broker has told the quorum where it is.
pub async fn add_voter(caller: &Rc<Caller>, request: AddRaftVoterRequest) -> RaftVoterResponse {
    let AddRaftVoterRequest { cluster_id, timeout_ms, id, directory, .. } = request;
    respond(change(caller, cluster_id, (id, directory), true, unsigned(timeout_ms)).await)
}

pub async fn remove_voter(caller: &Rc<Caller>, request: RemoveRaftVoterRequest) -> RaftVoterResponse {
    respond(change(caller, request.cluster_id, (request.id, request.directory), false, TIMEOUT_MS).await)
}

async fn change(
    caller: &Rc<Caller>,
    cluster_id: Option<String>,
    (broker, directory): (BrokerId, DirectoryId),
    add: bool,
    timeout_ms: u32,
) -> Result<(), Refusal> {
    caller.check(Operation::ALTER, Resource::Cluster)?;
    let own = caller.metadata().cluster_id.to_string();
    if cluster_id.is_some_and(|id| id != own) {
        return Err(ErrorCode::INCONSISTENT_CLUSTER_ID.because(format!("this is the cluster {own}")));
    }
    // Removing the voter of a lost disk must not remove the one that has taken its place.
    let status = ask(caller, QuorumRequest::Describe, timeout_ms).await?;
    let running = status.brokers.iter().find(|it| it.broker == broker && it.live);
    if running.is_some_and(|it| it.directory != directory && directory != DirectoryId::NONE) {
        let code = if add { ErrorCode::INVALID_REQUEST } else { ErrorCode::VOTER_NOT_FOUND };
        return Err(code.because(format!("broker {broker} runs with another directory id")));
    }
    ask(caller, QuorumRequest::ChangeVoter { broker, add }, timeout_ms).await.map(drop)
}

fn respond(result: Result<(), Refusal>) -> RaftVoterResponse {
    match result {
        Ok(()) => RaftVoterResponse::default(),
        Err(Refusal { code, message }) => RaftVoterResponse { throttle_time_ms: 0, code, message: Some(message) },
    }
}
