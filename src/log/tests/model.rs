//! Random work and crashes, compared with a list of batches.

use super::ledger::{Transaction, marker, transactions};
use super::segment::Segment;
use super::*;
use crate::runtime::disk::memory::{Fault, MemoryDisk};
use crate::runtime::{Task, yield_now};

const LOGS: usize = 3;
const PRODUCERS: i64 = 4;

#[derive(Default)]
struct Model {
    batches: Vec<(BatchHeader, Bytes)>,
    /// What recovery must find.
    promised: Offset,
    /// The highest that the watermark has been.
    committed: Offset,
    epoch: i32,
    /// A truncation or deletion has begun and not finished.
    shrinking: bool,
    /// It has had `durability=written` since the last start.
    unsynced: bool,
}

impl Model {
    fn end(&self) -> Offset {
        self.batches.last().map_or(Offset(0), |(header, _)| header.next_offset())
    }

    fn cut(&mut self, offset: Offset) {
        self.batches.retain(|(header, _)| header.next_offset() <= offset);
        self.committed = self.committed.min(self.end());
    }

    fn check_state(&self, log: &Log) {
        assert_eq!(log.end_offset(), self.end());
        assert!(log.high_watermark() <= self.end());
        let mut history = segment::History::default();
        let aborts: Vec<_> = self.batches.iter().map(|(header, batch)| history.record(header, batch, 0)).collect();
        assert_eq!(log.0.state.borrow().history.epochs, history.epochs);
        for producer in (0..PRODUCERS).map(ProducerId) {
            let seen = |entry: &ProducerEntry| ProducerEntry { written_at_ms: 0, ..entry.clone() };
            assert_eq!(log.producer(producer).as_ref().map(seen), history.producers.get(producer).map(seen));
        }
        // A marker that was once committed stays so, even if the watermark is set back.
        let all = transactions(&self.batches);
        let stable = |holds_back: &dyn Fn(&&Transaction) -> bool| {
            all.iter().filter(holds_back).map(|it| it.first).fold(log.high_watermark(), Offset::min)
        };
        let unstable_from = |watermark| stable(&|it| it.end.is_none_or(|(marker, _)| marker >= watermark));
        assert!(
            (unstable_from(log.high_watermark())..=unstable_from(self.committed)).contains(&log.last_stable_offset())
        );
        // However it came about, an index is what a scan would make it.
        if let Some(last) = log.0.state.borrow().segments.last() {
            let mut scanned = Segment::new(last.base, last.extent.index_interval);
            for ((header, _), abort) in self.batches.iter().zip(aborts) {
                if header.base_offset >= last.base.offset {
                    scanned.add(header, 0);
                    scanned.add_abort(abort);
                }
            }
            assert_eq!(last.extent.aborted_from, scanned.extent.aborted_from);
            assert_eq!((&last.index, last.extent.latest), (&scanned.index, scanned.extent.latest));
        }
    }

    async fn check_read(&self, log: &Log, random: &mut fastrand::Rng) -> io::Result<()> {
        let from = Offset(random.i64(0..=self.end().0));
        let below = if random.bool() { ANY } else { Offset(random.i64(0..=self.end().0)) };
        let (max_bytes, at_least_one) = (1 << random.u8(4..21), random.bool());
        let (read, mut aborted) = log.read_committed(from, below, max_bytes, at_least_one).await?;
        aborted.sort_by_key(|it| it.first_offset);
        let overlaps = |it: &Transaction| {
            read.bytes > 0 && it.first < read.next_offset && it.end.is_some_and(|end| !end.1 && end.0 >= from)
        };
        let expected = transactions(&self.batches).into_iter().filter(overlaps).map(|it| (it.producer, it.first));
        assert!(aborted.iter().map(|it| (it.producer_id, it.first_offset)).eq(expected), "{aborted:?}");
        let wanted = self.batches.iter().filter(|(header, _)| header.next_offset() > from);
        let mut wanted = wanted.take_while(|(header, _)| header.next_offset() <= below).peekable();
        let may_be_empty = wanted.peek().is_none_or(|(header, _)| header.size > max_bytes && !at_least_one);
        assert_eq!(read.bytes == 0, may_be_empty);
        let got: Vec<_> = wanted.take_while(|(header, _)| header.next_offset() <= read.next_offset).collect();
        assert!(contents(&read) == got.iter().map(|(_, batch)| &batch[..]).collect::<Vec<_>>().concat());
        assert_eq!(read.next_offset, got.last().map_or(from, |(header, _)| header.next_offset()));
        assert!(read.bytes <= max_bytes || got.len() == 1);

        let timestamp = time_of(random.i64(-10..self.end().0 + 50));
        let batches = self.batches.iter().filter(|(header, _)| header.next_offset() <= below);
        let mut records = batches.flat_map(|(_, batch)| batch::Records::new(batch).unwrap().map(Result::unwrap));
        let first = records.find(|record| record.timestamp >= timestamp);
        assert_eq!(log.offset_for_time(timestamp, below).await?, first.map(|record| (record.offset, record.timestamp)));
        Ok(())
    }

