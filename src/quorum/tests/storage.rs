//! The voter's file, on a real filesystem and on one that fails.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::{fs, slice};

use millrace_wire::BrokerId;
use millrace_wire::Revision;
use millrace_wire::quorum::{LogEntry, PeerAddress, QuorumSnapshot, RaftMember, StoredRecord};

use crate::quorum::{Storage, Stored};
use crate::runtime::block_on;
use crate::runtime::disk::memory::{Fault, MemoryDisk};
use crate::runtime::disk::{self, Caching, SmallFile};

const RAFT_ID: u64 = 77;

fn entries(first_index: u64, term: u64, count: usize) -> StoredRecord {
    let entries = vec![LogEntry { term, ..LogEntry::default() }; count];
    StoredRecord { raft_id: RAFT_ID, term, vote: term, commit: first_index - 1, snapshot: None, first_index, entries }
}

fn snapshot(revision: u64) -> StoredRecord {
    let members = vec![RaftMember { broker: BrokerId(0), raft_id: RAFT_ID, learner: false }];
    let voters = vec![PeerAddress { broker: BrokerId(0), endpoint: Default::default() }];
    let snapshot =
        QuorumSnapshot { revision: Revision(revision), term: 1, members, voters, ..QuorumSnapshot::default() };
    StoredRecord { snapshot: Some(snapshot), ..entries(revision + 1, 1, 1) }
}

fn in_memory(records: &[StoredRecord]) -> Stored {
    let mut stored = Stored::new(RAFT_ID);
    records.iter().for_each(|record| stored.apply(record.clone()).unwrap());
    stored
}

struct Fixture {
    _root: tempfile::TempDir,
    dir: PathBuf,
    file: PathBuf,
}

impl Fixture {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("quorum");
        Self { _root: root, file: dir.join("raft.log"), dir }
    }

    async fn open(&self, raft_id: u64) -> io::Result<(Storage, Stored)> {
        Storage::open(disk::open(Caching::Buffered)?, &self.dir, raft_id).await
    }

    async fn read(&self) -> io::Result<Stored> {
        Ok(self.open(1).await?.1)
    }

    /// Returns the file's contents.
    async fn write(&self, records: &[StoredRecord]) -> Vec<u8> {
        let (storage, _) = self.open(RAFT_ID).await.unwrap();
        storage.write(records.to_vec()).await.unwrap();
        fs::read(&self.file).unwrap()
    }
}

#[test]
fn the_file_gives_back_its_raft_id_and_what_was_written() {
    let test = async {
        let fixture = Fixture::new();
        let (mut storage, _) = fixture.open(RAFT_ID).await.unwrap();
        assert_eq!(fixture.read().await.unwrap(), Stored::new(RAFT_ID));

        let records = [snapshot(1), entries(3, 2, 500), entries(400, 3, 2), snapshot(400), entries(402, 4, 1)];
        let mut lengths = Vec::new();
        for (done, record) in records.iter().enumerate() {
            storage = storage.write(vec![record.clone()]).await.unwrap();
            assert_eq!(fixture.read().await.unwrap(), in_memory(&records[..=done]));
            lengths.push(fs::metadata(&fixture.file).unwrap().len());
        }
        assert!(lengths[3] < lengths[2] / 10, "a snapshot truncates the log");

        let at_once = Fixture::new();
        at_once.write(&records).await;
        assert_eq!(at_once.read().await.unwrap(), in_memory(&records));
    };
    block_on(test).unwrap();
}

#[test]
fn a_torn_last_write_is_dropped_whole_and_the_log_goes_on() {
    let test = async {
        let fixture = Fixture::new();
        let synced = fixture.write(&[snapshot(1)]).await.len();
        let whole = fixture.write(&[entries(3, 2, 2), entries(5, 2, 2)]).await;
        for tear in (synced + 1..whole.len()).step_by(23) {
            let start_missing = [&whole[..synced], &vec![0; tear - synced], &whole[tear..]].concat();
            for torn in [&whole[..tear], &start_missing] {
                fs::write(&fixture.file, torn).unwrap();
                assert_eq!(fixture.read().await.unwrap(), in_memory(&[snapshot(1)]));
            }
        }
        fixture.write(&[entries(3, 3, 1)]).await;
        assert_eq!(fixture.read().await.unwrap(), in_memory(&[snapshot(1), entries(3, 3, 1)]));
    };
    block_on(test).unwrap();
}

