//! Sending a file's bytes to a socket without copying them: file → pipe → socket.
//!
//! The first step may wait for the disk, so it runs on an io_uring of its own. The second never blocks, so it runs
//! inline, and a slow reader costs a pipe but no thread.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use io_uring::{IoUring, opcode, types};
use rustc_hash::FxHashMap;
use rustix::pipe::{PipeFlags, SpliceFlags};

use super::executor::PerExecutor;
use super::net::Stream;
use super::readiness::readable;
use super::{Budget, FileRange, Permit};

const PIPE_BYTES: usize = 1 << 20;
/// The kernel limits the pipe memory of each user, so few are kept.
const IDLE_PIPES: usize = 4;
const MOST_FILLS: u32 = 32;

thread_local!(static SPLICER: PerExecutor<Splicer> = const { PerExecutor::new() });

/// If this fails or is cancelled, an unknown part of `range` has been sent.
pub(super) async fn send(range: &FileRange, stream: &Stream) -> io::Result<()> {
    let splicer = Splicer::current()?;
    let idle = splicer.idle.borrow_mut().pop();
    let mut pipe = idle.map_or_else(Pipe::new, Ok)?;
    let mut sent = 0;
    while sent < range.length {
        let position = range.position + sent as u64;
        let mut filled;
        (pipe, filled) = splicer.fill(pipe, &range.fd, position, range.length - sent).await?;
        if filled == 0 {
            let message = format!("a log file ends at byte {position}, inside the range being sent");
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, message));
        }
        sent += filled;
        while filled > 0 {
            let drain =
                |socket: &Stream| rustix::pipe::splice(&pipe.output, None, socket, None, filled, SpliceFlags::NONBLOCK);
            filled -= stream.write_with(drain).await?;
        }
    }
    let mut idle = splicer.idle.borrow_mut();
    if idle.len() < IDLE_PIPES && pipe.capacity >= PIPE_BYTES {
        idle.push(pipe);
    }
    Ok(())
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

struct Splicer {
    ring: RefCell<IoUring>,
    room: Budget,
    fills: RefCell<FxHashMap<u64, Fill>>,
    next_id: Cell<u64>,
    idle: RefCell<Vec<Pipe>>,
}

/// The kernel looks a descriptor up only when it gets to the request, so both stay open even if the sender gives up.
struct Fill {
    pipe: Pipe,
    _file: Arc<File>,
    _room: Permit,
    done: async_channel::Sender<(Pipe, i32)>,
}

impl Splicer {
    fn current() -> io::Result<Rc<Self>> {
        if let Some(splicer) = SPLICER.with(PerExecutor::get) {
            return Ok(splicer);
        }
        let splicer = Self {
            ring: RefCell::new(IoUring::new(MOST_FILLS)?),
            room: Budget::new(MOST_FILLS as usize),
            fills: RefCell::default(),
            next_id: Cell::new(0),
            idle: RefCell::default(),
        };
        Ok(SPLICER.with(|slot| slot.start(splicer, Self::reap)))
    }

    /// Moves up to `most` bytes into the empty `pipe`, and tells how many.
    #[expect(unsafe_code)]
    async fn fill(&self, pipe: Pipe, file: &Arc<File>, position: u64, most: usize) -> io::Result<(Pipe, usize)> {
        let room = self.room.acquire(1).await;
        let id = self.next_id.replace(self.next_id.get() + 1);
        let (from, to) = (types::Fd(file.as_raw_fd()), types::Fd(pipe.input.as_raw_fd()));
        let request = opcode::Splice::new(from, position as i64, to, -1, most.min(pipe.capacity) as u32);
        // SAFETY: the request points to no memory, and `fills` keeps its descriptors open until it completes.
        unsafe { self.ring.borrow_mut().submission().push(&request.build().user_data(id)) }
            .map_err(io::Error::other)?;
        let (done, outcome) = async_channel::bounded(1);
        self.fills.borrow_mut().insert(id, Fill { pipe, _file: file.clone(), _room: room, done });
        self.ring.borrow().submit()?;
        let (pipe, result) = outcome.recv().await.map_err(io::Error::other)?;
        Ok((pipe, usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?))
    }

    async fn reap(self: Rc<Self>) {
        let ring_fd = self.ring.borrow().as_raw_fd();
        loop {
            readable(&ring_fd).await.expect("an open io_uring can be polled");
            for completion in self.ring.borrow_mut().completion() {
                if let Some(fill) = self.fills.borrow_mut().remove(&completion.user_data()) {
                    // If the sender has gone, the pipe is closed with whatever it holds.
                    let _ = fill.done.try_send((fill.pipe, completion.result()));
                }
            }
        }
    }
}
