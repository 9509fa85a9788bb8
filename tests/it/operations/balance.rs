//! Growing and shrinking a cluster, racks, and a machine that is replaced.

use super::*;

fn loads(cluster: &Cluster) -> [Value; 2] {
    let info = cluster.report("cluster info");
    ["replicas", "leaders"].map(|field| column(&info["brokers"], field))
}

fn assignment(cluster: &Cluster) -> Vec<Vec<BrokerId>> {
    cluster.views_of("events").unwrap().remove(0).partitions.into_iter().map(|state| state.replicas).collect()
}

#[test]
fn a_rebalance_gives_a_new_broker_its_share_although_the_controller_dies() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[0, 1, 2], &[1, 2, 0], &[2, 0, 1], &[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);

    let plan = cluster.report("cluster rebalance --dry-run");
    assert_eq!(column(&column(&plan["brokers"], "replicas"), "after"), json!([3, 3, 3, 3]));
    assert_eq!(loads(&cluster), [json!([4, 4, 4, 0]), json!([2, 1, 1, 0])]);

    let command = cluster.begin("cluster rebalance --throttle 1");
    cluster.kill_controller_during(MOVES);
    traffic.wait_for_progress();
    cluster.recover();
    cluster.lift_throttle();
    let ended = Ended::of(command).well();
    assert!(ended.output.contains("replicas to copy: 3 ("), "{ended:#?}");
    assert!(ended.errors.contains("[##############################]"), "{ended:#?}");
    wait_for("even loads", || Ok(loads(&cluster)), |loads| *loads == [json!([3, 3, 3, 3]), json!([1, 1, 1, 1])]);
    assert_eq!(cluster.command("cluster rebalance").output, "nothing to move\n");
    audit(cluster, topic, traffic);
}

#[test]
fn a_decommissioned_broker_can_go_although_the_controller_died_meanwhile() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[3, 0, 1], &[1, 2, 3], &[2, 0, 1]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    let command = cluster.begin("broker decommission 3 --throttle 1 --format json");
    cluster.kill_controller_during(MOVES);
    traffic.wait_for_progress();
    cluster.recover();
    cluster.lift_throttle();

    let ended = Ended::of(command).well();
    assert_eq!(column(&ended.json()["moves"], "partition"), json!([0, 1]));
    assert!(ended.errors.contains("broker 3 holds no replica"), "{ended:#?}");
    (0..2).for_each(|index| cluster.wait_until_removed(&topic, OUTSIDER, index));
    cluster.stop(OUTSIDER);
    cluster.command("cluster health --wait 55s");
    audit(cluster, topic, traffic);
}

#[test]
fn one_dead_machine_is_replaced_and_another_done_without() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[3, 0, 1], &[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    let victim = cluster.controller();
    cluster.kill(victim);
    std::fs::remove_dir_all(cluster.broker(victim).data_dir()).unwrap();
    traffic.wait_for_progress();
    cluster.recover();

    cluster.kill(OUTSIDER);
    cluster.wait_until_ready();
    let refused = cluster.attempt("cluster rebalance");
    assert!(refused.status == 1 && refused.errors.contains("broker 3 holds replicas and is down"), "{refused:#?}");
    cluster.command("broker decommission 3");
    cluster.command("cluster health --wait 55s");
    assert_eq!(loads(&cluster)[0], json!([2, 2, 2]));
    audit(cluster, topic, traffic);
}

#[test]
fn placement_and_rebalancing_spread_each_partition_over_the_racks() {
    let mut cluster = Cluster::prepare(4, &STEADY);
    for (id, rack) in cluster.ids().into_iter().zip(["east", "east", "west", "west"]) {
        cluster.launch(id, &[&format!("broker.rack={rack}")]);
    }
    cluster.wait_until_ready();
    assert_eq!(column(&cluster.report("cluster info")["brokers"], "rack"), json!(["east", "east", "west", "west"]));
    let spans_racks = |replicas: &Vec<BrokerId>| replicas.len() == 2 && replicas[0].0 / 2 != replicas[1].0 / 2;

    let mut topic = cluster.create("events", 4, 2, &[]);
    topic.append(&cluster, 10, 100);
    assert!(assignment(&cluster).iter().all(spans_racks), "{:?}", assignment(&cluster));
    cluster.command("partition reassign events 0 --to 0,1");
    topic.wait_for_state(&cluster, 0, |state| state.replicas == ids(&[0, 1]));
    cluster.command("cluster rebalance");
    wait_for("every partition in both racks", || Ok(assignment(&cluster)), |all| all.iter().all(spans_racks));
    topic.audit(&mut cluster);
}
