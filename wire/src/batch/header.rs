//! The fixed start of a batch.

use bytes::{Buf, BufMut};

use super::{BatchError, Compression};
use crate::{LeaderEpoch, Offset, ProducerEpoch, ProducerId};

pub const HEADER_BYTES: usize = 61;

pub(super) const MAGIC: u8 = 2;
const LENGTH_AT: usize = 8;
/// The length field counts the bytes from here on.
pub(super) const LEADER_EPOCH_AT: usize = 12;
const CHECKSUM_AT: usize = 17;
/// The checksum covers the bytes from here on, so stamping leaves it valid.
pub(super) const ATTRIBUTES_AT: usize = 21;
const MAX_TIMESTAMP_AT: usize = 35;
const ORIGIN_AT: usize = 43;
const RECORD_COUNT_AT: usize = 57;

const CODEC: u16 = 0x07;
const LOG_APPEND_TIME: u16 = 0x08;
const TRANSACTIONAL: u16 = 0x10;
const CONTROL: u16 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// Of the whole batch, this header included.
    pub size: usize,
    pub leader_epoch: LeaderEpoch,
    pub checksum: u32,
    pub attributes: u16,
    pub last_offset_delta: i32,
    /// Milliseconds since 1970, as are all timestamps.
    pub base_timestamp: i64,
    pub max_timestamp: i64,
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    pub base_sequence: i32,
    pub record_count: i32,
}

impl BatchHeader {
    /// Reads the first `HEADER_BYTES`. The rest of the batch need not be there, so `size` is still unchecked input.
    pub fn parse(bytes: &[u8]) -> Result<Self, BatchError> {
        let short = BatchError::Truncated { needed: HEADER_BYTES, present: bytes.len() };
        let mut rest = bytes.get(..HEADER_BYTES).ok_or(short)?;
        let (base_offset, length, leader_epoch, magic) =
            (rest.get_i64(), rest.get_i32(), rest.get_i32(), rest.get_u8());
        if magic != MAGIC {
            return Err(BatchError::BadMagic(magic));
        }
        if length < (HEADER_BYTES - LEADER_EPOCH_AT) as i32 {
            return Err(BatchError::BadLength(length));
        }
        let header = Self {
            base_offset: Offset(base_offset),
            size: LEADER_EPOCH_AT + length as usize,
            leader_epoch: LeaderEpoch(leader_epoch),
            checksum: rest.get_u32(),
            attributes: rest.get_u16(),
            last_offset_delta: rest.get_i32(),
            base_timestamp: rest.get_i64(),
            max_timestamp: rest.get_i64(),
            producer_id: ProducerId(rest.get_i64()),
            producer_epoch: ProducerEpoch(rest.get_i16()),
            base_sequence: rest.get_i32(),
            record_count: rest.get_i32(),
        };
        if header.last_offset_delta < 0 || header.record_count < 0 {
            return Err(BatchError::Invalid("its last offset or record count is negative"));
        }
        Ok(header)
    }

    /// As `parse`, and `bytes` must hold the whole batch.
    pub fn parse_whole(bytes: &[u8]) -> Result<Self, BatchError> {
        match Self::parse(bytes)? {
            Self { size, .. } if size > bytes.len() => {
                Err(BatchError::Truncated { needed: size, present: bytes.len() })
            }
            header => Ok(header),
        }
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + i64::from(self.last_offset_delta)
    }

    pub fn next_offset(&self) -> Offset {
        self.last_offset().next()
    }

    pub fn last_sequence(&self) -> i32 {
        sequence_after(self.base_sequence, self.last_offset_delta)
    }

    pub fn compression(&self) -> Result<Compression, BatchError> {
        Compression::from_codec((self.attributes & CODEC) as u8)
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.attributes & CONTROL != 0
    }

    pub fn has_log_append_time(&self) -> bool {
        self.attributes & LOG_APPEND_TIME != 0
    }

    pub(super) fn has_broker_attributes(&self) -> bool {
        self.attributes & !(CODEC | TRANSACTIONAL) != 0
    }
}

/// The sequence number `records` later. After `i32::MAX` comes 0.
pub fn sequence_after(sequence: i32, records: i32) -> i32 {
    sequence.wrapping_add(records) & i32::MAX
}

/// Who wrote a batch, and where it stands among that producer's records for the partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    pub base_sequence: i32,
}

impl Origin {
    /// Of a producer that is not idempotent.
    pub const NONE: Self = Self { producer_id: ProducerId::NONE, producer_epoch: ProducerEpoch(-1), base_sequence: -1 };
}

fn checksum(batch: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(&batch[ATTRIBUTES_AT..])
}

/// Checks the header and CRC-32C of the batch that `bytes` starts with. More may follow it.
pub fn verify(bytes: &[u8]) -> Result<BatchHeader, BatchError> {
    let header = BatchHeader::parse_whole(bytes)?;
    if checksum(&bytes[..header.size]) == header.checksum { Ok(header) } else { Err(BatchError::BadChecksum) }
}

/// Sets what the leader decides, in a batch whose header has been parsed.
pub fn stamp(batch: &mut [u8], base_offset: Offset, leader_epoch: LeaderEpoch) {
    (&mut batch[..]).put_i64(base_offset.0);
    (&mut batch[LEADER_EPOCH_AT..]).put_i32(leader_epoch.0);
}

/// Sets the origin of exactly one batch, and its checksum to match.
pub fn seal(batch: &mut [u8], origin: Origin) {
    let mut fields = &mut batch[ORIGIN_AT..];
    fields.put_i64(origin.producer_id.0);
    fields.put_i16(origin.producer_epoch.0);
    fields.put_i32(origin.base_sequence);
    put_checksum(batch);
}

/// Makes a batch part of its producer's transaction. `seal` must follow.
pub fn set_transactional(batch: &mut [u8]) {
    batch[ATTRIBUTES_AT + 1] |= TRANSACTIONAL as u8;
}

/// Makes exactly one batch of a committed transaction an ordinary one, which needs no marker.
pub fn clear_transactional(batch: &mut [u8]) {
    batch[ATTRIBUTES_AT + 1] &= !TRANSACTIONAL as u8;
    put_checksum(batch);
}

pub(super) fn set_control(batch: &mut [u8]) {
    batch[ATTRIBUTES_AT + 1] |= (TRANSACTIONAL | CONTROL) as u8;
}

/// Gives every record of exactly one batch the leader's time, in place of its own.
pub fn stamp_append_time(batch: &mut [u8], millis: i64) {
    batch[ATTRIBUTES_AT + 1] |= LOG_APPEND_TIME as u8;
    set_max_timestamp(batch, millis);
}

/// Makes the header of exactly one batch agree with the new records that follow it.
pub(super) fn refill(batch: &mut [u8], compression: Compression, record_count: i32, max_timestamp: i64) {
    let length = i32::try_from(batch.len() - LEADER_EPOCH_AT).expect("callers bound their batches");
    (&mut batch[LENGTH_AT..]).put_i32(length);
    batch[ATTRIBUTES_AT + 1] = batch[ATTRIBUTES_AT + 1] & !CODEC as u8 | compression as u8;
    (&mut batch[RECORD_COUNT_AT..]).put_i32(record_count);
    set_max_timestamp(batch, max_timestamp);
}

pub(super) fn set_max_timestamp(batch: &mut [u8], millis: i64) {
    (&mut batch[MAX_TIMESTAMP_AT..]).put_i64(millis);
    put_checksum(batch);
}

fn put_checksum(batch: &mut [u8]) {
    let checksum = checksum(batch);
    (&mut batch[CHECKSUM_AT..]).put_u32(checksum);
}
