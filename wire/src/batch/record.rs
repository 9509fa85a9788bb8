//! Reads the records of a batch.

use bytes::Bytes;

use super::{BatchError, BatchHeader, HEADER_BYTES};
use crate::Offset;

pub(super) const MALFORMED: BatchError = BatchError::Invalid("a record is malformed or missing");

/// Its bytes are slices of the batch, and keep that whole allocation alive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub offset: Offset,
    /// Milliseconds since 1970.
    pub timestamp: i64,
    pub key: Option<Bytes>,
    pub value: Option<Bytes>,
    pub headers: Headers,
}

/// A record's headers, decoded only on demand.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(Bytes);

impl Headers {
    /// Names and values, in the order written. A name may repeat.
    pub fn iter(&self) -> impl Iterator<Item = (&str, Option<&[u8]>)> {
        let mut rest = &self.0[..];
        std::iter::from_fn(move || read_header(&mut rest))
    }
}

/// The records of one batch. It ends after the first error.
#[derive(Debug)]
pub struct Records {
    header: BatchHeader,
    records: Bytes,
    position: usize,
    remaining: i32,
}

impl Records {
    /// Decompresses the batch if need be. Checking its checksum is left to `verify`.
    pub fn new(batch: &Bytes) -> Result<Self, BatchError> {
        let header = BatchHeader::parse_whole(batch)?;
        let stored = batch.slice(HEADER_BYTES..header.size);
        let records = header.compression()?.inflate(&stored)?.map_or(stored, Bytes::from);
        Ok(Self { header, records, position: 0, remaining: header.record_count })
    }

    /// The records so far, as they are encoded.
    pub(super) fn read(&self) -> &[u8] {
        &self.records[..self.position]
    }
}

impl Iterator for Records {
    type Item = Result<Record, BatchError>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        if self.remaining == 0 {
            return None;
        }
        let mut rest = &self.records[self.position..];
        let Some(raw) = RawRecord::read(&mut rest) else {
            self.remaining = 0;
            return Some(Err(MALFORMED));
        };
        self.position = self.records.len() - rest.len();
        self.remaining -= 1;
        let share = |bytes| self.records.slice_ref(bytes);
        Some(Ok(Record {
            offset: self.header.base_offset + raw.offset_delta,
            timestamp: match self.header.has_log_append_time() {
                true => self.header.max_timestamp,
                false => self.header.base_timestamp.wrapping_add(raw.timestamp_delta),
            },
            key: raw.key.map(share),
            value: raw.value.map(share),
            headers: Headers(share(raw.headers)),
        }))
    }
}

pub(super) struct RawRecord<'a> {
    pub timestamp_delta: i64,
    pub offset_delta: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    headers: &'a [u8],
}

impl<'a> RawRecord<'a> {
    /// Takes one well-formed record off the front of `input`.
    #[inline]
    pub fn read(input: &mut &'a [u8]) -> Option<Self> {
        let rest = &mut read_field(input)??;
        let _attributes = rest.split_off_first()?;
        let (timestamp_delta, offset_delta) = (read_varlong(rest)?, read_varint(rest)?.into());
        let (key, value) = (read_field(rest)?, read_field(rest)?);
        let header_count = u32::try_from(read_varint(rest)?).ok()?;
        let headers = *rest;
        for _ in 0..header_count {
            read_header(rest)?;
        }
        rest.is_empty().then_some(Self { timestamp_delta, offset_delta, key, value, headers })
    }
}

fn read_header<'a>(input: &mut &'a [u8]) -> Option<(&'a str, Option<&'a [u8]>)> {
    Some((str::from_utf8(read_field(input)??).ok()?, read_field(input)?))
}

/// The inner None is a null field.
#[inline]
fn read_field<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match read_varint(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

#[inline]
fn read_varint(input: &mut &[u8]) -> Option<i32> {
    read_zigzag(input, i32::BITS)?.try_into().ok()
}

#[inline]
fn read_varlong(input: &mut &[u8]) -> Option<i64> {
    read_zigzag(input, i64::BITS)
}

#[inline]
fn read_zigzag(input: &mut &[u8], bits: u32) -> Option<i64> {
    let (mut value, mut shift) = (0u64, 0);
    while shift < bits {
        let byte = *input.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some((value >> 1) as i64 ^ -((value & 1) as i64));
        }
        shift += 7;
    }
    None
}
