//! Scripted failures of brokers and controllers, each a known way for such a cluster to lose data or hang.

use millrace::broker::control::{Message, Output};
use millrace::broker::link::{ControlReply, ControlRequest};
use millrace::controller::nodes::{self, ControllerNode};
use millrace::quorum::LinkEvent;
use millrace::replication::ReplicaLog;
use millrace_wire::controller::{FromController, ToController};
use millrace_wire::{BrokerId, Incarnation, LeaderEpoch, Offset, PartitionId, PartitionState};

use super::chaos::MAX_DRIFT;
use super::clock::TRUE_RATE;
use super::events::{Life, ms};
use super::machine::{Disk, Machine};
use super::world::{World, new_topic};

/// Brokers 0 to 2 are the quorum and the candidates for controller. Broker 3 leads the one partition that is written
/// to, and 4 and 5 follow, so that faults among them never cost the quorum its majority.
fn cluster() -> (World, PartitionId) {
    let mut world = World::start(1, 6, 3);
    while world.controller() > 2 {
        let controller = world.controller();
        world.kill(controller);
        world.run_until("another is the controller", |world| world.controller() != controller);
        world.heal();
    }
    world.create(new_topic("filler", 3, 1, &[]));
    let topic = world.create(new_topic("t", 1, 3, &[]));
    world.produce_to(topic);
    world.produce_more();
    (world, PartitionId { topic, index: 0 })
}

pub fn is_commands(message: &Message) -> bool {
    matches!(message, Message::FromController(FromController::Commands(_)))
}

impl World {
    pub fn controller(&self) -> usize {
        self.metadata().controller.expect("a controller has been heard from").0 as usize
    }

    /// Delivers what the filter held back, and lets everything through from now on.
    pub fn release(&mut self) {
        self.network.filter = None;
        let held = std::mem::take(&mut self.network.held);
        assert!(!held.is_empty(), "nothing was held back");
        held.into_iter().for_each(|(from, to, message)| self.send(from, to, message));
    }

    pub fn state(&self, id: PartitionId) -> PartitionState {
        self.metadata().partition(id).expect("the partition exists").clone()
    }

    pub fn await_state(&mut self, id: PartitionId, leader: i32, isr: &[i32], elr: &[i32]) {
        self.run_until(&format!("{leader} leads with the ISR {isr:?} and the ELR {elr:?}"), |world| {
            let (state, ids) = (world.state(id), |ids: Vec<BrokerId>| ids.into_iter().map(|id| id.0));
            state.leader.0 == leader && ids(state.isr).eq(isr.to_vec()) && ids(state.elr).eq(elr.to_vec())
        });
    }

    pub fn await_live(&mut self, broker: i32, live: bool) {
        self.run_until("a broker comes or goes", |world| {
            world.metadata().brokers.contains_key(&BrokerId(broker)) == live
        });
    }

    pub fn produce_more(&mut self) {
        let wanted = self.acknowledged() + 10;
        self.run_until("more is acknowledged", |world| world.acknowledged() >= wanted);
    }

    /// Broker 5 restarts and catches up, and the proposal to take it back into the ISR is held.
    fn hold_expansion(&mut self, id: PartitionId) {
        self.kill(5);
        self.await_state(id, 3, &[3, 4], &[]);
        self.network.filter =
            Some(Box::new(|_, _, message| matches!(message, Message::ToController(ToController::AlterIsr(_)))));
        self.boot(5);
        self.run_until("the leader proposes", |world| !world.network.held.is_empty());
    }

    pub fn assert_state_stands(&mut self, id: PartitionId) {
        let before = self.state(id);
        self.run_for(ms(3000));
        assert_eq!(self.state(id), before);
    }
}

#[test]
fn a_killed_leader_is_replaced_without_waiting_for_a_timer() {
    let (mut world, id) = cluster();
    world.kill(3);
    // In virtual time, and shorter than any resend or session timeout.
    world.run_for(ms(50));
    for broker in [0, 1, 2, 4, 5] {
        let state = world.process(broker).metadata.partition(id).unwrap();
        assert_eq!((state.leader, state.leader_epoch), (BrokerId(4), LeaderEpoch(1)), "broker {broker}");
    }
    world.audit();
}

