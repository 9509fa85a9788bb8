//! The topics that a run makes for itself.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use millrace_client::{BrokerId, ClientConfig, ErrorCode, NewTopic, Offset, Setting};
use millrace_wire::client::{MetadataRequest, MetadataResponse};

use super::victim::partitions;
use crate::driver::Admin;
use crate::workload::{Acks, Workload};

/// How long replicas may take to join their ISRs, at the start and after a fault.
pub(super) const RECOVERY_LIMIT: Duration = Duration::from_secs(60);
const RETENTION: &str = "retention.ms";
/// Beyond the length of the run, so that the audit finds every record.
const RETENTION_MARGIN: Duration = Duration::from_secs(3600);

pub(super) struct Topics {
    pub names: Vec<String>,
    pub admin: Admin,
    /// Those that may exist, and the retention of each.
    made: RefCell<Vec<(String, String)>>,
}

impl Topics {
    pub async fn connect(brokers: &ClientConfig, workload: &Workload, names: Vec<String>) -> Result<Self> {
        Ok(Self {
            names,
            admin: Admin::connect(brokers, workload, workload.isolation()).await?,
            made: RefCell::default(),
        })
    }

    /// They get a short retention unless the workload sets one, so that a run that is killed leaves no records for long.
    pub async fn create(&self, workload: &Workload) -> Result<()> {
        let mut settings = workload.topic_settings.clone();
        let retention = workload.warmup + workload.duration + RETENTION_MARGIN;
        let retention = settings.entry(RETENTION.into()).or_insert(retention.as_millis().to_string()).clone();
        for name in &self.names {
            let topic = NewTopic {
                name: name.clone(),
                partitions: workload.partitions as i32,
                replication_factor: workload.replicas.map_or(-1, |count| count.try_into().unwrap_or(i16::MAX)),
                settings: settings.clone().into_iter().map(|(name, value)| Setting { name, value }).collect(),
                ..Default::default()
            };
            self.made.borrow_mut().push((name.clone(), retention.clone()));
            if let Err(error) = self.admin.create_topic(topic).await {
                self.made.borrow_mut().pop_if(|_| error.code().is_some());
                return Err(error).with_context(|| format!("cannot create the topic {name}"));
            }
        }
        self.wait_until_whole(Duration::ZERO, async |_| true).await?;
        // Metadata can name a leader that is still opening its logs.
        self.ends_now().await?;
        Ok(())
    }

    /// The cluster's metadata, without other people's topics.
    pub async fn view(&self) -> Result<MetadataResponse> {
        let mut view = self.admin.metadata().await?;
        view.topics.retain(|topic| self.names.contains(&topic.name));
        Ok(view)
    }

    /// Waits until every partition has a leader and a full ISR, in a view that also passes `check`.
    pub async fn wait_until_whole(
        &self,
        extra: Duration,
        check: impl AsyncFn(&MetadataResponse) -> bool,
    ) -> Result<()> {
        let limit = RECOVERY_LIMIT + extra;
        let deadline = Instant::now() + limit;
        loop {
            let obstacle = match self.view().await {
                Ok(view) => {
                    let short =
                        partitions(&view).filter(|it| it.leader == BrokerId::NONE || it.isr.len() < it.replicas.len());
                    let short = short.count();
                    if short == 0 && view.topics.len() == self.names.len() && check(&view).await {
                        return Ok(());
                    }
                    match short {
                        0 => "a broker, a voter or a topic is missing".to_owned(),
                        _ => format!("{short} partitions lack a leader or a replica"),
                    }
                }
                Err(error) => error.to_string(),
            };
            if Instant::now() >= deadline {
                bail!("the cluster was not whole within {limit:?}: {obstacle}");
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Whether the unharmed brokers all answer, and none knows better. One that has just thawed still shows the past.
    pub async fn is_current(&self, view: &MetadataResponse, wounded: &[BrokerId]) -> bool {
        let Some(admin) = self.admin.native() else { return true };
        for broker in view.brokers.iter().filter(|broker| !wounded.contains(&broker.id)) {
            let own = admin.ask_broker::<MetadataResponse>(&broker.endpoint, MetadataRequest::default()).await;
            if !own.is_ok_and(|own| own.revision <= view.revision) {
                return false;
            }
        }
        true
    }

    /// Where each partition ends. Under acks 0 and 1 the last records commit a moment after their acknowledgement.
    pub async fn ends(&self, acks: Acks, acked: u64) -> Result<Vec<Offset>> {
        let (mut known, mut unchanged_since) = (Vec::new(), Instant::now());
        let deadline = Instant::now() + RECOVERY_LIMIT;
        loop {
            let ends = self.ends_now().await?;
            let patience = match (ends.iter().map(|end| end.0 as u64).sum::<u64>() >= acked, acks) {
                (true, Acks::All) => return Ok(ends),
                (true, _) => Duration::from_millis(200),
                (false, _) => Duration::from_secs(3),
            };
            if ends != known {
                (known, unchanged_since) = (ends, Instant::now());
            }
            if unchanged_since.elapsed() >= patience || Instant::now() >= deadline {
                return Ok(known);
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub async fn ends_now(&self) -> Result<Vec<Offset>> {
        self.ends_for(&self.admin).await
    }

    /// As a reader with this admin's isolation finds them.
    pub async fn ends_for(&self, admin: &Admin) -> Result<Vec<Offset>> {
        let mut ends = Vec::new();
        for name in &self.names {
            ends.extend(admin.ends(name).await?);
        }
        Ok(ends)
    }

    /// Deletes them, unless they are to be kept. Returns what is left behind.
    pub async fn remove(&self, keep: bool) -> Vec<String> {
        let mut reason = keep.then(|| "--keep was given".to_owned());
        let mut left = Vec::new();
        for (name, retention) in self.made.take() {
            if reason.is_none() {
                let error = self.admin.delete_topic(&name).await.err();
                let error = error.filter(|error| error.code() != Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
                reason = error.map(|error| error.to_string());
            }
            if let Some(reason) = &reason {
                left.push(format!("the topic {name} and its records, with {RETENTION}={retention}: {reason}"));
            }
        }
        left
    }
}
