//! The clients that a run can use: Millrace's own, or librdkafka for any cluster that speaks Kafka's protocol.
//!
//! A driver only moves records and answers questions. The schedule, the clock, the faults and the audit are shared.

mod admin;
#[cfg(feature = "kafka-driver")]
pub(crate) mod kafka;
pub(crate) mod native;

use std::task::Context;

use millrace_client::{Offset, SendError};

use crate::workload::Workload;
pub(crate) use admin::Admin;

/// Shared by all producers.
const MEMORY_BYTES: usize = 64 << 20;

/// How many bytes of unanswered records one producer may hold.
fn memory_bytes(workload: &Workload) -> usize {
    (MEMORY_BYTES / workload.producers).max(4 * workload.batch_bytes.max(workload.size))
}

pub(crate) struct Outgoing<'a> {
    /// Its place among the run's topics.
    pub topic: usize,
    pub index: usize,
    pub key: Option<&'a [u8]>,
    /// It starts with a stamp.
    pub value: &'a [u8],
    pub timestamp_ms: i64,
}

/// Names a record that has been queued.
#[derive(Clone, Copy)]
pub(crate) struct Sent {
    /// Numbered through all the topics.
    pub partition: usize,
    pub sequence: u64,
    pub due_us: u64,
}

/// One task calls all of these, and calls `collect` whenever `send` has to wait.
pub(crate) trait Producer: Send + Sync + 'static {
    type Ticket: Send;
    /// What it must remember of the records that have no outcome yet.
    type Unanswered: Default + Send;

    /// Waits for room, and queues the record.
    fn send(&self, record: Outgoing<'_>) -> impl Future<Output = Result<Self::Ticket, SendError>> + Send;

    fn expect(unanswered: &mut Self::Unanswered, sent: Sent, ticket: Self::Ticket);

    /// Gives each new outcome to `answer`, and has the task woken when there are more.
    fn collect(
        &self,
        unanswered: &mut Self::Unanswered,
        context: &mut Context<'_>,
        answer: impl FnMut(Sent, Result<Offset, SendError>),
    );
}
