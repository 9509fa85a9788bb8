//! Claiming the broker's directories: a lock against a second process, and a marker that says whose they are.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use millrace_wire::{BrokerId, ClusterId, DirectoryId};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::runtime::disk::SmallFile;
use crate::runtime::process::{random_u128, retry_while_held};

const MARKER: &str = "millrace.meta";
/// All that a kill during the first start can leave behind.
const STAGED_MARKER: &str = "millrace.meta.tmp";
/// This version stands for the layout of the whole directory.
const FORMAT: SmallFile = SmallFile { kind: "directory", version: 1 };

/// Where the quorum's log is.
pub fn quorum_dir(config: &Config) -> PathBuf {
    config.metadata_log_dir.join("quorum")
}

/// The quorum's log holds users' credentials. Some volumes have no modes or another owner, so a failure only warns.
pub fn make_quorum_dir_private(config: &Config) {
    let dir = quorum_dir(config);
    if let Err(error) = create_durably(&dir).and_then(|()| fs::set_permissions(&dir, fs::Permissions::from_mode(0o700)))
    {
        tracing::warn!("cannot close {} to other users, who may read credentials there: {error}", dir.display());
    }
}

/// Whether a broker has ever started in this directory.
pub fn is_marked(dir: &Path) -> bool {
    dir.join(MARKER).exists()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Role {
    #[serde(rename = "log.dirs")]
    Data,
    #[serde(rename = "metadata.log.dir")]
    Metadata,
}

impl Role {
    fn setting(self) -> &'static str {
        match self {
            Self::Data => "log.dirs",
            Self::Metadata => "metadata.log.dir",
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Marker {
    role: Role,
    broker_id: BrokerId,
    directory_id: DirectoryId,
    cluster_id: Option<ClusterId>,
}

/// `log.dirs`, and `metadata.log.dir` if that is another. They stay locked until this is dropped. Its methods block.
#[derive(Debug)]
pub struct DataDir {
    data: Claim,
    metadata: Option<Claim>,
}

impl DataDir {
    /// Writes nothing into either directory unless both can be used.
    pub fn open(config: &Config) -> Result<Self> {
        let data = Claim::take(&config.log_dir, Role::Data, config.broker_id)?;
        let is_separate = fs::canonicalize(&config.metadata_log_dir).ok() != Some(fs::canonicalize(&data.path)?);
        let metadata = is_separate.then(|| Claim::take(&config.metadata_log_dir, Role::Metadata, config.broker_id));
        let mut dirs = Self { data, metadata: metadata.transpose()? };
        dirs.mark(dirs.cluster_id())?;
        Ok(dirs)
    }

    /// A directory that was emptied gets a new one, which tells the controller that its replicas are gone.
    pub fn directory_id(&self) -> DirectoryId {
        self.data.marker.directory_id
    }

    /// Makes the directory count as emptied, for when what it held can no longer be told.
    pub fn renew_directory_id(&mut self) -> Result<()> {
        (self.data.marker.directory_id, self.data.is_marked) = (DirectoryId(random_u128()), false);
        self.mark(self.cluster_id())
    }

    /// None until the broker has joined a cluster.
    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.data.marker.cluster_id.or(self.metadata.as_ref().and_then(|claim| claim.marker.cluster_id))
    }

    /// Durably ties the directories to `cluster`, or fails if they belong to another.
    pub fn join_cluster(&mut self, cluster: ClusterId) -> Result<()> {
        self.mark(Some(cluster))
    }

    fn mark(&mut self, cluster: Option<ClusterId>) -> Result<()> {
        let claims: Vec<_> = [&mut self.data].into_iter().chain(&mut self.metadata).collect();
        for Claim { path, marker, .. } in &claims {
            if let Some((own, other)) = marker.cluster_id.zip(cluster).filter(|(own, other)| own != other) {
                bail!(
                    "{} belongs to the cluster {own}, not to {other}: check controller.quorum.voters, log.dirs and \
                     metadata.log.dir, or give this broker an empty directory",
                    path.display()
                );
            }
        }
        for claim in claims.into_iter().filter(|claim| !claim.is_marked || claim.marker.cluster_id != cluster) {
            claim.store(cluster).with_context(|| format!("cannot write {}", claim.path.join(MARKER).display()))?;
        }
        Ok(())
    }
}

#[derive(Debug)]
struct Claim {
    path: PathBuf,
    /// The directory itself is what is locked, so that a refused one gains no file.
    handle: File,
    marker: Marker,
    is_marked: bool,
}

impl Claim {
    fn take(path: &Path, role: Role, broker_id: BrokerId) -> Result<Self> {
        let (shown, setting) = (path.display(), role.setting());
        let handle = create_durably(path).and_then(|()| File::open(path));
        let handle = handle.with_context(|| format!("cannot use {shown} as a directory for {setting}"))?;
        match retry_while_held(ErrorKind::WouldBlock, || Ok(handle.try_lock()?)) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!("{shown} is locked by another process: stop that broker, or choose another {setting}")
            }
            result => result.with_context(|| format!("cannot lock {shown}"))?,
        }
        let stored = read_marker(&path.join(MARKER))?;
        let is_marked = stored.is_some();
        if !is_marked && let Some(file) = foreign_file(path).with_context(|| format!("cannot list {shown}"))? {
            let kafka = if path.join("meta.properties").exists() { ", and looks like Kafka's" } else { "" };
            bail!(
                "{shown} is not empty (it holds {file:?}) and has no {MARKER}{kafka}: set {setting} to an empty directory"
            );
        }
        let marker = stored.unwrap_or_else(|| Marker {
            role,
            broker_id,
            directory_id: DirectoryId(random_u128()),
            cluster_id: None,
        });
        let owner = marker.broker_id;
        ensure!(
            owner == broker_id,
            "{shown} belongs to broker {owner}, but broker.id is {broker_id}: correct broker.id, or choose another {setting}"
        );
        ensure!(marker.role == role, "{shown} was made as {}, so it cannot be {setting}", marker.role.setting());
        Ok(Self { path: path.to_owned(), handle, marker, is_marked })
    }

    fn store(&mut self, cluster_id: Option<ClusterId>) -> io::Result<()> {
        let marker = Marker { cluster_id, ..self.marker };
        let staged = self.path.join(STAGED_MARKER);
        let mut file = File::create(&staged)?;
        file.write_all(&FORMAT.encode((serde_json::to_string(&marker)? + "\n").as_bytes()))?;
        file.sync_all()?;
        fs::rename(staged, self.path.join(MARKER))?;
        self.handle.sync_all()?;
        (self.marker, self.is_marked) = (marker, true);
        Ok(())
    }
}

