//! The greeting that opens a connection, and the frames that follow it. All integers are little-endian.

use std::cell::RefCell;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use flatbuffers::FlatBufferBuilder;

use crate::Message;

pub const GREETING_BYTES: usize = 12;
pub const HEADER_BYTES: usize = 24;
/// The header's checksum covers the bytes before this position, then the body.
const CHECKSUM_AT: usize = 20;

const OLDEST_VERSION: u16 = 1;
const NEWEST_VERSION: u16 = 1;
const NO_SHARD: u16 = u16::MAX;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("the other side does not speak Millrace's protocol: it began with {0:02x?}")]
    BadMagic([u8; 4]),
    #[error("a client port and a peer port were mixed up")]
    WrongPort,
    #[error("the other side speaks protocol versions {0} to {1}, and this one {OLDEST_VERSION} to {NEWEST_VERSION}")]
    NoCommonVersion(u16, u16),
    #[error("a frame's {part} of {bytes} bytes exceeds the limit of {limit}")]
    TooLarge { part: &'static str, bytes: usize, limit: usize },
    #[error("a frame failed its checksum")]
    BadChecksum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Client,
    Peer,
}

impl Port {
    /// No Kafka frame starts with a byte above 0x7f, which would make its length negative.
    const fn magic(self) -> [u8; 4] {
        match self {
            Self::Client => *b"\x8dMRC",
            Self::Peer => *b"\x8dMRP",
        }
    }
}

/// The first bytes in each direction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    /// The newest protocol version that both sides speak.
    pub version: u16,
    /// The shard asked for, or the one that answers. None is any shard for a client, and the control link for a peer.
    pub shard: Option<u16>,
}

impl Greeting {
    pub fn encode(port: Port, shard: Option<u16>) -> [u8; GREETING_BYTES] {
        let mut bytes = [0; GREETING_BYTES];
        let mut rest = &mut bytes[..];
        rest.put_slice(&port.magic());
        rest.put_u16_le(OLDEST_VERSION);
        rest.put_u16_le(NEWEST_VERSION);
        rest.put_u16_le(shard.unwrap_or(NO_SHARD));
        bytes
    }

    pub fn decode(port: Port, bytes: &[u8; GREETING_BYTES]) -> Result<Self, FrameError> {
        let mut rest = &bytes[..];
        let magic = rest.get_u32().to_be_bytes();
        if magic != port.magic() {
            let ours = [Port::Client.magic(), Port::Peer.magic()].contains(&magic);
            return Err(if ours { FrameError::WrongPort } else { FrameError::BadMagic(magic) });
        }
        let (oldest, newest, shard) = (rest.get_u16_le(), rest.get_u16_le(), rest.get_u16_le());
        let version = newest.min(NEWEST_VERSION);
        if version < oldest.max(OLDEST_VERSION) {
            return Err(FrameError::NoCommonVersion(oldest, newest));
        }
        Ok(Self { version, shard: (shard != NO_SHARD).then_some(shard) })
    }
}

/// The most that a reader accepts in one frame.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub body_bytes: usize,
    pub payload_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub body_bytes: usize,
    pub payload_bytes: usize,
    pub request_id: u64,
    pub kind: u16,
    raw: [u8; HEADER_BYTES],
}

impl Header {
    /// Checks the lengths, so that they can size an allocation. The checksum waits for `verify`.
    pub fn decode(raw: &[u8; HEADER_BYTES], limits: Limits) -> Result<Self, FrameError> {
        let mut rest = &raw[..];
        let mut length = |part, limit| match rest.get_u32_le() as usize {
            bytes if bytes > limit => Err(FrameError::TooLarge { part, bytes, limit }),
            bytes => Ok(bytes),
        };
        let body_bytes = length("body", limits.body_bytes)?;
        let payload_bytes = length("payload", limits.payload_bytes)?;
        Ok(Self { body_bytes, payload_bytes, request_id: rest.get_u64_le(), kind: rest.get_u16_le(), raw: *raw })
    }

    /// The payload is not covered: each of its batches has a checksum of its own.
    pub fn verify(&self, body: &[u8]) -> Result<(), FrameError> {
        let (covered, stored) = self.raw.split_at(CHECKSUM_AT);
        if checksum(covered, body).to_le_bytes() == stored { Ok(()) } else { Err(FrameError::BadChecksum) }
    }
}

