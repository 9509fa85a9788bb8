//! The engine as a whole, on real files and on a disk that loses what was not synced.

mod appends;
mod cleaning;
mod cleaning_crashes;
mod damage;
mod faults;
mod ledger;
mod model;
mod process;
mod reads;
mod restarts;
mod scrub;
mod transactions;
mod truncation;

use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use bytes::Bytes;
use millrace_wire::batch::{self, BatchBuilder, BatchHeader, Compression, Origin};
use millrace_wire::{LeaderEpoch, Offset, PartitionId, Placement, ProducerEpoch, ProducerId, TopicId};

use super::*;
use crate::config::{Durability, TopicSettings};
use crate::runtime::disk::{self, Caching, Disk};
use crate::runtime::{block_on, timeout};
use process::Process;

const ANY: Offset = Offset(i64::MAX);
/// Sizes that go through the journal, and straight to a segment.
const SMALL: usize = 1000;
const LARGE: usize = 100_000;

/// A broker's storage, which can be stopped in several ways and started again.
struct Broker {
    disk: Rc<dyn Disk>,
    root: PathBuf,
    boot: u32,
    settings: StoreSettings,
    topic: TopicSettings,
    process: Process,
    stores: Vec<Store>,
    lossy: Vec<PartitionId>,
    all_lossy: bool,
}

fn run(test: impl Future<Output = ()>) {
    block_on(timeout(Duration::from_secs(120), test)).unwrap().expect("the test hangs");
}

/// Beside the test binary, because the usual place may be a tmpfs, which ignores O_DIRECT.
fn on_real_files(test: impl AsyncFnOnce(&mut Broker)) {
    let dir = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
    run(async {
        let mut broker = Broker::new(disk::open(Caching::Direct).unwrap(), dir.path()).await;
        test(&mut broker).await;
        broker.kill().await;
    });
}

fn identity(index: i32) -> LogIdentity {
    let placement = Placement { count: index as u64, brokers: 1 };
    LogIdentity { partition: PartitionId { topic: TopicId(7), index }, topic: "orders".to_owned(), placement }
}

impl Broker {
    async fn new(disk: Rc<dyn Disk>, root: &Path) -> Self {
        let mut broker = Self {
            process: Process::new(disk.clone(), 0),
            disk,
            root: root.to_owned(),
            boot: 0,
            settings: StoreSettings { journal_file_bytes: 256 << 10, ..StoreSettings::new(1, 64 << 20) },
            topic: TopicSettings::default(),
            stores: Vec::new(),
            lossy: Vec::new(),
            all_lossy: false,
        };
        broker.start().await;
        assert!(broker.all_lossy, "nothing is known of a new directory");
        broker.acknowledge_losses().await;
        broker
    }

    async fn try_start(&mut self, fuse: Option<u32>) -> io::Result<()> {
        self.process = Process::new(self.disk.clone(), self.boot);
        self.process.0.fuse.set(fuse);
        let (disk, shards) = (Rc::new(self.process.clone()) as Rc<dyn Disk>, self.settings.shards);
        let Recovered { mut logs, lossy, all_lossy } = recover(&disk, &self.root, shards, self.topic).await?;
        for shard in 0..shards {
            let own = logs.extract_if(.., |log| log.identity.placement.shard(shards) == shard).collect();
            self.stores.push(Store::open(disk.clone(), &self.root, shard, self.settings, own));
        }
        (self.lossy, self.all_lossy) = (lossy, all_lossy);
        Ok(())
    }

    async fn start(&mut self) {
        self.try_start(None).await.unwrap();
    }

    async fn acknowledge_losses(&mut self) {
        clear_lossy(&*self.disk, &self.root).await.unwrap();
        (self.lossy, self.all_lossy) = (Vec::new(), false);
    }

    async fn kill(&mut self) {
        self.process.kill().await;
        self.stores.clear();
    }

    async fn stop(&mut self) {
        for store in &self.stores {
            store.close().await.unwrap();
        }
        self.kill().await;
    }

    async fn restart(&mut self) {
        self.stop().await;
        self.start().await;
    }

    async fn crash_and_start(&mut self) {
        self.kill().await;
        self.start().await;
    }

    fn store(&self, identity: &LogIdentity) -> &Store {
        &self.stores[usize::from(identity.placement.shard(self.stores.len() as u16))]
    }

    fn log(&self, index: i32) -> Log {
        self.store(&identity(index)).log(identity(index), self.topic)
    }

