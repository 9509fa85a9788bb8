//! The records of `__consumer_offsets`, in Kafka's encodings. A key's version is its type.

use bytes::Bytes;
use millrace_wire::batch::BatchError;
use millrace_wire::kafka::{self, GroupKey, GroupValue, Malformed, OffsetKey, OffsetValue};

const OFFSET_KEY: i16 = 1;
const GROUP_KEY: i16 = 2;
const GROUP_VALUE: i16 = 3;

/// No value is a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Record {
    Offset(OffsetKey, Option<OffsetValue>),
    Group(GroupKey, Option<GroupValue>),
}

#[derive(Debug, thiserror::Error)]
pub enum BadRecord {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("a record is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error("a record's value has version {0}, which this broker cannot read")]
    Version(i16),
}

impl Record {
    pub fn encode(&self) -> (Bytes, Option<Bytes>) {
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

fn split_version(bytes: &[u8]) -> Result<(i16, &[u8]), Malformed> {
    let (version, rest) = bytes.split_first_chunk().ok_or(Malformed::Short)?;
    Ok((i16::from_be_bytes(*version), rest))
}

/// To skip a value that cannot be read would bring back the one before it.
fn read_value<T>(
    value: Option<&[u8]>,
    known: i16,
    decode: impl Fn(&[u8]) -> Result<T, Malformed>,
) -> Result<Option<T>, BadRecord> {
    match value.map(split_version).transpose()? {
        None => Ok(None),
        Some((version, rest)) if version == known => Ok(Some(decode(rest)?)),
        Some((version, _)) => Err(BadRecord::Version(version)),
    }
}
