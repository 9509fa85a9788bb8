//! Retention and compaction in running brokers.

use std::collections::BTreeMap;
use std::process::Command;

use anyhow::{Result, ensure};
use bytes::Bytes;
use millrace::log::{now_ms, offline};
use millrace_client::{Consumer, ConsumerConfig, Error, Position};
use millrace_wire::batch::{self, BatchBuilder, Compression, Origin, Record, Records};
use millrace_wire::client::Acks;
use millrace_wire::{BrokerId, ErrorCode, Offset};

use crate::harness::*;
use crate::kafka::fetch_once;

const EAGER: [&str; 2] = ["log.retention.check.interval.ms=50", "log.cleaner.backoff.ms=50"];
/// Every record is soon compacted, and no tombstone waits for the clock.
const COMPACTED: [&str; 4] =
    ["cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0", "delete.retention.ms=0"];

/// An offset, a key, and a value unless it is a tombstone.
type Entry = (i64, u32, Option<Bytes>);

fn entry(record: Record) -> Entry {
    (record.offset.0, str::from_utf8(&record.key.unwrap()).unwrap().parse().unwrap(), record.value)
}

fn entries(batches: Bytes) -> impl Iterator<Item = Entry> {
    batch::split(batches)
        .flat_map(|batch| Records::new(&batch.unwrap().1).unwrap())
        .map(|record| entry(record.unwrap()))
}

/// A topic of one partition, and the latest record of each of its keys.
struct Table {
    topic: Topic,
    latest: BTreeMap<u32, Entry>,
    compression: Compression,
    timestamp: i64,
}

impl Table {
    fn create(cluster: &Cluster, name: &str, settings: &[&str]) -> Self {
        let topic = cluster.create(name, 1, cluster.ids().len() as i16, settings);
        Self { topic, latest: BTreeMap::new(), compression: Compression::None, timestamp: now_ms() }
    }

    /// One batch, of values or of tombstones.
    fn write(&mut self, cluster: &Cluster, keys: impl Iterator<Item = u32> + Clone, present: bool) -> Vec<u8> {
        let (mut builder, value) = (BatchBuilder::new(), present.then(|| format!("{:0200}", fastrand::u64(..))));
        for key in keys.clone() {
            builder.push(self.timestamp, Some(key.to_string().as_bytes()), value.as_deref().map(str::as_bytes), &[]);
        }
        let batch = builder.finish(self.compression, cluster.new_producer());
        let base = self.topic.send(cluster, 0, &batch);
        self.latest
            .extend(keys.zip(base.0..).map(|(key, offset)| (key, (offset, key, value.clone().map(Bytes::from)))));
        batch.into()
    }

    fn compacted(&self, with_tombstones: bool) -> Vec<Entry> {
        let mut kept: Vec<_> =
            self.latest.values().filter(|entry| with_tombstones || entry.2.is_some()).cloned().collect();
        kept.sort();
        kept
    }

    /// Everything that the leader serves to a Kafka client.
    fn read(&self, cluster: &Cluster) -> Result<Vec<Entry>> {
        let end = self.latest.values().map(|entry| entry.0 + 1).max().unwrap();
        let (mut next, mut found) = (0, Vec::new());
        while next < end {
            let (code, batches) = fetch_once(cluster, &self.topic, next);
            ensure!(code.is_ok() && !batches.is_empty(), "{code:?} at {next}");
            next = batch::split(batches.clone()).last().unwrap()?.0.next_offset().0;
            found.extend(entries(batches));
        }
        Ok(found)
    }

    #[track_caller]
    fn wait_until_stored(&self, cluster: &mut Cluster, broker: BrokerId, wanted: &[Entry]) {
        let dir = self.topic.dir(cluster, broker, 0);
        let stored = || {
            let mut found = Vec::new();
            for mut run in offline::find(&dir)? {
                for file in run.files.clone() {
                    let report = run.check(&file, |batch| {
                        found.extend(batch.records().map(entry));
                        Ok(())
                    })?;
                    ensure!(report.faults.is_empty(), "{report:?}");
                }
            }
            ensure!(found == wanted, "it has {:?}", found.iter().map(|entry| entry.0).collect::<Vec<_>>());
            Ok(())
        };
        eventually(&format!("the segments of broker {broker}"), stored);
    }

