//! Kafka's encodings of values, and the macro that declares a message once for all its versions.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::sample::Sample;
use crate::{
    BrokerId, CoordinatorEpoch, DirectoryId, ErrorCode, LeaderEpoch, Offset, ProducerEpoch, ProducerId, TopicId,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("it is cut short, or a length or count in it exceeds the bytes that follow")]
    Short,
    #[error("a length in it is negative or too long")]
    BadLength,
    #[error("it has null where a value is required")]
    Null,
    #[error("a string in it is not UTF-8")]
    BadText,
    #[error("it lists too many entries")]
    TooMany,
}

type Decoded<T> = Result<T, Malformed>;

/// The most array elements in a value that `decode` reads.
const MAX_LOOSE_ENTRIES: usize = 1 << 20;

/// Record batches, which are never copied.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Records {
    /// When decoded, a part of the frame's own allocation. Null is read as empty.
    Here(BytesMut),
    /// So many bytes that the sender puts in at one of `Encoded::gaps`.
    Gap(usize),
}

impl Default for Records {
    fn default() -> Self {
        Self::Gap(0)
    }
}

impl Sample for Records {
    fn sample(count: &mut u8) -> Self {
        Self::Here(Bytes::sample(count).into())
    }
}

/// A frame, its size included.
pub struct Encoded {
    pub bytes: Bytes,
    /// The position in `bytes` of each `Records::Gap`, in the message's order.
    pub gaps: Vec<usize>,
}

pub struct Reader {
    pub(super) input: BytesMut,
    pub(crate) version: i16,
    /// Lengths are varints, and each struct ends with tagged fields.
    pub(super) flexible: bool,
    /// How many more array elements may be decoded, since each takes more memory than it did bytes.
    pub(super) entries: usize,
}

pub struct Writer {
    output: Vec<u8>,
    pub(crate) version: i16,
    pub(super) flexible: bool,
    gaps: Vec<usize>,
    gap_bytes: usize,
}

pub trait Field: Sized {
    fn read(reader: &mut Reader) -> Decoded<Self>;
    fn write(&self, writer: &mut Writer);
}

/// Reads a value that is stored or passed on outside any frame. What follows it is left for later versions.
pub fn decode<T: Field>(version: i16, bytes: &[u8]) -> Decoded<T> {
    T::read(&mut Reader { input: bytes.into(), version, flexible: false, entries: bytes.len().min(MAX_LOOSE_ENTRIES) })
}

pub fn encode(version: i16, value: &impl Field) -> Bytes {
    let mut writer = Writer { output: Vec::new(), ..Writer::frame(version) };
    value.write(&mut writer);
    writer.output.into()
}

/// Reads a value that begins with its version.
pub fn decode_versioned<T: Field>(mut bytes: &[u8]) -> Decoded<T> {
    let version = bytes.try_get_i16().map_err(|_| Malformed::Short)?;
    if version < 0 { Err(Malformed::BadLength) } else { decode(version, bytes) }
}

pub fn encode_versioned(version: i16, value: &impl Field) -> Bytes {
    [&version.to_be_bytes(), &encode(version, value)[..]].concat().into()
}

/// As `encode_versioned`, in a version that has compact lengths and tagged fields.
pub fn encode_flexible(version: i16, value: &impl Field) -> Bytes {
    let mut writer = Writer { output: version.to_be_bytes().into(), flexible: true, ..Writer::frame(version) };
    value.write(&mut writer);
    writer.output.into()
}

/// `rest` is what follows the version.
pub fn decode_flexible<T: Field>(version: i16, rest: &[u8]) -> Decoded<T> {
    T::read(&mut Reader { input: rest.into(), version, flexible: true, entries: rest.len().min(MAX_LOOSE_ENTRIES) })
}

/// Of a length that is not a varint.
#[derive(Clone, Copy)]
enum Width {
    Short,
    Int,
}

