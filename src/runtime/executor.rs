//! Single-threaded executors and their tasks.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::Pin;
use std::rc::{Rc, Weak};
use std::sync::{Arc, OnceLock, mpsc};
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, panic, thread};

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement, PoolPlacement};

use super::rescue::{Rescue, Watch};

/// How long tasks may run before timers and sockets get a turn. glommio's default of 100 ms delays both by as much.
const PREEMPT_AFTER: Duration = Duration::from_micros(250);

/// Memory that each executor locks for direct I/O. Buffers beyond it come from the heap.
const LOCKED_BYTES: usize = 64 << 10;

/// A thread that runs one executor. Dropping this leaves it running.
pub struct Executor<T>(thread::JoinHandle<Option<T>>);

impl<T> Executor<T> {
    /// Blocks until the executor's main future has finished.
    pub fn join(self) -> T {
        let result = self.0.join().unwrap_or_else(|cause| panic::resume_unwind(cause));
        result.expect("only executors that started are handed out")
    }
}

/// Runs the future that `main` makes on a new thread, pinned if `cpu` is given. Returns once the executor exists.
pub fn spawn_executor<F>(
    name: &str,
    cpu: Option<usize>,
    main: impl FnOnce() -> F + Send + 'static,
) -> io::Result<Executor<F::Output>>
where
    F: Future<Output: Send + 'static>,
{
    let (started, outcome) = mpsc::sync_channel(1);
    let thread = thread::Builder::new().name(name.to_owned()).spawn(move || match Local::new(cpu, PREEMPT_AFTER) {
        Ok(executor) => {
            started.send(Ok(())).ok()?;
            Some(executor.run(async move { main().await }))
        }
        Err(error) => started.send(Err(error)).ok().and(None),
    })?;
    let outcome = outcome.recv().unwrap_or_else(|_| Err(io::Error::other("its thread ended")));
    outcome.map_err(|error| io::Error::new(error.kind(), format!("cannot start the executor {name}: {error}")))?;
    Ok(Executor(thread))
}

/// Runs `future` on an unpinned executor on this thread, which must not already have one.
pub fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    Ok(Local::new(None, PREEMPT_AFTER)?.run(future))
}

thread_local!(static RESCUE: RefCell<Option<Arc<Rescue>>> = const { RefCell::new(None) });

/// This thread's executor.
struct Local {
    /// Gives the rescue something to wake, even before the first task has run.
    _idler: glommio::Task<()>,
    executor: LocalExecutor,
    rescue: Arc<Rescue>,
}

impl Local {
    fn new(cpu: Option<usize>, preempt_after: Duration) -> io::Result<Self> {
        let waker = Arc::new(OnceLock::new());
        let builder = LocalExecutorBuilder::new(cpu.map_or(Placement::Unbound, Placement::Fixed))
            .preempt_timer(preempt_after)
            .io_memory(LOCKED_BYTES)
            .blocking_thread_pool_placement(PoolPlacement::Unbound(1));
        let executor = builder.make().map_err(|error| io::Error::other(error.to_string()))?;
        let rescue = Rescue::start(waker.clone())?;
        let _idler = executor.spawn(poll_fn(move |context| {
            waker.get_or_init(|| context.waker().clone());
            Poll::Pending
        }));
        Ok(Self { _idler, executor, rescue })
    }

    fn run<T>(self, future: impl Future<Output = T>) -> T {
        RESCUE.set(Some(self.rescue.clone()));
        self.executor.run(Watch::over(self.rescue.clone(), future).1)
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        self.rescue.stop();
    }
}

/// Starts a task on this executor and lets it run to its end.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    drop(schedule(future).0.detach());
}

/// A task on this executor. Awaiting it gives its result, and dropping it cancels it.
#[must_use = "dropping a task cancels it"]
pub struct Task<T>(glommio::Task<T>, Arc<Watch>);

impl<T: 'static> Task<T> {
    /// The future is first polled once the caller has given way, so the caller may hold a `RefCell` borrow.
    pub fn spawn(future: impl Future<Output = T> + 'static) -> Self {
        let (task, watch) = schedule(future);
        Self(task, watch)
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.1.mark_ready();
    }
}

