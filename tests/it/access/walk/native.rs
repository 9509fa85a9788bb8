//! The native requests, each aimed at what exists, with the rights that it needs.

use millrace_wire::access::Operation as O;
use millrace_wire::access::*;
use millrace_wire::admin::*;
use millrace_wire::batch::{BatchBuilder, Compression, Origin};
use millrace_wire::client::*;
use millrace_wire::group::*;
use millrace_wire::scram::{Credential, Mechanism};
use millrace_wire::settings::DescribeSettingsRequest;
use millrace_wire::txn::*;
use millrace_wire::{LeaderEpoch, NewTopic, Offset};

use super::{BROKER, Case, DOOMED, GROUP, Right, TOPIC, TRANSACTOR, cluster, group, native_guest, topic, transactor};
use crate::access::{allow, offsets, outsider};
use crate::harness::{Cluster, Topic, batch, eventually, fetch_request, produce_request};

const TIMEOUT_MS: u32 = 20_000;

fn case(request: impl Into<Request>, rights: &[Right]) -> Case {
    carrying(request, Vec::new(), rights)
}

fn carrying(request: impl Into<Request>, payload: Vec<u8>, rights: &[Right]) -> Case {
    let request = request.into();
    Case::new(format!("{request:?}").chars().take(200).collect(), rights, move |cluster| {
        let mut guest = native_guest(cluster, BROKER);
        let answer = guest.send(request.clone(), &payload).and_then(|_| guest.receive_any());
        vec![answer.ok().map(|(_, response, _)| format!("{response:?}"))]
    })
}

pub fn make_transactor(cluster: &Cluster) {
    let find = FindCoordinatorRequest { key: TRANSACTOR.into(), transactional: true };
    eventually("a coordinator", || cluster.call::<FindCoordinatorResponse>(find.clone()));
    let init = InitTransactionsRequest { producer: Transactor::new(TRANSACTOR), transaction_timeout_ms: 60_000 };
    eventually("a producer id", || cluster.call::<InitTransactionsResponse>(init.clone()));
}

pub fn await_transactor(cluster: &Cluster) {
    eventually("a coordinator", || cluster.call::<ListTransactionsResponse>(ListTransactionsRequest::default()));
}

pub fn transactional_batch() -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    builder.push(1, None, Some(b"value"), &[]);
    builder.set_transactional();
    let origin = Origin { producer_id: Default::default(), producer_epoch: Default::default(), base_sequence: 0 };
    builder.finish(Compression::None, origin).into()
}

pub fn cases(target: &Topic, _doomed: &Topic) -> Vec<Case> {
    Request::samples().into_iter().flat_map(|sample| cases_of(sample, target)).collect()
}

