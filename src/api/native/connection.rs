//! One client connection: pipelined requests in, responses out as they finish, and the bounds on both.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future;
use millrace_wire::client::Request;
use millrace_wire::frame::{Header, Limits};
use millrace_wire::{ErrorCode, Message};
use rustc_hash::FxHashMap;

use super::requests::{self, Reply};
use crate::broker::ops::MAX_FETCH_BYTES;
use crate::broker::shard::Shard;
use crate::runtime::framed::{self, Frame, FrameReader, FrameWriter};
use crate::runtime::net::Stream;
use crate::runtime::{self, Budget, Notify, Permit, Task};

const MAX_BODY_BYTES: usize = 4 << 20;
/// The bodies of one connection's unanswered requests. Each counts as at least `MIN_REQUEST_BYTES`.
const IN_FLIGHT_BYTES: usize = 16 << 20;
const MIN_REQUEST_BYTES: usize = 16 << 10;
/// A larger frame needs room before it is read, and then has `LARGE_FRAME_TIMEOUT` to arrive. A smaller one is read
/// first, so that a sender who stalls in it holds up nobody else.
const LARGE_FRAME_BYTES: usize = 8 << 20;
const LARGE_FRAME_TIMEOUT: Duration = Duration::from_secs(30);

struct Connection {
    shard: Rc<Shard>,
    in_flight: Budget,
    unsent: Budget,
    /// The requests at work, by order of arrival. Dropping one cancels it.
    working: RefCell<FxHashMap<u64, Task<()>>>,
    finished: RefCell<Vec<Finished>>,
    writer: Notify,
}

struct Finished {
    number: u64,
    request_id: u64,
    reply: Reply,
    _slot: Permit,
}

pub async fn serve(shard: Rc<Shard>, stream: Stream) {
    let (client, payload_bytes) = (stream.peer_addr(), shard.common.config.request_max_bytes);
    let (reader, writer) = framed::split(stream, Limits { body_bytes: MAX_BODY_BYTES, payload_bytes });
    let connection = Rc::new(Connection {
        shard,
        in_flight: Budget::new(IN_FLIGHT_BYTES),
        unsent: Budget::new(2 * MAX_FETCH_BYTES),
        working: RefCell::default(),
        finished: RefCell::default(),
        writer: Notify::new(),
    });
    if let Err(error) = future::or(connection.write(writer), connection.read(reader)).await {
        match error.kind() {
            io::ErrorKind::InvalidData => tracing::warn!("closing the connection from {client}: {error}"),
            _ => tracing::debug!("the connection from {client} ended: {error}"),
        }
    }
    drop(connection.working.take());
}

impl Connection {
    async fn read(self: &Rc<Self>, mut reader: FrameReader) -> io::Result<()> {
        for number in 0.. {
            let Some(header) = reader.header().await? else { break };
            let slot = self.in_flight.acquire(header.body_bytes.max(MIN_REQUEST_BYTES)).await;
            let Some((Frame { body, payload, .. }, memory)) = self.receive(&mut reader, header).await? else { break };

            let decoded = Request::decode(header.kind, &body);
            let request = decoded.map_err(|error| ErrorCode::INVALID_REQUEST.because(error.to_string()));
            let work = requests::start(&self.shard, request, payload, memory, &self.unsent).await;
            let connection = self.clone();
            let task = Task::spawn(async move {
                let reply = work.await;
                let finished = Finished { number, request_id: header.request_id, reply, _slot: slot };
                connection.finished.borrow_mut().push(finished);
                connection.writer.notify();
            });
            self.working.borrow_mut().insert(number, task);
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    /// The frame, and its payload's share of the shard's memory. While there is none, the socket is not read.
    async fn receive(&self, reader: &mut FrameReader, header: Header) -> io::Result<Option<(Frame, Option<Permit>)>> {
        let bytes = header.payload_bytes;
        if bytes == 0 {
            return Ok(reader.frame().await?.map(|frame| (frame, None)));
        }
        let (frame, _room) = if bytes > LARGE_FRAME_BYTES {
            let room = self.shard.arriving.acquire(bytes).await;
            let late = || io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {bytes} bytes stalled"));
            (runtime::timeout(LARGE_FRAME_TIMEOUT, reader.frame()).await.map_err(|_| late())??, Some(room))
        } else {
            (reader.frame().await?, None)
        };
        let memory = self.shard.unanswered.acquire(bytes).await;
        Ok(frame.map(|frame| (frame, Some(memory))))
    }

    async fn write(&self, mut writer: FrameWriter) -> io::Result<()> {
        loop {
            self.writer.notified().await;
            let mut finished = self.finished.take();
            let mut failure = None;
            for Finished { number, request_id, reply, .. } in &mut finished {
                self.working.borrow_mut().remove(number);
                match reply {
                    Reply::Plain(response) => writer.queue(*request_id, response, Vec::new()),
                    Reply::Fetched { response, chunks, .. } => {
                        writer.queue(*request_id, response, std::mem::take(chunks));
                    }
                    Reply::Silence => {}
                    Reply::HangUp(cause) => failure = Some(io::Error::other(std::mem::take(cause))),
                }
            }
            let sent = writer.flush().await?;
            self.shard.count(|counters| counters.fetched += sent);
            failure.map_or(Ok(()), Err)?;
            runtime::yield_if_needed().await;
        }
    }
}
