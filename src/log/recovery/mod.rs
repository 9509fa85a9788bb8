//! Start-up: brings every replica in a data directory to a durable, exact state, and finds those that lost records.

mod inspect;
mod replica;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use millrace_wire::{LeaderEpoch, Offset, PartitionId};
use serde::{Deserialize, Serialize};

use super::LogIdentity;
use super::bounds::Bounds;
use super::checkpoint::{self, Checkpoint, Entry};
use super::journal::format;
use super::layout::{self, CHECKPOINTS, JOURNAL, LOSSY};
use super::segment::{History, Segment, unless_damaged};
use super::wait::concurrently;
use crate::config::TopicSettings;
use crate::runtime::disk::{Access, Disk, SmallFile};
pub(super) use inspect::inspect;
use replica::Replica;

const LOSSY_FILE: SmallFile = SmallFile { kind: "lossy", version: 1 };
const REPLICAS_AT_ONCE: usize = 16;
const MAX_JOURNAL_BYTES: u64 = 1 << 30;

pub struct Recovered {
    pub logs: Vec<RecoveredLog>,
    /// Replicas that may lack records which they once counted as durable. Reported until [`clear_lossy`].
    pub lossy: Vec<PartitionId>,
    /// What the directory held before is unknown, because it is new or its checkpoints are damaged. Every replica
    /// that is assigned to this broker is then lossy. Reported until [`clear_lossy`].
    pub all_lossy: bool,
}

/// A log on its way to the shard that `identity.placement` names.
pub struct RecoveredLog {
    pub identity: LogIdentity,
    pub(super) dir: PathBuf,
    pub(super) generation: u64,
    pub(super) segments: Vec<Segment>,
    pub(super) history: History,
    pub(super) bounds: Bounds,
    pub(super) high_watermark: Offset,
}

