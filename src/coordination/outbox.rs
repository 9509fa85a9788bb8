//! Records on their way to the log, and the answers that wait for them.

use std::collections::VecDeque;

use bytes::{Bytes, BytesMut};
use millrace_wire::batch::{BatchBuilder, Compression, Marker, Origin};
use millrace_wire::client::Response;
use millrace_wire::{ErrorCode, ProducerEpoch, ProducerId, Refusal};

use super::{Answer, Now, Token};

/// Of batches and held answers. Requests that would add to more than this are refused.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
const ANSWER_BYTES: usize = 256;

/// A record's key and value.
pub type Encoded = (Bytes, Option<Bytes>);

#[derive(Default)]
pub struct Outbox {
    pub max_batch_bytes: usize,
    /// Not yet given to the log. After them comes `open`, which still takes records.
    sealed: VecDeque<BytesMut>,
    open: Option<BatchBuilder>,
    /// Counts of batches.
    begun: u64,
    committed: u64,
    held: VecDeque<Held>,
    held_bytes: usize,
    ready: VecDeque<(Token, Answer)>,
    /// Why the oldest batch is not committed, once the log has said so.
    stalled: Option<Refusal>,
}

struct Held {
    until_committed: u64,
    token: Token,
    answer: Answer,
    bytes: usize,
}

impl Outbox {
    pub fn new(max_batch_bytes: usize) -> Self {
        Self { max_batch_bytes, ..Self::default() }
    }

    pub fn check_room(&self) -> Result<(), Refusal> {
        if self.held_bytes + self.sealed.iter().map(BytesMut::len).sum::<usize>() > MAX_BACKLOG_BYTES {
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because("too many changes are waiting for the log"));
        }
        self.stalled.clone().map_or(Ok(()), Err)
    }

    /// The records go in one batch if they fit in one, and are then stored all or not at all.
    pub fn write(&mut self, records: &[Encoded], now: Now) {
        self.push(records, Origin::NONE, now);
    }

    pub fn write_in_transaction(&mut self, records: &[Encoded], producer: (ProducerId, ProducerEpoch), now: Now) {
        let origin = Origin { producer_id: producer.0, producer_epoch: producer.1, ..Origin::NONE };
        self.seal(Origin::NONE);
        self.push(records, origin, now);
        self.seal(origin);
    }

    pub fn write_marker(&mut self, marker: Marker, now: Now) {
        self.seal(Origin::NONE);
        self.sealed.push_back(marker.batch(now.unix_ms));
        self.begun += 1;
    }

    fn push(&mut self, records: &[Encoded], origin: Origin, now: Now) {
        let bounds = records.iter().map(|(key, value)| BatchBuilder::record_bound(Some(key), value.as_deref(), &[]));
        let mut together = Some(bounds.clone().sum());
        for ((key, value), bound) in records.iter().zip(bounds) {
            let needed = together.take().unwrap_or(bound);
            if self.open.as_ref().is_none_or(|open| open.size() + needed > self.max_batch_bytes) {
                self.seal(origin);
                self.begun += 1;
            }
            self.open.get_or_insert_default().push(now.unix_ms, Some(key), value.as_deref(), &[]);
        }
    }

    fn seal(&mut self, origin: Origin) {
        let Some(mut open) = self.open.take() else { return };
        if origin.producer_id != ProducerId::NONE {
            open.set_transactional();
        }
        self.sealed.push_back(open.finish(Compression::None, origin));
    }

    /// Stands for all that has been written so far.
    pub fn position(&self) -> u64 {
        self.begun
    }

    pub fn is_committed(&self, position: u64) -> bool {
        position <= self.committed
    }

    /// Answers once all that has been written so far is committed.
    pub fn answer(&mut self, token: Token, response: impl Into<Response>) {
        self.answer_at(self.begun, token, Ok(response.into()), 0);
    }

    /// Answers once `position` is committed. The answer takes about `bytes` of its own while it waits.
    pub fn answer_at(&mut self, position: u64, token: Token, answer: Answer, bytes: usize) {
        if let Some(refusal) = &self.stalled {
            self.answer_now(token, Err(refusal.clone()));
        } else if self.is_committed(position) {
            self.answer_now(token, answer);
        } else {
            let bytes = bytes + ANSWER_BYTES;
            let place = self.held.partition_point(|earlier| earlier.until_committed <= position);
            self.held_bytes += bytes;
            self.held.insert(place, Held { until_committed: position, token, answer, bytes });
        }
    }

    pub fn answer_now(&mut self, token: Token, answer: Answer) {
        self.ready.push_back((token, answer));
    }

    pub fn poll_answer(&mut self) -> Option<(Token, Answer)> {
        self.ready.pop_front()
    }

    pub fn has_batch(&self) -> bool {
        !self.sealed.is_empty() || self.open.is_some()
    }

    pub fn poll_batch(&mut self) -> Option<BytesMut> {
        self.seal(Origin::NONE);
        self.sealed.pop_front()
    }

    /// The oldest batch that was not yet committed now is.
    pub fn handle_committed(&mut self) {
        self.committed += 1;
        self.stalled = None;
        while let Some(held) = self.held.pop_front_if(|held| held.until_committed <= self.committed) {
            self.held_bytes -= held.bytes;
            self.ready.push_back((held.token, held.answer));
        }
    }

    pub fn handle_stalled(&mut self, cause: &str) {
        let refusal = ErrorCode::COORDINATOR_NOT_AVAILABLE.because(format!("the coordinator cannot commit: {cause}"));
        self.ready.extend(self.held.drain(..).map(|held| (held.token, Err(refusal.clone()))));
        (self.held_bytes, self.stalled) = (0, Some(refusal));
    }
}
