//! Transactional producers. Each transaction writes to several partitions and commits an offset, one request at a time.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use millrace::broker::coordinators::{Request, home_of};
use millrace::replication::Writer;
use millrace::{group, txn};
use millrace_wire::batch::{BatchBuilder, Compression, Origin};
use millrace_wire::client::Response;
use millrace_wire::group::{OFFSETS_TOPIC, OffsetFetchRequest};
use millrace_wire::txn::*;
use millrace_wire::{ErrorCode, PartitionId, Refusal};

use super::checks::Label;
use super::events::{Event, Input, ShardInput, ms};
use super::member::{offsets, outsider};
use super::network::Route;
use super::world::{World, new_topic};

const LEDGER: &str = "ledger";
const PARTITIONS: i32 = 3;
const TIMEOUT_MS: u64 = 2500;
/// Each transactional id, which also names its group, and whether it takes an epoch for each transaction.
pub const NAMES: [(&str, bool); 3] = [("new", true), ("twin", true), ("old", false)];
/// What a producer may be told when it has been fenced, or its transaction has been aborted under it.
const ENDINGS: [ErrorCode; 4] = [
    ErrorCode::PRODUCER_FENCED,
    ErrorCode::INVALID_PRODUCER_EPOCH,
    ErrorCode::INVALID_TXN_STATE,
    ErrorCode::TRANSACTION_ABORTABLE,
];

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Init,
    Add(Vec<PartitionId>),
    Write(PartitionId, Label),
    Stage,
    /// Reads the group's offset.
    Look {
        stable: bool,
    },
    End {
        commit: bool,
    },
}

struct Asked {
    token: u64,
    until: Instant,
    route: Route,
    partition: PartitionId,
    /// The id's last transaction that was known to be committed when it was sent.
    floor: Option<u64>,
}

pub struct Client {
    name: &'static str,
    bumps: bool,
    producer: Transactor,
    sequences: BTreeMap<PartitionId, i32>,
    /// Of the transaction under way.
    number: u64,
    steps: VecDeque<Step>,
    asked: Option<Asked>,
    /// A request of this epoch may yet arrive. Only a new epoch keeps it out of the next transaction.
    has_stray: bool,
    pub paused_until: Instant,
    pub is_running: bool,
}

impl Client {
    pub fn is_about_to(&self, step: &Step) -> bool {
        self.asked.is_none() && self.steps.front() == Some(step)
    }

    fn restart(&mut self) {
        (self.steps, self.asked) = ([Step::Init, Step::Look { stable: true }].into(), None);
    }

    fn abort(&mut self) {
        self.steps = [Step::End { commit: false }].into();
    }
}

impl World {
    /// The id "twin" has a second producer, which runs only once it is disturbed.
    pub fn start_transactions(&mut self) {
        self.create(new_topic(TRANSACTIONS_TOPIC, 2, 3, &[]));
        let topic = self.create(new_topic(LEDGER, PARTITIONS, 3, &[]));
        for partition in (0..PARTITIONS).map(|index| PartitionId { topic, index }) {
            self.history.transactions.watch(partition);
            self.start_consumer(partition, true);
        }
        for (index, (name, bumps)) in NAMES.into_iter().chain([NAMES[1]]).enumerate() {
            self.schedule.after(ms(1), Event::TransactorTurn(index));
            self.transactors.push(Client {
                name,
                bumps,
                producer: Transactor::new(name),
                sequences: BTreeMap::new(),
                number: 0,
                steps: VecDeque::new(),
                asked: None,
                has_stray: false,
                paused_until: self.schedule.now,
                is_running: index < NAMES.len(),
            });
            self.transactors[index].restart();
        }
    }

    /// One producer pauses, perhaps beyond its transaction's timeout, or starts afresh.
    pub fn disturb_transactor(&mut self) {
        let random = &mut self.schedule.random;
        let Some(index) = random.choice(0..self.transactors.len()) else { return };
        let client = &mut self.transactors[index];
        if client.is_running && random.bool() {
            client.paused_until = self.schedule.now + ms(random.u64(..2 * TIMEOUT_MS));
        } else {
            client.is_running = true;
            client.restart();
        }
    }

