//! What Linux says about this machine and its processes.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::report::{Filesystem, Host};

pub(crate) fn describe() -> Host {
    let uname = rustix::system::uname();
    Host {
        cpu: field("/proc/cpuinfo", "model name").unwrap_or_else(|| uname.machine().to_string_lossy().into_owned()),
        cores: cores(),
        memory_bytes: kibibytes("/proc/meminfo", "MemTotal").unwrap_or(0),
        kernel: uname.release().to_string_lossy().into_owned(),
        filesystem: None,
    }
}

pub(crate) fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

pub(crate) fn free_bytes(dir: &Path) -> Result<u64> {
    let stats = rustix::fs::statvfs(dir).with_context(|| format!("cannot find the free space in {}", dir.display()))?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
}

pub(crate) fn filesystem(dir: &Path) -> Result<Filesystem> {
    let path = dir.canonicalize().with_context(|| format!("cannot open {}", dir.display()))?;
    let mount = mount_of(&fs::read_to_string("/proc/self/mounts").unwrap_or_default(), &path);
    Ok(Filesystem { path: path.display().to_string(), free_bytes: free_bytes(dir)?, ..mount })
}

impl Filesystem {
    pub(crate) fn is_memory(&self) -> bool {
        matches!(self.kind.as_str(), "tmpfs" | "ramfs")
    }
}

fn mount_of(mounts: &str, path: &Path) -> Filesystem {
    let entries = mounts.lines().filter_map(|line| line.split(' ').collect::<Vec<_>>().first_chunk::<4>().copied());
    let covering = entries.filter(|[_, point, ..]| path.starts_with(point.replace("\\040", " ")));
    let [device, _, kind, options] = covering.max_by_key(|[_, point, ..]| point.len()).unwrap_or_default();
    Filesystem { kind: kind.into(), device: device.into(), options: options.into(), ..Filesystem::default() }
}

/// User and system time. `process` is a pid, `self` or `thread-self`.
pub(crate) fn cpu_time(process: &str) -> Option<Duration> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: u64 = times.filter_map(|word| word.parse::<u64>().ok()).sum();
    Some(Duration::from_secs_f64(ticks as f64 / rustix::param::clock_ticks_per_second() as f64))
}

pub(crate) fn peak_memory_bytes(process: &str) -> Option<u64> {
    kibibytes(&format!("/proc/{process}/status"), "VmHWM")
}

fn field(file: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(file).ok()?;
    let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
    Some(value.trim().to_owned())
}

fn kibibytes(file: &str, name: &str) -> Option<u64> {
    Some(field(file, name)?.strip_suffix(" kB")?.parse::<u64>().ok()? << 10)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_lies_on_the_deepest_and_latest_mount_above_it() {
        let mounts = "/dev/a / ext4 rw 0 0\n/dev/b /my\\040tmp xfs rw 0 0\nnone /my\\040tmp tmpfs rw,nosuid 0 0\n";
        assert!(mount_of(mounts, Path::new("/my tmp/x")).is_memory());
        assert_eq!(mount_of(mounts, Path::new("/my tmp2")).device, "/dev/a");
    }
}
