//! Calls between shards: markers from coordinators, and leaders' questions to them. They keep their order between one
//! pair of shards, and may fail though they arrived.

use std::time::Instant;

use millrace::broker::coordinators::{Courier, Delivery, Dispatch, Term};
use millrace::broker::metadata::Metadata;
use millrace::replication::Verification;
use millrace_wire::peer::Call;
use millrace_wire::{ErrorCode, Refusal};

use super::chaos::Moment;
use super::coordinator::CoordinatorInput;
use super::events::{Event, Input, Lane, Life, ShardInput, ms};
use super::machine::Shard;
use super::world::World;

#[derive(Clone, Copy)]
pub struct Caller {
    pub life: Life,
    pub shard: usize,
    /// None for the shard's leaders.
    pub term: Option<Term>,
    pub attempt: u64,
}

pub enum CallInput {
    Call(Caller, Call),
    Verified(u64, Result<(), Refusal>),
    Alarm,
}

pub fn unanswered() -> Result<(), Refusal> {
    Err(ErrorCode::REQUEST_TIMED_OUT.because("the connection has failed"))
}

impl World {
    pub fn call(&mut self, life: Life, shard: usize, term: Option<Term>, dispatch: Dispatch) {
        let (caller, to) = (Caller { life, shard, term, attempt: dispatch.attempt }, dispatch.broker.0 as usize);
        if matches!(dispatch.call, Call::Marker(_)) {
            self.moments.insert(Moment::Decided, life.broker);
        }
        let is_held = matches!(dispatch.call, Call::Marker(_)) && self.network.holding_markers.contains(&life.broker);
        let its_shard = usize::from(dispatch.shard);
        let process = self.machines[to].process.as_ref().filter(|process| its_shard < process.shards.len());
        let Some(target) = process.map(|it| it.life).filter(|_| !is_held && !self.network.is_cut(life.broker, to))
        else {
            return self.reply_to(life.broker, caller, unanswered());
        };
        let delay = self.delay(life.broker, to, ms(2));
        let input = Input::Shard(its_shard, ShardInput::Calls(CallInput::Call(caller, dispatch.call)));
        self.schedule.in_lane_after(Lane::Calls(life, shard, target, its_shard), delay, Event::Broker(target, input));
    }

    pub fn reply_to(&mut self, from: usize, caller: Caller, outcome: Result<(), Refusal>) {
        let Caller { life, shard, term, attempt } = caller;
        let is_lost = self.network.is_cut(from, life.broker) || self.schedule.chance(self.network.unreliability);
        let outcome = if is_lost { unanswered() } else { outcome };
        let input = match term {
            Some(term) => ShardInput::Coordinator(term, CoordinatorInput::Reply(attempt, outcome)),
            None => ShardInput::Calls(CallInput::Verified(attempt, outcome)),
        };
        let delay = self.delay(from, life.broker, ms(2));
        self.schedule.after(delay, Event::Broker(life, Input::Shard(shard, input)));
    }

    pub fn run_calls(&mut self, life: Life, index: usize, input: CallInput) {
        match input {
            CallInput::Call(caller, call) => self.take_call(life, index, caller, call),
            CallInput::Verified(attempt, outcome) => {
                self.drive_verifier(life, index, |courier, _, now| courier.handle_reply(attempt, outcome, now));
            }
            CallInput::Alarm => {
                let now = self.clock_of(life.broker);
                self.shard(life, index).verifier_alarm.take_if(|at| *at <= now);
                self.drive_verifier(life, index, Courier::advance);
            }
        }
    }

    fn take_call(&mut self, life: Life, index: usize, caller: Caller, call: Call) {
        let (token, now) = (self.next_token(), self.machines[life.broker].clock.read_both(self.schedule.now));
        let delivery = match self.look_around(life, index, |_, around| around.accept(call)) {
            Ok(delivery) => delivery,
            Err(refusal) => return self.reply_to(life.broker, caller, Err(refusal)),
        };
        let Shard { callers, replicas, config, .. } = self.shard(life, index);
        callers.insert(token, caller);
        match delivery {
            Delivery::Coordinate(partition, request) => self.coordinate(life, index, token, partition, request),
            Delivery::Append(ending) => {
                let deadline = now.instant + config.groups.commit_timeout;
                replicas.handle_marker(token, ending, deadline, now.unix_ms, now.instant);
            }
        }
    }

    pub fn verify(&mut self, life: Life, index: usize, asked: Verification) {
        let (call, deadline) = (Call::from(&asked), Some(asked.deadline));
        self.drive_verifier(life, index, |courier, metadata, now| courier.send(asked, call, deadline, metadata, now));
    }

    /// Hands the leaders' courier an event, then does what it asks.
    pub fn drive_verifier(
        &mut self,
        life: Life,
        index: usize,
        event: impl FnOnce(&mut Courier<Verification>, &Metadata, Instant),
    ) {
        let now = self.clock_of(life.broker);
        let Shard { verifier, verifier_alarm, replicas, metadata, .. } = self.shard(life, index);
        event(verifier, metadata, now);
        while let Some((asked, outcome)) = verifier.poll_outcome() {
            replicas.handle_verified(&asked, outcome, now);
        }
        let dispatches = Vec::from_iter(std::iter::from_fn(|| verifier.poll_call()));
        if let Some(at) = verifier.next_deadline().filter(|&at| verifier_alarm.is_none_or(|set| at < set)) {
            *verifier_alarm = Some(at);
            let delay = self.machines[life.broker].clock.when(at) - self.schedule.now;
            self.schedule.after(delay, Event::Broker(life, Input::Shard(index, ShardInput::Calls(CallInput::Alarm))));
        }
        dispatches.into_iter().for_each(|dispatch| self.call(life, index, None, dispatch));
    }
}