#[test]
fn damage_before_the_last_write_is_an_error_and_the_file_is_left_alone() {
    let test = async {
        let fixture = Fixture::new();
        fixture.write(&[snapshot(1)]).await;
        let synced = fixture.write(&[entries(3, 2, 1)]).await.len();
        let whole = fixture.write(&[entries(4, 2, 1)]).await;
        let flipped = (0..synced).map(|at| [&whole[..at], slice::from_ref(&!whole[at]), &whole[at + 1..]].concat());
        for damaged in flipped.chain([Vec::new(), whole[..40].to_vec()]) {
            fs::write(&fixture.file, &damaged).unwrap();
            let error = fixture.read().await.unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidData && error.to_string().contains("raft.log"), "{error}");
            assert_eq!(fs::read(&fixture.file).unwrap(), damaged);
        }
        fs::write(&fixture.file, SmallFile { kind: "quorum", version: 2 }.encode(b"")).unwrap();
        assert_eq!(fixture.read().await.unwrap_err().kind(), ErrorKind::Unsupported);
    };
    block_on(test).unwrap();
}

#[test]
fn a_kill_during_a_snapshot_leaves_the_old_log() {
    let test = async {
        let fixture = Fixture::new();
        let before = [snapshot(1), entries(3, 2, 50)];
        let contents = fixture.write(&before).await;
        fs::write(fixture.file.with_added_extension("tmp"), &contents[..contents.len() - 9]).unwrap();
        assert_eq!(fixture.read().await.unwrap(), in_memory(&before));

        fixture.write(&[snapshot(50)]).await;
        assert_eq!(fixture.read().await.unwrap(), in_memory(&[snapshot(50)]));
    };
    block_on(test).unwrap();
}

#[test]
fn a_fault_at_any_step_keeps_what_was_stored_even_through_a_later_power_cut() {
    let records = [snapshot(1), entries(3, 2, 90), entries(93, 2, 90), snapshot(100), entries(102, 3, 90)];
    let dir = Path::new("/quorum");
    let strikes = async |fault: Fault, step: u32, seed: u64| {
        fastrand::seed(seed);
        let (memory, random) = (Rc::new(MemoryDisk::default()), &mut fastrand::Rng::with_seed(seed));
        let ((disk, _watcher), mut stored) = (memory.patient(), 0);
        memory.fail_after(step, fault);
        let work = async {
            let (mut storage, _) = Storage::open(disk.clone(), dir, RAFT_ID).await?;
            for record in &records {
                storage = storage.write(vec![record.clone()]).await?;
                stored += 1;
            }
            io::Result::Ok(())
        };
        let (outcome, has_struck) = (work.await, memory.mend());
        assert_eq!(outcome.is_err(), has_struck && fault != Fault::NoSpace, "{fault:?} in step {step}");
        if random.bool() {
            memory.cut_power(random);
        }

        let (mut storage, mut state) = Storage::open(disk.clone(), dir, RAFT_ID).await.unwrap();
        let found = (stored..=records.len()).take(2).find(|&count| state == in_memory(&records[..count]));
        if let Some(next) = records.get(found.expect("a stored record is lost")) {
            storage = storage.write(vec![next.clone()]).await.unwrap();
            state.apply(next.clone()).unwrap();
        }
        drop(storage);
        memory.cut_power(random);
        assert_eq!(Storage::open(disk, dir, 1).await.unwrap().1, state, "{fault:?} in step {step}, seed {seed}");
        has_struck
    };
    let test = async {
        for (fault, seeds) in [(Fault::Stop, 8), (Fault::Io, 16), (Fault::NoSpace, 1)] {
            for seed in 0..seeds {
                let mut step = 0;
                while strikes(fault, step, seed << 32 | u64::from(step)).await {
                    step += 1;
                }
                assert!(step > 15);
            }
        }
    };
    block_on(test).unwrap();
}
