//! Replicas lose or damage their files, and the others make it good.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use millrace_wire::BrokerId;
use millrace_wire::client::QuorumStatusResponse;

use crate::harness::*;

/// Three replicas of each partition, with records both in sealed segments and in the journal.
fn filled_cluster(settings: &[&str]) -> (Cluster, Topic) {
    let mut cluster = Cluster::start(3, settings);
    let mut topic = cluster.create("events", 3, 3, &["segment.bytes=300000"]);
    (0..4).for_each(|_| topic.append(&cluster, 100, 2000));
    cluster.stop_all();
    cluster.start_all();
    topic.append(&cluster, 5, 100);
    topic.wait_until_in_sync(&cluster);
    (cluster, topic)
}

#[test]
fn each_broker_in_turn_returns_with_an_empty_disk() {
    let (mut cluster, mut topic) = filled_cluster(&[]);
    for id in cluster.ids() {
        let before = cluster.quorum_status().unwrap().members;
        cluster.kill(id);
        fs::remove_dir_all(cluster.broker(id).data_dir()).unwrap();
        cluster.start_all();
        topic.append(&cluster, 5, 100);

        // With its old Raft id it could vote twice in one term.
        let is_replaced = |status: &QuorumStatusResponse| {
            let is_renewed = status.members.iter().any(|member| member.broker == id && !before.contains(member));
            is_renewed && status.members.len() == 3 && status.members.iter().all(|member| !member.learner)
        };
        for asked in cluster.ids() {
            wait_for("a new voter", || cluster.quorum_status_of(asked), is_replaced);
        }
        topic.wait_until_in_sync(&cluster);
    }
    topic.audit(&mut cluster);
}

#[test]
fn two_of_three_replicas_lose_their_partitions_and_return_first() {
    let (mut cluster, mut topic) = filled_cluster(&[]);
    cluster.kill_all();
    for id in cluster.all_but(BrokerId(2)) {
        (0..3).for_each(|index| fs::remove_dir_all(topic.dir(&mut cluster, id, index)).unwrap());
        cluster.launch(id, &[]);
    }
    cluster.wait_until_ready();
    for index in 0..3 {
        topic.wait_for_state(&cluster, index, |state| state.leader == BrokerId::NONE);
    }
    cluster.start_all();
    topic.append(&cluster, 5, 100);
    topic.audit(&mut cluster);
}

#[test]
fn the_last_member_of_the_isr_returns_without_its_data() {
    // Five voters, so that the quorum outlives the first two replicas.
    let mut cluster = Cluster::start(5, &["shards=1"]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    let [last, complete, behind] = [0, 1, 2].map(BrokerId);
    topic.append(&cluster, 100, 2000);
    cluster.kill(behind);
    topic.append(&cluster, 100, 2000);
    cluster.kill(complete);
    topic.wait_for_state(&cluster, 0, |state| state.isr == [last] && state.elr == [complete]);

    cluster.kill(last);
    fs::remove_dir_all(topic.dir(&mut cluster, last, 0)).unwrap();
    cluster.launch(last, &[]);
    cluster.launch(behind, &[]);
    cluster.wait_until_ready();
    topic.wait_for_state(&cluster, 0, |state| state.leader == BrokerId::NONE && state.elr == [complete]);
    cluster.start_all();
    topic.append(&cluster, 5, 100);
    topic.audit(&mut cluster);
}

#[test]
fn a_leader_whose_last_segment_was_cut_short_does_not_lead_again() {
    let (mut cluster, mut topic) = filled_cluster(&[]);
    cluster.stop_all();
    for (index, id) in cluster.ids().into_iter().enumerate() {
        let segment = topic.segments(&mut cluster, id, index).pop().unwrap();
        fs::File::options().write(true).open(segment).unwrap().set_len(1000).unwrap();
    }
    cluster.start_all();
    topic.append(&cluster, 5, 100);
    topic.audit(&mut cluster);
}

#[test]
fn a_partition_is_offline_until_its_only_replica_returns() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    topic.append(&cluster, 5, 100);
    cluster.kill(BrokerId(0));
    topic.wait_for_state(&cluster, 0, |state| state.leader == BrokerId::NONE);
    cluster.start_all();
    topic.append(&cluster, 5, 100);
    topic.audit(&mut cluster);
}

