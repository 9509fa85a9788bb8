//! The high watermark and the ISR.

use super::*;

#[test]
fn a_record_commits_only_once_every_isr_member_has_stored_it() {
    for slow in 0..3 {
        let mut trio = Trio::new();
        trio.slow_disks.insert(slow);
        let token = trio.produce(0);
        assert_eq!((trio.answer(token), trio.logs[0].high_watermark()), (None, Offset(0)));
        trio.slow_disks.clear();
        trio.run();
        assert_eq!((trio.answer(token), trio.logs[0].high_watermark()), (Some(Ok(0)), Offset(1)));
    }
}

#[test]
fn acks_one_waits_for_the_leaders_disk_alone() {
    let mut trio = Trio::new();
    trio.slow_disks.extend([0, 1, 2]);
    let token = trio.send(0, Acks::Leader, Origin::NONE, b"x");
    assert_eq!(trio.answer(token), None);
    trio.slow_disks.remove(&0);
    trio.run();
    assert_eq!((trio.answer(token), trio.logs[0].high_watermark()), (Some(Ok(0)), Offset(0)));
}

#[test]
fn a_lagging_follower_holds_the_watermark_until_its_removal_commits() {
    let mut trio = Trio::new();
    trio.cut_off.insert(2);
    let token = trio.produce(0);
    trio.tick(LAG_TICKS);
    assert!(trio.proposals.is_empty());
    trio.tick(10);
    assert_eq!((trio.proposed(), trio.answer(token)), (vec![vec![0, 1]], None));
    trio.set_isr(&[0, 1]);
    assert_eq!(trio.answer(token), Some(Ok(0)));
}

#[test]
fn a_proposed_member_holds_the_watermark_until_the_proposal_is_refused() {
    let mut trio = Trio::new();
    trio.set_isr(&[0, 1]);
    trio.tick(1);
    assert_eq!(trio.proposed(), [[0, 1, 2]]);
    assert_eq!(trio.proposals[0].isr[2].broker_epoch, BrokerEpoch(102));
    trio.cut_off.insert(2);
    let token = trio.produce(0);
    trio.tick(20);
    assert_eq!((trio.proposals.len(), trio.answer(token)), (1, None));
    trio.nodes[0].handle_isr_refused(&trio.proposals[0]);
    trio.run();
    assert_eq!(trio.answer(token), Some(Ok(0)));
}

#[test]
fn a_follower_does_not_join_at_a_new_leaders_stale_watermark() {
    let mut trio = Trio::new();
    trio.slow_disks.insert(2);
    trio.set_isr(&[0, 1]);
    let token = trio.produce(0);
    assert_eq!((trio.answer(token), trio.logs[1].high_watermark()), (Some(Ok(0)), Offset(0)));
    trio.cut_off.insert(0);
    trio.elect(1, &[1]);
    trio.tick(2);
    assert!(trio.proposals.iter().all(|proposal| proposal.leader_epoch < trio.state.leader_epoch));
    trio.slow_disks.clear();
    trio.run();
    assert_eq!(trio.proposed().last().unwrap(), &[1, 2]);
}

#[test]
fn below_the_minimum_isr_the_watermark_freezes_and_acks_all_is_refused() {
    let mut trio = Trio::new();
    trio.cut_off.extend([1, 2]);
    let waiting = trio.produce(0);
    trio.set_isr(&[0]);
    let refused = trio.produce(0);
    let stored = trio.send(0, Acks::Leader, Origin::NONE, b"x");
    assert_eq!(trio.answer(waiting), Some(Err(ErrorCode::NOT_ENOUGH_REPLICAS_AFTER_APPEND)));
    assert_eq!(trio.answer(refused), Some(Err(ErrorCode::NOT_ENOUGH_REPLICAS)));
    let maybe_written = |token| trio.answers[&token].as_ref().unwrap_err().maybe_written;
    assert_eq!((maybe_written(waiting), maybe_written(refused)), (true, false));
    assert_eq!((trio.answer(stored), trio.logs[0].high_watermark()), (Some(Ok(1)), Offset(0)));
}

