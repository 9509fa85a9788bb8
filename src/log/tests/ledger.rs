//! What a list of batches says of transactions, worked out the slow way.

use std::collections::BTreeMap;

use millrace_wire::CoordinatorEpoch;
use millrace_wire::batch::{Marker, Record, Records, Visibility};

use super::cleaning::batches;
use super::*;

#[derive(Clone, Copy, Debug)]
pub struct Transaction {
    pub producer: ProducerId,
    pub first: Offset,
    /// Its marker's offset, and whether it commits.
    pub end: Option<(Offset, bool)>,
}

pub fn transactions(batches: &[(BatchHeader, Bytes)]) -> Vec<Transaction> {
    let mut all = Vec::<Transaction>::new();
    for (header, batch) in batches.iter().filter(|(header, _)| header.is_transactional() && header.record_count > 0) {
        let open = all.iter_mut().find(|it| it.producer == header.producer_id && it.end.is_none());
        match (open, Marker::parse(batch)) {
            (Some(open), Some(marker)) => open.end = Some((header.base_offset, marker.committed)),
            (None, None) => {
                all.push(Transaction { producer: header.producer_id, first: header.base_offset, end: None })
            }
            _ => {}
        }
    }
    all
}

/// A marker for the end of `log`.
pub fn marker(log: &Log, epoch: LeaderEpoch, origin: Origin, committed: bool) -> Bytes {
    let (Origin { producer_id, producer_epoch, .. }, offset) = (origin, log.end_offset());
    let marker = Marker { producer_id, producer_epoch, coordinator_epoch: CoordinatorEpoch(epoch.0), committed };
    let mut batch = marker.batch(time_of(offset.0));
    batch::stamp(&mut batch, offset, epoch);
    batch.freeze()
}

/// Everything that a log was given.
#[derive(Default)]
pub struct Ledger(Vec<(BatchHeader, Bytes)>);

impl Ledger {
    fn origin(log: &Log, producer: i64) -> Origin {
        let base_sequence = log.end_offset().0 as i32;
        Origin { producer_id: ProducerId(producer), producer_epoch: ProducerEpoch(0), base_sequence }
    }

    fn append(&mut self, log: &Log, batch: Bytes) {
        self.0.push((BatchHeader::parse(&batch).unwrap(), batch.clone()));
        log.append(batch);
    }

    /// One record, in a transaction unless `producer` is -1.
    pub fn put(&mut self, log: &Log, producer: i64, key: &[u8], value_bytes: Option<usize>) {
        let (mut builder, value) = (BatchBuilder::new(), value_bytes.map(|bytes| vec![7; bytes]));
        builder.push(time_of(log.end_offset().0), Some(key), value.as_deref(), &[]);
        if producer >= 0 {
            builder.set_transactional();
        }
        let mut batch = builder.finish(Compression::None, Self::origin(log, producer));
        batch::stamp(&mut batch, log.end_offset(), LeaderEpoch(0));
        self.append(log, batch.freeze());
    }

    pub fn end(&mut self, log: &Log, producer: i64, committed: bool) {
        self.append(log, marker(log, LeaderEpoch(0), Self::origin(log, producer), committed));
    }

    /// Three producers' transactions, among plain records and tombstones.
    pub fn put_random(&mut self, log: &Log, count: usize, random: &mut fastrand::Rng) {
        for _ in 0..count {
            match random.i64(-1..3) {
                producer @ 0.. if random.u8(..3) == 0 => self.end(log, producer, random.bool()),
                producer => self.put(log, producer, &[random.u8(..8)], (random.u8(..5) > 0).then_some(150)),
            }
        }
    }

    pub fn cut(&mut self, end: Offset) {
        self.0.retain(|(header, _)| header.next_offset() <= end);
    }

    fn committed(&self, range: std::ops::Range<Offset>) -> Vec<Record> {
        let all = transactions(&self.0);
        let is_committed = |header: &BatchHeader| {
            let own = all.iter().rfind(|it| it.producer == header.producer_id && it.first <= header.base_offset);
            !header.is_transactional() || (!header.is_control() && matches!(own.unwrap().end, Some((_, true))))
        };
        let wanted = self.0.iter().filter(|(header, _)| range.contains(&header.base_offset) && is_committed(header));
        wanted.flat_map(|(_, batch)| Records::new(batch).unwrap().map(Result::unwrap)).collect()
    }

    /// Checks what must hold however far cleaning has got, and returns the offsets that a reader is shown.
    pub async fn check(&self, log: &Log) -> io::Result<Vec<i64>> {
        let open = |batches: &[_]| -> BTreeMap<_, _> {
            transactions(batches).iter().filter(|it| it.end.is_none()).map(|it| (it.producer, it.first)).collect()
        };
        let known = log.with_producers(|all| all.iter().filter_map(|(id, entry)| Some((id, entry.open?))).collect());
        assert_eq!(open(&self.0), known);
        let stored = batches(log).await?.into_iter().map(|batch| (BatchHeader::parse(&batch).unwrap(), batch));
        let copied = open(&stored.collect::<Vec<_>>());
        assert!(copied.keys().all(|id| known.contains_key(id)), "a copy would keep {copied:?} open for ever");

        let (start, stable) = (log.start_offset(), log.last_stable_offset());
        assert!(known.values().all(|&first| stable <= first.max(start)) && stable <= log.high_watermark());
        let (mut from, mut shown) = (start, Vec::new());
        while from < stable {
            let (read, aborted) = log.read_committed(from, stable, 1 << fastrand::u8(7..14), true).await?;
            let mut visibility = Visibility::new(aborted);
            for (header, batch) in batch::split(contents(&read).into()).map(Result::unwrap) {
                if visibility.shows(&header, &batch) {
                    shown.extend(Records::new(&batch).unwrap().map(Result::unwrap));
                }
            }
            from = read.next_offset;
        }
        let (committed, offsets) = (self.committed(start..stable), shown.iter().map(|it| it.offset.0).collect());
        assert!(shown.iter().all(|record| committed.contains(record)), "{offsets:?} are not all committed");
        for (key, latest) in committed.iter().map(|record| (&record.key, record)).collect::<BTreeMap<_, _>>() {
            let last = shown.iter().rfind(|record| record.key == *key);
            let is_right = last.map_or(latest.value.is_none(), |last| last == latest);
            assert!(is_right, "{key:?} should end with offset {}, and a reader gets {offsets:?}", latest.offset);
        }
        Ok(offsets)
    }
}