    fn append(&mut self, log: &Log, random: &mut fastrand::Rng) {
        self.epoch += i32::from(random.u8(..20) == 0);
        let producer_id = ProducerId(random.i64(-1..PRODUCERS));
        let origin = Origin {
            producer_id,
            producer_epoch: ProducerEpoch(self.epoch as i16 / 3),
            base_sequence: random.i32(0..999),
        };
        let timestamps: Vec<_> = (0..random.u8(1..4)).map(|_| time_of(self.end().0 + random.i64(0..40))).collect();
        let value_bytes = match random.u16(..400) {
            0 => random.usize(500_000..1_000_000),
            1..30 => random.usize(10_000..60_000),
            _ => random.usize(..3000),
        };
        let mut batch = make_batch(self.end(), LeaderEpoch(self.epoch), origin, &timestamps, value_bytes);
        // The first producer is only idempotent.
        if producer_id.0 > 0 && random.u8(..3) == 0 {
            batch = marker(log, LeaderEpoch(self.epoch), origin, random.bool());
        } else if producer_id.0 > 0 {
            let mut bytes = batch.to_vec();
            batch::set_transactional(&mut bytes);
            batch::seal(&mut bytes, origin);
            batch = bytes.into();
        }
        log.append(batch.clone());
        self.batches.push((BatchHeader::parse(&batch).unwrap(), batch));
    }

    async fn step(&mut self, broker: &Broker, log: &Log, random: &mut fastrand::Rng) -> io::Result<()> {
        log.0.shard.check()?;
        match random.u8(..100) {
            0..50 => (0..random.u8(1..4)).for_each(|_| self.append(log, random)),
            50..70 => broker.settle(log).await?,
            70..76 => {
                log.set_high_watermark(Offset(random.i64(0..=log.durable_offset().0)));
                self.committed = self.committed.max(log.high_watermark());
            }
            76..78 => log.0.shard.checkpoint().await?,
            78..82 => {
                let depth = if random.u8(..4) == 0 { self.end().0 } else { self.end().0.min(8) };
                let offset = Offset(self.end().0 - random.i64(0..=depth));
                let reader = log.clone();
                let overtaken = Task::spawn(async move { reader.read(offset, ANY, 50_000, true).await });
                yield_now().await;
                let last_kept = self.batches.iter().map(|(header, _)| header.next_offset()).rfind(|&end| end <= offset);
                (self.shrinking, self.promised) = (true, self.promised.min(last_kept.unwrap_or_default()));
                broker.truncate(log, offset).await?;
                self.shrinking = false;
                self.cut(offset);
                batch::split(contents(&overtaken.await?).into())
                    .for_each(|batch| assert!(batch::verify(&batch.unwrap().1).is_ok()));
            }
            82 if random.u8(..4) == 0 => {
                (self.shrinking, self.promised) = (true, Offset(0));
                broker.store(&log.0.identity).delete(log.0.identity.partition).await?;
                *self = Self::default();
                return Ok(());
            }
            83..90 => {
                for _ in 0..random.u8(..40) {
                    yield_now().await;
                }
            }
            _ => self.check_read(log, random).await?,
        }
        if random.u8(..8) == 0 {
            self.check_state(log);
        }
        Ok(())
    }
}

