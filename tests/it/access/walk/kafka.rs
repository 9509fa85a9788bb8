//! Kafka's requests, each aimed at what exists, with the rights that it needs. Every version is sent.

use std::fmt::Debug;
use std::ops::RangeInclusive;

use millrace_wire::Offset;
use millrace_wire::access::Operation as O;
use millrace_wire::access::{CLUSTER_NAME, Pattern, Permission, ResourceType};
use millrace_wire::kafka::*;
use millrace_wire::secret::Secret;

use super::native::transactional_batch;
use super::{BROKER, Case, DOOMED, GROUP, Right, TOPIC, TRANSACTOR, cluster, group, guest_socket, topic, transactor};
use crate::harness::{Cluster, Topic};
use crate::kafka::{self as requests, Kafka};

fn case<C: Call<Response: Debug> + 'static>(request: C, rights: &[Right]) -> Case {
    in_versions(C::API.versions.clone(), request, rights)
}

/// Of these, the ones that are served.
fn in_versions<C: Call<Response: Debug> + 'static>(
    versions: RangeInclusive<i16>,
    request: C,
    rights: &[Right],
) -> Case {
    Case::new(C::API.name.to_owned(), rights, move |cluster| {
        let ask = |version| Kafka::over(guest_socket(cluster, BROKER).unwrap()).try_call(version, &request);
        let versions = C::API.versions.clone().filter(|version| versions.contains(version));
        versions.map(|version| Some(format!("version {version}: {:?}", ask(version)?))).collect()
    })
}

pub fn answers_versions(cluster: &Cluster) -> bool {
    guest_socket(cluster, BROKER)
        .is_ok_and(|socket| Kafka::over(socket).try_call(0, &ApiVersionsRequest::default()).is_some())
}

pub fn cases(target: &Topic, doomed: &Topic) -> Vec<Case> {
    Request::samples().into_iter().flat_map(|sample| cases_of(sample, target, doomed)).collect()
}

