//! Tells callers what became of their records. A batch's records share one receipt, so a record allocates nothing.

use std::pin::Pin;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Context, Poll, Waker};

use millrace_wire::Offset;

use crate::{SendError, lock};

/// Where a record was stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delivered {
    pub partition: i32,
    /// `Offset::NONE` under `Acks::None`.
    pub offset: Offset,
}

#[derive(Debug)]
pub(super) struct Receipt {
    partition: i32,
    base_offset: OnceLock<Result<Offset, SendError>>,
    wakers: Mutex<Vec<Waker>>,
}

impl Receipt {
    pub fn new(partition: i32) -> Arc<Self> {
        Arc::new(Self { partition, base_offset: OnceLock::new(), wakers: Mutex::default() })
    }

    pub fn resolve(&self, base_offset: Result<Offset, SendError>) {
        let _ = self.base_offset.set(base_offset);
        let wakers = std::mem::take(&mut *lock(&self.wakers));
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// The future of one record. The record is sent whether or not this is awaited.
#[derive(Debug)]
pub struct Delivery {
    receipt: Arc<Receipt>,
    position: i32,
    /// Where its waker is, so that polling again adds none.
    slot: Option<u32>,
}

impl Delivery {
    pub(super) fn new(receipt: Arc<Receipt>, position: i32) -> Self {
        Self { receipt, position, slot: None }
    }

    pub fn partition(&self) -> i32 {
        self.receipt.partition
    }

    /// The outcome, if there is one yet.
    pub fn outcome(&self) -> Option<Result<Delivered, SendError>> {
        let offset = |base| if base == Offset::NONE { base } else { base + i64::from(self.position) };
        let base_offset = self.receipt.base_offset.get()?.clone();
        Some(base_offset.map(|base| Delivered { partition: self.partition(), offset: offset(base) }))
    }
}

impl Future for Delivery {
    type Output = Result<Delivered, SendError>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        if let Some(outcome) = this.outcome() {
            return Poll::Ready(outcome);
        }
        let mut wakers = lock(&this.receipt.wakers);
        // The receipt may have been resolved, and its wakers taken, before the lock was ours.
        if let Some(outcome) = this.outcome() {
            return Poll::Ready(outcome);
        }
        match this.slot {
            Some(slot) => wakers[slot as usize].clone_from(context.waker()),
            None => {
                this.slot = Some(wakers.len() as u32);
                wakers.push(context.waker().clone());
            }
        }
        Poll::Pending
    }
}
