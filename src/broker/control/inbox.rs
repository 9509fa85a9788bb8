//! The receiving end of the controller's commands.

use std::sync::Arc;

use millrace_wire::controller::{Commands, CommandsTaken, LogEnds, PlacedPartition};
use millrace_wire::peer::LogEnd;
use millrace_wire::{BrokerEpoch, BrokerId, ControllerEpoch, PartitionId, Placement};

use super::context::Context;
use super::types::Message;
use super::view::View;
use crate::broker::link::ToShards;
use crate::broker::metadata::Metadata;
use crate::controller::nodes::{self, BadNode};

#[derive(Debug, PartialEq, Eq)]
pub enum Receipt {
    NotTaken,
    Taken,
    /// Taken, and the first from its controller.
    NewController,
}

#[derive(Default)]
pub struct Inbox {
    view: View,
    /// The controller epoch and sequence of the last commands that were carried out.
    last: (ControllerEpoch, u64),
    /// Commands that outran the mirror's news of the registration that they are for.
    early: Option<(BrokerId, Commands)>,
    /// The token of the last query of log ends, and the commands that made it.
    query: (u64, ControllerEpoch, u64),
}

impl Inbox {
    pub fn metadata(&self) -> &Arc<Metadata> {
        self.view.current()
    }

    pub fn handle_commands(
        &mut self,
        from: BrokerId,
        commands: Commands,
        registered: Option<BrokerEpoch>,
        context: &mut Context,
    ) -> Result<Receipt, BadNode> {
        let Commands { controller_epoch, broker_epoch, sequence, .. } = commands;
        let tree = context.quorum.tree();
        if controller_epoch < self.last.0.max(nodes::controller_epoch(tree)?) {
            tracing::debug!(
                "refused commands from broker {from}, deposed as the controller of epoch {controller_epoch}"
            );
            return Ok(Receipt::NotTaken);
        }
        if Some(broker_epoch) != registered {
            if broker_epoch.0 > tree.revision().0 {
                self.early = Some((from, commands));
            }
            return Ok(Receipt::NotTaken);
        }
        context.controller = Some(from);
        context.tell_controller(CommandsTaken { controller_epoch, sequence });
        if (controller_epoch, sequence) <= self.last {
            return Ok(Receipt::NotTaken);
        }
        let (previous_epoch, _) = std::mem::replace(&mut self.last, (controller_epoch, sequence));
        self.carry_out(from, commands, context);
        Ok(if previous_epoch == controller_epoch { Receipt::Taken } else { Receipt::NewController })
    }

    /// Delivers early commands again, once the mirror can tell whether they are for this process.
    pub fn step(&mut self, context: &mut Context) {
        let revision = context.quorum.tree().revision();
        if let Some((from, commands)) = self.early.take_if(|(_, commands)| commands.broker_epoch.0 <= revision.0) {
            context.inbound.push_back((from, Message::FromController(commands.into())));
        }
    }

    pub fn handle_log_ends(&self, token: u64, ends: Vec<LogEnd>, context: &mut Context) {
        let (latest, controller_epoch, sequence) = self.query;
        if token == latest && !ends.is_empty() {
            context.tell_controller(LogEnds { controller_epoch, sequence, ends });
        }
    }

    fn carry_out(&mut self, from: BrokerId, commands: Commands, context: &mut Context) {
        if !commands.stop_replica.is_empty() {
            context.tell_shards(ToShards::Delete(pairs(commands.stop_replica)));
        }
        if !commands.leader_and_isr.is_empty() {
            context.tell_shards(ToShards::LeaderAndIsr(Arc::new(commands.leader_and_isr)));
        }
        let cluster_id = context.quorum.cluster_id().unwrap_or_default();
        context.tell_shards(ToShards::Metadata(self.view.update(cluster_id, from, commands.update_metadata)));
        if !commands.query_log_ends.is_empty() {
            let token = self.query.0 + 1;
            self.query = (token, commands.controller_epoch, commands.sequence);
            context.tell_shards(ToShards::QueryLogEnds { token, partitions: pairs(commands.query_log_ends) });
        }
    }
}

fn pairs(partitions: Vec<PlacedPartition>) -> Arc<Vec<(PartitionId, Placement)>> {
    Arc::new(partitions.into_iter().map(|placed| (placed.partition, placed.placement)).collect())
}
