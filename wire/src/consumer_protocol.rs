//! What the members of a consumer group tell each other through the coordinator, in Kafka's encodings.
//!
//! Later versions only add fields at the end, so one that is newer than ours is read as ours.

use bytes::Bytes;

use crate::kafka::{self, Malformed};

/// What a member that speaks this protocol gives as its type when it joins.
pub const PROTOCOL_TYPE: &str = "consumer";
/// The generation of a member that has had no assignment.
pub const NO_GENERATION: i32 = -1;
const VERSION: i16 = 3;

structs! {
    pub struct TopicPartitions {
        topic: String,
        partitions: Vec<i32>,
    }

    /// What a member wants, for the group's leader.
    pub struct Subscription {
        topics: Vec<String>,
        /// The assignor's own.
        user_data: Option<Bytes>,
        /// What the member is still consuming.
        owned: Vec<TopicPartitions> [1..],
        /// In which it was given those.
        generation: i32 [2..] = NO_GENERATION,
        rack: Option<String> [3..],
    }

    /// What the leader gives a member.
    pub struct Assignment {
        partitions: Vec<TopicPartitions>,
        user_data: Option<Bytes>,
    }

    /// The `sticky` assignor's user data. Its members give up everything before they join, so `owned` is empty.
    pub struct StickyUserData {
        previous: Vec<TopicPartitions>,
        generation: i32 [1..] = NO_GENERATION,
    }

    /// The `cooperative-sticky` assignor's user data, from before subscriptions had a generation.
    pub struct CooperativeUserData {
        generation: i32 = NO_GENERATION,
    }
}

impl Subscription {
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        kafka::decode_versioned(bytes)
    }

    pub fn encode(&self) -> Bytes {
        kafka::encode_versioned(VERSION, self)
    }
}

impl Assignment {
    /// No bytes at all are what a member gets when the leader left it out.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        if bytes.is_empty() { Ok(Self::default()) } else { kafka::decode_versioned(bytes) }
    }

    pub fn encode(&self) -> Bytes {
        kafka::encode_versioned(VERSION, self)
    }
}

impl StickyUserData {
    /// It does not say which version it is.
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        kafka::decode(1, bytes).or_else(|_| kafka::decode(0, bytes))
    }

    pub fn encode(&self) -> Bytes {
        kafka::encode(1, self)
    }
}

impl CooperativeUserData {
    pub fn decode(bytes: &[u8]) -> Result<Self, Malformed> {
        kafka::decode(0, bytes)
    }

    pub fn encode(&self) -> Bytes {
        kafka::encode(0, self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TOPICS: &[u8] = b"\0\0\0\x01\0\x01t";
    const NULL: &[u8] = b"\xff\xff\xff\xff";
    const PARTITIONS: &[u8] = b"\0\0\0\x01\0\x01t\0\0\0\x02\0\0\0\x04\0\0\0\x05";
    const SEVEN: &[u8] = b"\0\0\0\x07";

    fn partitions() -> Vec<TopicPartitions> {
        vec![TopicPartitions { topic: "t".into(), partitions: vec![4, 5] }]
    }

    #[test]
    fn every_version_of_a_subscription_is_read_and_so_is_a_later_one() {
        let read = |parts: &[&[u8]]| Subscription::decode(&parts.concat()).unwrap();
        let mut expected = Subscription { topics: vec!["t".into()], ..Default::default() };
        assert_eq!(read(&[b"\0\0", TOPICS, NULL]), expected);
        expected.owned = partitions();
        assert_eq!(read(&[b"\0\x01", TOPICS, NULL, PARTITIONS]), expected);
        expected.generation = 7;
        assert_eq!(read(&[b"\0\x02", TOPICS, NULL, PARTITIONS, SEVEN]), expected);
        expected.rack = Some("r".into());
        assert_eq!(read(&[b"\0\x09", TOPICS, NULL, PARTITIONS, SEVEN, b"\0\x01r", b"more"]), expected);
        assert_eq!(expected.encode(), [b"\0\x03", TOPICS, NULL, PARTITIONS, SEVEN, b"\0\x01r"].concat());
    }

    #[test]
    fn assignments_and_user_data_have_kafkas_layout() {
        let assignment = Assignment { partitions: partitions(), user_data: None };
        assert_eq!(assignment.encode(), [b"\0\x03", PARTITIONS, NULL].concat());
        assert_eq!(Assignment::decode(&[b"\0\0", PARTITIONS, NULL].concat()), Ok(assignment));
        assert_eq!(Assignment::decode(b""), Ok(Assignment::default()));

        let sticky = StickyUserData { previous: partitions(), generation: 7 };
        assert_eq!(sticky.encode(), [PARTITIONS, SEVEN].concat());
        assert_eq!(StickyUserData::decode(&sticky.encode()).as_ref(), Ok(&sticky));
        assert_eq!(StickyUserData::decode(PARTITIONS), Ok(StickyUserData { generation: NO_GENERATION, ..sticky }));
        assert_eq!(CooperativeUserData { generation: 7 }.encode(), SEVEN);
    }

    #[test]
    fn a_subscription_that_is_cut_short_or_overstates_a_count_is_refused() {
        let whole = Subscription { topics: vec!["t".into()], owned: partitions(), ..Default::default() }.encode();
        assert!((0..whole.len()).all(|length| Subscription::decode(&whole[..length]).is_err()));
        assert_eq!(Subscription::decode(b"\0\0\x7f\xff\xff\xff"), Err(Malformed::Short));
    }
}
