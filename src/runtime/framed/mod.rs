//! Frames over a stream. A reader and a writer are `Send`, and keep their bytes when they move to another executor.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use millrace_wire::frame::Limits;

pub use reader::{Frame, FrameReader, Source};
pub use writer::{FrameWriter, SentBytes};

use super::net::Stream;

/// The two halves of a stream whose greeting has been read. The socket closes when both are dropped.
pub fn split(stream: Stream, limits: Limits) -> (FrameReader, FrameWriter) {
    (FrameReader::new(stream.clone(), limits), FrameWriter::new(stream))
}