impl Reader {
    fn varint(&mut self) -> Decoded<usize> {
        let mut value = 0;
        for shift in (0..35).step_by(7) {
            let byte = self.input.try_get_u8().map_err(|_| Malformed::Short)?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(Malformed::BadLength)
    }

    /// Every length and count passes through here. No element is shorter than a byte.
    fn present(&self, length: usize) -> Decoded<usize> {
        if length <= self.input.len() { Ok(length) } else { Err(Malformed::Short) }
    }

    /// None is null.
    fn length(&mut self, width: Width) -> Decoded<Option<usize>> {
        let length = match width {
            _ if self.flexible => self.varint()? as i64 - 1,
            Width::Short => i16::read(self)?.into(),
            Width::Int => i32::read(self)?.into(),
        };
        match (length, width) {
            (-1, _) => Ok(None),
            (..-1, _) | (0x8000.., Width::Short) => Err(Malformed::BadLength),
            _ => self.present(length as usize).map(Some),
        }
    }

    /// Hands each tagged field to `read`, in a reader of its own. A tag that it ignores is skipped.
    pub(crate) fn tags(&mut self, mut read: impl FnMut(usize, &mut Self) -> Decoded<()>) -> Decoded<()> {
        let count = if self.flexible { self.varint()? } else { 0 };
        self.spend(count)?;
        for _ in 0..count {
            let (tag, length) = (self.varint()?, self.varint()?);
            let mut field = Self { input: self.input.split_to(self.present(length)?), ..*self };
            read(tag, &mut field)?;
            self.entries = field.entries;
        }
        Ok(())
    }

    fn spend(&mut self, count: usize) -> Decoded<()> {
        self.entries = self.entries.checked_sub(self.present(count)?).ok_or(Malformed::TooMany)?;
        Ok(())
    }
}

impl Writer {
    const SIZE_BYTES: usize = 4;

    pub(super) fn frame(version: i16) -> Self {
        let mut output = Vec::with_capacity(128);
        output.put_bytes(0, Self::SIZE_BYTES);
        Self { output, version, flexible: false, gaps: Vec::new(), gap_bytes: 0 }
    }

    pub(super) fn finish(mut self) -> Encoded {
        let size = self.output.len() - Self::SIZE_BYTES + self.gap_bytes;
        (&mut self.output[..]).put_i32(size.try_into().expect("senders bound their messages"));
        Encoded { bytes: self.output.into(), gaps: self.gaps }
    }

    fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.output.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.output.push(value as u8);
    }

    fn length(&mut self, length: Option<usize>, width: Width) {
        match width {
            _ if self.flexible => self.varint(length.map_or(0, |length| length + 1)),
            Width::Short => self.output.put_i16(length.map_or(-1, |length| length as i16)),
            Width::Int => self.output.put_i32(length.map_or(-1, |length| length as i32)),
        }
    }

    fn text(&mut self, text: &str) {
        let text = &text[..text.floor_char_boundary(i16::MAX as usize)];
        self.length(Some(text.len()), Width::Short);
        self.output.put_slice(text.as_bytes());
    }

    /// One tagged field, for `tags`.
    pub(crate) fn tagged(&self, tag: usize, value: &impl Field) -> (usize, Vec<u8>) {
        let mut field = Self { output: Vec::new(), gaps: Vec::new(), ..*self };
        value.write(&mut field);
        (tag, field.output)
    }

    pub(crate) fn tags(&mut self, fields: &[Option<(usize, Vec<u8>)>]) {
        if self.flexible {
            self.varint(fields.iter().flatten().count());
            for (tag, bytes) in fields.iter().flatten() {
                self.varint(*tag);
                self.varint(bytes.len());
                self.output.put_slice(bytes);
            }
        }
    }
}

macro_rules! integers {
    ($($name:ty),*) => {$(
        impl Field for $name {
            fn read(reader: &mut Reader) -> Decoded<Self> {
                let value = Self::from_be_bytes(*reader.input.first_chunk().ok_or(Malformed::Short)?);
                reader.input.advance(size_of::<Self>());
                Ok(value)
            }

            fn write(&self, writer: &mut Writer) {
                writer.output.extend_from_slice(&self.to_be_bytes());
            }
        }
    )*};
}

integers!(i8, i16, u16, i32, i64, u128);

macro_rules! wrappers {
    ($($name:ident),*) => {$(
        impl Field for $name {
            fn read(reader: &mut Reader) -> Decoded<Self> {
                Field::read(reader).map(Self)
            }

            fn write(&self, writer: &mut Writer) {
                self.0.write(writer);
            }
        }
    )*};
}

wrappers!(BrokerId, CoordinatorEpoch, DirectoryId, ErrorCode, LeaderEpoch, Offset, ProducerEpoch, ProducerId, TopicId);

impl Field for bool {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        Ok(i8::read(reader)? != 0)
    }

    fn write(&self, writer: &mut Writer) {
        i8::from(*self).write(writer);
    }
}

impl Field for Option<String> {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        let Some(length) = reader.length(Width::Short)? else { return Ok(None) };
        let text = str::from_utf8(&reader.input[..length]).map_err(|_| Malformed::BadText)?.to_owned();
        reader.input.advance(length);
        Ok(Some(text))
    }

    fn write(&self, writer: &mut Writer) {
        match self {
            Some(text) => writer.text(text),
            None => writer.length(None, Width::Short),
        }
    }
}

