//! Adding and removing voters, finding the quorum, and handing over its lead.

use millrace_wire::client::QuorumRole;
use millrace_wire::{Endpoint, ErrorCode};

use super::cluster::{Cluster, id};
use super::{SESSION_TIMEOUT, ms, seeds, set};
use crate::quorum::Quorum;

/// The others know only broker 0's address.
fn around_one_voter(brokers: usize, seed: u64) -> Cluster {
    let mut cluster = Cluster::new(1, brokers, seed);
    cluster.connects_all = false;
    let address = cluster.brokers[0].settings.endpoint.clone();
    for broker in &mut cluster.brokers[1..] {
        (broker.settings.voters, broker.settings.bootstrap) = (Vec::new(), vec![address.clone()]);
    }
    cluster.start_all();
    cluster
}

fn settle_on(cluster: &mut Cluster, voters: &[usize]) {
    cluster.wait_until(|cluster| cluster.has_voters(voters));
}

#[track_caller]
fn assert_refused(cluster: &mut Cluster, broker: usize, add: bool, code: ErrorCode, reason: &str) {
    let asking = cluster.running()[0];
    cluster.read(asking, "/");
    let refusal = cluster.call(asking, |quorum| quorum.change_voters(id(broker), add)).unwrap_err();
    assert!(refusal.code == code && refusal.message.contains(reason), "{refusal:?}");
}

#[test]
fn one_voter_grows_to_three_that_outlive_it_and_restart_with_their_old_settings() {
    for seed in seeds() {
        let mut cluster = around_one_voter(4, seed);
        for value in 0..50 {
            cluster.write(3, vec![set("/a", value)]).unwrap();
        }
        cluster.change_voter(3, 1, true);
        settle_on(&mut cluster, &[0, 1]);
        cluster.change_voter(2, 2, true);
        settle_on(&mut cluster, &[0, 1, 2]);
        assert!(cluster.brokers.iter().all(|broker| broker.expiries == 0));

        // Long enough for one sync. Until then the followers need the first voter to tell them of the change again.
        cluster.run_for(ms(20));
        (0..4).for_each(|index| cluster.kill(index));
        (1..4).for_each(|index| cluster.start(index));
        cluster.wait_for_sessions();
        assert_eq!(cluster.read(3, "/a").unwrap().value, "49");
    }
}

#[test]
fn the_last_voter_restarts_after_the_other_has_heard_of_its_removal() {
    for seed in seeds() {
        let mut cluster = around_one_voter(2, seed);
        cluster.change_voter(0, 1, true);
        settle_on(&mut cluster, &[0, 1]);
        cluster.brokers[0].sync_time = ms(50);
        cluster.call(0, |quorum| quorum.change_voters(id(1), false)).unwrap();
        cluster.wait_until(|cluster| !cluster.quorum(1).context.is_voter);
        cluster.kill(0);
        cluster.start_all();
        settle_on(&mut cluster, &[0]);
    }
}

#[test]
fn the_leader_is_removed_and_carries_on_without_a_vote() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 3, seed);
        let mut voters = vec![0, 1, 2];
        while voters.len() > 1 {
            let leader = cluster.leader().unwrap();
            voters.retain(|voter| *voter != leader);
            cluster.change_voter(leader, leader, false);
            let took = cluster.wait_until(|cluster| cluster.has_voters(&voters));
            assert!(took < ms(250), "{took:?} is as long as an election timeout");
            cluster.write(leader, vec![set("/a", leader)]).unwrap();
        }
        assert!(cluster.brokers.iter().all(|broker| broker.expiries == 0));
    }
}

#[test]
fn a_voter_that_was_removed_while_it_was_down_or_wiped_returns_as_an_observer() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 5, seed);
        if seed % 2 == 0 {
            cluster.kill(0)
        } else {
            cluster.wipe(0)
        }
        // In the end none of the voters that it knows is one.
        for (broker, add, voters) in [
            (0, false, &[1, 2][..]),
            (3, true, &[1, 2, 3]),
            (4, true, &[1, 2, 3, 4]),
            (1, false, &[2, 3, 4]),
            (2, false, &[3, 4]),
        ] {
            cluster.change_voter(4, broker, add);
            settle_on(&mut cluster, voters);
        }
        let term = cluster.quorum(3).status().term;
        cluster.connects_all = false;
        cluster.start_all();
        cluster.write(0, vec![set("/a", 1)]).unwrap();
        assert_eq!((cluster.quorum(0).role(id(0)), cluster.quorum(3).status().term), (QuorumRole::OBSERVER, term));
        cluster.change_voter(0, 0, true);
        settle_on(&mut cluster, &[0, 3, 4]);
    }
}

#[test]
fn a_new_machine_elsewhere_takes_the_id_and_the_vote_of_a_lost_one() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 3, seed);
        cluster.write(0, vec![set("/a", 1)]).unwrap();
        let old = cluster.brokers[0].stored.0.raft_id;
        cluster.wipe(0);
        let address = cluster.brokers[2].settings.endpoint.clone();
        let settings = &mut cluster.brokers[0].settings;
        (settings.voters, settings.bootstrap, settings.endpoint.port) = (Vec::new(), vec![address], 2);
        cluster.connects_all = false;
        cluster.start_all();
        let is_gone = |cluster: &Cluster| cluster.quorum(0).status().members.iter().all(|it| it.raft_id != old);
        cluster.wait_until(|cluster| is_gone(cluster) && cluster.has_voters(&[0, 1, 2]));
        cluster.kill(1);
        assert_eq!(cluster.read(2, "/a").unwrap().value, "1");
    }
}

