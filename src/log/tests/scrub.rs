//! Finding damage that no read has met, and replacing it.

use std::time::Instant;

use super::cleaning::rest;
use super::damage::four_segments;
use super::*;

async fn damaged_segment(broker: &Broker) -> Option<i64> {
    broker.stores[0].configure_scrub(1 << 40);
    broker.log(0).0.scrub().await;
    broker.log(0).0.state.borrow().damaged_segment().map(|base| base.0)
}

#[test]
fn damage_to_a_record_a_header_or_a_file_is_found() {
    let harms: [fn(&mut Vec<u8>, usize); 7] = [
        |bytes, second| bytes[second + 5000] ^= 1,
        |bytes, second| bytes[second + 7] ^= 1,
        |bytes, second| bytes[second + 7] ^= 2,
        |bytes, second| bytes[second + 8] = 0x7f,
        |bytes, second| bytes[second + 15] ^= 1,
        |bytes, second| bytes.truncate(second),
        |bytes, _| bytes.fill(0),
    ];
    for (harm, base) in harms.into_iter().zip([0, 4, 8, 12].into_iter().cycle()) {
        on_real_files(async |broker| {
            let batches = four_segments(broker).await;
            broker.restart().await;
            assert_eq!(damaged_segment(broker).await, None);
            assert_eq!(broker.stores[0].scrubbed_bytes(), length_of(&batches));
            edit(&broker.file(0, base, "log"), |bytes| harm(bytes, batches[0].len()));
            assert_eq!(damaged_segment(broker).await, Some(base));
        });
    }
}

#[test]
fn the_scrub_reads_no_faster_than_its_rate() {
    on_real_files(async |broker| {
        let (bytes, started) = (length_of(&four_segments(broker).await), Instant::now());
        broker.stores[0].configure_scrub(2 * bytes);
        broker.log(0).0.scrub().await;
        assert!(started.elapsed() >= Duration::from_millis(500));
    });
}

#[test]
fn discarded_segments_stay_on_disk_until_their_records_are_back() {
    for (base, other_epoch) in [(0, false), (4, false), (12, false), (4, true)] {
        on_real_files(async |broker| {
            let batches = four_segments(broker).await;
            broker.restart().await;
            let log = broker.log(0);
            log.set_high_watermark(ANY);
            edit(&broker.file(0, base, "log"), |bytes| bytes[..100].fill(0));
            edit(&broker.file(0, base, "index"), Vec::clear);
            assert!(log.read(Offset(base), ANY, 1, true).await.is_err() && log.is_damaged());
            log.discard_damage();
            rest(&log).await.unwrap();
            assert_eq!((log.end_offset(), log.is_damaged()), (Offset(base), false));

            let kept = || names(&broker.root.join("orders-0")).iter().filter(|name| name.ends_with(".damaged")).count();
            for batch in &batches[base as usize..] {
                assert_eq!(kept() as i64, 4 - base / 4);
                if other_epoch {
                    append_in(&log, 1, LARGE);
                } else {
                    log.append(batch.clone());
                }
                broker.settle(&log).await.unwrap();
                log.set_high_watermark(ANY);
            }
            crate::runtime::yield_now().await;
            drop(log.0.turn().await);
            assert_eq!(kept(), if other_epoch { 3 } else { 0 });
            broker.crash_and_start().await;
            assert_eq!((damaged_segment(broker).await, broker.lossy.len()), (None, 0));
            if !other_epoch {
                broker.assert_holds(0, &batches).await;
            }
        });
    }
}

#[test]
fn records_after_known_damage_survive_a_kill_and_the_damage_is_remembered() {
    on_real_files(async |broker| {
        broker.fill(0, 5, LARGE).await;
        edit(&broker.file(0, 0, "log"), |bytes| bytes[250_000] ^= 1);
        assert_eq!(damaged_segment(broker).await, Some(0));
        let later = broker.fill(0, 2, LARGE).await;
        rest(&broker.log(0)).await.unwrap();
        broker.crash_and_start().await;
        let log = broker.log(0);
        assert_eq!((log.end_offset(), log.is_damaged()), (Offset(7), true));
        assert_eq!(log.read_into_memory(Offset(5), 1 << 20).await.unwrap().bytes as u64, length_of(&later));
    });
}

#[test]
fn damage_is_found_although_retention_deletes_meanwhile() {
    on_real_files(async |broker| {
        four_segments(broker).await;
        edit(&broker.file(0, 4, "log"), |bytes| bytes[350_000] ^= 1);
        let (log, store) = (broker.log(0), &broker.stores[0]);
        store.configure_scrub(500_000);
        let delete = async {
            while store.scrubbed_bytes() < 500_000 {
                crate::runtime::sleep(Duration::from_millis(1)).await;
            }
            store.configure_scrub(0);
            log.advance_start(Offset(4));
            rest(&log).await.unwrap();
            store.configure_scrub(1 << 40);
        };
        futures_lite::future::zip(log.0.scrub(), delete).await;
        assert!(log.is_damaged() && !broker.file(0, 0, "log").exists());
    });
}
