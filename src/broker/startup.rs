//! From a configuration to running threads, and back to an exit status.

use std::rc::Rc;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use async_channel::bounded;
use millrace_wire::PartitionId;

use super::access::InitialUser;
use super::control::driver::{self, ClearLossy, ControlHandle, Progress, Setup, ShardLink};
use super::data_dir::{self, DataDir};
use super::metrics;
use super::peers::{Local, Trust};
use super::security::Doors;
use super::shard::{Common, Inputs, Router, Shard};
use crate::config::{Config, Share};
use crate::log::{self, Recovered, RecoveredLog, Store, StoreSettings};
use crate::runtime::disk::{self, Caching, Volume};
use crate::runtime::net::{Listener, Stream};
use crate::runtime::{self, Task, memory, probe, process};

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
    divide_memory(&mut config, shards)?;
    let mut initial_user = InitialUser::load(&config)?;
    let doors = Doors::open(&config, shards)?;
    let trust = Trust::load(&config, &doors.authorities)?;
    let (clients, peers) = bind(&mut config)?;
    check_exposure(&config, &trust, &peers)?;
    let mut data_dir = DataDir::open(&config)?;
    data_dir::make_quorum_dir_private(&config);
    let caching = probe::check(&config.log_dir)?;
    // Before recovery, which may take longer than a liveness probe allows.
    let watched = metrics::serve(&config)?;
    let (logs, lossy) = recover(&config, &mut data_dir, caching, shards)?;
    let data_dir = Arc::new(Mutex::new(data_dir));

    let volume = Volume::watch(
        config.log_dir.clone(),
        config.min_free_bytes,
        config.disk_fault_file.clone(),
        config.transaction_fault_file.clone(),
    )?;
    let (control, inbox) = ControlHandle::new(Local::new(&config, trust));
    let (router, jobs) = Router::new(shards);
    let common = Arc::new(Common {
        config: config.clone(),
        router,
        clients: Arc::default(),
        control: control.clone(),
        doors,
        throttle: Default::default(),
        meters: Default::default(),
        volume: volume.clone(),
    });
    watched.get_or_init(|| common.clone());
    let (finished, outcomes) = mpsc::channel();
    let (mut links, mut clients) = (Vec::new(), clients);
    for (((index, cpu), jobs), logs) in (0..).zip(cpus).zip(jobs).zip(logs) {
        let (commands, connections) = (bounded(QUEUED_COMMANDS), bounded(QUEUED_CONNECTIONS));
        let progress = Arc::new(Progress::default());
        links.push(ShardLink { commands: commands.0, connections: connections.0, progress: progress.clone() });
        let inputs = Inputs { commands: commands.1, connections: connections.1, jobs, progress };
        let (common, finished, clients) = (common.clone(), finished.clone(), std::mem::take(&mut clients));
        let initial_user = initial_user.take();
        runtime::spawn_executor(&format!("shard-{index}"), cpu, async move || {
            let serve = async {
                let settings = store_settings(&common.config, shards);
                let disk = disk::patient(disk::open(caching)?, common.volume.clone());
                let store = Store::open(disk, &common.config.log_dir, index, settings, logs);
                let shard = Shard::new(index, common, store);
                let accepting = |(socket, name)| Task::spawn(accept_clients(shard.clone(), socket, name, accept));
                let _accepting: Vec<_> = clients.into_iter().map(accepting).collect();
                let _creating = initial_user.map(|user| Task::spawn(user.create(shard.clone())));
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

fn divide_memory(config: &mut Config, shards: u16) -> Result<()> {
    let available = memory::available_bytes();
    config.divide_memory(shards, available)?;
    let (total, available) = (config.memory.total_bytes >> 20, available >> 20);
    if total > available {
        tracing::warn!("this broker may use {total} MiB and can get only {available} MiB: lower memory or shards");
    }
    Ok(())
}

fn store_settings(config: &Config, shards: u16) -> StoreSettings {
    let mut settings = StoreSettings::new(shards, config.cache_bytes);
    settings.index_cache_bytes = config.memory.bytes(Share::INDEXES);
    settings.journal_file_bytes = settings.journal_file_bytes.min(config.memory.journal_file_bytes());
    settings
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

/// It goes by the address that was bound, since a name does not show where it leads.
fn check_exposure(config: &Config, trust: &Trust, peers: &Listener) -> Result<()> {
    let address = peers.local_addr()?;
    ensure!(
        !trust.is_blind() || address.ip().to_canonical().is_loopback() || config.security.allows_unauthenticated_peers,
        "the peer port would listen on {address}, where whoever reaches it could read and change all data: set \
         cluster.secret.file, or peer.security.protocol=SSL, or on a network that you trust \
         peer.allow.unauthenticated=true"
    );
    Ok(())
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
    shard.until_users_are_loaded().await;
    let addresses: Vec<_> = config.listeners.iter().map(|listener| listener.advertised.to_string()).collect();
    let (broker, addresses, shards) = (config.broker_id, addresses.join(" and "), router.shards());
    tracing::info!("broker {broker} is ready on {addresses}, with {shards} shard(s)");
}

/// The most client connections, and what decides that.
fn connection_limit(config: &Config) -> (usize, &'static str) {
    // A log that cannot open a file stops the broker. Segments take a quarter of the descriptors, and pipes an eighth.
    let descriptors = (process::descriptor_limit() / 2) as usize;
    (config.max_connections, "max.connections")
        .min((config.memory.connections, "the setting memory"))
        .min((descriptors, "the descriptor limit (ulimit -n)"))
}

/// Deals connections out to the shards in turn. One too many is closed at once, so that its client tries elsewhere.
async fn accept_clients(shard: Rc<Shard>, listener: Listener, name: Arc<str>, accept: Accept) {
    let Common { config, router, clients, .. } = &*shard.common;
    let (mut warned_at, mut next) = (None::<Instant>, 0);
    loop {
        let (stream, name) = (listener.accept().await, name.clone());
        let (limit, cause) = connection_limit(config);
        // The first reference is not a connection's.
        if Arc::strong_count(clients) <= limit {
            stream.count_in(clients);
            router.send(next, move |shard| accept(shard, stream, name)).await;
            next = (next + 1) % router.shards();
        } else if warned_at.is_none_or(|at| at.elapsed() > FULL_WARNING_INTERVAL) {
            tracing::warn!("cannot accept more clients: {cause} allows {limit} connections, so new ones are closed");
            warned_at = Some(Instant::now());
        }
    }
}
