//! A shard's part in transactions: making and taking their calls, and listing them.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_lite::future::{BoxedLocal, FutureExt};
use millrace_wire::client::Acks;
use millrace_wire::peer::Call;
use millrace_wire::txn::*;
use millrace_wire::{ErrorCode, Refusal};
use rustc_hash::FxHashSet;

use super::delivery::target_of;
use super::driver::{is_sooner, keep_time};
use super::{Courier, Delivery, Dispatch};
use crate::broker::metadata::Metadata;
use crate::broker::shard::Shard;
use crate::replication::{Ending, Verification, Writer};
use crate::runtime::{self, Notify};
use crate::{log, txn};

type Outcome = Result<(), Refusal>;

/// Asks coordinators about the batches that wait at this shard's leaders.
pub(super) struct Verifier {
    courier: RefCell<Courier<Verification>>,
    timer: Notify,
}

impl Default for Verifier {
    fn default() -> Self {
        Self { courier: RefCell::new(Courier::new(0)), timer: Notify::new() }
    }
}

impl Shard {
    pub(in crate::broker) fn verify(self: &Rc<Self>, asked: Verification) {
        let (call, deadline) = (Call::from(&asked), Some(asked.deadline));
        self.drive_verifier(|courier, metadata, now| courier.send(asked, call, deadline, metadata, now));
    }

    /// Hands its courier an event, then does what that asks.
    pub(super) fn drive_verifier(self: &Rc<Self>, event: impl FnOnce(&mut Courier<Verification>, &Metadata, Instant)) {
        let (Verifier { courier, timer }, now) = (&self.coordinators.verifier, Instant::now());
        let outcomes: Vec<_> = {
            let mut courier = courier.borrow_mut();
            let deadline = courier.next_deadline();
            event(&mut courier, &self.metadata(), now);
            if is_sooner(courier.next_deadline(), deadline) {
                timer.notify();
            }
            while let Some(dispatch) = courier.poll_call() {
                self.dispatch(dispatch, Self::handle_verifiers_reply);
            }
            std::iter::from_fn(|| courier.poll_outcome()).collect()
        };
        for (asked, outcome) in outcomes {
            self.drive(|replicas| replicas.handle_verified(&asked, outcome, now));
        }
    }

    fn handle_verifiers_reply(self: &Rc<Self>, attempt: u64, outcome: Outcome) {
        self.drive_verifier(|courier, _, now| courier.handle_reply(attempt, outcome, now));
    }

    pub(super) async fn time_verifications(self: Rc<Self>) {
        let Verifier { courier, timer } = &self.coordinators.verifier;
        let next_deadline = || courier.borrow().next_deadline();
        keep_time(timer, next_deadline, || self.drive_verifier(Courier::advance)).await;
    }

    /// `then` gets the attempt's outcome, once the caller has given way.
    pub(super) fn dispatch(self: &Rc<Self>, dispatch: Dispatch, then: impl FnOnce(&Rc<Self>, u64, Outcome) + 'static) {
        let (Dispatch { attempt, broker, shard: its_shard, call }, shard) = (dispatch, self.clone());
        let is_held = matches!(call, Call::Marker(_)) && self.common.volume.holds_markers();
        let reply = (!is_held).then(|| self.call(broker, its_shard, call));
        runtime::spawn(async move {
            let outcome = match reply {
                Some(reply) => reply.await.map(drop),
                None => Err(ErrorCode::REQUEST_TIMED_OUT.because("a drill holds markers back")),
            };
            then(&shard, attempt, outcome);
        });
    }

    /// Returns once the call has its place behind earlier ones. The inner future gives its outcome.
    pub(in crate::broker) async fn deliver(self: &Rc<Self>, call: Call) -> impl Future<Output = Outcome> + use<> {
        let owner = target_of(&call, &self.metadata()).map(|(_, state)| self.owner(state.placement));
        let submitted = match owner {
            Ok(owner) => Ok(self.submit(owner, move |shard| shard.deliver_here(call)).await),
            Err(refusal) => Err(refusal),
        };
        async move { submitted?.result().await }
    }

    fn deliver_here(self: Rc<Self>, call: Call) -> BoxedLocal<Outcome> {
        match self.look_around(|around| around.accept(call)) {
            Err(refusal) => std::future::ready(Err(refusal)).boxed_local(),
            Ok(Delivery::Coordinate(partition, request)) => {
                let answer = self.ask_driver(partition, request);
                async move { answer.await.map(drop) }.boxed_local()
            }
            Ok(Delivery::Append(Ending { partition, marker, bumped })) => {
                let deadline = Instant::now() + self.config().groups.commit_timeout;
                let batches = vec![(partition, marker.batch(log::now_ms()))];
                let appended = self.append(batches, Acks::All, deadline, Writer::Coordinator { bumped });
                async move {
                    let result = appended.await.remove(0);
                    if result.code.is_ok() { Ok(()) } else { Err(result.code.because(result.message)) }
                }
                .boxed_local()
            }
        }
    }

    /// The transactional ids that this broker coordinates.
    pub(in crate::broker) async fn list_transactions(
        self: &Rc<Self>,
        request: ListTransactionsRequest,
    ) -> Result<ListTransactionsResponse, Refusal> {
        let ListTransactionsRequest { states, producer_ids, min_duration_ms } = request;
        let all =
            self.list_all(TRANSACTIONS_TOPIC, |tenure, around| Some(tenure.transactions(around)?.list().collect()));
        let (all, now_ms) = (all.await?, log::now_ms());
        let (named, producers) = (FxHashSet::from_iter(&states), FxHashSet::from_iter(producer_ids));
        let is_wanted = |(listing, started_at_ms): &(TransactionListing, i64)| {
            (named.is_empty() || named.contains(&listing.state))
                && (producers.is_empty() || producers.contains(&listing.producer_id))
                && (min_duration_ms < 0 || now_ms.saturating_sub(*started_at_ms) > min_duration_ms)
        };
        let mut transactions: Vec<_> = all.into_iter().filter(is_wanted).map(|(listing, _)| listing).collect();
        transactions.sort_by(|one, other| one.transactional_id.cmp(&other.transactional_id));
        let unknown_states = states.iter().filter(|name| !txn::is_state(name)).cloned().collect();
        Ok(ListTransactionsResponse { transactions, unknown_states })
    }

    /// How many of this shard's are open, and how many are decided and lack markers.
    pub(in crate::broker) fn unfinished_transactions(&self) -> (u64, u64) {
        let mut sums = (0, 0);
        self.visit_tenures(|tenure, around| {
            let (open, completing) = tenure.transactions(around).map(txn::Coordinator::unfinished).unwrap_or_default();
            sums = (sums.0 + open, sums.1 + completing);
        });
        sums
    }

    /// The age of the oldest of either kind.
    pub(in crate::broker) fn oldest_transaction(&self) -> Duration {
        let mut age_ms = 0;
        self.visit_tenures(|tenure, around| {
            let start_ms = tenure.transactions(around).and_then(txn::Coordinator::oldest_start_ms);
            age_ms = age_ms.max(start_ms.map_or(0, |start_ms| around.now.unix_ms.saturating_sub(start_ms)));
        });
        Duration::from_millis(age_ms as u64)
    }
}
