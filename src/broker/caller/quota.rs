//! Holding a client to its byte rates. It is told how long to pause, and made to wait whether it does or not.

use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use millrace_wire::Revision;
use millrace_wire::access::{Direction, MAX_NAME_BYTES, USER_PREFIX};

use super::Caller;
use crate::broker::access::Meter;
use crate::broker::ops::{Fetch, Fetched};
use crate::runtime;
use crate::runtime::framed::Source;
use crate::runtime::net::Stream;

/// So much of a client id counts. Cut at a character, it is still longer than any that a quota names.
pub const CLIENT_ID_BYTES: usize = MAX_NAME_BYTES + 4;
/// A produce request that has waited this long goes ahead on credit, before its client gives up and sends it again.
/// A fetch comes back empty by then.
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_CREDIT: Duration = Duration::from_secs(60);
/// How soon a request that waits finds that its quota has changed. Also the least that a fetch may be held.
const RECHECK: Duration = Duration::from_millis(100);
/// Fetches that began together may run up this much debt. Later ones lose what they have read.
const FETCH_CREDIT: Duration = Duration::from_millis(500);
/// One response takes at most a second's bytes over this, so that consumers who share a quota take turns.
const FETCHES_PER_SECOND: u64 = 10;

#[derive(Default)]
pub(super) struct Tenant {
    client_id: String,
    /// For producing and for fetching, with the revision of the quotas that they were found by.
    meters: Option<(Revision, [Option<Arc<Meter>>; 2])>,
    /// When the debt that its last produce request left is paid.
    paid_at: Option<Instant>,
}

/// The charge for a produce request that is yet to be read. Dropping it refunds the bytes that never arrived.
#[derive(Default)]
pub struct Prepaid(Option<Box<Charge>>);

struct Charge {
    meter: Arc<Meter>,
    paid_at: Instant,
    stream: Stream,
    /// The stream's count of received bytes once they have all come.
    whole_at: u64,
}

impl Prepaid {
    /// The request has been read.
    pub fn settle(&mut self) {
        self.0 = None;
    }
}

impl Drop for Prepaid {
    fn drop(&mut self) {
        let Some(charge) = &self.0 else { return };
        let missing = charge.whole_at.saturating_sub(charge.stream.received_bytes());
        // Time that has passed is not given back, or a tenant could save up more than its burst.
        charge.meter.refund(missing as usize, charge.paid_at.saturating_duration_since(Instant::now()));
    }
}

/// Leave to read.
pub(super) struct FetchTurn(Option<Arc<Meter>>);

impl FetchTurn {
    /// Returns whether the batches may be sent.
    pub fn take(self, fetched: &[Fetched]) -> bool {
        self.0.is_none_or(|meter| {
            let bytes = fetched.iter().map(|part| part.result.length as usize).sum();
            bytes == 0 || meter.charge(bytes, FETCH_CREDIT, Instant::now())
        })
    }
}

impl Caller {
    pub fn identify(&self, client_id: &str) {
        let client_id = &client_id[..client_id.floor_char_boundary(CLIENT_ID_BYTES)];
        let mut tenant = self.tenant.borrow_mut();
        if tenant.client_id != client_id {
            (tenant.client_id, tenant.meters) = (client_id.to_owned(), None);
        }
    }

    /// Waits until so many bytes of a produce request may be read from `source`, and charges for them. Waiting in the
    /// socket, it holds no memory that other tenants need.
    pub async fn pace_produce(&self, bytes: usize, source: &Source) -> io::Result<Prepaid> {
        let mut arrived = None;
        while let Some(meter) = self.meter(Direction::PRODUCE) {
            let now = Instant::now();
            let has_waited = now >= *arrived.get_or_insert(now) + PATIENCE;
            let has_paid = self.tenant.borrow().paid_at.is_none_or(|at| at <= now);
            if meter.charge(bytes, if has_waited && has_paid { MAX_CREDIT } else { Duration::ZERO }, now) {
                let (paid_at, stream) = (now + meter.debt(now), source.stream().clone());
                self.tenant.borrow_mut().paid_at = Some(paid_at);
                let whole_at = stream.received_bytes() + bytes.saturating_sub(source.staged_bytes()) as u64;
                return Ok(Prepaid(Some(Box::new(Charge { meter, paid_at, stream, whole_at }))));
            }
            // A whole request keeps its turn, since a producer that wants no answers may close once it has sent.
            if source.ends_within(bytes)? {
                return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it hung up inside a throttled request"));
            }
            // Chance picks among a tenant's connections, or the same one could always be first.
            self.hold(meter.debt(now).min(RECHECK) + Duration::from_micros(fastrand::u64(..2000))).await;
        }
        Ok(Prepaid::default())
    }

    /// Fits the request to the quota. None if the debt outlasts the time that it may wait.
    pub(super) async fn await_fetch_turn(&self, request: &mut Fetch) -> Option<FetchTurn> {
        let Some(meter) = self.meter(Direction::FETCH) else { return Some(FetchTurn(None)) };
        let (debt, limit) =
            (meter.debt(Instant::now()), Duration::from_millis(request.max_wait_ms.into()).clamp(RECHECK, PATIENCE));
        if !debt.is_zero() {
            self.hold(debt.min(limit)).await;
        }
        request.max_wait_ms = request.max_wait_ms.saturating_sub(millis(debt));
        request.max_bytes = u64::from(request.max_bytes).min(meter.bytes_per_second / FETCHES_PER_SECOND) as u32;
        (debt <= limit).then_some(FetchTurn(Some(meter)))
    }

    /// How long the client should pause, for a response.
    pub fn throttle_ms(&self, direction: Direction) -> u32 {
        self.meter(direction).map_or(0, |meter| millis(meter.debt(Instant::now())))
    }

    async fn hold(&self, time: Duration) {
        self.shard.count(|counters| counters.throttled_us += time.as_micros() as u64);
        runtime::sleep(time).await;
    }

    fn meter(&self, direction: Direction) -> Option<Arc<Meter>> {
        let metadata = self.metadata();
        let (quotas, revision) = (&metadata.access.quotas, metadata.access.revision);
        if quotas.is_empty() {
            return None;
        }
        let Tenant { client_id, meters, .. } = &mut *self.tenant.borrow_mut();
        let find = |direction| {
            let limit = quotas.limit(&self.identity.principal[USER_PREFIX.len()..], client_id, direction)?;
            Some(self.shard.common.meters.find(limit, Instant::now()))
        };
        meters.take_if(|(found_at, _)| *found_at != revision);
        let (_, meters) = meters.get_or_insert_with(|| (revision, [Direction::PRODUCE, Direction::FETCH].map(find)));
        meters[usize::from(direction == Direction::FETCH)].clone()
    }
}

/// Rounded up, and within Kafka's signed range.
fn millis(time: Duration) -> u32 {
    time.as_micros().div_ceil(1000).min(i32::MAX as u128) as u32
}
