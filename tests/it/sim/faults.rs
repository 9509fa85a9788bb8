//! What can go wrong, and its repair.

use millrace::broker::control::ControlPlane;
use millrace::quorum::LinkEvent;
use millrace::replication::ReplicaLog;
use millrace_wire::{Offset, PartitionId};

use super::events::{End, Input, Life, ShardInput};
use super::machine::{Disk, Machine, QUORUM_WRITE_TIME, WRITE_TIME};
use super::world::World;

impl World {
    pub fn note(&self, broker: usize, what: &str) {
        super::trace::enter(self.schedule.now - self.schedule.start, broker);
        tracing::warn!("FAULT: {what}");
    }

    pub fn boot(&mut self, broker: usize) {
        self.note(broker, "starts");
        let life = Life { broker, number: self.next_token() };
        self.machines[broker].boot(life, &mut self.schedule.random, self.schedule.now);
        self.connect(broker);
        self.drain_plane(broker);
    }

    /// SIGKILL: its connections are reset, and dials are refused.
    pub fn kill(&mut self, broker: usize) {
        self.note(broker, "is killed");
        self.stop(broker, 1);
        for peer in 0..self.machines.len() {
            self.report_link(broker, peer, LinkEvent::Reset);
        }
    }

    /// Nobody is told.
    pub fn cut_power(&mut self, broker: usize) {
        self.note(broker, "loses power");
        self.stop(broker, 1000);
        self.machines[broker].powered = false;
    }

    /// Of the writes that were under way, any number may have reached the disk.
    fn stop(&mut self, broker: usize, notice_ms: u64) {
        let (Machine { process, disk, .. }, random) = (&mut self.machines[broker], &mut self.schedule.random);
        let Some(process) = process.take() else { return };
        for log in disk.logs.values_mut() {
            log.sync_below(Offset(random.i64(log.durable_offset().0..=log.end_offset().0)));
            log.crash();
            // High watermarks are saved only now and then.
            log.set_high_watermark(Offset(0));
        }
        let landed = random.usize(..=process.storing.len());
        for store in process.storing.into_iter().take(landed) {
            disk.quorum.apply(store.record).expect("each record continues the stored ones");
        }
        process.frozen.into_iter().flatten().for_each(|input| self.bounce(broker, input));
        self.break_streams(notice_ms, |end, _| end.life.broker == broker);
    }

    pub fn freeze(&mut self, broker: usize) {
        self.note(broker, "freezes");
        self.process(broker).frozen.get_or_insert_default();
    }

    pub fn thaw(&mut self, broker: usize) {
        self.note(broker, "thaws");
        let life = self.process(broker).life;
        self.process(broker).frozen.take().into_iter().flatten().for_each(|input| self.deliver(life, input));
        self.connect(broker);
    }

    pub fn cut(&mut self, one: usize, other: usize) {
        self.cut_one_way(one, other);
        self.cut_one_way(other, one);
    }

    /// Their streams break, and only `to` can open new ones.
    pub fn cut_one_way(&mut self, from: usize, to: usize) {
        self.note(from, &format!("cannot reach broker {to}"));
        self.network.cuts.insert((from, to));
        self.break_streams(1000, |one, other| (one.life.broker, other.life.broker) == (from, to));
    }

    /// `rate` is in thousandths of true time, and `error_ms` is for the wall clock.
    pub fn skew(&mut self, broker: usize, rate: u32, error_ms: i64) {
        self.note(broker, &format!("has a clock with the rate {rate} and an error of {error_ms} ms"));
        let Machine { clock, process, .. } = &mut self.machines[broker];
        clock.skew(rate, error_ms, self.schedule.now);
        process.iter_mut().for_each(|process| process.tick_at = clock.when(process.plane.next_deadline()));
    }

    pub fn isolate(&mut self, broker: usize) {
        (0..self.machines.len()).filter(|&peer| peer != broker).for_each(|peer| self.cut(broker, peer));
    }

    pub fn break_streams(&mut self, notice_ms: u64, doomed: impl Fn(&End, &End) -> bool) {
        let ends = self.network.streams.iter().filter(|(from, to)| doomed(from, to)).map(|(from, _)| *from);
        ends.collect::<Vec<_>>().into_iter().for_each(|end| self.break_stream(end, notice_ms));
    }

    /// The stopped broker gets a new data directory, and keeps the quorum's.
    pub fn wipe_logs(&mut self, broker: usize) {
        self.note(broker, "loses its data directory");
        let (fresh, disk) = (Disk::empty(&mut self.schedule.random), &mut self.machines[broker].disk);
        (disk.directory, disk.logs, disk.lossy, disk.is_new) = (fresh.directory, fresh.logs, fresh.lossy, true);
    }

    /// The stopped broker's recovery finds one log damaged from `offset` on.
    pub fn damage(&mut self, broker: usize, id: PartitionId, offset: Offset) {
        self.note(broker, &format!("loses {id} from offset {offset}"));
        let disk = &mut self.machines[broker].disk;
        let log = disk.logs.get_mut(&id).expect("the broker has the log");
        log.truncate(offset);
        log.crash();
        disk.lossy.insert(id);
    }

    /// The running broker finds one log damaged from `offset` on.
    pub fn rot(&mut self, broker: usize, id: PartitionId, offset: Offset) {
        self.note(broker, &format!("finds damage in {id} at offset {offset}"));
        self.machines[broker].disk.logs[&id].damage(offset);
        self.tell_every_shard(broker, || ShardInput::Damaged(id));
    }

    pub fn fill_disk(&mut self, broker: usize) {
        self.note(broker, "has a full disk");
        self.tell_every_shard(broker, || ShardInput::DiskFull(true));
    }

    fn tell_every_shard(&mut self, broker: usize, input: impl Fn() -> ShardInput) {
        let life = self.process(broker).life;
        (0..self.process(broker).shards.len()).for_each(|shard| self.deliver(life, Input::Shard(shard, input())));
    }

    pub fn withdraw(&mut self, broker: usize) {
        self.note(broker, "withdraws");
        self.with_plane(broker, ControlPlane::withdraw);
    }

    /// SIGTERM. The process ends when its control plane says so.
    pub fn shut_down(&mut self, broker: usize) {
        self.note(broker, "is told to stop");
        self.process(broker).is_stopping = true;
        self.with_plane(broker, ControlPlane::shut_down);
    }

    /// Ends whatever is wrong with one broker, but for its clock.
    pub fn repair(&mut self, broker: usize) {
        self.machines[broker].write_time = WRITE_TIME;
        self.machines[broker].quorum_write_time = QUORUM_WRITE_TIME;
        self.network.muted.remove(&broker);
        self.network.holding_markers.remove(&broker);
        self.network.controller_lags.remove(&broker);
        self.network.lags.retain(|&(one, other), _| one != broker && other != broker);
        self.network.cuts.retain(|&(one, other)| one != broker && other != broker);
        if self.machines[broker].process.as_ref().is_some_and(|process| process.is_stopping) {
            self.kill(broker);
        }
        if self.machines[broker].process.is_none() {
            return self.boot(broker);
        }
        self.thaw(broker);
        self.tell_every_shard(broker, || ShardInput::DiskFull(false));
        self.with_plane(broker, ControlPlane::restore);
    }

    /// Ends every fault, and waits until the cluster has recovered.
    pub fn heal(&mut self) {
        (self.network.unreliability, self.network.filter) = (0.0, None);
        (0..self.machines.len()).for_each(|broker| self.repair(broker));
        self.run_until("every partition has a leader and a full ISR", Self::is_whole);
    }
}
