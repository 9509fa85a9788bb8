//! Preferred and unclean elections, and brokers that hand over before they stop.

use millrace_wire::Offset;
use rustix::process::{Pid, Signal, kill_process};

use super::*;

/// Leaves the outsider in sync, and no longer the leader that it should be.
fn depose_outsider(cluster: &mut Cluster, topic: &Topic) {
    cluster.kill(OUTSIDER);
    topic.wait_for_state(cluster, 0, |state| state.leader == BrokerId(0));
    cluster.recover();
}

#[test]
fn a_preferred_election_is_finished_by_the_next_controller() {
    const ELECTION: &str = "/admin/preferred_replica_election";
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[3, 0, 1], &[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    depose_outsider(&mut cluster, &topic);

    cluster.cut_off_outsider();
    assert_eq!(cluster.command("partition elect").output, "events-0 leader 3\n");
    cluster.kill_controller_during(ELECTION);
    cluster.thaw(OUTSIDER);
    cluster.wait_for_record(ELECTION, false);
    traffic.wait_for_progress();
    assert_eq!(topic.state(&cluster, 0).leader, OUTSIDER);
    assert_eq!(cluster.command("partition elect events 0").output, "");
    cluster.recover();
    audit(cluster, topic, traffic);
}

#[test]
fn leaders_go_back_unasked_once_that_is_switched_on() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[3, 0, 1]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    cluster.command("cluster alter -c leader.imbalance.check.interval.seconds=1");
    depose_outsider(&mut cluster, &topic);
    assert_eq!(topic.state(&cluster, 0).leader, BrokerId(0));
    cluster.command("cluster alter -c auto.leader.rebalance.enable=true");
    topic.wait_for_state(&cluster, 0, |state| state.leader == OUTSIDER);
    audit(cluster, topic, traffic);
}

/// Five voters, so that one can be frozen while the controller dies, and a sixth broker that leads.
#[test]
fn an_unclean_election_outlives_the_controller_takes_the_longest_log_and_is_seen_by_consumers() {
    let mut cluster = Cluster::prepare(6, &[STEADY[0], STEADY[1], "shards=1"]);
    let leader = BrokerId(5);
    cluster.all_but(leader).into_iter().for_each(|id| cluster.launch(id, &[]));
    cluster.wait_until_ready();
    cluster.start_all();
    let controller = cluster.controller();
    let [shorter, longer, first, second, _] = cluster.all_but(controller)[..] else { unreachable!() };
    let mut busy = place(&cluster, "busy", &[&[first.0, second.0, controller.0]], &[]);
    let traffic = Traffic::start(&cluster, &busy);

    let mut topic = place(&cluster, "events", &[&[leader.0, shorter.0, longer.0]], &[("min.insync.replicas", "1")]);
    for follower in [shorter, longer] {
        cluster.kill(follower);
        topic.append(&cluster, 10, 100);
    }
    let old_epoch = topic.state(&cluster, 0).leader_epoch;
    cluster.kill(leader);
    [shorter, longer].into_iter().for_each(|id| cluster.launch(id, &[]));
    cluster.wait_until_ready();
    topic.wait_for_state(&cluster, 0, |state| state.leader == BrokerId::NONE && state.elr == [leader]);
    assert_eq!(cluster.attempt("cluster health --format json").json()["partitions"]["offline"], json!(["events-0"]));

    cluster.freeze(longer);
    let command = cluster.begin("partition elect events 0 --unclean");
    cluster.kill_controller_during("/admin/unclean_election");
    traffic.wait_for_progress();
    cluster.thaw(longer);
    Ended::of(command).well();
    topic.wait_for_state(&cluster, 0, |state| state.leader == longer);
    cluster.wait_until_any_logs("an unclean election");

    // The log grows past where a consumer of the old leader had got to, so only the epoch can tell.
    topic.acknowledged[0].truncate(40);
    topic.append(&cluster, 20, 50);
    let cut = crate::kafka::divergence(&cluster, &topic, old_epoch, Offset(50));
    assert_eq!(cut, Offset(40));

    cluster.recover();
    assert_eq!(cluster.report("cluster health --wait 55s")["unclean_elections"], 1);
    traffic.finish(&mut busy);
    busy.verify(&cluster);
    topic.audit(&mut cluster);
}

#[test]
fn a_rolling_restart_hands_over_each_role_and_fails_no_send() {
    let mut cluster = Cluster::start(3, &STEADY);
    let topic = place(&cluster, "events", &[&[0, 1, 2], &[1, 2, 0], &[2, 0, 1]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    for id in cluster.ids() {
        cluster.stop(id);
        traffic.wait_for_progress();
        cluster.recover();
    }
    cluster.wait_until_any_logs("its leader is shutting down, and hands over");
    cluster.command("partition elect");
    for id in cluster.ids() {
        topic.wait_for_state(&cluster, id.0 as usize, |state| state.leader == id);
    }
    audit(cluster, topic, traffic);
}

#[test]
fn a_broker_that_is_stopping_hands_over_through_the_next_controller() {
    let mut cluster = four_brokers();
    let topic = place(&cluster, "events", &[&[3, 0, 1], &[3, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    traffic.wait_for_progress();
    let controller = cluster.controller();
    cluster.freeze(controller);
    // It may have led the quorum too. Then this waits for another.
    assert!(cluster.has_on_record("/brokers/ids/3"));

    let pid = Pid::from_raw(cluster.broker(OUTSIDER).pid().unwrap() as i32).unwrap();
    kill_process(pid, Signal::TERM).unwrap();
    wait_for("the announcement", || Ok(cluster.node("/brokers/ids/3")), |node| node["shutting_down"] == true);
    assert_eq!(cluster.node("/brokers/topics/events/partitions/0/state")["leader"], 3);
    cluster.kill(controller);

    assert!(eventually("it to stop", || cluster.broker(OUTSIDER).poll_exit().ok_or("it still runs")).success());
    cluster.recover();
    cluster.wait_until_any_logs("its leader is shutting down, and hands over");
    audit(cluster, topic, traffic);
}
