//! Decides when a request goes to a shard, and which batches it carries.
//!
//! A request costs both sides far more than its bytes do. So while a shard is busy, batches that are not full stay
//! where they can still grow, and the load sets their size.

use std::time::{Duration, Instant};

use millrace_wire::PartitionId;
use rustc_hash::FxHashMap;

use super::lane::{Identity, Lane, Readiness};
use super::queues::{Queues, Unsent};

/// A shard with this many requests in flight is busy.
const BUSY_REQUESTS: usize = 2;
/// How long an idle partition waits for a busy shard, whose requests may be stuck on other partitions' followers.
pub(super) const BUSY_PATIENCE: Duration = Duration::from_millis(10);
/// A request takes no more batches once it has this many bytes.
const REQUEST_BYTES: usize = 4 << 20;

pub(super) type Lanes = FxHashMap<PartitionId, Lane>;

#[derive(Default)]
pub(super) struct Plan {
    /// The next request: for each partition a new batch, or None to send an old one again.
    pub batches: Vec<(PartitionId, Option<Unsent>)>,
    /// When a batch that was left behind falls due.
    pub deadline: Option<Instant>,
    pub needs_identity: bool,
}

/// Plans one request for the partitions that a shard leads, and rotates them so that none is always last.
pub(super) fn plan(
    members: &mut [PartitionId],
    requests_in_flight: usize,
    lanes: &mut Lanes,
    queues: &mut Queues,
    identity: Option<Identity>,
    now: Instant,
) -> Plan {
    let busy = requests_in_flight >= BUSY_REQUESTS;
    let mut plan = Plan::default();
    let mut ready = Vec::new();
    let mut worth_a_request = false;
    for (position, &partition) in members.iter().enumerate() {
        let Some(lane) = lanes.get_mut(&partition) else { continue };
        let (size, is_new, due) = match (lane.poll(identity), queues.peek(partition)) {
            (Readiness::Resend, _) => (lane.next_bytes(), false, now),
            (Readiness::Room, Some((ticket, true))) => (ticket.bytes, true, now),
            (Readiness::Room, Some((ticket, false))) if !busy => (ticket.bytes, true, queues.due(ticket)),
            (Readiness::Room, Some((ticket, false))) if lane.is_idle() => {
                (ticket.bytes, true, queues.due(ticket) + BUSY_PATIENCE)
            }
            (readiness, _) => {
                plan.needs_identity |= readiness == Readiness::NeedsIdentity;
                continue;
            }
        };
        if due <= now {
            worth_a_request = true;
        } else {
            plan.deadline = Some(plan.deadline.map_or(due, |earlier| earlier.min(due)));
        }
        ready.push((position, is_new, size));
    }
    if worth_a_request {
        let (mut bytes, mut next) = (0, 0);
        for (position, is_new, size) in ready {
            plan.batches.push((members[position], is_new.then(|| queues.pop(members[position])).flatten()));
            (bytes, next) = (bytes + size, position + 1);
            if bytes >= REQUEST_BYTES {
                break;
            }
        }
        members.rotate_left(next);
    }
    plan
}
