//! Brokers die, freeze and return while a producer writes. Nothing that was acknowledged is lost, repeated or moved.

use std::fs;

use millrace_wire::batch::Origin;
use millrace_wire::client::*;
use millrace_wire::{BrokerId, ErrorCode, Refusal};

use crate::harness::*;

#[test]
fn three_hand_written_files_make_a_cluster_in_any_order() {
    let mut cluster = Cluster::prepare(3, &[]);
    let (port, peer_port) = (cluster.endpoints[0].port, cluster.endpoints[1].port);
    for id in cluster.ids() {
        let (host, data) = (format!("127.0.0.{}", id.0 + 2), cluster.broker(id).data_dir());
        let file = format!(
            "# One of three machines.\n\
             broker.id={id}\n\
             listeners=PLAINTEXT://{host}:{port}\n\
             controller.quorum.voters=0@127.0.0.2:{peer_port},1@127.0.0.3:{peer_port},2@127.0.0.4:{peer_port}\n\
             log.dirs={}\n\
             shards={}\n",
            data.display(),
            id.0 + 1
        );
        let file = if id.0 == 1 { format!("\u{feff}{}", file.replace('\n', "\r\n")) } else { file };
        fs::write(cluster.broker(id).config_file(), file).unwrap();
        cluster.endpoints[id.0 as usize] = format!("{host}:{port}").parse().unwrap();
    }
    cluster.launch(BrokerId(2), &[]);
    cluster.wait_for_log_line(BrokerId(2), "waiting for");
    cluster.start_all();

    let brokers = cluster.metadata(BrokerId(0)).unwrap().brokers;
    assert_eq!(brokers.into_iter().map(|broker| broker.endpoint).collect::<Vec<_>>(), cluster.endpoints);
    let mut topic = cluster.create("events", 6, -1, &[]);
    assert_eq!(topic.state(&cluster, 0).replicas.len(), 3);
    let traffic = Traffic::start(&cluster, &topic);
    traffic.wait_for_progress();
    cluster.kill(BrokerId(0));
    traffic.wait_for_progress();
    cluster.start_all();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

#[test]
fn the_first_live_member_of_the_isr_succeeds_a_killed_leader() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    topic.append(&cluster, 10, 100);
    let before = [0, 1, 2].map(|index| topic.state(&cluster, index));
    cluster.kill(BrokerId(1));

    for (index, leader, isr, elections) in [(0, 0, [0, 2], 0), (1, 2, [2, 0], 1), (2, 2, [2, 0], 0)] {
        let state = topic.wait_for_state(&cluster, index, |state| state.isr.len() == 2);
        assert_eq!((state.leader, &state.isr[..]), (BrokerId(leader), &isr.map(BrokerId)[..]));
        assert_eq!(state.leader_epoch.0, before[index].leader_epoch.0 + elections);
        let node = cluster.node(&format!("/brokers/topics/events/partitions/{index}/state"));
        assert!(node["leader"] == leader && node["leader_epoch"] == state.leader_epoch.0, "{node}");
        assert!(node["isr"] == serde_json::json!(isr) && node["controller_epoch"].is_number(), "{node}");
    }
    topic.append(&cluster, 10, 100);
    cluster.start_all();
    topic.audit(&mut cluster);
}

#[test]
fn the_controller_and_the_raft_leader_are_killed_again_and_again() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 6, 3, &["segment.bytes=200000"]);
    let traffic = Traffic::start(&cluster, &topic);
    for round in 0..4 {
        traffic.wait_for_progress();
        let raft_leader = wait_for("a Raft leader", || cluster.quorum_status(), |status| status.leader.0 >= 0).leader;
        cluster.kill(if round % 2 == 0 { cluster.controller() } else { raft_leader });
        traffic.wait_for_progress();
        cluster.start_all();
    }
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

#[test]
fn a_whole_cluster_is_killed_and_restarted() {
    for durability in ["durability=fsync", "durability=written"] {
        let mut cluster = Cluster::start(3, &[durability]);
        let cluster_id = cluster.metadata(BrokerId(0)).unwrap().cluster_id;
        let mut topic = cluster.create("events", 6, 3, &["segment.bytes=200000"]);
        let traffic = Traffic::start(&cluster, &topic);
        for _ in 0..2 {
            traffic.wait_for_progress();
            cluster.kill_all();
            cluster.start_all();
        }
        traffic.wait_for_progress();
        traffic.finish(&mut topic);
        assert_eq!(cluster.metadata(BrokerId(0)).unwrap().cluster_id, cluster_id);
        topic.audit(&mut cluster);
    }
}