/// Every task must be made here, or it could be forgotten: see `rescue`.
fn schedule<T: 'static>(future: impl Future<Output = T> + 'static) -> (glommio::Task<T>, Arc<Watch>) {
    let rescue = RESCUE.with_borrow(Option::clone).expect("tasks are spawned on an executor");
    let (watch, future) = Watch::over(rescue, future);
    // `spawn_local` would poll it before returning.
    let task = glommio::spawn_local_into(future, glommio::TaskQueueHandle::default());
    (task.expect("the default task queue always exists"), watch)
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0).poll(context)
    }
}

/// Finds the current executor's one `T`, which a task of that executor keeps alive. Meant for `thread_local!`.
pub(super) struct PerExecutor<T>(RefCell<(usize, Weak<T>)>);

impl<T> PerExecutor<T> {
    pub(super) const fn new() -> Self {
        Self(RefCell::new((0, Weak::new())))
    }

    pub(super) fn get(&self) -> Option<Rc<T>> {
        // A thread may run one executor after another.
        let (executor, value) = &*self.0.borrow();
        value.upgrade().filter(|_| *executor == glommio::executor().id())
    }

    pub(super) fn start<F: Future<Output = ()> + 'static>(&self, value: T, task: impl FnOnce(Rc<T>) -> F) -> Rc<T> {
        let value = Rc::new(value);
        self.0.replace((glommio::executor().id(), Rc::downgrade(&value)));
        spawn(task(value.clone()));
        value
    }
}

/// Gives way if this executor has gone too long without looking at its timers and sockets. Nearly free otherwise.
pub async fn yield_if_needed() {
    glommio::yield_if_needed().await;
}

/// Lets every other task that is ready run first.
pub async fn yield_now() {
    futures_lite::future::yield_now().await;
}

/// Runs rare work that may block for long on a thread of its own, where it delays nothing else.
pub async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (sender, result) = async_channel::bounded(1);
    thread::Builder::new().name("blocking".to_owned()).spawn(move || drop(sender.try_send(work())))?;
    result.recv().await.map_err(|_| io::Error::other("a helper thread ended without a result"))
}

/// As [`unblock`], for work that should give way to everything else.
pub async fn unblock_gently<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    unblock(|| {
        super::process::make_thread_gentle();
        work()
    })
    .await
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;

    #[test]
    fn a_pinned_executor_runs_on_its_cpu_alone() {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let cpu = (0..).find(|&cpu| allowed.is_set(cpu)).unwrap();
        let executor = spawn_executor("pinned", Some(cpu), || async { rustix::thread::sched_getaffinity(None) });
        let mask = executor.unwrap().join().unwrap();
        assert!(mask.is_set(cpu) && mask.count() == 1);
    }

    #[test]
    fn a_cpu_that_does_not_exist_is_an_error() {
        let error = spawn_executor("shard-7", Some(100_000), || async {}).err().unwrap();
        assert!(error.to_string().contains("shard-7"), "{error}");
    }

    #[test]
    fn a_time_slice_that_ends_before_any_task_has_run_loses_no_wake_up() {
        let (done, finished) = mpsc::channel();
        thread::spawn(move || {
            Local::new(None, Duration::from_micros(40)).unwrap().run(async {
                for _ in 0..500 {
                    Task::spawn(unblock(|| ())).await.unwrap();
                    crate::runtime::sleep(Duration::from_micros(100)).await;
                }
            });
            done.send(()).unwrap();
        });
        finished.recv_timeout(Duration::from_secs(60)).unwrap();
    }

    #[test]
    fn dropping_a_task_drops_its_future() {
        block_on(async {
            let alive = Rc::new(());
            let held = alive.clone();
            let task = Task::spawn(async move {
                std::future::pending::<()>().await;
                drop(held);
            });
            yield_now().await;
            drop(task);
            yield_now().await;
            assert_eq!(Rc::strong_count(&alive), 1);
            assert_eq!(unblock(|| 7).await.unwrap(), 7);
        })
        .unwrap();
    }
}
