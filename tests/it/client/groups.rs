//! Native consumers in groups.

use std::sync::{Arc, Mutex};

use tokio::task::JoinHandle;

use super::*;
use crate::harness::{QUICK_GROUPS, wait_for};

fn group(change: impl FnOnce(&mut GroupConfig)) -> ConsumerConfig {
    let (heartbeat_interval, offset_reset) = (Duration::from_millis(50), OffsetReset::Earliest);
    let mut group =
        GroupConfig { heartbeat_interval, offset_reset, session_timeout: 2 * PATIENCE, ..GroupConfig::new("g") };
    change(&mut group);
    ConsumerConfig { group: Some(group), ..Default::default() }
}

async fn subscriber(cluster: &Cluster, change: impl FnOnce(&mut GroupConfig)) -> Consumer {
    let mut consumer = Consumer::connect(&brokers(cluster), group(change)).await.unwrap();
    consumer.subscribe(["t"]).unwrap();
    consumer
}

async fn fill(cluster: &Cluster, topic: &str, partitions: &[i32], count: usize) {
    let producer = new_producer(cluster, ProducerConfig::default()).await;
    for &partition in partitions.iter().cycle().take(count * partitions.len()) {
        producer.send(Record::to(topic).partition(partition).value("v")).await.unwrap();
    }
    producer.close().await.unwrap();
}

async fn offsets(consumer: &mut Consumer, count: usize) -> Vec<i64> {
    take(consumer, count).await.iter().map(|record| record.offset.0).collect()
}

async fn change(consumer: &mut Consumer) -> Rebalance {
    match consumer.recv_event().await {
        Some(Ok(Event::Rebalance(change))) => change,
        other => panic!("{other:?} is no rebalance"),
    }
}

fn of(topic: &str, indexes: &[i32]) -> Partitions {
    indexes.iter().map(|&index| TopicPartition::new(topic, index)).collect()
}

async fn committed(admin: &Admin) -> Vec<i64> {
    admin.committed_offsets("g").await.unwrap().values().map(|it| it.offset.0).collect()
}

/// What the members have been told, in the order in which it happened.
#[derive(Debug, Default)]
struct Shared {
    owners: BTreeMap<TopicPartition, usize>,
    next: BTreeMap<TopicPartition, i64>,
    revoked: usize,
    /// A partition with two owners, or a record that was repeated or skipped.
    faults: Vec<String>,
}

#[derive(Clone, Default)]
struct Members(Arc<Mutex<Shared>>);

type Running = (tokio::sync::oneshot::Sender<()>, JoinHandle<()>);

impl Members {
    fn start(&self, id: usize, mut consumer: Consumer) -> Running {
        let ((stop, mut stopped), told, read) = (tokio::sync::oneshot::channel(), self.clone(), self.clone());
        consumer.on_rebalance(move |_, change| told.hear(id, change));
        let task = tokio::spawn(async move {
            loop {
                tokio::select! {
                    record = consumer.recv() => read.read(id, &record.unwrap().unwrap()),
                    _ = &mut stopped => return consumer.close().await.unwrap(),
                }
            }
        });
        (stop, task)
    }

    fn hear(&self, id: usize, change: &Rebalance) {
        let Shared { owners, revoked, faults, .. } = &mut *self.0.lock().unwrap();
        match change {
            Rebalance::Assigned(added) => {
                let taken = added.iter().filter(|&at| owners.insert(at.clone(), id).is_some());
                faults.extend(taken.map(|at| format!("{at} has two owners")));
            }
            Rebalance::Revoked(gone) | Rebalance::Lost(gone) => {
                *revoked += gone.len();
                owners.retain(|at, _| !gone.contains(at));
            }
        }
    }

    fn read(&self, id: usize, record: &ConsumerRecord) {
        let Shared { owners, next, faults, .. } = &mut *self.0.lock().unwrap();
        let at = TopicPartition::new(record.topic.clone(), record.partition);
        let expected = next.insert(at.clone(), record.offset.0 + 1).unwrap_or(0);
        if (owners.get(&at), expected) != (Some(&id), record.offset.0) {
            faults.push(format!("member {id} read offset {} of {at}, not {expected}", record.offset));
        }
    }

