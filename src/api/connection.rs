//! One client connection in either protocol: pipelined requests in, responses out, and the bounds on both.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;
use std::{io, mem};

use bytes::Bytes;
use futures_lite::future::{self, BoxedLocal};
use rustc_hash::FxHashMap;

use crate::broker::shard::Shard;
use crate::runtime::framed::FrameWriter;
use crate::runtime::net::Stream;
use crate::runtime::{self, Budget, Chunk, Notify, Permit, Task};

/// The weight of one connection's unanswered requests. Each counts as at least `MIN_REQUEST_BYTES`.
const IN_FLIGHT_BYTES: usize = 16 << 20;
const MIN_REQUEST_BYTES: usize = 16 << 10;
/// The weight of a request that waits until all before it are answered, and that those after it wait for.
pub const ALONE: usize = IN_FLIGHT_BYTES;
/// The most that a request may have besides record batches.
pub const MAX_BODY_BYTES: usize = 4 << 20;
/// Small requests can have large responses. A client that lets more than this pile up loses its connection.
const MAX_FINISHED_BYTES: usize = 64 << 20;
/// A larger frame needs room before it is read, and then has `LARGE_FRAME_TIMEOUT` to arrive. A smaller one is read
/// first, so that a sender who stalls in it holds up nobody else.
const LARGE_FRAME_BYTES: usize = 8 << 20;
const LARGE_FRAME_TIMEOUT: Duration = Duration::from_secs(30);

/// The receiving half of a connection. An error ends it, with a warning in the log if it is `InvalidData`.
pub trait Protocol {
    /// Whether responses must keep the order of their requests.
    const ORDERED: bool;
    type Frame;

    /// Reads just enough of the next request to know what it costs. None if the stream has ended.
    async fn announce(&mut self) -> io::Result<Option<Cost>>;

    /// Reads the rest of it.
    async fn receive(&mut self) -> io::Result<Self::Frame>;

    /// Does what must happen in the order of arrival. The future that it returns does the rest.
    async fn start(&mut self, frame: Self::Frame, memory: Option<Permit>) -> io::Result<BoxedLocal<Reply>>;
}

pub struct Cost {
    /// Held against its connection until it is answered.
    pub weight: usize,
    /// Held against its shard: its record batches.
    pub payload_bytes: usize,
}

pub enum Reply {
    Frame {
        head: Bytes,
        /// Record batches, each after the position in `head` at which it goes.
        chunks: Vec<(usize, Chunk)>,
        /// Held until the frame is sent.
        _unsent: Option<Permit>,
    },
    Silence,
    /// A producer that asked for no answers learns of an error only by losing its connection.
    HangUp(String),
}

impl Reply {
    pub fn plain(head: Bytes) -> Self {
        Self::Frame { head, chunks: Vec::new(), _unsent: None }
    }
}

struct Connection {
    shard: Rc<Shard>,
    in_flight: Budget,
    /// The requests at work, by order of arrival. Dropping one cancels it.
    working: RefCell<FxHashMap<u64, Task<()>>>,
    finished: RefCell<Vec<Finished>>,
    /// Of the responses in `finished`, without their record batches.
    finished_bytes: Cell<usize>,
    writer: Notify,
}

struct Finished {
    number: u64,
    reply: Reply,
    _slot: Permit,
}

pub async fn serve<P: Protocol>(shard: Rc<Shard>, stream: Stream, protocol: P) {
    let connection = Rc::new(Connection {
        shard,
        in_flight: Budget::new(IN_FLIGHT_BYTES),
        working: RefCell::default(),
        finished: RefCell::default(),
        finished_bytes: Cell::new(0),
        writer: Notify::new(),
    });
    let writing = connection.write(FrameWriter::new(stream.clone()), P::ORDERED);
    if let Err(error) = future::or(writing, connection.read(protocol)).await {
        report(&stream, &error);
    }
    drop(connection.working.take());
}

pub fn report(stream: &Stream, error: &io::Error) {
    match error.kind() {
        io::ErrorKind::InvalidData => tracing::warn!("closing the connection from {}: {error}", stream.peer_addr()),
        _ => tracing::debug!("the connection from {} ended: {error}", stream.peer_addr()),
    }
}

pub fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

impl Connection {
    async fn read(self: &Rc<Self>, mut protocol: impl Protocol) -> io::Result<()> {
        for number in 0.. {
            let Some(cost) = protocol.announce().await? else { break };
            let slot = self.in_flight.acquire(cost.weight.max(MIN_REQUEST_BYTES)).await;
            let (frame, memory) = self.receive(&mut protocol, cost.payload_bytes).await?;
            let work = protocol.start(frame, memory).await?;
            let connection = self.clone();
            let task = Task::spawn(async move {
                connection.finish(Finished { number, reply: work.await, _slot: slot });
            });
            self.working.borrow_mut().insert(number, task);
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    fn finish(&self, mut finished: Finished) {
        if self.finished_bytes.get() > MAX_FINISHED_BYTES {
            finished.reply = Reply::HangUp("it does not read its responses".to_owned());
        } else if let Reply::Frame { head, .. } = &finished.reply {
            self.finished_bytes.update(|bytes| bytes + head.len());
        }
        self.finished.borrow_mut().push(finished);
        self.writer.notify();
    }

    /// The frame, and its payload's share of the shard's memory. While there is none, the socket is not read.
    async fn receive<P: Protocol>(&self, protocol: &mut P, bytes: usize) -> io::Result<(P::Frame, Option<Permit>)> {
        if bytes == 0 {
            return Ok((protocol.receive().await?, None));
        }
        let (frame, _room) = if bytes > LARGE_FRAME_BYTES {
            let room = self.shard.arriving.acquire(bytes).await;
            let late = |_| invalid(format!("a frame of {bytes} bytes stalled"));
            (runtime::timeout(LARGE_FRAME_TIMEOUT, protocol.receive()).await.map_err(late)??, Some(room))
        } else {
            (protocol.receive().await?, None)
        };
        Ok((frame, Some(self.shard.unanswered.acquire(bytes).await)))
    }

    async fn write(&self, mut writer: FrameWriter, ordered: bool) -> io::Result<()> {
        let mut answered = 0;
        loop {
            self.writer.notified().await;
            let mut finished = self.finished.take();
            if ordered {
                finished.sort_by_key(|finished| finished.number);
                let due = finished.iter().zip(answered..).take_while(|(finished, next)| finished.number == *next);
                self.finished.replace(finished.split_off(due.count()));
                answered += finished.len() as u64;
            }
            let mut failure = None;
            for Finished { number, reply, .. } in &mut finished {
                self.working.borrow_mut().remove(number);
                match reply {
                    Reply::Frame { head, chunks, .. } => {
                        self.finished_bytes.update(|bytes| bytes - head.len());
                        queue(&mut writer, mem::take(head), mem::take(chunks));
                    }
                    Reply::Silence => {}
                    Reply::HangUp(cause) => {
                        failure = Some(io::Error::other(mem::take(cause)));
                        break;
                    }
                }
            }
            let sent = writer.flush().await?;
            self.shard.count(|counters| counters.fetched += sent);
            failure.map_or(Ok(()), Err)?;
            drop(finished);
            runtime::yield_if_needed().await;
        }
    }
}

fn queue(writer: &mut FrameWriter, mut head: Bytes, chunks: Vec<(usize, Chunk)>) {
    let mut queued = 0;
    for (position, chunk) in chunks {
        writer.queue_head(head.split_to(position - mem::replace(&mut queued, position)));
        writer.queue_chunk(chunk);
    }
    writer.queue_head(head);
}
