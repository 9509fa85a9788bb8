//! The connections that carry replication, at both ends.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use async_channel::Receiver;
use futures_lite::future;
use millrace_wire::frame::Limits;
use millrace_wire::{BrokerId, Message};

use super::Shard;
use crate::broker::calls;
use crate::broker::peers::{self, Connection};
use crate::log::Log;
use crate::replication::{CatchUp, Replicas, StreamId};
use crate::runtime::framed::{FrameReader, FrameWriter};
use crate::runtime::{self, Chunk, Notify, Task};

const REDIAL_PAUSE: Duration = Duration::from_millis(50);
/// TCP's own back-off would keep a stream silent for minutes after a cut link has healed.
const DEAD_LINK: Duration = Duration::from_secs(5);
const UNREADABLE_PAUSE: Duration = Duration::from_secs(5);
const MAX_BODY_BYTES: usize = 32 << 20;
/// A leader sends any batch that it took, and its limit need not be ours.
const FROM_LEADER: Limits = Limits { body_bytes: MAX_BODY_BYTES, payload_bytes: i32::MAX as usize };
const FROM_FOLLOWER: Limits = Limits { body_bytes: MAX_BODY_BYTES, payload_bytes: 0 };

/// Dropping it closes the connection.
pub(super) struct StreamTask {
    wake: Rc<Notify>,
    _task: Task<()>,
}

impl Shard {
    pub(super) async fn feed_followers(self: Rc<Self>, connections: Receiver<Connection>) {
        while let Ok(connection) = connections.recv().await {
            self.feed(connection);
        }
    }

    fn feed(self: &Rc<Self>, connection: Connection) {
        let Connection { hello, mut reader, writer, .. } = connection;
        let stream = self.drive(|replicas| replicas.handle_accepted(hello.broker));
        reader.set_limits(FROM_FOLLOWER);
        self.open_stream(stream, hello.broker, async move |shard, wake| {
            if reader.header().await?.is_some_and(|first| calls::opens_calls(first.kind)) {
                return shard.take_calls(&hello, stream, reader, writer).await;
            }
            let receive = shard.receive(reader, |replicas, message, _| replicas.handle_from_follower(stream, message));
            future::or(receive, shard.send(writer, wake, |replicas| replicas.poll_to_follower(stream))).await
        });
    }

    /// Connects to a leader.
    pub(super) fn dial(self: &Rc<Self>, stream: StreamId, leader: BrokerId, its_shard: u16, again: bool) {
        self.open_stream(stream, leader, async move |shard, wake| {
            if again {
                runtime::sleep(REDIAL_PAUSE).await;
            }
            let endpoint = shard.metadata().brokers.get(&leader).ok_or(io::ErrorKind::NotFound)?.peer.clone();
            let dialled = peers::dial(&shard.common.control.local, leader, &endpoint, Some(its_shard)).await;
            let Connection { mut reader, writer, .. } = dialled.map_err(io::Error::other)?;
            reader.set_limits(FROM_LEADER);
            let receive = shard.receive(reader, |replicas, message, payload| {
                replicas.handle_from_leader(stream, message, payload);
            });
            let next = |replicas: &mut Replicas<Log>| Some((replicas.poll_to_leader(stream)?, Vec::new()));
            future::or(receive, shard.send(writer, wake, next)).await
        });
    }

    pub(super) fn wake_stream(&self, stream: StreamId) {
        if let Some(task) = self.streams.borrow().get(&stream) {
            task.wake.notify();
        }
    }

    pub(super) fn close_stream(&self, stream: StreamId) {
        let closed = self.streams.borrow_mut().remove(&stream);
        drop(closed);
    }

    /// Reads into memory, because a splice would make the live batches behind it on the stream wait for the disk.
    pub(super) fn catch_up(self: &Rc<Self>, request: CatchUp) {
        let shard = self.clone();
        runtime::spawn(async move {
            let CatchUp { partition, leader_epoch, from, max_bytes, .. } = request;
            let led = || shard.replicas.borrow().led_log(partition, leader_epoch).cloned();
            let nothing = || crate::log::Read { chunks: Vec::new(), bytes: 0, next_offset: from };
            let read = match led() {
                Ok(log) => log.read_into_memory(from, max_bytes).await,
                Err(_) => Ok(nothing()),
            };
            match read {
                Ok(read) => shard.drive(|replicas| replicas.handle_caught_up(request, read)),
                // The follower has been told to start afresh.
                Err(_) if led().is_ok_and(|log| from < log.start_offset()) => {
                    shard.drive(|replicas| replicas.handle_caught_up(request, nothing()));
                }
                Err(error) => {
                    // Damage has been logged already.
                    if led().is_ok_and(|log| !log.is_damaged()) {
                        tracing::error!("cannot read {partition} at offset {from} for a follower: {error}");
                    }
                    shard.drive(|replicas| replicas.handle_unreadable(request));
                    runtime::sleep(UNREADABLE_PAUSE).await;
                    shard.drive(|replicas| replicas.handle_read_again(request));
                }
            }
        });
    }

    fn open_stream(
        self: &Rc<Self>,
        stream: StreamId,
        peer: BrokerId,
        run: impl AsyncFnOnce(&Rc<Self>, &Notify) -> io::Result<()> + 'static,
    ) {
        let wake = Rc::new(Notify::new());
        let (shard, woken) = (self.clone(), wake.clone());
        let task = Task::spawn(async move {
            match run(&shard, &woken).await {
                Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                    tracing::warn!("closing a replication stream with broker {peer}: {error}");
                }
                ended => tracing::debug!("a replication stream with broker {peer} ended: {ended:?}"),
            }
            shard.end_stream(stream);
        });
        self.streams.borrow_mut().insert(stream, StreamTask { wake, _task: task });
    }

    fn end_stream(self: &Rc<Self>, stream: StreamId) {
        self.drive(|replicas| replicas.handle_closed(stream));
        self.close_stream(stream);
    }

    async fn receive<M: Message>(
        self: &Rc<Self>,
        mut reader: FrameReader,
        handle: impl Fn(&mut Replicas<Log>, M, bytes::Bytes),
    ) -> io::Result<()> {
        reader.stream().limit_unacknowledged(DEAD_LINK)?;
        while let Some(frame) = reader.frame().await? {
            let message = M::decode(frame.header.kind, &frame.body);
            let message = message.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
            self.drive(|replicas| handle(replicas, message, frame.payload.freeze()));
            runtime::yield_if_needed().await;
        }
        Ok(())
    }

    /// Asks for a message only when the socket has taken the last, so whatever gathers meanwhile goes out as one.
    async fn send<M: Message>(
        self: &Rc<Self>,
        mut writer: FrameWriter,
        wake: &Notify,
        next: impl Fn(&mut Replicas<Log>) -> Option<(M, Vec<Chunk>)>,
    ) -> io::Result<()> {
        loop {
            while let Some((message, chunks)) = self.drive(&next) {
                writer.queue(0, &message, chunks);
                let sent = writer.flush().await?;
                self.count(|counters| counters.replicated += sent);
                runtime::yield_if_needed().await;
            }
            wake.notified().await;
        }
    }
}
