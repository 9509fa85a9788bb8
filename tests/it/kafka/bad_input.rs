use millrace_wire::client::LATEST;
use millrace_wire::txn::Transactor;

use super::*;

#[test]
fn what_is_not_a_request_closes_its_connection_with_one_line_that_says_why() {
    let mut cluster = Cluster::start(1, &[]);
    let cases: &[(&[u8], &str)] = &[
        (b"GET / HTTP/1.1\r\n\r\n", "an HTTP request"),
        (b"\x16\x03\x01\x02\x00\x01", "a TLS handshake"),
        (b"\x7f\xff\xff\xff", "has the size 2147483647"),
        (b"\0\0\0\0", "has the size 0"),
        (b"\x01\0\0\0\0\x03\0\x01\0\0\0\0", "API 3 has 16777216 bytes"),
        (b"\0\0\0\x08\x03\xe7\0\0\0\0\0\0", "API 999, which"),
        (b"\0\0\0\x08\0\x01\0\x03\0\0\0\0", "version 3 of Kafka's Fetch"),
        (b"\0\0\0\x0e\0\x03\0\x01\0\0\0\0\xff\xff\x7f\xff\xff\xff", "Metadata request of version 1 is malformed"),
    ];
    for (input, words) in cases {
        let mut kafka = Kafka::to(&cluster, BROKER);
        kafka.send_bytes(input);
        assert!(kafka.is_closed());
        cluster.wait_for_log_line(BROKER, words);
    }
    let log = std::fs::read_to_string(cluster.broker(BROKER).log_file()).unwrap();
    assert_eq!(log.matches("closing the connection").count(), cases.len(), "{log}");
}

fn frames<C: Call>(request: C) -> Vec<Bytes> {
    let encode = |version| Exchange { api: C::API, version, correlation_id: 1 }.encode_request("test", &request).bytes;
    C::API.versions.clone().map(encode).collect()
}

#[test]
fn damaged_and_truncated_requests_get_an_answer_or_a_closed_connection() {
    let mut cluster = Cluster::start(1, &["auto.create.topics.enable=false"]);
    let mut bystander = cluster.create("bystander", 1, 1, &[]);
    let mut topic = cluster.create("events", 2, 1, &[]);
    topic.append(&cluster, 3, 10);
    let assignments = vec![CreatableAssignment { index: 0, brokers: vec![BROKER] }];
    let configs = vec![CreatableConfig { name: "segment.ms".into(), value: Some("1".into()) }];
    let new = CreatableTopic { name: "new".into(), assignments, configs, ..Default::default() };
    let producer = Transactor::new("payments");
    let samples = [
        frames(produce("events", 0, &one("x"))),
        frames(FetchRequest { min_bytes: 0, session_epoch: 0, ..fetch(&topic, &[(0, 0), (1, 1)]) }),
        frames(list_offsets("events", 0, LATEST)),
        frames(metadata("events", true)),
        frames(ApiVersionsRequest::default()),
        frames(CreateTopicsRequest { validate_only: true, ..create(new) }),
        frames(InitProducerIdRequest::default()),
        frames(trim::request("events", 1, 0)),
        frames(operations::delete("absent")),
        frames(operations::grow("absent", 2)),
        frames(operations::replace("events", "segment.ms", "1000000")),
        frames(operations::edit("events", SET_CONFIG, "segment.ms", "2000000")),
        frames(operations::elect("events")),
        frames(operations::reassign("events", Some(&[0]))),
        frames(ListPartitionReassignmentsRequest { timeout_ms: 1000, topics: operations::first_of("events") }),
        frames(DescribeLogDirsRequest { topics: operations::first_of("events") }),
        frames(epoch_end("events", 0)),
        frames(DescribeProducersRequest {
            topics: vec![ProducersTopic { name: "events".into(), partitions: vec![0] }],
        }),
        frames(describe_configs(TOPIC_RESOURCE, "events")),
        frames(DescribeClusterRequest::default()),
        frames(groups::find("group")),
        // The id is one that no group gave out, or a join would wait for the members that earlier ones left behind.
        frames(groups::join("group", "stranger")),
        frames(groups::sync("group", "stranger", 1)),
        frames(groups::heartbeat("group", "stranger", 1)),
        frames(groups::leave("group", "stranger")),
        frames(groups::commit("group", "events", 1)),
        frames(groups::committed("group", "events")),
        frames(groups::forget("group", "events")),
        frames(DescribeGroupsRequest { groups: vec!["group".into()], include_authorized_operations: true }),
        frames(ListGroupsRequest { states: vec!["Empty".into()], types: vec!["classic".into()] }),
        frames(DeleteGroupsRequest { groups: vec!["group".into()] }),
        frames(SaslHandshakeRequest { mechanism: "PLAIN".into() }),
        frames(SaslAuthenticateRequest { token: millrace_wire::secret::Secret("n,,n=a,r=b".into()) }),
        frames(transactions::add(&producer, "events")),
        frames(transactions::add_offsets(&producer)),
        frames(transactions::stage(&producer, 1)),
        frames(transactions::end(&producer, true)),
        frames(transactions::mark(&producer, "events", false)),
        frames(DescribeTransactionsRequest { transactional_ids: vec!["payments".into()] }),
        frames(ListTransactionsRequest { states: vec!["Ongoing".into()], ..Default::default() }),
        frames(quorum::describe()),
        frames(quorum::add(7)),
        frames(quorum::remove(7)),
    ];
    let mut samples = samples.concat();
    // The other APIs are sent as the message list's samples have them.
    for (&api, request) in APIS.iter().zip(Request::samples()) {
        if !samples.iter().any(|frame| frame[4..6] == api.key.to_be_bytes()) {
            let encode = |version| request.encode(Exchange { api, version, correlation_id: 1 }, "test").bytes;
            samples.extend(api.versions.clone().map(encode));
        }
    }

    let (mut random, mut closed, mut answered) = (fastrand::Rng::with_seed(5), 0, 0);
    let mut kafka = Kafka::to(&cluster, BROKER);
    let probe = Exchange { api: ApiVersionsRequest::API, version: 0, correlation_id: 2 };
    let probe = probe.encode_request("", &ApiVersionsRequest::default()).bytes;
    for sample in samples {
        for _ in 0..16 {
            let mut rest = sample[12..].to_vec();
            let position = random.usize(..rest.len());
            match random.u8(..3) {
                0 => rest.truncate(position),
                1 => rest[position] = random.u8(..),
                _ => rest[position..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
            }
            // A damaged fetch may ask to wait for minutes.
            let exchange = Exchange { api: FetchRequest::API, version: sample[7].into(), correlation_id: 1 };
            if sample[5] == 1
                && matches!(exchange.decode_request(rest[..].into(), 1000), Ok(Request::Fetch(fetch)) if fetch.max_wait_ms > 0)
            {
                continue;
            }
            // One with acks=0 has no answer, so the probe's is awaited.
            kafka.send_bytes(&[&(rest.len() as u32 + 8).to_be_bytes(), &sample[4..12], &rest, &probe].concat());
            match std::iter::repeat_with(|| kafka.frame())
                .find(|frame| !frame.as_ref().is_ok_and(|frame| frame[3] == 1))
            {
                Some(Ok(_)) => answered += 1,
                _ => {
                    assert!(kafka.is_closed());
                    (kafka, closed) = (Kafka::to(&cluster, BROKER), closed + 1);
                }
            }
        }
    }
    assert!(closed > 300 && answered > 300, "{closed} closed, {answered} answered");
    bystander.append(&cluster, 1, 10);
    bystander.audit(&mut cluster);
}