#[test]
fn voters_that_have_all_moved_find_each_other_by_their_new_settings() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 4, seed);
        (0..4).for_each(|index| cluster.kill(index));
        let moved = |endpoint: &mut Endpoint| endpoint.port = 2;
        for broker in &mut cluster.brokers {
            moved(&mut broker.settings.endpoint);
            broker.settings.voters.iter_mut().for_each(|(_, endpoint)| moved(endpoint));
        }
        cluster.connects_all = false;
        cluster.start_all();
        cluster.write(3, vec![set("/a", 1)]).unwrap();
    }
}

#[test]
fn impossible_changes_are_refused_with_the_reason() {
    let mut cluster = Cluster::ready(3, 5, 0);
    assert_refused(&mut cluster, 9, true, ErrorCode::INVALID_REQUEST, "no broker with that id is running");
    assert_refused(&mut cluster, 1, true, ErrorCode::DUPLICATE_VOTER, "already");
    assert_refused(&mut cluster, 3, false, ErrorCode::VOTER_NOT_FOUND, "not a voter");

    // It cannot catch up, and so does not count: two of the three are still a majority.
    cluster.brokers[3].sync_time = SESSION_TIMEOUT * 100;
    cluster.change_voter(0, 3, true);
    cluster.kill(2);
    cluster.run_for(SESSION_TIMEOUT);
    assert_refused(&mut cluster, 4, true, ErrorCode::INVALID_REQUEST, "broker 3 is still being added");
    cluster.change_voter(0, 3, false);
    cluster.kill(3);
    settle_on(&mut cluster, &[0, 1, 2]);

    assert_refused(
        &mut cluster,
        1,
        false,
        ErrorCode::INVALID_REQUEST,
        "lose its majority, since the voters [2] are down",
    );
    for (broker, voters) in [(2, &[0, 1][..]), (1, &[0])] {
        cluster.change_voter(0, broker, false);
        settle_on(&mut cluster, voters);
    }
    assert_refused(&mut cluster, 0, false, ErrorCode::INVALID_REQUEST, "the last one");
}

#[test]
fn a_retiring_leader_hands_over_in_a_few_syncs_to_a_voter_that_is_up() {
    for (seed, one_is_frozen) in seeds().flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut cluster = Cluster::ready(3, 4, seed);
        let leader = cluster.leader().unwrap();
        cluster.brokers[(leader + 1) % 3].frozen = one_is_frozen;
        cluster.call(leader, Quorum::close_session);
        cluster.wait_until(|cluster| cluster.quorum(leader).session().is_none());

        let began = cluster.now;
        let write = cluster.call(3, |quorum| quorum.write(vec![set("/a", 1)]));
        cluster.call(leader, Quorum::retire);
        assert!(!cluster.quorum(leader).is_retired());
        cluster.wait_until(|cluster| cluster.quorum(leader).is_retired());
        assert!(cluster.leader().is_some_and(|new| new != leader));
        if !one_is_frozen {
            cluster.kill(leader);
        }
        cluster.wait_until(|cluster| cluster.brokers[3].written.get(&write).is_some_and(Result::is_ok));
        assert!(cluster.now - began < ms(60), "{:?}", cluster.now - began);
    }
}

#[test]
fn a_broker_with_nobody_to_hand_over_to_retires_at_once() {
    let mut cluster = Cluster::ready(1, 2, 0);
    for index in 0..2 {
        cluster.call(index, Quorum::retire);
        assert!(cluster.quorum(index).is_retired());
    }
}

#[test]
fn no_write_is_lost_while_voters_change_under_faults() {
    const BROKERS: usize = 6;
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, BROKERS, seed);
        let (mut random, mut acknowledged) = (fastrand::Rng::with_seed(seed), Vec::new());
        let mut asked: Vec<(usize, _, _)> = Vec::new();
        cluster.loss = 0.03;
        for step in 0..400 {
            let (index, other) = (random.usize(..BROKERS), random.usize(..BROKERS));
            let is_running = cluster.brokers[index].quorum.is_some();
            match random.u8(..20) {
                _ if !is_running => cluster.start(index),
                0 | 1 => {
                    let victim = cluster.leader().filter(|_| random.bool()).unwrap_or(index);
                    cluster.kill(victim);
                    asked.retain(|(writer, ..)| *writer != victim);
                }
                2 if cluster.isolated.is_empty() => cluster.isolated.extend([index, other]),
                2..=4 => cluster.isolated.clear(),
                5 if random.bool() => cluster.call(index, Quorum::retire),
                6..=12 => _ = cluster.call(index, |quorum| quorum.change_voters(id(other), random.bool())),
                _ => asked.push((
                    index,
                    cluster.call(index, |quorum| quorum.write(vec![set(&format!("/{step}"), 1)])),
                    step,
                )),
            }
            cluster.run_for(ms(if random.bool() { random.u64(..10) } else { random.u64(..300) }));
            let written = |(writer, request, _): &mut (usize, _, _)| {
                cluster.brokers[*writer].written.get(request).is_some_and(Result::is_ok)
            };
            acknowledged.extend(asked.extract_if(.., written).map(|(.., step)| step));
        }
        (cluster.loss, cluster.isolated) = Default::default();
        cluster.running().into_iter().for_each(|index| cluster.kill(index));
        cluster.start_all();
        cluster.read(0, "/");
        let mirror = &cluster.quorum(0).context.mirror;
        assert!(mirror.voters_version >= 3 && acknowledged.len() >= 10, "the run did too little");
        assert!(acknowledged.iter().all(|step| mirror.tree.get(&format!("/{step}")).is_some()));
        let voters: Vec<_> = mirror.voters.keys().map(|voter| voter.0 as usize).collect();
        settle_on(&mut cluster, &voters);
    }
}
