//! One member of a group.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_wire::Refusal;
use millrace_wire::group::GroupProtocol;
use millrace_wire::kafka::{self, MemberValue, SubscribedTopics};

use super::{Token, Turn};

/// The fixed part of a member, in its group's record and in memory.
const STORED_BYTES: usize = 24;
const MEMORY_BYTES: usize = 512;

pub(super) struct Member {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout_ms: i32,
    pub rebalance_timeout_ms: i32,
    /// Never empty. After a replay, only the group's own.
    pub protocols: Vec<GroupProtocol>,
    pub assignment: Bytes,
    /// The lowest has been in the group longest.
    pub seniority: u64,
    pub heard_at: Instant,
    /// Its join or its sync, as the group's phase says. A member that waits cannot heartbeat, and does not expire.
    pub waiting: Option<Token>,
    /// It has joined this generation, and has not asked for its assignment.
    pub owes_sync: bool,
}

pub(super) fn millis(count: i32) -> Duration {
    Duration::from_millis(count.max(0) as u64)
}

impl Member {
    pub fn restore(value: MemberValue, protocol: &str, seniority: u64, now: Instant) -> Self {
        Self {
            instance_id: value.instance_id,
            client_id: value.client_id,
            client_host: value.client_host,
            session_timeout_ms: value.session_timeout_ms,
            rebalance_timeout_ms: value.rebalance_timeout_ms,
            protocols: vec![GroupProtocol { name: protocol.to_owned(), subscription: value.subscription }],
            assignment: value.assignment,
            seniority,
            heard_at: now,
            waiting: None,
            owes_sync: false,
        }
    }

    pub fn value(&self, id: &str, protocol: &str) -> MemberValue {
        MemberValue {
            member_id: id.to_owned(),
            instance_id: self.instance_id.clone(),
            client_id: self.client_id.clone(),
            client_host: self.client_host.clone(),
            rebalance_timeout_ms: self.rebalance_timeout_ms,
            session_timeout_ms: self.session_timeout_ms,
            subscription: self.subscription(protocol).clone(),
            assignment: self.assignment.clone(),
        }
    }

    pub fn expires_at(&self) -> Option<Instant> {
        self.waiting.is_none().then(|| self.heard_at + millis(self.session_timeout_ms))
    }

    /// Its session runs again from now.
    pub fn stop_waiting(&mut self, now: Instant) -> Option<Token> {
        self.waiting.take().inspect(|_| self.heard_at = now)
    }

    pub fn refuse_wait(&mut self, refusal: &Refusal, turn: &mut Turn) {
        if let Some(token) = self.stop_waiting(turn.now.instant) {
            turn.outbox.answer_now(token, Err(refusal.clone()));
        }
    }

    pub fn supports(&self, protocol: &str) -> bool {
        self.protocols.iter().any(|known| known.name == protocol)
    }

    /// For the protocol that it prefers, if it lacks this one.
    pub fn subscription(&self, protocol: &str) -> &Bytes {
        &self.protocols.iter().find(|known| known.name == protocol).unwrap_or(&self.protocols[0]).subscription
    }

    /// None if its subscription is not a consumer's.
    pub fn topics(&self, protocol: &str) -> Option<BTreeSet<String>> {
        let SubscribedTopics { topics } = kafka::decode_versioned(self.subscription(protocol)).ok()?;
        Some(topics.into_iter().collect())
    }

    fn name_bytes(&self, id: &str) -> usize {
        id.len() + self.instance_id.as_ref().map_or(0, String::len) + self.client_id.len() + self.client_host.len()
    }

    /// The most that it takes in its group's record, without its assignment.
    pub fn stored_bytes(&self, id: &str) -> usize {
        let subscription = self.protocols.iter().map(|protocol| protocol.subscription.len()).max();
        STORED_BYTES + self.name_bytes(id) + subscription.unwrap_or(0)
    }

    /// Without its assignment.
    pub fn memory_bytes(&self, id: &str) -> usize {
        let protocol = |it: &GroupProtocol| size_of_val(it) + it.name.len() + it.subscription.len();
        MEMORY_BYTES + 2 * self.name_bytes(id) + self.protocols.iter().map(protocol).sum::<usize>()
    }
}
