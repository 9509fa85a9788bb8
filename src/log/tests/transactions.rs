//! Open and aborted transactions, through restarts, damage, retention and compaction.

use super::cleaning::{batches, compact, in_memory, rest, seal};
use super::faults::{Machine, at_every_step};
use super::ledger::Ledger;
use super::model::seeds;
use super::*;
use crate::runtime::Task;

const VALUE: Option<usize> = Some(150);

/// The offsets of the batches that still have records, markers included.
async fn stored(log: &Log) -> Vec<i64> {
    let headers = batches(log).await.unwrap().into_iter().map(|batch| BatchHeader::parse(&batch).unwrap());
    headers.filter(|header| header.record_count > 0).map(|header| header.base_offset.0).collect()
}

async fn compact_all(log: &Log, everywhere: Offset) -> io::Result<()> {
    seal(log).await?;
    log.set_cleaned_everywhere(everywhere);
    compact(log).await.map(drop)
}

#[test]
fn the_last_stable_offset_excludes_a_transaction_until_its_marker_is_below_the_watermark() {
    in_memory(async |broker| {
        let (log, mut ledger) = (broker.log(0), Ledger::default());
        [-1, 0, 1].into_iter().for_each(|producer| ledger.put(&log, producer, b"k", VALUE));
        ledger.end(&log, 0, false);
        ledger.put(&log, 2, b"k", VALUE);
        ledger.end(&log, 2, true);
        ledger.end(&log, 1, true);
        for (high_watermark, stable) in [0, 1, 1, 1, 2, 2, 2, 7].into_iter().enumerate() {
            log.set_high_watermark(Offset(high_watermark as i64));
            assert_eq!(log.last_stable_offset(), Offset(stable), "at {high_watermark}");
        }
        assert_eq!(ledger.check(&log).await.unwrap(), [0, 2, 4]);
    });
}

#[test]
fn an_open_transaction_outlives_expiry_and_a_flood_of_producers() {
    in_memory(async |broker| {
        let log = broker.log(0);
        Ledger::default().put(&log, 0, b"k", VALUE);
        let mut producers = log.with_producers(Producers::clone);
        let plain = BatchHeader::parse(&make_batch(Offset(0), LeaderEpoch(0), Origin::NONE, &[0], 0)).unwrap();
        for id in 1..20_000 {
            producers.record(&BatchHeader { base_offset: Offset(id), producer_id: ProducerId(id), ..plain }, &[], 0);
        }
        producers.expire(i64::MAX);
        let left: Vec<_> = producers.iter().map(|(id, entry)| (id.0, entry.open)).collect();
        assert_eq!((left, producers.first_unstable()), (vec![(0, Some(Offset(0)))], Some(Offset(0))));
    });
}

#[test]
fn retention_does_not_erase_an_open_transaction_or_the_abort_of_its_rest() {
    on_real_files(async |broker| {
        broker.topic.segment_bytes = 500;
        let (log, mut ledger) = (broker.log(0), Ledger::default());
        (0..8).for_each(|_| ledger.put(&log, 0, b"k", VALUE));
        seal(&log).await.unwrap();
        log.advance_start(Offset(4));
        rest(&log).await.unwrap();
        broker.crash_and_start().await;
        let log = broker.log(0);
        assert_eq!((broker.segments(0)[0], log.last_stable_offset()), (4, Offset(4)));
        ledger.end(&log, 0, false);
        ledger.put(&log, -1, b"k", VALUE);
        seal(&log).await.unwrap();
        assert_eq!(ledger.check(&log).await.unwrap(), [9]);
    });
}

/// An aborted transaction from offset 0 to its marker at 4, in the third of five segments, and then a stop.
async fn with_an_old_abort(broker: &mut Broker) -> Ledger {
    broker.topic.segment_bytes = 500;
    let (log, mut ledger) = (broker.log(0), Ledger::default());
    (0..4).for_each(|key| ledger.put(&log, 3, &[key], VALUE));
    ledger.end(&log, 3, false);
    (0..4).for_each(|key| ledger.put(&log, -1, &[key], VALUE));
    seal(&log).await.unwrap();
    broker.stop().await;
    ledger
}

