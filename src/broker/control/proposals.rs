//! The ISR proposals of this broker's leaders, repeated until their fate is known.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use millrace_wire::PartitionId;
use millrace_wire::controller::AlterIsr;
use millrace_wire::peer::IsrProposal;

use super::context::{Context, RESEND};
use crate::broker::link::ToShards;
use crate::broker::metadata::Metadata;

#[derive(Default)]
pub struct Proposals {
    open: BTreeMap<PartitionId, IsrProposal>,
    resend_at: Option<Instant>,
}

impl Proposals {
    pub fn propose(&mut self, proposals: Vec<IsrProposal>, context: &mut Context) {
        self.open.extend(proposals.iter().map(|proposal| (proposal.partition, proposal.clone())));
        self.resend_at.get_or_insert(context.now + RESEND);
        context.tell_controller(AlterIsr { proposals });
    }

    pub fn handle_refused(&mut self, proposals: Vec<IsrProposal>, context: &mut Context) {
        for proposal in proposals {
            if self.open.get(&proposal.partition) == Some(&proposal) {
                self.open.remove(&proposal.partition);
                context.tell_shards(ToShards::IsrRefused(Arc::new(proposal)));
            }
        }
    }

    pub fn resend_now(&mut self, now: Instant) {
        self.resend_at = Some(now);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.resend_at
    }

    pub fn step(&mut self, metadata: &Metadata, context: &mut Context) {
        if self.resend_at.take_if(|at| *at <= context.now).is_none() {
            return;
        }
        // A state reaches the metadata only after it was handed to the shards, which settles their proposal.
        self.open
            .retain(|&id, open| metadata.partition(id).is_some_and(|it| it.partition_epoch <= open.partition_epoch));
        if !self.open.is_empty() {
            self.resend_at = Some(context.now + RESEND);
            context.tell_controller(AlterIsr { proposals: self.open.values().cloned().collect() });
        }
    }
}
