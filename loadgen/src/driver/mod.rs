//! The clients that a run can use: Millrace's own, or librdkafka for any cluster that speaks Kafka's protocol.
//!
//! A driver only moves records and answers questions. The schedule, the clock, the faults and the audit are shared.

mod admin;
#[cfg(feature = "kafka-driver")]
pub(crate) mod kafka;
pub(crate) mod native;

use std::task::Context;

use anyhow::Result;
use millrace_client::{ClientConfig, Offset, SendError, TransactionError};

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

/// What a producer needs to connect, and its successors too.
#[derive(Clone)]
pub(crate) struct Seat {
    pub brokers: ClientConfig,
    pub workload: Workload,
    pub topics: Vec<String>,
    pub producer: usize,
}

impl Seat {
    /// Of a producer's transactional id, and of the group that its transactions commit for.
    pub fn name(topics: &[String], producer: usize) -> String {
        format!("{}-producer-{producer}", topics[0])
    }

    pub fn transactional_id(&self) -> Option<String> {
        (self.producer < self.workload.transactional).then(|| Self::name(&self.topics, self.producer))
    }
}

/// A producer with transactions, each of which commits an offset for the run's first partition. The task that calls
/// these must `collect` while it waits for them.
pub(crate) trait Transactor: Sized + Send + Sync + 'static {
    type Producer: Producer;

    /// Fences the seat's earlier producer.
    fn connect(seat: Seat) -> impl Future<Output = Result<Self>> + Send;

    fn producer(&self) -> &Self::Producer;

    fn begin(&self) -> Result<(), TransactionError>;

    fn send_offset(&self, offset: Offset) -> impl Future<Output = Result<(), TransactionError>> + Send;

    /// Before a commit, every record's outcome must have been collected.
    fn end(&self, commit: bool) -> impl Future<Output = Result<(), TransactionError>> + Send;

    /// The group's offset, once no transaction can change it.
    fn stable_offset(&self) -> impl Future<Output = Result<Option<Offset>>> + Send;
}
