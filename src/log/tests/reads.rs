//! Which path a read takes, and what it costs.

use std::sync::Arc;

use super::*;
use crate::runtime::Task;

/// Reads the whole log as a consumer would, and says how many bytes were spliced.
async fn drain(broker: &Broker, batches: &[Bytes]) -> u64 {
    let (log, mut from, mut spliced) = (broker.log(0), Offset(0), 0);
    while from < log.end_offset() {
        let read = log.read(from, ANY, 1 << 20, true).await.unwrap();
        assert!(contents(&read) == batches[from.0 as usize..read.next_offset.0 as usize].concat());
        spliced += read.chunks.iter().filter(|chunk| matches!(chunk, Chunk::File(_))).map(Chunk::len).sum::<usize>();
        from = read.next_offset;
    }
    spliced as u64
}

#[test]
fn a_cold_backlog_is_spliced_and_hardly_read() {
    for (value_bytes, segment_bytes) in [(SMALL, 1 << 30), (LARGE, 1 << 30), (1_000_000, 1 << 30), (LARGE, 3 << 20)] {
        on_real_files(async |broker| {
            (broker.topic.segment_bytes, broker.settings.cache_bytes) = (segment_bytes, 128 << 10);
            broker.restart().await;
            let log = broker.log(0);
            let batches: Vec<_> = (0..8_000_000 / value_bytes).map(|_| append(&log, value_bytes)).collect();
            broker.settle(&log).await.unwrap();
            for _ in ["live", "after a crash"] {
                broker.process.0.trace.take();
                assert!(drain(broker, &batches).await > length_of(&batches) * 99 / 100);
                assert!(broker.process.bytes("read", ".log") < length_of(&batches) / 25);
                broker.crash_and_start().await;
            }
        });
    }
}

#[test]
fn a_crowd_that_reads_one_closed_segment_shares_a_descriptor() {
    on_real_files(async |broker| {
        broker.fill(0, 4, LARGE).await;
        broker.restart().await;
        let read = |log: Log| Task::spawn(async move { log.read(Offset(0), ANY, 1 << 20, true).await.unwrap() });
        let mut chunks = Vec::new();
        for reader in Vec::from_iter((0..100).map(|_| read(broker.log(0)))) {
            chunks.extend(reader.await.chunks);
        }
        let descriptor =
            |chunk: &Chunk| if let Chunk::File(range) = chunk { Some(Arc::as_ptr(&range.fd)) } else { None };
        let descriptors = Vec::from_iter(chunks.iter().filter_map(descriptor));
        assert_eq!(descriptors, [descriptors[0]; 100]);
    });
}

#[test]
fn a_page_that_will_be_written_again_is_never_spliced() {
    on_real_files(async |broker| {
        broker.settings.cache_bytes = 0;
        broker.restart().await;
        let mut batches = Vec::new();
        for _ in 0..8 {
            batches.extend(broker.fill(0, 1, LARGE).await);
            let written = length_of(&batches);
            assert_eq!(drain(broker, &batches).await, written - written % disk::page_bytes());
        }
        broker.truncate(&broker.log(0), Offset(3)).await.unwrap();
        batches.splice(3.., broker.fill(0, 4, LARGE).await);
        drain(broker, &batches).await;
    });
}

#[test]
fn small_ranges_are_copied_and_new_ones_come_from_memory() {
    on_real_files(async |broker| {
        broker.fill(0, 3, SMALL).await;
        broker.restart().await;
        broker.fill(0, 1, SMALL).await;
        let log = broker.log(0);
        assert!(log.read_cached(Offset(2), ANY, 1 << 20, true).is_none());
        assert!(matches!(log.read(Offset(1), ANY, 1 << 20, true).await.unwrap().chunks[..], [Chunk::Copied(_)]));
        assert!(matches!(log.read_cached(Offset(3), ANY, 1 << 20, true).unwrap().chunks[..], [Chunk::Memory(_)]));
        assert_eq!(log.read_cached(Offset(9), ANY, 1 << 20, true).unwrap().bytes, 0);
        assert!(log.read(Offset(-1), ANY, 1 << 20, true).await.is_err());
    });
}

#[test]
fn the_cache_keeps_to_its_budget_but_for_batches_not_yet_in_a_segment() {
    on_real_files(async |broker| {
        broker.settings.cache_bytes = 500_000;
        broker.restart().await;
        broker.warm_journal().await;
        let journalled = broker.fill(0, 3, SMALL).await;
        for index in [1, 2, 1, 2] {
            broker.fill(index, 10, LARGE).await;
        }
        assert!((300_000..=500_000).contains(&broker.stores[0].shard.cached_bytes.get()));
        assert!(broker.log(1).read_cached(Offset(19), ANY, 1, true).is_none());
        assert!(broker.log(2).read_cached(Offset(19), ANY, 1, true).is_some());
        assert!(
            contents(&broker.log(0).read_cached(Offset(1), ANY, 1 << 20, true).unwrap()) == journalled[1..].concat()
        );
        for index in [0, 1, 2, 99] {
            broker.stores[0].delete(identity(index).partition).await.unwrap();
        }
        assert_eq!(broker.stores[0].shard.cached_bytes.get(), 0);
    });
}

#[test]
fn a_small_batch_does_not_keep_its_receive_buffer_alive() {
    on_real_files(async |broker| {
        let batch = make_batch(Offset(0), LeaderEpoch(0), Origin::NONE, &[0], SMALL);
        let buffer = Bytes::from([&batch[..], &[0; LARGE]].concat());
        broker.log(0).append(buffer.slice(..batch.len()));
        assert!(buffer.is_unique());
    });
}

#[test]
fn a_time_is_found_in_any_segment_without_a_scan() {
    on_real_files(async |broker| {
        broker.topic.segment_bytes = 1 << 20;
        let log = broker.log(0);
        (0..3000).for_each(|_| drop(append(&log, SMALL)));
        broker.restart().await;
        let log = broker.log(0);
        for offset in [0, 900, 1500, 2999] {
            assert_eq!(
                log.offset_for_time(time_of(offset), ANY).await.unwrap(),
                Some((Offset(offset), time_of(offset)))
            );
        }
        assert!(broker.process.bytes("read", ".log") < 200_000);
        assert_eq!(log.offset_for_time(time_of(3000), ANY).await.unwrap(), None);
        assert_eq!(log.offset_for_time(time_of(1500), Offset(1500)).await.unwrap(), None);
    });
}
