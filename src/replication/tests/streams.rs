//! Following, truncation and flow control.

use millrace_wire::peer::{Refuse, RefusedPartition, Replicate, ReplicatePartition};

use super::*;

#[test]
fn a_restarted_follower_keeps_what_lies_past_its_watermark() {
    let mut trio = Trio::new();
    let token = trio.produce(0);
    assert_eq!((trio.answer(token), trio.logs[1].high_watermark()), (Some(Ok(0)), Offset(0)));
    trio.cut_off.insert(0);
    trio.restart(1);
    trio.tell(1);
    trio.elect(1, &[1, 2]);
    trio.assert_logs_match(1);
}

#[test]
fn a_deposed_leader_fails_its_waiters_and_drops_what_nobody_else_has() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.cut_off.insert(0);
    let (lost, also_lost) = (trio.produce(0), trio.produce(0));
    trio.elect(1, &[1, 2]);
    trio.produce(1);
    trio.cut_off.clear();
    trio.run();
    assert_eq!(trio.answer(lost), None, "followers in a newer epoch acknowledge nothing to it");
    trio.tell(0);
    trio.run();
    assert_eq!([lost, also_lost].map(|token| trio.answer(token)), [Some(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)); 2]);
    trio.assert_logs_match(2);
}

#[test]
fn a_follower_with_an_epoch_that_the_leader_never_saw_truncates_in_steps() {
    let mut trio = Trio::new();
    trio.produce(0);
    // Brokers 0 and 1 take turns to lead, and each writes alone.
    for leader in [0, 1, 0, 1, 0] {
        trio.cut_off = (0..3).filter(|&broker| broker != leader).collect();
        trio.elect(leader as i32, &[0, 1, 2]);
        trio.produce(leader);
    }
    trio.cut_off.clear();
    trio.elect(1, &[0, 1, 2]);
    trio.assert_logs_match(3);
    assert_eq!(trio.logs[1].high_watermark(), Offset(3));
}

#[test]
fn a_diverged_follower_is_no_progress_and_takes_no_watermark() {
    let mut trio = Trio::new();
    trio.cut_off.insert(0);
    trio.produce(0);
    trio.elect(1, &[0, 1, 2]);
    let token = trio.produce(1);
    trio.slow_disks.insert(0);
    trio.cut_off.clear();
    trio.tell(0);
    trio.tick(2);
    assert_eq!((trio.answer(token), trio.logs[0].high_watermark()), (None, Offset(0)));
    trio.slow_disks.clear();
    trio.run();
    assert_eq!(trio.answer(token), Some(Ok(0)));
    trio.assert_logs_match(1);
}

#[test]
fn a_follower_that_hears_of_an_election_first_is_served_when_the_leader_does() {
    let mut trio = Trio::new();
    (trio.state.leader, trio.state.leader_epoch) = (BrokerId(1), LeaderEpoch(2));
    for broker in [0, 2, 1] {
        trio.tell(broker);
        trio.run();
    }
    let token = trio.produce(1);
    assert_eq!(trio.answer(token), Some(Ok(0)));
}

#[test]
fn readers_from_another_epoch_are_fenced() {
    let trio = Trio::new();
    let code = |broker: usize, epoch| trio.nodes[broker].led_log(ID, LeaderEpoch(epoch)).err();
    assert_eq!(code(0, 0), Some(ErrorCode::FENCED_LEADER_EPOCH));
    assert_eq!(code(0, 2), Some(ErrorCode::UNKNOWN_LEADER_EPOCH));
    assert_eq!((code(0, 1), code(1, 1)), (None, Some(ErrorCode::NOT_LEADER_OR_FOLLOWER)));
}

#[test]
fn a_follower_behind_the_cache_catches_up_from_disk_within_its_credit() {
    let mut trio = Trio::new();
    trio.slow_disks.insert(2);
    trio.elect(0, &[0, 1]);
    let value = vec![7; 1_000_000];
    for _ in 0..25 {
        trio.send(0, Acks::All, Origin::NONE, &value);
    }
    assert_eq!(trio.logs[2].end_offset(), Offset(17), "the 17th batch exhausts 16 MiB");
    trio.logs[0].evict();
    trio.slow_disks.clear();
    trio.run();
    assert_eq!(trio.disk_reads, 8);
    trio.assert_logs_match(25);
}

#[test]
fn a_damaged_or_misplaced_batch_is_not_appended_and_the_stream_recovers() {
    let mut trio = Trio::new();
    trio.produce(0);
    let (_, stored) = trio.logs[0].batches().remove(0);
    let mut damaged = stored.to_vec();
    batch::stamp(&mut damaged, Offset(1), LeaderEpoch(1));
    let mut skipping = stored.to_vec();
    batch::stamp(&mut skipping, Offset(2), LeaderEpoch(1));
    *damaged.last_mut().unwrap() ^= 1;
    for (from, bad) in [(1, stored), (1, damaged.into()), (1, Bytes::new()), (2, skipping.into())] {
        let source = trio.links.iter().rfind(|(follower, _)| follower.0 == 1).unwrap().0.1;
        let length = bad.len().max(1) as u32;
        let (leader_epoch, from_offset) = (LeaderEpoch(1), Offset(from));
        let part = ReplicatePartition { partition: ID, leader_epoch, length, from_offset, ..Default::default() };
        trio.nodes[1].handle_from_leader(source, Replicate { partitions: vec![part] }.into(), bad);
        assert_eq!(trio.nodes[1].poll_output(), Some(Output::Close(source)));
        trio.run();
    }
    trio.produce(0);
    trio.assert_logs_match(2);
}

#[test]
fn batches_and_refusals_left_over_from_an_earlier_epoch_are_discarded() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.elect(0, &[0, 1, 2]);
    let source = trio.links.iter().rfind(|(follower, _)| follower.0 == 1).unwrap().0.1;
    let (mut next, leader_epoch) = (trio.logs[0].batches()[0].1.to_vec(), LeaderEpoch(1));
    batch::stamp(&mut next, Offset(1), leader_epoch);
    let (length, from_offset) = (next.len() as u32, Offset(1));
    let part = ReplicatePartition { partition: ID, leader_epoch, length, from_offset, ..Default::default() };
    trio.nodes[1].handle_from_leader(source, Replicate { partitions: vec![part] }.into(), next.into());
    assert_eq!(trio.logs[1].end_offset(), Offset(1));
    let refused = RefusedPartition { partition: ID, leader_epoch, last_epoch: LeaderEpoch::NONE, ..Default::default() };
    trio.nodes[1].handle_from_leader(source, Refuse { partitions: vec![refused] }.into(), Bytes::new());
    assert_eq!(trio.logs[1].end_offset(), Offset(1));
}

#[test]
fn elections_without_writes_leave_nothing_that_a_truncation_could_stick_on() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.cut_off.insert(0);
    trio.produce(0);
    [1, 2, 1, 2].into_iter().for_each(|leader| trio.elect(leader, &[1, 2]));
    trio.cut_off.clear();
    [1, 0, 2].into_iter().for_each(|leader| trio.elect(leader, &[0, 1, 2]));
    let token = trio.produce(2);
    assert_eq!(trio.answer(token), Some(Ok(1)));
    trio.assert_logs_match(2);
}
