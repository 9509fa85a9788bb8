//! What can go wrong.

use millrace_wire::batch::BatchError;
use millrace_wire::{ErrorCode, Offset, Refusal};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A broker could not be reached, stopped answering, or broke the protocol.
    #[error("{0}")]
    Connection(String),
    /// One side does not accept the other's certificate, or only the broker uses TLS. Trying again will not help.
    #[error("{0}")]
    Tls(String),
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// Retries went on until the time was up. It holds the last obstacle.
    #[error("timed out: {0}")]
    TimedOut(String),
    /// An argument or a setting is wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("the producer is closed")]
    Closed,
    #[error("offset {offset} is outside {topic}-{partition}, which starts at {start} and ends at {end}")]
    OutOfRange { topic: String, partition: i32, offset: Offset, start: Offset, end: Offset },
    /// An unclean election has dropped records that were read. Those from `offset` on are others now.
    #[error("{topic}-{partition} was cut back to offset {offset}, after it had been read up to {read_to}")]
    Truncated { topic: String, partition: i32, offset: Offset, read_to: Offset },
    #[error("the group has no offset for {topic}-{partition}, and no rule for where to begin")]
    NoOffset { topic: String, partition: i32 },
    #[error("cannot read {topic}-{partition} at offset {offset}: {fault}")]
    Corrupt { topic: String, partition: i32, offset: Offset, fault: BatchError },
}

impl Error {
    /// The protocol's code for this error, if it has one.
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Refused(refusal) => Some(refusal.code),
            Self::OutOfRange { .. } => Some(ErrorCode::OFFSET_OUT_OF_RANGE),
            _ => None,
        }
    }

    pub(crate) fn is_retriable(&self) -> bool {
        matches!(self, Self::Connection(_)) || self.code().is_some_and(ErrorCode::is_retriable)
    }

    pub(crate) fn topic_deleted(topic: &str) -> Self {
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(format!("topic {topic:?} was deleted")).into()
    }

    pub(crate) fn no_partition(topic: &str, partition: i32, partitions: usize) -> Self {
        Self::Invalid(format!("topic {topic:?} has no partition {partition}: it has {partitions}, numbered from 0"))
    }
}

/// Why a record has no offset, and whether it is safe to send again.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SendError {
    /// The record is not in the log and never will be.
    #[error("not written: {0}")]
    NotWritten(Error),
    /// The record may be in the log, so sending it again may duplicate it.
    #[error("may or may not be written: {0}")]
    Unknown(Error),
}

impl SendError {
    pub fn cause(&self) -> &Error {
        let (Self::NotWritten(cause) | Self::Unknown(cause)) = self;
        cause
    }
}

/// Why a step of a transaction failed, and what to do next.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransactionError {
    /// The transaction will never commit. Abort it, and the producer can begin another.
    #[error("the transaction must be aborted: {0}")]
    Abortable(Error),
    /// The coordinator did not answer in time, and may have acted. Make the same call again.
    #[error("the transaction's outcome is not yet known: {0}")]
    Unknown(Error),
    /// The producer can do no more, as when another has taken its id. If a commit had been sent and its answer was
    /// lost, that may have taken effect. Otherwise the transaction is aborted.
    #[error("the transactional producer cannot go on: {0}")]
    Fatal(Error),
    /// The call does not fit the producer's state, and has changed nothing.
    #[error("{0}")]
    Misuse(Error),
}

impl TransactionError {
    pub fn cause(&self) -> &Error {
        let (Self::Abortable(cause) | Self::Unknown(cause) | Self::Fatal(cause) | Self::Misuse(cause)) = self;
        cause
    }
}
