//! Files, behind two small traits, so that a simulated disk can stand in for the real one.
//!
//! Nothing is durable until it is synced: a file's bytes and length by [`File::sync`] or a synced write, and its name
//! by [`Disk::sync_dir`]. Dropping a future does not undo an operation that has begun. Errors name their path.

mod buffer;
#[cfg(test)]
pub mod memory;
pub(super) mod operations;
mod patient;
mod read_ahead;
mod real;
mod reclaim;
mod small_file;
mod volume;

use std::io;
use std::path::Path;
use std::pin::Pin;
use std::rc::Rc;

use bytes::Bytes;

use super::FileRange;
pub use buffer::Buffer;
pub use patient::patient;
pub use read_ahead::read_ahead;
pub use real::{Caching, open};
pub use small_file::SmallFile;
pub use volume::Volume;

/// Direct writes start and end on multiples of this. Start-up checks that the device asks for no more.
pub const BLOCK_BYTES: u64 = 4096;

pub type Io<T> = Pin<Box<dyn Future<Output = io::Result<T>>>>;

/// One executor's way to the filesystem.
pub trait Disk {
    fn open(&self, path: &Path, access: Access) -> Io<Rc<dyn File>>;
    /// Sorted by name.
    fn list(&self, dir: &Path) -> Io<Vec<Entry>>;
    /// Succeeds if the directory exists.
    fn create_dir(&self, dir: &Path) -> Io<()>;
    fn sync_dir(&self, dir: &Path) -> Io<()>;
    fn rename(&self, from: &Path, to: &Path) -> Io<()>;
    /// Removes a file, or a directory with all that is in it. Succeeds if there is neither. A file that is open
    /// stays readable.
    fn remove(&self, path: &Path) -> Io<()>;
    /// Changes whenever writes that were not synced may have been lost.
    fn boot_id(&self) -> Option<String>;
    /// Work that can wait should.
    fn is_full(&self) -> bool {
        false
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// Reads and writes through the page cache, with any alignment. Creates the file if it is missing.
    Buffered,
    /// Reads and whole-block writes past the page cache. Creates the file if it is missing.
    Direct,
    /// Reads past the page cache.
    DirectRead,
    /// Reads through the page cache, without readahead: only pages that are asked for are cached.
    Read,
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub is_dir: bool,
    pub length: u64,
}

pub trait File {
    fn length(&self) -> Io<u64>;
    /// Takes any alignment, and is short only at the end of the file.
    fn read(&self, position: u64, length: usize) -> Io<Bytes>;
    /// Writes all of `buffer`. With `sync`, these bytes (but no earlier ones) are durable on completion.
    fn write(&self, position: u64, buffer: Buffer, sync: bool) -> Io<()>;
    fn sync(&self) -> Io<()>;
    /// Extends the file with zeros, reserving their space where the filesystem can.
    fn allocate(&self, position: u64, length: u64) -> Io<()>;
    fn set_length(&self, length: u64) -> Io<()>;
    /// `None` if this file cannot be spliced.
    fn range(&self, position: u64, length: usize) -> Option<FileRange>;
}

/// The unit in which the page cache reads.
pub fn page_bytes() -> u64 {
    BLOCK_BYTES.max(rustix::param::page_size() as u64)
}

/// The size in bytes of the filesystem that holds `path`, and how much of it is free for this user.
pub fn space(path: &Path) -> io::Result<[u64; 2]> {
    let stats = rustix::fs::statvfs(path)?;
    Ok([stats.f_blocks, stats.f_bavail].map(|blocks| blocks.saturating_mul(stats.f_frsize)))
}

/// A whole file, or `None` if it is missing. One longer than `max_bytes` is `InvalidData`.
pub async fn read_file(disk: &dyn Disk, path: &Path, max_bytes: u64) -> io::Result<Option<Bytes>> {
    let file = match disk.open(path, Access::Read).await {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    match file.length().await? {
        length if length > max_bytes => Err(damaged(path, "it is too long")),
        length => file.read(0, length as usize).await.map(Some),
    }
}

/// Replaces a file in one step. After a power cut it is old or new, and new once its directory has been synced.
pub async fn replace_file(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let staged = path.with_added_extension("tmp");
    write_file(disk, &staged, bytes).await?;
    disk.rename(&staged, path).await
}

/// Makes `bytes` the whole file, and syncs it but not its name.
pub async fn write_file(disk: &dyn Disk, path: &Path, bytes: &[u8]) -> io::Result<()> {
    let file = disk.open(path, Access::Buffered).await?;
    file.set_length(0).await?;
    file.write(0, Buffer::from(bytes), false).await?;
    file.sync().await
}

pub fn is_out_of_space(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

pub fn damaged(path: &Path, reason: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("{} is damaged: {reason}", path.display()))
}
