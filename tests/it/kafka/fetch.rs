use millrace_wire::batch::{BatchBuilder, Compression};
use millrace_wire::client::{EARLIEST, LATEST, MAX_TIMESTAMP};
use millrace_wire::{ErrorCode, LeaderEpoch, TopicId};

use super::*;
use crate::harness::wait_for;

#[test]
fn a_cold_backlog_is_spliced_into_kafka_responses() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 2, 1, &[]);
    (0..6).for_each(|_| topic.append(&cluster, 300, 1000));
    cluster.kill_all();
    cluster.start_all();
    let (mut kafka, mut found) = (Kafka::to(&cluster, BROKER), vec![Vec::new(); 2]);
    let read_on = || {
        let positions = [0, 1].map(|index| (index, found[index as usize].len() as i64));
        kafka
            .fetch(17, &fetch(&topic, &positions))
            .iter()
            .for_each(|part| found[part.index as usize].extend(read(part)));
        Ok(found == topic.acknowledged)
    };
    wait_for("the whole backlog", read_on, |done| *done);
    wait_for("the counter", || Ok(cluster.counter(BROKER, "fetch_bytes_splice")), |bytes| *bytes > 3_400_000);
}

#[test]
fn limits_let_only_the_first_batch_exceed_them_and_errors_do_not_wait() {
    let cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 3, 1, &[]);
    (0..2).for_each(|_| topic.append(&cluster, 1, 1000));
    let mut kafka = Kafka::to(&cluster, BROKER);
    for (max_bytes, counts) in [(1, [0, 1, 0]), (2500, [0, 2, 0]), (9000, [0, 2, 2])] {
        let answers = kafka.fetch(17, &FetchRequest { max_bytes, ..fetch(&topic, &[(2, 2), (1, 0), (0, 0)]) });
        assert_eq!(answers.iter().map(|answer| read(answer).len()).collect::<Vec<_>>(), counts);
    }

    let absent = Topic { name: "absent".into(), id: TopicId(7), acknowledged: Vec::new() };
    for (version, topic, position, code) in [
        (17, &topic, (0, 3), ErrorCode::OFFSET_OUT_OF_RANGE),
        (17, &topic, (3, 0), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
        (17, &absent, (0, 0), ErrorCode::UNKNOWN_TOPIC_ID),
        (12, &absent, (0, 0), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    ] {
        assert_eq!(
            kafka.fetch(version, &FetchRequest { max_wait_ms: 300_000, ..fetch(topic, &[position]) })[0].code,
            code
        );
    }
}

#[test]
fn a_waiting_fetch_is_woken_on_whichever_shard_its_connection_is() {
    let cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    let request = FetchRequest { max_wait_ms: 300_000, ..fetch(&topic, &[(0, 0)]) };
    let waiting = [(); 2].map(|()| Kafka::to(&cluster, BROKER)).map(|mut kafka| (kafka.send(17, &request), kafka));
    topic.append(&cluster, 1, 10);
    for (exchange, mut kafka) in waiting {
        assert_eq!(read(&partitions(kafka.receive(exchange))[0]), topic.acknowledged[0]);
    }
}

#[test]
fn a_session_tells_only_news_and_serves_its_partitions_in_turn() {
    let cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 3, 1, &[]);
    for version in [7, 17] {
        let mut kafka = Kafka::to(&cluster, BROKER);
        let start = if version == 7 { 0 } else { 1 };
        let opened = kafka
            .call(version, &FetchRequest { session_epoch: 0, ..fetch(&topic, &[0, 1, 2].map(|index| (index, start))) });
        let (session_id, mut session_epoch) = (opened.session_id, 0);
        assert!(session_id != 0 && partitions(opened).len() == 3);
        let mut next = |positions: &[(i32, i64)], forget: &[i32]| {
            session_epoch += 1;
            let forgotten = vec![ForgottenTopic { name: topic.name.clone(), id: topic.id, partitions: forget.into() }];
            let request =
                FetchRequest { session_id, session_epoch, max_bytes: 1, forgotten, ..fetch(&topic, positions) };
            kafka.fetch(version, &request).iter().map(|answer| (answer.index, read(answer).len())).collect::<Vec<_>>()
        };
        assert_eq!(next(&[], &[]), []);
        (0..3).for_each(|index| _ = topic.send(&cluster, index, &one("x")));
        assert_eq!(next(&[], &[]), [(0, 1), (1, 0), (2, 0)]);
        assert_eq!(next(&[], &[]), [(1, 1)]);
        assert_eq!(next(&[(1, start + 1)], &[2]), [(0, 1)]);
        assert_eq!(next(&[(0, start + 1)], &[]), []);

        for code in [ErrorCode::INVALID_FETCH_SESSION_EPOCH, ErrorCode::FETCH_SESSION_ID_NOT_FOUND] {
            assert_eq!(
                kafka.call(version, &FetchRequest { session_id, session_epoch: 1, ..fetch(&topic, &[]) }).code,
                code
            );
        }
    }
}

