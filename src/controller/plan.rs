//! What the controller writes next. One write is in flight at a time, so each is planned on committed state.

use std::collections::BTreeMap;

use millrace_wire::controller::{IsrRefused, TopicAnswer};
use millrace_wire::{BrokerId, ErrorCode, PartitionId, Refusal, TopicId};

use super::election::Decision;
use super::isr::{self, Verdict};
use super::nodes::{self, AdmittedNode, BadNode, CountNode, StateNode};
use super::phases::{PartitionPhase, Phase, ReplicaPhase};
use super::{Controller, Progress, TopicRequest, creation, deletion};
use crate::quorum::{Op, Tree};

/// Keeps one write under about 2 MiB.
const MAX_OPS: usize = 4096;

#[derive(Default)]
pub struct Write {
    pub ops: Vec<Op>,
    /// For the log, once the write has committed.
    pub summaries: Vec<String>,
}

/// The commands wait for this, so a write for thousands of partitions is told in full only at the debug level.
pub fn log(summaries: &[String]) {
    const MAX_LINES: usize = 100;
    let (shown, rest) = summaries.split_at(summaries.len().min(MAX_LINES));
    shown.iter().for_each(|summary| tracing::info!("{summary}"));
    rest.iter().for_each(|summary| tracing::debug!("{summary}"));
    if !rest.is_empty() {
        tracing::info!("and {} more changes in the same write", rest.len());
    }
}

impl Controller {
    /// Elections, and the ISR changes that deaths and losses call for. An empty write means that none is left.
    pub(super) fn plan_repairs(&mut self) -> Write {
        let mut write = Write::default();
        while let Some(id) = self.unchecked.pop_first() {
            self.check(id, &mut write);
            if write.ops.len() >= MAX_OPS {
                return write;
            }
        }
        // Last, so that a controller that takes over halfway still sees the broker's previous life as unfinished.
        for (id, broker) in self.cluster.brokers.0.iter().filter(|(_, broker)| !broker.admitted) {
            let node = AdmittedNode { broker_epoch: broker.epoch, directory: broker.node.directory };
            write.ops.push(nodes::set(nodes::child(nodes::ADMITTED, id), &node));
            write.summaries.push(format!("broker {id} is live, with broker epoch {}", broker.epoch));
        }
        write
    }

    fn check(&mut self, id: PartitionId, write: &mut Write) {
        let brokers = &self.cluster.brokers;
        let Some(topic) = self.cluster.topics.by_id.get_mut(&id.topic) else { return };
        let Some(partition) = topic.partitions.get_mut(id.index as usize) else { return };
        partition.follow_brokers(brokers, topic.deleting);
        let ask = if topic.deleting {
            partition.phase.advance(PartitionPhase::Offline);
            self.survey.close(id);
            ReplicaPhase::DeletionStarted
        } else {
            let rules = partition.rules();
            let old = partition.state.clone().unwrap_or_else(|| rules.unborn());
            let log_end = |broker| self.survey.answer(id, broker);
            if let Some(decision) = rules.repair(&old, |broker| brokers.standing(broker, id), log_end) {
                self.survey.close(id);
                return self.decide(id, decision, write);
            }
            let all_live = partition.replicas.iter().all(|&broker| brokers.is_live(broker));
            if !(old.has_no_candidate() && all_live && self.survey.open(id)) {
                return;
            }
            ReplicaPhase::Online
        };
        for broker in partition.replicas_in(ask) {
            self.queues.entry(broker).and_modify(|queue| queue.ask());
        }
    }

    fn decide(&self, id: PartitionId, Decision { state, cause }: Decision, write: &mut Write) {
        let Some((topic, partition)) = self.cluster.topics.partition(id) else { return };
        let mut phase = partition.phase;
        if !phase.advance(PartitionPhase::of(&state)) {
            return;
        }
        let state = StateNode { controller_epoch: self.reign.epoch, ..state };
        write.ops.push(nodes::set(nodes::state_path(&topic.name, id.index), &state));
        if partition.phase != PartitionPhase::New {
            let ids = |ids: &[BrokerId]| ids.iter().map(|id| id.0).collect::<Vec<_>>();
            let (leader, epoch, isr, elr) = (state.leader, state.leader_epoch, ids(&state.isr), ids(&state.elr));
            let name = format_args!("{}-{}", topic.name, id.index);
            write
                .summaries
                .push(format!("{name}: leader {leader} in epoch {epoch}, ISR {isr:?}, ELR {elr:?}: {cause}"));
        }
    }

    /// What brokers have asked for. Every leader is live, since no repair is left.
    pub(super) fn plan_requests(&mut self, tree: &Tree) -> Result<Write, BadNode> {
        let mut write = Write::default();
        self.plan_isr_changes(tree, &mut write);
        self.plan_topic_request(tree, &mut write)?;
        while write.ops.len() < MAX_OPS
            && let Some(id) = self.maybe_deleted.pop_first()
        {
            if let Some(topic) = self.cluster.topics.by_id.get(&id)
                && let Some(ops) = deletion::finish(topic)
            {
                write.ops.extend(ops);
                write.summaries.push(format!("deleted the topic {}", topic.name));
            }
        }
        Ok(write)
    }

    fn plan_isr_changes(&mut self, tree: &Tree, write: &mut Write) {
        let mut refused = BTreeMap::<_, Vec<_>>::new();
        while write.ops.len() < MAX_OPS
            && let Some((id, (from, proposal))) = self.proposals.pop_first()
        {
            let found = self.cluster.topics.partition(id).filter(|(topic, _)| !topic.deleting);
            let Some((rules, Some(old))) = found.map(|(_, partition)| (partition.rules(), &partition.state)) else {
                continue;
            };
            let life = |broker, epoch| self.cluster.brokers.life(broker, epoch, tree.revision());
            match isr::judge(rules, old, from, &proposal, life) {
                Verdict::Accept(decision) => self.decide(id, decision, write),
                Verdict::Refuse => refused.entry(from).or_default().push(proposal),
                Verdict::Ignore => {}
            }
        }
        for (to, proposals) in refused {
            self.send(to, IsrRefused { proposals });
        }
    }

    /// A request that needs a write stays first in line, and finds its work done when it is looked at again.
    fn plan_topic_request(&mut self, tree: &Tree, write: &mut Write) -> Result<(), BadNode> {
        while let Some((from, asked)) = self.requests.pop_front() {
            let progress = match &asked {
                TopicRequest::Create(create) => {
                    let placed = nodes::read::<CountNode>(tree, nodes::PLACED)?.unwrap_or_default().count;
                    creation::create(&self.cluster, &self.settings, create, placed, TopicId(self.random.u128(1..)))
                }
                TopicRequest::Delete(delete) => deletion::begin(&self.cluster.topics, &self.settings, delete.id),
            };
            let (code, message, id) = match progress {
                Ok(Progress::Write { ops, summary }) => {
                    write.ops.extend(ops);
                    write.summaries.push(summary);
                    self.requests.push_front((from, asked));
                    break;
                }
                Ok(Progress::Later) => continue,
                Ok(Progress::Done(id)) => (ErrorCode::NONE, String::new(), id),
                Err(Refusal { code, message }) => (code, message, TopicId::NONE),
            };
            self.send(from, TopicAnswer { request: asked.id(), code, message, id });
        }
        Ok(())
    }
}
