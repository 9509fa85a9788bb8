//! What each request does to a transactional id in each state.

use std::time::Duration;

use millrace_wire::client::Response;
use millrace_wire::txn::*;
use millrace_wire::{ErrorCode, ProducerEpoch, ProducerId, Refusal};

use super::Partition;
use super::state::{Epoch, FINAL_EPOCH, Phase, Producer, State};
use crate::coordination::{Topics, done, has_partition};

pub(super) enum Step {
    Answer(Option<State>, Response),
    /// The request comes again when the prepared transaction is complete.
    Wait(Option<State>),
    /// It comes again when there is a spare producer id.
    NeedId,
}

/// What the rules may use for one request.
pub(super) struct Turn<'a> {
    pub state: Option<&'a State>,
    pub now_ms: i64,
    pub topics: Topics<'a>,
    pub spare_id: &'a mut Option<ProducerId>,
    pub max_timeout: Duration,
}

fn producer_of(sender: &Transactor) -> Producer {
    (sender.producer_id, sender.producer_epoch)
}

fn fenced((id, epoch): Producer) -> Refusal {
    let cause = format!(
        "producer {id} no longer has epoch {epoch}: another has taken its transactional id, or its transaction has ended"
    );
    ErrorCode::PRODUCER_FENCED.because(cause)
}

fn unmapped(id: ProducerId) -> Refusal {
    let cause = format!("producer {id} does not hold this transactional id, which may have expired");
    ErrorCode::INVALID_PRODUCER_ID_MAPPING.because(cause)
}

fn wrong_state(state: &State, act: &str) -> Refusal {
    ErrorCode::INVALID_TXN_STATE.because(format!("a transaction in the state {} cannot {act}", state.phase.name()))
}

pub(super) fn not_found() -> Refusal {
    ErrorCode::TRANSACTIONAL_ID_NOT_FOUND.because("there is no such transactional id")
}

