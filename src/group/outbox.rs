//! Records on their way to the log, and the answers that wait for them.

use std::collections::VecDeque;

use bytes::BytesMut;
use millrace_wire::batch::{BatchBuilder, Compression, Origin};
use millrace_wire::client::Response;
use millrace_wire::{ErrorCode, Refusal};

use super::records::Record;
use super::{Answer, Now, Token};

/// Of batches and held answers. Requests that would add to more than this are refused.
const MAX_BACKLOG_BYTES: usize = 16 << 20;
const ANSWER_BYTES: usize = 256;

pub(super) struct Outbox {
    pub max_batch_bytes: usize,
    /// Not yet given to the log. The last still takes records.
    batches: VecDeque<BatchBuilder>,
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
    response: Response,
    bytes: usize,
}

impl Outbox {
    pub fn new(max_batch_bytes: usize) -> Self {
        let (batches, held, ready) = Default::default();
        Self { max_batch_bytes, batches, begun: 0, committed: 0, held, held_bytes: 0, ready, stalled: None }
    }

    pub fn check_room(&self) -> Result<(), Refusal> {
        if self.held_bytes + self.batches.iter().map(BatchBuilder::size).sum::<usize>() > MAX_BACKLOG_BYTES {
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because("too many changes are waiting for the log"));
        }
        self.stalled.clone().map_or(Ok(()), Err)
    }

    /// The records go in one batch if they fit in one, and are then stored all or not at all.
    pub fn write(&mut self, records: &[Record], now: Now) {
        let encoded: Vec<_> = records.iter().map(Record::encode).collect();
        let bounds = encoded.iter().map(|(key, value)| BatchBuilder::record_bound(Some(key), value.as_deref(), &[]));
        let mut together = Some(bounds.clone().sum());
        for ((key, value), bound) in encoded.iter().zip(bounds) {
            let needed = together.take().unwrap_or(bound);
            if self.batches.back().is_none_or(|last| last.size() + needed > self.max_batch_bytes) {
                self.batches.push_back(BatchBuilder::new());
                self.begun += 1;
            }
            let last = self.batches.back_mut().expect("one was just begun");
            last.push(now.unix_ms, Some(key), value.as_deref(), &[]);
        }
    }

    /// Answers once all that has been written so far is committed.
    pub fn answer(&mut self, token: Token, response: impl Into<Response>) {
        self.answer_large(token, response, 0);
    }

    /// For a response that takes about `bytes` of its own while it waits.
    pub fn answer_large(&mut self, token: Token, response: impl Into<Response>, bytes: usize) {
        if let Some(refusal) = &self.stalled {
            self.answer_now(token, Err(refusal.clone()));
        } else if self.committed == self.begun {
            self.answer_now(token, Ok(response.into()));
        } else {
            let bytes = bytes + ANSWER_BYTES;
            self.held_bytes += bytes;
            self.held.push_back(Held { until_committed: self.begun, token, response: response.into(), bytes });
        }
    }

    pub fn answer_now(&mut self, token: Token, answer: Answer) {
        self.ready.push_back((token, answer));
    }

    pub fn poll_answer(&mut self) -> Option<(Token, Answer)> {
        self.ready.pop_front()
    }

    pub fn has_batch(&self) -> bool {
        !self.batches.is_empty()
    }

    pub fn poll_batch(&mut self) -> Option<BytesMut> {
        Some(self.batches.pop_front()?.finish(Compression::None, Origin::NONE))
    }

    pub fn handle_committed(&mut self) {
        self.committed += 1;
        self.stalled = None;
        while let Some(held) = self.held.pop_front_if(|held| held.until_committed <= self.committed) {
            self.held_bytes -= held.bytes;
            self.ready.push_back((held.token, Ok(held.response)));
        }
    }

    pub fn handle_stalled(&mut self, cause: &str) {
        let refusal = ErrorCode::COORDINATOR_NOT_AVAILABLE.because(format!("the coordinator cannot commit: {cause}"));
        self.ready.extend(self.held.drain(..).map(|held| (held.token, Err(refusal.clone()))));
        (self.held_bytes, self.stalled) = (0, Some(refusal));
    }
}
