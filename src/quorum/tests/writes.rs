//! Writes, reads and watches, with and without faults.

use millrace_wire::Revision;

use super::cluster::Cluster;
use super::{ephemeral, ms, seeds, set};
use crate::quorum::{Op, OpError, WriteError};

#[test]
fn a_write_is_applied_whole_or_not_at_all() {
    let mut cluster = Cluster::ready(1, 1, 0);
    cluster.write(0, vec![set("/a", 1), set("/a/b/c", 2), set("/a-z", 3), set("/a", 4)]).unwrap();
    let delete = |version| Op::Delete { path: "/a".to_owned(), version };
    let failures = [
        (ephemeral("/a-z"), OpError::Exists),
        (Op::Check { path: "/a-z".to_owned(), version: 1 }, OpError::BadVersion),
        (delete(Some(1)), OpError::NoNode),
        (set("/x//y", 0), OpError::BadPath),
        (set("/", 0), OpError::BadPath),
    ];
    let before = cluster.quorum(0).tree().to_snapshot();
    for (op, error) in failures {
        let result = cluster.write(0, vec![set("/new", 0), delete(Some(1)), op]);
        assert_eq!(result, Err(WriteError::Failed { op: 2, error }));
        assert_eq!(cluster.quorum(0).tree().to_snapshot(), before);
    }

    let tree = cluster.quorum(0).tree();
    assert_eq!((tree.children("/"), tree.children("/a")), (vec!["a", "a-z"], vec!["b"]));
    cluster.write(0, vec![delete(None), delete(None)]).unwrap();
    assert_eq!(cluster.quorum(0).tree().children("/"), ["a-z"]);
}

#[test]
fn a_watch_sees_a_node_that_came_and_went_or_is_told_that_it_is_too_late() {
    let mut cluster = Cluster::ready(1, 2, 0);
    let start = cluster.write(1, vec![set("/other", 1)]).unwrap();
    cluster.isolated.insert(1);
    let created = cluster.write(0, vec![set("/a/b", 1), set("/ab", 1)]).unwrap();
    let deleted = cluster.write(0, vec![Op::Delete { path: "/a".to_owned(), version: None }]).unwrap();
    cluster.isolated.clear();
    cluster.read(1, "/");
    let changes = cluster.quorum(1).changes_since("/a", start).unwrap();
    let seen: Vec<_> = changes.iter().map(|it| (it.revision, it.path.as_str(), it.node.is_some())).collect();
    assert_eq!(seen, [(created, "/a/b", true), (deleted, "/a/b", false)]);

    let flood = cluster.write(1, (0..10_000).map(|index| set("/other", index)).collect()).unwrap();
    assert_eq!(cluster.quorum(1).changes_since("/other", deleted), None);
    assert_eq!(cluster.quorum(1).changes_since("/other", flood), Some(Vec::new()));
}

#[test]
fn brokers_that_fell_behind_the_log_catch_up_by_snapshot_and_learn_their_results() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 4, seed);
        let leader = cluster.leader().unwrap();
        let behind = [(leader + 1) % 3, 3];
        cluster.run_for(ms(20));
        let requests = behind.map(|index| cluster.call(index, |quorum| quorum.write(vec![ephemeral("/contested")])));
        let reloads = behind.map(|index| cluster.brokers[index].reloads);
        cluster.isolated.extend(behind);
        for value in 0..60 {
            cluster.write(leader, vec![set("/a", value)]).unwrap();
        }
        assert!(cluster.brokers[leader].stored.0.entries.len() <= 21, "the log was not truncated");

        cluster.isolated.clear();
        for (index, reloads) in behind.into_iter().zip(reloads) {
            assert_eq!(cluster.read(index, "/a").unwrap().value, "59");
            assert!(cluster.brokers[index].reloads > reloads);
        }
        let mut results = [0, 1].map(|which| cluster.brokers[behind[which]].written[&requests[which]].clone().err());
        results.sort_by_key(Option::is_some);
        assert_eq!(results, [None, Some(WriteError::Failed { op: 0, error: OpError::Exists })]);
    }
}

#[test]
fn retried_writes_apply_once_and_in_order() {
    for seed in seeds() {
        let mut cluster = Cluster::ready(3, 4, seed);
        cluster.loss = 0.05;
        for value in 0..60 {
            cluster.call(3, |quorum| quorum.write(vec![set("/count", value)]));
            cluster.run_for(ms(3));
            if let Some(leader) = cluster.leader().filter(|_| value % 20 == 10) {
                cluster.kill(leader);
                cluster.start(leader);
            }
        }
        cluster.wait_until(|cluster| cluster.brokers[3].written.len() == 60);
        assert!(cluster.brokers[3].written.values().map(|result| result.clone().unwrap()).is_sorted());
        let node = cluster.read(0, "/count").unwrap();
        assert_eq!((node.value.as_str(), node.version), ("59", 59));
    }
}

#[test]
fn no_acknowledged_write_is_lost_and_no_read_is_stale_under_random_faults() {
    for (seed, voters) in seeds().flat_map(|seed| [(seed, 1), (seed, 3), (seed, 5)]) {
        let mut cluster = Cluster::ready(voters, voters + 2, seed);
        let (mut writes, mut reads, mut acknowledged) = (Vec::new(), Vec::new(), Vec::new());
        let mut newest = Revision(0);
        let wiped_in = cluster.random.usize(..200);
        cluster.loss = 0.05;
        for round in 0..200 {
            let index = cluster.random.usize(..voters + 2);
            let life = cluster.brokers[index].settings.incarnation;
            match cluster.random.u8(..24) {
                _ if round == wiped_in && voters > 1 => cluster.wipe(index),
                _ if cluster.brokers[index].quorum.is_none() => cluster.start(index),
                _ if cluster.brokers[index].frozen => cluster.brokers[index].frozen = false,
                0 | 1 => cluster.kill(index),
                2 => cluster.brokers[index].frozen = true,
                3 => _ = cluster.isolated.insert(cluster.leader().unwrap_or(index)),
                4..=6 => cluster.isolated.clear(),
                7 => cluster.brokers[index].sync_time = ms(1 << cluster.random.u8(..8)),
                8..=11 => reads.push((index, life, cluster.call(index, |quorum| quorum.read_barrier()), newest)),
                _ => {
                    let path = format!("/{round}");
                    writes.push((index, life, cluster.call(index, |quorum| quorum.write(vec![set(&path, 1)])), path));
                }
            }
            let pause = ms(1 << cluster.random.u8(..9));
            cluster.run_for(pause);

            let broker =
                |index: usize, life| Some(&cluster.brokers[index]).filter(|it| it.settings.incarnation == life);
            for (index, life, request, path) in &writes {
                if let Some(Ok(revision)) = broker(*index, *life).and_then(|broker| broker.written.get(request)) {
                    newest = newest.max(*revision);
                    acknowledged.push((path.clone(), *revision));
                }
            }
            for (index, life, request, needed) in &reads {
                let reached = broker(*index, *life).and_then(|broker| broker.synced.get(request));
                assert!(reached.is_none_or(|reached| reached >= needed), "a stale read");
            }
        }

        (cluster.loss, cluster.isolated) = Default::default();
        cluster.running().into_iter().for_each(|index| cluster.kill(index));
        cluster.start_all();
        assert!(!acknowledged.is_empty());
        for index in cluster.running() {
            cluster.read(index, "/");
            for (path, revision) in &acknowledged {
                let node = cluster.quorum(index).tree().get(path).unwrap();
                assert_eq!((node.created, node.version), (*revision, 0));
            }
        }
    }
}
