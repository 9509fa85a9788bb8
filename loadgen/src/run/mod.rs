//! One run: a cluster and fresh topics, the load with its faults, the audit, and the clean-up.
//!
//! Producers and consumers have threads of their own, and write to the `meter`. Everything else shares the main
//! thread through the `stage`.

mod accounts;
mod anatomy;
mod backlog;
mod clients;
mod conduct;
mod consume;
mod disk;
mod faults;
mod groups;
mod intervals;
mod load;
mod local;
mod meter;
mod mid_commit;
mod produce;
mod progress;
mod recorder;
mod schedule;
mod stability;
mod stage;
mod testbed;
mod topics;
mod transact;
mod victim;
mod wipe;
mod workers;

use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use millrace_client::ClientConfig;
use millrace_wire::sasl::SecurityProtocol;
use tokio::task::LocalSet;

use crate::payload::Payloads;
use crate::report::Report;
use crate::workload::{Workload, chaos};
use crate::{Interrupt, SecurityFlags, host, units};
pub(crate) use progress::Progress;
pub use testbed::HOOK_VARIABLES;
use testbed::Testbed;
use topics::Topics;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct Options {
    /// Start this many brokers on this machine
    #[arg(long, value_name = "N", required_unless_present = "brokers", conflicts_with = "brokers")]
    local: Option<usize>,

    /// Use a cluster that is running already
    #[arg(long, short, value_name = "HOST:PORT[,...]")]
    brokers: Option<ClientConfig>,

    /// Where local brokers keep their data, in a new directory that is removed afterwards [default: the first of
    /// $TMPDIR, /var/tmp and . that is on a disk]
    #[arg(long, conflicts_with = "brokers")]
    dir: Option<PathBuf>,

    /// A setting for every local broker. May be repeated
    #[arg(short = 'X', value_name = "KEY=VALUE", conflicts_with = "brokers")]
    settings: Vec<String>,

    /// Secure the local brokers, with certificates and a user made for the run: SSL, SASL_PLAINTEXT or SASL_SSL
    #[arg(long, value_name = "PROTOCOL", conflicts_with = "brokers")]
    security: Option<SecurityProtocol>,

    #[command(flatten)]
    credentials: SecurityFlags,

    /// With -b, the shell command that injects each fault. Its environment has MILLRACE_FAULT, MILLRACE_VICTIM_ID,
    /// MILLRACE_VICTIM_HOST, MILLRACE_VICTIM_PORT and MILLRACE_TOPICS
    #[arg(long, value_name = "COMMAND", conflicts_with = "local")]
    fault_cmd: Option<String>,

    /// The shell command that undoes it, in the same environment. It also runs if the run is interrupted. Only a kill
    /// or a restart can do without it
    #[arg(long, value_name = "COMMAND", conflicts_with = "local", requires = "fault_cmd")]
    heal_cmd: Option<String>,

    /// With -b, a broker's process on this machine, whose CPU time and memory are to be reported. May be repeated
    #[arg(long = "broker-pid", value_name = "PID", conflicts_with = "local")]
    broker_pids: Vec<u32>,

    /// A shell command to run once the backlog is written and before the consumers start, as to empty the page cache
    #[arg(long, value_name = "COMMAND")]
    backlog_cmd: Option<String>,

    /// Stop before all replicas together hold this much. A local run also stops before half of the free space
    #[arg(long, value_parser = units::bytes, value_name = "BYTES")]
    max_disk: Option<u64>,

    /// Leave the topics, or the local brokers' directory, in place
    #[arg(long)]
    keep: bool,
}

impl Options {
    pub(crate) fn local_settings(&mut self) -> Option<&mut Vec<String>> {
        self.local.map(|_| &mut self.settings)
    }

    /// Under `--chaos`, gives the workload a schedule that suits this cluster.
    pub(crate) fn draw_faults(&self, workload: &mut Workload) -> Result<()> {
        if let Some(seed) = workload.chaos_seed {
            let brokers = self.local.context("--chaos needs --local: the generator harms only its own brokers")?;
            workload.faults = chaos::draw(seed, workload, brokers, &self.settings)?;
        }
        Ok(())
    }
}

