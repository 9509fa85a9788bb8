//! Steps through the batches of a segment file.

use std::io;
use std::rc::Rc;

use bytes::Bytes;
use millrace_wire::batch::{self, BatchHeader, HEADER_BYTES};

use crate::runtime::disk::{BLOCK_BYTES, File};

pub struct Walker {
    file: Rc<dyn File>,
    /// The same file through the page cache, and how far that may be used.
    cached: Option<(Rc<dyn File>, u64)>,
    /// Of the current batch. Set it to move.
    pub position: u64,
    pub end: u64,
    read_bytes: usize,
    window: Bytes,
    window_position: u64,
}

impl Walker {
    /// Reads little, to hop from header to header.
    pub fn hopping(file: Rc<dyn File>, position: u64, end: u64) -> Self {
        Self::reading(file, position, end, BLOCK_BYTES as usize)
    }

    /// Reads much, to see every byte.
    pub fn scanning(file: Rc<dyn File>, position: u64, end: u64) -> Self {
        Self::reading(file, position, end, 1 << 20)
    }

    pub fn reading(file: Rc<dyn File>, position: u64, end: u64, read_bytes: usize) -> Self {
        Self { file, cached: None, position, end, read_bytes, window: Bytes::new(), window_position: 0 }
    }

    /// Reads through `cached` wherever it stays below `limit`.
    pub fn prefer(&mut self, cached: Rc<dyn File>, limit: u64) {
        self.cached = Some((cached, limit));
    }

    /// `None` unless a batch starts here and ends in time.
    pub async fn header(&mut self) -> io::Result<Option<BatchHeader>> {
        let left = self.end.saturating_sub(self.position);
        if left < HEADER_BYTES as u64 {
            return Ok(None);
        }
        Ok(BatchHeader::parse(self.bytes(HEADER_BYTES).await?).ok().filter(|header| header.size as u64 <= left))
    }

    /// As `header`, and the batch's checksum must match.
    pub async fn verified(&mut self) -> io::Result<Option<BatchHeader>> {
        let Some(header) = self.header().await? else { return Ok(None) };
        Ok(batch::verify(self.bytes(header.size).await?).ok())
    }

    /// The bytes of the batch whose header this is.
    pub async fn batch(&mut self, header: &BatchHeader) -> io::Result<&[u8]> {
        let bytes = self.bytes(header.size).await?;
        Ok(&bytes[..header.size.min(bytes.len())])
    }

    /// Passes as many batches as one read brings, while `accept` does. Empty unless a batch starts here.
    pub async fn run(&mut self, mut accept: impl FnMut(&BatchHeader) -> bool) -> io::Result<Bytes> {
        let Some(first) = self.header().await? else { return Ok(Bytes::new()) };
        let (bytes, mut length) = (self.bytes(first.size).await?, 0);
        while let Some(header) = BatchHeader::parse_whole(&bytes[length..]).ok().filter(&mut accept) {
            length += header.size;
        }
        let start = (self.position - self.window_position) as usize;
        self.position += length as u64;
        Ok(self.window.slice(start..start + length))
    }

    pub fn skip(&mut self, header: &BatchHeader) {
        self.position += header.size as u64;
    }

    /// At least `wanted` bytes from the current position, unless the file ends first.
    async fn bytes(&mut self, wanted: usize) -> io::Result<&[u8]> {
        let window_end = self.window_position + self.window.len() as u64;
        if self.position < self.window_position || self.position + wanted as u64 > window_end {
            let length = (wanted + self.read_bytes).min((self.end - self.position) as usize);
            // Freed first, so that the allocator hands the same pages back.
            self.window = Bytes::new();
            let cached = self.cached.as_ref().filter(|(_, limit)| self.position + length as u64 <= *limit);
            let file = cached.map_or(&self.file, |(file, _)| file);
            (self.window, self.window_position) = (file.read(self.position, length).await?, self.position);
        }
        Ok(&self.window[(self.position - self.window_position) as usize..])
    }
}