#[test]
fn a_session_is_declined_while_others_hold_the_memory() {
    let cluster = Cluster::start(1, &["shards=1"]);
    let topic = Topic { name: "x".repeat(240), id: TopicId::NONE, acknowledged: Vec::new() };
    let request =
        FetchRequest { session_epoch: 0, ..fetch(&topic, &(0..35_000).map(|index| (index, 0)).collect::<Vec<_>>()) };
    let mut connections = [(); 3].map(|()| Kafka::to(&cluster, BROKER));
    let responses = connections.each_mut().map(|kafka| kafka.call(12, &request));
    assert_eq!(
        responses.map(|response| (response.session_id != 0, partitions(response).len())),
        [true, true, false].map(|kept| (kept, 35_000))
    );
    let [first, _second, mut third] = connections;
    drop(first);
    wait_for("room for a session", || Ok(third.call(12, &request).session_id), |id| *id != 0);
}

#[test]
fn offsets_are_found_by_time_in_every_version() {
    let cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 1, 1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let mut find = |version, timestamp| {
        let answer = kafka.call(version, &list_offsets("events", 0, timestamp)).topics.remove(0).partitions.remove(0);
        if answer.code.is_ok() { Ok((answer.offset.0, answer.timestamp)) } else { Err(answer.code) }
    };
    assert_eq!(find(7, MAX_TIMESTAMP), Ok((-1, -1)));
    let mut builder = BatchBuilder::new();
    [10, 30, 30, 20].into_iter().for_each(|timestamp| builder.push(timestamp, None, Some(b"x"), &[]));
    topic.send(&cluster, 0, &builder.finish(Compression::None, Origin::NONE));
    for version in ListOffsetsRequest::API.versions.clone() {
        let found = [EARLIEST, LATEST, 11, 31].map(|timestamp| find(version, timestamp).unwrap());
        assert_eq!(found, [(0, -1), (4, -1), (1, 30), (-1, -1)]);
        assert_eq!(
            find(version, MAX_TIMESTAMP),
            if version < 7 { Err(ErrorCode::UNSUPPORTED_VERSION) } else { Ok((1, 30)) }
        );
    }
}

#[test]
fn after_a_failover_clients_learn_the_leader_and_where_the_old_epoch_ended() {
    let mut cluster = Cluster::start(3, &[]);
    let mut topic = cluster.create("events", 1, 3, &[]);
    topic.append(&cluster, 2, 10);
    let old = topic.state(&cluster, 0);
    cluster.kill(old.leader);
    let new = topic.wait_for_state(&cluster, 0, |state| state.leader != old.leader && state.leader != BrokerId::NONE);
    topic.append(&cluster, 3, 10);
    let hint = CurrentLeader { id: new.leader, epoch: new.leader_epoch };
    let address = vec![(new.leader, i32::from(cluster.endpoints[new.leader.0 as usize].port))];
    let ports = |brokers: &[Broker]| brokers.iter().map(|broker| (broker.id, broker.port)).collect::<Vec<_>>();

    let follower = cluster.all_but(old.leader).into_iter().find(|&id| id != new.leader).unwrap();
    let response = Kafka::to(&cluster, follower).call(10, &produce("events", 0, &one("x")));
    let answer = &response.topics[0].partitions[0];
    assert_eq!((answer.code, answer.current_leader), (ErrorCode::NOT_LEADER_OR_FOLLOWER, hint));
    assert_eq!(ports(&response.node_endpoints), address);

    let mut kafka = Kafka::to(&cluster, new.leader);
    let mut fetch_as = |offset, current_leader_epoch, last_fetched_epoch| {
        let mut request = fetch(&topic, &[(0, offset)]);
        let wanted = &mut request.topics[0].partitions[0];
        *wanted = FetchPartition { current_leader_epoch, last_fetched_epoch, ..*wanted };
        let response = kafka.call(16, &request);
        (ports(&response.node_endpoints), partitions(response).remove(0))
    };
    let (endpoints, fenced) = fetch_as(0, old.leader_epoch, LeaderEpoch::NONE);
    assert_eq!((fenced.code, fenced.current_leader, endpoints), (ErrorCode::FENCED_LEADER_EPOCH, hint, address));
    let (_, diverged) = fetch_as(3, new.leader_epoch, old.leader_epoch);
    assert_eq!(diverged.diverging_epoch, EpochEnd { epoch: old.leader_epoch, end_offset: Offset(2) });
    assert_eq!((read(&diverged).len(), read(&fetch_as(2, new.leader_epoch, old.leader_epoch).1).len()), (0, 3));

    let (old, new) = (old.leader_epoch.0, new.leader_epoch.0);
    for version in OffsetForLeaderEpochRequest::API.versions.clone() {
        for (asked, end) in [(old, (old, 2)), (new, (new, 5)), (new + 1, (-1, -1))] {
            let answer = kafka.call(version, &epoch_end("events", asked)).topics.remove(0).partitions.remove(0);
            assert_eq!((answer.leader_epoch.0, answer.end_offset.0), end);
        }
    }
    let epoch_at =
        |timestamp| kafka.call(7, &list_offsets("events", 0, timestamp)).topics[0].partitions[0].leader_epoch.0;
    assert_eq!([EARLIEST, LATEST].map(epoch_at), [old, new]);
}
