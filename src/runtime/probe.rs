//! Checks at start-up that the host has what the broker needs, and names the fix for whatever it lacks.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use io_uring::IoUring;
use rustix::fs::{AtFlags, FallocateFlags, StatxFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::disk::{BLOCK_BYTES, Buffer, Caching};

const MIN_KERNEL: (u32, u32) = (5, 8);
/// glommio starts no executor with less.
const MIN_MEMLOCK_BYTES: u64 = 512 << 10;
const RAMFS_MAGIC: u32 = 0x8584_58f6;

const RAISE_MEMLOCK: &str = "raise it to 8 MiB or more with `ulimit -l 8192`, `LimitMEMLOCK=8M` in the systemd unit, \
                             or `docker run --ulimit memlock=8388608`";
const MOVE_DATA: &str = "put log.dirs on ext4 or XFS: in Docker use a volume, not a bind mount from macOS or Windows, \
                         and in WSL use a Linux directory, not /mnt/c";

/// Blocks, and is meant to run before any executor. `dir` must exist, and be locked by this process.
pub fn check(dir: &Path) -> io::Result<Caching> {
    check_kernel(&rustix::system::uname().release().to_string_lossy())?;
    let limit = getrlimit(Resource::Memlock);
    let _ = setrlimit(Resource::Memlock, Rlimit { current: limit.maximum, ..limit });
    check_memlock(getrlimit(Resource::Memlock).current)?;
    if let Err(error) = IoUring::new(2).and_then(|ring| ring.submit()) {
        let disabled = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
        return Err(io::Error::other(explain_io_uring(&error, disabled.trim())));
    }

    let path = dir.join("probe.tmp");
    let lacks = probe_filesystem(&path);
    let _ = fs::remove_file(&path);
    let Lacks { direct_io, preallocation } = lacks.map_err(|error| {
        let fix = "check the directory's owner, permissions and free space";
        io::Error::new(error.kind(), format!("cannot write {}: {error}; {fix}", path.display()))
    })?;
    if preallocation {
        tracing::warn!("{} does not support fallocate, so appends are slower; {MOVE_DATA}", dir.display());
    }
    let Some(cause) = direct_io else { return Ok(Caching::Direct) };
    tracing::warn!("using buffered I/O, not O_DIRECT, in {}: {cause}; {MOVE_DATA}", dir.display());
    Ok(Caching::Buffered)
}

fn check_kernel(release: &str) -> io::Result<()> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < MIN_KERNEL => Err(io::Error::other(format!(
            "the broker needs the io_uring of Linux {}.{} or later, and this is {release}: upgrade the kernel \
             (on Windows, use WSL 2 and run `wsl --update`)",
            MIN_KERNEL.0, MIN_KERNEL.1
        ))),
        _ => Ok(()),
    }
}

fn check_memlock(limit: Option<u64>) -> io::Result<()> {
    match limit {
        Some(bytes) if bytes < MIN_MEMLOCK_BYTES => Err(io::Error::other(format!(
            "io_uring needs locked memory, and the memlock limit is only {} KiB: {RAISE_MEMLOCK}",
            bytes >> 10
        ))),
        _ => Ok(()),
    }
}

/// `disabled` is the value of `kernel.io_uring_disabled`.
fn explain_io_uring(error: &io::Error, disabled: &str) -> String {
    let advice = match (error.raw_os_error(), disabled) {
        (Some(libc::ENOMEM), _) => format!("this user's memlock limit is used up; {RAISE_MEMLOCK}"),
        (Some(libc::EMFILE | libc::ENFILE), _) => "no descriptors are left; raise `ulimit -n`".to_owned(),
        (Some(libc::EPERM), "1" | "2") => {
            format!("kernel.io_uring_disabled is {disabled}; run `sysctl -w kernel.io_uring_disabled=0`")
        }
        _ => "either a seccomp profile blocks it, as Docker's default does, or the kernel lacks CONFIG_IO_URING; \
              allow io_uring_setup, io_uring_enter and io_uring_register in the profile, or run the container with \
              `--security-opt seccomp=unconfined`"
            .to_owned(),
    };
    format!("io_uring is not available ({error}): {advice}")
}

#[derive(Debug)]
struct Lacks {
    /// Why it cannot be used.
    direct_io: Option<String>,
    preallocation: bool,
}

fn probe_filesystem(path: &Path) -> io::Result<Lacks> {
    let file = File::create(path)?;
    let preallocation = match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, 2 * BLOCK_BYTES) {
        Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::NOSYS) => true,
        allocated => allocated.map(|()| false)?,
    };
    // Kernels before 6.1 do not tell, and the trial write decides.
    let alignment = rustix::fs::statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN)
        .map_or(0, |status| status.stx_dio_offset_align.max(status.stx_dio_mem_align));
    let direct_io = if [libc::TMPFS_MAGIC as u32, RAMFS_MAGIC].contains(&(rustix::fs::fstatfs(&file)?.f_type as u32)) {
        Some("it is in memory (tmpfs), where O_DIRECT is ignored and nothing survives a reboot".to_owned())
    } else if u64::from(alignment) > BLOCK_BYTES {
        Some(format!("its device needs an alignment of {alignment} bytes, and the most supported is {BLOCK_BYTES}"))
    } else {
        match write_directly(path) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => {
                Some("its filesystem refuses direct writes".to_owned())
            }
            written => written.map(|()| None)?,
        }
    };
    Ok(Lacks { direct_io, preallocation })
}

fn write_directly(path: &Path) -> io::Result<()> {
    let file = File::options().write(true).custom_flags(libc::O_DIRECT).open(path)?;
    let block = Buffer::from(&[0; BLOCK_BYTES as usize][..]);
    block.slices().try_for_each(|aligned| file.write_all_at(aligned, BLOCK_BYTES))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_filesystem_gets_direct_io_and_is_left_as_it_was() {
        let dir = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        assert_eq!(check(dir.path()).unwrap(), Caching::Direct);
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
    }

    #[test]
    fn tmpfs_runs_buffered_although_it_accepts_o_direct() {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        assert_eq!(check(dir.path()).unwrap(), Caching::Buffered);
    }

    #[test]
    fn a_directory_that_cannot_be_written_is_named() {
        let dir = tempfile::tempdir().unwrap();
        let error = check(&dir.path().join("absent")).unwrap_err().to_string();
        assert!(error.contains("absent") && error.contains("permissions"), "{error}");
    }

    #[test]
    fn each_lack_is_named_with_its_fix() {
        for release in ["5.8.0", "5.15.153.1-microsoft-standard-WSL2", "6.1-rc1", "10.0", "unknown"] {
            check_kernel(release).unwrap();
        }
        assert!(check_kernel("4.4.0-19041-Microsoft").unwrap_err().to_string().contains("WSL 2"));
        assert!(check_memlock(Some(64 << 10)).unwrap_err().to_string().contains("ulimit -l"));
        check_memlock(None).unwrap();
        for (code, disabled, fix) in [
            (libc::EPERM, "0", "seccomp=unconfined"),
            (libc::ENOSYS, "", "seccomp=unconfined"),
            (libc::EPERM, "2", "sysctl -w"),
            (libc::ENOMEM, "0", "LimitMEMLOCK"),
        ] {
            assert!(explain_io_uring(&io::Error::from_raw_os_error(code), disabled).contains(fix), "{code}");
        }
    }
}
