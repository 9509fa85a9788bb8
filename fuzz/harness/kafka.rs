//! Kafka's requests, each without its size, and what the members of a group pass each other inside them.

use std::fmt::Debug;

use bytes::{Buf, Bytes};
use millrace_wire::consumer_protocol::*;
use millrace_wire::kafka::{APIS, Exchange, Malformed, Request};

use super::Target;

pub const TARGET: Target = Target { seeds, check };

const SIZE_BYTES: usize = 4;
const HEADER_BYTES: usize = 8;
const MAX_ENTRIES: usize = 1000;

fn seeds() -> Vec<Vec<u8>> {
    let mut seeds = Vec::new();
    for (api, request) in APIS.iter().copied().zip(Request::samples()) {
        let encode = |version| request.encode(Exchange { api, version, correlation_id: 1 }, "client").bytes;
        seeds.extend(api.versions.clone().map(|version| encode(version)[SIZE_BYTES..].to_vec()));
    }
    let owned = vec![TopicPartitions { topic: "events".into(), partitions: vec![0, 1] }];
    let user_data = StickyUserData { previous: owned.clone(), generation: 3 }.encode();
    let subscription = Subscription { topics: vec!["events".into()], owned: owned.clone(), ..Default::default() };
    let assignment = Assignment { partitions: owned, user_data: Some(user_data.clone()) };
    // After a header that names no API.
    let inner = [user_data, subscription.encode(), assignment.encode()];
    seeds.extend(inner.map(|bytes| [&[0xff; HEADER_BYTES], &bytes[..]].concat()));
    seeds
}

fn check(input: &[u8]) -> bool {
    let Some((mut header, rest)) = input.split_at_checked(HEADER_BYTES) else { return false };
    let (key, version, correlation_id) = (header.get_i16(), header.get_i16(), header.get_i32());
    let Some(&api) = APIS.iter().find(|api| api.key == key && api.versions.contains(&version)) else {
        return reads_back(rest, Subscription::decode, Subscription::encode)
            | reads_back(rest, Assignment::decode, Assignment::encode)
            | reads_back(rest, StickyUserData::decode, StickyUserData::encode);
    };
    let (exchange, client_id) = (Exchange { api, version, correlation_id }, Exchange::client_id(rest));
    reads_back(
        rest,
        |rest| exchange.decode_request(rest.into(), MAX_ENTRIES),
        |request| request.encode(exchange, &client_id).bytes.slice(SIZE_BYTES + HEADER_BYTES..),
    )
}

fn reads_back<T: PartialEq + Debug>(
    bytes: &[u8],
    decode: impl Fn(&[u8]) -> Result<T, Malformed>,
    encode: impl Fn(&T) -> Bytes,
) -> bool {
    let Ok(value) = decode(bytes) else { return false };
    assert_eq!(decode(&encode(&value)), Ok(value));
    true
}
