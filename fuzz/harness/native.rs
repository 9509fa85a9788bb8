//! Greetings and frames of Millrace's own protocols: clients', peers', the controller's and the quorum's.

use std::fmt::Debug;

use millrace_wire::client::{Request, Response};
use millrace_wire::controller::{ControlMessage, FromController, ToController};
use millrace_wire::frame::{self, Greeting, HEADER_BYTES, Header, Limits, Port};
use millrace_wire::peer::{Handshake, ToFollower, ToLeader};
use millrace_wire::quorum::{Command, OnDisk, QuorumMessage};
use millrace_wire::{DecodeError, Message};

use super::Target;

pub const TARGET: Target = Target { seeds, check };

const LIMITS: Limits = Limits { body_bytes: 1 << 20, payload_bytes: 1 << 20 };
const CHECKSUM_AT: usize = HEADER_BYTES - 4;

fn frames(messages: Vec<impl Message>) -> Vec<Vec<u8>> {
    messages.iter().map(|message| frame::encode(1, message, 0).into()).collect()
}

fn seeds() -> Vec<Vec<u8>> {
    [
        vec![Greeting::encode(Port::Client, Some(1)).into(), Greeting::encode(Port::Peer, None).into()],
        frames(Request::samples()),
        frames(Response::samples()),
        frames(Handshake::samples()),
        frames(ToLeader::samples()),
        frames(ToFollower::samples()),
        frames(ToController::samples()),
        frames(FromController::samples()),
        frames(QuorumMessage::samples()),
        frames(Command::samples()),
        frames(OnDisk::samples()),
    ]
    .concat()
}

fn check(input: &[u8]) -> bool {
    let greets = |port| input.first_chunk().is_some_and(|bytes| Greeting::decode(port, bytes).is_ok());
    let Some((raw, body)) = input.split_first_chunk::<HEADER_BYTES>() else {
        return greets(Port::Client) || greets(Port::Peer);
    };
    let mut raw = *raw;
    let sum = crc32fast::hash(&[&raw[..CHECKSUM_AT], body].concat());
    raw[CHECKSUM_AT..].copy_from_slice(&sum.to_le_bytes());
    let Ok(header) = Header::decode(&raw, LIMITS) else { return false };
    assert!(header.body_bytes <= LIMITS.body_bytes && header.payload_bytes <= LIMITS.payload_bytes);
    header.verify(body).unwrap();
    let families = [
        reads_back::<Request>,
        reads_back::<Response>,
        reads_back::<Handshake>,
        reads_back::<ToLeader>,
        reads_back::<ToFollower>,
        reads_back::<ControlMessage>,
        reads_back::<Command>,
        reads_back::<OnDisk>,
    ];
    families.iter().filter(|reads_back| reads_back(header.kind, body)).count() > 0
}

fn reads_back<M: Message + PartialEq + Debug>(kind: u16, body: &[u8]) -> bool {
    let message = match M::decode(kind, body) {
        Ok(message) => message,
        Err(DecodeError::UnknownKind(_)) => return false,
        Err(error) => {
            assert!(!error.to_string().contains('\n'), "a refusal is one line of a log");
            return false;
        }
    };
    assert_eq!(message.kind(), kind);
    assert_eq!(M::decode(kind, &frame::encode(0, &message, 0)[HEADER_BYTES..]).unwrap(), message);
    true
}