#[test]
fn a_broker_that_takes_no_commands_delays_no_other_and_then_hears_only_the_latest() {
    let (mut world, id) = cluster();
    let deaf = (world.controller() + 1) % 3;
    world.network.filter = Some(Box::new(move |_, to, message| to == deaf && is_commands(message)));
    world.kill(3);
    world.await_state(id, 4, &[4, 5], &[]);
    world.produce_more();
    world.kill(4);
    world.await_state(id, 5, &[5], &[4]);
    world.run_for(ms(1000));
    assert!(world.network.held.len() > 1 && world.network.held.iter().all(|sent| *sent == world.network.held[0]));
    world.audit();
}

#[test]
fn the_high_watermark_stands_still_below_the_minimum_so_a_removed_follower_can_take_over() {
    let (mut world, id) = cluster();
    world.kill(5);
    world.await_state(id, 3, &[3, 4], &[]);
    world.produce_more();
    world.kill(4);
    world.await_state(id, 3, &[3], &[4]);
    world.run_for(ms(500));
    world.kill(3);
    world.boot(5);
    world.await_state(id, -1, &[], &[3, 4]);
    world.assert_state_stands(id);
    world.boot(4);
    world.await_state(id, 4, &[4, 5], &[]);
    world.audit();
}

#[test]
fn the_last_isr_member_is_not_elected_when_it_returns_with_an_empty_disk() {
    let (mut world, id) = cluster();
    world.kill(4);
    world.await_state(id, 3, &[3, 5], &[]);
    world.kill(5);
    world.await_state(id, 3, &[3], &[5]);
    world.kill(3);
    world.wipe_logs(3);
    world.boot(3);
    world.await_state(id, -1, &[], &[5]);
    world.assert_state_stands(id);
    world.audit();
    assert_eq!(world.state(id).leader, BrokerId(5));
}

#[test]
fn when_every_electable_replica_lost_records_the_election_waits_for_all_and_takes_the_most_complete() {
    let (mut world, id) = cluster();
    [3, 4, 5].into_iter().for_each(|broker| world.cut_power(broker));
    let end = world.machines[5].disk.logs[&id].end_offset();
    for (broker, kept) in [(3, Offset(0)), (4, Offset(4)), (5, end)] {
        world.damage(broker, id, kept);
    }
    world.boot(5);
    world.boot(3);
    world.run_for(ms(3000));
    world.kill(5);
    world.boot(4);
    world.await_state(id, -1, &[], &[]);
    world.assert_state_stands(id);
    world.audit();
    assert_eq!(world.state(id).leader, BrokerId(5));
}

#[test]
fn losses_are_reported_until_a_controller_has_taken_note_of_them() {
    let (mut world, id) = cluster();
    world.kill(4);
    world.await_state(id, 3, &[3, 5], &[]);
    world.kill(3);
    world.await_state(id, 5, &[5], &[3]);
    world.damage(3, id, Offset(2));
    let controller = world.controller();
    world.freeze(controller);
    world.boot(3);
    world.run_for(ms(100));
    world.kill(3);
    assert_eq!(world.machines[3].disk.lossy.len(), 1);
    world.kill(5);
    world.boot(3);
    world.await_state(id, -1, &[], &[5]);
    world.run_until("the marks are cleared", |world| world.machines[3].disk.lossy.is_empty());
    world.audit();
}

#[test]
fn a_leader_that_restarts_while_no_controller_watches_does_not_lead_again_in_its_epoch() {
    let (mut world, id) = cluster();
    let controller = world.controller();
    world.freeze(controller);
    world.kill(3);
    world.boot(3);
    world.await_state(id, 4, &[3, 4, 5], &[]);
    assert_eq!(world.state(id).leader_epoch, LeaderEpoch(1));
    world.audit();
}

#[test]
fn commands_for_a_brokers_previous_life_are_refused() {
    let (mut world, id) = cluster();
    world.network.filter = Some(Box::new(|_, to, message| to == 3 && is_commands(message)));
    world.kill(5);
    world.await_state(id, 3, &[3, 4], &[]);
    world.run_for(ms(10));
    let stale = std::mem::take(&mut world.network.held);
    world.kill(3);
    world.boot(3);
    world.await_state(id, 4, &[4], &[3]);
    world.await_live(3, true);
    world.network.held = stale;
    world.release();
    world.run_for(ms(5));
    assert!(world.process(3).shards.iter().all(|shard| shard.replicas.logs().all(|(.., leading)| !leading)));
    world.audit();
}

