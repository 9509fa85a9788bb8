//! `millrace cluster`: several brokers on this machine, in the foreground.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use millrace_loadgen::Interrupt;
use millrace_loadgen::cluster::{Cluster, Spec};

#[derive(clap::Args)]
pub struct Args {
    /// How many brokers to run
    #[arg(long, default_value_t = 3, value_name = "N")]
    brokers: usize,

    /// Holds broker-0, broker-1 and so on, each with its server.properties, pid, server.log and data
    #[arg(long, default_value = "data/cluster")]
    dir: PathBuf,

    /// Broker i takes clients on PORT+i. Its other ports lie below PORT+100
    #[arg(long, default_value_t = 9092)]
    port: u16,

    /// A setting for every broker
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

pub fn run(Args { brokers, dir, port, settings }: Args) -> Result<()> {
    let binary = std::env::current_exe().context("cannot find this program's own file")?;
    let spec = Spec { binary, dir, brokers, port: Some(port), settings };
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
