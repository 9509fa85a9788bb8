//! Child processes that cannot outlive this one.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::LazyLock;
use std::sync::mpsc::{SyncSender, sync_channel};

use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

type Order = (Command, SyncSender<io::Result<Child>>);

/// The kernel sends the parent-death signal when the *thread* that forked ends, so one that never ends forks them all.
static PARENT: LazyLock<SyncSender<Order>> = LazyLock::new(|| {
    let (orders, inbox) = sync_channel::<Order>(0);
    std::thread::spawn(move || {
        for (mut command, reply) in inbox {
            let _ = reply.send(command.spawn());
        }
    });
    orders
});

/// The child is killed when this process ends, however that happens and even if the child is frozen. It has a process
/// group of its own, so that Ctrl-C reaches only us and we stop it in good order.
#[allow(unsafe_code, reason = "std has no other way to set the parent-death signal")]
pub(super) fn spawn(mut command: Command) -> io::Result<Child> {
    let parent = getpid();
    let tie_to_parent = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        if getppid() == Some(parent) { Ok(()) } else { Err(rustix::io::Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor takes a lock.
    unsafe { command.process_group(0).pre_exec(tie_to_parent) };
    let (reply, outcome) = sync_channel(1);
    PARENT.send((command, reply)).map_err(|_| io::Error::other("the launcher's thread has ended"))?;
    outcome.recv().map_err(io::Error::other)?
}
