//! A random choice of faults, within what the cluster promises to survive.

use std::ops::Range;

use millrace::broker::link::ControlRequest;
use millrace::replication::ReplicaLog;
use millrace_wire::{Offset, PartitionId};

use super::clock::TRUE_RATE;
use super::events::ms;
use super::machine::{Disk, Machine};
use super::world::{World, new_topic};

/// In thousandths, either way. Leases are promised to hold between clocks that differ by twice this.
pub const MAX_DRIFT: u32 = 25;
/// Either way, and far less than the retention of offsets.
const MAX_CLOCK_ERROR_MS: i64 = 24 * 3_600_000;
const SCRATCH: [&str; 2] = ["scratch-0", "scratch-1"];

/// When a broker is in the middle of something that a fault could spoil.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Moment {
    Elected,
    Proposed,
    Truncated,
    Registered,
    /// A transaction, whose markers are about to leave.
    Decided,
}

const MOMENTS: [Moment; 5] =
    [Moment::Elected, Moment::Proposed, Moment::Truncated, Moment::Registered, Moment::Decided];

/// It is given a broker, and another.
type Fault = fn(&mut World, usize, usize);

/// With their weights. These need the broker to be running.
const LIVE_FAULTS: [(u32, Fault); 5] = [
    (4, |world, broker, _| world.shut_down(broker)),
    (6, |world, broker, _| world.freeze(broker)),
    (3, |world, broker, _| world.withdraw(broker)),
    (4, |world, broker, _| world.random_rot(broker)),
    (2, |world, broker, _| world.fill_disk(broker)),
];

const FAULTS: [(u32, Fault); 18] = [
    (6, |world, broker, _| world.kill(broker)),
    (4, |world, broker, _| world.cut_power(broker)),
    (4, |world, broker, _| world.restart(broker)),
    (2, |world, _, _| world.brokers().for_each(|broker| world.cut_power(broker))),
    (10, |world, broker, _| world.lose_data(broker)),
    (2, |world, broker, _| world.damage_every_disk(broker)),
    (4, |world, broker, _| world.isolate(broker)),
    (3, World::cut),
    (3, World::cut_one_way),
    (2, |world, broker, _| world.peers_of(broker).for_each(|peer| world.cut_one_way(broker, peer))),
    (2, |world, broker, _| world.peers_of(broker).for_each(|peer| world.cut_one_way(peer, broker))),
    (4, World::slow_link),
    (6, |world, broker, _| world.slow_commands(broker)),
    (3, |world, broker, _| world.break_streams(50, |end, _| end.life.broker == broker)),
    (5, |world, broker, _| world.slow_disk(broker)),
    (4, |world, _, _| world.network.unreliability = world.schedule.random.choice([0.0, 0.02, 0.2]).unwrap()),
    (3, |world, broker, _| world.mute(broker)),
    (3, |world, broker, _| world.random_skew(broker)),
];

/// One run's mix. Each leaves some faults out and favours others, which reaches states that an even mix seldom does.
pub struct Chaos {
    /// Each fault as often as its weight, and whether it needs a running broker.
    urn: Vec<(Fault, bool)>,
}

impl Chaos {
    /// No clock keeps true time from now on.
    pub fn new(world: &mut World) -> Self {
        world.brokers().for_each(|broker| world.random_skew(broker));
        let (mut urn, random) = (Vec::new(), &mut world.schedule.random);
        for (faults, is_live) in [(&LIVE_FAULTS[..], true), (&FAULTS[..], false)] {
            for &(weight, fault) in faults {
                urn.extend((0..weight * random.choice([0, 1, 1, 4]).unwrap()).map(|_| (fault, is_live)));
            }
        }
        Self { urn }
    }

    /// One fault or repair, after a pause.
    pub fn strike(&self, world: &mut World) {
        let victim = pause(world);
        if world.schedule.chance(0.3) {
            world.disturb_member();
        }
        if world.schedule.chance(0.15) {
            world.disturb_transactor();
        }
        let (count, random) = (world.machines.len(), &mut world.schedule.random);
        let broker = victim.unwrap_or_else(|| random.usize(..count));
        let other = (broker + random.usize(1..count)) % count;
        let (draw, fault) = (if victim.is_some() { 100 } else { random.u8(..100) }, random.choice(&self.urn));
        let is_running = world.machines[broker].running().is_some();
        match fault {
            _ if draw < 15 => world.brokers().for_each(|broker| world.repair(broker)),
            Some(&(fault, is_live)) if draw >= 30 && (is_running || !is_live) => fault(world, broker, other),
            _ => world.repair(broker),
        }
        if world.machines[other].running().is_some() {
            world.churn_topics(other);
        }
    }
}

/// Short pauses land a fault in the middle of the recovery from the last. Some end early, at a chosen kind of moment,
/// and return whose that is.
fn pause(world: &mut World) -> Option<usize> {
    let random = &mut world.schedule.random;
    let longest = random.choice([10, 10, 200, 600, 2500]).unwrap();
    let end = world.schedule.now + ms(random.u64(..longest));
    let awaited = random.choice(MOMENTS).unwrap();
    let is_ambush = random.bool();
    world.moments.clear();
    while world.schedule.now < end {
        world.run_for(ms(1));
        if is_ambush && let Some(broker) = world.moments.remove(&awaited) {
            return Some(broker);
        }
    }
    None
}

