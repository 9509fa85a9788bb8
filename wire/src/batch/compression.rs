//! The codecs for a batch's records.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;

use zstd::zstd_safe::{self, CCtx, DCtx};

use super::BatchError;

/// The most that one batch's records may decompress to.
pub const MAX_INFLATED_BYTES: usize = 64 << 20;
const ZSTD_LEVEL: i32 = 1;

/// The values are Kafka's codec numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None = 0,
    Zstd = 4,
}

impl Compression {
    const ALL: [Self; 2] = [Self::None, Self::Zstd];

    pub(super) fn from_codec(codec: u8) -> Result<Self, BatchError> {
        Self::ALL.into_iter().find(|known| *known as u8 == codec).ok_or(BatchError::UnsupportedCompression(codec))
    }

    /// `room` zeros and then the compressed records, unless that would save nothing.
    pub(super) fn deflate(self, records: &[u8], room: usize) -> Option<Vec<u8>> {
        thread_local!(static ZSTD: RefCell<CCtx<'static>> = RefCell::new(CCtx::create()));
        match self {
            Self::None => None,
            Self::Zstd => {
                let mut output = vec![0; room + records.len()];
                let compress = |zstd: &mut CCtx<'_>| zstd.compress(&mut output[room..], records, ZSTD_LEVEL);
                let bytes = ZSTD.with_borrow_mut(compress).ok()?;
                output.truncate(room + bytes);
                output.shrink_to_fit();
                Some(output)
            }
        }
    }

    /// None if `stored` needs no decompression.
    pub(super) fn inflate(self, stored: &[u8]) -> Result<Option<Vec<u8>>, BatchError> {
        match self {
            Self::None => Ok(None),
            Self::Zstd => inflate_zstd(stored).map(Some),
        }
    }
}

/// Decompresses in one step, because a streaming decoder allocates whatever window the input asks for.
fn inflate_zstd(stored: &[u8]) -> Result<Vec<u8>, BatchError> {
    thread_local!(static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create()));
    // Streaming encoders leave the size out, and a second frame is not counted in it.
    let declared = zstd_safe::get_frame_content_size(stored).map_err(|_| BatchError::BadCompression)?;
    let mut capacity = declared.unwrap_or(stored.len() as u64 * 8).clamp(1024, MAX_INFLATED_BYTES as u64) as usize;
    loop {
        let mut records = Vec::with_capacity(capacity);
        if ZSTD.with_borrow_mut(|zstd| zstd.decompress(&mut records, stored)).is_ok() {
            return Ok(records);
        }
        if capacity == MAX_INFLATED_BYTES {
            return Err(BatchError::BadCompression);
        }
        capacity = (capacity * 8).min(MAX_INFLATED_BYTES);
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Zstd => "zstd",
        })
    }
}

impl FromStr for Compression {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|known| known.to_string() == name);
        known.ok_or_else(|| format!("{name:?} is not a compression codec: use none or zstd"))
    }
}
