//! Single-threaded executors and their tasks.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::mpsc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{io, panic, thread};

use glommio::{LocalExecutor, LocalExecutorBuilder, Placement, PoolPlacement};

use super::reactor::Reactor;
use super::wake::{self, Inbox};

/// Time slices are the reactor's business, and glommio's must never end.
const NEVER: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// The least that glommio locks for its own files, which we do not use.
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
    let thread = thread::Builder::new().name(name.to_owned()).spawn(move || match Local::new(cpu) {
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
    Ok(Local::new(None)?.run(future))
}

/// This thread's executor.
struct Local {
    executor: LocalExecutor,
    reactor: Rc<Reactor>,
}

impl Local {
    fn new(cpu: Option<usize>) -> io::Result<Self> {
        let builder = LocalExecutorBuilder::new(cpu.map_or(Placement::Unbound, Placement::Fixed))
            .preempt_timer(NEVER)
            .io_memory(LOCKED_BYTES)
            .blocking_thread_pool_placement(PoolPlacement::Unbound(1));
        let executor = builder.make().map_err(|error| io::Error::other(error.to_string()))?;
        Ok(Self { executor, reactor: Reactor::start()? })
    }

    fn run<T>(self, future: impl Future<Output = T>) -> T {
        // An unoptimized build would copy it into each of a dozen stack frames.
        let future = Box::pin(future);
        self.executor.run(self.reactor.inbox.relay_for(async {
            drop(enqueue(self.reactor.clone().run()).detach());
            let output = future.await;
            // glommio returns once its queue is empty.
            Inbox::close();
            output
        }))
    }
}

impl Drop for Local {
    fn drop(&mut self) {
        Reactor::stop();
    }
}

/// Starts a task on this executor and lets it run to its end.
pub fn spawn(future: impl Future<Output = ()> + 'static) {
    drop(schedule(future).detach());
}

/// A task on this executor. Awaiting it gives its result, and dropping it cancels it.
#[must_use = "dropping a task cancels it"]
pub struct Task<T>(glommio::Task<T>);

impl<T: 'static> Task<T> {
    /// The future is first polled once the caller has given way, so the caller may hold a `RefCell` borrow.
    pub fn spawn(future: impl Future<Output = T> + 'static) -> Self {
        Self(schedule(future))
    }
}

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        // The executor drops its future.
        wake::note_queued();
    }
}

/// Every task but the reactor must be made here, or the reactor could sleep while it is ready.
fn schedule<T: 'static>(future: impl Future<Output = T> + 'static) -> glommio::Task<T> {
    enqueue(Reactor::current().inbox.relay_for(future))
}

fn enqueue<T: 'static>(future: impl Future<Output = T> + 'static) -> glommio::Task<T> {
    wake::note_queued();
    // `spawn_local` would poll it before returning.
    let task = glommio::spawn_local_into(future, glommio::TaskQueueHandle::default());
    task.expect("the default task queue always exists")
}

impl<T> Future for Task<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        Pin::new(&mut self.0).poll(context)
    }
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
    fn no_wake_up_is_lost_between_executors_that_sleep() {
        let ((there, arrived), (back, returned)) = (async_channel::bounded(1), async_channel::bounded(1));
        let echo = spawn_executor("echo", None, || async move {
            while let Ok(number) = arrived.recv().await {
                back.send(number).await.unwrap();
            }
        });
        let (done, finished) = mpsc::channel();
        let caller = spawn_executor("caller", None, || async move {
            for number in 0..20_000 {
                there.send(number).await.unwrap();
                assert_eq!(returned.recv().await, Ok(number));
                if number % 100 == 0 {
                    Task::spawn(unblock(|| ())).await.unwrap();
                    crate::runtime::sleep(Duration::from_micros(100)).await;
                }
            }
            done.send(()).unwrap();
        });
        finished.recv_timeout(Duration::from_secs(60)).unwrap();
        [caller, echo].into_iter().for_each(|executor| executor.unwrap().join());
    }

    #[test]
    fn a_task_that_is_always_ready_holds_up_neither_a_timer_nor_the_end() {
        let turns = Rc::new(std::cell::Cell::new(0u64));
        let counted = turns.clone();
        block_on(async {
            spawn(async move {
                loop {
                    counted.update(|turns| turns + 1);
                    crate::runtime::yield_if_needed().await;
                }
            });
            crate::runtime::sleep(Duration::from_millis(5)).await;
        })
        .unwrap();
        assert!(turns.get() > 0);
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