    #[track_caller]
    fn wait_for_start(&self, cluster: &mut Cluster, start: i64) {
        for broker in cluster.ids() {
            let own = || {
                let replicas = cluster.status(broker)?.replicas;
                Ok(replicas.iter().find(|own| own.partition == self.topic.partition(0)).map(|own| own.start_offset.0))
            };
            wait_for("the start to move", own, |own| *own == Some(start));
            let segments = || Ok(self.topic.segments(cluster, broker, 0));
            wait_for("files to go", segments, |files| files[0].ends_with(format!("{start:020}.log")));
        }
    }
}

/// What the native consumer hands out first.
fn consume(cluster: &Cluster, topic: &str, from: i64, count: usize) -> Result<Vec<Entry>, Error> {
    let config = cluster.client_config();
    let read = async {
        let (mut consumer, mut found) = (Consumer::connect(&config, ConsumerConfig::default()).await?, Vec::new());
        consumer.assign(topic, 0, Position::Offset(Offset(from))).await?;
        while found.len() < count {
            let record = consumer.recv().await.unwrap()?;
            let (offset, key, value, headers) = (record.offset, record.key, record.value, record.headers);
            found.push(entry(Record { offset, timestamp: 0, key, value, headers }));
        }
        Ok(found)
    };
    tokio::runtime::Runtime::new().unwrap().block_on(async { tokio::time::timeout(PATIENCE, read).await }).unwrap()
}

#[test]
fn old_and_surplus_segments_go_from_every_replica_and_their_readers_are_told() {
    let mut cluster = Cluster::start(3, &EAGER);
    // A batch of ten records takes over 2,000 bytes, so a segment holds one, or two.
    let mut by_time = Table::create(&cluster, "by-time", &["segment.bytes=3000", "retention.ms=3600000"]);
    let mut by_bytes = Table::create(&cluster, "by-bytes", &["segment.bytes=5000", "retention.bytes=10000"]);
    by_bytes.write(&cluster, 0..10, true);
    assert_eq!(consume(&cluster, "by-bytes", 0, 5).unwrap().len(), 5);
    (0..9).for_each(|_| drop(by_bytes.write(&cluster, 0..10, true)));
    for age_hours in [2, 2, 0, 2, 0] {
        by_time.timestamp = now_ms() - age_hours * 3_600_000;
        by_time.write(&cluster, 0..10, true);
    }
    by_bytes.wait_for_start(&mut cluster, 40);
    by_time.wait_for_start(&mut cluster, 20);
    for broker in cluster.ids() {
        let deleted = || Ok(cluster.counter(broker, "retention_deleted_bytes"));
        wait_for("the counter", deleted, |&bytes| bytes / 2100 == 6);
    }

    for (table, start) in [(&by_time, 20), (&by_bytes, 40)] {
        assert_eq!(fetch_once(&cluster, &table.topic, 5), (ErrorCode::OFFSET_OUT_OF_RANGE, Bytes::new()));
        let error = consume(&cluster, &table.topic.name, 5, 1).unwrap_err();
        assert!(matches!(error, Error::OutOfRange { start: told, .. } if told.0 == start), "{error}");
        assert_eq!(consume(&cluster, &table.topic.name, start, 1).unwrap()[0].0, start);
    }
}

#[test]
fn a_topic_with_both_policies_is_compacted_and_expires() {
    let cluster = Cluster::start(1, &EAGER);
    let settings = ["cleanup.policy=compact,delete", "retention.ms=3600000", COMPACTED[1], COMPACTED[2]];
    let mut table = Table::create(&cluster, "table", &settings);
    table.timestamp -= 7_200_000;
    table.write(&cluster, 0..10, true);
    wait_for("expiry", || Ok(fetch_once(&cluster, &table.topic, 0).0), |code| *code == ErrorCode::OFFSET_OUT_OF_RANGE);
    (table.timestamp, table.latest) = (now_ms(), BTreeMap::new());
    (0..3).for_each(|_| drop(table.write(&cluster, 5..8, true)));
    wait_for("compaction", || Ok(consume(&cluster, "table", 10, 3)?), |found| *found == table.compacted(true));

    let keyless = batch(&["value"], Origin::NONE);
    let refusal = cluster.connect(BrokerId(0)).produce(table.topic.partition(0), Acks::All, &keyless).unwrap();
    assert!(refusal.code == ErrorCode::INVALID_RECORD && refusal.message.contains("no key"), "{refusal:?}");
}

