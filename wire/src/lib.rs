//! Everything that crosses a Millrace socket: framing, messages, record batches, ids and error codes. No I/O.

#[macro_use]
mod codec;
#[macro_use]
mod sample;

pub mod access;
pub mod admin;
pub mod batch;
pub mod client;
pub mod common;
pub mod controller;
mod error_code;
pub mod frame;
#[rustfmt::skip]
mod generated;
pub mod group;
mod ids;
#[macro_use]
pub mod kafka;

// After `kafka`, whose macro it uses.
pub mod consumer_protocol;
pub mod login;
pub mod peer;
pub mod pem;
pub mod properties;
pub mod quorum;
pub mod sasl;
pub mod scram;
pub mod secret;
pub mod settings;
pub mod size;
pub mod txn;
pub mod x509;

pub use codec::{DecodeError, Message};
pub use common::{Endpoint, NewTopic, PartitionId, PartitionState, Placement, Setting, TopicState};
pub use error_code::{ErrorCode, Refusal};
pub use ids::*;
