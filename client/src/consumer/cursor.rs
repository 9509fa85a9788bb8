//! One assigned partition: where to fetch from, and what has been fetched but not yet handed out.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use millrace_wire::batch::{self, BatchError, Records, Visibility};
use millrace_wire::client::FetchResult;
use millrace_wire::{ErrorCode, LeaderEpoch, Offset};

use super::ConsumerRecord;
use crate::{Committed, Error, backoff};

/// How many changes of leader a cursor remembers.
const EPOCHS_KEPT: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Reading,
    /// It has no position, and the group's rule is to give it one.
    NeedsReset,
    Resetting,
    /// Its fault has been reported, and it waits for a seek.
    Stopped,
}

pub(super) struct Cursor {
    pub topic: Arc<str>,
    index: i32,
    pub leader_epoch: LeaderEpoch,
    pub state: State,
    pub is_paused: bool,
    /// Each epoch that was fetched, and the first offset seen of it.
    epochs: VecDeque<(LeaderEpoch, Offset)>,
    /// Of the next record to hand out. `NONE` until there is one.
    pub position: Offset,
    /// Where the fetched batches end.
    pub fetch_offset: Offset,
    pub high_watermark: Option<Offset>,
    pub last_stable_offset: Option<Offset>,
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
            state: State::Reading,
            is_paused: false,
            epochs: VecDeque::new(),
            position,
            fetch_offset: position,
            high_watermark: None,
            last_stable_offset: None,
            reading: None,
            batches: VecDeque::new(),
            buffered_bytes: 0,
            failures: 0,
            retry_at: None,
            fault: None,
        }
    }

    /// Goes on from a commit, and checks that the log still holds what was read before it.
    pub fn after(topic: Arc<str>, index: i32, committed: &Committed) -> Self {
        let epochs = (committed.offset.0 > 0).then_some((committed.leader_epoch, committed.offset + -1));
        Self { epochs: epochs.into_iter().collect(), ..Self::new(topic, index, committed.offset) }
    }

    /// What to commit for the records handed out so far.
    pub fn progress(&self) -> Option<Committed> {
        let leader_epoch = self.epoch_before(self.position);
        (self.position != Offset::NONE).then(|| Committed { leader_epoch, ..self.position.into() })
    }

    /// Drops what was fetched, and goes on from an offset that is not past the position.
    pub fn rewind(&mut self, to: Offset) {
        self.batches.clear();
        self.epochs.retain(|&(_, first)| first < to);
        (self.reading, self.buffered_bytes, self.position, self.fetch_offset) = (None, 0, to, to);
    }

    /// Begins afresh at any offset.
    pub fn jump(&mut self, to: Offset) {
        *self = Self { is_paused: self.is_paused, ..Self::new(self.topic.clone(), self.index, to) };
    }

    /// What was fetched would take up room that the other partitions need. A fault in it will be met again.
    pub fn pause(&mut self) {
        self.is_paused = true;
        self.fault.take_if(|_| self.position != Offset::NONE);
        self.rewind(self.position);
    }

    /// Makes the next routing begin a new fetch, since the one in flight leaves this partition out.
    pub fn wake(&mut self) {
        self.leader_epoch = LeaderEpoch::NONE;
    }

    pub fn wants_records(&self) -> bool {
        self.state == State::Reading && !self.is_paused && self.fault.is_none()
    }

    /// None while our metadata is older than a commit, since the leader that we know could not judge its epoch.
    pub fn epoch_to_check(&self) -> LeaderEpoch {
        Some(self.epoch_before(self.fetch_offset)).filter(|it| *it <= self.leader_epoch).unwrap_or(LeaderEpoch::NONE)
    }

    fn epoch_before(&self, offset: Offset) -> LeaderEpoch {
        self.epochs.iter().rfind(|&&(_, first)| first < offset).map_or(LeaderEpoch::NONE, |&(epoch, _)| epoch)
    }

    fn note_epoch(&mut self, epoch: LeaderEpoch, first: Offset) {
        if self.epochs.back().is_none_or(|&(last, _)| last < epoch) {
            self.epochs.drain(..self.epochs.len().saturating_sub(EPOCHS_KEPT - 1));
            self.epochs.push_back((epoch, first));
        }
    }

    /// The log has nothing of the epochs after `epoch` that we read, and nothing of that one from `end` on.
    fn truncation(&self, epoch: LeaderEpoch, end: Offset) -> Error {
        let later = self.epochs.iter().find(|&&(read, _)| read > epoch).map_or(end, |&(_, first)| first);
        let (topic, partition, read_to) = (self.topic.to_string(), self.index, self.fetch_offset);
        Error::Truncated { topic, partition, offset: end.min(later).min(read_to), read_to }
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
        } else if result.has_diverged() {
            self.fault = Some(self.truncation(result.diverged_epoch, result.diverged_end));
        } else {
            self.failures = 0;
            // A new leader's may lag behind its predecessor's for a moment.
            self.high_watermark = self.high_watermark.max(Some(result.high_watermark));
            self.last_stable_offset = self.last_stable_offset.max(Some(result.last_stable_offset));
            let mut visibility = Visibility::new(result.aborted);
            for batch in batch::split(run) {
                match batch.and_then(|(_, bytes)| Ok((batch::verify(&bytes)?, bytes))) {
                    // The checksum does not cover the offset, and skipping the batch would hide that.
                    Ok((header, _)) if header.next_offset() <= self.fetch_offset => {
                        let fault = BatchError::Invalid("its offsets go backwards");
                        return self.fault = Some(self.corrupt(self.fetch_offset, fault));
                    }
                    Ok((header, bytes)) => {
                        self.note_epoch(header.leader_epoch, header.base_offset);
                        self.fetch_offset = header.next_offset();
                        if visibility.shows(&header, &bytes) {
                            self.buffered_bytes += bytes.len();
                            self.batches.push_back(bytes);
                        }
                        self.skip_to_fetched();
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
        !self.is_paused && (self.reading.is_some() || !self.batches.is_empty() || self.fault.is_some())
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
                None => {
                    self.reading = None;
                    self.skip_to_fetched();
                }
            }
        }
    }

    /// What was fetched may end in markers, aborted records, or a gap that compaction has left.
    fn skip_to_fetched(&mut self) {
        if self.reading.is_none() && self.batches.is_empty() {
            self.position = self.fetch_offset;
        }
    }

    fn stop(&mut self, fault: BatchError) {
        self.rewind(self.position);
        self.fault = Some(self.corrupt(self.position, fault));
    }

    fn corrupt(&self, offset: Offset, fault: BatchError) -> Error {
        Error::Corrupt { topic: self.topic.to_string(), partition: self.index, offset, fault }
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::batch::{BatchBuilder, Compression, Marker, Origin};
    use millrace_wire::client::AbortedTransaction;
    use millrace_wire::{CoordinatorEpoch, ProducerEpoch, ProducerId};

    use super::*;

    /// Batches of three records, from offset 0, in the epochs 0, 2, 4 and so on.
    fn run(batches: i64) -> Vec<u8> {
        let batch = |number| {
            let mut builder = BatchBuilder::new();
            (0..3).for_each(|_| builder.push(0, None, Some(b"value"), &[]));
            let mut bytes = builder.finish(Compression::None, Origin::NONE);
            batch::stamp(&mut bytes, Offset(number * 3), LeaderEpoch(number as i32 * 2));
            bytes
        };
        (0..batches).flat_map(batch).collect()
    }

    fn read(from: i64, run: Vec<u8>) -> (Vec<i64>, Cursor) {
        let mut cursor = Cursor::new("t".into(), 0, Offset(from));
        cursor.handle_result(FetchResult::bare(Default::default(), ErrorCode::NONE), run.into(), Instant::now());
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
    fn markers_and_aborted_records_move_the_position_and_are_never_handed_out() {
        let (producer_id, producer_epoch) = (ProducerId(7), ProducerEpoch(0));
        let mut builder = BatchBuilder::new();
        builder.push(0, None, Some(b"value"), &[]);
        builder.set_transactional();
        let records = builder.finish(Compression::None, Origin { producer_id, producer_epoch, base_sequence: 0 });
        let abort = Marker { producer_id, producer_epoch, coordinator_epoch: CoordinatorEpoch(0), committed: false };
        let mut marker = abort.batch(0);
        batch::stamp(&mut marker, Offset(1), LeaderEpoch(0));
        let run = [records, marker].concat();
        let (offsets, cursor) = read(0, run.clone());
        assert_eq!((offsets, cursor.position), (vec![0], Offset(2)));

        let mut cursor = Cursor::new("t".into(), 0, Offset(0));
        let aborted = vec![AbortedTransaction { producer_id, first_offset: Offset(0) }];
        let result = FetchResult { aborted, ..FetchResult::bare(Default::default(), ErrorCode::NONE) };
        cursor.handle_result(result, run.into(), Instant::now());
        assert_eq!((cursor.has_news(), cursor.position), (false, Offset(2)));
    }

    #[test]
    fn a_truncation_is_placed_where_the_histories_part() {
        // The leader's epoch and its end, then where we must go back to and the epoch before that.
        for (epoch, end, offset, before) in [(4, 7, 7, 4), (2, 5, 5, 2), (3, 20, 6, 2), (1, 8, 3, 0), (0, 0, 0, -1)] {
            let (_, mut cursor) = read(0, run(3));
            let bare = FetchResult::bare(Default::default(), ErrorCode::NONE);
            let result = FetchResult { diverged_epoch: LeaderEpoch(epoch), diverged_end: Offset(end), ..bare };
            cursor.handle_result(result, Bytes::new(), Instant::now());
            let (topic, offset) = ("t".into(), Offset(offset));
            assert_eq!(cursor.fault, Some(Error::Truncated { topic, partition: 0, offset, read_to: Offset(9) }));
            cursor.rewind(offset);
            assert_eq!(cursor.progress(), Some(Committed { leader_epoch: LeaderEpoch(before), ..offset.into() }));
        }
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
