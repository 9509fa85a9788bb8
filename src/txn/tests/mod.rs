//! A coordinator on virtual time, with a list of batches for its log.

mod failover;
mod requests;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_wire::client::Response;
use millrace_wire::{CoordinatorEpoch, ProducerEpoch, ProducerId, TopicId};

use super::*;
use crate::config::{Config, TransactionSettings};
use crate::coordination::{Answer, Now, Token};
use crate::replication::Ending;

const ID: &str = "payments";
const TIMEOUT_MS: u64 = 10_000;
const EXPIRATION_MS: u64 = 600_000;
const BATCH_BYTES: usize = 8192;

struct Desk {
    coordinator: Coordinator,
    epoch: CoordinatorEpoch,
    now: Now,
    /// Each has 10,000 partitions.
    topics: BTreeMap<String, TopicId>,
    log: Vec<Bytes>,
    /// While it is set, no batch is committed.
    is_slow: bool,
    /// While it is set, markers stay in `unwritten`.
    holds_markers: bool,
    unwritten: Vec<(Rc<str>, Ending)>,
    written: Vec<Ending>,
    has_producer_ids: bool,
    producer_ids: i64,
    answers: BTreeMap<Token, Answer>,
    tokens: Token,
}

fn coordinator(epoch: CoordinatorEpoch) -> Coordinator {
    let (id_expiration, expiration_check_interval) = (Duration::from_millis(EXPIRATION_MS), Duration::from_secs(60));
    let settings = TransactionSettings { id_expiration, expiration_check_interval, ..Config::default().transactions };
    Coordinator::new(settings, BATCH_BYTES, epoch)
}

impl Desk {
    fn new() -> Self {
        let mut desk = Self {
            coordinator: coordinator(CoordinatorEpoch(0)),
            epoch: CoordinatorEpoch(0),
            now: Now { instant: Instant::now(), unix_ms: 1_700_000_000_000 },
            topics: [("a".into(), TopicId(1)), ("b".into(), TopicId(2))].into(),
            log: Vec::new(),
            is_slow: false,
            holds_markers: false,
            unwritten: Vec::new(),
            written: Vec::new(),
            has_producer_ids: true,
            producer_ids: 100,
            answers: BTreeMap::new(),
            tokens: 0,
        };
        desk.fail_over();
        desk
    }

    /// A new coordinator replays what was committed.
    fn fail_over(&mut self) {
        self.epoch = self.epoch.next();
        self.coordinator = coordinator(self.epoch);
        self.unwritten.clear();
        self.log.iter().for_each(|batch| self.coordinator.replay(batch.clone(), self.now).unwrap());
        self.coordinator.start(self.now);
        self.settle();
    }

    fn settle(&mut self) {
        let topics = |name: &str| self.topics.get(name).map(|&id| (id, 10_000));
        loop {
            self.unwritten.extend(self.coordinator.poll_markers(&topics, self.now));
            if self.coordinator.wants_producer_id() {
                self.producer_ids += 1;
                let id = self.has_producer_ids.then_some(ProducerId(self.producer_ids));
                self.coordinator.handle_producer_id(id, &topics, self.now);
            } else if let Some((id, ending)) = self.unwritten.pop_if(|_| !self.holds_markers) {
                self.written.push(ending);
                self.coordinator.handle_marked(&id, ending.partition, &topics, self.now);
            } else if !self.is_slow && self.coordinator.has_batch() {
                let batch = self.coordinator.poll_batch().unwrap();
                assert!(batch.len() <= BATCH_BYTES);
                self.log.push(batch.freeze());
                self.coordinator.handle_committed();
            } else {
                break;
            }
        }
        while let Some((token, answer)) = self.coordinator.poll_answer() {
            assert!(self.answers.insert(token, answer).is_none(), "a request was answered twice");
        }
    }

