//! Brokers join a running cluster, and the quorum's voters change.

mod recovery;

use std::fs;
use std::thread;

use millrace_wire::client::{QuorumRole, QuorumStatusResponse};
use millrace_wire::{BrokerId, ErrorCode, Refusal};

use crate::groups::{offsets, outsider, store};
use crate::harness::*;

const FIRST: BrokerId = BrokerId(0);

/// Standard output if the command succeeds, whatever it logs, and standard error if not.
fn run(brokers: &str, arguments: &str) -> Result<String, String> {
    let output = Shell(brokers.to_owned()).command(arguments).output().unwrap();
    let [output_text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    match output.status.code() {
        Some(0) => Ok(output_text),
        Some(1 | 2) => Err(errors),
        _ => panic!("`{arguments}` ended with {}: {errors}", output.status),
    }
}

#[track_caller]
fn operate(cluster: &Cluster, arguments: &str) -> String {
    run(&cluster.bootstrap(), &format!("{arguments} --timeout-ms 60000")).unwrap()
}

#[track_caller]
fn assert_refused(cluster: &Cluster, arguments: &str, words: &str) {
    let error = run(&cluster.bootstrap(), arguments).unwrap_err();
    assert!(error.contains(words), "`{arguments}` should mention {words:?}: {error}");
}

fn with_role(status: &QuorumStatusResponse, role: QuorumRole) -> Vec<BrokerId> {
    status.brokers.iter().filter(|it| it.role == role).map(|it| it.broker).collect()
}

/// Until each of them knows it, and no change is under way.
#[track_caller]
fn wait_for_voters(cluster: &Cluster, voters: &[BrokerId]) {
    let is_settled = |status: &QuorumStatusResponse| {
        with_role(status, QuorumRole::VOTER) == voters
            && status.members.len() == voters.len()
            && voters.contains(&status.leader)
    };
    for &id in voters {
        wait_for(&format!("the voters {voters:?}"), || cluster.quorum_status_of(id), is_settled);
    }
}

/// Three brokers that have not been started. The first is a cluster of one, and the others know only its address.
fn one_and_two_newcomers() -> Cluster {
    let mut cluster = Cluster::prepare(3, &["shards=1", "offsets.topic.num.partitions=3"]);
    for id in cluster.ids() {
        let file = cluster.broker(id).config_file();
        let text = fs::read_to_string(&file).unwrap();
        let listed = text.lines().find_map(|line| line.strip_prefix("controller.quorum.voters=")).unwrap();
        let peers: Vec<_> = listed.split(',').map(|voter| voter.split_once('@').unwrap().1).collect();
        let mut settings = format!("peer.listener={}", peers[id.0 as usize]);
        if id != FIRST {
            settings += &format!("\ncontroller.quorum.bootstrap.servers={}", peers[0]);
        }
        fs::write(file, text.replace(&format!("controller.quorum.voters={listed}"), &settings)).unwrap();
    }
    cluster
}

#[test]
fn a_voter_is_added_and_others_removed_under_load_while_controllers_die() {
    let mut cluster = Cluster::start(4, &["shards=1"]);
    let mut topic = cluster.create("events", 4, 3, &[]);
    let (newcomer, brokers) = (BrokerId(3), cluster.bootstrap());
    if cluster.controller() == newcomer {
        cluster.stop(newcomer);
        cluster.controller();
        cluster.start_all();
    }
    let traffic = Traffic::start(&cluster, &topic);
    let change = |arguments: String| {
        let brokers = brokers.clone();
        thread::spawn(move || run(&brokers, &format!("quorum {arguments} --timeout-ms 60000")).unwrap())
    };
    let pending = |cluster: &Cluster, role| with_role(&cluster.quorum_status().unwrap(), role);

    // A frozen broker keeps its session, and cannot catch up.
    cluster.freeze(newcomer);
    let adding = change(format!("add-voter {newcomer}"));
    wait_for("the addition to begin", || Ok(pending(&cluster, QuorumRole::JOINING)), |ids| *ids == [newcomer]);
    assert_refused(&cluster, "quorum remove-voter 0", "broker 3 is still being added");
    let controller = cluster.controller();
    cluster.kill(controller);
    cluster.controller();
    assert_eq!(pending(&cluster, QuorumRole::JOINING), [newcomer]);
    cluster.thaw(newcomer);
    adding.join().unwrap();
    cluster.start_all();
    wait_for_voters(&cluster, &cluster.ids());
    traffic.wait_for_progress();

    operate(&cluster, "quorum remove-voter 0");
    let voters = cluster.all_but(FIRST);
    wait_for_voters(&cluster, &voters);

    // Two of three voters can record the removal, but it waits until those that stay are a working majority.
    let controller = cluster.controller();
    let others: Vec<_> = voters.iter().copied().filter(|id| *id != controller).collect();
    let (leaving, frozen) = (others[0], others[1]);
    cluster.freeze(frozen);
    let removing = change(format!("remove-voter {leaving}"));
    wait_for("the removal to begin", || Ok(pending(&cluster, QuorumRole::LEAVING)), |ids| *ids == [leaving]);
    cluster.kill(controller);
    cluster.launch(controller, &[]);
    cluster.controller();
    assert_eq!(pending(&cluster, QuorumRole::LEAVING), [leaving]);
    cluster.thaw(frozen);
    removing.join().unwrap();
    wait_for_voters(&cluster, &Vec::from_iter(voters.into_iter().filter(|id| *id != leaving)));
    let observers = || Ok(with_role(&cluster.quorum_status_of(leaving)?, QuorumRole::OBSERVER));
    wait_for("the removed voter to hear of it", observers, |ids| *ids == [FIRST, leaving]);
    let info = || Ok(Shell(cluster.bootstrap()).json("cluster info --format json"));
    wait_for("its role to show", info, |info| info["brokers"][FIRST.0 as usize]["quorum"] == "observer");

    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}

#[test]
fn impossible_changes_of_voters_are_refused_and_change_nothing() {
    let mut cluster = Cluster::start(4, &["shards=1"]);
    let before = cluster.quorum_status().unwrap().members;
    cluster.kill(BrokerId(2));
    cluster.wait_until_ready();
    assert_refused(&cluster, "quorum add-voter 0", "broker 0 is a voter already");
    assert_refused(&cluster, "quorum add-voter 9", "no broker with that id is running");
    assert_refused(&cluster, "quorum remove-voter 3", "broker 3 is not a voter");
    assert_refused(&cluster, "quorum remove-voter 0", "would lose its majority, since the voters [2] are down");
    assert_eq!(cluster.quorum_status().unwrap().members, before);

    operate(&cluster, "quorum remove-voter 2");
    operate(&cluster, "quorum remove-voter 0");
    assert_refused(&cluster, "quorum remove-voter 1", "it is the last one");
    wait_for_voters(&cluster, &[BrokerId(1)]);
}

#[test]
fn a_leader_that_is_stopped_hands_the_quorum_to_another_voter() {
    let mut cluster = Cluster::start(3, &["shards=1"]);
    let has_leader = |status: &QuorumStatusResponse| status.leader != BrokerId::NONE;
    let leader = wait_for("a leader", || cluster.quorum_status(), has_leader).leader;
    cluster.stop(leader);
    let log = cluster.broker(leader).log_tail();
    assert!(log.contains("handing the lead of the quorum to broker"), "{log}");
    wait_for("its heir", || cluster.quorum_status(), |status| has_leader(status) && status.leader != leader);
}

#[test]
fn a_voter_without_partitions_keeps_the_majority_of_two_brokers() {
    let mut cluster = Cluster::prepare(3, &["shards=1"]);
    let witness = BrokerId(2);
    cluster.launch(witness, &["process.roles=controller"]);
    cluster.start_all();
    let error = cluster.try_create("wide", 1, 3, &[]).unwrap_err();
    assert_eq!(error.downcast::<Refusal>().unwrap().code, ErrorCode::INVALID_REPLICATION_FACTOR);
    let mut topic = cluster.create("events", 6, 2, &[]);
    assert!((0..6).all(|index| !topic.state(&cluster, index).replicas.contains(&witness)));
    topic.append(&cluster, 5, 100);
    cluster.kill(FIRST);
    topic.append(&cluster, 5, 100);
    cluster.start_all();
    topic.audit(&mut cluster);
}

#[test]
fn one_broker_grows_to_three_under_load_that_outlive_it() {
    let mut cluster = one_and_two_newcomers();
    cluster.launch(FIRST, &[]);
    cluster.wait_until_ready();
    let mut topic = cluster.create("events", 4, 1, &[]);
    topic.append(&cluster, 100, 1000);
    store(&cluster, &outsider(), 0, 10);
    let traffic = Traffic::start(&cluster, &topic);

    cluster.start_all();
    operate(&cluster, "quorum add-voter 1");
    operate(&cluster, "quorum add-voter 2");
    store(&cluster, &outsider(), 1, 20);
    operate(&cluster, "cluster rebalance -r 3");
    store(&cluster, &outsider(), 2, 30);
    wait_for_voters(&cluster, &cluster.ids());
    traffic.wait_for_progress();

    cluster.kill(FIRST);
    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    topic.verify(&cluster);
    store(&cluster, &outsider(), 3, 40);
    assert_eq!(offsets(&cluster), [10, 20, 30, 40]);

    // The only address in their settings is dead.
    cluster.kill_all();
    cluster.all_but(FIRST).into_iter().for_each(|id| cluster.launch(id, &[]));
    cluster.wait_until_ready();
    topic.append(&cluster, 5, 100);
    cluster.start_all();
    topic.audit(&mut cluster);
}
