//! What the log keeps of a transactional id, and the steps by which that changes.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::{ProducerEpoch, ProducerId};

/// Given to no producer, so that there is always an epoch left to end a transaction with.
pub(super) const FINAL_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX);
/// Of a topic's entry and of a partition's, in memory. Their records are smaller.
const TOPIC_BYTES: usize = 128;
const PARTITION_BYTES: usize = 8;

pub(super) type Producer = (ProducerId, ProducerEpoch);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Empty,
    Ongoing,
    /// Decided, and perhaps without some of its markers.
    Prepared {
        commit: bool,
    },
    Complete {
        commit: bool,
    },
}

/// In the order of Kafka's numbers for them, with its names.
pub(super) const PHASES: [(Phase, &str); 6] = [
    (Phase::Empty, "Empty"),
    (Phase::Ongoing, "Ongoing"),
    (Phase::Prepared { commit: true }, "PrepareCommit"),
    (Phase::Prepared { commit: false }, "PrepareAbort"),
    (Phase::Complete { commit: true }, "CompleteCommit"),
    (Phase::Complete { commit: false }, "CompleteAbort"),
];

/// Whether it is one of Kafka's names, of which two never show here.
pub fn is_state(name: &str) -> bool {
    PHASES.iter().any(|(_, known)| *known == name) || matches!(name, "PrepareEpochFence" | "Dead")
}

impl Phase {
    pub fn number(self) -> usize {
        PHASES.iter().position(|(phase, _)| *phase == self).expect("every phase is listed")
    }

    pub fn name(self) -> &'static str {
        PHASES[self.number()].1
    }
}

/// What becomes of the producer's epoch when its transaction is decided.
#[derive(Clone, Copy)]
pub(super) enum Epoch {
    Kept,
    /// The producer may ask for the new one. With the last epoch gone, it needs a new id.
    Bumped(Option<ProducerId>),
    Fenced,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct State {
    /// While prepared, what the markers carry.
    pub producer: Producer,
    /// What the same producer was called before its epoch last rose, until it uses the new one. It marks a repeat.
    pub predecessor: Option<Producer>,
    /// Takes over when the prepared transaction is complete.
    pub next_id: Option<ProducerId>,
    /// The epoch rose with the last decision.
    pub is_bumped: bool,
    pub phase: Phase,
    pub partitions: BTreeMap<String, BTreeSet<i32>>,
    pub timeout_ms: i32,
    pub started_at_ms: i64,
    pub updated_at_ms: i64,
}

impl State {
    pub fn empty(producer: Producer, predecessor: Option<Producer>, timeout_ms: i32, now_ms: i64) -> Self {
        Self {
            producer,
            predecessor,
            next_id: None,
            is_bumped: false,
            phase: Phase::Empty,
            partitions: BTreeMap::new(),
            timeout_ms,
            started_at_ms: -1,
            updated_at_ms: now_ms,
        }
    }

    /// Who may begin the next transaction, or go on with the open one.
    pub fn current(&self) -> Producer {
        self.next_id.map_or(self.producer, |id| (id, ProducerEpoch(0)))
    }

    /// Whether the next epoch is one that no producer may have.
    pub fn is_exhausted(&self) -> bool {
        self.producer.1.next() == FINAL_EPOCH
    }

    pub fn has(&self, topic: &str, index: i32) -> bool {
        self.phase == Phase::Ongoing && self.partitions.get(topic).is_some_and(|indexes| indexes.contains(&index))
    }

    pub fn with<'a>(&self, partitions: impl Iterator<Item = (&'a str, i32)>, now_ms: i64) -> Self {
        let started_at_ms = if self.phase == Phase::Ongoing { self.started_at_ms } else { now_ms };
        let mut next =
            Self { phase: Phase::Ongoing, predecessor: None, started_at_ms, updated_at_ms: now_ms, ..self.clone() };
        for (topic, index) in partitions {
            next.partitions.entry(topic.to_owned()).or_default().insert(index);
        }
        next
    }

    pub fn prepared(&self, commit: bool, epoch: Epoch, now_ms: i64) -> Self {
        let bumped = (self.producer.0, self.producer.1.next());
        let (producer, predecessor, next_id) = match epoch {
            Epoch::Kept => (self.producer, None, None),
            Epoch::Bumped(next_id) => (bumped, Some(self.producer), next_id),
            Epoch::Fenced => (bumped, None, None),
        };
        let (phase, is_bumped) = (Phase::Prepared { commit }, producer != self.producer);
        Self { producer, predecessor, next_id, is_bumped, phase, updated_at_ms: now_ms, ..self.clone() }
    }

    pub fn complete(&self, commit: bool, now_ms: i64) -> Self {
        let (phase, partitions) = (Phase::Complete { commit }, BTreeMap::new());
        Self { producer: self.current(), next_id: None, phase, partitions, updated_at_ms: now_ms, ..*self }
    }

    pub fn partition_bytes(&self) -> usize {
        self.partitions.iter().map(|(topic, all)| TOPIC_BYTES + topic.len() + all.len() * PARTITION_BYTES).sum()
    }
}
