//! Values that must reach no log.

use std::fmt;

use bytes::Bytes;
use flatbuffers::FlatBufferBuilder;

use crate::sample::Sample;
use crate::{DecodeError, codec, kafka};

/// What is shown in place of a secret.
pub const HIDDEN: &str = "[hidden]";

/// Has no `Display`, and `Debug` leaves it out.
#[derive(Clone, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Secret<T = String>(pub T);

impl<T> fmt::Debug for Secret<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(HIDDEN)
    }
}

impl<T: Sample> Sample for Secret<T> {
    fn sample(count: &mut u8) -> Self {
        Self(Sample::sample(count))
    }
}

impl<T: codec::Field> codec::Field for Secret<T> {
    type Arg<'a> = T::Arg<'a>;
    type Read<'a> = T::Read<'a>;

    fn pack<'a>(&self, builder: &mut FlatBufferBuilder<'a>) -> Self::Arg<'a> {
        self.0.pack(builder)
    }

    fn unpack(read: Self::Read<'_>) -> Result<Self, DecodeError> {
        T::unpack(read).map(Self)
    }
}

impl kafka::Field for Secret<Bytes> {
    fn read(reader: &mut kafka::Reader) -> Result<Self, kafka::Malformed> {
        <Bytes as kafka::Field>::read(reader).map(Self)
    }

    fn write(&self, writer: &mut kafka::Writer) {
        kafka::Field::write(&self.0, writer);
    }
}

/// Takes as long wherever they differ.
pub fn same_secret(one: &[u8], other: &[u8]) -> bool {
    let differences = one.iter().zip(other).fold(0, |sum, (one, other)| std::hint::black_box(sum | (one ^ other)));
    one.len() == other.len() && differences == 0
}
