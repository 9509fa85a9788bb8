//! What the control plane keeps on disk. The writes run beside the control loop, so a slow disk delays no heartbeat.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use async_channel::{Receiver, Sender};
use millrace_wire::{ClusterId, DirectoryId};

use super::shards::SILENT_CHECKS;
use crate::broker::data_dir::{self, DataDir};
use crate::config::Config;
use crate::quorum::{Storage, Store, StoreId, Stored};
use crate::runtime::disk::{self, Caching, Disk, Io, Volume};
use crate::runtime::process::random_seed;
use crate::runtime::{spawn, unblock};

/// Clears the durable marks of the replicas that were reported as lossy.
pub type ClearLossy = Box<dyn FnOnce(Rc<dyn Disk>) -> Io<()> + Send>;

pub(super) enum Done {
    /// Every store up to this one is durable.
    Stored(StoreId),
    /// The data directory is tied to the cluster.
    Joined,
}

pub(super) struct Files {
    /// After an error, nothing more can be written.
    pub done: Receiver<Result<Done>>,
    results: Sender<Result<Done>>,
    stores: Sender<Store>,
    disk: Rc<dyn Disk>,
    data_dir: Arc<Mutex<DataDir>>,
    clear_lossy: Option<ClearLossy>,
    /// How many checks the write that is under way has seen.
    writing: Rc<Cell<Option<u32>>>,
    has_peers: bool,
}

impl Files {
    pub async fn open(
        config: &Config,
        data_dir: Arc<Mutex<DataDir>>,
        volume: Arc<Volume>,
        clear_lossy: ClearLossy,
    ) -> Result<(Self, Stored)> {
        let disk = disk::patient(disk::open(Caching::Buffered)?, volume);
        // The quorum bounds its unfinished stores itself.
        let (stores, queued) = async_channel::unbounded();
        let (results, done) = async_channel::bounded(1);
        let has_peers =
            config.voters.iter().any(|(id, _)| *id != config.broker_id) || !config.bootstrap_servers.is_empty();
        let (clear_lossy, writing) = (Some(clear_lossy), Rc::default());
        let files = Self { done, results, stores, disk, data_dir, clear_lossy, writing, has_peers };
        let dir = data_dir::quorum_dir(config);
        let opened = Storage::open(files.disk.clone(), &dir, random_seed()).await;
        let (storage, state) = opened.context("cannot open the quorum's log")?;
        ensure!(
            !state.is_empty() || has_peers || files.ids().1.is_none(),
            "{} belongs to a cluster, but {} holds no quorum log and there is no other voter to get it from: correct \
             metadata.log.dir or controller.quorum.bootstrap.servers, or see `millrace quorum recover --help`",
            config.log_dir.display(),
            dir.display()
        );
        let (results, writing) = (files.results.clone(), files.writing.clone());
        spawn(async move {
            if let Err(error) = write_all(storage, queued, &results, &writing).await {
                _ = results.send(Err(error)).await;
            }
        });
        Ok((files, state))
    }

    pub fn ids(&self) -> (DirectoryId, Option<ClusterId>) {
        let data_dir = lock(&self.data_dir);
        (data_dir.directory_id(), data_dir.cluster_id())
    }

    /// To be called once in each `CHECK_INTERVAL`. Returns whether a write is stuck, and others could take over.
    pub fn check(&self) -> bool {
        self.writing.set(self.writing.get().map(|checks| checks.saturating_add(1)));
        self.has_peers && self.writing.get() > Some(SILENT_CHECKS)
    }

    pub fn store(&self, store: Store) {
        // It is closed only after a failure, which `done` reports.
        _ = self.stores.try_send(store);
    }

    pub fn join_cluster(&self, cluster_id: ClusterId) {
        let (data_dir, results) = (self.data_dir.clone(), self.results.clone());
        spawn(async move {
            let joined = unblock(move || lock(&data_dir).join_cluster(cluster_id)).await;
            _ = results.send(joined.unwrap_or_else(|error| Err(error.into())).map(|()| Done::Joined)).await;
        });
    }

    pub fn clear_lossy(&mut self) {
        let Some(clear) = self.clear_lossy.take() else { return };
        let (clearing, results) = (clear(self.disk.clone()), self.results.clone());
        spawn(async move {
            if let Err(error) = clearing.await {
                _ = results.send(Err(error).context("cannot clear the marks of lost replicas")).await;
            }
        });
    }
}

/// Whatever arrives during one write goes into the next, under one sync.
async fn write_all(
    mut storage: Storage,
    queued: Receiver<Store>,
    results: &Sender<Result<Done>>,
    writing: &Cell<Option<u32>>,
) -> Result<()> {
    while let Ok(Store { mut id, record }) = queued.recv().await {
        let mut records = vec![record];
        while let Ok(store) = queued.try_recv() {
            id = store.id;
            records.push(store.record);
        }
        writing.set(Some(0));
        storage = storage.write(records).await.context("cannot write the quorum's log")?;
        writing.set(None);
        _ = results.send(Ok(Done::Stored(id))).await;
    }
    Ok(())
}

fn lock(data_dir: &Mutex<DataDir>) -> MutexGuard<'_, DataDir> {
    data_dir.lock().expect("a panic ends the process")
}
