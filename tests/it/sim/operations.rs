//! Elections, growth and settings on request, and what is refused.

use millrace::broker::control::Message;
use millrace::broker::link::{ControlReply, ControlRequest};
use millrace::config::Config;
use millrace::controller::nodes;
use millrace_wire::admin::AdminRequest;
use millrace_wire::controller::FromController;
use millrace_wire::{BrokerId, ErrorCode, PartitionId};

use super::events::ms;
use super::operator::{cluster, configure, elect, grow, ids, reassign, resign};
use super::world::{PATIENCE, World, new_topic};

/// Broker 4 leads, and the preferred broker 3 is back in the ISR.
fn misled() -> (World, PartitionId) {
    let (mut world, id) = cluster(&[]);
    world.kill(3);
    world.await_state(id, 4, &[4, 5], &[]);
    assert_eq!(world.administer(elect("t", false)).unwrap_err().code, ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE);
    world.heal();
    (world, id)
}

#[test]
fn a_preferred_election_outlives_its_controller() {
    let (mut world, id) = misled();
    world.orphan(elect("t", false));
    world.await_state(id, 3, &[3, 4, 5], &[]);
    world.run_until("its record is gone", |world| world.tree().get(nodes::PREFERRED_ELECTION).is_none());
    world.audit();
}

#[test]
fn leaders_return_to_their_preferred_replicas_at_each_check_unless_that_is_turned_off() {
    let (mut world, id) = misled();
    let interval = ("leader.imbalance.check.interval.seconds", "1");
    world.administer(configure(None, &[interval, ("auto.leader.rebalance.enable", "false")])).unwrap();
    world.assert_state_stands(id);
    assert_eq!(world.state(id).leader, BrokerId(4));
    world.orphan(configure(None, &[interval]));
    world.await_state(id, 3, &[3, 4, 5], &[]);
    world.audit();
}

#[test]
fn an_unclean_election_outlives_its_controller_takes_the_most_complete_replica_and_is_counted() {
    let by_setting = configure(Some("t"), &[("min.insync.replicas", "1"), ("unclean.leader.election.enable", "true")]);
    for request in [elect("t", true), by_setting] {
        let (mut world, id) = cluster(&[("min.insync.replicas", "1")]);
        for (broker, isr) in [(4, &[3, 5][..]), (5, &[3][..])] {
            world.kill(broker);
            world.await_state(id, 3, isr, &[]);
            world.produce_more();
        }
        world.drain();
        world.kill(3);
        world.await_state(id, -1, &[], &[3]);
        assert_eq!(world.administer(elect("t", true)).unwrap_err().code, ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE);
        [4, 5].into_iter().for_each(|broker| world.boot(broker));
        world.assert_state_stands(id);

        let stored = |world: &World, broker: usize| world.machines[broker].disk.logs[&id].batches();
        let kept = stored(&world, 5);
        assert!(stored(&world, 4).len() < kept.len() && kept.len() < stored(&world, 3).len());
        world.history.logs.forget(id);
        world.orphan(request);
        world.await_state(id, 5, &[4, 5], &[]);
        world.heal();
        assert!([3, 4, 5].into_iter().all(|broker| stored(&world, broker) == kept));
        assert_eq!(world.process(3).metadata.unclean_elections, 1);
        assert!(world.tree().get(nodes::UNCLEAN_ELECTION).is_none());
    }
}

#[test]
fn more_partitions_outlive_their_controller_and_reach_every_broker() {
    let (mut world, id) = cluster(&[]);
    world.orphan(grow("t", 3));
    world.run_until("there are three", |world| world.metadata().topics[&id.topic].partitions.len() == 3);
    world.produce_to(id.topic);
    world.audit();
    let placed: Vec<_> = (0..3).map(|index| world.state(PartitionId { index, ..id }).replicas).collect();
    assert_eq!(placed, [ids(&[3, 4, 5]), ids(&[4, 5, 6]), ids(&[5, 6, 3])]);
}

