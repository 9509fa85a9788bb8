use millrace_loadgen::cluster::Ports;
use millrace_wire::client as native;
use millrace_wire::{ErrorCode, TopicId};

use super::*;
use crate::harness::{Connection, eventually, wait_for};

fn named(name: &str) -> CreatableTopic {
    CreatableTopic { name: name.to_owned(), ..Default::default() }
}

#[test]
fn every_version_of_the_requests_for_any_broker_is_served() {
    let cluster = Cluster::start(1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let port = i32::from(cluster.endpoints[0].port);
    for version in ApiVersionsRequest::API.versions.clone() {
        assert_eq!(kafka.call(version, &ApiVersionsRequest::default()).apis.len(), APIS.len());
    }
    let future = kafka.send(99, &ApiVersionsRequest::default());
    let response: ApiVersionsResponse = kafka.receive(Exchange { version: 0, ..future });
    assert_eq!(response.code, ErrorCode::UNSUPPORTED_VERSION);
    assert_eq!(response.apis, [ApiVersion { key: 18, min: 0, max: 4 }], "only what is needed to ask again");

    for version in CreateTopicsRequest::API.versions.clone() {
        let request = create(CreatableTopic { partitions: 2, ..named(&format!("made-{version}")) });
        let codes = [(); 2].map(|()| kafka.call(version, &request).topics[0].code);
        assert_eq!(codes, [ErrorCode::NONE, ErrorCode::TOPIC_ALREADY_EXISTS]);
    }
    for version in MetadataRequest::API.versions.clone() {
        let response = kafka.call(version, &metadata("made-0", false));
        assert_eq!((response.brokers[0].port, response.topics[0].partitions[1].leader), (port, BROKER));
        let listed =
            kafka.call(version, &MetadataRequest { topics: Some(Vec::new()), ..Default::default() }).topics.len();
        assert_eq!(listed, if version == 0 { 8 } else { 0 });
    }
    for version in DescribeClusterRequest::API.versions.clone() {
        let response = kafka.call(version, &DescribeClusterRequest::default());
        assert_eq!((response.controller_id, response.brokers[0].port), (BROKER, port));
    }
    for version in DescribeConfigsRequest::API.versions.clone() {
        let configs = kafka.call(version, &describe_configs(TOPIC_RESOURCE, "made-0")).resources.remove(0).configs;
        assert!(
            configs.iter().any(|config| config.name == "segment.ms" && config.value.as_deref() == Some("604800000"))
        );
    }
    let versions = InitProducerIdRequest::API.versions.clone();
    let ids: Vec<_> =
        versions.map(|version| kafka.call(version, &InitProducerIdRequest::default()).producer_id).collect();
    assert!(ids[0].0 >= 0 && ids.is_sorted_by(|earlier, later| earlier < later), "{ids:?}");
}

#[test]
fn metadata_creates_a_topic_only_when_allowed_and_finds_one_by_id() {
    let cluster = Cluster::start(1, &[]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    assert_eq!(kafka.call(12, &metadata("new", false)).topics[0].code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(kafka.call(12, &metadata("../new", true)).topics[0].code, ErrorCode::INVALID_TOPIC_EXCEPTION);
    let made =
        wait_for("the topic", || Ok(kafka.call(12, &metadata("new", true)).topics.remove(0)), |made| made.code.is_ok());
    let mut by_id = |id| {
        let request = MetadataRequest { topics: Some(vec![MetadataTopic { id, name: None }]), ..Default::default() };
        kafka.call(12, &request).topics.remove(0)
    };
    assert_eq!(by_id(made.id).name.as_deref(), Some("new"));
    assert_eq!(by_id(TopicId(7)).code, ErrorCode::UNKNOWN_TOPIC_ID);
}

#[test]
fn any_broker_creates_a_topic_as_assigned_or_only_validates_it() {
    let cluster = Cluster::start(3, &[]);
    let mut kafka = Kafka::to(&cluster, cluster.all_but(cluster.controller())[0]);
    let assigned = |sets: &[(i32, &[i32])]| {
        let set = |&(index, ids): &(_, &[i32])| CreatableAssignment {
            index,
            brokers: ids.iter().copied().map(BrokerId).collect(),
        };
        CreatableTopic { assignments: sets.iter().map(set).collect(), ..named("events") }
    };
    let good = assigned(&[(1, &[0, 1]), (0, &[2, 0])]);
    let configs = vec![CreatableConfig { name: "segment.bytes".into(), value: Some("1".into()) }];
    for (topic, code) in [
        (good.clone(), ErrorCode::NONE),
        (CreatableTopic { partitions: 2, ..good.clone() }, ErrorCode::INVALID_REQUEST),
        (CreatableTopic { configs, ..good.clone() }, ErrorCode::INVALID_CONFIG),
        (CreatableTopic { replication_factor: 4, ..named("events") }, ErrorCode::INVALID_REPLICATION_FACTOR),
        (assigned(&[(1, &[0])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned(&[(0, &[])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned(&[(0, &[7])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned(&[(0, &[1, 1])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
        (assigned(&[(0, &[0]), (1, &[0, 1])]), ErrorCode::INVALID_REPLICA_ASSIGNMENT),
    ] {
        assert_eq!(kafka.call(7, &CreateTopicsRequest { validate_only: true, ..create(topic) }).topics[0].code, code);
    }

    let made = kafka.call(7, &create(good)).topics.remove(0);
    assert_eq!((made.code, made.partitions, made.replication_factor), (ErrorCode::NONE, 2, 2));
    let mut topic = Topic { name: made.name, id: made.id, acknowledged: vec![Vec::new(); 2] };
    topic.append(&cluster, 1, 10);
    assert_eq!(
        [0, 1].map(|index| topic.state(&cluster, index).replicas),
        [[2, 0], [0, 1]].map(|ids| ids.map(BrokerId))
    );
}

#[test]
fn each_setting_is_described_with_where_it_comes_from() {
    let cluster = Cluster::start(1, &["log.segment.bytes=5000", "message.max.bytes=6000"]);
    cluster.create("events", 1, 1, &["segment.bytes=7000"]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let mut describe = |kind, name| kafka.call(4, &describe_configs(kind, name)).resources.remove(0);
    let (topic, broker) = (describe(TOPIC_RESOURCE, "events"), describe(BROKER_RESOURCE, "0"));
    for (resource, name, value, sources) in [
        (&topic, "segment.bytes", "7000", &[FROM_TOPIC, FROM_BROKER_FILE, FROM_DEFAULT][..]),
        (&topic, "max.message.bytes", "6000", &[FROM_BROKER_FILE, FROM_DEFAULT]),
        (&topic, "min.insync.replicas", "1", &[FROM_DEFAULT]),
        (&topic, "cleanup.policy", "delete", &[FROM_DEFAULT]),
        (&broker, "log.segment.bytes", "5000", &[FROM_BROKER_FILE, FROM_DEFAULT]),
    ] {
        let config = resource.configs.iter().find(|config| config.name == name).unwrap();
        assert_eq!((config.value.as_deref(), config.source), (Some(value), sources[0]));
        assert_eq!(config.synonyms.iter().map(|synonym| synonym.source).collect::<Vec<_>>(), sources);
    }
    assert_eq!(describe(TOPIC_RESOURCE, "absent").code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(describe(BROKER_RESOURCE, "1").code, ErrorCode::INVALID_REQUEST);
}

#[test]
fn a_client_is_told_the_addresses_of_the_listener_that_it_came_in_on() {
    let (mut cluster, ports) = (Cluster::prepare(3, &[]), Ports::claim().unwrap());
    let outside = |broker| Endpoint { host: "127.0.0.1".into(), port: ports.client(broker) };
    for broker in 0..2 {
        let listeners = format!("listeners=PLAINTEXT://{},OUTSIDE://{}", cluster.endpoints[broker], outside(broker));
        let advertised = format!("advertised.listeners=OUTSIDE://localhost:{}", ports.client(broker));
        cluster.launch(
            BrokerId(broker as i32),
            &[&listeners, &advertised, "listener.security.protocol.map=OUTSIDE:PLAINTEXT"],
        );
    }
    cluster.start_all();
    cluster.create("events", 3, 1, &[]);

    let advertised = [0, 1].map(|broker| Endpoint { host: "localhost".into(), ..outside(broker) });
    for (endpoint, expected) in [(&cluster.endpoints[0], &cluster.endpoints[..]), (&outside(0), &advertised[..])] {
        let response = Kafka::dial(endpoint).call(12, &metadata("events", false));
        let told = response.brokers.into_iter().map(|broker| Endpoint { host: broker.host, port: broker.port as u16 });
        assert_eq!(told.collect::<Vec<_>>(), expected);
        let unreachable =
            response.topics[0].partitions.iter().filter(|state| state.code == ErrorCode::LISTENER_NOT_FOUND);
        assert_eq!(unreachable.count(), 3 - expected.len());

        let ask = || Connection::open(endpoint, Some(1))?.call(native::MetadataRequest::default());
        let view: native::MetadataResponse = eventually("metadata", ask);
        assert_eq!(view.brokers.into_iter().map(|broker| broker.endpoint).collect::<Vec<_>>(), expected);
    }
}
