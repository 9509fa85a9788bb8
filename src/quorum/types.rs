//! What goes into a [`Quorum`](super::Quorum) and what comes out.

use std::time::Duration;

use millrace_wire::quorum::{QuorumMessage, SessionId, StoredRecord};
use millrace_wire::{BrokerId, ClusterId, DirectoryId, Endpoint, Incarnation, Revision};

use super::tree::{Change, OpError};

#[derive(Clone, Debug)]
pub struct Settings {
    pub broker: BrokerId,
    pub incarnation: Incarnation,
    pub directory: DirectoryId,
    /// What the data directory says, or `ClusterId::NONE`. A broker that has had a cluster never founds another.
    pub cluster_id: ClusterId,
    /// Where this broker takes peer connections.
    pub endpoint: Endpoint,
    /// Those that found the cluster. Once there is one, they are only addresses to ask for its leader.
    pub voters: Vec<(BrokerId, Endpoint)>,
    /// More such addresses.
    pub bootstrap: Vec<Endpoint>,
    pub session_timeout: Duration,
    /// A snapshot replaces the log after this many entries, or sooner if they are large.
    pub snapshot_entries: u64,
}

impl Settings {
    pub const SNAPSHOT_ENTRIES: u64 = 4096;
}

/// Names one call of `write` or `read_barrier`. Later calls have larger ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// A handshake with the peer completed, whoever dialled.
    Up { incarnation: Incarnation, endpoint: Endpoint },
    /// A connection broke or a dial failed. Messages may have been lost.
    Reset,
    /// A probe found that the peer is not at its address: nothing listens there, or another broker does.
    Refused,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum WriteError {
    /// Nothing was changed. `op` is the position of the first operation that failed.
    #[error("operation {op} failed: {error}")]
    Failed { op: usize, error: OpError },
    /// There was no session, or it ended first. In that case the write may have been applied, but cannot be any more.
    #[error("the quorum session has ended")]
    SessionEnded,
    /// Nothing was sent.
    #[error("the write is too large, or too many are waiting for the quorum")]
    Overloaded,
}

/// Rises with each [`Store`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct StoreId(pub u64);

/// To be made durable, whole and in order, and then reported with `handle_stored(id)`.
#[derive(Clone, Debug)]
pub struct Store {
    pub id: StoreId,
    pub record: StoredRecord,
}

/// The mirror may already be ahead of an output by the time it is polled.
#[derive(Clone, Debug)]
pub enum Output {
    /// Never to this broker itself. It may be lost.
    Send {
        to: BrokerId,
        message: QuorumMessage,
    },
    /// Dial this broker afresh, once, and report the outcome as a [`LinkEvent`].
    Probe(BrokerId),
    /// Dial this address once, and report whichever broker answers with [`LinkEvent::Up`].
    Discover(Endpoint),
    Store(Store),
    /// The mirror holds everything that was written before the session opened.
    SessionOpened(SessionId),
    /// The session and its ephemeral nodes are gone. Unless it was closed, another is being opened.
    SessionExpired,
    /// The changes of one revision. They come before its `Written`.
    Changed(Vec<Change>),
    /// The mirror was replaced by a snapshot, so anything may have changed.
    Reloaded,
    Written {
        request: RequestId,
        result: Result<Revision, WriteError>,
    },
    /// The mirror holds everything that had committed when `read_barrier` was called.
    Synced {
        request: RequestId,
    },
}
