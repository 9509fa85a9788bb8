//! Starting again after a clean stop, a kill or a reboot.

use super::*;

#[test]
fn a_clean_stop_leaves_nothing_to_scan_or_replay() {
    on_real_files(async |broker| {
        broker.warm_journal().await;
        let mut batches = broker.fill(0, 7, SMALL).await;
        broker.log(0).set_high_watermark(Offset(6));
        batches.push(append_in(&broker.log(0), 3, SMALL));
        broker.restart().await;
        assert_eq!([broker.process.did("", ".log"), broker.process.did("read", "/journal/")], [[], []]);
        assert!(fs::read(broker.file(0, 0, "log")).unwrap() == batches.concat());
        let log = broker.log(0);
        assert_eq!((log.high_watermark(), log.last_epoch()), (Offset(6), LeaderEpoch(3)));
        assert_eq!(remembered(&log), [3, 4, 5, 6, 7]);
    });
}

#[test]
fn after_a_kill_only_the_end_is_scanned_and_five_batches_are_remembered() {
    on_real_files(async |broker| {
        broker.settings.summary_interval_bytes = 1 << 20;
        broker.restart().await;
        let batches = broker.fill(0, 101, LARGE).await;
        broker.crash_and_start().await;
        assert!(broker.process.did("read", ".log").iter().all(|read| read.bytes.start > 9_000_000));
        assert_eq!(remembered(&broker.log(0)), [96, 97, 98, 99, 100]);
        assert_eq!(fs::metadata(broker.file(0, 0, "log")).unwrap().len(), length_of(&batches));
        broker.assert_holds(0, &batches).await;
    });
}

#[test]
fn journals_are_replayed_under_another_shard_count() {
    on_real_files(async |broker| {
        let mut batches = vec![Vec::new(); 6];
        for shards in [3, 2, 5, 1] {
            broker.settings.shards = shards;
            broker.crash_and_start().await;
            assert_eq!((&broker.lossy, broker.all_lossy), (&vec![], false));
            assert_eq!(names(&broker.root.join("checkpoints")).len(), usize::from(shards));
            for (batches, index) in batches.iter_mut().zip(0..) {
                broker.assert_holds(index, batches).await;
                let log = broker.log(index);
                while log.0.state.borrow().written.offset == log.end_offset() {
                    batches.extend(broker.fill(index, 1, SMALL).await);
                }
            }
        }
    });
}

#[test]
fn journal_files_are_reused_only_once_their_batches_are_synced_elsewhere() {
    on_real_files(async |broker| {
        broker.warm_journal().await;
        let idle = broker.fill(1, 3, SMALL).await;
        let mut busy = Vec::new();
        while broker.process.did("write synced", "/journal/0-0").iter().filter(|write| write.bytes.start == 0).count()
            < 2
        {
            busy.extend(broker.fill(0, 10, SMALL).await);
        }
        assert_eq!(broker.log(1).0.state.borrow().synced.offset, Offset(3));
        assert_eq!(names(&broker.root.join("journal")), ["0-0", "0-1"]);
        broker.crash_and_start().await;
        assert_eq!(broker.lossy, []);
        broker.assert_holds(0, &busy).await;
        broker.assert_holds(1, &idle).await;
    });
}

#[test]
fn frames_of_a_journal_files_previous_life_are_not_replayed() {
    use journal::format::{Entry, decode, encode_frame, encode_title};
    let frame = |life, text| {
        let batches = vec![Bytes::from_static(text)];
        encode_frame(life, true, &[Entry { partition: identity(0).partition, generation: 5, batches }])
    };
    let parts = [encode_title(2), frame(2, b"new"), frame(1, b"old"), frame(1, b"older")];
    let file = parts.iter().flat_map(|part| part.slices()).collect::<Vec<_>>().concat();
    let contents = decode(Path::new("journal"), &file.into()).unwrap();
    assert_eq!(contents.entries, [Entry { partition: identity(0).partition, generation: 5, batches: "new".into() }]);
    assert!(!contents.damaged);
}

#[test]
fn only_written_and_a_reboot_without_a_clean_stop_is_lossy() {
    use Durability::{Fsync, Written};
    for (durability, clean, reboots, lossy) in
        [(Written, false, 1, true), (Written, false, 0, false), (Written, true, 1, false), (Fsync, false, 1, false)]
    {
        on_real_files(async |broker| {
            broker.fill(0, 1, SMALL).await;
            broker.topic.durability = durability;
            broker.fill(0, 1, SMALL).await;
            if clean {
                broker.stop().await
            } else {
                broker.kill().await
            }
            broker.boot += reboots;
            broker.start().await;
            assert_eq!(broker.lossy.len(), usize::from(lossy), "{durability:?}, clean: {clean}, reboots: {reboots}");
        });
    }
}