#[test]
fn a_rolling_restart_changes_every_shard_count() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 12, 3, &[]);
    let traffic = Traffic::start(&cluster, &topic);
    for (id, shards) in cluster.ids().into_iter().zip([1, 3, 4]) {
        traffic.wait_for_progress();
        if shards == 3 {
            cluster.stop(id)
        } else {
            cluster.kill(id)
        }
        cluster.launch(id, &[&format!("shards={shards}")]);
        let used = |status: &BrokerStatusResponse| status.replicas.iter().map(|replica| replica.shard + 1).max();
        wait_for("the new shards", || cluster.status(id), |status| used(status) == Some(shards));
    }
    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

#[test]
fn a_frozen_controller_wakes_up_deposed() {
    let mut cluster = Cluster::start(3, &[SHORT_SESSIONS]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    topic.append(&cluster, 10, 100);
    let sleeper = cluster.controller();
    let led = topic.partition(sleeper.0 as usize);
    let mut stale = cluster.connect(sleeper);
    let traffic = Traffic::start(&cluster, &topic);
    traffic.wait_for_progress();

    cluster.freeze(sleeper);
    cluster.wait_until_ready();
    traffic.wait_for_progress();
    let (successor, epoch) = (cluster.controller(), cluster.node("/controller_epoch"));
    let later = cluster.create("later", 2, 2, &[]);
    // These wait in its socket, and are the first things that it sees.
    let unwanted = batch(&["sent to a deposed leader"], Origin::NONE);
    for acks in [Acks::Leader, Acks::All] {
        stale.send(produce_request(acks, &[(led, &unwanted)]), &unwanted).unwrap();
    }
    cluster.thaw(sleeper);
    for _ in 0..2 {
        let (_, response, _) = stale.receive::<ProduceResponse>().unwrap();
        assert!(response.partitions[0].code.is_retriable(), "{response:?}");
    }

    cluster.wait_until_ready();
    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    assert_eq!(cluster.node("/controller")["brokerid"], successor.0);
    assert_eq!(cluster.node("/controller_epoch"), epoch);
    later.verify(&cluster);
    topic.audit(&mut cluster);
}

#[test]
fn the_quorum_loses_its_majority_and_regains_it() {
    let mut cluster = Cluster::start(3, &[SHORT_SESSIONS]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    let mut lone = cluster.create("lone", 1, 1, &[]);
    let (survivor, producer) = (lone.state(&cluster, 0).leader, cluster.new_producer());
    let traffic = Traffic::start(&cluster, &topic);
    traffic.wait_for_progress();
    cluster.all_but(survivor).into_iter().for_each(|id| cluster.kill(id));

    // Its lease runs out, so it cannot know that it still leads. Only acks=all is safe without that knowledge.
    let (mut connection, partition) = (cluster.connect(survivor), lone.partition(0));
    wait_for("the lease to end", || connection.list_offset(partition, LATEST), |result| result.code.is_retriable());
    let record = batch(&["without a quorum"], producer);
    assert_eq!(connection.produce(partition, Acks::Leader, &record).unwrap().code, ErrorCode::NOT_LEADER_OR_FOLLOWER);
    assert_eq!(connection.produce(partition, Acks::All, &record).unwrap().code, ErrorCode::NONE);
    lone.acknowledged[0].push("without a quorum".into());
    assert_eq!(values(connection.fetch(partition, 0).unwrap().1), lone.acknowledged[0]);
    let read = connection.call::<QuorumReadResponse>(QuorumReadRequest { path: "/controller".into(), timeout_ms: 200 });
    assert!(read.unwrap_err().downcast::<Refusal>().unwrap().code.is_retriable());

    cluster.start_all();
    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    cluster.create("later", 3, 3, &[]);
    lone.verify(&cluster);
    topic.audit(&mut cluster);
}

#[test]
fn a_broker_that_does_not_vote_leads_fails_and_returns() {
    let mut cluster = Cluster::start(4, &[]);
    let mut topic = cluster.create("events", 4, 3, &[]);
    assert_eq!(topic.state(&cluster, 3).leader, BrokerId(3));
    assert!(cluster.quorum_status().unwrap().members.iter().all(|member| member.broker != BrokerId(3)));
    let traffic = Traffic::start(&cluster, &topic);
    for victim in [cluster.quorum_status().unwrap().leader, BrokerId(3)] {
        traffic.wait_for_progress();
        cluster.kill(victim);
        traffic.wait_for_progress();
        cluster.start_all();
    }
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

#[test]
fn five_voters_outlive_two() {
    let mut cluster = Cluster::start(5, &["shards=1"]);
    let mut topic = cluster.create("events", 5, 5, &["min.insync.replicas=3"]);
    assert_eq!(cluster.quorum_status().unwrap().members.iter().filter(|member| !member.learner).count(), 5);
    let traffic = Traffic::start(&cluster, &topic);
    for _ in 0..2 {
        traffic.wait_for_progress();
        cluster.kill(cluster.quorum_status().unwrap().leader);
        cluster.wait_until_ready();
    }
    traffic.wait_for_progress();
    cluster.start_all();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}
