//! An executor's io_uring. Operations gather while tasks run, and one system call submits them all and sleeps.

#![expect(unsafe_code)]

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::Duration;

use io_uring::{EnterFlags, IoUring, opcode, squeue, types};
use rustc_hash::FxHashMap;

const SUBMISSIONS: u32 = 256;
const COMPLETIONS: u32 = 1024;
/// The id of an operation whose result nobody needs.
const UNWATCHED: u64 = 0;

pub(super) struct Ring {
    queues: RefCell<IoUring>,
    in_flight: RefCell<FxHashMap<u64, Rc<Operation<dyn Any>>>>,
    last_id: Cell<u64>,
}

struct Operation<T: ?Sized> {
    result: Cell<Option<i32>>,
    waker: Cell<Option<Waker>>,
    /// It changes nothing, and may never end.
    is_wait: bool,
    /// What the kernel uses until it completes the operation, even if nobody waits any more.
    memory: T,
}

/// A wait in the kernel, which is cancelled if this is dropped first.
pub(super) struct Wait<'a> {
    ring: &'a Ring,
    id: u64,
    operation: Rc<Operation<dyn Any>>,
}

impl Ring {
    /// It serves only the thread that calls this.
    pub fn new() -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(COMPLETIONS);
        // From Linux 6.1, completions can wait to be asked for, and so interrupt nothing.
        let deferred =
            builder.clone().setup_single_issuer().setup_defer_taskrun().setup_taskrun_flag().build(SUBMISSIONS);
        deferred.or_else(|_| builder.build(SUBMISSIONS)).map(Self::over)
    }

    fn over(queues: IoUring) -> Self {
        Self { queues: queues.into(), in_flight: RefCell::default(), last_id: Cell::new(UNWATCHED) }
    }

    /// Gives the operation's count, and `memory` back. Once polled, it is carried out even if the future is dropped.
    ///
    /// # Safety
    ///
    /// `memory` must own whatever `entry` names or points to, which must stay in place when `memory` is moved.
    pub async unsafe fn run<T: Any>(&self, entry: squeue::Entry, memory: T) -> io::Result<(usize, T)> {
        let operation = Operation::new(false, memory);
        // SAFETY: the caller's promise.
        unsafe { self.start(entry, operation.clone()) };
        let count = operation.outcome().await?;
        Ok((count, Rc::into_inner(operation).expect("the ring lets go of a completed operation").memory))
    }

    /// Also ends on a hang-up or an error, which the next read reports.
    pub fn readable(&self, fd: &impl AsRawFd) -> Wait<'_> {
        self.poll(fd, libc::POLLIN)
    }

    pub fn writable(&self, fd: &impl AsRawFd) -> Wait<'_> {
        self.poll(fd, libc::POLLOUT)
    }

    /// The time counts from its submission.
    pub fn alarm(&self, after: Duration) -> Wait<'_> {
        let operation = Operation::new(true, types::Timespec::from(after));
        // SAFETY: the entry points into `operation`.
        let id = unsafe { self.start(opcode::Timeout::new(&operation.memory).build(), operation.clone()) };
        Wait { ring: self, id, operation }
    }

    fn poll(&self, fd: &impl AsRawFd, events: libc::c_short) -> Wait<'_> {
        let (operation, entry) =
            (Operation::new(true, ()), opcode::PollAdd::new(types::Fd(fd.as_raw_fd()), events as _));
        // SAFETY: the entry holds no pointer, and does no harm if its descriptor is closed first.
        let id = unsafe { self.start(entry.build(), operation.clone()) };
        Wait { ring: self, id, operation }
    }

    /// # Safety
    ///
    /// As for `run`.
    unsafe fn start(&self, entry: squeue::Entry, operation: Rc<Operation<dyn Any>>) -> u64 {
        self.last_id.update(|id| id + 1);
        let id = self.last_id.get();
        self.in_flight.borrow_mut().insert(id, operation);
        // SAFETY: `in_flight` keeps the memory until the completion has been seen.
        unsafe { self.push(&entry.user_data(id)) };
        id
    }

    fn cancel(&self, id: u64) {
        // SAFETY: the entry holds no pointer.
        unsafe { self.push(&opcode::AsyncCancel::new(id).build().user_data(UNWATCHED)) };
    }

    /// # Safety
    ///
    /// Whatever `entry` points to must outlive its completion.
    unsafe fn push(&self, entry: &squeue::Entry) {
        // SAFETY: the caller's promise.
        while unsafe { self.queues.borrow_mut().submission().push(entry) }.is_err() {
            self.exchange(false);
        }
    }

    /// Submits what has gathered, and wakes whoever waits for what has completed. With `sleep`, something must.
    pub fn exchange(&self, sleep: bool) {
        let mut queues = self.queues.borrow_mut();
        let submissions = queues.submission();
        let (gathered, is_owed) = (submissions.len() as u32, submissions.taskrun() || submissions.cq_overflow());
        drop(submissions);
        if sleep || is_owed || gathered > 0 {
            let flags = EnterFlags::GETEVENTS.bits();
            // SAFETY: no argument is passed.
            match unsafe { queues.submitter().enter::<libc::sigset_t>(gathered, sleep.into(), flags, None) } {
                Ok(_) => {}
                // The next call submits whatever is left.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINTR | libc::EBUSY | libc::EAGAIN)) => {}
                Err(error) => panic!("io_uring has failed: {error}"),
            }
        }
        drop(queues);
        while let Some((id, result)) = self.next_completion() {
            let Some(operation) = self.in_flight.borrow_mut().remove(&id) else { continue };
            operation.result.set(Some(result));
            operation.waker.take().into_iter().for_each(Waker::wake);
        }
    }

    fn next_completion(&self) -> Option<(u64, i32)> {
        self.queues.borrow_mut().completion().next().map(|completion| (completion.user_data(), completion.result()))
    }

    /// Ends every wait, and sees the rest through.
    pub fn drain(&self) {
        let waits: Vec<_> = self.in_flight.borrow().iter().filter(|(_, it)| it.is_wait).map(|(&id, _)| id).collect();
        waits.into_iter().for_each(|id| self.cancel(id));
        while !self.in_flight.borrow().is_empty() {
            self.exchange(true);
        }
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        self.drain();
    }
}

