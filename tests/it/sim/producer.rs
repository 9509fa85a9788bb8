//! An idempotent acks=all producer for one partition. It pipelines, and after any failure resends in order.
//! Now and then it begins a new producer epoch, or takes a new id.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use millrace::broker::link::{ControlReply, ControlRequest};
use millrace::replication::{ProduceError, Writer};
use millrace_wire::batch::{BatchBuilder, BatchHeader, Compression, Origin};
use millrace_wire::{ErrorCode, Offset, PartitionId, ProducerEpoch, ProducerId, TopicId, TopicState};

use super::events::{Event, Input, Lane, ShardInput, ms};
use super::network::Route;
use super::world::World;

pub const RECORDS_PER_BATCH: i32 = 2;
/// As many as a log remembers of one producer.
const WINDOW: usize = 5;
const MAX_BATCHES: i64 = 1_000_000;
/// The quorum hands out none this high.
const SPARE_IDS: i64 = 1 << 40;

/// A connection to what was the leader when it was made.
struct Connection {
    lane: Lane,
    route: Route,
    /// Each request's token, and its batch's number.
    unanswered: BTreeMap<u64, i32>,
    next_to_send: i32,
    heard_at: Instant,
}

pub struct Producer {
    pub index: usize,
    id: ProducerId,
    pub partition: PartitionId,
    epoch: ProducerEpoch,
    /// The number of that epoch's first batch.
    epoch_start: i32,
    pub stopped: bool,
    /// Where each batch is said to be, by number, up to the first that is not acknowledged.
    pub acknowledged: Vec<Offset>,
    /// When the last acknowledgement came, and the longest time between two.
    acknowledged_at: Instant,
    pub longest_gap: Duration,
    /// The batches after those.
    window: VecDeque<Option<Offset>>,
    connection: Option<Connection>,
}

impl Producer {
    fn is_drained(&self) -> bool {
        self.window.is_empty()
    }

    fn batch(&self, number: i32) -> BytesMut {
        let mut builder = BatchBuilder::new();
        let timestamp = self.index as i64 * MAX_BATCHES + i64::from(number);
        (0..RECORDS_PER_BATCH).for_each(|record| builder.push(timestamp, None, Some(&record.to_be_bytes()), &[]));
        let base_sequence = (number - self.epoch_start) * RECORDS_PER_BATCH;
        builder.finish(Compression::None, Origin { producer_id: self.id, producer_epoch: self.epoch, base_sequence })
    }
}

/// The producer's index and the batch's number. They are in its timestamp, so that no check relies on ids or sequences.
pub fn label_of(header: &BatchHeader) -> (usize, i32) {
    ((header.base_timestamp / MAX_BATCHES) as usize, (header.base_timestamp % MAX_BATCHES) as i32)
}

impl World {
    /// Stops the producers, and waits for what they have in flight.
    pub fn drain(&mut self) {
        self.producers.iter_mut().for_each(|producer| producer.stopped = true);
        self.run_until("every batch is acknowledged", |world| {
            world.producers.iter().all(|producer| producer.is_drained() || !world.has_topic(producer))
        });
    }

    /// Starts one producer for each partition of the topic.
    pub fn produce_to(&mut self, topic: TopicId) {
        for index in 0..self.metadata().topics[&topic].partitions.len() as i32 {
            let broker = self.schedule.random.usize(..self.machines.len());
            let Ok(ControlReply::ProducerId(id)) = self.ask(broker, ControlRequest::NewProducerId) else {
                panic!("broker {broker} gave no producer id")
            };
            self.start_producer(id, PartitionId { topic, index });
        }
    }

    /// Starts producers for a topic that has none yet.
    pub fn adopt(&mut self, topic: &TopicState) {
        if self.producers.iter().all(|producer| producer.partition.topic != topic.id) {
            for state in &topic.partitions {
                let id = self.spare_id();
                self.start_producer(id, PartitionId { topic: topic.id, index: state.index });
            }
        }
    }

    /// For when the quorum may be out of reach.
    fn spare_id(&mut self) -> ProducerId {
        ProducerId(SPARE_IDS + self.next_token() as i64)
    }

