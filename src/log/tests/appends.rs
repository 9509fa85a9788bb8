//! How appends reach the disk, and when they count.

use super::*;
use crate::runtime::{sleep, yield_now};

/// The open flags of this process's descriptors for `path`.
fn descriptor_flags(path: &Path) -> Vec<u32> {
    let flags = |fd: String| {
        fs::read_link(format!("/proc/self/fd/{fd}")).ok().filter(|target| target.starts_with(path))?;
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).ok()?;
        u32::from_str_radix(info.lines().find_map(|line| line.strip_prefix("flags:"))?.trim(), 8).ok()
    };
    names(Path::new("/proc/self/fd")).into_iter().filter_map(flags).collect()
}

#[test]
fn segments_and_the_journal_are_open_with_o_direct() {
    const O_DIRECT: u32 = if cfg!(target_arch = "aarch64") { 0o200_000 } else { 0o40_000 };
    on_real_files(async |broker| {
        broker.fill(0, 1, SMALL).await;
        broker.warm_journal().await;
        for path in [broker.file(0, 0, "log"), layout::journal_file(&broker.root, 0, 0)] {
            assert!(matches!(descriptor_flags(&path)[..], [flags] if flags & O_DIRECT != 0), "{path:?}");
        }
    });
}

#[test]
fn without_direct_io_everything_still_works() {
    on_real_files(async |broker| {
        broker.disk = disk::open(Caching::Buffered).unwrap();
        broker.restart().await;
        broker.warm_journal().await;
        let batches = [broker.fill(0, 2, LARGE).await, broker.fill(0, 5, SMALL).await].concat();
        broker.crash_and_start().await;
        broker.assert_holds(0, &batches).await;
    });
}

#[test]
fn a_replica_has_no_files_until_its_first_record() {
    on_real_files(async |broker| {
        broker.truncate(&broker.log(0), Offset(0)).await.unwrap();
        broker.restart().await;
        assert_eq!(names(&broker.root), ["checkpoints", "journal"]);
        assert!(names(&broker.root.join("journal")).is_empty());
        broker.fill(0, 1, SMALL).await;
        assert_eq!(names(&broker.root.join("orders-0")), ["00000000000000000000.log", "replica"]);
    });
}

#[test]
fn small_appends_to_many_logs_share_one_synced_write() {
    on_real_files(async |broker| {
        for index in 0..20 {
            broker.fill(index, 1, SMALL).await;
        }
        broker.warm_journal().await;
        let logs: Vec<_> = (0..20).map(|index| broker.log(index)).collect();
        logs.iter().chain(&logs).for_each(|log| drop(append(log, SMALL)));
        for log in &logs {
            broker.settle(log).await.unwrap();
        }
        assert!(matches!(&broker.process.did("", "/journal/")[..], [only] if only.verb == "write synced"));
        assert_eq!(broker.process.did("", "orders"), []);
    });
}

#[test]
fn large_appends_are_written_once_into_space_that_grows_in_steps() {
    on_real_files(async |broker| {
        broker.warm_journal().await;
        let batches = broker.fill(0, 64, LARGE).await;
        assert_eq!(broker.process.did("", "/journal/"), []);
        assert_eq!(broker.process.did("write synced", ".log").len(), 64);
        assert!(broker.process.bytes("write", ".log") < length_of(&batches) + 64 * 2 * disk::BLOCK_BYTES);
        assert!(broker.process.did("allocate", ".log").len() <= 7);
        assert!(broker.process.bytes("allocate", ".log") < 2 * length_of(&batches) + disk::BLOCK_BYTES);
    });
}

#[test]
fn a_backlog_goes_out_in_several_writes_under_one_sync() {
    on_real_files(async |broker| {
        let mut batches = broker.fill(0, 1, SMALL).await;
        broker.process.0.trace.take();
        let log = broker.log(0);
        batches.extend((0..7).map(|_| append(&log, 1_000_000)));
        broker.settle(&log).await.unwrap();
        assert_eq!((broker.process.did("write", ".log").len(), broker.process.did("sync", ".log").len()), (4, 1));
        broker.crash_and_start().await;
        broker.assert_holds(0, &batches).await;
    });
}