    /// Wakes the coordinator only when it asks for it.
    fn pass(&mut self, millis: u64) {
        let (start, end) = (self.now, self.now.instant + Duration::from_millis(millis));
        let at =
            |instant: Instant| Now { instant, unix_ms: start.unix_ms + (instant - start.instant).as_millis() as i64 };
        while let Some(due) = self.coordinator.next_deadline().filter(|&due| due <= end) {
            self.now = at(due);
            self.coordinator.handle_time(self.now);
            assert!(self.coordinator.next_deadline() > Some(due), "the timer would spin");
            self.settle();
        }
        self.now = at(end);
    }

    fn send(&mut self, request: Request) -> Token {
        self.tokens += 1;
        let topics = |name: &str| self.topics.get(name).map(|&id| (id, 10_000));
        self.coordinator.handle_request(self.tokens, request, &topics, self.now);
        self.settle();
        self.tokens
    }

    /// None while it waits.
    fn answer(&mut self, token: Token) -> Option<Result<Response, ErrorCode>> {
        self.settle();
        self.answers.remove(&token).map(|answer| answer.map_err(|refusal| refusal.code))
    }

    #[track_caller]
    fn call(&mut self, request: Request) -> Result<Response, ErrorCode> {
        let token = self.send(request);
        self.answer(token).expect("the request is unanswered")
    }

    /// The code of a request that must leave everything as it was.
    #[track_caller]
    fn refusal(&mut self, request: Request) -> ErrorCode {
        let look = |desk: &mut Self| (desk.call(Request::Describe(ID.into())), desk.log.len(), desk.written.len());
        let (before, code) = (look(self), self.call(request).unwrap_err());
        assert_eq!(look(self), before);
        code
    }

    /// Who the producer is afterwards.
    #[track_caller]
    fn renew(&mut self, request: Request) -> Transactor {
        let transactional_id = request.id().to_owned();
        match self.call(request).unwrap() {
            Response::InitTransactions(InitTransactionsResponse { producer_id, producer_epoch })
            | Response::EndTransaction(EndTransactionResponse { producer_id, producer_epoch }) => {
                Transactor { transactional_id, producer_id, producer_epoch }
            }
            other => panic!("{other:?}"),
        }
    }

    /// A new producer, with a transaction open on a-0 and b-0.
    #[track_caller]
    fn begin(&mut self) -> Transactor {
        let producer = self.renew(init(&Transactor::new(ID)));
        self.call(Request::Add(producer.clone(), vec![partition("a", 0), partition("b", 0)])).unwrap();
        producer
    }

    #[track_caller]
    fn describe(&mut self) -> TransactionDescription {
        DescribeTransactionsResponse::try_from(self.call(Request::Describe(ID.into())).unwrap())
            .unwrap()
            .transactions
            .remove(0)
    }

    /// Those written since the last call, as (topic id, commit, producer epoch).
    fn markers(&mut self) -> Vec<(u128, bool, i16)> {
        self.settle();
        let brief = |it: Ending| (it.partition.topic.0, it.marker.committed, it.marker.producer_epoch.0);
        let mut markers: Vec<_> = self.written.drain(..).map(brief).collect();
        markers.sort_unstable();
        markers
    }
}

fn partition(topic: &str, index: i32) -> Partition {
    Partition { topic: topic.into(), id: PartitionId { topic: TopicId(if topic == "a" { 1 } else { 2 }), index } }
}

fn in_epoch(producer: &Transactor, epoch: i16) -> Transactor {
    Transactor { producer_epoch: ProducerEpoch(epoch), ..producer.clone() }
}

fn init(producer: &Transactor) -> Request {
    Request::Init(InitTransactionsRequest { producer: producer.clone(), transaction_timeout_ms: TIMEOUT_MS as i32 })
}

fn add(producer: &Transactor) -> Request {
    Request::Add(producer.clone(), vec![partition("a", 0)])
}

fn verify(producer: &Transactor) -> Request {
    Request::Verify(producer.clone(), partition("a", 0))
}

fn end(producer: &Transactor, commit: bool) -> Request {
    Request::End { request: EndTransactionRequest { producer: producer.clone(), commit }, bumps: true }
}

/// By a client that keeps its epoch.
fn old_end(producer: &Transactor, commit: bool) -> Request {
    Request::End { request: EndTransactionRequest { producer: producer.clone(), commit }, bumps: false }
}
