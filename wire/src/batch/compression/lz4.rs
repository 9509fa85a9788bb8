//! One LZ4 frame of independent blocks, which is all that Java's consumer reads.
//!
//! Frames are read here because the library's reader also takes linked blocks and frames that lack their end, and
//! clears a buffer of the largest block size for each frame: 4 MiB for every batch from Go's clients.

use std::cell::RefCell;
use std::io::Write;

use lz4_flex::frame::{BlockSize, FrameEncoder, FrameInfo};

use super::MAX_INFLATED_BYTES;

const MAGIC: u32 = 0x184d_2204;
const VERSION_1: u8 = 0x40;
const INDEPENDENT_BLOCKS: u8 = 0x20;
const BLOCK_CHECKSUMS: u8 = 0x10;
const CONTENT_SIZE: u8 = 0x08;
const CONTENT_CHECKSUM: u8 = 0x04;
/// In a block's length.
const UNCOMPRESSED: u32 = 1 << 31;
const MAX_BLOCK_BYTES: usize = 4 << 20;

pub fn deflate(records: &[u8], output: &mut Vec<u8>) {
    let mut encoder = FrameEncoder::with_frame_info(FrameInfo::new().block_size(BlockSize::Max64KB), output);
    encoder.write_all(records).and_then(|()| Ok(encoder.try_finish()?)).expect("writing to memory cannot fail");
}

pub fn inflate(mut stored: &[u8]) -> Option<Vec<u8>> {
    thread_local!(static BLOCK: RefCell<Vec<u8>> = RefCell::new(vec![0; MAX_BLOCK_BYTES]));
    let input = &mut stored;
    let frame = Descriptor::read(input)?;
    let mut records = Vec::new();
    while let length @ 1.. = read_u32(input)? {
        let block = input.split_off(..(length & !UNCOMPRESSED) as usize)?;
        require(block.len() <= frame.block_bytes)?;
        require(frame.flags & BLOCK_CHECKSUMS == 0 || read_u32(input)? == xxh32(block))?;
        BLOCK.with_borrow_mut(|buffer| {
            let mut plain = block;
            if length & UNCOMPRESSED == 0 {
                let bytes = lz4_flex::block::decompress_into(block, &mut buffer[..frame.block_bytes]).ok()?;
                plain = &buffer[..bytes];
            }
            require(!plain.is_empty())?;
            (records.len() + plain.len() <= MAX_INFLATED_BYTES).then(|| records.extend_from_slice(plain))
        })?;
    }
    require(frame.flags & CONTENT_CHECKSUM == 0 || read_u32(input)? == xxh32(&records))?;
    require(frame.content_bytes == 0 || frame.content_bytes == records.len() as u64)?;
    input.is_empty().then_some(records)
}

struct Descriptor {
    flags: u8,
    block_bytes: usize,
    /// 0 if it is not given.
    content_bytes: u64,
}

impl Descriptor {
    fn read(input: &mut &[u8]) -> Option<Self> {
        require(read_u32(input)? == MAGIC)?;
        let flags = *input.first()?;
        require(flags & !(BLOCK_CHECKSUMS | CONTENT_SIZE | CONTENT_CHECKSUM) == VERSION_1 | INDEPENDENT_BLOCKS)?;
        let fields = input.split_off(..if flags & CONTENT_SIZE == 0 { 2 } else { 10 })?;
        require(*input.split_off_first()? == (xxh32(fields) >> 8) as u8)?;
        let block_bytes = match fields[1] {
            0x40 => 64 << 10,
            0x50 => 256 << 10,
            0x60 => 1 << 20,
            0x70 => MAX_BLOCK_BYTES,
            _ => return None,
        };
        Some(Self { flags, block_bytes, content_bytes: fields[2..].try_into().map_or(0, u64::from_le_bytes) })
    }
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

fn read_u32(input: &mut &[u8]) -> Option<u32> {
    input.split_off(..4)?.try_into().ok().map(u32::from_le_bytes)
}

/// xxHash32 with a seed of 0.
fn xxh32(bytes: &[u8]) -> u32 {
    const PRIMES: [u32; 5] = [0x9e37_79b1, 0x85eb_ca77, 0xc2b2_ae3d, 0x27d4_eb2f, 0x1656_67b1];
    let [p1, p2, p3, p4, p5] = PRIMES;
    let mix = |state: u32, input: u32, before: u32, bits: u32, after: u32| {
        state.wrapping_add(input.wrapping_mul(before)).rotate_left(bits).wrapping_mul(after)
    };
    let (stripes, rest) = bytes.as_chunks::<16>();
    let mut lanes = [p1.wrapping_add(p2), p2, 0, p1.wrapping_neg()];
    for stripe in stripes {
        for (lane, word) in lanes.iter_mut().zip(stripe.as_chunks().0) {
            *lane = mix(*lane, u32::from_le_bytes(*word), p2, 13, p1);
        }
    }
    let merged = lanes.into_iter().zip([1, 7, 12, 18]).map(|(lane, bits)| lane.rotate_left(bits));
    let hash = if stripes.is_empty() { p5 } else { merged.fold(0, u32::wrapping_add) }.wrapping_add(bytes.len() as u32);
    let (words, rest) = rest.as_chunks();
    let hash = words.iter().fold(hash, |hash, word| mix(hash, u32::from_le_bytes(*word), p3, 17, p4));
    let hash = rest.iter().fold(hash, |hash, byte| mix(hash, u32::from(*byte), p5, 11, p1));
    [(15, p2), (13, p3), (16, 1)]
        .into_iter()
        .fold(hash, |hash, (bits, prime)| (hash ^ (hash >> bits)).wrapping_mul(prime))
}
