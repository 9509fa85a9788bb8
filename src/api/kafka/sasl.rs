//! SaslHandshake and SaslAuthenticate, and all that a connection may do before it has logged in.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use millrace_wire::kafka::*;
use millrace_wire::secret::Secret;
use millrace_wire::{ErrorCode, Refusal};

use super::{HEADER_BYTES, SIZE_BYTES, cluster};
use crate::api::connection::invalid;
use crate::api::login::{Login, Progress};
use crate::broker::shard::Shard;
use crate::runtime::framed::Source;
use crate::runtime::net::Stream;

/// Tagged fields in one of these requests.
const MAX_ENTRIES: usize = 64;

pub fn is_for_login(api: &Api) -> bool {
    api == SaslHandshakeRequest::API || api == SaslAuthenticateRequest::API
}

/// Serves one request at a time until the client has logged in. `prefix` is what has been read of the first.
pub async fn log_in(shard: &Shard, stream: &Stream, login: &mut Login, prefix: &mut Vec<u8>) -> io::Result<()> {
    // It has no buffer, so what follows the login stays in the socket.
    let (mut source, mut is_raw) = (Source::new(stream.clone(), 0), false);
    while let Some(limit) = login.frame_limit() {
        source.fill(prefix, SIZE_BYTES).await?;
        let (size, mut frame) = ((&prefix[..]).get_u32() as usize, Vec::new());
        if size > limit {
            return Err(invalid(format!("it sent a frame of more than {limit} bytes before it logged in")));
        }
        prefix.clear();
        source.fill(&mut frame, size).await?;
        let response = match is_raw {
            true => answer_raw(shard, login, frame.into()).await?,
            false => answer_frame(shard, login, Bytes::from(frame).into(), &mut is_raw).await?,
        };
        stream.write_all(&response).await?;
        login.check(true)?;
    }
    Ok(())
}

/// There is no way to tell of an error but to hang up.
async fn answer_raw(shard: &Shard, login: &mut Login, token: Bytes) -> io::Result<Bytes> {
    let Secret(token) = login.answer(shard, Secret(token)).await.map_err(io::Error::other)?.token;
    Ok([&(token.len() as u32).to_be_bytes()[..], &token].concat().into())
}

async fn answer_frame(shard: &Shard, login: &mut Login, mut frame: BytesMut, is_raw: &mut bool) -> io::Result<Bytes> {
    let unexpected = || invalid("it must log in before any request but ApiVersions: turn SASL on in the client");
    if frame.len() < HEADER_BYTES {
        return Err(unexpected());
    }
    let (key, version, correlation_id) = (frame.get_i16(), frame.get_i16(), frame.get_i32());
    let is_allowed = |api: &&Api| api.key == key && (is_for_login(api) || *api == ApiVersionsRequest::API);
    let api = APIS.iter().copied().find(is_allowed).ok_or_else(unexpected)?;
    let exchange = Exchange { api, version, correlation_id };
    if !api.versions.contains(&version) {
        if is_for_login(api) {
            return Err(invalid(format!("it sent the unknown version {version} of Kafka's {}", api.name)));
        }
        let response = cluster::api_versions(ErrorCode::UNSUPPORTED_VERSION);
        return Ok(Exchange { version: 0, ..exchange }.encode_response(&response).bytes);
    }
    let malformed = |cause| invalid(format!("its Kafka {} request is malformed: {cause}", api.name));
    Ok(match exchange.decode_request(frame, MAX_ENTRIES).map_err(malformed)? {
        Request::SaslHandshake(request) => {
            *is_raw = version == 0;
            exchange.encode_response(&handshake(shard, login, &request)).bytes
        }
        Request::SaslAuthenticate(request) => {
            exchange.encode_response(&authenticate(shard, login, request).await).bytes
        }
        _ => exchange.encode_response(&cluster::api_versions(ErrorCode::NONE)).bytes,
    })
}

pub fn handshake(shard: &Shard, login: &mut Login, request: &SaslHandshakeRequest) -> SaslHandshakeResponse {
    let code = login.choose(shard, &request.mechanism).map_or_else(|refusal| refusal.code, |()| ErrorCode::NONE);
    SaslHandshakeResponse { code, mechanisms: login.mechanisms() }
}

pub async fn authenticate(
    shard: &Shard,
    login: &mut Login,
    request: SaslAuthenticateRequest,
) -> SaslAuthenticateResponse {
    match login.answer(shard, request.token).await {
        Ok(Progress { token, lifetime, .. }) => {
            SaslAuthenticateResponse { token, session_lifetime_ms: lifetime.as_millis() as i64, ..Default::default() }
        }
        Err(Refusal { code, message }) => {
            SaslAuthenticateResponse { code, message: Some(message), ..Default::default() }
        }
    }
}
