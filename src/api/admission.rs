//! Finding memory for a request before it is read, and taking it back from clients that sit on it.
//!
//! A shortage makes clients wait, in order, with their bytes left in their sockets. Only a client that holds memory
//! and makes no use of it loses its connection, and only while another waits for that memory.

use std::io;
use std::pin::{Pin, pin};
use std::time::Duration;

use futures_lite::future;

use super::connection::{Cost, Protocol, invalid};
use crate::broker::shard::Budgets;
use crate::runtime::framed::Source;
use crate::runtime::net::Stream;
use crate::runtime::{self, Budget, Permit};

/// A client that moves less than `MIN_PROGRESS_BYTES` in this time has stalled.
const PATIENCE: Duration = Duration::from_secs(1);
const MIN_PROGRESS_BYTES: u64 = 64 << 10;
/// A request's task, and how much larger its body is once decoded.
const REQUEST_BYTES: usize = 4 << 10;
const DECODED_GROWTH: usize = 4;
/// A connection's own memory covers one request of this size, so no shortage silences it altogether.
const FREE_BODY_BYTES: usize = 1 << 10;
/// For a connection that finds no memory for a full-sized buffer. It only costs system calls.
const SMALL_STAGING_BYTES: usize = 512;

/// A new connection's bytes, and the memory for their buffer.
pub fn source(budgets: &Budgets, stream: Stream) -> (Source, Option<Permit>) {
    let permit = budgets.staging.try_acquire(Source::STAGING_BYTES);
    let staging_bytes = if permit.is_some() { Source::STAGING_BYTES } else { SMALL_STAGING_BYTES };
    (Source::new(stream, staging_bytes), permit)
}

/// The announced frame, and the memory that it may hold until it is answered. `is_alone` on its connection.
pub async fn receive<P: Protocol>(
    budgets: &Budgets,
    stream: &Stream,
    protocol: &mut P,
    cost: &Cost,
    is_alone: bool,
) -> io::Result<(P::Frame, Option<Permit>)> {
    let bytes = cost.body_bytes + cost.payload_bytes;
    let memory = async || {
        let charge = REQUEST_BYTES + DECODED_GROWTH * cost.body_bytes + cost.payload_bytes;
        match cost.payload_bytes {
            0 if is_alone && bytes <= FREE_BODY_BYTES => None,
            0 => Some(budgets.working.acquire(charge).await),
            _ => Some(budgets.unanswered.acquire(charge).await),
        }
    };
    let arriving = if bytes > budgets.arriving.limit() / 4 { &budgets.arriving_large } else { &budgets.arriving };
    // A frame that has reached this machine whole cannot stall, so it need not queue behind those that may.
    let room = match bytes.saturating_sub(protocol.source().staged_bytes()) {
        0 => None,
        missing => {
            let arrived = async { stream.until_holding(missing).await.map(|()| None) };
            future::or(async { Ok(Some(arriving.acquire(bytes).await)) }, arrived).await?
        }
    };
    if room.is_none() {
        let memory = memory().await;
        return Ok((protocol.receive().await?, memory));
    }
    let frame = unless_stalled(arriving, || stream.received_bytes(), pin!(protocol.receive())).await;
    let frame = frame.ok_or_else(|| invalid(format!("a frame of {bytes} bytes stalled while memory was short")))??;
    Ok((frame, memory().await))
}

/// Gives up on `work`, which holds some of `budget`, if the count of bytes `moved` stalls while that is short.
pub async fn unless_stalled<F: Future>(
    budget: &Budget,
    moved: impl Fn() -> u64,
    work: Pin<&mut F>,
) -> Option<F::Output> {
    let stalled = async {
        loop {
            let before = moved();
            runtime::sleep(PATIENCE).await;
            if budget.is_short() && moved() - before < MIN_PROGRESS_BYTES {
                return None;
            }
        }
    };
    future::or(async { Some(work.await) }, stalled).await
}
