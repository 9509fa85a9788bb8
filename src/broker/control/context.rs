//! What the parts of the control plane share.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use millrace_wire::BrokerId;
use millrace_wire::controller::ToController;

use super::types::{Message, Output};
use crate::broker::link::ToShards;
use crate::quorum::Quorum;

/// How long until an unanswered message to the controller is sent again.
pub const RESEND: Duration = Duration::from_millis(200);

pub struct Context {
    pub broker: BrokerId,
    pub quorum: Quorum,
    /// The time of the latest input.
    pub now: Instant,
    pub random: fastrand::Rng,
    /// The sender of the latest commands.
    pub controller: Option<BrokerId>,
    /// Set when the quorum turns a write away at once, which would otherwise be retried in a tight loop.
    pub writes_paused_until: Option<Instant>,
    /// Messages to deliver, with their senders. This broker's messages to itself pass through here too.
    pub inbound: VecDeque<(BrokerId, Message)>,
    pub outputs: VecDeque<Output>,
}

impl Context {
    pub fn can_write(&self) -> bool {
        self.quorum.session().is_some() && self.writes_paused_until.is_none()
    }

    pub fn send(&mut self, to: BrokerId, message: Message) {
        if to == self.broker {
            self.inbound.push_back((to, message));
        } else {
            self.outputs.push_back(Output::Send { to, message });
        }
    }

    pub fn tell_controller(&mut self, message: impl Into<ToController>) {
        if let Some(controller) = self.controller {
            self.send(controller, Message::ToController(message.into()));
        }
    }

    pub fn tell_shards(&mut self, message: ToShards) {
        self.outputs.push_back(Output::ToShards(message));
    }
}
