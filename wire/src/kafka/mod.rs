//! Kafka's wire protocol: the requests that the broker serves, in the versions that it serves.
//!
//! The codec is our own for two reasons. It checks every length and count against the bytes present before anything
//! is allocated, and it never copies record batches: a request's are split off its frame, and a response leaves gaps
//! for them. Names follow Kafka's message definitions. All integers are big-endian.

#[macro_use]
mod codec;

mod access;
mod admin;
mod cluster;
mod data;
mod group;
mod group_offsets;
mod group_records;
mod operations;
mod quorum;
mod sasl;
#[cfg(test)]
mod tests;
mod txn;

use std::borrow::Cow;
use std::ops::RangeInclusive;

use bytes::BytesMut;

pub use self::access::*;
pub use self::admin::*;
pub use self::cluster::*;
pub use self::codec::{Encoded, Field, Malformed, Reader, Records, Writer};
pub use self::codec::{decode, decode_flexible, decode_versioned, encode, encode_flexible, encode_versioned};
pub use self::data::*;
pub use self::group::*;
pub use self::group_offsets::*;
pub use self::group_records::*;
pub use self::operations::*;
pub use self::quorum::*;
pub use self::sasl::*;
pub use self::txn::*;

#[derive(Debug, PartialEq, Eq)]
pub struct Api {
    pub key: i16,
    pub name: &'static str,
    pub versions: RangeInclusive<i16>,
    first_flexible: i16,
}

/// The body of a request.
pub trait Call: Field {
    const API: &'static Api;
    type Response: Field;
}

macro_rules! apis {
    ($($key:literal $name:ident($request:ident) -> $response:ident, $versions:expr, flexible from $flexible:literal;)*) => {
        $(impl Call for $request {
            const API: &'static Api =
                &Api { key: $key, name: stringify!($name), versions: $versions, first_flexible: $flexible };
            type Response = $response;
        })*

        pub const APIS: &[&Api] = &[$($request::API),*];

        #[derive(Debug, PartialEq, Eq)]
        pub enum Request {
            $($name($request),)*
        }

        impl Request {
            /// One for each of `APIS`, with every field set.
            pub fn samples() -> Vec<Self> {
                vec![$(Self::$name(crate::sample::Sample::sample(&mut 0)),)*]
            }

            pub fn encode(&self, exchange: Exchange, client_id: &str) -> Encoded {
                match self {
                    $(Self::$name(request) => exchange.encode_request(client_id, request),)*
                }
            }

            fn read(api: &Api, reader: &mut Reader) -> Result<Self, Malformed> {
                match api.key {
                    $($key => Field::read(reader).map(Self::$name),)*
                    _ => unreachable!("every `Api` is made by this macro"),
                }
            }
        }
    };
}

