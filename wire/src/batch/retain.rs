//! Takes records out of a batch, for compaction.

use bytes::Bytes;

use super::{BatchError, BatchHeader, Compression, HEADER_BYTES, Record, Records, header};

/// The batch with only the records that `keep` wants, which is asked about each in order. Checking its checksum
/// beforehand is left to `verify`.
///
/// Records keep their offsets and timestamps, and the batch its codec, base and last offsets, leader epoch and producer.
/// If all are kept, nothing is copied. If none is, the result is a header alone, with its old max timestamp.
pub fn retain(batch: &Bytes, mut keep: impl FnMut(&Record) -> bool) -> Result<Bytes, BatchError> {
    let (old, mut records) = (BatchHeader::parse_whole(batch)?, Records::new(batch)?);
    let (mut kept, mut record_count, mut max_timestamp) = (Vec::<std::ops::Range<usize>>::new(), 0, None);
    let mut start = 0;
    while let Some(record) = records.next().transpose()? {
        let end = records.read().len();
        if keep(&record) {
            match kept.last_mut() {
                Some(run) if run.end == start => run.end = end,
                _ => kept.push(start..end),
            }
            record_count += 1;
            max_timestamp = max_timestamp.max(Some(record.timestamp));
        }
        start = end;
    }
    if record_count == old.record_count {
        return Ok(batch.slice(..old.size));
    }
    let mut plain = Vec::with_capacity(kept.iter().map(ExactSizeIterator::len).sum());
    kept.into_iter().for_each(|run| plain.extend_from_slice(&records.read()[run]));
    let compression = if record_count == 0 { Compression::None } else { old.compression()? };
    let mut rebuilt = compression.deflate(&batch[..HEADER_BYTES], &plain);
    header::refill(&mut rebuilt, compression, record_count, max_timestamp.unwrap_or(old.max_timestamp));
    Ok(rebuilt.into())
}
