//! The cluster under test, and the means to harm and heal its brokers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use millrace_client::{BrokerId, ClientConfig, Endpoint};

use super::disk::Scratch;
use super::{Options, local};
use crate::cluster::{Cluster, Spec};
use crate::host;
use crate::report::Filesystem;
use crate::workload::{FaultKind, Harm, Workload};

const COMMAND_LIMIT: Duration = Duration::from_secs(60);

/// A fault that has been injected.
#[derive(Clone)]
pub(super) struct Wound {
    pub kind: FaultKind,
    pub broker: BrokerId,
    pub endpoint: Endpoint,
    /// The rest of the cluster for `kill-all`, and the far end for `cut-link`.
    pub others: Vec<BrokerId>,
    /// The victim's place in the quorum, if it votes and its disk is wiped.
    pub lost_raft_id: Option<u64>,
}

impl Wound {
    pub fn brokers(&self) -> impl Iterator<Item = BrokerId> {
        [self.broker].into_iter().chain(self.others.iter().copied())
    }
}

enum Means {
    /// The brokers are declared first so that they are gone before their directory is removed.
    Local {
        cluster: RefCell<Cluster>,
        scratch: Scratch,
    },
    Commands {
        fault: Option<String>,
        heal: Option<String>,
        topics: String,
        pids: Vec<u32>,
    },
}

pub(super) struct Testbed {
    pub brokers: ClientConfig,
    means: Means,
    wounds: RefCell<BTreeMap<BrokerId, Wound>>,
}

impl Testbed {
    pub async fn open(options: &Options, workload: &Workload, name: &str, topics: &[String]) -> Result<Self> {
        let (brokers, means) = match (options.local, &options.brokers) {
            (Some(brokers), _) => {
                let scratch = Scratch::create(options.dir.as_deref(), &format!("millrace-{name}"), options.keep)?;
                let binary = std::env::current_exe().context("cannot find this program's own file")?;
                // Only a run that needs them pays for the proxy and the faulty disks.
                let needs = |harm| workload.faults.iter().any(|fault| fault.kind.harm() == harm);
                let (settings, proxied, faulty_disks) =
                    (options.settings.clone(), needs(Harm::Cut), needs(Harm::Stall));
                let faulty_coordinators = workload.faults.iter().any(|fault| fault.kind == FaultKind::KillMidCommit);
                let spec = Spec {
                    settings,
                    proxied,
                    faulty_disks,
                    faulty_coordinators,
                    security: options.security.unwrap_or_default(),
                    ..Spec::new(binary, &scratch.path, brokers)
                };
                let cluster = Cluster::start(&spec).await?;
                (cluster.client_config(), Means::Local { cluster: cluster.into(), scratch })
            }
            (None, brokers) => {
                let (fault, heal) = (options.fault_cmd.clone(), options.heal_cmd.clone());
                (
                    ClientConfig {
                        security: options.credentials.resolve()?,
                        ..brokers.clone().context("give --local or -b")?
                    },
                    Means::Commands { fault, heal, topics: topics.join(","), pids: options.broker_pids.clone() },
                )
            }
        };
        Ok(Self { brokers, means, wounds: RefCell::default() })
    }

    pub fn is_local(&self) -> bool {
        matches!(self.means, Means::Local { .. })
    }

    /// Of a local cluster.
    pub fn filesystem(&self) -> Result<Option<Filesystem>> {
        let Means::Local { scratch, .. } = &self.means else { return Ok(None) };
        host::filesystem(&scratch.path).map(Some)
    }

    /// Of a local cluster, or those that the user named.
    pub fn pids(&self) -> Vec<u32> {
        match &self.means {
            Means::Local { cluster, .. } => cluster.borrow_mut().brokers().iter().filter_map(|it| it.pid()).collect(),
            Means::Commands { pids, .. } => pids.clone(),
        }
    }

    /// Fails if a local broker has ended without being killed.
    pub fn check(&self) -> Result<()> {
        let Means::Local { cluster, .. } = &self.means else { return Ok(()) };
        let wounds = self.wounds.borrow();
        cluster.borrow_mut().check_running_except(|id| wounds.get(&id).is_some_and(|wound| wound.kind.ends_broker()))
    }

