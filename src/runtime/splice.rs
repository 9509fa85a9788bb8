//! Sending a file's bytes to a socket without copying them: file → pipe → socket.
//!
//! The first step may wait for the disk, so it runs on the ring. The second never blocks, so it runs
//! inline, and a slow reader costs a pipe but no thread.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::pipe::{PipeFlags, SpliceFlags};

use super::FileRange;
use super::disk::operations;
use super::net::Stream;

const PIPE_BYTES: usize = 1 << 20;
/// The kernel limits the pipe memory of each user, so few are kept.
const IDLE_PIPES: usize = 4;

thread_local!(static IDLE: RefCell<Vec<Pipe>> = const { RefCell::new(Vec::new()) });

/// If this fails or is cancelled, an unknown part of `range` has been sent.
pub(super) async fn send(range: &FileRange, stream: &Stream) -> io::Result<()> {
    let mut pipe = IDLE.with_borrow_mut(Vec::pop).map_or_else(Pipe::new, Ok)?;
    let mut sent = 0;
    while sent < range.length {
        let position = range.position + sent as u64;
        let wanted = pipe.capacity.min(range.length - sent) as u32;
        let mut filled;
        (filled, pipe) = operations::splice(&range.fd, position, wanted, pipe).await?;
        if filled == 0 {
            return Err(cut_short(position));
        }
        sent += filled;
        while filled > 0 {
            let drain =
                |socket: &Stream| rustix::pipe::splice(&pipe.output, None, socket, None, filled, SpliceFlags::NONBLOCK);
            filled -= stream.write_with(drain).await?;
        }
    }
    IDLE.with_borrow_mut(|idle| {
        if idle.len() < IDLE_PIPES && pipe.capacity >= PIPE_BYTES {
            idle.push(pipe);
        }
    });
    Ok(())
}

pub(super) fn cut_short(position: u64) -> io::Error {
    io::Error::new(
        io::ErrorKind::UnexpectedEof,
        format!("a log file ends at byte {position}, inside the range being sent"),
    )
}

struct Pipe {
    input: OwnedFd,
    output: OwnedFd,
    capacity: usize,
}

impl Pipe {
    fn new() -> io::Result<Self> {
        let (output, input) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
        // Past the user's limit a pipe stays small, which is only slower.
        let _ = rustix::pipe::fcntl_setpipe_size(&input, PIPE_BYTES);
        Ok(Self { capacity: rustix::pipe::fcntl_getpipe_size(&input)?, input, output })
    }
}

/// The end that is filled.
impl AsFd for Pipe {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.input.as_fd()
    }
}