    /// Takes the store's events until `done`, which is shown the ones that came last.
    async fn wait(&self, log: &Log, done: impl Fn(&[LogEvent]) -> bool) -> io::Result<()> {
        let mut events = Vec::new();
        while !done(&events) {
            log.0.shard.check()?;
            events = self.store(&log.0.identity).events().await;
        }
        Ok(())
    }

    async fn settle(&self, log: &Log) -> io::Result<()> {
        self.wait(log, |_| log.durable_offset() == log.end_offset()).await
    }

    async fn truncate(&self, log: &Log, offset: Offset) -> io::Result<()> {
        log.truncate(offset);
        let truncated = |event: &_| matches!(event, LogEvent::Truncated(about) if *about == log.0.identity.partition);
        self.wait(log, |events| events.iter().any(truncated)).await
    }

    /// Appends batches of one record, each once the last is durable, and returns them.
    async fn fill(&self, index: i32, count: usize, value_bytes: usize) -> Vec<Bytes> {
        let (log, mut batches) = (self.log(index), Vec::new());
        for _ in 0..count {
            batches.push(append(&log, value_bytes));
            self.settle(&log).await.unwrap();
        }
        batches
    }

    /// Appends to a log of its own until the journal is in use.
    async fn warm_journal(&self) {
        while self.process.did("write", "/journal/").iter().all(|write| write.bytes.start != disk::BLOCK_BYTES) {
            self.fill(99, 1, 1).await;
        }
        self.process.0.trace.take();
    }

    async fn checkpoint(&self) {
        self.stores[0].log(identity(0), self.topic).0.shard.checkpoint().await.unwrap();
    }

    fn file(&self, index: i32, base: i64, extension: &str) -> PathBuf {
        layout::segment_file(&layout::replica_dir(&self.root, &identity(index)), Offset(base), extension)
    }

    fn segments(&self, index: i32) -> Vec<i64> {
        let names = names(&layout::replica_dir(&self.root, &identity(index)));
        names.iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok()).collect()
    }

    async fn assert_holds(&self, index: i32, batches: &[Bytes]) {
        let (log, mut from, mut found) = (self.log(index), Offset(0), Vec::new());
        while from < log.end_offset() {
            let read = log.read(from, ANY, 1 << 20, true).await.unwrap();
            found.extend(contents(&read));
            from = read.next_offset;
        }
        assert!(found == batches.concat(), "the log ends at {from}, and should hold {} batches", batches.len());
    }
}

fn names(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

fn make_batch(offset: Offset, epoch: LeaderEpoch, origin: Origin, timestamps: &[i64], value_bytes: usize) -> Bytes {
    let (mut builder, pattern) = (BatchBuilder::new(), fastrand::u128(..).to_be_bytes());
    let value = pattern[..13].repeat(value_bytes / 13 + 1);
    timestamps.iter().for_each(|&timestamp| builder.push(timestamp, None, Some(&value[..value_bytes]), &[]));
    let mut batch = builder.finish(Compression::None, origin);
    batch::stamp(&mut batch, offset, epoch);
    batch.freeze()
}

/// One record of producer 1, whose sequence is its offset, as is its distance from a fixed time.
fn append_in(log: &Log, epoch: i32, value_bytes: usize) -> Bytes {
    let offset = log.end_offset();
    let origin =
        Origin { producer_id: ProducerId(1), producer_epoch: ProducerEpoch(0), base_sequence: offset.0 as i32 };
    let batch = make_batch(offset, LeaderEpoch(epoch), origin, &[time_of(offset.0)], value_bytes);
    log.append(batch.clone());
    batch
}

fn append(log: &Log, value_bytes: usize) -> Bytes {
    append_in(log, log.last_epoch().0.max(0), value_bytes)
}

/// In the future, so that no segment looks old.
fn time_of(offset: i64) -> i64 {
    9_000_000_000_000 + offset
}

/// The offsets of the batches that the log remembers of producer 1.
fn remembered(log: &Log) -> Vec<i64> {
    log.producer(ProducerId(1)).iter().flat_map(|entry| &entry.batches).map(|batch| batch.base_offset.0).collect()
}

fn contents(read: &Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    for chunk in &read.chunks {
        match chunk {
            Chunk::Memory(part) | Chunk::Copied(part) => bytes.extend_from_slice(part),
            Chunk::File(range) => {
                let mut part = vec![0; range.length];
                range.fd.read_exact_at(&mut part, range.position).unwrap();
                bytes.extend_from_slice(&part);
            }
        }
    }
    assert_eq!(bytes.len(), read.bytes);
    bytes
}

fn length_of(batches: &[Bytes]) -> u64 {
    batches.iter().map(|batch| batch.len() as u64).sum()
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}
