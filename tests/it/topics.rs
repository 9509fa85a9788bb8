//! Creating, placing and deleting topics.

use millrace_wire::batch::Origin;
use millrace_wire::client::*;
use millrace_wire::{BrokerId, ErrorCode, Refusal};

use crate::harness::*;

fn delete(cluster: &Cluster, name: &str) -> anyhow::Result<DeleteTopicResponse> {
    cluster.call(DeleteTopicRequest { name: name.to_owned(), timeout_ms: 20_000 })
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: anyhow::Result<T>, code: ErrorCode, words: &str) {
    let refusal = result.unwrap_err().downcast::<Refusal>().unwrap();
    assert!(refusal.code == code && refusal.message.contains(words), "{refusal:?}");
}

#[test]
fn replicas_follow_the_formula_and_its_count_outlives_the_controller() {
    let mut cluster = Cluster::start(3, &[]);
    let mut placed = 0;
    for (name, partitions, replicas) in [("first", 7, 3), ("second", 1, 1), ("third", 3, 2)] {
        let topic = cluster.create(name, partitions, replicas, &[]);
        for index in 0..partitions as usize {
            let expected: Vec<_> = (0..replicas).map(|replica| BrokerId((placed + i32::from(replica)) % 3)).collect();
            let state = topic.state(&cluster, index);
            assert_eq!((state.leader, &state.replicas, &state.isr), (expected[0], &expected, &expected));
            placed += 1;
        }
        let controller = cluster.controller();
        cluster.kill(controller);
        cluster.wait_until_ready();
        cluster.start_all();
    }
}

#[test]
fn a_topic_made_again_shares_nothing_with_its_namesake_even_on_a_broker_that_was_away() {
    let mut cluster = Cluster::start(3, &[]);
    let mut old = cluster.create("events", 3, 3, &[]);
    old.append(&cluster, 100, 2000);
    old.append(&cluster, 5, 100);
    cluster.kill(BrokerId(2));
    cluster.wait_until_ready();
    assert_eq!(delete(&cluster, "events").unwrap().id, old.id);
    let dir = old.dir(&mut cluster, BrokerId(0), 0);
    wait_for("the files to go", || Ok(dir.exists()), |exists| !exists);

    cluster.start_all();
    let mut new = cluster.create("events", 2, 3, &[]);
    assert_ne!(new.id, old.id);
    let stale = cluster.connect(BrokerId(0)).produce(old.partition(0), Acks::All, &batch(&["late"], Origin::NONE));
    assert_eq!(stale.unwrap().code, ErrorCode::UNKNOWN_TOPIC_ID);
    new.append(&cluster, 7, 50);
    let dir = old.dir(&mut cluster, BrokerId(2), 2);
    wait_for("the absent broker's files to go", || Ok(dir.exists()), |exists| !exists);
    cluster.kill_all();
    cluster.start_all();
    new.audit(&mut cluster);
}

#[test]
fn a_topic_that_cannot_be_made_or_deleted_is_refused_with_the_reason() {
    let cluster = Cluster::start(1, &["delete.topic.enable=false"]);
    cluster.create("events", 1, 1, &[]);
    assert_refused(cluster.try_create("events", 1, 1, &[]), ErrorCode::TOPIC_ALREADY_EXISTS, "events");
    for partitions in [0, -2, i32::MAX] {
        assert_refused(cluster.try_create("new", partitions, 1, &[]), ErrorCode::INVALID_PARTITIONS, "partitions");
    }
    for replicas in [0, -2, 2] {
        assert_refused(cluster.try_create("new", 1, replicas, &[]), ErrorCode::INVALID_REPLICATION_FACTOR, "replica");
    }
    assert_refused(cluster.try_create("new", 1, 1, &["segment.byte=1"]), ErrorCode::INVALID_CONFIG, "segment.bytes");
    for name in ["", ".", "..", "../outside", "/absolute", "a/b", "a b", "é", "a\0", &"x".repeat(250)] {
        assert_refused(cluster.try_create(name, 1, 1, &[]), ErrorCode::INVALID_TOPIC_EXCEPTION, "topic name");
    }
    assert_refused(delete(&cluster, "events"), ErrorCode::TOPIC_DELETION_DISABLED, "delete.topic.enable");
    assert_eq!(cluster.metadata(BrokerId(0)).unwrap().topics.len(), 1);
}

#[test]
fn awkward_but_legal_names_survive_a_restart_and_can_be_deleted() {
    let mut cluster = Cluster::start(1, &[]);
    let names = ["...", "a-1", "a", "-", "millrace.meta", &"x".repeat(249)].map(str::to_owned);
    let mut topics = names.map(|name| cluster.create(&name, 2, 1, &[]));
    topics.iter_mut().for_each(|topic| topic.append(&cluster, 100, 1000));
    cluster.kill_all();
    cluster.start_all();
    for topic in topics {
        topic.verify(&cluster);
        delete(&cluster, &topic.name).unwrap();
        let dir = topic.dir(&mut cluster, BrokerId(0), 1);
        wait_for("the files to go", || Ok(dir.exists()), |exists| !exists);
    }
    assert_refused(delete(&cluster, "never"), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION, "never");
    cluster.stop_all();
}

#[test]
fn a_missing_topic_is_created_only_if_client_and_broker_both_allow_it() {
    for allowed in [true, false] {
        let cluster = Cluster::start(1, &["num.partitions=4", &format!("auto.create.topics.enable={allowed}")]);
        let ask = |create_missing| {
            cluster.call::<MetadataResponse>(MetadataRequest {
                topics: vec!["new".into()],
                create_missing,
                ..Default::default()
            })
        };
        assert_eq!(ask(false).unwrap().missing[0].code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        if allowed {
            let view = wait_for("the topic", || ask(true), |view| view.missing.is_empty());
            assert_eq!(view.topics[0].partitions.len(), 4);
        } else {
            assert_eq!(ask(true).unwrap().missing[0].code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
        }
    }
}
