//! Files that are torn, damaged or missing, and which of that makes a replica lossy.

use super::*;

/// Three sealed segments of four batches, and two batches in the last.
pub async fn four_segments(broker: &mut Broker) -> Vec<Bytes> {
    broker.topic.segment_bytes = 450_000;
    broker.fill(0, 14, LARGE).await
}

#[test]
fn a_torn_tail_is_dropped_without_making_the_replica_lossy() {
    let next = |offset, epoch| make_batch(Offset(offset), LeaderEpoch(epoch), Origin::NONE, &[0], SMALL).to_vec();
    let mut changed = next(3, 2);
    changed[500] ^= 1;
    let mut endless = next(3, 2);
    endless[8] = 0x7f;
    for tail in [next(3, 2)[..500].to_vec(), changed, endless, next(2, 2), next(4, 2), next(3, 1), vec![0xff; 70]] {
        on_real_files(async |broker| {
            let mut batches: Vec<_> = (0..3).map(|_| append_in(&broker.log(0), 2, SMALL)).collect();
            broker.stop().await;
            edit(&broker.file(0, 0, "log"), |bytes| bytes.extend(tail));
            broker.start().await;
            assert_eq!(broker.lossy, []);
            assert!(fs::read(broker.file(0, 0, "log")).unwrap() == batches.concat());
            batches.extend(broker.fill(0, 1, SMALL).await);
            broker.restart().await;
            broker.assert_holds(0, &batches).await;
        });
    }
}

#[test]
fn missing_or_damaged_indexes_and_summaries_are_rebuilt_as_they_were() {
    let harms: [fn(&Path); 3] = [
        |path| fs::remove_file(path).unwrap(),
        |path| edit(path, |bytes| bytes.truncate(5)),
        |path| edit(path, |bytes| bytes[6] ^= 1),
    ];
    on_real_files(async |broker| {
        let batches = four_segments(broker).await;
        broker.stop().await;
        let indexes = [4, 12].map(|base| ["index", "timeindex"].map(|extension| broker.file(0, base, extension)));
        let read_indexes = || indexes.as_flattened().iter().map(|path| fs::read(path).unwrap()).collect::<Vec<_>>();
        let original = read_indexes();
        for extension in ["index", "timeindex", "summary"] {
            for harm in harms {
                [4, 12].into_iter().for_each(|base| harm(&broker.file(0, base, extension)));
                broker.start().await;
                assert_eq!(broker.lossy, []);
                broker.assert_holds(0, &batches).await;
                assert_eq!(
                    broker.log(0).offset_for_time(time_of(6), ANY).await.unwrap(),
                    Some((Offset(6), time_of(6)))
                );
                assert_eq!(remembered(&broker.log(0)), [9, 10, 11, 12, 13]);
                broker.stop().await;
                assert_eq!(read_indexes(), original, "{extension}");
            }
        }
    });
}

#[test]
fn damage_below_the_durable_point_is_lossy_until_the_controller_knows() {
    on_real_files(async |broker| {
        let batches = broker.fill(0, 5, LARGE).await;
        broker.fill(1, 5, LARGE).await;
        broker.checkpoint().await;
        broker.kill().await;
        edit(&broker.file(0, 0, "log"), |bytes| bytes[250_000] ^= 1);
        for _ in 0..2 {
            broker.crash_and_start().await;
            assert_eq!((&broker.lossy, broker.all_lossy), (&vec![identity(0).partition], false));
            broker.assert_holds(0, &batches[..2]).await;
        }
        broker.acknowledge_losses().await;
        broker.crash_and_start().await;
        assert_eq!(broker.lossy, []);
    });
}

#[test]
fn missing_or_shortened_files_are_lossy_and_leave_the_intact_prefix() {
    type Harm = fn(&Broker);
    let harms: [(Harm, usize); 7] = [
        (|broker| fs::remove_dir_all(broker.root.join("orders-0")).unwrap(), 0),
        (|broker| edit(&broker.root.join("orders-0/replica"), |bytes| bytes[40] ^= 1), 0),
        (|broker| fs::remove_file(broker.file(0, 0, "log")).unwrap(), 0),
        (|broker| ["log", "summary"].iter().for_each(|it| fs::remove_file(broker.file(0, 8, it)).unwrap()), 8),
        (|broker| ["log", "summary"].iter().for_each(|it| fs::remove_file(broker.file(0, 12, it)).unwrap()), 12),
        (|broker| edit(&broker.file(0, 4, "log"), |bytes| bytes.truncate(250_000)), 6),
        (|broker| edit(&broker.file(0, 12, "log"), |bytes| bytes.truncate(200_000)), 13),
    ];
    for (harm, intact) in harms {
        on_real_files(async |broker| {
            let mut batches = four_segments(broker).await;
            broker.log(0).set_high_watermark(ANY);
            broker.stop().await;
            harm(broker);
            broker.start().await;
            assert_eq!(broker.lossy, [identity(0).partition]);
            assert_eq!(broker.log(0).high_watermark(), Offset(intact as i64));
            broker.acknowledge_losses().await;
            batches.splice(intact.., broker.fill(0, 15 - intact, LARGE).await);
            broker.crash_and_start().await;
            assert_eq!(broker.lossy, []);
            broker.assert_holds(0, &batches).await;
        });
    }
}

