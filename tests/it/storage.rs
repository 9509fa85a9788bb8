//! How one broker's records reach the disk and leave it.

use std::fs;

use millrace_wire::batch::{BatchBuilder, Compression, Origin};
use millrace_wire::client::{EARLIEST, LATEST};
use millrace_wire::{BrokerId, Offset};
use rustix::fs::OFlags;

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);

#[test]
fn segments_are_written_with_direct_io() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 4, 1, &[]);
    topic.append(&cluster, 100, 5000);
    let segments: Vec<_> = (0..4).flat_map(|index| topic.segments(&mut cluster, BROKER, index)).collect();
    let segments: Vec<_> = segments.into_iter().map(|path| path.canonicalize().unwrap()).collect();

    let process = format!("/proc/{}", cluster.broker(BROKER).pid().unwrap());
    let mut written = 0;
    for fd in fs::read_dir(format!("{process}/fd")).unwrap().map(Result::unwrap) {
        if fs::read_link(fd.path()).is_ok_and(|target| segments.contains(&target)) {
            let info = fs::read_to_string(format!("{process}/fdinfo/{}", fd.file_name().display())).unwrap();
            let octal = info.lines().find_map(|line| line.strip_prefix("flags:")).unwrap();
            let flags = OFlags::from_bits_retain(u32::from_str_radix(octal.trim(), 8).unwrap());
            if flags.intersects(OFlags::WRONLY | OFlags::RDWR) {
                assert!(flags.contains(OFlags::DIRECT), "{flags:?}");
                written += 1;
            }
        }
    }
    assert_eq!(written, 4);
}

#[test]
fn the_tail_is_sent_from_the_cache_and_a_cold_backlog_by_splice() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 2, 1, &["segment.bytes=10000000"]);
    (0..50).for_each(|_| topic.append(&cluster, 300, 1000));
    let read_back = |cluster: &Cluster| {
        topic.verify(cluster);
        let counts =
            || Ok(["cache", "splice", "copy"].map(|path| cluster.counter(BROKER, &format!("fetch_bytes_{path}"))));
        wait_for("the counters", counts, |counts| counts.iter().sum::<u64>() >= 30_000_000)
    };
    assert_eq!(read_back(&cluster)[1..], [0, 0]);

    cluster.kill_all();
    cluster.start_all();
    let [cache, splice, copy] = read_back(&cluster);
    assert!(splice * 100 > (cache + splice + copy) * 95, "{splice} spliced, {cache} cached, {copy} copied");
}

#[test]
fn records_are_found_by_offset_and_time_even_after_the_indexes_are_lost() {
    let mut cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 1, 1, &["segment.bytes=50000"]);
    let value = |offset: i64| format!("{offset:<500}");
    for first in (0..400).step_by(4) {
        let mut builder = BatchBuilder::new();
        (first..first + 4)
            .for_each(|offset| builder.push(1000 + 10 * offset, None, Some(value(offset).as_bytes()), &[]));
        assert_eq!(topic.send(&cluster, 0, &builder.finish(Compression::None, Origin::NONE)), Offset(first));
    }
    let check = |cluster: &Cluster| {
        let (mut broker, partition) = (cluster.connect(BROKER), topic.partition(0));
        wait_for("the log", || broker.list_offset(partition, LATEST), |result| result.offset == Offset(400));
        for (timestamp, offset) in [(EARLIEST, 0), (0, 0), (1010, 1), (2995, 200), (4990, 399), (4991, -1)] {
            assert_eq!(broker.list_offset(partition, timestamp).unwrap().offset, Offset(offset), "at {timestamp}");
        }
        for offset in (0..400).step_by(37) {
            assert_eq!(values(broker.fetch(partition, offset).unwrap().1)[0], value(offset / 4 * 4));
        }
    };
    check(&cluster);

    cluster.stop_all();
    let segments = topic.segments(&mut cluster, BROKER, 0);
    assert!(segments.len() >= 4 && segments[0].ends_with("00000000000000000000.log"), "{segments:?}");
    for pair in segments.chunks_exact(2) {
        for extension in ["index", "timeindex"] {
            fs::remove_file(pair[0].with_extension(extension)).unwrap();
            fs::write(pair[1].with_extension(extension), [0x5a; 48]).unwrap();
        }
    }
    cluster.start_all();
    check(&cluster);
}

#[test]
fn a_lone_broker_is_killed_in_the_middle_of_writes_and_changes_its_shard_count() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 8, 1, &["segment.bytes=100000"]);
    let traffic = Traffic::start(&cluster, &topic);
    for shards in ["shards=3", "shards=1", "shards=4", "shards=2"] {
        traffic.wait_for_progress();
        cluster.kill(BROKER);
        cluster.launch(BROKER, &[shards]);
    }
    traffic.wait_for_progress();
    traffic.finish(&mut topic);
    topic.audit(&mut cluster);
}
