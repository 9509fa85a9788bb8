//! A majority of the voters is lost, and `quorum recover` gets the data back.

use millrace_wire::batch::Origin;
use millrace_wire::client::Acks;
use serde_json::{Value, json};

use super::*;

const SURVIVOR: BrokerId = BrokerId(2);

fn recover(cluster: &mut Cluster, id: BrokerId, arguments: &str) -> Result<Value, String> {
    let config = cluster.broker(id).config_file();
    let arguments = format!("quorum recover --format json --config {} {arguments}", config.display());
    run(&cluster.bootstrap(), arguments.trim_end()).map(|report| serde_json::from_str(&report).unwrap())
}

fn destroy(cluster: &mut Cluster, ids: &[BrokerId]) {
    ids.iter().for_each(|&id| fs::remove_dir_all(cluster.broker(id).data_dir()).unwrap());
}

fn start_alone(cluster: &mut Cluster, id: BrokerId) {
    cluster.launch(id, &[]);
    cluster.wait_until_ready();
}

#[test]
fn one_of_three_brokers_is_enough_to_read_every_record_and_to_grow_again() {
    let mut cluster = Cluster::start(3, &["offsets.topic.num.partitions=3"]);
    let mut topic = cluster.create("events", 4, 3, &["segment.bytes=300000"]);
    let traffic = Traffic::start(&cluster, &topic);
    (0..3).for_each(|_| traffic.wait_for_progress());
    traffic.finish(&mut topic);
    topic.wait_until_in_sync(&cluster);
    // These are only in the journal, and above the last high watermark that a follower has stored.
    topic.append(&cluster, 5, 100);
    (0..4).for_each(|index| store(&cluster, &outsider(), index, 7));
    cluster.kill_all();
    let lost = cluster.all_but(SURVIVOR);
    destroy(&mut cluster, &lost);

    let report = recover(&mut cluster, SURVIVOR, "--lost 0,1").unwrap();
    assert!(["awaited", "doubtful", "gone", "adopted"].iter().all(|list| report[list] == json!([])), "{report}");
    start_alone(&mut cluster, SURVIVOR);
    topic.verify(&cluster);
    assert_eq!(offsets(&cluster), [7; 4]);
    topic.append(&cluster, 5, 100);

    cluster.start_all();
    operate(&cluster, "quorum add-voter 0");
    operate(&cluster, "quorum add-voter 1");
    operate(&cluster, "cluster rebalance -r 3");
    cluster.kill(SURVIVOR);
    topic.append(&cluster, 5, 100);
    cluster.start_all();
    topic.audit(&mut cluster);
}

