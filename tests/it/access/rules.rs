//! What a client with some rights and not others is told.

use millrace_wire::access::Operation as O;
use millrace_wire::access::{Acl, Pattern, Permission, ResourceType, WILDCARD};
use millrace_wire::client::{self as native, Acks};
use millrace_wire::kafka::*;
use millrace_wire::secret::Secret;
use millrace_wire::{ErrorCode, PartitionId, TopicId};

use super::{BROKER, allow, change_acls, commit, guarded, kafka_guest, native_guest};
use crate::harness::{Cluster, Topic, batch, fetch_request, produce_request};
use crate::kafka::{self as requests, Kafka, one};

const TOPIC: ResourceType = ResourceType::TOPIC;
const DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;

#[test]
fn a_forbidden_topic_is_answered_alike_whether_it_exists_or_not() {
    let cluster = guarded(1, &["delete.topic.enable=true"]);
    cluster.create("there", 1, 1, &[]);
    let answers = |name: &str| {
        let (mut kafka, topic) =
            (kafka_guest(&cluster), Topic { name: name.into(), id: TopicId::NONE, acknowledged: Vec::new() });
        let deletion = DeleteTopicsRequest { names: vec![name.into()], ..Default::default() };
        let described =
            native::MetadataRequest { topics: vec![name.into()], create_missing: true, ..Default::default() };
        let answers = [
            format!("{:?}", kafka.call(12, &requests::metadata(name, true))),
            format!("{:?}", kafka.produce(9, name, 0, &one("value"))),
            format!("{:?}", kafka.produce(9, name, 7, b"not a batch")),
            format!("{:?}", kafka.call(12, &requests::fetch(&topic, &[(0, 0), (7, 0)]))),
            format!("{:?}", kafka.call(7, &requests::list_offsets(name, 0, -9))),
            format!("{:?}", kafka.call(4, &requests::epoch_end(name, 0))),
            format!("{:?}", kafka.call(4, &requests::describe_configs(TOPIC_RESOURCE, name))),
            format!(
                "{:?}",
                kafka.call(7, &requests::create(CreatableTopic { name: name.into(), ..Default::default() }))
            ),
            format!("{:?}", kafka.call(5, &deletion)),
            format!(
                "{:?}",
                native_guest(&cluster, BROKER).call::<native::MetadataResponse>(described).unwrap().missing
            ),
        ];
        assert!(answers.iter().all(|answer| answer.contains("TOPIC_AUTHORIZATION_FAILED")), "{answers:#?}");
        answers.map(|answer| answer.replace(name, "NAME"))
    };
    assert_eq!(answers("there"), answers("absent"));
    assert!(cluster.views_of("absent").is_err());
}

