//! A journal file: one block that names its present life, then frames, each padded to whole blocks.

use std::io;
use std::path::Path;

use bytes::{Buf, BufMut, Bytes};
use millrace_wire::{PartitionId, TopicId};

use crate::log::segment::unless_damaged;
use crate::runtime::disk::{BLOCK_BYTES, Buffer, SmallFile};

const TITLE: SmallFile = SmallFile { kind: "journal", version: 1 };
const LIFE_DIGITS: usize = 16;

/// Life, flags and length before the entries, and a checksum after them.
pub const FRAME_OVERHEAD_BYTES: usize = 20;
pub const ENTRY_HEADER_BYTES: usize = 32;
/// Every earlier frame of this life was synced before this one was written.
const FOLLOWS_SYNCED: u32 = 1;

/// Consecutive batches of one log.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry<Batches> {
    pub partition: PartitionId,
    pub generation: u64,
    pub batches: Batches,
}

/// It fits in one sector, so it is replaced atomically.
pub fn encode_title(life: u64) -> Buffer {
    let mut block = Buffer::from(&TITLE.encode(format!("{life:0LIFE_DIGITS$x}\n").as_bytes())[..]);
    block.pad();
    block
}

pub fn encode_frame(life: u64, follows_synced: bool, entries: &[Entry<Vec<Bytes>>]) -> Buffer {
    let length = |entry: &Entry<Vec<Bytes>>| entry.batches.iter().map(Bytes::len).sum::<usize>();
    let mut headers = Vec::with_capacity(FRAME_OVERHEAD_BYTES + entries.len() * ENTRY_HEADER_BYTES);
    headers.put_u64(life);
    headers.put_u32(if follows_synced { FOLLOWS_SYNCED } else { 0 });
    headers.put_u32(entries.iter().map(|entry| ENTRY_HEADER_BYTES + length(entry)).sum::<usize>() as u32);
    let frame_header_bytes = headers.len();
    for entry in entries {
        headers.put_u128(entry.partition.topic.0);
        headers.put_i32(entry.partition.index);
        headers.put_u64(entry.generation);
        headers.put_u32(length(entry) as u32);
    }
    let (frame_header, entry_headers) = headers.split_at(frame_header_bytes);
    let mut frame = Buffer::from(frame_header);
    for (entry, header) in entries.iter().zip(entry_headers.chunks(ENTRY_HEADER_BYTES)) {
        frame.extend(header);
        entry.batches.iter().for_each(|batch| frame.extend(batch));
    }
    let mut checksum = crc32fast::Hasher::new();
    frame.slices().for_each(|slice| checksum.update(slice));
    frame.extend(&checksum.finalize().to_be_bytes());
    frame.pad();
    frame
}

#[derive(Debug, Default)]
pub struct Contents {
    pub entries: Vec<Entry<Bytes>>,
    /// Something that was synced is unreadable. A torn last frame does not count.
    pub damaged: bool,
}

/// Fails only if a later release wrote the file.
pub fn decode(path: &Path, file: &Bytes) -> io::Result<Contents> {
    let title = file.split(|&byte| byte == 0).next().unwrap_or_default();
    let life = unless_damaged(TITLE.decode(path, title).map(Some))?;
    let life = life.and_then(|life| u64::from_str_radix(str::from_utf8(life).ok()?.trim_end(), 16).ok());
    let Some(life) = life else { return Ok(Contents { entries: Vec::new(), damaged: true }) };

    let (mut contents, mut position, mut hole) = (Contents::default(), BLOCK_BYTES as usize, false);
    while position < file.len() {
        let Some((flags, mut body)) = decode_frame(life, file.slice(position..)) else {
            (position, hole) = (position + BLOCK_BYTES as usize, true);
            continue;
        };
        contents.damaged |= hole && flags & FOLLOWS_SYNCED != 0;
        position += (FRAME_OVERHEAD_BYTES + body.len()).next_multiple_of(BLOCK_BYTES as usize);
        while body.len() >= ENTRY_HEADER_BYTES {
            let partition = PartitionId { topic: TopicId(body.get_u128()), index: body.get_i32() };
            let (generation, length) = (body.get_u64(), body.get_u32() as usize);
            contents.entries.push(Entry { partition, generation, batches: body.split_to(length.min(body.len())) });
        }
    }
    Ok(contents)
}

/// The flags and entries of the frame that `bytes` starts with.
fn decode_frame(life: u64, bytes: Bytes) -> Option<(u32, Bytes)> {
    let mut rest = bytes.clone();
    rest.try_get_u64().ok().filter(|&found| found == life)?;
    let (flags, length) = (rest.try_get_u32().ok()?, rest.try_get_u32().ok()? as usize);
    let body = (length <= rest.len()).then(|| rest.split_to(length))?;
    let checksum = crc32fast::hash(&bytes[..bytes.len() - rest.len()]);
    (rest.try_get_u32().ok()? == checksum).then_some((flags, body))
}