impl RecoveredLog {
    pub fn last_epoch(&self) -> LeaderEpoch {
        self.history.epochs.last()
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Lossy {
    all: bool,
    partitions: BTreeSet<PartitionId>,
}

/// By shard count and shard. There is more than one count only after a crash during recovery.
type Checkpoints = BTreeMap<(u16, u16), Checkpoint>;
type Replicas = BTreeMap<PartitionId, Replica>;

/// Prepares `root` for `shards` stores, however many it had before. `defaults` is for indexes that must be rebuilt.
pub async fn recover(disk: &Rc<dyn Disk>, root: &Path, shards: u16, defaults: TopicSettings) -> io::Result<Recovered> {
    for name in [CHECKPOINTS, JOURNAL] {
        disk.create_dir(&root.join(name)).await?;
    }
    let stored = match LOSSY_FILE.load_json::<Lossy>(&**disk, &root.join(LOSSY)).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Lossy { all: true, ..Lossy::default() },
        loaded => loaded?.unwrap_or_default(),
    };
    let mut lossy = stored.clone();
    let mut replicas = open_replicas(disk, root, defaults.index_interval_bytes).await?;
    let checkpoints = load_checkpoints(&**disk, root).await?;
    let complete =
        checkpoints.keys().any(|&(count, _)| (0..count).all(|shard| checkpoints.contains_key(&(count, shard))));
    if !complete && !replicas.is_empty() {
        tracing::warn!("a checkpoint in {} is missing or damaged: no replica here counts as complete", root.display());
    }
    lossy.all |= !complete;
    let sound_journals = replay_journals(&**disk, root, &checkpoints, complete, &mut replicas).await?;
    for (partition, reason) in find_losses(&checkpoints, &sound_journals, disk.boot_id(), &mut replicas) {
        let name = replicas.get(&partition).map_or(partition.to_string(), |found| found.dir().display().to_string());
        tracing::warn!("the replica {name} may have lost records, and must catch up before it leads: {reason}");
        lossy.partitions.insert(partition);
    }

    // Repairs destroy the evidence.
    if lossy != stored {
        LOSSY_FILE.store_json(&**disk, &root.join(LOSSY), &lossy).await?;
    }
    disk.sync_dir(root).await?;
    let repairs = replicas.into_values().map(|replica| {
        let (disk, root) = (disk.clone(), root.to_owned());
        async move { replica.repair(&*disk, &root, complete).await }
    });
    let logs = concurrently(REPLICAS_AT_ONCE, repairs).await?;
    start_checkpoints(disk, root, shards, &logs).await?;
    Ok(Recovered { logs, lossy: lossy.partitions.into_iter().collect(), all_lossy: lossy.all })
}

/// To be called once the controller has taken note of what [`recover`] reported.
pub async fn clear_lossy(disk: &dyn Disk, root: &Path) -> io::Result<()> {
    disk.remove(&root.join(LOSSY)).await?;
    disk.sync_dir(root).await
}

async fn open_replicas(disk: &Rc<dyn Disk>, root: &Path, index_interval: u32) -> io::Result<Replicas> {
    let mut dirs = Vec::new();
    for entry in disk.list(root).await?.into_iter().filter(|entry| entry.is_dir) {
        if layout::is_deleted_dir(&entry.name) {
            disk.remove(&root.join(entry.name)).await?;
        } else if layout::is_replica_dir(&entry.name) {
            dirs.push(root.join(entry.name));
        }
    }
    let opening = dirs.iter().cloned().map(|dir| {
        let disk = disk.clone();
        async move { Replica::open(&*disk, dir, index_interval).await }
    });
    let mut replicas = Replicas::new();
    for (dir, replica) in dirs.iter().zip(concurrently(REPLICAS_AT_ONCE, opening).await?) {
        let Some(replica) = replica else {
            discard_nameless(&**disk, root, dir).await?;
            continue;
        };
        if let Some(twin) = replicas.insert(replica.identity.partition, replica) {
            let (dir, twin) = (dir.display(), twin.dir().display());
            return Err(io::Error::other(format!("{dir} and {twin} hold the same replica: move one of them away")));
        }
    }
    Ok(replicas)
}

/// Removes a directory whose creation was interrupted, and moves any other that has no identity out of the way.
async fn discard_nameless(disk: &dyn Disk, root: &Path, dir: &Path) -> io::Result<()> {
    if disk.list(dir).await?.iter().all(|entry| entry.name == layout::REPLICA) {
        return disk.remove(dir).await;
    }
    let aside = root.join(format!("{:016x}.damaged", fastrand::u64(..)));
    let (from, to) = (dir.display(), aside.display());
    tracing::warn!("moving {from} to {to}: its file `{}` is missing or damaged", layout::REPLICA);
    disk.rename(dir, &aside).await
}

async fn load_checkpoints(disk: &dyn Disk, root: &Path) -> io::Result<Checkpoints> {
    let mut checkpoints = Checkpoints::new();
    for entry in disk.list(&root.join(CHECKPOINTS)).await? {
        if let Some((shard, shards)) = layout::parse_checkpoint_name(&entry.name) {
            let loaded = checkpoint::FORMAT.load_json(disk, &root.join(CHECKPOINTS).join(entry.name)).await;
            checkpoints.extend(unless_damaged(loaded)?.map(|checkpoint| ((shards, shard), checkpoint)));
        }
    }
    Ok(checkpoints)
}

/// Offers journal entries to their replicas, and says which files, by shard and number, were read without damage.
async fn replay_journals(
    disk: &dyn Disk,
    root: &Path,
    checkpoints: &Checkpoints,
    complete: bool,
    replicas: &mut Replicas,
) -> io::Result<BTreeSet<(u16, u8)>> {
    let mut sound = BTreeSet::new();
    for entry in disk.list(&root.join(JOURNAL)).await? {
        let Some((shard, number)) = layout::parse_journal_name(&entry.name) else { continue };
        let in_use = checkpoints.iter().any(|(&(_, of), checkpoint)| of == shard && number < checkpoint.journal_files);
        if complete && !in_use {
            continue;
        }
        let path = layout::journal_file(root, shard, number);
        let bytes =
            disk.open(&path, Access::DirectRead).await?.read(0, entry.length.min(MAX_JOURNAL_BYTES) as usize).await?;
        let contents = format::decode(&path, &bytes)?;
        for entry in contents.entries {
            if let Some(replica) =
                replicas.get_mut(&entry.partition).filter(|found| found.generation == entry.generation)
            {
                replica.offer_journalled(entry.batches);
            }
        }
        sound.extend((!contents.damaged).then_some((shard, number)));
    }
    Ok(sound)
}

fn find_losses(
    checkpoints: &Checkpoints,
    sound_journals: &BTreeSet<(u16, u8)>,
    boot_id: Option<String>,
    replicas: &mut Replicas,
) -> BTreeMap<PartitionId, String> {
    let mut losses = BTreeMap::new();
    for (&(_, shard), checkpoint) in checkpoints {
        let rebooted = boot_id.is_none() || boot_id != checkpoint.boot_id;
        let journal_lost = (0..checkpoint.journal_files).any(|number| !sound_journals.contains(&(shard, number)));
        for &entry in &checkpoint.logs {
            let replica = replicas.get_mut(&entry.partition);
            let causes = [
                (replica.is_none(), "its directory is missing"),
                (journal_lost, "its shard's journal is missing or damaged"),
                (entry.unsynced && rebooted, "it has durability=written, and the machine stopped before the broker"),
            ];
            losses.extend(causes.iter().find(|(holds, _)| *holds).map(|&(_, why)| (entry.partition, why.to_owned())));
            if let Some(replica) = replica.filter(|replica| replica.generation == entry.generation) {
                replica.offer_checkpointed(entry);
            }
        }
    }
    losses.extend(replicas.iter_mut().filter_map(|(&partition, replica)| Some((partition, replica.judge()?))));
    losses
}

/// Gives each shard a checkpoint that voids its journal, and only then removes what other shard counts left.
async fn start_checkpoints(disk: &Rc<dyn Disk>, root: &Path, shards: u16, logs: &[RecoveredLog]) -> io::Result<()> {
    let mut checkpoints: Vec<_> = (0..shards).map(|_| Checkpoint::default()).collect();
    for log in logs {
        checkpoints[usize::from(log.identity.placement.shard(shards))].logs.push(Entry {
            partition: log.identity.partition,
            generation: log.generation,
            durable_offset: log.segments.last().map_or(Offset(0), |last| last.end().offset),
            high_watermark: log.high_watermark,
            unsynced: false,
        });
    }
    let writes = checkpoints.into_iter().zip(0..).map(|(checkpoint, shard)| {
        let (disk, path) = (disk.clone(), layout::checkpoint_file(root, shard, shards));
        async move { checkpoint::FORMAT.store_json(&*disk, &path, &checkpoint).await }
    });
    concurrently(REPLICAS_AT_ONCE, writes).await?;

    let other_count = |name: &str| layout::parse_checkpoint_name(name).is_some_and(|(_, count)| count != shards);
    remove_where(&**disk, &root.join(CHECKPOINTS), other_count).await?;
    let no_shard = |name: &str| layout::parse_journal_name(name).is_some_and(|(shard, _)| shard >= shards);
    remove_where(&**disk, &root.join(JOURNAL), no_shard).await
}

async fn remove_where(disk: &dyn Disk, dir: &Path, obsolete: impl Fn(&str) -> bool) -> io::Result<()> {
    for entry in disk.list(dir).await?.into_iter().filter(|entry| obsolete(&entry.name)) {
        disk.remove(&dir.join(entry.name)).await?;
    }
    disk.sync_dir(dir).await
}