#[test]
fn each_part_of_a_request_is_judged_by_itself_and_a_change_reaches_open_connections() {
    let cluster = guarded(1, &[]);
    let [open, closed] = ["team-open", "team-closed"].map(|name| cluster.create(name, 1, 1, &["retention.ms=-1"]));
    commit(&cluster, "g", &["team-open", "team-closed"]);
    let team = |operation| Acl { pattern: Pattern::PREFIXED, ..allow(operation, TOPIC, "team-") };
    let denial = Acl { permission: Permission::DENY, ..allow(O::ALL, TOPIC, "team-closed") };
    change_acls(
        &cluster,
        &[],
        &[team(O::READ), team(O::WRITE), denial.clone(), allow(O::READ, ResourceType::GROUP, "g")],
    );
    let (mut native, mut kafka) = (native_guest(&cluster, BROKER), kafka_guest(&cluster));

    let (batch, partitions) = (one("value"), [closed.partition(0), open.partition(0)]);
    let mut produce = || {
        let request = produce_request(Acks::All, &partitions.map(|partition| (partition, &batch[..])));
        let mut results = native.exchange::<native::ProduceResponse>(request, &batch.repeat(2)).unwrap().0.partitions;
        results.sort_by_key(|result| result.partition != partitions[0]);
        assert!(!results[0].message.contains("team-closed"), "an id gave away its name");
        [results[0].code, results[1].code]
    };
    assert_eq!(produce(), [DENIED, ErrorCode::NONE]);
    let (fetched, bytes) =
        native_guest(&cluster, BROKER).exchange::<native::FetchResponse>(fetch_request(&partitions, 0), &[]).unwrap();
    assert_eq!(
        (fetched.partitions[0].code, fetched.partitions[1].code, bytes.len()),
        (DENIED, ErrorCode::NONE, batch.len())
    );

    let topics =
        Some(["team-open", "team-closed"].map(|name| GroupTopic { name: name.into(), partitions: vec![0] }).into());
    let committed = kafka.call(7, &OffsetFetchRequest { group: "g".into(), topics, ..Default::default() }).topics;
    let committed = committed.iter().map(|it| (it.name.as_str(), it.partitions[0].code, it.partitions[0].offset.0));
    assert_eq!(committed.collect::<Vec<_>>(), [("team-open", ErrorCode::NONE, 1), ("team-closed", DENIED, -1)]);

    let listed = kafka.call(
        10,
        &MetadataRequest {
            include_topic_authorized_operations: true,
            include_cluster_authorized_operations: true,
            ..Default::default()
        },
    );
    let bits = 1 << O::READ.0 | 1 << O::WRITE.0 | 1 << O::DESCRIBE.0;
    assert_eq!(listed.topics.iter().map(|it| (it.id, it.authorized_operations)).collect::<Vec<_>>(), [(open.id, bits)]);
    assert_eq!(listed.cluster_authorized_operations, 0);
    let all = native::MetadataRequest { all_topics: true, ..Default::default() };
    assert_eq!(native_guest(&cluster, BROKER).call::<native::MetadataResponse>(all).unwrap().topics[0].settings, []);
    // Leave to write to any topic is enough for a producer id.
    assert_eq!(kafka.call(4, &InitProducerIdRequest::default()).code, ErrorCode::NONE);

    change_acls(&cluster, &[denial], &[]);
    assert_eq!(produce(), [ErrorCode::NONE; 2]);
    change_acls(&cluster, &[team(O::WRITE)], &[]);
    assert_eq!(kafka.produce(9, "team-open", 0, &batch).code, DENIED);
    assert!(cluster.counter(BROKER, "acl_denials") >= 3);
    assert!(cluster.scrape(&[BROKER]).unwrap().sum("millrace_acl_denials_total") >= 3.0);
}