#[test]
fn a_leader_with_a_lower_default_keeps_the_minimum_that_the_controller_relies_on() {
    let mut trio = Trio::new();
    trio.cut_off.insert(2);
    trio.state.min_isr = 3;
    trio.set_isr(&[0, 1]);
    let (refused, _) = (trio.produce(0), trio.send(0, Acks::Leader, Origin::NONE, b"x"));
    assert_eq!(trio.answer(refused), Some(Err(ErrorCode::NOT_ENOUGH_REPLICAS)));
    assert_eq!((trio.logs[1].durable_offset(), trio.logs[0].high_watermark()), (Offset(1), Offset(0)));
}

#[test]
fn a_stalled_follower_does_not_rejoin_at_the_watermark_that_it_froze() {
    let mut trio = Trio::new();
    trio.slow_disks.extend([1, 2]);
    trio.produce(0);
    trio.tick(LAG_TICKS + 1);
    trio.set_isr(&[0]);
    trio.tick(10);
    assert_eq!(trio.proposed(), [[0]]);
    trio.slow_disks.remove(&1);
    trio.run();
    assert_eq!(trio.proposed(), [vec![0], vec![0, 1]]);
}

#[test]
fn a_slow_leader_disk_evicts_no_follower() {
    let mut trio = Trio::new();
    trio.slow_disks.insert(0);
    trio.produce(0);
    trio.tick(LAG_TICKS * 4);
    assert!(trio.proposals.is_empty());
}

#[test]
fn a_new_leader_withholds_its_latest_offset_until_its_watermark_has_caught_up() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.cut_off.extend([0, 2]);
    trio.elect(1, &[1, 2]);
    assert_eq!(trio.nodes[1].check_watermark_is_current(ID, trio.now), Err(ErrorCode::OFFSET_NOT_AVAILABLE));
    trio.cut_off.remove(&2);
    trio.tell(2);
    trio.run();
    assert_eq!(trio.nodes[1].check_watermark_is_current(ID, trio.now), Ok(()));
    assert_eq!(trio.logs[1].high_watermark(), Offset(1));
}

#[test]
fn without_a_lease_only_acks_all_and_reads_are_served() {
    let mut trio = Trio::new();
    trio.nodes[0].handle_lease(trio.now);
    let (one, all) = (trio.send(0, Acks::Leader, Origin::NONE, b"x"), trio.produce(0));
    assert_eq!((trio.answer(one), trio.answer(all)), (Some(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)), Some(Ok(0))));
    assert!(trio.nodes[0].check_watermark_is_current(ID, trio.now).is_err());
    assert!(trio.nodes[0].led_log(ID, LeaderEpoch::NONE).is_ok());
}

#[test]
fn a_leader_that_may_be_deposed_does_not_call_a_sequence_out_of_order() {
    let mut trio = Trio::new();
    trio.nodes[0].handle_lease(trio.now);
    let origin = Origin { producer_id: ProducerId(1), producer_epoch: ProducerEpoch(0), base_sequence: 7 };
    let token = trio.send(0, Acks::All, origin, b"x");
    assert_eq!(trio.answer(token), Some(Err(ErrorCode::NOT_LEADER_OR_FOLLOWER)));
}

#[test]
fn an_idle_partition_needs_no_ticks_and_its_followers_know_the_watermark() {
    let mut trio = Trio::new();
    trio.produce(0);
    trio.tick(3);
    assert!(trio.nodes.iter().all(|node| !node.wants_ticks()));
    assert!(trio.logs.iter().all(|log| log.high_watermark() == Offset(1)));
}

#[test]
fn a_batch_that_cannot_commit_times_out_as_unknown() {
    let mut trio = Trio::new();
    trio.cut_off.insert(2);
    trio.slow_disks.insert(0);
    let token = trio.produce(0);
    trio.tick(301);
    assert_eq!(trio.answer(token), None, "an answer would free its memory for more");
    trio.slow_disks.clear();
    trio.tick(2);
    assert_eq!(trio.answer(token), Some(Err(ErrorCode::REQUEST_TIMED_OUT)));
    assert!(trio.answers[&token].as_ref().unwrap_err().maybe_written);
}
