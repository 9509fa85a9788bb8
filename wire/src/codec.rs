//! Maps plain Rust structs onto flatc's tables. A struct that disagrees with its schema does not compile.

use bytes::Bytes;
use flatbuffers::{FlatBufferBuilder, Follow, ForwardsUOffset, Vector, Verifiable, VerifierOptions, WIPOffset};

#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    #[error("unknown message kind {0}")]
    UnknownKind(u16),
    #[error("malformed FlatBuffers body: {}", .0.to_string().lines().next().unwrap_or_default())]
    Malformed(#[from] flatbuffers::InvalidFlatbuffer),
    #[error("a {0} is missing or invalid")]
    BadField(&'static str),
}

/// A set of messages that can be the body of a frame.
pub trait Message: Sized {
    fn kind(&self) -> u16;

    /// Builds and finishes the body.
    fn build(&self, builder: &mut FlatBufferBuilder<'_>);

    fn decode(kind: u16, body: &[u8]) -> Result<Self, DecodeError>;
}

pub(crate) trait Table: Sized {
    type Generated<'a>: Follow<'a, Inner = Self::Generated<'a>> + Verifiable + 'a;

    fn build<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> WIPOffset<Self::Generated<'a>>;

    fn read(table: Self::Generated<'_>) -> Result<Self, DecodeError>;
}

pub(crate) trait Field: Sized {
    type Arg<'a>;
    type Read<'a>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a>;

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError>;
}

pub(crate) fn decode_root<T: Table>(body: &[u8]) -> Result<T, DecodeError> {
    // Offsets may point at one object many times, so the limits follow the body's real size. Shared vtables count
    // once per table, which is why an honest body appears a few times larger than it is.
    let options = VerifierOptions {
        max_depth: 16,
        max_tables: body.len() / 4 + 1,
        max_apparent_size: body.len().saturating_mul(8),
        ignore_missing_null_terminator: false,
    };
    T::read(flatbuffers::root_with_opts::<T::Generated<'_>>(&options, body)?)
}

/// `Field` for a scalar or a wrapper of one, and for vectors of it.
macro_rules! scalar_field {
    ($name:ty, $inner:ty, $wrap:expr, $unwrap:expr) => {
        impl $crate::codec::Field for $name {
            type Arg<'a> = $inner;
            type Read<'a> = $inner;

            fn pack(&self, _: &mut flatbuffers::FlatBufferBuilder<'_>) -> $inner {
                $unwrap(self)
            }

            fn unpack(read: $inner) -> Result<Self, $crate::DecodeError> {
                Ok($wrap(read))
            }
        }

        impl $crate::codec::Field for Vec<$name> {
            type Arg<'a> = Option<flatbuffers::WIPOffset<flatbuffers::Vector<'a, $inner>>>;
            type Read<'a> = Option<flatbuffers::Vector<'a, $inner>>;

            fn pack<'a>(&self, builder: &mut flatbuffers::FlatBufferBuilder<'a>) -> Self::Arg<'a> {
                Some(builder.create_vector_from_iter(self.iter().map($unwrap)))
            }

            fn unpack(read: Self::Read<'_>) -> Result<Self, $crate::DecodeError> {
                Ok(read.map(|vector| vector.iter().map($wrap).collect()).unwrap_or_default())
            }
        }
    };
}

macro_rules! newtype_field {
    ($name:ident($inner:ty)) => {
        scalar_field!($name, $inner, $name, |value: &$name| value.0);
        newtype_sample!($name);
    };
}

macro_rules! plain_fields {
    ($($name:ty),*) => {$(scalar_field!($name, $name, std::convert::identity, <$name>::clone);)*};
}

plain_fields!(bool, u8, i16, u16, i32, u32, i64, u64);

/// Declares structs that mirror the tables of the same names in the module imported as `fb`.
macro_rules! tables {
    ($($(#[$meta:meta])* pub struct $name:ident: $args:ident { $($(#[$doc:meta])* $field:ident: $kind:ty,)* })*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        $(#[$meta])*
        pub struct $name {
            $($(#[$doc])* pub $field: $kind,)*
        }

        impl $crate::sample::Sample for $name {
            fn sample(_count: &mut u8) -> Self {
                Self { $($field: $crate::sample::Sample::sample(_count),)* }
            }
        }

        impl $crate::codec::Table for $name {
            type Generated<'a> = fb::$name<'a>;

            fn build<'a>(
                &self,
                builder: &mut flatbuffers::FlatBufferBuilder<'a>,
            ) -> flatbuffers::WIPOffset<fb::$name<'a>> {
                let args = fb::$args { $($field: $crate::codec::Field::pack(&self.$field, builder),)* };
                fb::$name::create(builder, &args)
            }

            fn read(_table: fb::$name<'_>) -> Result<Self, $crate::DecodeError> {
                Ok(Self { $($field: $crate::codec::Field::unpack(_table.$field())?,)* })
            }
        }

        impl $crate::codec::Field for $name {
            type Arg<'a> = Option<flatbuffers::WIPOffset<fb::$name<'a>>>;
            type Read<'a> = Option<fb::$name<'a>>;

            fn pack<'a>(&self, builder: &mut flatbuffers::FlatBufferBuilder<'a>) -> Self::Arg<'a> {
                Some($crate::codec::Table::build(self, builder))
            }

            fn unpack(read: Self::Read<'_>) -> Result<Self, $crate::DecodeError> {
                $crate::codec::Table::read(read.ok_or($crate::DecodeError::BadField(stringify!($name)))?)
            }
        }
    )*};
}

/// Declares an enum of tables. Each takes its frame kind from the schema's enum value of the same name.
macro_rules! messages {
    ($(#[$meta:meta])* pub enum $name:ident: $kinds:ident { $($variant:ident($table:ident),)* }) => {
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub enum $name {
            $($variant($table),)*
        }

        impl $name {
            /// The number and the name of each.
            pub const KINDS: &[(u16, &str)] = &[$((fb::$kinds::$table.0, stringify!($variant)),)*];

            /// One of each kind, with every field set.
            pub fn samples() -> Vec<Self> {
                vec![$(Self::$variant($crate::sample::Sample::sample(&mut 0)),)*]
            }
        }

        impl $crate::Message for $name {
            fn kind(&self) -> u16 {
                match self {
                    $(Self::$variant(_) => fb::$kinds::$table.0,)*
                }
            }

            fn build(&self, builder: &mut flatbuffers::FlatBufferBuilder<'_>) {
                match self {
                    $(Self::$variant(table) => {
                        let root = $crate::codec::Table::build(table, builder);
                        builder.finish_minimal(root);
                    })*
                }
            }

            fn decode(kind: u16, body: &[u8]) -> Result<Self, $crate::DecodeError> {
                match fb::$kinds(kind) {
                    $(fb::$kinds::$table => $crate::codec::decode_root(body).map(Self::$variant),)*
                    _ => Err($crate::DecodeError::UnknownKind(kind)),
                }
            }
        }

        $(impl From<$table> for $name {
            fn from(table: $table) -> Self {
                Self::$variant(table)
            }
        }

        impl TryFrom<$name> for $table {
            type Error = $name;

            fn try_from(message: $name) -> Result<Self, $name> {
                #[allow(unreachable_patterns, reason = "an enum may have one variant")]
                match message {
                    $name::$variant(table) => Ok(table),
                    other => Err(other),
                }
            }
        })*
    };
}

impl Field for Option<String> {
    type Arg<'a> = Option<WIPOffset<&'a str>>;
    type Read<'a> = Option<&'a str>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
        self.as_ref().map(|text| builder.create_string(text))
    }

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
        Ok(read.map(str::to_owned))
    }
}

