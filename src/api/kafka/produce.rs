//! Produce and InitProducerId.

use std::io;
use std::rc::Rc;

use bytes::BytesMut;
use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::access::Direction;
use millrace_wire::batch::{BatchHeader, Compression};
use millrace_wire::client::{Acks, ProduceResult};
use millrace_wire::common::check_topic_name;
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, PartitionId, ProducerEpoch, Refusal};
use rustc_hash::FxHashMap;

use super::partitions::{self, Hints};
use super::{Client, respond, unsigned};
use crate::api::connection::Reply;
use crate::broker::caller::{Caller, MAX_UNROUTED, Operation};
use crate::broker::link::{ControlReply, ControlRequest};
use crate::broker::metadata::Metadata;
use crate::broker::ops::deadline_in;
use crate::replication::Writer;
use crate::runtime::Permit;

/// In every message format.
const MAGIC_AT: usize = 16;
const INIT_TIMEOUT_MS: u32 = 5000;

/// The idempotent batches that a connection was refused because the name of their topic was unknown.
///
/// Should the topic appear, its leader must hear of them before a later batch that was already on its way.
#[derive(Default)]
pub struct Unnamed(Vec<(String, i32, BatchHeader)>);

impl Unnamed {
    fn note(&mut self, topic: &str, index: i32, batch: &[u8]) -> io::Result<()> {
        if let Ok(header) = BatchHeader::parse(batch)
            && header.producer_id.0 >= 0
            && check_topic_name(topic).is_ok()
        {
            self.0.push((topic.to_owned(), index, header));
        }
        // On a new connection the producer starts again from its first unanswered batch.
        if self.0.len() > MAX_UNROUTED { Err(io::Error::other("it keeps producing to unknown topics")) } else { Ok(()) }
    }

    fn take_known(&mut self, metadata: &Metadata) -> Vec<(PartitionId, BatchHeader)> {
        let mut known = Vec::new();
        self.0.retain(|(topic, index, header)| {
            let partition = partitions::named(metadata, topic, *index);
            known.extend(partition.map(|partition| (partition, *header)));
            partition.is_none()
        });
        known
    }
}

/// Returns once the batches have their places behind earlier requests'.
pub async fn start(
    client: &Rc<Client>,
    unnamed: &mut Unnamed,
    exchange: Exchange,
    request: ProduceRequest,
    memory: Option<Permit>,
) -> io::Result<BoxedLocal<Reply>> {
    let caller = &client.caller;
    // No topic may appear between this and the look-ups below.
    while let known = unnamed.take_known(&caller.metadata())
        && !known.is_empty()
    {
        caller.note_unrouted(known).await;
    }

    let (mut response, mut batches, mut places) = (ProduceResponse::default(), Vec::new(), FxHashMap::default());
    for ProduceTopic { name, partitions } in request.topics {
        let topic = caller.find_topic(Operation::WRITE, &name);
        let mut answers = Vec::with_capacity(partitions.len());
        for ProducePartition { index, records } in partitions {
            let batch = if let Records::Here(batch) = records { batch } else { BytesMut::new() };
            let mut answer = ProducedPartition { index, ..Default::default() };
            match (topic.map(|topic| PartitionId { topic, index }), check_format(&batch, exchange.version)) {
                (Ok(partition), Ok(())) => {
                    places.insert(partition, (response.topics.len(), answers.len()));
                    batches.push((partition, batch));
                }
                (Ok(_), Err(refusal)) => refuse(&mut answer, refusal),
                (Err(code), _) => {
                    if code == ErrorCode::UNKNOWN_TOPIC_OR_PARTITION {
                        unnamed.note(&name, index, &batch)?;
                    }
                    answer.code = code;
                }
            }
            answers.push(answer);
        }
        response.topics.push(ProducedTopic { name, partitions: answers });
    }

    let writer = Writer::of_client(request.transactional_id.as_deref(), exchange.version >= 12);
    let results = match Acks::try_from(request.acks) {
        Ok(acks) => caller.produce(batches, acks, deadline_in(unsigned(request.timeout_ms)), writer, memory).await,
        Err(refusal) => Err(refusal),
    };
    caller.check_unrouted()?;
    let client = client.clone();
    let reply = async move {
        match results {
            Ok(results) => fill_in(&client, exchange.version, &mut response, &places, results.await),
            Err(refusal) => (response.topics.iter_mut().flat_map(|topic| &mut topic.partitions))
                .for_each(|answer| refuse(answer, refusal.clone())),
        }
        if request.acks != Acks::None as i16 {
            response.throttle_time_ms = client.caller.throttle_ms(Direction::PRODUCE) as i32;
            return respond(exchange, &response);
        }
        let failure = response.topics.iter().flat_map(|topic| &topic.partitions).find(|answer| !answer.code.is_ok());
        failure.map_or(Reply::Silence, |answer| Reply::HangUp(format!("a batch with acks=0 met {}", answer.code)))
    };
    Ok(reply.boxed_local())
}