#[test]
fn a_small_append_does_not_count_before_the_large_one_ahead_of_it() {
    on_real_files(async |broker| {
        broker.fill(0, 1, SMALL).await;
        broker.warm_journal().await;
        let log = broker.log(0);
        broker.process.stall(Some("orders-0"));
        append(&log, LARGE);
        yield_now().await;
        append(&log, SMALL);
        broker.fill(99, 3, SMALL).await;
        assert_eq!(log.durable_offset(), Offset(1));
        assert!(broker.stores[0].oldest_write().is_some());
        assert_eq!(log.read_cached(Offset(1), ANY, usize::MAX, false).unwrap().next_offset, Offset(3));
        broker.process.stall(None);
        broker.settle(&log).await.unwrap();
        broker.stores[0].close().await.unwrap();
        assert_eq!(broker.stores[0].oldest_write(), None);
    });
}

#[test]
fn under_written_appends_are_not_synced() {
    on_real_files(async |broker| {
        broker.topic.durability = Durability::Written;
        broker.fill(0, 1, SMALL).await;
        broker.warm_journal().await;
        broker.fill(0, 3, SMALL).await;
        broker.fill(0, 3, LARGE).await;
        for part in ["/journal/", ".log"] {
            assert_eq!(broker.process.did("write", part).len(), 3);
            assert_eq!([broker.process.did("write synced", part), broker.process.did("sync", part)], [[], []]);
        }
    });
}

#[test]
fn segments_roll_by_size_and_are_sealed_to_exactly_their_batches() {
    on_real_files(async |broker| {
        broker.topic.segment_bytes = 250_000;
        let batches = [broker.fill(0, 5, LARGE).await, broker.fill(0, 1, 3 * LARGE).await].concat();
        assert_eq!(broker.segments(0), [0, 2, 4, 5]);
        assert!(fs::read(broker.file(0, 2, "log")).unwrap() == batches[2..4].concat());
        let position = batches[2].len() as u32;
        assert_eq!(
            fs::read(broker.file(0, 2, "index")).unwrap(),
            [1u32.to_be_bytes(), position.to_be_bytes()].concat()
        );
        let time_entry = [&time_of(4).to_be_bytes()[..], &[0; 4]].concat();
        assert_eq!(fs::read(broker.file(0, 4, "timeindex")).unwrap(), time_entry);
    });
}

#[test]
fn segments_roll_by_age_across_a_restart() {
    on_real_files(async |broker| {
        broker.fill(0, 2, SMALL).await;
        sleep(Duration::from_millis(20)).await;
        broker.topic.segment_age = Duration::from_millis(10);
        broker.restart().await;
        broker.fill(0, 1, SMALL).await;
        assert_eq!(broker.segments(0), [0, 2]);
    });
}

#[test]
fn the_first_failed_write_or_sync_is_final() {
    for (verb, value_bytes) in
        [("write synced", SMALL), ("write synced", LARGE), ("sync", 30 * LARGE), ("allocate", LARGE)]
    {
        on_real_files(async |broker| {
            broker.fill(0, 1, SMALL).await;
            broker.warm_journal().await;
            broker.process.stall(Some("checkpoints"));
            broker.process.0.fail_once.set(Some(verb));
            let log = broker.log(0);
            append(&log, value_bytes);
            let failed = |event: &_| matches!(event, LogEvent::Failed(error) if error.to_string().contains(verb));
            broker.wait(&log, |events| events.iter().any(failed)).await.unwrap();
            append(&log, SMALL);
            assert!(broker.stores[0].close().await.is_err());
            assert_eq!(log.durable_offset(), Offset(1));
        });
    }
}

#[test]
fn open_files_stay_within_their_limit() {
    on_real_files(async |broker| {
        broker.settings.open_files = 4;
        broker.restart().await;
        for index in (0..12).chain(0..12) {
            broker.fill(index, 1, LARGE).await;
        }
        let open: usize = (0..12).map(|index| descriptor_flags(&broker.file(index, 0, "log")).len()).sum();
        assert!((1..=4).contains(&open), "{open}");
    });
}

#[test]
fn producers_expire_by_the_brokers_clock_whatever_their_timestamps_say() {
    on_real_files(async |broker| {
        broker.settings.producer_expiry = Duration::from_millis(100);
        broker.restart().await;
        let log = broker.log(0);
        append(&log, SMALL);
        assert_eq!(remembered(&log), [0]);
        while !remembered(&log).is_empty() {
            sleep(Duration::from_millis(5)).await;
        }
    });
}

