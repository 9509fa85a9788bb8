//! Drives one shard's coordinators. Each is woken only by what wakes it in a broker, and a little later.

use std::collections::BTreeMap;
use std::time::Instant;

use millrace::broker::coordinators::{Request, Surroundings, Tenure, Term, Work};
use millrace::broker::link::{ControlReply, ControlRequest, ControlResult};
use millrace::group::Answer;
use millrace::log::Read;
use millrace::replication::{Append, MemoryLog, ProduceError};
use millrace_wire::client::Acks;
use millrace_wire::{PartitionId, ProducerId, Refusal};

use super::events::{Event, Input, Life, ShardInput, ms};
use super::machine::{Machine, Shard};
use super::world::World;

/// Small, so that a replay takes many reads.
const REPLAY_BYTES: usize = 4096;

pub struct Coordinator {
    tenure: Tenure,
    /// When its timer is set for, by the machine's clock.
    alarm: Option<Instant>,
}

pub enum CoordinatorInput {
    Change,
    Alarm(Instant),
    Work,
    Read(Read),
    Appended(Result<(), ProduceError>),
    ProducerId(Option<ProducerId>),
    Reply(u64, Result<(), Refusal>),
}

impl World {
    /// Keeps a coordinator for each partition that the metadata gives to the shard.
    pub fn appoint_coordinators(&mut self, life: Life, index: usize) {
        let shards = self.process(life.broker).shards.len() as u16;
        let (seed, now) = (self.schedule.random.u64(..), self.clock_of(life.broker));
        let terms = self.look_around(life, index, |_, around| {
            around.terms(|placement| usize::from(placement.shard(shards)) == index)
        });
        let coordinators = &mut self.shard(life, index).coordinators;
        for (&term, seed) in terms.iter().zip(seed..) {
            coordinators
                .entry(term)
                .or_insert_with(|| Coordinator { tenure: Tenure::new(term, seed, now), alarm: None });
        }
        for term in Vec::from_iter(coordinators.keys().copied()) {
            self.drive(life, index, term, Tenure::handle_change);
        }
        self.shard(life, index).coordinators.retain(|term, _| terms.contains(term));
    }

    /// The partition's high watermark or leader has changed.
    pub fn wake_coordinator(&mut self, life: Life, index: usize, partition: PartitionId) {
        if let Some(term) = self.term_of(life, index, partition) {
            self.tell_coordinator(life, index, term, CoordinatorInput::Change);
        }
    }

    pub fn tell_coordinator(&mut self, life: Life, index: usize, term: Term, input: CoordinatorInput) {
        let delay = self.schedule.jitter(ms(1) / 4);
        self.schedule.after(delay, Event::Broker(life, Input::Shard(index, ShardInput::Coordinator(term, input))));
    }

    pub fn run_coordinator(&mut self, life: Life, index: usize, term: Term, input: CoordinatorInput) {
        let Some(coordinator) = self.shard(life, index).coordinators.get_mut(&term) else { return };
        match input {
            CoordinatorInput::Change => self.drive(life, index, term, Tenure::handle_change),
            CoordinatorInput::Alarm(at) => {
                if coordinator.alarm.take_if(|alarm| *alarm == at).is_some() {
                    self.drive(life, index, term, Tenure::handle_time);
                    let (now, shard) = (self.clock_of(life.broker), self.shard(life, index));
                    let alarm = shard.coordinators[&term].alarm;
                    assert!(alarm.is_none_or(|at| at > now), "a coordinator would spin: its deadline stays due");
                }
            }
            CoordinatorInput::Work => {
                if let Some(work) = self.drive(life, index, term, Tenure::poll_work) {
                    self.work_for_coordinator(life, index, term, work);
                }
            }
            CoordinatorInput::Read(read) => {
                self.drive(life, index, term, |it, around| it.handle_read(Ok(read), around))
            }
            CoordinatorInput::Appended(outcome) => {
                self.drive(life, index, term, |it, around| it.handle_appended(outcome, around));
            }
            CoordinatorInput::ProducerId(id) => {
                self.drive(life, index, term, |it, around| it.handle_producer_id(id, around));
            }
            CoordinatorInput::Reply(attempt, outcome) => {
                self.drive(life, index, term, |it, around| it.handle_reply(attempt, outcome, around));
            }
        }
    }