fn checksum(header: &[u8], body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(header);
    hasher.update(body);
    hasher.finalize()
}

/// A frame's header and body. The sender follows them with `payload_bytes` of record batches.
pub fn encode(request_id: u64, message: &impl Message, payload_bytes: usize) -> Bytes {
    /// A builder that grew beyond this is not worth keeping for the next frame.
    const KEPT_BYTES: usize = 256 << 10;
    thread_local!(static BUILDER: RefCell<FlatBufferBuilder<'static>> = RefCell::new(FlatBufferBuilder::new()));

    BUILDER.with_borrow_mut(|builder| {
        builder.reset();
        message.build(builder);
        let body = builder.finished_data();
        let mut frame = BytesMut::with_capacity(HEADER_BYTES + body.len());
        frame.put_u32_le(body.len() as u32);
        frame.put_u32_le(u32::try_from(payload_bytes).expect("senders bound their payloads"));
        frame.put_u64_le(request_id);
        frame.put_u16_le(message.kind());
        frame.put_u16_le(0);
        frame.put_u32_le(checksum(&frame, body));
        frame.put_slice(body);
        if frame.len() > KEPT_BYTES {
            *builder = FlatBufferBuilder::new();
        }
        frame.freeze()
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::{FetchPartition, FetchRequest, Request};
    use crate::{LeaderEpoch, Offset, PartitionId, TopicId};

    const LIMITS: Limits = Limits { body_bytes: 1 << 20, payload_bytes: 100 };

    fn request() -> Request {
        let partition = |index| FetchPartition {
            partition: PartitionId { topic: TopicId(7), index },
            leader_epoch: LeaderEpoch(3),
            offset: Offset(99),
            max_bytes: 5,
            last_epoch: LeaderEpoch(2),
        };
        let partitions = (0..20).map(partition).collect();
        FetchRequest { max_wait_ms: 1, min_bytes: 2, max_bytes: 3, partitions, read_committed: true }.into()
    }

    fn open(frame: &[u8]) -> Result<(Header, &[u8]), FrameError> {
        let (header, body) = frame.split_first_chunk().unwrap();
        let header = Header::decode(header, LIMITS)?;
        header.verify(body)?;
        Ok((header, body))
    }

    #[test]
    fn a_frame_reads_back() {
        let frame = encode(42, &request(), 100);
        let (header, body) = open(&frame).unwrap();
        assert_eq!((header.request_id, header.body_bytes, header.payload_bytes), (42, body.len(), 100));
        assert_eq!(Request::decode(header.kind, body).unwrap(), request());
    }

    #[test]
    fn any_flipped_byte_is_caught() {
        let frame = encode(42, &request(), 0);
        for position in 0..frame.len() {
            let mut damaged = frame.to_vec();
            damaged[position] ^= 0x10;
            assert!(open(&damaged).is_err(), "byte {position}");
        }
    }

    #[test]
    fn a_length_over_the_limit_is_refused_from_the_header_alone() {
        let error = open(&encode(1, &request(), 101)).unwrap_err();
        assert_eq!(error, FrameError::TooLarge { part: "payload", bytes: 101, limit: 100 });
    }

    #[test]
    fn damaged_bodies_decode_to_errors_without_a_panic() {
        let mut random = fastrand::Rng::with_seed(1);
        let frame = encode(1, &request(), 0);
        let refused = (0..5000).filter(|_| {
            let mut body = frame[HEADER_BYTES..].to_vec();
            for _ in 0..4 {
                let position = random.usize(..body.len());
                body[position] = random.u8(..);
            }
            Request::decode(request().kind(), &body).is_err()
        });
        assert!(refused.count() > 1000);
    }

    #[test]
    fn greetings_agree_on_a_version_or_say_why_not() {
        let mut bytes = Greeting::encode(Port::Client, Some(3));
        assert_eq!(Greeting::decode(Port::Peer, &bytes), Err(FrameError::WrongPort));
        bytes[6] = 9;
        assert_eq!(Greeting::decode(Port::Client, &bytes), Ok(Greeting { version: 1, shard: Some(3) }));
        bytes[4] = 2;
        assert_eq!(Greeting::decode(Port::Client, &bytes), Err(FrameError::NoCommonVersion(2, 9)));
        assert_eq!(Greeting::decode(Port::Client, b"GET / HTTP/1"), Err(FrameError::BadMagic(*b"GET ")));
    }
}
