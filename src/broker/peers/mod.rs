//! The peer port: the handshake of every connection between brokers, and the control links.

mod handshake;
mod links;
mod lobby;
#[cfg(test)]
mod tests;
mod trust;

pub use handshake::{Connection, HandshakeError, Local, dial};
pub use links::{Links, PeerEvent};
pub use trust::Trust;
