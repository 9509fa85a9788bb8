//! What one broker has yet to be told.
//!
//! A queue holds names, not messages, so it is bounded by the size of the cluster however long its broker is silent.
//! One message is in flight at a time, and the next is built from the states of that moment.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::time::{Duration, Instant};

use millrace_wire::controller::{BrokerSettings, Commands, DeletedTopic, PlacedPartition, UpdateMetadata};
use millrace_wire::{BrokerEpoch, BrokerId, ControllerEpoch, PartitionId, Revision, TopicId, TopicState};

use super::access::{self, Edit};
use super::cluster::{Cluster, Partition, Topics};
use super::survey::Survey;

const FIRST_RESEND: Duration = Duration::from_millis(100);
const LAST_RESEND: Duration = Duration::from_secs(1);
/// With more deletions or changes of access than this to tell, the broker is told everything afresh.
const MAX_DELETED: usize = 1024;
const MAX_DOOMED: usize = 1 << 16;

/// What commands are built from.
pub struct View<'a> {
    pub cluster: &'a Cluster,
    pub survey: &'a Survey,
    pub controller_epoch: ControllerEpoch,
    pub revision: Revision,
}

#[derive(Default, PartialEq)]
struct News {
    everything: bool,
    /// What every message holds: the brokers, their settings and the revision.
    cluster: bool,
    partitions: BTreeSet<PartitionId>,
    deleted: BTreeSet<TopicId>,
    /// By path.
    access: BTreeMap<String, Edit>,
}

struct InFlight {
    commands: Commands,
    resend_at: Instant,
    pause: Duration,
}

pub struct Queue {
    broker: BrokerId,
    pub broker_epoch: BrokerEpoch,
    news: News,
    /// Replicas that it has yet to be told to remove.
    doomed: BTreeSet<PartitionId>,
    /// Ask for all the removals and log ends that the broker owes.
    ask: bool,
    in_flight: Option<InFlight>,
}

impl Queue {
    pub fn new(broker: BrokerId, broker_epoch: BrokerEpoch) -> Self {
        let news = News { everything: true, ..News::default() };
        Self { broker, broker_epoch, news, doomed: BTreeSet::new(), ask: true, in_flight: None }
    }

    pub fn tell_cluster(&mut self) {
        self.news.cluster = true;
    }

    pub fn tell_partitions(&mut self, partitions: impl Iterator<Item = PartitionId>) {
        if !self.news.everything {
            self.news.partitions.extend(partitions);
        }
    }

    pub fn tell_deleted(&mut self, topic: TopicId) {
        self.news.partitions.retain(|partition| partition.topic != topic);
        self.news.deleted.insert(topic);
        if self.news.deleted.len() > MAX_DELETED {
            self.news = News { everything: true, ..News::default() };
        }
    }

    pub fn tell_access(&mut self, path: &str, edit: Edit) {
        if !self.news.everything {
            self.news.access.insert(path.to_owned(), edit);
        }
        if self.news.access.len() > MAX_DELETED {
            self.news = News { everything: true, ..News::default() };
        }
    }

    pub fn tell_to_remove(&mut self, partitions: BTreeSet<PartitionId>) {
        // A silent broker must not gather the names of every topic that ever was.
        if self.doomed.len() > MAX_DOOMED {
            self.ask = true;
        } else {
            self.doomed.extend(partitions);
        }
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_none() && self.news == News::default()
    }

    pub fn ask(&mut self) {
        self.ask = true;
    }

    pub fn handle_taken(&mut self, sequence: u64) {
        self.in_flight.take_if(|sent| sent.commands.sequence == sequence);
    }

