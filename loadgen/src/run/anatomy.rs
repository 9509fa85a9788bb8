//! Times the steps of a failover, as a surviving broker shows them.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use millrace_client::{Admin, BrokerId, Endpoint};
use millrace_wire::client::{
    MetadataRequest, MetadataResponse, NodeChange, QuorumStatusRequest, QuorumStatusResponse, QuorumWatchRequest,
    QuorumWatchResponse,
};
use millrace_wire::{PartitionId, Revision};
use serde::Deserialize;

use super::victim::partitions;
use crate::report::Anatomy;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
const WAIT_MS: u32 = 1000;

/// Asks one survivor by name, so that it never waits for the victim.
pub(super) struct Witness {
    survivor: Endpoint,
    revision: Revision,
    topics: Vec<String>,
    progress: Progress,
}

impl Witness {
    /// None if no other broker answers. One that has just been healed may be listed, and still be starting.
    pub async fn call(admin: &Admin, view: &MetadataResponse, victim: BrokerId, wounded: &[BrokerId]) -> Option<Self> {
        for broker in view.brokers.iter().filter(|broker| broker.id != victim && !wounded.contains(&broker.id)) {
            let (survivor, request) = (broker.endpoint.clone(), QuorumStatusRequest { timeout_ms: WAIT_MS });
            if let Ok(QuorumStatusResponse { revision, .. }) = admin.ask_broker(&survivor, request).await {
                let topics = view.topics.iter().map(|topic| topic.name.clone()).collect();
                return Some(Self { survivor, revision, topics, progress: Progress::new(view, victim) });
            }
        }
        None
    }

    /// Fills in `anatomy` as things happen, and ends when the brokers have acted on the election.
    pub async fn observe(mut self, admin: &Admin, anatomy: &mut Anatomy, clock: impl Fn() -> f64) {
        while anatomy.detection_ms.is_none() || !self.progress.undecided.is_empty() {
            let request = QuorumWatchRequest { path: "/".into(), after_revision: self.revision, max_wait_ms: WAIT_MS };
            match admin.ask_broker::<QuorumWatchResponse>(&self.survivor, request).await {
                Ok(news) => {
                    let now = clock();
                    self.revision = news.revision;
                    news.changes.iter().for_each(|change| self.progress.apply(change, now, anatomy));
                }
                Err(_) => tokio::time::sleep(10 * POLL_INTERVAL).await,
            }
        }
        while anatomy.election_ms.is_some() && anatomy.leader_and_isr_ms.is_none() {
            match self.have_brokers_acted(admin).await {
                Ok(true) => anatomy.leader_and_isr_ms = Some(clock()),
                _ => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    }

    async fn have_brokers_acted(&self, admin: &Admin) -> Result<bool> {
        let Progress { victim, led, .. } = &self.progress;
        let request = MetadataRequest { topics: self.topics.clone(), ..MetadataRequest::default() };
        let view: MetadataResponse = admin.ask_broker(&self.survivor, request).await?;
        if partitions(&view).any(|state| state.isr.contains(victim)) {
            return Ok(false);
        }
        let mut leaderless = led.clone();
        for broker in view.brokers.iter().filter(|broker| broker.id != *victim && !led.is_empty()) {
            for replica in admin.broker_status(&broker.endpoint, true).await?.replicas.iter().filter(|it| it.leading) {
                leaderless.remove(&replica.partition);
            }
        }
        Ok(leaderless.is_empty())
    }
}

/// What the quorum has still to decide.
struct Progress {
    victim: BrokerId,
    /// The state nodes that still count on the victim.
    undecided: BTreeSet<String>,
    led: BTreeSet<PartitionId>,
}

#[derive(Deserialize)]
struct PartitionNode {
    leader: BrokerId,
    isr: Vec<BrokerId>,
}

impl Progress {
    fn new(view: &MetadataResponse, victim: BrokerId) -> Self {
        let mut progress = Self { victim, undecided: BTreeSet::new(), led: BTreeSet::new() };
        for topic in &view.topics {
            for state in topic.partitions.iter().filter(|state| state.isr.contains(&victim)) {
                progress.undecided.insert(format!("/brokers/topics/{}/partitions/{}/state", topic.name, state.index));
                progress
                    .led
                    .extend((state.leader == victim).then_some(PartitionId { topic: topic.id, index: state.index }));
            }
        }
        progress
    }

    fn apply(&mut self, NodeChange { path, value, .. }: &NodeChange, now: f64, anatomy: &mut Anatomy) {
        match value {
            None if *path == format!("/brokers/ids/{}", self.victim) => _ = anatomy.detection_ms.get_or_insert(now),
            Some(_) if path == "/controller" => _ = anatomy.controller_ms.get_or_insert(now),
            Some(json) if self.undecided.contains(path) => {
                let is_decided =
                    |node: PartitionNode| node.leader != BrokerId::NONE && !node.isr.contains(&self.victim);
                if serde_json::from_str(json).is_ok_and(is_decided) {
                    self.undecided.remove(path);
                    anatomy.election_ms = self.undecided.is_empty().then_some(now);
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_election_is_over_when_the_last_partition_does_without_the_victim() {
        let undecided = ["/a".to_owned(), "/b".to_owned()].into();
        let (mut progress, mut anatomy) =
            (Progress { victim: BrokerId(1), undecided, led: [].into() }, Anatomy::default());
        let changes = [
            ("/brokers/ids/2", None),
            ("/brokers/ids/1", None),
            ("/controller", None),
            ("/controller", Some("{}")),
            ("/a", Some(r#"{"leader": 0, "isr": [0, 2]}"#)),
            ("/b", Some(r#"{"leader": -1, "isr": []}"#)),
            ("/b", Some(r#"{"leader": 2, "isr": [2]}"#)),
        ];
        for (now, (path, value)) in (0..).zip(changes) {
            let change = NodeChange { path: path.into(), value: value.map(Into::into), ..NodeChange::default() };
            progress.apply(&change, f64::from(now), &mut anatomy);
        }
        assert_eq!([anatomy.detection_ms, anatomy.controller_ms, anatomy.election_ms], [1.0, 3.0, 6.0].map(Some));
    }
}
