//! Disks that fill up, fail or hang under running brokers.

use std::fs;
use std::path::PathBuf;

use millrace_wire::batch::Origin;
use millrace_wire::client::Acks;
use millrace_wire::{BrokerId, ErrorCode};

use crate::harness::*;

struct Drills(tempfile::TempDir);

impl Drills {
    fn start(brokers: usize, settings: &[&str]) -> (Cluster, Self) {
        let (mut cluster, drills) = (Cluster::prepare(brokers, settings), Self(scratch_dir()));
        for id in cluster.ids() {
            cluster.launch(id, &[&format!("disk.fault.file={}", drills.file(id).display())]);
        }
        cluster.wait_until_ready();
        (cluster, drills)
    }

    fn file(&self, broker: BrokerId) -> PathBuf {
        self.0.path().join(broker.to_string())
    }

    fn set(&self, broker: BrokerId, drill: &str) {
        fs::write(self.file(broker), drill).unwrap();
    }
}

#[test]
fn a_full_disk_refuses_records_serves_the_rest_and_recovers_by_itself() {
    let (mut cluster, drills) = Drills::start(1, QUICK_GROUPS);
    let (broker, mut topic) = (BrokerId(0), cluster.create("events", 1, 1, &[]));
    let mut doomed = cluster.create("doomed", 1, 1, &[]);
    topic.append(&cluster, 5, 100);
    doomed.append(&cluster, 100, 2000);
    drills.set(broker, "full");
    cluster.wait_for_log_line(broker, "is full");

    let refused = cluster.connect(broker).produce(topic.partition(0), Acks::All, &batch(&["x"], Origin::NONE)).unwrap();
    assert_eq!((refused.code, refused.maybe_written), (ErrorCode::KAFKA_STORAGE_ERROR, false));
    assert!(refused.code.is_retriable() && refused.message.contains("is full"), "{refused:?}");
    topic.verify(&cluster);
    let shell = Shell(cluster.bootstrap());
    assert!(!shell.pipe("consume events --group readers --from start -n 5", b"").unwrap().is_empty());
    shell.text("topic delete doomed");
    let dir = doomed.dir(&mut cluster, broker, 0);
    wait_for("the files to go", || Ok(dir.exists()), |exists| !exists);

    drills.set(broker, "");
    topic.append(&cluster, 5, 100);
    topic.audit(&mut cluster);
}

#[test]
fn a_full_follower_leaves_the_isr_and_returns_with_its_space() {
    let (mut cluster, drills) = Drills::start(3, &["replica.lag.time.max.ms=2000"]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    let follower = cluster.all_but(topic.state(&cluster, 0).leader)[0];
    drills.set(follower, "full");
    cluster.wait_for_log_line(follower, "is full");
    topic.append(&cluster, 100, 2000);
    topic.wait_for_state(&cluster, 0, |state| !state.isr.contains(&follower));
    drills.set(follower, "");
    topic.audit(&mut cluster);
}

#[test]
fn a_failed_write_ends_the_broker_and_loses_nothing() {
    let (mut cluster, drills) = Drills::start(3, &[]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    let (traffic, victim) = (Traffic::start(&cluster, &topic), cluster.controller());
    traffic.wait_for_progress();
    drills.set(victim, "fail");
    let status = eventually("the broker to end", || cluster.broker(victim).poll_exit().ok_or("it runs"));
    assert!(!status.success() && cluster.broker(victim).log_tail().contains("the disk has failed"));
    traffic.wait_for_progress();
    cluster.start_all();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

#[test]
fn a_hung_disk_under_the_quorums_leader_costs_its_broker_every_role_until_it_answers() {
    let (mut cluster, drills) = Drills::start(3, &[]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    let (traffic, victim) = (Traffic::start(&cluster, &topic), cluster.quorum_status().unwrap().leader);
    traffic.wait_for_progress();
    drills.set(victim, "stall");
    let witness = cluster.all_but(victim)[0];
    wait_for(
        "the others to take over",
        || cluster.metadata(witness),
        |view| {
            let mut states = view.topics.iter().flat_map(|topic| &topic.partitions);
            view.controller != victim && states.all(|state| state.leader != victim && !state.isr.contains(&victim))
        },
    );
    traffic.wait_for_progress();
    drills.set(victim, "");
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}
