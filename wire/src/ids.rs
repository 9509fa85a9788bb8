//! A distinct type for each kind of id, epoch and offset, so that one cannot be passed as another.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use flatbuffers::{FlatBufferBuilder, Vector, WIPOffset};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::codec::{DecodeError, Field};

macro_rules! numbers {
    ($($(#[$doc:meta])* $name:ident($inner:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl $name {
            #[must_use]
            pub fn next(self) -> Self {
                Self(self.0.saturating_add(1))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        newtype_field!($name($inner));
    )*};
}

numbers! {
    BrokerId(i32);
    /// One registration of a broker: the quorum revision that created its node.
    BrokerEpoch(u64);
    ControllerEpoch(i32);
    /// The leader epoch of a transaction coordinator's partition.
    CoordinatorEpoch(i32);
    /// Random for each broker process.
    Incarnation(u64);
    LeaderEpoch(i32);
    /// A record's position in its partition. Ends and watermarks are exclusive.
    Offset(i64);
    PartitionEpoch(i32);
    ProducerEpoch(i16);
    ProducerId(i64);
    /// A write's position in the quorum's history.
    Revision(u64);
}

impl BrokerId {
    pub const NONE: Self = Self(-1);
}

impl CoordinatorEpoch {
    pub const NONE: Self = Self(-1);
}

impl LeaderEpoch {
    pub const NONE: Self = Self(-1);
}

impl Offset {
    pub const NONE: Self = Self(-1);
}

impl ProducerId {
    pub const NONE: Self = Self(-1);
}

/// Saturates, because offsets arrive from sockets and files.
impl Add<i64> for Offset {
    type Output = Self;

    fn add(self, records: i64) -> Self {
        Self(self.0.saturating_add(records))
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Self) -> i64 {
        self.0.saturating_sub(earlier.0)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an id of 32 hexadecimal digits")]
pub struct BadId(String);

macro_rules! uuids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u128);

        impl $name {
            pub const NONE: Self = Self(0);
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:032x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = BadId;

            fn from_str(text: &str) -> Result<Self, BadId> {
                let value = u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32);
                value.map(Self).ok_or_else(|| BadId(text.to_owned()))
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
            }
        }

        newtype_sample!($name);

        impl Field for $name {
            type Arg<'a> = Option<WIPOffset<Vector<'a, u8>>>;
            type Read<'a> = Option<Vector<'a, u8>>;

            fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
                Some(builder.create_vector(&self.0.to_be_bytes()))
            }

            fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
                let bytes = read.and_then(|vector| vector.bytes().try_into().ok());
                bytes.map(|bytes| Self(u128::from_be_bytes(bytes))).ok_or(DecodeError::BadField(stringify!($name)))
            }
        }
    )*};
}

uuids! {
    ClusterId;
    /// Random for each broker's data directory.
    DirectoryId;
    TopicId;
}