#[test]
fn kafkas_requests_create_find_and_delete_acls() {
    let cluster = guarded(1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let creation = |name: &str, pattern| AclCreation {
        resource_type: TOPIC,
        name: name.into(),
        pattern,
        principal: "User:ann".into(),
        host: WILDCARD.into(),
        operation: O::READ,
        permission: Permission::ALLOW,
    };
    let creations =
        vec![creation("ab", Pattern::LITERAL), creation("a", Pattern::MATCH), creation("a", Pattern::PREFIXED)];
    let codes: Vec<_> =
        kafka.call(3, &CreateAclsRequest { creations }).results.iter().map(|result| result.code).collect();
    assert_eq!(codes, [ErrorCode::NONE, ErrorCode::INVALID_REQUEST, ErrorCode::NONE]);

    let filter = |pattern| DescribeAclsRequest {
        resource_type: ResourceType::ANY,
        name: Some("ab".into()),
        pattern,
        principal: Some("User:ann".into()),
        host: None,
        operation: O::ANY,
        permission: Permission::ANY,
    };
    let names = |found: DescribeAclsResponse| found.resources.into_iter().map(|it| it.name).collect::<Vec<_>>();
    assert_eq!(names(kafka.call(3, &filter(Pattern::MATCH))), ["a", "ab"]);
    let deleted =
        kafka.call(3, &DeleteAclsRequest { filters: vec![filter(Pattern(0)), filter(Pattern::LITERAL)] }).results;
    assert_eq!(
        (deleted[0].code, deleted[1].acls.len(), deleted[1].acls[0].code),
        (ErrorCode::INVALID_REQUEST, 1, ErrorCode::NONE)
    );
    assert_eq!(names(kafka.call(3, &filter(Pattern::MATCH))), ["a"]);
}

#[test]
fn kafkas_requests_change_credentials_and_quotas_and_acls_are_refused_while_nothing_enforces_them() {
    let cluster = Cluster::start(1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let any = DescribeAclsRequest {
        resource_type: ResourceType::ANY,
        operation: O::ANY,
        permission: Permission::ANY,
        ..Default::default()
    };
    assert_eq!(kafka.call(3, &any).code, ErrorCode::SECURITY_DISABLED);
    assert_eq!(
        kafka.call(3, &CreateAclsRequest { creations: vec![Default::default()] }).results[0].code,
        ErrorCode::SECURITY_DISABLED
    );

    let set = |user: &str, mechanism, iterations| {
        let salted_password = Secret(vec![7; 32 * mechanism as usize].into());
        CredentialUpsertion { user: user.into(), mechanism, iterations, salt: "salt".into(), salted_password }
    };
    let upsertions = vec![
        set("a", 1, 4096),
        set("a", 2, 8192),
        set("b", 1, 4096),
        set("b", 2, 1),
        set("c", 3, 4096),
        set("", 1, 4096),
    ];
    let deletions = vec![CredentialDeletion { user: "d".into(), mechanism: 1 }];
    let altered = kafka.call(0, &AlterUserScramCredentialsRequest { deletions, upsertions }).users;
    let (weak, unknown) = (ErrorCode::UNACCEPTABLE_CREDENTIAL, ErrorCode::UNSUPPORTED_SASL_MECHANISM);
    assert_eq!(
        altered.iter().map(|it| it.code).collect::<Vec<_>>(),
        [weak, ErrorCode::NONE, weak, unknown, ErrorCode::RESOURCE_NOT_FOUND]
    );
    let users = kafka.call(0, &DescribeUserScramCredentialsRequest { users: None }).users;
    let credentials =
        [(1, 4096), (2, 8192)].map(|(mechanism, iterations)| DescribedCredential { mechanism, iterations }).into();
    assert_eq!(users, [DescribedUser { user: "a".into(), credentials, ..Default::default() }]);

    let part = |entity_type: &str, name: Option<&str>| EntityPart {
        entity_type: entity_type.into(),
        name: name.map(Into::into),
    };
    let limit = |entity: &[EntityPart], key: &str, value: f64| QuotaAlteration {
        entity: entity.into(),
        edits: vec![QuotaEdit { key: key.into(), value: value.into(), remove: false }],
    };
    let (ann, both) = ([part("user", Some("ann"))], [part("user", None), part("client-id", Some("app"))]);
    let entries = vec![
        limit(&ann, PRODUCER_BYTE_RATE, 1000.0),
        limit(&both, CONSUMER_BYTE_RATE, 2000.0),
        limit(&[part("user", Some("b"))], PRODUCER_BYTE_RATE, f64::NAN),
        limit(&[part("user", Some("c"))], "request_percentage", 10.0),
        limit(&[part("ip", None)], PRODUCER_BYTE_RATE, 10.0),
        limit(&[], PRODUCER_BYTE_RATE, 10.0),
    ];
    let altered = kafka.call(1, &AlterClientQuotasRequest { entries, validate_only: false }).entries;
    assert_eq!(altered.iter().map(|it| it.code.is_ok()).collect::<Vec<_>>(), [true, true, false, false, false, false]);
    let mut found = |match_type, strict| {
        let components = vec![QuotaComponent { entity_type: "user".into(), match_type, name: None }];
        let entries = kafka.call(1, &DescribeClientQuotasRequest { components, strict }).entries.unwrap();
        entries.into_iter().map(|it| (it.entity, f64::from(it.values[0].value))).collect::<Vec<_>>()
    };
    assert_eq!(found(MATCH_ANY, true), [(ann.into(), 1000.0)]);
    assert_eq!(found(MATCH_DEFAULT, false), [(both.into(), 2000.0)]);
}

#[test]
fn batches_for_made_up_topics_are_remembered_only_from_writers_and_up_to_a_limit() {
    let cluster = guarded(1, &[]);
    let batch = batch(&["value"], cluster.new_producer());
    let made_up: Vec<_> = (0..600).map(|index| (PartitionId { topic: TopicId(7), index }, &batch[..])).collect();
    let are_answered = || {
        let mut guest = native_guest(&cluster, BROKER);
        [(); 2].map(|()| {
            guest.exchange::<native::ProduceResponse>(produce_request(Acks::All, &made_up), &batch.repeat(600)).is_ok()
        })
    };
    assert_eq!(are_answered(), [true, true]);
    change_acls(&cluster, &[], &[allow(O::WRITE, TOPIC, "t")]);
    assert_eq!(are_answered(), [true, false]);
}
