//! An idempotent acks=all producer for one partition. It pipelines, and after any failure resends in order.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use millrace::broker::link::{ControlReply, ControlRequest};
use millrace::replication::ProduceError;
use millrace_wire::batch::{BatchBuilder, Compression, Origin};
use millrace_wire::{ErrorCode, Offset, PartitionId, ProducerEpoch, ProducerId, TopicId};

use super::events::{Event, Input, Lane, Life, ShardInput, ms};
use super::world::World;

pub const RECORDS_PER_BATCH: i32 = 2;
/// As many as a log remembers of one producer.
const WINDOW: usize = 5;

/// A connection to what was the leader when it was made.
struct Connection {
    life: Life,
    shard: usize,
    /// Each request's token, and its batch's number.
    unanswered: BTreeMap<u64, i32>,
    next_to_send: i32,
    heard_at: Instant,
}

pub struct Producer {
    pub id: ProducerId,
    pub partition: PartitionId,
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
    pub fn is_drained(&self) -> bool {
        self.window.is_empty()
    }

    fn batch(id: ProducerId, number: i32) -> BytesMut {
        let mut builder = BatchBuilder::new();
        let base_sequence = number * RECORDS_PER_BATCH;
        for sequence in base_sequence..base_sequence + RECORDS_PER_BATCH {
            builder.push(0, None, Some(&sequence.to_be_bytes()), &[]);
        }
        builder.finish(Compression::None, Origin { producer_id: id, producer_epoch: ProducerEpoch(0), base_sequence })
    }
}

impl World {
    /// Stops the producers, and waits for what they have in flight.
    pub fn drain(&mut self) {
        self.producers.iter_mut().for_each(|producer| producer.stopped = true);
        self.run_until("every batch is acknowledged", |world| world.producers.iter().all(Producer::is_drained));
    }

    /// Starts one producer for each partition of the topic.
    pub fn produce_to(&mut self, topic: TopicId) {
        for index in 0..self.metadata().topics[&topic].partitions.len() as i32 {
            let broker = self.schedule.random.usize(..self.machines.len());
            let Ok(ControlReply::ProducerId(id)) = self.ask(broker, ControlRequest::NewProducerId) else {
                panic!("broker {broker} gave no producer id")
            };
            self.schedule.after(ms(1), Event::ProducerTurn(self.producers.len()));
            self.producers.push(Producer {
                id,
                partition: PartitionId { topic, index },
                stopped: false,
                acknowledged: Vec::new(),
                acknowledged_at: self.schedule.now,
                longest_gap: Duration::ZERO,
                window: VecDeque::new(),
                connection: None,
            });
        }
    }

    pub fn acknowledged(&self) -> usize {
        self.producers.iter().map(|producer| producer.acknowledged.len()).sum()
    }

    pub fn run_producer(&mut self, index: usize) {
        let (now, pause) = (self.schedule.now, ms(self.schedule.random.u64(1..self.producer_pause_ms)));
        self.schedule.after(pause, Event::ProducerTurn(index));
        let fresh = self.connect_producer(index);
        let wanted = if self.producers[index].stopped { 0 } else { self.schedule.random.usize(1..=2) };
        let producer = &mut self.producers[index];
        producer.window.resize((producer.window.len() + wanted).min(WINDOW), None);
        producer.connection.take_if(|it| !it.unanswered.is_empty() && now > it.heard_at + ms(400));
        // A machine that has power resets the connections of a process that has ended.
        producer.connection.take_if(|it| {
            let machine = &self.machines[it.life.broker];
            machine.powered && machine.process.as_ref().is_none_or(|process| process.life != it.life)
        });
        producer.connection = producer.connection.take().or(fresh);

        let (id, partition, end) =
            (producer.id, producer.partition, producer.acknowledged.len() + producer.window.len());
        while self.producers[index].connection.as_ref().is_some_and(|it| (it.next_to_send as usize) < end) {
            let token = self.next_token();
            let connection = self.producers[index].connection.as_mut().unwrap();
            if connection.unanswered.is_empty() {
                connection.heard_at = now;
            }
            connection.unanswered.insert(token, connection.next_to_send);
            let input = ShardInput::Produce { token, partition, batch: Producer::batch(id, connection.next_to_send) };
            connection.next_to_send += 1;
            let event = Event::Broker(connection.life, Input::Shard(connection.shard, input));
            self.schedule.in_lane(Lane::Producer(index), ms(1), event);
        }
    }

    /// Believes whichever broker it asks, however stale.
    fn connect_producer(&mut self, index: usize) -> Option<Connection> {
        let producer = &self.producers[index];
        let asked = self.machines[self.schedule.random.usize(..self.machines.len())].running()?;
        let state = asked.metadata.partition(producer.partition)?;
        let leader = self.machines.get(state.leader.0 as usize)?.process.as_ref()?;
        Some(Connection {
            life: leader.life,
            shard: state.placement.shard(leader.shards.len() as u16).into(),
            unanswered: BTreeMap::new(),
            next_to_send: producer.acknowledged.len() as i32,
            heard_at: self.schedule.now,
        })
    }

    pub fn answer_producer(&mut self, token: u64, result: Result<Offset, ProduceError>) {
        for producer in &mut self.producers {
            let Some(connection) = &mut producer.connection else { continue };
            let Some(number) = connection.unanswered.remove(&token) else { continue };
            connection.heard_at = self.schedule.now;
            match &result {
                Ok(offset) => {
                    self.history.observe_ack(producer, number, *offset);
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