#[test]
fn an_index_of_aborts_has_kafkas_layout_and_is_rebuilt_if_it_is_lost_or_damaged() {
    on_real_files(async |broker| {
        let ledger = with_an_old_abort(broker).await;
        let (path, fields) = (broker.file(0, 4, "txnindex"), [3i64, 0, 4, 5].map(i64::to_be_bytes));
        let expected = [&[0; 2], fields.as_flattened()].concat();
        let harms: [fn(&Path); 3] =
            [|_| (), |path| fs::remove_file(path).unwrap(), |path| edit(path, |bytes| bytes[9] ^= 1)];
        for harm in harms {
            harm(&path);
            broker.start().await;
            assert_eq!(ledger.check(&broker.log(0)).await.unwrap(), [5, 6, 7, 8]);
            assert!(broker.lossy.is_empty() && fs::read(&path).unwrap() == expected);
            broker.stop().await;
        }
    });
}

#[test]
fn an_index_of_aborts_that_cannot_be_rebuilt_fails_the_read_rather_than_show_aborted_records() {
    on_real_files(async |broker| {
        with_an_old_abort(broker).await;
        edit(&broker.file(0, 4, "txnindex"), |bytes| bytes[9] ^= 1);
        broker.start().await;
        fs::remove_file(broker.file(0, 2, "summary")).unwrap();
        let log = broker.log(0);
        assert!(log.read_committed(Offset(0), Offset(9), 1000, true).await.is_err() && log.is_damaged());
    });
}

#[test]
fn committed_reads_from_disk_are_spliced() {
    on_real_files(async |broker| {
        let (log, mut ledger) = (broker.log(0), Ledger::default());
        (0..2).for_each(|producer| ledger.put(&log, producer, b"k", Some(LARGE)));
        (0..2).for_each(|producer| ledger.end(&log, producer, producer == 0));
        broker.restart().await;
        let (read, aborted) = broker.log(0).read_committed(Offset(0), Offset(4), 1 << 20, true).await.unwrap();
        assert!(matches!(&read.chunks[0], Chunk::File(range) if range.length > LARGE));
        assert_eq!(aborted.iter().map(|it| (it.producer_id.0, it.first_offset.0)).collect::<Vec<_>>(), [(1, 1)]);
    });
}

#[test]
fn uncommitted_records_displace_nothing_and_aborted_ones_are_dropped() {
    in_memory(async |broker| {
        let (log, mut ledger) = (broker.compacted_log(1 << 20).await, Ledger::default());
        [-1, -1].into_iter().for_each(|producer| ledger.put(&log, producer, b"k", VALUE));
        seal(&log).await.unwrap();
        ledger.put(&log, 0, b"k", VALUE);
        compact_all(&log, Offset(0)).await.unwrap();
        assert_eq!((stored(&log).await, log.cleaned_offset()), (vec![1, 2], Offset(2)));
        ledger.end(&log, 0, false);
        compact_all(&log, Offset(0)).await.unwrap();
        assert_eq!((stored(&log).await, ledger.check(&log).await.unwrap()), (vec![1, 3], vec![1]));
    });
}

#[test]
fn markers_do_not_collide_with_keys_that_look_like_theirs() {
    in_memory(async |broker| {
        let (log, mut ledger) = (broker.compacted_log(1 << 20).await, Ledger::default());
        for key in [[0, 0, 0, 1], [0, 0, 0, 0]] {
            ledger.put(&log, 0, &key, VALUE);
            ledger.end(&log, 0, true);
        }
        ledger.end(&log, 1, false);
        compact_all(&log, ANY).await.unwrap();
        assert_eq!(stored(&log).await, [0, 1, 2, 3, 4]);
    });
}

#[test]
fn a_marker_stays_until_every_replica_has_compacted_past_it() {
    in_memory(async |broker| {
        broker.topic.delete_retention = Duration::ZERO;
        let (log, mut ledger) = (broker.compacted_log(1 << 20).await, Ledger::default());
        for (key, committed) in [(b"a", true), (b"b", false), (b"c", true), (b"d", true)] {
            ledger.put(&log, 0, key, VALUE);
            ledger.end(&log, 0, committed);
        }
        compact_all(&log, Offset(0)).await.unwrap();
        assert_eq!(stored(&log).await, [0, 1, 3, 4, 5, 6, 7], "a replica is away");
        compact_all(&log, Offset(5)).await.unwrap();
        assert_eq!(stored(&log).await, [0, 4, 5, 6, 7], "it is past two markers");
        compact_all(&log, ANY).await.unwrap();
        assert_eq!((stored(&log).await, ledger.check(&log).await.unwrap()), (vec![0, 4, 6, 7], vec![0, 4, 6]));
    });
}