fn cases_of(sample: Request, target: &Topic) -> Vec<Case> {
    let (partition, member, producer) = (target.partition(0), outsider(GROUP), Transactor::new(TRANSACTOR));
    let (named, groups) = (vec![TopicPartitions { topic: TOPIC.into(), partitions: vec![0] }], vec![GROUP.to_owned()]);
    let (timeout_ms, whole_tree) = (TIMEOUT_MS, [cluster(O::DESCRIBE), cluster(O::DESCRIBE_CONFIGS)]);
    let only = match sample {
        Request::Authenticate(request) => case(request, &[]).preceding_login(),
        Request::Identify(request) => case(request, &[]),
        Request::Metadata(_) => {
            let about =
                |name: &str| MetadataRequest { topics: vec![name.into()], create_missing: true, ..Default::default() };
            return vec![
                case(about(TOPIC), &[topic(O::DESCRIBE)]),
                case(about("automatic"), &[topic(O::DESCRIBE), topic(O::CREATE)]),
                case(MetadataRequest { all_topics: true, ..Default::default() }, &[topic(O::DESCRIBE)]).listing(TOPIC),
            ];
        }
        Request::Produce(_) => {
            let (plain, staged) = (batch(&["value"], Origin::NONE), transactional_batch());
            let request = |batch: &[u8]| produce_request(Acks::All, &[(partition, batch)]);
            let in_transaction = ProduceRequest { transactional_id: Some(TRANSACTOR.into()), ..request(&staged) };
            return vec![
                carrying(request(&plain), plain, &[topic(O::WRITE)]),
                carrying(in_transaction, staged, &[topic(O::WRITE), transactor(O::WRITE)]),
            ];
        }
        Request::Fetch(_) => case(fetch_request(&[partition], 0), &[topic(O::READ)]),
        Request::ListOffsets(request) => {
            let partitions = vec![OffsetQuery { partition, leader_epoch: LeaderEpoch::NONE, timestamp: LATEST }];
            case(ListOffsetsRequest { partitions, ..request }, &[topic(O::DESCRIBE)])
        }
        Request::DeleteRecords(_) => {
            let partitions = vec![DeleteRecordsPartition { partition, offset: Offset(1) }];
            case(DeleteRecordsRequest { partitions, timeout_ms }, &[topic(O::DELETE)])
        }
        Request::DescribeProducers(_) => {
            case(DescribeProducersRequest { partitions: vec![partition] }, &[topic(O::READ)])
        }
        Request::InitProducer(_) => case(InitProducerRequest { timeout_ms }, &[cluster(O::IDEMPOTENT_WRITE)]),
        Request::CreateTopic(_) => {
            let new = NewTopic { name: "new".into(), partitions: 1, replication_factor: 1, ..Default::default() };
            case(CreateTopicRequest { topic: new, timeout_ms }, &[topic(O::CREATE)])
        }
        Request::DeleteTopic(_) => case(DeleteTopicRequest { name: DOOMED.into(), timeout_ms }, &[topic(O::DELETE)]),
        Request::Admin(request) => return changes(request),
        Request::DescribeAccess(DescribeAccessRequest { users: _, quotas: _, acls: _, catch_up_ms: _ }) => {
            let none = DescribeAccessRequest::default();
            return vec![
                case(DescribeAccessRequest { users: true, ..none.clone() }, &[cluster(O::DESCRIBE)]),
                case(DescribeAccessRequest { acls: Some(AclFilter::ANY), ..none.clone() }, &[cluster(O::DESCRIBE)]),
                case(DescribeAccessRequest { quotas: true, ..none }, &[cluster(O::DESCRIBE_CONFIGS)]),
            ];
        }
        Request::DescribeSettings(_) => {
            return vec![
                case(
                    DescribeSettingsRequest { topic: Some(TOPIC.into()), broker: BROKER },
                    &[topic(O::DESCRIBE_CONFIGS)],
                ),
                case(DescribeSettingsRequest { topic: None, broker: BROKER }, &[cluster(O::DESCRIBE_CONFIGS)]),
            ];
        }
        Request::QuorumRead(_) => case(QuorumReadRequest { path: "/controller".into(), timeout_ms }, &whole_tree),
        Request::QuorumWatch(request) => case(QuorumWatchRequest { path: "/".into(), ..request }, &whole_tree),
        Request::QuorumExport(request) => case(request, &whole_tree),
        Request::QuorumStatus(request) => case(request, &[cluster(O::DESCRIBE)]),
        Request::QuorumDescribe(request) => case(request, &[cluster(O::DESCRIBE)]),
        Request::BrokerStatus(request) => case(request, &[cluster(O::DESCRIBE)]),
        Request::ChangeVoter(request) => case(request, &[cluster(O::ALTER)]),
        Request::FindCoordinator(_) => {
            return vec![
                case(FindCoordinatorRequest { key: GROUP.into(), transactional: false }, &[group(O::DESCRIBE)]),
                case(
                    FindCoordinatorRequest { key: TRANSACTOR.into(), transactional: true },
                    &[transactor(O::DESCRIBE)],
                ),
            ];
        }
        Request::JoinGroup(request) => case(JoinGroupRequest { member, ..request }, &[group(O::READ)]),
        Request::SyncGroup(request) => case(SyncGroupRequest { member, ..request }, &[group(O::READ)]),
        Request::Heartbeat(_) => case(HeartbeatRequest { member }, &[group(O::READ)]),
        Request::LeaveGroup(request) => case(LeaveGroupRequest { group: GROUP.into(), ..request }, &[group(O::READ)]),
        Request::OffsetCommit(_) => {
            case(OffsetCommitRequest { member, topics: vec![offsets(TOPIC, 2)] }, &[group(O::READ), topic(O::READ)])
        }
        Request::OffsetFetch(_) => {
            let of_group = OffsetFetchRequest { group: GROUP.into(), ..Default::default() };
            let rights = [group(O::DESCRIBE), topic(O::DESCRIBE)];
            return vec![
                case(OffsetFetchRequest { topics: named, ..of_group.clone() }, &rights),
                case(OffsetFetchRequest { all_topics: true, ..of_group }, &rights).listing(TOPIC),
            ];
        }
        Request::OffsetDelete(_) => {
            case(OffsetDeleteRequest { group: GROUP.into(), topics: named }, &[group(O::DELETE), topic(O::READ)])
        }
        Request::DescribeGroups(_) => case(DescribeGroupsRequest { groups }, &[group(O::DESCRIBE)]),
        Request::ListGroups(request) => case(request, &[group(O::DESCRIBE)]).listing(GROUP),
        Request::DeleteGroups(_) => case(DeleteGroupsRequest { groups }, &[group(O::DELETE)]),
        Request::InitTransactions(_) => {
            case(InitTransactionsRequest { producer, transaction_timeout_ms: 60_000 }, &[transactor(O::WRITE)])
        }
        Request::EndTransaction(_) => case(EndTransactionRequest { producer, commit: false }, &[transactor(O::WRITE)]),
        Request::AbortTransaction(_) => case(AbortTransactionRequest::from(producer), &[transactor(O::WRITE)]),
        Request::AbortOnPartition(request) => {
            let rights = [cluster(O::ALTER), cluster(O::CLUSTER_ACTION)];
            case(AbortOnPartitionRequest { partition, ..request }, &rights).needing_any()
        }
        Request::TxnOffsetCommit(_) => {
            let request = TxnOffsetCommitRequest { producer, member, topics: vec![offsets(TOPIC, 2)] };
            case(request, &[transactor(O::WRITE), group(O::READ), topic(O::READ)])
        }
        Request::DescribeTransactions(_) => {
            case(DescribeTransactionsRequest { transactional_ids: vec![TRANSACTOR.into()] }, &[transactor(O::DESCRIBE)])
        }
        Request::ListTransactions(_) => {
            let request = ListTransactionsRequest { min_duration_ms: -1, ..Default::default() };
            case(request, &[transactor(O::DESCRIBE)]).listing(TRANSACTOR)
        }
    };
    vec![only]
}