    /// Until each member has that many partitions, and all have read that many records. Returns how many were revoked.
    #[track_caller]
    fn settle(&self, shares: &[usize], records: i64) -> usize {
        let look = || {
            let shared = self.0.lock().unwrap();
            let share = |id| shared.owners.values().filter(|&&owner| owner == id).count();
            let read = shared.next.values().sum::<i64>();
            Ok((Vec::from_iter((0..shares.len()).map(share)), read, shared.revoked, shared.faults.clone()))
        };
        let (.., revoked, faults) =
            wait_for("the group to settle", look, |it| (&it.0[..], it.1) == (shares, records) || !it.3.is_empty());
        assert_eq!(faults, [""; 0]);
        revoked
    }
}

async fn stop((stop, task): Running) {
    drop(stop);
    task.await.unwrap();
}

#[test]
fn under_each_assignor_members_come_and_go_and_each_record_is_read_once() {
    let cluster = Cluster::start(1, QUICK_GROUPS);
    let all = [0, 1, 2, 3, 4, 5];
    for assignor in Assignor::ALL {
        run(async {
            let (members, topic) = (Members::default(), assignor.name());
            cluster.create(topic, 6, 1, &[]);
            let join = async |id| {
                let mut consumer =
                    subscriber(&cluster, |it| (it.id, it.assignors) = (topic.into(), vec![assignor])).await;
                consumer.subscribe([topic]).unwrap();
                members.start(id, consumer)
            };
            fill(&cluster, topic, &all, 10).await;
            let first = join(0).await;
            let before = members.settle(&[6], 60);
            let second = join(1).await;
            fill(&cluster, topic, &all, 10).await;
            let revoked = members.settle(&[3, 3], 120) - before;
            assert!(if assignor == Assignor::CooperativeSticky { revoked == 3 } else { revoked >= 6 }, "{revoked}");
            let third = join(2).await;
            members.settle(&[2, 2, 2], 120);
            stop(first).await;
            fill(&cluster, topic, &all, 10).await;
            members.settle(&[0, 3, 3], 180);
            stop(second).await;
            stop(third).await;
        });
    }
}

#[test]
fn a_pattern_follows_new_topics_new_partitions_and_a_topic_that_is_made_again() {
    let cluster = Cluster::start(1, &[QUICK_GROUPS, &["delete.topic.enable=true"]].concat());
    run(async {
        let (members, admin) = (Members::default(), Admin::connect(&brokers(&cluster)).await.unwrap());
        let config = group(|it| it.assignors = vec![Assignor::CooperativeSticky]);
        let mut consumer = Consumer::connect(&brokers(&cluster), config).await.unwrap();
        assert!(consumer.subscribe_matching("a)(b").unwrap_err().to_string().contains("not a pattern"));
        consumer.subscribe_matching("log-.|_.*").unwrap();
        let member = members.start(0, consumer);
        for topic in ["log-a", "log-too-long", "log-b"] {
            cluster.create(topic, 1, 1, &[]);
            fill(&cluster, topic, &[0], 5).await;
        }
        members.settle(&[2], 10);
        admin.add_partitions("log-a", 3).await.unwrap();
        members.settle(&[4], 10);
        fill(&cluster, "log-a", &[2], 5).await;
        members.settle(&[4], 15);

        admin.delete_topic("log-b").await.unwrap();
        members.0.lock().unwrap().next.remove(&TopicPartition::new("log-b", 0));
        eventually("the name to be free", || cluster.try_create("log-b", 1, 1, &[]));
        fill(&cluster, "log-b", &[0], 7).await;
        members.settle(&[4], 17);
        stop(member).await;
    });
}

