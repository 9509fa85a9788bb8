//! `millrace cluster`: several brokers on this machine, in the foreground, and the commands about a whole cluster.

mod health;
mod info;

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_client::{BrokerId, Owner};
use millrace_loadgen::cluster::{Cluster, Spec};
use millrace_loadgen::{Interrupt, units};
use millrace_wire::sasl::SecurityProtocol;

use super::client::{self, Brokers, Format};
use super::settings::{self, Edits};
use super::{environment, rebalance};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,

    /// How many brokers to run
    #[arg(long = "brokers", default_value_t = 3, value_name = "N")]
    count: usize,

    /// Holds broker-0, broker-1 and so on, each with its server.properties, pid, server.log and data
    #[arg(long, default_value = "cluster-data")]
    dir: PathBuf,

    /// Broker i takes clients on PORT+i, and serves metrics on PORT+72+i. Its other ports lie below PORT+100
    #[arg(long, default_value_t = 9092)]
    port: u16,

    /// A setting for every broker
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    settings: Vec<String>,

    /// SSL, SASL_PLAINTEXT or SASL_SSL. Certificates and the user admin are made, and clients take DIR/client.properties
    #[arg(long, default_value_t, value_name = "PROTOCOL")]
    security: SecurityProtocol,
}

/// Each has its own `-b`, because `--brokers` without one of them is a number.
#[derive(clap::Subcommand)]
enum Action {
    /// Check the controller, the quorum, the brokers and every partition. Exits with 0 only if all is well
    Health {
        /// Keep checking for so long, as in 60s, until all is well
        #[arg(long, default_value = "0", value_name = "TIME", value_parser = units::duration)]
        wait: Duration,

        #[command(flatten)]
        report: Report,
    },
    /// Print each broker's state, roles and load
    Info(Report),
    /// Even out replicas and leaders over the brokers, with the fewest moves
    Rebalance {
        /// Also raise every topic to so many replicas. Internal topics are always raised to 3, or to the brokers there are
        #[arg(short, long, default_value_t = 1, value_name = "N")]
        replication_factor: u16,

        #[command(flatten)]
        options: rebalance::Options,

        #[command(flatten)]
        brokers: Brokers,
    },
    /// Make another broker the controller, and print its id
    ResignController(Brokers),
    /// Print the settings that were given to every broker at run time
    Settings(Report),
    /// Change every broker's settings, without a restart
    Alter {
        #[command(flatten)]
        edits: Edits,

        #[command(flatten)]
        brokers: Brokers,
    },
}

#[derive(clap::Args)]
struct Report {
    #[arg(long, value_enum, default_value_t)]
    format: Format,

    #[command(flatten)]
    brokers: Brokers,
}

impl Action {
    fn run(self) -> Result<()> {
        match self {
            Self::Health { wait, report: Report { format, brokers } } => {
                client::run(async |output| health::run(&brokers.config()?, wait, format, output).await)
            }
            Self::Info(Report { format, brokers }) => {
                brokers.administer(async |admin, output| info::run(admin, format, output).await)
            }
            Self::Rebalance { replication_factor, options, brokers } => brokers.administer(async |admin, output| {
                rebalance::rebalance(admin, replication_factor.into(), &options, output).await
            }),
            Self::ResignController(brokers) => brokers.administer(async |admin, output| {
                admin.resign_controller().await?;
                Ok(writeln!(output, "{}", admin.metadata().await?.controller)?)
            }),
            Self::Settings(Report { format, brokers }) => {
                brokers.administer(async |admin, output| settings::show(admin, Owner::Cluster, format, output).await)
            }
            Self::Alter { edits, brokers } => {
                brokers.administer(async |admin, _| edits.apply(admin, Owner::Cluster).await)
            }
        }
    }
}

pub fn run(Args { action, count: brokers, dir, port, settings, security }: Args) -> Result<()> {
    if let Some(action) = action {
        return action.run();
    }
    let binary = std::env::current_exe().context("cannot find this program's own file")?;
    let settings = [environment::for_local_brokers()?, settings].concat();
    let spec = Spec { port: Some(port), settings, security, ..Spec::new(binary, dir, brokers) };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut interrupt = Interrupt::catch()?;
        let mut cluster = Cluster::prepare(&spec)?;
        cluster.brokers().iter_mut().try_for_each(|broker| broker.start())?;
        tokio::select! {
            () = interrupt.received() => {}
            failure = supervise(&mut cluster, &spec) => failure?,
        }
        cluster.stop()
    })
}

/// Returns only if the cluster fails to start.
async fn supervise(cluster: &mut Cluster, spec: &Spec) -> Result<()> {
    cluster.wait_until_ready().await?;
    // A script may close the pipe once it has seen this line, or never read it.
    let _ = writeln!(io::stdout(), "ready {}", cluster.bootstrap());
    tracing::info!("the brokers log to {}/broker-*/server.log", spec.dir.display());
    tracing::info!(
        "broker 0 serves http://{}/metrics, and the others the next ports",
        cluster.metrics_endpoint(BrokerId(0))
    );
    cluster.client_file().inspect(|file| tracing::info!("give commands --command-config {}", file.display()));
    loop {
        tokio::time::sleep(Duration::from_millis(100)).await;
        for (id, broker) in cluster.brokers().iter_mut().enumerate() {
            if let Some(status) = broker.poll_exit() {
                let file = broker.config_file();
                tracing::warn!(
                    "broker {id} ended ({status}). To restart it: millrace serve --config {}",
                    file.display()
                );
            }
        }
    }
}