    fn plan_transaction(&mut self, index: usize) {
        let (number, Client { name, bumps, .. }) = (self.next_token(), &self.transactors[index]);
        let (name, bumps, topic) = (*name, *bumps, self.metadata().topic_ids[LEDGER]);
        let random = &mut self.schedule.random;
        let partitions =
            Vec::from_iter((0..random.u8(2..=4)).map(|_| PartitionId { topic, index: random.i32(0..PARTITIONS) }));
        let (commit, looks) = (random.u8(..4) > 0, random.u8(..4) == 0);
        self.history.transactions.observe_begin(number, name, partitions.len());
        let add = (!bumps).then(|| Step::Add([&partitions[..], &[self.home_of(name)]].concat()));
        let writes = partitions.into_iter().zip(0..).map(|(id, batch)| Step::Write(id, Label { number, batch }));
        let rest = [Some(Step::Stage), looks.then_some(Step::Look { stable: false }), Some(Step::End { commit })];
        let client = &mut self.transactors[index];
        (client.number, client.steps) =
            (number, add.into_iter().chain(writes).chain(rest.into_iter().flatten()).collect());
    }

    pub fn run_transactor(&mut self, index: usize) {
        let (now, pause) = (self.schedule.now, ms(self.schedule.random.u64(1..50)));
        self.schedule.after(pause, Event::TransactorTurn(index));
        let Client { is_running, paused_until, asked, .. } = &self.transactors[index];
        let is_waiting = asked.as_ref().is_some_and(|it| now < it.until && !self.is_reset(it.route));
        let is_informed =
            self.machines.iter().filter_map(|it| it.running()).any(|it| it.metadata.topic_named(LEDGER).is_some());
        if !is_running || now < *paused_until || is_waiting || !is_informed {
            return;
        }
        let client = &mut self.transactors[index];
        if client.asked.take().is_some() {
            client.has_stray = true;
            // So that the write that it gave up on can arrive after the marker.
            if matches!(client.steps[0], Step::Write(..) | Step::Stage) && self.schedule.chance(0.3) {
                client.abort();
            }
        }
        if client.steps.is_empty() && client.has_stray && !client.bumps {
            client.restart();
        } else if client.steps.is_empty() {
            self.plan_transaction(index);
        }
        let token = self.next_token();
        let (partition, input) = self.next_request(index, token);
        let Some(route) = self.route(partition) else { return };
        let client = &mut self.transactors[index];
        if client.steps[0] == (Step::End { commit: true }) {
            self.history.transactions.observe_commit_request(client.number);
        }
        let floor = self.history.transactions.last_committed(client.name);
        client.asked = Some(Asked { token, until: now + ms(400), route, partition, floor });
        let delay = self.client_delay();
        self.schedule.after(delay, Event::Broker(route.life, Input::Shard(route.shard, input)));
    }

    pub fn coordinator_of(&self, name: &str) -> PartitionId {
        home_of(self.metadata(), TRANSACTIONS_TOPIC, name).expect("the topic exists")
    }

    fn next_request(&self, index: usize, token: u64) -> (PartitionId, ShardInput) {
        let &Client { name, bumps, number, ref producer, ref sequences, ref steps, .. } = &self.transactors[index];
        let (group, id) = (self.home_of(name), self.coordinator_of(name));
        let (partition, request): (_, Request) = match &steps[0] {
            &Step::Write(partition, label) => {
                let mut builder = BatchBuilder::new();
                builder.set_transactional();
                builder.push(label.timestamp(), None, None, &[]);
                let Transactor { producer_id, producer_epoch, .. } = *producer;
                let base_sequence = sequences.get(&partition).copied().unwrap_or(0);
                let batch = builder.finish(Compression::None, Origin { producer_id, producer_epoch, base_sequence });
                let writer = Writer::Transactional { id: name.into(), add: bumps };
                return (partition, ShardInput::Produce { token, partition, batch, writer });
            }
            Step::Init => {
                let (producer, transaction_timeout_ms) = (Transactor::new(name), TIMEOUT_MS as i32);
                (id, txn::Request::Init(InitTransactionsRequest { producer, transaction_timeout_ms }).into())
            }
            Step::Add(partitions) => {
                let named = |&id: &PartitionId| txn::Partition {
                    topic: if id == group { OFFSETS_TOPIC } else { LEDGER }.into(),
                    id,
                };
                (id, txn::Request::Add(producer.clone(), partitions.iter().map(named).collect()).into())
            }
            Step::Stage => {
                let topics = offsets(LEDGER, &[0], number);
                let request = TxnOffsetCommitRequest { producer: producer.clone(), member: outsider(name), topics };
                (group, group::Request::Stage { request, adds: bumps }.into())
            }
            &Step::Look { stable } => (group, look(name, stable).into()),
            &Step::End { commit } => {
                let request = EndTransactionRequest { producer: producer.clone(), commit };
                (id, txn::Request::End { request, bumps }.into())
            }
        };
        (partition, ShardInput::Coordinate { token, partition, request })
    }

