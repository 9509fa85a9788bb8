//! What a host offers a broker, found out without changing it. Nothing here judges what it finds.

mod disk;
mod settings;

use std::fs;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

use super::probe::{self, Unfit};
pub use disk::{Disk, Speed};
pub use settings::Settings;

#[derive(Clone, Debug)]
pub struct Survey {
    pub kernel: Result<String, Unfit>,
    /// This and `descriptors` are the limits that a broker would raise itself to. None is no limit.
    pub memlock_bytes: Result<Option<u64>, Unfit>,
    pub descriptors: Option<u64>,
    pub io_uring: Result<(), Unfit>,
    pub has_seccomp_filter: bool,
    pub cores: usize,
    pub page_bytes: u64,
    pub disks: Vec<Result<Disk, Unfit>>,
    pub settings: Settings,
}

impl Survey {
    /// Blocks for up to about two seconds for each directory.
    pub fn take(dirs: &[&Path]) -> Self {
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        Self {
            kernel: probe::kernel(),
            memlock_bytes: probe::memlock(),
            descriptors: getrlimit(Resource::Nofile).maximum,
            io_uring: probe::io_uring(),
            has_seccomp_filter: status.lines().any(|line| line.split_whitespace().eq(["Seccomp:", "2"])),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            page_bytes: rustix::param::page_size() as u64,
            disks: dirs.iter().map(|dir| Disk::examine(dir)).collect(),
            settings: Settings::read(Path::new("/")),
        }
    }
}
