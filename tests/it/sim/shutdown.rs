//! Brokers that stop on SIGTERM. The times are virtual, and show that nothing waits for a timer.

use std::time::Duration;

use millrace::broker::control::Message;
use millrace::broker::link::ControlRequest;
use millrace_wire::BrokerId;
use millrace_wire::controller::ToController;

use super::events::ms;
use super::failover::is_commands;
use super::operator::{cluster, grow};
use super::world::{PATIENCE, World, new_topic};

impl World {
    /// Returns how long that took.
    fn await_exit(&mut self, broker: usize) -> Duration {
        let began = self.schedule.now;
        self.run_until("the broker exits", |world| world.life(broker).is_none());
        self.schedule.now - began
    }
}

#[test]
fn a_rolling_restart_leaves_no_partition_without_acknowledgements_for_long() {
    for seed in 0..4 {
        let mut world = World::start(seed, 3, 3);
        (world.schedule.hiccups, world.producer_pause_ms) = (0.0, 5);
        let topic = world.create(new_topic("t", 3, 3, &[]));
        world.produce_to(topic);
        for broker in 0..3 {
            world.shut_down(broker);
            assert!(world.await_exit(broker) < ms(500), "seed {seed}");
            assert!(world.metadata().topics[&topic].partitions.iter().all(|it| it.leader != BrokerId(broker as i32)));
            world.run_for(ms(50));
            // The next is stopped as soon as this one is live, when it has yet to catch up.
            world.boot(broker);
            world.await_live(broker as i32, true);
        }
        world.audit();
        let longest = world.producers.iter().map(|producer| producer.longest_gap).max().unwrap();
        assert!(longest < ms(50), "seed {seed}: {longest:?}");
    }
}

#[test]
fn a_handover_outlives_its_controller() {
    let (mut world, id) = cluster(&[]);
    let controller = world.set_controller_apart();
    world.network.filter =
        Some(Box::new(move |_, to, message| to == controller && matches!(message, Message::Quorum(_))));
    world.shut_down(3);
    world.run_for(ms(100));
    assert!(world.life(3).is_some() && world.state(id).leader == BrokerId(3));
    world.kill(controller);
    world.network.held.clear();
    world.network.filter = Some(Box::new(|_, to, message| to == 3 && is_commands(message)));
    world.await_state(id, 4, &[4, 5], &[]);
    assert!(world.metadata().brokers[&BrokerId(3)].shutting_down);
    world.release();
    assert!(world.await_exit(3) < ms(500));
    world.audit();
}

#[test]
fn a_broker_that_the_minimum_needs_stays_until_a_replica_has_caught_up_but_not_for_ever() {
    for catches_up in [true, false] {
        let (mut world, id) = cluster(&[]);
        world.set_controller_apart();
        [3, 4].into_iter().for_each(|leader| world.cut(leader, 5));
        world.await_state(id, 3, &[3, 4], &[]);
        world.shut_down(3);
        world.await_state(id, 4, &[3, 4], &[]);
        world.produce_more();
        if catches_up {
            world.repair(5);
            world.await_exit(3);
            assert!(world.state(id).isr.contains(&BrokerId(5)), "it left too early");
            world.await_state(id, 4, &[4, 5], &[]);
        } else {
            assert!((ms(1000)..ms(3500)).contains(&world.await_exit(3)));
            world.await_state(id, 4, &[4], &[3]);
        }
        world.audit();
    }
}

#[test]
fn a_broker_stays_for_a_change_that_is_in_flight_and_is_not_proposed_for_the_isr_meanwhile() {
    let (mut world, id) = cluster(&[]);
    world.set_controller_apart();
    world.network.filter = Some(Box::new(|_, _, message| {
        matches!(message, Message::ToController(ToController::Administer(_) | ToController::AlterIsr(_)))
    }));
    let token = world.submit(5, ControlRequest::Admin(grow("t", 2)), PATIENCE);
    world.shut_down(5);
    world.await_state(id, 3, &[3, 4], &[]);
    world.run_for(ms(500));
    assert!(world.network.held.iter().all(|(from, ..)| *from == 5), "{:?}", world.network.held);
    world.release();
    world.await_exit(5);
    assert!(world.replies[&token].is_ok());
}

#[test]
fn brokers_stop_without_a_successor_or_a_majority() {
    let mut lone = World::start(1, 1, 1);
    lone.create(new_topic("t", 1, 1, &[]));
    lone.shut_down(0);
    assert!(lone.await_exit(0) < ms(200));

    let mut world = World::start(1, 3, 3);
    let topic = world.create(new_topic("t", 3, 3, &[]));
    world.produce_to(topic);
    world.produce_more();
    (0..3).for_each(|broker| world.shut_down(broker));
    assert!((0..3).map(|broker| world.await_exit(broker)).sum::<Duration>() < ms(1500));
    world.heal();

    [1, 2].into_iter().for_each(|broker| world.kill(broker));
    world.shut_down(0);
    assert!(world.await_exit(0) < ms(3000));
    world.audit();
}