impl<'a> Turn<'a> {
    /// The state, if it is the sender's.
    fn own_state(&self, sender: Producer) -> Result<&'a State, Refusal> {
        match self.state {
            Some(state) if sender == state.current() && sender.1 != FINAL_EPOCH => Ok(state),
            Some(state) if sender.0 == state.producer.0 || state.predecessor == Some(sender) => Err(fenced(sender)),
            _ => Err(unmapped(sender.0)),
        }
    }

    /// None if that takes a producer id, and there is none to spare.
    fn bump(&mut self, state: &State) -> Option<Epoch> {
        Some(Epoch::Bumped(if state.is_exhausted() { Some(self.spare_id.take()?) } else { None }))
    }

    pub fn init(&mut self, request: &InitTransactionsRequest) -> Result<Step, Refusal> {
        let (sender, timeout_ms) = (producer_of(&request.producer), request.transaction_timeout_ms);
        if (sender.0.0 < 0) != (sender.1.0 < 0) {
            return Err(ErrorCode::INVALID_REQUEST.because("give both a producer id and its epoch, or neither"));
        }
        let most = self.max_timeout.as_millis();
        if timeout_ms <= 0 || timeout_ms as u128 > most {
            let cause = format!("the timeout is {timeout_ms} ms, not from 1 to {most} (transaction.max.timeout.ms)");
            return Err(ErrorCode::INVALID_TRANSACTION_TIMEOUT.because(cause));
        }
        let claim = (sender.0.0 >= 0).then_some(sender);
        let is_repeat = claim.is_some() && self.state.is_some_and(|state| state.predecessor == claim);
        if claim.is_some() && self.state.is_some() && !is_repeat {
            self.own_state(sender).map_err(|_| fenced(sender))?;
        }
        let producer = match self.state {
            Some(State { phase: Phase::Prepared { .. }, .. }) => return Ok(Step::Wait(None)),
            Some(state @ State { phase: Phase::Ongoing, .. }) => {
                let epoch = if claim.is_some() { self.bump(state) } else { Some(Epoch::Fenced) };
                return Ok(epoch.map_or(Step::NeedId, |it| Step::Wait(Some(state.prepared(false, it, self.now_ms)))));
            }
            Some(state) if is_repeat => Some(state.producer),
            Some(state) if !state.is_exhausted() => Some((state.producer.0, state.producer.1.next())),
            _ => self.spare_id.take().map(|id| (id, ProducerEpoch(0))),
        };
        let Some(producer @ (producer_id, producer_epoch)) = producer else { return Ok(Step::NeedId) };
        let state = State::empty(producer, claim, timeout_ms, self.now_ms);
        Ok(Step::Answer(Some(state), InitTransactionsResponse { producer_id, producer_epoch }.into()))
    }

    /// A coordinator that lags behind a topic's creation would take it for deleted, and send it no marker.
    fn check_known(&self, Partition { topic, id }: &Partition) -> Result<(), Refusal> {
        if **topic == *TRANSACTIONS_TOPIC {
            return Err(ErrorCode::INVALID_TOPIC_EXCEPTION.because(format!("no transaction can include {topic}")));
        }
        if !has_partition((self.topics)(topic).filter(|(known, _)| *known == id.topic), id.index) {
            let cause = format!("the transaction's coordinator does not know {topic}-{}", id.index);
            return Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION.because(cause));
        }
        Ok(())
    }

    pub fn add(&self, sender: &Transactor, partitions: &[Partition]) -> Result<Step, Refusal> {
        let state = self.own_state(producer_of(sender))?;
        partitions.iter().try_for_each(|partition| self.check_known(partition))?;
        if matches!(state.phase, Phase::Prepared { .. }) {
            return Ok(Step::Wait(None));
        }
        let named = partitions.iter().map(|Partition { topic, id }| (&**topic, id.index));
        let has_all = named.clone().all(|(topic, index)| state.has(topic, index));
        Ok(Step::Answer((!has_all).then(|| state.with(named, self.now_ms)), done()))
    }

    pub fn verify(&self, sender: &Transactor, partition: &Partition) -> Result<Step, Refusal> {
        let (state, Partition { topic, id }) = (self.own_state(producer_of(sender))?, partition);
        if !state.has(topic, id.index) {
            let cause = format!("the producer has no open transaction that includes {topic}-{}", id.index);
            return Err(ErrorCode::TRANSACTION_ABORTABLE.because(cause));
        }
        self.check_known(partition).map(|()| Step::Answer(None, done()))
    }

    pub fn end(&mut self, request: &EndTransactionRequest, bumps: bool) -> Result<Step, Refusal> {
        let (sender, commit) = (producer_of(&request.producer), request.commit);
        let respond = |state: &State| {
            let (producer_id, producer_epoch) = state.current();
            Response::from(EndTransactionResponse { producer_id, producer_epoch })
        };
        let repeated = self.state.filter(|it| bumps && it.predecessor == Some(sender) && it.phase != Phase::Empty);
        let state = repeated.map_or_else(|| self.own_state(sender), Ok)?;
        // Without an epoch for each transaction, whatever finds a decision is taken for a repeat.
        let is_repeat = repeated.is_some() || !bumps;
        let act = if commit { "commit" } else { "abort" };
        match state.phase {
            // No repeat, since a client does not change its mind: the abort was the coordinator's.
            Phase::Prepared { commit: false } | Phase::Complete { commit: false } if repeated.is_some() && commit => {
                let cause = "the transaction has been aborted, as happens when its timeout passes";
                return Err(ErrorCode::INVALID_PRODUCER_EPOCH.because(cause));
            }
            Phase::Prepared { commit: decided } | Phase::Complete { commit: decided } if is_repeat => {
                return if decided == commit {
                    Ok(Step::Answer(None, respond(state)))
                } else {
                    Err(wrong_state(state, act))
                };
            }
            Phase::Prepared { .. } => return Ok(Step::Wait(None)),
            Phase::Ongoing => {}
            // The client cannot know whether a write whose answer it lacks has begun a transaction, or still will.
            Phase::Empty | Phase::Complete { .. } if bumps && !commit => {}
            Phase::Empty | Phase::Complete { .. } => return Err(wrong_state(state, act)),
        }
        let Some(epoch) = (if bumps { self.bump(state) } else { Some(Epoch::Kept) }) else { return Ok(Step::NeedId) };
        let prepared = state.prepared(commit, epoch, self.now_ms);
        let response = respond(&prepared);
        Ok(Step::Answer(Some(prepared), response))
    }

    pub fn abort(&self, target: &Transactor) -> Result<Step, Refusal> {
        let (state, target @ (id, epoch)) = (self.state.ok_or_else(not_found)?, producer_of(target));
        if id.0 >= 0 && target != state.producer {
            let is_aborted =
                matches!(state.phase, Phase::Prepared { commit: false } | Phase::Complete { commit: false });
            let ended_it = state.is_bumped && state.producer == (id, epoch.next());
            return if is_aborted && ended_it {
                Ok(Step::Answer(None, AbortTransactionResponse {}.into()))
            } else {
                Err(fenced(target))
            };
        }
        if state.phase != Phase::Ongoing {
            return Err(wrong_state(state, "be aborted"));
        }
        Ok(Step::Answer(Some(state.prepared(false, Epoch::Fenced, self.now_ms)), AbortTransactionResponse {}.into()))
    }
}

/// It waits for no producer id, so a producer that is in its last epoch is fenced.
pub(super) fn time_out(state: &State, now_ms: i64) -> State {
    state.prepared(false, if state.is_exhausted() { Epoch::Fenced } else { Epoch::Bumped(None) }, now_ms)
}