#[test]
fn a_copy_of_a_compacted_record_opens_no_transaction_whose_marker_the_next_leader_has_dropped() {
    in_memory(async |broker| {
        let (log, mut ledger) = (broker.compacted_log(1 << 20).await, Ledger::default());
        ledger.put(&log, 0, b"k", None);
        ledger.end(&log, 0, true);
        compact_all(&log, ANY).await.unwrap();
        let copy = broker.log(1);
        copy.append(batches(&log).await.unwrap().remove(0));
        broker.settle(&copy).await.unwrap();
        copy.set_high_watermark(Offset(1));
        assert_eq!((stored(&copy).await, copy.last_stable_offset()), (vec![0], Offset(1)));
    });
}

#[test]
fn a_segment_that_was_cut_after_its_compaction_keeps_a_later_transaction_open() {
    in_memory(async |broker| {
        broker.topic.delete_retention = Duration::ZERO;
        let (log, mut ledger) = (broker.compacted_log(1 << 20).await, Ledger::default());
        ledger.put(&log, -1, b"gone", None);
        ledger.put(&log, -1, b"a", Some(1600));
        seal(&log).await.unwrap();
        [b"b", b"c"].into_iter().for_each(|key| ledger.put(&log, -1, key, Some(700)));
        compact_all(&log, Offset(0)).await.unwrap();
        broker.truncate(&log, Offset(3)).await.unwrap();
        ledger.cut(Offset(3));
        ledger.put(&log, 0, b"d", VALUE);
        compact_all(&log, ANY).await.unwrap();
        assert_eq!(stored(&log).await, [1, 2, 3], "a pass has taken the tombstone");
        assert!(BatchHeader::parse(batches(&log).await.unwrap().last().unwrap()).unwrap().is_transactional());
        ledger.end(&log, 0, false);
        compact_all(&log, ANY).await.unwrap();
        assert_eq!(ledger.check(&log).await.unwrap(), [1, 2]);
    });
}

/// A transaction begins in a segment that is compacted, and aborts in the next, which is not.
async fn with_an_abort_across_the_cleaned_offset(broker: &mut Broker) -> Ledger {
    let (log, mut ledger) = (broker.compacted_log(1 << 20).await, Ledger::default());
    ledger.put(&log, 0, b"a", VALUE);
    ledger.put(&log, -1, b"b", VALUE);
    seal(&log).await.unwrap();
    ledger.put(&log, 0, b"c", VALUE);
    ledger.end(&log, 0, false);
    ledger.put(&log, 1, b"open", VALUE);
    compact_all(&log, ANY).await.unwrap();
    assert_eq!((stored(&log).await, log.cleaned_offset()), (vec![1, 2, 3, 4], Offset(2)));
    ledger
}

#[test]
fn a_log_cut_back_to_its_compacted_part_waits_for_no_marker() {
    on_real_files(async |broker| {
        with_an_abort_across_the_cleaned_offset(broker).await;
        broker.truncate(&broker.log(0), Offset(2)).await.unwrap();
        assert_eq!(broker.log(0).with_producers(Producers::first_unstable), None);
        broker.restart().await;
        assert_eq!(broker.log(0).with_producers(Producers::first_unstable), None);
    });
}

#[test]
fn an_index_of_aborts_is_rebuilt_after_compaction_has_taken_the_start_of_its_transaction() {
    on_real_files(async |broker| {
        let mut ledger = with_an_abort_across_the_cleaned_offset(broker).await;
        ledger.end(&broker.log(0), 1, true);
        seal(&broker.log(0)).await.unwrap();
        broker.stop().await;
        fs::remove_file(broker.file(0, 2, "txnindex")).unwrap();
        broker.start().await;
        assert_eq!(ledger.check(&broker.log(0)).await.unwrap(), [1, 4]);
        assert!(!broker.log(0).is_damaged());
    });
}

#[test]
fn damage_that_is_met_while_listing_aborts_cuts_no_earlier_segment() {
    on_real_files(async |broker| {
        with_an_old_abort(broker).await;
        broker.start().await;
        fs::remove_file(broker.file(0, 4, "txnindex")).unwrap();
        // It would turn the abort into a commit.
        edit(&broker.file(0, 4, "log"), |bytes| bytes[69] ^= 1);
        let log = broker.log(0);
        assert!(log.read_committed(Offset(0), Offset(9), 1000, true).await.is_err());
        assert_eq!(log.0.state.borrow().damaged_segment(), Some(Offset(4)));
    });
}