impl Field for String {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        Option::<Self>::read(reader)?.ok_or(Malformed::Null)
    }

    fn write(&self, writer: &mut Writer) {
        writer.text(self);
    }
}

/// A copy, so that keeping it does not keep the whole frame.
impl Field for Option<Bytes> {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        Ok(reader.length(Width::Int)?.map(|length| Bytes::copy_from_slice(&reader.input.split_to(length))))
    }

    fn write(&self, writer: &mut Writer) {
        writer.length(self.as_ref().map(Bytes::len), Width::Int);
        writer.output.put_slice(self.as_deref().unwrap_or_default());
    }
}

/// Null is read as empty, since some clients send it so.
impl Field for Bytes {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        Ok(Option::<Self>::read(reader)?.unwrap_or_default())
    }

    fn write(&self, writer: &mut Writer) {
        Some(self.clone()).write(writer);
    }
}

impl<T: Field> Field for Option<Vec<T>> {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        let Some(count) = reader.length(Width::Int)? else { return Ok(None) };
        reader.spend(count)?;
        (0..count).map(|_| T::read(reader)).collect::<Decoded<_>>().map(Some)
    }

    fn write(&self, writer: &mut Writer) {
        match self {
            Some(items) => items.write(writer),
            None => writer.length(None, Width::Int),
        }
    }
}

impl<T: Field> Field for Vec<T> {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        Option::<Self>::read(reader)?.ok_or(Malformed::Null)
    }

    fn write(&self, writer: &mut Writer) {
        writer.length(Some(self.len()), Width::Int);
        self.iter().for_each(|item| item.write(writer));
    }
}

impl Field for Records {
    fn read(reader: &mut Reader) -> Decoded<Self> {
        let length = reader.length(Width::Int)?.unwrap_or(0);
        Ok(Self::Here(reader.input.split_to(length)))
    }

    fn write(&self, writer: &mut Writer) {
        match *self {
            Self::Here(ref bytes) => {
                writer.length(Some(bytes.len()), Width::Int);
                writer.output.put_slice(bytes);
            }
            Self::Gap(length) => {
                writer.length(Some(length), Width::Int);
                writer.gaps.push(writer.output.len());
                writer.gap_bytes += length;
            }
        }
    }
}

/// Declares structs, with their fields in wire order: `name: Type`, then `[versions]` unless it is in all of them, then
/// `= default` for the other versions. Tagged fields follow the struct, and are left out when they have their default.
macro_rules! structs {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident {
            $($(#[$doc:meta])* $field:ident: $kind:ty $([$versions:pat])? $(= $default:expr)?,)*
        }
        $(tagged { $($tag:literal => $tagged:ident: $tagged_kind:ty [$tagged_versions:pat] $(= $unset:expr)?,)* })?
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$doc])* pub $field: $kind,)*
            $($(pub $tagged: $tagged_kind,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: structs!(@default $($default)?),)*
                    $($($tagged: structs!(@default $($unset)?),)*)?
                }
            }
        }

        impl $crate::sample::Sample for $name {
            fn sample(_count: &mut u8) -> Self {
                Self {
                    $($field: $crate::sample::Sample::sample(_count),)*
                    $($($tagged: $crate::sample::Sample::sample(_count),)*)?
                }
            }
        }

        impl $crate::kafka::Field for $name {
            fn read(reader: &mut $crate::kafka::Reader) -> Result<Self, $crate::kafka::Malformed> {
                let mut value = Self::default();
                $(if true $(&& matches!(reader.version, $versions))? {
                    value.$field = $crate::kafka::Field::read(reader)?;
                })*
                reader.tags(|_tag, _field| {
                    $($(if _tag == $tag && matches!(_field.version, $tagged_versions) {
                        value.$tagged = $crate::kafka::Field::read(_field)?;
                    })*)?
                    Ok(())
                })?;
                Ok(value)
            }

            fn write(&self, writer: &mut $crate::kafka::Writer) {
                $(if true $(&& matches!(writer.version, $versions))? {
                    $crate::kafka::Field::write(&self.$field, writer);
                })*
                writer.tags(&[$($(
                    {
                        let unset: $tagged_kind = structs!(@default $($unset)?);
                        (matches!(writer.version, $tagged_versions) && self.$tagged != unset)
                            .then(|| writer.tagged($tag, &self.$tagged))
                    },
                )*)?]);
            }
        }
    )*};
    (@default) => { Default::default() };
    (@default $default:expr) => { $default };
}