fn damage(cluster: &mut Cluster, topic: &Topic, broker: BrokerId, segment: usize) -> PathBuf {
    let path = topic.segments(cluster, broker, 0).remove(segment);
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"damage", 1000).and_then(|()| file.sync_all()).unwrap();
    path
}

#[test]
fn a_leader_that_finds_damage_for_a_follower_hands_over_and_fetches_a_good_copy() {
    let (mut cluster, mut topic) = filled_cluster(&["log.scrub.bytes.per.second=0"]);
    let leader = topic.state(&cluster, 0).leader;
    damage(&mut cluster, &topic, leader, 0);
    let follower = cluster.all_but(leader)[0];
    cluster.kill(follower);
    fs::remove_dir_all(topic.dir(&mut cluster, follower, 0)).unwrap();
    cluster.launch(follower, &[]);
    topic.wait_for_state(&cluster, 0, |state| state.leader != leader && state.isr.len() == 3);
    topic.append(&cluster, 5, 100);
    assert_eq!(cluster.counter(leader, "scrubbed_bytes"), 0);
    topic.audit(&mut cluster);
}

#[test]
fn the_scrub_finds_damage_that_nobody_reads_and_each_replica_is_made_whole() {
    let (mut cluster, mut topic) = filled_cluster(&[]);
    cluster.stop_all();
    let damaged = [0, 1].map(BrokerId).map(|id| (id, damage(&mut cluster, &topic, id, 2 - id.0 as usize)));
    cluster.start_all();
    for (id, path) in &damaged {
        cluster.wait_for_log_line(*id, &format!("{} is damaged at offset {}", path.display(), 200 - 100 * id.0));
        cluster.wait_for_log_line(*id, "is whole again");
        let dir = topic.dir(&mut cluster, *id, 0);
        let is_set_aside = |file: &PathBuf| file.extension().is_some_and(|extension| extension == "damaged");
        wait_for("the old files to go", || Ok(files_under(&dir)), |files| !files.iter().any(is_set_aside));
    }
    topic.append(&cluster, 5, 100);
    topic.audit(&mut cluster);
}

#[test]
fn damage_in_the_only_copy_is_named_and_left_alone() {
    let mut cluster = Cluster::start(1, &[]);
    let (broker, mut topic) = (BrokerId(0), cluster.create("events", 1, 1, &["segment.bytes=300000"]));
    (0..3).for_each(|_| topic.append(&cluster, 100, 2000));
    cluster.stop_all();
    let path = damage(&mut cluster, &topic, broker, 1);
    let before = fs::read(&path).unwrap();
    cluster.start_all();
    cluster.wait_for_log_line(broker, &format!("{} is damaged at offset 100", path.display()));
    assert_eq!(cluster.counter(broker, "damaged_replicas"), 1);

    topic.append(&cluster, 5, 100);
    let (_, after_it) = cluster.connect(broker).fetch(topic.partition(0), 200).unwrap();
    assert_eq!(values(after_it)[..100], topic.acknowledged[0][200..300]);
    assert!(fs::read(&path).unwrap() == before);
}

#[test]
fn a_follower_catches_up_on_the_partitions_beside_one_that_cannot_be_read() {
    let mut cluster = Cluster::start(3, &["shards=1"]);
    let mut topic = cluster.create("events", 6, 2, &["segment.bytes=300000", "min.insync.replicas=1"]);
    let state = topic.state(&cluster, 0);
    let (leader, follower) = (state.leader, state.replicas[1]);
    cluster.kill(follower);
    (0..3).for_each(|_| topic.append(&cluster, 100, 2000));
    cluster.stop_all();
    damage(&mut cluster, &topic, leader, 0);
    cluster.start_all();
    for index in 1..6 {
        topic.wait_for_state(&cluster, index, |state| state.isr.len() == 2);
    }
    assert_eq!(topic.state(&cluster, 0).isr, [leader]);
}
