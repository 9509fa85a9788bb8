//! The producer's decisions, with no sockets and no clock.

use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_wire::batch::{self, BatchHeader, Records};
use millrace_wire::client::{Acks, ProduceResponse, ProduceResult};
use millrace_wire::*;

use super::dispatch::{BUSY_PATIENCE, Lanes, plan};
use super::lane::{Answer, Attempt, Lane};
use super::queues::{Blocked, Queues};
use super::{Delivery, Partitioner, ProducerConfig, Record, link, partition_for_key};
use crate::{Error, SendError};

const TOPIC: TopicId = TopicId(1);
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
struct Sent {
    partition: PartitionId,
    attempt: Attempt,
    header: BatchHeader,
    bytes: Bytes,
}

struct Rig {
    queues: Queues,
    lanes: Lanes,
    members: Vec<PartitionId>,
    identity: ProducerId,
    now: Instant,
}

impl Rig {
    fn new(partitions: i32, config: ProducerConfig) -> Self {
        let config = ProducerConfig { delivery_timeout: TIMEOUT, ..config }.checked().unwrap();
        let members: Vec<_> = (0..partitions).map(|index| PartitionId { topic: TOPIC, index }).collect();
        let lanes = members.iter().map(|id| (*id, Lane::new(&config))).collect();
        let mut rig =
            Self { queues: Queues::new(config, 0, None), lanes, members, identity: ProducerId(7), now: Instant::now() };
        rig.set_offline(None);
        rig
    }

    /// One partition, a batch for each record, and the first record acknowledged at offset 0.
    fn established(acks: Acks) -> Self {
        let mut rig = Self::new(1, ProducerConfig { acks, batch_bytes: 1, ..Default::default() });
        let (_, sent) = rig.send(1);
        rig.answer(&sent[0], Answer::Stored(Offset(0)));
        rig
    }

    fn set_offline(&mut self, offline: Option<i32>) {
        let leader = |index| if Some(index) == offline { BrokerId::NONE } else { BrokerId(0) };
        let state = |index| PartitionState { index, leader: leader(index), ..Default::default() };
        let partitions = (0..self.members.len() as i32).map(state).collect();
        self.queues.update_topic(&TopicState { name: "t".into(), id: TOPIC, partitions, ..Default::default() });
    }

    fn push(&mut self, record: Record<'_>) -> Result<Delivery, Blocked> {
        self.queues.push(&record, 0, || self.now).map(|(delivery, _)| delivery)
    }

    fn request(&mut self, in_flight: usize) -> Vec<Sent> {
        let identity = Some((self.identity, ProducerEpoch(0)));
        let plan = plan(&mut self.members, in_flight, &mut self.lanes, &mut self.queues, identity, self.now);
        let send = |(partition, unsent)| {
            let (attempt, bytes) = self.lanes.get_mut(&partition).unwrap().attempt(unsent);
            Sent {
                partition,
                attempt,
                header: batch::validate(&mut bytes.to_vec(), batch::Rules::default()).unwrap(),
                bytes,
            }
        };
        plan.batches.into_iter().map(send).collect()
    }

    fn drain(&mut self) -> Vec<Sent> {
        std::iter::from_fn(|| Some(self.request(0)).filter(|sent| !sent.is_empty())).flatten().collect()
    }

    fn send(&mut self, records: usize) -> (Vec<Delivery>, Vec<Sent>) {
        ((0..records).map(|_| self.push(Record::to("t")).unwrap()).collect(), self.drain())
    }

    fn answer(&mut self, sent: &Sent, answer: Answer) {
        let mut outcomes = Vec::new();
        self.lanes.get_mut(&sent.partition).unwrap().handle_answer(sent.attempt, answer, self.now, &mut outcomes);
        outcomes.into_iter().for_each(|outcome| self.queues.settle(outcome));
    }

    fn elapse(&mut self, time: Duration) {
        self.now += time;
        let mut outcomes = Vec::new();
        for lane in self.lanes.values_mut() {
            lane.handle_tick(self.now, |_| Error::TimedOut(String::new()), &mut outcomes);
        }
        outcomes.into_iter().for_each(|outcome| self.queues.settle(outcome));
    }

    fn elect(&mut self, epoch: i32) {
        self.lanes.values_mut().for_each(|lane| lane.handle_leader(LeaderEpoch(epoch), BrokerId(epoch)));
    }
}

