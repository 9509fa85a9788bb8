//! One assigned partition: where to fetch from, and what has been fetched but not yet handed out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use millrace_wire::batch::{self, BatchError, Records};
use millrace_wire::client::FetchResult;
use millrace_wire::{ErrorCode, LeaderEpoch, Offset};

use super::ConsumerRecord;
use crate::{Error, backoff};

pub(super) struct Cursor {
    pub topic: Arc<str>,
    index: i32,
    pub leader_epoch: LeaderEpoch,
    /// Of the next record to hand out.
    pub position: Offset,
    /// Where the fetched batches end.
    pub fetch_offset: Offset,
    pub high_watermark: Option<Offset>,
    reading: Option<Records>,
    batches: VecDeque<Bytes>,
    pub buffered_bytes: usize,
    failures: u32,
    pub retry_at: Option<Instant>,
    /// What ends the assignment, once the batches before it have been handed out.
    pub fault: Option<Error>,
}

impl Cursor {
    pub fn new(topic: Arc<str>, index: i32, position: Offset) -> Self {
        Self {
            topic,
            index,
            leader_epoch: LeaderEpoch::NONE,
            position,
            fetch_offset: position,
            high_watermark: None,
            reading: None,
            batches: VecDeque::new(),
            buffered_bytes: 0,
            failures: 0,
            retry_at: None,
            fault: None,
        }
    }

    /// Tells whether the epoch is new, which makes any fetch in flight worthless.
    pub fn handle_leader(&mut self, epoch: LeaderEpoch) -> bool {
        let new = epoch > self.leader_epoch;
        if new {
            (self.leader_epoch, self.failures, self.retry_at) = (epoch, 0, None);
        }
        new
    }

    pub fn handle_result(&mut self, result: FetchResult, run: Bytes, now: Instant) {
        if result.code == ErrorCode::OFFSET_OUT_OF_RANGE {
            let (topic, partition, offset) = (self.topic.to_string(), self.index, self.fetch_offset);
            let (start, end) = (result.start_offset, result.high_watermark);
            self.fault = Some(Error::OutOfRange { topic, partition, offset, start, end });
        } else if !result.code.is_ok() {
            self.handle_error(result.code.because(format!("cannot fetch {}-{}", self.topic, self.index)).into(), now);
        } else {
            self.failures = 0;
            // A new leader's may lag behind its predecessor's for a moment.
            self.high_watermark = self.high_watermark.max(Some(result.high_watermark));
            for batch in batch::split(run) {
                match batch.and_then(|(_, bytes)| Ok((batch::verify(&bytes)?, bytes))) {
                    // The checksum does not cover the offset, and skipping the batch would hide that.
                    Ok((header, _)) if header.next_offset() <= self.fetch_offset => {
                        let fault = BatchError::Invalid("its offsets go backwards");
                        return self.fault = Some(self.corrupt(self.fetch_offset, fault));
                    }
                    Ok((header, bytes)) => {
                        self.fetch_offset = header.next_offset();
                        self.buffered_bytes += bytes.len();
                        self.batches.push_back(bytes);
                    }
                    Err(fault) => return self.fault = Some(self.corrupt(self.fetch_offset, fault)),
                }
            }
        }
    }

    pub fn handle_error(&mut self, error: Error, now: Instant) {
        if error.is_retriable() {
            self.failures += 1;
            self.retry_at = Some(now + backoff(self.failures));
        } else {
            self.fault = Some(error);
        }
    }

    /// Whether `open_batch` or `fault` has something for the caller.
    pub fn has_news(&self) -> bool {
        self.reading.is_some() || !self.batches.is_empty() || self.fault.is_some()
    }

    /// Makes a batch ready for `next_record`, if there is one.
    pub fn open_batch(&mut self) -> bool {
        if self.reading.is_none()
            && let Some(batch) = self.batches.pop_front()
        {
            self.buffered_bytes -= batch.len();
            self.reading = Records::new(&batch).map_err(|fault| self.stop(fault)).ok();
        }
        self.reading.is_some()
    }

    /// The next record of the open batch, which may begin before the position.
    pub fn next_record(&mut self) -> Option<ConsumerRecord> {
        loop {
            match self.reading.as_mut()?.next() {
                Some(Ok(record)) if record.offset < self.position => {}
                Some(Ok(batch::Record { offset, timestamp, key, value, headers })) => {
                    self.position = offset.next();
                    let (topic, partition) = (self.topic.clone(), self.index);
                    return Some(ConsumerRecord { topic, partition, offset, timestamp, key, value, headers });
                }
                Some(Err(fault)) => self.stop(fault),
                None => self.reading = None,
            }
        }
    }

    fn stop(&mut self, fault: BatchError) {
        self.batches.clear();
        (self.reading, self.buffered_bytes, self.fault) = (None, 0, Some(self.corrupt(self.position, fault)));
    }

    fn corrupt(&self, offset: Offset, fault: BatchError) -> Error {
        Error::Corrupt { topic: self.topic.to_string(), partition: self.index, offset, fault }
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::batch::{BatchBuilder, Compression, Origin};

    use super::*;

    /// Batches of three records, from offset 0.
    fn run(batches: i64) -> Vec<u8> {
        let batch = |number| {
            let mut builder = BatchBuilder::new();
            (0..3).for_each(|_| builder.push(0, None, Some(b"value"), &[]));
            let mut bytes = builder.finish(Compression::None, Origin::NONE);
            batch::stamp(&mut bytes, Offset(number * 3), LeaderEpoch(0));
            bytes
        };
        (0..batches).flat_map(batch).collect()
    }

    fn read(from: i64, run: Vec<u8>) -> (Vec<i64>, Cursor) {
        let mut cursor = Cursor::new("t".into(), 0, Offset(from));
        cursor.handle_result(FetchResult::default(), run.into(), Instant::now());
        let mut offsets = Vec::new();
        while cursor.open_batch() {
            offsets.extend(std::iter::from_fn(|| cursor.next_record()).map(|record| record.offset.0));
        }
        (offsets, cursor)
    }

    #[test]
    fn records_before_the_position_are_skipped() {
        let (offsets, cursor) = read(2, run(2));
        assert_eq!((offsets, cursor.fetch_offset, cursor.buffered_bytes), (vec![2, 3, 4, 5], Offset(6), 0));
    }

    #[test]
    fn a_batch_that_repeats_earlier_offsets_is_reported() {
        let (offsets, cursor) = read(0, [run(1), run(2)].concat());
        assert_eq!(offsets, [0, 1, 2]);
        assert_eq!(cursor.fault, Some(cursor.corrupt(Offset(3), BatchError::Invalid("its offsets go backwards"))));
    }

    #[test]
    fn a_damaged_batch_is_reported_after_the_good_ones_and_hides_the_rest() {
        let mut run = run(3);
        let middle = run.len() / 2;
        run[middle] ^= 1;
        let (offsets, cursor) = read(0, run);
        assert_eq!(offsets, [0, 1, 2]);
        assert_eq!(cursor.fault, Some(cursor.corrupt(Offset(3), BatchError::BadChecksum)));
    }
}