#[test]
fn a_survivor_that_had_fallen_behind_does_not_lead_while_a_better_log_remains() {
    let mut cluster = Cluster::start(3, &["shards=1"]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    topic.append(&cluster, 5, 100);
    // Its copy of the tree goes on saying that it is in every ISR.
    cluster.kill(SURVIVOR);
    topic.append(&cluster, 5, 100);
    cluster.kill_all();
    destroy(&mut cluster, &[FIRST]);

    assert_eq!(recover(&mut cluster, SURVIVOR, "").unwrap()["awaited"], json!([0, 1]));
    start_alone(&mut cluster, SURVIVOR);
    assert!((0..3).all(|index| topic.state(&cluster, index).leader == BrokerId::NONE));
    cluster.start_all();
    topic.append(&cluster, 5, 100);
    topic.audit(&mut cluster);
}

#[test]
fn an_old_export_or_the_partitions_alone_bring_back_later_topics_and_reuse_no_producer_id() {
    let mut cluster = Cluster::start(1, &["shards=1"]);
    let mut early = cluster.create("early", 2, 1, &["segment.ms=7654321"]);
    let (files, log) = (scratch_dir(), cluster.broker(FIRST).data_dir().join("quorum/raft.log"));
    let export = files.path().join("export").display().to_string();
    operate(&cluster, &format!("quorum export {export}"));
    let mut late = cluster.create("late", 2, 1, &[]);

    let from = format!("--from {export}");
    let both = json!(["early", "late"]);
    for (arguments, adopted) in [(&*from, json!(["late"])), (&from, json!(["late"])), ("--without-metadata", both)] {
        early.append(&cluster, 5, 100);
        late.append(&cluster, 5, 100);
        let used = cluster.new_producer().producer_id;
        cluster.kill_all();
        fs::remove_file(&log).unwrap();
        assert!(recover(&mut cluster, FIRST, "").unwrap_err().contains("holds no quorum log"));
        assert_eq!(recover(&mut cluster, FIRST, arguments).unwrap()["adopted"], adopted);
        cluster.start_all();
        assert!(cluster.new_producer().producer_id > used);
        let settings = cluster.node("/config/topics/early");
        assert_eq!(settings["config"]["segment.ms"] == "7654321", arguments == from, "{settings}");
        early.verify(&cluster);
        late.verify(&cluster);
    }
    late.append(&cluster, 5, 100);
    late.audit(&mut cluster);
}

#[test]
fn a_recovery_that_is_mistaken_is_refused_and_changes_nothing() {
    let mut cluster = Cluster::start(3, &["shards=1"]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    topic.append(&cluster, 5, 100);
    let refused = |cluster: &mut Cluster, arguments: &str, words: &str| {
        let error = recover(cluster, SURVIVOR, arguments).unwrap_err();
        assert!(error.contains(words), "`{arguments}` should mention {words:?}: {error}");
    };
    refused(&mut cluster, "", "locked by another process");
    cluster.kill(SURVIVOR);
    let log = cluster.broker(SURVIVOR).data_dir().join("quorum/raft.log");
    let before = fs::read(&log).unwrap();
    refused(&mut cluster, "", "Still running: broker 0 at");
    cluster.kill_all();
    refused(&mut cluster, "--lost 2", "is the survivor");
    refused(&mut cluster, "--lost 0,7", "broker 7, which this cluster never had");
    refused(&mut cluster, &format!("--from {}.absent", log.display()), "no such file");
    refused(&mut cluster, &format!("--from {}", log.display()), "cannot use");
    refused(&mut cluster, &format!("-X log.dirs={}.absent", log.display()), "holds no broker's data");
    assert_eq!(recover(&mut cluster, SURVIVOR, "--lost 0,1 --dry-run").unwrap()["partitions"], 1);
    assert!(fs::read(&log).unwrap() == before);

    cluster.start_all();
    wait_for_voters(&cluster, &cluster.ids());
    topic.audit(&mut cluster);
}

#[test]
fn without_a_majority_a_whole_isr_still_serves_and_nothing_can_change() {
    let mut cluster = Cluster::start(3, &["shards=1", SHORT_SESSIONS]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    topic.append(&cluster, 5, 100);
    let (leader, partition) = (topic.state(&cluster, 0).leader, topic.partition(0));
    let others = cluster.all_but(leader);
    others.iter().for_each(|&id| cluster.freeze(id));
    others.iter().for_each(|&id| cluster.kill(id));

    let mut client = cluster.connect(leader);
    let latest = || client.list_offset(partition, millrace_wire::client::LATEST);
    wait_for("the lease to run out", latest, |answer| answer.code.is_retriable());
    let mut send = |acks| client.produce(partition, acks, &batch(&["late"], Origin::NONE)).unwrap().code;
    assert!(send(Acks::Leader).is_retriable() && send(Acks::All).is_ok());
    topic.acknowledged[0].push("late".into());
    assert_eq!(values(client.fetch(partition, 0).unwrap().1), topic.acknowledged[0]);
    assert!(operate(&cluster, "quorum status").contains("leader    none"));
    assert_refused(&cluster, "quorum add-voter 1 --timeout-ms 12000", "majority");

    cluster.start_all();
    topic.audit(&mut cluster);
}