impl<T> Operation<T> {
    fn new(is_wait: bool, memory: T) -> Rc<Self> {
        Rc::new(Self { result: Cell::new(None), waker: Cell::new(None), is_wait, memory })
    }
}

impl<T: ?Sized> Operation<T> {
    async fn outcome(&self) -> io::Result<usize> {
        let result = poll_fn(|context| {
            let Some(result) = self.result.get() else {
                self.waker.set(Some(context.waker().clone()));
                return Poll::Pending;
            };
            Poll::Ready(result)
        })
        .await;
        usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result))
    }
}

impl Wait<'_> {
    pub fn has_ended(&self) -> bool {
        self.operation.result.get().is_some()
    }

    pub async fn end(self) -> io::Result<()> {
        self.operation.outcome().await.map(drop)
    }

    /// False if it ended only because the peer has finished sending, which io_uring reports to every poll.
    pub async fn end_with_room(self) -> io::Result<bool> {
        Ok(self.operation.outcome().await? & (libc::POLLOUT | libc::POLLERR | libc::POLLHUP) as usize != 0)
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if !self.has_ended() {
            self.operation.waker.take();
            self.ring.cancel(self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn more_waits_than_the_queues_hold_all_end_with_or_without_deferred_completions() {
        for ring in [Ring::new().unwrap(), Ring::over(IoUring::new(8).unwrap())] {
            let [(ready, mut writer), (silent, _open)] = [(); 2].map(|()| io::pipe().unwrap());
            let waits: Vec<_> = (0..3 * COMPLETIONS).map(|_| ring.readable(&ready)).collect();
            let (never, alarm) = (ring.readable(&silent), ring.alarm(Duration::from_millis(1)));
            writer.write_all(b"x").unwrap();
            while !(alarm.has_ended() && waits.iter().all(Wait::has_ended)) {
                ring.exchange(true);
            }
            assert!(!never.has_ended());
            ring.drain();
            assert!(never.has_ended());
        }
    }
}
