//! The transaction coordinator in real clusters, request by request.

use std::fs;

use anyhow::{Result, ensure};
use bytes::Bytes;
use millrace_wire::batch::{self, BatchBuilder, Compression, Origin, Visibility};
use millrace_wire::client::*;
use millrace_wire::group::*;
use millrace_wire::txn::*;
use millrace_wire::{BrokerId, ErrorCode, Offset};

use crate::groups::{self, ask_about, code};
use crate::harness::{
    Cluster, SHORT_SESSIONS, Topic, eventually, fetch_request, produce_request, scratch_dir, wait_for,
};

const ID: &str = "payments";
pub const SMALL_TOPICS: [&str; 2] = ["offsets.topic.num.partitions=2", "transaction.state.log.num.partitions=2"];

fn start(brokers: usize, settings: &[&str]) -> (Cluster, Topic) {
    let cluster = Cluster::start(brokers, &[&SMALL_TOPICS, settings].concat());
    let topic = cluster.create("events", 4, brokers as i16, &[]);
    (cluster, topic)
}

fn search() -> FindCoordinatorRequest {
    FindCoordinatorRequest { key: ID.into(), transactional: true }
}

#[track_caller]
fn ask<T: TryFrom<Response, Error = Response>>(cluster: &Cluster, request: impl Into<Request>) -> Result<T> {
    ask_about(cluster, search(), request)
}

fn coordinator(cluster: &Cluster) -> BrokerId {
    eventually("a coordinator", || cluster.call::<FindCoordinatorResponse>(search())).broker
}

#[track_caller]
fn init(cluster: &Cluster, transaction_timeout_ms: i32) -> Transactor {
    let request = InitTransactionsRequest { producer: Transactor::new(ID), transaction_timeout_ms };
    let InitTransactionsResponse { producer_id, producer_epoch } = ask(cluster, request).unwrap();
    Transactor { transactional_id: ID.into(), producer_id, producer_epoch }
}

#[track_caller]
fn end(cluster: &Cluster, producer: &Transactor, commit: bool) -> Result<Transactor> {
    let EndTransactionResponse { producer_id, producer_epoch } =
        ask(cluster, EndTransactionRequest { producer: producer.clone(), commit })?;
    Ok(Transactor { transactional_id: ID.into(), producer_id, producer_epoch })
}

pub fn batch_in(producer: &Transactor, base_sequence: i32, value: &str) -> Vec<u8> {
    let (mut builder, &Transactor { producer_id, producer_epoch, .. }) = (BatchBuilder::new(), producer);
    builder.push(1, None, Some(value.as_bytes()), &[]);
    builder.set_transactional();
    builder.finish(Compression::None, Origin { producer_id, producer_epoch, base_sequence }).into()
}

/// The producer's first record there in this epoch.
#[track_caller]
fn write(cluster: &Cluster, producer: &Transactor, topic: &Topic, index: usize, value: &str) -> ErrorCode {
    let batch = batch_in(producer, 0, value);
    let plain = produce_request(Acks::All, &[(topic.partition(index), &batch)]);
    let request = ProduceRequest { transactional_id: Some(ID.into()), ..plain };
    let send =
        || Ok(topic.leader(cluster, index)?.exchange::<ProduceResponse>(request.clone(), &batch)?.0.partitions[0].code);
    wait_for("a write", send, |code| !code.is_retriable())
}

/// Writes to every partition, and commits `offset` for the first.
#[track_caller]
fn fill(cluster: &Cluster, producer: &Transactor, topic: &Topic, value: &str, offset: i64) {
    (0..4).for_each(|index| assert_eq!(write(cluster, producer, topic, index, value), ErrorCode::NONE));
    assert_eq!(stage(cluster, producer, offset).unwrap().topics[0].partitions[0].code, ErrorCode::NONE);
}

#[track_caller]
fn stage(cluster: &Cluster, producer: &Transactor, offset: i64) -> Result<TxnOffsetCommitResponse> {
    let OffsetCommitRequest { member, topics } = groups::commit(&groups::outsider(), 0, offset);
    groups::ask(cluster, TxnOffsetCommitRequest { producer: producer.clone(), member, topics })
}