/// What depends on the request's version. The leader checks the rest.
fn check_format(batch: &[u8], version: i16) -> Result<(), Refusal> {
    let is_zstd = || BatchHeader::parse(batch).and_then(|header| header.compression()) == Ok(Compression::Zstd);
    Err(match batch.get(MAGIC_AT) {
        _ if version < 3 => ErrorCode::UNSUPPORTED_VERSION.because("Produce needs version 3 or later"),
        None => ErrorCode::INVALID_RECORD.because("there is no record batch"),
        Some(0 | 1) => ErrorCode::INVALID_RECORD.because("only record batches with magic version 2 are supported"),
        _ if version < 7 && is_zstd() => {
            ErrorCode::UNSUPPORTED_COMPRESSION_TYPE.because("zstd needs Produce version 7")
        }
        _ => return Ok(()),
    })
}

fn refuse(answer: &mut ProducedPartition, Refusal { code, message }: Refusal) {
    (answer.code, answer.message) = (code, Some(message));
}

/// `places` has each partition's position in the response.
fn fill_in(
    client: &Client,
    version: i16,
    response: &mut ProduceResponse,
    places: &FxHashMap<PartitionId, (usize, usize)>,
    results: Vec<ProduceResult>,
) {
    let mut hints = Hints::new(client);
    for result in results {
        let (topic, position) = places[&result.partition];
        let answer = &mut response.topics[topic].partitions[position];
        answer.base_offset = result.base_offset;
        (answer.log_append_time_ms, answer.log_start_offset) = (result.append_time_ms, result.start_offset);
        if !result.code.is_ok() {
            let code = match result.code {
                ErrorCode::TRANSACTION_ABORTABLE if version < 11 => ErrorCode::INVALID_TXN_STATE,
                code if version < 4 => partitions::without_storage_error(code),
                code => code,
            };
            refuse(answer, partitions::by_name(code).because(result.message));
            answer.current_leader = hints.leader(result.partition, code);
        }
    }
    response.node_endpoints = hints.endpoints();
}

/// As with Kafka, a producer without transactions gets a new id each time.
pub async fn init(caller: &Caller) -> InitProducerIdResponse {
    match caller.ask_control(ControlRequest::NewProducerId, deadline_in(INIT_TIMEOUT_MS)).await {
        Ok(ControlReply::ProducerId(producer_id)) => {
            InitProducerIdResponse { producer_id, producer_epoch: ProducerEpoch(0), ..Default::default() }
        }
        Err(Refusal { code: code @ ErrorCode::CLUSTER_AUTHORIZATION_FAILED, .. }) => {
            InitProducerIdResponse { code, ..Default::default() }
        }
        // The one code that every client retries here.
        _ => InitProducerIdResponse { code: ErrorCode::COORDINATOR_LOAD_IN_PROGRESS, ..Default::default() },
    }
}
