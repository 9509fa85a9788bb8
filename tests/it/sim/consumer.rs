//! A consumer of one partition. It fetches from whichever broker some metadata names, and keeps all that it has seen.

use bytes::Bytes;
use millrace::replication::ReplicaLog;
use millrace_wire::batch::{self, BatchHeader, Visibility};
use millrace_wire::client::AbortedTransaction;
use millrace_wire::{LeaderEpoch, Offset, PartitionId};

use super::events::{Event, Input, Life, ShardInput, ms};
use super::network::Route;
use super::shard::payload;
use super::world::World;

const FETCH_BYTES: usize = 8192;

pub struct Consumer {
    pub partition: PartitionId,
    pub read_committed: bool,
    pub seen: Vec<Bytes>,
    pub position: Offset,
}

pub struct Fetch {
    consumer: usize,
    partition: PartitionId,
    leader_epoch: LeaderEpoch,
    from: Offset,
    read_committed: bool,
}

impl World {
    /// One for each producer.
    pub fn start_consumers(&mut self) {
        for index in 0..self.producers.len() {
            self.start_consumer(self.producers[index].partition, false);
        }
    }

    pub fn start_consumer(&mut self, partition: PartitionId, read_committed: bool) {
        self.schedule.after(ms(1), Event::ConsumerTurn(self.consumers.len()));
        self.consumers.push(Consumer { partition, read_committed, seen: Vec::new(), position: Offset(0) });
    }

    pub fn run_consumer(&mut self, consumer: usize) {
        let pause = ms(self.schedule.random.u64(1..200));
        self.schedule.after(pause, Event::ConsumerTurn(consumer));
        let Consumer { partition, position: from, read_committed, .. } = self.consumers[consumer];
        if let Some(Route { life, shard, leader_epoch }) = self.route(partition) {
            let input = ShardInput::Fetch(Fetch { consumer, partition, leader_epoch, from, read_committed });
            let delay = self.client_delay();
            self.schedule.after(delay, Event::Broker(life, Input::Shard(shard, input)));
        }
    }

    /// It also asks for the latest offset.
    pub fn serve_fetch(&mut self, life: Life, index: usize, fetch: Fetch) {
        let Fetch { consumer, partition, leader_epoch, from, read_committed } = fetch;
        let (now, registration) = (self.clock_of(life.broker), self.shard(life, index).registration);
        let replicas = &self.shard(life, index).replicas;
        let Ok(log) = replicas.led_log(partition, leader_epoch).cloned() else { return };
        if replicas.check_watermark_is_current(partition, now).is_ok() {
            let has_timed_out = self.history.quorum.has_timed_out(registration);
            assert!(!has_timed_out, "{partition}: {life:?} gives its latest offset, though its session has timed out");
            self.history.logs.observe_latest(partition, leader_epoch, log.high_watermark());
        }
        let batches = batch::split(payload(log.read(from, FETCH_BYTES).chunks)).map(Result::unwrap);
        let end = if read_committed { log.last_stable_offset() } else { log.high_watermark() };
        let batches: Vec<_> = batches.take_while(|(header, _)| header.next_offset() <= end).collect();
        let below = batches.last().map_or(from, |(header, _)| header.next_offset());
        let aborted = if read_committed { log.aborted(from, below) } else { Vec::new() };
        self.answer_client(Event::Fetched { consumer, batches, aborted });
    }

    pub fn answer_consumer(
        &mut self,
        consumer: usize,
        batches: Vec<(BatchHeader, Bytes)>,
        aborted: Vec<AbortedTransaction>,
    ) {
        let Consumer { partition, seen, position, .. } = &mut self.consumers[consumer];
        let mut visibility = Visibility::new(aborted);
        for (header, batch) in batches {
            let is_shown = visibility.shows(&header, &batch);
            if header.base_offset == *position {
                *position = header.next_offset();
                let is_readable = self.history.transactions.is_readable(&header);
                assert_eq!(is_shown, is_readable, "{partition}: whether a consumer is shown {header:?}");
                seen.push(batch);
            }
        }
    }
}