#[test]
fn a_partition_full_of_producers_has_room_once_a_tenth_are_idle() {
    let mut producers = crate::log::segment::History::default().producers;
    for id in 0..10_000 {
        assert!(producers.has_room(id));
        let origin = Origin { producer_id: ProducerId(id), producer_epoch: ProducerEpoch(0), base_sequence: 0 };
        let batch = make_batch(Offset(id), LeaderEpoch(0), origin, &[0], 1);
        producers.record(&millrace_wire::batch::BatchHeader::parse(&batch).unwrap(), &batch, id);
    }
    assert_eq!([10_000, 300_998, 300_999].map(|now_ms| producers.has_room(now_ms)), [false, false, true]);
}

#[test]
fn a_flood_of_producers_pushes_out_the_oldest() {
    let mut producers = Producers::default();
    let template = BatchHeader::parse(&make_batch(Offset(0), LeaderEpoch(0), Origin::NONE, &[0], 0)).unwrap();
    for id in 0..20_000 {
        producers.record(&BatchHeader { base_offset: Offset(id), producer_id: ProducerId(id), ..template }, &[], 0);
    }
    let known: Vec<_> = (0..20_000).filter(|&id| producers.get(ProducerId(id)).is_some()).collect();
    assert!((9_000..=10_000).contains(&known.len()) && known[0] == 20_000 - known.len() as i64);
    assert!(!producers.truncate(Offset(100)), "undo records are bounded too");
}

#[test]
fn only_a_few_of_many_new_replicas_are_created_at_once() {
    use crate::log::shard::CREATIONS_AT_ONCE;

    on_real_files(async |broker| {
        let created = || broker.process.did("", ".staged").len();
        broker.process.stall(Some(".staged"));
        let logs: Vec<_> = (0..CREATIONS_AT_ONCE as i32 + 4).map(|index| broker.log(index)).collect();
        logs.iter().for_each(|log| drop(append(log, 1)));
        while created() < CREATIONS_AT_ONCE {
            broker.checkpoint().await;
        }
        broker.checkpoint().await;
        assert_eq!(created(), CREATIONS_AT_ONCE);
        broker.process.stall(None);
        for log in &logs {
            broker.settle(log).await.unwrap();
        }
    });
}

#[test]
fn many_new_logs_wait_for_the_journal_and_are_recovered_without_a_segment() {
    on_real_files(async |broker| {
        let logs: Vec<_> = (0..80).map(|index| broker.log(index)).collect();
        logs.iter().for_each(|log| drop(append(log, 1)));
        for log in &logs {
            broker.settle(log).await.unwrap();
        }
        broker.restart().await;
        broker.process.stall(Some("/journal/"));
        let batches: Vec<_> = (0..80).map(|index| append(&broker.log(index), 1)).collect();
        broker.checkpoint().await;
        broker.process.stall(None);
        for index in 0..80 {
            broker.settle(&broker.log(index)).await.unwrap();
        }
        let first = broker.fill(80, 1, SMALL).await;
        assert_eq!(broker.process.did("write", ".log"), []);

        broker.crash_and_start().await;
        assert_eq!(broker.lossy, []);
        broker.assert_holds(80, &first).await;
        for (index, batch) in (0..).zip(batches) {
            assert!(contents(&broker.log(index).read(Offset(1), ANY, 1 << 20, true).await.unwrap()) == batch);
        }
    });
}

#[test]
fn small_appends_do_not_wait_for_a_summary() {
    on_real_files(async |broker| {
        broker.settings.summary_interval_bytes = 5 * SMALL as u64;
        broker.restart().await;
        broker.fill(0, 1, SMALL).await;
        broker.warm_journal().await;
        broker.process.stall(Some("orders-0"));
        broker.fill(0, 10, SMALL).await;
        broker.process.stall(None);
        while !broker.file(0, 0, "summary").exists() {
            sleep(Duration::from_millis(1)).await;
        }
    });
}

#[test]
fn a_change_of_durability_strands_no_batch_that_waits_for_the_journal() {
    on_real_files(async |broker| {
        broker.fill(0, 1, SMALL).await;
        broker.warm_journal().await;
        let log = broker.log(0);
        append(&log, SMALL);
        log.configure(TopicSettings { durability: Durability::Written, ..broker.topic });
        broker.settle(&log).await.unwrap();
    });
}
