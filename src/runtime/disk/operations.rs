//! File operations on the executor's ring.
//!
//! glommio's own files write only whole buffers, which rules out reusing them, and cannot sync a single write.

#![expect(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use io_uring::{opcode, squeue, types};

use super::buffer::{Aligned, Buffer};
use crate::runtime::reactor::Reactor;

/// Linux's limit for one vectored write.
const MAX_VECTORS: usize = 1024;

/// Reads up to `length` more bytes into `into`, and says how many.
pub(super) async fn read(
    fd: &Arc<File>,
    position: u64,
    length: usize,
    mut into: Aligned,
) -> io::Result<(usize, Aligned)> {
    let spare = &mut into.memory.spare_capacity_mut()[..length.min(1 << 30)];
    let entry = opcode::Read::new(raw(fd), spare.as_mut_ptr().cast(), spare.len() as u32).offset(position);
    // SAFETY: the entry points into the heap memory of `into`.
    let (count, mut into) = unsafe { run(fd, entry.build(), into) }.await?;
    // SAFETY: the kernel has filled `count` bytes of the spare capacity.
    unsafe { into.memory.set_len(into.memory.len() + count) };
    Ok((count, into))
}

/// Up to `length` bytes through the page cache, and none only at the end of the file.
pub async fn read_cached(fd: &Arc<File>, position: u64, length: usize) -> io::Result<Bytes> {
    let (_, read) = read(fd, position, length, Aligned { memory: Vec::with_capacity(length), start: 0 }).await?;
    Ok(read.memory.into())
}

pub async fn write(fd: &Arc<File>, position: u64, mut buffer: Buffer, sync: bool) -> io::Result<()> {
    let (mut written, began) = (0, sync.then(Instant::now));
    while written < buffer.length() {
        let mut skip = written;
        let unwritten = buffer.slices().filter_map(|slice| {
            let rest = &slice[skip.min(slice.len())..];
            skip -= slice.len() - rest.len();
            (!rest.is_empty()).then(|| libc::iovec { iov_base: rest.as_ptr().cast_mut().cast(), iov_len: rest.len() })
        });
        let vectors: Vec<_> = unwritten.take(MAX_VECTORS).collect();
        let entry = opcode::Writev::new(raw(fd), vectors.as_ptr(), vectors.len() as u32)
            .offset(position + written as u64)
            .rw_flags(if sync { libc::RWF_DSYNC } else { 0 });
        // SAFETY: the entry points into the heap memory of `vectors`, and those into that of `buffer`.
        let (count, (returned, _)) = unsafe { run(fd, entry.build(), (buffer, vectors)) }.await?;
        if count == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        (buffer, written) = (returned, written + count);
    }
    began.into_iter().for_each(note_sync);
    Ok(())
}

pub async fn sync(fd: &Arc<File>, flags: types::FsyncFlags) -> io::Result<()> {
    let began = Instant::now();
    // SAFETY: the entry holds no pointer.
    unsafe { run(fd, opcode::Fsync::new(raw(fd)).flags(flags).build(), ()) }.await.map(|_| note_sync(began))
}

fn note_sync(began: Instant) {
    Reactor::current().meter.syncs.borrow_mut().record(began.elapsed());
}

pub async fn allocate(fd: &Arc<File>, position: u64, length: u64) -> io::Result<()> {
    // SAFETY: the entry holds no pointer.
    unsafe { run(fd, opcode::Fallocate::new(raw(fd), length).offset(position).build(), ()) }.await.map(drop)
}

/// Starts to read these bytes, and no others, into the page cache.
pub async fn read_ahead(fd: &Arc<File>, position: u64, length: u32) -> io::Result<()> {
    let entry = opcode::Fadvise::new(raw(fd), length.into(), libc::POSIX_FADV_WILLNEED).offset(position);
    // SAFETY: the entry holds no pointer.
    unsafe { run(fd, entry.build(), ()) }.await.map(drop)
}

/// Moves up to `length` bytes into `pipe`, and says how many.
pub async fn splice<P>(fd: &Arc<File>, position: u64, length: u32, pipe: P) -> io::Result<(usize, P)>
where
    P: AsFd + Any,
{
    let entry = opcode::Splice::new(raw(fd), position as i64, types::Fd(pipe.as_fd().as_raw_fd()), -1, length);
    // SAFETY: the entry holds no pointer. The kernel looks the pipe up late, so that too is kept until it is done.
    unsafe { run(fd, entry.build(), pipe) }.await
}

/// # Safety
///
/// Whatever `entry` points to must be owned by `memory`, and stay in place when `memory` is moved.
async unsafe fn run<T: Any>(fd: &Arc<File>, entry: squeue::Entry, memory: T) -> io::Result<(usize, T)> {
    let reactor = Reactor::current();
    // SAFETY: the caller's promise, and the descriptor is kept too.
    let (count, (memory, _)) = unsafe { reactor.ring.run(entry, (memory, fd.clone())) }.await?;
    Ok((count, memory))
}

fn raw(fd: &File) -> types::Fd {
    types::Fd(fd.as_raw_fd())
}
