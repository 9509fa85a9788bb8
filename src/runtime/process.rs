//! What belongs to the whole process: signals, limits, cores, and randomness.

use std::time::{Duration, Instant};
use std::{io, panic, ptr, thread};

use rustix::process::{Resource, Rlimit};
use rustix::rand::GetRandomFlags;
use rustix::thread::CpuSet;

use crate::config::Cpus;

/// Sets the process up as a broker. Call it before any other thread starts, since threads inherit the signal mask.
pub fn prepare() {
    // A broker that limps on without one of its tasks keeps its leaderships. A dead one is replaced.
    panic::set_hook(Box::new(|cause| {
        super::logging::report_panic(cause);
        std::process::abort();
    }));
    keep_freed_buffers();
    block_stop_signals();
    let limit = rustix::process::getrlimit(Resource::Nofile);
    // If this fails, the old limit stands and `descriptor_limit` tells it.
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Hides what is typed on standard input, a terminal, for as long as `read` runs.
#[expect(unsafe_code)]
pub fn without_echo<T>(read: impl FnOnce() -> T) -> io::Result<T> {
    let check = |status| if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) };
    // SAFETY: zeroes are a valid `termios`.
    let mut before: libc::termios = unsafe { std::mem::zeroed() };
    // SAFETY: the pointer is to that live value.
    check(unsafe { libc::tcgetattr(libc::STDIN_FILENO, &mut before) })?;
    // SAFETY: likewise.
    let set = |modes: &libc::termios| check(unsafe { libc::tcsetattr(libc::STDIN_FILENO, libc::TCSANOW, modes) });
    let mut hidden = before;
    hidden.c_lflag = hidden.c_lflag & !libc::ECHO | libc::ECHONL;
    set(&hidden)?;
    let result = read();
    set(&before).map(|()| result)
}

/// Lowers the priority of this thread alone, and unpins it.
pub(super) fn make_thread_gentle() {
    // A busy core still leaves it a tenth. If this fails, it only competes harder.
    let _ = rustix::process::nice(10);
    unpin_thread();
}

/// Frees this thread from the core of the shard that started it, if it can.
pub(super) fn unpin_thread() {
    let cpus = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()));
    let _ = cpus.and_then(|cpus| rustix::thread::sched_setaffinity(None, &cpus));
}

/// By default glibc maps each large buffer afresh and gives it back when freed, so every page of every batch faults.
#[cfg(target_env = "gnu")]
#[expect(unsafe_code)]
fn keep_freed_buffers() {
    for (parameter, bytes) in
        [(libc::M_MMAP_THRESHOLD, 16 << 20), (libc::M_TRIM_THRESHOLD, 256 << 20), (libc::M_TOP_PAD, 64 << 20)]
    {
        // SAFETY: `mallopt` takes plain integers, and no other thread is allocating yet.
        unsafe { libc::mallopt(parameter, bytes) };
    }
}

#[cfg(not(target_env = "gnu"))]
fn keep_freed_buffers() {}

#[expect(unsafe_code)]
fn block_stop_signals() -> libc::sigset_t {
    // SAFETY: zeroes are a valid `sigset_t`, and each call is given a pointer to that live value.
    unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        libc::sigaddset(&mut signals, libc::SIGTERM);
        libc::sigaddset(&mut signals, libc::SIGINT);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
        signals
    }
}

/// Calls `stop` on another thread with the name of the first SIGTERM or SIGINT since `prepare`.
#[expect(unsafe_code)]
pub fn on_stop_signal(stop: impl FnOnce(&'static str) + Send + 'static) -> io::Result<()> {
    let waiter = thread::Builder::new().name("signals".to_owned()).spawn(|| {
        let (signals, mut signal) = (block_stop_signals(), 0);
        // SAFETY: both pointers are to live values of the right types.
        unsafe { libc::sigwait(&signals, &mut signal) };
        stop(if signal == libc::SIGINT { "SIGINT" } else { "SIGTERM" });
    });
    waiter.map(drop)
}

/// How many descriptors the process may have open.
pub fn descriptor_limit() -> u64 {
    rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Repeats `attempt` for a while as long as it fails with `held`. Under io_uring, a killed process keeps its ports and
/// locks for a moment after it has gone.
pub fn retry_while_held<T>(held: io::ErrorKind, mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        match attempt() {
            Err(error) if error.kind() == held && Instant::now() < deadline => thread::sleep(Duration::from_millis(10)),
            result => return result,
        }
    }
}

/// The CPUs in this thread's affinity mask.
fn allowed_cpus() -> io::Result<Vec<usize>> {
    let mask = rustix::thread::sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect())
}

/// One entry for each shard: the CPU to pin it to, if any.
pub fn shard_cpus(shards: Option<u16>, cpus: &Cpus) -> io::Result<Vec<Option<usize>>> {
    // The standard library's count heeds the cgroup's quota as well as the mask.
    place_shards(shards, cpus, &allowed_cpus()?, thread::available_parallelism()?.get())
}

fn place_shards(shards: Option<u16>, cpus: &Cpus, allowed: &[usize], cores: usize) -> io::Result<Vec<Option<usize>>> {
    let count = |default| shards.map_or(default, usize::from);
    let pinned = |cpus: &[usize]| cpus.iter().copied().map(Some).cycle().take(count(cpus.len())).collect();
    match cpus {
        Cpus::List(list) => match list.iter().find(|cpu| !allowed.contains(cpu)) {
            Some(cpu) => {
                Err(io::Error::other(format!("cpus names CPU {cpu}, but this process may use only {allowed:?}")))
            }
            None => Ok(pinned(list)),
        },
        // Under a quota the cores are shared, and every process that pinned itself would choose the same ones.
        Cpus::Auto if cores >= allowed.len() && count(cores) <= allowed.len() => Ok(pinned(allowed)),
        Cpus::Auto | Cpus::Unpinned => Ok(vec![None; count(cores)]),
    }
}

/// Bits from the kernel's generator, for ids.
pub fn random_u128() -> u128 {
    let mut bytes = [0; 16];
    let read = rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(read, Ok(16), "every kernel with io_uring has getrandom, and never cuts a small read short");
    u128::from_ne_bytes(bytes)
}

pub fn random_seed() -> u64 {
    random_u128() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_are_pinned_only_to_cores_of_their_own() {
        let place = |shards, cpus, cores| place_shards(shards, &cpus, &[2, 3, 5], cores);
        assert_eq!(place(None, Cpus::Auto, 3).unwrap(), [Some(2), Some(3), Some(5)]);
        assert_eq!(place(Some(2), Cpus::Auto, 3).unwrap(), [Some(2), Some(3)]);
        assert_eq!(place(Some(4), Cpus::Auto, 3).unwrap(), [None; 4]);
        assert_eq!(place(None, Cpus::Auto, 2).unwrap(), [None; 2]);
        assert_eq!(place(None, Cpus::Unpinned, 3).unwrap(), [None; 3]);
        assert_eq!(place(None, Cpus::List(vec![5, 2]), 3).unwrap(), [Some(5), Some(2)]);
        assert_eq!(place(Some(2), Cpus::List(vec![5]), 3).unwrap(), [Some(5); 2]);
        assert!(place(None, Cpus::List(vec![4]), 3).unwrap_err().to_string().contains("CPU 4"));
    }

    #[test]
    fn random_ids_differ() {
        assert_ne!(random_u128(), random_u128());
    }
}