#[test]
fn a_frozen_controller_that_wakes_changes_nothing() {
    let (mut world, id) = cluster();
    let old = world.controller();
    world.network.filter = Some(Box::new(move |from, to, message| (from, to) == (old, 4) && is_commands(message)));
    world.kill(5);
    world.await_state(id, 3, &[3, 4], &[]);
    world.run_for(ms(10));
    world.freeze(old);
    world.boot(5);
    world.run_until("another is the controller", |world| world.controller() != old);
    world.await_state(id, 3, &[3, 4, 5], &[]);
    let new = world.controller();
    world.release();
    world.run_for(ms(20));
    world.ask(4, ControlRequest::CreateTopic(new_topic("u", 1, 1, &[]))).unwrap();
    world.thaw(old);
    world.assert_state_stands(id);
    assert_eq!(world.process(4).metadata.controller, Some(BrokerId(new as i32)));
    let tree = world.process(old).plane.quorum().tree();
    assert_eq!(nodes::read::<ControllerNode>(tree, nodes::CONTROLLER).unwrap().unwrap().brokerid.0, new as i32);
    world.audit();
}

#[test]
fn an_isr_change_whose_answer_is_lost_commits_once_and_reaches_the_leader() {
    let (mut world, id) = cluster();
    world.kill(5);
    world.await_state(id, 3, &[3, 4], &[]);
    world.boot(5);
    world.network.filter = Some(Box::new(|_, to, message| {
        let Message::FromController(FromController::Commands(commands)) = message else { return false };
        to == 3 && !commands.leader_and_isr.is_empty()
    }));
    world.await_state(id, 3, &[3, 4, 5], &[]);
    world.assert_state_stands(id);
    world.produce_more();
    world.audit();
}

#[test]
fn a_leader_waits_for_a_proposed_follower_for_as_long_as_the_proposal_may_commit() {
    let (mut world, id) = cluster();
    world.hold_expansion(id);
    world.cut(3, 5);
    world.run_for(ms(100));
    let acknowledged = world.acknowledged();
    world.assert_state_stands(id);
    assert_eq!(world.acknowledged(), acknowledged);
    world.release();
    world.produce_more();
    world.audit();
}

#[test]
fn a_delayed_expansion_does_not_admit_a_follower_that_came_back_empty() {
    let (mut world, id) = cluster();
    world.hold_expansion(id);
    world.kill(5);
    world.wipe_logs(5);
    world.await_live(5, false);
    world.cut(3, 5);
    world.boot(5);
    world.await_live(5, true);
    world.release();
    world.assert_state_stands(id);
    world.produce_more();
    world.audit();
}

#[test]
fn a_broker_whose_session_expired_resigns_and_registers_again() {
    let (mut world, id) = cluster();
    let registration = world.process(3).shards[0].registration;
    world.isolate(3);
    world.await_state(id, 4, &[4, 5], &[]);
    world.audit();
    assert!(world.process(3).shards[0].registration > registration);
    assert_eq!(world.process(3).plane.sessions_expired(), 1);
}

#[test]
fn writes_go_on_while_the_quorum_has_no_majority() {
    let (mut world, id) = cluster();
    (0..3).for_each(|voter| world.kill(voter));
    world.assert_state_stands(id);
    world.produce_more();
    world.audit();
    assert_eq!(world.state(id).leader_epoch, LeaderEpoch(0));
}

#[test]
fn a_withdrawn_broker_hands_over_its_roles_until_it_is_restored() {
    let (mut world, id) = cluster();
    let controller = world.controller();
    world.withdraw(3);
    world.withdraw(controller);
    world.await_state(id, 4, &[4, 5], &[]);
    world.assert_state_stands(id);
    assert!(world.controller() != controller && world.process(3).plane.is_withdrawn());
    world.audit();
    assert_eq!(world.process(3).plane.sessions_expired(), 0);
}

