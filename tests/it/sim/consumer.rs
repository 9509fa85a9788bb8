//! A consumer of one partition. It fetches from whichever broker some metadata names, and keeps all that it has seen.

use bytes::Bytes;
use millrace::replication::ReplicaLog;
use millrace_wire::batch;
use millrace_wire::{LeaderEpoch, Offset, PartitionId};

use super::events::{Event, Input, Life, ShardInput, ms};
use super::network::Route;
use super::shard::payload;
use super::world::World;

const FETCH_BYTES: usize = 8192;

pub struct Consumer {
    pub partition: PartitionId,
    pub seen: Vec<Bytes>,
    pub position: Offset,
}

pub struct Fetch {
    consumer: usize,
    partition: PartitionId,
    leader_epoch: LeaderEpoch,
    from: Offset,
}

impl World {
    /// One for each producer.
    pub fn start_consumers(&mut self) {
        for producer in &self.producers {
            self.schedule.after(ms(1), Event::ConsumerTurn(self.consumers.len()));
            self.consumers.push(Consumer { partition: producer.partition, seen: Vec::new(), position: Offset(0) });
        }
    }

    pub fn run_consumer(&mut self, consumer: usize) {
        let pause = ms(self.schedule.random.u64(1..200));
        self.schedule.after(pause, Event::ConsumerTurn(consumer));
        let Consumer { partition, position: from, .. } = self.consumers[consumer];
        if let Some(Route { life, shard, leader_epoch }) = self.route(partition) {
            let input = ShardInput::Fetch(Fetch { consumer, partition, leader_epoch, from });
            let delay = self.client_delay();
            self.schedule.after(delay, Event::Broker(life, Input::Shard(shard, input)));
        }
    }

    /// It also asks for the latest offset.
    pub fn serve_fetch(&mut self, life: Life, index: usize, Fetch { consumer, partition, leader_epoch, from }: Fetch) {
        let (now, registration) = (self.clock_of(life.broker), self.shard(life, index).registration);
        let replicas = &self.shard(life, index).replicas;
        let Ok(log) = replicas.led_log(partition, leader_epoch).cloned() else { return };
        if replicas.check_watermark_is_current(partition, now).is_ok() {
            let has_timed_out = self.history.quorum.has_timed_out(registration);
            assert!(!has_timed_out, "{partition}: {life:?} gives its latest offset, though its session has timed out");
            self.history.logs.observe_latest(partition, leader_epoch, log.high_watermark());
        }
        let batches = batch::split(payload(log.read(from, FETCH_BYTES).chunks)).map(Result::unwrap);
        let batches = batches.take_while(|(header, _)| header.next_offset() <= log.high_watermark()).collect();
        self.answer_client(Event::Fetched { consumer, batches });
    }

    pub fn answer_consumer(&mut self, consumer: usize, batches: Vec<(batch::BatchHeader, Bytes)>) {
        let Consumer { seen, position, .. } = &mut self.consumers[consumer];
        for (header, batch) in batches {
            if header.base_offset == *position {
                *position = header.next_offset();
                seen.push(batch);
            }
        }
    }
}
