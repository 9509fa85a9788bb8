//! From each native request to the broker's operation, and back to a response.

use std::rc::Rc;

use bytes::BytesMut;
use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::access::{Direction, IdentifyResponse};
use millrace_wire::admin::AdminRequest;
use millrace_wire::client::*;
use millrace_wire::{ErrorCode, Message, ProducerEpoch, Refusal, frame};

use super::groups;
use crate::api::connection::Reply;
use crate::broker::caller::Caller;
use crate::broker::link::{ControlReply, ControlRequest, QuorumRequest};
use crate::broker::ops::deadline_in;
use crate::replication::Writer;
use crate::runtime::framed::Frame;
use crate::runtime::net::Stream;
use crate::runtime::{Budget, Permit};

/// What a request needs to know of its connection.
pub struct Client {
    pub caller: Rc<Caller>,
    pub stream: Stream,
    /// Fetched batches that are not yet sent.
    pub unsent: Budget,
}

fn plain(id: u64, response: impl Into<Response>) -> Reply {
    Reply::plain(frame::encode(id, &response.into(), 0))
}

pub async fn start(client: &Rc<Client>, frame: Frame, memory: Option<Permit>) -> BoxedLocal<Reply> {
    let (Frame { header, body, payload }, caller) = (frame, &client.caller);
    let (id, request) = (header.request_id, Request::decode(header.kind, &body));
    let started = match request {
        Ok(Request::Produce(request)) => produce(caller, id, request, payload, memory).await,
        Ok(_) if !payload.is_empty() => Err(ErrorCode::INVALID_REQUEST.because("only a produce request has a payload")),
        Ok(Request::Identify(request)) => {
            caller.identify(&request.client_id);
            Ok(async move { plain(id, IdentifyResponse {}) }.boxed_local())
        }
        Ok(Request::Fetch(request)) => {
            let client = client.clone();
            Ok(async move { fetch(client, id, request).await.unwrap_or_else(|refusal| plain(id, refusal)) }
                .boxed_local())
        }
        // Boxed, or every connection would have room for it.
        Ok(request) => Ok(match Box::pin(groups::start(client, request)).await {
            Ok(answer) => async move { plain(id, answer.await.unwrap_or_else(Response::from)) }.boxed_local(),
            Err(request) => {
                let client = client.clone();
                async move { answer(&client, id, request).await.unwrap_or_else(|refusal| plain(id, refusal)) }
                    .boxed_local()
            }
        }),
        Err(error) => Err(ErrorCode::INVALID_REQUEST.because(error.to_string())),
    };
    started.unwrap_or_else(|refusal| async move { plain(id, refusal) }.boxed_local())
}

async fn produce(
    caller: &Rc<Caller>,
    id: u64,
    request: ProduceRequest,
    mut payload: BytesMut,
    memory: Option<Permit>,
) -> Result<BoxedLocal<Reply>, Refusal> {
    let acks = Acks::try_from(request.acks)?;
    let claimed: u64 = request.partitions.iter().map(|part| u64::from(part.length)).sum();
    if claimed != payload.len() as u64 {
        let cause = format!("the batches' lengths add up to {claimed}, but the payload has {} bytes", payload.len());
        return Err(ErrorCode::INVALID_REQUEST.because(cause));
    }
    let batches = request.partitions.iter().map(|part| (part.partition, payload.split_to(part.length as usize)));
    let writer = Writer::of_client(request.transactional_id.as_deref(), true);
    let results = caller.produce(batches.collect(), acks, deadline_in(request.timeout_ms), writer, memory).await?;
    let caller = caller.clone();
    let reply = async move {
        let partitions = results.await;
        if acks != Acks::None {
            return plain(id, ProduceResponse { partitions, throttle_ms: caller.throttle_ms(Direction::PRODUCE) });
        }
        partitions
            .into_iter()
            .find(|part| !part.code.is_ok())
            .map_or(Reply::Silence, |part| Reply::HangUp(part.message))
    };
    Ok(reply.boxed_local())
}