    pub fn coordinate(&mut self, life: Life, index: usize, token: u64, partition: PartitionId, request: Request) {
        let Some(term) = self.term_of(life, index, partition) else {
            let refusal = self.look_around(life, index, |_, around| around.refusal(partition));
            return self.answer_asker(life, index, token, Err(refusal));
        };
        let registration = self.shard(life, index).registration;
        let has_timed_out = self.history.quorum.has_timed_out(registration);
        if let Request::Group(request) = &request {
            self.history.groups.observe_request(token, request, term.1, has_timed_out);
        }
        self.drive(life, index, term, |it, around| it.handle_request(token, request, false, around));
    }

    fn answer_asker(&mut self, life: Life, index: usize, token: u64, answer: Answer) {
        match self.shard(life, index).callers.remove(&token) {
            Some(caller) => self.reply_to(life.broker, caller, answer.map(drop)),
            None => self.answer_client(Event::Answered { token, answer }),
        }
    }

    /// If it is the control plane's answer to a coordinator.
    pub fn pass_producer_id(&mut self, token: u64, result: &ControlResult) {
        if let Some((life, index, term)) = self.id_requests.remove(&token) {
            let id = if let Ok(ControlReply::ProducerId(id)) = result { Some(*id) } else { None };
            self.tell_coordinator(life, index, term, CoordinatorInput::ProducerId(id));
        }
    }

    fn term_of(&mut self, life: Life, index: usize, partition: PartitionId) -> Option<Term> {
        self.shard(life, index).coordinators.keys().copied().find(|term| term.0 == partition)
    }

    fn work_for_coordinator(&mut self, life: Life, index: usize, term: Term, work: Work<MemoryLog>) {
        match work {
            Work::Read(log, from) => {
                let read = log.read(from, REPLAY_BYTES);
                self.tell_coordinator(life, index, term, CoordinatorInput::Read(read));
            }
            Work::Append(batches) => {
                for (batch, writer) in batches {
                    let (token, now) =
                        (self.next_token(), self.machines[life.broker].clock.read_both(self.schedule.now));
                    let shard = self.shard(life, index);
                    let (deadline, clock_ms) = (now.instant + shard.config.groups.commit_timeout, now.unix_ms);
                    let append =
                        Append { token, partition: term.0, batch, acks: Acks::All, deadline, clock_ms, writer };
                    shard.appends.insert(token, term);
                    shard.replicas.handle_append(append, now.instant);
                }
            }
            Work::ProducerId => {
                let token = self.next_token();
                self.id_requests.insert(token, (life, index, term));
                self.submit_as(token, life.broker, ControlRequest::NewProducerId, ms(1000));
            }
        }
    }

    /// Hands a tenure an event, then does what it asks.
    fn drive<R>(
        &mut self,
        life: Life,
        index: usize,
        term: Term,
        event: impl FnOnce(&mut Tenure, &Surroundings<MemoryLog>) -> R,
    ) -> R {
        let result =
            self.look_around(life, index, |all, around| event(&mut all.get_mut(&term).unwrap().tenure, around));
        let Coordinator { tenure, alarm } = self.shard(life, index).coordinators.get_mut(&term).unwrap();
        let answers: Vec<_> = std::iter::from_fn(|| tenure.poll_answer()).collect();
        let (dispatches, tally) = (Vec::from_iter(std::iter::from_fn(|| tenure.poll_call())), tenure.take_tally());
        let (has_work, sooner) =
            (tenure.has_work(), tenure.next_deadline().filter(|&at| alarm.is_none_or(|set| at < set)));
        if let Some(at) = sooner {
            *alarm = sooner;
            let delay = self.machines[life.broker].clock.when(at) - self.schedule.now;
            let input = ShardInput::Coordinator(term, CoordinatorInput::Alarm(at));
            self.schedule.after(delay, Event::Broker(life, Input::Shard(index, input)));
        }
        if has_work {
            self.tell_coordinator(life, index, term, CoordinatorInput::Work);
        }
        for (token, answer) in answers {
            self.history.groups.observe_answer(token, &answer);
            self.answer_asker(life, index, token, answer);
        }
        dispatches.into_iter().for_each(|dispatch| self.call(life, index, Some(term), dispatch));
        self.history.transactions.tally += tally;
        result
    }

    pub fn look_around<R>(
        &mut self,
        life: Life,
        index: usize,
        look: impl FnOnce(&mut BTreeMap<Term, Coordinator>, &Surroundings<MemoryLog>) -> R,
    ) -> R {
        let Machine { process, clock, .. } = &mut self.machines[life.broker];
        let Shard { replicas, metadata, config, coordinators, .. } = &mut process.as_mut().unwrap().shards[index];
        look(coordinators, &Surroundings { replicas, metadata, config, now: clock.read_both(self.schedule.now) })
    }
}