    pub fn handle_link_up(&mut self, now: Instant) {
        if let Some(sent) = &mut self.in_flight {
            sent.resend_at = now;
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.in_flight.as_ref().map(|sent| sent.resend_at)
    }

    pub fn poll_resend(&mut self, now: Instant) -> Option<Commands> {
        let sent = self.in_flight.as_mut().filter(|sent| sent.resend_at <= now)?;
        sent.pause = (sent.pause * 2).min(LAST_RESEND);
        sent.resend_at = now + sent.pause;
        Some(sent.commands.clone())
    }

    /// The next commands, if the last were taken and there is something to say.
    pub fn poll_next(&mut self, view: &View, sequence: u64, now: Instant) -> Option<Commands> {
        if self.in_flight.is_some() {
            return None;
        }
        let (stop_replica, query_log_ends) = self.take_owed(view);
        if self.news == News::default() && stop_replica.is_empty() && query_log_ends.is_empty() {
            return None;
        }
        let News { everything, partitions, deleted, access, .. } = take(&mut self.news);
        let (topics, settings) = (&view.cluster.topics, view.cluster.settings.iter());
        let partitions: Vec<_> = if everything { topics.partition_ids().collect() } else { Vec::from_iter(partitions) };
        // A broker that is moved back must first lose its old log, for which compaction elsewhere has not waited.
        let is_own =
            |id, it: &Partition| it.is_online_at(self.broker) && !view.cluster.removals.is_on_record(self.broker, id);
        let commands = Commands {
            controller_epoch: view.controller_epoch,
            broker_epoch: self.broker_epoch,
            sequence,
            stop_replica,
            leader_and_isr: describe(topics, &partitions, is_own),
            update_metadata: UpdateMetadata {
                revision: view.revision,
                full: everything,
                brokers: view.cluster.brokers.addresses(),
                topics: describe(topics, &partitions, |_, _| true),
                deleted: deleted.into_iter().map(|id| DeletedTopic { id }).collect(),
                settings: settings
                    .map(|(&broker, settings)| BrokerSettings { broker, settings: settings.clone() })
                    .collect(),
                unclean_elections: view.cluster.unclean_elections,
                access: if everything { view.cluster.access.all() } else { access::change_of(access.into_values()) },
            },
            query_log_ends,
        };
        // A large message takes a while to read, and copies of it would only slow its broker further.
        let pause = (FIRST_RESEND * (1 + partitions.len() as u32 / 1000)).min(LAST_RESEND);
        self.in_flight = Some(InFlight { commands: commands.clone(), resend_at: now + pause, pause });
        Some(commands)
    }

    /// The replicas that the broker must remove, and those whose log ends it must report.
    fn take_owed(&mut self, view: &View) -> (Vec<PlacedPartition>, Vec<PlacedPartition>) {
        let (Cluster { topics, removals, .. }, broker) = (view.cluster, self.broker);
        let (mut doomed, mut surveyed) = (take(&mut self.doomed), Vec::new());
        if take(&mut self.ask) {
            doomed.extend(removals.owed_by(broker));
            surveyed.extend(view.survey.unanswered_by(broker).filter_map(|id| {
                let (_, partition) = topics.partition(id)?;
                partition.is_online_at(broker).then(|| partition.placed(id))
            }));
        }
        (doomed.into_iter().filter_map(|id| removals.owed(broker, id)).collect(), surveyed)
    }
}

/// The wanted ones of the sorted `partitions`, by topic.
fn describe(
    topics: &Topics,
    partitions: &[PartitionId],
    wanted: impl Fn(PartitionId, &Partition) -> bool,
) -> Vec<TopicState> {
    let describe_topic = |ids: &[PartitionId]| {
        let topic = topics.by_id.get(&ids[0].topic)?;
        let state = |id: &PartitionId| {
            topic.partitions[..topic.public].get(id.index as usize).filter(|it| wanted(*id, it))?.describe(id.index)
        };
        let states: Vec<_> = ids.iter().filter_map(state).collect();
        (!states.is_empty()).then(|| topic.describe(states))
    };
    partitions.chunk_by(|left, right| left.topic == right.topic).filter_map(describe_topic).collect()
}