#[test]
fn a_request_whose_controller_dies_before_it_answers_gets_its_first_answer_from_the_next() {
    let (mut world, id) = cluster(&[]);
    let controller = world.set_controller_apart();
    world.network.filter =
        Some(Box::new(|_, _, message| matches!(message, Message::FromController(FromController::Administered(_)))));
    let token = world.submit(6, ControlRequest::Admin(grow("t", 2)), PATIENCE);
    world.run_until("the controller answers", |world| !world.network.held.is_empty());
    world.kill(controller);
    world.network.filter = None;
    let Ok(ControlReply::Admin(response)) = world.reply(token) else { panic!("{:?}", world.replies) };
    assert_eq!(response.results[0].outcome(), Ok(()));
    assert_eq!(world.process(6).metadata.topics[&id.topic].partitions.len(), 2);
}

#[test]
fn a_new_minimum_outlives_its_controller_and_takes_effect_without_a_restart() {
    for topic in [Some("t"), None] {
        let (mut world, id) = cluster(&[]);
        world.orphan(configure(topic, &[("min.insync.replicas", "3")]));
        world.run_until("the minimum is 3", |world| world.state(id).min_isr == 3);
        world.kill(5);
        world.await_state(id, 3, &[3, 4], &[5]);
        world.run_for(ms(100));
        let acknowledged = world.acknowledged();
        world.assert_state_stands(id);
        assert_eq!(world.acknowledged(), acknowledged);

        world.orphan(configure(topic, &[]));
        world.await_state(id, 3, &[3, 4], &[]);
        world.produce_more();
        world.audit();
    }
}

#[test]
fn a_controller_that_resigns_is_succeeded_by_another_or_else_by_itself() {
    for brokers in [3, 1] {
        let mut world = World::start(5, brokers, brokers);
        let topic = world.create(new_topic("t", 3, brokers as i16, &[]));
        world.produce_to(topic);
        for _ in 0..3 {
            let (old, epoch) = (world.controller(), nodes::controller_epoch(world.tree()).unwrap());
            let topics = world.metadata().topics.clone();
            world.administer(resign()).unwrap();
            world.run_for(ms(100));
            assert_eq!(nodes::controller_epoch(world.tree()).unwrap(), epoch.next());
            assert_eq!((world.controller() == old, &world.metadata().topics), (brokers == 1, &topics));
        }
        world.audit();
    }
}

#[test]
fn an_impossible_request_is_refused_with_its_reason_and_changes_nothing() {
    let (mut world, _) = cluster(&[]);
    let contents = |world: &World| -> Vec<_> {
        world.tree().subtree("/").map(|(path, node)| (path.to_owned(), node.clone())).collect()
    };
    let before = contents(&world);
    let twice = AdminRequest { reassign: vec![reassign("t", 0, &[3]).reassign.remove(0); 2], ..Default::default() };
    for (request, code, cause) in [
        (reassign("t", 0, &[3, 9]), ErrorCode::INVALID_REPLICA_ASSIGNMENT, "broker 9, which has never been"),
        (reassign("t", 0, &[3, 3]), ErrorCode::INVALID_REPLICA_ASSIGNMENT, "broker 3 twice"),
        (reassign("t", 0, &[3, 1]), ErrorCode::INVALID_REPLICA_ASSIGNMENT, "broker 1, which only votes"),
        (reassign("t", -1, &[3]), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "no partition -1"),
        (reassign("u", 0, &[3]), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "does not exist"),
        (reassign("t", 0, &[]), ErrorCode::NO_REASSIGNMENT_IN_PROGRESS, "not being moved"),
        (twice, ErrorCode::INVALID_REQUEST, "more than once"),
        (AdminRequest { resign_controller: true, ..grow("t", 2) }, ErrorCode::INVALID_REQUEST, "one kind"),
        (grow("t", 1), ErrorCode::INVALID_PARTITIONS, "already has 1"),
        (grow("t", i32::MIN), ErrorCode::INVALID_PARTITIONS, "already has 1"),
        (grow("t", i32::MAX), ErrorCode::INVALID_PARTITIONS, "from 1 to 10000"),
        (elect("t", false), ErrorCode::ELECTION_NOT_NEEDED, "preferred replica already"),
        (elect("t", true), ErrorCode::ELECTION_NOT_NEEDED, "has a leader"),
        (configure(Some("t"), &[("retention.ms", "soon")]), ErrorCode::INVALID_CONFIG, "retention.ms"),
        (configure(None, &[("log.dirs", "/tmp")]), ErrorCode::INVALID_CONFIG, "restart"),
    ] {
        let refusal = world.administer(request).unwrap_err();
        assert!(refusal.code == code && refusal.message.contains(cause), "{refusal}");
    }
    let too_wide = world.ask(0, ControlRequest::CreateTopic(new_topic("u", 1, 5, &[]))).unwrap_err();
    assert!(too_wide.message.contains("has 4 that take partitions"), "{too_wide}");
    for request in [reassign("t", 0, &[6]), grow("t", 2), configure(None, &[("num.partitions", "2")]), resign()] {
        world.administer(AdminRequest { validate_only: true, ..request }).unwrap();
    }
    world.run_for(ms(100));
    assert!(before.len() > 10 && contents(&world) == before);
}

