//! Kafka's client protocol. `docs/kafka-compatibility.md` lists what is served and how it differs.
//!
//! Kafka takes a connection's requests one at a time, and clients rely on each seeing the effects of those before it.
//! So it is here, except that a run of produce requests is at work together.

mod acls;
mod changes;
mod cluster;
mod configs;
mod create;
mod fetch;
mod group_offsets;
mod groups;
mod offsets;
mod partitions;
mod produce;
mod producers;
mod quorum;
mod quotas;
mod replicas;
mod sasl;
mod session;
mod topics;
mod transactions;
mod trim;
mod users;

use std::future::ready;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use bytes::{Buf, Bytes, BytesMut};
use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::kafka::{
    APIS, ApiVersionsRequest, Call, Exchange, Field, JoinGroupRequest, ProduceRequest, Request,
};
use millrace_wire::{ErrorCode, Revision};

use self::produce::Unnamed;
use self::session::Sessions;
use super::FIRST_METADATA_WAIT;
use super::connection::{self, ALONE, Cost, MAX_BODY_BYTES, Protocol, Reply, invalid};
use super::login::Login;
use crate::broker::caller::{CLIENT_ID_BYTES, Caller, Prepaid};
use crate::broker::metrics::RequestType;
use crate::broker::shard::Shard;
use crate::runtime::framed::Source;
use crate::runtime::net::Stream;
use crate::runtime::{self, Permit};

const SIZE_BYTES: usize = 4;
/// The API key, its version and the correlation id.
const HEADER_BYTES: usize = 8;
const ID_LENGTH_BYTES: usize = 2;
/// Array elements in one request: twice the most partitions that a cluster has.
const MAX_ENTRIES: usize = 200_000;

/// Serves a connection whose first request has the size `first`.
pub async fn serve(
    shard: Rc<Shard>,
    stream: Stream,
    listener: Arc<str>,
    first: [u8; SIZE_BYTES],
    mut login: Box<Login>,
) -> io::Result<()> {
    let known = runtime::timeout(FIRST_METADATA_WAIT, shard.metadata_where(|revision| revision > Revision(0))).await;
    known.map_err(|_| io::Error::other("this broker has not yet heard from a controller"))?;
    let mut prefix = first.into();
    if login.frame_limit().is_some() {
        runtime::timeout_at(login.deadline, Box::pin(sasl::log_in(&shard, &stream, &mut login, &mut prefix))).await??;
    }
    let sessions = Sessions::new(shard.budgets.sessions.clone());
    let caller = Caller::new(shard.clone(), listener, stream.peer_addr().ip(), login.user());
    let client = Rc::new(Client { caller, stream: stream.clone(), sessions });
    let home = shard.clone();
    let kafka = move |source| {
        let (rest, prepaid, unnamed) = Default::default();
        Kafka { source, prefix, rest, prepaid, client, shard: home, login, unnamed }
    };
    // In a task of its own, which has no room for the steps above.
    runtime::spawn(connection::serve(shard, stream, kafka));
    Ok(())
}

/// What a request needs to know of its connection.
struct Client {
    caller: Rc<Caller>,
    stream: Stream,
    sessions: Sessions,
}

struct Kafka {
    source: Source,
    /// The size and header of the request in progress.
    prefix: Vec<u8>,
    /// What has been read of it after those: the client id.
    rest: Vec<u8>,
    prepaid: Prepaid,
    client: Rc<Client>,
    shard: Rc<Shard>,
    login: Box<Login>,
    unnamed: Unnamed,
}

struct Frame {
    key: i16,
    version: i16,
    correlation_id: i32,
    rest: BytesMut,
}

impl Kafka {
    /// Negative sizes are taken as very large ones.
    fn size(&self) -> usize {
        (&self.prefix[..]).get_u32() as usize
    }

    /// Reads the client id, or as much of it as counts, from the `length` bytes after the header.
    async fn identify(&mut self, length: usize) -> io::Result<()> {
        self.source.fill(&mut self.rest, length.min(ID_LENGTH_BYTES)).await?;
        let id_bytes = self.rest.first_chunk().map_or(0, |&bytes| i16::from_be_bytes(bytes).max(0) as usize);
        self.source.fill(&mut self.rest, length.min(ID_LENGTH_BYTES + id_bytes.min(CLIENT_ID_BYTES))).await?;
        self.client.caller.identify(&String::from_utf8_lossy(self.rest.get(ID_LENGTH_BYTES..).unwrap_or_default()));
        Ok(())
    }
}

impl Protocol for Kafka {
    const ORDERED: bool = true;
    type Frame = Frame;

    fn source(&self) -> &Source {
        &self.source
    }

