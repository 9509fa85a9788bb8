//! The cluster under test, and the means to harm and heal its brokers.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use millrace_client::{BrokerId, ClientConfig, Endpoint};
use rustix::process::Signal;

use super::Options;
use super::disk::Scratch;
use crate::cluster::{Cluster, Spec};
use crate::host;
use crate::report::Filesystem;
use crate::workload::FaultKind;

const COMMAND_LIMIT: Duration = Duration::from_secs(60);

/// A fault that has been injected.
#[derive(Clone)]
pub(super) struct Wound {
    pub kind: FaultKind,
    pub broker: BrokerId,
    pub endpoint: Endpoint,
}

enum Means {
    /// The brokers are declared first so that they are gone before their directory is removed.
    Signals {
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
    pub async fn open(options: &Options, name: &str, topics: &[String]) -> Result<Self> {
        let (brokers, means) = match (options.local, &options.brokers) {
            (Some(brokers), _) => {
                let scratch = Scratch::create(options.dir.as_deref(), &format!("millrace-{name}"), options.keep)?;
                let binary = std::env::current_exe().context("cannot find this program's own file")?;
                let spec = Spec { settings: options.settings.clone(), ..Spec::new(binary, &scratch.path, brokers) };
                let cluster = Cluster::start(&spec).await?;
                (ClientConfig::new(cluster.endpoints()), Means::Signals { cluster: cluster.into(), scratch })
            }
            (None, brokers) => {
                let (fault, heal) = (options.fault_cmd.clone(), options.heal_cmd.clone());
                (
                    brokers.clone().context("give --local or -b")?,
                    Means::Commands { fault, heal, topics: topics.join(","), pids: options.broker_pids.clone() },
                )
            }
        };
        Ok(Self { brokers, means, wounds: RefCell::default() })
    }

    pub fn is_local(&self) -> bool {
        matches!(self.means, Means::Signals { .. })
    }

    /// Of a local cluster.
    pub fn filesystem(&self) -> Result<Option<Filesystem>> {
        let Means::Signals { scratch, .. } = &self.means else { return Ok(None) };
        host::filesystem(&scratch.path).map(Some)
    }

    /// Of a local cluster, or those that the user named.
    pub fn pids(&self) -> Vec<u32> {
        match &self.means {
            Means::Signals { cluster, .. } => cluster.borrow_mut().brokers().iter().filter_map(|it| it.pid()).collect(),
            Means::Commands { pids, .. } => pids.clone(),
        }
    }

    /// Fails if a local broker has ended without being killed.
    pub fn check(&self) -> Result<()> {
        let Means::Signals { cluster, .. } = &self.means else { return Ok(()) };
        let wounds = self.wounds.borrow();
        cluster.borrow_mut().check_running_except(|id| wounds.get(&id).is_some_and(|wound| wound.kind.ends_broker()))
    }

    pub fn wounded(&self) -> Vec<BrokerId> {
        self.wounds.borrow().keys().copied().collect()
    }

    pub async fn harm(&self, wound: &Wound) -> Result<()> {
        // Noted first, since a command that fails or is interrupted may have done its harm all the same.
        self.wounds.borrow_mut().insert(wound.broker, wound.clone());
        match &self.means {
            Means::Signals { cluster, .. } if wound.kind == FaultKind::Restart => stop(cluster, wound.broker).await,
            Means::Signals { cluster, .. } => {
                let signal = if wound.kind.ends_broker() { Signal::KILL } else { Signal::STOP };
                cluster.borrow_mut().broker(wound.broker).signal(signal)
            }
            Means::Commands { fault, topics, .. } => run("--fault-cmd", fault.as_deref(), wound, topics).await,
        }
    }

    pub async fn heal(&self, wound: &Wound) -> Result<()> {
        let outcome = match &self.means {
            Means::Signals { cluster, .. } => {
                let mut cluster = cluster.borrow_mut();
                let broker = cluster.broker(wound.broker);
                if wound.kind.ends_broker() {
                    // It has had its signal, so this only waits for it, and fails if it is gone already.
                    let _ = broker.kill();
                    broker.start()
                } else {
                    broker.thaw()
                }
            }
            Means::Commands { heal, topics, .. } => run("--heal-cmd", heal.as_deref(), wound, topics).await,
        };
        outcome?;
        self.wounds.borrow_mut().remove(&wound.broker);
        Ok(())
    }

    /// Heals what an interrupted run or a failed cure has left harmed, and ends a local cluster. Returns what is left behind.
    pub async fn close(&self) -> Vec<String> {
        let mut left = Vec::new();
        match &self.means {
            Means::Signals { cluster, scratch } if scratch.keep => {
                if let Err(error) = cluster.borrow_mut().stop() {
                    tracing::warn!("{error:#}");
                }
                left.push(format!("the directory {}", scratch.path.display()));
            }
            Means::Signals { .. } => {}
            Means::Commands { .. } => {
                let wounds = self.wounds.borrow().clone();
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

/// Sends SIGTERM and waits for a clean exit, without holding up the thread that measures.
async fn stop(cluster: &RefCell<Cluster>, id: BrokerId) -> Result<()> {
    cluster.borrow_mut().broker(id).signal(Signal::TERM)?;
    let exit = async {
        loop {
            if let Some(status) = cluster.borrow_mut().broker(id).exit_status() {
                return status;
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    let status = tokio::time::timeout(COMMAND_LIMIT, exit).await.ok();
    let status = status.with_context(|| format!("broker {id} ignored SIGTERM for {COMMAND_LIMIT:?}"))?;
    let last_words = || cluster.borrow_mut().broker(id).log_tail();
    ensure!(status.success(), "broker {id} did not stop cleanly ({status}):\n{}", last_words());
    Ok(())
}

async fn run(option: &str, script: Option<&str>, wound: &Wound, topics: &str) -> Result<()> {
    let environment = [
        ("MILLRACE_FAULT", wound.kind.to_string()),
        ("MILLRACE_VICTIM_ID", wound.broker.to_string()),
        ("MILLRACE_VICTIM_HOST", wound.endpoint.host.clone()),
        ("MILLRACE_VICTIM_PORT", wound.endpoint.port.to_string()),
        ("MILLRACE_TOPICS", topics.to_owned()),
    ];
    shell(option, &format!("broker {}", wound.broker), script, environment).await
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