#[test]
fn a_broker_that_is_killed_while_it_compacts_keeps_the_latest_of_each_key() {
    const BROKER: BrokerId = BrokerId(0);
    let mut cluster = Cluster::start(1, &EAGER);
    let mut table = Table::create(&cluster, "table", &[&COMPACTED[..], &["segment.bytes=3000"]].concat());
    let (dir, random) = (table.topic.dir(&mut cluster, BROKER, 0), &mut fastrand::Rng::with_seed(1));
    let first = table.write(&cluster, 0..20, true);
    table.write(&cluster, 0..20, true);
    for codec in [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd] {
        table.compression = codec;
        let is_compacting =
            || files_under(&dir).iter().any(|file| file.extension().is_some_and(|end| end == "cleaned"));
        let write_until_caught = || {
            let from = random.u32(..100);
            table.write(&cluster, from..from + 20, random.u8(..4) > 0);
            cluster.freeze(BROKER);
            let caught = is_compacting();
            if !caught {
                cluster.thaw(BROKER);
            }
            Ok(caught)
        };
        wait_for("a pass to be under way", write_until_caught, |caught| *caught);
        cluster.kill(BROKER);
        cluster.start_all();
        let found = eventually("the log", || table.read(&cluster));
        let mut latest: BTreeMap<_, _> = found.into_iter().map(|entry| (entry.1, entry)).collect();
        latest.retain(|_, entry| entry.2.is_some());
        assert!(latest.values().eq(table.latest.values().filter(|entry| entry.2.is_some())));
    }
    table.write(&cluster, 0..1, true);
    let left = table.compacted(false);
    table.wait_until_stored(&mut cluster, BROKER, &left);
    assert_eq!(consume(&cluster, "table", 0, left.len()).unwrap(), left);
    wait_for("the counter", || Ok(cluster.counter(BROKER, "compaction_removed_bytes")), |bytes| *bytes > 0);
    assert_eq!(table.topic.send(&cluster, 0, &first), Offset(0), "a retry of a batch whose records are all gone");
}

#[test]
fn a_replica_that_was_away_never_brings_a_deleted_key_back_and_an_empty_one_copies_the_gaps() {
    let mut cluster = Cluster::start(3, &EAGER);
    let mut table = Table::create(&cluster, "table", &COMPACTED);
    let [leader, away, wiped] = table.topic.state(&cluster, 0).replicas[..] else { unreachable!() };
    table.write(&cluster, 0..10, true);
    table.wait_until_stored(&mut cluster, away, &table.compacted(true));
    cluster.kill(away);
    table.write(&cluster, 0..5, false);
    // The tombstones' time is up after the first of these passes.
    for _ in 0..3 {
        (0..8).for_each(|_| drop(table.write(&cluster, 8..12, true)));
        table.wait_until_stored(&mut cluster, leader, &table.compacted(true));
    }
    cluster.start_all();
    for broker in cluster.ids() {
        table.wait_until_stored(&mut cluster, broker, &table.compacted(false));
    }

    cluster.kill(wiped);
    std::fs::remove_dir_all(table.topic.dir(&mut cluster, wiped, 0)).unwrap();
    cluster.start_all();
    table.wait_until_stored(&mut cluster, wiped, &table.compacted(false));
    table.topic.wait_for_state(&cluster, 0, |state| state.isr.len() == 3);
    cluster.kill(leader);
    table.topic.wait_for_state(&cluster, 0, |state| state.leader == away);
    assert_eq!(eventually("the log", || table.read(&cluster)), table.compacted(false));
}

#[test]
fn a_command_reaches_the_end_of_a_log_whose_last_records_are_gone() {
    let mut cluster = Cluster::start(1, &EAGER);
    let mut table = Table::create(&cluster, "table", &COMPACTED);
    table.write(&cluster, 0..3, true);
    table.write(&cluster, 1..3, false);
    table.wait_until_stored(&mut cluster, BrokerId(0), &table.compacted(false));
    let output = Command::new("timeout")
        .args([&PATIENCE.as_secs().to_string(), BINARY, "consume", "table", "--exit-at-end", "-b"])
        .arg(cluster.bootstrap())
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(output.stdout.trim_ascii_end(), table.compacted(false)[0].2.as_deref().unwrap());
}
