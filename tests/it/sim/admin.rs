//! Requests to the control plane, through any broker and through failures.

use millrace::broker::control::Message;
use millrace::broker::link::{ControlReply, ControlRequest};
use millrace::controller::nodes;
use millrace_wire::client::{QuorumReadResponse, QuorumWatchRequest, QuorumWatchResponse};
use millrace_wire::controller::{FromController, ToController};
use millrace_wire::{ErrorCode, NewTopic, Refusal, Revision, TopicId};

use super::events::ms;
use super::world::{PATIENCE, World, new_topic};

/// A cluster of three, and a broker that is not its controller.
fn cluster() -> (World, usize) {
    let world = World::start(2, 3, 3);
    let other = (world.controller() + 1) % 3;
    (world, other)
}

impl World {
    fn refusal(&mut self, broker: usize, request: ControlRequest) -> Refusal {
        self.ask(broker, request).unwrap_err()
    }

    fn delete(&mut self, broker: usize, name: &str) {
        self.ask(broker, ControlRequest::DeleteTopic(name.into())).unwrap();
        assert!(self.process(broker).metadata.topic_named(name).is_none());
    }

    fn read(&mut self, broker: usize, path: &str) -> Result<QuorumReadResponse, ErrorCode> {
        match self.ask(broker, ControlRequest::QuorumRead(path.into())) {
            Ok(ControlReply::QuorumRead(read)) => Ok(read),
            other => Err(other.unwrap_err().code),
        }
    }

    fn watch(&mut self, path: &str, after_revision: Revision) -> u64 {
        let watch = QuorumWatchRequest { path: path.into(), after_revision, max_wait_ms: 1000 };
        self.submit(0, ControlRequest::QuorumWatch(watch), PATIENCE)
    }

    fn watched(&mut self, token: u64) -> QuorumWatchResponse {
        let Ok(ControlReply::QuorumWatch(response)) = self.reply(token) else { panic!("the watch failed") };
        response
    }

    fn leaders(&mut self, topic: NewTopic) -> Vec<i32> {
        let id = self.create(topic);
        self.metadata().topics[&id].partitions.iter().map(|state| state.leader.0).collect()
    }

    fn stores(&self, topic: TopicId) -> bool {
        self.machines.iter().flat_map(|machine| machine.disk.logs.keys()).any(|id| id.topic == topic)
    }
}

#[test]
fn placement_runs_on_from_one_user_topic_to_the_next() {
    let (mut world, _) = cluster();
    assert_eq!(world.leaders(new_topic("a", 4, 2, &[])), [0, 1, 2, 0]);
    assert_eq!(world.leaders(new_topic("__consumer_offsets", 2, 2, &[])), [0, 1]);
    assert_eq!(world.leaders(new_topic("b", -1, -1, &[])), [1]);
}

#[test]
fn a_topic_that_cannot_be_made_is_refused_with_its_cause() {
    let (mut world, broker) = cluster();
    world.create(new_topic("taken", 1, 1, &[]));
    for (topic, code, cause) in [
        (new_topic("taken", 1, 1, &[]), ErrorCode::TOPIC_ALREADY_EXISTS, "already exists"),
        (new_topic("../x", 1, 1, &[]), ErrorCode::INVALID_TOPIC_EXCEPTION, "ASCII letters"),
        (new_topic("t", 0, 1, &[]), ErrorCode::INVALID_PARTITIONS, "not 0"),
        (new_topic("t", i32::MAX, 1, &[]), ErrorCode::INVALID_PARTITIONS, "from 1 to 10000"),
        (new_topic("t", 1, 0, &[]), ErrorCode::INVALID_REPLICATION_FACTOR, "at least 1"),
        (new_topic("t", 1, 4, &[]), ErrorCode::INVALID_REPLICATION_FACTOR, "the cluster has 3"),
        (new_topic("t", 1, 1, &[("durability", "never")]), ErrorCode::INVALID_CONFIG, "durability"),
    ] {
        let refusal = world.refusal(broker, ControlRequest::CreateTopic(topic));
        assert!(refusal.code == code && refusal.message.contains(cause), "{refusal}");
    }
    assert_eq!(world.read(broker, nodes::TOPICS).unwrap().children, ["taken"]);
}

#[test]
fn a_creation_whose_controller_dies_before_it_answers_still_succeeds() {
    let (mut world, broker) = cluster();
    world.network.filter =
        Some(Box::new(|_, _, message| matches!(message, Message::FromController(FromController::TopicAnswer(_)))));
    let token = world.submit(broker, ControlRequest::CreateTopic(new_topic("t", 2, 3, &[])), PATIENCE);
    world.run_until("the controller answers", |world| !world.network.held.is_empty());
    world.kill(world.controller());
    world.network.filter = None;
    let Ok(ControlReply::Topic(id, _)) = world.reply(token) else { panic!("{:?}", world.replies) };
    assert_eq!(world.process(broker).metadata.topic_ids["t"], id);
}