fn cases_of(sample: Request, target: &Topic, doomed: &Topic) -> Vec<Case> {
    let (name, id, groups, timeout_ms) = (TOPIC.to_owned(), GROUP.to_owned(), vec![GROUP.to_owned()], 20_000);
    let transactional_id = TRANSACTOR.to_owned();
    let named = vec![GroupTopic { name: name.clone(), partitions: vec![0] }];
    let (permission, pattern, host) = (Permission::ALLOW, Pattern::LITERAL, "*".to_owned());
    let any_acl = DescribeAclsRequest {
        resource_type: ResourceType::CLUSTER,
        operation: O::ANY,
        permission,
        ..Default::default()
    };
    let configured = [(TOPIC_RESOURCE, TOPIC, ResourceType::TOPIC), (BROKER_RESOURCE, "0", ResourceType::CLUSTER)];
    let setting = |kind| if kind == TOPIC_RESOURCE { "segment.bytes" } else { "log.segment.bytes" }.to_owned();
    let only = match sample {
        Request::ApiVersions(request) => case(request, &[]).preceding_login(),
        Request::SaslHandshake(request) => case(request, &[]).preceding_login(),
        Request::SaslAuthenticate(request) => case(request, &[]).preceding_login(),
        Request::DescribeCluster(_) => case(DescribeClusterRequest::default(), &[]),
        Request::Produce(_) => {
            let staged = requests::produce(TOPIC, 0, &transactional_batch());
            let staged = ProduceRequest { transactional_id: Some(TRANSACTOR.into()), ..staged };
            return vec![
                case(requests::produce(TOPIC, 0, &requests::one("value")), &[topic(O::WRITE)]),
                in_versions(3..=i16::MAX, staged, &[topic(O::WRITE), transactor(O::WRITE)]),
            ];
        }
        Request::Fetch(_) => case(requests::fetch(target, &[(0, 0)]), &[topic(O::READ)]),
        Request::ListOffsets(_) => case(requests::list_offsets(TOPIC, 0, -1), &[topic(O::DESCRIBE)]),
        Request::OffsetForLeaderEpoch(_) => case(requests::epoch_end(TOPIC, 0), &[topic(O::DESCRIBE)]),
        Request::Metadata(_) => {
            let by_id = Some(vec![MetadataTopic { id: target.id, name: None }]);
            return vec![
                case(requests::metadata(TOPIC, true), &[topic(O::DESCRIBE)]),
                case(requests::metadata("automatic", true), &[topic(O::DESCRIBE), topic(O::CREATE)]),
                in_versions(
                    12..=i16::MAX,
                    MetadataRequest { topics: by_id, ..Default::default() },
                    &[topic(O::DESCRIBE)],
                ),
                case(MetadataRequest::default(), &[topic(O::DESCRIBE)]).listing(TOPIC),
            ];
        }
        Request::DeleteRecords(_) => {
            let partitions = vec![DeleteRecordsPartition { index: 0, offset: Offset(1) }];
            case(
                DeleteRecordsRequest { topics: vec![DeleteRecordsTopic { name, partitions }], timeout_ms },
                &[topic(O::DELETE)],
            )
        }
        Request::DescribeProducers(_) => case(
            DescribeProducersRequest { topics: vec![ProducersTopic { name, partitions: vec![0] }] },
            &[topic(O::READ)],
        ),
        Request::CreateTopics(_) => {
            case(requests::create(CreatableTopic { name: "new".into(), ..Default::default() }), &[topic(O::CREATE)])
        }
        Request::DeleteTopics(_) => {
            let (topics, names) = (vec![DeletableTopic { name: None, id: doomed.id }], vec![DOOMED.into()]);
            case(DeleteTopicsRequest { topics, names, timeout_ms }, &[topic(O::DELETE)])
        }
        Request::CreatePartitions(_) => {
            let topics = vec![GrowingTopic { name, count: 3, assignments: None }];
            case(CreatePartitionsRequest { topics, timeout_ms, validate_only: false }, &[topic(O::ALTER)])
        }
        Request::InitProducerId(_) => {
            let transactional = InitProducerIdRequest {
                transactional_id: Some(TRANSACTOR.into()),
                transaction_timeout_ms: 60_000,
                ..Default::default()
            };
            return vec![
                case(InitProducerIdRequest::default(), &[cluster(O::IDEMPOTENT_WRITE)]),
                case(transactional, &[transactor(O::WRITE)]),
            ];
        }
        Request::AddPartitionsToTxn(request) => case(
            AddPartitionsToTxnRequest { transactional_id, topics: named, ..request },
            &[transactor(O::WRITE), topic(O::WRITE)],
        ),
        Request::AddOffsetsToTxn(request) => case(
            AddOffsetsToTxnRequest { transactional_id, group: id, ..request },
            &[transactor(O::WRITE), group(O::READ)],
        ),
        Request::TxnOffsetCommit(_) => {
            let topics = vec![TxnCommitTopic { name, partitions: vec![TxnCommitPartition::default()] }];
            let request = TxnOffsetCommitRequest { transactional_id, group: id, topics, ..Default::default() };
            case(request, &[transactor(O::WRITE), group(O::READ), topic(O::READ)])
        }
        Request::EndTxn(request) => case(EndTxnRequest { transactional_id, ..request }, &[transactor(O::WRITE)]),
        Request::WriteTxnMarkers(_) => {
            let markers = vec![TxnMarker { topics: named, ..Default::default() }];
            case(WriteTxnMarkersRequest { markers }, &[cluster(O::ALTER), cluster(O::CLUSTER_ACTION)]).needing_any()
        }
        Request::DescribeTransactions(_) => {
            case(DescribeTransactionsRequest { transactional_ids: vec![transactional_id] }, &[transactor(O::DESCRIBE)])
        }
        Request::ListTransactions(_) => {
            case(ListTransactionsRequest::default(), &[transactor(O::DESCRIBE)]).listing(TRANSACTOR)
        }
        Request::FindCoordinator(_) => {
            let find =
                |key: &str, key_type| FindCoordinatorRequest { key: key.into(), key_type, keys: vec![key.into()] };
            return vec![
                case(find(GROUP, GROUP_KEY), &[group(O::DESCRIBE)]),
                in_versions(1..=i16::MAX, find(TRANSACTOR, TRANSACTION_KEY), &[transactor(O::DESCRIBE)]),
            ];
        }
        Request::JoinGroup(request) => case(JoinGroupRequest { group: id, ..request }, &[group(O::READ)]),
        Request::SyncGroup(request) => case(SyncGroupRequest { group: id, ..request }, &[group(O::READ)]),
        Request::Heartbeat(request) => case(HeartbeatRequest { group: id, ..request }, &[group(O::READ)]),
        Request::LeaveGroup(request) => case(LeaveGroupRequest { group: id, ..request }, &[group(O::READ)]),
        Request::DescribeGroups(request) => case(DescribeGroupsRequest { groups, ..request }, &[group(O::DESCRIBE)]),
        Request::ListGroups(_) => case(ListGroupsRequest::default(), &[group(O::DESCRIBE)]).listing(GROUP),
        Request::DeleteGroups(_) => case(DeleteGroupsRequest { groups }, &[group(O::DELETE)]),
        Request::OffsetCommit(_) => {
            let topics = vec![CommitTopic { name, partitions: vec![CommitPartition::default()] }];
            case(OffsetCommitRequest { group: id, topics, ..Default::default() }, &[group(O::READ), topic(O::READ)])
        }
        Request::OffsetFetch(_) => {
            let fetch = |topics: Option<Vec<GroupTopic>>| {
                let groups = vec![OffsetFetchGroup { group: id.clone(), topics: topics.clone() }];
                OffsetFetchRequest { group: id.clone(), topics, groups, require_stable: false }
            };
            let rights = [group(O::DESCRIBE), topic(O::DESCRIBE)];
            return vec![case(fetch(Some(named)), &rights), case(fetch(None), &rights).listing(TOPIC)];
        }
        Request::OffsetDelete(_) => {
            case(OffsetDeleteRequest { group: id, topics: named }, &[group(O::DELETE), topic(O::READ)])
        }
        Request::DescribeConfigs(_) => {
            return configured
                .map(|(kind, name, of)| case(requests::describe_configs(kind, name), &[(O::DESCRIBE_CONFIGS, of)]))
                .into();
        }
        Request::AlterConfigs(_) => {
            let replace = |(resource_type, name, of): (_, &str, _)| {
                let configs = vec![CreatableConfig { name: setting(resource_type), value: Some("123456789".into()) }];
                let resources = vec![ReplacedResource { resource_type, name: name.into(), configs }];
                case(AlterConfigsRequest { resources, validate_only: false }, &[(O::ALTER_CONFIGS, of)])
            };
            return configured.map(replace).into();
        }
        Request::IncrementalAlterConfigs(_) => {
            let edit = |(resource_type, name, of): (_, &str, _)| {
                let configs = vec![EditedConfig {
                    name: setting(resource_type),
                    operation: SET_CONFIG,
                    value: Some("123456789".into()),
                }];
                let resources = vec![EditedResource { resource_type, name: name.into(), configs }];
                case(IncrementalAlterConfigsRequest { resources, validate_only: false }, &[(O::ALTER_CONFIGS, of)])
            };
            return configured.map(edit).into();
        }
        Request::DescribeLogDirs(_) => {
            // Only from version 3 has it a place for the error.
            let (request, rights) = (DescribeLogDirsRequest::default(), [cluster(O::DESCRIBE)]);
            return vec![in_versions(3..=i16::MAX, request.clone(), &rights), case(request, &rights).listing(TOPIC)];
        }
        Request::ElectLeaders(request) => case(request, &[cluster(O::ALTER)]),
        Request::AlterPartitionReassignments(request) => case(request, &[cluster(O::ALTER)]),
        Request::ListPartitionReassignments(request) => case(request, &[cluster(O::DESCRIBE)]),
        Request::DescribeQuorum(_) => {
            let topics =
                vec![QuorumTopic { name: "__cluster_metadata".into(), partitions: vec![QuorumPartition { index: 0 }] }];
            case(DescribeQuorumRequest { topics }, &[cluster(O::DESCRIBE)])
        }
        Request::AddRaftVoter(request) => case(request, &[cluster(O::ALTER)]),
        Request::RemoveRaftVoter(request) => case(request, &[cluster(O::ALTER)]),
        Request::DescribeAcls(_) => case(any_acl, &[cluster(O::DESCRIBE)]),
        Request::CreateAcls(_) => {
            let (resource_type, name, principal) = (ResourceType::CLUSTER, CLUSTER_NAME.into(), "User:ann".into());
            let creations =
                vec![AclCreation { resource_type, name, pattern, principal, host, operation: O::ALL, permission }];
            case(CreateAclsRequest { creations }, &[cluster(O::ALTER)])
        }
        Request::DeleteAcls(_) => {
            let filters = vec![DescribeAclsRequest { principal: Some("User:ann".into()), ..any_acl }];
            case(DeleteAclsRequest { filters }, &[cluster(O::ALTER)])
        }
        Request::DescribeClientQuotas(_) => {
            case(DescribeClientQuotasRequest::default(), &[cluster(O::DESCRIBE_CONFIGS)])
        }
        Request::AlterClientQuotas(_) => {
            let entity = vec![EntityPart { entity_type: USER_ENTITY.into(), name: Some("ann".into()) }];
            let edits = vec![QuotaEdit { key: PRODUCER_BYTE_RATE.into(), value: 1.0.into(), remove: false }];
            let entries = vec![QuotaAlteration { entity, edits }];
            case(AlterClientQuotasRequest { entries, validate_only: false }, &[cluster(O::ALTER_CONFIGS)])
        }
        Request::DescribeUserScramCredentials(request) => case(request, &[cluster(O::DESCRIBE)]),
        Request::AlterUserScramCredentials(_) => {
            let (salt, salted_password) = ("salt".into(), Secret(vec![7; 32].into()));
            let upsertions =
                vec![CredentialUpsertion { user: "ann".into(), mechanism: 1, iterations: 4096, salt, salted_password }];
            case(AlterUserScramCredentialsRequest { deletions: Vec::new(), upsertions }, &[cluster(O::ALTER)])
        }
    };
    vec![only]
}
