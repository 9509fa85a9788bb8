//! Zstandard frames.

use std::cell::RefCell;

use zstd::zstd_safe::{self, CCtx, DCtx};

use super::MAX_INFLATED_BYTES;

const LEVEL: i32 = 1;
/// Few batches are larger. A guess that is too small costs a second decompression, and unused room costs nothing.
const USUAL_BYTES: u64 = 1 << 20;

pub fn deflate(records: &[u8], output: &mut Vec<u8>) {
    thread_local!(static ZSTD: RefCell<CCtx<'static>> = RefCell::new(CCtx::create()));
    let start = output.len();
    output.resize(start + zstd_safe::compress_bound(records.len()), 0);
    let bytes = ZSTD.with_borrow_mut(|zstd| zstd.compress(&mut output[start..], records, LEVEL));
    output.truncate(start + bytes.expect("the output has room for any input"));
}

/// Decompresses in one step, because a streaming decoder allocates whatever window the input asks for.
pub fn inflate(stored: &[u8]) -> Option<Vec<u8>> {
    thread_local!(static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create()));
    // Streaming encoders leave the size out, and a second frame is not counted in it.
    let declared = zstd_safe::get_frame_content_size(stored).ok()?;
    let guess = (stored.len() as u64 * 8).max(USUAL_BYTES);
    let mut capacity = declared.unwrap_or(guess).clamp(1024, MAX_INFLATED_BYTES as u64) as usize;
    loop {
        let mut records = Vec::with_capacity(capacity);
        if ZSTD.with_borrow_mut(|zstd| zstd.decompress(&mut records, stored)).is_ok() {
            return Some(records);
        }
        if capacity == MAX_INFLATED_BYTES {
            return None;
        }
        capacity = (capacity * 8).min(MAX_INFLATED_BYTES);
    }
}
