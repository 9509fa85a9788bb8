//! A ring for file operations, which the executor watches like a socket.
//!
//! glommio's own files write only whole buffers, which rules out reusing them, and cannot sync a single write.

#![allow(unsafe_code)]

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fs::File;
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, Waker};

use io_uring::{IoUring, opcode, squeue, types};
use rustc_hash::FxHashMap;

use super::buffer::{Aligned, Buffer};
use crate::runtime::readiness::readable;
use crate::runtime::{Task, sleep};

/// Linux's limit for one vectored write.
const MAX_VECTORS: usize = 1024;

pub(in crate::runtime) struct Ring {
    queues: Rc<Queues>,
    _reaper: Task<()>,
}

struct Queues {
    ring: RefCell<IoUring>,
    in_flight: RefCell<FxHashMap<u64, Rc<Operation<dyn Any>>>>,
    next_id: Cell<u64>,
}

struct Operation<T: ?Sized> {
    result: Cell<Option<i32>>,
    waker: Cell<Option<Waker>>,
    _fd: Arc<File>,
    /// What the kernel uses until it completes the operation, even if nobody waits any more.
    memory: T,
}

impl Ring {
    pub fn new() -> io::Result<Self> {
        let ring = IoUring::builder().setup_cqsize(1024).build(32)?;
        let watched = ring.as_raw_fd();
        let queues = Rc::new(Queues { ring: ring.into(), in_flight: RefCell::default(), next_id: Cell::new(0) });
        let reaped = queues.clone();
        let reaper = Task::spawn(async move {
            loop {
                if readable(&watched).await.is_err() {
                    sleep(std::time::Duration::from_millis(1)).await;
                }
                reaped.reap();
            }
        });
        Ok(Self { queues, _reaper: reaper })
    }

    /// Reads up to `length` more bytes into `into`, and says how many.
    pub(super) async fn read(
        &self,
        fd: &Arc<File>,
        position: u64,
        length: usize,
        mut into: Aligned,
    ) -> io::Result<(usize, Aligned)> {
        let spare = &mut into.memory.spare_capacity_mut()[..length.min(1 << 30)];
        let entry = opcode::Read::new(raw(fd), spare.as_mut_ptr().cast(), spare.len() as u32).offset(position);
        // SAFETY: the entry points into the heap memory of `into`.
        let (count, mut into) = unsafe { self.run(fd, entry.build(), into) }.await?;
        // SAFETY: the kernel has filled `count` bytes of the spare capacity.
        unsafe { into.memory.set_len(into.memory.len() + count) };
        Ok((count, into))
    }

    pub async fn write(&self, fd: &Arc<File>, position: u64, mut buffer: Buffer, sync: bool) -> io::Result<()> {
        let mut written = 0;
        while written < buffer.length() {
            let mut skip = written;
            let unwritten = buffer.slices().filter_map(|slice| {
                let rest = &slice[skip.min(slice.len())..];
                skip -= slice.len() - rest.len();
                (!rest.is_empty())
                    .then(|| libc::iovec { iov_base: rest.as_ptr().cast_mut().cast(), iov_len: rest.len() })
            });
            let vectors: Vec<_> = unwritten.take(MAX_VECTORS).collect();
            let entry = opcode::Writev::new(raw(fd), vectors.as_ptr(), vectors.len() as u32)
                .offset(position + written as u64)
                .rw_flags(if sync { libc::RWF_DSYNC } else { 0 });
            // SAFETY: the entry points into the heap memory of `vectors`, and those into that of `buffer`.
            let (count, (returned, _)) = unsafe { self.run(fd, entry.build(), (buffer, vectors)) }.await?;
            if count == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            (buffer, written) = (returned, written + count);
        }
        Ok(())
    }

    pub async fn sync(&self, fd: &Arc<File>, flags: types::FsyncFlags) -> io::Result<()> {
        // SAFETY: the entry holds no pointer.
        unsafe { self.run(fd, opcode::Fsync::new(raw(fd)).flags(flags).build(), ()) }.await.map(drop)
    }

    pub async fn allocate(&self, fd: &Arc<File>, position: u64, length: u64) -> io::Result<()> {
        // SAFETY: the entry holds no pointer.
        unsafe { self.run(fd, opcode::Fallocate::new(raw(fd), length).offset(position).build(), ()) }.await.map(drop)
    }

    /// Moves up to `length` bytes into `pipe`, and says how many.
    pub async fn splice<P>(&self, fd: &Arc<File>, position: u64, length: u32, pipe: P) -> io::Result<(usize, P)>
    where
        P: AsFd + Any,
    {
        let entry = opcode::Splice::new(raw(fd), position as i64, types::Fd(pipe.as_fd().as_raw_fd()), -1, length);
        // SAFETY: the entry holds no pointer. The kernel looks the pipe up late, so that too is kept until it is done.
        unsafe { self.run(fd, entry.build(), pipe) }.await
    }

    /// # Safety
    ///
    /// Whatever `entry` points to must be owned by `memory`, and stay in place when `memory` is moved.
    async unsafe fn run<T: Any>(&self, fd: &Arc<File>, entry: squeue::Entry, memory: T) -> io::Result<(usize, T)> {
        let queues = &self.queues;
        let id = queues.next_id.replace(queues.next_id.get() + 1);
        let operation = Rc::new(Operation { result: Cell::new(None), waker: Cell::new(None), _fd: fd.clone(), memory });
        // SAFETY: `in_flight` keeps the memory and the descriptor until the completion has been seen.
        unsafe { queues.ring.borrow_mut().submission().push(&entry.user_data(id)) }.map_err(io::Error::other)?;
        queues.in_flight.borrow_mut().insert(id, operation.clone());
        queues.submit()?;
        let result = poll_fn(|context| {
            operation.waker.set(Some(context.waker().clone()));
            operation.result.get().map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        let count = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))?;
        Ok((count, Rc::into_inner(operation).expect("the ring lets go of a completed operation").memory))
    }
}

impl Queues {
    fn submit(&self) -> io::Result<()> {
        loop {
            let submitted = self.ring.borrow().submit();
            self.reap();
            match submitted {
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::EBUSY | libc::EAGAIN)) => {}
                other => return other.map(drop),
            }
        }
    }

    fn reap(&self) {
        let mut ring = self.ring.borrow_mut();
        loop {
            for completion in ring.completion() {
                let Some(operation) = self.in_flight.borrow_mut().remove(&completion.user_data()) else { continue };
                operation.result.set(Some(completion.result()));
                if let Some(waker) = operation.waker.take() {
                    waker.wake();
                }
            }
            // Completions that did not fit are handed over only on entering the kernel.
            if !ring.submission().cq_overflow() || ring.submit().is_err() {
                return;
            }
        }
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        while !self.in_flight.get_mut().is_empty() {
            match self.ring.get_mut().submit_and_wait(1) {
                Err(error) if error.kind() != io::ErrorKind::Interrupted => {
                    return std::mem::forget(self.in_flight.take());
                }
                _ => self.reap(),
            }
        }
    }
}

fn raw(fd: &File) -> types::Fd {
    types::Fd(fd.as_raw_fd())
}
