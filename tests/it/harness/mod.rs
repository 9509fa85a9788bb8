//! Real broker processes, and blocking ways to drive and check them.

mod cluster;
mod connection;
mod shell;
mod socket;
mod topic;
mod traffic;
mod transacting;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Turn};
pub use connection::{Connection, batch, fetch_request, produce_request, values};
pub use shell::{Running, Shell};
pub use socket::{Socket, log_in};
pub use topic::Topic;
pub use traffic::Traffic;
pub use transacting::{ONE_COORDINATOR, Transacting, shown};

pub const BINARY: &str = env!("CARGO_BIN_EXE_millrace");

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// For tests that freeze a broker. The others leave sessions a timeout beyond `PATIENCE`, so that a busy machine
/// expires none, and so that they fail if a killed broker is not noticed without it.
pub const SHORT_SESSIONS: &str = "broker.session.timeout.ms=3000";

/// Groups that form at once, and may have short sessions.
pub const QUICK_GROUPS: &[&str] =
    &["group.initial.rebalance.delay.ms=0", "group.min.session.timeout.ms=1", "offsets.topic.num.partitions=3"];

/// Under the target directory, because /tmp is often tmpfs, which has no direct I/O.
pub fn scratch_dir() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Repeats `attempt` until it succeeds, and shows its last error if it never does.
#[track_caller]
pub fn eventually<T, E: Debug>(what: &str, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) => assert!(Instant::now() < deadline, "gave up waiting for {what}: {error:?}"),
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until what `look` sees is `wanted`, and returns it.
#[track_caller]
pub fn wait_for<T: Debug>(what: &str, mut look: impl FnMut() -> anyhow::Result<T>, wanted: impl Fn(&T) -> bool) -> T {
    eventually(what, || look().and_then(|seen| if wanted(&seen) { Ok(seen) } else { anyhow::bail!("saw {seen:?}") }))
}

/// Every file at or under `path`, sorted.
pub fn files_under(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = std::fs::read_dir(path) else {
        return path.exists().then(|| path.to_owned()).into_iter().collect();
    };
    let mut files: Vec<_> = entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect();
    files.sort();
    files
}
