//! Waking an executor that has gone to sleep on tasks that are ready.
//!
//! If glommio 0.12 finds its time slice spent before it has run a task, as when the kernel has just descheduled the
//! thread, `run_task_queues` reports that there is no work. The executor then sleeps until some unrelated event, which
//! may never come. So every task is counted from its wake-up to the end of its poll, and a kernel timer runs while that
//! count is above zero. If the timer fires, a helper thread wakes the executor from outside.

#![expect(unsafe_code)]

use std::fs::File;
use std::future::poll_fn;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd};
use std::pin::pin;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Wake, Waker};
use std::time::Duration;
use std::{ptr, thread};

/// The longest that a forgotten task waits.
const PERIOD: Duration = Duration::from_millis(2);

/// One executor's count of tasks that have work to do.
pub(super) struct Rescue {
    ready: AtomicUsize,
    timer: File,
    stopped: AtomicBool,
}

impl Rescue {
    /// `executor` is the waker of any of its tasks. The helper thread runs until `stop`.
    pub fn start(executor: Arc<OnceLock<Waker>>) -> io::Result<Arc<Self>> {
        // SAFETY: the call takes plain integers, and nothing else owns the descriptor that it returns.
        let timer = match unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_CLOEXEC) } {
            -1 => return Err(io::Error::last_os_error()),
            // SAFETY: as above.
            fd => unsafe { File::from_raw_fd(fd) },
        };
        let rescue = Arc::new(Self { ready: AtomicUsize::new(0), timer, stopped: AtomicBool::new(false) });
        let shared = rescue.clone();
        thread::Builder::new().name("rescue".to_owned()).spawn(move || {
            while (&shared.timer).read_exact(&mut [0; 8]).is_ok() && !shared.stopped.load(SeqCst) {
                executor.get().into_iter().for_each(Waker::wake_by_ref);
            }
        })?;
        Ok(rescue)
    }

    pub fn stop(&self) {
        self.stopped.store(true, SeqCst);
        self.add();
    }

    fn add(&self) {
        if self.ready.fetch_add(1, SeqCst) == 0 {
            self.set_timer(PERIOD);
        }
    }

    fn remove(&self) {
        if self.ready.fetch_sub(1, SeqCst) == 1 {
            self.set_timer(Duration::ZERO);
            // Another thread may have started the timer just before we stopped it.
            if self.ready.load(SeqCst) > 0 {
                self.set_timer(PERIOD);
            }
        }
    }

    fn set_timer(&self, period: Duration) {
        let period = libc::timespec { tv_sec: 0, tv_nsec: period.subsec_nanos() as _ };
        let setting = libc::itimerspec { it_interval: period, it_value: period };
        // SAFETY: `setting` is live, and the old setting is not asked for.
        unsafe { libc::timerfd_settime(self.timer.as_raw_fd(), 0, &setting, ptr::null_mut()) };
    }
}

/// Stands between one task and whatever wakes it.
pub(super) struct Watch {
    rescue: Arc<Rescue>,
    /// The task is counted. Stays set once it has ended, so that late wake-ups count nothing.
    is_ready: AtomicBool,
    task: OnceLock<Waker>,
}

impl Watch {
    /// Returns `future` as it must be spawned.
    pub fn over<F: Future>(rescue: Arc<Rescue>, future: F) -> (Arc<Self>, impl Future<Output = F::Output>) {
        rescue.add();
        let watch = Arc::new(Self { rescue, is_ready: AtomicBool::new(true), task: OnceLock::new() });
        let alive = Alive(watch.clone());
        let watched = async move {
            let (alive, mut future) = (alive, pin!(future));
            let (watch, waker) = (&alive.0, Waker::from(alive.0.clone()));
            poll_fn(|context| {
                watch.task.get_or_init(|| context.waker().clone());
                let was_ready = watch.is_ready.swap(false, SeqCst);
                let poll = future.as_mut().poll(&mut Context::from_waker(&waker));
                // Only now, so that the timer is left alone while one task wakes the next.
                if was_ready {
                    watch.rescue.remove();
                }
                poll
            })
            .await
        };
        (watch, watched)
    }

    /// The executor has work to do for this task: a poll, or dropping it.
    pub fn mark_ready(&self) {
        // Counted before it is flagged, so that whoever clears the flag has something to take away.
        if !self.is_ready.load(SeqCst) {
            self.rescue.add();
            if self.is_ready.swap(true, SeqCst) {
                self.rescue.remove();
            }
        }
    }
}

impl Wake for Watch {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.mark_ready();
        self.task.get().into_iter().for_each(Waker::wake_by_ref);
    }
}

/// Dropped with the task's future.
struct Alive(Arc<Watch>);

impl Drop for Alive {
    fn drop(&mut self) {
        if self.0.is_ready.swap(true, SeqCst) {
            self.0.rescue.remove();
        }
    }
}
