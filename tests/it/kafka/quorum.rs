use millrace_wire::{DirectoryId, ErrorCode};

use super::*;

pub fn describe() -> DescribeQuorumRequest {
    let partitions = vec![QuorumPartition { index: 0 }];
    DescribeQuorumRequest { topics: vec![QuorumTopic { name: "__cluster_metadata".into(), partitions }] }
}

pub fn add(id: i32) -> AddRaftVoterRequest {
    AddRaftVoterRequest { id: BrokerId(id), timeout_ms: 60_000, ..Default::default() }
}

pub fn remove(id: i32) -> RemoveRaftVoterRequest {
    RemoveRaftVoterRequest { id: BrokerId(id), ..Default::default() }
}

#[test]
fn voters_are_described_added_and_removed() {
    let cluster = Cluster::start(2, &["shards=1"]);
    let mut kafka = Kafka::to(&cluster, BrokerId(1));
    let look = |kafka: &mut Kafka, version| kafka.call(version, &describe()).topics.remove(0).partitions.remove(0);
    let roles = |quorum: DescribedQuorum| {
        [quorum.voters, quorum.observers].map(|replicas| Vec::from_iter(replicas.iter().map(|it| it.id.0)))
    };
    for version in DescribeQuorumRequest::API.versions.clone() {
        let quorum = look(&mut kafka, version);
        assert!(quorum.leader == BROKER && (2..=quorum.voters[0].log_end_offset).contains(&quorum.high_watermark));
        assert_eq!(roles(quorum), [[0], [1]]);
    }
    assert_eq!(kafka.call(2, &DescribeQuorumRequest::default()).code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);

    let directory = look(&mut kafka, 2).observers[0].directory;
    for (request, code) in [
        (add(0), ErrorCode::DUPLICATE_VOTER),
        (add(7), ErrorCode::INVALID_REQUEST),
        (AddRaftVoterRequest { directory: DirectoryId(5), ..add(1) }, ErrorCode::INVALID_REQUEST),
        (AddRaftVoterRequest { cluster_id: Some("other".into()), ..add(1) }, ErrorCode::INCONSISTENT_CLUSTER_ID),
        (AddRaftVoterRequest { directory, ..add(1) }, ErrorCode::NONE),
    ] {
        assert_eq!(kafka.call(0, &request).code, code, "{request:?}");
    }
    assert_eq!(roles(look(&mut kafka, 2)), [vec![0, 1], vec![]]);

    let codes = [0, 0, 1].map(|id| kafka.call(0, &remove(id)).code);
    assert_eq!(codes, [ErrorCode::NONE, ErrorCode::VOTER_NOT_FOUND, ErrorCode::INVALID_REQUEST]);
    assert_eq!(roles(look(&mut kafka, 2)), [[1], [0]]);
}