    async fn announce(&mut self) -> io::Result<Option<Cost>> {
        match self.source.fill(&mut self.prefix, SIZE_BYTES).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && self.prefix.is_empty() => return Ok(None),
            result => result?,
        }
        let (size, limit) = (self.size(), self.shard.common.config.request_max_bytes);
        if !(HEADER_BYTES..=limit).contains(&size) {
            let range = format!("from {HEADER_BYTES} to {limit} (socket.request.max.bytes)");
            return Err(invalid(format!("a Kafka request has the size {size}, which is not {range}")));
        }
        self.source.fill(&mut self.prefix, SIZE_BYTES + HEADER_BYTES).await?;
        let (key, length) = ((&self.prefix[SIZE_BYTES..]).get_i16(), size - HEADER_BYTES);
        if key != ProduceRequest::API.key && size > MAX_BODY_BYTES {
            return Err(invalid(format!("a request for Kafka API {key} has {size} bytes, over {MAX_BODY_BYTES}")));
        }
        self.identify(length).await?;
        let unread = length - self.rest.len();
        if key != ProduceRequest::API.key {
            return Ok(Some(Cost { weight: ALONE, body_bytes: unread, payload_bytes: 0 }));
        }
        self.prepaid = self.client.caller.pace_produce(unread, &self.source).await?;
        // Its weight stands for its response, which can be about this large.
        Ok(Some(Cost { weight: size / 4, body_bytes: 0, payload_bytes: unread }))
    }

    async fn receive(&mut self) -> io::Result<Frame> {
        let length = self.size() - HEADER_BYTES;
        let rest = self.source.complete(&self.rest, length).await?;
        self.rest.clear();
        self.prepaid.settle();
        let mut header = &self.prefix[SIZE_BYTES..];
        let (key, version, correlation_id) = (header.get_i16(), header.get_i16(), header.get_i32());
        self.prefix.clear();
        Ok(Frame { key, version, correlation_id, rest: Bytes::from(rest).into() })
    }

    fn request_type(frame: &Frame) -> Option<RequestType> {
        RequestType::kafka(frame.key)
    }

    async fn start(&mut self, frame: Frame, memory: Option<Permit>) -> io::Result<BoxedLocal<Reply>> {
        let Frame { key, version, correlation_id, rest } = frame;
        let Some(&api) = APIS.iter().find(|api| api.key == key) else {
            return Err(invalid(format!("it asked for Kafka API {key}, which this broker does not serve")));
        };
        self.login.check(sasl::is_for_login(api))?;
        let (exchange, name) = (Exchange { api, version, correlation_id }, api.name);
        if !api.versions.contains(&version) {
            if api == ApiVersionsRequest::API {
                let response = cluster::api_versions(ErrorCode::UNSUPPORTED_VERSION);
                return Ok(ready(respond(Exchange { version: 0, ..exchange }, &response)).boxed_local());
            }
            let (oldest, newest) = (api.versions.start(), api.versions.end());
            return Err(invalid(format!("it sent version {version} of Kafka's {name}, not {oldest} to {newest}")));
        }
        // Produce requests pile up, so each may list little more than it has batches for.
        let entries = if api == ProduceRequest::API { MAX_ENTRIES.min(64 + rest.len() / 32) } else { MAX_ENTRIES };
        let malformed = |cause| invalid(format!("its Kafka {name} request of version {version} is malformed: {cause}"));
        let client_id =
            if api == JoinGroupRequest::API { Exchange::client_id(&rest).into_owned() } else { String::new() };
        Ok(match exchange.decode_request(rest, entries).map_err(malformed)? {
            Request::Produce(request) => {
                produce::start(&self.client, &mut self.unnamed, exchange, request, memory).await?
            }
            // Apart from `answer`, so that one that waits has no room for other requests.
            Request::Fetch(request) => {
                let client = self.client.clone();
                async move { fetch::fetch(&client, exchange, request).await }.boxed_local()
            }
            Request::SaslHandshake(request) => {
                ready(respond(exchange, &sasl::handshake(&self.shard, &mut self.login, &request))).boxed_local()
            }
            Request::SaslAuthenticate(request) => {
                let response = Box::pin(sasl::authenticate(&self.shard, &mut self.login, request)).await;
                ready(respond(exchange, &response)).boxed_local()
            }
            request => answer(self.client.clone(), exchange, client_id, request).boxed_local(),
        })
    }
}

