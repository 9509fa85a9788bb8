//! The records of `__consumer_offsets`, in Kafka's encodings. A key's version is its type.

use millrace_wire::kafka::{self, GroupKey, GroupValue, OffsetKey, OffsetValue};

use crate::coordination::{BadRecord, Encoded, read_value, split_version};

const OFFSET_KEY: i16 = 1;
const GROUP_KEY: i16 = 2;
const GROUP_VALUE: i16 = 3;

/// No value is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Record {
    Offset(OffsetKey, Option<OffsetValue>),
    Group(GroupKey, Option<GroupValue>),
}

impl Record {
    pub fn encode(&self) -> Encoded {
        match self {
            Self::Offset(key, value) => {
                (kafka::encode_versioned(OFFSET_KEY, key), value.as_ref().map(OffsetValue::encode))
            }
            Self::Group(key, value) => {
                let value = value.as_ref().map(|value| kafka::encode_versioned(GROUP_VALUE, value));
                (kafka::encode_versioned(GROUP_KEY, key), value)
            }
        }
    }

    /// None for a type that a later broker has added, which says nothing of these groups.
    pub fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self>, BadRecord> {
        Ok(match split_version(key)? {
            (OFFSET_KEY, key) => {
                let value = read_value(value, OffsetValue::VERSION, OffsetValue::decode)?;
                Some(Self::Offset(kafka::decode(OFFSET_KEY, key)?, value))
            }
            (GROUP_KEY, key) => {
                let value = read_value(value, GROUP_VALUE, |rest| kafka::decode(GROUP_VALUE, rest))?;
                Some(Self::Group(kafka::decode(GROUP_KEY, key)?, value))
            }
            _ => None,
        })
    }
}
