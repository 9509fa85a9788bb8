//! Tells a process that another live one holds its broker id. Nothing else reaches it, as links lead to the holder.

use std::collections::BTreeMap;

use millrace_wire::controller::IdInUse;
use millrace_wire::{BrokerId, Endpoint};

use super::context::Context;
use super::types::{Message, Output};
use crate::controller::nodes::{self, BrokerNode};

#[derive(Default)]
pub struct Rivals {
    /// Where a process has claimed a registered id from another address. It may just be that broker, moved.
    claimants: BTreeMap<BrokerId, Endpoint>,
}

impl Rivals {
    /// A claimant is turned away only if the holder completes a handshake after it did.
    pub fn handle_link_up(&mut self, peer: BrokerId, endpoint: &Endpoint, context: &mut Context) {
        let registration = nodes::read(context.quorum.tree(), &nodes::child(nodes::BROKER_IDS, peer));
        let claimant = self.claimants.remove(&peer);
        let Ok(Some(BrokerNode { peer: holder, .. })) = registration else { return };
        if *endpoint != holder {
            self.claimants.insert(peer, endpoint.clone());
            context.outputs.extend(claimant.is_none().then_some(Output::Probe(peer)));
        } else if let Some(endpoint) = claimant.filter(|claimant| *claimant != holder) {
            tracing::warn!("turning away the broker at {endpoint}: broker.id={peer} is in use at {holder}");
            let message = Message::FromController(IdInUse { holder }.into());
            context.outputs.push_back(Output::SendOnce { to: peer, endpoint, message });
        }
    }
}

pub fn handle_id_in_use(IdInUse { holder }: IdInUse, context: &mut Context) {
    if context.quorum.session().is_none() {
        context.outputs.push_back(Output::Fatal(id_in_use(context.broker, &holder)));
    }
}

pub fn id_in_use(broker: BrokerId, holder: &Endpoint) -> String {
    format!(
        "broker.id={broker} is in use by the running broker at {holder}: stop that one, or give this one another id"
    )
}