fn refused(code: ErrorCode) -> Answer {
    Answer::Failed { cause: code.because("").into(), maybe_written: false }
}

fn lost() -> Answer {
    Answer::Failed { cause: Error::Connection(String::new()), maybe_written: true }
}

/// The producer epoch and sequence of each.
fn numbers(sent: &[Sent]) -> Vec<(i16, i32)> {
    sent.iter().map(|sent| (sent.header.producer_epoch.0, sent.header.base_sequence)).collect()
}

fn fate(delivery: &Delivery) -> String {
    match delivery.outcome() {
        None => "pending".into(),
        Some(Ok(delivered)) => delivered.offset.to_string(),
        Some(Err(SendError::NotWritten(_))) => "not written".into(),
        Some(Err(SendError::Unknown(_))) => "unknown".into(),
    }
}

#[test]
fn the_first_batch_goes_alone_and_then_five_at_a_time() {
    let mut rig = Rig::new(1, ProducerConfig { batch_bytes: 1, ..Default::default() });
    let (_, first) = rig.send(8);
    assert_eq!(numbers(&first), [(0, 0)]);
    rig.answer(&first[0], Answer::Stored(Offset(0)));
    let five = rig.drain();
    assert_eq!(numbers(&five), [(0, 1), (0, 2), (0, 3), (0, 4), (0, 5)]);
    rig.answer(&five[1], Answer::Stored(Offset(2)));
    assert_eq!(numbers(&rig.drain()), [], "a sixth would make the broker forget the oldest");
    rig.answer(&five[0], Answer::Stored(Offset(1)));
    assert_eq!(numbers(&rig.drain()), [(0, 6), (0, 7)]);
}

#[test]
fn a_new_leader_gets_what_was_in_flight_at_once_and_unchanged() {
    let mut rig = Rig::established(Acks::All);
    let (deliveries, old) = rig.send(3);
    rig.answer(&old[0], lost());
    rig.elect(2);
    let new = rig.drain();
    assert!(new.iter().map(|sent| &sent.bytes).eq(old.iter().map(|sent| &sent.bytes)));
    rig.elect(1);
    rig.answer(&old[1], refused(ErrorCode::INVALID_RECORD));
    assert_eq!((rig.drain().len(), fate(&deliveries[1]).as_str()), (0, "pending"), "old news changes nothing");
}

#[test]
fn a_refusal_is_retried_within_a_millisecond_by_the_oldest_batch_alone() {
    let mut rig = Rig::established(Acks::All);
    let (_, sent) = rig.send(3);
    rig.answer(&sent[0], refused(ErrorCode::NOT_ENOUGH_REPLICAS));
    sent[1..].iter().for_each(|sent| rig.answer(sent, refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)));
    assert_eq!(numbers(&rig.drain()), []);
    rig.elapse(Duration::from_millis(1));
    let probe = rig.drain();
    assert_eq!(numbers(&probe), [(0, 1)]);
    rig.answer(&probe[0], Answer::Stored(Offset(1)));
    assert_eq!(numbers(&rig.drain()), [(0, 2), (0, 3)]);
}

