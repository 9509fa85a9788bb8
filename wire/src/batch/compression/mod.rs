//! The codecs for a batch's records. None of them allocates by a size that its input merely claims, beyond the limit.

mod gzip;
mod lz4;
mod snappy;
#[cfg(test)]
mod tests;
mod zstd;

use std::fmt;
use std::str::FromStr;

use super::BatchError;

/// The most that one batch's records may decompress to.
pub const MAX_INFLATED_BYTES: usize = 64 << 20;

/// The values are Kafka's codec numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Compression {
    #[default]
    None = 0,
    Gzip = 1,
    Snappy = 2,
    Lz4 = 3,
    Zstd = 4,
}

impl Compression {
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_codec(codec: u8) -> Result<Self, BatchError> {
        Self::ALL.into_iter().find(|known| *known as u8 == codec).ok_or(BatchError::UnsupportedCompression(codec))
    }

    /// `header`, and then the records as they are stored.
    pub(super) fn deflate(self, header: &[u8], records: &[u8]) -> Vec<u8> {
        let mut output = header.to_vec();
        match self {
            Self::None => output.extend_from_slice(records),
            Self::Gzip => gzip::deflate(records, &mut output),
            Self::Snappy => snappy::deflate(records, &mut output),
            Self::Lz4 => lz4::deflate(records, &mut output),
            Self::Zstd => zstd::deflate(records, &mut output),
        }
        output.shrink_to_fit();
        output
    }

    /// None if `stored` needs no decompression.
    pub(super) fn inflate(self, stored: &[u8]) -> Result<Option<Vec<u8>>, BatchError> {
        let records = match self {
            Self::None => return Ok(None),
            Self::Gzip => gzip::inflate(stored),
            Self::Snappy => snappy::inflate(stored),
            Self::Lz4 => lz4::inflate(stored),
            Self::Zstd => zstd::inflate(stored),
        };
        records.map(Some).ok_or(BatchError::BadCompression(self))
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        })
    }
}

impl FromStr for Compression {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|known| known.to_string() == name);
        known.ok_or_else(|| format!("{name:?} is not a compression codec: use none, gzip, snappy, lz4 or zstd"))
    }
}