impl World {
    fn brokers(&self) -> Range<usize> {
        0..self.machines.len()
    }

    fn peers_of(&self, broker: usize) -> impl Iterator<Item = usize> + use<> {
        self.brokers().filter(move |&peer| peer != broker)
    }

    pub fn restart(&mut self, broker: usize) {
        self.kill(broker);
        self.boot(broker);
    }

    fn slow_link(&mut self, from: usize, to: usize) {
        let lag = ms(self.schedule.random.choice([20, 200, 1200]).unwrap());
        self.note(from, &format!("takes {lag:?} to reach broker {to}"));
        self.network.lags.insert((from, to), lag);
    }

    fn slow_commands(&mut self, broker: usize) {
        let lag = ms(self.schedule.random.choice([100, 700, 2000]).unwrap());
        self.note(broker, &format!("is {lag:?} away from the controller"));
        self.network.controller_lags.insert(broker, lag);
    }

    fn slow_disk(&mut self, broker: usize) {
        self.note(broker, "has a slow disk");
        self.machines[broker].write_time = ms(self.schedule.random.choice([60, 600]).unwrap());
        self.machines[broker].quorum_write_time = ms(self.schedule.random.choice([2, 100]).unwrap());
    }

    fn mute(&mut self, broker: usize) {
        self.note(broker, "loses its session's heartbeats");
        self.network.muted.insert(broker);
    }

    fn random_skew(&mut self, broker: usize) {
        let random = &mut self.schedule.random;
        let rate = if random.bool() { TRUE_RATE + MAX_DRIFT } else { TRUE_RATE - MAX_DRIFT };
        let error_ms = random.i64(-MAX_CLOCK_ERROR_MS..=MAX_CLOCK_ERROR_MS);
        self.skew(broker, rate, error_ms);
    }

    /// Topics come and go under the same few names, and are written to while they last.
    fn churn_topics(&mut self, broker: usize) {
        let name = self.schedule.random.choice(SCRATCH).unwrap();
        let known = self.process(broker).metadata.topic_named(name).cloned();
        known.iter().for_each(|topic| self.adopt(topic));
        let request = match self.schedule.random.u8(..20) {
            0..3 => ControlRequest::CreateTopic(new_topic(name, 2, 2, &[])),
            3..6 => ControlRequest::DeleteTopic(name.into()),
            6..9 => ControlRequest::NewProducerId,
            _ => return,
        };
        self.submit(broker, request, ms(3000));
    }

    /// Takes a broker's data, but never the last copy of a committed record or of the quorum's log.
    fn lose_data(&mut self, broker: usize) {
        let quorum_can_spare = self.quorum_is_whole();
        self.kill(broker);
        let spare = self.spare_logs(broker);
        match (spare.len() == self.machines[broker].disk.logs.len(), self.schedule.random.u8(..3)) {
            (true, 0) if quorum_can_spare => {
                self.note(broker, "loses its whole disk");
                self.machines[broker].disk = Disk::empty(&mut self.schedule.random);
            }
            (true, 1) => self.wipe_logs(broker),
            _ => {
                for id in spare {
                    let offset = self.random_offset(broker, id);
                    self.damage(broker, id, offset);
                }
            }
        }
        if self.schedule.random.bool() {
            self.boot(broker);
        }
    }

    /// No replica can vouch for its log afterwards, though one of each partition has lost nothing.
    fn damage_every_disk(&mut self, first: usize) {
        self.brokers().for_each(|broker| self.cut_power(broker));
        for broker in [first].into_iter().chain(self.peers_of(first)) {
            for (id, log) in self.machines[broker].disk.logs.clone() {
                let is_spare = self.has_other_copy(broker, id);
                let offset = if is_spare { self.random_offset(broker, id) } else { log.end_offset() };
                self.damage(broker, id, offset);
            }
        }
        self.peers_of(first).for_each(|broker| self.boot(broker));
    }

    fn random_rot(&mut self, broker: usize) {
        for id in self.spare_logs(broker) {
            if self.schedule.chance(0.3) {
                let offset = self.random_offset(broker, id);
                self.rot(broker, id, offset);
            }
        }
    }

    fn random_offset(&mut self, broker: usize, id: PartitionId) -> Offset {
        Offset(self.schedule.random.i64(0..=self.machines[broker].disk.logs[&id].end_offset().0))
    }

    fn spare_logs(&self, broker: usize) -> Vec<PartitionId> {
        self.machines[broker].disk.logs.keys().copied().filter(|&id| self.has_other_copy(broker, id)).collect()
    }

    fn has_other_copy(&self, broker: usize, id: PartitionId) -> bool {
        let others = self.machines.iter().enumerate().filter(|(other, _)| *other != broker);
        others
            .filter(|(other, _)| !self.roaming.contains(&id.topic) || *other == self.anchor())
            .filter_map(|(_, machine)| machine.disk.logs.get(&id))
            .any(|log| !log.is_damaged() && self.history.logs.holds_all_committed(id, log))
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
