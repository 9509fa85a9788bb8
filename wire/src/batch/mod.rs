//! Kafka's v2 record batches, which are stored, replicated and fetched byte for byte. Integers are big-endian.

mod builder;
mod compression;
mod control;
mod header;
mod record;
mod retain;
#[cfg(test)]
mod tests;

use std::ops::RangeInclusive;

pub use builder::BatchBuilder;
use bytes::Bytes;
pub use compression::{Compression, MAX_INFLATED_BYTES};
pub use control::{Marker, Visibility};
pub use header::{BatchHeader, HEADER_BYTES, Origin, sequence_after, verify};
pub use header::{clear_transactional, seal, set_transactional, stamp, stamp_append_time};
pub use record::{Headers, Record, Records};
pub use retain::retain;

use crate::{ErrorCode, ProducerId, Refusal};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("a record batch is cut short: {present} of {needed} bytes")]
    Truncated { needed: usize, present: usize },
    #[error("a record batch has format version {0}, and only 2 is supported")]
    BadMagic(u8),
    #[error("a record batch gives the impossible length {0}")]
    BadLength(i32),
    #[error("a record batch failed its checksum")]
    BadChecksum,
    #[error("a record batch uses compression codec {0}, which is none of gzip, snappy, lz4 and zstd")]
    UnsupportedCompression(u8),
    #[error("a record batch is not valid {0}, or decompresses to more than {MAX_INFLATED_BYTES} bytes")]
    BadCompression(Compression),
    #[error("a record batch is invalid: {0}")]
    Invalid(&'static str),
}

impl From<BatchError> for Refusal {
    fn from(error: BatchError) -> Self {
        let code = match error {
            BatchError::Truncated { .. } | BatchError::BadLength(_) | BatchError::BadChecksum => {
                ErrorCode::CORRUPT_MESSAGE
            }
            BatchError::BadMagic(_) => ErrorCode::UNSUPPORTED_FOR_MESSAGE_FORMAT,
            BatchError::UnsupportedCompression(_) => ErrorCode::UNSUPPORTED_COMPRESSION_TYPE,
            BatchError::BadCompression(_) | BatchError::Invalid(_) => ErrorCode::INVALID_RECORD,
        };
        code.because(error.to_string())
    }
}

/// What a record has in place of a timestamp.
const NO_TIMESTAMP: i64 = -1;

/// What a topic asks of its records. By default, nothing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rules {
    /// As on a compacted topic.
    pub keys_required: bool,
    /// A record with no timestamp passes.
    pub timestamps: RangeInclusive<i64>,
}

impl Default for Rules {
    fn default() -> Self {
        Self { keys_required: false, timestamps: i64::MIN..=i64::MAX }
    }
}

/// Everything a leader checks of exactly one batch from a client. Allocates only to decompress or to refuse.
///
/// Some clients leave out the max timestamp, so a wrong one is put right, as Kafka does.
pub fn validate(batch: &mut [u8], rules: Rules) -> Result<BatchHeader, Refusal> {
    let header = verify(batch)?;
    let require = |holds: bool, fault| if holds { Ok(()) } else { Err(BatchError::Invalid(fault)) };
    require(header.size == batch.len(), "bytes follow its end, and a partition takes one batch per request")?;
    require(!header.is_control(), "clients cannot write control batches")?;
    require(!header.is_transactional() || header.producer_id.0 >= 0, "it is transactional, but has no producer id")?;
    require(!header.has_broker_attributes(), "it sets attributes that only a broker may set")?;
    require(header.record_count > 0, "it has no records")?;
    require(header.last_offset_delta == header.record_count - 1, "its last offset disagrees with its record count")?;
    require(
        header.producer_id == ProducerId::NONE
            || (header.producer_id.0 >= 0 && header.producer_epoch.0 >= 0 && header.base_sequence >= 0),
        "its producer id, epoch or sequence is negative",
    )?;

    let inflated = header.compression()?.inflate(&batch[HEADER_BYTES..])?;
    let mut rest = inflated.as_deref().unwrap_or(&batch[HEADER_BYTES..]);
    let mut max_timestamp = i64::MIN;
    for position in 0..header.record_count {
        let record = record::RawRecord::read(&mut rest).ok_or(record::MALFORMED)?;
        require(record.offset_delta == i64::from(position), "its records' offsets are not consecutive")?;
        require(record.key.is_some() || !rules.keys_required, "a record has no key, and the topic is compacted")?;
        let timestamp = header.base_timestamp.wrapping_add(record.timestamp_delta);
        if !rules.timestamps.contains(&timestamp) && timestamp != NO_TIMESTAMP {
            return Err(out_of_range(timestamp, &rules.timestamps));
        }
        max_timestamp = max_timestamp.max(timestamp);
    }
    require(rest.is_empty(), "it holds more than its record count")?;
    if max_timestamp == header.max_timestamp {
        return Ok(header);
    }
    header::set_max_timestamp(batch, max_timestamp);
    Ok(BatchHeader::parse(batch)?)
}

#[cold]
fn out_of_range(timestamp: i64, allowed: &RangeInclusive<i64>) -> Refusal {
    let (side, bound) =
        if timestamp < *allowed.start() { ("before", allowed.start()) } else { ("after", allowed.end()) };
    ErrorCode::INVALID_TIMESTAMP.because(format!(
        "a record's timestamp {timestamp} is {side} {bound}, the limit that the topic's message.timestamp.{side}.max.ms \
         sets by the broker's clock"
    ))
}

/// Splits a run of batches without copying. It checks headers but not checksums, and ends after the first error.
pub fn split(mut run: Bytes) -> impl Iterator<Item = Result<(BatchHeader, Bytes), BatchError>> {
    std::iter::from_fn(move || {
        if run.is_empty() {
            return None;
        }
        let batch = BatchHeader::parse_whole(&run).map(|header| (header, run.split_to(header.size)));
        if batch.is_err() {
            run.clear();
        }
        Some(batch)
    })
}
