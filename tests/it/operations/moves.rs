//! Moving one partition, and changing a topic's number of replicas.

use super::*;

#[test]
fn a_throttled_move_outlives_the_controller_and_drops_the_old_replica_last() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    let command = cluster.begin("partition reassign events 0 --to 3,1,2 --throttle 1");
    topic.wait_for_state(&cluster, 0, |state| state.adding == [OUTSIDER]);
    cluster.kill_controller_during(MOVES);
    traffic.wait_for_progress();
    cluster.recover();

    let listed = cluster.report("partition reassign --list");
    let it = &listed[0];
    assert_eq!([&it["from"], &it["waiting_for"], &it["to"]], [&json!([1, 2, 0]), &json!([3]), &json!([3, 1, 2])]);
    assert!(it["copied_bytes"].as_u64().unwrap() < it["bytes"].as_u64().unwrap(), "{listed}");
    assert_eq!(topic.state(&cluster, 0).isr, ids(&[1, 2, 0]));
    assert!(cluster.command("topic describe events").output.contains("partition 0 is moving to 3,1,2"));

    cluster.lift_throttle();
    let progress = Ended::of(command).well().errors;
    assert!(progress.contains("[##############################] 1 of 1 partitions"), "{progress}");
    topic.wait_for_state(&cluster, 0, |state| state.replicas == ids(&[3, 1, 2]) && state.leader == OUTSIDER);
    cluster.wait_until_removed(&topic, BrokerId(0), 0);
    assert_eq!(cluster.report("partition reassign --list"), json!([]));
    audit(cluster, topic, traffic);
}

#[test]
fn a_cancelled_move_leaves_nothing_on_a_broker_that_was_down_while_the_controller_died() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    let command = cluster.begin("partition reassign events 0 --to 3,1,2 --throttle 1");
    let has_some = |status: &BrokerStatusResponse| status.replicas.iter().any(|replica| replica.end_offset.0 > 0);
    wait_for("the copy to begin", || cluster.status(OUTSIDER), has_some);
    cluster.stop(OUTSIDER);
    assert!(topic.dir(&mut cluster, OUTSIDER, 0).exists());

    assert_eq!(cluster.command("partition reassign events 0 --cancel").output, "events-0 cancelled\n");
    let ended = Ended::of(command);
    assert!(ended.status == 1 && ended.errors.contains("before its move was complete: events-0"), "{ended:#?}");
    cluster.kill_controller_during("/admin/delete_replicas");
    traffic.wait_for_progress();
    cluster.recover();

    cluster.wait_until_removed(&topic, OUTSIDER, 0);
    cluster.wait_for_record("/admin/delete_replicas", false);
    assert_eq!(topic.state(&cluster, 0).replicas, ids(&[0, 1, 2]));
    assert_eq!(cluster.report("cluster settings"), json!({}), "the throttle was left");
    audit(cluster, topic, traffic);
}

/// Compaction has not waited for it meanwhile, so its old log may hold what a lost tombstone or marker took back.
#[test]
fn a_replica_that_is_moved_away_and_back_while_it_is_down_starts_afresh() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[0, 1, 3]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    cluster.stop(OUTSIDER);
    let witness = topic.dir(&mut cluster, OUTSIDER, 0).join("witness");
    std::fs::write(&witness, "").unwrap();
    cluster.command("partition reassign events 0 --to 0,1,2");

    let command = cluster.begin("partition reassign events 0 --to 0,1,3");
    cluster.kill_controller_during(MOVES);
    assert_eq!(column(&cluster.report("partition reassign --list"), "to"), json!([[0, 1, 3]]));
    cluster.recover();
    Ended::of(command).well();
    topic.wait_for_state(&cluster, 0, |state| state.replicas == ids(&[0, 1, 3]));
    assert!(!witness.exists());
    audit(cluster, topic, traffic);
}

#[test]
fn no_removal_stays_on_record_for_a_replica_that_was_moved_back_before_its_topic_was_deleted() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[0, 1, 3]], &[]);
    cluster.stop(OUTSIDER);
    cluster.command("partition reassign events 0 --to 0,1,2");
    let _waiting = cluster.begin("partition reassign events 0 --to 0,1,3");
    topic.wait_for_state(&cluster, 0, |state| state.adding == [OUTSIDER]);
    cluster.command("topic delete events");
    cluster.recover();
    cluster.wait_until_removed(&topic, OUTSIDER, 0);
    ["/admin/delete_replicas", "/admin/delete_topics"].iter().for_each(|path| cluster.wait_for_record(path, false));
}

#[test]
fn a_topic_gains_and_loses_replicas_under_load() {
    let mut cluster = Cluster::start(3, &STEADY);
    let topic = place(&cluster, "events", &[&[0], &[1]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    cluster.command(&format!("cluster alter -c {THROTTLE}=900000000"));
    let wait_for_usual_rate = |cluster: &Cluster| {
        for id in cluster.ids() {
            let rate = || Ok(cluster.report(&format!("broker settings {id}"))[THROTTLE]["value"].clone());
            wait_for("the usual rate", rate, |rate| rate == "900000000");
        }
    };
    for copies in [3, 2] {
        wait_for_usual_rate(&cluster);
        cluster.command(&format!("topic replicate events -r {copies} --throttle 800MB"));
        for index in 0..2 {
            topic.wait_for_state(&cluster, index, |state| state.replicas.len() == copies && !state.is_moving());
        }
        traffic.wait_for_progress();
    }
    wait_for_usual_rate(&cluster);
    for index in 0..2 {
        let kept = topic.state(&cluster, index).replicas;
        let dropped = cluster.ids().into_iter().find(|id| !kept.contains(id)).unwrap();
        cluster.wait_until_removed(&topic, dropped, index);
    }
    audit(cluster, topic, traffic);
}
