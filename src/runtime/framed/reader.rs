//! Receiving frames.

use std::{io, mem};

use bytes::{Bytes, BytesMut};
use millrace_wire::frame::{FrameError, HEADER_BYTES, Header, Limits};

use crate::runtime::net::Stream;

/// The most that is allocated on a header's word alone. Beyond it, memory follows the bytes that arrive.
const TRUSTED_BYTES: usize = 2 << 20;

#[derive(Debug)]
pub struct Frame {
    pub header: Header,
    /// Has passed its checksum.
    pub body: Bytes,
    /// An allocation of its own, of exactly this size.
    pub payload: BytesMut,
}

/// Its methods are cancel-safe. A bad frame is an `InvalidData` error around a `FrameError`, and ends the stream's use.
pub struct FrameReader {
    source: Source,
    limits: Limits,
    /// The frame in progress.
    raw_header: Vec<u8>,
    body: Vec<u8>,
    payload: Vec<u8>,
}

impl FrameReader {
    pub fn new(stream: Stream, limits: Limits) -> Self {
        Self::over(Source::new(stream, Source::STAGING_BYTES), limits)
    }

    /// Takes nothing from the stream beyond its frames, so another reader can follow it.
    pub fn exact(stream: Stream, limits: Limits) -> Self {
        Self::over(Source::new(stream, 0), limits)
    }

    pub fn over(source: Source, limits: Limits) -> Self {
        Self { source, limits, raw_header: Vec::new(), body: Vec::new(), payload: Vec::new() }
    }

    /// For a connection that is trusted with more once its handshake is done.
    pub fn set_limits(&mut self, limits: Limits) {
        self.limits = limits;
    }

    pub fn stream(&self) -> &Stream {
        &self.source.stream
    }

    pub fn source(&self) -> &Source {
        &self.source
    }

    /// The header of the frame that `frame` will return, so that memory can be reserved first. None if the stream
    /// ended between frames.
    pub async fn header(&mut self) -> io::Result<Option<Header>> {
        match self.source.fill(&mut self.raw_header, HEADER_BYTES).await {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof && self.raw_header.is_empty() => {
                return Ok(None);
            }
            result => result?,
        }
        let raw = self.raw_header.first_chunk().expect("the header was filled");
        Header::decode(raw, self.limits).map(Some).map_err(invalid)
    }

    /// The next frame. None if the stream ended between frames.
    pub async fn frame(&mut self) -> io::Result<Option<Frame>> {
        let Some(header) = self.header().await? else { return Ok(None) };
        self.source.fill(&mut self.body, header.body_bytes).await?;
        if self.payload.is_empty() {
            header.verify(&self.body).map_err(invalid)?;
        }
        self.source.fill(&mut self.payload, header.payload_bytes).await?;
        self.raw_header.clear();
        let (body, payload) = (Bytes::from(mem::take(&mut self.body)), Bytes::from(mem::take(&mut self.payload)));
        Ok(Some(Frame { header, body, payload: payload.into() }))
    }

    #[cfg(test)]
    pub(super) fn allocated_bytes(&self) -> usize {
        self.body.capacity() + self.payload.capacity()
    }
}

fn invalid(error: FrameError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

/// The bytes of a stream, for any kind of frame.
pub struct Source {
    stream: Stream,
    staged: Vec<u8>,
    /// How much of `staged` has been handed on.
    taken: usize,
    /// The last read emptied the socket, so another at once would only fail.
    is_drained: bool,
}

impl Source {
    /// The size of buffer that serves best.
    pub const STAGING_BYTES: usize = 32 << 10;

    /// Small frames arrive many to a read, through a buffer of `staging_bytes`. Larger parts are received in place.
    pub fn new(stream: Stream, staging_bytes: usize) -> Self {
        Self { stream, staged: Vec::with_capacity(staging_bytes), taken: 0, is_drained: false }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// What has been taken from the socket and not yet handed on.
    pub fn staged_bytes(&self) -> usize {
        self.staged.len() - self.taken
    }

    /// Whether the other side has hung up, and left fewer than `bytes` to be read. It does not wait.
    pub fn ends_within(&self, bytes: usize) -> io::Result<bool> {
        self.stream.ends_within(bytes.saturating_sub(self.staged_bytes()))
    }

    /// `start`, and what follows it, up to `length` bytes in all.
    pub async fn complete(&mut self, start: &[u8], length: usize) -> io::Result<Vec<u8>> {
        // Growing a small allocation into a large one costs page faults that a fresh one does not.
        let mut part = Vec::with_capacity(length.min(TRUSTED_BYTES));
        part.extend_from_slice(start);
        self.fill(&mut part, length).await.map(|()| part)
    }

    /// Appends to `part` until it has `length` bytes. Cancel-safe.
    pub async fn fill(&mut self, part: &mut Vec<u8>, length: usize) -> io::Result<()> {
        while part.len() < length {
            let missing = length - part.len();
            if part.len() == part.capacity() {
                part.reserve_exact(missing.min(part.len().max(TRUSTED_BYTES)));
            }
            let room = missing.min(part.capacity() - part.len());
            let staged = &self.staged[self.taken..];
            if !staged.is_empty() {
                let count = room.min(staged.len());
                part.extend_from_slice(&staged[..count]);
                self.taken += count;
                continue;
            }
            if self.is_drained {
                self.stream.readable().await?;
            }
            self.staged.clear();
            self.taken = 0;
            let staging = self.staged.capacity();
            let (into, room) = if missing >= staging / 2 { (&mut *part, room) } else { (&mut self.staged, staging) };
            let received = self.stream.receive(into, room).await?;
            self.is_drained = received < room;
            if received == 0 {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection closed inside a frame"));
            }
        }
        Ok(())
    }
}
