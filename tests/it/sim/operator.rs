//! What an operator asks of the simulated cluster, by script or at random.

use millrace::broker::control::Message;
use millrace::broker::link::{ControlReply, ControlRequest};
use millrace::config::Config;
use millrace::controller::nodes;
use millrace::quorum::{Quorum, Tree};
use millrace_wire::admin::*;
use millrace_wire::common::ReplicaSet;
use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::{BrokerId, NewTopic, PartitionId, Refusal};

use super::events::ms;
use super::world::{PATIENCE, World, new_topic};

const ROAMING: &str = "roaming";

/// Brokers 0 to 2 only vote, and 3 to 6 hold partitions. The topic "t" has one partition, on 3, 4 and 5, under load.
pub fn cluster(settings: &[(&str, &str)]) -> (World, PartitionId) {
    let mut world = World::start_with(1, 7, 3, |broker, config| Config { holds_partitions: broker > 2, ..config });
    let topic = world.create(new_topic("t", 1, 3, settings));
    let id = PartitionId { topic, index: 0 };
    world.await_state(id, 3, &[3, 4, 5], &[]);
    world.produce_to(topic);
    world.produce_more();
    (world, id)
}

pub fn ids(brokers: &[i32]) -> Vec<BrokerId> {
    brokers.iter().copied().map(BrokerId).collect()
}

/// No replicas cancel the move.
pub fn reassign(topic: &str, index: i32, replicas: &[i32]) -> AdminRequest {
    let item = Reassignment { topic: topic.into(), index, replicas: ids(replicas), cancel: replicas.is_empty() };
    AdminRequest { reassign: vec![item], ..Default::default() }
}

pub fn elect(topic: &str, unclean: bool) -> AdminRequest {
    let partitions = vec![NamedPartition { topic: topic.into(), index: 0 }];
    AdminRequest { elect: Some(Election { unclean, all: false, partitions }), ..Default::default() }
}

pub fn grow(topic: &str, count: i32) -> AdminRequest {
    let item = NewPartitions { topic: topic.into(), count, assignments: Vec::new() };
    AdminRequest { add_partitions: vec![item], ..Default::default() }
}

/// Replaces all the settings of a topic, or else of the cluster.
pub fn configure(topic: Option<&str>, settings: &[(&str, &str)]) -> AdminRequest {
    let edit = |&(name, value): &(&str, &str)| SettingEdit {
        name: name.into(),
        operation: EditOperation::SET,
        value: value.into(),
    };
    let (topic, edits) = (topic.map(Into::into), settings.iter().map(edit).collect());
    let change = SettingsChange { topic, broker: BrokerId::NONE, replace: true, edits };
    AdminRequest { alter_settings: vec![change], ..Default::default() }
}

pub fn resign() -> AdminRequest {
    AdminRequest { resign_controller: true, ..Default::default() }
}

impl World {
    pub fn raft_leader(&self) -> Option<usize> {
        self.machines.iter().position(|machine| {
            machine.running().is_some_and(|it| it.plane.quorum().status().leader == machine.config.broker_id)
        })
    }

    /// The newest mirror.
    pub fn tree(&self) -> &Tree {
        let trees = self.machines.iter().filter_map(|machine| Some(machine.running()?.plane.quorum().tree()));
        trees.max_by_key(|tree| tree.revision()).expect("a broker is running")
    }

    /// Asks through broker 0, for one item.
    pub fn administer(&mut self, request: AdminRequest) -> Result<(), Refusal> {
        let ControlReply::Admin(response) = self.ask(0, ControlRequest::Admin(request))? else { unreachable!() };
        response.results[0].outcome()
    }

    /// Makes the controller one of the brokers 0 to 2, and not the quorum's leader, so that it can be kept from hearing
    /// what has committed.
    pub fn set_controller_apart(&mut self) -> usize {
        for _ in 0..100 {
            self.run_for(ms(100));
            if self.controller() < 3 && Some(self.controller()) != self.raft_leader() {
                return self.controller();
            }
            self.administer(resign()).unwrap();
        }
        panic!("no follower of the quorum ever becomes the controller");
    }

    /// The controller records the request, and is killed before it can act on it. Nobody is left to repeat the request,
    /// so the next controller has only the record to go by.
    pub fn orphan(&mut self, request: AdminRequest) {
        let (controller, before) = (self.set_controller_apart(), self.tree().revision());
        self.network.filter =
            Some(Box::new(move |_, to, message| to == controller && matches!(message, Message::Quorum(_))));
        self.submit(controller, ControlRequest::Admin(request), PATIENCE);
        self.run_until("the request is recorded", |world| {
            world.tree().subtree(nodes::ANSWERS).any(|(_, node)| node.created > before)
        });
        let is_untouched = |(path, node): (&str, &millrace::quorum::Node)| {
            !path.ends_with("/state") || self.quorum_of(controller).tree().get(path) == Some(node)
        };
        assert!(self.tree().subtree(nodes::TOPICS).all(is_untouched), "the request is no longer pending");
        self.kill(controller);
        (self.network.filter, self.network.held) = (None, Vec::new());
        self.run_until("another is the controller", |world| world.controller() != controller);
        self.boot(controller);
        self.await_live(controller as i32, true);
    }

    pub fn quorum_of(&self, broker: usize) -> &Quorum {
        self.machines[broker].running().expect("the broker is running").plane.quorum()
    }

    /// A broker that every random move keeps as a replica. No move can take its copies, so only they count as spares.
    pub fn anchor(&self) -> usize {
        self.machines.len() - 1
    }

    /// Makes the topics that `random_operation` works on: one with producers, and the one with the groups.
    pub fn start_roaming(&mut self) {
        for name in [ROAMING, OFFSETS_TOPIC] {
            let assignments = [0, 1].map(|first| ReplicaSet { brokers: ids(&[first, self.anchor() as i32]) }).into();
            let topic = self.create(NewTopic { assignments, ..new_topic(name, -1, -1, &[]) });
            self.roaming.push(topic);
        }
        self.produce_to(self.roaming[0]);
    }

    pub fn random_operation(&mut self) {
        if self.roaming.is_empty() {
            return;
        }
        let (anchor, random) = (self.anchor(), &mut self.schedule.random);
        let (broker, index) = (random.usize(..self.machines.len()), random.i32(0..2));
        let topic = random.choice([ROAMING, ROAMING, OFFSETS_TOPIC]).unwrap();
        let request = match random.u8(..12) {
            0..6 => {
                let mut replicas: Vec<_> =
                    (0..=anchor as i32).filter(|&id| id == anchor as i32 || random.bool()).collect();
                random.shuffle(&mut replicas);
                reassign(topic, index, &replicas)
            }
            6 => reassign(topic, index, &[]),
            7 => AdminRequest { elect: Some(Election { all: true, ..Default::default() }), ..Default::default() },
            8 => configure(Some(ROAMING), &[("min.insync.replicas", ["1", "2", "3"][random.usize(..3)])]),
            9 => configure(None, &[("leader.replication.throttled.rate", "20000")][..random.usize(..2)]),
            10 => grow(ROAMING, random.i32(3..6)),
            _ => resign(),
        };
        if self.machines[broker].running().is_some() {
            self.submit(broker, ControlRequest::Admin(request), ms(3000));
        }
    }
}
