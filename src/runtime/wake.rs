//! Waking tasks. Every wake-up passes through here, so that the reactor knows when it may sleep.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::{io, mem, ptr};

use pin_project_lite::pin_project;
use rustix::event::{EventfdFlags, eventfd};

thread_local! {
    /// That of the executor which is running on this thread. It is only ever compared.
    static INBOX: Cell<*const Inbox> = const { Cell::new(ptr::null()) };
    static HAS_QUEUED: Cell<bool> = const { Cell::new(false) };
}

/// A task of this thread has joined the executor's queue.
pub(super) fn note_queued() {
    HAS_QUEUED.set(true);
}

/// Whether any has since the last call.
pub(super) fn take_queued() -> bool {
    HAS_QUEUED.take()
}

/// Wake-ups from other threads, on their way to one executor.
pub(super) struct Inbox {
    mail: Mutex<Mail>,
    /// Readable once there is mail for an executor that sleeps.
    pub bell: OwnedFd,
}

#[derive(Default)]
struct Mail {
    tasks: Vec<Arc<Relay>>,
    wants_bell: bool,
}

impl Inbox {
    pub fn new() -> io::Result<Arc<Self>> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Arc::new(Self { mail: Mutex::default(), bell }))
    }

    /// Its tasks run on this thread, until `close`.
    pub fn open(self: &Arc<Self>) {
        INBOX.set(Arc::as_ptr(self));
    }

    /// No task of this thread is polled or woken any more.
    pub fn close() {
        INBOX.set(ptr::null());
    }

    pub fn is_open(&self) -> bool {
        ptr::eq(INBOX.get(), self)
    }

    /// Has the next mail ring the bell. False if there is mail already.
    pub fn prepare_to_sleep(&self) -> bool {
        let mut mail = lock(&self.mail);
        mail.wants_bell = mail.tasks.is_empty();
        mail.wants_bell
    }

    pub fn silence_bell(&self) {
        // It fails only if the bell is silent.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }

    pub fn deliver(&self) {
        let Mail { tasks, .. } = mem::take(&mut *lock(&self.mail));
        for task in tasks {
            task.is_mailed.store(false, SeqCst);
            task.wake();
        }
    }

    fn post(&self, task: Arc<Relay>) {
        let mut mail = lock(&self.mail);
        mail.tasks.push(task);
        let wants_bell = mem::take(&mut mail.wants_bell);
        drop(mail);
        if wants_bell {
            // It fails only if the bell is ringing.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    /// Returns `future` as it must be spawned.
    pub fn relay_for<F: Future>(self: &Arc<Self>, future: F) -> impl Future<Output = F::Output> + use<F> {
        let relay = Relay { inbox: Arc::downgrade(self), is_mailed: AtomicBool::new(false), task: Mutex::default() };
        let relay = Arc::new(relay);
        Relayed { waker: relay.clone().into(), alive: Alive(relay), future }
    }
}

pin_project! {
    /// An async block would have room for the future twice.
    struct Relayed<F> {
        waker: Waker,
        alive: Alive,
        #[pin]
        future: F,
    }
}

impl<F: Future> Future for Relayed<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let Alive(relay) = this.alive;
        lock(&relay.task).get_or_insert_with(|| context.waker().clone());
        if relay.is_home() { this.future.poll(&mut Context::from_waker(this.waker)) } else { Poll::Pending }
    }
}

/// Stands between one task and whatever wakes it.
struct Relay {
    inbox: Weak<Inbox>,
    is_mailed: AtomicBool,
    /// glommio's waker, which no other thread may use or drop: that would wait for glommio's own reactor.
    task: Mutex<Option<Waker>>,
}

impl Relay {
    fn is_home(&self) -> bool {
        INBOX.get() == self.inbox.as_ptr()
    }
}

impl Wake for Relay {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.is_home() {
            note_queued();
            lock(&self.task).iter().for_each(Waker::wake_by_ref);
        } else if !self.is_mailed.swap(true, SeqCst)
            && let Some(inbox) = self.inbox.upgrade()
        {
            inbox.post(self.clone());
        }
    }
}

/// Dropped with the task's future.
struct Alive(Arc<Relay>);

impl Drop for Alive {
    fn drop(&mut self) {
        let task = lock(&self.0.task).take();
        drop(task);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
