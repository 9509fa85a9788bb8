//! Writes records into a batch.

use bytes::{BufMut, Bytes, BytesMut};

use super::header::{ATTRIBUTES_AT, LEADER_EPOCH_AT, MAGIC};
use super::{Compression, HEADER_BYTES, Origin, seal, set_transactional};
use crate::LeaderEpoch;

const MAX_VARINT_BYTES: usize = 5;
const MAX_VARLONG_BYTES: usize = 10;

/// Copies each record once, into the buffer that becomes the batch.
#[derive(Debug)]
pub struct BatchBuilder {
    buffer: BytesMut,
    record_count: i32,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchBuilder {
    pub fn new() -> Self {
        Self::with_buffer(BytesMut::new())
    }

    /// Builds in `buffer`, which is cleared first and grows if it must.
    pub fn with_buffer(mut buffer: BytesMut) -> Self {
        buffer.clear();
        buffer.put_bytes(0, HEADER_BYTES);
        Self { buffer, record_count: 0, base_timestamp: -1, max_timestamp: -1 }
    }

    /// The most that `push` can add to `size` for this record.
    pub fn record_bound(key: Option<&[u8]>, value: Option<&[u8]>, headers: &[(&str, Option<&[u8]>)]) -> usize {
        let field = |bytes: Option<&[u8]>| MAX_VARINT_BYTES + bytes.map_or(0, <[u8]>::len);
        let headers: usize = headers.iter().map(|(name, value)| field(Some(name.as_bytes())) + field(*value)).sum();
        1 + MAX_VARLONG_BYTES + 3 * MAX_VARINT_BYTES + field(key) + field(value) + headers
    }

    pub fn push(
        &mut self,
        timestamp: i64,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        headers: &[(&str, Option<&[u8]>)],
    ) {
        if self.record_count == 0 {
            (self.base_timestamp, self.max_timestamp) = (timestamp, timestamp);
        }
        self.max_timestamp = self.max_timestamp.max(timestamp);
        let (timestamp_delta, offset_delta) = (timestamp.wrapping_sub(self.base_timestamp), self.record_count.into());
        let header_bytes = headers.iter().map(|(name, value)| field_bytes(Some(name.as_bytes())) + field_bytes(*value));
        let length = (1 + varint_bytes(timestamp_delta) + varint_bytes(offset_delta))
            + (field_bytes(key) + field_bytes(value))
            + (varint_bytes(headers.len() as i64) + header_bytes.sum::<usize>());

        self.buffer.reserve(varint_bytes(length as i64) + length);
        self.put_varint(length as i64);
        self.buffer.put_u8(0);
        self.put_varint(timestamp_delta);
        self.put_varint(offset_delta);
        self.put_field(key);
        self.put_field(value);
        self.put_varint(headers.len() as i64);
        for (name, value) in headers {
            self.put_field(Some(name.as_bytes()));
            self.put_field(*value);
        }
        self.record_count += 1;
    }

    pub fn set_transactional(&mut self) {
        set_transactional(self.header());
    }

    /// `finish` keeps only its attributes.
    pub(super) fn header(&mut self) -> &mut [u8] {
        &mut self.buffer[..HEADER_BYTES]
    }

    pub fn record_count(&self) -> i32 {
        self.record_count
    }

    /// Of the batch so far, before compression.
    pub fn size(&self) -> usize {
        self.buffer.len()
    }

    /// The batch, with base offset 0 and no leader epoch. Records that do not shrink are left uncompressed.
    pub fn finish(self, compression: Compression, origin: Origin) -> BytesMut {
        let (header, records) = self.buffer.split_at(HEADER_BYTES);
        let flags = u16::from(header[ATTRIBUTES_AT + 1]);
        let compressed = (compression != Compression::None).then(|| compression.deflate(header, records));
        let (mut batch, compression) = match compressed.filter(|compressed| compressed.len() <= self.buffer.len()) {
            Some(compressed) => (BytesMut::from(Bytes::from(compressed)), compression),
            None => (self.buffer, Compression::None),
        };
        let length = i32::try_from(batch.len() - LEADER_EPOCH_AT).expect("callers bound their batches");
        let mut header = &mut batch[..];
        header.put_i64(0);
        header.put_i32(length);
        header.put_i32(LeaderEpoch::NONE.0);
        header.put_u8(MAGIC);
        header.put_u32(0);
        header.put_u16(flags | compression as u16);
        header.put_i32(self.record_count - 1);
        header.put_i64(self.base_timestamp);
        header.put_i64(self.max_timestamp);
        (&mut batch[HEADER_BYTES - size_of::<i32>()..]).put_i32(self.record_count);
        seal(&mut batch, origin);
        batch
    }

    fn put_varint(&mut self, value: i64) {
        let mut rest = zigzag(value);
        while rest >= 0x80 {
            self.buffer.put_u8(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.buffer.put_u8(rest as u8);
    }

    fn put_field(&mut self, bytes: Option<&[u8]>) {
        self.put_varint(bytes.map_or(-1, |bytes| bytes.len() as i64));
        self.buffer.put_slice(bytes.unwrap_or_default());
    }
}

fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

fn varint_bytes(value: i64) -> usize {
    (zigzag(value) | 1).ilog2() as usize / 7 + 1
}

fn field_bytes(bytes: Option<&[u8]>) -> usize {
    bytes.map_or(1, |bytes| varint_bytes(bytes.len() as i64) + bytes.len())
}