#[test]
fn a_deletion_outlives_its_controller_frees_the_name_and_cleans_up_when_a_down_replica_returns() {
    let mut world = World::start(3, 5, 5);
    let (controller, topic) = (world.controller(), world.create(new_topic("t", 5, 3, &[])));
    let (down, broker) = ((controller + 1) % 5, (controller + 2) % 5);
    world.run_for(ms(10));
    world.kill(down);
    world.delete(broker, "t");
    world.kill(controller);
    world.boot(controller);
    world.run_for(ms(2000));
    let awaited = world.read(broker, &format!("{}/t/{topic}", nodes::DELETE_TOPICS)).unwrap().children;
    assert!(awaited == [down.to_string()] && world.stores(topic));
    let namesake = world.create(new_topic("t", 5, 3, &[]));
    assert_ne!(namesake, topic);

    world.heal();
    world.produce_to(namesake);
    world.audit();
    assert!(!world.stores(topic));
    world.run_for(ms(50));
    assert_eq!(world.read(broker, nodes::DELETE_TOPICS), Err(ErrorCode::RESOURCE_NOT_FOUND));
}

#[test]
fn a_delayed_deletion_spares_the_topics_namesake() {
    let (mut world, broker) = cluster();
    world.create(new_topic("t", 1, 3, &[]));
    world.network.filter =
        Some(Box::new(|_, _, message| matches!(message, Message::ToController(ToController::DeleteTopic(_)))));
    let delayed = world.submit(broker, ControlRequest::DeleteTopic("t".into()), PATIENCE);
    world.run_until("the deletion is sent", |world| !world.network.held.is_empty());
    world.delete(world.controller(), "t");
    let namesake = world.create(new_topic("t", 1, 3, &[]));
    world.produce_to(namesake);
    world.release();
    world.reply(delayed).unwrap();
    world.audit();
    assert_eq!(world.metadata().topic_ids["t"], namesake);
}

#[test]
fn a_deletion_needs_an_existing_topic_and_the_setting() {
    let (mut world, broker) = cluster();
    world.create(new_topic("t", 1, 3, &[]));
    let missing = world.refusal(broker, ControlRequest::DeleteTopic("u".into()));
    assert_eq!(missing.code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    for broker in 0..3 {
        world.kill(broker);
        world.machines[broker].config.delete_topic_enable = false;
    }
    world.heal();
    let disabled = world.refusal(broker, ControlRequest::DeleteTopic("t".into()));
    assert!(disabled.code == ErrorCode::TOPIC_DELETION_DISABLED && disabled.message.contains("delete.topic.enable"));
}

#[test]
fn brokers_that_race_for_producer_ids_or_restart_never_hand_one_out_twice() {
    let (mut world, _) = cluster();
    for _ in 0..2 {
        let tokens = [0, 1, 2, 0].map(|broker| world.submit(broker, ControlRequest::NewProducerId, PATIENCE));
        assert!(tokens.into_iter().all(|token| world.reply(token).is_ok()));
        (0..3).for_each(|broker| world.kill(broker));
        world.heal();
    }
    assert_eq!(world.read(0, nodes::PRODUCER_IDS).unwrap().value.unwrap(), r#"{"version":1,"count":6000}"#);
}

#[test]
fn without_a_majority_requests_time_out_and_the_status_is_still_given() {
    let (mut world, _) = cluster();
    world.kill(1);
    world.kill(2);
    let create = ControlRequest::CreateTopic(new_topic("t", 1, 1, &[]));
    for request in [create, ControlRequest::NewProducerId, ControlRequest::QuorumRead("/".into())] {
        assert_eq!(world.refusal(0, request).code, ErrorCode::REQUEST_TIMED_OUT);
    }
    assert!(matches!(world.ask(0, ControlRequest::QuorumStatus), Ok(ControlReply::QuorumStatus(_))));
}

#[test]
fn the_tree_can_be_read_and_watched() {
    let (mut world, broker) = cluster();
    assert_eq!(world.read(broker, "/brokers/ids/").unwrap().children, ["0", "1", "2"]);
    assert!(world.read(broker, nodes::CONTROLLER).unwrap().ephemeral);
    assert_eq!(world.read(broker, "brokers"), Err(ErrorCode::INVALID_REQUEST));

    let token = world.watch(nodes::BROKER_IDS, Revision(0));
    let first = world.watched(token);
    assert!(first.snapshot && first.changes.len() == 3);
    let token = world.watch(nodes::BROKER_IDS, first.revision);
    let quiet = world.watched(token);
    assert!(!quiet.snapshot && quiet.changes.is_empty());
    let token = world.watch(nodes::BROKER_IDS, quiet.revision);
    world.withdraw(2);
    let changes: Vec<_> = world.watched(token).changes.into_iter().map(|change| (change.path, change.value)).collect();
    assert_eq!(changes, [("/brokers/ids/2".to_owned(), None)]);
}

#[test]
fn with_ten_thousand_partitions_an_isr_change_carries_only_its_own() {
    let mut world = World::start(4, 3, 1);
    world.create(new_topic("wide", 10_000, 1, &[]));
    let topic = world.create(new_topic("narrow", 1, 2, &[]));
    world.produce_to(topic);
    world.network.filter = Some(Box::new(|_, _, message| super::failover::is_commands(message)));
    world.cut(1, 2);
    world.run_until("the ISR shrinks", |world| !world.network.held.is_empty());
    let (.., Message::FromController(FromController::Commands(commands))) = &world.network.held[0] else { panic!() };
    let changed: Vec<_> = commands.update_metadata.topics.iter().map(|it| (it.id, it.partitions.len())).collect();
    assert_eq!(changed, [(topic, 1)]);
}
