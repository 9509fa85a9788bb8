//! The coordinator of the transactional ids in one partition of `__transaction_state`. `docs/transactions.md` has the
//! rules, and [`crate::coordination`] says how it is driven.
//!
//! A transaction ends in three steps: its decision is committed to the log, a marker is committed to each of its
//! partitions, and the log notes that it is complete. Whoever finds only the first step in the log does the rest.

mod coordinator;
mod records;
mod rules;
mod state;
#[cfg(test)]
mod tests;

use std::ops::AddAssign;
use std::sync::Arc;

use millrace_wire::txn::*;
use millrace_wire::{ErrorCode, PartitionId, Refusal};

pub use self::coordinator::Coordinator;
pub use self::state::is_state;

/// Each is about one transactional id.
#[derive(Clone, Debug)]
pub enum Request {
    Init(InitTransactionsRequest),
    /// Begins a transaction if none is open.
    Add(Transactor, Vec<Partition>),
    /// Succeeds only if the open transaction has the partition.
    Verify(Transactor, Partition),
    End {
        request: EndTransactionRequest,
        /// The client takes a new epoch for each transaction.
        bumps: bool,
    },
    Describe(String),
    /// An operator's. Without a producer id, of whichever transaction is open.
    Abort(Transactor),
}

/// The log has only the topic's name. The id shows whether the coordinator's metadata has caught up with the sender's.
#[derive(Clone, Debug)]
pub struct Partition {
    pub topic: Arc<str>,
    pub id: PartitionId,
}

impl Request {
    pub fn id(&self) -> &str {
        match self {
            Self::Init(InitTransactionsRequest { producer, .. })
            | Self::Add(producer, _)
            | Self::Verify(producer, _)
            | Self::Abort(producer)
            | Self::End { request: EndTransactionRequest { producer, .. }, .. } => &producer.transactional_id,
            Self::Describe(id) => id,
        }
    }
}

pub fn check_id(transactional_id: &str) -> Result<(), Refusal> {
    /// The longest string that a record can hold.
    const MOST: usize = i16::MAX as usize;
    if !(1..=MOST).contains(&transactional_id.len()) {
        return Err(ErrorCode::INVALID_REQUEST.because(format!("a transactional id has 1 to {MOST} bytes")));
    }
    Ok(())
}

/// Counts of transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub committed: u64,
    pub aborted: u64,
    pub timed_out: u64,
    /// Decided by an earlier coordinator, and finished by this one.
    pub resumed: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, more: Self) {
        self.committed += more.committed;
        self.aborted += more.aborted;
        self.timed_out += more.timed_out;
        self.resumed += more.resumed;
    }
}
