//! Sending frames.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem;

use bytes::{Buf, Bytes};
use millrace_wire::{Message, frame};

use crate::runtime::disk::operations;
use crate::runtime::net::Stream;
use crate::runtime::tls::COPIED_BYTES;
use crate::runtime::{Chunk, FileRange, splice};

/// The kernel's limit for one vectored write.
const MOST_SLICES: usize = 1024;

/// Payload bytes, by the path that they took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SentBytes {
    pub cache: u64,
    pub copy: u64,
    pub splice: u64,
}

impl std::ops::AddAssign for SentBytes {
    fn add_assign(&mut self, more: Self) {
        self.cache += more.cache;
        self.copy += more.copy;
        self.splice += more.splice;
    }
}

enum Piece {
    Memory(Bytes),
    File(FileRange),
}

/// Queues frames, and sends them in as few writes as it can. The caller bounds the queue, by flushing it.
pub struct FrameWriter {
    stream: Stream,
    /// No piece is empty.
    pieces: VecDeque<Piece>,
    queued_bytes: usize,
    unreported: SentBytes,
}

impl FrameWriter {
    pub fn new(stream: Stream) -> Self {
        Self { stream, pieces: VecDeque::new(), queued_bytes: 0, unreported: SentBytes::default() }
    }

    /// Queues a whole frame.
    pub fn queue(&mut self, request_id: u64, message: &impl Message, payload: Vec<Chunk>) {
        self.queue_head(frame::encode(request_id, message, payload.iter().map(Chunk::len).sum()));
        payload.into_iter().for_each(|chunk| self.queue_chunk(chunk));
    }

    /// Queues bytes that are not payload: a greeting, or what `frame::encode` made.
    pub fn queue_head(&mut self, head: Bytes) {
        self.push(head.len(), Piece::Memory(head));
    }

    /// Queues part of the payload that the last head announced.
    pub fn queue_chunk(&mut self, chunk: Chunk) {
        let length = chunk.len();
        let (count, piece) = match chunk {
            Chunk::Memory(bytes) => (&mut self.unreported.cache, Piece::Memory(bytes)),
            Chunk::Copied(bytes) => (&mut self.unreported.copy, Piece::Memory(bytes)),
            Chunk::File(range) if self.stream.is_encrypted() => (&mut self.unreported.copy, Piece::File(range)),
            Chunk::File(range) => (&mut self.unreported.splice, Piece::File(range)),
        };
        *count += length as u64;
        self.push(length, piece);
    }

    /// What has been queued since the last flush.
    pub fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// Sends everything queued. If this fails or is cancelled, a frame may be cut short: drop the connection.
    pub async fn flush(&mut self) -> io::Result<SentBytes> {
        while let Some(first) = self.pieces.front() {
            match first {
                Piece::Memory(_) => self.send_from_memory().await?,
                Piece::File(range) => {
                    match self.stream.is_encrypted() {
                        true => Box::pin(copy(range, &self.stream)).await?,
                        false => splice::send(range, &self.stream).await?,
                    }
                    self.pieces.pop_front();
                }
            }
        }
        self.queued_bytes = 0;
        Ok(mem::take(&mut self.unreported))
    }

    /// Gives back the queue's room beyond so many heads and chunks.
    pub fn shrink_to(&mut self, pieces: usize) {
        self.pieces.shrink_to(pieces);
    }

    fn push(&mut self, length: usize, piece: Piece) {
        if length > 0 {
            self.queued_bytes += length;
            self.pieces.push_back(piece);
        }
    }

    async fn send_from_memory(&mut self) -> io::Result<()> {
        let leading = self.pieces.iter().take(MOST_SLICES).map_while(|piece| match piece {
            Piece::Memory(bytes) => Some(IoSlice::new(bytes)),
            Piece::File(_) => None,
        });
        let mut sent = self.stream.send(&leading.collect::<Vec<_>>()).await?;
        while let Some(Piece::Memory(bytes)) = self.pieces.front_mut() {
            if sent < bytes.len() {
                bytes.advance(sent);
                break;
            }
            sent -= bytes.len();
            self.pieces.pop_front();
        }
        Ok(())
    }
}

async fn copy(range: &FileRange, stream: &Stream) -> io::Result<()> {
    let mut sent = 0;
    while sent < range.length {
        let position = range.position + sent as u64;
        let part = operations::read_cached(&range.fd, position, COPIED_BYTES.min(range.length - sent)).await?;
        if part.is_empty() {
            return Err(splice::cut_short(position));
        }
        stream.write_all(&part).await?;
        sent += part.len();
    }
    Ok(())
}
