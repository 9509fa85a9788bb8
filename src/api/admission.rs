//! Finding memory for a request before it is read. A shortage makes clients wait, in order, with their bytes left in
//! their sockets.

use std::cell::Cell;
use std::io;

use futures_lite::future;

use super::connection::{Cost, Protocol};
use super::stalls::Stage;
use crate::broker::shard::Budgets;
use crate::runtime::Permit;

/// A request's task, and how much larger its body is once decoded.
const REQUEST_BYTES: usize = 6 << 10;
const DECODED_GROWTH: usize = 4;
/// A connection's own memory covers one request of this size, so no shortage silences it altogether.
const FREE_BODY_BYTES: usize = 1 << 10;

/// The announced frame, and the memory that it may hold until it is answered. `is_alone` on its connection.
///
/// `arriving` shows what is held for as long as the frame's bytes are awaited.
pub async fn receive<P: Protocol>(
    budgets: &Budgets,
    protocol: &mut P,
    cost: &Cost,
    is_alone: bool,
    arriving: &Cell<Option<(Stage, usize)>>,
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
    let stage = if bytes > budgets.arriving.limit() / 4 { Stage::ArrivingLarge } else { Stage::Arriving };
    // A frame that has reached this machine whole cannot stall, so it need not queue behind those that may.
    let room = match bytes.saturating_sub(protocol.source().staged_bytes()) {
        0 => None,
        missing => {
            let arrived = async { protocol.source().stream().until_holding(missing).await.map(|()| None) };
            future::or(async { Ok(Some(stage.budget(budgets).acquire(bytes).await)) }, arrived).await?
        }
    };
    if room.is_none() {
        let memory = memory().await;
        return Ok((protocol.receive().await?, memory));
    }
    arriving.set(Some((stage, bytes)));
    let frame = protocol.receive().await?;
    arriving.set(None);
    Ok((frame, memory().await))
}