#[test]
fn what_recovery_cannot_use_is_set_aside_not_deleted() {
    on_real_files(async |broker| {
        let batches = four_segments(broker).await;
        let other = broker.fill(1, 1, SMALL).await;
        broker.stop().await;
        fs::remove_file(broker.file(0, 4, "log")).unwrap();
        fs::remove_file(broker.root.join("orders-1/replica")).unwrap();
        broker.start().await;
        assert!(fs::read(broker.file(0, 8, "log.damaged")).unwrap() == batches[8..12].concat());
        let aside = names(&broker.root).into_iter().find(|name| name.ends_with(".damaged")).unwrap();
        assert_eq!(fs::read(broker.root.join(aside).join("00000000000000000000.log")).unwrap(), other[0]);
    });
}

#[test]
fn what_recovery_cuts_off_a_damaged_segment_is_kept() {
    on_real_files(async |broker| {
        for name in ["log.damaged", "log.2.damaged"] {
            broker.fill(0, 5, LARGE).await;
            broker.checkpoint().await;
            broker.kill().await;
            edit(&broker.file(0, 0, "log"), |bytes| bytes[250_000] ^= 1);
            let found = fs::read(broker.file(0, 0, "log")).unwrap();
            broker.start().await;
            assert_eq!(broker.log(0).end_offset(), Offset(2));
            assert!(
                [name, "log"].map(|name| fs::read(broker.file(0, 0, name)).unwrap()).iter().rev().flatten().eq(&found)
            );
        }
    });
}

#[test]
fn a_replica_is_known_to_have_held_data_from_its_first_durable_record() {
    on_real_files(async |broker| {
        broker.fill(0, 1, SMALL).await;
        broker.kill().await;
        fs::remove_dir_all(broker.root.join("orders-0")).unwrap();
        broker.start().await;
        assert_eq!(broker.lossy, [identity(0).partition]);
    });
}

#[test]
fn a_damaged_or_missing_journal_is_lossy_but_a_torn_last_frame_is_not() {
    for (frame, lossy) in [(Some(0), true), (None, true), (Some(2), false)] {
        on_real_files(async |broker| {
            broker.fill(0, 1, SMALL).await;
            broker.warm_journal().await;
            broker.process.stall(Some("checkpoints"));
            broker.fill(0, 3, SMALL).await;
            broker.kill().await;
            let writes = broker.process.did("write", "/journal/");
            match frame.map(|frame| &writes[frame]) {
                Some(write) => edit(&write.path, |bytes| bytes[write.bytes.start as usize + 200] ^= 1),
                None => fs::remove_file(&writes[0].path).unwrap(),
            }
            broker.start().await;
            assert_eq!(broker.lossy.contains(&identity(0).partition), lossy, "{frame:?}");
            assert_eq!(broker.log(0).end_offset(), Offset(if lossy { 1 } else { 3 }));
        });
    }
}

#[test]
fn an_unreadable_checkpoint_keeps_the_data_but_vouches_for_none() {
    on_real_files(async |broker| {
        broker.warm_journal().await;
        let batches = broker.fill(0, 4, SMALL).await;
        broker.kill().await;
        edit(&layout::checkpoint_file(&broker.root, 0, 1), |bytes| bytes[50] ^= 1);
        for _ in 0..2 {
            broker.crash_and_start().await;
            assert!(broker.all_lossy);
            broker.assert_holds(0, &batches).await;
        }
    });
}

#[test]
fn a_later_releases_files_stop_start_up_untouched() {
    on_real_files(async |broker| {
        broker.fill(0, 1, SMALL).await;
        broker.stop().await;
        let (path, later) = (broker.root.join("orders-0/replica"), disk::SmallFile { kind: "replica", version: 2 });
        fs::write(&path, later.encode(b"")).unwrap();
        let error = broker.try_start(None).await.unwrap_err().to_string();
        assert!(error.contains("orders-0/replica") && error.contains("version 2"), "{error}");
        assert!(path.exists());
    });
}

#[test]
fn damage_under_a_summary_fails_reads_and_a_truncation_exposes_it_to_recovery() {
    on_real_files(async |broker| {
        let batches = four_segments(broker).await;
        broker.stop().await;
        edit(&broker.file(0, 4, "log"), |bytes| bytes[batches[4].len()..][..100].fill(0));
        broker.start().await;
        let error = broker.log(0).read(Offset(5), ANY, 1, true).await.unwrap_err().to_string();
        assert!(error.contains("00000000000000000004.log is damaged"), "{error}");
        assert!(broker.truncate(&broker.log(0), Offset(5)).await.is_err());
        broker.crash_and_start().await;
        assert_eq!(broker.lossy, [identity(0).partition]);
        broker.assert_holds(0, &batches[..5]).await;
    });
}
