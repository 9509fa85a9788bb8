//! Partitions that go to other brokers while they are written to.

use millrace::controller::nodes;
use millrace::replication::ReplicaLog;
use millrace_wire::PartitionId;

use super::events::ms;
use super::failover::is_commands;
use super::operator::{cluster, configure, ids, reassign};
use super::world::World;

impl World {
    fn await_replicas(&mut self, id: PartitionId, replicas: &[i32], adding: &[i32], removing: &[i32]) {
        self.run_until(&format!("the replicas are {replicas:?}, adding {adding:?}, removing {removing:?}"), |world| {
            let state = world.state(id);
            (state.replicas, state.adding, state.removing) == (ids(replicas), ids(adding), ids(removing))
        });
    }

    fn holders(&self, id: PartitionId) -> Vec<usize> {
        (0..self.machines.len()).filter(|&broker| self.machines[broker].disk.logs.contains_key(&id)).collect()
    }
}

#[test]
fn a_move_outlives_its_controller_and_leaves_nothing_behind() {
    let (mut world, id) = cluster(&[]);
    world.orphan(reassign("t", 0, &[6, 4, 5]));
    world.await_state(id, 6, &[6, 4, 5], &[]);
    world.audit();
    world.run_for(ms(100));
    assert_eq!(world.holders(id), [4, 5, 6]);
    for record in [nodes::REASSIGNMENTS, nodes::DELETE_REPLICAS] {
        assert_eq!(world.tree().subtree(record).count(), 0, "{record}");
    }
    assert!(world.tree().get("/brokers/topics/t").unwrap().value.contains(r#""replicas":[6,4,5]"#));
}

#[test]
fn old_replicas_stay_while_a_new_one_is_down_and_a_cancellation_outlives_its_controller() {
    let (mut world, id) = cluster(&[]);
    world.kill(5);
    world.administer(reassign("t", 0, &[6, 5])).unwrap();
    world.await_state(id, 3, &[6, 3, 4], &[]);
    world.await_replicas(id, &[6, 5, 3, 4], &[6], &[3, 4]);
    world.assert_state_stands(id);
    world.orphan(reassign("t", 0, &[]));
    world.await_replicas(id, &[3, 4, 5], &[], &[]);
    world.audit();
    assert_eq!(world.holders(id), [3, 4, 5]);
}

#[test]
fn the_minimum_follows_the_replication_factor_once_the_move_is_complete() {
    let (mut world, id) = cluster(&[]);
    world.orphan(reassign("t", 0, &[4]));
    world.await_state(id, 4, &[4], &[]);
    [5, 6].into_iter().for_each(|broker| world.kill(broker));
    world.orphan(reassign("t", 0, &[4, 5, 6]));
    world.await_replicas(id, &[4, 5, 6], &[5, 6], &[]);
    assert_eq!(world.state(id).min_isr, 1);
    world.produce_more();
    world.audit();
    assert_eq!((world.state(id).min_isr, world.holders(id)), (2, vec![4, 5, 6]));
}

#[test]
fn a_new_replica_that_hears_of_the_move_before_its_leader_still_catches_up() {
    let (mut world, id) = cluster(&[]);
    world.set_controller_apart();
    world.network.filter = Some(Box::new(|_, to, message| to == 3 && is_commands(message)));
    world.administer(reassign("t", 0, &[3, 4, 6])).unwrap();
    world.run_for(ms(100));
    assert!(world.holders(id).contains(&6) && world.process(3).metadata.partition(id).unwrap().adding.is_empty());
    world.release();
    world.await_replicas(id, &[3, 4, 6], &[], &[]);
    world.audit();
}

#[test]
fn a_replica_that_left_and_returned_while_its_broker_was_down_is_not_removed() {
    let (mut world, id) = cluster(&[]);
    world.kill(5);
    world.administer(reassign("t", 0, &[3, 4])).unwrap();
    assert_eq!(world.tree().subtree(nodes::DELETE_REPLICAS).count(), 1);
    world.orphan(reassign("t", 0, &[3, 4, 5]));
    world.audit();
    assert_eq!((world.history.logs.removals, world.holders(id)), (0, vec![3, 4, 5]));
}

#[test]
fn a_throttle_sets_the_pace_of_a_move_and_holds_back_no_commit() {
    let (mut world, id) = cluster(&[]);
    let throttle = |rate: &str| configure(None, &[("leader.replication.throttled.rate", rate)]);
    world.run_for(ms(5000));
    world.administer(throttle("1")).unwrap();
    world.orphan(reassign("t", 0, &[3, 4, 6]));
    world.await_replicas(id, &[3, 4, 6, 5], &[6], &[5]);
    world.assert_state_stands(id);
    world.produce_more();

    world.drain();
    let copied = world.machines[6].disk.logs[&id].end_offset();
    let batches = world.machines[3].disk.logs[&id].batches();
    let left: usize = batches.iter().filter(|(header, _)| header.base_offset >= copied).map(|it| it.1.len()).sum();
    let began = world.schedule.now;
    world.administer(throttle(&(left / 4).to_string())).unwrap();
    world.await_replicas(id, &[3, 4, 6], &[], &[]);
    let took = world.schedule.now - began;
    assert!((ms(3500)..ms(5000)).contains(&took), "four seconds' worth took {took:?}");
    world.producers[0].stopped = false;
    world.audit();
}

#[test]
fn a_new_leader_epoch_reaches_every_broker_even_if_the_leader_stays() {
    let (mut world, id) = cluster(&[]);
    let before = world.state(id);
    world.administer(reassign("t", 0, &[3, 4])).unwrap();
    world.run_for(ms(100));
    for broker in 0..7 {
        let state = world.process(broker).metadata.partition(id).unwrap();
        assert_eq!((state.leader, state.leader_epoch), (before.leader, before.leader_epoch.next()), "broker {broker}");
    }
}