fn stable_fetch() -> OffsetFetchRequest {
    OffsetFetchRequest { require_stable: true, ..groups::fetch() }
}

/// Waits until nothing is open on the partition.
#[track_caller]
pub fn committed(cluster: &Cluster, topic: &Topic, index: usize) -> Vec<Bytes> {
    eventually("the end of the partition's transactions", || {
        let (mut leader, mut values, mut from) = (topic.leader(cluster, index)?, Vec::new(), 0);
        loop {
            let request = FetchRequest { read_committed: true, ..fetch_request(&[topic.partition(index)], from) };
            let (mut response, batches) = leader.exchange::<FetchResponse>(request, &[])?;
            let result = response.partitions.remove(0);
            ensure!(result.code.is_ok() && result.last_stable_offset == result.high_watermark, "{result:?}");
            if Offset(from) == leader.list_offset(topic.partition(index), LATEST)?.offset {
                return Ok(values);
            }
            ensure!(!batches.is_empty(), "the leader is not ready");
            let mut visibility = Visibility::new(result.aborted);
            for (header, batch) in batch::split(batches).map(Result::unwrap) {
                from = header.next_offset().0;
                values.extend(
                    visibility.shows(&header, &batch).then(|| crate::harness::values(batch)).into_iter().flatten(),
                );
            }
        }
    })
}

#[track_caller]
fn assert_outcome(cluster: &Cluster, topic: &Topic, values: &[&str], offset: i64) {
    (0..4).for_each(|index| assert_eq!(committed(cluster, topic, index), values));
    let response: OffsetFetchResponse = groups::ask(cluster, stable_fetch()).unwrap();
    assert_eq!(response.topics[0].partitions[0].offset.0, offset);
}

#[track_caller]
fn wait_for_state(cluster: &Cluster, state: &str) -> TransactionDescription {
    let request = DescribeTransactionsRequest { transactional_ids: vec![ID.into()] };
    let look = || Ok(ask::<DescribeTransactionsResponse>(cluster, request.clone())?.transactions.remove(0));
    wait_for(state, look, |description| description.state == state)
}

#[test]
fn records_and_offsets_on_three_brokers_commit_or_abort_together_and_outlast_a_crash_of_all() {
    let (mut cluster, topic) = start(3, &[]);
    let mut producer = init(&cluster, 600_000);
    for (value, offset, commit) in [("first", 1, true), ("dropped", 2, false), ("third", 3, true), ("lost", 4, false)] {
        fill(&cluster, &producer, &topic, value, offset);
        producer = end(&cluster, &producer, commit).unwrap();
    }
    assert_outcome(&cluster, &topic, &["first", "third"], 3);

    fill(&cluster, &producer, &topic, "open", 5);
    cluster.kill_all();
    cluster.start_all();
    let open = wait_for_state(&cluster, "Ongoing");
    assert_eq!(open.topics.iter().map(|it| it.partitions.len()).collect::<Vec<_>>(), [1, 4]);
    assert_eq!(groups::offsets(&cluster)[0], 3);
    assert_eq!(
        code(cluster.connect(groups::find(&cluster).unwrap()).call::<OffsetFetchResponse>(stable_fetch())),
        ErrorCode::UNSTABLE_OFFSET_COMMIT
    );
    end(&cluster, &producer, true).unwrap();
    assert_outcome(&cluster, &topic, &["first", "third", "open"], 5);
}

#[test]
fn a_coordinator_that_is_killed_between_its_decision_and_the_markers_is_succeeded_by_one_that_writes_them() {
    let dir = scratch_dir();
    let drill = dir.path().join("drill");
    let (mut cluster, topic) = start(3, &[&format!("transaction.fault.file={}", drill.display())]);
    let producer = init(&cluster, 600_000);
    fill(&cluster, &producer, &topic, "decided", 7);
    let victim = coordinator(&cluster);
    fs::write(&drill, "\u{feff}Hold\r\n").unwrap();
    cluster.ids().into_iter().for_each(|id| cluster.wait_for_log_line(id, "is now on"));
    let next = end(&cluster, &producer, true).unwrap();
    assert_eq!(wait_for_state(&cluster, "PrepareCommit").topics.len(), 2);
    assert_eq!(cluster.counter(victim, "transactions_completing"), 1);
    cluster.kill(victim);
    fs::remove_file(&drill).unwrap();

    assert_outcome(&cluster, &topic, &["decided"], 7);
    assert_eq!(end(&cluster, &producer, true).unwrap(), next);
    wait_for_state(&cluster, "CompleteCommit");
    let heir = coordinator(&cluster);
    assert_eq!(cluster.counter(heir, "transactions_resumed"), 1);
    cluster.wait_for_log_line(heir, "finished the commit of the transaction");
}