impl Field for String {
    type Arg<'a> = Option<WIPOffset<&'a str>>;
    type Read<'a> = Option<&'a str>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
        (!self.is_empty()).then(|| builder.create_string(self))
    }

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
        Ok(read.unwrap_or_default().to_owned())
    }
}

impl Field for Vec<String> {
    type Arg<'a> = Option<WIPOffset<Vector<'a, ForwardsUOffset<&'a str>>>>;
    type Read<'a> = Option<Vector<'a, ForwardsUOffset<&'a str>>>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
        let strings: Vec<_> = self.iter().map(|text| builder.create_string(text)).collect();
        Some(builder.create_vector(&strings))
    }

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
        Ok(read.into_iter().flatten().map(str::to_owned).collect())
    }
}

impl Field for Bytes {
    type Arg<'a> = Option<WIPOffset<Vector<'a, u8>>>;
    type Read<'a> = Option<Vector<'a, u8>>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
        (!self.is_empty()).then(|| builder.create_vector(self))
    }

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
        Ok(read.map(|vector| Bytes::copy_from_slice(vector.bytes())).unwrap_or_default())
    }
}

impl<T: Table> Field for Option<T> {
    type Arg<'a> = Option<WIPOffset<T::Generated<'a>>>;
    type Read<'a> = Option<T::Generated<'a>>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
        self.as_ref().map(|table| table.build(builder))
    }

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
        read.map(T::read).transpose()
    }
}

impl<T: Table> Field for Vec<T> {
    type Arg<'a> = Option<WIPOffset<Vector<'a, ForwardsUOffset<T::Generated<'a>>>>>;
    type Read<'a> = Option<Vector<'a, ForwardsUOffset<T::Generated<'a>>>>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
        let tables: Vec<_> = self.iter().map(|table| table.build(builder)).collect();
        Some(builder.create_vector(&tables))
    }

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
        read.into_iter().flatten().map(T::read).collect()
    }
}