/// It is apart from `answer` so that one that waits has no room for other requests.
async fn fetch(client: Rc<Client>, id: u64, request: FetchRequest) -> Result<Reply, Refusal> {
    let Client { caller, stream, unsent } = &*client;
    let (fetched, held) = caller.fetch(request.into(), stream, Some(unsent)).await?.unwrap_or_default();
    let throttle_ms = caller.throttle_ms(Direction::FETCH);
    let bytes = fetched.iter().map(|part| part.result.length as usize).sum();
    let (partitions, chunks): (_, Vec<_>) = fetched.into_iter().map(|part| (part.result, part.chunks)).unzip();
    let head = frame::encode(id, &Response::from(FetchResponse { partitions, throttle_ms }), bytes);
    let chunks = chunks.into_iter().flatten().map(|chunk| (head.len(), chunk)).collect();
    Ok(Reply::Frame { head, chunks, unsent: held })
}

async fn answer(client: &Client, id: u64, request: Request) -> Result<Reply, Refusal> {
    let caller = &client.caller;
    let ask = |request, timeout_ms| caller.ask_control(request, deadline_in(timeout_ms));
    let deleting = matches!(request, Request::DeleteTopic(_));
    let reply = match request {
        Request::Metadata(request) => return Ok(plain(id, caller.describe(request).await)),
        Request::BrokerStatus(request) => return Ok(plain(id, caller.status(request.with_replicas).await?)),
        Request::DescribeSettings(request) => return Ok(plain(id, caller.settings_in_force(&request)?)),
        Request::DescribeAccess(request) => return Ok(plain(id, caller.describe_access(request).await?)),
        Request::DeleteRecords(request) => {
            let partitions = caller.delete_records(request.partitions, deadline_in(request.timeout_ms)).await?;
            return Ok(plain(id, DeleteRecordsResponse { partitions }));
        }
        Request::DescribeProducers(request) => {
            let partitions = caller.describe_producers(request.partitions).await?;
            return Ok(plain(id, DescribeProducersResponse { partitions }));
        }
        Request::ListOffsets(request) => {
            let partitions = caller.list_offsets(request.partitions, request.read_committed).await?;
            return Ok(plain(id, ListOffsetsResponse { partitions }));
        }
        Request::InitProducer(request) => ask(ControlRequest::NewProducerId, request.timeout_ms),
        Request::CreateTopic(request) => ask(ControlRequest::CreateTopic(request.topic), request.timeout_ms),
        Request::DeleteTopic(request) => ask(ControlRequest::DeleteTopic(request.name), request.timeout_ms),
        Request::Admin(request @ AdminRequest { timeout_ms, .. }) => ask(ControlRequest::Admin(request), timeout_ms),
        Request::QuorumRead(request) => ask(ControlRequest::QuorumRead(request.path), request.timeout_ms),
        Request::QuorumStatus(request) => ask(ControlRequest::QuorumStatus, request.timeout_ms),
        Request::QuorumDescribe(request) => ask(ControlRequest::Quorum(QuorumRequest::Describe), request.timeout_ms),
        Request::QuorumExport(request) => ask(ControlRequest::Quorum(QuorumRequest::Export), request.timeout_ms),
        Request::ChangeVoter(ChangeVoterRequest { broker, add, timeout_ms }) => {
            ask(ControlRequest::Quorum(QuorumRequest::ChangeVoter { broker, add }), timeout_ms)
        }
        Request::QuorumWatch(request @ QuorumWatchRequest { max_wait_ms, .. }) => {
            ask(ControlRequest::QuorumWatch(request), max_wait_ms)
        }
        _ => unreachable!("`start` takes produce and fetch requests, and those about groups"),
    };
    let response: Response = match reply.await? {
        ControlReply::Topic(id, _) if deleting => DeleteTopicResponse { id }.into(),
        ControlReply::Topic(id, _) => CreateTopicResponse { id }.into(),
        ControlReply::Admin(response) => response.into(),
        ControlReply::ProducerId(producer_id) => {
            InitProducerResponse { producer_id, producer_epoch: ProducerEpoch(0) }.into()
        }
        ControlReply::QuorumRead(response) => response.into(),
        ControlReply::QuorumWatch(response) => response.into(),
        ControlReply::QuorumExport(response) => response.into(),
        ControlReply::QuorumStatus(response) => response.into(),
    };
    Ok(plain(id, response))
}
