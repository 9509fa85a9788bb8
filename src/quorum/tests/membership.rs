//! Founding a cluster, and voters that lose their disks.

use super::cluster::{Cluster, id};
use super::{SESSION_TIMEOUT, ms, seeds, set};

fn wait_for_vote(cluster: &mut Cluster, index: usize) {
    let (raft_id, voters) = (cluster.brokers[index].stored.0.raft_id, cluster.brokers[index].settings.voters.len());
    cluster.wait_until(|cluster| {
        cluster.running().into_iter().map(|it| cluster.quorum(it).status().members).all(|members| {
            members.len() == voters && members.iter().any(|member| member.raft_id == raft_id && !member.learner)
        })
    });
}

#[test]
fn a_lone_voter_has_a_session_after_a_few_syncs_and_no_timer() {
    let mut cluster = Cluster::new(1, 1, 0);
    for _ in 0..2 {
        cluster.start(0);
        let took = cluster.wait_until(|cluster| cluster.quorum(0).session().is_some());
        assert!(took < ms(20), "{took:?}");
        cluster.kill(0);
    }
}

#[test]
fn a_cluster_forms_in_any_order_but_only_with_every_voter() {
    for (seed, voters) in seeds().flat_map(|seed| [(seed, 3), (seed, 5)]) {
        let mut cluster = Cluster::new(voters, voters + 1, seed);
        let last = cluster.random.usize(..voters);
        let mut order: Vec<_> = (0..=voters).filter(|index| *index != last).collect();
        cluster.random.shuffle(&mut order);
        for index in order {
            cluster.start(index);
            cluster.run_for(ms(400));
        }
        assert!(cluster.brokers.iter().all(|broker| broker.stored.is_empty()));

        cluster.start_all();
        let cluster_id = cluster.quorum(0).cluster_id();
        assert!(cluster_id.is_some() && (0..=voters).all(|index| cluster.quorum(index).cluster_id() == cluster_id));
    }
}

#[test]
fn voters_that_disagree_on_who_votes_form_nothing() {
    let mut cluster = Cluster::new(3, 4, 0);
    cluster.brokers[2].settings.voters[1].0 = id(3);
    (0..3).for_each(|index| cluster.start(index));
    cluster.run_for(SESSION_TIMEOUT);
    assert!(cluster.brokers.iter().all(|broker| broker.stored.is_empty()));
}

#[test]
fn a_kill_at_any_moment_of_formation_is_survived() {
    for moment in 0..40 {
        let mut cluster = Cluster::new(3, 3, moment);
        (0..3).for_each(|index| cluster.start(index));
        cluster.run_for(ms(moment));
        (0..3).for_each(|index| cluster.kill(index));
        cluster.start_all();
        cluster.write(2, vec![set("/a", 1)]).unwrap();
    }
}

#[test]
fn every_voter_in_turn_can_return_with_an_empty_disk() {
    for (seed, voters) in seeds().flat_map(|seed| [(seed, 3), (seed, 5)]) {
        let mut cluster = Cluster::ready(voters, voters, seed);
        cluster.write(0, vec![set("/a", 1)]).unwrap();
        for index in 0..voters {
            cluster.wipe(index);
            cluster.start_all();
            wait_for_vote(&mut cluster, index);
        }
        assert_eq!(cluster.read(0, "/a").unwrap().value, "1");
    }
}

#[test]
fn a_wiped_voter_cannot_help_a_stale_one_to_win() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 3, seed);
        cluster.kill(2);
        cluster.write(0, vec![set("/a", 1)]).unwrap();
        cluster.kill(1);
        cluster.wipe(0);
        cluster.start(0);
        cluster.start(2);
        cluster.run_for(SESSION_TIMEOUT * 2);
        assert_eq!(cluster.leader(), None);

        cluster.start_all();
        assert_eq!(cluster.read(2, "/a").unwrap().value, "1");
    }
}

#[test]
fn brokers_that_have_had_a_cluster_do_not_found_another() {
    let mut cluster = Cluster::ready(3, 3, 0);
    let cluster_id = cluster.quorum(1).cluster_id().unwrap();
    (0..3).for_each(|index| cluster.wipe(index));
    cluster.brokers[1].settings.cluster_id = cluster_id;
    (0..3).for_each(|index| cluster.start(index));
    cluster.run_for(SESSION_TIMEOUT);
    assert!(cluster.brokers.iter().all(|broker| broker.stored.is_empty()));
}
