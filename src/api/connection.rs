//! One client connection in either protocol: pipelined requests in, responses out, and the bounds on both.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::Rc;
use std::{io, mem};

use bytes::Bytes;
use futures_lite::future::{self, BoxedLocal};
use rustc_hash::FxHashMap;

use super::admission::{self, unless_stalled};
use crate::broker::ops::Unsent;
use crate::broker::shard::Shard;
use crate::runtime::framed::{FrameWriter, Source};
use crate::runtime::net::Stream;
use crate::runtime::{self, Budget, Chunk, Notify, Permit, Task};

/// The weight of one connection's unanswered requests. Each counts as at least `MIN_REQUEST_BYTES`.
const IN_FLIGHT_BYTES: usize = 16 << 20;
const MIN_REQUEST_BYTES: usize = 16 << 10;
/// The weight of a request that waits until all before it are answered, and that those after it wait for.
pub const ALONE: usize = IN_FLIGHT_BYTES;
/// The most that a request may have besides record batches.
pub const MAX_BODY_BYTES: usize = 4 << 20;
/// Of responses that wait on a connection: what never costs it that connection.
const FREE_FINISHED_BYTES: usize = 8 << 10;
/// A response's places in queues.
const RESPONSE_BYTES: usize = 256;
/// The room in its table of requests that an idle connection keeps.
const KEPT_REQUESTS: usize = 64;

/// The receiving half of a connection. An error ends it, with a warning in the log if it is `InvalidData`.
pub trait Protocol {
    /// Whether responses must keep the order of their requests.
    const ORDERED: bool;
    type Frame;

    fn source(&self) -> &Source;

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
    /// These two are what is left to read. Only a produce request has a payload.
    pub body_bytes: usize,
    pub payload_bytes: usize,
}

pub enum Reply {
    Frame {
        head: Bytes,
        /// Record batches, each after the position in `head` at which it goes.
        chunks: Vec<(usize, Chunk)>,
        /// Held until the frame is sent.
        _unsent: Unsent,
    },
    Silence,
    /// A producer that asked for no answers learns of an error only by losing its connection.
    HangUp(String),
    /// The connection is closed to save memory, which is worth a warning.
    Evict(&'static str),
}

impl Reply {
    pub fn plain(head: Bytes) -> Self {
        Self::Frame { head, chunks: Vec::new(), _unsent: Unsent::default() }
    }
}

struct Connection {
    shard: Rc<Shard>,
    stream: Stream,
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
    _head: Permit,
}

pub async fn serve<P: Protocol>(shard: Rc<Shard>, stream: Stream, protocol: P) {
    let connection = Rc::new(Connection {
        shard,
        stream: stream.clone(),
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
            let weight = cost.weight.max(MIN_REQUEST_BYTES);
            let slot = self.in_flight.acquire(weight).await;
            let (budgets, is_alone) = (&self.shard.budgets, self.in_flight.used() == weight);
            let (frame, memory) = admission::receive(budgets, &self.stream, &mut protocol, &cost, is_alone).await?;
            let (stored, working) = if cost.payload_bytes > 0 { (memory, None) } else { (None, memory) };
            let work = protocol.start(frame, stored).await?;
            let task = Task::spawn(self.clone().work(number, work, slot, working));
            self.working.borrow_mut().insert(number, task);
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    async fn work(self: Rc<Self>, number: u64, work: BoxedLocal<Reply>, slot: Permit, memory: Option<Permit>) {
        let budgets = &self.shard.budgets;
        let mut reply = match memory {
            None => work.await,
            Some(_) => unless_stalled(&budgets.working, || 0, pin!(work))
                .await
                .unwrap_or_else(|| Reply::Evict("it kept requests waiting while memory was short")),
        };
        let mut bytes = if let Reply::Frame { head, .. } = &reply { head.len() } else { 0 };
        if let Some(cause) = self.refuse_response(bytes) {
            (reply, bytes) = (Reply::Evict(cause), 0);
        }
        self.finished_bytes.update(|finished| finished + bytes);
        let head = budgets.unsent.take(RESPONSE_BYTES + bytes);
        self.finished.borrow_mut().push(Finished { number, reply, _slot: slot, _head: head });
        self.writer.notify();
    }

    /// Small requests can have large responses, whose size is known only once they exist. So they may overdraw the
    /// budget by a quarter, while the connections that have stalled are being closed.
    fn refuse_response(&self, bytes: usize) -> Option<&'static str> {
        let (unsent, waiting) = (&self.shard.budgets.unsent, self.finished_bytes.get());
        if waiting > unsent.limit() / 2 {
            Some("it does not read its responses")
        } else if waiting + bytes > FREE_FINISHED_BYTES && unsent.used() > unsent.limit() / 4 * 5 {
            Some("there is no memory for its responses")
        } else {
            None
        }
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
                    Reply::Evict(cause) => return Err(invalid(cause)),
                    Reply::HangUp(cause) => {
                        failure = Some(io::Error::other(mem::take(cause)));
                        break;
                    }
                }
            }
            self.working.borrow_mut().shrink_to(KEPT_REQUESTS);
            let unsent = &self.shard.budgets.unsent;
            let sent = unless_stalled(unsent, || self.stream.sent_bytes(), pin!(writer.flush())).await;
            let sent = sent.ok_or_else(|| invalid("it left its responses unread while memory was short"))??;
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
