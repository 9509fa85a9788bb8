//! Drives one shard's replicas, as a broker's shard does, over simulated disks and streams.

use bytes::Bytes;
use millrace::broker::apply::{apply, reconfigure};
use millrace::broker::coordinators::Courier;
use millrace::broker::link::{FromShard, ToShards};
use millrace::group::Now;
use millrace::replication::{Append, Output, ProduceError, ReplicaLog, StreamId, TICK};
use millrace::runtime::Chunk;
use millrace_wire::client::Acks;
use millrace_wire::{BrokerId, ErrorCode, Offset, PartitionId};

use super::chaos::Moment;
use super::coordinator::CoordinatorInput;
use super::events::{End, Event, Input, Lane, Life, ShardInput, ms};
use super::machine::{Machine, Process, Shard, ShardLogs};
use super::world::World;

pub fn payload(chunks: Vec<Chunk>) -> Bytes {
    let bytes = |chunk| if let Chunk::Memory(bytes) = chunk { bytes } else { unreachable!("the logs are in memory") };
    chunks.into_iter().map(bytes).collect::<Vec<_>>().concat().into()
}

impl World {
    pub fn shard(&mut self, life: Life, shard: usize) -> &mut Shard {
        &mut self.process(life.broker).shards[shard]
    }

    pub fn run_shard(&mut self, life: Life, index: usize, input: ShardInput) {
        self.feed_shard(life, index, input);
        while let Some(output) = self.shard(life, index).replicas.poll_output() {
            self.act_for_shard(life, index, output);
        }
        self.history.logs.observe_shard(life, index, &self.machines);
        self.history.transactions.observe_logs(&self.history.logs);

        let shard = self.shard(life, index);
        if shard.replicas.wants_ticks() && !std::mem::replace(&mut shard.tick_is_due, true) {
            self.schedule.after(TICK, Event::Broker(life, Input::Shard(index, ShardInput::Tick)));
        }
        let logs = self.shard(life, index).replicas.logs();
        let unsynced = logs.filter(|(_, log, _)| log.durable_offset() < log.end_offset() || log.is_truncating());
        for (id, end) in unsynced.map(|(id, log, _)| (id, log.end_offset())).collect::<Vec<_>>() {
            if self.shard(life, index).disk_is_busy.insert(id) {
                let delay = self.schedule.jitter(self.machines[life.broker].write_time);
                self.schedule.after(delay, Event::Broker(life, Input::Shard(index, ShardInput::DiskDone(id, end))));
            }
        }
    }

    fn feed_shard(&mut self, life: Life, index: usize, input: ShardInput) {
        let Now { instant: now, unix_ms: clock_ms } = self.machines[life.broker].clock.read_both(self.schedule.now);
        let Machine { process, disk, .. } = &mut self.machines[life.broker];
        let Process { shards, throttle, .. } = process.as_mut().unwrap();
        let shard = &mut shards[index];
        let replicas = &mut shard.replicas;
        match input {
            ShardInput::Control(message) => {
                self.apply_control(life, index, &message);
                if matches!(message, ToShards::Metadata(_)) {
                    self.appoint_coordinators(life, index);
                    self.drive_verifier(life, index, Courier::advance);
                }
            }
            ShardInput::Tick => {
                shard.tick_is_due = false;
                if replicas.wants_allowance() {
                    replicas.handle_allowance(shard.config.throttled_rate().map(|rate| throttle.draw(rate, now)));
                }
                replicas.handle_tick(now);
            }
            ShardInput::DiskDone(id, end) => {
                shard.disk_is_busy.remove(&id);
                let Some(log) = disk.logs.get(&id) else { return };
                if log.sync_below(end) {
                    replicas.handle_durable(id);
                }
                if log.finish_truncation() {
                    self.moments.insert(Moment::Truncated, life.broker);
                    replicas.handle_truncated(id);
                }
                if self.schedule.chance(0.05) {
                    log.evict();
                }
            }
            ShardInput::Damaged(id) => replicas.handle_damaged(id),
            ShardInput::DiskFull(is_full) => replicas.handle_disk_full(is_full),
            ShardInput::CaughtUp(request) => match disk.logs.get(&request.partition) {
                Some(log) => replicas.handle_caught_up(request, log.read(request.from, request.max_bytes.min(2000))),
                None => self.break_stream(End { life, shard: index, stream: request.stream }, 0),
            },
            ShardInput::Accept(from) => {
                let end =
                    End { life, shard: index, stream: replicas.handle_accepted(BrokerId(from.life.broker as i32)) };
                self.network.streams.extend([(from, end), (end, from)]);
                self.send_on_stream(life.broker, from, ShardInput::Connected(from.stream));
                if self.network.is_cut(from.life.broker, life.broker) {
                    self.break_stream(end, 500);
                }
            }
            ShardInput::Connected(stream) => self.pump(life, index, stream),
            ShardInput::Closed(stream) => replicas.handle_closed(stream),
            ShardInput::FromFollower(stream, message) => replicas.handle_from_follower(stream, message),
            ShardInput::FromLeader(stream, message, payload) => replicas.handle_from_leader(stream, message, payload),
            ShardInput::Produce { token, partition, batch, writer } => {
                let append =
                    Append { token, partition, batch, acks: Acks::All, deadline: now + ms(1000), clock_ms, writer };
                replicas.handle_append(append, now);
            }
            ShardInput::Fetch(fetch) => self.serve_fetch(life, index, fetch),
            ShardInput::Coordinate { token, partition, request } => {
                self.coordinate(life, index, token, partition, request)
            }
            ShardInput::Calls(input) => self.run_calls(life, index, input),
            ShardInput::Coordinator(term, input) => self.run_coordinator(life, index, term, input),
        }
    }