fn read_marker(path: &Path) -> Result<Option<Marker>> {
    let unreadable = || format!("cannot read {}", path.display());
    let contents = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.with_context(unreadable)?,
    };
    serde_json::from_slice(FORMAT.decode(path, &contents)?).map(Some).with_context(unreadable)
}

fn foreign_file(dir: &Path) -> io::Result<Option<std::ffi::OsString>> {
    let mut names = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name()));
    names.find(|name| !name.as_ref().is_ok_and(|name| name == "lost+found" || name == STAGED_MARKER)).transpose()
}

/// Creates what is missing of `dir`. A synced file would vanish with a parent whose own name was never synced.
fn create_durably(dir: &Path) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    fs::create_dir_all(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(data: &Path, metadata: &Path, broker: i32) -> Result<DataDir> {
        let (log_dir, metadata_log_dir) = (data.to_owned(), metadata.to_owned());
        DataDir::open(&Config { broker_id: BrokerId(broker), log_dir, metadata_log_dir, ..Config::default() })
    }

    #[track_caller]
    fn assert_refused<T: std::fmt::Debug>(result: Result<T>, cause: &str) {
        let error = format!("{:#}", result.unwrap_err());
        assert!(error.contains(cause), "{error}");
    }

    #[test]
    fn a_directory_keeps_its_ids_until_it_is_emptied() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("a/b");
        let mut first = open(&dir, &dir.join("../b"), 1).unwrap();
        let id = first.directory_id();
        first.join_cluster(ClusterId(7)).unwrap();
        assert_refused(open(&dir, &dir, 1), "locked by another process");
        drop(first);

        assert_refused(open(&dir, &dir, 2), "belongs to broker 1");
        let mut again = open(&dir, &dir, 1).unwrap();
        assert_refused(again.join_cluster(ClusterId(8)), "belongs to the cluster");
        assert_eq!((again.directory_id(), again.cluster_id()), (id, Some(ClusterId(7))));
        drop(again);

        fs::remove_file(dir.join(MARKER)).unwrap();
        let emptied = open(&dir, &dir, 1).unwrap();
        assert!(emptied.directory_id() != id && emptied.cluster_id().is_none());
    }

    #[test]
    fn a_foreign_directory_is_refused_and_nothing_is_written() {
        let (ours, kafkas) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        fs::write(kafkas.path().join("meta.properties"), "node.id=0").unwrap();
        assert_refused(open(kafkas.path(), kafkas.path(), 0), "looks like Kafka's");
        assert_refused(open(ours.path(), kafkas.path(), 0), "set metadata.log.dir to an empty directory");
        assert_eq!([&ours, &kafkas].map(|dir| fs::read_dir(dir).unwrap().count()), [0, 1]);
    }

    #[test]
    fn a_kill_while_marking_leaves_a_usable_directory_but_damage_does_not() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path();
        fs::create_dir(dir.join("lost+found")).unwrap();
        fs::write(dir.join(STAGED_MARKER), "millra").unwrap();
        drop(open(dir, dir, 0).unwrap());
        let marker = fs::read_to_string(dir.join(MARKER)).unwrap();
        fs::write(dir.join(MARKER), marker.replace("\"broker_id\":0", "\"broker_id\":1")).unwrap();
        assert_refused(open(dir, dir, 1), "is damaged");
    }

    #[test]
    fn a_separate_metadata_directory_must_match_the_data() {
        let root = tempfile::tempdir().unwrap();
        let [data, metadata, other_data, other_metadata, new] =
            ["a", "b", "c", "d", "e"].map(|name| root.path().join(name));
        open(&data, &metadata, 0).unwrap().join_cluster(ClusterId(1)).unwrap();
        open(&other_data, &other_metadata, 0).unwrap().join_cluster(ClusterId(2)).unwrap();
        assert_refused(open(&data, &other_metadata, 0), "belongs to the cluster");
        assert_refused(open(&metadata, &data, 0), "was made as metadata.log.dir");
        drop(open(&new, &metadata, 0).unwrap());
        assert_eq!(open(&new, &new, 0).unwrap().cluster_id(), Some(ClusterId(1)));
    }
}