    pub fn transactor_awaiting(&self, token: u64) -> Option<usize> {
        self.transactors.iter().position(|client| client.asked.as_ref().is_some_and(|asked| asked.token == token))
    }

    /// A write has no response.
    pub fn answer_transactor(&mut self, index: usize, answer: Result<Option<Response>, Refusal>) {
        let name = self.transactors[index].name;
        let has_twin = self.transactors.iter().filter(|it| it.name == name && it.is_running).count() > 1;
        let (client, ledger) = (&mut self.transactors[index], &mut self.history.transactions);
        let Asked { route, partition, floor, .. } = client.asked.take().expect("it has asked");
        let response = match answer.and_then(first_refusal) {
            Ok(response) => response,
            Err(refusal) if refusal.code.is_retriable() => return client.has_stray = true,
            Err(Refusal { code, message }) => {
                assert!(ENDINGS.contains(&code), "{name}: {:?} was refused for good: {message}", client.steps[0]);
                client.has_stray = true;
                match client.steps[0] {
                    Step::Write(..) | Step::Stage => return client.abort(),
                    Step::End { commit: true } if code == ErrorCode::INVALID_PRODUCER_EPOCH => {
                        ledger.settle(client.number, false, "its commit was refused");
                        return client.abort();
                    }
                    _ => client.is_running = !has_twin,
                }
                ledger.fenced += 1;
                return client.restart();
            }
        };
        let renamed = match (client.steps.pop_front().expect("it has asked"), response) {
            (Step::Write(partition, _), _) => return *client.sequences.entry(partition).or_default() += 1,
            (Step::Look { stable }, Some(response)) => {
                let is_current = stable && !self.history.logs.is_superseded(partition, route.leader_epoch);
                return ledger.observe_offset(name, offset_in(&response), floor.filter(|_| is_current));
            }
            (Step::Init, Some(Response::InitTransactions(it))) => (it.producer_id, it.producer_epoch),
            (Step::End { commit }, Some(Response::EndTransaction(it))) => {
                ledger.settle(client.number, commit, "its producer was told so");
                (it.producer_id, it.producer_epoch)
            }
            _ => return,
        };
        if renamed != (client.producer.producer_id, client.producer.producer_epoch) {
            (client.producer.producer_id, client.producer.producer_epoch) = renamed;
            (client.sequences, client.has_stray) = (BTreeMap::new(), false);
        }
    }
}

pub fn look(name: &str, require_stable: bool) -> group::Request {
    group::Request::Fetch(OffsetFetchRequest {
        group: name.into(),
        topics: Vec::new(),
        all_topics: true,
        require_stable,
    })
}

/// The number of the transaction that committed it.
pub fn offset_in(response: &Response) -> Option<u64> {
    let Response::OffsetFetch(response) = response else { panic!("{response:?} answers no fetch of offsets") };
    response.topics.first().map(|topic| topic.partitions[0].offset.0 as u64)
}

/// An offset commit can fail by partition.
fn first_refusal(response: Option<Response>) -> Result<Option<Response>, Refusal> {
    match &response {
        Some(Response::TxnOffsetCommit(it)) if !it.topics[0].partitions[0].code.is_ok() => {
            Err(it.topics[0].partitions[0].code.because("the offset was refused"))
        }
        _ => Ok(response),
    }
}
