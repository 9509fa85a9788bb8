//! Deleting, growing, trimming and reconfiguring topics.

use millrace_wire::admin::{EditOperation, NewPartitions, SettingEdit, SettingsChange};
use millrace_wire::batch::Origin;

use super::*;
use crate::harness::batch;

#[test]
fn a_deletion_outlives_the_controller_and_a_returning_replica_keeps_nothing_for_the_namesake() {
    const DELETIONS: &str = "/admin/delete_topics";
    let mut cluster = four_brokers();
    let mut busy = place(&cluster, "busy", &[&[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &busy);
    let old = place(&cluster, "events", &[&[3, 0, 1], &[3, 1, 2]], &[("segment.ms", "12345678")]);
    cluster.stop(OUTSIDER);
    assert!(old.dir(&mut cluster, OUTSIDER, 1).exists());

    cluster.command("topic delete events");
    let victim = cluster.kill_controller_during(DELETIONS);
    traffic.wait_for_progress();
    cluster.launch(victim, &[]);
    cluster.wait_until_ready();
    let mut new = cluster.create("events", 1, 3, &[]);
    new.append(&cluster, 5, 20);
    assert_eq!(cluster.report("topic describe events")["settings"], json!({}));
    // It comes back to the old topic's files and the new topic's partition, which have one name.
    cluster.command("partition reassign events 0 --to 3,0,1 --no-wait");
    cluster.recover();

    cluster.wait_for_record(DELETIONS, false);
    cluster.wait_until_removed(&old, OUTSIDER, 1);
    new.wait_for_state(&cluster, 0, |state| !state.is_moving());
    cluster.command("partition elect events");
    new.wait_for_state(&cluster, 0, |state| state.leader == OUTSIDER);
    new.verify(&cluster);

    // If the old files still held the name when the first record came, the replica has it only from the next start.
    cluster.stop(OUTSIDER);
    let staged = cluster.broker(OUTSIDER).data_dir().join(format!("{}.staged", new.partition(0)));
    let dir = if staged.exists() { staged } else { new.dir(&mut cluster, OUTSIDER, 0) };
    let stored = std::fs::read(dir.join("00000000000000000000.log")).unwrap();
    assert!(new.acknowledged[0].iter().all(|value| stored.windows(value.len()).any(|bytes| bytes == &value[..])));
    cluster.recover();
    traffic.finish(&mut busy);
    busy.verify(&cluster);
    new.audit(&mut cluster);
}

#[test]
fn every_broker_learns_of_new_partitions_although_the_controller_dies() {
    let mut cluster = four_brokers();
    let mut topic = place(&cluster, "events", &[&[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);

    cluster.cut_off_outsider();
    cluster.command("topic add-partitions events -p 3");
    let add_partitions = vec![NewPartitions { topic: "events".into(), count: 5, assignments: Vec::new() }];
    cluster.kill_controller_before_it_answers(AdminRequest { add_partitions, ..Default::default() });
    cluster.thaw(OUTSIDER);
    traffic.wait_for_progress();
    cluster.recover();

    wait_for("five partitions", || cluster.views_of("events"), |all| all.iter().all(|it| it.partitions.len() == 5));
    traffic.finish(&mut topic);
    topic.acknowledged.resize(5, Vec::new());
    topic.append(&cluster, 10, 100);
    assert!((1..5).all(|index| topic.state(&cluster, index).replicas.len() == 3));
    topic.audit(&mut cluster);
}

#[test]
fn settings_take_effect_without_a_restart_although_the_controller_dies() {
    let mut cluster = four_brokers();
    let busy = place(&cluster, "busy", &[&[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &busy);
    let mut topic = place(&cluster, "events", &[&[3]], &[]);

    cluster.cut_off_outsider();
    cluster.command("topic alter events -c max.message.bytes=500");
    let edit = SettingEdit { name: "log.retention.ms".into(), operation: EditOperation::SET, value: "7777777".into() };
    let alter_settings =
        vec![SettingsChange { topic: None, broker: BrokerId::NONE, replace: false, edits: vec![edit] }];
    cluster.kill_controller_before_it_answers(AdminRequest { alter_settings, ..Default::default() });
    cluster.thaw(OUTSIDER);
    cluster.recover();

    let retention = || Ok(cluster.report("broker settings 3")["log.retention.ms"].clone());
    wait_for("the cluster's setting", retention, |it| it["value"] == "7777777");
    let large = batch(&[[b'x'; 1000]], Origin::NONE);
    let refusal = cluster.connect(OUTSIDER).produce(topic.partition(0), Acks::All, &large).unwrap();
    assert_eq!(refusal.code, ErrorCode::MESSAGE_TOO_LARGE);
    assert_eq!(cluster.report("topic settings events")["retention.ms"]["value"], "7777777");

    cluster.command("broker alter 3 -c log.retention.ms=8888888");
    cluster.command("topic alter events --unset max.message.bytes");
    wait_for("the broker's own setting", retention, |it| it["value"] == "8888888");
    assert_eq!(cluster.report("broker settings 0")["log.retention.ms"]["value"], "7777777");
    wait_for("the limit to go", || cluster.views_of("events"), |all| all.iter().all(|it| it.settings.is_empty()));
    topic.append(&cluster, 1, 1000);
    topic.verify(&cluster);
    audit(cluster, busy, traffic);
}

#[test]
fn a_trimmed_partition_starts_later_and_the_others_do_not() {
    let cluster = Cluster::start(1, &[]);
    place(&cluster, "events", &[&[0], &[0]], &[]);
    let starts = || column(&cluster.report("topic describe events")["partitions"], "start_offset");
    assert_eq!(cluster.command("partition trim events 1 --before 12").output, "events-1 starts at 12\n");
    assert_eq!(starts(), json!([0, 12]));
    for (arguments, words) in [("1 --before 31", "31"), ("2 --before 1", "no partition 2")] {
        let refused = cluster.attempt(&format!("partition trim events {arguments}"));
        assert!(refused.status == 1 && refused.errors.contains(words), "{refused:#?}");
    }
    assert_eq!(cluster.command("partition trim events 1 --before 3").output, "events-1 starts at 12\n");
    cluster.command("partition trim events 0 --before END");
    assert_eq!(starts(), json!([30, 12]));
}
