//! What retention and compaction keep.

use std::collections::{BTreeMap, BTreeSet};

use millrace_wire::batch::{Record, Records};
use millrace_wire::group::OFFSETS_TOPIC;

use super::*;
use crate::config::Cleanup;
use crate::runtime::disk::memory::MemoryDisk;
use crate::runtime::{Task, sleep, yield_now};

const HOUR: Duration = Duration::from_secs(3600);
const CODECS: [Compression; 5] =
    [Compression::None, Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

/// Everything that a log was given.
#[derive(Default)]
pub struct Written {
    /// By offset.
    pub records: Vec<Record>,
    pub headers: Vec<BatchHeader>,
    pub epoch: i32,
    pub codec: Compression,
}

impl Written {
    /// One batch. A key that is paired with false gets a tombstone.
    pub fn put(&mut self, log: &Log, producer: i64, keys: &[(u32, bool)]) {
        let (mut builder, base) = (BatchBuilder::new(), log.end_offset());
        for (&(key, present), offset) in keys.iter().zip(base.0..) {
            let (key, value) = (key.to_string(), format!("{offset:0100}"));
            builder.push(time_of(offset), Some(key.as_bytes()), present.then_some(value.as_bytes()), &[("h", None)]);
        }
        let origin = Origin {
            producer_id: ProducerId(producer),
            producer_epoch: ProducerEpoch(0),
            base_sequence: base.0 as i32,
        };
        let mut batch = builder.finish(self.codec, origin);
        batch::stamp(&mut batch, base, LeaderEpoch(self.epoch));
        let batch = batch.freeze();
        self.headers.push(BatchHeader::parse(&batch).unwrap());
        self.records.extend(Records::new(&batch).unwrap().map(Result::unwrap));
        log.append(batch);
    }

    /// Batches of a few out of `keys` keys, with tombstones, two producers and changes of epoch among them.
    pub fn put_random(&mut self, log: &Log, batches: usize, keys: u32, random: &mut fastrand::Rng) {
        for _ in 0..batches {
            self.epoch += i32::from(random.u8(..8) == 0);
            let keys: Vec<_> = (0..random.u8(1..5)).map(|_| (random.u32(..keys), random.u8(..4) > 0)).collect();
            self.put(log, random.i64(-2..2).max(-1), &keys);
        }
    }

    pub fn cut(&mut self, end: Offset) {
        self.records.truncate(end.0 as usize);
        self.headers.retain(|header| header.next_offset() <= end);
    }

    fn latest(&self, from: Offset, below: Offset) -> BTreeMap<Option<Bytes>, &Record> {
        let wanted = self.records.iter().filter(|record| (from..below).contains(&record.offset));
        wanted.map(|record| (record.key.clone(), record)).collect()
    }

    /// The offsets that are left once all of the log is compacted.
    pub fn compacted(&self, log: &Log, with_tombstones: bool) -> Vec<i64> {
        let kept = self.latest(log.start_offset(), ANY).into_values();
        let kept = kept.filter(|record| with_tombstones || record.value.is_some());
        kept.map(|record| record.offset.0).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// Checks what must hold however far cleaning has got, and returns the offsets that are left.
    pub async fn check(&self, log: &Log) -> io::Result<Vec<i64>> {
        let (start, mut found) = (log.start_offset(), Vec::<Record>::new());
        for batch in batches(log).await? {
            found.extend(Records::new(&batch).unwrap().map(Result::unwrap).filter(|record| record.offset >= start));
        }
        assert!(found.is_sorted_by(|a, b| a.offset < b.offset));
        assert!(found.iter().all(|record| *record == self.records[record.offset.0 as usize]));
        let offsets: Vec<_> = found.iter().map(|record| record.offset.0).collect();
        for (key, latest) in self.latest(start, ANY) {
            let last_found = found.iter().rfind(|record| record.key == key);
            let is_right = last_found.map_or(latest.value.is_none(), |last| last == latest);
            assert!(is_right, "{key:?} should end with offset {}, and the log has {offsets:?}", latest.offset);
        }
        self.check_history(log);
        Ok(offsets)
    }

    fn check_history(&self, log: &Log) {
        assert_eq!(log.end_offset().0, self.records.len() as i64);
        let mut history = segment::History::default();
        self.headers.iter().for_each(|header| _ = history.record(header, &[], 0));
        assert_eq!(log.0.state.borrow().history.epochs, history.epochs);
        for producer in [0, 1].map(ProducerId) {
            let expected = history.producers.get(producer).map(|entry| entry.batches.clone());
            assert_eq!(log.producer(producer).map(|entry| entry.batches), expected);
        }
    }
}

/// All of a log, in reads of many sizes.
pub async fn batches(log: &Log) -> io::Result<Vec<Bytes>> {
    let (mut from, mut found) = (log.start_offset(), Vec::new());
    while from < log.end_offset() {
        let read = log.read_into_memory(from, 1 << fastrand::u8(7..16)).await?;
        found.extend(batch::split(contents(&read).into()).map(|batch| batch.unwrap().1));
        from = read.next_offset;
        assert_eq!(batch::verify(found.last().unwrap()).unwrap().next_offset(), from);
    }
    Ok(found)
}

pub fn cleaner(buffer_bytes: usize) -> CleanerSettings {
    CleanerSettings { enabled: true, backoff: HOUR, buffer_bytes, bytes_per_second: None, gentle: false }
}

impl Broker {
    /// A compacted log with small segments, whose passes are left to the test. Call it first after a start.
    pub async fn compacted_log(&mut self, buffer_bytes: usize) -> Log {
        self.stores[0].configure_cleaner(cleaner(buffer_bytes));
        // The cleaner finds nothing, and rests.
        sleep(Duration::from_millis(1)).await;
        self.topic = TopicSettings {
            cleanup: Cleanup { delete: false, compact: true },
            segment_bytes: 2000,
            index_interval_bytes: 200,
            min_cleanable_dirty_ratio: 0.0,
            ..self.topic
        };
        self.log(0)
    }

    /// The names in the first replica's directory that belong to none of its segments.
    pub async fn litter(&self) -> Vec<String> {
        let log = self.log(0);
        let entries = self.disk.list(&log.0.dir().unwrap()).await.unwrap();
        let is_litter = |name: &String| {
            layout::parse_segment_name(name).is_some_and(|(base, extension)| {
                let is_known = layout::SEGMENT_FILES.contains(&extension) || extension == layout::ORIGIN;
                !is_known || log.0.state.borrow_mut().segment_mut(base).is_none()
            })
        };
        entries.into_iter().map(|entry| entry.name).filter(is_litter).collect()
    }
}

/// Waits until the writer and retention have nothing left to do.
pub async fn rest(log: &Log) -> io::Result<()> {
    while log.0.writing.get() || log.0.trimming.get() {
        log.0.shard.check()?;
        yield_now().await;
    }
    log.0.shard.check()
}

/// Seals and commits everything.
pub async fn seal(log: &Log) -> io::Result<()> {
    log.0.state.borrow_mut().roll();
    log.0.schedule();
    rest(log).await?;
    log.set_high_watermark(log.end_offset());
    Ok(())
}

/// Says how many passes it took.
pub async fn compact(log: &Log) -> io::Result<usize> {
    let mut passes = 0;
    while log.0.compact().await? {
        passes += 1;
    }
    log.0.shard.check().map(|()| passes)
}

pub fn in_memory(test: impl AsyncFnOnce(&mut Broker)) {
    run(async {
        let mut broker = Broker::new(Rc::new(MemoryDisk::default()), Path::new("/")).await;
        test(&mut broker).await;
        broker.kill().await;
    });
}

async fn fill(log: &Log, batches: usize, keys: u32) -> Written {
    let mut written = Written::default();
    written.put_random(log, batches, keys, &mut fastrand::Rng::with_seed(1));
    seal(log).await.unwrap();
    written
}

#[test]
fn the_latest_record_of_each_key_stays_at_its_offset_in_every_codec() {
    on_real_files(async |broker| {
        let (log, mut written) = (broker.compacted_log(1 << 20).await, Written::default());
        for (codec, own) in CODECS.into_iter().zip(100..) {
            written.codec = codec;
            written.put(&log, -1, &[(1, true), (own, true), (2, true), (own + 10, true)]);
            written.put_random(&log, 12, 10, &mut fastrand::Rng::with_seed(own.into()));
        }
        seal(&log).await.unwrap();
        let (before, segments) = (log.size_bytes(), broker.segments(0).len());
        assert_eq!(compact(&log).await.unwrap(), 1);
        assert_eq!(written.check(&log).await.unwrap(), written.compacted(&log, true));
        let Cleaning { compacted_bytes, reclaimed_bytes, .. } = broker.stores[0].cleaning();
        assert_eq!((compacted_bytes, reclaimed_bytes), (before, before - log.size_bytes()));
        assert!(broker.segments(0).len() < segments && broker.litter().await.is_empty());

        let kept = batches(&log).await.unwrap();
        let codecs: Vec<_> = kept.iter().map(|batch| batch::verify(batch).unwrap().compression().unwrap()).collect();
        assert!(CODECS.iter().all(|codec| codecs.contains(codec)));
        for wanted in written.compacted(&log, true).windows(2) {
            let found = log.offset_for_time(time_of(wanted[0] + 1), ANY).await.unwrap();
            assert_eq!(found, Some((Offset(wanted[1]), time_of(wanted[1]))));
        }

        // Without summaries, epochs and producers must come from the batches that are left.
        broker.stop().await;
        broker.segments(0).iter().for_each(|&base| drop(fs::remove_file(broker.file(0, base, layout::SUMMARY))));
        broker.start().await;
        assert!(broker.lossy.is_empty());
        assert_eq!(written.check(&broker.log(0)).await.unwrap(), written.compacted(&log, true));
    });
}

#[test]
fn more_keys_than_fit_in_memory_take_more_passes() {
    in_memory(async |broker| {
        let log = broker.compacted_log(1024).await;
        let written = fill(&log, 100, 120).await;
        assert!(compact(&log).await.unwrap() > 4);
        assert_eq!(written.check(&log).await.unwrap(), written.compacted(&log, true));
    });
}

#[test]
fn uncommitted_records_displace_nothing() {
    in_memory(async |broker| {
        let (log, mut written) = (broker.compacted_log(1024).await, Written::default());
        for _ in 0..2 {
            written.put(&log, -1, &[(1, true), (1, true)]);
            seal(&log).await.unwrap();
        }
        log.set_high_watermark(Offset(3));
        compact(&log).await.unwrap();
        assert_eq!(written.check(&log).await.unwrap(), [1, 2, 3]);
    });
}

#[test]
fn a_marker_and_a_record_with_its_key_do_not_displace_each_other() {
    in_memory(async |broker| {
        let log = broker.compacted_log(1024).await;
        for (key, is_marker) in [(b"a", false), (b"a", false), (b"a", true), (b"b", true), (b"b", false)] {
            let mut builder = BatchBuilder::new();
            builder.push(time_of(0), Some(key), Some(b"value"), &[]);
            let mut batch = builder.finish(Compression::None, Origin::NONE);
            // The control bit of the attributes.
            batch[22] |= if is_marker { 0x20 } else { 0 };
            batch::seal(&mut batch, Origin::NONE);
            batch::stamp(&mut batch, log.end_offset(), LeaderEpoch(0));
            log.append(batch.freeze());
        }
        seal(&log).await.unwrap();
        compact(&log).await.unwrap();
        let kept = batches(&log).await.unwrap().into_iter().map(|batch| batch::verify(&batch).unwrap());
        assert_eq!(Vec::from_iter(kept.filter(|it| it.record_count > 0).map(|it| it.base_offset.0)), [1, 2, 3, 4]);
    });
}

#[test]
fn a_tombstone_stays_for_its_time_and_until_every_replica_has_passed_it() {
    in_memory(async |broker| {
        let (log, mut written) = (broker.compacted_log(1024).await, Written::default());
        written.put(&log, -1, &[(1, true), (2, true), (3, true)]);
        written.put(&log, -1, &[(1, false), (2, false)]);
        seal(&log).await.unwrap();
        log.set_cleaned_everywhere(ANY);
        compact(&log).await.unwrap();
        assert_eq!(written.check(&log).await.unwrap(), [2, 3, 4]);

        // The time counts from that first pass, whatever the records' own, and through a restart.
        broker.restart().await;
        let log = broker.compacted_log(1024).await;
        log.set_cleaned_everywhere(ANY);
        let is_due_in = |hours: i64| log.0.state.borrow().plan_compaction(now_ms() + hours * 3_600_000).is_some();
        assert_eq!([23, 25].map(is_due_in), [false, true]);

        log.configure(TopicSettings { delete_retention: Duration::ZERO, ..broker.topic });
        for (everywhere, left) in [(3, &[2, 3, 4][..]), (4, &[2, 4]), (5, &[2])] {
            log.set_cleaned_everywhere(Offset(everywhere));
            compact(&log).await.unwrap();
            assert_eq!(written.check(&log).await.unwrap(), left);
        }
        assert_eq!(log.max_timestamp(), time_of(2));
    });
}

#[test]
fn a_pass_waits_for_the_dirty_ratio_and_the_least_lag_but_not_beyond_the_greatest() {
    in_memory(async |broker| {
        let log = broker.compacted_log(1 << 20).await;
        let mut written = Written::default();
        written.put(&log, -1, &[1, 2, 3, 4, 5, 6].map(|key| (key, true)));
        seal(&log).await.unwrap();
        compact(&log).await.unwrap();
        written.put(&log, -1, &[(1, true), (2, true)]);
        seal(&log).await.unwrap();
        let dirty = |settings, now_ms| {
            log.configure(settings);
            log.0.state.borrow().plan_compaction(now_ms).map(|plan| (plan.dirty.start.0, plan.dirty.end.0))
        };
        let ratio = |min_cleanable_dirty_ratio| TopicSettings { min_cleanable_dirty_ratio, ..broker.topic };
        assert_eq!([0.2, 0.3].map(|least| dirty(ratio(least), now_ms())), [Some((6, 8)), None]);
        let patient = TopicSettings { min_compaction_lag: HOUR, ..broker.topic };
        assert_eq!([0, 1].map(|ms| dirty(patient, time_of(7) + 3_599_999 + ms)), [None, Some((6, 8))]);
        let punctual = TopicSettings { max_compaction_lag: HOUR, ..ratio(0.9) };
        assert_eq!([0, 3_600_000].map(|ms| dirty(punctual, now_ms() + ms)), [None, Some((6, 8))]);
    });
}

/// Starts a pass, and holds it while it writes its first segment.
async fn held_pass(broker: &Broker, log: &Log) -> Task<io::Result<bool>> {
    let partition = log.0.clone();
    let pass = Task::spawn(async move { partition.compact().await });
    while broker.process.did("write", layout::STAGED).is_empty() {
        yield_now().await;
    }
    broker.process.stall(Some(layout::STAGED));
    pass
}

#[test]
fn a_truncation_ends_a_pass_and_neither_it_nor_appends_wait_for_the_cleaner() {
    in_memory(async |broker| {
        let log = broker.compacted_log(1 << 20).await;
        let mut written = fill(&log, 30, 5).await;
        let pass = held_pass(broker, &log).await;
        let cut = written.headers[10].base_offset;
        broker.truncate(&log, cut).await.unwrap();
        written.cut(cut);
        written.put(&log, -1, &[(99, true)]);
        broker.settle(&log).await.unwrap();
        broker.process.stall(None);
        assert!(!pass.await.unwrap());
        assert_eq!(written.check(&log).await.unwrap(), (0..=cut.0).collect::<Vec<_>>());
        assert!(broker.litter().await.is_empty());
    });
}

#[test]
fn retention_can_take_the_segment_that_is_being_compacted() {
    in_memory(async |broker| {
        let log = broker.compacted_log(1 << 20).await;
        let written = fill(&log, 60, 30).await;
        let pass = held_pass(broker, &log).await;
        let second = log.0.state.borrow().segments[1].base.offset;
        log.advance_start(second);
        rest(&log).await.unwrap();
        broker.process.stall(None);
        assert!(pass.await.unwrap());
        assert_eq!(written.check(&log).await.unwrap(), written.compacted(&log, true));
        assert!(broker.litter().await.is_empty());
    });
}

#[test]
fn damage_or_a_failed_write_costs_only_the_pass() {
    on_real_files(async |broker| {
        let log = broker.compacted_log(1 << 20).await;
        let written = fill(&log, 30, 5).await;
        broker.process.0.fail_once.set(Some("resize"));
        assert!(log.0.compact().await.unwrap_err().to_string().contains(layout::STAGED));

        let path = broker.file(0, 0, layout::LOG);
        edit(&path, |bytes| bytes[70] ^= 1);
        assert_eq!(log.0.compact().await.unwrap_err().kind(), io::ErrorKind::InvalidData);
        edit(&path, |bytes| bytes[70] ^= 1);
        assert_eq!(written.check(&log).await.unwrap().len(), written.records.len());
        assert!(broker.litter().await.is_empty());
        assert_eq!(compact(&log).await.unwrap(), 1);
    });
}

#[test]
fn committed_offsets_are_compacted_long_before_their_segment_is_full() {
    on_real_files(async |broker| {
        let settings = TopicSettings { cleanup: Cleanup { delete: false, compact: true }, ..broker.topic };
        let log = broker.stores[0].log(LogIdentity { topic: OFFSETS_TOPIC.to_owned(), ..identity(0) }, settings);
        let mut written = Written::default();
        (0..2000).for_each(|commit| written.put(&log, -1, &[(commit % 100, true)]));
        broker.settle(&log).await.unwrap();
        log.set_high_watermark(log.end_offset());
        broker.stores[0].configure_cleaner(CleanerSettings {
            backoff: Duration::ZERO,
            gentle: true,
            ..cleaner(1 << 20)
        });
        while log.cleaned_offset() < log.end_offset() {
            sleep(Duration::from_millis(5)).await;
        }
        assert_eq!(written.check(&log).await.unwrap(), (1900..2000).collect::<Vec<_>>());
    });
}

#[test]
fn segments_expire_by_their_latest_record_or_by_the_bytes_after_them() {
    in_memory(async |broker| {
        broker.topic.segment_bytes = 2500;
        let bytes = length_of(&broker.fill(0, 7, SMALL).await[..1]);
        let log = broker.log(0);
        let expired = |retention, retention_bytes, now_ms| {
            log.configure(TopicSettings { retention, retention_bytes, ..broker.topic });
            log.expired_below(now_ms).0
        };
        assert_eq!([1, 2, 4, 7].map(|ms| expired(Some(Duration::ZERO), None, time_of(ms))), [0, 2, 4, 7]);
        assert_eq!([5 * bytes + 1, 5 * bytes, bytes, 0].map(|limit| expired(None, Some(limit), 0)), [0, 2, 6, 7]);

        log.advance_start(Offset(3));
        rest(&log).await.unwrap();
        assert_eq!((log.size_bytes(), broker.stores[0].cleaning().deleted_bytes), (5 * bytes, 2 * bytes));
        assert_eq!(log.read(Offset(2), ANY, 1, true).await.unwrap_err().kind(), io::ErrorKind::NotFound);
    });
}

#[test]
fn producers_are_remembered_after_retention_has_taken_their_batches() {
    in_memory(async |broker| {
        let log = broker.compacted_log(1 << 20).await;
        let written = fill(&log, 60, 30).await;
        log.advance_start(log.end_offset());
        rest(&log).await.unwrap();
        assert_eq!(log.size_bytes(), 0);
        broker.stop().await;
        broker.start().await;
        written.check_history(&broker.log(0));
    });
}
