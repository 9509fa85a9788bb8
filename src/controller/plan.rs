//! What the controller writes next. One write is in flight at a time, so each is planned on committed state.

use std::collections::BTreeMap;

use millrace_wire::admin::AdminResponse;
use millrace_wire::controller::{Administered, FromController, IsrRefused, TopicAnswer};
use millrace_wire::{BrokerId, ErrorCode, PartitionId, Refusal, TopicId};

use super::admin::{self, Progress};
use super::cluster::Cluster;
use super::creation::Placer;
use super::election::{Cause, Decision, Wishes};
use super::isr::{self, Verdict};
use super::nodes::{self, AdmittedNode, BadNode, CountNode, RemovalNode, StateNode};
use super::phases::{PartitionPhase, Phase};
use super::queue::Queue;
use super::{Controller, Request, Tally, deletion, moves};
use crate::quorum::{Op, Tree};

/// Keeps one write under about 2 MiB.
const MAX_OPS: usize = 4096;

#[derive(Default)]
pub struct Write {
    pub ops: Vec<Op>,
    /// For the log, once the write has committed.
    pub summaries: Vec<String>,
    /// The summaries of its unclean elections.
    unclean: Vec<String>,
    pub tally: Tally,
    /// How many moves of each topic it completes.
    moved: BTreeMap<TopicId, usize>,
}

impl Write {
    pub fn log(&self) {
        self.unclean.iter().for_each(|summary| tracing::warn!("{summary}"));
        self.summaries.iter().for_each(|summary| tracing::info!("{summary}"));
    }
}

impl Controller {
    /// The states that deaths, losses, moves, elections and settings call for. An empty write means that none is left.
    pub(super) fn plan_repairs(&mut self) -> Write {
        let mut write = Write::default();
        while write.ops.len() < MAX_OPS
            && let Some(id) = self.unchecked.pop_first()
        {
            self.check(id, &mut write);
        }
        if !write.unclean.is_empty() {
            let count = self.cluster.unclean_elections + write.unclean.len() as u64;
            write.ops.push(nodes::set(nodes::UNCLEAN_COUNT.to_owned(), &CountNode { count }));
        }
        // A topic's node can be large, so it is written only with the last of its moves.
        for (topic, moved) in write.moved.iter().map(|(id, moved)| (&self.cluster.topics.by_id[id], *moved)) {
            if topic.moves == moved {
                write.ops.push(nodes::set(nodes::child(nodes::TOPICS, &topic.name), &topic.node()));
            }
        }
        if self.unchecked.is_empty() {
            self.admit_brokers(&mut write);
        }
        write
    }

    /// Last, so that a controller that takes over halfway still sees a broker's previous life as unfinished.
    fn admit_brokers(&self, write: &mut Write) {
        for (id, broker) in self.cluster.brokers.registered.iter().filter(|(_, broker)| !broker.admitted) {
            let (directory, holds_partitions) = (broker.node.directory, broker.node.holds_partitions);
            let node = AdmittedNode { broker_epoch: broker.epoch, directory, holds_partitions };
            write.ops.push(nodes::set(nodes::child(nodes::ADMITTED, id), &node));
            write.summaries.push(format!("broker {id} is live, with broker epoch {}", broker.epoch));
        }
    }

    /// A preferred election is over when its winners have heard of it, and an unclean one when no log end is awaited.
    fn conclude_elections(&self, write: &mut Write) {
        let Cluster { preferred_brokers, unclean_wanted, .. } = &self.cluster;
        let has_heard = |broker| self.queues.get(broker).is_none_or(Queue::is_idle);
        if preferred_brokers.as_ref().is_some_and(|brokers| brokers.iter().all(has_heard)) {
            write.ops.push(nodes::delete(nodes::PREFERRED_ELECTION.to_owned()));
        }
        if !unclean_wanted.is_empty() && !unclean_wanted.iter().any(|&id| self.survey.is_open(id)) {
            write.ops.push(nodes::delete(nodes::UNCLEAN_ELECTION.to_owned()));
        }
    }

