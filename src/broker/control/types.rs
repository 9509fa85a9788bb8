//! What goes into a [`ControlPlane`](super::ControlPlane) and what comes out.

pub use millrace_wire::controller::ControlMessage as Message;
use millrace_wire::{BrokerId, ClusterId, DirectoryId, Endpoint, PartitionId};

use crate::broker::link::{ControlResult, ToShards};
use crate::quorum::Store;

/// What a broker found out about itself at start-up.
#[derive(Clone, Debug)]
pub struct Identity {
    /// A directory other than the one last admitted makes every replica of this broker lossy.
    pub directory: DirectoryId,
    pub shards: u16,
    /// Replicas that may lack records which they once stored.
    pub lossy: Vec<PartitionId>,
}

/// To be carried out in order.
#[derive(Clone, Debug)]
pub enum Output {
    /// Never to this broker itself. It may be lost.
    Send {
        to: BrokerId,
        message: Message,
    },
    /// On a connection of its own, to a process that this broker's link does not lead to. It may be lost.
    SendOnce {
        to: BrokerId,
        endpoint: Endpoint,
        message: Message,
    },
    /// Dial this broker afresh, once, and report the outcome with `handle_link`.
    Probe(BrokerId),
    /// Dial this address once, and report whichever broker answers with `handle_link`.
    Discover(Endpoint),
    /// Make it durable, then call `handle_stored`.
    Store(Store),
    ToShards(ToShards),
    /// The one answer to the request with this token.
    Reply(u64, ControlResult),
    /// The broker belongs to this cluster. Comes once, before it registers.
    Joined(ClusterId),
    /// The partition states have taken account of `Identity::lossy`, so its marks can be cleared. Comes once.
    LossesNoted,
    /// The broker must stop, for this reason.
    Fatal(String),
}
