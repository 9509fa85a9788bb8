//! Notices that another live process holds this broker's id.
//!
//! A dead process's registration goes within a session timeout of the quorum working. So one from another data
//! directory that is still there after several timeouts' worth of linearizable reads has a live owner.

use std::time::{Duration, Instant};

use millrace_wire::{DirectoryId, Revision};

use super::context::Context;
use super::types::Output;
use crate::controller::nodes::{self, BadNode, BrokerNode};
use crate::quorum::RequestId;

const READS_PER_TIMEOUT: u32 = 4;
const SIGHTINGS: u32 = 3 * READS_PER_TIMEOUT;

pub struct RivalWatch {
    directory: DirectoryId,
    pause: Duration,
    read_at: Option<Instant>,
    reading: Option<RequestId>,
    /// The rival's registration, and in how many reads it was seen.
    seen: (Revision, u32),
}

impl RivalWatch {
    pub fn new(directory: DirectoryId, session_timeout: Duration) -> Self {
        let pause = session_timeout / READS_PER_TIMEOUT;
        Self { directory, pause, read_at: None, reading: None, seen: Default::default() }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.read_at
    }

    pub fn step(&mut self, context: &mut Context) {
        if context.quorum.session().is_some() || self.reading.is_some() {
            self.read_at = None;
        } else if *self.read_at.get_or_insert(context.now + self.pause) <= context.now {
            (self.read_at, self.reading) = (None, Some(context.quorum.read_barrier()));
        }
    }

    pub fn handle_synced(&mut self, request: RequestId, context: &mut Context) -> Result<(), BadNode> {
        if self.reading.take_if(|reading| *reading == request).is_none() {
            return Ok(());
        }
        let (tree, path) = (context.quorum.tree(), nodes::child(nodes::BROKER_IDS, context.broker));
        let rival = nodes::read::<BrokerNode>(tree, &path)?.filter(|node| node.directory != self.directory);
        let (Some(rival), Some(stored)) = (rival, tree.get(&path)) else { return Ok(()) };
        self.seen = (stored.created, if self.seen.0 == stored.created { self.seen.1 + 1 } else { 1 });
        if self.seen.1 == SIGHTINGS {
            context.outputs.push_back(Output::Fatal(format!(
                "broker.id={} is in use by the running broker at {}: stop that one, or give this one another id",
                context.broker, rival.endpoint
            )));
        }
        Ok(())
    }
}
