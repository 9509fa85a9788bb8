use bytes::BytesMut;

use super::*;
use crate::{BrokerId, ErrorCode, LeaderEpoch, Offset};

fn exchange<C: Call>(version: i16) -> Exchange {
    Exchange { api: C::API, version, correlation_id: 7 }
}

fn decode<C: Call>(version: i16, rest: &[u8]) -> Result<Request, Malformed> {
    exchange::<C>(version).decode_request(rest.into(), 100)
}

#[test]
fn counts_and_lengths_are_checked_against_the_bytes_present() {
    let cases: &[(i16, &[u8], Malformed)] = &[
        (1, b"\xff\xff\x7f\xff\xff\xff", Malformed::Short),
        (1, b"\xff\xff\xff\xff\xff\xfe", Malformed::BadLength),
        (1, b"\xff\xff\0\0\0\x01\x7f\xffa", Malformed::Short),
        (1, b"\xff\xff\0\0\0\x01\0\x01\xff", Malformed::BadText),
        (9, b"\xff\xff\0\xff\xff\xff\xff\x0f", Malformed::Short),
        (9, b"\xff\xff\0\xff\xff\xff\xff\xff\x01", Malformed::BadLength),
        (9, b"\xff\xff\x01\0\x7f", Malformed::Short),
    ];
    for (version, rest, fault) in cases {
        assert_eq!(decode::<MetadataRequest>(*version, rest).unwrap_err(), *fault, "{rest:x?}");
    }
    let many = [&b"\xff\xff\0\0\0\x65"[..], &[0; 202]].concat();
    assert_eq!(decode::<MetadataRequest>(1, &many).unwrap_err(), Malformed::TooMany);
}

#[test]
fn the_client_id_is_never_compact_and_unknown_tags_are_skipped() {
    let decoded = decode::<ApiVersionsRequest>(3, b"\0\x02me\x01\x09\x02xx\x02a\x02b\x01\x05\0").unwrap();
    let expected = ApiVersionsRequest { client_software_name: "a".into(), client_software_version: "b".into() };
    assert!(matches!(decoded, Request::ApiVersions(request) if request == expected));
}

#[test]
fn an_api_versions_response_has_no_tags_in_its_header() {
    let response = ApiVersionsResponse { apis: vec![ApiVersion { key: 1, min: 2, max: 3 }], ..Default::default() };
    let frame = exchange::<ApiVersionsRequest>(3).encode_response(&response).bytes;
    assert_eq!(frame, &b"\0\0\0\x13\0\0\0\x07\0\0\x02\0\x01\0\x02\0\x03\0\0\0\0\0\0"[..]);
}

#[test]
fn a_produced_batch_stays_where_it_arrived() {
    let partitions = vec![ProducePartition { index: 0, records: Records::Here(b"batch"[..].into()) }];
    let request = ProduceRequest { topics: vec![ProduceTopic { name: "t".into(), partitions }], ..Default::default() };
    let exchange = exchange::<ProduceRequest>(11);
    let rest = BytesMut::from(&exchange.encode_request("", &request).bytes[12..]);
    let frame = rest.as_ptr_range();
    let Ok(Request::Produce(decoded)) = exchange.decode_request(rest, 2) else { panic!("not decoded") };
    assert_eq!(decoded, request);
    assert!(
        matches!(&decoded.topics[0].partitions[0].records, Records::Here(batch) if frame.contains(&batch.as_ptr()))
    );
}

#[test]
fn a_fetch_response_with_its_gaps_filled_reads_back() {
    let response = |records| {
        let partition = FetchedPartition {
            code: ErrorCode::FENCED_LEADER_EPOCH,
            diverging_epoch: EpochEnd { epoch: LeaderEpoch(1), end_offset: Offset(2) },
            current_leader: CurrentLeader { id: BrokerId(3), epoch: LeaderEpoch(4) },
            records,
            ..Default::default()
        };
        let topics = vec![FetchedTopic { partitions: vec![partition], ..Default::default() }];
        FetchResponse { topics, node_endpoints: vec![Broker::default()], ..Default::default() }
    };
    let exchange = exchange::<FetchRequest>(17);
    let Encoded { bytes, gaps } = exchange.encode_response(&response(Records::Gap(200)));
    let frame = [&bytes[..gaps[0]], &[9; 200], &bytes[gaps[0]..]].concat();
    assert_eq!(frame[..4], (frame.len() as u32 - 4).to_be_bytes());
    assert_eq!(exchange.decode_response(frame[8..].into()), Ok(response(Records::Here([9; 200][..].into()))));
}
