//! What can go wrong, and a random choice of it that stays within what the cluster promises to survive.

use millrace::broker::link::ControlRequest;
use millrace::quorum::LinkEvent;
use millrace::replication::ReplicaLog;
use millrace_wire::{Offset, PartitionId};

use super::events::{End, Life, ms};
use super::machine::{Disk, Machine, WRITE_TIME};
use super::world::{World, new_topic};

impl World {
    fn note(&self, broker: usize, what: &str) {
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

    fn stop(&mut self, broker: usize, notice_ms: u64) {
        let Machine { process, disk, .. } = &mut self.machines[broker];
        let Some(process) = process.take() else { return };
        for log in disk.logs.values_mut() {
            log.crash();
            // High watermarks are saved only now and then.
            log.set_high_watermark(Offset(0));
        }
        process.frozen.into_iter().flatten().for_each(|input| self.bounce(input));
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
        self.note(one, &format!("is cut off from broker {other}"));
        self.network.cuts.insert((one.min(other), one.max(other)));
        self.break_streams(1000, |from, to| (from.life.broker, to.life.broker) == (one, other));
    }

    pub fn isolate(&mut self, broker: usize) {
        (0..self.machines.len()).filter(|&peer| peer != broker).for_each(|peer| self.cut(broker, peer));
    }

    fn break_streams(&mut self, notice_ms: u64, doomed: impl Fn(&End, &End) -> bool) {
        let ends = self.network.streams.iter().filter(|(from, to)| doomed(from, to)).map(|(from, _)| *from);
        ends.collect::<Vec<_>>().into_iter().for_each(|end| self.break_stream(end, notice_ms));
    }

    /// The stopped broker gets a new data directory, and keeps the quorum's.
    pub fn wipe_logs(&mut self, broker: usize) {
        self.note(broker, "loses its data directory");
        let (fresh, disk) = (Disk::empty(&mut self.schedule.random), &mut self.machines[broker].disk);
        (disk.directory, disk.logs, disk.lossy) = (fresh.directory, fresh.logs, fresh.lossy);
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

    pub fn withdraw(&mut self, broker: usize) {
        self.note(broker, "withdraws");
        let now = self.schedule.now;
        self.process(broker).plane.withdraw(now);
        self.drain_plane(broker);
    }

    /// SIGTERM. The process ends when its control plane says so.
    pub fn shut_down(&mut self, broker: usize) {
        self.note(broker, "is told to stop");
        let now = self.schedule.now;
        self.process(broker).is_stopping = true;
        self.process(broker).plane.shut_down(now);
        self.drain_plane(broker);
    }

    /// Ends whatever is wrong with one broker.
    pub fn repair(&mut self, broker: usize) {
        self.machines[broker].write_time = WRITE_TIME;
        self.network.cuts.retain(|&(one, other)| one != broker && other != broker);
        if self.machines[broker].process.as_ref().is_some_and(|process| process.is_stopping) {
            self.kill(broker);
        }
        if self.machines[broker].process.is_none() {
            return self.boot(broker);
        }
        self.thaw(broker);
        let now = self.schedule.now;
        self.process(broker).plane.restore(now);
        self.drain_plane(broker);
    }

    /// Ends every fault, and waits until the cluster has recovered.
    pub fn heal(&mut self) {
        (self.network.unreliability, self.network.filter) = (0.0, None);
        (0..self.machines.len()).for_each(|broker| self.repair(broker));
        self.run_until("every partition has a leader and a full ISR", Self::is_whole);
    }

    pub fn random_fault(&mut self) {
        let count = self.machines.len();
        let [broker, other] = [(); 2].map(|()| self.schedule.random.usize(..count));
        let running = self.machines[broker].running().is_some();
        match self.schedule.random.u32(..100) {
            0..4 if running => self.shut_down(broker),
            0..10 => self.kill(broker),
            10..14 => self.cut_power(broker),
            14..18 => {
                self.kill(broker);
                self.boot(broker);
            }
            18..20 => (0..count).for_each(|broker| self.cut_power(broker)),
            20..32 => self.lose_data(broker),
            32..38 if running => self.freeze(broker),
            38..41 if running => self.withdraw(broker),
            41..45 => self.isolate(broker),
            45..49 if broker != other => self.cut(broker, other),
            49..53 => self.break_streams(50, |end, _| end.life.broker == broker),
            53..57 => self.machines[broker].write_time = ms(600),
            57..61 => self.network.unreliability = self.schedule.random.choice([0.0, 0.02, 0.2]).unwrap(),
            61..71 if running => self.random_request(broker),
            71..85 => (0..count).for_each(|broker| self.repair(broker)),
            _ => self.repair(broker),
        }
    }

    fn random_request(&mut self, broker: usize) {
        let name = format!("scratch-{}", self.schedule.random.u8(..2));
        let request = match self.schedule.random.u8(..5) {
            0 | 1 => ControlRequest::CreateTopic(new_topic(&name, 2, 2, &[])),
            2 | 3 => ControlRequest::DeleteTopic(name),
            _ => ControlRequest::NewProducerId,
        };
        self.submit(broker, request, ms(3000));
    }

    /// Takes a broker's data, but never the last copy of a committed record or of the quorum's log.
    fn lose_data(&mut self, broker: usize) {
        let quorum_can_spare = self.quorum_is_whole();
        self.kill(broker);
        let logs = &self.machines[broker].disk.logs;
        let spare: Vec<_> = logs.keys().copied().filter(|&id| self.has_other_copy(broker, id)).collect();
        match (spare.len() == logs.len(), self.schedule.random.u8(..3)) {
            (true, 0) if quorum_can_spare => {
                self.note(broker, "loses its whole disk");
                self.machines[broker].disk = Disk::empty(&mut self.schedule.random);
            }
            (true, 1) => self.wipe_logs(broker),
            _ => {
                for id in spare {
                    let offset = self.schedule.random.i64(0..=self.machines[broker].disk.logs[&id].end_offset().0);
                    self.damage(broker, id, Offset(offset));
                }
            }
        }
        if self.schedule.random.bool() {
            self.boot(broker);
        }
    }

    fn has_other_copy(&self, broker: usize, id: PartitionId) -> bool {
        let others = self.machines.iter().enumerate().filter(|(other, _)| *other != broker);
        others
            .filter(|(other, _)| self.anchor.is_none_or(|anchor| anchor == *other))
            .filter_map(|(_, machine)| machine.disk.logs.get(&id))
            .any(|log| self.history.holds_all_committed(id, log))
    }

    /// There are several voters, all running, and each knows that all of them vote.
    fn quorum_is_whole(&self) -> bool {
        let voters = &self.machines[..self.machines[0].config.voters.len()];
        let sees_all = |machine: &Machine| {
            let members = machine.running().map(|process| process.plane.quorum().status().members).unwrap_or_default();
            let votes = |voter: &Machine| members.iter().any(|it| it.raft_id == voter.disk.raft_id && !it.learner);
            members.len() == voters.len() && voters.iter().all(votes)
        };
        voters.len() > 1 && voters.iter().all(sees_all)
    }
}
