//! Operating a live cluster through the commands. Each operation runs under load, and the controller is killed while
//! something holds the operation up: a throttle, or a broker that is down or frozen.

mod balance;
mod leaders;
mod moves;
mod refusals;
mod reports;
mod topics;

use millrace_wire::admin::{AdminRequest, AdminResponse};
use millrace_wire::client::*;
use millrace_wire::common::ReplicaSet;
use millrace_wire::{BrokerId, ErrorCode, NewTopic, Refusal, Setting};
use serde_json::{Value, json};

use crate::harness::{Cluster, PATIENCE, Running, Shell, Topic, Traffic, eventually, wait_for};

/// The fourth broker. It does not vote, so it can be away while the controller dies.
const OUTSIDER: BrokerId = BrokerId(3);
const MOVES: &str = "/admin/reassign_partitions";
const THROTTLE: &str = "leader.replication.throttled.rate";
/// Only a death takes a replica out of the ISR, and only a death or a request moves a leader.
const STEADY: [&str; 2] = ["replica.lag.time.max.ms=120000", "auto.leader.rebalance.enable=false"];

fn ids(ids: &[i32]) -> Vec<BrokerId> {
    ids.iter().copied().map(BrokerId).collect()
}

/// Three voters, one of which is the controller, and the outsider.
fn four_brokers() -> Cluster {
    let mut cluster = Cluster::prepare(4, &STEADY);
    for wave in [cluster.all_but(OUTSIDER), vec![OUTSIDER]] {
        wave.into_iter().for_each(|id| cluster.launch(id, &[]));
        cluster.wait_until_ready();
    }
    cluster
}

/// A topic with these replicas for each partition, and a few batches in each.
fn place(cluster: &Cluster, name: &str, partitions: &[&[i32]], settings: &[(&str, &str)]) -> Topic {
    let topic = NewTopic {
        name: name.to_owned(),
        partitions: -1,
        replication_factor: -1,
        assignments: partitions.iter().map(|brokers| ReplicaSet { brokers: ids(brokers) }).collect(),
        settings: settings.iter().map(|&(name, value)| Setting { name: name.into(), value: value.into() }).collect(),
        ..Default::default()
    };
    let created: CreateTopicResponse = cluster.call(CreateTopicRequest { topic, timeout_ms: 60_000 }).unwrap();
    let mut topic = Topic { name: name.to_owned(), id: created.id, acknowledged: vec![Vec::new(); partitions.len()] };
    topic.verify(cluster);
    (0..3).for_each(|_| topic.append(cluster, 10, 1000));
    topic
}

/// A command that has ended.
#[derive(Debug)]
struct Ended {
    status: i32,
    output: String,
    errors: String,
}

impl Ended {
    /// What it prints must fit the pipes.
    #[track_caller]
    fn of(mut command: Running) -> Self {
        let status = command.wait().code().unwrap();
        Self { status, output: command.lines().map(|line| line + "\n").collect(), errors: command.errors() }
    }

    #[track_caller]
    fn well(self) -> Self {
        assert_eq!(self.status, 0, "{self:#?}");
        self
    }

    #[track_caller]
    fn json(&self) -> Value {
        serde_json::from_str(&self.output).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }
}

impl Cluster {
    fn begin(&self, arguments: &str) -> Running {
        Shell(self.bootstrap()).start(&format!("{arguments} --timeout-ms {}", PATIENCE.as_millis()))
    }

    #[track_caller]
    fn attempt(&self, arguments: &str) -> Ended {
        Ended::of(self.begin(arguments))
    }

    #[track_caller]
    fn command(&self, arguments: &str) -> Ended {
        self.attempt(arguments).well()
    }

    #[track_caller]
    fn report(&self, arguments: &str) -> Value {
        self.command(&format!("{arguments} --format json")).json()
    }

    /// Whether the quorum has a node at or under `path`.
    #[track_caller]
    fn has_on_record(&self, path: &str) -> bool {
        let read = || self.call::<QuorumReadResponse>(QuorumReadRequest { path: path.to_owned(), timeout_ms: 5000 });
        let is_absent = |error: &anyhow::Error| {
            error.downcast_ref().is_some_and(|refusal: &Refusal| refusal.code == ErrorCode::RESOURCE_NOT_FOUND)
        };
        eventually(path, || match read() {
            Err(error) if is_absent(&error) => Ok(false),
            result => result.map(|_| true),
        })
    }

    #[track_caller]
    fn wait_for_record(&self, path: &str, is_present: bool) {
        wait_for(path, || Ok(self.has_on_record(path)), |&found| found == is_present);
    }

    /// Kills the controller while `path` records unfinished work, which its successor must find. Returns the victim.
    #[track_caller]
    fn kill_controller_during(&mut self, path: &str) -> BrokerId {
        self.wait_for_record(path, true);
        let victim = self.controller();
        self.kill(victim);
        assert_ne!(self.controller(), victim);
        assert!(self.has_on_record(path), "the work in {path} was not pending");
        victim
    }

    /// Sends a request that the controller never sees, because it is frozen, and then kills it. Returns the victim.
    #[track_caller]
    fn kill_controller_before_it_answers(&mut self, request: AdminRequest) -> BrokerId {
        let victim = self.controller();
        self.freeze(victim);
        let mut relay = self.connect(self.all_but(victim)[0]);
        relay.send(AdminRequest { timeout_ms: 60_000, ..request }, &[]).unwrap();
        // The answer to a later request comes first, so the broker holds this one.
        relay.call::<MetadataResponse>(MetadataRequest::default()).unwrap();
        self.kill(victim);
        let (_, response, _) = relay.receive::<AdminResponse>().unwrap();
        assert_eq!(response.results.iter().map(|result| result.outcome()).collect::<Vec<_>>(), [Ok(())]);
        victim
    }

    /// Freezes the outsider and leaves it a message to acknowledge, so that this controller can tell it nothing more.
    fn cut_off_outsider(&mut self) {
        assert_ne!(self.controller(), OUTSIDER);
        self.freeze(OUTSIDER);
        self.command("cluster alter -c num.partitions=2");
    }

    /// Starts the brokers that are down, and waits until nothing is missing but what moves are adding.
    #[track_caller]
    fn recover(&mut self) {
        self.start_all();
        self.command("cluster health --wait 55s");
    }

    fn lift_throttle(&self) {
        self.command(&format!("cluster alter --unset {THROTTLE}"));
    }

    #[track_caller]
    fn wait_until_removed(&mut self, topic: &Topic, broker: BrokerId, index: usize) {
        let dir = topic.dir(self, broker, index);
        wait_for(&format!("{} to go", dir.display()), || Ok(dir.exists()), |exists| !exists);
    }

    fn wait_until_any_logs(&mut self, words: &str) {
        let logs: Vec<_> = self.ids().into_iter().map(|id| self.broker(id).log_file()).collect();
        let has_it = |log: &&std::path::PathBuf| std::fs::read_to_string(log).unwrap().contains(words);
        eventually(words, || logs.iter().find(has_it).ok_or("no broker has logged it"));
    }
}

/// Ends a test: writes go on, and every replica holds exactly what was acknowledged.
#[track_caller]
fn audit(mut cluster: Cluster, mut topic: Topic, traffic: Traffic) {
    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

/// One field of each entry of a JSON list.
fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}
