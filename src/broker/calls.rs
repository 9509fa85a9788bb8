//! Calls from a shard to a shard of any broker. Each pair has one connection on the peer port, opened when it is needed.
//!
//! Calls are started in the order in which they were made, and replies come as each is ready. Whatever gathers while
//! the socket is busy goes out in one write.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use async_channel::Sender;
use bytes::Bytes;
use futures_lite::future::{self, BoxedLocal, FutureExt};
use millrace_wire::frame::{self, Limits};
use millrace_wire::peer::{Call, CallOutcome, OpenCalls, Opening, PeerHello, Reply};
use millrace_wire::{BrokerId, ErrorCode, Message, Refusal};
use rustc_hash::FxHashMap;

use super::peers::{self, Connection};
use super::shard::Shard;
use crate::replication::StreamId;
use crate::runtime::framed::{Frame, FrameReader, FrameWriter};
use crate::runtime::{self, Budget, Notify, Permit, Task};

const LIMITS: Limits = Limits { body_bytes: 4 << 20, payload_bytes: 0 };
/// A broker that takes longer over any call loses the connection.
const PATIENCE: Duration = Duration::from_secs(10);
const DEAD_LINK: Duration = Duration::from_secs(5);
/// Of the calls that are under way on one connection, at either end.
const MAX_CALL_BYTES: usize = 16 << 20;
/// What a call takes besides its frame.
const CALL_BYTES: usize = 512;

type Peer = (BrokerId, u16);
/// Dropping a task closes its connection.
type Connections<T> = RefCell<FxHashMap<Peer, (T, Task<()>)>>;

#[derive(Default)]
pub(super) struct Calls {
    outbound: Connections<Rc<Link>>,
    inbound: Connections<StreamId>,
}

/// Dropping it fails its calls.
struct Link {
    queue: Queue,
    waiting: RefCell<FxHashMap<u64, (Sender<Reply>, Permit)>>,
    ids: Cell<u64>,
    budget: Budget,
}

/// Frames to send, each with any memory that it holds until then.
#[derive(Default)]
struct Queue {
    frames: RefCell<Vec<(Bytes, Option<Permit>)>>,
    queued: Notify,
}

impl Queue {
    fn push(&self, frame: Bytes, memory: Option<Permit>) {
        self.frames.borrow_mut().push((frame, memory));
        self.queued.notify();
    }

    async fn send_all(&self, mut writer: FrameWriter) -> io::Result<()> {
        loop {
            let frames = self.frames.take();
            frames.iter().for_each(|(frame, _)| writer.queue_head(frame.clone()));
            writer.flush().await?;
            drop(frames);
            self.queued.notified().await;
        }
    }
}