    /// Takes one step for a partition. Its new state brings it back here.
    fn check(&mut self, id: PartitionId, write: &mut Write) {
        let preferred = self.preferring.remove(&id);
        let brokers = &self.cluster.brokers;
        let Some(topic) = self.cluster.topics.by_id.get_mut(&id.topic) else { return };
        let Some(partition) = topic.partitions.get_mut(id.index as usize) else { return };
        partition.follow_brokers(brokers);

        let unclean = topic.effective.unclean_election || self.cluster.unclean_wanted.contains(&id);
        let (rules, wishes) = (partition.rules(&topic.effective), Wishes { preferred, unclean });
        let unborn = partition.state.is_none().then(|| rules.unborn());
        let Some(old) = partition.state.as_ref().or(unborn.as_ref()) else { return };
        let standing = |broker| brokers.standing(broker, id);
        let repair = rules.repair(old, wishes, standing, |broker| self.survey.answer(id, broker));
        let step = || moves::advance(partition.moving.as_ref()?, old, &topic.effective, standing);
        if let Some(decision) = repair.or_else(step) {
            self.survey.close(id);
            self.decide(id, decision, write);
        } else if rules.last_resort(old, wishes, standing).is_none() {
            self.survey.close(id);
        } else if self.survey.open(id) {
            for broker in partition.online_replicas() {
                self.queues.entry(broker).and_modify(Queue::ask);
            }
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
        for &broker in partition.replicas.iter().filter(|broker| !state.replicas.contains(broker)) {
            let node = RemovalNode { broker, topic_id: id.topic, partitions: vec![(id.index, partition.placement)] };
            write.ops.push(nodes::set(nodes::removal_path(id, broker), &node));
        }
        if cause == Cause::Moved {
            write.ops.push(nodes::delete(nodes::move_path(&topic.name, id.index)));
            *write.moved.entry(id.topic).or_default() += 1;
        }
        if partition.phase != PartitionPhase::New {
            partition.state.iter().for_each(|old| write.tally.count(old, &state, cause));
            let ids = |ids: &[BrokerId]| ids.iter().map(|id| id.0).collect::<Vec<_>>();
            let (leader, epoch, [replicas, isr, elr]) =
                (state.leader, state.leader_epoch, [&state.replicas, &state.isr, &state.elr].map(|it| ids(it)));
            let (name, index, why) = (&topic.name, id.index, cause.describe());
            let lines = if cause == Cause::Unclean { &mut write.unclean } else { &mut write.summaries };
            lines.push(format!(
                "{name}-{index}: leader {leader} in epoch {epoch}, replicas {replicas:?}, ISR {isr:?}, ELR {elr:?}: {why}"
            ));
        }
    }

    /// What brokers have asked for. Every leader is live, since no repair is left.
    pub(super) fn plan_requests(&mut self, tree: &Tree) -> Result<Write, BadNode> {
        let mut write = Write::default();
        self.plan_isr_changes(tree, &mut write);
        // After the states, which would otherwise outlive a topic that this write deletes.
        match self.plan_request(tree)? {
            Some(asked) => {
                write.ops.extend(asked.ops);
                write.summaries.extend(asked.summaries);
            }
            None => self.conclude_elections(&mut write),
        }
        write.ops.extend(self.cluster.removals.finished().take(MAX_OPS).map(|path| nodes::delete(path.to_owned())));
        Ok(write)
    }

    fn plan_isr_changes(&mut self, tree: &Tree, write: &mut Write) {
        let mut refused = BTreeMap::<_, Vec<_>>::new();
        while write.ops.len() < MAX_OPS
            && let Some((id, (from, proposal))) = self.proposals.pop_first()
        {
            let Some((topic, partition)) = self.cluster.topics.partition(id) else { continue };
            let Some(old) = &partition.state else { continue };
            let life = |broker, epoch| self.cluster.brokers.life(broker, epoch, tree.revision());
            let rules = partition.rules(&topic.effective);
            let verdict = if proposal.isr.is_empty() {
                isr::judge_resignation(rules, old, from, &proposal, |broker| self.cluster.brokers.standing(broker, id))
            } else {
                isr::judge(rules, old, from, &proposal, life)
            };
            match verdict {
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
    fn plan_request(&mut self, tree: &Tree) -> Result<Option<Write>, BadNode> {
        while let Some((from, asked)) = self.requests.pop_front() {
            let request = asked.id();
            let (answer, write) = match &asked {
                Request::Create(create) => {
                    let id = TopicId(self.random.u128(1..));
                    answer_about_topic(request, Placer::new(&self.cluster, tree)?.create(create, id))
                }
                Request::Delete(delete) => {
                    answer_about_topic(request, deletion::delete(&self.cluster, delete.id).map(|it| (delete.id, it)))
                }
                Request::Admin(administer) => match admin::administer(&self.cluster, tree, administer)? {
                    Progress::Done(results) => {
                        // Its broker waits for metadata of this revision.
                        self.queues.entry(from).and_modify(Queue::tell_cluster);
                        let response = AdminResponse { results, revision: tree.revision() };
                        (Some(Administered { request, response }.into()), None)
                    }
                    Progress::Write(write) => (None, Some(write)),
                    Progress::Later => (None, None),
                },
            };
            if write.is_some() {
                self.requests.push_front((from, asked));
                return Ok(write);
            }
            answer.into_iter().for_each(|answer| self.send(from, answer));
        }
        Ok(None)
    }
}

fn answer_about_topic(
    request: u64,
    outcome: Result<(TopicId, Write), Refusal>,
) -> (Option<FromController>, Option<Write>) {
    let (code, message, id) = match outcome {
        Ok((_, write)) if !write.ops.is_empty() => return (None, Some(write)),
        Ok((id, _)) => (ErrorCode::NONE, String::new(), id),
        Err(Refusal { code, message }) => (code, message, TopicId::NONE),
    };
    (Some(TopicAnswer { request, code, message, id }.into()), None)
}
