//! Founds a new quorum in the directory of a stopped broker, from whatever is left of the old one.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use millrace_wire::{BrokerId, ClusterId, Revision};

use super::data_dir::{self, DataDir};
use super::peers::{Local, Trust, dial};
use super::startup;
use crate::config::Config;
use crate::controller::nodes::{self, CountNode};
use crate::controller::recovery::{Disaster, Held, Outlook};
use crate::quorum::{Salvage, Storage};
use crate::runtime::disk::{self, Caching, Disk};
use crate::runtime::process::random_seed;
use crate::runtime::{self, Task, probe};

const MAX_EXPORT_BYTES: u64 = 1 << 30;

pub struct Request {
    /// An export, to be used unless the broker's own log is newer.
    pub from: Option<PathBuf>,
    /// Whether the partitions' directories alone will do.
    pub without_metadata: bool,
    pub lost: BTreeSet<BrokerId>,
    pub dry_run: bool,
}

#[derive(serde::Serialize)]
pub struct Report {
    pub broker: BrokerId,
    /// The file that the tree came from, if any.
    pub source: Option<String>,
    pub revision: Revision,
    #[serde(flatten)]
    pub outlook: Outlook,
}

pub fn run(config: &Config, request: &Request) -> Result<Report> {
    let (broker, log_dir, dir) = (config.broker_id, config.log_dir.display(), data_dir::quorum_dir(config));
    ensure!(!request.lost.contains(&broker), "broker {broker} is the survivor, so it cannot be among --lost");
    ensure!(
        request.from.is_some() || data_dir::is_marked(&config.log_dir),
        "{log_dir} holds no broker's data: give the survivor's --config, or an export with --from"
    );
    let mut data_dir = DataDir::open(config)?;
    let (salvage, source) = runtime::block_on(salvage(&dir, data_dir.cluster_id(), request))??;
    let (peers, tree) = (salvage.peers(), salvage.tree());
    let is_known = |id: &&BrokerId| peers.contains_key(id) || tree.get(&nodes::child(nodes::ADMITTED, id)).is_some();
    if let Some(id) = request.lost.iter().find(|id| source.is_some() && !is_known(id)) {
        bail!("--lost names broker {id}, which this cluster never had");
    }
    runtime::block_on(check_all_are_stopped(config, &salvage))??;

    // The journal may hold the only records of a replica, so the logs are recovered as at a start.
    let (logs, lossy) = startup::recover(config, &mut data_dir, probe::check(&config.log_dir)?, 1)?;
    let held = logs.into_iter().flatten().map(|log| {
        let (last_epoch, id) = (log.last_epoch(), log.identity);
        (id.partition, Held { topic: id.topic, placement: id.placement, last_epoch })
    });
    let producer_ids = nodes::read::<CountNode>(tree, nodes::PRODUCER_IDS)?.unwrap_or_default().count;
    let disaster = Disaster {
        survivor: broker,
        held: held.collect(),
        directory: data_dir.directory_id(),
        lossy: lossy.into_iter().collect(),
        lost: request.lost.clone(),
        first_producer_id: beyond(producer_ids, 1_000_000),
        offsets_partitions: config.groups.offsets_partitions,
        transaction_partitions: config.transactions.partitions,
    };
    let (ops, outlook) = disaster.recover(tree)?;
    let report = Report { broker, source, revision: tree.revision(), outlook };

    let cluster_id = salvage.cluster_id();
    let start = (beyond(salvage.term(), 1), Revision(beyond(report.revision.0, 1000)));
    let record = salvage.refound((broker, config.peer_advertised()), random_seed().max(1), start, ops)?;
    if !request.dry_run {
        // The numbers begin at the next second, which another recovery must find behind it.
        std::thread::sleep(Duration::from_secs(1) - Duration::new(0, since_1970().subsec_nanos()));
        data_dir.join_cluster(cluster_id)?;
        data_dir::make_quorum_dir_private(config);
        let replace = async { Storage::begin_anew(&*disk::open(Caching::Buffered)?, &dir, record).await };
        runtime::block_on(replace)?.with_context(|| format!("cannot write to {}", dir.display()))?;
    }
    Ok(report)
}

/// A number that the old quorum cannot have reached, if it counted no more than `per_second`. The clock covers a
/// source that is very old, or that an earlier recovery has used, and the jump covers a clock that is wrong.
fn beyond(known: u64, per_second: u64) -> u64 {
    known.saturating_add(100_000 * per_second).max((since_1970().as_secs() + 1) * per_second)
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

async fn salvage(dir: &Path, cluster: Option<ClusterId>, request: &Request) -> Result<(Salvage, Option<String>)> {
    let disk = disk::open(Caching::Buffered)?;
    let mut found = Vec::new();
    if let Some(path) = &request.from {
        let export = read_export(&*disk, path).await.with_context(|| format!("cannot use {}", path.display()))?;
        found.push((export, path.clone()));
    }
    let otherwise = "give an export with --from, or --without-metadata to go by the partitions' directories alone";
    match Storage::read(&*disk, dir).await {
        Ok(stored) => found.extend(stored.and_then(Salvage::from_stored).map(|own| (own, Storage::path(dir)))),
        Err(error) if request.from.is_some() || request.without_metadata => tracing::warn!("not using: {error}"),
        Err(error) => bail!("{error}. Otherwise {otherwise}"),
    }
    for (salvage, path) in &found {
        if let Some(own) = cluster.filter(|own| *own != salvage.cluster_id()) {
            bail!("{} is of the cluster {}, and this broker of {own}", path.display(), salvage.cluster_id());
        }
    }
    match (found.into_iter().max_by_key(|(salvage, _)| salvage.tree().revision()), cluster) {
        (Some((salvage, path)), _) => Ok((salvage, Some(path.display().to_string()))),
        (None, Some(cluster)) if request.without_metadata => Ok((Salvage::nothing(cluster), None)),
        (None, Some(_)) => bail!("{} holds no quorum log: correct metadata.log.dir, or {otherwise}", dir.display()),
        (None, None) => bail!("this broker has never joined a cluster, so there is nothing to recover from"),
    }
}

async fn read_export(disk: &dyn Disk, path: &Path) -> Result<Salvage> {
    let contents = disk::read_file(disk, path, MAX_EXPORT_BYTES).await?.context("there is no such file")?;
    Ok(Salvage::from_export(path, &contents)?)
}

/// The old quorum would go on beside the new one until they met, and then lose what it had done meanwhile.
async fn check_all_are_stopped(config: &Config, salvage: &Salvage) -> Result<()> {
    let mut peers = salvage.peers();
    config.voters.iter().for_each(|(id, endpoint)| _ = peers.entry(*id).or_insert_with(|| endpoint.clone()));
    peers.remove(&config.broker_id);
    let trust = Trust::load(config, &Default::default())?;
    let ask = |(broker, endpoint)| {
        let local = Local::new(config, trust.clone());
        local.cluster_id.get_or_init(|| salvage.cluster_id());
        Task::spawn(async move {
            dial(&local, broker, &endpoint, None).await.ok().map(|_| format!("broker {broker} at {endpoint}"))
        })
    };
    let mut running = Vec::new();
    for answer in peers.into_iter().map(ask).collect::<Vec<_>>() {
        running.extend(answer.await);
    }
    ensure!(
        running.is_empty(),
        "stop every broker first. Still running: {}. If a majority of the voters has its data, no recovery is needed",
        running.join(", ")
    );
    Ok(())
}