#[test]
fn markers_for_a_frozen_leader_go_to_its_successor_and_a_coordinator_without_a_lease_decides_nothing() {
    let (mut cluster, topic) = start(3, &[SHORT_SESSIONS]);
    let producer = init(&cluster, 600_000);
    fill(&cluster, &producer, &topic, "kept", 1);
    let (own, leaders) =
        (coordinator(&cluster), Vec::from_iter((0..4).map(|index| topic.state(&cluster, index).leader)));
    let frozen = leaders.into_iter().find(|&leader| leader != own).unwrap();
    cluster.freeze(frozen);
    let producer = end(&cluster, &producer, true).unwrap();
    assert_outcome(&cluster, &topic, &["kept"], 1);

    fill(&cluster, &producer, &topic, "dropped", 2);
    let own = coordinator(&cluster);
    let last = cluster.all_but(frozen).into_iter().find(|&other| other != own).unwrap();
    cluster.freeze(last);
    let describe =
        || cluster.try_connect(own)?.call(DescribeTransactionsRequest { transactional_ids: vec![ID.into()] });
    wait_for("the lease to end", describe, |it: &DescribeTransactionsResponse| {
        it.transactions[0].code == ErrorCode::NOT_COORDINATOR
    });
    let commit = EndTransactionRequest { producer: producer.clone(), commit: true };
    assert_eq!(code(cluster.connect(own).call::<EndTransactionResponse>(commit)), ErrorCode::NOT_COORDINATOR);
    [frozen, last].into_iter().for_each(|id| cluster.thaw(id));
    end(&cluster, &producer, false).unwrap();
    assert_outcome(&cluster, &topic, &["kept"], 1);
}

#[test]
fn a_transaction_that_is_abandoned_ends_by_its_timeout_its_successor_or_an_operator_and_its_late_writes_fail() {
    let (cluster, topic) = start(1, &["delete.topic.enable=true"]);
    let assert_fenced = |zombie: &Transactor| {
        assert_eq!(write(&cluster, zombie, &topic, 3, "late"), ErrorCode::INVALID_PRODUCER_EPOCH);
        assert_eq!(code(stage(&cluster, zombie, 9)), ErrorCode::INVALID_PRODUCER_EPOCH);
        assert_outcome(&cluster, &topic, &[], -1);
    };
    let slow = init(&cluster, 1);
    write(&cluster, &slow, &topic, 0, "slow");
    wait_for_state(&cluster, "CompleteAbort");
    assert_eq!(cluster.counter(BrokerId(0), "transactions_timed_out"), 1);
    assert_fenced(&slow);

    let replaced = init(&cluster, 600_000);
    fill(&cluster, &replaced, &topic, "replaced", 1);
    let stuck = init(&cluster, 600_000);
    assert_fenced(&replaced);

    let doomed = cluster.create("doomed", 1, 1, &[]);
    assert_eq!(write(&cluster, &stuck, &doomed, 0, "stuck"), ErrorCode::NONE);
    fill(&cluster, &stuck, &topic, "stuck", 2);
    cluster.call::<DeleteTopicResponse>(DeleteTopicRequest { name: doomed.name, timeout_ms: 20_000 }).unwrap();
    ask::<AbortTransactionResponse>(&cluster, AbortTransactionRequest::from(stuck.clone())).unwrap();
    wait_for_state(&cluster, "CompleteAbort");
    assert_fenced(&stuck);
    assert_eq!(code(end(&cluster, &stuck, true)), ErrorCode::PRODUCER_FENCED);
}
