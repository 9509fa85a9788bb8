//! Sessions, their ephemeral nodes and their leases.

use super::cluster::Cluster;
use super::{SESSION_TIMEOUT, ephemeral, ms, seeds, set};
use crate::quorum::{Quorum, WriteError};

const NON_VOTER: usize = 3;

fn registered(seed: u64) -> Cluster {
    let mut cluster = Cluster::ready(3, 4, seed);
    cluster.write(NON_VOTER, vec![ephemeral("/live"), set("/lasting", 1)]).unwrap();
    cluster.run_for(ms(20));
    cluster
}

fn is_gone(cluster: &Cluster) -> bool {
    (0..3).any(|voter| cluster.quorum(voter).tree().get("/live").is_none())
}

#[test]
fn a_killed_broker_is_found_by_a_probe() {
    for seed in seeds() {
        let mut cluster = registered(seed);
        cluster.kill(NON_VOTER);
        assert!(cluster.wait_until(is_gone) < ms(30));
        assert!(cluster.read(0, "/lasting").is_some());
    }
}

#[test]
fn a_restarted_broker_ends_its_old_session_instead_of_adopting_its_nodes() {
    for seed in seeds() {
        let mut cluster = registered(seed);
        let old = cluster.quorum(NON_VOTER).session();
        // Nobody sees it die.
        cluster.isolated.insert(NON_VOTER);
        cluster.kill(NON_VOTER);
        cluster.isolated.clear();
        cluster.start(NON_VOTER);
        assert!(cluster.wait_until(|cluster| cluster.quorum(NON_VOTER).session().is_some()) < SESSION_TIMEOUT / 2);
        assert_ne!(cluster.quorum(NON_VOTER).session(), old);
        assert_eq!(cluster.quorum(NON_VOTER).tree().get("/live"), None);
    }
}

#[test]
fn a_broker_with_another_directory_waits_for_the_old_session_to_end() {
    for seed in seeds() {
        let mut cluster = registered(seed);
        let lease = cluster.quorum(NON_VOTER).lease_until().unwrap();
        cluster.isolated.insert(NON_VOTER);
        cluster.wipe(NON_VOTER);
        cluster.isolated.clear();
        cluster.start(NON_VOTER);
        cluster.wait_until(is_gone);
        assert!(cluster.now >= lease);
        cluster.wait_for_sessions();
    }
}

#[test]
fn a_lease_ends_before_its_session_even_if_a_deposed_leader_still_hears_the_heartbeats() {
    for (seed, with_leader) in seeds().flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut cluster = registered(seed);
        cluster.isolated.insert(NON_VOTER);
        cluster.isolated.extend(cluster.leader().filter(|_| with_leader));
        cluster.wait_until(is_gone);
        assert!(cluster.quorum(NON_VOTER).lease_until().unwrap() <= cluster.now);

        let request = cluster.call(NON_VOTER, |quorum| quorum.write(vec![set("/lasting", 2)]));
        cluster.isolated.clear();
        cluster.wait_for_sessions();
        let broker = &cluster.brokers[NON_VOTER];
        assert_eq!((broker.expiries, &broker.written[&request]), (1, &Err(WriteError::SessionEnded)));
        assert_eq!(cluster.read(NON_VOTER, "/lasting").unwrap().value, "1");
    }
}

#[test]
fn a_closed_session_stays_closed_until_it_is_opened() {
    for seed in seeds() {
        let mut cluster = registered(seed);
        cluster.call(NON_VOTER, Quorum::close_session);
        assert_eq!(cluster.quorum(NON_VOTER).lease_until(), None);
        assert!(cluster.wait_until(is_gone) < ms(30));
        cluster.run_for(SESSION_TIMEOUT);
        assert_eq!(cluster.write(NON_VOTER, vec![set("/a", 1)]), Err(WriteError::SessionEnded));
        assert!(cluster.read(NON_VOTER, "/lasting").is_some());

        cluster.call(NON_VOTER, Quorum::open_session);
        cluster.wait_for_sessions();
        cluster.write(NON_VOTER, vec![ephemeral("/live")]).unwrap();
    }
}