    pub fn wounded(&self) -> Vec<BrokerId> {
        self.wounds.borrow().keys().copied().collect()
    }

    /// Has a local broker's coordinators hold their markers back, until it is told otherwise or healed.
    pub fn hold_markers(&self, broker: BrokerId, hold: bool) -> Result<()> {
        let Means::Local { cluster, .. } = &self.means else {
            anyhow::bail!("only a local broker can hold markers back")
        };
        local::hold_markers(cluster, broker, hold)
    }

    pub async fn harm(&self, wound: &Wound) -> Result<()> {
        // Noted first, since a command that fails or is interrupted may have done its harm all the same.
        self.wounds.borrow_mut().extend(wound.brokers().map(|id| (id, wound.clone())));
        match &self.means {
            Means::Local { cluster, .. } => local::harm(cluster, wound).await,
            Means::Commands { fault, topics, .. } => run("--fault-cmd", fault.as_deref(), wound, topics).await,
        }
    }

    /// Returns the bytes that a local cut dropped.
    pub async fn heal(&self, wound: &Wound) -> Result<Option<u64>> {
        let dropped_bytes = match &self.means {
            Means::Local { cluster, .. } => local::heal(cluster, wound).await?,
            Means::Commands { heal, topics, .. } => {
                run("--heal-cmd", heal.as_deref(), wound, topics).await.map(|()| None)?
            }
        };
        self.wounds.borrow_mut().retain(|&id, _| wound.brokers().all(|healed| healed != id));
        Ok(dropped_bytes)
    }

    /// Heals what an interrupted run or a failed cure has left harmed, and ends a local cluster. Returns what is left behind.
    pub async fn close(&self) -> Vec<String> {
        let (mut left, wounds) = (Vec::new(), self.wounds.borrow().clone());
        match &self.means {
            Means::Local { cluster, scratch } if scratch.keep => {
                // A broker that is cut off, or whose disk is stalled, cannot stop cleanly.
                for wound in wounds.values().filter(|wound| !wound.kind.ends_broker()) {
                    let _ = self.heal(wound).await;
                }
                if let Err(error) = cluster.borrow_mut().stop() {
                    tracing::warn!("{error:#}");
                }
                left.push(format!("the directory {}", scratch.path.display()));
            }
            Means::Local { .. } => {}
            Means::Commands { .. } => {
                for wound in wounds.values() {
                    if let Err(error) = self.heal(wound).await {
                        left.push(format!("broker {}, perhaps still harmed: {error:#}", wound.broker));
                    }
                }
            }
        }
        left
    }
}

/// What the user's commands find in their environment.
pub const HOOK_VARIABLES: [&str; 5] =
    ["MILLRACE_FAULT", "MILLRACE_VICTIM_ID", "MILLRACE_VICTIM_HOST", "MILLRACE_VICTIM_PORT", "MILLRACE_TOPICS"];

async fn run(option: &str, script: Option<&str>, wound: &Wound, topics: &str) -> Result<()> {
    let Wound { kind, broker, endpoint, .. } = wound;
    let values =
        [kind.to_string(), broker.to_string(), endpoint.host.clone(), endpoint.port.to_string(), topics.into()];
    shell(option, &format!("broker {broker}"), script, HOOK_VARIABLES.into_iter().zip(values)).await
}

/// What the cluster told us reaches the command only through its environment, so it cannot become shell code.
pub(super) async fn shell(
    option: &str,
    subject: &str,
    script: Option<&str>,
    environment: impl IntoIterator<Item = (&'static str, String)>,
) -> Result<()> {
    let Some(script) = script else { return Ok(()) };
    let mut command = tokio::process::Command::new("sh");
    command.args(["-c", script]).stdin(Stdio::null()).stdout(std::io::stderr()).kill_on_drop(true).envs(environment);
    let status = tokio::time::timeout(COMMAND_LIMIT, command.status()).await.ok();
    let status = status.with_context(|| format!("{option} did not finish within {COMMAND_LIMIT:?}"))?;
    let status = status.with_context(|| format!("cannot run {option}"))?;
    ensure!(status.success(), "{option} failed for {subject} ({status})");
    Ok(())
}