#[test]
fn a_segment_is_sealed_before_its_list_of_aborts_takes_much_memory() {
    in_memory(async |broker| {
        broker.topic.segment_bytes = 1 << 30;
        let (log, mut ledger) = (broker.log(0), Ledger::default());
        for _ in 0..31_000 {
            ledger.put(&log, 0, b"", None);
            ledger.end(&log, 0, false);
        }
        assert_eq!(log.0.state.borrow().segments.len(), 2);
        broker.settle(&log).await.unwrap();
    });
}

#[test]
fn a_compacted_log_that_loses_its_later_summaries_has_no_transaction_stuck_open() {
    on_real_files(async |broker| {
        broker.topic.delete_retention = Duration::ZERO;
        let (log, mut ledger) = (broker.compacted_log(1 << 20).await, Ledger::default());
        ledger.put(&log, 0, b"a", VALUE);
        ledger.put(&log, -1, b"b", Some(1600));
        seal(&log).await.unwrap();
        (0..2).for_each(|_| ledger.end(&log, 0, false));
        ledger.end(&log, 1, true);
        ledger.put(&log, -1, b"c", Some(1600));
        compact_all(&log, ANY).await.unwrap();
        broker.stop().await;
        fs::remove_file(broker.file(0, 2, "summary")).unwrap();
        broker.start().await;
        assert_eq!(stored(&broker.log(0)).await, [1, 3, 4, 5]);
        assert_eq!(ledger.check(&broker.log(0)).await.unwrap(), [1, 5]);
    });
}

#[test]
fn a_crash_at_any_step_of_writing_compacting_cutting_and_trimming_keeps_every_transactions_outcome() {
    at_every_step(100, async |machine, step| {
        let (log, mut ledger) = (machine.broker.compacted_log(1 << 20).await, Ledger::default());
        let random = &mut fastrand::Rng::with_seed(3);
        let work = async {
            ledger.put_random(&log, 18, random);
            (0..3).for_each(|producer| ledger.end(&log, producer, producer == 1));
            ledger.put(&log, 0, b"open", VALUE);
            compact_all(&log, ANY).await?;
            ledger.end(&log, 0, false);
            machine.broker.truncate(&log, log.end_offset() + -1).await?;
            log.advance_start(Offset(12));
            rest(&log).await
        };
        let died = machine.dies_in(step, work).await;
        machine.crash().await;

        let log = machine.broker.compacted_log(1 << 20).await;
        ledger.cut(log.end_offset());
        log.set_high_watermark(log.end_offset());
        ledger.check(&log).await.unwrap();
        died
    });
}

/// Appends, reads, truncations of what is not committed, and retention, all while passes run.
async fn work(broker: &Broker, ledger: &mut Ledger, random: &mut fastrand::Rng) -> io::Result<()> {
    let log = broker.log(0);
    for _ in 0..8 {
        let partition = log.0.clone();
        let pass = Task::spawn(async move { partition.compact().await });
        for _ in 0..random.u8(1..6) {
            log.0.shard.check()?;
            ledger.put_random(&log, random.usize(1..10), random);
            broker.settle(&log).await?;
            let boundary = Offset(random.i64(log.high_watermark().0..=log.end_offset().0));
            match random.u8(..20) {
                0..2 => {
                    broker.truncate(&log, boundary).await?;
                    ledger.cut(boundary);
                }
                2 => log.advance_start(Offset(random.i64(0..=log.high_watermark().0))),
                3..8 => drop(ledger.check(&log).await?),
                _ => log.set_high_watermark(boundary),
            }
            log.set_cleaned_everywhere(log.cleaned_offset());
        }
        pass.await?;
    }
    Ok(())
}

#[test]
fn cleaning_amid_transactions_and_crashes_shows_the_latest_committed_record_of_each_key() {
    for seed in seeds(0..6) {
        eprintln!("seed {seed}");
        run(async {
            let (mut machine, mut ledger) = (Machine::new(seed).await, Ledger::default());
            let random = &mut fastrand::Rng::with_seed(!seed);
            for _ in 0..8 {
                let log = machine.broker.compacted_log(1 << random.u8(7..14)).await;
                ledger.cut(log.end_offset());
                log.set_high_watermark(log.end_offset());
                ledger.check(&log).await.unwrap();
                machine.dies_in(random.u32(..1500), work(&machine.broker, &mut ledger, random)).await;
                machine.cuts_power = random.bool();
                machine.crash().await;
            }
            machine.broker.kill().await;
        });
    }
}
