//! From each native request to the broker's operation, and back to a response.

use std::rc::Rc;

use bytes::BytesMut;
use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::client::*;
use millrace_wire::{ErrorCode, ProducerEpoch, Refusal};

use crate::broker::link::{ControlReply, ControlRequest};
use crate::broker::ops::deadline_in;
use crate::broker::shard::Shard;
use crate::runtime::{Budget, Chunk, Permit};

pub enum Reply {
    Plain(Response),
    Fetched {
        response: Response,
        chunks: Vec<Chunk>,
        _unsent: Permit,
    },
    Silence,
    /// A producer that asked for no answers learns of an error only by losing its connection.
    HangUp(String),
}

impl From<Refusal> for Reply {
    fn from(refusal: Refusal) -> Self {
        Self::Plain(refusal.into())
    }
}

/// Does what must happen in the order of arrival. The future that it returns does the rest.
pub async fn start(
    shard: &Rc<Shard>,
    request: Result<Request, Refusal>,
    payload: BytesMut,
    memory: Option<Permit>,
    unsent: &Budget,
) -> BoxedLocal<Reply> {
    let started = match request {
        Ok(Request::Produce(request)) => produce(shard, request, payload, memory).await,
        Ok(_) if !payload.is_empty() => Err(ErrorCode::INVALID_REQUEST.because("only a produce request has a payload")),
        Ok(request) => {
            let (shard, unsent) = (shard.clone(), unsent.clone());
            Ok(async move { answer(&shard, request, &unsent).await.unwrap_or_else(Reply::from) }.boxed_local())
        }
        Err(refusal) => Err(refusal),
    };
    started.unwrap_or_else(|refusal| async { refusal.into() }.boxed_local())
}

async fn produce(
    shard: &Rc<Shard>,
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
    let results = shard.produce(batches.collect(), acks, deadline_in(request.timeout_ms), memory).await?;
    let reply = async move {
        let partitions = results.await;
        if acks != Acks::None {
            return Reply::Plain(ProduceResponse { partitions }.into());
        }
        partitions
            .into_iter()
            .find(|part| !part.code.is_ok())
            .map_or(Reply::Silence, |part| Reply::HangUp(part.message))
    };
    Ok(reply.boxed_local())
}

async fn answer(shard: &Rc<Shard>, request: Request, unsent: &Budget) -> Result<Reply, Refusal> {
    let ask = |request, timeout_ms| shard.common.control.ask(request, deadline_in(timeout_ms));
    let deleting = matches!(request, Request::DeleteTopic(_));
    let reply = match request {
        Request::Produce(_) => unreachable!("`start` takes these"),
        Request::Fetch(request) => {
            let (fetched, _unsent) = shard.fetch(request, unsent).await?;
            let response = FetchResponse { partitions: fetched.iter().map(|part| part.result).collect() }.into();
            let chunks = fetched.into_iter().flat_map(|part| part.chunks).collect();
            return Ok(Reply::Fetched { response, chunks, _unsent });
        }
        Request::Metadata(request) => return Ok(Reply::Plain(shard.describe(request).await.into())),
        Request::BrokerStatus(request) => return Ok(Reply::Plain(shard.status(request.with_replicas).await.into())),
        Request::ListOffsets(request) => {
            let partitions = shard.list_offsets(request.partitions).await?;
            return Ok(Reply::Plain(ListOffsetsResponse { partitions }.into()));
        }
        Request::InitProducer(request) => ask(ControlRequest::NewProducerId, request.timeout_ms),
        Request::CreateTopic(request) => ask(ControlRequest::CreateTopic(request.topic), request.timeout_ms),
        Request::DeleteTopic(request) => ask(ControlRequest::DeleteTopic(request.name), request.timeout_ms),
        Request::QuorumRead(request) => ask(ControlRequest::QuorumRead(request.path), request.timeout_ms),
        Request::QuorumStatus(request) => ask(ControlRequest::QuorumStatus, request.timeout_ms),
        Request::QuorumWatch(request @ QuorumWatchRequest { max_wait_ms, .. }) => {
            ask(ControlRequest::QuorumWatch(request), max_wait_ms)
        }
    };
    Ok(Reply::Plain(match reply.await? {
        ControlReply::Topic(id) if deleting => DeleteTopicResponse { id }.into(),
        ControlReply::Topic(id) => CreateTopicResponse { id }.into(),
        ControlReply::ProducerId(producer_id) => {
            InitProducerResponse { producer_id, producer_epoch: ProducerEpoch(0) }.into()
        }
        ControlReply::QuorumRead(response) => response.into(),
        ControlReply::QuorumWatch(response) => response.into(),
        ControlReply::QuorumStatus(response) => response.into(),
    }))
}