/// A signal ended the run.
#[derive(Debug, thiserror::Error)]
#[error("interrupted")]
pub(crate) struct Interrupted;

/// What a run is asked to do.
#[derive(Clone, Copy)]
pub(crate) struct Plan<'a> {
    pub options: &'a Options,
    pub workload: &'a Workload,
    pub interval_log: Option<&'a std::path::Path>,
    pub progress: Progress,
}

/// Fails if the load could not begin. Whatever goes wrong after that is in the report.
pub(crate) async fn run(plan: Plan<'_>, interrupt: &mut Interrupt) -> Result<Report> {
    let Plan { options, workload, .. } = plan;
    check_means(options, workload)?;
    let payloads = Arc::new(Payloads::new(workload)?);
    let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let name = format!("loadgen-{seconds}-{:06x}", fastrand::u32(..1 << 24));
    let names: Vec<_> = (0..workload.topics).map(|number| format!("{name}-{number}")).collect();

    options.local.inspect(|brokers| plan.progress.event(format_args!("starting a cluster of {brokers}")));
    let testbed = Rc::new(unless(interrupt, Testbed::open(options, workload, &name, &names)).await?);
    let topics = Rc::new(unless(interrupt, Topics::connect(&testbed.brokers, workload, names)).await?);
    let tasks = LocalSet::new();
    let conducting = tasks.run_until(conduct::conduct(plan, payloads, testbed.clone(), topics.clone()));
    let outcome = unless(interrupt, conducting).await;
    drop(tasks);

    let clean_up = async {
        let mut left = testbed.close().await;
        if !testbed.is_local() {
            left.extend(topics.remove(options.keep).await);
        }
        Ok(left)
    };
    let left_behind = unless(interrupt, clean_up).await.unwrap_or_else(|_| {
        vec![format!("perhaps a harmed broker and the topics {name}-*: the clean-up was interrupted")]
    });
    match outcome {
        Ok(report) => Ok(Report { left_behind, ..report }),
        Err(error) => {
            left_behind.iter().for_each(|what| tracing::warn!("left behind: {what}"));
            Err(testbed.check().err().filter(|_| !error.is::<Interrupted>()).unwrap_or(error))
        }
    }
}

fn check_means(options: &Options, workload: &Workload) -> Result<()> {
    let broker_faults: Vec<_> = workload.faults.iter().filter(|fault| fault.kind.target().is_some()).collect();
    for kind in broker_faults.iter().map(|fault| fault.kind) {
        let fewest = kind.fewest_brokers();
        ensure!(options.local.is_some() || !kind.needs_local_cluster(), "{kind} needs --local");
        ensure!(
            fewest == 1 || options.local.is_none_or(|count| count >= fewest),
            "{kind} needs --local {fewest} or more"
        );
    }
    if options.local.is_none() {
        match (broker_faults.is_empty(), options.fault_cmd.is_some()) {
            (false, false) => bail!("with -b, a fault needs --fault-cmd: the generator signals only its own brokers"),
            (true, true) => bail!("--fault-cmd needs a time to run at, such as --fault kill-leader@8s"),
            _ => {}
        }
    }
    ensure!(options.backlog_cmd.is_none() || workload.backlog_bytes > 0, "--backlog-cmd needs a --backlog");
    for pid in &options.broker_pids {
        ensure!(host::cpu_time(&pid.to_string()).is_some(), "--broker-pid: there is no process {pid} on this machine");
    }
    for fault in broker_faults {
        let can_heal = fault.kind.ends_broker() || options.local.is_some() || options.heal_cmd.is_some();
        ensure!(can_heal, "{} needs a --heal-cmd, or the broker would stay harmed", fault.kind);
    }
    Ok(())
}

async fn unless<T>(interrupt: &mut Interrupt, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        () = interrupt.received() => Err(Interrupted.into()),
        outcome = work => outcome,
    }
}
