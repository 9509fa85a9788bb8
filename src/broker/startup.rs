//! From a configuration to running threads, and back to an exit status.

use std::rc::Rc;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use async_channel::bounded;
use millrace_wire::{PartitionId, Revision};

use super::control::driver::{self, ClearLossy, ControlHandle, Progress, Setup, ShardLink};
use super::data_dir::DataDir;
use super::shard::{Common, Inputs, Router, Shard};
use crate::config::Config;
use crate::log::{self, Recovered, RecoveredLog, Store, StoreSettings};
use crate::runtime::disk::{self, Caching, Volume};
use crate::runtime::net::{Listener, Stream};
use crate::runtime::{self, Task, probe, process};

const FULL_PAUSE: Duration = Duration::from_millis(20);
const FULL_WARNING_INTERVAL: Duration = Duration::from_secs(60);
const QUEUED_COMMANDS: usize = 256;
const QUEUED_CONNECTIONS: usize = 256;

/// Takes over a client's new connection, on the shard that it is given. The string names its listener.
pub type Accept = fn(&Rc<Shard>, Stream, Arc<str>);

type NamedListener = (Listener, Arc<str>);

/// Runs a broker until SIGTERM or SIGINT, or until any part of it fails.
pub fn run(mut config: Config, accept: Accept) -> Result<()> {
    let cpus = process::shard_cpus(config.shards, &config.cpus)?;
    let shards = cpus.len() as u16;
    let (clients, peers) = bind(&mut config)?;
    let mut data_dir = DataDir::open(&config)?;
    let caching = probe::check(&config.log_dir)?;
    let (logs, lossy) = recover(&config, &mut data_dir, caching, shards)?;
    let data_dir = Arc::new(Mutex::new(data_dir));

    let volume = Volume::watch(config.log_dir.clone(), config.min_free_bytes, config.disk_fault_file.clone())?;
    let (control, inbox) = ControlHandle::new(&config);
    let (router, jobs) = Router::new(shards);
    let common = Arc::new(Common {
        config: config.clone(),
        router,
        clients: Arc::default(),
        control: control.clone(),
        throttle: Default::default(),
        volume: volume.clone(),
    });
    let (finished, outcomes) = mpsc::channel();
    let (mut links, mut clients) = (Vec::new(), clients);
    for (((index, cpu), jobs), logs) in (0..).zip(cpus).zip(jobs).zip(logs) {
        let (commands, connections) = (bounded(QUEUED_COMMANDS), bounded(QUEUED_CONNECTIONS));
        let progress = Arc::new(Progress::default());
        links.push(ShardLink { commands: commands.0, connections: connections.0, progress: progress.clone() });
        let inputs = Inputs { commands: commands.1, connections: connections.1, jobs, progress };
        let (common, finished, clients) = (common.clone(), finished.clone(), std::mem::take(&mut clients));
        runtime::spawn_executor(&format!("shard-{index}"), cpu, async move || {
            let serve = async {
                let settings = StoreSettings::new(shards, common.config.cache_bytes);
                let disk = disk::patient(disk::open(caching)?, common.volume.clone());
                let store = Store::open(disk, &common.config.log_dir, index, settings, logs);
                let shard = Shard::new(index, common, store);
                let accepting = |(socket, name)| Task::spawn(accept_clients(shard.clone(), socket, name, accept));
                let _accepting: Vec<_> = clients.into_iter().map(accepting).collect();
                let _announcing = (index == 0).then(|| Task::spawn(announce(shard.clone())));
                shard.run(inputs).await
            };
            _ = finished.send(serve.await.with_context(|| format!("shard {index} has failed")));
        })?;
    }

    let (root, data_dir_lock) = (config.log_dir.clone(), data_dir.clone());
    runtime::spawn_executor("control", None, async move || {
        let clear_lossy: ClearLossy = Box::new(|disk| Box::pin(async move { log::clear_lossy(&*disk, &root).await }));
        let setup = Setup { config, data_dir, volume, listener: peers, shards: links, lossy, clear_lossy, inbox };
        _ = finished.send(driver::run(setup).await);
    })?;
    process::on_stop_signal(move |signal| {
        tracing::info!("stopping on {signal}");
        control.stop();
    })?;

    // After a failure the other threads may still be writing, so the lock stays until the process ends.
    std::mem::forget(data_dir_lock);
    outcomes.iter().take(usize::from(shards) + 1).collect()
}

/// Also replaces a peer port of 0 by the one that the kernel chose.
fn bind(config: &mut Config) -> Result<(Vec<NamedListener>, Listener)> {
    let clients = config.listeners.iter().map(|listener| {
        let socket = Listener::bind(&listener.address).context("cannot take clients (see the setting listeners)")?;
        Ok((socket, listener.name.as_str().into()))
    });
    let clients = clients.collect::<Result<_>>()?;
    let peers = Listener::bind(&config.peer_listener)
        .context("cannot take peers (see the settings controller.quorum.voters and peer.listener)")?;
    config.peer_listener.port = peers.local_addr()?.port();
    Ok((clients, peers))
}

/// Each shard's logs, and the replicas that have lost records.
pub(super) fn recover(
    config: &Config,
    data_dir: &mut DataDir,
    caching: Caching,
    shards: u16,
) -> Result<(Vec<Vec<RecoveredLog>>, Vec<PartitionId>)> {
    let recovering =
        async { log::recover(&disk::open(caching)?, &config.log_dir, shards, config.topic_defaults).await };
    let Recovered { logs, lossy, all_lossy } =
        runtime::block_on(recovering)?.with_context(|| format!("cannot recover {}", config.log_dir.display()))?;
    if all_lossy {
        data_dir.renew_directory_id()?;
    }
    let mut by_shard: Vec<_> = (0..shards).map(|_| Vec::new()).collect();
    logs.into_iter().for_each(|log| by_shard[usize::from(log.identity.placement.shard(shards))].push(log));
    Ok((by_shard, lossy))
}

async fn announce(shard: Rc<Shard>) {
    let Common { config, router, .. } = &*shard.common;
    shard.metadata_where(|revision| revision > Revision(0)).await;
    let addresses: Vec<_> = config.listeners.iter().map(|listener| listener.advertised.to_string()).collect();
    let (broker, addresses, shards) = (config.broker_id, addresses.join(" and "), router.shards());
    tracing::info!("broker {broker} is ready on {addresses}, with {shards} shard(s)");
}

/// Deals connections out to the shards in turn.
async fn accept_clients(shard: Rc<Shard>, listener: Listener, name: Arc<str>, accept: Accept) {
    let Common { router, clients, .. } = &*shard.common;
    // A log that cannot open a file stops the broker. Segments take a quarter, and a client may need a pipe as well.
    let is_full = || Arc::strong_count(clients) as u64 > process::descriptor_limit() / 4;
    let mut warned_at: Option<Instant> = None;
    for next in (0..router.shards()).cycle() {
        while is_full() {
            if warned_at.is_none_or(|at| at.elapsed() > FULL_WARNING_INTERVAL) {
                tracing::warn!("cannot accept more clients: they hold a quarter of the descriptor limit (ulimit -n)");
                warned_at = Some(Instant::now());
            }
            runtime::sleep(FULL_PAUSE).await;
        }
        let (stream, name) = (listener.accept().await.counted_in(clients), name.clone());
        router.send(next, move |shard| accept(shard, stream, name)).await;
        runtime::yield_if_needed().await;
    }
}
