//! `AuthenticateRequest`, which is all that a connection may send before it has logged in.

use std::io;

use bytes::Bytes;
use millrace_wire::client::{Request, Response};
use millrace_wire::frame::{self, Limits};
use millrace_wire::login::{AuthenticateRequest, AuthenticateResponse, REQUEST_KIND};
use millrace_wire::{ErrorCode, Message, Refusal};

use crate::api::connection::invalid;
use crate::api::login::{Login, Progress};
use crate::broker::shard::Shard;
use crate::runtime::framed::{Frame, FrameReader};
use crate::runtime::net::Stream;

/// Serves one request at a time until the client has logged in.
pub async fn log_in(shard: &Shard, stream: &Stream, login: &mut Login) -> io::Result<()> {
    while let Some(body_bytes) = login.frame_limit() {
        // A small produce request is let in, to be told what is wrong.
        let mut reader = FrameReader::exact(stream.clone(), Limits { body_bytes, payload_bytes: body_bytes });
        let frame = reader.frame().await?.ok_or(io::ErrorKind::UnexpectedEof)?;
        if frame.header.kind != REQUEST_KIND {
            let refusal = ErrorCode::SASL_AUTHENTICATION_FAILED.because("this listener needs a SASL user and password");
            stream.write_all(&frame::encode(frame.header.request_id, &Response::from(refusal), 0)).await?;
            return Err(invalid("it sent a request before it logged in: turn SASL on in the client"));
        }
        stream.write_all(&authenticate(shard, login, frame).await?).await?;
        login.check(true)?;
    }
    Ok(())
}

/// The response to a frame of the kind `REQUEST_KIND`.
pub async fn authenticate(shard: &Shard, login: &mut Login, Frame { header, body, .. }: Frame) -> io::Result<Bytes> {
    let Ok(Request::Authenticate(request)) = Request::decode(header.kind, &body) else {
        return Err(invalid("its AuthenticateRequest is malformed"));
    };
    let response = answer(shard, login, request).await.map_or_else(Response::from, Response::from);
    Ok(frame::encode(header.request_id, &response, 0))
}

async fn answer(
    shard: &Shard,
    login: &mut Login,
    request: AuthenticateRequest,
) -> Result<AuthenticateResponse, Refusal> {
    request.mechanism.map_or(Ok(()), |mechanism| login.choose(shard, &mechanism))?;
    let Progress { token, is_done, lifetime } = login.answer(shard, request.token).await?;
    Ok(AuthenticateResponse { token, done: is_done, session_lifetime_ms: lifetime.as_millis() as u64 })
}