/// Works until the process dies or has had enough, and then perhaps stops cleanly.
async fn work(broker: &Broker, models: &mut [Model], random: &mut fastrand::Rng) -> io::Result<bool> {
    for _ in 0..random.u8(..200) {
        let index = random.usize(..LOGS);
        let written = index == 0 && random.u8(..8) > 0;
        let durability = if written { Durability::Written } else { Durability::Fsync };
        let chosen = identity(index as i32);
        let log = broker.store(&chosen).log(chosen, TopicSettings { durability, ..broker.topic });
        models[index].unsynced |= written;
        let outcome = models[index].step(broker, &log, random).await;
        for (model, index) in models.iter_mut().zip(0..).filter(|(model, _)| !model.shrinking) {
            let log = broker.store(&identity(index)).find(identity(index).partition);
            model.promised = log.map_or(Offset(0), |log| log.durable_offset());
        }
        outcome?;
    }
    if random.u8(..4) > 0 {
        return Ok(false);
    }
    for store in &broker.stores {
        store.close().await?;
    }
    models.iter_mut().for_each(|model| (model.promised, model.unsynced) = (model.end(), false));
    Ok(true)
}

async fn check(broker: &mut Broker, seed: u64, lives: u32, cut_power: Option<&MemoryDisk>) {
    eprintln!("seed {seed}");
    fastrand::seed(seed);
    let random = &mut fastrand::Rng::with_seed(seed);
    let mut models: [Model; LOGS] = Default::default();
    broker.topic.segment_bytes = 1 << random.u8(13..23);
    broker.topic.index_interval_bytes = 1 << random.u8(6..14);
    for _ in 0..lives {
        broker.process.0.fuse.set(random.bool().then(|| random.u32(..300)));
        let fault = random.choice([None, Some(Fault::Io), Some(Fault::NoSpace)]).flatten();
        cut_power.zip(fault).into_iter().for_each(|(disk, fault)| disk.fail_after(random.u32(..100), fault));
        if let Err(error) = work(broker, &mut models, random).await {
            let has_failed = fault == Some(Fault::Io) && cut_power.is_some_and(MemoryDisk::has_failed);
            assert!(broker.process.is_dead() || has_failed, "{error}");
        }
        cut_power.map(MemoryDisk::mend);
        let mut rebooted = false;
        loop {
            broker.kill().await;
            if let Some(disk) = cut_power.filter(|_| random.bool()) {
                disk.cut_power(random);
                (broker.boot, rebooted) = (broker.boot + 1, true);
            }
            broker.settings = StoreSettings {
                shards: random.u16(1..=3),
                cache_bytes: 1 << random.u8(10..22),
                open_files: random.usize(1..10),
                summary_interval_bytes: 1 << random.u8(14..22),
                journal_file_bytes: 128 << 10,
                ..broker.settings
            };
            match broker.try_start((random.u8(..3) == 0).then(|| random.u32(..150))).await {
                Ok(()) => break broker.process.0.fuse.set(None),
                Err(error) => assert!(broker.process.is_dead(), "{error}"),
            }
        }
        assert!(!broker.all_lossy);
        for (model, index) in models.iter_mut().zip(0..) {
            let (log, lossy) = (broker.log(index), broker.lossy.contains(&identity(index).partition));
            let excused = model.unsynced && rebooted;
            assert!(!lossy || excused || (model.shrinking && model.promised == Offset(0)), "log {index} is lossy");
            assert!(log.end_offset() >= model.promised || lossy, "log {index} lost records below {}", model.promised);
            model.cut(log.end_offset());
            (model.promised, model.shrinking, model.unsynced) = (model.end(), false, false);
            model.check_state(&log);
            broker.assert_holds(index, &model.batches.iter().map(|(_, batch)| batch.clone()).collect::<Vec<_>>()).await;
        }
        broker.acknowledge_losses().await;
    }
}

/// `MILLRACE_LOG_SEEDS=100..2000` runs others.
pub fn seeds(usual: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("MILLRACE_LOG_SEEDS") else { return usual };
    let (start, end) = range.split_once("..").unwrap();
    start.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn kills_at_any_point_keep_every_durable_batch_on_real_files() {
    for seed in seeds(0..2) {
        on_real_files(async |broker| check(broker, seed, 8, None).await);
    }
}

#[test]
fn power_cuts_and_disk_errors_at_any_point_keep_every_synced_batch() {
    for seed in seeds(0..12) {
        run(async {
            let disk = Rc::new(MemoryDisk::default());
            let (patient, _watcher) = disk.patient();
            let mut broker = Broker::new(patient, Path::new("/")).await;
            check(&mut broker, seed, 10, Some(&disk)).await;
            broker.kill().await;
        });
    }
}
