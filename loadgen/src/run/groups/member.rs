//! One member of a group.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_lite::future::poll_once;
use millrace_client::*;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::{Group, Groups};
use crate::audit::Handful;

const COMMIT_INTERVAL: Duration = Duration::from_millis(200);
const HANDFUL: usize = 256;

pub(super) struct Member {
    groups: Arc<Groups>,
    group: Arc<Group>,
    id: u64,
    consumer: Consumer,
    topic_numbers: HashMap<String, usize>,
    handful: Handful,
}

impl Member {
    /// Reads until the groups are closed.
    pub async fn run(groups: Arc<Groups>, group: Arc<Group>, id: u64) -> Result<()> {
        let config = GroupConfig {
            client_id: format!("loadgen-{id}"),
            assignors: vec![Assignor::CooperativeSticky],
            auto_commit: None,
            offset_reset: OffsetReset::Earliest,
            session_timeout: groups.session_timeout,
            heartbeat_interval: groups.session_timeout / 12,
            // A backlog may hold it back for any time.
            max_poll_interval: Duration::MAX,
            ..GroupConfig::new(&group.name)
        };
        let config = ConsumerConfig { group: Some(config), isolation: groups.source.isolation, ..Default::default() };
        let mut consumer = Consumer::connect(&groups.source.brokers, config).await?;
        consumer.subscribe(&groups.source.topics)?;
        let topic_numbers = groups.source.topics.iter().cloned().zip(0..).collect();
        let mut closed = groups.is_closed.subscribe();
        let mut member = Self { groups, group, id, consumer, topic_numbers, handful: Handful::default() };
        let mut commits = interval(COMMIT_INTERVAL);
        commits.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                biased;
                _ = closed.wait_for(|is_closed| *is_closed) => break,
                _ = commits.tick() => drop(tokio::spawn(member.commit())),
                read = member.read() => read?,
            }
        }
        member.commit().await;
        Ok(member.consumer.close().await?)
    }

    /// Cancelling it loses nothing.
    async fn read(&mut self) -> Result<()> {
        while self.groups.load.get().is_some_and(|load| load.are_consumers_held()) {
            sleep(Duration::from_millis(10)).await;
        }
        // Its neighbours on this thread must get their turn.
        tokio::task::coop::consume_budget().await;
        let first = self.consumer.recv_event().await;
        self.take(first)?;
        for _ in 1..HANDFUL {
            let Some(event) = poll_once(self.consumer.recv_event()).await else { break };
            self.take(event)?;
        }
        self.groups.load.get().inspect(|load| load.note_read(&self.handful));
        self.handful.due_us.clear();
        self.handful.passed = 0;
        Ok(())
    }

    fn take(&mut self, event: Option<Result<Event, Error>>) -> Result<()> {
        match event.transpose()? {
            Some(Event::Record(record)) => {
                let partition = self.number(&record.topic, record.partition);
                let stamp = record.value.and_then(|value| self.groups.source.payloads.read(partition, &value));
                if let Some(passed) = self.group.state().reading.record(partition, record.offset, stamp) {
                    self.handful.passed += passed;
                    self.handful.due_us.extend(stamp.map(|stamp| stamp.due_us));
                }
            }
            Some(Event::Rebalance(Rebalance::Assigned(added))) => {
                let mut state = self.group.state();
                let floors = state.reading.floors();
                for at in &added {
                    let (number, offset) =
                        (self.number(&at.topic, at.partition), self.consumer.position(&at.topic, at.partition));
                    state.reading.fetched(number, offset, floors[number]);
                    state.owners[number] = Some(self.id);
                }
            }
            Some(Event::Rebalance(Rebalance::Revoked(gone))) => {
                tokio::spawn(self.commit());
                self.disown(&gone);
            }
            Some(Event::Rebalance(Rebalance::Lost(gone))) => self.disown(&gone),
            None => anyhow::bail!("its subscription ended"),
        }
        Ok(())
    }

    fn disown(&self, partitions: &Partitions) {
        let mut state = self.group.state();
        for at in partitions {
            state.owners[self.number(&at.topic, at.partition)].take_if(|owner| *owner == self.id);
        }
    }

    /// Commits at once, and the future notes the acknowledgement. A commit may fail in a rebalance.
    fn commit(&self) -> impl Future<Output = ()> + use<> {
        let position = |at: TopicPartition| {
            Some((self.number(&at.topic, at.partition), self.consumer.position(&at.topic, at.partition)?))
        };
        let offsets: Vec<_> = self.consumer.assignment().into_iter().filter_map(position).collect();
        offsets.iter().for_each(|&(partition, position)| self.group.state().reading.reached(partition, position));
        let (commit, group) = (self.consumer.commit(), self.group.clone());
        async move {
            if commit.await.is_ok() && !offsets.is_empty() {
                group.state().reading.acknowledged(&offsets);
            }
        }
    }

    fn number(&self, topic: &str, partition: i32) -> usize {
        self.topic_numbers[topic] * self.groups.source.partitions + partition as usize
    }
}
