//! One client connection in either protocol: pipelined requests in, responses out, and the bounds on both.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Instant;
use std::{io, mem};

use bytes::Bytes;
use futures_lite::future::{self, BoxedLocal};
use rustc_hash::FxHashMap;

use super::admission;
use super::stalls::{self, Hold, Holder, Stage};
use crate::broker::metrics::RequestType;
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

/// What a connection keeps between requests. Less only costs system calls and allocations.
struct Buffers {
    staging_bytes: usize,
    /// Places in its tables of requests and of what is to be sent.
    places: usize,
}

const AMPLE: Buffers = Buffers { staging_bytes: Source::STAGING_BYTES, places: 448 };
const AMPLE_BYTES: usize = 64 << 10;
const MEAGRE: Buffers = Buffers { staging_bytes: 512, places: 7 };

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

    fn request_type(frame: &Self::Frame) -> Option<RequestType>;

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
        unsent: Unsent,
    },
    Silence,
    /// A producer that asked for no answers learns of an error only by losing its connection.
    HangUp(String),
}

impl Reply {
    pub fn plain(head: Bytes) -> Self {
        Self::Frame { head, chunks: Vec::new(), unsent: Unsent::default() }
    }
}

struct Connection {
    shard: Rc<Shard>,
    stream: Stream,
    in_flight: Budget,
    /// The memory for the frame whose bytes are awaited.
    arriving: Cell<Option<(Stage, usize)>>,
    received: Cell<u64>,
    /// The requests at work, by order of arrival. Dropping one cancels it.
    working: RefCell<FxHashMap<u64, Working>>,
    finished: RefCell<Vec<Finished>>,
    /// Of the responses in `finished`, without their record batches.
    finished_bytes: Cell<usize>,
    /// Of the shard's memory, for those and for the responses that are being sent.
    unsent_bytes: Cell<usize>,
    flushes: Cell<u64>,
    writer: Notify,
    /// Why it must close to save memory.
    eviction: Cell<&'static str>,
    evicted: Notify,
}

type Working = (Task<()>, Option<Permit>);

struct Finished {
    number: u64,
    reply: Reply,
    unsent_bytes: usize,
    _slot: Permit,
    _head: Permit,
}

/// Records a request however it ends. Those whose clients give up are the slowest, and a stall must show.
struct Timed {
    connection: Rc<Connection>,
    request_type: Option<RequestType>,
    began: Instant,
}

impl Drop for Timed {
    fn drop(&mut self) {
        if let Some(request_type) = self.request_type {
            self.connection.shard.requests.borrow_mut().record(request_type, self.began.elapsed());
        }
    }
}

pub async fn serve<P: Protocol>(shard: Rc<Shard>, stream: Stream, protocol: impl FnOnce(Source) -> P) {
    shard.budgets.weigh_pipes(shard.common.router.shards());
    let ample = shard.budgets.buffers.try_acquire(AMPLE_BYTES);
    let Buffers { staging_bytes, places } = if ample.is_some() { AMPLE } else { MEAGRE };
    let connection = Rc::new(Connection {
        shard,
        stream: stream.clone(),
        in_flight: Budget::new(IN_FLIGHT_BYTES),
        arriving: Cell::default(),
        received: Cell::default(),
        working: RefCell::default(),
        finished: RefCell::default(),
        finished_bytes: Cell::default(),
        unsent_bytes: Cell::default(),
        flushes: Cell::default(),
        writer: Notify::new(),
        eviction: Cell::default(),
        evicted: Notify::new(),
    });
    stalls::watch(&connection.shard, Rc::<Connection>::downgrade(&connection));
    let evicted = async {
        connection.evicted.notified().await;
        Err(invalid(connection.eviction.get()))
    };
    let writing = connection.write(P::ORDERED, places);
    let reading = connection.read(protocol(Source::new(stream.clone(), staging_bytes)));
    if let Err(error) = future::or(evicted, future::or(writing, reading)).await {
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
    async fn read<P: Protocol>(self: &Rc<Self>, mut protocol: P) -> io::Result<()> {
        while let Some(cost) = protocol.announce().await? {
            let weight = cost.weight.max(MIN_REQUEST_BYTES);
            let slot = self.in_flight.acquire(weight).await;
            let (budgets, is_alone) = (&self.shard.budgets, self.in_flight.used() == weight);
            let (frame, memory) = admission::receive(budgets, &mut protocol, &cost, is_alone, &self.arriving).await?;
            let number = self.received.replace(self.received.get() + 1);
            let (stored, working) = if cost.payload_bytes > 0 { (memory, None) } else { (None, memory) };
            let timed =
                Timed { connection: self.clone(), request_type: P::request_type(&frame), began: Instant::now() };
            let work = protocol.start(frame, stored).await?;
            let task = Task::spawn(async move {
                timed.connection.finish(number, work.await, slot);
                drop(timed);
            });
            self.working.borrow_mut().insert(number, (task, working));
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    fn finish(&self, number: u64, reply: Reply, slot: Permit) {
        let (head_bytes, batch_bytes) = match &reply {
            Reply::Frame { head, unsent, .. } => (head.len(), unsent.bytes()),
            Reply::Silence | Reply::HangUp(_) => (0, 0),
        };
        if let Some(cause) = self.refuse_response(head_bytes) {
            return self.evict(cause);
        }
        let head = self.shard.budgets.unsent.take(RESPONSE_BYTES + head_bytes);
        let unsent_bytes = head.bytes() + batch_bytes;
        self.finished_bytes.update(|bytes| bytes + head_bytes);
        self.unsent_bytes.update(|bytes| bytes + unsent_bytes);
        self.finished.borrow_mut().push(Finished { number, reply, unsent_bytes, _slot: slot, _head: head });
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

    async fn write(&self, ordered: bool, kept_places: usize) -> io::Result<()> {
        let (mut writer, mut answered) = (FrameWriter::new(self.stream.clone()), 0);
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
            self.flushes.update(|flushes| flushes + 1);
            finished.into_iter().for_each(|sent| self.unsent_bytes.update(|bytes| bytes - sent.unsent_bytes));
            if self.working.borrow().len() <= kept_places / 2 {
                self.working.borrow_mut().shrink_to(kept_places);
            }
            writer.shrink_to(kept_places);
            runtime::yield_if_needed().await;
        }
    }
}

impl Holder for Connection {
    fn hold(&self, stage: Stage) -> Option<Hold> {
        match stage {
            Stage::Arriving | Stage::ArrivingLarge => {
                let (_, bytes) = self.arriving.get().filter(|&(held, _)| held == stage)?;
                Some(Hold { bytes, turn: self.received.get(), moved: self.stream.received_bytes() })
            }
            Stage::Working => {
                let working = self.working.borrow();
                let held = working.iter().filter_map(|(&number, (_, memory))| Some((number, memory.as_ref()?.bytes())));
                let (turn, bytes) = held.reduce(|(oldest, sum), (number, bytes)| (oldest.min(number), sum + bytes))?;
                Some(Hold { bytes, turn, moved: 0 })
            }
            Stage::Unsent => {
                let bytes = Some(self.unsent_bytes.get()).filter(|&bytes| bytes > 0)?;
                // With nothing in the socket, it is the disk or an earlier request that is slow.
                let backlog = Some(self.stream.backlog_bytes()).filter(|&backlog| backlog > 0)?;
                Some(Hold { bytes, turn: self.flushes.get(), moved: self.stream.sent_bytes().saturating_sub(backlog) })
            }
        }
    }

    fn evict(&self, cause: &'static str) {
        self.eviction.set(cause);
        self.evicted.notify();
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