apis! {
    // Versions 0 to 2 only ever get an error, but librdkafka before 2.11.1 does not compress unless they are offered.
    0 Produce(ProduceRequest) -> ProduceResponse, 0..=12, flexible from 9;
    1 Fetch(FetchRequest) -> FetchResponse, 4..=17, flexible from 12;
    2 ListOffsets(ListOffsetsRequest) -> ListOffsetsResponse, 1..=7, flexible from 6;
    3 Metadata(MetadataRequest) -> MetadataResponse, 0..=12, flexible from 9;
    8 OffsetCommit(OffsetCommitRequest) -> OffsetCommitResponse, 2..=8, flexible from 8;
    9 OffsetFetch(OffsetFetchRequest) -> OffsetFetchResponse, 1..=8, flexible from 6;
    10 FindCoordinator(FindCoordinatorRequest) -> FindCoordinatorResponse, 0..=4, flexible from 3;
    11 JoinGroup(JoinGroupRequest) -> JoinGroupResponse, 0..=9, flexible from 6;
    12 Heartbeat(HeartbeatRequest) -> HeartbeatResponse, 0..=4, flexible from 4;
    13 LeaveGroup(LeaveGroupRequest) -> LeaveGroupResponse, 0..=5, flexible from 4;
    14 SyncGroup(SyncGroupRequest) -> SyncGroupResponse, 0..=5, flexible from 4;
    15 DescribeGroups(DescribeGroupsRequest) -> DescribeGroupsResponse, 0..=5, flexible from 5;
    16 ListGroups(ListGroupsRequest) -> ListGroupsResponse, 0..=5, flexible from 3;
    17 SaslHandshake(SaslHandshakeRequest) -> SaslHandshakeResponse, 0..=1, flexible from 2;
    18 ApiVersions(ApiVersionsRequest) -> ApiVersionsResponse, 0..=4, flexible from 3;
    19 CreateTopics(CreateTopicsRequest) -> CreateTopicsResponse, 0..=7, flexible from 5;
    20 DeleteTopics(DeleteTopicsRequest) -> DeleteTopicsResponse, 0..=6, flexible from 4;
    21 DeleteRecords(DeleteRecordsRequest) -> DeleteRecordsResponse, 0..=2, flexible from 2;
    22 InitProducerId(InitProducerIdRequest) -> InitProducerIdResponse, 0..=5, flexible from 2;
    23 OffsetForLeaderEpoch(OffsetForLeaderEpochRequest) -> OffsetForLeaderEpochResponse, 2..=4, flexible from 4;
    24 AddPartitionsToTxn(AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse, 0..=3, flexible from 3;
    25 AddOffsetsToTxn(AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse, 0..=4, flexible from 3;
    26 EndTxn(EndTxnRequest) -> EndTxnResponse, 0..=5, flexible from 3;
    27 WriteTxnMarkers(WriteTxnMarkersRequest) -> WriteTxnMarkersResponse, 0..=1, flexible from 1;
    28 TxnOffsetCommit(TxnOffsetCommitRequest) -> TxnOffsetCommitResponse, 0..=5, flexible from 3;
    29 DescribeAcls(DescribeAclsRequest) -> DescribeAclsResponse, 0..=3, flexible from 2;
    30 CreateAcls(CreateAclsRequest) -> CreateAclsResponse, 0..=3, flexible from 2;
    31 DeleteAcls(DeleteAclsRequest) -> DeleteAclsResponse, 0..=3, flexible from 2;
    32 DescribeConfigs(DescribeConfigsRequest) -> DescribeConfigsResponse, 0..=4, flexible from 4;
    33 AlterConfigs(AlterConfigsRequest) -> AlterConfigsResponse, 0..=2, flexible from 2;
    35 DescribeLogDirs(DescribeLogDirsRequest) -> DescribeLogDirsResponse, 0..=4, flexible from 2;
    36 SaslAuthenticate(SaslAuthenticateRequest) -> SaslAuthenticateResponse, 0..=2, flexible from 2;
    37 CreatePartitions(CreatePartitionsRequest) -> CreatePartitionsResponse, 0..=3, flexible from 2;
    42 DeleteGroups(DeleteGroupsRequest) -> DeleteGroupsResponse, 0..=2, flexible from 2;
    43 ElectLeaders(ElectLeadersRequest) -> ElectLeadersResponse, 0..=2, flexible from 2;
    44 IncrementalAlterConfigs(IncrementalAlterConfigsRequest) -> AlterConfigsResponse, 0..=1, flexible from 1;
    45 AlterPartitionReassignments(AlterPartitionReassignmentsRequest) -> AlterPartitionReassignmentsResponse, 0..=1, flexible from 0;
    46 ListPartitionReassignments(ListPartitionReassignmentsRequest) -> ListPartitionReassignmentsResponse, 0..=0, flexible from 0;
    47 OffsetDelete(OffsetDeleteRequest) -> OffsetDeleteResponse, 0..=0, flexible from 1;
    48 DescribeClientQuotas(DescribeClientQuotasRequest) -> DescribeClientQuotasResponse, 0..=1, flexible from 1;
    49 AlterClientQuotas(AlterClientQuotasRequest) -> AlterClientQuotasResponse, 0..=1, flexible from 1;
    50 DescribeUserScramCredentials(DescribeUserScramCredentialsRequest) -> DescribeUserScramCredentialsResponse, 0..=0, flexible from 0;
    51 AlterUserScramCredentials(AlterUserScramCredentialsRequest) -> AlterUserScramCredentialsResponse, 0..=0, flexible from 0;
    55 DescribeQuorum(DescribeQuorumRequest) -> DescribeQuorumResponse, 0..=2, flexible from 0;
    60 DescribeCluster(DescribeClusterRequest) -> DescribeClusterResponse, 0..=1, flexible from 0;
    61 DescribeProducers(DescribeProducersRequest) -> DescribeProducersResponse, 0..=0, flexible from 0;
    65 DescribeTransactions(DescribeTransactionsRequest) -> DescribeTransactionsResponse, 0..=0, flexible from 0;
    66 ListTransactions(ListTransactionsRequest) -> ListTransactionsResponse, 0..=1, flexible from 0;
    80 AddRaftVoter(AddRaftVoterRequest) -> RaftVoterResponse, 0..=0, flexible from 0;
    81 RemoveRaftVoter(RemoveRaftVoterRequest) -> RaftVoterResponse, 0..=0, flexible from 0;
}

/// What a request and its response have in common.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub api: &'static Api,
    pub version: i16,
    pub correlation_id: i32,
}

impl Exchange {
    fn is_flexible(self) -> bool {
        self.version >= self.api.first_flexible
    }

    /// A client must be able to read the header of an ApiVersions response before it knows the version.
    fn response_header_is_flexible(self) -> bool {
        self.is_flexible() && self.api.key != ApiVersionsRequest::API.key
    }

    /// `rest` is what follows the correlation id. Its arrays may have `max_entries` elements in all.
    ///
    /// Bytes after the end are ignored, as Kafka does and some clients need.
    pub fn decode_request(self, rest: BytesMut, max_entries: usize) -> Result<Request, Malformed> {
        let mut reader = Reader { input: rest, version: self.version, flexible: false, entries: max_entries };
        // The client id, which is not compact in any version.
        Option::<String>::read(&mut reader)?;
        reader.flexible = self.is_flexible();
        reader.tags(|_, _| Ok(()))?;
        Request::read(self.api, &mut reader)
    }

    /// Of a request that `decode_request` would take, from the same bytes.
    pub fn client_id(rest: &[u8]) -> Cow<'_, str> {
        let length = rest.first_chunk().map_or(0, |&bytes| i16::from_be_bytes(bytes).max(0) as usize);
        String::from_utf8_lossy(rest.get(2..2 + length).unwrap_or_default())
    }

    pub fn encode_response(self, response: &impl Field) -> Encoded {
        let mut writer = Writer::frame(self.version);
        self.correlation_id.write(&mut writer);
        writer.flexible = self.response_header_is_flexible();
        writer.tags(&[]);
        writer.flexible = self.is_flexible();
        response.write(&mut writer);
        writer.finish()
    }

    pub fn encode_request(self, client_id: &str, request: &impl Field) -> Encoded {
        let mut writer = Writer::frame(self.version);
        self.api.key.write(&mut writer);
        self.version.write(&mut writer);
        self.correlation_id.write(&mut writer);
        client_id.to_owned().write(&mut writer);
        writer.flexible = self.is_flexible();
        writer.tags(&[]);
        request.write(&mut writer);
        writer.finish()
    }

    /// `rest` is what follows the correlation id.
    pub fn decode_response<T: Field>(self, rest: BytesMut) -> Result<T, Malformed> {
        let flexible = self.response_header_is_flexible();
        let mut reader = Reader { entries: rest.len(), input: rest, version: self.version, flexible };
        reader.tags(|_, _| Ok(()))?;
        reader.flexible = self.is_flexible();
        let response = T::read(&mut reader)?;
        if reader.input.is_empty() { Ok(response) } else { Err(Malformed::BadLength) }
    }
}