/// One for each kind of change.
fn changes(sample: AdminRequest) -> Vec<Case> {
    let AdminRequest {
        timeout_ms: _,
        validate_only: _,
        reassign,
        elect,
        add_partitions: _,
        alter_settings: _,
        alter_access: _,
        resign_controller: _,
    } = sample;
    let none = || AdminRequest { timeout_ms: TIMEOUT_MS, ..Default::default() };
    let settings = |topic: Option<&str>, name: &str| {
        let edits = vec![SettingEdit { name: name.into(), operation: EditOperation::SET, value: "123456789".into() }];
        let change = SettingsChange { topic: topic.map(Into::into), broker: BROKER, replace: false, edits };
        AdminRequest { alter_settings: vec![change], ..none() }
    };
    let access = |entry| AdminRequest { alter_access: vec![AccessChange::setting([entry])], ..none() };
    let add_partitions = vec![NewPartitions { topic: TOPIC.into(), count: 3, assignments: Vec::new() }];
    let credential = UserCredential::new("ann", &Credential::new(Mechanism::Sha256, "password", 4096));
    let entity = QuotaEntity { user: Some("ann".into()), client_id: None };
    let quota = Quota { entity, direction: Direction::FETCH, bytes_per_second: 1 };
    vec![
        case(AdminRequest { reassign, ..none() }, &[cluster(O::ALTER)]),
        case(AdminRequest { elect, ..none() }, &[cluster(O::ALTER)]),
        case(AdminRequest { resign_controller: true, ..none() }, &[cluster(O::ALTER)]),
        case(AdminRequest { add_partitions, ..none() }, &[topic(O::ALTER)]),
        case(settings(Some(TOPIC), "segment.bytes"), &[topic(O::ALTER_CONFIGS)]),
        case(settings(None, "log.segment.bytes"), &[cluster(O::ALTER_CONFIGS)]),
        case(access(AccessEntry::Acl(allow(O::READ, ResourceType::TOPIC, "other"))), &[cluster(O::ALTER)]),
        case(access(AccessEntry::Credential(credential)), &[cluster(O::ALTER)]),
        case(access(AccessEntry::Quota(quota)), &[cluster(O::ALTER_CONFIGS)]),
    ]
}