#[test]
fn a_second_process_with_a_live_brokers_id_is_told_to_stop_and_one_that_has_moved_is_not() {
    let (mut world, id) = cluster();
    let mut config = world.machines[3].config.clone();
    config.peer_listener.host = "elsewhere".into();
    let endpoint = config.peer_advertised();
    let dial = |world: &mut World| {
        let greeting = LinkEvent::Up { incarnation: Incarnation(0), endpoint: endpoint.clone() };
        world.with_plane(0, |plane, now| plane.handle_link(BrokerId(3), greeting, now));
    };
    dial(&mut world);
    world.assert_state_stands(id);
    let (to, notice) = world.network.strays.pop().expect("the second process is told");
    assert_eq!(to, endpoint);

    let (random, now) = (&mut world.schedule.random, world.schedule.now);
    let mut second = Machine::new(config, Disk::empty(random), now);
    second.boot(Life { broker: 3, number: 0 }, random, now);
    let mut plane = second.process.unwrap().plane;
    plane.handle_message(BrokerId(0), notice, now);
    let last = std::iter::from_fn(|| plane.poll_output()).last();
    assert!(matches!(&last, Some(Output::Fatal(cause)) if cause.contains("broker.id=3 is in use")), "{last:?}");

    world.cut_power(3);
    dial(&mut world);
    world.await_live(3, false);
    world.audit();
    assert_eq!(world.network.strays, []);
}

#[test]
fn commands_that_outrun_a_brokers_registration_are_kept_until_its_mirror_shows_it() {
    let (mut world, id) = cluster();
    world.withdraw(5);
    world.await_state(id, 3, &[3, 4], &[]);
    world.repair(5);
    world.run_until("it has a session", |world| world.quorum_of(5).session().is_some());
    world.network.filter = Some(Box::new(|_, to, message| to == 5 && matches!(message, Message::Quorum(_))));
    world.await_live(5, true);
    world.run_for(ms(50));
    assert!(world.quorum_of(5).tree().get(&nodes::child(nodes::BROKER_IDS, 5)).is_none(), "its mirror is not behind");
    let news = std::mem::take(&mut world.network.held);
    world.network.filter = Some(Box::new(|_, to, message| to == 5 && is_commands(message)));
    news.into_iter().for_each(|(from, to, message)| world.send(from, to, message));
    world.await_state(id, 3, &[3, 4, 5], &[]);
    world.audit();
}

#[test]
fn a_confirmation_that_comes_late_does_not_stretch_a_lease() {
    let (mut world, _) = cluster();
    world.network.lags.extend((0..3).map(|voter| ((voter, 3), ms(600))));
    world.run_for(ms(1000));
    world.network.muted.insert(3);
    world.await_live(3, false);
    assert!(world.quorum_of(3).lease_until().unwrap() <= world.clock_of(3));
    world.audit();
}

#[test]
fn a_lease_on_a_slow_clock_ends_before_a_fast_one_times_its_session_out() {
    let (mut world, _) = cluster();
    (0..3).for_each(|voter| world.skew(voter, TRUE_RATE + MAX_DRIFT, 0));
    world.skew(3, TRUE_RATE - MAX_DRIFT, 0);
    world.run_for(ms(500));
    world.isolate(3);
    world.await_live(3, false);
    assert!(world.quorum_of(3).lease_until().unwrap() <= world.clock_of(3));
    world.audit();
}

#[test]
fn an_acknowledged_quorum_write_outlasts_a_power_cut_that_its_leader_does_not() {
    for seed in 0..6 {
        let mut world = World::start(seed, 3, 3);
        world.create_register();
        let leader = world.raft_leader().unwrap();
        let others = [(leader + 1) % 3, (leader + 2) % 3];
        world.schedule.hiccups = 0.0;
        others.into_iter().for_each(|voter| world.machines[voter].quorum_write_time = ms(200));
        let written = world.write_register(leader);
        world.reply(written).unwrap();
        (0..3).for_each(|voter| world.cut_power(voter));
        others.into_iter().for_each(|voter| world.repair(voter));
        world.run_for(ms(1000));
        let read = world.read_register(others[0]);
        let Ok(ControlReply::QuorumRead(node)) = world.reply(read) else { panic!("the read failed") };
        assert!(node.value.unwrap().contains(&format!("\"{written}\"")));
    }
}
