//! Stored bytes on their way to a socket.

use std::fs::File;
use std::sync::Arc;

use bytes::Bytes;

/// Bytes of a file that will not be written again. The descriptor must be buffered, not O_DIRECT.
#[derive(Clone, Debug)]
pub struct FileRange {
    pub fd: Arc<File>,
    pub position: u64,
    pub length: usize,
}

/// Each variant is one path to the socket, and is counted apart.
#[derive(Clone, Debug)]
pub enum Chunk {
    /// Shared with the tail cache.
    Memory(Bytes),
    /// Read from disk into memory.
    Copied(Bytes),
    /// Spliced, without passing through user memory. TLS copies it instead, a part at a time.
    File(FileRange),
}

impl Chunk {
    pub fn len(&self) -> usize {
        match self {
            Self::Memory(bytes) | Self::Copied(bytes) => bytes.len(),
            Self::File(range) => range.length,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}