#[test]
fn a_timeout_says_not_written_only_if_every_attempt_was_refused() {
    let mut rig = Rig::established(Acks::All);
    let (deliveries, sent) = rig.send(3);
    rig.answer(&sent[0], refused(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    rig.answer(&sent[1], lost());
    rig.elapse(TIMEOUT);
    assert_eq!(deliveries.iter().map(fate).collect::<Vec<_>>(), ["not written", "unknown", "unknown"]);
    assert_eq!(numbers(&rig.send(1).1), [(1, 0)]);
}

#[test]
fn batches_behind_one_that_failed_for_good_begin_a_new_epoch_unless_they_are_in_doubt() {
    let mut rig = Rig::established(Acks::All);
    let (deliveries, sent) = rig.send(3);
    rig.answer(&sent[0], refused(ErrorCode::MESSAGE_TOO_LARGE));
    rig.answer(&sent[1], refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    rig.answer(&sent[2], lost());
    rig.elapse(Duration::from_millis(50));
    let probe = rig.drain();
    assert_eq!(numbers(&probe), [(0, 2)]);
    rig.answer(&probe[0], refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    rig.elapse(Duration::from_millis(50));
    let renumbered = rig.drain();
    assert_eq!(numbers(&renumbered), [(1, 0)]);
    rig.answer(&renumbered[0], Answer::Stored(Offset(1)));
    assert_eq!(deliveries.iter().map(fate).collect::<Vec<_>>(), ["not written", "1", "unknown"]);
}

#[test]
fn records_lost_with_a_leader_under_acks_1_do_not_stop_the_ones_in_flight() {
    let mut rig = Rig::established(Acks::Leader);
    rig.send(1);
    rig.elect(1);
    let resent = rig.drain();
    rig.answer(&resent[0], refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    rig.elapse(Duration::from_millis(1));
    assert_eq!(numbers(&rig.drain()), [(1, 0)]);
}

#[test]
fn a_used_up_epoch_waits_for_a_new_producer_id() {
    let mut rig = Rig::established(Acks::All);
    for _ in 0..=i16::MAX {
        let (_, sent) = rig.send(1);
        rig.answer(&sent[0], refused(ErrorCode::INVALID_RECORD));
    }
    assert!(rig.send(1).1.is_empty());
    rig.identity = ProducerId(8);
    let sent = rig.drain();
    assert_eq!((sent[0].header.producer_id, numbers(&sent)), (ProducerId(8), vec![(0, 0)]));
}

#[test]
fn results_are_matched_by_partition_and_not_by_position() {
    let mut rig = Rig::new(3, ProducerConfig { batch_bytes: 1, ..Default::default() });
    let (deliveries, sent) = rig.send(3);
    let result = |index, offset| ProduceResult {
        partition: PartitionId { topic: TOPIC, index },
        base_offset: Offset(offset),
        ..Default::default()
    };
    let response = ProduceResponse { partitions: vec![result(2, 20), result(0, 5)], throttle_ms: 0 };
    let attempts: Vec<_> = sent.iter().map(|sent| (sent.partition, sent.attempt)).collect();
    let mut answers = Vec::new();
    link::interpret(&attempts, Ok(Some((response.into(), Bytes::new()))), &mut answers);
    sent.iter().zip(answers).for_each(|(sent, (.., answer))| rig.answer(sent, answer));
    assert_eq!(deliveries.iter().map(fate).collect::<Vec<_>>(), ["5", "pending", "20"]);
}

#[test]
fn batches_linger_and_grow_while_their_shard_is_busy() {
    let linger = Duration::from_millis(5);
    let mut rig = Rig::new(2, ProducerConfig { linger, ..Default::default() });
    rig.push(Record::to("t").partition(0)).unwrap();
    assert!(rig.request(0).is_empty());
    rig.elapse(linger);
    assert!(rig.request(2).is_empty());
    rig.push(Record::to("t").partition(0)).unwrap();
    rig.elapse(BUSY_PATIENCE);
    rig.push(Record::to("t").partition(1)).unwrap();
    assert_eq!(rig.request(2).iter().map(|sent| sent.header.record_count).collect::<Vec<_>>(), [2, 1]);
}

#[test]
fn memory_is_bounded_and_comes_back_with_each_outcome() {
    let mut rig = Rig::new(1, ProducerConfig { memory_bytes: 2000, linger: TIMEOUT / 2, ..Default::default() });
    let record = Record::to("t").value(&[0; 800]);
    let deliveries = [rig.push(record).unwrap(), rig.push(record).unwrap()];
    assert_eq!(rig.push(record).unwrap_err(), Blocked::Memory);
    assert!(matches!(rig.push(record.value(&[0; 2000])), Err(Blocked::ForGood(_))));
    let sent = rig.drain();
    rig.answer(&sent[0], Answer::Stored(Offset(10)));
    assert_eq!((deliveries.each_ref().map(fate), rig.queues.used_bytes()), (["10".into(), "11".into()], 0));
}

#[test]
fn each_partitioner_places_records_as_it_says() {
    let place = |partitioner, offline, record: Record<'_>| {
        let mut rig = Rig::new(3, ProducerConfig { partitioner, batch_bytes: 350, ..Default::default() });
        rig.set_offline(offline);
        [(); 6].map(|()| rig.push(record.value(&[0; 100])).unwrap().partition())
    };
    let (plain, custom) = (Record::to("t"), Partitioner::custom(|_, partitions| partitions as i32 - 1));
    assert_eq!(place(Partitioner::ByBatch, None, plain), [0, 0, 1, 1, 2, 2]);
    assert_eq!(place(Partitioner::ByBatch, Some(1), plain), [0, 0, 2, 2, 0, 0]);
    assert_eq!(place(Partitioner::ByRecord, None, plain), [1, 2, 0, 1, 2, 0]);
    assert_eq!(place(Partitioner::ByRecord, Some(1), plain), [2, 0, 2, 0, 2, 0]);
    assert_eq!(place(Partitioner::ByRecord, None, plain.key("k")), [partition_for_key(b"k", 3); 6]);
    assert_eq!(place(custom.clone(), None, plain.key("k")), [2; 6]);
    assert_eq!(place(custom, Some(1), plain.partition(1)), [1; 6]);
}

/// A partition's leader, as far as sequences go.
#[derive(Default)]
struct Log {
    values: Vec<Bytes>,
    batches: Vec<(BatchHeader, Offset)>,
}

impl Log {
    fn append(&mut self, Sent { header, bytes, .. }: &Sent) -> Answer {
        let number = |header: &BatchHeader| (header.producer_epoch, header.base_sequence);
        let last = self.batches.last().map(|(last, _)| last);
        let expected =
            last.filter(|last| last.producer_epoch == header.producer_epoch).map_or(0, |last| last.last_sequence() + 1);
        if last.is_some_and(|last| last.producer_epoch > header.producer_epoch) {
            return refused(ErrorCode::INVALID_PRODUCER_EPOCH);
        } else if let Some((_, offset)) =
            self.batches.iter().rev().take(5).find(|(old, _)| number(old) == number(header))
        {
            return Answer::Stored(*offset);
        } else if header.base_sequence != expected {
            return refused(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER);
        }
        let offset = Offset(self.values.len() as i64);
        self.batches.push((*header, offset));
        self.values.extend(Records::new(bytes).unwrap().map(|record| record.unwrap().value.unwrap()));
        Answer::Stored(offset)
    }
}

#[test]
fn whatever_is_delayed_lost_or_refused_every_outcome_is_true_and_the_log_is_in_order() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut rig = Rig::new(1, ProducerConfig { batch_bytes: 120, ..Default::default() });
        let (mut log, mut deliveries) = (Log::default(), Vec::new());
        // Requests on their way, each with whether the producer still listens for it, and answers on theirs.
        let (mut requests, mut answers) = (Vec::<(Sent, bool)>::new(), Vec::<(Sent, Answer)>::new());
        for step in 0..3000 {
            let calm = step >= 600;
            let pick = |random: &mut fastrand::Rng, count: usize| {
                if calm || random.u8(..4) > 0 { 0 } else { random.usize(..count) }
            };
            match random.u8(if calm { 0..70 } else { 0..100 }) {
                0..30 if !requests.is_empty() => {
                    let (sent, heard) = requests.remove(pick(&mut random, requests.len()));
                    let answer = log.append(&sent);
                    answers.extend(heard.then_some((sent, answer)));
                }
                30..60 if !answers.is_empty() => {
                    let (sent, answer) = answers.remove(pick(&mut random, answers.len()));
                    rig.answer(&sent, answer);
                }
                60..70 => rig.elapse(Duration::from_millis(if calm { 50 } else { random.u64(..800) })),
                70..90 => deliveries.push(rig.push(Record::to("t").value(&deliveries.len().to_be_bytes())).unwrap()),
                90..94 => requests.iter_mut().filter(|(_, heard)| *heard).for_each(|(sent, heard)| {
                    *heard = false;
                    answers.push((sent.clone(), lost()));
                }),
                94..98 if requests.first().is_some_and(|(_, heard)| *heard) => {
                    let code = [ErrorCode::NOT_ENOUGH_REPLICAS, ErrorCode::MESSAGE_TOO_LARGE][random.usize(..2)];
                    answers.push((requests.remove(0).0, refused(code)));
                }
                98.. => rig.elect(step),
                _ => {}
            }
            requests.extend(rig.drain().into_iter().map(|sent| (sent, true)));
        }
        assert!(log.values.len() > 20 && log.values.is_sorted_by(|a, b| a < b), "seed {seed}");
        for (number, delivery) in deliveries.iter().enumerate() {
            let stored = log.values.iter().position(|value| value[..] == number.to_be_bytes());
            match delivery.outcome().unwrap_or_else(|| panic!("seed {seed}: record {number} has no outcome")) {
                Ok(delivered) => assert_eq!(stored, Some(delivered.offset.0 as usize), "seed {seed}"),
                Err(SendError::NotWritten(_)) => assert_eq!(stored, None, "seed {seed}"),
                Err(SendError::Unknown(_)) => {}
            }
        }
    }
}
