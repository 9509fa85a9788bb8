//! Removing the end of a log, or all of it.

use super::*;

#[test]
fn cutting_uncommitted_batches_takes_three_syncs_and_no_scan() {
    on_real_files(async |broker| {
        broker.fill(0, 20, LARGE).await;
        broker.warm_journal().await;
        broker.fill(0, 8, SMALL).await;
        let log = broker.log(0);
        log.set_high_watermark(Offset(24));
        broker.process.0.trace.take();
        broker.truncate(&log, Offset(25)).await.unwrap();
        assert_eq!(remembered(&log), [20, 21, 22, 23, 24]);
        assert_eq!(broker.process.did("sync", "orders").len() + broker.process.did("write synced", "orders").len(), 3);
        assert!(broker.process.bytes("read", "orders") < 20_000);
    });
}

#[test]
fn a_cut_below_the_high_watermark_rebuilds_producers_and_lowers_it() {
    on_real_files(async |broker| {
        broker.topic.segment_bytes = 5 * SMALL as u64;
        let batches = broker.fill(0, 30, SMALL).await;
        let log = broker.log(0);
        log.set_high_watermark(ANY);
        assert_eq!(log.high_watermark(), Offset(30));
        broker.truncate(&log, Offset(10)).await.unwrap();
        assert_eq!((log.high_watermark(), log.durable_offset()), (Offset(10), Offset(10)));
        assert_eq!(remembered(&log), [5, 6, 7, 8, 9]);
        assert_eq!(broker.segments(0), [0, 4, 8]);
        broker.assert_holds(0, &batches[..10]).await;
    });
}

#[test]
fn truncated_batches_do_not_return_from_the_segment_or_the_journal() {
    for value_bytes in [SMALL, LARGE] {
        on_real_files(async |broker| {
            broker.warm_journal().await;
            let mut batches = broker.fill(0, 6, value_bytes).await;
            broker.checkpoint().await;
            broker.truncate(&broker.log(0), Offset(2)).await.unwrap();
            // Of the same size and epoch, so that the old ones after it would fit.
            batches.splice(2.., broker.fill(0, 1, value_bytes).await);
            broker.crash_and_start().await;
            assert_eq!(broker.lossy, []);
            broker.assert_holds(0, &batches).await;
        });
    }
}

#[test]
fn epochs_end_with_their_batches_and_overlapping_cuts_take_the_lowest() {
    on_real_files(async |broker| {
        let log = broker.log(0);
        [1, 1, 4, 4, 6].into_iter().for_each(|epoch| drop(append_in(&log, epoch, SMALL)));
        assert_eq!(log.end_of_epoch(LeaderEpoch(5)), (LeaderEpoch(4), Offset(4)));
        log.truncate(Offset(4));
        log.truncate(Offset(2));
        broker.truncate(&log, Offset(3)).await.unwrap();
        assert_eq!(log.end_of_epoch(LeaderEpoch(5)), (LeaderEpoch(1), Offset(2)));
        broker.truncate(&log, Offset(9)).await.unwrap();
        assert_eq!((log.last_epoch(), log.end_offset()), (LeaderEpoch(1), Offset(2)));
    });
}

#[test]
fn a_deleted_replica_leaves_nothing_and_can_come_back_empty() {
    on_real_files(async |broker| {
        broker.warm_journal().await;
        broker.fill(0, 5, SMALL).await;
        let old = broker.log(0);
        append(&old, LARGE);
        let deletion = broker.stores[0].delete(identity(0).partition);
        let batches = broker.fill(0, 1, SMALL).await;
        deletion.await.unwrap();
        assert!(old.read(Offset(0), ANY, 1, true).await.is_err());
        broker.stores[0].delete(identity(99).partition).await.unwrap();
        assert_eq!(names(&broker.root), ["checkpoints", "journal", "orders-0"]);
        broker.crash_and_start().await;
        assert!(broker.lossy.is_empty() && broker.stores[0].find(identity(99).partition).is_none());
        broker.assert_holds(0, &batches).await;
    });
}

#[test]
fn only_a_few_of_many_deleted_replicas_are_removed_at_once() {
    use crate::log::shard::REMOVALS_AT_ONCE;

    on_real_files(async |broker| {
        let indexes = 0..REMOVALS_AT_ONCE as i32 + 4;
        for index in indexes.clone() {
            broker.fill(index, 1, SMALL).await;
        }
        broker.restart().await;
        let renames = || broker.process.did("rename", "orders-").len();
        let before = renames();
        broker.process.stall(Some("orders-"));
        let deletions: Vec<_> = indexes.map(|index| broker.stores[0].delete(identity(index).partition)).collect();
        while renames() < before + REMOVALS_AT_ONCE {
            broker.stores[0].shard.checkpoint().await.unwrap();
        }
        broker.stores[0].shard.checkpoint().await.unwrap();
        assert_eq!(renames(), before + REMOVALS_AT_ONCE);
        broker.process.stall(None);
        for deletion in deletions {
            deletion.await.unwrap();
        }
        assert!(names(&broker.root).iter().all(|name| !name.contains("orders") && !name.contains("deleted")));
    });
}

#[test]
fn a_topic_is_never_mixed_with_its_deleted_namesake() {
    on_real_files(async |broker| {
        let old = broker.fill(0, 3, SMALL).await;
        let namesake = LogIdentity { partition: PartitionId { topic: TopicId(8), index: 0 }, ..identity(0) };
        let log = broker.stores[0].log(namesake.clone(), broker.topic);
        let batch = append(&log, SMALL);
        broker.settle(&log).await.unwrap();
        broker.crash_and_start().await;
        broker.assert_holds(0, &old).await;
        broker.stores[0].delete(identity(0).partition).await.unwrap();
        broker.restart().await;
        assert_eq!(broker.stores[0].find(namesake.partition).unwrap().end_offset(), Offset(1));
        assert_eq!(fs::read(broker.file(0, 0, "log")).unwrap(), batch);
    });
}
