//! How other threads reach the control executor.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use async_channel::{Receiver, Sender, bounded};
use millrace_wire::ErrorCode;

use crate::broker::control::Report;
use crate::broker::link::{ControlRequest, ControlResult, FromShard};
use crate::broker::peers::Local;
use crate::runtime::timeout_at;
use crate::runtime::usage::ExecutorUsage;

const MAX_QUEUED: usize = 1024;

pub(super) struct Call {
    pub request: ControlRequest,
    pub deadline: Instant,
    pub reply: Sender<ControlResult>,
}

pub(super) type Enquiry = Sender<(Report, ExecutorUsage)>;

#[derive(Clone)]
pub struct ControlHandle {
    /// For `peers::dial`. It has this process's incarnation.
    pub local: Arc<Local>,
    from_shards: Sender<FromShard>,
    calls: Sender<Call>,
    enquiries: Sender<Enquiry>,
    stop: Sender<()>,
    sessions_expired: Arc<AtomicU64>,
}

/// The driver's end of a [`ControlHandle`].
pub struct ControlInbox {
    pub(super) local: Arc<Local>,
    pub(super) from_shards: Receiver<FromShard>,
    pub(super) calls: Receiver<Call>,
    pub(super) enquiries: Receiver<Enquiry>,
    pub(super) stop: Receiver<()>,
    sessions_expired: Arc<AtomicU64>,
}

impl ControlHandle {
    pub fn new(local: Local) -> (Self, ControlInbox) {
        let local = Arc::new(local);
        let (from_shards, calls, stop) = (bounded(MAX_QUEUED), bounded(MAX_QUEUED), bounded(1));
        let (enquiries, sessions_expired) = (bounded(1), Arc::<AtomicU64>::default());
        let inbox = ControlInbox {
            local: local.clone(),
            from_shards: from_shards.1,
            calls: calls.1,
            enquiries: enquiries.1,
            stop: stop.1,
            sessions_expired: sessions_expired.clone(),
        };
        let (from_shards, calls, enquiries, stop) = (from_shards.0, calls.0, enquiries.0, stop.0);
        (Self { local, from_shards, calls, enquiries, stop, sessions_expired }, inbox)
    }

    /// Answered by `deadline`, or soon after.
    pub async fn ask(&self, request: ControlRequest, deadline: Instant) -> ControlResult {
        let unanswered = |why: &str| ErrorCode::REQUEST_TIMED_OUT.because(why);
        let (reply, answer) = bounded(1);
        let call = Call { request, deadline, reply };
        if let Err(full) = self.calls.try_send(call) {
            let sent = timeout_at(deadline, self.calls.send(full.into_inner())).await;
            _ = sent.map_err(|_| unanswered("too many requests are waiting for the quorum"))?;
        }
        answer.recv().await.unwrap_or_else(|_| Err(unanswered("the broker is stopping")))
    }

    /// It has no deadline of its own.
    pub async fn report(&self) -> Option<(Report, ExecutorUsage)> {
        let (reply, answer) = bounded(1);
        self.enquiries.send(reply).await.ok()?;
        answer.recv().await.ok()
    }

    /// Waits for room, which the driver always makes. Does nothing once that has stopped.
    pub async fn tell(&self, message: FromShard) {
        _ = self.from_shards.send(message).await;
    }

    /// Asks for a clean stop. Any thread may call it, any number of times.
    pub fn stop(&self) {
        _ = self.stop.try_send(());
    }

    pub fn sessions_expired(&self) -> u64 {
        self.sessions_expired.load(Ordering::Relaxed)
    }
}

impl ControlInbox {
    pub(super) fn set_sessions_expired(&self, count: u64) {
        self.sessions_expired.store(count, Ordering::Relaxed);
    }
}

impl Drop for ControlInbox {
    /// Calls that are still queued would keep their callers waiting for as long as any handle lives.
    fn drop(&mut self) {
        self.calls.close();
        while self.calls.try_recv().is_ok() {}
    }
}