    fn start_producer(&mut self, id: ProducerId, partition: PartitionId) {
        self.schedule.after(ms(1), Event::ProducerTurn(self.producers.len()));
        self.producers.push(Producer {
            index: self.producers.len(),
            id,
            partition,
            epoch: ProducerEpoch(0),
            epoch_start: 0,
            stopped: false,
            acknowledged: Vec::new(),
            acknowledged_at: self.schedule.now,
            longest_gap: Duration::ZERO,
            window: VecDeque::new(),
            connection: None,
        });
    }

    pub fn has_topic(&self, producer: &Producer) -> bool {
        self.metadata().topics.contains_key(&producer.partition.topic)
    }

    pub fn acknowledged(&self) -> usize {
        self.producers.iter().map(|producer| producer.acknowledged.len()).sum()
    }

    pub fn run_producer(&mut self, index: usize) {
        let (now, pause) = (self.schedule.now, ms(self.schedule.random.u64(1..self.producer_pause_ms)));
        self.schedule.after(pause, Event::ProducerTurn(index));
        let fresh = self.route(self.producers[index].partition);
        let is_reset = self.producers[index].connection.as_ref().is_some_and(|it| self.is_reset(it.route));
        let (spare_id, lane) = (self.spare_id(), Lane::Connection(self.next_token()));
        let producer = &mut self.producers[index];
        let next_to_send = producer.acknowledged.len() as i32;
        if producer.is_drained() && next_to_send > 0 && self.schedule.chance(0.1) {
            let choices = [(producer.id, producer.epoch.next()), (spare_id, ProducerEpoch(0))];
            (producer.id, producer.epoch) = self.schedule.random.choice(choices).unwrap();
            (producer.epoch_start, producer.connection) = (next_to_send, None);
        }
        let wanted = if producer.stopped { 0 } else { self.schedule.random.usize(1..=2) };
        producer.window.resize((producer.window.len() + wanted).min(WINDOW), None);
        producer.connection.take_if(|it| is_reset || (!it.unanswered.is_empty() && now > it.heard_at + ms(400)));
        let connect = |route| Connection { lane, route, unanswered: BTreeMap::new(), next_to_send, heard_at: now };
        producer.connection = producer.connection.take().or(fresh.map(connect));

        let (partition, end) = (producer.partition, next_to_send + producer.window.len() as i32);
        while let Some(number) =
            self.producers[index].connection.as_ref().map(|it| it.next_to_send).filter(|&it| it < end)
        {
            let (token, delay) = (self.next_token(), self.client_delay());
            let input = ShardInput::Produce {
                token,
                partition,
                batch: self.producers[index].batch(number),
                writer: Writer::Client,
            };
            let connection = self.producers[index].connection.as_mut().unwrap();
            if connection.unanswered.is_empty() {
                connection.heard_at = now;
            }
            connection.unanswered.insert(token, number);
            connection.next_to_send += 1;
            let event = Event::Broker(connection.route.life, Input::Shard(connection.route.shard, input));
            self.schedule.in_lane_after(connection.lane, delay, event);
        }
    }

    pub fn answer_producer(&mut self, token: u64, result: Result<Offset, ProduceError>) {
        for producer in &mut self.producers {
            let Some(connection) = &mut producer.connection else { continue };
            let Some(number) = connection.unanswered.remove(&token) else { continue };
            connection.heard_at = self.schedule.now;
            match &result {
                Ok(offset) => {
                    self.history.logs.observe_ack(producer, number, *offset);
                    let last = std::mem::replace(&mut producer.acknowledged_at, self.schedule.now);
                    producer.longest_gap = producer.longest_gap.max(self.schedule.now - last);
                    if let Some(place) = (number as usize).checked_sub(producer.acknowledged.len()) {
                        producer.window[place] = Some(*offset);
                    }
                    while let Some(Some(offset)) = producer.window.pop_front_if(|answer| answer.is_some()) {
                        producer.acknowledged.push(offset);
                    }
                }
                Err(ProduceError { refusal, .. }) => {
                    // Only the failure of an earlier batch can put one out of order.
                    let follows_a_failure = refusal.code == ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
                        && number as usize != producer.acknowledged.len();
                    assert!(refusal.code.is_retriable() || follows_a_failure, "{}: {refusal}", producer.partition);
                    producer.connection = None;
                }
            }
        }
    }
}