#[test]
fn a_request_whose_answer_is_too_large_to_record_is_refused_and_changes_nothing() {
    let (mut world, id) = cluster(&[]);
    // Each of these characters takes six bytes in the record, and as many again in the reason.
    let misnamed = (0..6000).map(|index| reassign(&"\u{1}".repeat(240), index, &[3]).reassign.remove(0));
    let mut request = reassign("t", 0, &[6]);
    request.reassign.extend(misnamed);
    let refusal = world.administer(request).unwrap_err();
    assert!(refusal.code == ErrorCode::INVALID_REQUEST && refusal.message.contains("in parts"), "{refusal}");
    assert_eq!(world.state(id).replicas, ids(&[3, 4, 5]));
}

#[test]
fn each_replica_of_a_partition_is_on_another_rack() {
    let mut world =
        World::start_with(1, 6, 3, |broker, config| Config { rack: Some(format!("rack-{}", broker / 2)), ..config });
    let topic = world.create(new_topic("t", 6, 3, &[]));
    world.administer(grow("t", 12)).unwrap();
    let states = &world.metadata().topics[&topic].partitions;
    for state in states {
        assert!((0..3).all(|rack| state.replicas.iter().any(|id| id.0 / 2 == rack)), "{state:?}");
    }
    assert!((0..6).all(|broker| states.iter().filter(|state| state.leader.0 == broker).count() == 2));
}

#[test]
fn ten_thousand_partitions_are_made_and_fail_over_in_a_few_writes() {
    let mut world = World::start(4, 3, 3);
    let before = world.tree().revision();
    let topic = world.create(new_topic("wide", 10_000, 3, &[]));
    let victim = world.controller();
    world.kill(victim);
    world.run_until("another is the controller", |world| world.controller() != victim);
    let states = &world.metadata().topics[&topic].partitions;
    assert!(states.len() == 10_000 && states.iter().all(|state| state.isr.len() == 2));
    let writes = world.tree().revision().0 - before.0;
    assert!(writes < 20, "{writes} writes");
}

#[test]
fn a_broker_that_wakes_past_a_requests_deadline_does_not_have_it_carried_out_again() {
    let mut world = World::start(2, 4, 3);
    world.create_register();
    let (controller, sleeper) = (world.controller(), if world.controller() == 3 { 2 } else { 3 });
    world.network.filter =
        Some(Box::new(|_, _, message| matches!(message, Message::FromController(FromController::Administered(_)))));
    world.write_register(sleeper);
    world.run_until("the controller answers", |world| !world.network.held.is_empty());
    world.freeze(sleeper);
    world.network.filter = None;
    world.run_for(ms(2000));
    let read = |world: &mut World| {
        let token = world.read_register(controller);
        let Ok(ControlReply::QuorumRead(read)) = world.reply(token) else { panic!("the read failed") };
        read.value
    };
    // More than the controller keeps answers for.
    for _ in 0..70 {
        let token = world.write_register(controller);
        world.reply(token).unwrap();
    }
    let last = read(&mut world);
    world.heal();
    assert_eq!(read(&mut world), last);
}
