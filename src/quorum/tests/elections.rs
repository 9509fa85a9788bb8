//! The loss of the leader, of the majority, or of a disk's speed. Times here are simulated, and so exact.

use super::cluster::Cluster;
use super::{SESSION_TIMEOUT, ephemeral, ms, seeds, set};
use crate::quorum::{Part, Quorum};

/// A cluster whose leader owns `/controller`, that leader, and another voter.
fn with_leader_as_controller(voters: usize, seed: u64) -> (Cluster, usize, usize) {
    let mut cluster = Cluster::ready(voters, voters + 1, seed);
    let leader = cluster.leader().unwrap();
    cluster.write(leader, vec![ephemeral("/controller")]).unwrap();
    let pause = ms(cluster.random.u64(20..300));
    cluster.run_for(pause);
    (cluster, leader, (leader + 1) % voters)
}

fn expiries(cluster: &Cluster) -> usize {
    cluster.brokers.iter().map(|broker| broker.expiries).sum()
}

#[test]
fn a_new_leader_says_what_became_of_the_last() {
    type Harm = fn(&mut Cluster, usize);
    let cases: [(Harm, _); 3] = [
        (|cluster, old| cluster.call(old, Quorum::retire), "handed over"),
        (Cluster::kill, "has ended"),
        (|cluster, old| cluster.brokers[old].frozen = true, "fell silent"),
    ];
    for (seed, (harm, words)) in seeds().flat_map(|seed| cases.map(|case| (seed, case))) {
        let (mut cluster, old, _) = with_leader_as_controller(3, seed);
        harm(&mut cluster, old);
        cluster.wait_until(|cluster| cluster.leader().is_some_and(|new| new != old));
        let Part::Voter(voter) = &cluster.quorum(cluster.leader().unwrap()).part else { panic!("an observer leads") };
        assert!(voter.election.cause.ends_with(&format!("broker {old} {words}")), "{}", voter.election.cause);
    }
}

#[test]
fn a_killed_leader_loses_its_session_without_any_timeout() {
    for (seed, voters) in seeds().flat_map(|seed| [(seed, 3), (seed, 5)]) {
        let (mut cluster, leader, _) = with_leader_as_controller(voters, seed);
        cluster.kill(leader);
        let non_voter = voters;
        let took = cluster.wait_until(|cluster| cluster.quorum(non_voter).tree().get("/controller").is_none());
        assert!(took < ms(100), "{took:?}");
        cluster.run_for(SESSION_TIMEOUT * 2);
        assert_eq!(expiries(&cluster), 0);
    }
}

#[test]
fn a_frozen_leader_loses_its_session_after_one_election_and_one_timeout() {
    for (seed, voters) in seeds().flat_map(|seed| [(seed, 3), (seed, 5)]) {
        let (mut cluster, leader, other) = with_leader_as_controller(voters, seed);
        let term = cluster.quorum(other).status().term;
        cluster.brokers[leader].frozen = true;
        let took = cluster.wait_until(|cluster| cluster.quorum(other).tree().get("/controller").is_none());
        assert!(took < SESSION_TIMEOUT + ms(500), "{took:?}");
        assert_eq!(cluster.quorum(other).status().term, term + 1);

        cluster.brokers[leader].frozen = false;
        cluster.wait_until(|cluster| cluster.brokers[leader].expiries == 1);
        cluster.wait_for_sessions();
        assert_eq!(expiries(&cluster), 1);
    }
}

#[test]
fn a_paused_leader_expires_nobody() {
    for seed in seeds() {
        // With one voter nobody takes over, and its clients' heartbeats are lost rather than queued.
        let mut cluster = Cluster::ready(1, 3, seed);
        cluster.brokers[0].frozen = true;
        cluster.isolated.insert(0);
        cluster.run_for(SESSION_TIMEOUT * 10);
        cluster.brokers[0].frozen = false;
        cluster.isolated.clear();
        cluster.run_for(SESSION_TIMEOUT * 2);
        cluster.wait_for_sessions();
        assert_eq!(expiries(&cluster), 0);
    }
}

#[test]
fn a_cut_off_leader_expires_nobody_and_confirms_no_read() {
    for seed in seeds() {
        let (mut cluster, leader, other) = with_leader_as_controller(3, seed);
        cluster.isolated.insert(leader);
        let read = cluster.call(leader, |quorum| quorum.read_barrier());
        let revision = cluster.write(other, vec![set("/a", 1)]).unwrap();
        cluster.run_for(SESSION_TIMEOUT * 3);
        assert!(cluster.brokers[leader].synced.is_empty());

        cluster.isolated.clear();
        cluster.wait_until(|cluster| cluster.brokers[leader].synced.contains_key(&read));
        assert!(cluster.brokers[leader].synced[&read] >= revision);
        cluster.wait_for_sessions();
        assert_eq!((cluster.brokers[leader].expiries, expiries(&cluster)), (1, 1));
    }
}

#[test]
fn sessions_and_waiting_writes_outlast_the_loss_of_the_majority() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 4, seed);
        cluster.kill(0);
        cluster.kill(1);
        let request = cluster.call(3, |quorum| quorum.write(vec![set("/a", 1)]));
        cluster.run_for(SESSION_TIMEOUT * 4);
        assert!(cluster.brokers[3].written.is_empty() && cluster.leader().is_none());
        assert!(cluster.quorum(3).lease_until().unwrap() < cluster.now);

        cluster.start(1);
        cluster.wait_until(|cluster| cluster.brokers[3].written.get(&request).is_some_and(Result::is_ok));
        cluster.wait_for_sessions();
        assert_eq!(expiries(&cluster), 0);
    }
}

#[test]
fn slow_disks_cause_no_election_and_no_expiry_and_still_allow_one() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 4, seed);
        for index in 0..3 {
            cluster.brokers[index].sync_time = ms(cluster.random.u64(300..900));
        }
        let (leader, term) = (cluster.leader().unwrap(), cluster.quorum(0).status().term);
        for value in 0..30 {
            cluster.call(3, |quorum| quorum.write(vec![set("/a", value)]));
            cluster.run_for(ms(150));
            assert!((0..4).all(|index| cluster.quorum(index).lease_until().unwrap() > cluster.now));
        }
        assert_eq!(cluster.quorum(0).status().term, term);

        cluster.kill(leader);
        cluster.write(3, vec![set("/a", "last")]).unwrap();
        assert_eq!(expiries(&cluster), 0);
    }
}

#[test]
fn a_leader_whose_disk_hangs_makes_way() {
    for seed in seeds() {
        let (mut cluster, leader, other) = with_leader_as_controller(3, seed);
        cluster.brokers[leader].sync_time = ms(3_600_000);
        cluster.write(other, vec![set("/a", 1)]).unwrap();
        cluster.wait_until(|cluster| cluster.leader().is_some_and(|new| new != leader));
        cluster.write(other, vec![set("/a", 2)]).unwrap();
    }
}

#[test]
fn an_idle_quorum_leaves_the_disk_alone() {
    for voters in [1, 3] {
        let mut cluster = Cluster::ready(voters, voters + 1, 0);
        cluster.run_for(ms(100));
        let stores = |cluster: &Cluster| cluster.brokers.iter().map(|broker| broker.stores).sum::<usize>();
        let before = stores(&cluster);
        cluster.run_for(SESSION_TIMEOUT * 4);
        assert_eq!((stores(&cluster), expiries(&cluster)), (before, 0));
    }
}
