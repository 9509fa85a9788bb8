//! The keys and values in `__consumer_offsets`, in the versions that the broker writes.

use bytes::Bytes;

use super::{Malformed, decode_flexible, encode_flexible};
use crate::{LeaderEpoch, Offset, TopicId};

structs! {
    pub struct OffsetKey {
        group: String,
        topic: String,
        partition: i32,
    }

    pub struct OffsetValue {
        offset: Offset,
        leader_epoch: LeaderEpoch,
        metadata: String,
        committed_at_ms: i64,
    }
    tagged {
        0 => topic_id: TopicId [4..],
    }

    pub struct GroupKey {
        group: String,
    }

    pub struct GroupValue {
        protocol_type: String,
        generation: i32,
        protocol: Option<String>,
        leader: Option<String>,
        changed_at_ms: i64,
        members: Vec<MemberValue>,
    }

    pub struct MemberValue {
        member_id: String,
        instance_id: Option<String>,
        client_id: String,
        client_host: String,
        rebalance_timeout_ms: i32,
        session_timeout_ms: i32,
        subscription: Bytes,
        assignment: Bytes,
    }

    /// The start of a consumer's subscription, in every version.
    pub struct SubscribedTopics {
        topics: Vec<String>,
    }
}

/// This is the one that is flexible. Like the others, it is stored after its version.
impl OffsetValue {
    pub const VERSION: i16 = 4;

    pub fn encode(&self) -> Bytes {
        encode_flexible(Self::VERSION, self)
    }

    /// `rest` is what follows the version.
    pub fn decode(rest: &[u8]) -> Result<Self, Malformed> {
        decode_flexible(Self::VERSION, rest)
    }
}