    fn apply_control(&mut self, life: Life, index: usize, message: &ToShards) {
        let Machine { process, disk, config, .. } = &mut self.machines[life.broker];
        let shards = &mut process.as_mut().unwrap().shards;
        let mut logs = ShardLogs { logs: &mut disk.logs, shard: index, shards: shards.len() };
        let shard = &mut shards[index];
        match message {
            ToShards::Registered(epoch) => {
                shard.registration = *epoch;
                self.moments.insert(Moment::Registered, life.broker);
            }
            ToShards::LeaderAndIsr(topics) => {
                for topic in topics.iter() {
                    for state in &topic.partitions {
                        let id = PartitionId { topic: topic.id, index: state.index };
                        let before = shard.epochs.insert(id, state.leader_epoch);
                        if state.leader == config.broker_id && before != Some(state.leader_epoch) {
                            self.moments.insert(Moment::Elected, life.broker);
                        }
                    }
                }
            }
            ToShards::Metadata(metadata) => {
                shard.metadata = metadata.clone();
                let live = metadata.live_config(config).expect("the controller has checked the settings");
                let before = std::mem::replace(&mut shard.config, live);
                reconfigure(&before, &shard.config, metadata, &mut shard.replicas);
            }
            ToShards::QueryLogEnds { .. } => self.history.logs.surveys += 1,
            _ => {}
        }
        let Some(answer) = apply(message, &mut shard.replicas, &mut logs, &shard.config.topic_defaults) else { return };
        if let FromShard::Deleted(partitions) = &answer {
            disk.logs.retain(|id, _| !partitions.contains(id));
            partitions.iter().for_each(|&id| self.history.logs.observe_removal(life, id));
        }
        self.tell_plane(life, index, answer);
    }

    fn act_for_shard(&mut self, life: Life, shard: usize, output: Output) {
        match output {
            Output::Produced { token, partition, result } => match self.shard(life, shard).appends.remove(&token) {
                Some(term) => self.tell_coordinator(life, shard, term, CoordinatorInput::Appended(result.map(drop))),
                None if let Some(caller) = self.shard(life, shard).callers.remove(&token) => {
                    self.reply_to(life.broker, caller, result.map(drop).map_err(|error| error.refusal));
                }
                None if self.is_excused(life, shard, partition, &result) => {}
                None => self.answer_client(Event::Produced { token, result }),
            },
            Output::Verify(asked) => self.verify(life, shard, asked),
            Output::Readable(partition) => self.wake_coordinator(life, shard, partition),
            Output::ProposeIsr(proposal) => {
                let member = self.schedule.random.choice(&proposal.isr).map(|member| member.broker.0 as usize);
                self.moments.insert(Moment::Proposed, member.unwrap_or(life.broker));
                self.tell_plane(life, shard, FromShard::ProposeIsr(vec![proposal]));
            }
            Output::Dial { stream, broker, shard: target, again } => {
                self.dial(End { life, shard, stream }, broker.0 as usize, target.into(), again);
            }
            Output::Wake(stream) => self.pump(life, shard, stream),
            Output::Close(stream) => self.break_stream(End { life, shard, stream }, 2),
            Output::CatchUp(request) => {
                let delay = self.schedule.jitter(ms(3));
                self.schedule.after(delay, Event::Broker(life, Input::Shard(shard, ShardInput::CaughtUp(request))));
            }
        }
    }

    /// A leader that was replaced within its lease, as by a move, takes its successor's batches for a gap until it is
    /// told. Real producers never go back to an older leader epoch to hear that, but the simulated ones do.
    fn is_excused(&mut self, life: Life, shard: usize, id: PartitionId, result: &Result<Offset, ProduceError>) -> bool {
        let Shard { replicas, registration, .. } = self.shard(life, shard);
        let (epoch, registration) = (replicas.leader_epoch(id), *registration);
        result.as_ref().is_err_and(|error| error.refusal.code == ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
            && self.history.logs.is_superseded(id, epoch)
            && !self.history.quorum.has_timed_out(registration)
    }

    /// Sends all that a stream has to send, whichever end of it this is.
    fn pump(&mut self, life: Life, shard: usize, stream: StreamId) {
        let Some(&to) = self.network.streams.get(&End { life, shard, stream }) else { return };
        while let Some(message) = self.shard(life, shard).replicas.poll_to_leader(stream) {
            self.send_on_stream(life.broker, to, ShardInput::FromFollower(to.stream, message));
        }
        while let Some((message, chunks)) = self.shard(life, shard).replicas.poll_to_follower(stream) {
            self.send_on_stream(life.broker, to, ShardInput::FromLeader(to.stream, message, payload(chunks)));
        }
    }

    fn tell_plane(&mut self, life: Life, shard: usize, message: FromShard) {
        self.schedule.in_lane(Lane::FromShard(life, shard), ms(1) / 4, Event::Broker(life, Input::FromShard(message)));
    }
}