async fn answer(client: Rc<Client>, exchange: Exchange, client_id: String, request: Request) -> Reply {
    let (caller, version) = (&client.caller, exchange.version);
    match request {
        Request::Produce(_) | Request::Fetch(_) | Request::SaslHandshake(_) | Request::SaslAuthenticate(_) => {
            unreachable!("`start` takes these")
        }
        Request::ListOffsets(request) => respond(exchange, &offsets::list(caller, version, request).await),
        Request::DeleteRecords(request) => respond(exchange, &trim::delete_records(caller, request).await),
        Request::OffsetForLeaderEpoch(request) => respond(exchange, &offsets::epoch_ends(caller, request).await),
        Request::DescribeProducers(request) => respond(exchange, &producers::describe(caller, request).await),
        Request::ApiVersions(_) => respond(exchange, &cluster::api_versions(ErrorCode::NONE)),
        Request::Metadata(request) => respond(exchange, &cluster::metadata(&client, version, request).await),
        Request::DescribeQuorum(request) => respond(exchange, &quorum::describe(caller, request).await),
        Request::AddRaftVoter(request) => respond(exchange, &quorum::add_voter(caller, request).await),
        Request::RemoveRaftVoter(request) => respond(exchange, &quorum::remove_voter(caller, request).await),
        Request::DescribeCluster(request) => respond(exchange, &cluster::describe(&client, &request)),
        Request::InitProducerId(request) if request.transactional_id.is_some() => {
            respond(exchange, &transactions::init(caller, version, request).await)
        }
        Request::AddPartitionsToTxn(request) => {
            respond(exchange, &transactions::add_partitions(caller, version, request).await)
        }
        Request::AddOffsetsToTxn(request) => {
            respond(exchange, &transactions::add_offsets(caller, version, request).await)
        }
        Request::TxnOffsetCommit(request) => {
            respond(exchange, &transactions::commit_offsets(caller, version, request).await)
        }
        Request::EndTxn(request) => respond(exchange, &transactions::end(caller, version, request).await),
        Request::WriteTxnMarkers(request) => respond(exchange, &transactions::write_markers(caller, request).await),
        Request::DescribeTransactions(request) => respond(exchange, &transactions::describe(caller, request).await),
        Request::ListTransactions(request) => respond(exchange, &transactions::list(caller, request).await),
        Request::InitProducerId(_) => respond(exchange, &produce::init(caller).await),
        Request::FindCoordinator(request) => respond(exchange, &groups::find(&client, version, request).await),
        Request::JoinGroup(request) => respond(exchange, &groups::join(&client, version, client_id, request).await),
        Request::SyncGroup(request) => respond(exchange, &groups::sync(caller, request).await),
        Request::Heartbeat(request) => respond(exchange, &groups::heartbeat(caller, request).await),
        Request::LeaveGroup(request) => respond(exchange, &groups::leave(caller, version, request).await),
        Request::DescribeGroups(request) => respond(exchange, &groups::describe(caller, request).await),
        Request::ListGroups(request) => respond(exchange, &groups::list(caller, request).await),
        Request::DeleteGroups(request) => respond(exchange, &groups::delete(caller, request).await),
        Request::OffsetCommit(request) => respond(exchange, &group_offsets::commit(caller, request).await),
        Request::OffsetFetch(request) => respond(exchange, &group_offsets::fetch(caller, version, request).await),
        Request::OffsetDelete(request) => respond(exchange, &group_offsets::delete(caller, request).await),
        Request::CreateTopics(request) => respond(exchange, &create::topics(caller, request).await),
        Request::DeleteTopics(request) => respond(exchange, &topics::delete(caller, version, request).await),
        Request::CreatePartitions(request) => respond(exchange, &topics::add_partitions(caller, request).await),
        Request::AlterPartitionReassignments(request) => respond(exchange, &replicas::reassign(caller, request).await),
        Request::ListPartitionReassignments(request) => respond(exchange, &replicas::list(caller, request)),
        Request::ElectLeaders(request) => respond(exchange, &replicas::elect(caller, request).await),
        Request::DescribeLogDirs(request) => respond(exchange, &replicas::log_dirs(caller, request).await),
        Request::DescribeAcls(request) => respond(exchange, &acls::describe(caller, request).await),
        Request::CreateAcls(request) => respond(exchange, &acls::create(caller, request).await),
        Request::DeleteAcls(request) => respond(exchange, &acls::delete(caller, request).await),
        Request::DescribeClientQuotas(request) => respond(exchange, &quotas::describe(caller, request).await),
        Request::AlterClientQuotas(request) => respond(exchange, &quotas::alter(caller, request).await),
        Request::DescribeUserScramCredentials(request) => respond(exchange, &users::describe(caller, request).await),
        Request::AlterUserScramCredentials(request) => respond(exchange, &users::alter(caller, request).await),
        Request::AlterConfigs(request) => respond(exchange, &configs::replace(caller, request).await),
        Request::IncrementalAlterConfigs(request) => respond(exchange, &configs::alter(caller, request, false).await),
        Request::DescribeConfigs(request) => respond(exchange, &configs::describe(caller, request)),
    }
}

fn respond(exchange: Exchange, response: &impl Field) -> Reply {
    Reply::plain(exchange.encode_response(response).bytes)
}

/// Kafka's sizes and times are signed.
fn unsigned(value: i32) -> u32 {
    value.max(0) as u32
}
