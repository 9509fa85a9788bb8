//! A broker's file. Each block is one synced write, and a snapshot replaces the whole file in one step.
//!
//! Only the last block can be torn, since the next is not begun until it is durable. So a bad block that a good one
//! follows is damage, and the voter must not go on as if it had never promised what was in it.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use bytes::{Buf, BufMut};
use millrace_wire::quorum::{OnDisk, StoredRecord, pack, unpack};

use super::Stored;
use crate::runtime::disk::{self, Access, Buffer, Disk, File, SmallFile};

const FORMAT: SmallFile = SmallFile { kind: "quorum", version: 1 };
const FILE_NAME: &str = "raft.log";
const HEADER_BYTES: usize = 12;
const MAX_FILE_BYTES: u64 = 1 << 31;

pub struct Storage {
    disk: Rc<dyn Disk>,
    dir: PathBuf,
    file: Rc<dyn File>,
    length: usize,
}

impl Storage {
    /// Reads the state in `dir`, whose parent must exist. If there is none, makes an empty one with `new_raft_id`.
    pub async fn open(disk: Rc<dyn Disk>, dir: &Path, new_raft_id: u64) -> io::Result<(Self, Stored)> {
        let path = Self::path(dir);
        let (stored, length) = match disk::read_file(&*disk, &path, MAX_FILE_BYTES).await? {
            Some(contents) => {
                // If its sync failed, the kernel still shows the last block, and will never write it unless told again.
                let (stored, last) = parse(&path, &contents)?;
                let file = disk.open(&path, Access::Buffered).await?;
                file.write(last.start as u64, Buffer::from(&contents[last.clone()]), false).await?;
                (stored, last.end)
            }
            None => {
                let stored = Stored::new(new_raft_id);
                create_dir(&*disk, dir).await?;
                let length = replace(&*disk, &path, vec![stored.0.clone()]).await?;
                (stored, length)
            }
        };
        // What was read may have come from the page cache of a process that died before its sync.
        let file = disk.open(&path, Access::Buffered).await?;
        file.set_length(length as u64).await?;
        file.sync().await?;
        disk.sync_dir(dir).await?;
        Ok((Self { disk, dir: dir.to_owned(), file, length }, stored))
    }

    pub fn path(dir: &Path) -> PathBuf {
        dir.join(FILE_NAME)
    }

    /// The state in `dir`, if there is one. Changes nothing.
    pub async fn read(disk: &dyn Disk, dir: &Path) -> io::Result<Option<Stored>> {
        let path = Self::path(dir);
        let contents = disk::read_file(disk, &path, MAX_FILE_BYTES).await?;
        contents.map(|contents| Ok(parse(&path, &contents)?.0)).transpose()
    }

    /// Puts `record` in the place of whatever `dir` holds, sound or not, and keeps a copy of that.
    pub async fn begin_anew(disk: &dyn Disk, dir: &Path, record: StoredRecord) -> io::Result<()> {
        let path = Self::path(dir);
        create_dir(disk, dir).await?;
        if let Some(old) = disk::read_file(disk, &path, MAX_FILE_BYTES).await? {
            disk::replace_file(disk, &path.with_added_extension(format!("before-{}", record.term)), &old).await?;
            disk.sync_dir(dir).await?;
        }
        replace(disk, &path, vec![record]).await?;
        disk.sync_dir(dir).await
    }

    /// Makes all of `records` durable, or after a crash perhaps none. After an error nobody knows what the disk holds,
    /// so the storage is not given back.
    pub async fn write(mut self, mut records: Vec<StoredRecord>) -> io::Result<Self> {
        if let Some(snapshot) = records.iter().rposition(|record| record.snapshot.is_some()) {
            let path = Self::path(&self.dir);
            self.length = replace(&*self.disk, &path, records.split_off(snapshot)).await?;
            self.disk.sync_dir(&self.dir).await?;
            self.file = self.disk.open(&path, Access::Buffered).await?;
        } else {
            let block = block(self.length, records);
            self.file.write(self.length as u64, Buffer::from(&block[..]), true).await?;
            self.length += block.len();
        }
        Ok(self)
    }
}

async fn create_dir(disk: &dyn Disk, dir: &Path) -> io::Result<()> {
    disk.create_dir(dir).await?;
    disk.sync_dir(&dir.join("..")).await
}

async fn replace(disk: &dyn Disk, path: &Path, records: Vec<StoredRecord>) -> io::Result<usize> {
    let mut contents = FORMAT.encode(b"");
    contents.extend(block(contents.len(), records));
    disk::replace_file(disk, path, &contents).await?;
    Ok(contents.len())
}

fn block(position: usize, records: Vec<StoredRecord>) -> Vec<u8> {
    let mut body = Vec::new();
    for record in records {
        let packed = pack(&OnDisk::Record(record));
        body.put_u32_le(packed.len() as u32);
        body.put_slice(&packed);
    }
    let (length, sum) = (body.len() as u32, crc32fast::hash(&body));
    let header = [length, sum, header_sum(position, length, sum)].map(u32::to_le_bytes);
    [header.as_flattened(), &body].concat()
}

/// Covers the position, so that bytes inside a block are not taken for a header.
fn header_sum(position: usize, length: u32, body_sum: u32) -> u32 {
    let covered = u128::from(position as u64) | u128::from(length) << 64 | u128::from(body_sum) << 96;
    crc32fast::hash(&covered.to_le_bytes())
}

/// The body of the block at `position`, if one is there and whole.
fn body_at(contents: &[u8], position: usize) -> Option<&[u8]> {
    let (mut header, rest) = contents.get(position..)?.split_at_checked(HEADER_BYTES)?;
    let (length, sum) = (header.get_u32_le(), header.get_u32_le());
    let body = rest.get(..length as usize).filter(|body| !body.is_empty())?;
    (header.get_u32_le() == header_sum(position, length, sum) && crc32fast::hash(body) == sum).then_some(body)
}

/// The state, and where the last whole block is.
fn parse(path: &Path, contents: &[u8]) -> io::Result<(Stored, Range<usize>)> {
    let damaged = |position, reason| {
        let advice = "if a majority of the voters is intact, remove this file and the broker rejoins them";
        disk::damaged(path, &format!("at byte {position}, {reason}; {advice}"))
    };
    let start = contents.iter().position(|byte| *byte == b'\n').map_or(0, |end| end + 1);
    FORMAT.decode(path, &contents[..start])?;

    let mut stored = Stored::new(0);
    let (mut last, mut position) = (start, start);
    while let Some(body) = body_at(contents, position) {
        apply_block(&mut stored, body).map_err(|reason| damaged(position, reason))?;
        (last, position) = (position, position + HEADER_BYTES + body.len());
    }
    if position == start || (position + 1..contents.len()).any(|later| body_at(contents, later).is_some()) {
        return Err(damaged(position, "a block that had been synced fails its checksum"));
    }
    if position < contents.len() {
        tracing::info!("dropping {} bytes of an unfinished write from {}", contents.len() - position, path.display());
    }
    Ok((stored, last..position))
}

fn apply_block(stored: &mut Stored, mut body: &[u8]) -> Result<(), &'static str> {
    while let Ok(length) = body.try_get_u32_le() {
        let packed = body.split_off(..length as usize).ok_or("a record is cut short")?;
        let OnDisk::Record(record) = unpack(packed).map_err(|_| "a record is malformed")?;
        stored.apply(record)?;
    }
    Ok(())
}
