//! Subscriptions as consumer groups, whose members come and go.

pub(super) mod kill;
mod member;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use millrace_client::{Admin, BrokerId, Offset, TopicPartition};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::load::Load;
use super::workers::Workers;
use crate::audit::{GroupReading, Reading, Source};
use crate::report::GroupFindings;
use crate::workload::Workload;
use member::Member;

/// How long a group may get no further, beyond its session timeout.
const PATIENCE: Duration = Duration::from_secs(60);
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

pub(super) struct Groups {
    source: Source,
    session_timeout: Duration,
    admin: Admin,
    all: Vec<Arc<Group>>,
    /// Set once the groups have formed.
    pub load: OnceLock<Arc<Load>>,
    is_closed: watch::Sender<bool>,
    last_member: AtomicU64,
    /// What first ended a member.
    failure: Mutex<Option<String>>,
}

struct Group {
    name: String,
    state: Mutex<State>,
}

struct State {
    reading: GroupReading,
    /// The live member that has each partition.
    owners: Vec<Option<u64>>,
    /// The live ones, oldest first, with the thread of each.
    members: BTreeMap<u64, (JoinHandle<()>, Handle)>,
}

impl Group {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn share(&self, member: u64) -> Vec<usize> {
        (0..self.owners.len()).filter(|&partition| self.owners[partition] == Some(member)).collect()
    }

    /// How far it is from every partition having an owner, and every member its share.
    fn imbalance(&self) -> i64 {
        let least = self.owners.len() / self.members.len().max(1);
        let short: usize = self.members.keys().map(|&member| least.saturating_sub(self.share(member).len())).sum();
        (short + self.owners.iter().filter(|owner| owner.is_none()).count()) as i64
    }
}

impl Groups {
    /// Returns once every group has shared out its partitions.
    pub async fn form(source: Source, workload: &Workload, workers: &Workers) -> Result<Arc<Self>> {
        let group = |number| {
            let partitions = workload.all_partitions();
            let reading = GroupReading::new(partitions, workload.producers);
            let state = State { reading, owners: vec![None; partitions], members: BTreeMap::new() };
            Arc::new(Group { name: format!("{}-group-{number}", source.topics[0]), state: state.into() })
        };
        let groups = Arc::new(Self {
            all: (0..workload.subscriptions).map(group).collect(),
            admin: Admin::connect(&source.brokers).await?,
            source,
            session_timeout: workload.session_timeout,
            load: OnceLock::new(),
            is_closed: watch::Sender::default(),
            last_member: AtomicU64::default(),
            failure: Mutex::default(),
        });
        for id in 0..workload.subscriptions * workload.consumers {
            groups.add_member(&groups.all[id / workload.consumers], workers.of(id));
        }
        for (number, group) in groups.all.iter().enumerate() {
            groups.wait_for("share out its partitions", group, State::imbalance).await?;
            workers.of(number).spawn(groups.clone().watch_offsets(group.clone()));
        }
        Ok(groups)
    }

    /// Of the first group.
    pub async fn coordinator(&self) -> Result<BrokerId> {
        Ok(self.admin.find_coordinator(&self.all[0].name).await?)
    }

    /// Lets the members read up to `ends` and leave, and deletes the groups.
    pub async fn finish(&self, ends: &[Offset]) -> Result<Vec<Reading>> {
        for group in &self.all {
            self.wait_for("read every record", group, |state| state.reading.unread(ends)).await?;
        }
        self.is_closed.send_replace(true);
        let mut readings = Vec::new();
        for group in &self.all {
            let members = std::mem::take(&mut group.state().members);
            for (task, _) in members.into_values() {
                task.await?;
            }
            self.check_members()?;
            self.check_offsets(group).await?;
            readings.extend(group.state().reading.readings());
        }
        for group in &self.all {
            if let Err(error) = self.admin.delete_group(&group.name).await {
                tracing::warn!("the group {} is left to expire: {error}", group.name);
            }
        }
        Ok(readings)
    }

    pub fn findings(&self) -> GroupFindings {
        let mut total = GroupFindings::default();
        for group in &self.all {
            let GroupFindings { commits, redelivered, rewound, examples } = group.state().reading.findings.clone();
            total.commits += commits;
            total.redelivered += redelivered;
            total.rewound += rewound;
            total.examples.extend(examples);
        }
        total
    }

    fn add_member(self: &Arc<Self>, group: &Arc<Group>, thread: &Handle) {
        let id = self.last_member.fetch_add(1, Ordering::Relaxed);
        let (groups, run) = (self.clone(), Member::run(self.clone(), group.clone(), id));
        let task = thread.spawn(async move {
            if let Err(error) = run.await {
                groups.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(format!("{error:#}"));
            }
        });
        group.state().members.insert(id, (task, thread.clone()));
    }

    /// A commit that a failover had undone would soon be covered up by the next.
    async fn watch_offsets(self: Arc<Self>, group: Arc<Group>) {
        let mut closed = self.is_closed.subscribe();
        loop {
            let check = async {
                sleep(CHECK_INTERVAL).await;
                self.check_offsets(&group).await
            };
            tokio::select! {
                biased;
                _ = closed.wait_for(|is_closed| *is_closed) => return,
                _ = check => {}
            }
        }
    }

    /// Asks for the group's offsets, which must cover every commit that had been acknowledged by then.
    async fn check_offsets(&self, group: &Group) -> Result<()> {
        let floors = group.state().reading.floors();
        let offsets = self.admin.committed_offsets(&group.name).await.context("cannot read a group's offsets")?;
        let mut state = group.state();
        for (number, floor) in floors.into_iter().enumerate() {
            let Source { topics, partitions, .. } = &self.source;
            let at = TopicPartition::new(topics[number / partitions].as_str(), (number % partitions) as i32);
            state.reading.fetched(number, offsets.get(&at).map(|committed| committed.offset), floor);
        }
        Ok(())
    }

    fn check_members(&self) -> Result<()> {
        match &*self.failure.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(failure) => bail!("a member of a group failed: {failure}"),
            None => Ok(()),
        }
    }

    /// Waits until what `remains` is 0, for as long as that falls.
    async fn wait_for(&self, what: &str, group: &Group, remains: impl Fn(&State) -> i64) -> Result<()> {
        let (mut least, mut since, limit) = (i64::MAX, Instant::now(), PATIENCE + self.session_timeout);
        loop {
            self.check_members()?;
            match remains(&group.state()) {
                0 => return Ok(()),
                now if now < least => (least, since) = (now, Instant::now()),
                _ => ensure!(since.elapsed() < limit, "the group {} did not {what} within {limit:?}", group.name),
            }
            sleep(Duration::from_millis(5)).await;
        }
    }
}
