//! A data directory's filesystem, and how fast it stores what a broker would write.

use std::fs::File;
use std::io::{self, IoSlice};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::FallocateFlags;

use crate::runtime::disk::{BLOCK_BYTES, Buffer, Caching};
use crate::runtime::probe::{self, Lacks, Unfit};

/// Each of the two measurements ends at this time, or when it has made its writes.
const PATIENCE: Duration = Duration::from_secs(1);
const SMALL_WRITES: u64 = 500;
const LARGE_WRITES: u64 = 64;
const LARGE_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug)]
pub struct Disk {
    /// The directory, or the nearest one above it that exists.
    pub path: PathBuf,
    pub filesystem: &'static str,
    pub free_bytes: u64,
    pub lacks: Lacks,
    /// None if the disk is so full that measuring could starve a running broker.
    pub speed: Option<Speed>,
}

#[derive(Clone, Copy, Debug)]
pub struct Speed {
    /// Of writing one block and syncing it.
    pub sync_median: Duration,
    pub sync_p99: Duration,
    /// Of large writes, each synced before the next.
    pub bytes_per_s: f64,
}

impl Disk {
    pub(super) fn examine(dir: &Path) -> Result<Self, Unfit> {
        let unwritable = |error| Unfit::unwritable(dir, &error);
        let dir = std::path::absolute(dir).map_err(unwritable)?;
        let path = dir.ancestors().find(|path| path.exists()).unwrap_or(&dir).to_owned();
        let lacks = probe::filesystem(&path)?;
        let stats = rustix::fs::statfs(&path).map_err(|error| unwritable(error.into()))?;
        let free_bytes = stats.f_bavail.saturating_mul(stats.f_frsize as u64);
        let has_room = free_bytes >= 4 * LARGE_WRITES * LARGE_BYTES;
        let speed = has_room.then(|| measure(&path, &lacks)).transpose().map_err(unwritable)?;
        Ok(Self { path, filesystem: filesystem_name(stats.f_type as u32), free_bytes, lacks, speed })
    }
}

/// The numbers are those of statfs(2).
fn filesystem_name(magic: u32) -> &'static str {
    match magic {
        0xef53 => "ext4",
        0x5846_5342 => "XFS",
        0x9123_683e => "Btrfs",
        0x2fc1_2fc1 => "ZFS",
        0x0102_1994 => "tmpfs",
        0x794c_7630 => "overlayfs",
        0x6969 => "NFS",
        0x6573_5546 => "FUSE",
        0x0102_1997 => "9p",
        _ => "an unknown filesystem",
    }
}

fn measure(dir: &Path, lacks: &Lacks) -> io::Result<Speed> {
    let run = |count, bytes| {
        let file =
            probe::scratch_file(dir, if lacks.direct_io.is_some() { Caching::Buffered } else { Caching::Direct })?;
        if !lacks.preallocation {
            rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, count * bytes)?;
        }
        append(&file, count, bytes)
    };
    let (mut small, _) = run(SMALL_WRITES, BLOCK_BYTES)?;
    small.sort();
    let (large, written) = run(LARGE_WRITES, LARGE_BYTES)?;
    Ok(Speed {
        sync_median: small[small.len() / 2],
        sync_p99: small[small.len() * 99 / 100],
        bytes_per_s: written as f64 / large.iter().sum::<Duration>().as_secs_f64(),
    })
}

/// Returns the time of each synced write, of which there is at least one, and the bytes of all.
fn append(file: &File, count: u64, bytes: u64) -> io::Result<(Vec<Duration>, u64)> {
    // Zeros would flatter a device that compresses.
    let mut noise = vec![0; bytes as usize];
    fastrand::fill(&mut noise);
    let buffer = Buffer::from(&noise[..]);
    let slices: Vec<_> = buffer.slices().map(IoSlice::new).collect();
    let (mut times, mut written) = (Vec::new(), 0);
    while (times.len() as u64) < count && times.iter().sum::<Duration>() < PATIENCE {
        let start = Instant::now();
        written += rustix::io::pwritev(file, &slices, written)? as u64;
        file.sync_data()?;
        times.push(start.elapsed());
    }
    Ok((times, written))
}
