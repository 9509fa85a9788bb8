//! This broker's registration, and its part in the race for `/controller`.
//!
//! Both are read off the mirror: a node is this broker's only if its current session owns it.

use std::time::{Duration, Instant};

use millrace_wire::BrokerEpoch;

use super::context::Context;
use super::types::{Identity, Output};
use crate::broker::link::ToShards;
use crate::config::Config;
use crate::controller::Reign;
use crate::controller::nodes::{self, BadNode, BrokerNode, ControllerNode, EpochNode};
use crate::quorum::{Node, RequestId, SessionId};

/// How long a controller that has resigned leaves the race to the others.
const ABSTENTION: Duration = Duration::from_secs(1);

pub struct Membership {
    path: String,
    node: BrokerNode,
    epoch: Option<BrokerEpoch>,
    lease: Option<Instant>,
    /// A session that was given up. Its nodes may linger, and are no longer this broker's.
    abandoned: Option<SessionId>,
    writing: Option<RequestId>,
    losses_noted: bool,
    abstain_until: Option<Instant>,
}

impl Membership {
    pub fn new(config: &Config, identity: &Identity) -> Self {
        let mut node = BrokerNode {
            listeners: config.listeners.iter().map(|own| (own.name.clone(), own.advertised.clone())).collect(),
            peer: config.peer_advertised(),
            rack: config.rack.clone(),
            shards: identity.shards,
            holds_partitions: config.holds_partitions,
            directory: identity.directory,
            ..BrokerNode::default()
        };
        node.set_lossy(&identity.lossy);
        let path = nodes::child(nodes::BROKER_IDS, config.broker_id);
        Self {
            path,
            node,
            epoch: None,
            lease: None,
            abandoned: None,
            writing: None,
            losses_noted: false,
            abstain_until: None,
        }
    }

    pub fn epoch(&self) -> Option<BrokerEpoch> {
        self.epoch
    }

    /// From now on the registration says so, and the broker does not stand for controller.
    pub fn announce_shutdown(&mut self) {
        self.node.shutting_down = true;
    }

    /// Whether some other broker is registered, and not shutting down.
    pub fn has_successor(&self, context: &Context) -> Result<bool, BadNode> {
        let brokers = nodes::read_by_broker::<BrokerNode>(context.quorum.tree(), nodes::BROKER_IDS)?;
        Ok(brokers.iter().any(|(&id, broker)| id != context.broker && !broker.shutting_down))
    }

    pub fn handle_resigned(&mut self, context: &Context) -> Result<(), BadNode> {
        self.abstain_until = self.has_successor(context)?.then(|| context.now + ABSTENTION);
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.abstain_until
    }

    pub fn abandon_session(&mut self, context: &Context) {
        self.abandoned = context.quorum.session();
    }

    /// Returns whether the session had been given up.
    pub fn handle_session_ended(&mut self) -> bool {
        self.abandoned.take().is_some()
    }

    pub fn handle_written(&mut self, request: RequestId) {
        self.writing.take_if(|writing| *writing == request);
    }

    /// The controller sends commands only to a broker that it has admitted.
    pub fn handle_admitted(&mut self, context: &mut Context) {
        if !std::mem::replace(&mut self.losses_noted, true) {
            self.node.lossy.clear();
            context.outputs.push_back(Output::LossesNoted);
        }
    }

    /// Tells the shards what has become of the registration and its lease.
    pub fn observe(&mut self, context: &mut Context) {
        let epoch = self.owned(&self.path, context).map(|node| BrokerEpoch(node.created.0));
        if epoch != self.epoch {
            if self.epoch.is_some() {
                context.tell_shards(ToShards::Resign);
            }
            if let Some(epoch) = epoch {
                context.tell_shards(ToShards::Registered(epoch));
            }
            (self.epoch, self.lease) = (epoch, None);
        }
        if let (Some(_), Some(until)) = (epoch, context.quorum.lease_until())
            && self.lease.replace(until) != Some(until)
        {
            context.tell_shards(ToShards::Lease(until));
        }
    }

    /// Some if this broker is the controller.
    pub fn reign(&self, context: &Context) -> Result<Option<Reign>, BadNode> {
        let tree = context.quorum.tree();
        let (Some(_), Some(stored)) = (self.owned(nodes::CONTROLLER, context), tree.get(nodes::CONTROLLER_EPOCH))
        else {
            return Ok(None);
        };
        Ok(Some(Reign { epoch: nodes::controller_epoch(tree)?, version: stored.version }))
    }

    /// Writes whichever node is missing or out of date.
    pub fn claim(&mut self, context: &mut Context) -> Result<(), BadNode> {
        // Once another has won, this broker is needed in the next race.
        self.abstain_until
            .take_if(|until| *until <= context.now || context.quorum.tree().get(nodes::CONTROLLER).is_some());
        if self.writing.is_some() || !context.can_write() || self.session(context).is_none() {
            return Ok(());
        }
        let tree = context.quorum.tree();
        let ops = if self.node.shutting_down {
            // A registration is changed only this once.
            let Some(Node { version: 0, .. }) = self.owned(&self.path, context) else { return Ok(()) };
            vec![nodes::replace(tree, &self.path, &self.node)]
        } else if tree.get(&self.path).is_none() {
            vec![nodes::create_ephemeral(self.path.clone(), &self.node)]
        } else if self.epoch.is_some() && self.abstain_until.is_none() && tree.get(nodes::CONTROLLER).is_none() {
            let raised = EpochNode { controller_epoch: nodes::controller_epoch(tree)?.next() };
            vec![
                nodes::create_ephemeral(nodes::CONTROLLER.to_owned(), &ControllerNode { brokerid: context.broker }),
                nodes::replace(tree, nodes::CONTROLLER_EPOCH, &raised),
            ]
        } else {
            return Ok(());
        };
        self.writing = Some(context.quorum.write(ops));
        Ok(())
    }

    fn session(&self, context: &Context) -> Option<SessionId> {
        context.quorum.session().filter(|session| Some(*session) != self.abandoned)
    }

    fn owned<'a>(&self, path: &str, context: &'a Context) -> Option<&'a Node> {
        let session = self.session(context)?;
        context.quorum.tree().get(path).filter(|node| node.owner == Some(session))
    }
}
