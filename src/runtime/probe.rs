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

pub const RAISE_MEMLOCK: &str = "raise it to 8 MiB or more with `ulimit -l 8192`, `LimitMEMLOCK=8M` in the systemd \
                                 unit, or `docker run --ulimit memlock=8388608`";
pub const MOVE_DATA: &str = "put log.dirs on ext4 or XFS: in Docker use a volume, not a bind mount from macOS or \
                             Windows, and in WSL use a Linux directory, not /mnt/c";

/// Blocks, and is meant to run before any executor. `dir` must exist.
pub fn check(dir: &Path) -> io::Result<Caching> {
    kernel()?;
    memlock()?;
    io_uring()?;
    let Lacks { direct_io, preallocation } = filesystem(dir)?;
    if preallocation {
        tracing::warn!("{} does not support fallocate, so appends are slower; {MOVE_DATA}", dir.display());
    }
    let Some(cause) = direct_io else { return Ok(Caching::Direct) };
    tracing::warn!("using buffered I/O, not O_DIRECT, in {}: {cause}; {MOVE_DATA}", dir.display());
    Ok(Caching::Buffered)
}

/// Returns its release.
pub fn kernel() -> Result<String, Unfit> {
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    check_kernel(&release).map(|()| release)
}

/// Raises this process's limit as far as it may go, and returns it. None is no limit.
pub fn memlock() -> Result<Option<u64>, Unfit> {
    let limit = getrlimit(Resource::Memlock);
    let _ = setrlimit(Resource::Memlock, Rlimit { current: limit.maximum, ..limit });
    let limit = getrlimit(Resource::Memlock).current;
    check_memlock(limit).map(|()| limit)
}

pub fn io_uring() -> Result<(), Unfit> {
    IoUring::new(2).and_then(|ring| ring.submit()).map(drop).map_err(|error| {
        let disabled = fs::read_to_string("/proc/sys/kernel/io_uring_disabled").unwrap_or_default();
        explain_io_uring(&error, disabled.trim())
    })
}

pub fn filesystem(dir: &Path) -> Result<Lacks, Unfit> {
    probe_filesystem(dir).map_err(|error| Unfit::unwritable(dir, &error))
}

/// Why a broker cannot run here.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}: {fix}")]
pub struct Unfit {
    pub cause: String,
    pub fix: String,
}

impl Unfit {
    pub(super) fn unwritable(dir: &Path, error: &io::Error) -> Self {
        let fix = "check the directory's owner, permissions and free space".to_owned();
        Self { cause: format!("cannot write in {}: {error}", dir.display()), fix }
    }
}

impl From<Unfit> for io::Error {
    fn from(unfit: Unfit) -> Self {
        Self::other(unfit)
    }
}

fn check_kernel(release: &str) -> Result<(), Unfit> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(str::parse);
    match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) if (major, minor) < MIN_KERNEL => Err(Unfit {
            cause: format!(
                "the broker needs the io_uring of Linux {}.{} or later, and this is {release}",
                MIN_KERNEL.0, MIN_KERNEL.1
            ),
            fix: "upgrade the kernel (on Windows, use WSL 2 and run `wsl --update`)".to_owned(),
        }),
        _ => Ok(()),
    }
}

fn check_memlock(limit: Option<u64>) -> Result<(), Unfit> {
    match limit {
        Some(bytes) if bytes < MIN_MEMLOCK_BYTES => Err(Unfit {
            cause: format!("io_uring needs locked memory, and the memlock limit is only {} KiB", bytes >> 10),
            fix: RAISE_MEMLOCK.to_owned(),
        }),
        _ => Ok(()),
    }
}

/// `disabled` is the value of `kernel.io_uring_disabled`.
fn explain_io_uring(error: &io::Error, disabled: &str) -> Unfit {
    let fix = match (error.raw_os_error(), disabled) {
        (Some(libc::ENOMEM), _) => format!("this user's memlock limit is used up; {RAISE_MEMLOCK}"),
        (Some(libc::EMFILE | libc::ENFILE), _) => "no descriptors are left; raise `ulimit -n`".to_owned(),
        (Some(libc::EPERM), "1" | "2") => {
            format!("kernel.io_uring_disabled is {disabled}; run `sysctl -w kernel.io_uring_disabled=0`")
        }
        _ => "either a seccomp profile blocks it, as Docker's default does, or the kernel lacks CONFIG_IO_URING; \
              allow io_uring_setup, io_uring_enter and io_uring_register in the profile, as Millrace's \
              tuning/seccomp.json does, or run the container with `--security-opt seccomp=unconfined`"
            .to_owned(),
    };
    Unfit { cause: format!("io_uring is not available ({error})"), fix }
}

#[derive(Clone, Debug, Default)]
pub struct Lacks {
    /// Why it cannot be used.
    pub direct_io: Option<String>,
    pub preallocation: bool,
}

/// A file without a name, so that nothing is left however the process ends.
pub(super) fn scratch_file(dir: &Path, caching: Caching) -> io::Result<File> {
    let flags = if caching == Caching::Direct { libc::O_DIRECT } else { 0 };
    File::options().write(true).custom_flags(flags | libc::O_TMPFILE).open(dir).or_else(|_| {
        // Not every filesystem has O_TMPFILE. One that refuses O_DIRECT creates the file all the same.
        let path = dir.join(format!("probe-{:x}.tmp", super::process::random_seed()));
        let file = File::options().write(true).create_new(true).custom_flags(flags).open(&path);
        let _ = fs::remove_file(&path);
        file
    })
}

fn probe_filesystem(dir: &Path) -> io::Result<Lacks> {
    let file = scratch_file(dir, Caching::Buffered)?;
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
        match write_directly(dir) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => {
                Some("its filesystem refuses direct writes".to_owned())
            }
            written => written.map(|()| None)?,
        }
    };
    Ok(Lacks { direct_io, preallocation })
}

fn write_directly(dir: &Path) -> io::Result<()> {
    let file = scratch_file(dir, Caching::Direct)?;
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
            assert!(explain_io_uring(&io::Error::from_raw_os_error(code), disabled).fix.contains(fix), "{code}");
        }
    }
}
