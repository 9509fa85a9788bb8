//! One raw block, as librdkafka writes, or blocks in the framing of Java's xerial library.

use bytes::BufMut;
use snap::raw::{Decoder, Encoder, decompress_len, max_compress_len};

use super::MAX_INFLATED_BYTES;

/// The magic, the framing's version, and the oldest version that can read it.
const HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const MAGIC_BYTES: usize = 8;
const BLOCK_BYTES: usize = 32 << 10;
/// No element of the format gives more than 64 bytes for 3.
const MAX_RATIO: usize = 22;

pub fn deflate(records: &[u8], output: &mut Vec<u8>) {
    let (mut encoder, mut block) = (Encoder::new(), vec![0; max_compress_len(records.len().min(BLOCK_BYTES))]);
    output.put_slice(HEADER);
    for chunk in records.chunks(BLOCK_BYTES) {
        let bytes = encoder.compress(chunk, &mut block).expect("the block has room for any chunk");
        output.put_u32(bytes as u32);
        output.put_slice(&block[..bytes]);
    }
}

pub fn inflate(mut stored: &[u8]) -> Option<Vec<u8>> {
    let mut records = Vec::new();
    if !stored.starts_with(&HEADER[..MAGIC_BYTES]) {
        return inflate_block(stored, &mut records).map(|()| records);
    }
    // Java's reader refuses a version below its own.
    let version = stored.split_off(..HEADER.len())?[MAGIC_BYTES..].first_chunk()?;
    if i32::from_be_bytes(*version) < 1 {
        return None;
    }
    while !stored.is_empty() {
        let bytes = u32::from_be_bytes(stored.split_off(..4)?.try_into().ok()?);
        inflate_block(stored.split_off(..bytes as usize)?, &mut records)?;
    }
    Some(records)
}

fn inflate_block(block: &[u8], records: &mut Vec<u8>) -> Option<()> {
    let start = records.len();
    let most = (block.len() * MAX_RATIO).min(MAX_INFLATED_BYTES - start);
    records.resize(start + decompress_len(block).ok().filter(|bytes| *bytes <= most)?, 0);
    Decoder::new().decompress(block, &mut records[start..]).ok().map(drop)
}