fn decode<M: Message>(frame: &Frame) -> io::Result<M> {
    M::decode(frame.header.kind, &frame.body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

fn log_end(broker: BrokerId, ended: io::Result<()>) {
    match ended {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => {
            tracing::warn!("closing a connection for calls with broker {broker}: {error}");
        }
        ended => tracing::debug!("a connection for calls with broker {broker} ended: {ended:?}"),
    }
}

/// Whether a connection that begins with a frame of this kind is for [`Shard::take_calls`].
pub(super) fn opens_calls(kind: u16) -> bool {
    kind == Opening::from(OpenCalls::default()).kind()
}

impl Shard {
    /// One try. A refusal that is retriable may mean that the call was lost, or that its reply was.
    pub(super) fn call(
        self: &Rc<Self>,
        broker: BrokerId,
        shard: u16,
        call: Call,
    ) -> BoxedLocal<Result<Reply, Refusal>> {
        let (own, peer) = (self.clone(), (broker, shard));
        let sent = if broker == self.common.config.broker_id { Err(call) } else { Ok(self.send_call(peer, &call)) };
        async move {
            let reply = match sent {
                Err(call) => Some(own.answer_call(call).await.await),
                Ok(None) => None,
                Ok(Some((link, replied))) => match runtime::timeout(PATIENCE, replied.recv()).await {
                    Ok(reply) => reply.ok(),
                    Err(_) => {
                        own.hang_up(peer, &link);
                        None
                    }
                },
            };
            match reply {
                None => Err(ErrorCode::REQUEST_TIMED_OUT.because(format!("broker {broker} has not answered"))),
                Some(Reply::Outcome(CallOutcome { code, message })) if !code.is_ok() => Err(code.because(message)),
                Some(reply) => Ok(reply),
            }
        }
        .boxed_local()
    }

    /// Returns once the call has its place behind earlier ones.
    async fn answer_call(self: &Rc<Self>, call: Call) -> BoxedLocal<Reply> {
        let outcome = match call {
            Call::Watermarks(call) => return self.clone().own_watermarks(call).boxed_local(),
            call => self.deliver(call).await,
        };
        async move {
            let refused = |Refusal { code, message }| CallOutcome { code, message };
            outcome.await.map_or_else(refused, |()| CallOutcome::default()).into()
        }
        .boxed_local()
    }

    /// None if too much is under way.
    fn send_call(self: &Rc<Self>, peer: Peer, call: &Call) -> Option<(Weak<Link>, async_channel::Receiver<Reply>)> {
        let mut outbound = self.calls.outbound.borrow_mut();
        let (link, _) = outbound.entry(peer).or_insert_with(|| {
            let (queue, waiting, ids) = Default::default();
            let link = Rc::new(Link { queue, waiting, ids, budget: Budget::new(MAX_CALL_BYTES) });
            link.queue.push(frame::encode(0, &Opening::from(OpenCalls { shard: self.index }), 0), None);
            let (shard, own) = (self.clone(), link.clone());
            let task = Task::spawn(async move {
                log_end(peer.0, shard.run_link(peer, &own).await);
                shard.hang_up(peer, &Rc::downgrade(&own));
            });
            (link, task)
        });
        let id = link.ids.replace(link.ids.get() + 1);
        let frame = frame::encode(id, call, 0);
        let memory = link.budget.try_acquire(CALL_BYTES + frame.len())?;
        let (reply, replied) = async_channel::bounded(1);
        link.waiting.borrow_mut().insert(id, (reply, memory));
        link.queue.push(frame, None);
        Some((Rc::downgrade(link), replied))
    }

    async fn run_link(&self, (broker, shard): Peer, link: &Link) -> io::Result<()> {
        let endpoint = self.metadata().brokers.get(&broker).ok_or(io::ErrorKind::NotFound)?.peer.clone();
        let dialled = peers::dial(&self.common.control.local, broker, &endpoint, Some(shard)).await;
        let Connection { mut reader, writer, .. } = dialled.map_err(io::Error::other)?;
        reader.set_limits(LIMITS);
        reader.stream().limit_unacknowledged(DEAD_LINK)?;
        let receive = async {
            while let Some(frame) = reader.frame().await? {
                let reply = decode(&frame)?;
                let caller = link.waiting.borrow_mut().remove(&frame.header.request_id);
                caller.into_iter().for_each(|(caller, _)| _ = caller.try_send(Reply::clone(&reply)));
                runtime::yield_if_needed().await;
            }
            Ok(())
        };
        future::or(link.queue.send_all(writer), receive).await
    }

    fn hang_up(&self, peer: Peer, link: &Weak<Link>) {
        let is_current = self.calls.outbound.borrow().get(&peer).is_some_and(|(it, _)| Rc::as_ptr(it) == link.as_ptr());
        let closed = is_current.then(|| self.calls.outbound.borrow_mut().remove(&peer)).flatten();
        closed.inspect(|(link, _)| link.waiting.borrow_mut().clear());
    }

    /// `accepted` tells which of a shard's connections is the later.
    pub(super) async fn take_calls(
        self: &Rc<Self>,
        hello: &PeerHello,
        accepted: StreamId,
        mut reader: FrameReader,
        writer: FrameWriter,
    ) -> io::Result<()> {
        let Opening::Calls(OpenCalls { shard }) = decode(&reader.frame().await?.ok_or(io::ErrorKind::UnexpectedEof)?)?;
        let (own, peer) = (self.clone(), (hello.broker, shard));
        if self.calls.inbound.borrow().get(&peer).is_none_or(|(earlier, _)| *earlier < accepted) {
            let task = Task::spawn(async move { log_end(peer.0, own.answer_calls(reader, writer).await) });
            let replaced = self.calls.inbound.borrow_mut().insert(peer, (accepted, task));
            drop(replaced);
        }
        Ok(())
    }

    async fn answer_calls(self: &Rc<Self>, mut reader: FrameReader, writer: FrameWriter) -> io::Result<()> {
        reader.set_limits(LIMITS);
        reader.stream().limit_unacknowledged(DEAD_LINK)?;
        let (queue, budget) = (Rc::new(Queue::default()), Budget::new(MAX_CALL_BYTES));
        let receive = async {
            while let Some(frame) = reader.frame().await? {
                let memory = budget.acquire(CALL_BYTES + frame.body.len()).await;
                let (reply, queue, id) =
                    (self.answer_call(decode(&frame)?).await, queue.clone(), frame.header.request_id);
                runtime::spawn(async move { queue.push(frame::encode(id, &reply.await, 0), Some(memory)) });
                runtime::yield_if_needed().await;
            }
            Ok(())
        };
        future::or(queue.send_all(writer), receive).await
    }
}
