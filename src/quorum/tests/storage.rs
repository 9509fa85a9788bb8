//! The voter's file, on a real filesystem.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::{fs, slice};

use millrace_wire::BrokerId;
use millrace_wire::Revision;
use millrace_wire::quorum::{LogEntry, PeerAddress, QuorumSnapshot, RaftMember, StoredRecord};

use crate::quorum::{Storage, Stored};
use crate::runtime::block_on;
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