#[test]
fn a_group_goes_on_from_its_commits_or_else_by_its_rule() {
    let cluster = Cluster::start(1, QUICK_GROUPS);
    cluster.create("t", 1, 1, &[]);
    run(async {
        let admin = Admin::connect(&brokers(&cluster)).await.unwrap();
        fill(&cluster, "t", &[0], 10).await;
        let mut strict = subscriber(&cluster, |it| (it.offset_reset, it.auto_commit) = (OffsetReset::None, None)).await;
        assert_eq!(strict.recv().await, Some(Err(Error::NoOffset { topic: "t".into(), partition: 0 })));
        assert!(strict.assign("t", 0, Position::Start).await.unwrap_err().to_string().contains("not both"));
        strict.seek("t", 0, Position::Start).await.unwrap();
        assert_eq!(offsets(&mut strict, 2).await, [0, 1]);
        strict.commit().await.unwrap();
        assert_eq!(committed(&admin).await, [2]);
        let note = Committed { metadata: "note".into(), ..Offset(4).into() };
        let commit = |partition| Offsets::from([(TopicPartition::new("t", partition), note.clone())]);
        strict.commit_offsets(commit(0)).await.unwrap();
        assert!(strict.commit_offsets(commit(1)).await.unwrap_err().to_string().contains("t-1, which is not assigned"));
        assert_eq!(strict.committed(&of("t", &[0])).await, Ok(commit(0)));
        strict.close().await.unwrap();

        let mut automatic = subscriber(&cluster, |it| it.auto_commit = Some(Duration::from_millis(20))).await;
        assert_eq!(offsets(&mut automatic, 6).await, [4, 5, 6, 7, 8, 9]);
        while committed(&admin).await != [10] {
            assert!(poll_once(automatic.recv()).await.is_none());
        }
        automatic.close().await.unwrap();

        admin.alter_offsets("g", commit(0)).await.unwrap();
        admin.delete_records("t", 0, Position::Offset(Offset(7))).await.unwrap();
        let mut overtaken = subscriber(&cluster, |_| ()).await;
        assert_eq!(offsets(&mut overtaken, 1).await, [7]);
        overtaken.close().await.unwrap();
        assert_eq!(committed(&admin).await, [8]);

        let mut late = subscriber(&cluster, |it| (it.id, it.offset_reset) = ("new".into(), OffsetReset::Latest)).await;
        while late.position("t", 0).is_none() {
            assert!(tokio::time::timeout(Duration::from_millis(10), late.recv()).await.is_err());
        }
        fill(&cluster, "t", &[0], 1).await;
        assert_eq!(offsets(&mut late, 1).await, [10]);
    });
}

#[test]
fn a_callback_can_seek_and_pause_and_a_paused_partition_loses_nothing() {
    let cluster = Cluster::start(1, QUICK_GROUPS);
    cluster.create("t", 2, 1, &[]);
    run(async {
        fill(&cluster, "t", &[0, 1], 6).await;
        let mut consumer = subscriber(&cluster, |_| ()).await;
        consumer.on_rebalance(|consumer, _| {
            consumer.seek_to_offset("t", 0, Offset(2)).unwrap();
            consumer.pause("t", 1).unwrap();
        });
        assert_eq!(offsets(&mut consumer, 2).await, [2, 3]);
        consumer.pause("t", 0).unwrap();
        consumer.resume("t", 1).unwrap();
        assert_eq!(offsets(&mut consumer, 6).await, [0, 1, 2, 3, 4, 5]);
        assert!(tokio::time::timeout(Duration::from_millis(100), consumer.recv()).await.is_err());
        consumer.resume("t", 0).unwrap();
        assert_eq!(offsets(&mut consumer, 2).await, [4, 5]);
    });
}

#[test]
fn heartbeats_go_on_while_the_application_is_busy_until_the_max_poll_interval() {
    let cluster = Cluster::start(1, QUICK_GROUPS);
    cluster.create("t", 1, 1, &[]);
    let (session_timeout, max_poll_interval) = (Duration::from_secs(3), Duration::from_secs(8));
    // On one thread, which the sleep takes from the consumer.
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let admin = Admin::connect(&brokers(&cluster)).await.unwrap();
        fill(&cluster, "t", &[0], 3).await;
        let times = (session_timeout, max_poll_interval, None);
        let mut consumer =
            subscriber(&cluster, |it| (it.session_timeout, it.max_poll_interval, it.auto_commit) = times).await;
        assert_eq!(offsets(&mut consumer, 1).await, [0]);
        std::thread::sleep(session_timeout + Duration::from_millis(500));
        assert_eq!(offsets(&mut consumer, 1).await, [1]);
        consumer.commit().await.unwrap();
        assert_eq!(offsets(&mut consumer, 1).await, [2]);

        let deadline = std::time::Instant::now() + PATIENCE;
        while !admin.describe_group("g").await.unwrap().members.is_empty() {
            assert!(std::time::Instant::now() < deadline, "the stalled member has not left");
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        assert_eq!(consumer.commit().await.unwrap_err().code(), Some(ErrorCode::ILLEGAL_GENERATION));
        assert_eq!(change(&mut consumer).await, Rebalance::Lost(of("t", &[0])));
        assert_eq!(offsets(&mut consumer, 1).await, [2]);
    });
}

