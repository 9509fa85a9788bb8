//! The quorum and the controller: one history, one leader per term, one controller per epoch, and honest leases.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use millrace::broker::control::Message;
use millrace::broker::link::{ControlReply, ControlResult};
use millrace::controller::nodes;
use millrace::quorum::{Quorum, Tree};
use millrace_wire::controller::FromController;
use millrace_wire::quorum::QuorumMessage;
use millrace_wire::{BrokerEpoch, ControllerEpoch, ProducerId, Revision};

use crate::sim::events::Life;
use crate::sim::machine::Machine;

/// A mirror that is further behind than this many revisions is compared once it has caught up.
const TREES_KEPT: usize = 64;

#[derive(Default)]
pub struct Mirrors {
    trees: BTreeMap<Revision, Tree>,
    reached: BTreeMap<Life, Revision>,
    pub leaders: BTreeMap<u64, Life>,
    pub controllers: BTreeMap<ControllerEpoch, Life>,
    /// Registrations that the quorum ended while their brokers still relied on them.
    pub timed_out: BTreeSet<BrokerEpoch>,
    producer_ids: BTreeSet<ProducerId>,
}

impl Mirrors {
    pub fn has_timed_out(&self, registration: BrokerEpoch) -> bool {
        self.timed_out.contains(&registration)
    }

    pub fn observe_sent(&mut self, life: Life, message: &Message) {
        match message {
            Message::Quorum(QuorumMessage::Confirm(confirm)) => {
                let first = *self.leaders.entry(confirm.term).or_insert(life);
                assert_eq!(first, life, "the quorum has had two leaders in term {}", confirm.term);
            }
            Message::FromController(FromController::Commands(commands)) => {
                let first = *self.controllers.entry(commands.controller_epoch).or_insert(life);
                assert_eq!(first, life, "there have been two controllers in epoch {}", commands.controller_epoch);
            }
            _ => {}
        }
    }

    pub fn observe_reply(&mut self, result: &ControlResult) {
        if let Ok(ControlReply::ProducerId(id)) = result {
            assert!(self.producer_ids.insert(*id), "the producer id {id} was handed out twice");
        }
    }

    pub fn observe_mirror(&mut self, life: Life, machines: &[Machine], now: Instant) {
        let quorum = machines[life.broker].process.as_ref().expect("the broker is running").plane.quorum();
        let (tree, revision) = (quorum.tree(), quorum.tree().revision());
        let before = self.reached.insert(life, revision).unwrap_or_default();
        assert!(before <= revision, "the mirror of {life:?} went back from revision {before} to {revision}");
        if before == revision || quorum.cluster_id().is_none() {
            return;
        }
        if self.trees.last_key_value().is_some_and(|(newest, _)| *newest < revision) {
            machines.iter().for_each(|machine| self.check_lease(machine, quorum, now));
        }
        let first = self.trees.entry(revision).or_insert_with(|| tree.clone());
        assert!(first == tree, "the mirror of {life:?} differs from another at revision {revision}");
        if self.trees.len() > TREES_KEPT {
            self.trees.pop_first();
        }
    }

    /// `newest` is the first to have reached its revision.
    fn check_lease(&mut self, machine: &Machine, newest: &Quorum, now: Instant) {
        let (Some(process), Some((_, before))) = (&machine.process, self.trees.last_key_value()) else { return };
        let (own, id) = (process.plane.quorum(), machine.config.broker_id);
        let path = nodes::child(nodes::BROKER_IDS, id);
        if let Some(lease) = own.lease_until()
            && let Some(registration) = before.get(&path).filter(|node| node.owner == own.session())
            && newest.tree().get(&path).is_none()
            // A session that another has replaced did not time out.
            && !newest.status().brokers.iter().any(|it| it.broker == id && it.live)
        {
            let left = lease - machine.clock.read(now);
            assert!(left.is_zero(), "the session of broker {id} timed out with {left:?} of its lease left");
            self.timed_out.insert(BrokerEpoch(registration.created.0));
        }
    }
}
