//! Scripted failures in the middle of transactions.

use millrace::replication::ReplicaLog;
use millrace_wire::PartitionId;
use millrace_wire::group::OFFSETS_TOPIC;

use super::transactor::{NAMES, Step};
use super::world::{PATIENCE, World, new_topic};

/// Only that client runs, and it is about to take `step`.
fn about_to(seed: u64, client: usize, step: &Step) -> (World, PartitionId) {
    let mut world = World::start(seed, 4, 3);
    world.create(new_topic(OFFSETS_TOPIC, 2, 3, &[]));
    world.start_transactions();
    world.transactors.iter_mut().enumerate().for_each(|(index, it)| it.is_running = index == client);
    world.run_until("it has come to that step", |world| world.transactors[client].is_about_to(step));
    let home = world.coordinator_of(NAMES[client].0);
    (world, home)
}

impl World {
    fn leader_of(&self, partition: PartitionId) -> usize {
        self.state(partition).leader.0 as usize
    }
}

#[test]
fn a_coordinator_that_dies_between_the_decision_and_its_markers_leaves_them_to_its_successor() {
    for (client, commit) in [(0, true), (0, false), (2, true), (2, false)] {
        let (mut world, home) = about_to(client as u64, client, &Step::End { commit });
        let (coordinator, ended) = (world.leader_of(home), world.history.transactions.count(commit));
        world.network.holding_markers.insert(coordinator);
        world.run_until("it is decided", |world| world.history.transactions.count(commit) > ended);
        world.transactors[client].is_running = false;
        assert!(world.history.transactions.is_any_open());
        world.kill(coordinator);
        world.run_until("it has its markers", |world| world.history.transactions.tally.resumed == 1);
        assert!(!world.history.transactions.is_any_open());
        world.audit();
    }
}

#[test]
fn an_abandoned_transaction_times_out_at_its_coordinators_successor() {
    let (mut world, home) = about_to(1, 0, &Step::End { commit: true });
    world.transactors[0].paused_until += 2 * PATIENCE;
    let is_held_up = |world: &World| {
        let mut logs = world.machines.iter().flat_map(|machine| machine.disk.logs.values());
        logs.any(|log| log.last_stable_offset() < log.high_watermark())
    };
    world.restart(world.leader_of(home));
    assert!(is_held_up(&world));
    world.run_until("every last stable offset has moved on", |world| world.is_whole() && !is_held_up(world));
    assert_eq!(world.history.transactions.tally.timed_out, 1);
    world.audit();
}