#[test]
fn a_share_that_is_revoked_before_it_was_announced_is_not_announced_as_empty() {
    let cluster = Cluster::start(1, QUICK_GROUPS);
    cluster.create("t", 2, 1, &[]);
    run(async {
        let admin = Admin::connect(&brokers(&cluster)).await.unwrap();
        let reach = async |state: &str| {
            let deadline = std::time::Instant::now() + PATIENCE;
            while !admin.describe_group("g").await.is_ok_and(|group| group.state == state) {
                assert!(std::time::Instant::now() < deadline, "the group is not {state}");
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let mut first = subscriber(&cluster, |_| ()).await;
        reach("Stable").await;
        let _second = subscriber(&cluster, |_| ()).await;
        reach("PreparingRebalance").await;
        // Time for heartbeats to tell of it. If they have not, the first share is announced whole.
        tokio::time::sleep(Duration::from_millis(300)).await;
        assert!(matches!(change(&mut first).await, Rebalance::Assigned(share) if !share.is_empty()));
    });
}

#[test]
fn a_static_member_returns_without_a_rebalance_and_fences_its_double() {
    let cluster = Cluster::start(1, QUICK_GROUPS);
    cluster.create("t", 2, 1, &[]);
    run(async {
        let (members, admin) = (Members::default(), Admin::connect(&brokers(&cluster)).await.unwrap());
        let join = async |instance: &str| subscriber(&cluster, |it| it.instance_id = Some(instance.into())).await;
        let (a, _b) = (members.start(0, join("a").await), members.start(1, join("b").await));
        members.settle(&[1, 1], 0);
        let generation = admin.describe_group("g").await.unwrap().generation;
        stop(a).await;
        let mut again = join("a").await;
        assert_eq!(change(&mut again).await, Rebalance::Assigned(of("t", &[0])));
        let mut double = join("a").await;
        assert_eq!(change(&mut double).await, Rebalance::Assigned(of("t", &[0])));
        assert_eq!(change(&mut again).await, Rebalance::Lost(of("t", &[0])));
        assert_eq!(again.recv().await.unwrap().unwrap_err().code(), Some(ErrorCode::FENCED_INSTANCE_ID));
        assert_eq!(again.recv().await, None);
        assert_eq!(admin.describe_group("g").await.unwrap().generation, generation);
    });
}

#[test]
fn after_an_unclean_election_a_consumer_learns_where_the_log_was_cut() {
    let mut cluster = Cluster::start(3, QUICK_GROUPS);
    let topic = cluster.create("t", 1, 2, &["unclean.leader.election.enable=true", "min.insync.replicas=1"]);
    let state = topic.wait_for_state(&cluster, 0, |state| state.isr.len() == 2);
    let (leader, follower) = (state.leader, *state.replicas.iter().find(|&&id| id != state.leader).unwrap());
    run(async {
        let mut plain = new_consumer(&cluster, "t", ConsumerConfig::default()).await;
        let mut member = subscriber(&cluster, |_| ()).await;
        fill(&cluster, "t", &[0], 3).await;
        assert_eq!(offsets(&mut member, 3).await, [0, 1, 2]);
        cluster.kill(follower);
        fill(&cluster, "t", &[0], 3).await;
        assert_eq!(offsets(&mut plain, 6).await, [0, 1, 2, 3, 4, 5]);
        assert_eq!(offsets(&mut member, 3).await, [3, 4, 5]);
        member.close().await.unwrap();
        cluster.kill(leader);
        cluster.launch(follower, &[]);
        // Past where they had read, so that only the epochs tell.
        fill(&cluster, "t", &[0], 5).await;
        let cut = Error::Truncated { topic: "t".into(), partition: 0, offset: Offset(3), read_to: Offset(6) };
        assert_eq!(plain.recv().await, Some(Err(cut)));
        cluster.launch(leader, &[]);
        assert_eq!(offsets(&mut subscriber(&cluster, |_| ()).await, 5).await, [3, 4, 5, 6, 7]);
    });
}
